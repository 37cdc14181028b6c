"""From files and column batches to states."""
