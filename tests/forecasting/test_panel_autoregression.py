"""The shared autoregression and the calibration, which both need a panel of many series."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.forecasting.panel.calibration import split_holdout

MONTHS = pd.date_range("2010", periods=72, freq="MS")
SERIES_COUNT = 40


def fit_panel(values, **parameters):
    count, length = values.shape
    by = np.arange(count).repeat(length)
    return pf.Forecaster(**parameters).fit(np.tile(MONTHS[:length], count), values.ravel(), by=by)


def predict_next(model, horizon):
    future = model.future(horizon)
    times = future.pop("time")
    return model.predict(times, by=future).reshape(-1, horizon)


def remove_corrections(model):
    predictor = model.model_.predictor
    fits = replace(predictor.fits, corrections=0 * predictor.fits.corrections)
    uncorrected = pf.Forecaster()
    vars(uncorrected).update(vars(model), model_=replace(model.model_, predictor=replace(predictor, fits=fits)))
    return uncorrected


@pytest.fixture(scope="module")
def values():
    """Linear growth. Series 0 has an extreme last training value, and series 1 has only five."""
    rng = np.random.default_rng(0)
    values = 100 + rng.normal(2, 1, (SERIES_COUNT, 72)).cumsum(axis=1)
    values[0, 47] *= 3
    values[1, :43] = np.nan
    return values


@pytest.fixture(scope="module")
def model(values):
    return fit_panel(values[:, :48], power=0.4)


def test_the_autoregression_corrects_the_curvature_of_a_wrong_power(model, values):
    corrected, uncorrected = (predict_next(m, 24)[2:] - values[2:, 48:] for m in (model, remove_corrections(model)))
    assert np.abs(corrected).mean() < 0.9 * np.abs(uncorrected).mean()


def test_anomalous_and_short_series_keep_the_filters_forecast(model):
    np.testing.assert_array_equal(predict_next(model, 24)[:2], predict_next(remove_corrections(model), 24)[:2])


def test_a_correction_is_constant_after_its_longest_lead_time(model):
    corrected, uncorrected = (predict_next(m, 240)[2:, 31:] ** 0.4 for m in (model, remove_corrections(model)))
    differences = corrected - uncorrected
    assert np.abs(differences).mean() > 0.01
    np.testing.assert_allclose(np.diff(differences), 0, atol=1e-9)


def test_saving_and_dask_keep_the_corrections(model, values, tmp_path):
    expected = predict_next(model, 24)
    pf.save(model, tmp_path / "growth.phifit")
    np.testing.assert_array_equal(predict_next(pf.load(tmp_path / "growth.phifit"), 24), expected)
    columns = {"time": np.tile(MONTHS[:48], SERIES_COUNT), "key": np.arange(SERIES_COUNT).repeat(48)}
    table = dd.from_pandas(pd.DataFrame(columns | {"y": values[:, :48].ravel()}), npartitions=2)
    distributed = pf.Forecaster(power=0.4).fit(table["time"], table["y"], by=table["key"])
    np.testing.assert_allclose(predict_next(distributed, 24), expected)


def test_noiseless_series_are_continued():
    steps = np.arange(72)
    values = np.linspace(1, 5, SERIES_COUNT)[:, None] * (50 + steps + 5 * np.sin(steps * np.pi / 6))
    np.testing.assert_allclose(predict_next(fit_panel(values[:, :60]), 12), values[:, 60:], rtol=1e-4)


def test_holdout_windows_are_staggered_and_follow_the_training_rows():
    model = pf.Forecaster(periods=[]).fit(np.tile(np.arange(100), 20), np.ones(2000), by=np.arange(20).repeat(100))
    training, holdout = split_holdout(model.model_.rows, model.model_.predictor.spec)
    assert holdout.window_count == 4
    assert (training.counts.min(), training.counts.max()) == (78, 94)
    np.testing.assert_array_equal(holdout.rows.history.steps.reshape(20, 6), training.counts[:, None] + np.arange(6))
