import warnings
from types import SimpleNamespace

import holidays
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter

import phifit as pf

PAST = slice(1200)
FUTURE = slice(1200, None)


@pytest.fixture(scope="module")
def demand():
    """Hourly, U-shaped in a temperature that acts with a delay, and flat on days off."""
    rng = np.random.default_rng(0)
    hours = np.arange(1440)
    temperature = 18 + lfilter([1], [1, -0.97], rng.normal(0, 1.5, 1440))
    smoothed_temperature = 18 + lfilter([0.2], [1, -0.8], temperature - 18)
    off = np.isin(hours // 24, [3, 12, 25, 33, 44, 55])
    truth = 50 + 0.05 * (smoothed_temperature - 18) ** 2 + np.where(off, -4, 6 * np.sin(2 * np.pi * hours / 24))
    times = np.datetime64("2024-01-01T00") + hours
    X = pd.DataFrame({"temperature": temperature, "off": off})
    model = pf.Forecaster(periods="daily").fit(times[PAST], (truth + rng.normal(0, 0.3, 1440))[PAST], X[PAST])
    return SimpleNamespace(model=model, times=times[FUTURE], X=X[FUTURE], truth=truth[FUTURE], off=off[FUTURE])


def test_lagged_nonlinear_effect_and_daily_interaction_are_recovered(demand):
    errors = np.abs(demand.model.predict(demand.times, demand.X) - demand.truth)
    assert errors.mean() < 0.25
    assert errors[demand.off].mean() < 0.35
    components = demand.model.components(demand.times, demand.X)
    np.testing.assert_allclose(components.sum(axis=1), demand.model.predict(demand.times, demand.X))
    assert {"temperature", "off"} < set(components)


def test_rows_at_one_time_are_predicted_independently(demand):
    times = np.repeat(demand.times[0], 3)
    X = pd.DataFrame({"temperature": [8, 18, 28], "off": [0, 1, 0]})
    batch = demand.model.predict(times, X)
    assert len(np.unique(batch.round(3))) == 3
    np.testing.assert_allclose([demand.model.predict(times[:1], X[row : row + 1])[0] for row in range(3)], batch)


@pytest.mark.parametrize("span", [1, 5], ids=["immediate", "lagged"])
def test_single_row_prediction_equals_the_batch_or_raises(daily, rng, span):
    X = pd.DataFrame(
        {"shop": rng.choice(["a", "b"], 800), "sale": rng.random(800) < 0.5, "heat": rng.normal(15, 8, 800)}
    )
    model = pf.Forecaster().fit(daily.past, daily.y + 3 * X["heat"].ewm(span=span).mean()[:740], X[:740])
    with warnings.catch_warnings(action="error"):
        batch = model.predict(daily.future, X[740:])
        assert model.predict(daily.future[:1], X[740:741]) == pytest.approx(batch[0])
        if span == 1:
            assert model.predict(daily.future[-1:], X[-1:]) == pytest.approx(batch[-1], abs=0.3)
        else:
            with pytest.raises(ValueError, match=f"'heat' of X has a lagged effect.*before {daily.future[-1]}"):
                model.predict(daily.future[-1:], X[-1:])


def test_prediction_is_independent_of_later_rows_and_row_order(demand):
    expected = demand.model.predict(demand.times, demand.X)
    np.testing.assert_allclose(demand.model.predict(demand.times[23::-1], demand.X[23::-1]), expected[23::-1])


def test_columns_are_matched_by_name_in_any_container(demand):
    expected = demand.model.predict(demand.times, demand.X)
    X = demand.X
    for same in X[["off", "temperature"]].assign(extra=1), pl.DataFrame(X.to_dict("list")), dict(X), X.to_numpy():
        np.testing.assert_array_equal(demand.model.predict(demand.times, same), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: None, r"needs the columns \['temperature', 'off'\]"),
        (lambda X: X[["off"]], r"needs the columns \['temperature'\]"),
        (lambda X: X.to_numpy()[:, :1], "has 1 columns"),
        (lambda X: X[:5], "There are 240 times"),
        (lambda X: X.assign(temperature=np.inf), "'temperature' of X is infinite"),
        (lambda X: X.assign(off="no"), "'off'.*is not a number"),
        (lambda X: X.assign(off=pd.Timestamp("2024")), "holds dates"),
        (lambda X: X.assign(off=pd.Timestamp("2024").date()), "holds dates"),
    ],
)
def test_invalid_regressors_raise_with_the_column_name(demand, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        demand.model.predict(demand.times, change(demand.X))


def test_missing_number_is_interpolated(demand):
    X = demand.X.copy()
    X.iloc[10, 0] = np.nan
    with pytest.warns(UserWarning, match="'temperature' of X lacks 1"):
        imputed = demand.model.predict(demand.times, X)
    np.testing.assert_allclose(
        imputed, demand.model.predict(demand.times, X.assign(temperature=X.temperature.interpolate())), atol=0.05
    )


def test_each_category_has_an_effect_and_an_unseen_one_has_none(daily, rng):
    kind = rng.choice(["a", "b", "c"], 740)
    model = pf.Forecaster().fit(daily.past, daily.y + 6 * (kind == "b") - 6 * (kind == "c"), {"kind": kind})
    with pytest.warns(UserWarning, match=r"new categories \['d'\]"):
        effects = model.predict(np.repeat(daily.future[0], 4), pd.DataFrame({"kind": list("abcd")})) - daily.truth[0]
    np.testing.assert_allclose(effects, [0, 6, -6, 0], atol=1)


@pytest.mark.parametrize(
    "input_type",
    [
        lambda x: {"x0": x, "x1": ["7", "30", np.nan] * 20},
        lambda x: {"x0": x, "x1": pd.Series(["7", "30", pd.NA] * 20, dtype="string")},
        lambda x: pd.DataFrame({"x0": x, "x1": pd.Categorical([7, 30, None] * 20)}),
        lambda x: list(zip(x.tolist(), ["7", "30", ""] * 20, strict=True)),
    ],
    ids=["NaN", "NA", "numbered categories", "rows"],
)
def test_missing_labels_are_equivalent_in_every_container(rng, input_type):
    x, y = rng.normal(size=(2, 60))
    reference, other = (
        pf.Forecaster().fit(range(60), y, X) for X in ({"x0": x, "x1": ["7", "30", None] * 20}, input_type(x))
    )
    assert "x1 (20 imputed and flagged)" in other.summary()
    later = [60, 61], {"x0": [0.0, 1.0], "x1": ["30", "7"]}
    np.testing.assert_array_equal(other.predict(*later), reference.predict(*later))


def test_empty_times_with_empty_regressors_give_an_empty_forecast(demand):
    assert demand.model.predict(demand.times[:0], demand.X[:0]).shape == (0,)


def test_constant_column_has_no_effect(daily):
    model = pf.Forecaster().fit(daily.past, daily.y, np.ones(740))
    np.testing.assert_array_equal(*(model.predict(daily.future, np.full(60, value)) for value in (1, 9)))


@pytest.mark.parametrize("effect", [10, 1000])
def test_single_event_is_not_an_outlier_and_recurs_on_its_future_date(daily, effect):
    daily.y[100] += effect
    model = pf.Forecaster(events={"sale": [daily.past[100], daily.future[10]]}).fit(daily.past, daily.y)
    errors = model.predict(daily.future) - daily.truth
    assert errors[10] == pytest.approx(effect, rel=0.3)
    assert np.abs(np.delete(errors, 10)).max() < 1.5


def test_unobserved_event_only_widens_the_interval(daily):
    model = pf.Forecaster(events={"launch": daily.future[1]}).fit(daily.past, daily.y)
    lower, upper = model.predict_interval(daily.future[:2])
    assert daily.compute_error(model) < 0.5
    assert upper[1] - lower[1] > 2 * (upper[0] - lower[0])


@pytest.mark.parametrize("input_type", ["code", "calendar", "dates"])
def test_holidays_are_learned_and_continue_into_the_future(daily, input_type):
    days = list(holidays.US(years=range(2020, 2023)))
    past, future = (np.isin(times, np.array(days, "datetime64[D]")) for times in (daily.past, daily.future))
    model = pf.Forecaster(holidays={"code": "US", "calendar": holidays.US(), "dates": days}[input_type])
    model.fit(daily.past, daily.y - 12 * past)
    assert future.sum() == 2
    np.testing.assert_allclose(model.components(daily.future)["holidays"], -12 * future, atol=1.5)


@pytest.mark.parametrize("slope", [0, 3])
def test_rows_with_a_trailing_missing_regressor_are_fitted(daily, rng, slope):
    x = rng.normal(size=740)
    x[539] = 3
    y = daily.y + slope * x + 50 * (np.arange(740) >= 540)
    x[540:] = np.nan
    model = pf.Forecaster().fit(daily.past, y, {"x": x})
    assert np.abs(model.predict(daily.future, {"x": np.zeros(60)}) - daily.truth - 50).mean() < 2
    assert "x (200 imputed)" in model.summary()


@pytest.mark.parametrize("values", [np.linspace(-1, 1, 9), [0.0, 1.0], ["a", "b"]], ids=["number", "flag", "category"])
def test_missing_values_have_an_effect_of_their_own(daily, rng, values):
    x = rng.choice(values, 740).astype(object)
    missing = rng.random(740) < 0.2
    x[missing] = None
    model = pf.Forecaster().fit(daily.past, daily.y + 8 * missing, {"x": x})
    with pytest.warns(UserWarning, match="lacks 1"):
        effects = model.predict(daily.future[:2], {"x": [values[0], None]}) - daily.truth[:2]
    np.testing.assert_allclose(effects, [0, 8], atol=1)
    assert f"x ({missing.sum()} imputed and flagged)" in model.summary()


def test_column_of_ones_and_nans_is_an_indicator(daily, rng):
    sale = np.where(rng.random(740) < 0.05, 1, np.nan)
    model = pf.Forecaster().fit(daily.past, daily.y + 20 * (sale == 1), {"sale": sale})
    effects = model.predict(daily.future[:3], {"sale": [1, np.nan, 0]}) - daily.truth[:3]
    np.testing.assert_allclose(effects, [20, 0, 0], atol=1)


@pytest.mark.parametrize(("blank", "later"), [(np.nan, 5.0), ("", "")])
@pytest.mark.filterwarnings("ignore:Column 'x' of X lacks")
def test_empty_column_has_no_effect(daily, blank, later):
    model = pf.Forecaster().fit(daily.past, daily.y, {"x": [blank] * 740})
    assert np.abs(model.predict(daily.future, {"x": [later] * 60}) - daily.truth).mean() < 0.5


def test_screening_selects_the_nonlinear_terms_of_fifty_regressors(rng):
    hours = np.arange(1100)
    times = np.datetime64("2024-01-01T00") + hours
    X = rng.normal(size=(1100, 50))
    day = np.sin(2 * np.pi * hours / 24)
    truth = 5 * day + X[:, :20].sum(axis=1) + 2 * np.abs(X[:, 30]) + 2 * X[:, 40] * day
    model = pf.Forecaster(periods="daily").fit(times[:1000], rng.normal(truth, 0.3)[:1000], X[:1000])
    assert np.abs(model.predict(times[1000:], X[1000:]) - truth[1000:]).mean() < 0.25  # linear terms alone give 1.4


@pytest.mark.parametrize(("code", "last_year"), [("IN", 2035), ("LK", holidays.LK.end_year)])
def test_calendar_warns_only_beyond_its_last_year(daily, code, last_year):
    with warnings.catch_warnings(action="error"):
        model = pf.Forecaster(holidays=code).fit(daily.past, daily.y)
        model.predict([f"{last_year}-12-31"])
    with pytest.warns(UserWarning, match=f"known only from 2020 to {last_year}, but the times reach {last_year + 1}"):
        model.predict([f"{last_year + 1}-01-01"])


def test_list_of_holidays_warns_beyond_its_last_year(daily):
    model = pf.Forecaster(holidays=["2020-12-25", "2021-12-25", "2022-12-25"]).fit(daily.past, daily.y)
    with pytest.warns(UserWarning, match="known only from 2020 to 2022"):
        model.predict(["2023-12-25"])


@pytest.mark.parametrize("seed", range(3))
def test_piecewise_constant_regressor_extrapolates_its_linear_effect(seed):
    rng = np.random.default_rng(seed)
    days = np.datetime64("2021-01-01") + np.arange(830)
    price = np.repeat([9, 10, 11, 12, 12.5], [200, 200, 200, 200, 30])
    truth = 400 - 15 * price
    model = pf.Forecaster().fit(days[:800], truth[:800] + rng.normal(0, 3, 800), {"price": price[:800]})
    np.testing.assert_allclose(model.predict(days[800:], {"price": price[800:]}), truth[800:], atol=4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [["x"], ["coupon", "display"]])
@pytest.mark.parametrize("key", [None, "tea"])
def test_blank_label_means_no_promotion(rng, labels, key):
    promotions = np.where(rng.random(120) < 0.2, rng.choice(labels, 120), "")
    y = rng.normal(np.where(promotions == "", 100, 200), 3)
    model = pf.Forecaster(periods=None).fit(np.arange(120), y, {"promotion": promotions}, by=key and [key] * 120)
    prediction = model.predict([120, 121], {"promotion": ["", labels[0]]}, by=key and [key] * 2)
    np.testing.assert_allclose(prediction, [100, 200], rtol=0.05)
