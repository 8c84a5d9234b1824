import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import phifit as pf
from tests.support import run_python


def test_trend_and_seasons_are_recovered(daily):
    model = pf.Forecaster().fit(daily.past, daily.y)
    assert model.periods_ == pytest.approx({"weekly": 7, "yearly": 365.2425})
    assert daily.compute_error(model) < 0.5
    assert np.abs(model.predict(daily.past) - daily.signal).mean() < 0.3


def test_linear_trend_is_extrapolated():
    model = pf.Forecaster().fit(np.arange(100), 2 * np.arange(100) + 5)
    np.testing.assert_allclose(model.predict([100, 200]), [205, 405], rtol=1e-5)


def test_stochastic_slope_is_damped(rng):
    slope = np.sin(np.arange(600) / 25) + np.sin(np.arange(600) / 9) + rng.normal(0, 0.3, 600)
    slope[-20:] = 2
    model = pf.Forecaster(periods=None).fit(np.arange(600), slope.cumsum())
    near = np.diff(model.predict([600, 601]))[0]
    far = np.diff(model.predict([1500, 1501]))[0]
    assert near > 1
    assert abs(far) < near / 3


def test_time_varying_season_is_forecast_from_its_final_state(rng):
    steps = np.arange(252)
    truth = np.sin(2 * np.pi * steps / 12 + steps / 150)
    model = pf.Forecaster(periods=12).fit(steps[:240], truth[:240] + rng.normal(0, 0.05, 240))
    assert np.abs(model.predict(steps[240:]) - truth[240:]).mean() < 0.15  # the average shape is 0.5 off


@pytest.mark.parametrize("multiplicative", [True, False])
def test_box_cox_power_detects_multiplicative_growth(rng, multiplicative):
    steps = np.arange(168)
    z = 0.02 * steps + 0.3 * np.sin(2 * np.pi * steps / 12) + 1
    link = np.exp if multiplicative else np.asarray
    model = pf.Forecaster().fit(steps[:144], link(z + rng.normal(0, 0.02, 168))[:144])
    assert model.power_ == pytest.approx(0 if multiplicative else 1, abs=0.15)
    np.testing.assert_allclose(model.predict(steps[144:]), link(z[144:]), rtol=0.05)


def test_autocorrelated_residuals_affect_only_short_horizons(rng):
    y = np.zeros(1000)
    for step, innovation in enumerate(np.append(rng.normal(0, 1, 992), np.full(8, 1.5))):
        y[step] = 0.8 * y[step - 1] + innovation
    first, late = pf.Forecaster(periods=None).fit(np.arange(1000), y).predict([1000, 1100])
    assert first == pytest.approx(0.8 * y[-1], rel=0.25)
    assert abs(late) < 1


@pytest.mark.parametrize("size", [40, 1e6, -9999])
def test_forecast_is_robust_to_outliers(daily, rng, size):
    rows = [*rng.choice(700, 12), *range(710, 715), 739]
    daily.y[rows] += size
    model = pf.Forecaster().fit(daily.past, daily.y)
    assert daily.compute_error(model) < 0.6
    assert np.isin(daily.past[rows], model.outliers_).all()
    assert np.ptp(model.predict_interval(daily.future[:1])) < 4.5


@pytest.mark.parametrize("size", [1000, 130, 0])
@pytest.mark.parametrize(("rows", "count"), [(400, 2), (400, 3), (60, 2), (30, 2)])
def test_forecast_is_robust_to_trailing_outliers(rng, rows, count, size):
    y = 100 + rng.normal(size=rows)
    y[-count:] = size
    with pytest.warns(UserWarning, match=f"last values, from {rows - count}, are either outliers or a new level"):
        model = pf.Forecaster().fit(np.arange(rows), y)
    assert model.predict([rows]) == pytest.approx(100, abs=2)


def test_level_shift_is_modelled_and_reported(daily):
    daily.y[640:] += 30
    model = pf.Forecaster().fit(daily.past, daily.y)
    assert daily.compute_error(model, shift=30) < 1.2
    np.testing.assert_array_equal(model.shifts_, daily.past[[640]])
    assert f"Level shifts  {daily.past[640]}" in model.summary()


@pytest.mark.parametrize("value", [0, 5, -3.5, 1e9])
@pytest.mark.parametrize("rows", [2, 50])
def test_constant_series_gives_a_constant_forecast(value, rows):
    model = pf.Forecaster().fit(np.arange(rows), np.full(rows, value))
    np.testing.assert_allclose(model.predict([rows, 1000]), value, rtol=1e-12)
    np.testing.assert_allclose(model.predict_interval([rows]), value, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_extreme_scale_of_y_does_not_change_the_forecast(daily, unit):
    reference, scaled = (pf.Forecaster().fit(daily.past, daily.y * k).predict(daily.future) / k for k in (1, unit))
    np.testing.assert_allclose(scaled, reference, rtol=1e-6)


@pytest.mark.parametrize("rate", [0.1, 1, np.linspace(20, 0.5, 300)], ids=["rare", "low", "falling"])
def test_counts_are_never_forecast_below_zero(rng, rate):
    model = pf.Forecaster().fit(np.arange(300), rng.poisson(rate, 300))
    lower, upper = model.predict_interval(np.arange(300, 900), level=0.99)
    prediction = model.predict(np.arange(300, 900))
    assert ((lower >= 0) & (lower <= prediction) & (prediction <= upper)).all()
    assert prediction[0] == pytest.approx(np.ravel(rate)[-1], abs=0.7)


def test_nonnegative_false_allows_negative_forecasts():
    falling = np.arange(50), 50.0 - np.arange(50)
    with pytest.warns(UserWarning, match="held at its floor"):
        assert pf.Forecaster().fit(*falling).predict([60]) == 0
    assert pf.Forecaster(nonnegative=False).fit(*falling).predict([60]) == pytest.approx(-10, abs=0.01)


@pytest.mark.parametrize("retained", [1.0, 0.5])
def test_intervals_have_nominal_coverage_and_widen_with_the_horizon(rng, retained):
    covered = []
    for _ in range(30):
        steps = np.flatnonzero(rng.random(240) < retained)
        y = (rng.normal(0, 0.3, 240).cumsum() + rng.normal(0, 1, 240))[steps]
        past = steps < 200
        lower, upper = pf.Forecaster(periods=None).fit(steps[past], y[past]).predict_interval(steps[~past])
        covered.append(np.mean((lower <= y[~past]) & (y[~past] <= upper)))
        assert upper[-1] - lower[-1] > upper[0] - lower[0]
    assert 0.85 < np.mean(covered) < 0.96


def test_components_sum_to_the_prediction(daily):
    model = pf.Forecaster().fit(daily.past, daily.y)
    times = np.append(daily.past[::50], daily.future)
    components = model.components(times)
    assert set(components) == {"trend", "weekly", "yearly", "recent"}
    np.testing.assert_allclose(components.sum(axis=1), model.predict(times))
    assert np.ptp(components["weekly"]) == pytest.approx(10, abs=1)


def test_user_features_are_fitted_without_mutating_the_argument(rng):
    steps = np.arange(400)
    features = pf.Fourier(41, trainable=True)
    truth = 10 + 3 * np.sin(2 * np.pi * steps / 40)
    model = pf.Forecaster(periods=None, features=features).fit(steps[:300], truth[:300] + rng.normal(0, 0.2, 300))
    assert np.abs(model.predict(steps[300:]) - truth[300:]).mean() < 0.15
    assert np.ptp(model.components(steps[300:])["features"]) == pytest.approx(6, abs=0.3)
    assert features.theta == 41


def test_pickle_and_clone_give_the_same_intervals(daily, rng):
    X = rng.normal(size=(800, 1))
    model = pf.Forecaster(holidays="US", features=pf.Fourier(30.0)).fit(daily.past, daily.y, X[:740])
    for copy in pickle.loads(pickle.dumps(model)), clone(model).fit(daily.past, daily.y, X[:740]):
        np.testing.assert_array_equal(*(each.predict_interval(daily.future, X[740:]) for each in (model, copy)))


def test_empty_times_give_empty_forecasts(daily):
    model = pf.Forecaster().fit(daily.past, daily.y)
    assert model.predict([]).shape == model.predict_interval([])[0].shape == (0,)


def test_forecast_imports_no_optional_package():
    code = "import sys, phifit; phifit.Forecaster().fit(range(30), range(30)).predict([30]); print(*sys.modules)"
    assert not {"numba", "matplotlib", "holidays"} & set(run_python(code).stdout.split())


@pytest.mark.parametrize(
    ("options", "times", "y", "message"),
    [
        ({}, [1, 2, 3], [1, 2], "3 times, but y has 2"),
        ({}, [1, 2], [[1, 2], [3, 4]], "one series"),
        ({}, [[1, 2], [3, 4]], [1, 2], "one column"),
        ({}, [1, 2], [1, np.inf], "infinite at row 1"),
        ({}, [1, 2], [np.nan, np.nan], "nothing to fit"),
        ({}, [], [], "empty"),
        ({}, [1, 1], [1, 2], "two different times"),
        ({}, pd.to_timedelta([1, 2], "h"), [1, 2], "durations"),
        ({"power": 2}, [1, 2], [1, 2], "power must be"),
        ({"power": 0}, [1, 2], [1, -2], "requires y >= 0"),
        ({"periods": "weekly"}, [1, 2], [1, 2], "numbers, as the times are"),
        ({"periods": -1}, [1, 2], [1, 2], "positive"),
        ({"periods": "daily"}, ["2024-01-01", "2024-01-02"], [1, 2], "two samples a cycle"),
        ({"timezone": "UTC"}, [1, 2], [1, 2], "needs dates"),
        ({"timezone": "Mars/Olympus"}, ["2024-01-01", "2024-01-02"], [1, 2], "no time zone"),
        ({"holidays": "US"}, [1, 2], [1, 2], "need dates"),
        ({"holidays": "Atlantis"}, ["2024-01-01", "2024-01-02"], [1, 2], "no holidays for"),
        ({"holidays": True}, ["2024-01-01", "2024-01-02"], [1, 2], "holidays must be"),
        ({}, [1, 2], pd.Series(["a", "b"]), "y must hold numbers"),
        ({"events": [1]}, [1, 2], [1, 2], "must map names"),
        ({"events": {"trend": 1}}, [1, 2], [1, 2], "Two components"),
        ({"features": np.sin}, [1, 2], [1, 2], "feature functions"),
    ],
)
def test_invalid_fit_arguments_raise_with_the_cause(options, times, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.Forecaster(**options).fit(times, y)


def test_invalid_predict_arguments_raise_with_the_cause():
    with pytest.raises(NotFittedError):
        pf.Forecaster().predict([1])
    model = pf.Forecaster().fit([1, 2, 3], [1, 2, 4])
    with pytest.raises(ValueError, match="level must lie"):
        model.predict_interval([4], level=90)
    with pytest.raises(TypeError, match=r"write level=0\.8"):
        model.predict_interval([4], 0.8)
    with pytest.raises(TypeError, match="fitted on numbers"):
        model.predict(["2024-01-01"])
    with pytest.raises(ValueError, match="row 1 is missing"):
        model.predict([4, np.nan])
    with pytest.raises(ValueError, match="fitted without X"):
        model.predict([4], [1.0])
