"""Parsing of a file's columns into the inputs and targets of an estimator."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from phifit.cli.messages import print_message
from phifit.cli.totals import find_total_rows
from phifit.data.cells import MAX_EXACT_INTEGER, ColumnKind, TextCells
from phifit.data.columns import Column
from phifit.data.errors import InvalidCellError
from phifit.data.files.messages import format_count, format_list
from phifit.data.files.table import FileTable, convert_days
from phifit.data.formats import (
    ColumnFormat,
    DateFormat,
    DurationFormat,
    LabelFormat,
    NumberFormat,
    build_ambiguous_number_error,
)
from phifit.data.inputs import attach_formats
from phifit.data.missing import MISSING_LABELS, find_code_outside, find_missing_code, is_missing_label
from phifit.data.numbers import find_ambiguous_number, is_quantity, parse_number, split_unit
from phifit.data.schema import Schema
from phifit.data.type_inference import INFERENCE_SAMPLE_SIZE, infer_date_format, infer_decimal, select_input_format
from phifit.graph.node import Array

_MAX_COMPARED_LABELS = 1000
# Of a value to the nearest one in training. A smaller ratio detects more misread separators, and refuses more outliers.
_MAX_MAGNITUDE_RATIO = 10


def read_numeric_target(table: FileTable, name: str) -> Array:
    """Return the target column `name`, with NaN in rows of totals. Raise ValueError for a missing-value code."""
    values = table.read_numbers(name)
    if np.isnan(values).all():
        raise ValueError(f"Column {name!r} has no values, so there is nothing to fit.")
    if rows := find_total_rows(table, name, values):
        description = f"Row {rows[0] + 1:,} of the data holds the totals of the other rows"
        if len(rows) > 1:
            description = (
                f"Each of {len(rows):,} rows of the data, from row {rows[0] + 1:,} on, holds totals of other rows"
            )
        print_message(f"{description}, so its {name!r} is treated as missing.")
        values = np.where(np.isin(np.arange(len(values)), rows), np.nan, values)
    if not table.read_options.keep_codes and (code := find_missing_code(values)) is not None:
        raise ValueError(f"{_describe_missing_code(name, values, code)}, or --keep-codes if it is a measurement.")
    return values


def read_numeric_input(table: FileTable, name: str) -> Array:
    """Return the input column `name` as numbers, and warn about a missing-value code.

    Durations are in days, and dates in days since the earliest. A message says so, since estimates depend on the unit.
    """
    column_format = table.infer_format(name)
    if isinstance(column_format, DateFormat):
        with table.explain_errors(name):
            days = column_format.read_timestamps(table.read_cells(name)).days
        print_message(f"Column {name!r} holds dates, so it is read as days since its earliest value.")
        return np.asarray(days - np.fmin.reduce(days))
    if isinstance(column_format, DurationFormat):
        message = f"Column {name!r} holds durations, so it is read as days. Multiply it by 1440 for minutes."
        if column_format.has_two_fields:
            message += " Its text is read as hours:minutes. If it is minutes:seconds, that factor gives seconds."
        print_message(message)
    values = table.read_numbers(name)
    _warn_of_missing_code(table, name, column_format, values)
    return values


def read_training_labels(
    table: FileTable, name: str, is_declared: bool, missing_labels: frozenset[str] | None = None
) -> pd.Categorical:
    """Return the labels of column `name`, and warn about probable typos.

    `is_declared` means that an option or the file's metadata made the column categorical.
    """
    labels = table.read_labels(name, missing_labels)
    counts = labels.value_counts().sort_values(ascending=False, kind="stable")[:INFERENCE_SAMPLE_SIZE]
    non_numeric_labels = [label for label in counts.index if not is_quantity(label)]
    if not is_declared and 0 < 2 * counts[non_numeric_labels].sum() < counts.sum():
        print_message(
            f"Warning: Column {name!r} is read as labels, because many of its cells, "
            f"such as {non_numeric_labels[0]!r}, are not numeric."
        )
    first_spellings: dict[str, str] = {}
    for label in labels.categories[:_MAX_COMPARED_LABELS]:
        if (first_spelling := first_spellings.setdefault(_normalize_label(label), label)) != label and len(label) > 1:
            print_message(
                f"Warning: Column {name!r} has both {first_spelling!r} and {label!r}, which are distinct labels."
            )
            break
    return labels


def read_training_inputs(table: FileTable, names: Sequence[str], categories: Sequence[str]) -> pd.DataFrame:
    """Return the parsed columns, with their formats attached for the model's schema."""
    columns: dict[str | int, Any] = {}
    formats: dict[str | int, ColumnFormat] = {}
    for name in names:
        try:
            cells = table.read_cells(name)
            if name in categories:
                formats[name] = LabelFormat(table.read_options.na)
            else:
                formats[name] = select_input_format(name, cells, table.infer_format(name), table.parse_options)
            if isinstance(formats[name], LabelFormat):
                is_declared = name in categories or (isinstance(cells, TextCells) and cells.is_declared)
                labels = read_training_labels(table, name, is_declared)
                columns[name] = labels if is_declared else pd.Series(labels, dtype=object)
            else:
                columns[name] = parse_column(table, name, formats[name])
                _warn_of_missing_code(table, name, formats[name], columns[name])
        except ValueError as error:
            if isinstance(error.__cause__, InvalidCellError):
                raise ValueError(f"{error} For a column of labels, add --category.") from None
            raise
    return build_frame(columns, formats, len(table))


def read_prediction_inputs(table: FileTable, schema: Schema, training_column_count: int | None) -> pd.DataFrame:
    """Return the columns of `schema`, each parsed with its training format.

    `training_column_count` is that of the training file, or None if it is unknown.
    """
    if not schema.columns:
        raise ValueError(
            f"The model takes rows of shape {schema.shape}, which a table cannot hold. Use it from Python."
        )
    columns: dict[str | int, Any] = {}
    for column, name in zip(schema.columns, _match_columns(table, schema, training_column_count), strict=True):
        if name is None:
            columns[column.name] = np.zeros(len(table))
        elif column.is_continuous:
            columns[column.name] = parse_prediction_column(table, name, column.format)
        else:
            missing_labels = MISSING_LABELS - {
                level.lower() for level in map(str, column.levels) if is_missing_label(level)
            }
            columns[column.name] = _match_spellings(table.read_labels(name, missing_labels), column)
    return build_frame(columns, {column.name: column.format for column in schema.columns}, len(table))


def parse_prediction_column(table: FileTable, name: str, stored_format: ColumnFormat) -> Array:
    """Parse a continuous column with `stored_format`. Raise ValueError for a missing-value code unseen in training."""
    values = parse_column(table, name, _adapt_format(table, name, stored_format))
    bounds = stored_format.bounds if isinstance(stored_format, NumberFormat) else None
    if bounds is None:
        _warn_of_missing_code(table, name, stored_format, values)
    elif not table.read_options.keep_codes and (code := find_code_outside(values, *bounds)) is not None:
        raise ValueError(f"{_describe_missing_code(name, values, code)}, or --keep-codes if it is a measurement.")
    return values


def parse_column(table: FileTable, name: str, column_format: ColumnFormat) -> Array:
    """Return a continuous column as floats, or as datetime64 in local time."""
    values = table.parse(name, column_format)
    return convert_days(values) if isinstance(column_format, DateFormat) else values


def build_frame(
    columns: Mapping[str | int, Any], formats: Mapping[str | int, ColumnFormat], row_count: int
) -> pd.DataFrame:
    return attach_formats(pd.DataFrame(columns, range(row_count), copy=False), formats)


def _adapt_format(table: FileTable, name: str, stored_format: ColumnFormat) -> ColumnFormat:
    """Return `stored_format` updated by the command's options, with any setting inferred that training left open."""
    column_format = table.add_missing_codes(stored_format)
    if not isinstance(cells := table.read_cells(name), TextCells):
        return column_format
    options = replace(table.parse_options, missing_codes=column_format.missing_codes)
    with table.explain_errors(name):
        if isinstance(column_format, DateFormat) and options.dayfirst is not None:
            inferred = infer_date_format(cells, options)
            if inferred.order != column_format.order:
                return replace(column_format, order=inferred.order, max_year=inferred.max_year)
        if not isinstance(column_format, NumberFormat):
            return column_format
        # A workbook's numbers always have a decimal point, whatever the locale of the training file.
        if options.decimal or column_format.decimal is None or table.is_workbook:
            return replace(column_format, decimal=infer_decimal(cells.labels, options))
        is_confirmed = column_format.decimal in options.table_decimals
        text = None if is_confirmed else find_ambiguous_number(cells.labels)
        if text and (options.table_decimals or _fits_other_decimal(text, column_format)):
            raise build_ambiguous_number_error(text)
    return column_format


def _fits_other_decimal(text: str, number_format: NumberFormat) -> bool:
    """Return whether `text` is in the training range under the other decimal separator, and far from it otherwise."""
    if number_format.bounds is None:
        return False
    lower, upper = number_format.bounds
    values = {decimal: parse_number(split_unit(text)[0], decimal) for decimal in ".,"}
    stored_value = values.pop(number_format.decimal or ".")
    (other_value,) = values.values()
    if stored_value is None or other_value is None or not lower <= other_value <= upper:
        return False
    nearest_value = min(max(stored_value, lower), upper)
    smaller, larger = sorted((abs(stored_value), abs(nearest_value)))
    return larger > _MAX_MAGNITUDE_RATIO * smaller


def _warn_of_missing_code(table: FileTable, name: str, column_format: ColumnFormat, values: Array) -> None:
    is_checked = isinstance(column_format, NumberFormat) and not table.read_options.keep_codes
    if is_checked and (code := find_missing_code(values)) is not None:
        print_message(f"Warning: {_describe_missing_code(name, values, code)}.")


def _describe_missing_code(name: str, values: Array, code: float) -> str:
    text = repr(code).removesuffix(".0")
    rows = format_count(int(np.sum(values == code)), "row")
    return f"Column {name!r} holds {text} in {rows}, unlike its other values. Add --na {text} if that means missing"


def _match_columns(table: FileTable, schema: Schema, training_column_count: int | None) -> list[str | None]:
    """Return the name in `table` of each column of `schema`, or None for an excluded column."""
    expected_names = [str(column.name) for column in schema.columns]
    is_positional = schema.names is None or (all(map(str.isdecimal, expected_names)) and not table.has_header)
    if is_positional and len(expected_names) == len(table.names):
        names: list[str | None] = list(table.names)
    elif is_positional and len(table.names) != training_column_count:
        alternative = f", or the {training_column_count} of its training file" if training_column_count else ""
        raise ValueError(
            f"The model takes {len(expected_names)} unnamed columns{alternative}, "
            f"but {table.path} has {len(table.names)}."
        )
    else:
        names = [table.find_column(name) for name in expected_names]
    usage_mask = [column.kind is not ColumnKind.EXCLUDED for column in schema.columns]
    if missing_names := [
        expected_name
        for expected_name, name, is_used in zip(expected_names, names, usage_mask, strict=True)
        if is_used and name is None
    ]:
        description = f"Its columns are {format_list(table.names)}." if table.has_header else "It has no header."
        noun = "columns" if missing_names[1:] else "column"
        raise ValueError(f"{table.path} lacks the model's {noun} {format_list(missing_names)}. {description}")
    return [name if is_used else None for name, is_used in zip(names, usage_mask, strict=True)]


def _match_spellings(labels: pd.Categorical, column: Column) -> Array:
    """Return `labels` in their training spelling where that is unambiguous, such as 07 for 7 or MALE for male."""
    levels = set(column.levels)
    spellings: dict[str, list[str]] = {}
    for level in map(str, column.levels):
        spellings.setdefault(_normalize_label(level), []).append(level)
    matched_labels = [
        matches[0] if label not in levels and len(matches := spellings.get(_normalize_label(label), [])) == 1 else label
        for label in labels.categories
    ]
    return np.asarray(np.array([*matched_labels, None], object)[labels.codes])


def _normalize_label(label: str) -> str:
    number = parse_number(label, ".")
    if number is not None and abs(number) < MAX_EXACT_INTEGER:
        return repr(number)
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")
