"""The parser of durations and times of day, which are converted to days."""

import math
import re
from datetime import time, timedelta
from typing import Any

import numpy as np

from phifit.data.lazy_pandas import pd

SECONDS_PER_DAY = 86_400
_CLOCK_TIME = re.compile(
    r"(?P<sign>-)?(?P<first>\d+):(?P<second>[0-5]\d(?:\.\d+)?)(?::(?P<third>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<am_pm>[AaPp][Mm])?"
)
# As pandas and Python print a timedelta, and ISO 8601 without years and months.
_TIMEDELTA = re.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?|P(?=.*\d)(\d+D)?(T(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?")


def parse_duration(text: str) -> float:
    """Return the days in `text`, or NaN if it is not a duration or time of day.

    Two fields are hours and minutes, or minutes and seconds if the second has a fraction.

    Examples
    --------
    >>> parse_duration("36:00:00"), parse_duration("6:00 PM"), parse_duration("2 days 12:00:00")
    (1.5, 0.75, 2.5)
    """
    if _TIMEDELTA.fullmatch(text):
        return convert_duration(pd.Timedelta(text))
    if not (match := _CLOCK_TIME.fullmatch(text)):
        return math.nan
    first = int(match["first"])
    if match["am_pm"]:
        if first > 12:
            return math.nan
        first = first % 12 + 12 * (match["am_pm"].lower() == "pm")
    seconds = 60 * first + float(match["second"])
    if "." not in match["second"]:
        seconds = 60 * seconds + float(match["third"] or 0)
    return (-seconds if match["sign"] else seconds) / SECONDS_PER_DAY


def is_two_field_duration(text: str) -> bool:
    """Return whether `text` is like "12:30", which may be hours and minutes, or minutes and seconds."""
    return bool(re.fullmatch(r"-?\d+:[0-5]\d", text))


def convert_duration(item: Any) -> float:
    """Return the days in a timedelta, a timedelta64 or a time of day."""
    if isinstance(item, time):
        item = timedelta(hours=item.hour, minutes=item.minute, seconds=item.second, microseconds=item.microsecond)
    return float(pd.Timedelta(item).to_timedelta64() / np.timedelta64(1, "D"))
