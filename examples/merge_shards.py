"""Measure shards of a generated click feed in separate processes, and merge them."""

from concurrent.futures import ProcessPoolExecutor

import streammetrics as sm
from streammetrics.io.generated import click_feed

SHARDS, EVENTS = 4, 250_000


def measure(shard):
    state = sm.BinaryMetrics(threshold=0.05)
    state.update_many(*click_feed(EVENTS, seed=shard))
    return state.to_bytes()  # only this leaves the process


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        saved = list(pool.map(measure, range(SHARDS)))
    total = sum(map(sm.from_bytes, saved))
    print(f"{SHARDS} shards sent {sum(map(len, saved)):,} bytes.\n\n{total.report()}")

    alone = sm.BinaryMetrics(threshold=0.05)
    for shard in range(SHARDS):
        alone.update_many(*click_feed(EVENTS, seed=shard))
    assert total.roc_auc() == alone.roc_auc()  # bit for bit
