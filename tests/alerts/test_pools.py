"""Each watched key is judged on exactly its own events."""

import numpy as np
import pandas as pd
import pytest

import streammetrics as sm
from streammetrics.alerts.pools import Pools
from streammetrics.alerts.states import Overall
from streammetrics.alerts.window import Window
from streammetrics.streams.slice_keys import field_values
from tests.model_kinds import BUILT_IN

FIELDS = ("a", "b", "c")
KINDS = ["binary", "logged", "multiclass", "comparison"]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", [BUILT_IN[name] for name in KINDS], ids=KINDS)
def test_a_block_of_a_slice_a_value_or_a_pair_has_its_own_events(kind, is_weighted):
    rng, pools = np.random.default_rng(0), Pools(100)
    pools.restart(kind.new())
    tables, begun = [], {}
    for number in range(8):
        keys = {field: rng.choice(["x", "y"], 400) for field in FIELDS}
        events = kind.events(rng, 400, False)
        weights = rng.choice([0.5, 2.0], 400) if is_weighted else None
        state = sm.Sliced(kind.new(), by=FIELDS)
        state.update_many(**events, sample_weight=weights, key=keys)
        tables.append(pd.DataFrame(keys).assign(weight=weights if is_weighted else 1.0))
        for key, block, *_ in pools.add(Window(state), 30, 0, number + 1).full:
            rows = pd.concat(tables[begun.get(key, 0) :])
            for field, value in ({} if key is Overall else field_values(FIELDS, key)).items():
                rows = rows[rows[field] == value]
            assert (block.count, block.total_weight) == (len(rows), rows.weight.sum()), key
            begun[key] = number + 1
    assert len(begun) == 1 + 6 + 12 + 8
