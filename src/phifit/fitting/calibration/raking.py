"""Raking (iterative proportional fitting) of a sample's weights to the dataset's total for each category level."""

from collections.abc import Sequence

import numpy as np

from phifit.data.columns import UNSEEN_CODE
from phifit.engine.dataset import InMemoryDataset, concatenate_rows
from phifit.graph.node import Array

_ITERATION_COUNT = 3  # more iterations match the totals of strongly associated categories more closely


def rake_sample(sample: InMemoryDataset, all_rows: InMemoryDataset, column_indexes: Sequence[int]) -> InMemoryDataset:
    """Return the weighted sample, with one added row for each absent level. `column_indexes` refer to X."""
    weights = all_rows.weights
    level_totals = []
    missing_rows = []
    for column_index in column_indexes:
        codes = _read_codes(all_rows, column_index)
        totals = np.bincount(codes, weights)
        level_totals.append(totals)
        is_missing = np.bincount(_read_codes(sample, column_index), minlength=len(totals)) == 0
        candidates = np.flatnonzero(is_missing[codes])
        missing_rows.append(candidates[np.unique(codes[candidates], return_index=True)[1]])
    rows = concatenate_rows(sample, all_rows.select_rows(np.unique(np.concatenate(missing_rows))))
    factors = np.where(np.arange(len(rows)) < len(sample), all_rows.total_weight / sample.total_weight, 1.0)
    for _ in range(_ITERATION_COUNT):
        for column_index, totals in zip(column_indexes, level_totals, strict=True):
            codes = _read_codes(rows, column_index)
            factors *= totals[codes] / np.bincount(codes, rows.weights * factors)[codes]
    return scale_rows(rows, factors)


def scale_rows(rows: InMemoryDataset, factors: Array | float) -> InMemoryDataset:
    """Return `rows` with weights and frequencies multiplied by `factors`. An array requires `rows.index` to be None."""
    all_rows = InMemoryDataset(rows.arrays)
    scaled = {"weight": all_rows.weights * factors, "frequency": all_rows.frequencies * factors}
    return InMemoryDataset({**rows.arrays, **scaled}, rows.index)


def _read_codes(rows: InMemoryDataset, column_index: int) -> Array:
    values = rows.arrays["X"][slice(None) if rows.index is None else rows.index, column_index]
    return np.asarray(values.astype(int) - UNSEEN_CODE)
