import pytest

from streammetrics.monitor import inbox, judging


@pytest.fixture(autouse=True)
def _brisk_writer(monkeypatch):
    """A monitor in this process commits without waiting for more events."""
    monkeypatch.setattr(inbox, "LINGER", 0.01)
    monkeypatch.setattr(inbox, "TICK", 0.05)


@pytest.fixture(autouse=True)
def _judging_in_one_turn(monkeypatch):
    """Or what a commit has judged would depend on the machine's speed."""
    monkeypatch.setattr(judging, "STEP_SECONDS", 3600.0)
