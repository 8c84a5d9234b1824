"""The additional variance of predictions outside the range of the training dates."""

import math
from dataclasses import dataclass

import numpy as np

from phifit.data.dates import YEAR
from phifit.graph.node import Array

DRIFT_DOF = 5.0  # the approximate degrees of freedom of a random walk's variance, from overlapping backtests


def compute_seasonal_factors(day_counts: Array) -> Array:
    """Return the relative variance of a yearly sinusoid's change over `day_counts`, for a random phase."""
    return np.asarray(1 - np.cos(2 * np.pi * day_counts / YEAR))


@dataclass(frozen=True)
class DriftVariance:
    """The output variance `a + b·h + c·h²` at the horizon h: the distance from `date_range`, divided by its length.

    Attributes
    ----------
    column_index : int
        The date column's index in X.
    date_range : array
        The first and last training date.
    coefficients : array
        a, b and c, `(3, outputs)`.
    random_walk_rates : array
        For each output, the variance per unit of horizon of a random walk in the errors.
    backtest_variances : array or float
        For each output, the median epistemic variance of an ensemble's backtests, or infinity for a single model.
        They have fewer members, so `coefficients` already include any epistemic variance above it.
    seasonal_variances : array or float
        For each output, the factor on `compute_seasonal_factors`, for a yearly season that the model cannot continue.
    """

    column_index: int
    date_range: Array
    coefficients: Array
    random_walk_rates: Array
    backtest_variances: Array | float = math.inf
    seasonal_variances: Array | float = 0.0

    def compute_seasonal_variance(self, X: Array) -> Array:
        """Return the variance that `compute_variance` omits. It is bounded, so it needs no heavy-tailed quantiles."""
        dates = X[:, [self.column_index]]
        return compute_seasonal_factors(dates - np.clip(dates, *self.date_range)) * self.seasonal_variances

    def compute_variance(self, X: Array, output_variance: Array) -> Array:
        """Return the variance to add to `output_variance`. The random walk's variance is a lower bound of the sum."""
        dates = X[:, self.column_index]
        horizons = np.abs(dates - np.clip(dates, *self.date_range)) / np.ptp(self.date_range)
        fitted = np.vander(horizons, 3, increasing=True) @ self.coefficients * (horizons > 0)[:, None]
        is_duplicated = output_variance > self.backtest_variances
        duplicated = np.subtract(output_variance, self.backtest_variances, where=is_duplicated, out=0 * fitted)
        fitted = np.maximum(fitted - duplicated, 0)
        return np.asarray(np.maximum(fitted, np.outer(horizons, self.random_walk_rates) - output_variance))
