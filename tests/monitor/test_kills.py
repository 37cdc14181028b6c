import pytest

from tests.monitor.feeds import Clicks
from tests.monitor.kills import agrees, reported, survive

CLICKS = Clicks.generate(20_000, seconds=900)  # more distinct scores than bins


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("kills") / "clicks.jsonl"
    path.write_bytes(CLICKS.lines())
    return reported(path)


@pytest.mark.parametrize("source", ["file", "http", "kafka", "redis", "join"])
def test_a_killed_monitor_ends_with_the_figures_of_report(source, tmp_path, expected, request):
    broker = request.getfixturevalue(source) if source in ("kafka", "redis") else None
    assert survive(source, tmp_path, CLICKS, kills=3, broker=broker)[0] == expected


@pytest.mark.parametrize(("source", "change"), [("join", "reload"), ("file", "delete")])
def test_so_does_one_that_is_killed_while_it_changes(source, change, tmp_path, expected):
    assert survive(source, tmp_path, CLICKS, kills=3, changes=[change])[0] == expected


@pytest.mark.parametrize("source", ["deletions", "late labels"])
def test_so_does_one_that_is_killed_while_it_amends(source, tmp_path, expected):
    assert agrees(survive(source, tmp_path, CLICKS, kills=3)[0], expected, source)
