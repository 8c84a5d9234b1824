"""Panels with missing regressors, data errors, and series with one value or none."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf

MONTHS = pd.date_range("2018-01", periods=60, freq="MS")
SERIES_COUNT = 40


def simulate_sales():
    """Return the training and the test table of items whose usual prices differ widely."""
    rng = np.random.default_rng(0)
    relative_prices = np.exp(rng.normal(0, 0.1, (SERIES_COUNT, 60)))
    season = 1 + 0.3 * np.sin(np.arange(60) * np.pi / 6)
    means = np.exp(rng.normal(6, 0.3, (SERIES_COUNT, 1))) * season * relative_prices**-1.5
    table = pd.DataFrame(
        {
            "item": np.arange(SERIES_COUNT).repeat(60),
            "time": np.tile(MONTHS, SERIES_COUNT),
            "price": (np.exp(rng.normal(2, 1, (SERIES_COUNT, 1))) * relative_prices).ravel(),
            "mean": means.ravel(),
            "y": means.ravel() * np.exp(rng.normal(0, 0.1, means.size)),
        }
    )
    return table[table["time"] < MONTHS[48]].copy(), table[table["time"] >= MONTHS[48]]


def fit_sales(table):
    return pf.Forecaster().fit(table["time"], table["y"], table[["price"]], by=table["item"])


def call_on(method, table, **keywords):
    return method(table["time"], table[["price"]], by=table["item"], **keywords)


def test_missing_numbers_in_the_history_keep_their_rows():
    train, test = simulate_sales()
    train.loc[(train.index % 7 == 0) | (train["item"] == 0) & (train["time"] < MONTHS[24]), "price"] = np.nan
    assert np.abs(call_on(fit_sales(train).predict, test) / test["mean"] - 1).mean() < 0.04


def test_regressor_that_a_series_never_had_does_not_shift_its_level():
    train, test = simulate_sales()
    train.loc[train["item"] < 10, "price"] = np.nan
    test = test[test["item"] < 10]
    assert np.abs(call_on(fit_sales(train).predict, test) / test["mean"] - 1).mean() < 0.16


@pytest.mark.parametrize("indexes", [[0], [40], [10, 30]])
def test_gross_errors_are_skipped(indexes):
    train, test = simulate_sales()
    train.loc[indexes, "y"] = 4e12
    with pytest.warns(UserWarning, match="over 100 times as large as the others in the series item=0"):
        model = fit_sales(train)
    test = test[test["item"] == 0]
    assert np.abs(call_on(model.predict, test, statistic="mean") / test["mean"] - 1).mean() < 0.06


def test_mean_of_a_series_with_one_value_stays_near_its_level():
    train, test = simulate_sales()
    with pytest.warns(UserWarning, match="fewer than 3 values"):
        model = fit_sales(train[(train["item"] >= 10) | (train["time"] == MONTHS[47])])
    test = test[test["item"] < 10]
    assert call_on(model.predict, test, statistic="mean").sum() == pytest.approx(test["mean"].sum(), rel=0.12)
    lower, upper = call_on(model.predict_interval, test)
    assert np.mean((lower <= test["y"]) & (test["y"] <= upper)) > 0.85
    assert np.median(upper / lower) < 3.5


def test_new_series_ignores_the_price_level_of_another_series(tmp_path):
    train, test = simulate_sales()
    train.loc[train["item"] < 15, "y"] = np.nan
    with pytest.warns(UserWarning, match="fewer than 3 values"):
        model = fit_sales(train)
    test = test[test["item"] < 15]
    lower, upper = call_on(model.predict_interval, test)
    assert np.mean((lower <= test["y"]) & (test["y"] <= upper)) > 0.75
    assert np.abs(np.log(call_on(model.predict, test) / test["mean"])).mean() < 0.35
    pf.save(model, tmp_path / "model.phifit")
    np.testing.assert_allclose(call_on(pf.load(tmp_path / "model.phifit").predict_interval, test), (lower, upper))
