import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streammetrics as sm
from streammetrics.core.errors import InputError
from streammetrics.io.columns import values
from streammetrics.io.columns.names import ColumnError
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.job import Job
from tests.model_kinds import CLASSES, KINDS
from tests.same import assert_same


def parsed(*texts, decimal=None):
    column = pa.array(texts)
    return values.numbers(column, "y_score", decimal or values.decimal_mark([column])).tolist()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_floats_are_read_to_the_last_bit_with_either_mark(floats):
    assert parsed(*map(repr, floats)) == floats
    assert parsed(*(repr(x).replace(".", ",") for x in floats), decimal=",") == floats


def test_the_other_values_settle_a_doubtful_mark():
    assert parsed("1,234", "0,5") == [1.234, 0.5]
    assert parsed("1,234", "0.5") == [1234, 0.5]
    assert parsed("1.234", "1.234,5", "1 234", "\N{MINUS SIGN}7 %") == [1234, 1234.5, 1234, -0.07]
    with pytest.raises(InputError, match="decimals or thousands"):
        parsed("1,234", "5")


def test_the_scores_settle_the_mark_of_the_weights():
    columns = {"y_score": pa.array(["0,5"]), "sample_weight": pa.array(["1.200"])}
    assert Job().clean(columns)["sample_weight"].tolist() == [1200]


@pytest.mark.parametrize("text", ["1,2,3", "0.5x", "1 2", "e5", "%", "٣", "2024-05-01"])
def test_what_is_not_a_number_is_refused_with_its_position(text):
    with pytest.raises(InputError) as refusal:
        parsed("0.5", "NA", text)
    assert (refusal.value.position, refusal.value.value) == (2, text)


def test_a_pickled_job_counts_chunked_tables_with_nulls():
    job = pickle.loads(pickle.dumps(Job(score="chance", pos_label="spam")))
    batch = pa.table({"Label": ["ham", "spam", None, "spam"], "Chance": [0.2, 0.9, 0.5, None]})
    state = job.new_state()
    job.update(state, pa.concat_tables([batch, batch[:0], batch[1:]]))
    job.update(state, batch[:0])
    assert (state.count, state.skipped) == (3, 4)
    assert np.array_equal(state.confusion_matrix(), [[1, 0], [0, 2]])


def test_column_choice():
    header = ["y", "Label", "Score", "Probability", "a b", "A_B"]
    with pytest.raises(ColumnError, match="1 'y', 2 'Label'"):
        Job().find_columns(header)
    header.append("x")  # so y is a coordinate
    assert Job().find_columns(header) == {"y_true": 1, "y_score": 3}
    assert Job(score_type="logit").find_columns(header)["y_score"] == 2
    assert Job(label="1", score="A_B").find_columns(header) == {"y_true": 0, "y_score": 5}
    for score, message in [("ab", "Several"), ("8", "No column"), ("label", "cannot be both")]:
        with pytest.raises(ColumnError, match=message):
            Job(label="2", score=score).find_columns(header)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["7", "0", "1"], [0, 1]), (["7", "10", ""], [10, np.nan]), (["7", "?", "1"], [np.nan, 1])],
)
def test_labels_of_one_character_in_a_slice(texts, expected):
    assert np.array_equal(values.labels(pa.array(texts)[1:]), expected, equal_nan=True)


def counted(job, **columns):
    job = pickle.loads(pickle.dumps(job.for_header(list(columns))))
    state = job.new_state()
    job.update(state, pa.table(columns))
    return state


@pytest.mark.parametrize(
    "sites",
    [
        [1, 2, None],
        [1.0, 2.0, np.nan],
        ["1", "2", ""],
        ["1.0", " 2 ", "NULL"],
        pa.array(["1", "2", None]).dictionary_encode(),
        pa.array(["1", "2", None], pa.string_view()),
    ],
)
def test_keys_do_not_depend_on_a_columns_type(sites):
    state = counted(Job(by="site"), label=[0, 1, 1], score=[0.1, 0.2, 0.3], site=sites)
    assert set(state) == {"1", "2", None}


def test_an_accent_is_one_letter_however_it_was_typed():
    sites = ["Saint-\xc9", "Saint-E\u0301"]
    assert len(counted(Job(by="site"), label=[0, 1], score=[0.5, 0.5], site=sites)) == 1


def test_keys_that_only_look_alike_stay_apart():
    sites = ["1", "01", "1.10", "1.1", "NA", "None", "uk", "UK"]
    assert set(counted(Job(by="site"), label=[0] * 8, score=[0.5] * 8, site=sites)) == set(sites)


@pytest.mark.parametrize(
    ("names", "labels", "classes"),
    [
        (["p9", "p10"], [9, 10], [9, 10]),
        (["p10", "p11"], ["10", "11.0"], [10, 11]),
        (["prob_cat", "prob_cow"], ["cat", "cow"], ["cat", "cow"]),
        ([".pred_VF", ".pred_F"], ["VF", "F"], ["VF", "F"]),
        (["cat_score", "dog_score"], ["cat", "dog"], ["cat", "dog"]),
        (["Class1", "Class2"], ["Class1", "Class2"], ["Class1", "Class2"]),
        (["class_0", "class_1"], [0, 1], ["class_0", "class_1"]),
        (["pear", "plum"], ["pear", "plum"], ["pear", "plum"]),
        (["CAT", "DOG"], ["cat", "Dog"], ["CAT", "DOG"]),
        (["p0", "p1"], ["No", "YES"], [0, 1]),
        (["p_none", "p_some"], ["none", "some"], ["none", "some"]),
    ],
)
def test_score_columns_find_their_classes(names, labels, classes):
    scores = dict(zip(names, ([0.9, 0.2], [0.1, 0.8]), strict=True))
    state = counted(Job(score=names), label=labels, **scores)
    assert (state.labels, state.accuracy(), state.count) == (classes, 1.0, 2)


def test_yes_and_no_are_classes_beside_others_and_bits_beside_bits():
    words = ["yes", "No", "maybe"]
    assert counted(Job(prediction="p"), label=words, p=words).labels == ["maybe", "no", "yes"]
    assert counted(Job(prediction="p"), label=["Yes", "No"], p=[1, 0]).accuracy() == 1


def test_a_template_keeps_its_settings_and_the_columns_types():
    template = sm.Windowed(sm.Sliced(sm.BinaryMetrics(0.3, "yes"), by="site"), "1d")
    rows = {"won": ["yes", "no"], "p": [0.4, 0.1], "site": [7, 7], "date": ["2022-06-16"] * 2}
    state = counted(Job(template=template, label="won", score="p"), **rows)
    assert state.total()[7].accuracy() == 1
    assert template.count == 0


def test_templates_take_rows_of_scores_by_name_or_as_lists():
    job = Job(template=sm.MulticlassMetrics(["dog", "cat"]), score="cat,dog")
    assert counted(job, label=["cat"], cat=[0.9], dog=[0.1]).accuracy() == 1
    job = Job(template=sm.MulticlassMetrics(["dog", "cat"]))
    assert counted(job, label=["cat"], probability=[[0.1, 0.9]]).accuracy() == 1
    job = Job(template=sm.MultilabelMetrics(["a", "b"]), label=["a", "b"], score=["pa", "pb"])
    assert counted(job, a=[1, 0], b=[1, 1], pa=[0.9, 0.1], pb=[0.9, 0.1]).hamming_loss() == 0.25


def test_each_feed_of_a_join_reads_its_own_columns():
    job = Job(feed="predictions", by="site")
    join = job.new_join("1h", "negative")
    job.update(join, pa.table({"id": [1, 2], "p": [0.9, 0.1], "site": ["a"] * 2, "ts": [0, 0]}))
    Job(feed="positives").update(join, pa.table({"id": ["1.0"], "ts": [60]}))
    join.advance(3600)
    assert join.sink["a"].confusion_matrix().tolist() == [[1, 0], [0, 1]]


def as_columns(kind, events):
    """A table of the events with a column for each role, and the options that name those."""
    columns, options = {}, {}
    for each in kind.cls.inputs:
        if each.name in events and each.type == "row":
            options[each.role] = [f"{each.role}_{name}" for name in CLASSES]
            columns |= zip(options[each.role], events[each.name].T, strict=True)
        elif each.name in events:
            options[each.role], columns[each.role] = each.role, events[each.name]
    return pa.table(columns), options


@pytest.mark.parametrize("given_as", ["template", "accumulator"])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_counts_a_table_and_a_file_as_it_counts_arrays(name, given_as, tmp_path):
    kind, rng = KINDS[name], np.random.default_rng(0)
    events, weights = kind.events(rng, 200, False), rng.random(200)
    table, options = as_columns(kind, events)
    table = table.append_column("cost", [weights]).append_column("site", [["a", "b"] * 100])
    if given_as == "template":
        options["template"] = kind.new()
    else:
        options |= {"classes" if x == "labels" else x: value for x, value in kind.settings.items()}
        options["accumulator"] = kind.cls
    job = Job(weight="cost", by="site", **options)
    expected = kind.new()
    expected.update_many(
        **{x: column[::2] for x, column in events.items()}, sample_weight=weights[::2]
    )
    pyarrow.csv.write_csv(table, path := tmp_path / "events.csv")
    for state in (counted(job, **table.to_pydict()), evaluate_files(job, [str(path)]).state):
        saved = sm.from_bytes(state.to_bytes(), job.kinds)
        assert type(saved["a"]) is kind.cls
        assert saved["a"].figures() == pytest.approx(expected.figures(), nan_ok=True)


class Spam(sm.BinaryMetrics):
    def __init__(self, pos_label="spam", score_type="logit", **settings):
        super().__init__(pos_label=pos_label, score_type=score_type, **settings)


def test_a_subclass_keeps_its_own_defaults_and_takes_the_settings_of_its_base():
    rows = {"label": ["spam", "ham", "NA"], "logit": [3.0, 1.0, 0.0], "probability": [0, 1, 1]}
    expected = Spam(threshold=2.0, missing="skip")
    expected.update_many(["spam", "ham", None], rows["logit"])
    assert_same(counted(Job(accumulator=Spam, threshold=2.0), **rows), expected)


class Forecasts(sm.Accumulator):
    inputs = (sm.Input("forecast", "prediction"), sm.Input("sales", "label"))
    errors = sm.SubState()

    def __init__(self):
        super().__init__()
        self.errors = sm.Means("signed")

    def add(self, batch):
        self.errors.add(batch, signed=batch.columns[0] - batch.columns[1])


def test_inputs_may_have_any_names_and_order():
    state = counted(Job(accumulator=Forecasts), actual=["1,5", "2,5"], predicted=[4, 4])
    assert state.errors["signed"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": Spam(), "accumulator": Spam}, "not both"),
        ({"accumulator": Spam()}, "takes a class"),
        ({"template": Spam(), "threshold": 1.0}, "`threshold` would be ignored"),
        ({"accumulator": Spam, "prediction": "p"}, "`prediction` does not go with Spam"),
        ({"accumulator": Spam, "score": ["a", "b"]}, "`score` takes one column"),
        ({"accumulator": sm.Comparison, "score": "a"}, "compares two models"),
        ({"window": "1 month"}, "^window is '1 month'"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(settings, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        Job(**settings).new_state()
