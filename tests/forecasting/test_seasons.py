from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.forecasting.anomalies import find_seasonal_shifts
from phifit.forecasting.period_search import find_periods


@pytest.mark.parametrize("irregular", [False, True])
@pytest.mark.parametrize("period", [7, 12, 17.3, 50])
def test_period_is_detected_in_numeric_time(rng, period, irregular):
    def curve(t):
        return 10 + 0.01 * t + np.sin(2 * np.pi * t / period) + 0.5 * np.cos(4 * np.pi * t / period)

    times = rng.uniform(0, 600, 600) if irregular else np.arange(600)
    later = np.arange(600, 660)
    model = pf.Forecaster().fit(times / 4, curve(times) + rng.normal(0, 0.2, 600))
    assert list(model.periods_.values()) == pytest.approx([period / 4], rel=5e-3)
    assert np.abs(model.predict(later / 4) - curve(later)).mean() < 0.15


@pytest.mark.parametrize("periods", [(24, 168), (10, 37)])
def test_two_periods_are_detected(rng, periods):
    series = sum(np.sin(2 * np.pi * np.arange(1500) / period) for period in periods)
    assert find_periods(series + rng.normal(0, 0.3, 1500)) == list(periods)


def test_false_positive_rate_is_low_for_noise_and_random_walks(rng):
    noises = rng.normal(size=(30, 200))
    assert sum(bool(find_periods(series)) for series in [*noises, *noises.cumsum(axis=1)]) <= 3


def test_period_search_runs_when_no_calendar_season_applies(rng):
    years = np.arange("1900", "2020", dtype="datetime64[Y]")
    model = pf.Forecaster().fit(years, np.sin(2 * np.pi * np.arange(120) / 11) + rng.normal(0, 0.2, 120))
    assert list(model.periods_.values()) == pytest.approx([11 * 365.2425])


def test_explicit_periods_combine_with_auto(daily):
    model = pf.Forecaster(periods=["auto", timedelta(days=30)]).fit(daily.past, daily.y)
    assert list(model.periods_) == ["weekly", "period 30", "yearly"]
    assert list(pf.Forecaster(periods=7).fit(daily.past, daily.y).periods_) == ["weekly"]


def test_harmonics_stop_at_the_nyquist_frequency(rng):
    quarters = np.arange("2000-01", "2020-01", 3, dtype="datetime64[M]")
    assert "yearly (2 harmonics)" in pf.Forecaster().fit(quarters, rng.normal(size=80)).summary()


@pytest.mark.parametrize(
    ("frequency", "rows", "is_spike"),
    [
        ("MS", 120, lambda times: times.month == 12),
        ("5min", 2000, lambda times: (times.hour == 8) & (times.minute == 30)),
        ("D", 2000, lambda times: (times.month == 12) & (times.day == 25)),
    ],
    ids=["December", "08:30", "Christmas"],
)
@pytest.mark.filterwarnings("ignore:The history is too short")
def test_recurring_spike_is_modelled_as_seasonal(rng, frequency, rows, is_spike):
    times = pd.date_range("2015", periods=rows + rows // 5, freq=frequency)
    truth = 10.0 + 100 * is_spike(times)
    model = pf.Forecaster().fit(times[:rows], truth[:rows] + rng.normal(0, 0.3, rows))
    assert truth[rows:].max() == 110
    np.testing.assert_allclose(model.predict(times[rows:]), truth[rows:], atol=1.5)


@pytest.mark.parametrize("first_year", [2018, 2021])  # from 2021, both closures fall on weekends
def test_closure_on_two_christmases_is_seasonal(rng, first_year):
    days = pd.date_range(f"{first_year}", f"{first_year + 2}-12-31")
    expected = (200 + 30 * (days.day_of_week < 5)) * ~((days.month == 12) & (days.day == 25))
    model = pf.Forecaster().fit(days[:-30], (expected * rng.normal(1, 0.015, len(days)))[:-30])
    errors = np.abs(model.predict(days[-30:]) - expected[-30:])
    np.testing.assert_array_less(errors, np.where(expected[-30:] == 0, 1e-9, 5))


@pytest.mark.parametrize(("second_value", "other_count"), [(0, 6), (150, 0), (400, 0)])
def test_two_coincident_outliers_are_not_seasonal(rng, second_value, other_count):
    days = pd.date_range("2021", "2022-12-31")
    y = rng.normal(200, 3, len(days))
    y[rng.choice(len(days), other_count)] = 0
    y[[100, 465]] = 0, second_value
    assert pf.Forecaster().fit(days, y).predict(["2023-04-11"]) == pytest.approx(200, abs=5)


def test_season_longer_than_the_history_is_dropped_with_a_warning(daily):
    with pytest.warns(UserWarning, match="too short for the 'yearly' season"):
        model = pf.Forecaster().fit(daily.past[:200], daily.y[:200])
    assert list(model.periods_) == ["weekly"]
    assert "too short for the 'yearly' season (0.55 cycles)" in model.summary()


def test_history_longer_than_the_grid_is_tuned_on_wider_cells(rng, monkeypatch):
    monkeypatch.setattr("phifit.forecasting.grid.MAX_CELLS", 500)
    monkeypatch.setattr("phifit.forecasting.specification.MAX_CELLS", 500)
    steps = np.arange(3100)
    truth = np.sin(2 * np.pi * steps / 200)
    model = pf.Forecaster(periods=200).fit(steps[:3000], truth[:3000] + rng.normal(0, 0.3, 3000))
    assert np.abs(model.predict(steps[3000:]) - truth[3000:]).mean() < 0.08
    assert np.ptp(model.predict_interval([3000])) == pytest.approx(1.1, abs=0.15)


@pytest.mark.parametrize(
    ("frequency", "rows", "days"),
    [("D", 300, 10), ("D", 800, 30), ("D", 800, 29.53), ("B", 400, 10), ("h", 1000, 0.3)],
)
@pytest.mark.filterwarnings("ignore:The history is too short")
def test_period_is_detected_in_addition_to_calendar_seasons(rng, frequency, rows, days):
    times = pd.date_range("2020", periods=rows + 60, freq=frequency)
    truth = 100 + 10 * np.sin(2 * np.pi * ((times - times[0]) / timedelta(days)).to_numpy())
    model = pf.Forecaster().fit(times[:rows], truth[:rows] + rng.normal(size=rows))
    additional = [period for name, period in model.periods_.items() if name not in ("daily", "weekly", "yearly")]
    assert additional == pytest.approx([days], rel=2e-3)
    assert np.abs(model.predict(times[rows:]) - truth[rows:]).mean() < 0.6


@pytest.mark.parametrize(("frequency", "rows"), [("MS", 100), ("D", 200), ("D", 800), ("h", 500)])
@pytest.mark.filterwarnings("ignore:The history is too short")
def test_noise_and_random_walks_get_no_additional_period(rng, frequency, rows):
    times = pd.date_range("2010", periods=rows, freq=frequency)
    noises = rng.standard_t(4, (3, rows))
    for y in *noises, *noises.cumsum(axis=1):
        assert set(pf.Forecaster().fit(times, y).periods_) <= {"daily", "weekly", "yearly"}


@pytest.mark.parametrize("periods", ["auto", ["auto", "monthly"]])
@pytest.mark.parametrize("day", ["is_month_start", "is_month_end"])
def test_day_of_month_effect_is_detected(rng, periods, day):
    times = pd.date_range("2020", periods=900)
    truth = 100 + 50 * getattr(times, day)
    model = pf.Forecaster(periods=periods).fit(times[:800], truth[:800] + rng.normal(size=800))
    assert list(model.periods_) == ["weekly", "monthly", "yearly"]
    np.testing.assert_allclose(model.predict(times[800:]), truth[800:], atol=1.5)


def test_season_longer_than_the_grid_is_fitted(rng, monkeypatch):
    monkeypatch.setattr("phifit.forecasting.grid.MAX_CELLS", 400)
    monkeypatch.setattr("phifit.forecasting.specification.MAX_CELLS", 400)
    steps = np.arange(1550)
    truth = np.sin(2 * np.pi * steps / 4) + 3 * np.sin(2 * np.pi * steps / 500)
    model = pf.Forecaster(periods=[4, 500]).fit(steps[:1300], rng.normal(truth[:1300], 0.3))
    assert list(model.periods_.values()) == [4, 500]
    assert np.abs(model.predict(steps[1300:]) - truth[1300:]).mean() < 0.1


def test_nights_and_weekends_count_towards_the_yearly_season(rng):
    days = np.datetime64("2022-01-03") + np.arange(590)
    times = (days[np.is_busday(days), None] + np.arange(9, 13).astype("timedelta64[h]")).ravel()
    elapsed_days = (times - times[0]) / np.timedelta64(1, "D")
    expected = 100 + 30 * np.sin(2 * np.pi * elapsed_days / 365.25)
    is_history = elapsed_days < 500
    model = pf.Forecaster().fit(times[is_history], rng.normal(expected[is_history], 5))
    assert "yearly" in model.periods_
    assert np.abs(model.predict(times[~is_history]) - expected[~is_history]).mean() < 2


@pytest.mark.parametrize("week_count", [4, 13, 52])
@pytest.mark.parametrize(("old_factor", "new_factor"), [(1, 0), (0, 1), (1, 0.6)])
@pytest.mark.parametrize("weekdays", [[6], [5, 6]])
def test_persistent_change_of_a_weekday_is_forecast(rng, tmp_path, weekdays, old_factor, new_factor, week_count):
    days = pd.date_range("2021-01-04", periods=1120)
    steps = np.arange(len(days))
    factors = np.where(steps < 1092 - 7 * week_count, old_factor, new_factor)
    truth = np.where(days.day_of_week < 5, 230, 200) * np.where(days.day_of_week.isin(weekdays), factors, 1)
    model = pf.Forecaster().fit(days[:1092], (truth * rng.normal(1, 0.03, len(days)))[:1092])
    prediction = model.predict(days[1092:])
    assert prediction == pytest.approx(truth[1092:], abs=10)
    pf.save(model, tmp_path / "model.phifit")
    assert pf.load(tmp_path / "model.phifit").predict(days[1092:]) == pytest.approx(prediction)


def test_weekday_change_that_recurs_each_december_is_not_a_shift(rng):
    days = pd.date_range("2021-01-01", "2024-02-29")
    is_past = days.year < 2024
    truth = np.where((days.day_of_week == 6) & (days.month < 12), 100, 200)
    model = pf.Forecaster().fit(days[is_past], (truth + rng.normal(0, 3, len(days)))[is_past])
    assert model.predict(days[~is_past]) == pytest.approx(truth[~is_past], abs=15)


@pytest.mark.parametrize("cycle_count", [8, 12, 52])
def test_noise_has_no_seasonal_shifts(rng, cycle_count):
    positions = np.arange(7 * cycle_count) % 7
    assert not any(find_seasonal_shifts(positions, positions + rng.standard_t(3, len(positions))) for _ in range(50))


def test_new_opening_hours_are_forecast(rng):
    times = pd.date_range("2024-01-01", periods=21 * 168, freq="h")
    closing_hours = np.where(np.arange(len(times)) < 16 * 168, 20, 18)
    truth = np.where((times.hour >= 8) & (times.hour < closing_hours), 100, 0)
    y = truth * rng.normal(1, 0.05, len(times))
    model = pf.Forecaster(periods=["daily", "weekly"]).fit(times[:-168], y[:-168])
    assert model.predict(times[-168:]) == pytest.approx(truth[-168:], abs=5)


@pytest.mark.parametrize("seed", [2, 4])
def test_season_does_not_interpolate_the_rows_of_a_mostly_empty_history(seed):
    rng = np.random.default_rng(seed)
    weeks = np.datetime64("2020-01-05") + 7 * np.arange(234)
    expected = 100 + 20 * np.sin(np.arange(234) * 2 * np.pi / 52.18)
    y = rng.normal(expected, 10)
    rows = np.flatnonzero(rng.random(208) < 0.25)
    model = pf.Forecaster().fit(weeks[rows], y[rows])
    assert np.abs(model.predict(weeks[208:]) - expected[208:]).mean() < 10
