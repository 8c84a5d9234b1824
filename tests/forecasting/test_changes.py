"""Series whose recent behaviour differs from their history."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore:The history is too short", "ignore:The last values")


@pytest.mark.parametrize(("row_count", "shifted_count"), [(14, 5), (24, 4), (30, 12), (730, 5), (730, 10)])
@pytest.mark.parametrize("factor", [3, 0.4])
def test_recent_level_is_followed(rng, row_count, shifted_count, factor):
    days = pd.date_range("2021-01-04", periods=row_count + 14)
    expected = np.where(np.arange(len(days)) < row_count - shifted_count, 100, 100 * factor)
    model = pf.Forecaster().fit(days[:-14], rng.normal(expected, 1)[:-14])
    np.testing.assert_allclose(model.predict(days[-14:]), expected[-14:], rtol=0.08)
    np.testing.assert_array_equal(model.shifts_, days[[row_count - shifted_count]])


def test_excursion_like_earlier_ones_is_not_followed(rng):
    y = rng.normal(100, 1, 600)
    for start in (130, 290, 410, 594):
        y[start : start + 6] += 50
    model = pf.Forecaster(periods=None).fit(np.arange(600), y)
    assert model.predict([630]) == pytest.approx(100, abs=15)


@pytest.mark.parametrize(("factor", "run_length"), [(2, 5), (0, 6)])
def test_level_returns_after_a_promotion_or_closure_like_earlier_ones(rng, factor, run_length):
    days = pd.date_range("2022-01-03", periods=379)
    expected = np.where(days.day_of_week < 5, 100, 150)
    y = (expected * rng.normal(1, 0.05, 379))[:365]
    for start in (110, 235, 365 - run_length):
        y[start : start + run_length] *= factor
    model = pf.Forecaster().fit(days[:365], y)
    np.testing.assert_allclose(model.predict(days[365:]), expected[365:], rtol=0.1)


def test_interval_covers_a_return_from_a_probable_new_level(rng):
    days = pd.date_range("2022-01-03", periods=365)
    model = pf.Forecaster().fit(days, rng.normal(100, 5, 365) * np.where(np.arange(365) < 360, 1, 1.6))
    assert model.predict(model.future(1)) == pytest.approx(160, rel=0.1)
    assert model.predict_interval(model.future(1))[0] < 100


def test_two_spikes_near_the_end_are_not_a_level_shift(rng):
    y = rng.normal(100, 5, 300)
    y[[*range(10, 260, 19), -4, -1]] += 200
    model = pf.Forecaster(periods=None).fit(np.arange(300), y)
    assert model.predict([300, 310]) == pytest.approx(100, abs=5)


def test_last_value_is_a_shift_if_all_earlier_jumps_were(rng):
    y = rng.normal(100, 1, 300) + 30 * np.isin(np.arange(300), [60, 150, 210, 299]).cumsum()
    with pytest.warns(UserWarning, match="assumes a new level"):
        model = pf.Forecaster(periods=None).fit(np.arange(300), y)
    assert model.predict([305]) == pytest.approx(220, abs=5)
    assert model.predict_interval([305])[0] < 190


def test_recently_constant_amplitude_is_followed(rng, tmp_path):
    steps = np.arange(48 * 41)
    amplitudes = np.r_[rng.uniform(8, 36, 30), np.full(11, 36)][steps // 48]
    expected = 8 + amplitudes * np.maximum(0, -np.cos(2 * np.pi * steps / 48))
    y = expected + lfilter([0.3], [1, -0.8], rng.normal(size=len(steps)))
    model = pf.Forecaster(periods=48).fit(steps[:-48], y[:-48])
    prediction = model.predict(steps[-48:])
    assert np.abs(prediction - expected[-48:]).mean() < 0.8
    np.testing.assert_allclose(model.components(steps[-48:]).sum(axis=1), prediction)
    pf.save(model, tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict(steps[-48:]), prediction)


def test_new_phase_is_followed_within_four_cycles(rng):
    steps = np.arange(912)
    y = rng.normal(100 + 20 * np.sin(2 * np.pi * (steps + 6 * (steps >= 800)) / 24), 1, (3, 912))
    hours = pd.date_range("2024", periods=912, freq="h")
    results = [pf.Forecaster().backtest(hours, each, horizon=24, origins=1) for each in y]
    assert sum(result.mae for result in results) < 2 * sum(result.naive_mae for result in results)


def test_intervals_widen_with_the_recent_volatility(rng):
    series = rng.normal(0, np.where(np.arange(310) < 260, 1, 4), (10, 310))
    results = [pf.Forecaster(periods=None).backtest(np.arange(310), y, horizon=10, origins=1) for y in series]
    assert np.mean([result.coverage for result in results]) > 0.75


@pytest.mark.parametrize(("score", "low", "high"), [(1.5, 0, 0.3), (8, 0.9, 1.1)])
def test_drift_of_a_random_walk_is_extrapolated_only_if_significant(rng, score, low, high):
    drift = score / np.sqrt(200)
    increments = rng.normal(size=(10, 200))
    series = (increments - increments.mean(axis=1, keepdims=True) + drift).cumsum(axis=1)
    models = [pf.Forecaster(periods=None, power=1).fit(np.arange(200), y) for y in series]
    assert low < np.median([np.diff(model.predict([1000, 1001])) for model in models]) / drift < high


def test_new_value_of_a_piecewise_constant_series_is_followed():
    y = np.repeat([10.0, 9.2, 8.1, 5.7], [129, 10, 47, 4])
    assert pf.Forecaster(periods=None).fit(np.arange(190), y).predict([190, 200]) == pytest.approx(5.7, abs=0.05)


def test_interval_covers_the_start_of_a_season(rng):
    days = pd.date_range("2015", "2018-06-15")
    is_open = (days.month > 4) & (days.month < 11)
    series = is_open * (100 + lfilter([1], [1, -0.7], rng.normal(0, 10, (6, len(days)))))
    results = [pf.Forecaster().backtest(days, y, horizon=42, origins=1) for y in series]
    assert np.mean([result.coverage for result in results]) > 0.85


@pytest.mark.parametrize(
    ("slope", "plateau_length", "amplitude"), [(2, 3, 0), (5, 2, 0), (2, 6, 0), (-2, 12, 10), (2, 24, 0)]
)
def test_end_of_a_linear_trend_is_followed(rng, tmp_path, slope, plateau_length, amplitude):
    steps = np.arange(108)
    months = pd.date_range("2010", periods=108, freq="MS")
    expected = 400 + slope * np.minimum(steps, 95 - plateau_length) + amplitude * np.sin(steps * np.pi / 6)
    model = pf.Forecaster().fit(months[:96], rng.normal(expected, 0.5)[:96])
    prediction = model.predict(months[96:])
    np.testing.assert_allclose(prediction, expected[96:], atol=2)
    assert "Trend ended" in model.summary()
    pf.save(model, tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict(months[96:]), prediction)


def test_slower_trend_is_not_stopped(rng):
    steps = np.arange(108)
    expected = 100 + 2 * steps - 0.7 * np.maximum(steps - 83, 0)
    model = pf.Forecaster(periods=None).fit(steps[:96], rng.normal(expected, 0.5)[:96])
    np.testing.assert_allclose(model.predict(steps[96:]), expected[96:], atol=5)


@pytest.mark.parametrize("row_count", [101, 103, 104])
@pytest.mark.parametrize("factor", [4, 0.3])
def test_final_peak_of_the_previous_year_is_seasonal(rng, row_count, factor):
    weeks = pd.date_range("2021-01-03", periods=row_count + 20, freq="W")
    expected = np.where(weeks.isocalendar().week.between(47, 51), 100 * factor, 100)
    model = pf.Forecaster().fit(weeks[:-20], (expected * rng.lognormal(0, 0.05, len(weeks)))[:-20])
    np.testing.assert_allclose(model.predict(weeks[-20:]), expected[-20:], rtol=0.2)
    assert not len(model.shifts_)


@pytest.mark.parametrize("shift_index", [12, 15, 18])
def test_shift_within_two_cycles_is_not_extrapolated_as_a_trend(rng, shift_index):
    months = pd.date_range("2021", periods=36, freq="MS")
    expected = (100 + 40 * np.sin(np.arange(36) * np.pi / 6)) * np.where(np.arange(36) < shift_index, 1, 2)
    model = pf.Forecaster().fit(months[:24], expected[:24] * rng.lognormal(0, 0.04, 24))
    assert np.abs(model.predict(months[24:]) / expected[24:] - 1).mean() < 0.12
    np.testing.assert_array_equal(model.shifts_, months[[shift_index]])


def test_noise_after_a_short_first_stretch_is_not_a_run_of_outliers():
    months = pd.date_range("2021", periods=48, freq="MS")
    expected = (100 + 40 * np.sin(np.arange(48) * np.pi / 6)) * np.where(np.arange(48) < 27, 1, 2)
    model = pf.Forecaster().fit(months[:36], expected[:36] * np.random.default_rng(0).lognormal(0, 0.05, 36))
    np.testing.assert_allclose(model.predict(months[36:]), expected[36:], rtol=0.15)
