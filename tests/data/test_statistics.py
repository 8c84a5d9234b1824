import numpy as np
import pytest

from phifit.data.sampling import draw_summary_sample
from phifit.data.statistics import (
    compute_knots,
    compute_mean_and_std,
    compute_median_and_robust_std,
    compute_weighted_quantiles,
    find_distinct_values,
)
from phifit.engine.dataset import InMemoryDataset
from tests.support import assert_close


@pytest.mark.parametrize("unit", [1e-200, 1.0, 1e200])
def test_weights_equal_repeated_rows_at_any_scale(unit, rng):
    X = 5 + rng.normal(size=(30, 2))
    counts = rng.integers(1, 4, 30)
    repeated = X.repeat(counts, axis=0)
    assert_close(np.array(compute_mean_and_std(unit * X, counts)) / unit, [repeated.mean(axis=0), repeated.std(axis=0)])


def test_constant_column_has_zero_std(rng):
    assert compute_mean_and_std(np.full((30, 1), 0.1), rng.random(30))[1] == 0


def test_quantiles_increase_strictly_with_ties():
    result = compute_weighted_quantiles(np.r_[np.zeros(97), 1, 2, 3], np.ones(100), np.linspace(0, 1, 9))
    assert (np.diff(result) > 0).all()
    assert_close(result[[0, -1]], [0, 3])


def test_sample_keeps_rare_values_and_the_total_weight(rng):
    X = np.c_[rng.normal(size=300_000), np.arange(300_000) == 123_456]
    sample = draw_summary_sample(InMemoryDataset({"X": X}), "X")
    assert len(sample) < len(X) / 4
    assert np.array_equal(np.ptp(sample["X"], axis=0), np.ptp(X, axis=0))
    assert sample["weight"].sum() == pytest.approx(len(X))
    assert sample["weight"] @ sample["X"][:, 1] == 1


def test_values_equal_up_to_rounding_are_one_value():
    distinct, index = find_distinct_values(np.array([0.3, 0.1 + 0.2, np.float32(0.3), 0.0, 0.1 + 0.2 - 0.3, 0.7, 1.0]))
    assert_close(distinct, [0, 0.3, 0.7, 1])
    assert index.tolist() == [1, 1, 1, 0, 0, 2, 3]


@pytest.mark.parametrize(
    "column", [1.7e9 + np.arange(200) / 1000, np.geomspace(1e-9, 1, 200), 1e6 + np.arange(200) / 8]
)
def test_offsets_and_long_tails_keep_their_resolution(column):
    assert len(find_distinct_values(column)[0]) == 200
    assert compute_mean_and_std(column[:, None], np.ones(200))[1] == pytest.approx(column.std(), 1e-4)


def test_robust_std_ignores_rounding_error():
    column = np.r_[np.full(45, 0.3), np.full(45, 0.1 + 0.2), np.linspace(1, 2, 10)]
    assert compute_median_and_robust_std(column[:, None], np.ones(100))[1] > 0.1


@pytest.mark.parametrize("tail_fraction", [0, 0.3])
def test_tied_value_takes_at_most_one_knot_interval(tail_fraction, rng):
    column = np.r_[np.full(900, -999.0), rng.random(100)]
    knots = compute_knots(column, np.ones(1000), 12, tail_fraction)
    assert (np.diff(knots) > 0.02).all()
    assert np.sum(knots < 0) <= 2
