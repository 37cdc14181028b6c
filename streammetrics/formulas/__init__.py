"""Pure functions from counts to figures."""
