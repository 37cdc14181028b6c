"""The dashboard. `view.view` words and charts what it shows; the scripts in assets/ lay it out."""
