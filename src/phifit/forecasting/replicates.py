"""Rows that share a time: duplicates, repeated measurements, or several series stacked by mistake."""

from dataclasses import dataclass

import numpy as np

from phifit.forecasting.grid import compute_group_means
from phifit.graph.node import Array

_MIN_REPLICATE_FRACTION = 0.1  # of the rows; a few ties, as at a clock change, give too noisy a variance
_MIN_STACKED_TIME_COUNT = 8
_MIN_DEGREES_OF_FREEDOM = 4


@dataclass(frozen=True)
class Replicates:
    """The index of the first row and the row count of each distinct time."""

    starts: Array
    counts: Array

    @staticmethod
    def from_times(times: Array) -> Replicates:
        """Group sorted times."""
        starts = np.flatnonzero(np.diff(times, prepend=-np.inf))
        return Replicates(starts, np.diff(starts, append=len(times)))

    def compute_means(self, values: Array) -> Array:
        return compute_group_means(values, self.counts)

    def compute_deviations(self, values: Array) -> Array:
        """Return each row's difference from the mean at its time."""
        return np.asarray(values - self.compute_means(values).repeat(self.counts, axis=0))

    def compute_normal_equations(self, features: Array, values: Array) -> tuple[Array, Array]:
        """Return the Gram matrix and right-hand side of the regression within times, divided by its noise variance."""
        features = self.compute_deviations(features)
        values = self.compute_deviations(values)
        gram = features.T @ features
        rhs = values @ features
        weights, _, rank, _ = np.linalg.lstsq(gram, rhs, rcond=1e-10)
        degrees_of_freedom = len(values) - len(self.starts) - rank
        if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            return np.zeros_like(gram), np.zeros_like(rhs)
        variance = np.sum((values - features @ weights) ** 2) / degrees_of_freedom + 1e-9
        return gram / variance, rhs / variance

    def estimate_variance(self, values: Array) -> float:
        """Return the pooled variance of `values` within a time, which is 0 for duplicated rows."""
        degrees_of_freedom = len(values) - len(self.starts)
        if degrees_of_freedom <= _MIN_REPLICATE_FRACTION * len(values):
            return 0.0
        squares = self.compute_deviations(values) ** 2
        return float(winsorize_squares(squares[squares > 1e-20]).sum() / degrees_of_freedom)

    def find_stacked_rows(self, values: Array) -> Array:
        """Return the first row of each time that holds several distinct series, or an empty array.

        Between two adjacent order statistics of independent measurements, the gap changes from one time to the next
        by about 45% of the sum of the two gaps. Between two series at different levels it is almost constant.
        """
        tie_sizes = self.counts[self.counts > 1]
        series_count = np.bincount(tie_sizes, minlength=1).argmax()
        starts = self.starts[self.counts == series_count]
        if len(starts) < _MIN_STACKED_TIME_COUNT:
            return np.zeros(0, int)
        gaps = np.diff(np.sort(values[starts[:, None] + np.arange(series_count)]))
        sums = gaps[1:] + gaps[:-1]
        changes = np.divide(np.abs(gaps[1:] - gaps[:-1]), sums, out=np.ones_like(sums), where=sums > 1e-9)
        # The threshold detects levels 4 noise deviations apart in a long history, and is stricter in a short one.
        is_stacked = changes.mean(axis=0).min() < 0.25 - 0.5 / np.sqrt(len(starts))
        return np.asarray(starts) if is_stacked else np.zeros(0, int)


def winsorize_squares(squares: Array) -> Array:
    """Clip squared residuals at about 5 standard deviations, so that outliers do not dominate a variance."""
    return np.minimum(squares, 20 * np.quantile(squares, 0.75)) if squares.size else squares
