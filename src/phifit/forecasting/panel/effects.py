"""Regression of each series on the terms, after an exponential moving average has removed its level."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack
from scipy.special import softmax

from phifit.forecasting.panel.pooling import estimate_variance_prior, fit_hierarchy, shrink_variances
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.panel.transforms import INITIAL_POWER, SeriesTransforms
from phifit.forecasting.terms import compute_column_offsets
from phifit.graph.node import Array

_POWERS = np.linspace(0, 1, 6)
_POWER_PRIOR_STD = 0.3
_MIN_OWN_POWER_EVIDENCE = 10.0  # a log likelihood ratio; a lower one fits more series closely, and shares effects worse
_SMOOTHING_GAINS = (0.02, 0.06, 0.15, 0.3, 0.6)
_SMOOTHING_DAYS = 2.0  # a longer time leaves more autocorrelation, which overstates the evidence for an effect
_PRIOR_CORRELATION = 0.1
_PRIOR_PAIR_COUNT = 50
_RIDGE = 1e-3  # in rows; it only makes a series' own regression solvable
_OUTLIER_THRESHOLD = 6.0  # in mean absolute deviations from the running median
_MIN_VARIANCE = 1e-10  # keeps the normal equations of a noiseless series solvable


@dataclass(frozen=True)
class Statistics:
    """Each series' normal equations. The last axis of `rhs` and of the residual `squares` is the candidate powers."""

    feature_means: Array
    grams: Array
    rhs: Array
    squares: Array
    dof: Array


@dataclass(frozen=True)
class SeriesEffects:
    """Each series' weights of the terms, whose features are centred by `feature_means`.

    `shared` comes from the other series, and `own` is the deviation from it, with the posterior `variances`.
    A feature whose mean is NaN has no effect.
    """

    feature_means: Array
    shared: Array
    own: Array
    variances: Array

    def compute_residuals(self, rows: PanelRows, design: Array, z: Array) -> Array:
        weights = rows.repeat(self.shared + self.own)
        return np.asarray(z - np.vecdot(np.nan_to_num(design - rows.repeat(self.feature_means)), weights))


def compute_moving_averages(positions: Array, values: Array, gain: float) -> Array:
    """Return the exponential moving averages of `values`, which restart as plain means where `positions` is 0."""
    gains = np.maximum(gain, 1 / (positions + 1))
    bands = np.vstack([np.ones(len(gains)), np.roll(gains - 1, -1)])
    averages, _ = lapack.dtbtrs(bands, (gains * values.T).T, uplo="L", diag="U", overwrite_b=True)
    return np.asarray(averages)


def whiten_series(rows: PanelRows, values: Array, gain: float) -> Array:
    """Return each row's deviation from the moving average of the earlier rows of its series, scaled to one variance."""
    gains = np.maximum(gain, 1 / (rows.positions + 1))[:, None]
    averages = compute_moving_averages(rows.positions, values, gain)
    return np.asarray((values - averages) / np.sqrt(np.maximum(1 - gains, 0.1) * (1 - gain)))


def choose_smoothing_gain(spec: PanelSpec, sample: PanelRows, transforms: SeriesTransforms) -> float:
    """Return the gain of the moving average that leaves the smallest residuals, or a slow one for sub-daily data."""
    if spec.daily_season:  # the changes from hour to hour would understate a lagged response and a yearly season
        return 1 / (_SMOOTHING_DAYS * spec.daily_season.period)
    design = spec.build_design(spec.encode_rows(sample))
    z = transforms.apply(sample)[:, None]

    def compute_deviance(gain: float) -> float:
        statistics = _compute_normal_equations(sample, design, z, gain)
        log_scales = np.log((1 - np.maximum(gain, 1 / (sample.positions + 1))[sample.positions > 0]) / (1 - gain))
        return float(statistics.dof @ np.log(statistics.squares[:, 0] + _MIN_VARIANCE) - log_scales.sum())

    return min(_SMOOTHING_GAINS, key=compute_deviance)


def regress_separately(rows: PanelRows, design: Array, z: Array, gain: float) -> tuple[Statistics, Array]:
    """Return the normal equations of each series, and the residuals of its own least-squares weights."""
    statistics = _compute_normal_equations(rows, design, z[:, None], gain)
    own = np.linalg.solve(statistics.grams + _RIDGE * np.eye(design.shape[1]), statistics.rhs)[..., 0]
    return statistics, SeriesEffects(statistics.feature_means, 0 * own, own, 0 * own).compute_residuals(rows, design, z)


def estimate_correlations(
    spec: PanelSpec, sample: PanelRows, transforms: SeriesTransforms, gain: float, groupings: Array
) -> Array:
    """Return, for each of `groupings`, the mean correlation of the noise of two series in one group."""
    design = spec.build_design(spec.encode_rows(sample))
    statistics, residuals = regress_separately(sample, design, transforms.apply(sample), gain)
    errors = whiten_series(sample, residuals[:, None], gain)[:, 0]
    is_valid = sample.repeat((statistics.dof >= 2) & (statistics.squares[:, 0] > _MIN_VARIANCE))
    errors = errors[is_valid] / sample.repeat(np.sqrt(sample.compute_means(errors**2)))[is_valid]
    distinct_times, time_indexes = np.unique(sample.history.local_times[is_valid], return_inverse=True)
    correlations = []
    for codes in groupings:
        cells = np.unique(sample.repeat(codes)[is_valid] * len(distinct_times) + time_indexes, return_inverse=True)[1]
        products = np.sum(np.bincount(cells, errors) ** 2) - errors @ errors
        pair_count = np.sum(np.bincount(cells) ** 2) - len(errors)
        correlations.append((products + _PRIOR_PAIR_COUNT * _PRIOR_CORRELATION) / (pair_count + _PRIOR_PAIR_COUNT))
    return np.clip(correlations, 0, 1)


def compute_statistics(
    spec: PanelSpec, gain: float, rows: PanelRows, transforms: SeriesTransforms, effects: SeriesEffects | None
) -> Statistics:
    """Return the normal equations of `rows`. Values that are outliers under `effects` are clipped first."""
    design = spec.build_design(spec.encode_rows(rows))
    if effects is not None:
        z = transforms.apply(rows)
        corrections = _compute_outlier_corrections(rows, effects.compute_residuals(rows, design, z))
        is_outlier = (corrections != 0) & ~rows.repeat(transforms.is_sparse)
        series = rows.repeat(np.arange(len(rows.series)))
        clipped = transforms.get_transform(series).inverse_transform(z - corrections)
        lowest = rows.repeat(np.minimum.reduceat(rows.history.y, rows.offsets[:-1]))
        y = np.where(is_outlier, np.maximum(clipped, lowest), rows.history.y)
        rows = replace(rows, history=replace(rows.history, y=y))
    candidates = np.column_stack([transforms.replace_free_powers(power).apply(rows) for power in _POWERS])
    return _compute_normal_equations(rows, design, candidates, gain)


def fit_effects(
    spec: PanelSpec, statistics: Statistics, groupings: Array, correlations: Array
) -> tuple[Array, SeriesEffects]:
    """Return each series' power, if that is free, and its effects."""
    series = np.arange(len(statistics.dof))
    power_indexes = _choose_powers(statistics)
    squares = statistics.squares[series, power_indexes]
    noise, _ = shrink_variances(squares, statistics.dof, estimate_variance_prior(squares, statistics.dof))
    # A constant series, such as an item that never sold, says nothing about the effects on the others.
    is_constant = ~statistics.rhs.any(axis=(1, 2)) & (statistics.dof > 1)
    precisions = np.where(is_constant, 0, 1 / np.maximum(noise, _MIN_VARIANCE))
    grams = statistics.grams * precisions[:, None, None]
    rhs = statistics.rhs[series, :, power_indexes] * precisions[:, None]
    blocks = np.empty(grams.shape[1], int)
    groups = (
        offset + columns
        for term, offset in zip(spec.terms, compute_column_offsets(spec.terms), strict=False)
        for columns, _ in term.groups
    )
    for index, columns in enumerate(groups):
        blocks[columns] = index
    shared, own, prior_variances = fit_hierarchy(grams, rhs, groupings, correlations, blocks)
    variances = 1 / (np.einsum("sii->si", grams) + 1 / prior_variances)
    is_variable = ~is_constant[:, None]
    effects = SeriesEffects(statistics.feature_means, shared * is_variable, own, variances * is_variable)
    return _POWERS[power_indexes], effects


def _compute_normal_equations(rows: PanelRows, design: Array, z: Array, gain: float) -> Statistics:
    """A missing feature gets its series' mean, which is NaN if all rows lack it."""
    width = design.shape[1]
    is_present = ~np.isnan(design)
    counts = rows.compute_sums(is_present * 1)
    means = rows.compute_sums(np.where(is_present, design, 0)) / np.where(counts > 0, counts, np.nan)
    centered = np.where(is_present, design - rows.repeat(means), 0)
    whitened = whiten_series(rows, np.hstack([centered, z - rows.repeat(z[rows.offsets[:-1]])]), gain)
    products = np.array([whitened[start:stop].T @ whitened[start:stop] for start, stop in pairwise(rows.offsets)])
    grams, rhs = products[:, :width, :width], products[:, :width, width:]
    inverses = np.linalg.inv(grams + _RIDGE * np.eye(width))
    weights = inverses @ rhs
    explained = np.sum(weights * (rhs + _RIDGE * weights), axis=1)
    squares = np.maximum(np.einsum("sii->si", products)[:, width:] - explained, 0)
    dof = rows.counts - 1 - width + _RIDGE**2 * np.sum(inverses**2, axis=(1, 2))
    return Statistics(means, grams, rhs, squares, np.maximum(dof, 0))


def _choose_powers(statistics: Statistics) -> Array:
    """Return the index of each series' power: the panel's posterior mean, unless the series clearly rejects that.

    A large effect has another size under each power, so series share it best under one.
    The likelihood is tempered by 1/4, since the residuals are neither independent nor Gaussian.
    """
    log_likelihoods = -statistics.dof[:, None] / 8 * np.log(statistics.squares + _MIN_VARIANCE)
    log_prior = -(((_POWERS - INITIAL_POWER) / _POWER_PRIOR_STD) ** 2) / 2
    frequencies = softmax(log_likelihoods + log_prior, axis=1).sum(axis=0) + 5 * softmax(log_prior)
    means = softmax(log_likelihoods + np.log(frequencies), axis=1) @ _POWERS
    common = np.abs(means.mean() - _POWERS).argmin()
    evidence = log_likelihoods.max(axis=1) - log_likelihoods[:, common]
    return np.where(evidence > _MIN_OWN_POWER_EVIDENCE, log_likelihoods.argmax(axis=1), common)


def _compute_outlier_corrections(rows: PanelRows, residuals: Array) -> Array:
    """Return by how much each residual lies beyond the threshold around its running median of five."""
    starts = np.clip(rows.positions - 2, 0, rows.repeat(np.maximum(rows.counts - 5, 0)))
    windows = np.minimum(starts[:, None] + np.arange(5), rows.repeat(rows.counts - 1)[:, None])
    neighbours = residuals[windows + rows.repeat(rows.offsets[:-1])[:, None]]
    deviations = residuals - np.sort(neighbours, axis=1)[:, 2]
    limits = _OUTLIER_THRESHOLD * rows.repeat(compute_robust_mean(rows, np.abs(deviations)))
    return np.asarray(deviations - np.clip(deviations, -limits, limits))


def measure_recurring_outliers(rows: PanelRows, times: Array, residuals: Array, period: float) -> Array:
    """Return the size of each series' largest outlier that repeats, with the same sign, after `period` steps."""
    corrections = _compute_outlier_corrections(rows, residuals)
    outliers = np.flatnonzero(corrections)
    series = rows.repeat(np.arange(len(rows.series)))[outliers]
    # Offsetting each series' times past the previous series' lets one call match all.
    keys = series * np.ceil(np.ptp(times) + period + 2) + times[outliers].round()
    _, earlier, later = np.intersect1d(keys + round(period), keys, return_indices=True)
    first, second = corrections[outliers[earlier]], corrections[outliers[later]]
    sizes = np.zeros(len(rows.series))
    np.maximum.at(sizes, series[earlier], np.minimum(np.abs(first), np.abs(second)) * (first * second > 0))
    return sizes


def compute_robust_mean(rows: PanelRows, magnitudes: Array) -> Array:
    """Return each series' mean of `magnitudes`, after clipping the extreme ones."""
    means = rows.compute_means(magnitudes)
    for _ in range(3):
        means = rows.compute_means(np.minimum(magnitudes, _OUTLIER_THRESHOLD * rows.repeat(means)))
    return means
