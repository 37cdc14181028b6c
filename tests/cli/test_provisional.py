import pandas as pd

from benchmarks.bench_provisional import generate


def test_report_estimates_the_final_metrics(run, figures, tmp_path):
    feed = generate(0, size=20_000)
    rows = pd.DataFrame({"score": feed.score, "time": feed.time, "channel": feed.key})
    rows.to_csv("scores.csv", index_label="id")
    seen = feed.is_positive & (feed.label_time <= feed.now)
    pd.DataFrame({"time": feed.label_time})[seen].to_csv("clicks.csv", index_label="id")
    command = "report scores.csv --labels clicks.csv --timeout 30m --on-timeout negative"
    command = [*command.split(), "--by", "channel", "--window", "10m"]

    final, found = figures(*command), figures(*command, "--provisional")
    assert "provisional" not in final
    assert final["count"] < found["count"] == len(rows)
    low, high = found["intervals"]["actual_rate"]
    assert seen.mean() < low < feed.is_positive.mean() < high
    oldest, *_, newest = found["windows"]
    assert (oldest["provisional"], oldest["maturity"], newest["provisional"]) == (False, 1, True)
    assert 0.3 < newest["slices"][0]["maturity"] < 0.7

    shown = run(*command, "--provisional", "--html", "page.html").out
    for text in (shown, (tmp_path / "page.html").read_text("utf-8")):
        assert "(provisional)" in text
        assert "Maturity" in text


def test_rules_and_a_reference_judge_what_the_report_shows(figures):
    feed = generate(0, size=40_000, timeouts=0.5)
    rows = pd.DataFrame({"score": feed.score, "time": feed.time, "channel": feed.key})
    rows.assign(label=feed.is_positive).to_csv("good.csv", index=False)
    figures("report", "good.csv", "--by", "channel", "--save", "good.sm")
    is_hit = rows.channel == (broken := rows.channel.mode()[0])
    rows.loc[is_hit, "score"] = rows.score[is_hit].to_numpy()[::-1]
    rows.to_csv("scores.csv", index_label="id")
    seen = feed.is_positive & (feed.label_time <= feed.now)
    pd.DataFrame({"time": feed.label_time})[seen].to_csv("clicks.csv", index_label="id")
    command = [
        "report",
        "scores.csv",
        "--labels",
        "clicks.csv",
        "--on-timeout",
        "negative",
        "--by",
        "channel",
    ]

    early = "--timeout", "30m", "--provisional", "--reference", "good.sm"
    found = figures(*command, *early, "--fail-if", "roc_auc below 0.4")
    assert found["passed"] and found["explanation"]["cause"] == [{"channel": broken}]
    assert {row["figure"] for row in found["changes"]} == {"recall", "predicted_rate", "roc_auc"}
