"""Conversion of dates of any type to days since 1970, with their time zone and UTC offsets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, timedelta, timezone, tzinfo
from itertools import compress
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import narwhals.stable.v2 as nw
import numpy as np

from phifit.data.date_text import ISO, infer_date_order, parse_dates, parse_offset
from phifit.data.errors import InvalidCellError
from phifit.data.lazy_pandas import pd
from phifit.data.missing import MISSING, MISSING_NUMBERS
from phifit.graph.node import Array

YEAR = 365.2425  # the mean Gregorian year, in days
_DAY = np.timedelta64(1, "D")
_FIXED_ZONE = re.compile(r"Z|UTC|(UTC)?[+-]\d\d(:?\d\d)?")


@dataclass(frozen=True)
class Timestamps:
    """Dates as days since 1970, in UTC if they are timezone-aware.

    Attributes
    ----------
    offsets : array or None
        The UTC offset of each timestamp, in days. None for naive timestamps.
    zone : str or None
        The name of the time zone, if it has one that `parse_timezone` accepts.
    """

    days: Array
    offsets: Array | None = None
    zone: str | None = None


def convert_to_epoch_days(values: Any) -> Array:
    """Return `values` as days since 1970, in UTC for timezone-aware input. A missing date is NaN.

    Examples
    --------
    >>> convert_to_epoch_days(["1970-01-02T00:00Z", "1970-01-01T13:00+01:00", None])
    array([1. , 0.5, nan])
    """
    return read_timestamps(values).days


def read_timestamps(values: Any) -> Timestamps:
    """Return `values` as days since 1970, with their time zone and UTC offsets."""
    if isinstance(values, pd.Series | pd.Index) and isinstance(values.dtype, pd.PeriodDtype):
        values = pd.PeriodIndex(values).to_timestamp()
    elif isinstance(values, pd.Series | pd.Index) and isinstance(values.dtype, pd.DatetimeTZDtype):
        return _read_aware_index(pd.DatetimeIndex(values))
    elif nw.dependencies.is_into_series(values):
        series = nw.from_native(values, series_only=True)
        if isinstance(series.dtype, nw.Datetime) and (zone := series.dtype.time_zone):
            instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
            return _read_aware_index(pd.DatetimeIndex(instants, tz=UTC).tz_convert(parse_timezone(zone)))
        values = series.to_numpy()
    array = np.asarray(values)
    if array.dtype.kind == "M":
        zone = getattr(getattr(values, "type", None), "tz", None)  # an Arrow array has a type
        days = _convert_to_days(array)
        return Timestamps(days, compute_utc_offsets(zone, days), zone) if zone else Timestamps(days)
    if array.dtype.kind not in "OUT" and array.size:
        raise TypeError(f"Expected dates, got {array.dtype}. Pass datetime64, date objects or ISO strings.")
    timestamps = _read_objects(array.ravel().tolist())
    offsets = None if timestamps.offsets is None else timestamps.offsets.reshape(array.shape)
    return Timestamps(timestamps.days.reshape(array.shape), offsets, timestamps.zone)


def parse_timestamps(texts: Sequence[str], codes: Array, order: str | None, max_year: int | None) -> Timestamps:
    """Return the timestamps of the rows `texts[codes]`.

    If `order` is None, the dates must be ISO 8601 or have an unambiguous field order.
    """
    local_times, offsets = parse_dates(texts, order or ISO, max_year)
    is_missing = np.isnat(local_times)
    if not is_missing.any() and order is not None and np.isnat(offsets).all():
        return Timestamps(_convert_to_days(local_times)[codes])
    is_missing[is_missing] = [texts[index].lower() in MISSING_NUMBERS for index in np.flatnonzero(is_missing).tolist()]
    if order is None or (order == ISO and np.isnat(local_times).all()):
        inferred = infer_date_order(list(compress(texts, (~is_missing).tolist())))
        if inferred and inferred[0] != ISO:
            local_times, offsets = parse_dates(texts, *inferred)
    if (is_invalid := (np.isnat(local_times) & ~is_missing)[codes]).any():
        row = int(is_invalid.argmax())
        expected = "a date such as '2024-01-31 13:00'" if order in (None, ISO) else f"a date in the order {order!r}"
        raise InvalidCellError(texts[codes[row]], row, expected)
    is_aware = ~np.isnat(offsets)[codes]
    if not is_aware.any():
        return Timestamps(_convert_to_days(local_times)[codes])
    if (is_naive := ~is_aware & ~is_missing[codes]).any():
        row = int(is_naive.argmax())
        raise ValueError(f"The date {texts[codes[row]]!r} at row {row} has no time zone, but others have one.")
    return Timestamps(_convert_to_days(local_times - offsets)[codes], np.nan_to_num(offsets / _DAY)[codes])


def convert_to_datetimes(days: Array) -> Array:
    """Return `days` since 1970 as datetime64, rounded to the millisecond."""
    return np.asarray(np.round(days * 86_400_000).astype("datetime64[ms]"))


def compute_utc_offsets(zone: str | tzinfo, days: Array) -> Array:
    """Return the UTC offset of `zone`, in days, at each of the instants `days`."""
    zone_info = parse_timezone(zone) if isinstance(zone, str) else zone
    instants = pd.DatetimeIndex(convert_to_datetimes(np.nan_to_num(days).ravel()), tz=UTC)
    return _get_offsets(instants.tz_convert(zone_info)).reshape(np.shape(days))


def parse_timezone(name: str) -> tzinfo:
    """Return the time zone for an IANA `name` or a fixed offset such as "+10:00"."""
    if _FIXED_ZONE.fullmatch(name):
        return timezone(timedelta(seconds=parse_offset(name)))
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(f"There is no time zone {name!r}. Use a name such as 'Australia/Melbourne'.") from None


def _read_aware_index(index: pd.DatetimeIndex) -> Timestamps:
    return Timestamps(
        _convert_to_days(index.tz_convert(None).to_numpy()), _get_offsets(index), _get_zone_name(index.tz)
    )


def _get_offsets(index: pd.DatetimeIndex) -> Array:
    return np.asarray(np.nan_to_num((index.tz_localize(None).to_numpy() - index.tz_convert(None).to_numpy()) / _DAY))


def _get_zone_name(zone: tzinfo | None) -> str | None:
    """Return the IANA name of a zoneinfo, pytz or dateutil zone. A fixed offset has none, whatever its label."""
    if zone == UTC:
        return "UTC"
    path_match = re.search(r"zoneinfo/([\w/+-]+)", repr(zone))  # dateutil names a zone by its file
    return getattr(zone, "key", None) or getattr(zone, "zone", None) or (path_match[1] if path_match else None)


def _read_objects(items: list[Any]) -> Timestamps:
    codes, texts = pd.factorize(np.array([_format_date(item, row) for row, item in enumerate(items)], object))
    timestamps = parse_timestamps(texts.tolist(), codes, None, None)
    if timestamps.offsets is None:
        return timestamps
    zones = {id(zone): zone for item in items if (zone := getattr(item, "tzinfo", None))}
    names = set(map(_get_zone_name, zones.values()))
    return Timestamps(timestamps.days, timestamps.offsets, names.pop() if len(names) == 1 else None)


def _format_date(item: Any, row: int) -> str:
    if isinstance(item, str):
        return item.strip()
    if item is None or item is pd.NA or item != item:
        return MISSING
    if isinstance(item, pd.Period):
        return str(item.start_time)
    if isinstance(item, np.datetime64):
        return str(item.astype("datetime64[us]"))
    if not isinstance(item, date):
        raise TypeError(f"{item!r} at row {row} is not a date. Pass datetime64, date objects or ISO strings.")
    return item.isoformat()


def _convert_to_days(instants: Array) -> Array:
    """Return days since 1970. Date and time are converted separately, so that the unit cannot affect rounding."""
    dates = instants.astype("datetime64[D]")
    times_of_day = (instants - dates).astype("timedelta64[ns]")
    return np.where(np.isnat(instants), np.nan, dates.astype(float) + times_of_day.astype(float) / 86_400e9)
