"""What stops a monitor from counting or judging, found in a model's health, and what to do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from ..streams.join_report import format_delay
from ..streams.times import SECOND, as_datetime, duration, instant
from ..streams.watermark import NEVER
from .config import Model

Health = Mapping[str, Any]

STOPPED = "stopped model"
MAX_SHARE = 0.05  # of recent events that may be left out, unless a loss has its own limit
MIN_RECENT = 100  # events that are recent however old they are, so that a slow feed has a share
_STEPS = 6  # in which recent events are forgotten
_GAPS_TO_SILENCE = 12  # random arrivals leave a gap of this many mean gaps once in 160,000
_MAX_LAG = 5  # of a partition, in units of the time that makes a feed silent
_MAX_PACE = duration("1m")


class Symptom(NamedTuple):
    """Something that is wrong. `name` identifies it, and `message` ends with the remedy.

    A `mild` one keeps its alert firing, but raises none. Accepting it remembers its `value`.
    """

    name: str
    message: str
    value: float = 0.0
    limit: float = 0.0
    events: int = 0
    is_mild: bool = False


class Loss(NamedTuple):
    """Running counts of the events that met one fate, and of all that could have."""

    name: str
    events: int
    total: int
    fate: str
    advice: str
    limit: float = MAX_SHARE


class Recent(msgspec.Struct, array_like=True):
    """Running counts as they stood at a few times: the time, the count and the total."""

    marks: list[tuple[int, int, int]]

    def update(self, count: int, total: int, now: int, span: int) -> tuple[int, int]:
        """The count and the total of the last `span`, or of the last `MIN_RECENT` events."""
        marks = self.marks
        if total < marks[-1][2] or now < marks[-1][0] - span:  # a deletion, or a clock put back
            marks[:] = [(now, count, total)] * 2
        elif total > marks[-1][2]:
            if marks[-1][0] // (step := span // _STEPS) == now // step and len(marks) > 1:
                marks.pop()
            marks.append((now, count, total))
        while len(marks) > 2 and now - marks[1][0] > span and total - marks[1][2] >= MIN_RECENT:
            del marks[0]
        total -= marks[0][2]
        return min(max(count - marks[0][1], 0), total), total


class Rhythm(msgspec.Struct, array_like=True):
    """When a feed's events arrive."""

    received: int = 0
    last: int = NEVER
    mean_gap: float = 0.0
    steady_since: int = NEVER  # the end of its last long gap

    def limit(self, patience: int) -> float:
        return max(patience, _GAPS_TO_SILENCE * self.mean_gap)

    def update(self, received: int, now: int, patience: int) -> None:
        self.last, self.steady_since = min(self.last, now), min(self.steady_since, now)
        if received > self.received:
            gap, limit = now - self.last, self.limit(patience)
            if self.last > NEVER:  # an outage must not teach it to wait as long again
                self.mean_gap += (min(gap, 4 * limit) - self.mean_gap) / 10
            if gap > limit:
                self.steady_since = now
            self.last = now
        self.received = received


class Observer(msgspec.Struct):
    """What the checks remember of a model. `accepted` has the value of each accepted symptom."""

    recent: dict[str, Recent] = {}
    rhythms: dict[str, Rhythm] = {}
    behind_since: dict[str, int] = {}
    closed: tuple[str | None, int, int] = (None, 0, NEVER)  # to where, at what count, and when
    misread: tuple[int, int, str | None] = (0, NEVER, None)  # at what count, when, and how
    accepted: dict[str, float] = {}

    def examine(self, model: Model, health: Health, now: int) -> list[Symptom]:
        """Every symptom that has not been accepted. `health` is the model's own."""
        # As long as a feed that stops takes to close an empty window.
        patience = max(duration(model.lateness) + 2 * duration(model.window), duration(model.idle))
        found = [*self._check_losses(model, health, now), *_check_faults(health)]
        for feed in health["feeds"]:
            found += self._check_source(model, feed, now, patience)
            found += self._check_arrivals(health, feed, now, patience)
            found += self._check_partitions(model, feed, now, patience)
        found += [*_check_pace(health), *self._check_meaning(health, now, pace(model))]
        is_explained = not all(each.is_mild for each in found)
        found += self._check_judging(health, now, patience, is_explained)
        present = {each.name for each in found}
        self.accepted = {name: was for name, was in self.accepted.items() if name in present}
        return [each for each in found if not self._is_accepted(each)]

    def _is_accepted(self, symptom: Symptom) -> bool:
        """An accepted share may grow by half before it is news. A count may not grow at all."""
        if (was := self.accepted.get(symptom.name)) is None:
            return False
        return symptom.value <= (min(1.5 * was, (1 + was) / 2) if symptom.limit else was)

    def _check_losses(self, model: Model, health: Health, now: int) -> Iterator[Symptom]:
        for loss in _losses(model, health):
            recent = self.recent.setdefault(loss.name, Recent([(now, loss.events, loss.total)]))
            count, total = recent.update(loss.events, loss.total, now, 3 * pace(model))
            if count > total * loss.limit / 2:
                share = count / total
                # Two standard errors, so that a few unlucky events among few raise nothing.
                is_real = count - 2 * math.sqrt(count) > loss.limit * total
                is_real |= count >= 3 and share > max(0.5, loss.limit)
                message = f"{share:.0%} of recent {loss.fate} ({count:,} of {total:,}). "
                yield Symptom(
                    loss.name, message + loss.advice, share, loss.limit, count, not is_real
                )

    def _check_source(
        self, model: Model, feed: Health, now: int, patience: int
    ) -> Iterator[Symptom]:
        name, source = feed["name"], feed["source"]
        if (trouble := feed["error"] or feed["blocked"]) or not (
            feed["connected"] or feed["ended"]
        ):
            yield Symptom(f"unreadable {name}", f"{source}: {trouble}", is_mild=not trouble)
        if feed["gaps"]:
            known = f" {feed['lost']:,} are known to be lost in all." if feed["lost"] else ""
            message = f"The source has lost {name}. {feed['last_gap']}{known}"
            advice = " Send them again if you can, and accept this alert to acknowledge the gap."
            yield Symptom(f"lost {name}", message + advice, feed["gaps"], events=feed["lost"])
        if feed["left_out"] > MIN_RECENT and not feed["received"]:
            yield Symptom(f"left out {name}", f"All {name} are left out. Check `where`.")
        for field in feed["unseen"] if feed["received"] > MIN_RECENT else ():
            message = f"No event has had the field {field!r}. Check its spelling in `by`."
            yield Symptom(f"absent field {field}", message)
        is_live = feed["event_time"] and now - instant(feed["event_time"]) < patience
        if trouble or feed["caught_up"] or (model.is_timed and is_live):
            self.behind_since.pop(name, None)
        elif now - max(self.behind_since.setdefault(name, now), _started(feed)) > patience:
            lag = f"{feed['lag']:,} {feed['lag_unit']} " if feed["lag"] else ""
            advice = "If that grows, give it more CPU or fewer slices."
            yield Symptom(f"unread {name}", f"The monitor is {lag}behind {source}. {advice}")

    def _check_arrivals(
        self, health: Health, feed: Health, now: int, patience: int
    ) -> Iterator[Symptom]:
        name, is_main = feed["name"], feed is health["feeds"][0]
        received = feed["received"] + is_main * health["from_states"]
        rhythm = self.rhythms.setdefault(name, Rhythm(received))
        rhythm.update(received, now, patience)
        limit = rhythm.limit(patience)
        # Labels may come in daily batches, and they stop anyway when the predictions do.
        if not is_main:
            predicted = self.rhythms[health["feeds"][0]["name"]].last
            if rhythm.last - rhythm.steady_since < patience or predicted - rhythm.last < limit:
                return
        if now - rhythm.last < limit:
            return
        since = rhythm.last if rhythm.last > NEVER else _started(feed)
        when = f"since {as_datetime(since):%Y-%m-%d %H:%M:%S} UTC" if received else "yet"
        if feed["ended"]:
            advice = f"{feed['source']} has ended. Start its producer and the monitor again."
        elif feed["source"]:
            advice = f"Check the producer, and that it writes to {feed['source']}."
        else:
            advice = "Check that the clients run, and that they post to this address and model."
        # The silence is the producer's only if the monitor has been there to read all of it.
        is_mild = bool(feed["error"]) or not feed["caught_up"] or now - _started(feed) < limit
        yield Symptom(f"silent {name}", f"No {name} have arrived {when}. {advice}", is_mild=is_mild)

    def _check_partitions(
        self, model: Model, feed: Health, now: int, patience: int
    ) -> Iterator[Symptom]:
        """Windows wait for the slowest partition, even while the feed as a whole is up to date."""
        name = f"lagging {feed['name']}"
        waited = [each for each in feed["partitions"] if each["event_time"] and not each["idle"]]
        times = sorted((instant(each["event_time"]), each["name"]) for each in waited)
        lag = times[-1][0] - times[0][0] if times and feed["caught_up"] else 0
        timeout = duration(model.join.timeout) if model.join and feed["name"] == "labels" else 0
        if lag <= max(_MAX_LAG * patience, timeout):
            self.behind_since.pop(name, None)
        elif now - max(self.behind_since.setdefault(name, now), _started(feed)) > patience:
            message = (
                f"The {feed['name']} of partition {times[0][1]} are "
                f"{format_delay(lag / SECOND, '.0f')} behind the others, and no newer window is "
                "judged. Check the clock and the backlog of its producer."
            )
            yield Symptom(name, message)

    def _check_meaning(self, health: Health, now: int, interval: int) -> Iterator[Symptom]:
        """This reads the lifetime total, so it waits for thrice as many events, or for a while."""
        (counted, then, _), latest = self.misread, health["counted"]
        if latest != counted and (latest >= 3 * counted or abs(now - then) > interval):
            self.misread = latest, now, health["misread"]()
        if how := self.misread[2]:
            yield Symptom("misread events", f"The events may be misread. {how}")

    def _check_judging(
        self, health: Health, now: int, patience: int, is_explained: bool
    ) -> Iterator[Symptom]:
        until, counted, since = self.closed
        if until != health["closed_until"] or health["counted"] < counted + MIN_RECENT:
            counted = counted if until == health["closed_until"] else health["counted"]
            self.closed = health["closed_until"], min(counted, health["counted"]), now
            return
        main = health["feeds"][0]
        if self.rhythms[main["name"]].last - max(since, _started(main)) > 2 * patience:
            waited = [each for each in main["partitions"] if not each["idle"]]
            slowest = min(waited, key=lambda each: each["event_time"] or "", default=None)
            advice = "Check that their times move on"
            if slowest and slowest["event_time"]:
                advice += f": those of partition {slowest['name']} stand at {slowest['event_time']}"
            message = f"Events are counted, but no window closes, so none is judged. {advice}."
            yield Symptom("unjudged events", message, is_mild=is_explained)


def pace(model: Model) -> int:
    """The unit of time for problems: a window, but long windows must not delay their end."""
    return min(duration(model.window), _MAX_PACE)


def _started(feed: Health) -> int:
    return instant(feed["watched_since"])


def _losses(model: Model, health: Health) -> Iterator[Loss]:
    for feed in health["feeds"]:
        name = feed["name"]
        total = feed["received"] + (feed is health["feeds"][0]) * health["from_states"]
        why = f"The newest: {feed['last_rejection']} The dead letters have more."
        yield Loss(f"rejected {name}", feed["rejected"], total, f"{name} were rejected", why)
        why = feed["last_skip"] or ""
        yield Loss(f"skipped {name}", feed["skipped"], total, f"{name} were skipped", why)
    yield Loss(
        "late events",
        health["late"],
        health["counted"],
        "events came after their window had been judged",
        "They are counted in their own windows and in the total, but no rule sees them. If this "
        "is a backfill, nothing is lost: accept this alert, or live events will end it. If not, "
        f"check the producers' clocks, or raise `lateness` from {model.lateness}.",
    )
    yield Loss(
        "events set aside",
        health["set_aside"],
        health["counted"],
        "events are stamped in the future, where no rule sees them",
        "Check the producers' clocks, and the time zone and unit of their times.",
    )
    yield Loss(
        "duplicate states",
        health["repeated_states"],
        health["states"],
        "states repeated a sequence number, and were not counted",
        "Give each process a sender's name of its own, and a new one at each start.",
        limit=0.5,  # a retry does no harm
    )
    if health["join"]:
        yield from _join_losses(health["join"], *(each["fields"] for each in health["feeds"]))


def _join_losses(join: Health, predictions: Health, labels: Health) -> Iterator[Loss]:
    made, paired = join["predictions"], join["labels"] - join["unmatched_labels"]
    settled = paired + join["overdue_labels"] + join["expired_labels"]
    own_id, label_id = predictions.get("id"), labels.get("id")
    yield Loss(
        "duplicate predictions",
        join["duplicate_predictions"],
        made,
        "predictions repeated an id, and were not counted",
        f"Check that {own_id!r} is unique to a prediction, or set `id` to a field that is.",
    )
    yield Loss(
        "unmatched labels",
        join["overdue_labels"],
        settled,
        "labels matched no prediction",
        f"Check that no predictions are missing, and that the labels' {label_id!r} holds the "
        f"predictions' {own_id!r}. If it does not, set `label_id`.",
    )
    yield Loss(
        "missed labels",
        join["missed_labels"] + join["expired_labels"],
        settled,
        "labels were stamped in time, but arrived too late to count",
        "Check for a producer of labels that lags, or raise the join's `grace`.",
    )
    yield Loss(
        "late labels",
        join["late_labels"],
        settled,
        "labels were stamped after the timeout, and were not counted",
        "Check the clocks of their producers, or choose a longer `timeout`.",
        limit=0.2,  # any timeout cuts off the tail of the delays
    )


def _check_faults(health: Health) -> Iterator[Symptom]:
    if health["fault"]:
        yield Symptom(STOPPED, health["fault"], is_mild=True)  # `report_stop` raises it
    if error := health["rule_error"]:
        message = f"The rules fail with {error}, so windows go unjudged. The log has more. "
        yield Symptom("failing rules", message + "Correct or remove the rule in `alerts`.")


def _check_pace(health: Health) -> Iterator[Symptom]:
    if health["join"] and (share := (early := health["join"]["provisional"])["slowed_to"]):
        message = (
            f"Labels have slowed: only {share:.0%} of the usual number come within {early['age']}, "
            "and those come later than they did. Check the producers of labels. The provisional "
            "rules are learning the new pace."
        )
        yield Symptom("slow labels", message)
