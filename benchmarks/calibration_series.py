"""The forecaster's cells of the simulation study in `calibration.py`."""

import warnings

import numpy as np
import pandas as pd

import phifit as pf

ROW_COUNTS = (12, 100, 1_000, 10_000)
DESIGNS = ("uniform", "skewed", "tied", "duplicated", "dated")
NOISES = ("constant", "proportional", "skewed", "counts")

PERIOD = 7
PATH_COUNT = 200
ROWS_PER_TIME = 3
MAX_HORIZON = 56
NOISE_STD = 2.0
START_DATE = np.datetime64("1990-01-01")


def draw_days(rng, row_count, design):
    """Return the sorted day number of each distinct row."""
    if design == "skewed":  # 70% of the gaps are one day, and the others have a lognormal tail
        return np.cumsum(np.ceil(rng.lognormal(-0.5, 1.0, row_count))).astype(int)
    if design == "tied":
        return np.arange(row_count) // ROWS_PER_TIME
    return np.arange(row_count // ROWS_PER_TIME if design == "duplicated" else row_count)


def draw_mean(rng, history_length, horizon, design):
    """Return the true mean, shaped (PATH_COUNT, days). The paths share the history."""
    days = np.arange(history_length + horizon)
    log_mean = np.log(20) + rng.normal(0, 0.3) * days / max(history_length, 100)
    log_mean = log_mean + rng.uniform(0, 0.2) * np.sin(2 * np.pi * (days / PERIOD + rng.random()))
    steps = np.zeros((PATH_COUNT, len(days)))
    if design == "dated":  # the step size keeps the level within a factor of about 1.5 of the trend
        step_std = min(0.03, 0.4 / np.sqrt(history_length))
        steps[:, :history_length] = rng.normal(0, step_std, history_length)
        steps[:, history_length:] = rng.normal(0, step_std, (PATH_COUNT, horizon))
    return np.exp(log_mean + steps.cumsum(axis=1))


def draw_targets(rng, mean, noise):
    """Return observations with expectation `mean`."""
    match noise:
        case "constant":
            return rng.normal(mean, NOISE_STD)
        case "proportional":
            return rng.normal(mean, NOISE_STD * mean / 20)
        case "skewed":
            return mean + rng.exponential(NOISE_STD, mean.shape) - NOISE_STD
        case "counts":
            return rng.poisson(mean).astype(float)
    raise ValueError(f"noise must be one of {NOISES}, got {noise!r}.")


def forecast_with_ets(days, y, horizon):
    """Return the forecast of a damped additive ETS model, which is given the period, on interpolated daily means."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel  # the tests run this module without statsmodels

    series = pd.Series(y).groupby(days).mean().reindex(range(days[0], days[-1] + 1)).interpolate()
    series = series.reset_index(drop=True)
    has_trend = len(series) >= 10
    model = ETSModel(
        series,
        trend="add" if has_trend else None,
        damped_trend=has_trend,
        seasonal="add" if len(series) >= 3 * PERIOD else None,
        seasonal_periods=PERIOD,
    )
    return model.fit(disp=False).forecast(horizon).to_numpy()


def run_forecaster_cell(row_count, design, noise, seed, *, with_reference=True):
    """Fit one simulated daily series, and score the forecast of the next fifth of its length (3 to 56 days).

    Returns
    -------
    dict
        "coverage" of the 90% prediction intervals over PATH_COUNT future paths. "error" and "reference_error" (ETS;
        NaN unless `with_reference`) are RMSEs against the true mean, divided by the standard deviation of the noise.
    """
    rng = np.random.default_rng(seed)
    days = draw_days(rng, row_count, design)
    history_length = days[-1] + 1
    horizon = int(np.clip(history_length // 5, 3, MAX_HORIZON))
    mean = draw_mean(rng, history_length, horizon, design)
    y = draw_targets(rng, mean[0, days], noise)
    if design == "duplicated":
        days = days.repeat(ROWS_PER_TIME)
        y = y.repeat(ROWS_PER_TIME)
    future_mean = mean[:, history_length:]
    future_y = draw_targets(rng, future_mean, noise)
    future_dates = START_DATE + history_length + np.arange(horizon)

    with warnings.catch_warnings(action="ignore"):
        model = pf.Forecaster().fit(START_DATE + days, y)
        prediction = model.predict(future_dates)
        lower, upper = model.predict_interval(future_dates, level=0.9)
        reference = forecast_with_ets(days, y, horizon) if with_reference else np.nan

    def compute_error(forecast):
        return float(np.sqrt(np.mean((forecast - future_mean) ** 2)) / np.std(future_y - future_mean))

    return {
        "coverage": float(np.mean((lower <= future_y) & (future_y <= upper))),
        "error": compute_error(prediction),
        "reference_error": compute_error(reference),
    }
