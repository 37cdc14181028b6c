"""Watch a generated click feed one event at a time, then choose a threshold."""

import streammetrics as sm
from streammetrics.io.generated import click_feed

clicks, scores = click_feed(200_000)

m = sm.BinaryMetrics()
for seen, (click, pctr) in enumerate(zip(clicks.tolist(), scores.tolist(), strict=True), 1):
    m.update(click, pctr)
    if seen % 50_000 == 0:
        print(f"{seen:>7,} events   AUC {m.roc_auc():.4f}   log loss {m.log_loss():.4f}")

# No click score comes near 0.5. Another threshold needs no second pass over the events.
tuned = m.with_threshold(m.best_threshold())
print(f"\n{tuned.report()}")

assert tuned.confusion_matrix()[1, 1] == clicks[scores >= tuned.threshold].sum()
