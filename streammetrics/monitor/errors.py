"""Why a monitor did not take something. In every case, none of it was counted."""

from ..core.errors import StreamMetricsError


class UnknownNameError(StreamMetricsError):
    """A model, a feed or a slice that the monitor does not have."""


class ConflictError(StreamMetricsError):
    """An idempotency key that was used for another body, or a sequence too old to be recognised."""


class StoreError(StreamMetricsError):
    """A state folder that is in use, or that holds something else."""


class ModelChanged(StoreError):
    """Settings under which new events would not add up with a model's history."""


class Unavailable(Exception):
    """The monitor cannot store anything just now. The same request may be sent again."""


class Overloaded(Unavailable):
    """Backpressure: too much is waiting to be stored."""


class ModelStopped(Unavailable):
    """One model takes nothing and answers nothing until someone acts. The text says how."""


class DiskFull(Unavailable):
    """There is no room for the store to grow."""
