"""Schema inference for chunked input in one pass: formats from a row sample, and label counts from all rows."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phifit.data.cells import TextCells, TypedCells, get_values, read_cells
from phifit.data.chunked.chunks import concatenate_chunks, prefix_errors, take_rows
from phifit.data.column_fitting import add_missing_indicators
from phifit.data.columns import ColumnPolicy, ColumnRole
from phifit.data.formats import ColumnFormat
from phifit.data.inputs import InputTable, is_all_finite, read_input
from phifit.data.missing import MISSING
from phifit.data.schema import Schema
from phifit.graph.node import Array

# A larger sample shows rarer formats, and takes more memory.
_SAMPLE_CELLS = 1 << 21
_SAMPLE_ROWS = (1000, 100_000)  # minimum and maximum
_MAX_LABELS = 1_000_000

type LabelCounts = Counter[str] | None  # None if the labels are too many to count


@dataclass(frozen=True)
class ColumnCounts:
    """Per-column label and missing-value counts of some chunks, with `samples` of their raw rows. `+` merges two."""

    samples: tuple[Any, ...]
    label_counts: tuple[LabelCounts, ...]
    missing_counts: Array
    row_count: int

    @staticmethod
    def from_chunk(
        X: Any, row_indexes: Array | None, start: int, total_row_count: int, frequencies: Array | None = None
    ) -> ColumnCounts:
        """Return the counts for `row_indexes` (None for all rows) of the chunk `X`, which begins at the row `start`."""
        table = read_input(X)
        row_indexes = np.arange(len(table)) if row_indexes is None else row_indexes
        weights = np.bincount(row_indexes, None if frequencies is None else frequencies[row_indexes], len(table))
        # Sample at random: a fixed stride would alias with periodically ordered rows.
        sample_size = np.clip(_SAMPLE_CELLS // table.shape[0], *_SAMPLE_ROWS) if len(table.shape) == 1 else 0
        sample_indexes = row_indexes[
            np.random.default_rng(start).random(len(row_indexes)) * total_row_count < sample_size
        ]
        label_counts = []
        missing_counts = []
        for cells in _read_text_or_incomplete_columns(table):
            if isinstance(cells, TextCells):
                is_missing = ColumnFormat().find_missing(cells.labels)[cells.codes[row_indexes]]
                label_counts.append(cells.count_labels(weights))
            else:  # includes a text column whose values in this chunk are all missing
                is_missing = np.isnan(get_values(cells)[row_indexes]) if cells else np.zeros(0, bool)
                label_counts.append(Counter({MISSING: is_missing.sum()}))
            # Sample at least one present value, from which the type of a mostly missing column is inferred.
            if is_missing.any() and not np.isin(sample_indexes, row_indexes[~is_missing]).any():
                sample_indexes = np.union1d(sample_indexes, row_indexes[~is_missing][:1])
            missing_counts.append(math.ceil(weights[row_indexes] @ is_missing) if is_missing.any() else 0)
        sample = take_rows(X, sample_indexes if len(sample_indexes) else row_indexes[:1])
        return ColumnCounts((sample,), tuple(label_counts), np.array(missing_counts, int), len(row_indexes))

    def __add__(self, other: ColumnCounts) -> ColumnCounts:
        label_counts = tuple(map(_add_counts, self.label_counts, other.label_counts, strict=True))
        missing_counts = self.missing_counts + other.missing_counts
        return ColumnCounts(
            self.samples + other.samples, label_counts, missing_counts, self.row_count + other.row_count
        )

    def infer_schema(self, policy: ColumnPolicy) -> Schema:
        """Return the schema. Where labels are too many to count, those that are frequent in the sample are kept."""
        table = read_input(concatenate_chunks(*self.samples))
        with prefix_errors(f"a sample of {len(table):,} rows"):
            schema, _ = Schema.from_table(table, policy=policy, label_counts=self.label_counts)
        columns = []
        roles = policy([column.name for column in schema.columns])
        for column, role, missing_count in zip(schema.columns, roles, self.missing_counts.tolist(), strict=True):
            if column.levels and role is ColumnRole.CODES and self.label_counts[column.position] is None:
                raise ValueError(f"Column {column.name!r} of X has more than {_MAX_LABELS:,} categories. Group them.")
            columns.append(
                replace(column, missing_count=max(missing_count, column.missing_count))
                if column.is_continuous
                else column
            )
        return replace(schema, columns=add_missing_indicators(columns, roles, self.row_count))


def _read_text_or_incomplete_columns(table: InputTable) -> list[TypedCells | None]:
    """Return each column's cells, or None if it is known to be all numbers."""
    if len(table.shape) > 1:
        return []
    if not isinstance(table.values, np.ndarray):
        return [read_cells(column) for column in table.values]
    return [None] * table.shape[0] if is_all_finite(table.values) else [read_cells(column) for column in table.values.T]


def _add_counts(first: LabelCounts, second: LabelCounts) -> LabelCounts:
    total = None if first is None or second is None else first + second
    return total if total is not None and len(total) <= _MAX_LABELS else None
