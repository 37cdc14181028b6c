import pytest

from streammetrics.monitor import inbox


@pytest.fixture(autouse=True)
def _brisk_writer(monkeypatch):
    """A monitor in this process commits without waiting for more events."""
    monkeypatch.setattr(inbox, "LINGER", 0.01)
    monkeypatch.setattr(inbox, "TICK", 0.05)
