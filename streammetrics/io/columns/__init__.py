"""Columns as people name and write them, turned into labels, numbers, keys and times."""
