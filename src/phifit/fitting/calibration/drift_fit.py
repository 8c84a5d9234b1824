"""The fit of a `DriftVariance` to rolling-origin backtests."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # loads its submodules on first use

from phifit.data.dates import YEAR
from phifit.data.splitting import Splitter
from phifit.engine.dataset import InMemoryDataset, concatenate_rows
from phifit.engine.threads import ThreadPool
from phifit.features.bases import Fourier
from phifit.fitting.calibration.calibration import Calibration
from phifit.fitting.calibration.drift import DriftVariance, compute_seasonal_factors
from phifit.fitting.calibration.sample import CalibrationSample
from phifit.fitting.calibration.validation import predict_after_refit
from phifit.fitting.ensemble import Ensemble
from phifit.graph.node import Array

_TEST_FRACTIONS = (0.3, 0.5, 0.15, 0.4, 0.225, 0.6, 0.075)  # of the rows; the refit budget selects a prefix
_MIN_BACKTEST_COUNT = 3  # even if these exceed the refit budget
_MIN_CYCLE_COUNT = 2  # of a season in a backtest's training dates, as the automatic models require to include it
_MIN_FRACTION_SCALE = 0.3  # a lower one keeps more cycles for training, but tests only short horizons
_MAX_HORIZON = 0.35  # of the training date range: longer horizons occur in too few backtests
_LAG_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of a backtest: shorter lags confound autocorrelation and a random walk
_MIN_PAIR_COUNT = 100  # error differences, below which no variogram is fitted
_PROBE_ROW_COUNT = 16  # more rows average a season's interactions with other columns better
_PROBES_PER_YEAR = 24
_MAX_PROBE_DATE_COUNT = 10 * _PROBES_PER_YEAR  # the latest ones
# The variance of changes over a year, relative to half a year. A higher limit mistakes more random walks for a season.
_MAX_SEASONAL_RATIO = 0.3


def fit_drift(
    calibration: Calibration, sample: CalibrationSample, splitter: Splitter, thread_pool: ThreadPool
) -> DriftVariance | None:
    """Fit the backtest error variance that `calibration` does not explain. Return None if no backtest can be fitted."""
    assert splitter.dates is not None and splitter.date_column_index is not None
    ensemble = calibration.epistemic_variance.ensemble
    backtests = _run_backtests(ensemble, sample, splitter, thread_pool)
    if not backtests:
        return None
    task = sample.job.task
    table = concatenate_rows(*backtests)
    output_variance, noise_variance = calibration.compute_variances(table, task)
    link_derivative = task.likelihood.compute_moments(table["output"])[1]
    link_errors = table["residual"] / link_derivative
    link_variances = output_variance + noise_variance / link_derivative**2
    starts = np.cumsum([len(backtest) for backtest in backtests])[:-1]
    coefficients = []
    random_walk_rates = []
    seasonal_variances = []
    day_counts = np.ptp(splitter.dates) * _find_unmodelled_seasons(ensemble, sample.rows, splitter)
    outputs = zip(link_errors.T, link_variances.T, output_variance.T, day_counts, strict=True)
    for errors, baselines, epistemic_variances, day_count in outputs:
        terms = _fit_variance_terms(table["horizon"], errors**2, baselines, degree=2, day_count=day_count)
        polynomial = terms[:-1]
        seasonal_variances.append(terms[-1])
        polynomial[1] = max(polynomial[1], _compute_undetectable_rate(table["horizon"], baselines))
        coefficients.append(polynomial)
        paths = np.stack([table["horizon"], errors, np.sqrt(epistemic_variances)])
        random_walk_rates.append(_estimate_random_walk_rate(np.split(paths, starts, axis=1), day_count))
    dates = splitter.dates if sample.support is None else sample.support[:, splitter.date_column_index]
    date_range = np.array([dates.min(), dates.max()])
    return DriftVariance(
        splitter.date_column_index,
        date_range,
        np.stack(coefficients, axis=1),
        np.array(random_walk_rates),
        np.median(output_variance, axis=0) if len(ensemble.members) > 1 else math.inf,
        np.array(seasonal_variances),
    )


def _find_unmodelled_seasons(ensemble: Ensemble, rows: InMemoryDataset, splitter: Splitter) -> Array:
    """Return a mask of the outputs that repeat yearly over the training dates, although the model has no season."""
    assert splitter.dates is not None
    if _list_periods(ensemble) or np.ptp(splitter.dates) < _MIN_CYCLE_COUNT * YEAR:
        return np.zeros(ensemble.primary_member.network.output.size, bool)
    dates = np.arange(splitter.dates.max(), splitter.dates.min(), -YEAR / _PROBES_PER_YEAR)[:_MAX_PROBE_DATE_COUNT]
    X = np.repeat(rows.sample_rows(_PROBE_ROW_COUNT, np.random.default_rng(0))["X"][None], len(dates), axis=0)
    X[:, :, splitter.date_column_index] = dates[:, None]
    outputs = ensemble.compute_moments(InMemoryDataset({"X": X.reshape(-1, X.shape[-1])}))[0]
    means = outputs.reshape(*X.shape[:2], -1).mean(axis=1)
    yearly, half_yearly = (
        np.var(means[lag:] - means[:-lag], axis=0) for lag in (_PROBES_PER_YEAR, _PROBES_PER_YEAR // 2)
    )
    return np.asarray(yearly < _MAX_SEASONAL_RATIO * half_yearly)


def _list_periods(ensemble: Ensemble) -> list[float]:
    """Return the longest period of each `Fourier` layer."""
    return [
        float(np.abs(layer.get_built_parameters()["period"].value).max())
        for member in ensemble.members
        for _, layer in member.network.features.walk_functions()
        if isinstance(layer, Fourier)
    ]


def _run_backtests(
    ensemble: Ensemble, sample: CalibrationSample, splitter: Splitter, thread_pool: ThreadPool
) -> list[InMemoryDataset]:
    """Return `predict_rows` of each model fitted to earlier dates, with each row's "horizon" as in `DriftVariance`."""
    assert splitter.dates is not None
    dates = splitter.dates
    tables = []
    backtest_count = max(_MIN_BACKTEST_COUNT, sample.count_refits_in_budget(ensemble))
    fraction_scale = _compute_fraction_scale(ensemble, splitter)
    for seed, fraction in enumerate(_TEST_FRACTIONS[:backtest_count]):
        test_indexes = splitter.select_latest_rows(fraction_scale * fraction)
        training_indexes = np.delete(np.arange(len(dates)), test_indexes)
        origin = dates[training_indexes].max()
        max_date = max(dates[test_indexes].min(), origin + _MAX_HORIZON * np.ptp(dates))
        test_indexes = test_indexes[dates[test_indexes] <= max_date]
        if table := predict_after_refit(sample, training_indexes, test_indexes, seed, thread_pool):
            horizons = (table["X"][:, splitter.date_column_index] - origin) / np.ptp(dates)
            tables.append(InMemoryDataset({**table.materialize().arrays, "horizon": horizons}))
    return tables


def _compute_fraction_scale(ensemble: Ensemble, splitter: Splitter) -> float:
    """Return the factor on `_TEST_FRACTIONS` that leaves each backtest enough cycles of the model's longest season.

    With fewer cycles a backtest confounds the season with the trend, an error that the fitted model does not have.
    """
    assert splitter.dates is not None
    min_origin = splitter.dates.min() + _MIN_CYCLE_COUNT * max(_list_periods(ensemble), default=0.0)
    return float(np.clip(np.mean(splitter.dates >= min_origin) / max(_TEST_FRACTIONS), _MIN_FRACTION_SCALE, 1))


def _compute_undetectable_rate(horizons: Array, baselines: Array) -> float:
    """Return the posterior mean of a variance rate whose estimate is zero: that of a half-normal distribution.

    It vanishes as the backtests grow, and keeps a few errors from ruling out a drift.
    """
    information = np.sum((horizons / np.maximum(baselines, 1e-100)) ** 2) / 2
    return math.sqrt(2 / (math.pi * information)) if information > 0 else 0.0


def _estimate_random_walk_rate(backtests: Sequence[Array], day_count: float = 0.0) -> float:
    """Return the slope of the variogram of the errors. A backtest is `(3, rows)`: horizons, errors and epistemic stds.

    There are many differences at short lags, so they estimate the rate far more precisely than the few origins do.
    Two errors differ by at least the difference of their epistemic stds, in mean square, which is not drift.
    `day_count` is as in `_fit_variance_terms`.
    """
    differences = []
    for backtest in backtests:
        ordered = backtest[:, np.argsort(backtest[0], kind="stable")]
        for offset in {max(1, round(ordered.shape[1] * fraction)) for fraction in _LAG_FRACTIONS}:
            differences.append(ordered[:, offset:] - ordered[:, :-offset])
    lags, error_differences, std_differences = np.concatenate(differences, axis=1)
    if len(lags) < _MIN_PAIR_COUNT:
        return 0.0
    return float(_fit_variance_terms(lags, error_differences**2, std_differences**2, degree=1, day_count=day_count)[1])


def _fit_variance_terms(
    horizons: Array, squares: Array, baselines: Array | float, degree: int, day_count: float
) -> Array:
    """Fit `E[squares] = baselines + a + b·h + ... + s·season` with nonnegative coefficients, by gamma regression.

    `day_count` is the number of days in a unit of horizon, or zero for no season.
    """
    polynomial = np.vander(horizons, degree + 1, increasing=True)
    design = np.column_stack([polynomial, compute_seasonal_factors(horizons * day_count)])
    expected = np.full(len(horizons), squares.mean())
    coefficients = np.zeros(design.shape[1])
    if not (np.isfinite(baselines).all() and 0 < squares.mean() < np.inf):
        return coefficients
    for _ in range(12):
        coefficients = scipy.optimize.nnls(design / expected[:, None], (squares - baselines) / expected)[0]
        expected = np.sqrt(expected * (baselines + design @ coefficients + 1e-9 * squares.mean()))
    return coefficients
