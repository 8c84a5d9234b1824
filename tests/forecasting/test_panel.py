"""Forecasts of many series with a known truth."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback

import phifit as pf
from phifit.engine.native.filter_bank import run_filter_bank

MONTHS = pd.date_range("2018-01", periods=72, freq="MS")
SEASON = 1 + 0.3 * np.sin(np.arange(72) * np.pi / 6)


def simulate_sales(store_count=12, seed=0):
    """Return a table whose "mean" has a shared season, and a price elasticity of -1 for tea and -2.5 for rice."""
    rng = np.random.default_rng(seed)
    tables = []
    for store in range(store_count):
        for item, elasticity in (("tea", -1.0), ("rice", -2.5)):
            price = np.exp(rng.normal(1, 0.15, 72))
            mean = np.exp(rng.normal(6, 1)) * SEASON * (price / np.e) ** elasticity
            y = mean * np.exp(rng.normal(0, 0.08, 72))
            tables.append(
                pd.DataFrame({"store": store, "item": item, "time": MONTHS, "price": price, "mean": mean, "y": y})
            )
    return pd.concat(tables, ignore_index=True)


def fit_sales(table, **parameters):
    return pf.Forecaster(**parameters).fit(table["time"], table["y"], table[["price"]], by=table[["store", "item"]])


def call_on(method, table, **keywords):
    return method(table["time"], table[["price"]], by=table[["store", "item"]], **keywords)


SALES = simulate_sales()
TRAIN, TEST = SALES[SALES["time"] < MONTHS[60]], SALES[SALES["time"] >= MONTHS[60]]


@pytest.fixture(scope="module")
def model():
    return fit_sales(TRAIN)


def test_forecasts_recover_the_truth_and_intervals_cover(model):
    assert np.abs(call_on(model.predict, TEST) / TEST["mean"] - 1).mean() < 0.025
    lower, upper = call_on(model.predict_interval, TEST)
    assert 0.85 < np.mean((lower <= TEST["y"]) & (TEST["y"] <= upper)) < 0.96


def test_past_times_get_the_smoothed_series(model):
    assert np.abs(call_on(model.predict, TRAIN) / TRAIN["mean"] - 1).mean() < 0.03


def test_components_sum_to_the_prediction(model):
    components = call_on(model.components, TEST)
    assert set(components) == {"trend", "yearly", "recent", "price"}
    np.testing.assert_allclose(components.sum(axis=1), call_on(model.predict, TEST))


def test_results_ignore_row_order_units_and_key_types(model):
    shuffled = TRAIN.sample(frac=1, random_state=0)
    other = fit_sales(shuffled.assign(y=shuffled["y"] * 1000.0 ** shuffled["store"]))
    rows = TEST.sample(30, random_state=0)
    actual = call_on(other.predict, rows.assign(store=rows["store"].astype(str))) / 1000.0 ** rows["store"]
    np.testing.assert_allclose(actual, call_on(model.predict, rows), rtol=0.01)


def test_a_short_series_borrows_the_season_and_its_items_elasticity():
    is_new = (TRAIN["store"] == 3) & (TRAIN["time"] < MONTHS[57])
    rows = TEST[TEST["store"] == 3]
    assert np.abs(call_on(fit_sales(TRAIN[~is_new]).predict, rows) / rows["mean"] - 1).mean() < 0.08


def test_a_promotion_multiplies_the_price_effect(rng):
    log_price = rng.normal(0, 0.15, (20, 72))
    is_promoted = rng.random((20, 72)) < 0.3
    expected = 500 * np.exp(0.4 * is_promoted - (1 + 2 * is_promoted) * log_price)
    table = pd.DataFrame({"price": np.exp(log_price).ravel(), "promotion": is_promoted.ravel()})
    times = np.tile(np.arange(72), 20)
    keys = np.arange(20).repeat(72)
    y = rng.lognormal(np.log(expected), 0.05).ravel()
    is_past = times < 60
    model = pf.Forecaster().fit(times[is_past], y[is_past], table[is_past], by=keys[is_past])
    prediction = model.predict(times[~is_past], table[~is_past], by=keys[~is_past])
    assert np.abs(prediction / expected[:, 60:].ravel() - 1).mean() < 0.04


def test_an_indicator_changes_the_daily_shape(rng):
    hours = pd.date_range("2024", periods=24 * 22, freq="h")
    is_holiday = np.isin(np.arange(22), [2, 5, 11, 13, 17, 21]).repeat(24)
    expected = 100 + 30 * np.sin(hours.hour.to_numpy() * np.pi / 12) * ~is_holiday
    model = pf.Forecaster(periods="daily")
    model.fit(hours[:-24], rng.normal(expected, 1)[:-24], {"holiday": is_holiday[:-24]}, by=[0] * 504)
    prediction = model.predict(hours[-24:], {"holiday": is_holiday[-24:]}, by=[0] * 24)
    np.testing.assert_allclose(prediction, 100, atol=3)


def test_a_series_keeps_its_own_power_only_on_clear_evidence(rng):
    steps = np.arange(60)
    y = rng.lognormal(4 + 0.04 * steps, 0.1, (12, 60))
    y[0] = rng.normal(10 + 5 * steps, 0.5)
    model = pf.Forecaster(periods=None).fit(np.tile(steps, 12), y.ravel(), by=np.arange(12).repeat(60))
    powers = model.model_.predictor.fits.transforms.power
    assert powers[0] == 1
    assert powers[1:].min() == powers[1:].max() < 0.3


def test_intervals_follow_the_recent_volatility(rng):
    y = rng.normal(100, np.where((np.arange(120) < 80) == (np.arange(20)[:, None] < 10), 4, 1))
    model = pf.Forecaster(periods=None).fit(np.tile(np.arange(120), 20), y.ravel(), by=np.arange(20).repeat(120))
    lower, upper = model.predict_interval([120] * 20, by=range(20))
    assert np.mean((upper - lower)[10:]) > 1.6 * np.mean((upper - lower)[:10])


def test_bad_series_are_named_and_harm_no_other(model):
    table = TRAIN.copy()
    table.loc[table["store"] == 0, "y"] = np.nan
    table.loc[(table["store"] == 1) & (table["time"] == MONTHS[30]), "y"] = np.inf, 1e9
    table.loc[table["store"] == 2, "y"] = 0
    with pytest.warns(UserWarning) as caught:
        other = fit_sales(table)
    assert "store=1, item='tea'" in str(caught[0].message)
    assert "store=0, item='rice'; store=0, item='tea' have fewer" in str(caught[1].message)
    ratios = call_on(other.predict, TEST) / TEST["mean"]
    lower, upper = call_on(other.predict_interval, TEST)
    assert np.abs(ratios[~TEST["store"].isin([0, 2])] - 1).max() < 0.15
    assert not upper[TEST["store"] == 2].any()
    assert (upper > 3 * lower)[TEST["store"] == 0].all()


def test_steps_spikes_launches_and_discontinued_series():
    rng = np.random.default_rng(0)
    y = 100 + rng.normal(size=(8, 100))
    y[0, 95:] += 80
    y[1, [50, 97]] += 500
    y[2, :70] = 0
    y[3, 80:] = 0
    model = pf.Forecaster().fit(np.tile(np.arange(100), 8), y.ravel(), by=np.arange(8).repeat(100))
    np.testing.assert_allclose(model.predict([105] * 5, by=range(5)), [180, 100, 100, 0, 100], atol=3)


def test_counts_have_whole_quantiles_and_means_that_add_up():
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 0.3, 300)
    y = rng.poisson(rates[:, None], (300, 60))
    model = pf.Forecaster().fit(np.tile(np.arange(48), 300), y[:, :48].ravel(), by=np.arange(300).repeat(48))
    future = model.future(12)
    means = model.predict(future["time"], by=future["key"], statistic="mean").reshape(300, 12)
    bounds = np.array(model.predict_interval(future["time"], by=future["key"]))
    assert means.sum() == pytest.approx(12 * rates.sum(), rel=0.05)
    assert np.abs(means - rates[:, None]).mean() < 0.12
    assert not (bounds % 1).any()
    assert 0.9 < np.mean((bounds[0] <= y[:, 48:].ravel()) & (y[:, 48:].ravel() <= bounds[1])) < 0.99


def test_each_series_continues_from_its_own_end():
    times = np.concatenate([pd.date_range(start, periods=9, freq="7D") for start in ("2024-01-01", "2024-02-01")])
    model = pf.Forecaster(periods=None).fit(times, np.arange(18.0) + 20, by=["b"] * 9 + ["a"] * 9)
    future = model.future(2)
    assert future["key"].tolist() == ["a", "a", "b", "b"]
    assert future["time"].astype(str).tolist() == ["2024-04-04", "2024-04-11", "2024-03-04", "2024-03-11"]
    np.testing.assert_allclose(model.predict(future["time"], by=future["key"]), [38, 39, 29, 30], atol=0.2)
    assert model.future(1, by=["b"])["key"].tolist() == ["b"]


def test_backtest_forecasts_each_series_from_earlier_rows():
    result = pf.Forecaster().backtest(
        SALES["time"], SALES["y"], SALES[["price"]], by=SALES[["store", "item"]], horizon=12, origins=1
    )
    expected = TEST.sort_values(["store", "item", "time"])
    np.testing.assert_allclose(result.prediction, call_on(fit_sales(TRAIN).predict, expected))
    assert result.by["item"].tolist() == expected["item"].tolist()
    assert result.mae < 0.4 * result.naive_mae


def test_errors_name_the_key_and_the_time(model):
    with pytest.raises(ValueError, match="store=0, item='tea' has several rows at the time 2018-03-01"):
        fit_sales(pd.concat([TRAIN, TRAIN.iloc[2:3]]))
    with pytest.raises(ValueError, match="store=99, item='tea' at the time 2023-01-01 is unknown"):
        call_on(model.predict, TEST.assign(store=99))
    with pytest.raises(
        ValueError, match="'price' of X has no value for the series store=0, item='tea' at the time 2023-02"
    ):
        call_on(model.predict, TEST.assign(price=TEST["price"].mask(TEST["time"] == MONTHS[61])))
    with pytest.raises(ValueError, match="needs by"):
        model.predict(TEST["time"], TEST[["price"]])
    with pytest.raises(ValueError, match="statistic must be"):
        call_on(model.predict, TEST, statistic="mode")


def test_a_saved_model_has_no_rows(model, tmp_path):
    pf.save(model, tmp_path / "sales.phifit")
    loaded = pf.load(tmp_path / "sales.phifit")
    np.testing.assert_array_equal(call_on(loaded.predict_interval, TEST), call_on(model.predict_interval, TEST))
    assert loaded.summary() == model.summary()
    with pytest.raises(ValueError, match="saved without its history"):
        call_on(loaded.predict, TRAIN)


def test_a_dask_frame_is_fitted_by_its_scheduler(model):
    table = dd.from_pandas(TRAIN, npartitions=3)
    names = []
    with Callback(pretask=lambda key, *_: names.append(str(key))):
        distributed = fit_sales(table)
    assert any("_call" in name for name in names)
    np.testing.assert_allclose(call_on(distributed.predict, dd.from_pandas(TEST, 2)), call_on(model.predict, TEST))


def test_plots_show_one_series(model):
    rows = TEST[:12]
    figure = pf.plot.forecast(model, rows["time"], rows[["price"]], by=rows[["store", "item"]])
    assert figure.axes[0].lines[0].get_ydata()[-1] == TRAIN["y"].iloc[59]
    assert len(pf.plot.forecast_components(model, by={"store": [0], "item": ["tea"]}).axes) == 4
    with pytest.raises(ValueError, match="key of one series"):
        pf.plot.forecast(model, TEST["time"], TEST[["price"]], by=TEST[["store", "item"]])


def test_filter_bank_matches_the_gaussian_process_likelihood():
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 30, 20))
    z = np.append(0, rng.normal(size=19))
    decay = np.exp(-np.diff(times, prepend=times[0]) / 3)
    transitions = np.array([[np.ones(20), decay], [np.diff(times, prepend=times[0]), 1 - decay**2]]).transpose(2, 0, 1)
    walks = np.linspace(0.1, 2, 16)
    members = np.array([np.full(16, 5), np.full(16, 2), walks, np.full(16, 2), np.ones(16)])
    features = np.ones((20, 2))
    result = run_filter_bank(np.array([0, 20]), np.array([np.inf]), z, features, transitions, features, members, 0)
    for member, walk in enumerate(walks):
        lags = np.abs(times[:, None] - times)
        covariance = 5 + walk * (np.minimum.outer(times, times) - times[0]) + 2 * np.exp(-lags / 3) + np.eye(20)
        assert result.forecasts[-1, member] == pytest.approx(z[-1] - np.linalg.solve(covariance, z)[-1])
        assert result.losses[:, member].sum() == pytest.approx(z @ np.linalg.solve(covariance, z))
        assert np.log(result.variances[:, member]).sum() == pytest.approx(np.linalg.slogdet(covariance)[1])
