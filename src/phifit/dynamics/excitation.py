"""What the training inputs excite: the frequencies that a new input has, and more than one step response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from phifit.graph.node import Array

_MAX_LAGS = 16  # more lags resolve closer frequencies, at a quadratic cost in each prediction
_MAX_COLUMNS = 128
_CHUNK_LENGTH = 8192
_MAX_LEVEL_NOISE = 0.2  # of an input's range. A higher value treats more staircases as single steps.
_ROUNDING_POWER = 1e-12  # of the largest eigenvalue


@dataclass(frozen=True, eq=False)
class Excitation:
    """The principal `directions` of the standardised, lagged training inputs, and the mean square along each."""

    directions: Array
    powers: Array
    sample_count: int

    @classmethod
    def from_inputs(cls, inputs: Sequence[Array], warmup_length: int) -> Excitation:
        """Measure the samples after each warm-up, since only those are scored."""
        lag_count = max(1, min(_MAX_LAGS, warmup_length + 1, _MAX_COLUMNS // inputs[0].shape[1]))
        sample_count = sum(len(u) - warmup_length for u in inputs)
        moments = sum(_sum_lag_products(u, warmup_length, lag_count) for u in inputs) / sample_count
        powers, directions = np.linalg.eigh(moments)
        return cls(directions, np.maximum(powers, _ROUNDING_POWER * powers[-1]), sample_count)

    def compute_excess_fractions(self, u: Array, start: int, min_ratios: Sequence[float]) -> Array:
        """Return the fraction of each channel's power in `u[start:]` that is along weakly excited directions.

        Those have more than a ratio times the power that they had in training. The shape is `(min_ratios, channels)`.
        """
        channel_count = u.shape[1]
        moments = _sum_lag_products(u, start, len(self.powers) // channel_count) / (len(u) - start)
        powers = np.sum(self.directions * (moments @ self.directions), axis=0)
        excess = (powers * (powers > np.outer(min_ratios, self.powers))) @ self.directions.T**2
        total = powers @ self.directions.T**2
        excess, total = (each.reshape(*each.shape[:-1], channel_count, -1).sum(axis=-1) for each in (excess, total))
        return np.asarray(excess / np.maximum(total, np.finfo(float).tiny))


def is_step_test(inputs: Sequence[Array]) -> bool:
    """Return whether each recording has a step, and each input has at most two levels and one step in all."""
    values = np.concatenate(inputs)
    lower, upper = values.min(axis=0), values.max(axis=0)
    if np.any(np.minimum(values - lower, upper - values) > _MAX_LEVEL_NOISE * (upper - lower)):
        return False
    step_counts = np.array([np.diff(u > (lower + upper) / 2, axis=0).sum(axis=0) for u in inputs])
    return bool(step_counts.sum(axis=0).max() == 1 and step_counts.any(axis=1).all())


def _sum_lag_products(u: Array, start: int, lag_count: int) -> Array:
    """Return the Gram matrix of the windows that end in `u[start:]`. The input was constant before its first sample."""
    padded = u[np.arange(start + 1 - lag_count, len(u)).clip(0)]
    windows = sliding_window_view(padded, lag_count, axis=0)
    products = np.zeros((windows[0].size, windows[0].size))
    for offset in range(0, len(windows), _CHUNK_LENGTH):
        chunk = windows[offset : offset + _CHUNK_LENGTH].reshape(-1, len(products))
        products += chunk.T @ chunk
    return products
