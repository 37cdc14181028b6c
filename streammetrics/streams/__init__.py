"""Wrappers for streams as they come: slices, windows, forgetting, and labels that arrive late."""
