from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from phifit.data.dates import compute_utc_offsets, convert_to_datetimes, convert_to_epoch_days, read_timestamps

INSTANTS = np.array(["1969-12-31T07:00:01", "2024-02-29T13:37:11", "NaT"], "datetime64[s]")
DAYS = np.array([-1 + 25_201 / 86_400, 19_782 + 49_031 / 86_400, np.nan])
DST_TRANSITION = pd.date_range("2024-04-06", periods=96, freq="30min", tz="Australia/Melbourne")


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, unit=unit: x.astype(f"datetime64[{unit}]") for unit in ("s", "ms", "us", "ns")),
        list,
        np.ndarray.tolist,
        lambda x: x.astype(str),
        pd.Series,
        pd.DatetimeIndex,
        lambda x: list(pd.DatetimeIndex(x)),
        lambda x: pd.Series(x).astype("string"),
        lambda x: pd.DatetimeIndex(x, tz="UTC").tz_convert("Asia/Kolkata"),
        lambda x: pl.Series(x.tolist()),
        lambda x: pl.Series(x.tolist()).dt.replace_time_zone("UTC").dt.convert_time_zone("America/New_York"),
        lambda _: ["1969-12-31T02:00:01-05:00", "2024-02-29 13:37:11Z", None],
    ],
)
def test_days_do_not_depend_on_datetime_type(convert):
    np.testing.assert_array_equal(convert_to_epoch_days(convert(INSTANTS)), DAYS)


@pytest.mark.parametrize(
    "month",
    [
        [date(1970, 2, 1)],
        ["1970-02"],
        ["19700201"],
        np.array(["1970-02"], "datetime64[M]"),
        pl.Series([date(1970, 2, 1)]),
        pd.period_range("1970-02", periods=1, freq="M"),
    ],
)
def test_date_or_month_converts_to_its_start(month):
    assert convert_to_epoch_days(month).tolist() == [31.0]


def test_distant_dates_do_not_overflow_beside_nanoseconds():
    assert convert_to_epoch_days(["1500-01-01", "1970-01-01T00:00:00.000001001"]).tolist() == [-171_664, 1 / 86_400e6]


@pytest.mark.parametrize(
    "convert",
    [
        pd.Series,
        list,
        lambda x: x.to_pydatetime(),
        lambda x: x.astype(str),
        lambda x: x.tz_convert("dateutil/Australia/Melbourne"),
        lambda x: pl.Series(x.tz_convert("UTC").to_pydatetime().tolist()).dt.convert_time_zone(str(x.tz)),
    ],
)
def test_timestamps_keep_local_time_across_dst_transition(convert):
    timestamps = read_timestamps(convert(DST_TRANSITION))
    np.testing.assert_array_equal(convert_to_datetimes(timestamps.days), DST_TRANSITION.tz_convert(None))
    np.testing.assert_array_equal(
        convert_to_datetimes(timestamps.days + timestamps.offsets), DST_TRANSITION.tz_localize(None)
    )


def test_timestamps_store_timezone_name():
    assert read_timestamps(DST_TRANSITION).zone == "Australia/Melbourne"
    assert read_timestamps([datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Oslo"))]).zone == "Europe/Oslo"
    assert read_timestamps(INSTANTS).offsets is None
    assert read_timestamps(pd.to_datetime(["2024-01-01T00:00-06:00"])).offsets.tolist() == [-0.25]


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (["2024-01-01", "31/01/2024"], ValueError, "'31/01/2024' is mixed with ISO dates"),
        (["today"], ValueError, "not a date such as"),
        (["2024-02-30"], ValueError, "not a date such as"),
        (["2024-01-01T00:00Z", "2024-01-02"], ValueError, "row 1 has no time zone"),
        ([1.0, 2.0], TypeError, "Expected dates"),
        ([date(2024, 1, 1), 3], TypeError, "3 at row 1"),
    ],
)
def test_invalid_date_raises(values, error, message):
    with pytest.raises(error, match=message):
        convert_to_epoch_days(values)


def test_unknown_timezone_error_names_it():
    with pytest.raises(ValueError, match="no time zone 'Mars/Olympus'"):
        compute_utc_offsets("Mars/Olympus", DAYS)
