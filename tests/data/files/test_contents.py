"""Decoding and parsing of a file's bytes into cells."""

import bz2
import gzip
import io
import lzma
import zipfile
from datetime import timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from phifit.data.files import text
from phifit.data.files.contents import read_file
from phifit.data.files.read_options import ReadOptions

HEADER = "time,volts,amps\n"
BODY = "0.5,1.25,7\n1.5,2.5,8\n2.5,3.75,9\n3.5,5,10\n"
ROWS = [line.split(",") for line in BODY.splitlines()]


@pytest.fixture
def read_cells(tmp_path):
    def read(content, name="data.csv", **read_options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(tmp_path / name, ReadOptions(**read_options)).cells

    return read


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", content)
    return buffer.getvalue()


def save_workbook(book):
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": compress_zip}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Größe", "°C", "µg/m³", "année", "€", "±", "Ø", "Å", "k€°"])
def test_encoding_is_detected(read_cells, encoding, name):
    cells = read_cells((HEADER.replace("volts", name) + BODY * 300).encode(encoding))
    assert list(cells) == ["time", name, "amps"]


def test_valid_utf_8_is_never_decoded_as_windows_1252(read_cells):
    assert read_cells("€b,y\n" + "€b,1\n" * 20)["€b"][0] == "€b"


def test_explicit_encoding(read_cells):
    assert list(read_cells("Łódź,y\n1,2\n".encode("cp1250"), encoding="cp1250")) == ["Łódź", "y"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_unless_damaged_or_too_large(read_cells, suffix, monkeypatch):
    content = COMPRESSORS[suffix]((HEADER + BODY * 100).encode())
    name = f"data.csv.{suffix}"
    assert read_cells(content, name).to_numpy().tolist() == ROWS * 100
    for damaged in content[:-30], b"plain text":
        with pytest.raises(ValueError, match="Cannot read"):
            read_cells(damaged, name)
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        read_cells(content, name)


def test_too_many_columns_raise(read_cells):
    with pytest.raises(ValueError, match="20,000 columns"):
        read_cells(("1," * 30_000 + "\n") * 2)


@pytest.mark.parametrize(
    "content",
    [
        "[Header]\nModel,DMM 7\nGain,10\n[Data]\n" + HEADER + BODY + "[End]\n",
        "Model,DMM 7,\nGain,10,\n,,\n,,\n" + HEADER + BODY + ",,\nSource: our lab,,\n",
        "Points,,\n4,,\n" + HEADER + BODY,
        "Range,0,10\nOffset,1,2\nBEGIN DATA\n" + HEADER + BODY + "END DATA\n",
        HEADER + BODY + "\nTotal,12.5,34\nAverage,3.125,8.5\n",
        HEADER + "***End_of_Header***\n" + BODY,
        HEADER + "seconds,see the manual,amperes\n" + BODY,
        HEADER + "-----,-----,-----\n" + BODY,
        '"TOA5","Station","CR1000","1234","OS 7"\n' + HEADER + "s,V,A\nSmp,Avg,Avg\n" + BODY,
        "% Made by logger\n% at 2 Hz\n" + HEADER + BODY,
        HEADER + BODY + "\nNote: all times, in s, are local, not UTC\n",
        (HEADER + BODY).replace("\n", "\r\r\n"),
        HEADER + BODY.replace("8\n", "8,\n"),
        ("Logger 7\n*END*\n" + HEADER + BODY + "END OF DATA\n").replace(",", "  "),
    ],
)
def test_instrument_exports(read_cells, content):
    cells = read_cells(content)
    assert (list(cells), cells.to_numpy().tolist()) == (["time", "volts", "amps"], ROWS)


@pytest.mark.parametrize(
    ("preamble", "names"),
    [
        ('"Weekly readings, from the hill "\n"The date comes first "\n', ["1", "2"]),
        ("Readings\n", ["1", "2"]),
        ("Instrument,Scope\nOperator,Ann\nx,y\n", ["x", "y"]),
        ("Instrument,Scope\nTime,Voltage\ns,mV\n", ["Time", "Voltage"]),
        ("Rain, by day\nday,rain\n", ["day", "rain"]),
        (",y\n", ["Unnamed: 0", "y"]),
    ],
)
def test_preamble_of_two_columns(read_cells, preamble, names):
    cells = read_cells(preamble + "".join(f"{i},{i}.5\n" for i in range(9)))
    assert (list(cells), len(cells)) == (names, 9)


def test_free_text_in_the_last_rows_is_data(read_cells):
    assert len(read_cells("question,answer\nwhy,no\nhow do you do this,no\nwhat: this,yes\n")) == 3
    assert len(read_cells("note,y\na,1.5\nb,2.5\nsome long free text,\n")) == 3


def test_aligned_date_and_time_under_one_name_are_one_column(read_cells):
    rows = "".join(f"2024-01-0{i} 10:00  {i}.5\n" for i in range(1, 6))
    assert read_cells("when  y\n" + rows).loc[0].tolist() == ["2024-01-01T10:00", "1.5"]
    assert read_cells("date time y\n" + rows).loc[0].tolist() == ["2024-01-01", "10:00", "1.5"]


def test_delimiter_outside_ascii(read_cells):
    assert read_cells((HEADER + BODY).replace(",", "§"), delimiter="§").to_numpy().tolist() == ROWS


@pytest.mark.parametrize(("footer", "row_count"), [("", 5), ("Source: our lab,\n", 4)])
def test_empty_rows_can_be_kept(tmp_path, footer, row_count):
    (path := tmp_path / "data.csv").write_text("x,z\n,\n1,2\n,\n\n3,4\n,\n" + footer)
    assert (
        read_file(path, ReadOptions(), keep_empty_rows=True).cells["x"].tolist() == ["", "1", "", "3", ""][:row_count]
    )


def test_explicit_header_skips_units_and_markers(read_cells):
    cells = read_cells("a,b,c\n" + HEADER + "s,V,A\n[Data]\n" + BODY, header=2)
    assert (list(cells), cells.to_numpy().tolist()) == (["time", "volts", "amps"], ROWS)


def test_unbalanced_quotation_marks_do_not_join_rows(read_cells):
    with pytest.raises(ValueError, match="line 2 has a quotation mark"):
        read_cells('x,name\n1,"Ann\n2,"Bob"\n3,Cy\n')
    assert read_cells('x,name\n1,5" nail\n2,"a\n# b ""c"""\n')["name"].tolist() == ['5" nail', 'a\n# b "c"']


def test_line_number_of_a_long_row_counts_the_preamble(read_cells):
    with pytest.raises(ValueError, match="line 8 has 6 fields"):
        read_cells("Title\n\n" + HEADER + BODY + "1,2,3,4,5,6\n" + BODY)


def test_workbook_cells_are_formatted_as_csv_and_hidden_sheets_are_ignored(read_cells):
    book = openpyxl.Workbook()
    book.active.append(["rate", "wait", "plain"])
    for rate, hours in (0.25, 26.5), (0.07, 2), (1, 0.01):
        book.active.append([rate, timedelta(hours=hours), rate])
    for rate, _, plain in book.active.iter_rows(min_row=2):
        rate.number_format = "0%"
        plain.number_format = '0.00"%"'
    (hidden := book.create_sheet("Lookup")).append(["a", "b"])
    hidden.append([1, 2])
    hidden.sheet_state = "hidden"
    assert read_cells(save_workbook(book), "a.xlsx").to_dict("list") == {
        "rate": ["25%", "7%", "100%"],
        "wait": ["26:30:00", "2:00:00", "0:00:36"],
        "plain": ["0.25", "0.07", "1"],
    }
    assert list(read_cells(save_workbook(book), "a.xlsx", sheet="Lookup")) == ["a", "b"]


def test_parquet_types_follow_the_metadata(read_cells):
    frame = pd.DataFrame(
        {
            "quarter": pd.period_range("2020Q1", periods=3, freq="Q"),
            "wait": pd.to_timedelta([1, 2, 3], unit="h").as_unit("ms"),
            "local": pd.date_range("2024-03-30 12:00", periods=3, tz="Europe/Oslo"),
            "code": pd.array([2**62 + 1, None, 2**62 + 2], "Int64"),
            "town": pd.Categorical(["07", "12", "07"]),
        }
    )
    pd.testing.assert_frame_equal(read_cells(frame.to_parquet(), "a.parquet"), frame)
    indexed = read_cells(frame.set_index("quarter").to_parquet(), "a.parquet")
    pd.testing.assert_frame_equal(indexed[list(frame)], frame)


def test_parquet_decimals_lists_and_integer_names(read_cells):
    frame = pd.DataFrame({0: [Decimal("1.25"), None], 1: [np.array([1]), np.array([2])]})
    cells = read_cells(frame.to_parquet(), "a.parquet")
    np.testing.assert_array_equal(cells["0"], [1.25, np.nan])
    assert cells["1"].tolist() == ["[1]", "[2]"]


def test_merged_cell_fills_each_of_its_nonempty_rows(read_cells):
    book = openpyxl.Workbook()
    rows = [["site", "dose", "y"], [None] * 3, ["Ayr", 5, 1], [None, None, 2], ["Bath", 7, 3], [None, None, 4]]
    for row in rows:
        book.active.append(row)
    for cell_range in "A1:A2", "B1:B2", "C1:C2", "A3:A4", "B3:B4", "A5:A6":
        book.active.merge_cells(cell_range)
    assert read_cells(save_workbook(book), "a.xlsx").to_dict("list") == {
        "site": ["Ayr", "Ayr", "Bath", "Bath"],
        "dose": ["5", "5", "7", ""],
        "y": ["1", "2", "3", "4"],
    }


@pytest.mark.parametrize("label", ["#", "# 1", "#-A"])
def test_first_row_with_hash_label_is_data(read_cells, label):
    cells = read_cells(f"# gain,5\n\nsite,y\n{label},1\nAyr,2\nBath,3\nCork,4\nDover,5\n")
    assert cells.to_dict("list") == {"site": [label, "Ayr", "Bath", "Cork", "Dover"], "y": list("12345")}
