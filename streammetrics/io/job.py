"""What to measure, and the one path from a batch of columns to a state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io import names, values

if TYPE_CHECKING:
    from streammetrics.accumulators.binary import BinaryMetrics


@dataclass(frozen=True)
class Role:
    """A part that a column plays."""

    setting: str  # the attribute of `Job` that chooses the column
    wanted: str | None
    obvious: names.ObviousNames = ()


@dataclass(frozen=True, kw_only=True)
class Job:
    """Which columns to read, and which accumulator they feed. It holds no state, and pickles.

    A column is a name, in any case and spacing, or a position from 1. `label` and `score` may be
    left out where their names are obvious. With `trials`, each row stands for that many events,
    and `label` holds the number of positives among them. `decimal` is the decimal mark of numbers
    written as text, for where they do not show it. The rest are `BinaryMetrics`'s settings.

    >>> job = Job()
    >>> state = job.new_state()
    >>> job.update(state, pa.table({"Click": ["no", "YES", "no"], "pCTR": ["0,1", "0,8", "NA"]}))
    >>> state.count, state.skipped, state.roc_auc()
    (2, 1, 1.0)
    """

    label: str | None = None
    score: str | None = None
    weight: str | None = None
    trials: str | None = None
    decimal: str | None = None
    pos_label: values.Label | None = None
    threshold: float | None = None
    score_type: str = "probability"
    max_bins: int = 16384
    negative_sampling_rate: float = 1.0

    def __post_init__(self) -> None:
        if self.weight is not None and self.trials is not None:
            raise StreamMetricsError("Rows can have a weight or a number of trials, but not both.")
        if self.decimal not in (None, ".", ","):
            raise StreamMetricsError(f"The decimal mark is {self.decimal!r}. Use '.' or ','.")
        if self.score_type not in names.SCORE_NAMES:
            kinds = ", ".join(names.SCORE_NAMES)
            raise StreamMetricsError(f"The score type is {self.score_type!r}. Use one of {kinds}.")

    def new_state(self) -> BinaryMetrics:
        """An empty accumulator, which skips and counts rows that lack a label or a score."""
        from streammetrics.accumulators.binary import BinaryMetrics

        return BinaryMetrics(
            threshold=self.threshold,
            pos_label=self._positive(),
            score_type=self.score_type,
            max_bins=self.max_bins,
            missing="skip",
            negative_sampling_rate=self.negative_sampling_rate,
        )

    def update(self, state: BinaryMetrics, batch: pa.RecordBatch | pa.Table) -> None:
        """Count a batch. An `InputError` gives the position in it, and leaves `state` as it was.

        This is `find_columns`, `clean` and `count`, which a caller may also run apart, so as to
        read no other columns and to clean on other threads.
        """
        found = self.find_columns(batch.schema.names)
        self.count(state, self.clean({field: batch.column(i) for field, i in found.items()}))

    def roles(self) -> dict[str, Role]:
        """The columns to read, by the accumulator's argument that each one feeds."""
        if self.trials is None:
            roles = {"y_true": Role("label", self.label, names.LABEL_NAMES)}
        else:
            roles = {
                "positives": Role("label", self.label, names.POSITIVES_NAMES),
                "trials": Role("trials", self.trials),
            }
        roles["y_score"] = Role("score", self.score, names.SCORE_NAMES[self.score_type])
        if self.weight is not None:
            roles["sample_weight"] = Role("weight", self.weight)
        return roles

    def expected_names(self) -> frozenset[str]:
        """The `plain` names by which a header can be told from a title above it."""
        expected: set[str] = set()
        for role in self.roles().values():
            if role.wanted is None:
                expected.update(*role.obvious)
            elif not role.wanted.isdecimal():
                expected.add(role.wanted)
        return frozenset(map(names.plain, expected))

    def find_columns(self, header: Sequence[str], option_prefix: str = "") -> dict[str, int]:
        """The index in `header` of each of `roles`. Errors put `option_prefix` before a setting."""
        found: dict[str, int] = {}
        taken_by: dict[int, str] = {}
        for field, role in self.roles().items():
            option = option_prefix + role.setting
            index = found[field] = names.find_column(header, role.wanted, option, role.obvious)
            if taken_by.setdefault(index, option) != option:
                title = names.column_title(header, index)
                raise names.ColumnError(f"{title!r} cannot be both {taken_by[index]} and {option}.")
        return found

    def clean(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> dict[str, Any]:
        """The columns of `roles`, as the accumulator takes them. Safe on any thread."""
        arrays = {field: _one_array(column) for field, column in columns.items()}
        cleaned = {}
        if "y_true" in arrays:
            cleaned["y_true"] = values.labels(arrays.pop("y_true"), self._positive())
        decimal = self.decimal or values.decimal_mark(arrays.values())
        return cleaned | {field: values.numbers(a, field, decimal) for field, a in arrays.items()}

    def count(self, state: BinaryMetrics, cleaned: Mapping[str, Any]) -> None:
        """Add what `clean` gave to `state`."""
        if self.trials is None:
            state.update_many(**cleaned)
        else:
            state.update_counts(**cleaned)

    def _positive(self) -> values.Label | None:
        label = self.pos_label
        return values.parse_label(label) if isinstance(label, str) else label


def _one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
