"""streammetrics inside other tools."""
