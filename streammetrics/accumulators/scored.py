"""Only until ConfusionMatrix has its own limit."""

MAX_WAITING = 1024
