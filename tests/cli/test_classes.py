from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics


def test_published_values_of_four_classes(figures, public_data):
    file = public_data / "yardstick_hpc_cv.csv"
    report = figures("report", file, "--score", "VF,F,M,L", "--one-vs-one")
    published = {
        "accuracy": 0.7086818575,
        "log_loss": 0.8021367509,
        "f1": 0.5704512091,
        "roc_auc": 0.8692636277,
        "one_vs_one_auc": 0.8288674724,
    }
    assert {name: report[name] for name in published} == pytest.approx(published, abs=1e-9)
    assert report["labels"] == ["VF", "F", "M", "L"]
    decided = figures("report", file, "--prediction", "pred")
    assert (decided["kind"], decided["f1"]) == ("ConfusionMatrix", pytest.approx(report["f1"]))


@pytest.mark.parametrize("beside", [(), ("--prediction", "predicted")])
def test_twenty_classes_by_a_pattern(figures, public_data, beside):
    report = figures("report", public_data / "20news_predictions.csv", "--score", "p*", *beside)
    assert report["labels"] == list(range(20))
    assert [report["accuracy"], report["f1"], report["log_loss"]] == pytest.approx(
        [0.9233935210, 0.9222013265, 0.7192930130], abs=1e-8
    )


def test_logged_decisions_beside_one_score(figures):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"label": random.choice(["ham", "spam"], 200), "score": random.random(200)})
    rows["acted"] = random.choice(["ham", "spam", None], 200)
    rows.to_csv("log.csv")
    options = ("--score", "score", "--prediction", "acted", "--pos-label", "spam")
    report, kept = figures("report", "log.csv", *options, "--save", "s"), rows.dropna()
    assert report["skipped"] == len(rows) - len(kept)
    assert report["f1"] == pytest.approx(metrics.f1_score(kept.label, kept.acted, pos_label="spam"))
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(kept.label, kept.score))
    assert figures("merge", "s", "s")["f1"] == pytest.approx(report["f1"])


def test_a_positive_label_makes_decisions_binary(figures, public_data):
    file = public_data / "yardstick_two_class.csv"
    report = figures("report", file, "--prediction", "predicted", "--pos-label", "Class1")
    rows = pd.read_csv(file)
    assert [report["mcc"], report["kappa"]] == pytest.approx([0.6768475603, 0.6748763727])
    assert report["recall"] == metrics.recall_score(rows.truth, rows.predicted, pos_label="Class1")


def test_logits_under_the_numbered_header_that_pandas_writes(figures):
    Path("f.csv").write_text("label,0,1\ncat,2,-1\ndog,5,6\n")
    report = figures("report", "f.csv", "--score=0,1", "--classes=cat,dog", "--score-type=logit")
    assert report["log_loss"] == pytest.approx(np.log1p(np.exp([-3, -1])).mean())


def test_an_id_as_the_label_meets_the_limit(run):
    Path("f.csv").write_text("id,pred\n" + "".join(f"u{i},u0\n" for i in range(9000)))
    result = run("report", "f.csv", "--label", "id", "--prediction", "pred")
    assert result.code == 1
    assert "line 4,098, 'id' is 'u4096', one more than the limit of 4,096 classes" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--score a,b", "line 3, 'label' is 'c', not one of the classes ('a', 'b')"),
        ("--score a,b --classes a,b,c", "--classes names 3 classes, but --score has 2 columns"),
        ("--score a,b --threshold 0.2", "Error: --threshold does not go with a score for each"),
        ("--score q*", "No column fits --score 'q*'"),
        ("--score a --score a", "twice"),
        ("--score a --pos-label a --max-bins 0", "Error: --max-bins is 0"),
        ("--score a --pos-label a --threshold 7", "Error: --threshold is 7"),
        ("--score a --pos-label a --window 1month", "Error: --window is '1month'"),
        ("--score a --pos-label a --window 1h --step 2h", "--window is 1h and --step is 2h"),
        ("--score a --pos-label a --time b", "--time needs --window"),
        ("--score a --pos-label a --by b --max-slices -1", "--max-slices is -1"),
        ("--score a --timeout 1h", "--timeout needs --labels"),
        ("--score a", "give --prediction, or a --score for each"),
    ],
)
def test_errors_name_the_option(run, options, message):
    Path("f.csv").write_text("label,a,b\na,0.9,0.1\nc,0.5,0.5\n")
    result = run("report", "f.csv", *options.split())
    assert (result.code, result.out) == (1, "")
    assert message in result.err
