"""The bias of an automatic model, which neither its posteriors nor the variance between its members include."""

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.fitting.ensemble import OutOfFoldPredictions
from phifit.fitting.job import Task
from phifit.graph.node import Array

# The ratio of the squared bias to the part of it that one family detects on few rows. A larger factor covers a step
# function more often, and widens the intervals of a linear truth.
_BIAS_FACTOR = 8.0
# In residual variances. It discounts a family that barely differs from the model, and so explains only sampling error.
_RIDGE_STRENGTH = 0.2
_ROBUST_WINSORIZING_LEVEL = 0.8  # a higher one lets outliers widen the intervals of a robust loss


def estimate_squared_bias(task: Task, out_of_fold: OutOfFoldPredictions) -> Array:
    """Return each output's mean squared bias, per unit of the variance function.

    The validation residuals are regressed on each family's difference from the model, including the families that
    were discarded. Without a bias, the variance that this explains falls as the inverse of the row count.
    """
    rows = out_of_fold.rows
    weights = rows.weights / rows.total_weight
    (targets,) = run_once([task.target], {}, InMemoryDataset({"y": rows["y"]}))
    mean, _, variance_function = task.likelihood.compute_moments(out_of_fold.mean)

    def standardize_differences(values: Array) -> Array:
        differences = np.where(np.isnan(rows["y"]), 0, (values - mean) / np.sqrt(variance_function))
        return np.asarray(differences - weights @ differences)

    residuals = standardize_differences(targets)
    if task.likelihood.is_robust:
        residuals = residuals - np.median(residuals, axis=0)
        limits = np.quantile(np.abs(residuals), _ROBUST_WINSORIZING_LEVEL, axis=0)
        residuals = np.clip(residuals, -limits, limits)
    explained_variances = np.zeros(task.output_count)
    for outputs in rows["outputs"].swapaxes(0, 1):
        differences = standardize_differences(task.likelihood.compute_moments(outputs)[0])
        covariances = np.maximum(weights @ (residuals * differences), 0)
        variances = weights @ (differences**2 + _RIDGE_STRENGTH * residuals**2)
        explained_variances = np.fmax(explained_variances, covariances**2 / variances)
    return _BIAS_FACTOR * explained_variances
