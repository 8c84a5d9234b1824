"""Decoding and parsing of delimited and space-aligned text."""

import csv
import io
import math
import re
import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import charset_normalizer
import pandas as pd
import pyarrow as pa
from pandas.io.common import get_handle, infer_compression

from phifit.data.date_text import is_date_like
from phifit.data.files.header import (
    COMMENT_SIGN,
    Row,
    TableLayout,
    find_layout,
    is_comment,
    is_footer,
    mask_missing_codes,
    select_sample,
)
from phifit.data.files.messages import format_count, logger
from phifit.data.files.read_options import ReadOptions
from phifit.data.numbers import is_quantity, parse_number, split_unit

STANDARD_INPUT = Path("-")
# Parsing holds several copies of the text in memory. Larger tables are streamed from Parquet.
MAX_BYTES = 1 << 30
MAX_CELLS = 1 << 28
MAX_COLUMNS = 20_000
_MAX_LINE_LENGTH = 1_000_000
_MAX_SAMPLE_LENGTH = 20_000  # characters from which the delimiter is detected; the cost is linear in it
_HEAD_LINE_COUNT = 1000  # lines that are searched for the header
_TAIL_LENGTH = 10_000  # characters that are searched for the footer
_SUFFIX_ADVICE = "or give a workbook, Parquet or compressed file its usual suffix"
_DELIMITERS = ",;\t|"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_TIMESTAMP_SPACE = re.compile(r"(?<=\d{4}-\d\d-\d\d) (?=\d\d:\d\d)")
_EXCEL_DIRECTIVE = re.compile(r'"?sep=(.)"?(?=\n)')


def read_text(path: Path, encoding: str | None) -> str:
    """Return the decompressed and decoded content of `path`, with line feeds as line endings."""
    with (
        nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file,
        get_handle(file, "rb", compression=infer_compression(path.name, "infer"), is_text=False) as handles,
    ):
        require_size(0 if path == STANDARD_INPUT else path.stat().st_size)
        content = handles.handle.read(MAX_BYTES + 1)
    require_size(len(content))
    text = _decode(content, encoding).removeprefix("\ufeff")
    if "\0" in text:
        raise ValueError(f"it has NUL bytes. Add --encoding utf-16-le if it is UTF-16, {_SUFFIX_ADVICE}")
    # Python's csv module on Windows writes CR CR LF unless the file is opened with newline="".
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def require_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(f"its content exceeds the limit of {MAX_BYTES:,} bytes. Convert it to Parquet")


def require_shape(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise ValueError(
            f"it has {format_count(row_count, 'row')} of {column_count:,} columns, and the limits are "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )


def parse_text(text: str, delimiter: str | None, read_options: ReadOptions) -> tuple[pd.DataFrame, str]:
    """Return the cells as strings, and the delimiter. Column names may be empty or duplicated."""
    if directive := _EXCEL_DIRECTIVE.match(text):
        text = text[directive.end() :]
        delimiter = delimiter or directive[1]
    lines = [line[0].removesuffix("\n") for line in islice(re.finditer(r".*\n|.+", text), _HEAD_LINE_COUNT)]
    if (length := max(map(len, lines), default=0)) > _MAX_LINE_LENGTH:
        raise ValueError(f"it has a line of {length:,} characters, and the limit is {_MAX_LINE_LENGTH:,}")
    delimiter = _DELIMITER_NAMES.get(delimiter, delimiter) if delimiter else _detect_delimiter(lines)
    if len(delimiter) != 1:
        raise ValueError(f"--delimiter takes one character, 'tab' or 'space', got {delimiter!r}")
    rows, line_counts = _split_lines(lines, delimiter)
    require_shape(text.count("\n"), max(map(len, rows), default=0))
    layout = find_layout(rows, read_options.header, read_options.na)
    if delimiter == " " and _has_split_timestamp(lines, rows, layout):
        return parse_text(_TIMESTAMP_SPACE.sub("T", text), delimiter, read_options)
    names = _match_names(rows, layout, delimiter)
    skipped_count = line_counts[layout.data_index]
    body = "".join(text.split("\n", skipped_count)[skipped_count:])
    body = _remove_footer(body, delimiter, layout, read_options.na) if len(names) > 1 else body
    if not body or body.isspace():
        raise ValueError("it has no rows of data")
    _report_preamble(rows, layout)
    cells = _parse_body(body, delimiter, len(names), skipped_count)
    return cells.set_axis(names, axis=1), delimiter


def _decode(content: bytes, encoding: str | None) -> str:
    if encoding:
        try:
            return content.decode(encoding)
        except LookupError:
            raise ValueError(f"there is no encoding {encoding!r}") from None
    # Symbols in a table count as noise, so disable the noise threshold, and prefer valid Unicode to the best score.
    matches = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    match = min(matches, key=lambda candidate: candidate.encoding == "cp1252", default=None)
    if match is None:
        raise ValueError(f"it is not UTF-8, UTF-16 or Windows-1252 text. Add --encoding NAME, {_SUFFIX_ADVICE}")
    if match.encoding == "cp1252":
        logger.info("Decoded the file as Windows-1252. If that is wrong, add --encoding.")
    return str(match)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter of `lines`. A space represents any run of white space."""
    from clevercsv import Detector

    sample = [lines[i] for i in select_sample(lines)]
    if not sample:
        raise ValueError("it is empty")
    require_shape(1, max(sample[-1].count(delimiter) for delimiter in _DELIMITERS) + 1)
    sample = sample[-max(2, _MAX_SAMPLE_LENGTH // len(sample[-1])) :]
    # A separator within cells, as in "a|b|c", can outnumber the delimiter, but the header lacks it.
    counts = ({line.count(delimiter) for line in lines if line} for delimiter in _DELIMITERS)
    candidates = list(_DELIMITERS)
    if any(len(distinct_counts) == 1 and 0 not in distinct_counts for distinct_counts in counts):
        candidates = [delimiter for delimiter in _DELIMITERS if delimiter in lines[0]] or candidates
    dialect = Detector().detect("\n".join(sample), delimiters=candidates)
    if not dialect:
        raise ValueError("its delimiter is ambiguous. Name it with --delimiter")
    # One column with decimal commas: the header and integers have no comma, and all other lines parse as numbers.
    is_number = [parse_number(split_unit(line.strip())[0], ",") is not None for line in sample]
    if dialect.delimiter == "," and all(is_number[1:]) and _has_single_name(lines):
        return ";"
    if dialect.delimiter:
        return str(dialect.delimiter)
    single_count = sum(len(line.split()) < 2 or is_date_like(line.strip()) for line in sample)
    fields = (field for line in sample for field in line.split())
    has_numbers = any(map(is_quantity, fields))
    return " " if single_count < len(sample) / 2 and has_numbers else "\t"


def _has_single_name(lines: list[str]) -> bool:
    """Return whether the first line is one field, directly above a number."""
    return "," not in lines[0] and len(lines) > 1 and parse_number(split_unit(lines[1].strip())[0], ",") is not None


def _split_lines(lines: list[str], delimiter: str) -> tuple[list[Row], list[int]]:
    """Return the rows, and the number of lines before each: a quoted field can span lines."""
    # A quotation mark in a comment would open a field that continues into the table.
    lines = [line.replace('"', "") if is_comment(line) else line for line in lines]
    if delimiter == " ":
        lines = [re.sub(r"^#\s+", "#", line.strip()).replace("\t", " ") for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows = list[Row]()
    line_counts = [0]
    for row in reader:
        rows.append([cell.strip() for cell in row])
        line_counts.append(reader.line_num)
    return rows, line_counts


def _has_split_timestamp(lines: list[str], rows: list[Row], layout: TableLayout) -> bool:
    """Return whether the header of aligned text has one name for a date and the time after it."""
    has_timestamp = any(map(_TIMESTAMP_SPACE.search, lines[layout.data_index :]))
    return has_timestamp and layout.header_index is not None and len(rows[layout.header_index]) < len(layout.names)


def _match_names(rows: list[Row], layout: TableLayout, delimiter: str) -> list[str]:
    """Return one name for each field of a data row, also if the header has another length."""
    names = layout.names
    data = [row for row in rows[layout.data_index :] if row]
    if layout.header_index is None or not data:
        return names
    name_count = len(rows[layout.header_index])
    if delimiter == " ":
        names = [name.removeprefix("#") for name in names[:name_count]]
        names = [""] * (len(data[0]) == name_count + 1) + names  # R writes no name above its row names.
        return names if len(names) == len(data[0]) else [""] * len(data[0])
    if name_count >= len(names) or not any(any(row[name_count:]) for row in data):
        return names
    if delimiter != "," and name_count == len(names) - 1:
        return ["", *names[:-1]]
    raise ValueError(
        f"its rows have {len(names)} fields, but its header names {name_count}. If line {layout.header_index + 1} "
        "is not the header, add --header LINE, or --header 0 for none"
    )


def _remove_footer(body: str, delimiter: str, layout: TableLayout, missing_codes: tuple[str, ...]) -> str:
    footer = []
    end = offset = len(body)
    for line in reversed(body[-_TAIL_LENGTH:].split("\n")[1:]):
        offset -= len(line) + 1
        (row,), _ = _split_lines([line], delimiter)
        if delimiter == " " and not re.search(r"\d", line) and 0 in layout.typed_columns:
            row = [line.strip()]
        if line.count('"') % 2 or (
            any(row) and not is_footer(mask_missing_codes(row, missing_codes), layout.typed_columns)
        ):
            break
        if any(row):
            footer.append(row[0])
        if footer:
            end = offset
    if footer:
        logger.info(f"Skipped {format_count(len(footer), 'line')} below the data, starting with {footer[-1]!r}.")
    return body[:end]


def _report_preamble(rows: list[Row], layout: TableLayout) -> None:
    header_index = layout.data_index if layout.header_index is None else layout.header_index
    # A comment below the header is counted, since it may be a row of data.
    count = sum(map(any, rows[header_index + 1 : layout.data_index]))
    count += sum(any(row) and not is_comment(row[0]) for row in rows[:header_index])
    if count:
        header = "" if layout.header_index is None else f" The header is line {layout.header_index + 1} (see --header)."
        logger.info(f"Skipped {format_count(count, 'line')} above the data.{header}")


def _parse_body(body: str, delimiter: str, width: int, line_offset: int) -> pd.DataFrame:
    """Parse the data rows, which start after `line_offset` lines of the file."""
    is_aligned = delimiter == " "
    body = _remove_comments(body, delimiter, width) if width > 1 else body.rstrip("\n")
    _require_closed_quotes(body, delimiter, line_offset)
    # The first row sets the field count. Its extra field tells a trailing delimiter from a surplus value.
    first_row = delimiter.join(['""'] * (width + 1))
    try:
        cells = pd.read_csv(
            io.BytesIO(f"{first_row}\n{body}".encode()),
            sep=r"\s+" if is_aligned else delimiter,
            engine="c" if delimiter.isascii() else "python",
            header=None,
            dtype=pd.ArrowDtype(pa.large_string()),
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=width > 1,  # In a single column, an empty line is a missing value.
        )
    except pd.errors.ParserError as error:
        message = re.sub(r".* in line (\d+), saw (\d+)", lambda match: _describe_line(match, line_offset), str(error))
        raise ValueError(f"{message.strip()}, but the table has {width}") from None
    cells = cells[1:].fillna("").astype(str).reset_index(drop=True)
    if (is_long := cells[width].str.strip() != "").any():
        line = delimiter.join(cells.loc[is_long.idxmax()])
        raise ValueError(
            f"the row {line[:80]!r} has more than {format_count(width, 'field')}. "
            f"Put quotation marks around any text that contains {delimiter!r}"
        )
    if is_aligned and '""' not in body and (is_short := cells[width - 1] == "").any():
        line = " ".join(cells.loc[is_short.idxmax()]).strip()
        raise ValueError(f"the row {line[:80]!r} has fewer than {width} fields, and spaces cannot mark an empty one")
    return cells.drop(columns=width)


def _describe_line(match: re.Match[str], line_offset: int) -> str:
    return f"line {int(match[1]) - 1 + line_offset:,} has {match[2]} fields"


def _remove_comments(body: str, delimiter: str, width: int) -> str:
    """Blank the lines that start with # outside quoted fields, unless they have the fields of a data row."""

    def replace_match(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        field_count = match[1].count(delimiter) + 1
        is_removed = delimiter == " " or field_count < width or (field_count > width and match[1].startswith("# "))
        return "" if is_removed else match[0]

    if not re.search(r"\n *#", body):
        return body
    return re.sub(rf'(?m)(?<![^\n{re.escape(delimiter)}])"(?:[^"]|"")*+"|^ *({COMMENT_SIGN}.*)', replace_match, body)


def _require_closed_quotes(body: str, delimiter: str, line_offset: int) -> None:
    """Raise ValueError for unbalanced quotes, between which pandas would silently join all rows into one field."""
    if '"' not in body:
        return
    boundary = r"\s" if delimiter == " " else rf"\n{re.escape(delimiter)}"
    quoted_field = rf'"(?:[^"]++|"")*+" *(?![^{boundary}])'
    valid = re.match(rf'(?:[{boundary} ]*+(?:{quoted_field}|[^"{boundary}][^{boundary}]*+|\Z))*+', body)
    if valid and valid.end() < len(body):
        line = line_offset + body.count("\n", 0, body.index('"', valid.end())) + 1
        raise ValueError(f"line {line:,} has a quotation mark that is misplaced or never closed")
