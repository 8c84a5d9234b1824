"""Detection of duplicate rows that are copies of one observation, rather than equal by chance."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.schema import Schema
from phifit.engine.dataset import InMemoryDataset
from phifit.graph.node import Array

# Rows are copies if fewer than this fraction would be equal by chance, with independent columns.
_MAX_CHANCE_RATE = 0.01
# A few distinct rows that each occur often are the levels of a design, and new rows repeat them too.
_MIN_DISTINCT_COUNT = 6
_MIN_LARGE_DISTINCT_COUNT = 20  # this many distinct rows suffice, however often each occurs
_MAX_REPLICATE_COUNT = 10  # mean rows for each distinct X, above which equal inputs are levels of a design
# Of the Gini impurity of y at equal X to that of all y. A lower ratio finds separate trials of a more predictable
# target, but also takes copies with a few conflicting labels for them.
_MIN_IMPURITY_RATIO = 0.1
_MAX_HASHED_COLUMN_COUNT = 64  # more would distinguish similar images or sequences, at a linear cost
_SAMPLE_ROW_COUNT = 4096  # larger samples estimate duplicate rates more precisely, and are slower to sort


def hash_columns(columns: Iterable[Array], row_count: int) -> Array:
    """Return a uint64 key for each row that is equal for rows with equal values in all `columns`."""
    keys = np.zeros(row_count, np.uint64)
    for column in columns:
        bits = np.add(column, 0.0, dtype=float).view(np.uint64)  # the addition turns -0.0 into 0.0
        keys = (keys ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def iterate_columns(rows: InMemoryDataset, name: str, schema: Schema) -> Iterator[Array]:
    """Yield the columns of "X" or "y" that identify a row: all of a table's, or evenly spaced entries of a grid."""
    array = rows.arrays[name]
    if name == "X" and schema.columns:
        indexes: Iterable[tuple[int, ...]] = [
            (column.position,) for column in schema.columns if column.kind is not ColumnKind.EXCLUDED
        ]
    elif (size := math.prod(array.shape[1:])) <= _MAX_HASHED_COLUMN_COUNT:
        indexes = product(*map(range, array.shape[1:]))
    else:
        flat_indexes = np.linspace(0, size - 1, _MAX_HASHED_COLUMN_COUNT, dtype=int)
        indexes = zip(*np.unravel_index(flat_indexes, array.shape[1:]), strict=True)
    for index in indexes:
        yield array[slice(None) if rows.index is None else rows.index, *index]


def enumerate_keys(keys: Array) -> tuple[Array, Array]:
    """Return the first row of each distinct key and each row's key ID, both in order of first occurrence."""
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first_rows)
    return first_rows[order], np.argsort(order)[inverse]


def find_copies(rows: InMemoryDataset, schema: Schema) -> Array | None:
    """Return each row's ID among the distinct `(X, y)`, or None if equal rows are independent observations.

    A row with a frequency counts as that many equal rows.
    """
    keys = hash_columns([*iterate_columns(rows, "X", schema), *iterate_columns(rows, "y", schema)], len(rows))
    if "frequency" not in rows.arrays and _count_distinct(keys) == len(rows):
        return None
    first_rows, row_ids = enumerate_keys(keys)
    mean_count = rows.observation_count / len(first_rows)
    if mean_count <= 1 or len(first_rows) < max(_MIN_DISTINCT_COUNT, min(_MIN_LARGE_DISTINCT_COUNT, 2 * mean_count)):
        return None
    distinct = rows.select_rows(first_rows)
    sample = _sample_evenly(distinct)
    inputs, targets = (list(iterate_columns(sample, name, schema)) for name in ("X", "y"))
    # A target that is a function of categories alone repeats whenever they do.
    if not _has_continuous_column(schema) and len(np.unique(hash_columns(inputs, len(sample)))) == len(sample):
        return None
    if not _is_equality_improbable([*inputs, *targets], len(first_rows)):
        return None
    input_keys, target_keys = (hash_columns(iterate_columns(distinct, name, schema), len(distinct)) for name in "Xy")
    if _has_independent_targets(input_keys, target_keys, np.bincount(row_ids, rows.frequencies)):
        return None
    return _split_point_masses(row_ids, enumerate_keys(target_keys)[1])


def find_replicates(rows: InMemoryDataset, schema: Schema) -> Array | None:
    """Return each row's ID among the distinct X, or None if no X repeats or new rows would repeat them too."""
    first_rows, row_ids = enumerate_keys(hash_columns(iterate_columns(rows, "X", schema), len(rows)))
    min_count = max(_MIN_LARGE_DISTINCT_COUNT, len(rows) / _MAX_REPLICATE_COUNT)
    if not (min_count <= len(first_rows) < len(rows) and _has_continuous_column(schema)):
        return None
    inputs = list(iterate_columns(_sample_evenly(rows.select_rows(first_rows)), "X", schema))
    return _split_point_masses(row_ids) if _is_equality_improbable(inputs, len(first_rows)) else None


def count_copies(rows: InMemoryDataset, schema: Schema) -> Array:
    """Return the number of copies of each distinct row, or `[1]` if there are none.

    A large table is represented by the rows in a narrow range of one column, which keeps copies together.
    """
    if len(rows) > 2 * _SAMPLE_ROW_COUNT:
        name, index, probe_values = _find_max_cardinality_column(_sample_evenly(rows, 256), schema)
        values = next(c for i, c in enumerate(iterate_columns(rows, name, schema)) if i == index)
        lower, upper = np.quantile(probe_values, [0.5, 0.5 + _SAMPLE_ROW_COUNT / len(rows)])
        rows = rows.select_rows(np.flatnonzero((lower <= values) & (values <= upper)))
    has_repeats = "frequency" in rows.arrays or _count_distinct(next(iterate_columns(rows, "y", schema))) < len(rows)
    row_ids = find_copies(rows, schema) if len(rows) and has_repeats else None
    return np.ones(1) if row_ids is None else np.bincount(row_ids, rows.frequencies)


def _find_max_cardinality_column(rows: InMemoryDataset, schema: Schema) -> tuple[str, int, Array]:
    """Return the array name, index and values of the column with the highest cardinality."""
    columns = ((name, i, values) for name in ("y", "X") for i, values in enumerate(iterate_columns(rows, name, schema)))
    best = next(columns)
    for column in islice(columns, _MAX_HASHED_COLUMN_COUNT):
        if (count := _count_distinct(best[2])) == len(rows):
            break
        best = column if _count_distinct(column[2]) > count else best
    return best


def _count_distinct(values: Array) -> int:
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + 1


def _has_independent_targets(input_keys: Array, target_keys: Array, counts: Array) -> bool:
    """Return whether rows with equal X are separate trials of a discrete target. The arguments are by distinct row.

    Such rows often differ in y, whereas copies never do. The columns of X do not repeat independently, so they are
    tested as one.
    """
    if _is_equality_improbable([input_keys, target_keys], len(counts)):
        return False
    input_ids = enumerate_keys(input_keys)[1]
    totals = np.bincount(input_ids, counts)
    impurities = 1 - np.bincount(input_ids, counts**2) / totals**2
    target_shares = np.bincount(enumerate_keys(target_keys)[1], counts) / counts.sum()
    min_impurity = _MIN_IMPURITY_RATIO * (1 - target_shares @ target_shares)
    return bool(np.sum(impurities[totals > 1] - min_impurity) > 0)


def _split_point_masses(row_ids: Array, class_ids: Array | None = None) -> Array:
    """Return `row_ids` with a separate ID for each occurrence of a row that is far more frequent than the median.

    Such a point mass, for example a sentinel value, recurs in new data. The rows of an oversampled class do not, so
    the median within a class also applies. `class_ids` has one entry for each distinct row.
    """
    counts = np.bincount(row_ids)
    is_frequent = counts > _MAX_REPLICATE_COUNT * np.median(counts)
    if class_ids is not None:
        is_large_class = np.bincount(class_ids) >= _MIN_DISTINCT_COUNT
        for class_id in np.unique(class_ids[is_frequent & is_large_class[class_ids]]):
            is_member = class_ids == class_id
            is_frequent[is_member] &= counts[is_member] > _MAX_REPLICATE_COUNT * np.median(counts[is_member])
    is_point_mass = is_frequent[row_ids]
    return enumerate_keys(np.where(is_point_mass, -1 - np.arange(len(row_ids)), row_ids))[1]


def _sample_evenly(rows: InMemoryDataset, count: int = _SAMPLE_ROW_COUNT) -> InMemoryDataset:
    return rows.select_rows(np.arange(0, len(rows), 1 + len(rows) // count))


def _has_continuous_column(schema: Schema) -> bool:
    return not schema.columns or any(column.is_continuous and not column.levels for column in schema.columns)


def _is_equality_improbable(columns: Sequence[Array], row_count: int) -> bool:
    """Return whether a row is unlikely to equal any of `row_count` others by chance, given independent `columns`."""
    chance_rate = float(row_count)
    for column in columns:
        counts = np.unique(column, return_counts=True)[1]
        chance_rate *= float(counts @ (counts - 1)) / max(1, len(column) * (len(column) - 1))
        if chance_rate < _MAX_CHANCE_RATE:
            return True
    return False
