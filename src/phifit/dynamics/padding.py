"""Padding of a recording whose excitation is within the warm-up, which training does not score."""

import numpy as np
from scipy.special import stdtrit

from phifit.graph.node import Array

# Higher values of these two assume an initial steady state more often; lower ones leave more transients unscored.
_MIN_SCORED_RANGE_FRACTION = 0.5
_MIN_SCORED_ENERGY_FRACTION = 0.45  # below the 0.5 of a step that is reversed later
_MIN_STEP_RANGE_FRACTION = 0.5  # of an input's range; a smaller first change is part of a continuous variation
_MAX_BASELINE_RANGE_FRACTION = 0.1  # of an input's range; a smaller change is noise on the baseline
_MIN_VON_NEUMANN_RATIO = 0.5  # of a steady baseline. A higher value mistakes noise for drift more often.
_TREND_LEVEL = 0.95  # of the confidence interval of a baseline's slope. A lower value mistakes noise for a trend.
_ROUNDING_VARIANCE = 1e-20


def build_padding_weights(recording: Array, input_count: int, warmup_length: int) -> Array:
    """Return the weights `(channels, padding samples, baseline samples)` that extend a baseline backwards.

    The baseline is the samples of the standardised `recording` before the first change of an input. There is no
    padding unless the warm-up has most of an input's excitation.
    """
    u, y = np.split(recording, [input_count], axis=1)
    has_changed = np.abs(u - u[0]) > _MAX_BASELINE_RANGE_FRACTION * np.ptp(u, axis=0)
    length = int(has_changed.any(axis=1).argmax())
    channel_count = recording.shape[1]
    if not _is_excitation_early(u, length, warmup_length):
        return np.zeros((channel_count, 0, 0))
    steps = np.arange(length) - (length - 1) / 2
    slopes = _estimate_slopes(y[:length], steps)
    if _is_smooth(y[:length] - np.outer(steps, slopes)):  # a transient or a drift, so repeat the first sample
        return np.tile(np.eye(1, length), (channel_count, warmup_length, 1))
    if slopes.any():  # the output of an integrator is a straight line unless the input balances it
        trend = np.outer(steps[0] + np.arange(-warmup_length, 0), steps) / (steps @ steps)
        return np.asarray(1 / length + np.multiply.outer(np.r_[np.zeros(input_count), slopes != 0], trend))
    # A short baseline does not show its equilibrium, so a steady one is extended to `warmup_length` scored samples.
    return np.full((channel_count, warmup_length + max(0, warmup_length - length), length), 1 / length)


def compute_padding(weights: Array, signals: Array) -> Array:
    """Return the samples that precede `signals`, shaped `(samples, channels)`, for those channels' `weights`."""
    return np.asarray(np.einsum("cpb,bc->pc", weights, signals[: weights.shape[2]]))


def _is_smooth(residuals: Array) -> bool:
    """Test von Neumann's ratio: the squared differences of white noise sum to twice its squared deviations."""
    mean_squares = np.sum(np.diff(residuals, axis=0) ** 2, axis=0) / len(residuals)
    return bool(np.any(mean_squares + _ROUNDING_VARIANCE < _MIN_VON_NEUMANN_RATIO * residuals.var(axis=0)))


def _estimate_slopes(y: Array, steps: Array) -> Array:
    """Return the least-squares slope of each column of `y` on the centred `steps`, or 0 if it is not significant."""
    dof = len(y) - 2
    if dof < 1:
        return np.zeros(y.shape[1])
    slopes = steps @ y / (steps @ steps)
    variances = np.var(y - np.outer(steps, slopes), axis=0, ddof=2) + _ROUNDING_VARIANCE
    margins = stdtrit(dof, (1 + _TREND_LEVEL) / 2) * np.sqrt(variances / (steps @ steps))
    return np.where(np.abs(slopes) > margins, slopes, 0)


def _is_excitation_early(u: Array, baseline_length: int, warmup_length: int) -> bool:
    """Return whether the warm-up has most of an input's range or, in a step test, of its variance or its transients."""
    ranges = np.ptp(u, axis=0)
    if np.any(np.ptp(u[warmup_length:], axis=0) < _MIN_SCORED_RANGE_FRACTION * ranges):
        return True
    is_step = np.abs(u[baseline_length] - u[baseline_length - 1]) > _MIN_STEP_RANGE_FRACTION * ranges
    if not is_step.any():
        return False
    sums = np.cumsum(np.pad(u, [(warmup_length, 0), (0, 0)], "edge"), axis=0)
    transients = u - (sums[warmup_length:] - sums[:-warmup_length]) / warmup_length  # about the moving average
    total, scored = (
        np.array([len(u[start:]) * u[start:].var(axis=0), np.sum(transients[start:] ** 2, axis=0)])
        for start in (0, warmup_length)
    )
    return bool(np.any((ranges > 0) & (scored < _MIN_SCORED_ENERGY_FRACTION * total)))
