"""The columns of a training table: each one's format, levels, fill value and missing indicator."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from phifit.data.cells import (
    ColumnKind,
    NumberCells,
    TextCells,
    TypedCells,
    exceeds_exact_integers,
    read_cells,
    read_declared_labels,
    read_text_cells,
)
from phifit.data.columns import Column, ColumnRole, get_column_kind
from phifit.data.errors import LABEL_REMEDY, PACKAGE_DIRECTORY, name_column_in_errors
from phifit.data.formats import ColumnFormat, LabelFormat, NumberFormat
from phifit.data.inputs import InputTable
from phifit.data.levels import exclude_column, is_identifier, limit_excluded_rows, order_levels, select_levels
from phifit.data.numbers import parse_literal
from phifit.data.sampling import reduce_columns
from phifit.data.type_inference import ParseOptions, find_table_decimals, infer_format, select_input_format
from phifit.graph.node import Array

_MEDIAN_SAMPLE_SIZE = 255  # for the median of a column without missing values


def learn_columns(
    table: InputTable, roles: Sequence[ColumnRole], training_indexes: Array | None, frequencies: Array | None,
    label_counts: Sequence[Counter[str] | None],
) -> tuple[list[Column], Array]:  # fmt: skip
    """Return the columns fitted on the rows at `training_indexes`, and all rows as floats with NaN where missing.

    A column's entry in `label_counts` replaces the counts in `table`, which is then a sample.
    """
    names = table.column_names
    has_array_codes = ColumnRole.CODES in roles and isinstance(table.values, np.ndarray)
    if has_array_codes and any(map(_merges_codes, np.transpose(table.values), roles, strict=True)):
        table = replace(table, values=list(np.transpose(table.values)))
    if isinstance(table.values, np.ndarray):
        columns = [Column(name, position) for position, name in enumerate(names)]
        if table.formats:
            columns = [replace(column, format=table.formats[column.name]) for column in columns]
        array = table.values
    else:
        weights = np.ones(len(table)) if frequencies is None else frequencies
        if training_indexes is not None:
            weights = weights * np.bincount(training_indexes, minlength=len(table))
        columns, array = _parse_columns(table, roles, weights, label_counts)
    if table.names or not isinstance(table.values, np.ndarray):
        training_rows = array if training_indexes is None else array[training_indexes]
        columns = _exclude_uninformative(list(_add_bounds(columns, training_rows)), roles, training_rows)
        _require_inputs(columns)
    return columns, array


def add_fill_values(
    columns: Sequence[Column],
    array: Array,
    training_indexes: Array | None,
    frequencies: Array | None,
    is_complete: bool,
) -> Iterator[Column]:
    """Yield the columns with the median and the missing count at `training_indexes`, weighted by `frequencies`."""
    rows = slice(None) if training_indexes is None else training_indexes
    row_count = len(array if training_indexes is None else training_indexes)
    step = 1 + row_count // _MEDIAN_SAMPLE_SIZE
    sample = np.sort(array[::step] if training_indexes is None else array[training_indexes[::step]], axis=0)
    medians = sample[len(sample) // 2].tolist()
    missing_counts = [0] * len(columns) if is_complete else np.isnan(array)[rows].sum(axis=0).tolist()
    for column, median, missing_count in zip(columns, medians, missing_counts, strict=True):
        if missing_count:
            values = array[rows, column.position]
            non_missing = np.sort(values)[: row_count - missing_count]
            median = float(non_missing[len(non_missing) // 2]) if len(non_missing) else 0.0
            if frequencies is not None:
                missing_count = math.ceil(frequencies[rows] @ np.isnan(values))
        yield Column(
            column.name, column.position, column.kind, column.levels, median, missing_count,
            format=column.format, rare_row_count=column.rare_row_count, fallback_code=column.fallback_code,
            declared_codes=column.declared_codes,
        )  # fmt: skip


def add_missing_indicators(
    columns: Iterable[Column], roles: Sequence[ColumnRole], row_count: int
) -> tuple[Column, ...]:
    """Assign a missing indicator to each column with missing numbers, unless it would reveal one row's target."""
    positions = count(len(roles))
    updated_columns = []
    for column, role in zip(columns, roles, strict=True):
        min_count = 2 if role in (ColumnRole.AUTOMATIC, ColumnRole.INPUT) else 1
        position = next(positions) if column.missing_count >= min_count else None
        updated_columns.append(
            column if position == column.indicator_position else replace(column, indicator_position=position)
        )
    return limit_excluded_rows(updated_columns, row_count)


def _parse_columns(
    table: InputTable, roles: Sequence[ColumnRole], weights: Array, label_counts: Sequence[Counter[str] | None]
) -> tuple[list[Column], Array]:
    names = table.column_names
    all_cells = []
    for name, raw_column, role in zip(names, table.values, roles, strict=True):
        with name_column_in_errors(name):
            cells = (
                read_text_cells(raw_column)
                if isinstance(table.formats.get(name), LabelFormat)
                else read_cells(raw_column)
            )
            if isinstance(cells, NumberCells) and _merges_codes(cells.values, role):
                cells = replace(read_text_cells(raw_column), is_declared=True)
            all_cells.append(cells)
    options = ParseOptions(table_decimals=find_table_decimals(all_cells))
    columns = []
    array = np.zeros((len(table), len(names)))
    for position, (name, cells, role) in enumerate(zip(names, all_cells, roles, strict=True)):
        with name_column_in_errors(name):
            column_format = table.formats.get(name) or _select_format(name, cells, role, options)
            column = Column(name, position, get_column_kind(column_format), format=column_format)
            if column.is_continuous:
                array[:, position] = column.parse(cells, table)
            else:
                assert isinstance(cells, TextCells)
                counts = label_counts[position] if label_counts else None
                if counts is None or counts.total() < len(table):  # too many to count, or numbers in the chunks
                    counts = cells.count_labels(weights)
                column = select_levels(column, counts, role, cells.is_declared)
                if cells.is_declared:
                    column = order_levels(column, read_declared_labels(table.values[position]))
                if column.kind is ColumnKind.CATEGORY:
                    array[:, position], _ = column.encode_labels(cells)
            columns.append(column)
    return columns, array


def _select_format(name: str | int, cells: TypedCells, role: ColumnRole, options: ParseOptions) -> ColumnFormat:
    """Return the inferred format, or labels for a layer that requires them, unless floats identify each one."""
    if role is ColumnRole.CODES and isinstance(cells, TextCells):
        numbers = np.array([parse_literal(label) for label in cells.labels if label])
        if np.isnan(numbers).any() or exceeds_exact_integers(numbers) or _merges_codes(numbers, role):
            return LabelFormat()
    return select_input_format(name, cells, infer_format(cells, options), options)


def _merges_codes(values: Array, role: ColumnRole) -> bool:
    """Return whether a layer reads the numbers as codes, of which a float32 graph would merge some."""
    if role is not ColumnRole.CODES:
        return False
    distinct = np.unique(values)
    return len(np.unique(distinct.astype(np.float32))) < len(distinct)


def _add_bounds(columns: Sequence[Column], array: Array) -> Iterator[Column]:
    minimums = reduce_columns(np.fmin, array).tolist()
    maximums = reduce_columns(np.fmax, array).tolist()
    for column, lower, upper in zip(columns, minimums, maximums, strict=True):
        if isinstance(column.format, NumberFormat) and lower <= upper:
            column = replace(column, format=replace(column.format, bounds=(lower, upper)))
        yield column


def _exclude_uninformative(columns: list[Column], roles: Sequence[ColumnRole], array: Array) -> list[Column]:
    """Return the columns with identifiers and empty ones excluded, unless nothing else remains to fit."""
    filtered_columns = []
    for column, role, values in zip(columns, roles, array.T, strict=True):
        is_uninformative = role is ColumnRole.AUTOMATIC and (np.isnan(values).all() or is_identifier(column, array))
        filtered_columns.append(exclude_column(column) if is_uninformative else column)
    return columns if all(column.kind is ColumnKind.EXCLUDED for column in filtered_columns) else filtered_columns


def _require_inputs(columns: Sequence[Column]) -> None:
    if all(column.kind is ColumnKind.EXCLUDED for column in columns):
        raise ValueError(
            f"The columns of X, {[column.name for column in columns]}, are identifiers or free text: their labels do "
            f"not repeat, which leaves nothing to fit. {LABEL_REMEDY}"
        )


def warn_of_exclusions(columns: Sequence[Column], roles: Sequence[ColumnRole]) -> None:
    """Warn about each column and row that is excluded from the fit."""
    read_columns = [column for column, role in zip(columns, roles, strict=True) if role is not ColumnRole.UNREAD]
    if names := [repr(column.name) for column in read_columns if column.kind is ColumnKind.EXCLUDED]:
        warnings.warn(
            f"Left out {', '.join(names)}, as identifiers, free text or empty. {LABEL_REMEDY}",
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )
    if names := [repr(column.name) for column in read_columns if column.has_excluded_row and column.rare_row_count]:
        warnings.warn(
            f"In each of {', '.join(names)}, one row has a label that no other row has. That row is not fitted, since "
            f"its coefficient would reveal its target. {LABEL_REMEDY}",
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )
    if names := [repr(column.name) for column in read_columns if column.has_excluded_row and column.missing_count]:
        warnings.warn(
            f"In each of {', '.join(names)}, only one row has a missing value. That row is not fitted, since the "
            "coefficient of its missing indicator would reveal its target. To fit it, impute the value.",
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )
