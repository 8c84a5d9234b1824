import numpy as np
import pytest

import phifit as pf
from phifit.forecasting.replicates import Replicates


@pytest.mark.parametrize("copy_count", [2, 10])
def test_duplicated_rows_do_not_change_the_interval(daily, copy_count):
    expected = pf.Forecaster().fit(daily.past, daily.y).predict_interval(daily.future)
    model = pf.Forecaster().fit(daily.past.repeat(copy_count), daily.y.repeat(copy_count))
    np.testing.assert_allclose(model.predict_interval(daily.future), expected, atol=0.01)


@pytest.mark.parametrize(("common_std", "row_std"), [(0, 1), (1, 0.1), (0.7, 0.7)])
def test_interval_sums_the_common_and_the_row_variance(rng, common_std, row_std):
    times = np.arange(500).repeat(rng.integers(1, 12, 500))
    y = rng.normal(0, common_std, 500)[times] + rng.normal(0, row_std, len(times))
    lower, upper = pf.Forecaster(periods=None).fit(times, y).predict_interval([500])
    assert upper - lower == pytest.approx(2 * 1.645 * np.hypot(common_std, row_std), rel=0.12)


@pytest.mark.parametrize("levels", [(10, 100, 1000), (100, 130), (-5, 5)])
@pytest.mark.parametrize("day_count", [20, 200])
def test_stacked_series_are_rejected(rng, levels, day_count):
    days = np.tile(np.datetime64("2024-01-01") + np.arange(day_count), len(levels))
    y = np.repeat(levels, day_count) * rng.normal(1, 0.02, len(days))
    with pytest.raises(ValueError, match=rf"{day_count} duplicate times \(2024-01-01, 2024-01-02"):
        pf.Forecaster().fit(days, y)


def test_stacked_series_that_a_regressor_identifies_are_fitted(rng):
    store = np.repeat(["north", "south"], 100)
    y = np.where(store == "north", 100, 150) + rng.normal(size=200)
    model = pf.Forecaster().fit(np.tile(np.arange(100), 2), y, {"store": store})
    np.testing.assert_allclose(model.predict([100, 100], {"store": ["north", "south"]}), [100, 150], atol=1)


@pytest.mark.parametrize("time_count", [8, 12, 100])
@pytest.mark.parametrize("rows_per_time", [2, 3, 20])
def test_independent_replicates_are_not_classified_as_stacked_series(rng, time_count, rows_per_time):
    times = np.arange(time_count).repeat(rows_per_time)
    shape = (100, len(times))
    samples = [
        *rng.normal(size=shape),
        *rng.poisson(1.0, shape) * 1.0,
        *rng.lognormal(5 * times / time_count, 1, shape),
    ]
    replicates = Replicates.from_times(times)
    assert sum(replicates.find_stacked_rows(sample).size > 0 for sample in samples) <= 3
