"""The objects that users update, and their report."""
