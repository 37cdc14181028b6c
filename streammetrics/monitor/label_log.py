"""Labels that are stored, but not yet counted.

One batch of labels touches every step of the timeout, and a state for each would cost the writer
far more than the batch. So a commit only appends the rows, and many commits are counted at once.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import codec
from ..streams.stored import Columns, packed, unpacked
from . import store
from .metadata import Metadata
from .slice_fields import regroup_columns

MAX_PARTS, MAX_ROWS = 256, 1 << 17


class _Fields:
    """What the byte format needs around plain fields."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, self.fields

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        self.fields = fields


def save_fields(db: store.Database, model: int, name: str, fields: dict[str, Any]) -> None:
    store.save(db, model, name, codec.encode(_Fields(fields)))


def load_fields(db: store.Database, model: int, name: str) -> dict[str, Any]:
    saved = store.load(db, model, name)
    return {} if saved is None else codec.decode(saved, lambda name: _Fields).fields


class LabelLog:
    """`sizes` has the number of rows in each part, and belongs to the model's metadata."""

    def __init__(
        self, db: store.Database, model: int, metadata: Metadata, name: str, sizes: list[int]
    ) -> None:
        self._db, self._model, self._name, self._sizes = db, model, name, sizes
        self._changes = metadata.field_changes

    @property
    def is_full(self) -> bool:
        return len(self._sizes) >= MAX_PARTS or sum(self._sizes) >= MAX_ROWS

    def append(self, columns: Columns, rows: np.ndarray) -> None:
        if size := int(rows.sum()):
            part = {name: packed(column[rows]) for name, column in columns.items()}
            fields = {"columns": part, "changes": len(self._changes)}
            save_fields(self._db, self._model, f"{self._name} {len(self._sizes)}", fields)
            self._sizes.append(size)

    def drain(self) -> list[Columns]:
        """Take out all the rows, with today's slice fields, as a batch for each set of columns."""
        alike: dict[frozenset[str], list[Columns]] = {}
        for name in (f"{self._name} {place}" for place in range(len(self._sizes))):
            fields = load_fields(self._db, self._model, name)
            self._db.execute("delete from saved where model = ? and name = ?", (self._model, name))
            part = {name: unpacked(column) for name, column in fields["columns"].items()}
            part = regroup_columns(part, -1, self._changes[fields["changes"] :])
            alike.setdefault(frozenset(part), []).append(part)
        self._sizes.clear()
        return [
            {name: np.concatenate([part[name] for part in parts]) for name in names}
            for names, parts in alike.items()
        ]
