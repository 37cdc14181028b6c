"""Is the on-call engineer paged when the model is broken, only then, and told where to look?

Each drill goes through a real monitor with the default rules, once for each of seeds from 8,000,
which no setting was tuned on. A page is an incident. The traffic (`benchmarks/drills.py`) has daily
and weekly cycles and repeat users. Its rate of positives, from 1% to 6%, its slices' sizes and its
volume, of 1,000 to 4,000 positives in a window, vary by seed.

To keep it quick, windows are sent as states and faster than real time. So a total stop is judged
when traffic resumes, not by the wall clock, and the two drills that last for days use hourly
windows. The others use the default of a minute. A page before a fault begins fails that run.
"""

import logging
import tempfile
from itertools import islice
from statistics import median

import streammetrics as sm
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from streammetrics.streams.times import SECOND, instant
from tests.servers import wait_until

from . import drills
from .harness import Row

FIRST_SEED, SENT_TOGETHER = 8000, 8
FAULTS = {  # each with its title and the share of runs that must pass
    drills.sudden_fault: (
        "a sudden fault in one or two of three fields: one page, that cause",
        0.9,
    ),
    drills.slide: ("AUC slides to 0.50 over 3 to 14 days: paged before it has lost 0.05", 1.0),
    drills.canary_at_chance: ("a 5% canary at chance, with no version field: named", 1.0),
    drills.weaker_version: ("a 5% version whose AUC is 0.03 lower: named within 12 hours", 1.0),
    drills.all_stops: ("all traffic stops: one page, for everywhere", 1.0),
    drills.slice_stops: ("a slice with 60% of the traffic stops: one page, that slice", 1.0),
}
NO_FAULTS = {
    drills.equal_version: "a 5% version as good as the old, for 12 hours",
    drills.rollout: "a finished rollout",
    drills.harder_slice: "a slice that is simply harder",
    drills.mix_shift: "a shift in the mix",
}


def read_time(text):
    return instant(text) / SECOND - drills.START


def send(drill):
    """The incidents that a monitor opens before the drill's end. `paged` is the time of each."""
    model = Model.of(by=drill.by, time="time", window=drill.traffic.window, **drill.settings)
    template, windows = sm.Windowed(model.template(), model.window), drill.play()
    with (
        tempfile.TemporaryDirectory() as folder,
        Monitor(Config(state=folder, models=(model,))) as monitor,
    ):
        for number, some in enumerate(iter(lambda: [*islice(windows, SENT_TOGETHER)], [])):
            state = template.empty()
            for time, counts in some:
                drill.count(state, counts, time=drills.START + time)
            monitor.submit_state(None, "drill", number, state).result()
        # A commit judges for a bounded while, so windows may still be waiting.
        wait_until(lambda: read_time(monitor.health()["models"][0]["closed_until"]) >= drill.end)
        incidents = monitor.incidents()
    for incident in incidents:
        incident["paged"] = min(read_time(alert["since"]) for alert in incident["alerts"])
    return sorted((x for x in incidents if x["paged"] < drill.end), key=lambda x: x["paged"])


def catch(drill):
    """How many windows after its start the fault was paged as it should be, or None."""
    pages = send(drill)
    if not pages or pages[0]["paged"] + drill.traffic.window <= drill.onset:
        return None
    if drill.cause is not None and [page["cause"] for page in pages] != [drill.cause]:
        return None
    return (pages[0]["paged"] - drill.onset) / drill.traffic.window + 1


def measure_red(drill, pages):
    """The share of the windows in which some alert was firing."""
    spells = [
        (read_time(alert["since"]), read_time(alert["until"]) if alert["until"] else drill.end)
        for page in pages
        for alert in page["alerts"]
    ]
    times = range(0, int(drill.end), drill.traffic.window)
    return sum(any(start <= time < end for start, end in spells) for time in times) / len(times)


def run(seeds=20):
    logging.getLogger("streammetrics").setLevel(logging.ERROR)  # it logs every alert
    chosen = range(FIRST_SEED, FIRST_SEED + seeds)
    for make, (title, share) in FAULTS.items():
        waits = [wait for seed in chosen if (wait := catch(make(seed))) is not None]
        measured = f"{len(waits)} of {seeds} runs"
        if waits:
            measured += f", typically in window {median(waits):.0f} and at worst {max(waits):.0f}"
        yield Row(title, measured, f"{share:.0%}", len(waits) >= share * seeds)
    for make, title in NO_FAULTS.items():
        quiet = sum(not send(make(seed)) for seed in chosen)
        yield Row(f"{title}: no page", f"{quiet} of {seeds} runs", "100%", quiet == seeds)
    runs = [(drill, send(drill)) for drill in map(drills.healthy, chosen)]
    pages, red = [len(found) for _, found in runs], [measure_red(*each) for each in runs]
    measured = f"at most {max(pages)} in a run, and {sum(pages)} in all {seeds}"
    yield Row("14 healthy days: pages", measured, "at most 1", max(pages) <= 1)
    measured = (
        f"under 1% in {sum(x < 0.01 for x in red)} of {seeds} runs; {sum(red) / seeds:.2%} in all"
    )
    yield Row("14 healthy days: time spent red", measured, "under 1%", max(red) < 0.01)
