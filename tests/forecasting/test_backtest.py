from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import phifit as pf


def test_each_window_is_a_fit_to_the_rows_before_it(daily, rng):
    X = rng.normal(size=740)
    model = pf.Forecaster()
    result = model.backtest(daily.past, daily.y, X, horizon=timedelta(weeks=2), origins=2, level=0.8)
    assert not hasattr(model, "model_")
    np.testing.assert_array_equal(result.time, daily.past[-28:])
    np.testing.assert_array_equal(np.unique(result.origin), daily.past[[-29, -15]])

    model.fit(daily.past[:-14], daily.y[:-14], X[:-14])
    np.testing.assert_allclose(result.prediction[14:], model.predict(daily.past[-14:], X[-14:]))
    np.testing.assert_allclose(result.lower[14:], model.predict_interval(daily.past[-14:], X[-14:], 0.8)[0])
    np.testing.assert_allclose(result.naive[14:], np.tile(daily.y[-21:-14], 2))
    assert result.mae == np.abs(result.prediction - daily.y[-28:]).mean() < result.naive_mae
    assert 0.6 < result.coverage <= 1
    assert [line.split()[:2] for line in str(result).splitlines()[1:]] == [
        [str(daily.past[-29]), "14"],
        [str(daily.past[-15]), "14"],
        ["all", "28"],
    ]


def test_baseline_without_a_season_is_the_last_value():
    result = pf.Forecaster().backtest(np.arange(30), np.arange(30), horizon=3, origins=1)
    assert result.naive.tolist() == [26, 26, 26]


def test_level_near_one_is_printed_without_rounding():
    assert "in 99.9% interval" in str(pf.Forecaster().backtest(range(30), range(30), horizon=3, level=0.999))


def test_too_many_origins_are_rejected():
    with pytest.raises(ValueError, match="leave nothing to fit"):
        pf.Forecaster().backtest(np.arange(30), np.arange(30), horizon=10)


@pytest.mark.parametrize("frequency", ["bh", "B", "SMS"])
def test_horizon_counts_the_same_steps_as_future(rng, frequency):
    times = pd.date_range("2024", periods=200, freq=frequency)
    result = pf.Forecaster(periods=None).backtest(times, rng.normal(size=200), horizon=8, origins=2)
    np.testing.assert_array_equal(result.origin, times[[-17, -9]].repeat(8))


def test_empty_horizon_is_omitted_with_a_warning():
    times = np.r_[:30, 40:45]
    with pytest.warns(UserWarning, match="No rows fall in 2 of the 4"):
        pf.Forecaster().backtest(times, times, horizon=5, origins=4)
