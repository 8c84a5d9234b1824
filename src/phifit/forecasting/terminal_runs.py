"""Tests of the run that ends a history, such as the zeros of a discontinued series."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln

from phifit.forecasting.replicates import Replicates
from phifit.forecasting.terms import TIME
from phifit.graph.node import Array

# Stricter thresholds delay the response to a real change. Looser ones accept a closure that is longer than usual.
_SIGNIFICANT_PROBABILITY = 1e-3
_SIGNIFICANT_LENGTH_RATIO = 1.5  # to the longest earlier run
_PERMANENT_PROBABILITY = 1e-6
_PERMANENT_LENGTH_RATIO = 3.0
_MIN_PERMANENT_LENGTH = 4
_MIN_PERMANENT_FRACTION = 1 / 40  # of the history, as for a level shift
_MAX_EXPLAINED_FRACTION = 0.25  # of the change to zero; if regressors explain more, their future values decide


@dataclass(frozen=True)
class TerminalRun:
    """The `length` of the run of True that ends a mask. A permanent run is also significant."""

    length: int
    is_significant: bool
    is_permanent: bool

    @staticmethod
    def from_mask(mask: Array) -> TerminalRun:
        """Compare the run with the earlier frequency of True, and with the earlier runs, which may be seasonal."""
        run_lengths = np.diff(np.flatnonzero(np.r_[True, ~mask, True])) - 1
        length = int(run_lengths[-1])
        # The beta-binomial probability of `length` consecutive True values, under the Jeffreys prior.
        alpha = run_lengths[:-1].sum() + 0.5
        beta = np.count_nonzero(~mask) + 0.5
        probability = np.exp(betaln(alpha + length, beta) - betaln(alpha, beta))
        longest = run_lengths[:-1].max(initial=0)
        is_significant = probability < _SIGNIFICANT_PROBABILITY and length > _SIGNIFICANT_LENGTH_RATIO * longest
        min_length = max(_MIN_PERMANENT_LENGTH, _MIN_PERMANENT_FRACTION * len(mask), _PERMANENT_LENGTH_RATIO * longest)
        is_permanent = probability < _PERMANENT_PROBABILITY and length >= min_length
        return TerminalRun(length, bool(is_significant), bool(is_permanent))


@dataclass(frozen=True)
class ZeroRun:
    """From the step `start` on, the intervals include 0. If `is_permanent`, the prediction is 0 too."""

    start: float
    is_permanent: bool

    def mask_predictions(self, inputs: Array, predictions: Array) -> Array:
        return np.where(self.is_permanent & (inputs[:, TIME] >= self.start), 0.0, predictions)

    def extend_bounds(self, inputs: Array, bounds: Array) -> Array:
        return np.where(inputs[:, TIME] >= self.start, [np.minimum(bounds[0], 0), np.maximum(bounds[1], 0)], bounds)


def find_zero_run(times: Array, y: Array, z: Array, effects: Array, max_period: float) -> ZeroRun | None:
    """Return the significant run of zeros that ends `y`, unless the fixed `effects` on its transform `z` cause it.

    Leading zeros that last longer than `max_period`, the longest season, precede a launch and are ignored.
    """
    if y[-1] != 0 or not y.any():
        return None
    replicates = Replicates.from_times(times)
    is_zero = replicates.compute_means(np.abs(y)) == 0
    launch_index = int(is_zero.argmin())
    is_launch = times[replicates.starts[launch_index]] - times[0] > max_period
    run = TerminalRun.from_mask(is_zero[launch_index if is_launch else 0 :])
    if not run.is_significant:
        return None
    start_row = replicates.starts[-run.length]
    # Stray nonzero values split a seasonal closure into short runs, so the previous cycle is tested too.
    previous_cycle = y[(times >= times[start_row] - max_period) & (times <= times[-1] - max_period)]
    if times[-1] - times[start_row] < max_period and np.sum(previous_cycle == 0) > len(previous_cycle) / 2:
        return None
    effect_change, total_change = (values[start_row:].mean() - values[y != 0].mean() for values in (effects, z))
    if effect_change * total_change > _MAX_EXPLAINED_FRACTION * total_change**2:
        return None
    return ZeroRun(float(times[start_row]), run.is_permanent)
