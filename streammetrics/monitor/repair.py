"""Mending a store in which a model has counted more than one negative label.

A metadata that lacks the model's labels cannot have kept a stray one out, and rows with different
negative labels do not merge. Each such event was counted as a negative, and stays one.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable
from typing import Any

import streammetrics as sm

from . import store
from .config import Model
from .history import LIFETIME
from .metadata import read_metadata, write_metadata
from .states import decompress_state

log = logging.getLogger("streammetrics")


def repair_labels(db: store.Database, model: Model) -> None:
    """Give the metadata the negative label that most events had, and every stored state too."""
    number = store.one(db, "select id from models where name = ?", model.name)
    if number is None or (metadata := read_metadata(db, number)).labels:
        return
    leaf = model.template().leaf()
    if not any(each.type == "binary" for each in leaf.inputs):
        return
    events: Counter[Hashable] = Counter()
    # A tie goes to the label that came first.
    query = "select total from states where model = ? and span = ? order by id"
    for (data,) in db.execute(query, (number, LIFETIME)).fetchall():
        total = sm.from_bytes(data, [type(leaf)])
        events.update(dict.fromkeys(total.label_space, total.count))
    if not events:
        return
    negative, *strays = (label for label, _ in events.most_common())
    metadata.labels = [negative]
    write_metadata(db, number, metadata)
    if strays:
        _relabel_store(db, number, negative, type(leaf))
        log.warning(
            "%s has counted the labels %r as negatives. It now takes only %r, and rejects others.",
            *(model.name, [negative, *strays], negative),
        )


def _relabel_store(db: store.Database, model: int, negative: Hashable, kind: type) -> None:
    def relabel(data: bytes | None) -> bytes | None:
        if data is None:
            return None
        state = sm.from_bytes(decompress_state(data), [kind])
        settings, fields = state.__getstate__()
        state.__setstate__((settings, _relabel_fields(fields, negative)))
        return state.to_bytes()

    for (row,) in db.execute("select id from states where model = ?", (model,)).fetchall():
        saved = db.execute("select total, slices from states where id = ?", (row,)).fetchone()
        db.execute(
            "update states set total = ?, slices = ? where id = ?", (*map(relabel, saved), row)
        )
    if (alerts := relabel(store.load(db, model, "alerts"))) is not None:
        store.save(db, model, "alerts", alerts)


def _relabel_fields(fields: Any, negative: Hashable) -> Any:
    """A histogram keeps its unlabelled scores as negatives of its own, which stay as they are."""
    if type(fields) is list:
        return [_relabel_fields(each, negative) for each in fields]
    if type(fields) is not dict:
        return fields
    if "negative_label" in fields:
        return fields | {"negative_label": negative}
    return {
        name: each if name == "unlabelled" else _relabel_fields(each, negative)
        for name, each in fields.items()
    }
