"""Dates that are written as numbers, or split over several columns."""

import re
from collections.abc import Mapping

import numpy as np

from phifit.data.lazy_pandas import pd
from phifit.graph.node import Array

_DATE_NAME = re.compile(r"(?i).*(date|datum|fecha).*|ds|day|week|month|period|timestamp")
_SERIAL_EPOCH = np.datetime64("1899-12-30", "us")
_SERIAL_RANGE = (18_264, 73_051)  # 1950 to 2099, in spreadsheets


def join_date_parts(parts: Mapping[str, Array]) -> Array:
    """Return datetime64 from a year, and an ISO "week" or a "month", "day", "hour" and so on; NaT where invalid."""
    frame = pd.DataFrame({"day": 1, **parts})
    period, max_period, max_day = ("week", 53, 7) if "week" in parts else ("month", 12, 31)
    is_valid = frame["year"].between(1000, 9999) & frame[period].between(1, max_period)
    is_valid &= frame["day"].between(1, max_day) & frame.notna().all(axis=1)
    is_valid &= (frame[["year", period, "day"]] % 1 == 0).all(axis=1)
    dates = np.full(len(frame), np.datetime64("NaT", "us"))
    if period == "month":
        dates[is_valid] = pd.to_datetime(frame[is_valid], errors="coerce")
    else:
        texts = [
            f"{year:.0f} {week:.0f} {day:.0f}" for year, week, day in frame[is_valid][["year", "week", "day"]].values
        ]
        dates[is_valid] = pd.to_datetime(texts, format="%G %V %u", errors="coerce")
    return dates


def convert_numeric_dates(numbers: Array, name: str) -> Array | None:
    """Return datetime64 if all `numbers` are dates, which would be unevenly spaced or lack seasons as numbers.

    They are like 20240131, 202401, 202452, 2024.01 or 2024.4, or a spreadsheet's serial dates under a date's `name`.

    Examples
    --------
    >>> convert_numeric_dates(np.array([2022.11, 2022.12, 2023.01]), "month").astype("datetime64[D]")
    array(['2022-11-01', '2022-12-01', '2023-01-01'], dtype='datetime64[D]')
    """
    non_missing = numbers[~np.isnan(numbers)]
    if not non_missing.size:
        return None
    if _DATE_NAME.fullmatch(name) and _SERIAL_RANGE[0] <= non_missing.min() and non_missing.max() < _SERIAL_RANGE[1]:
        return np.asarray(_SERIAL_EPOCH + np.round(numbers * 86_400).astype("timedelta64[s]"))
    candidates = [{"year": numbers // 10_000, "month": numbers // 100 % 100, "day": numbers % 100}]
    candidates += _split_periods(numbers)
    hundredths = np.round(numbers * 100)
    periods = set(np.unique(np.round(non_missing * 100) % 100).tolist())
    if len(periods) > 2 and np.allclose(hundredths / 100, numbers, 0, 1e-9, equal_nan=True):
        is_calendar = non_missing.min() >= 1800 and non_missing.max() < 2200
        if is_calendar and periods <= {10, 20, 30, 40} and np.ptp(np.floor(non_missing)):
            candidates.append({"year": hundredths // 100, "month": 3 * (hundredths % 100 // 10) - 2})
        elif is_calendar and periods & {11, 12} and periods <= {11, 12, *range(10, 100, 10)} and max(periods) > 12:
            raise ValueError(
                f"Column {name!r} holds months such as {non_missing[0]:g} without a leading zero, so that January and "
                "October are one number. Write them as 2022-01."
            )
        elif is_calendar:
            candidates += _split_periods(hundredths)
    return next(
        (
            dates
            for dates in map(join_date_parts, candidates)
            if np.isnat(dates).sum() == len(numbers) - len(non_missing)
        ),
        None,
    )


def _split_periods(numbers: Array) -> list[dict[str, Array]]:
    """Return the interpretations of YYYYPP. Only a rollover to the next year distinguishes weeks from a count."""
    years, periods = np.divmod(numbers, 100)
    has_weeks = np.nanmax(years) > np.nanmin(years) and np.nanmax(periods) >= 52 and np.nanmin(periods) == 1
    return [{"year": years, "month": periods}, *[{"year": years, "week": periods}] * bool(has_weeks)]
