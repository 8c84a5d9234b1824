"""Lack-of-fit tests for residual structure that a column's basis cannot resolve."""

import numpy as np
from scipy.fft import dct
from scipy.special import fdtrc

from phifit.data.statistics import find_distinct_values
from phifit.graph.node import Array

_MAX_BIN_COUNT = 2048
_VARIANCE_BLOCK_COUNT = 8
_POWER_FRACTION = 0.9  # a strong signal leaks into all octaves; a higher value saves refits, but adds needless knots


def find_residual_frequency(
    column: Array, residuals: Array, weights: Array, min_frequency: int, significance: float
) -> int:
    """Return the frequency below which most significant power above `min_frequency` lies, or 0 if there is none.

    Frequencies are in half periods over the column's ranks, and `residuals` is `(rows, outputs)`. Each octave
    gets an F test against the upper half of the spectrum. Overdispersion, duplicate rows and random effects of
    groups raise all frequencies alike, so they do not count as structure.
    """
    distinct_values, ranks = find_distinct_values(column)
    bin_count = min(len(distinct_values), _MAX_BIN_COUNT)
    noise_start = bin_count // 2 + 1
    edges = [min_frequency]
    while edges[-1] < noise_start - 1:
        edges.append(min(max(2, 2 * edges[-1]), noise_start - 1))
    if len(edges) == 1:
        return 0

    bins = ranks * bin_count // len(distinct_values)
    sums = np.stack([np.bincount(bins, weights * output) for output in residuals.T])
    scores = sums / np.sqrt(np.bincount(bins, weights))
    power = dct(scores, norm="ortho") ** 2
    band_sizes = np.diff(edges)
    band_power = np.diff(np.cumsum(power, axis=1)[:, edges]) / band_sizes
    noise_power = power[:, noise_start:].mean(axis=1, keepdims=True)
    ratios = band_power / (noise_power + 1e-150)

    # Noise that is concentrated in a part of the column has fewer independent frequencies (Satterthwaite).
    blocks = np.arange(bin_count - 1) * _VARIANCE_BLOCK_COUNT // (bin_count - 1)
    variances = np.stack([np.bincount(blocks, np.diff(output) ** 2) for output in scores]) + 1e-150
    efficiency = (variances.mean(axis=1) ** 2 / np.mean(variances**2, axis=1))[:, None]
    p_values = fdtrc(np.maximum(1, efficiency * band_sizes), efficiency * (bin_count - noise_start), ratios)
    is_significant = p_values < significance / p_values.size
    if not is_significant.any():
        return 0
    excess_power = np.cumsum(np.sum(is_significant * (band_power - noise_power), axis=0) * band_sizes)
    return edges[1 + np.argmax(excess_power >= _POWER_FRACTION * excess_power[-1])]


def has_replicate_lack_of_fit(column: Array, residuals: Array, weights: Array, significance: float) -> bool:
    """Return whether the mean residuals at the column's distinct values exceed the pure error of their replicates.

    This F test detects a step or a peak at one value, whose flat spectrum `find_residual_frequency` treats as noise.
    It subtracts no degrees of freedom for the fit, so it is conservative.
    """
    distinct_values, ranks = find_distinct_values(column)
    value_count = len(distinct_values)
    pure_error_count = len(column) - value_count
    if pure_error_count < value_count:
        return False
    sums = np.stack([np.bincount(ranks, weights * output) for output in residuals.T], axis=1)
    means = (sums / np.bincount(ranks, weights)[:, None])[ranks]
    between_variance = weights @ means**2 / value_count
    within_variance = weights @ (residuals - means) ** 2 / pure_error_count
    p_values = fdtrc(value_count, pure_error_count, between_variance / (within_variance + 1e-150))
    return bool(p_values.min() < significance / p_values.size)
