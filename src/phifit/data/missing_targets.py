"""Statistics of several targets, among which NaN marks a missing value."""

from functools import partial
from operator import add
from typing import Any

import numpy as np

from phifit.data.inputs import convert_to_floats, is_all_finite
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.graph.node import Array


def fill_unobserved_rows(y: Any) -> tuple[Any, Array | None]:
    """Return `y` with typical values in rows that have only NaN, and weights that exclude such rows, if any."""
    try:
        target = convert_to_floats(y, "y")
    except TypeError, ValueError:  # the target's reader describes the error
        return y, None
    if target.ndim not in (1, 2) or not np.isnan(target).any():
        return y, None
    columns = target.reshape(len(target), -1)
    _require_observations(np.sum(~np.isnan(columns), axis=0))
    has_target = ~np.isnan(columns).all(axis=1)
    medians = np.nanquantile(columns, 0.5, axis=0, method="lower")  # an observed value is in the loss's domain
    filled = np.where(has_target[:, None], columns, medians).reshape(target.shape)
    return filled, None if has_target.all() else has_target.astype(float)


def _require_observations(counts: Array) -> None:
    if not counts.all():
        raise ValueError(f"Column {counts.argmin()} of y has only NaN. Omit it from y.")


def measure_observed_fraction(rows: Dataset, *, allow_unobserved: bool) -> float:
    """Return the weighted fraction of "y" that is not NaN. Each target needs a value, unless `allow_unobserved`."""
    if rows.shapes["y"][-1] == 1 or (isinstance(rows, InMemoryDataset) and is_all_finite(rows.arrays["y"])):
        return 1.0
    observed_weights, missing_weights = rows.reduce(_sum_weights, add)
    if not (allow_unobserved and observed_weights.any()):
        _require_observations(observed_weights)
    return float(1 - missing_weights.sum() / (observed_weights + missing_weights).sum())


def find_unobserved_targets(rows: Dataset) -> Array:
    """Return a mask of the targets that are NaN in every row."""
    return np.asarray(rows.reduce(_sum_weights, add)[0] == 0)


def compute_observed_moments(rows: Dataset) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each target. A sample of the rows could lack a sparse target."""
    observed_weights = rows.reduce(_sum_weights, add)[0]
    observed_weights[observed_weights == 0] = np.nan  # the mean of a target without values
    mean = rows.reduce(partial(_sum_powers, 0.0, 1), add) / observed_weights
    std = np.sqrt(rows.reduce(partial(_sum_powers, mean, 2), add) / observed_weights)
    return mean, np.where(std > 1e-12 * np.abs(mean), std, 0.0)


def impute_targets(y: Array) -> Array:
    """Return `y` with each column's mean in place of NaN, for heuristics that cannot skip a value."""
    if not (is_missing := np.isnan(y)).any():
        return y
    return np.where(is_missing, np.nansum(y, axis=0) / np.maximum(1, np.sum(~is_missing, axis=0)), y)


def _sum_weights(rows: InMemoryDataset, _start: int) -> Array:
    is_missing = np.isnan(rows["y"])
    return np.array([_sum_by_target(rows, mask) for mask in (~is_missing, is_missing)])


def _sum_powers(origin: Array | float, exponent: int, rows: InMemoryDataset, _start: int) -> Array:
    return _sum_by_target(rows, np.nan_to_num(rows["y"].astype(float) - origin) ** exponent)


def _sum_by_target(rows: InMemoryDataset, values: Array) -> Array:
    return np.asarray(np.einsum("i,ijk->k", rows.weights, values.reshape(len(rows), -1, values.shape[-1])))
