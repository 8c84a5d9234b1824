"""A direct autoregression that all series share. It corrects the filters' forecasts of each series' level.

It regresses the value at each lead time on moving averages of the earlier ones, relative to the series' typical change.
The values are in the units of y, without the seasons and the effects, so it continues growth linearly.
"""

from dataclasses import dataclass

import numpy as np

from phifit.forecasting.panel.bank import LEAD_TIMES
from phifit.forecasting.panel.effects import compute_moving_averages
from phifit.forecasting.panel.predictor import PanelPredictor, SeriesFits
from phifit.forecasting.panel.records import select_series
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.terms import TIME
from phifit.graph.node import Array

_WEIGHT = 0.3  # the autoregression alone is less accurate than the filters, but has other errors
_MIN_TARGET_COUNT = 200  # of a lead time; a longer one keeps the correction of the last that has enough
_MAX_ORIGIN_COUNT = 4000  # three times as many were no more accurate
_MIN_CYCLE = 2  # in steps, for a panel without a season
_HISTORY_CYCLES = 14
_MEMORY_CYCLES = 8  # the time scale of the slowest average
_LEAD_CYCLES = 4  # lead times are below this
_MIN_CHANGE_COUNT = 3
_AVERAGE_COUNT = 6
_MAX_FEATURE = 10.0  # in typical changes; it bounds the leverage of a step
_MAX_RECENT_CHANGE = 5.0  # in typical changes; a larger one is an anomaly, which only the filters allow for
_RIDGE = 3.0
_ITERATIONS = 4
_MIN_RESIDUAL = 0.2  # the loss is quadratic below this, and absolute above


@dataclass(frozen=True)
class _Origins:
    """Each row as a forecast origin. A later value is `levels + scales * (features @ coefficients)`."""

    values: Array
    levels: Array
    scales: Array
    features: Array
    is_valid: Array


def select_recent_rows(rows: PanelRows, spec: PanelSpec, fits: SeriesFits) -> PanelRows:
    """Return the last cycles of each series that is not sparse, and does not end with a run of zeros."""
    is_eligible = (~fits.transforms.is_sparse & (fits.zero_runs == 0))[rows.series]
    is_recent = rows.positions >= rows.repeat(rows.counts - _HISTORY_CYCLES * _get_cycle(spec))
    return rows.select_rows(is_recent & rows.repeat(is_eligible))


def fit_coefficients(predictor: PanelPredictor, sample: PanelRows) -> Array:
    """Return a row of coefficients for each of the first `LEAD_TIMES` that `sample` has enough targets for."""
    inputs = predictor.spec.encode_rows(sample)
    times = inputs[:, TIME]
    origins = _build_origins(predictor, sample, inputs)
    indexes = np.random.default_rng(0).permutation(np.flatnonzero(origins.is_valid))[:_MAX_ORIGIN_COUNT]
    indexes.sort()
    series_indexes = np.searchsorted(sample.offsets, indexes, "right") - 1
    lead_times = LEAD_TIMES[: np.searchsorted(LEAD_TIMES, _LEAD_CYCLES * _get_cycle(predictor.spec)), None]
    has_target = times[indexes] + lead_times < times[sample.last_rows[series_indexes]] + 0.5
    is_estimable = has_target.sum(axis=1) >= _MIN_TARGET_COUNT
    values = sample.interpolate_values(times, origins.values, series_indexes, times[indexes] + lead_times[is_estimable])
    origins = select_series(origins, indexes)
    return _minimize_absolute_errors(
        origins.features, (values - origins.levels) / origins.scales, has_target[is_estimable]
    )


def compute_corrections(predictor: PanelPredictor, rows: PanelRows, coefficients: Array) -> Array:
    """Return `SeriesFits.corrections` for the series of `rows`.

    A difference from the filters' forecast counts up to one standard deviation, which protects an atypical series.
    """
    inputs = predictor.spec.encode_rows(rows)
    origins = select_series(_build_origins(predictor, rows, inputs), rows.last_rows)
    forecasts = origins.levels[:, None] + origins.scales[:, None] * (origins.features @ coefficients.T)

    lead_count = len(coefficients)
    future_inputs = inputs[rows.last_rows].repeat(lead_count, axis=0)
    future_inputs[:, TIME] += np.tile(LEAD_TIMES[:lead_count], len(rows.series))
    components, _ = predictor.compute_moments(rows.series.repeat(lead_count), future_inputs, None)
    z = components[:, predictor.level_mask].sum(axis=1).reshape(-1, lead_count)
    states = select_series(predictor.fits.states, rows.series)
    stds = np.sqrt(np.maximum(states.variances[:, :lead_count] - states.anomaly_variances[:, None], 0))
    transform = predictor.fits.transforms.get_transform(rows.series[:, None])
    lower, median, upper = (transform.inverse_transform(z + sign * stds) for sign in (-1, 0, 1))
    is_valid = origins.is_valid[:, None] & (upper > lower)
    differences = np.divide(forecasts - median, (upper - lower) / 2, np.zeros_like(z), where=is_valid)
    corrections = _WEIGHT * stds * np.clip(differences, -1, 1)
    return np.pad(corrections, ((0, 0), (0, len(LEAD_TIMES) - lead_count)), "edge")


def _get_cycle(spec: PanelSpec) -> float:
    return max(spec.shortest_period, _MIN_CYCLE)


def _build_origins(predictor: PanelPredictor, rows: PanelRows, inputs: Array) -> _Origins:
    transform = predictor.fits.transforms.get_transform(rows.repeat(rows.series))
    values = transform.inverse_transform(predictor.remove_effects(rows, inputs))
    times = inputs[:, TIME]
    period = max(predictor.spec.shortest_period, 1)
    time_scales = np.geomspace(0.5, _MEMORY_CYCLES * _get_cycle(predictor.spec), _AVERAGE_COUNT)
    gains = -np.expm1(-1 / time_scales)
    averages = np.column_stack([compute_moving_averages(rows.positions, values, gain) for gain in gains])

    # Changes over a whole cycle are free of any error in the season. The first cycle has none.
    series_indexes = rows.repeat(np.arange(len(rows.series)))
    changes = values - rows.interpolate_values(times, values, series_indexes, times - period)
    first_counts = rows.compute_sums(times - period < rows.repeat(times[rows.offsets[:-1]]) - 1e-6)
    positions = np.maximum(rows.positions - rows.repeat(first_counts), 0)
    scales = compute_moving_averages(positions, np.abs(changes), gains[-1])
    drifts = [compute_moving_averages(positions, np.clip(changes, -scales, scales), gain) for gain in gains[[2, -1]]]

    is_valid = (positions + 1 >= max(_MIN_CHANGE_COUNT, period / 2)) & (scales > 1e-9 * transform.unit)
    is_valid &= compute_moving_averages(positions, np.abs(changes), gains[1]) < _MAX_RECENT_CHANGE * scales
    scales = np.where(is_valid, scales, 1)
    levels = averages[:, 1]
    features = np.column_stack([np.delete(averages, 1, axis=1) - levels[:, None], *drifts, scales]) / scales[:, None]
    return _Origins(values, levels, scales, np.clip(features, -_MAX_FEATURE, _MAX_FEATURE), is_valid)


def _minimize_absolute_errors(features: Array, targets: Array, mask: Array) -> Array:
    """Return the coefficients for each row of `targets`, where `mask` is true, by reweighted least squares."""
    weights = mask / np.maximum(np.abs(targets), 1)
    for _ in range(_ITERATIONS):
        weighted = features.T * weights[:, None]
        grams = weighted @ features + _RIDGE * np.eye(features.shape[1])
        coefficients = np.linalg.solve(grams, weighted @ targets[..., None])[..., 0]
        weights = mask / np.maximum(np.abs(targets - coefficients @ features.T), _MIN_RESIDUAL)
    return np.asarray(coefficients)
