"""The preamble of an exported Python file. It is copied as text, so it imports only NumPy and the standard library."""

from __future__ import annotations

import base64
import datetime
import decimal
import math
import re
import warnings
import zoneinfo
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)
_NUMERIC_KINDS = "biuf"


class _ColumnSpec(NamedTuple):
    name: str | int
    kind: str  # "number", "duration", "date", "category" or "left out"
    label_codes: tuple[tuple[str, int], ...] = ()
    dtype_kinds: str = ""  # the accepted NumPy dtype kinds
    text_pattern: str = ""  # the regular expression of accepted text
    missing_texts: tuple[str, ...] = ()
    missing_numbers: tuple[float, ...] = ()
    is_required: bool = False
    is_percentage: bool = False
    zone: str | None = None
    offsets: tuple[int, ...] = ()  # the accepted UTC offsets in seconds, if zone is None


def _decode_array(dtype: str, shape: tuple[int, ...], text: str) -> Any:
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)


def _map_elements(function: Callable[[float], float], x: Any) -> Any:
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype).reshape(x.shape)


def _clip_index(index: Any, length: int) -> Any:
    return np.fmin(np.fmax(index, 0), length - 1).astype(np.intp)


def _scatter_add(values: Any, index: Any, length: int) -> Any:
    result = np.zeros((len(values), length, values.shape[2]), values.dtype)
    np.add.at(result, (np.arange(len(values))[:, None], _clip_index(index, length)), values)
    return result


def _bucketize(edges: Any, x: Any) -> Any:
    indexes = [np.searchsorted(column_edges, x[:, i], "right") for i, column_edges in enumerate(edges)]
    return np.stack(indexes, 1).astype(x.dtype)


def _map_chunks(function: Callable[[Any], Any], X: Any, chunk_length: int) -> Any:
    return np.concatenate([function(X[start : start + chunk_length]) for start in range(0, len(X), chunk_length)])


def _read_array(values: Any, shape: tuple[int, ...], argument_name: str, names: Sequence[str] | None = None) -> Any:
    """Return `values` as finite floats whose rows have `shape`. The columns of a data frame are selected by `names`."""
    if names and hasattr(values, "columns"):
        values = np.column_stack([values[name] for name in names])
    array = np.ma.filled(np.ma.asarray(values, float), np.nan)
    array = array[:, None] if array.ndim == 1 else array
    if array.shape[1:] != shape or not len(array):
        raise ValueError(f"{argument_name} must have one or more rows of shape {shape}, got shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{argument_name} contains NaN or infinity.")
    return array


def _pad_sequences(X: Any, shape: tuple[int, int]) -> Any:
    """Return the sequences in `X` as one array, each padded with NaN to `shape`."""
    padded = np.full((len(X), *shape), np.nan)
    for index, sequence in enumerate(X):
        steps = _read_array(sequence, shape[1:], f"Sequence {index} of X")
        if len(steps) > shape[0]:
            raise ValueError(f"Sequence {index} of X has {len(steps)} steps, but the model takes at most {shape[0]}.")
        padded[index, : len(steps)] = steps
    return padded


def _encode_table(X: Any, columns: Sequence[_ColumnSpec]) -> Any:
    """Return `X` as a matrix. Named columns are matched by name if the model has names, and otherwise by index."""
    names = list(X if isinstance(X, dict) else getattr(X, "column_names", getattr(X, "columns", ())))
    used_columns = {index: column for index, column in enumerate(columns) if column.kind != "left out"}
    is_named = bool(names) and all(isinstance(name, str) for name in names)
    if is_named and isinstance(columns[0].name, str):
        if missing_names := [column.name for column in used_columns.values() if column.name not in names]:
            raise ValueError(f"X lacks the columns {missing_names} that the model was fitted on. It has {names}.")
        cells = {index: X[column.name] for index, column in used_columns.items()}
    else:
        cells = dict(enumerate([X[name] for name in names] or _split_columns(X)))
        if len(cells) != len(columns):
            raise ValueError(f"X has {len(cells)} columns, but the model was fitted on {len(columns)}.")
    encoded = {}
    for index, column in used_columns.items():
        try:
            encoded[index] = _encode_column(cells[index], column, is_named)
        except (TypeError, ValueError, zoneinfo.ZoneInfoNotFoundError) as error:
            raise ValueError(f"Column {column.name!r} of X cannot be read: {error}.") from None
    row_count, *other_counts = sorted(set(map(len, encoded.values())))
    if other_counts:
        raise ValueError(f"The columns of X have different lengths: {[row_count, *other_counts]}.")
    if not row_count:
        raise ValueError("X has no rows.")
    return np.column_stack([encoded.get(index, np.zeros(row_count)) for index in range(len(columns))])


def _split_columns(X: Any) -> Any:
    array = X if hasattr(X, "shape") else np.asarray(X, object)
    return [array] if len(array.shape) == 1 else array.T


def _encode_column(cells: Any, column: _ColumnSpec, is_named: bool) -> Any:
    if isinstance(cells, str) or np.shape(cells)[1:] or not hasattr(cells, "__len__"):
        raise ValueError("it must be a sequence with one value for each row")
    if column.kind == "category":
        return _encode_labels([_normalize_label(item) for item in _list_items(cells)], column)
    values = _convert_cells(cells, column, is_named)
    is_missing = np.isnan(values) | np.isin(values, column.missing_numbers)
    if np.isinf(values).any() or (column.is_required and is_missing.any()):
        raise ValueError("a value is infinite, or is missing although a formula requires it")
    if column.is_percentage and 0 < np.abs(values[~is_missing]).max(initial=0) <= 1:
        raise ValueError("it held percentages in training, but holds numbers of at most 1, which may be fractions")
    return values


def _list_items(cells: Any) -> Any:
    """Use the container's conversion to a list, which preserves time zones, masks and 64-bit integers."""
    if isinstance(cells, np.ndarray):  # tolist would turn nanosecond times into integers
        return list(cells) if cells.dtype.kind in "Mm" else cells.tolist()
    return getattr(cells, "to_pylist", getattr(cells, "to_list", lambda: cells))()


def _normalize_label(item: Any) -> str:
    if isinstance(item, (str, bytes)):
        return (item if isinstance(item, str) else item.decode(errors="backslashreplace")).strip()
    if item is None or type(item).__name__ == "NAType" or item != item:
        return ""
    return str(int(item) if isinstance(item, (float, np.floating)) and item.is_integer() else item)


def _encode_labels(labels: Sequence[str], column: _ColumnSpec) -> Any:
    codes = dict(column.label_codes)
    if unseen := sorted(set(labels) - set(codes)):
        message = f"Column {column.name!r} has values that were absent or rare in training: {unseen[:5]}."
        warnings.warn(message, stacklevel=5)
    return np.array([codes.get(label, -1) for label in labels], float)


def _convert_cells(cells: Any, column: _ColumnSpec, is_named: bool) -> Any:
    """Return numbers unchanged, dates and durations in days, and missing values as NaN."""
    accepted_kinds = column.dtype_kinds + _NUMERIC_KINDS * (column.kind == "date" and not is_named)
    # NumPy would read the timezone-aware timestamps of Polars and Arrow as UTC.
    has_timezone = hasattr(getattr(cells, "type", None), "tz") or hasattr(getattr(cells, "dtype", None), "time_zone")
    if not (has_timezone or isinstance(cells, (list, tuple, np.ma.MaskedArray))):
        array = np.asarray(cells)
        if array.dtype.kind in accepted_kinds:
            return _convert_array(array)
    return np.array([_convert_item(item, column, accepted_kinds) for item in _list_items(cells)], float)


def _convert_array(array: Any) -> Any:
    if array.dtype.kind == "M":
        days = array.astype("datetime64[D]")
        return np.where(np.isnat(array), np.nan, days.astype(float) + (array - days) / np.timedelta64(1, "D"))
    return array / np.timedelta64(1, "D") if array.dtype.kind == "m" else array.astype(float)


def _convert_item(item: Any, column: _ColumnSpec, accepted_kinds: str) -> float:
    """Return `item` as a float. `accepted_kinds` has the NumPy dtype kinds that the column accepts."""
    text = _normalize_label(item)
    if text in ("", "NaT") or text in column.missing_texts:
        return math.nan
    item = getattr(item, "start_time", item)  # of a pandas Period
    if isinstance(item, np.generic) and item.dtype.kind in accepted_kinds:
        return float(_convert_array(np.array(item)))
    if isinstance(item, (int, float, decimal.Decimal)) and "f" in accepted_kinds:
        return float(item)
    if isinstance(item, datetime.timedelta) and "m" in accepted_kinds:
        return item / _DAY
    if isinstance(item, datetime.time) and "m" in accepted_kinds:
        return (datetime.datetime.combine(_EPOCH, item, None) - _EPOCH) / _DAY
    if isinstance(item, datetime.date) and "M" in accepted_kinds:
        timestamp = item if isinstance(item, datetime.datetime) else datetime.datetime.combine(item, datetime.time())
        return _convert_to_local_days(timestamp, column)
    if isinstance(item, str) and re.fullmatch(column.text_pattern, text):
        return _convert_to_local_days(_parse_iso_date(text), column) if column.kind == "date" else float(text)
    raise ValueError(f"{item!r} is not a {column.kind} in a type or format that an export reads")


def _parse_iso_date(text: str) -> datetime.datetime:
    """Parse ISO 8601, including the suffix "Z" and a month without a day, which Python 3.10 rejects."""
    return datetime.datetime.fromisoformat(text + "-01" if len(text) == len("1970-01") else text.replace("Z", "+00:00"))


def _convert_to_local_days(timestamp: datetime.datetime, column: _ColumnSpec) -> float:
    """Return the days since 1970 in the local time of the training data."""
    offset = timestamp.utcoffset()
    if offset is not None and column.zone:
        timestamp = timestamp.astimezone(
            datetime.timezone.utc if column.zone == "UTC" else zoneinfo.ZoneInfo(column.zone)
        )
    elif offset is not None and round(offset.total_seconds()) not in column.offsets:
        raise ValueError(f"{timestamp} has a UTC offset that did not occur in training. Convert it to local time")
    return (timestamp.replace(tzinfo=None) - _EPOCH) / _DAY
