"""How finely a monitor keeps its events by default. Senders must keep theirs no coarser."""

MAX_SLICES, WINDOW_BINS, SLICE_BINS = 10_000, 4096, 512
LIFETIME_BINS = 4  # times as many as a window's slice has
