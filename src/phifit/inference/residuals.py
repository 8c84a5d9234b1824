"""Tests of a fit's residuals for serial correlation and for a variance that depends on the prediction."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.schema import Schema
from phifit.graph.node import Array

# At this correlation the true standard error of a trend is 1.36 times the reported one.
_MIN_CORRELATION = 0.3
# Trades false positives against false negatives. In simulated straight-line fits it flags under 0.4% of
# independent noise, even if heteroscedastic, and a correlation of 0.9 in 61% of fits to 30 rows and over 99% of fits
# to 60.
_MIN_Z_SCORE = 3.5
_ROW_ORDER = "in row order"
_MIN_ROW_COUNT = 12  # below it, neither test runs
_MIN_SORTED_TREND = 0.8  # the net fraction of steps in one direction; below 1 to include sorting within groups


@dataclass(frozen=True)
class Autocorrelation:
    """A lag-1 autocorrelation of residuals, in the ordering that the phrase `order` describes.

    `is_smooth` means that the residuals are an approximation error with no detectable noise.
    """

    coefficient: float
    order: str
    is_smooth: bool


def find_autocorrelation(residuals: Array, X: Array, y: Array, schema: Schema) -> Autocorrelation | None:
    """Return the largest significant lag-1 autocorrelation, in row order or along a date or the only column."""
    results = []
    previous_series = None
    coefficient = 0.0
    for order, series in _iterate_orderings(residuals, X, schema):
        if series is not previous_series:  # sorted rows give the same series twice
            coefficient = _compute_autocorrelation(series) if len(series) >= _MIN_ROW_COUNT else 0.0
        previous_series = series
        if coefficient < _MIN_CORRELATION:
            continue
        if order == _ROW_ORDER and _is_sorted_by_target(X, y):
            continue
        # A few outliers can inflate the Pearson correlation, but not the rank correlation.
        ranks = series.argsort(axis=0).argsort(axis=0)
        if math.atanh(min(coefficient, _compute_autocorrelation(ranks))) * math.sqrt(len(series)) > _MIN_Z_SCORE:
            is_smooth = _compute_autocorrelation(np.diff(series, axis=0)) > 0.5
            results.append(Autocorrelation(coefficient, order, is_smooth))
    return max(results, key=lambda result: round(result.coefficient, 2), default=None)


def is_heteroscedastic(residuals: Array, predictions: Array) -> bool:
    """Return whether the residuals' magnitude has a significant rank correlation with the prediction."""
    magnitudes = np.abs(residuals)
    indexes = magnitudes.argsort()
    magnitudes = magnitudes[indexes]
    if np.count_nonzero(magnitudes[1:] != magnitudes[:-1]) < len(indexes) - 1:  # duplicate rows count once
        indexes = np.unique(np.abs(residuals), return_index=True)[1]
    if len(indexes) < _MIN_ROW_COUNT:
        return False
    ranks = np.arange((1 - len(indexes)) / 2, len(indexes) / 2)
    predictions = predictions[indexes]
    order = predictions.argsort()
    ordered = predictions[order]
    rank_sums = ordered.searchsorted(ordered) + ordered.searchsorted(ordered, "right")  # twice the mid-ranks
    correlation = abs(np.vdot(ranks[order], rank_sums)) / (2 * np.vdot(ranks, ranks))
    return bool(correlation > max(_MIN_CORRELATION, _MIN_Z_SCORE / math.sqrt(len(ranks))))


def _iterate_orderings(residuals: Array, X: Array, schema: Schema) -> Iterator[tuple[str, Array]]:
    """Yield a description of each order to test, and the residuals in that order without duplicates."""
    is_changed = residuals[1:] != residuals[:-1]
    has_repeats = np.count_nonzero(is_changed) < is_changed.size
    yield _ROW_ORDER, residuals[np.concatenate([[True], is_changed.any(axis=1)])] if has_repeats else residuals
    for column in schema.columns:
        if column.kind is ColumnKind.DATE or (column.is_continuous and len(schema.columns) == 1):
            values = X[:, column.position]
            means = residuals
            if np.count_nonzero(values[1:] > values[:-1]) < len(values) - 1:
                _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
                means = np.stack([np.bincount(inverse, output) / counts for output in residuals.T], axis=1)
            yield f"along column {column.display_name!r}", means


def _is_sorted_by_target(X: Array, y: Array) -> bool:
    """Return whether y explains the row order better than any input. That order correlates independent noise."""
    steps = np.sign(np.diff(y, axis=0))
    trend = (np.abs(steps.sum(axis=0)) / np.maximum(np.count_nonzero(steps, axis=0), 1)).max()
    return bool(trend > _MIN_SORTED_TREND and trend > np.abs(np.sign(np.diff(X, axis=0)).mean(axis=0)).max())


def _compute_autocorrelation(series: Array) -> float:
    """Return the lag-1 autocorrelation, pooled over the columns."""
    centered = series - series.sum(axis=0) / len(series)
    return float(np.vdot(centered[1:], centered[:-1]) / (np.vdot(centered, centered) or 1.0))
