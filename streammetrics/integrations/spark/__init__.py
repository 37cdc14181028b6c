"""Evaluate Spark data frames and streams. Only states leave the executors."""

from streammetrics.integrations.spark.grouped import evaluate_by, merge_by
from streammetrics.integrations.spark.sink import MonitorSink
from streammetrics.integrations.spark.whole import evaluate, merge

__all__ = ["MonitorSink", "evaluate", "evaluate_by", "merge", "merge_by"]
