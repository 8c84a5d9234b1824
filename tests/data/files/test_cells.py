import numpy as np
import pytest

from phifit.data.missing import find_missing_code


@pytest.fixture
def read_column(read_table):
    return lambda cells, **read_options: read_table(
        "n\tx\n" + "".join(f"7\t{cell}\n" for cell in cells), **read_options
    )


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1e3", " 2 ", "+.5"], [1000, 2, 0.5]),
        (["\N{MINUS SIGN}1.5", "(2.5)", "3.5-"], [-1.5, -2.5, -3.5]),
        (["$1,200.50", "$3", "-$4"], [1200.5, 3, -4]),
        (["1\N{NO-BREAK SPACE}200,5 €", "3 €", "0,25 €"], [1200.5, 3, 0.25]),
        (["1,234,567", "1,234", "5"], [1_234_567, 1234, 5]),
        (["1.234", "2,5", "7"], [1234, 2.5, 7]),
        (["12 kg", "7.5 kg", "3 kg"], [12, 7.5, 3]),
        (["1", "N/A", "#DIV/0!", "?", "", "-", "NaN", "2"], [1, *[np.nan] * 6, 2]),
    ],
)
def test_numbers(read_column, cells, numbers):
    table = read_column(cells)
    assert table.infer_kind("x") == "number"
    np.testing.assert_array_equal(table.read_numbers("x"), numbers)


@pytest.mark.parametrize("invalid_text", ["oops", "1,5", "1_0", "5 kg", "inf"])
def test_invalid_cell_does_not_make_column_categorical(read_column, invalid_text):
    cells = ["1.5", "2.5", invalid_text, "3.5", "1.5", "2.5"]
    assert read_column(cells).infer_kind("x") == "number"
    with pytest.raises(ValueError, match=f"holds '{invalid_text}' in row 3 .* --na"):
        read_column(cells).read_numbers("x")
    assert np.isnan(read_column(cells, na=(invalid_text,)).read_numbers("x")[2])


def test_numeric_column_with_many_words_raises(read_column):
    table = read_column([*np.arange(0.5, 12), "low", "high", "trace", "<0.1"])
    assert table.infer_kind("x") == "number"
    with pytest.raises(ValueError, match="'low' in row 13"):
        table.read_numbers("x")


@pytest.mark.parametrize(
    "cells", [["0", "1", "3+", "2", "3+", "3+"], ["1 month", "6 months", "2 years", "5 years"], ["May", "Jun"]]
)
def test_labels_that_look_like_numbers_or_dates(read_column, cells):
    assert read_column(cells).infer_kind("x") == "category"


def test_ambiguous_decimal_separator_is_resolved_by_other_column_or_option(read_table):
    assert read_table("x;y\n1.234;0,5\n5.678;2\n").read_numbers("x").tolist() == [1234, 5678]
    assert read_table("x,y\n1.234,1\n5.678,2\n").read_numbers("x").tolist() == [1.234, 5.678]
    with pytest.raises(ValueError, match=r"'1.234'.*--decimal"):
        read_table('x,choices\n1.234,"1,2"\n5.678,3\n').read_numbers("x")
    with pytest.raises(ValueError, match=r"'1,234'.*--decimal"):
        read_table("x;y\n1,234;1\n5,678;2\n").read_numbers("x")
    assert read_table("x;y\n1,234;1\n5,678;2\n", decimal=",").read_numbers("x").tolist() == [1.234, 5.678]


def test_missing_code_matches_by_numeric_value(read_column):
    assert np.isnan(read_column(["1,5", "-99,90", "2,5"], na=("-99.9",)).read_numbers("x")).tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "timestamp"),
    [
        ("2024/01/31", "2024-01-31"),
        ("01.02.2024", "2024-02-01"),
        ("31 Jan 2024", "2024-01-31"),
        ("Wednesday, 31 January 2024", "2024-01-31"),
        ("31JAN2024", "2024-01-31"),
        ("31-JAN-24", "2024-01-31"),
        ("September 3rd, 2024", "2024-09-03"),
        ("1/31/2024 12:05 AM", "2024-01-31T00:05"),
        ("31/01/2024 13:05:09", "2024-01-31T13:05:09"),
        ("1/31/58", "1958-01-31"),
        ("Mar-24", "2024-03"),
        ("2024-03", "2024-03"),
        ("03/2024", "2024-03"),
        ("2024 Q2", "2024-04"),
    ],
)
def test_dates(read_column, text, timestamp):
    assert read_column([text]).read_dates("x")[0] == np.datetime64(timestamp)


def test_ambiguous_date_order_requires_option(read_column):
    cells = ["01/02/2024", "01/03/2024", ""]
    with pytest.raises(ValueError, match=r"'01/02/2024' may have .* --dayfirst or --monthfirst"):
        read_column(cells).read_dates("x")
    assert read_column(cells, dayfirst=True).read_dates("x")[0] == np.datetime64("2024-02-01")
    assert read_column(cells, dayfirst=False).read_dates("x")[0] == np.datetime64("2024-01-02")


def test_inconsistent_date_order_raises(read_column):
    with pytest.raises(ValueError, match="'01/30/2024' in row 3"):
        read_column(["28/01/2024", "29/01/2024", "01/30/2024"]).read_dates("x")


def test_timestamps_keep_utc_offsets(read_column):
    timestamps = ["2024-03-31 01:00+01:00", "2024-03-31 03:00+02:00"]
    assert read_column(timestamps).read_dates("x").tolist() == timestamps


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([*range(315, 420), -99.99], -99.99),
        ([*range(-30, 40), -99.9], -99.9),
        ([*range(5000), -999], -999),
        ([*range(50), 9999], 9999),
        ([*range(31), *[-1] * 20], -1),
        (range(-1, 30), None),
        (range(-99, 100), None),
        (range(1000), None),
        ([-1, 1] * 9, None),
    ],
)
def test_missing_codes(values, code):
    assert find_missing_code(np.array(values, float)) == code
