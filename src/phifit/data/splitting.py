"""Validation splits: stratified, grouped by `groups` or duplicate rows, and chronological for dated rows."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.duplicates import enumerate_keys, find_copies, find_replicates, hash_columns, iterate_columns
from phifit.data.schema import Schema
from phifit.engine.dataset import Dataset, InMemoryDataset, sample_indexes
from phifit.graph.node import Array

_MAX_STRATIFIED_ROW_COUNT = 5000  # above it, a simple random sample is balanced enough
_MIN_DATE_COUNT = 8  # distinct dates, below which a column cannot be split chronologically


@dataclass(frozen=True)
class Splitter:
    """Splits the rows that it was created from. All results are indexes of those rows.

    Attributes
    ----------
    cluster_ids : array
        For each row, the ID of its group or set of duplicates, from 0 in order of first occurrence.
    strata : array
        For each row, the target value by which folds are stratified.
    dates : array or None
        Each row's date in days, if the rows have a date column.
    date_column_index : int or None
        That column's index in X.
    """

    cluster_ids: Array
    strata: Array
    dates: Array | None
    date_column_index: int | None

    @staticmethod
    def from_rows(rows: InMemoryDataset, schema: Schema, *, has_classes: bool = False) -> Splitter:
        """`rows` has the encoded "X" and "y", and optionally "group".

        If y `has_classes`, a class that occurs in only one group is split as if it had no group. A fit without that
        group could not predict the class, and its loss would flatten the probabilities of all classes.
        """
        strata = next(iterate_columns(rows, "y", schema))
        if "group" not in rows.arrays:
            cluster_ids = _find_duplicate_clusters(rows, schema)
        else:
            cluster_ids = enumerate_keys(rows["group"])[1]
            if has_classes and (is_confined := _find_single_group_classes(strata, cluster_ids)).any():
                ungrouped_ids = len(rows) + _find_duplicate_clusters(rows, schema)
                cluster_ids = enumerate_keys(np.where(is_confined, ungrouped_ids, cluster_ids))[1]
        date_column_index = find_date_column_index(rows, schema)
        dates = None if date_column_index is None else _get_column(rows, date_column_index)
        return Splitter(cluster_ids, strata, dates, date_column_index)

    @property
    def cluster_count(self) -> int:
        return int(self.cluster_ids.max()) + 1

    def assign_folds(self, fold_count: int, rng: np.random.Generator) -> Array:
        """Return each row's fold. Clusters are not split, and folds are stratified by the clusters' mean target."""
        count = self.cluster_count
        fold_count = min(fold_count, count)
        means = np.bincount(self.cluster_ids, self.strata) / np.bincount(self.cluster_ids)
        shuffled = rng.permutation(count)
        order = shuffled[np.argsort(means[shuffled], kind="stable")]
        fold_blocks = np.tile(np.arange(fold_count, dtype=np.int32), (math.ceil(count / fold_count), 1))
        folds = np.empty(count, np.int32)
        folds[order] = rng.permuted(fold_blocks, axis=1).ravel()[:count]
        return np.asarray(folds[self.cluster_ids])

    def select_random_rows(self, fraction: float, rng: np.random.Generator) -> Array:
        """Return the sorted indexes of about `fraction` of the rows, up to a half. It is empty for one cluster."""
        if self.cluster_count < 2:
            return np.zeros(0, np.int64)
        return np.flatnonzero(self.assign_folds(max(2, round(1 / fraction)), rng) == 0)

    def select_latest_rows(self, fraction: float) -> Array:
        """Return the sorted indexes of about `fraction` of the rows, all later than every other row."""
        assert self.dates is not None
        distinct_dates = np.unique(self.dates)
        cutoff = min(np.quantile(self.dates, 1 - fraction, method="lower"), distinct_dates[-2])
        return np.flatnonzero(self.dates > cutoff)

    def select_test_rows(self, fraction: float, rng: np.random.Generator) -> Array:
        """Return the rows that estimate the error on new data: the latest if they are dated, else random ones."""
        return self.select_random_rows(fraction, rng) if self.dates is None else self.select_latest_rows(fraction)


def _find_duplicate_clusters(rows: InMemoryDataset, schema: Schema) -> Array:
    """Return the ID of each row's set of duplicates."""
    if "frequency" in rows.arrays:  # a frequency table has one row for each target value at the same X
        return enumerate_keys(hash_columns(iterate_columns(rows, "X", schema), len(rows)))[1]
    if (replicate_ids := find_replicates(rows, schema)) is not None:
        return replicate_ids
    copy_ids = find_copies(rows, schema)
    return np.arange(len(rows)) if copy_ids is None else copy_ids


def _find_single_group_classes(labels: Array, group_ids: Array) -> Array:
    """Return the mask of the rows whose label occurs in only one group."""
    _, first_indexes, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.asarray(np.bincount(codes, group_ids != group_ids[first_indexes][codes])[codes] == 0)


def find_date_column_index(rows: InMemoryDataset, schema: Schema) -> int | None:
    """Return the index in X of the date column with the latest median, or None if none has enough distinct dates."""
    columns = {c.position: _get_column(rows, c.position) for c in schema.columns if c.kind is ColumnKind.DATE}
    medians = {j: np.median(dates) for j, dates in columns.items() if len(np.unique(dates)) >= _MIN_DATE_COUNT}
    return max(medians, key=medians.__getitem__, default=None)


def hold_out_rows[Data: Dataset](
    rows: Data, schema: Schema, fraction: float, rng: np.random.Generator, *, has_classes: bool = False
) -> tuple[Data, InMemoryDataset | None]:
    """Return the rows to fit and about `fraction` of them for early stopping, or None if they cannot be split.

    The held-out rows are drawn from all dates: they are never fitted, and the latest rows are the most informative
    for prediction.
    """
    splitter = None
    if isinstance(rows, InMemoryDataset) or len(rows) <= rows.max_rows_in_memory:
        splitter = Splitter.from_rows(rows.load_rows(len(rows), rng), schema, has_classes=has_classes)
    if splitter and (splitter.cluster_count < len(rows) or len(rows) <= _MAX_STRATIFIED_ROW_COUNT):
        indexes = splitter.select_random_rows(fraction, rng)
    elif "group" in rows.shapes:
        indexes = rows.reduce(partial(_select_groups, fraction, float(rng.random())), np.append)
    else:  # by row index, which selects the same rows in memory and in chunks
        indexes = sample_indexes(len(rows), math.ceil(fraction * len(rows)), rng)
    return rows.split_holdout(indexes) if 0 < len(indexes) < len(rows) else (rows, None)


def hold_out_within_groups(
    rows: InMemoryDataset, schema: Schema, fraction: float, rng: np.random.Generator
) -> tuple[InMemoryDataset, InMemoryDataset | None]:
    """Return `hold_out_rows` as if there were no groups, so that every group is fitted."""
    ungrouped_rows = InMemoryDataset(
        {name: array for name, array in rows.arrays.items() if name != "group"}, rows.index
    )
    indexes = Splitter.from_rows(ungrouped_rows, schema).select_random_rows(fraction, rng)
    return rows.split_holdout(indexes) if len(indexes) else (rows, None)


def _select_groups(fraction: float, seed: float, chunk: InMemoryDataset, start: int) -> Array:
    """Return the row indexes of about `fraction` of the groups. The hash of a group is the same in every chunk."""
    keys = hash_columns([chunk["group"], np.full(len(chunk), seed)], len(chunk))
    return start + np.flatnonzero(keys / 2.0**64 < fraction)


def _get_column(rows: InMemoryDataset, column_index: int) -> Array:
    return rows.arrays["X"][slice(None) if rows.index is None else rows.index, column_index]
