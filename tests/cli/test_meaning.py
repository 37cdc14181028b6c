"""Columns that mean something else than their names suggest. Advice is tested by following it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.io.job import Job

INPUTS = Path(__file__).parent / "inputs"
Y = np.array([0, 0, 0, 0, 0, 1, 1, 1, 0, 1])
P = np.array([0.02, 0.1, 0.2, 0.35, 0.6, 0.45, 0.7, 0.85, 0.05, 0.9])
# An option with a value that can be typed as it stands.
ADVICE = re.compile(
    r"(--[a-z-]+) (?:to )?('[^']*'|-?\d[-\d,]*|confidence|percent|probability|unknown)"
    r"|(--same-order)"
)


def command(text):
    return ["report", *(INPUTS / x if (INPUTS / x).is_file() else x for x in shlex.split(text))]


def first_advice(error):
    """The options in the first sentence that gives any, up to its first alternative."""
    sentence = next(x for x in re.split(r"\. |, or ", error) if ADVICE.search(x))
    return shlex.split(" ".join(" ".join(each) for each in ADVICE.findall(sentence)))


def assert_right(report, y=Y, p=P):
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, p), abs=1e-6)
    assert report["log_loss"] == pytest.approx(metrics.log_loss(y, p))
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(y, p >= 0.5))


def write(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


def model(size, seed=0, shift=0.0, spread=1.5):
    rng = np.random.default_rng(seed)
    p = 1 / (1 + np.exp(-rng.normal(shift, spread, size)))
    return (rng.random(size) < p).astype(int), p


@pytest.mark.parametrize(
    "text",
    [
        "pycaret3.csv --label churn --score prediction_score --prediction prediction_label",
        "pycaret3.csv --label churn --score prediction_score",
        "fasttext.txt --label 1 --prediction 2 --score 3 --pos-label __label__yes",
        "pycaret2.csv --label Churn",
        "hard_beside_proba.csv",
        "wrong_class.csv",
        "percent_bare.csv",
        "order_scores.txt --labels order_labels.txt",
        "order_scores.txt --labels order_labels.txt --on-timeout unknown",
        "order_preds.csv --score p1 --labels order_truth.csv",
    ],
)
def test_a_misreading_stops_and_its_advice_is_right(run, figures, text):
    refused = run(*command(text))
    assert refused.code == 1
    assert_right(figures(*command(text), *first_advice(refused.err)))


@pytest.mark.parametrize(
    "text",
    [
        "pycaret2.csv --label Churn --prediction Label --score-type confidence",
        "pycaret3.csv --label churn --score-type confidence",
        "actual_beside_label.csv --label actual",
        "actual_beside_label.csv --prediction label --score probability",
        "h2o.csv --score p*",
        "submission.csv --labels solution.csv --on-timeout unknown --score target --by Usage",
    ],
)
def test_options_settle_it(figures, text):
    assert_right(figures(*command(text)))


def test_a_label_that_may_be_the_prediction_is_asked_about(run):
    assert "1 'actual', 2 'label'. Give --label" in run(*command("actual_beside_label.csv")).err
    assert "give --label the true one, --prediction 'Label'" in run(*command("pycaret2.csv")).err


@pytest.mark.parametrize(
    ("text", "auc"),
    [
        ("pycaret2.csv --score-type probability", 0.396),
        ("hard_beside_proba.csv --score prediction", 0.792),
        ("actual_beside_label.csv --label label", 1),
        ("wrong_class.csv --score probability", 0.042),
    ],
)
def test_an_explicit_option_wins(figures, text, auc):
    report = figures(*command(text))
    assert report["roc_auc"] == pytest.approx(auc, abs=1e-3)
    assert any("other class" in note for note in report["notes"]) == ("wrong" in text)


@pytest.mark.parametrize("shift", [-2, 0, 2])
@pytest.mark.parametrize(
    ("header", "options"),
    [
        (("actual", "predicted", "prediction"), ""),  # Weka
        (("gold", "label", "score"), "--label gold"),  # a Hugging Face pipeline
        (("churn", "prediction_label", "score"), "--label churn --prediction prediction_label"),
    ],
)
def test_confidences_are_caught_at_any_balance(run, figures, shift, header, options):
    y, p = model(500, shift=shift)
    columns = zip(header, (y, (p >= 0.5).astype(int), np.maximum(p, 1 - p)), strict=True)
    arguments = ["report", write("a.csv", **dict(columns)), *options.split(), "--score", header[2]]
    advice = first_advice(run(*arguments).err)
    assert_right(figures(*arguments, *advice), y, p)


@pytest.mark.parametrize("size", [2, 5, 10, 30, 1000])
def test_honest_models_are_not_doubted(size):
    for seed in range(10):
        for shift, spread in [(0, 1.5), (0, 0.05), (-3, 1), (3, 0.5), (1, 0.2)]:
            y, p = model(size, seed, shift, spread)
            table = pa.table({"label": y, "score": p, "predicted": p >= np.median(p)})
            for job in (Job(), Job(score="score", prediction="predicted")):
                job = job.for_header(table.column_names)
                job.update(state := job.new_state(), table)
                assert job.check_meaning(state) == []


def test_padding_is_left_out_or_kept_on_request(run, figures):
    arguments = command("padding.csv --prediction pred")
    leave_out, keep = re.findall(r"--where '.*?'|--classes \S+\d", run(*arguments).err)
    report = figures(*arguments, *shlex.split(leave_out))
    assert (report["accuracy"], report["left_out"]) == (1, 2)
    assert figures(*arguments, *keep.split())["accuracy"] == 0.6
    padded = write("a.csv", Target=[*Y, -100.0], score=[*P, 0.5])
    assert_right(figures("report", padded, *first_advice(run("report", padded).err)))


def test_rounding_error_is_clipped_and_counted(figures):
    report = figures(*command("just_over_one.csv"))
    assert_right(report, p=np.array([*P[:-1], 1]))
    assert report["rounded_scores"] == 1


@pytest.mark.parametrize(
    ("where", "count"),
    [
        (["n=-100"], 3), (["n != -100.0"], 7), (["n=7"], 1), (["n=007"], 1), (["n="], 1),
        (["n=7", "n=8"], 2), (["n!=7", "n!=8"], 8), (["n=-100", "label=yes"], 1), (["n=a=b"], 1),
    ],
)  # fmt: skip
def test_where_compares_values_as_people_do(figures, where, count):
    cells = ["-100", "-100.0", "7", "007", "", " -100", "8", "a=b", "x", "X"]
    options = [part for each in where for part in ("--where", each)]
    report = figures("report", write("a.csv", label=Y, score=P, n=cells), *options)
    assert (report["count"], report["left_out"]) == (count, 10 - count)


def test_where_notes_a_value_that_nearly_matches(figures):
    name = write("a.csv", label=Y, score=P, split=["Test.", *["test"] * 9])
    assert (
        "'Test.' is spelt almost" in figures("report", name, "--where", "split=test")["notes"][-1]
    )


def test_where_passes_over_bad_rows_and_keeps_line_numbers(run):
    name = write("a.csv", label=[9, 0, 1], score=["junk", 0.1, -3], part=["a", "b", "b"])
    assert "line 4, 'score' is -3" in run("report", name, "--where", "part=b").err
    assert "None of the 3 rows" in run("report", name, "--where", "part=B").err
    assert "FIELD=VALUE" in run("report", name, "--where", "score>=0.5").err
    job = Job(where="part=b")
    with pytest.raises(InputError, match=r"y_score\[2\]"):
        job.update(job.new_state(), pa.Table.from_pandas(pd.read_csv(name)))


def test_same_order_spans_chunks_and_files(run, figures):
    y, p = model(300_000)
    part = np.arange(len(y)) % 3
    pd.DataFrame({"target": p[:7]}).to_parquet("p1.parquet")
    pd.DataFrame({"target": p[7:]}).to_parquet("p2.parquet")
    write("y1.csv", target=y[:290_000], part=part[:290_000])
    write("y2.csv", part=part[290_000:], target=y[290_000:])
    options = ["--same-order", "--score", "target", "--where", "part!=1", "--labels"]
    assert_right(figures("report", "p*.parquet", *options, "y*.csv"), y[part != 1], p[part != 1])
    assert "300,000 rows of predictions and 290,000" in run("report", "p*", *options, "y1.csv").err
    assert "7 rows of predictions and 300,000" in run("report", "p1*", *options, "y*").err


@pytest.mark.parametrize("titles", [("id", "ID"), ("request_id", "id")])
def test_same_order_checks_the_ids_that_both_files_have(run, figures, titles):
    y, p = model(500)
    ids, order = np.arange(500), np.r_[:300, 499:299:-1]
    pd.DataFrame({titles[0]: ids, "score": p}).to_parquet("p.parquet")
    write("same.csv", **{"label": y, titles[1]: np.where(ids == 7, np.nan, ids)})
    write("other.csv", **{"label": y[order], titles[1]: order})
    arguments = ["report", "p.parquet", "--labels"]
    assert_right(figures(*arguments, "same.csv", "--same-order"), y, p)
    refused = run(*arguments, "other.csv", "--same-order")
    assert refused.code == 1
    assert "row 301: The id is '300', but that row of the labels has '499'" in refused.err
    advice = first_advice(refused.err.partition("Leave out --same-order.")[2])
    assert_right(figures(*arguments, "other.csv", *advice), y, p)


@pytest.mark.parametrize("shift", [-2, 0, 2])
def test_confidences_in_percent_stop_until_they_are_read_rightly(run, figures, shift):
    y, p = model(500, shift=shift)
    name = write("a.csv", y_true=y, predicted=p >= 0.5, score=100 * np.maximum(p, 1 - p))
    refused = run("report", name, *first_advice(run("report", name).err))
    assert refused.code == 1
    assert_right(figures("report", name, *first_advice(refused.err)), y, p)
    y, p = y[p >= 0.5], p[p >= 0.5]
    flagged = write("b.csv", label=y, score=100 * p)
    assert_right(figures("report", flagged, "--score-type=percent"), y, p)


def test_a_confidence_on_neither_scale_is_refused(run):
    name = write("a.csv", y_true=[0, 1], predicted=[0, 1], score=[80, 30])
    assert "Divide the column by 100" in run("report", name, "--score-type=confidence").err


def test_one_of_two_logits_gets_a_note_that_names_both(figures):
    y, p = model(300)
    offset = np.random.default_rng(1).normal(size=300)
    logits = np.column_stack([np.log(1 - p) + offset, np.log(p) + offset]).tolist()
    arguments = ["report", write("a.csv", label=y, logits=logits), "--score-type=logit"]
    (note,) = (x for x in figures(*arguments, "--score=logits.1")["notes"] if "log-odds" in x)
    report = figures(*arguments, *first_advice(note))
    assert report["log_loss"] == pytest.approx(metrics.log_loss(y, p))
    assert not any("log-odds" in x for x in report["notes"])


def test_score_columns_are_matched_to_classes_by_name_under_any_prefix(figures):
    name = write("a.csv", label=np.array(["cat", "dog"])[Y], net_dog=P, net_cat=1 - P)
    report = figures("report", name, "--score=net_*", "--classes=cat,dog")
    assert report["log_loss"] == pytest.approx(metrics.log_loss(Y, P))


def test_a_label_files_column_slices_and_selects(run, figures):
    arguments = command("submission.csv --labels solution.csv --score target --on-timeout")
    truth = pd.read_csv(INPUTS / "solution.csv").sort_values("id")
    is_public = (truth["Usage"] == "Public").to_numpy()
    report = figures(*arguments, "unknown", "--where", "usage=Public")
    assert_right(report, Y[is_public], P[is_public])
    slices = figures(*arguments, "unknown", "--by", "Usage")["slices"]
    assert sorted(each["count"] for each in slices) == sorted(truth["Usage"].value_counts())
    assert "no value for it" in run(*arguments, "negative", "--where", "Usage=Public").err


def test_compare_takes_a_sampling_rate_for_each_model(run, figures):
    y, p = model(300)
    name = write("a.csv", label=y, a=p, b=p / (p + 0.1 * (1 - p)), c=np.maximum(p, 1 - p))
    rate = "--negative-sampling-rate"
    report = figures("compare", name, "--score", "a,b", rate, 1, rate, 0.1)
    assert report["log_loss_difference"] == pytest.approx(0, abs=1e-9)
    result = run("compare", name, "--score", "a,c")
    assert "confidences" in result.out + result.err


def test_dask_follows_the_same_rules():
    dd = pytest.importorskip("dask.dataframe")
    from streammetrics.integrations.dask import evaluate

    frame = dd.from_pandas(pd.read_csv(INPUTS / "pycaret2.csv"), npartitions=5)
    with pytest.raises(StreamMetricsError, match="confidences"):
        evaluate(frame, label="Churn", scheduler="sync")
    state = evaluate(
        frame, label="Churn", score_type="confidence", where="age!=30", scheduler="sync"
    )
    assert state.log_loss() == pytest.approx(metrics.log_loss(Y[1:], P[1:]))


def test_wekas_advice_needs_no_score_option(run, figures):
    y, p = model(500)
    name = write("a.csv", actual=y, predicted=p >= 0.5, prediction=np.maximum(p, 1 - p))
    assert_right(figures("report", name, *first_advice(run("report", name).err)), y, p)


@pytest.mark.parametrize("shift", [-2, 0, 1, 2])
def test_confidences_stop_with_no_predicted_class_but_flagged_events_do_not(run, figures, shift):
    y, p = model(2000, shift=shift, spread=2)
    refused = run("report", write("a.csv", label=y, score=np.maximum(p, 1 - p)))
    assert refused.code == 1
    assert "confidences" in refused.err
    y, p = y[p >= 0.5], p[p >= 0.5]
    assert_right(figures("report", write("a.csv", label=y, score=p)), y, p)


def test_a_label_that_is_the_thresholded_score_stops(run, figures):
    y, p = model(500)
    name = write("a.csv", churn=y, label=p >= 0.5, probability=p)
    assert "looks like the predicted class" in run("report", name).err
    assert_right(figures("report", name, "--label", "churn"), y, p)
    assert figures("report", name, "--label", "label")["roc_auc"] == 1
    clear = write("b.csv", id=y, label=y, probability=0.1 + 0.8 * y)
    assert figures("report", clear)["roc_auc"] == 1


def test_classes_that_are_spelt_in_two_ways_stop(run, figures):
    arguments = ["report", write("a.csv", y_true=Y, pred=[f"LABEL_{y}" for y in Y])]
    arguments += ["--prediction", "pred"]
    assert "share no class" in run(*arguments).err
    assert figures(*arguments, "--classes", "0,1,LABEL_0,LABEL_1")["accuracy"] == 0


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_classes_sorted_by_score_are_named_by_their_labels(run, figures, form):
    cells = [[{"label": "NEG", "score": 1 - p}, {"label": "POS", "score": p}] for p in P.tolist()]
    frame = pd.DataFrame({"y": Y, "out": [sorted(x, key=lambda c: -c["score"]) for x in cells]})
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_parquet("a.parquet")
    frame.to_csv("a.csv", index=False)
    arguments = ["report", f"a.{form}", "--score"]
    assert "'out.0.label', 'out.NEG.score', 'out.POS.score'." in run(*arguments, "out").err
    assert_right(figures(*arguments, "out.POS.score"))


SITES = ["{}"] * 8 + ['{"site": "uk"}'] * 2


@pytest.mark.parametrize("match", ["--same-order", "--on-timeout=unknown"])
def test_a_label_files_dotted_name_must_lead_somewhere(run, figures, match):
    arguments = ["report", write("a.csv", id=range(10), score=P), match, "--labels"]
    arguments += [write("b.csv", id=range(10), label=Y, meta=SITES), "--by"]
    assert "b.csv: No row has a value at 'meta.sight'" in run(*arguments, "meta.sight").err
    assert [each["count"] for each in figures(*arguments, "meta.site")["slices"]] == [8, 2]


def test_a_dotted_name_must_lead_somewhere_in_a_first_batch():
    table = pa.table({"label": Y, "score": P, "meta": SITES})
    job = Job(by="meta.sight")
    with pytest.raises(StreamMetricsError, match=r"No row has a value at 'meta\.sight'"):
        job.update(job.new_state(), table)
    job = Job(by="meta.site")
    job.update(state := job.new_state(), table)
    job.update(state, table[:3])
    assert (state.count, state["uk"].count) == (13, 2)
    job = Job(feed="labels", label="meta.sight", id="score", timed=False)
    with pytest.raises(StreamMetricsError, match="No row has a value"):
        job.update(job.new_join("1h", "unknown"), table)


def test_a_dotted_name_must_lead_somewhere_in_some_dask_partition():
    dd = pytest.importorskip("dask.dataframe")
    from streammetrics.integrations.dask import evaluate

    frame = dd.from_pandas(pd.DataFrame({"label": Y, "score": P, "meta": SITES}), npartitions=5)
    for options in ({"by": "meta.sight"}, {"where": "meta.sight!=uk"}, {"score": "meta.sight"}):
        with pytest.raises(StreamMetricsError, match=r"No row has a value at 'meta\.sight'"):
            evaluate(frame, scheduler="sync", **options)
    assert evaluate(frame, by="meta.site", scheduler="sync")["uk"].count == 2


def test_compare_converts_each_models_confidences(run, figures):
    y, a = model(300)
    b, words = a**2, np.array(["ham", "spam"], object)
    class_a, class_b = words[1 * (a >= 0.5)], words[1 * (b >= 0.5)]
    class_b[0] = None
    scores = {"a": np.maximum(a, 1 - a), "b": np.maximum(b, 1 - b)}
    name = write("a.csv", label=words[y], ca=class_a, cb=class_b, other=y, **scores)
    arguments = ["compare", name, "--score=a,b", "--pos-label=spam", "--score-type=confidence"]
    report = figures(*arguments, "--prediction", "ca", "--prediction", "cb")
    loss_a, loss_b = (metrics.log_loss(y[1:], p[1:]) for p in (a, b))
    assert (report["log_loss_difference"], report["skipped"]) == (pytest.approx(loss_a - loss_b), 1)
    assert "--prediction two columns" in run(*arguments).err
    assert "a third label" in run(*arguments, "--prediction", "ca,other").err
