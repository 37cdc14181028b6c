"""Shadow predictions: rows of a join that share an id, but not a version.

A store keeps one row for each fingerprint. A versioned row's is its id's, mixed with its version's.
The checkpoint lists the versions that may have rows, so the rows of an id can all be looked up.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.columns import factorize
from ..core.errors import InputError, Setting
from ..core.layout import Ints
from .join_ids import Prints, fingerprints
from .join_rules import UNOBSERVABLE, Ledger
from .join_store import JoinStore
from .slice_keys import key_name
from .times import SECOND
from .watermark import NEVER

MAX_VERSIONS = 1000  # that have rows at one time; each costs every label a look-up
UNVERSIONED = ""  # stands for the rows from a time when the join had no version field
_SLACK = 2 * 86_400 * SECOND  # a store may drop its rows a day at a time


class Versions(NamedTuple):
    """The version of each row of a batch, as a position in `names`."""

    codes: Ints
    names: list[str]


class Siblings(NamedTuple):
    """Stored rows: each one's position among the ids that were sought, and what it holds."""

    positions: Ints
    prints: Prints
    stage: np.ndarray
    label: np.ndarray
    label_time: Ints


def read_versions(keys: np.ndarray, fields: tuple[str, ...], field: str) -> Versions:
    """`keys` are slice keys, in which `field` is the version."""
    codes, distinct = factorize(keys, "key")
    values = [key[fields.index(field)] for key in distinct] if len(fields) > 1 else distinct  # type: ignore[index]
    names, which = np.unique([*map(key_name, (*values, None))], return_inverse=True)
    used, codes = np.unique(which[codes], return_inverse=True)
    return Versions(codes, names[used].tolist())


def check_room(ledger: Ledger, versions: Versions) -> None:
    new = [code for code, name in enumerate(versions.names) if name not in ledger.versions]
    if refused := new[max(MAX_VERSIONS - len(ledger.versions), 0) :]:
        is_refused = np.isin(versions.codes, refused)
        position = int(is_refused.argmax())
        problem = f"past the {MAX_VERSIONS:,} versions that a join holds at once"
        remedy = "Check that " + Setting("version") + " names the field with the model's version."
        name = versions.names[versions.codes[position]]
        raise InputError("key", name, problem, position, remedy).among(is_refused)


def admit_versions(ledger: Ledger, ids: Prints, times: Ints, versions: Versions | None) -> Prints:
    """Note these predictions' versions in the checkpoint. Returns their rows' fingerprints."""
    known, now = ledger.versions, max(ledger.prediction_clock[0], ledger.advanced)
    if not known and ledger.counts["pending"] + ledger.counts["remembered"]:
        known[UNVERSIONED] = now
    codes, names = versions or (np.zeros(len(ids), np.int64), [UNVERSIONED])
    for name in names:
        known[name] = max(known.get(name, NEVER), now, int(times.max(initial=NEVER)))
    return ids ^ _salts(ledger, names)[codes]


def forget_versions(ledger: Ledger, dropped_until: int) -> None:
    """Stop looking for the versions whose rows have all been dropped."""
    kept = {name: t for name, t in ledger.versions.items() if t + _SLACK >= dropped_until}
    ledger.versions = {} if kept.keys() == {UNVERSIONED} else kept


def _salts(ledger: Ledger, names: list[str]) -> Prints:
    # Under another secret, or the id 1 of version 2 would be the id 2 of version 1.
    salts = fingerprints([name or " " for name in names], ~ledger.secret)
    salts[[name == UNVERSIONED for name in names]] = 0
    return salts


def find_siblings(ledger: Ledger, store: JoinStore, ids: Prints) -> Siblings:
    """The rows of these ids, in every version."""

    def of_each_version() -> Iterator[tuple[np.ndarray, ...]]:
        for salt in _salts(ledger, list(ledger.versions)):
            rows, marks = store.find(prints := ids ^ salt)
            found = np.flatnonzero(rows >= 0)
            held = marks.stage, marks.label, marks.label_time
            yield found, prints[found], *(column[rows[found]] for column in held)

    return Siblings(*map(np.concatenate, zip(*of_each_version(), strict=True)))


def route_labels(ledger: Ledger, store: JoinStore, ids: Prints) -> tuple[Prints, Siblings]:
    """For each label, the row that it counts for, or else its id; and the rows that get a copy."""
    found = find_siblings(ledger, store, ids)
    order = np.lexsort((found.stage == UNOBSERVABLE, found.positions))
    is_first = np.diff(found.positions[order], prepend=-1) != 0
    prints, firsts = ids.copy(), order[is_first]
    prints[found.positions[firsts]] = found.prints[firsts]
    return prints, Siblings._make(column[order[~is_first]] for column in found)
