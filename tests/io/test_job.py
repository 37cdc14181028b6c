import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streammetrics.core.errors import InputError
from streammetrics.io import values
from streammetrics.io.job import Job
from streammetrics.io.names import ColumnError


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
    assert Job().find_columns(header) == {"y_true": 1, "y_score": 3}
    assert Job(score_type="logit").find_columns(header)["y_score"] == 2
    assert Job(label="1", score="A_B").find_columns(header) == {"y_true": 0, "y_score": 5}
    for score, message in [("ab", "Several"), ("7", "No column"), ("label", "cannot be both")]:
        with pytest.raises(ColumnError, match=message):
            Job(score=score).find_columns(header)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["7", "0", "1"], [0, 1]), (["7", "10", ""], [10, np.nan]), (["7", "?", "1"], [np.nan, 1])],
)
def test_labels_of_one_character_in_a_slice(texts, expected):
    assert np.array_equal(values.labels(pa.array(texts)[1:]), expected, equal_nan=True)
