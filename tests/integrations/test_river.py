import copy
import datetime as dt
import pickle

import numpy as np
import pytest
from river import (
    anomaly,
    bandit,
    datasets,
    evaluate,
    linear_model,
    model_selection,
    naive_bayes,
    neighbors,
    optim,
    preprocessing,
    tree,
    utils,
)
from river import metrics as theirs
from sklearn import metrics as sk

import streammetrics as sm
from streammetrics.integrations import river as ours
from streammetrics.integrations.river import live_state, running

PRINTED = {"ConfusionMatrix", "ClassificationReport"}
SHARED = [name for name in ours.__all__ if hasattr(theirs, name) and name not in PRINTED]


def arguments(name):
    if name == "MultiFBeta":
        return {"betas": {"a": 0.5, "b": 1, "c": 2}, "weights": {"a": 1, "b": 2, "c": 3}}
    return {"beta": 2.0} if "FBeta" in name else {}


def make(name, module=ours):
    return getattr(module, name)(**arguments(name))


def stream(metric, size=60, seed=0, weighted=False):
    """Events of the shape that this metric takes."""
    random = np.random.default_rng(seed)
    classes = [False, True] if isinstance(metric, theirs.base.BinaryMetric) else ["a", "b", "c"]
    for row in random.dirichlet(np.ones(len(classes)), size):
        scores = dict(zip(classes, row.tolist(), strict=True))
        y_pred = max(scores, key=scores.get) if metric.requires_labels else scores
        weight = int(random.integers(1, 9)) / 4 if weighted else 1.0
        yield classes[random.choice(len(classes), p=row)], y_pred, weight


def fed(metric, given):
    for event in given:
        metric.update(*event)
    return metric


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_every_prefix_and_window_matches_river(name, weighted):
    mine, river = make(name), make(name, theirs)
    rolling = utils.Rolling(type(mine), window_size=15, **arguments(name))
    assert mine.get() == 0.0
    given = list(stream(mine, weighted=weighted))
    for end, (y_true, y_pred, w) in enumerate(given, 1):
        for metric in (mine, river, rolling):
            metric.update(y_true=y_true, y_pred=y_pred, w=w)
        assert mine.get() == pytest.approx(river.get(), abs=1e-12)
        window = fed(make(name, theirs), given[max(end - 15, 0) : end])
        assert rolling.get() == pytest.approx(window.get(), abs=1e-12)
    for trait in ("requires_labels", "bigger_is_better", "works_with_weights"):
        assert getattr(mine, trait) == getattr(river, trait)
    for base in (theirs.base.BinaryMetric, theirs.base.MultiClassMetric):
        assert isinstance(mine, base) == isinstance(river, base)
    assert repr(mine)[:20] == repr(river)[:20]


@pytest.mark.parametrize("name", ours.__all__)
def test_metrics_merge_save_copy_and_clone(name):
    given = list(stream(make(name)))
    whole, first, second = (fed(make(name), part) for part in (given, given[:25], given[25:]))
    saved = sm.from_bytes(second.state.to_bytes())
    assert make(name).merge(first).merge(saved).get() == pytest.approx(whole.get())
    first.revert(*given[0])
    for twin in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert fed(twin, [given[0], *given[25:]]).get() == pytest.approx(whole.get())
    assert first.state.count == 24
    assert whole.clone().state.count == 0
    assert fed(whole.clone(), given).get() == whole.get()
    assert whole.clone(include_attributes=True).get() == whole.get()


@pytest.mark.parametrize("window", [3, 40, 10_000])
@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("ROCAUC", "roc_auc"),
        ("MultiClassROCAUC", "roc_auc"),
        ("LogLoss", "log_loss"),
        ("MacroF1", "f1"),
        ("CohenKappa", "kappa"),
    ],
)
def test_reading_after_every_event_gives_the_states_figure(name, figure, window, monkeypatch):
    monkeypatch.setattr(running, "MAX_FOLLOWED", 50)
    rolling = utils.Rolling(getattr(ours, name), window_size=window)
    for turn, (y_true, y_pred, _) in enumerate(stream(rolling.obj, 150)):
        if isinstance(y_pred, dict) and True in y_pred:
            y_pred = {True: round(y_pred[True], 1)}  # ties, and scores of 0 and 1
        rolling.update(y_true, y_pred, w=2.5 if turn == 100 else 1.0)
        if turn == 70:
            rolling.merge(fed(make(name), [(y_true, y_pred)]))
        expected = np.nan_to_num(getattr(rolling.state, figure)())
        assert rolling.get() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("window", [2500, 5000])
def test_frequent_readings_of_a_binned_auc_stay_close_and_seldom_build_a_state(window, monkeypatch):
    labels, scores = (column[:3000] for column in drifting(100_000, ties=False))
    metric = utils.Rolling(ours.ROCAUC, window_size=window, max_bins=2048)
    fed(metric, zip(labels[:2600], scores[:2600], strict=True)).get()
    monkeypatch.delattr(live_state.LiveState, "_build")
    for event in zip(labels[2600:], scores[2600:], strict=True):
        metric.update(*event)
        value = metric.get()
    assert value == pytest.approx(sk.roc_auc_score(labels[-window:], scores[-window:]), abs=2e-5)


def logistic(rate=0.01):
    return preprocessing.StandardScaler() | linear_model.LogisticRegression(optim.SGD(rate))


def test_rivers_n_thresholds_is_accepted_and_costs_no_accuracy():
    for metric in (ours.ROCAUC(n_thresholds=2, pos_val="a"), ours.ROCAUC(2, "a").clone()):
        for y_true, y_pred in zip("bbaa", (0.1, 0.4, 0.35, 0.8), strict=True):
            metric.update(y_true, y_pred)
        assert metric.get() == 0.75


def test_a_collection_with_rivers_own_in_progressive_validation():
    mixed = ours.ROCAUC() + theirs.ROCAUC() + ours.F1() + theirs.F1()
    values = evaluate.progressive_val_score(datasets.Phishing(), logistic(), mixed).get()
    assert values[::2] == pytest.approx(values[1::2])
    assert min(values) > 0.8
    assert mixed.clone().get() == [0.0] * 4


@pytest.mark.parametrize(
    "model", [naive_bayes.GaussianNB, tree.HoeffdingTreeClassifier, neighbors.KNNClassifier]
)
def test_classes_that_appear_as_a_model_learns(model):
    auc, loss = ours.MultiClassROCAUC(), ours.CrossEntropy()
    learner, labels, rows = model(), [], []
    for x, y in datasets.ImageSegments().take(120):
        scores = learner.predict_proba_one(x)
        auc.update(y, scores)
        loss.update(y, scores)
        if any(scores.values()):
            labels.append(y)
            rows.append(scores)
        learner.learn_one(x, y)
    matrix = [[row.get(name, 0.0) for name in sorted(set(labels))] for row in rows]
    assert auc.get() == pytest.approx(sk.roc_auc_score(labels, matrix, multi_class="ovr"))
    assert loss.get() == pytest.approx(sk.log_loss(labels, matrix))


def test_anomaly_scores_may_be_any_number():
    model = anomaly.OneClassSVM()
    assert ours.ROCAUC().works_with(model) and not ours.F1().works_with(model)
    given = [(0, -3.0), (1, 40.0), (0, 7), (1, np.float32(2.5))]
    assert fed(ours.ROCAUC(), given).get() == 0.75
    assert fed(ours.ROCAUC(decimals=-3), given).get() == 0.5
    assert ours.ROCAUC().merge(fed(ours.ROCAUC(), given)).merge(ours.ROCAUC()).get() == 0.75
    expected = sk.average_precision_score(*zip(*given, strict=True))
    assert fed(ours.AveragePrecision(), given).get() == pytest.approx(expected)


def test_overconfident_probabilities_keep_their_order():
    random = np.random.default_rng(0)
    logits = random.normal(20, 4, 5000)
    labels, scores = logits + random.normal(0, 4, 5000) > 20, 1 / (1 + np.exp(-logits))
    given = ((y, {True: p}) for y, p in zip(labels, scores, strict=True))
    expected = sk.roc_auc_score(labels, scores)
    assert fed(ours.ROCAUC(max_bins=256), given).get() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["Accuracy", "LogLoss"])
def test_model_selection_picks_as_with_rivers_own(name):
    def picks(module):
        models = [logistic(rate) for rate in (1e-5, 0.003, 0.05)]
        selectors = [
            model_selection.SuccessiveHalvingClassifier(
                copy.deepcopy(models), make(name, module), budget=300
            ),
            model_selection.BanditClassifier(
                models, make(name, module), bandit.EpsilonGreedy(0.2, burn_in=10, seed=1)
            ),
        ]
        data = list(datasets.Phishing().take(200))
        return [evaluate.progressive_val_score(data, s, theirs.F1()).get() for s in selectors]

    assert picks(ours) == picks(theirs)


def drifting(size, ties):
    """Scores that start widely spread, and end within a millionth of each other."""
    random = np.random.default_rng(1)
    labels = random.random(size) < 0.4
    spread = np.geomspace(1, 1e-6, size)
    scores = 0.3 + 0.03 * spread * (random.normal(size=size) + labels)
    if ties:
        scores[::7] = 0.25
        scores[3 : size // 3 : 11] = 0.2500001  # shares a wide bin with the other, and dies out
    return labels.tolist(), scores.tolist()


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("max_bins", [64, 500, 16384])
def test_a_rolling_auc_neither_blurs_nor_grows(max_bins, ties):
    window, (labels, scores) = 500, drifting(15_000, ties)
    rolling = utils.Rolling(ours.ROCAUC, window_size=window, max_bins=max_bins)
    sizes = []
    for end, event in enumerate(zip(labels, scores, strict=True), 1):
        rolling.update(*event)
        if end % 750:
            continue
        last = labels[end - window : end], scores[end - window : end]
        exact, (low, high) = sk.roc_auc_score(*last), rolling.state.roc_auc_bounds()
        assert low - 1e-12 <= exact <= high + 1e-12
        if max_bins >= window and end > 750:
            assert rolling.get() == pytest.approx(exact, abs=1e-12)
        if end >= 2 * window:
            fresh = sm.BinaryMetrics(score_type="rank", max_bins=max_bins)
            fresh.update_many(*last)
            assert rolling.get() == pytest.approx(fresh.roc_auc(), abs=1e-12)
            sizes.append(len(pickle.dumps(rolling.obj._live._kept)) + rolling.state.nbytes)
    assert max(sizes) < 1.5 * sizes[0]


@pytest.mark.parametrize("max_bins", [32, 16384])
def test_time_rolling_with_events_out_of_order(max_bins):
    labels, scores = drifting(3000, ties=True)
    seconds = np.arange(3000) - np.random.default_rng(2).integers(0, 150, 3000)
    rolling = utils.TimeRolling(ours.ROCAUC, period=dt.timedelta(seconds=300), max_bins=max_bins)
    for y, p, second in zip(labels, scores, seconds.tolist(), strict=True):
        rolling.update(y, p, t=dt.datetime(2026, 1, 1) + dt.timedelta(seconds=second))
    inside = seconds > seconds.max() - 300
    fresh = sm.BinaryMetrics(score_type="rank", max_bins=max_bins)
    fresh.update_many(np.array(labels)[inside], np.array(scores)[inside])
    assert rolling.state.count == inside.sum()
    # Tied scores that shared a bin in the first window may have traded a few events.
    assert rolling.get() == pytest.approx(fresh.roc_auc(), abs=1e-3 if max_bins < 300 else 1e-12)


def test_a_rolling_multiclass_auc_is_that_of_its_window():
    rolling = utils.Rolling(ours.MultiClassROCAUC, window_size=100, max_bins=16)
    given = list(stream(rolling.obj, 350))
    given[::5] = [("a", {"a": 0.5, "b": 0.25, "c": 0.25}, 1.0)] * 70
    fresh = fed(ours.MultiClassROCAUC(max_bins=16), given[-100:])
    assert fed(rolling, given).get() == pytest.approx(fresh.get(), abs=1e-12)


def test_an_occasional_revert_does_not_make_a_metric_keep_everything(monkeypatch):
    monkeypatch.setattr(live_state, "FIRST_REVIEW", 100)
    metric, (labels, scores) = ours.ROCAUC(), drifting(3000, ties=False)
    for position, event in enumerate(zip(labels, scores, strict=True)):
        metric.update(*event)
        if not position % 50:
            metric.revert(*event)
            metric.update(*event)
        assert len(metric._live._kept) <= 100
    assert metric.get() == pytest.approx(sk.roc_auc_score(labels, scores))


@pytest.mark.parametrize("reverted", [False, True])
def test_bad_events_are_refused_at_once_and_change_nothing(reverted):
    metric = fed(ours.LogLoss(), [(True, 0.9), (False, 0.2), (True, 0.6)])
    if reverted:
        metric.revert(True, 0.6)
    before = metric.get()
    for event in [(True, 1.5), (True, float("nan")), (True, 0.5, -1.0)]:
        with pytest.raises(sm.InputError):
            metric.update(*event)
    with pytest.raises(sm.InputError, match="not one that was counted"):
        metric.revert(True, 0.123)
    assert metric.get() == before


def test_a_named_positive_label():
    given = [("spam", "spam"), ("spam", "ham"), ("ham", "spam"), ("spam", "spam"), ("ham", None)]
    assert fed(ours.F1(pos_val="spam"), given).get() == pytest.approx(2 / 3)
    assert fed(ours.Accuracy(), given).get() == fed(theirs.Accuracy(), given).get() == 0.4
    loss = fed(ours.LogLoss(pos_val="spam"), [("spam", {"spam": 0.9, "ham": 0.1})])
    assert loss.get() == pytest.approx(-np.log(0.9))
    with pytest.raises(sm.MergeError, match="pos_val"):
        loss.merge(ours.LogLoss(pos_val="ham"))


def test_a_shared_matrix_and_the_printed_metrics():
    matrix = ours.ConfusionMatrix()
    f1, report = ours.MacroF1(cm=matrix), ours.ClassificationReport(cm=matrix)
    assert repr(matrix) == "" and repr(report) and f1.get() == 0.0
    y_true, y_pred = list("aabbc"), list("abbbc")
    fed(matrix, zip(y_true, y_pred, strict=True))
    assert f1.get() == pytest.approx(sk.f1_score(y_true, y_pred, average="macro"))
    assert repr(report) == sk.classification_report(y_true, y_pred, digits=4)
    assert (matrix["a"]["b"], matrix["b"]["a"], matrix["z"]["a"]) == (1, 0, 0)
    assert repr(matrix).splitlines()[2].split() == ["a", "1", "1", "0"]
    with pytest.raises(sm.StreamMetricsError, match=r"river\.metrics"):
        ours.F1(cm=theirs.ConfusionMatrix())


@pytest.mark.parametrize("name", ["ROCAUC", "AveragePrecision"])
def test_a_label_in_place_of_the_thresholds_is_refused(name):
    with pytest.raises(TypeError, match="pos_val"):
        getattr(ours, name)("spam")
