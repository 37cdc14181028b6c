"""A quick shallow copy, since every window is made of several."""

from __future__ import annotations

from typing import TypeVar

Copied = TypeVar("Copied")


def shallow_copy(source: Copied) -> Copied:
    """An object with the same attributes. `copy.copy` would go through pickling's protocol."""
    twin = object.__new__(type(source))
    twin.__dict__ = source.__dict__.copy()
    return twin
