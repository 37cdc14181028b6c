import re
import sqlite3
from pathlib import Path

import pytest

from streammetrics.monitor import store
from streammetrics.monitor.errors import StoreError


def test_too_old_a_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.24 or later"):
        store.Store(tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_no_statement_needs_a_later_sqlite():
    later = (
        r"on conflict do|\breturning\b|drop column|\biif\(|unixepoch|sqlite_schema| ->> |\) over \("
    )
    for file in Path(store.__file__).parent.glob("*.py"):
        for text in re.findall(r'"[a-z ][^"\n]*"', file.read_text("utf-8")):
            assert not re.search(later, text), file.name
