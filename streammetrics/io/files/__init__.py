"""Reading files: finding them, a reader for each format, and streaming them through a job."""
