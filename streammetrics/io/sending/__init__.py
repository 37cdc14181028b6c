"""Sending states from a model server or a Spark job to a monitor."""
