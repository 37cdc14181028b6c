import signal

import pytest

from streammetrics.cli import main
from tests.servers import wait_until
from tests.serving import serving


def test_the_default_rules_find_the_campaign_and_nothing_is_left(tmp_path):
    work, temporary = tmp_path / "work", tmp_path / "temporary"
    temporary.mkdir()
    with serving(work, "--live", command="demo", environment={"TMPDIR": str(temporary)}) as demo:
        view = demo.get("/api/dashboard")
        assert "generated" in view["description"] and "generated" in demo.log
        firing = demo.get("/api/alerts", firing=True)
        assert {alert["slice"] for alert in firing} - {None} == {"spring-sale"}
        assert any("ROC AUC in slice" in alert["message"] for alert in firing)
        assert "campaign=spring-sale" in view["verdict"]["title"]

        def health():
            return demo.get("/api/health")["models"][0]

        wait_until(lambda: health()["counted"] > view["counted"])
        join = health()["join"]
        assert join["pending"] and join["accepted_labels"] == join["labels"]
        assert any(temporary.iterdir())
        assert demo.stop(signal.SIGHUP) == 0
    assert list(temporary.iterdir()) == []
    assert [path.suffix for path in work.iterdir()] == [".log"]


def test_options_of_the_report_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--live", "--html", "page.html"])
    assert "takes no --events or output" in capsys.readouterr().err
