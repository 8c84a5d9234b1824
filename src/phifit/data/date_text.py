"""The parser of dates in text, and the inference of their field order. pandas parses the ISO dates."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import numpy as np

from phifit.data.durations import SECONDS_PER_DAY, parse_duration
from phifit.data.errors import AmbiguousFormatError
from phifit.data.lazy_pandas import pd
from phifit.graph.node import Array

ISO = "ISO"
FISCAL_YEAR = "fiscal year"
_NUMBERED_WEEK = "%G %V"
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
# Of two orders that parse equally many cells, the earlier is selected.
_ORDERS = (
    "%Y %m %d", *_DAY_FIRST, *_MONTH_FIRST, "%y %m %d", "%Y %m", "%m %Y", "%G W%V %u",
    "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%y %b %d", "%b %Y", "%Y %b", "%b %y",
)  # fmt: skip
# The orders in which a two-digit year may instead be a day, each with that alternative order.
_ALTERNATIVE_ORDERS = {"%d %m %y": "%y %m %d", "%m %d %y": "%y %m %d", "%d %b %y": "%y %b %d", "%b %y": "%b %d"}

_OFFSET = r"(?P<offset>Z|UTC|GMT|[-+]\d\d(?::?\d\d(?::\d\d)?)?)"
_ISO_DATE = re.compile(
    r"(?P<clock>\d{4}(?:-\d\d?(?:-\d\d?(?P<time>[T ]\d\d?(?::\d\d(?::\d\d(?:\.\d{1,6})?)?)?)?)?|\d{4}(?:T\d{4,6})?)?)"
    rf"(?(time)(?:(?<=\.\d{{6}})\d+)? ?{_OFFSET}?)"
)
_PLAIN_ISO_LINES = re.compile(r"(?:(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?)?\n)*+")
_ISO_DAY = re.compile(r"\d{4}-\d\d?-\d(?![-\d:. ]*+[AaPp][Mm])")
_FISCAL_YEAR = re.compile(r"(?:FY ?)?(\d{4})[-/\u2013](\d\d|\d{4})")
_QUARTER = re.compile(r"(\d{4})[- /]?Q([1-4])|Q([1-4])[- /]?(\d{4})")
_WEEK = re.compile(r"(?i)(\d{4})[- /]?W(?:eek |k)?(\d\d?)(?:-([1-7]))?|W(?:eek |k)?(\d\d?)[- /,]+(\d{4})")
_PUNCTUATION = re.compile(r"(?:[-/., ]|(?<=\d)(?:st|nd|rd|th)\b)+")
_TIME_OF_DAY = re.compile(rf"[T ,]+((?:[01]?\d|2[0-4]):\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?) ?{_OFFSET}?$")
_DATE_PATTERN = re.compile(
    r"\d{4}[-/M]\d\d?|\d\d?[-/]\d{4}|\d{1,4}([-/.])\d\d?\1\d{1,4}"
    r"|(?=.*\d)(\d{1,4}\w{0,2}\W+)?[A-Za-z]{3,9}(\W+\d{1,4}\w{0,2}){0,2}"
)
_MONTH_NAME = re.compile(r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|[ey]|ust|t|\w*ber)\b")
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +")
_UNSEPARATED_DATE = re.compile(r"^(\d\d)([A-Za-z]{3})(\d{4})$")
_MAX_YEARS_AHEAD = 10  # of today, for the last of the two-digit years in training
_MIN_SPAN_RATIO = 1.5  # days misread as years span 31 years, so this accepts unsorted dates of up to 20 years


def is_date_like(text: str) -> bool:
    """Return whether `text` matches a date pattern. Digits alone do not."""
    if text.isdecimal():
        return False
    return bool(_ISO_DATE.fullmatch(text) or _parse_fiscal_year(text) or _split_fields(_TIME_OF_DAY.sub("", text)))


def parse_dates(texts: Sequence[str], order: str, max_year: int | None = None) -> tuple[Array, Array]:
    """Return the local datetime64 of each text, and its offset from UTC. Either is NaT where the text has none.

    An ISO date with a day is valid under every `order`. A two-digit year is in the century that ends at `max_year`.

    Examples
    --------
    >>> parse_dates(["31/01/2024 1:30 PM", "2024-02-01", "soon"], "%d %m %Y")[0].astype("datetime64[m]")
    array(['2024-01-31T13:30', '2024-02-01T00:00',              'NaT'],
          dtype='datetime64[m]')
    """
    if _PLAIN_ISO_LINES.fullmatch("\n".join([*texts, ""])):
        with suppress(ValueError):  # NumPy avoids pandas' overhead of 0.2 ms, but raises on an invalid date
            return np.array(texts, "datetime64[us]"), np.full(len(texts), "NaT", "timedelta64[s]")
    matches = [_ISO_DATE.fullmatch(text) if order == ISO or _ISO_DAY.match(text) else None for text in texts]
    dates = _parse_datetimes([match and match["clock"] for match in matches], "ISO8601")
    time_matches = (match or _TIME_OF_DAY.search(text) for match, text in zip(matches, texts, strict=True))
    suffixes = [time_match and time_match["offset"] for time_match in time_matches]
    offset_by_suffix = {suffix: parse_offset(suffix) for suffix in set(suffixes) if suffix}
    offsets = np.array(list(map(offset_by_suffix.get, suffixes)), "timedelta64[s]")
    if order != ISO and (non_iso_indexes := [index for index, match in enumerate(matches) if not match]):
        dates[non_iso_indexes] = _parse_ordered([texts[index] for index in non_iso_indexes], order, max_year)
    return dates, offsets


def has_offset(text: str) -> bool:
    return bool((match := _ISO_DATE.fullmatch(text) or _TIME_OF_DAY.search(text)) and match["offset"])


def parse_offset(text: str) -> int:
    """Return the seconds in an offset such as "+05:30", "Z" or "UTC"."""
    digits = re.sub(r"\D", "", text).ljust(6, "0")
    return (-1 if "-" in text else 1) * (3600 * int(digits[:2]) + 60 * int(digits[2:4]) + int(digits[4:]))


def infer_date_order(texts: Sequence[str], dayfirst: bool | None = None) -> tuple[str, int | None] | None:
    """Return the `order` and `max_year` for `parse_dates`, or None if no order parses more than half of the `texts`.

    The `texts` are in the order of their rows. AmbiguousFormatError is raised if two interpretations remain.
    """
    iso_count = sum(map(bool, map(_ISO_DAY.match, texts))) or sum(map(str.isdecimal, texts))
    if iso_count > len(texts) / 2:
        return ISO, None
    days = list(dict.fromkeys(_TIME_OF_DAY.sub("", text) for text in texts if not _ISO_DAY.match(text)))
    if (
        all(map(_parse_fiscal_year, days))
        and days
        and (len(days) > 1 or np.isnat(_parse_datetimes(days, "ISO8601")).all())
    ):
        return FISCAL_YEAR, None
    if dayfirst is None and all("." in text for text in days):
        excluded_orders: Sequence[str] = _MONTH_FIRST  # no locale writes the month first between periods
    else:
        excluded_orders = {True: _MONTH_FIRST, False: _DAY_FIRST, None: ()}[dayfirst]
    fields = list(map(_split_fields, days))
    dates_by_order = {order: _parse_datetimes(fields, order) for order in _ORDERS if order not in excluded_orders}
    counts = {order: np.sum(~np.isnat(dates)) for order, dates in dates_by_order.items()}
    order = max(counts, key=counts.__getitem__)
    if counts[order] <= len(days) / 2:
        return (
            (_NUMBERED_WEEK, None)
            if np.sum(~np.isnat(_parse_datetimes(fields, _NUMBERED_WEEK))) > len(days) / 2
            else None
        )
    if order == "%Y %m" and all(map(_ISO_DATE.fullmatch, np.array(days)[~np.isnat(dates_by_order[order])])):
        return ISO, None
    if iso_count and order in (*_DAY_FIRST, *_MONTH_FIRST):  # a spreadsheet may have converted some, in either order
        raise ValueError(f"{days[0]!r} is mixed with ISO dates. Write all dates in one format")
    swapped_order = dict(zip(_DAY_FIRST, _MONTH_FIRST, strict=True)).get(order)
    if swapped_order in counts and counts[swapped_order] == counts[order]:
        differing_indexes = np.flatnonzero(
            ~np.isnat(dates_by_order[order]) & (dates_by_order[order] != dates_by_order[swapped_order])
        )
        if len(differing_indexes):
            raise AmbiguousFormatError(
                f"{days[differing_indexes[0]]!r} may have the day or the month first", "dayfirst"
            )
    if "%y" not in order:
        return order, None
    is_valid = ~np.isnat(dates_by_order[order])
    max_year = _infer_max_year(dates_by_order[order][is_valid])
    if order in _ALTERNATIVE_ORDERS and (dayfirst is None or order == "%b %y"):
        valid_texts = [text for text, is_text_valid in zip(days, is_valid, strict=True) if is_text_valid]
        _require_unambiguous_year(valid_texts, order, max_year)
    return order, max_year


def _require_unambiguous_year(texts: list[str], order: str, max_year: int) -> None:
    """Raise unless the row order or the span of the dates shows that the last field is a year, and not a day."""
    dates = _parse_ordered(texts, order, max_year)
    alternative = _parse_ordered(texts, _ALTERNATIVE_ORDERS[order], max_year=2068)
    if len(texts) < 2 or np.isnat(alternative).any() or (dates == alternative).all():
        return
    days_of_month = (alternative - alternative.astype("datetime64[M]")).astype("timedelta64[D]").astype(int) + 1
    if order == "%b %y":
        is_one_year = np.ptp(days_of_month) == 0
        is_plausible = _is_sorted(dates) or np.ptp(days_of_month) < 24
        if is_one_year or (is_plausible and not _is_sorted(alternative)):
            return
        raise ValueError(f"{texts[0]!r} may end in a year or in a day of the month. Write the year with four digits")
    is_monthly = ((days_of_month == 1) | (days_of_month >= 28)).all()
    is_compact = np.ptp(alternative) > _MIN_SPAN_RATIO * np.ptp(dates) and not is_monthly
    if _is_sorted(alternative) or not (_is_sorted(dates) or is_compact):
        raise AmbiguousFormatError(f"{texts[0]!r} may have the year first or last", "year")


def _is_sorted(dates: Array) -> bool:
    return bool((dates[1:] >= dates[:-1]).all() or (dates[1:] <= dates[:-1]).all())


def _infer_max_year(dates: Array) -> int:
    """Return the last year of the century that keeps two-digit years contiguous, by ending in their largest gap."""
    years = np.unique((dates.astype("datetime64[Y]").astype(int) + 1970) % 100)
    gaps = np.diff(years, append=years[0] + 100)
    limit = date.today().year + _MAX_YEARS_AHEAD
    last_year = limit - (limit - years[gaps.argmax()]) % 100
    return int(last_year + gaps.max() // 2)


def _parse_ordered(texts: Sequence[str], order: str, max_year: int | None) -> Array:
    if order == FISCAL_YEAR:
        return _parse_datetimes(list(map(_parse_fiscal_year, texts)), "%Y")
    time_matches = list(map(_TIME_OF_DAY.search, texts))
    day_texts = [
        text[: time_match.start()] if time_match else text for text, time_match in zip(texts, time_matches, strict=True)
    ]
    codes, distinct_days = pd.factorize(np.array(day_texts, object))
    fields = list(map(_split_fields, distinct_days))
    days = _parse_datetimes(fields, order)
    if max_year is not None:
        days = np.where(
            np.isnat(days), _parse_datetimes(fields, order.replace("%y", "%Y")), _shift_century(days, max_year)
        )
    fractions = np.array([parse_duration(time_match[1]) if time_match else 0.0 for time_match in time_matches])
    return np.asarray(days[codes] + np.round(fractions * SECONDS_PER_DAY * 1e6).astype("timedelta64[us]"))


def _parse_fiscal_year(text: str) -> str | None:
    """Return the first year of a span such as "2019-20" or "FY2019/2020"."""
    match = _FISCAL_YEAR.fullmatch(text)
    return match[1] if match and str(int(match[1]) + 1).endswith(match[2]) else None


def _split_fields(text: str) -> str | None:
    """Return the fields of a date separated by spaces, or None if `text` matches no date pattern."""
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter[1] or quarter[4]} {3 * int(quarter[2] or quarter[3]) - 2}"
    if week := _WEEK.fullmatch(text):
        return f"{week[1] or week[5]} W{week[2] or week[4]} {week[3] or 1}"
    text = _UNSEPARATED_DATE.sub(r"\1 \2 \3", _WEEKDAY.sub("", text))
    if not _DATE_PATTERN.fullmatch(text):
        return None
    return _PUNCTUATION.sub(" ", _MONTH_NAME.sub(r"\1", re.sub(r"(?<=\d)M(?=\d)", " ", text)))


def _shift_century(dates: Array, max_year: int) -> Array:
    months = dates.astype("datetime64[M]")
    centuries = (max_year - 1970 - dates.astype("datetime64[Y]").astype(float)) // 100
    shift = np.where(np.isnat(dates), 0, 1200 * centuries).astype("timedelta64[M]")
    return np.asarray((months + shift) + (dates - months))


def _parse_datetimes(texts: Sequence[str | None], order: str) -> Array:
    """Return datetime64[us], with NaT for a text that does not match `order`."""
    # pandas needs a weekday with a week, and a year with a day: 2000 has every day.
    suffix, suffix_order = {_NUMBERED_WEEK: (" 1", " %u"), "%b %d": (" 2000", " %Y")}.get(order, ("", ""))
    completed_texts = np.array([text and text + suffix for text in texts] if suffix else texts, object)
    dates = pd.to_datetime(completed_texts, format=order + suffix_order, errors="coerce", cache=False)
    return np.asarray(dates.to_numpy().astype("datetime64[us]"))
