import pytest

EXACT = {"count", "skipped", "confusion_matrix", "roc_auc", "roc_auc_bounds"}


def assert_same(state, expected, exact=True):
    """Two states report the same: counts and AUC bit for bit if `exact`, sums to 1e-12."""
    _compare(state.report().to_dict(), expected.report().to_dict(), exact, ())


def assert_same_within_budget(part, expected):
    """A slice or a window has kept to its budget, which is the `max_bins` of `expected`."""
    assert len(part.bins().low) <= expected.max_bins
    part.limit_bins(expected.max_bins)
    assert_same(part, expected)


def _compare(got, wanted, exact, path):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), path
        for key in wanted.keys() - {"notes"}:
            _compare(got[key], wanted[key], exact, (*path, key))
    elif isinstance(wanted, list):
        assert len(got) == len(wanted), path
        for one, other in zip(got, wanted, strict=True):
            _compare(one, other, exact, path)
    elif isinstance(wanted, float) and "intervals" in path:  # square roots magnify rounding
        assert got == pytest.approx(wanted, rel=1e-6, abs=1e-7), path
    elif isinstance(wanted, float) and not (exact and path[-1] in EXACT):
        assert got == pytest.approx(wanted, rel=1e-12, abs=1e-14), path
    else:
        assert got == wanted, path
