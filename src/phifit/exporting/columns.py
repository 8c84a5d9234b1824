"""The schema's column encoding in exports: a graph for the arithmetic, and settings for parsing."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from phifit.data.cells import ColumnKind, read_text_cells
from phifit.data.columns import Column
from phifit.data.durations import SECONDS_PER_DAY
from phifit.data.formats import DateFormat, DurationFormat, NumberFormat
from phifit.data.missing import MISSING
from phifit.graph.elementwise import equal, greater_equal, where
from phifit.graph.layout import concatenate_flat, take
from phifit.graph.node import Node

# The whitespace that C and ONNX strip from a label. Each character adds eight operators to an ONNX input.
LABEL_WHITESPACE = " \t\n\r\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}"

# Each ISO 8601 pattern, with 1 February 2001 as its example. A column's field order may parse that text differently.
_ISO_EXAMPLES = {r"\d{4}-\d\d-\d\d([ T].+)?": "2001-02-01", r"\d{4}-\d\d": "2001-02"}
_EXAMPLE_EPOCH_DAYS = 11_354


def build_encoder(X: Node, columns: Sequence[Column]) -> Node:
    """Return the graph of `Schema.encode` for numbers, days and category codes. Invalid codes get the fallback."""
    lower, upper, fill_values, fallbacks = np.array([_get_range_and_substitutes(column) for column in columns], float).T
    is_present = equal(X, X)
    for codes in zip_longest(*map(_get_missing_numbers, columns), fillvalue=np.nan):
        is_present = is_present * (1 - equal(X, np.array(codes)))
    is_valid = greater_equal(X, lower) * greater_equal(upper, X)
    encoded = where(is_present, where(is_valid, X, fallbacks), fill_values)
    indicator_columns = [column.position for column in columns if column.indicator_position is not None]
    if not indicator_columns:
        return encoded
    return concatenate_flat([encoded, 1 - take(is_present, np.array(indicator_columns))])


def _get_range_and_substitutes(column: Column) -> tuple[float, float, float, float]:
    """Return the minimum and maximum valid value, and the substitutes for a missing and for an invalid value."""
    if column.kind is ColumnKind.EXCLUDED:
        return 0, 0, 0, 0
    if column.kind is ColumnKind.CATEGORY:
        return 0, len(column.levels) - 1, column.label_codes.get(MISSING, column.fallback_code), column.fallback_code
    return -np.inf, np.inf, np.nan if column.is_required else column.fill_value, 0


def _get_missing_numbers(column: Column) -> tuple[float, ...]:
    return column.format.missing_numbers if column.is_continuous and isinstance(column.format, NumberFormat) else ()


def describe_input(column: Column) -> dict[str, object]:
    """Return the metadata that a caller needs to convert the column's values to numbers."""
    description: dict[str, object] = {"name": column.name, "kind": _get_kind_name(column)}
    if column.is_continuous and isinstance(column.format, DateFormat) and column.format.zone:
        description["zone"] = column.format.zone
    if column.is_continuous and isinstance(column.format, NumberFormat) and column.format.unit:
        description["unit"] = column.format.unit
    return description


def _get_kind_name(column: Column) -> str:
    return "duration" if column.is_continuous and isinstance(column.format, DurationFormat) else column.kind.value


def describe_parsing(column: Column) -> dict[str, object]:
    """Return the fields of `numpy_runtime._ColumnSpec` other than the name."""
    settings: dict[str, object] = {"kind": _get_kind_name(column)}
    if column.kind is ColumnKind.CATEGORY:
        settings["label_codes"] = tuple(column.label_codes.items())
    if not column.is_continuous:
        return settings
    settings |= {"is_required": column.is_required, "missing_texts": column.format.missing_codes}
    match column.format:
        case NumberFormat(decimal=decimal, unit=unit) as number_format:
            return settings | {
                "dtype_kinds": "biufm" if unit is None else "biuf",
                "text_pattern": r"[-+]?\d+" if decimal == "," else r"(?i)[-+]?[\d.]+(e[-+]?\d+)?|nan",
                "missing_numbers": number_format.missing_numbers,
                "is_percentage": unit == "%" and number_format.has_percent_scale(),
            }
        case DateFormat(zone=zone, offsets=offsets) as date_format:
            patterns = [pattern for pattern, text in _ISO_EXAMPLES.items() if _is_parsed_as_iso(date_format, text)]
            return settings | {
                "dtype_kinds": "M",
                "text_pattern": "|".join(patterns),
                "zone": zone,
                "offsets": tuple(round(offset * SECONDS_PER_DAY) for offset in offsets or [0]),
            }
    return settings | {"dtype_kinds": "m"}


def _is_parsed_as_iso(date_format: DateFormat, example: str) -> bool:
    try:
        return bool(date_format.parse(read_text_cells(np.array([example])))[0] == _EXAMPLE_EPOCH_DAYS)
    except ValueError:
        return False
