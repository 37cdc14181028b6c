"""The progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def progress_bar(paths: Sequence[str]) -> Iterator[Callable[[int, int], None]]:
    """A function to call with the bytes and events read so far. It shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda bytes_read, events: None
        return
    from rich.console import Console
    from rich.progress import Progress

    from streammetrics.io.files.storage import file_size

    sizes = [file_size(path) for path in paths]
    size = None if None in sizes else sum(filter(None, sizes))
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=size)
        yield lambda bytes_read, events: bar.update(
            task, completed=bytes_read, description=f"{events:,} events"
        )
