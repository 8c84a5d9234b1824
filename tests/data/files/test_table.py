"""One table, saved in many formats and dialects, is read identically."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from phifit.data.files.read_options import ReadOptions
from phifit.data.files.table import FileTable

DATA = Path(os.environ.get("PHIFIT_DATA") or Path(__file__).parents[4] / "shared" / "data")
HEADER = "day,town,rain\n"
BODY = "2024-01-30,Ayr,1200.5\n2024-01-31,Bath,-2.25\n2024-02-01,Ayr,3\n2024-02-02,Cork,4.5\n"
CLEAN = HEADER + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
TEXT_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned": "  " + CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "sep directive": "sep=;\n" + EUROPEAN,
    "title": "Rain, by town\n\n" + CLEAN,
    "padded title": "Rain,,\n" + CLEAN,
    "details": "Station,7\nHeight,12\n\n" + CLEAN,
    "comments": '# In 5" gauges, daily, all\n#\n'
    + CLEAN.replace("2024-02-01", "# moved, by a mile, or two, uphill\n2024-02-01"),
    "commented header": "# " + CLEAN,
    "commented aligned header": "# " + CLEAN.replace(",", " "),
    "units": HEADER + ",,mm\n" + BODY,
    "groups": "Where,,Values\n" + CLEAN,
    "empty rows": CLEAN.replace("2024-01-31", "\n  \n,,\n2024-01-31") + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,,1205.75\n",
    "footnote": CLEAN + "\nSource: our gauges\n",
    "day first": re.sub(r"2024-(..)-(..)", r"\2/\1/2024", CLEAN),
    "month first": re.sub(r"2024-0(.)-0?(\d+)", r"\1/\2/24", CLEAN),
}


def assert_is_rain_table(table, names=("day", "town", "rain")):
    day, town, rain = names
    assert table.names == list(names)
    assert [table.infer_kind(name) for name in names] == ["date", "category", "number"]
    np.testing.assert_array_equal(table.read_dates(day), np.arange("2024-01-30", "2024-02-03", dtype="datetime64[D]"))
    assert list(table.read_labels(town)) == ["Ayr", "Bath", "Ayr", "Cork"]
    assert table.read_numbers(rain).tolist() == [1200.5, -2.25, 3, 4.5]


@pytest.fixture
def frame():
    rows = [line.split(",") for line in BODY.splitlines()]
    return pd.DataFrame(rows, columns=["day", "town", "rain"]).astype({"day": "datetime64[s]", "rain": float})


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_same_table(read_table, variant):
    assert_is_rain_table(read_table(TEXT_VARIANTS[variant]))


@pytest.mark.parametrize("text", [BODY, EUROPEAN.partition("\n")[2], "# rain\n" + BODY.replace(",", " ")])
def test_columns_are_numbered_without_header(read_table, text):
    assert_is_rain_table(read_table(text), "123")


def test_parquet_with_brackets_in_its_name(tmp_path, frame):
    frame.to_parquet(tmp_path / "rain[1].parquet")
    frame[:1].to_parquet(tmp_path / "rain1.parquet")
    assert_is_rain_table(FileTable(tmp_path / "rain[1].parquet", ReadOptions()))


def test_workbook_with_two_tables_requires_sheet_option(tmp_path, frame):
    with pd.ExcelWriter(path := tmp_path / "rain.xlsx") as book:
        pd.DataFrame({"Read me": ["Rain by town"]}).to_excel(book, sheet_name="Notes", index=False)
        frame.to_excel(book, sheet_name="Rain", index=False, startrow=2, startcol=1)
    assert_is_rain_table(FileTable(path, ReadOptions()))
    with pd.ExcelWriter(path, mode="a") as book:
        frame[:2].to_excel(book, sheet_name="Draft", index=False)
    with pytest.raises(ValueError, match=r"'Rain', 'Draft' hold tables.*--sheet"):
        FileTable(path, ReadOptions())
    assert_is_rain_table(FileTable(path, ReadOptions(sheet="Rain")))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_is_detected_or_specified(read_table, encoding):
    content = CLEAN.replace("Cork", "Köln").encode(encoding)
    assert read_table(content).read_labels("town")[-1] == "Köln"
    assert read_table(content, encoding=encoding).read_labels("town")[-1] == "Köln"


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        (",0,1,2\n0,5.5,6,7\n1,8.5,9,1\n", ["Unnamed: 0", "0", "1", "2"], 2),
        ("land,2019,2020,2021\nA,5,6,7\nB,8,9,1\n", ["land", "2019", "2020", "2021"], 2),
        ('"x" "y"\n"1" 5.5 6\n"2" 7.5 8\n', ["Unnamed: 0", "x", "y"], 2),
        ("x\ty\n1\t5.5\t6\n2\t7.5\t8\n", ["Unnamed: 0", "x", "y"], 2),
        ("x,x,y\n1,2,3\n4,5,6\n", ["x (1)", "x (2)", "y"], 2),
        ("#,size\n1,2.5\n2,3.5\n", ["#", "size"], 2),
        ("colour,size\n#f00,1\n#0f0,2\nred,3\n", ["colour", "size"], 3),
        ("colour,size\n#f00,1\n#0f0,2\n#00f,3\n", ["colour", "size"], 3),
        ("town,rain\nAyr,\nBath,2\nCork,3\n", ["town", "rain"], 3),
        ("town,rain\nAyr,wet\nBath,2\nAyr,3\nCork,4\n", ["town", "rain"], 4),
        ("day,rain\nUTC,mm\n2024-01-01,2\n2024-01-02,3\n", ["day", "rain"], 2),
        ('note,size\n"two\nlines",1\n"a, b",2\n', ["note", "size"], 2),
        ("shade,ripe\ngreen,no\nred,yes\ngreen,no\n", ["shade", "ripe"], 3),
        ("green,no\nred,yes\ngreen,no\n", ["1", "2"], 3),
        ("town\nNew York\nSan Jose\n", ["town"], 2),
        ('rain\n""\n2\n""\n', ["rain"], 3),
        ("x,y\nNA,NA\n1,2\n", ["x", "y"], 2),
        ("rain\n1\n\n3\n", ["rain"], 3),
        ("rain\n1,5\n2\n3,5\n", ["rain"], 3),
        ("x,y\n1,2\n", ["x", "y"], 1),
        ("x,y,z\n1,,\n", ["x", "y", "z"], 1),
    ],
)
def test_column_names_and_row_count(read_table, text, names, row_count):
    table = read_table(text)
    assert (table.names, len(table)) == (names, row_count)


def test_header_option_overrides_detection(read_table):
    assert read_table("5,9\n1,2\n3,4\n", header=1).names == ["5", "9"]
    assert len(read_table("a,b\nc,d\ne,f\n", header=0)) == 3


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "a.csv", "it is empty"),
        (HEADER, "a.csv", "no rows of data"),
        (CLEAN.replace("Cork", "Cork, Ireland"), "a.csv", "Ireland,4.5' has more than 3 fields"),
        ("day,rain\n2024-01-01,1,5\n2024-01-02,2,5\n", "a.csv", "rows have 3 fields, but its header names 2"),
        ("x y z\n1 2 3\n4 5\n6 7 8\n9 1 2\n", "a.txt", "'4 5' has fewer than 3 fields"),
        (CLEAN.replace("Bath", '"Bath'), "a.csv", "line 3 .* never closed"),
        (CLEAN.replace("Bath", '"Bath" Spa'), "a.csv", "line 3 .* misplaced"),
        (CLEAN + "\n" + CLEAN, "a.csv", "a second table"),
        ("x,y\n1,\0\n", "a.csv", "NUL"),
        (CLEAN, "a.xlsx", "no workbook"),
        (CLEAN, "a.parquet", "Cannot read"),
    ],
)
def test_read_error_names_cause(read_table, content, name, cause):
    with pytest.raises(ValueError, match=cause):
        read_table(content, name)


@pytest.mark.skipif(not DATA.is_dir(), reason="set PHIFIT_DATA")
@pytest.mark.parametrize(
    ("path", "shape", "column", "first_value"),
    [
        ("co2/co2_mm_mlo.csv", (815, 8), "average", 315.71),
        ("co2/co2_mm_mlo.txt", (821, 8), "4", 315.71),
        ("co2/co2_mm_mlo_2018.txt", (719, 7), "4", 315.71),
        ("co2/monthly_in_situ_co2_mlo.csv", (816, 11), "CO2 [ppm]", -99.99),
        ("adult/adult-test.csv", (16_281, 15), "1", 25),
        ("cascaded_tanks/dataBenchmark.csv", (1024, 5), "uEst", 3.2567),
        ("nist_nonlinear/Misra1a.dat", (14, 2), "1", 10.07),
        ("titanic/titanic.csv", (891, 12), "Fare", 7.25),
    ],
)
def test_published_files(path, shape, column, first_value):
    table = FileTable(DATA / path, ReadOptions())
    assert ((len(table), len(table.names)), table.read_numbers(column)[0]) == (shape, first_value)


@pytest.mark.parametrize("delimiter", [",", "\t", " "])
@pytest.mark.parametrize("error_value", ["#N/A", "#DIV/0!"])
def test_row_starting_with_error_value_is_not_comment(read_table, delimiter, error_value):
    rows = [("x", "y"), (error_value, "1"), ("2.5", "2"), (error_value, "3"), ("4.5", "4"), (error_value, "5")]
    table = read_table("".join(delimiter.join(row) + "\n" for row in rows))
    np.testing.assert_array_equal(table.read_numbers("x"), [np.nan, 2.5, np.nan, 4.5, np.nan])
    np.testing.assert_array_equal(table.read_numbers("y"), [1, 2, 3, 4, 5])


def test_rows_with_a_missing_code_are_not_headings_or_footers(read_table):
    table = read_table("lead,sample\nND,a\n2,b\n3,c\n4,d\nND,\n", na=("ND",))
    np.testing.assert_array_equal(table.read_numbers("lead"), [np.nan, 2, 3, 4, np.nan])


@pytest.mark.parametrize("tags", ["a|b|c|d", "a;b;c;d;e"])
def test_separator_within_cells_is_not_delimiter(read_table, tags):
    table = read_table("tags,x,y\n" + "".join(f"{tags},{row}.5,{2 * row}.25\n" for row in range(30)))
    assert table.names == ["tags", "x", "y"]
    assert table.read_numbers("x")[-1] == 29.5


@pytest.mark.parametrize(
    ("last_rows", "expected"),
    [("Average,2.5\nMax,4\nMin,1\n", [1, 4]), ("Max,4\nCount,2\n", [1, 4]), ("Max,3\nTotal,8\n", [1, 4, 3])],
)
def test_max_is_a_summary_row_only_if_it_repeats_a_value(read_table, last_rows, expected):
    assert read_table("name,score\nAda,1\nBo,4\n" + last_rows).read_numbers("score").tolist() == expected
