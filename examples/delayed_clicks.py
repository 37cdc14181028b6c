"""How is a click model doing in the last hour, by campaign, when clicks come minutes late?

The feed is generated: four hours of impressions, and a click for about 2% of them. After two hours
the model starts to predict three times too many clicks for one campaign.
"""

import numpy as np

import streammetrics as sm
from streammetrics.io.generated import click_feed

IMPRESSIONS, MINUTES = 480_000, 240
START, SECOND = np.datetime64("2025-01-01T09:00:00"), np.timedelta64(1, "s")

random = np.random.default_rng(1)
clicked, pctr = click_feed(IMPRESSIONS, rate=0.02)
ids = np.array([f"impression-{number}" for number in range(IMPRESSIONS)])
campaign = random.choice(["shoes", "travel", "games"], IMPRESSIONS, p=[0.5, 0.3, 0.2])
shown_at = START + np.sort(random.integers(0, 60 * MINUTES, IMPRESSIONS)) * SECOND
clicked_at = shown_at + random.lognormal(4, 1.2, IMPRESSIONS).astype(int) * SECOND
broken = (campaign == "games") & (shown_at >= START + 7200 * SECOND)
pctr[broken] = np.minimum(3 * pctr[broken], 1)

windows = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by="campaign"), size="30m", lateness=0)
join = sm.LabelJoin(windows, timeout="30m", on_timeout="negative")

for minute in range(MINUTES):
    begin, end = START + 60 * minute * SECOND, START + 60 * (minute + 1) * SECOND
    shown = slice(*np.searchsorted(shown_at, [begin, end]))
    clicks = (clicked == 1) & (begin <= clicked_at) & (clicked_at < end)
    join.add_predictions(ids[shown], pctr[shown], time=shown_at[shown], key=campaign[shown])
    join.add_labels(ids[clicks], 1, time=clicked_at[clicks])
    for start, slices in windows.pop_closed():
        ratios = ", ".join(
            f"{key} {state.calibration_ratio():.2f}" for key, state in slices.items()
        )
        print(f"{start:%H:%M}  predicted / actual clicks: {ratios}")

print(f"\n{join.counts['pending']:,} impressions are still waiting for a click.")
print(f"99% of clicks came within {join.delay_quantile(0.99) / 60:.0f} minutes.\n")
print("The last hour whose clicks are in:")
print(windows.last("1h").to_frame()[["campaign", "count", "roc_auc", "calibration_ratio"]])
