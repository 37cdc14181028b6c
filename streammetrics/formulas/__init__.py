"""Pure functions from counts to metrics."""
