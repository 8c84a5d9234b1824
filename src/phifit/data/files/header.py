"""Detection of the header, the first data row and the footer among the rows of a text file or sheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby

from phifit.data.date_text import is_date_like
from phifit.data.missing import MISSING_LABELS, MISSING_NUMBERS
from phifit.data.numbers import BOOLEANS, is_quantity

type Row = list[str]
_MIN_TABLE_ROWS = 3
_SAMPLE_SIZE = 50
_NUMERIC_LINE = re.compile(r"^[-+. \t\"]*\d|\d[\"\s,;]*$")
_UNIT = re.compile(r"(?![txyXY]$).{0,3}|[(\[].*|.*/.*")
_MARKER = re.compile(r"(?i)[\[<*/%!].*|[\w ]{1,20}:( .*)?|(begin|end)\b.*")
_ERROR_VALUES = "|".join(re.escape(text) for text in sorted(MISSING_NUMBERS) if text.startswith("#"))
COMMENT_SIGN = rf"(?!(?i:{_ERROR_VALUES}))#"  # A spreadsheet's error value, such as #N/A, starts a row of data.
_MAX_INSPECTED_COLUMNS = 100  # More would slow down wide files, whose first columns show the layout as well.


@dataclass(frozen=True)
class TableLayout:
    """Row indexes of the header (None if absent) and of the first data row, and one name, or "", for each column."""

    header_index: int | None
    data_index: int
    names: list[str]
    typed_columns: list[int]


def is_comment(text: str) -> bool:
    return bool(re.match(COMMENT_SIGN, text))


def select_sample(lines: Sequence[str]) -> list[int]:
    """Return indexes of table lines, from the last numeric block of non-empty lines or else from the longest."""

    def rank_block(block: list[int]) -> tuple[bool, int, int]:
        numeric_count = sum(bool(_NUMERIC_LINE.search(lines[i])) for i in block)
        is_numeric = len(block) >= _MIN_TABLE_ROWS and numeric_count > len(block) / 2
        return is_numeric, block[0] if is_numeric else len(block), numeric_count

    groups = groupby(range(len(lines)), lambda i: bool(lines[i].strip(" \t,;")))
    blocks = [list(block) for is_filled, block in groups if is_filled]
    blocks = [
        uncommented for block in blocks if (uncommented := [i for i in block if not is_comment(lines[i])])
    ] or blocks
    return max(reversed(blocks), key=rank_block)[-_SAMPLE_SIZE:] if blocks else []


def find_layout(rows: list[Row], header_line: int | None, missing_codes: Collection[str]) -> TableLayout:
    """Return the layout of `rows`. `header_line` is one-based, 0 for no header, or None to detect it."""
    sample = [rows[i] for i in select_sample([",".join(row) for row in rows])]
    if not sample:
        raise ValueError("it is empty")
    if not 0 <= (header_line or 0) <= len(rows):
        raise ValueError(f"--header must be from 0 to {len(rows):,}, got {header_line}")
    sample = sample[len(sample) // 4 :]  # In a short file, the sample starts with the preamble.
    lengths = Counter(map(len, sample))
    width = max(lengths, key=lambda length: (lengths[length], length))
    inspected_width = min(width, _MAX_INSPECTED_COLUMNS)
    inspected_rows = [mask_missing_codes(row[:_MAX_INSPECTED_COLUMNS], missing_codes) for row in rows]
    typed_columns = [j for j in range(inspected_width) if _is_typed([row[j] for row in sample if row[j:]])]
    row_types = "".join(_classify_row(inspected_rows, i, inspected_width, typed_columns) for i in range(len(rows)))
    if header_line:
        types_below = row_types[header_line:]
        start = header_line + (
            len(types_below) - len(types_below.lstrip("HM#" + "_" * (width > 1))) if "D" in types_below else 0
        )
        headings = list(range(header_line - 1, start))
    else:
        start = _find_data(inspected_rows, row_types, inspected_width, typed_columns, has_header=header_line is None)
        if row_types.count("D", 0, start) >= _MIN_TABLE_ROWS and re.match("_*H[H_]*D", row_types):
            raise ValueError(f"a second table begins at line {start}. Remove the first, or add --header {start}")
        filled_width = max(map(_count_filled, sample))
        headings = _find_headings(rows, row_types[:start], width, filled_width) if header_line is None else []
    while headings and row_types[start - 1] == "_" and len(rows[start - 1]) > 1:  # Empty cells are missing values.
        start -= 1
    names = _merge_names([rows[i] for i in headings], width)
    return TableLayout(headings[0] if headings else None, start, names, typed_columns)


def mask_missing_codes(row: Row, missing_codes: Collection[str]) -> Row:
    """Return `row` with a standard marker for each of `missing_codes`, which would count as a heading or a note."""
    return ["NA" if cell in missing_codes else cell for cell in row]


def is_footer(row: Row, typed_columns: list[int]) -> bool:
    """Return whether `row`, at the end of the file, is a footnote or an end marker."""
    if not row or row[0].lower() in MISSING_NUMBERS or _count_cells(row, typed_columns)[0]:
        return False
    if 0 in typed_columns:
        return _count_filled(row) == 1 or " " in row[0]
    return (len(row) == 1 and " " in row[0]) or bool(typed_columns and _MARKER.fullmatch(row[0]))


def _classify_row(rows: list[Row], index: int, width: int, typed_columns: list[int]) -> str:
    """Return _ (empty), # (comment), M (title or marker), H (heading), D (data) or ? (incomplete or invalid data).

    A heading has words in `typed_columns`, the columns of numbers or dates, and no label that recurs in a data row.
    """
    row = rows[index]
    if not any(row):
        return "_"
    if is_comment(row[0]) and not (len(row) == width and 0 not in typed_columns and _starts_with_label(rows, index)):
        return "#"
    value_count, word_count = _count_cells(row, typed_columns)
    if width > 1 and not any(row[1:]):
        return "M" if word_count or _MARKER.fullmatch(row[0]) else "?"
    if value_count:
        return "?" if word_count or len(row) <= typed_columns[-1] / 2 else "D"
    labels = [j for j, cell in enumerate(row) if cell and j not in typed_columns]
    if not word_count:
        return "?" if labels or any(cell.lower() in MISSING_LABELS for cell in row if cell) else "H"
    others = [other for other in rows[index + 1 :] if other != row]
    return "?" if labels and all(_is_repeated(row, j, others) for j in labels) else "H"


def _starts_with_label(rows: list[Row], index: int) -> bool:
    """Return whether a row that starts with # has a label such as #f00, or lies below an uncommented row as wide."""
    previous_row = next((row for row in reversed(rows[:index]) if any(row) and not is_comment(row[0])), [])
    return bool(re.match(r"#\w", rows[index][0])) or len(previous_row) == len(rows[index]) > 1


def _find_data(rows: list[Row], row_types: str, width: int, typed_columns: list[int], *, has_header: bool) -> int:
    """Return the index of the first data row. `row_types` has a character from `_classify_row` for each row."""
    # Metadata can resemble data, so start from the last heading that follows an empty row or a marker.
    offset = max((match.start() for match in re.finditer("(?<=[_M])H(?=.{0,2}D)", row_types)), default=0)
    if (start := row_types.find("D", offset)) < 0:  # All text: the first full row is the header unless its cells recur.
        is_full = (
            2 * _count_filled(row) > width and row_type != "#" for row, row_type in zip(rows, row_types, strict=True)
        )
        start = next((i for i, is_row_full in enumerate(is_full) if is_row_full), 0)
        repeat_count = sum(_is_repeated(rows[start], j, rows[start + 1 :]) for j in range(len(rows[start])))
        return start + (has_header and 2 * repeat_count <= width)
    if heading := re.search(r"H[_M]*(\?[?_]*)$" if width > 1 else r"H([?_]+)$", row_types[:start]):
        return heading.start(1)
    # pandas' default names 0, 1, 2 and consecutive years are numbers, but still a header.
    cells = [cell for j, cell in enumerate(rows[start]) if j in typed_columns and cell]
    first = int(cells[0]) if cells[0].isdecimal() else -1
    is_sequence = len(cells) > 2 and cells == [str(first + i) for i in range(len(cells))]
    is_header = is_sequence and (1800 < first < 2200 or (first == 0 and not row_types[:start].endswith("H")))
    return start + (has_header and is_header)


def _find_headings(rows: list[Row], row_types: str, width: int, filled_width: int) -> list[int]:
    """Return the index of the row of names, then those of the rows of units below it."""
    end = len(row_types.rstrip("_M"))
    block = range(len(row_types[:end].rstrip("HD?#")), end)
    counts = {i: _count_filled(rows[i]) for i in block if row_types[i] != "#"}
    counts = {i: count for i, count in counts.items() if 2 * count > filled_width or count == filled_width - 1}
    if not counts:  # numpy.savetxt writes the names as a comment.
        return [i for i in block[-1:] if row_types[i] == "#" and len(rows[i]) == width]
    candidates = [i for i, count in counts.items() if min(count, width) == min(max(counts.values()), width)]
    candidates = [i for i in candidates if counts[i] <= width] or candidates
    if row_types[candidates[0]] == "?" and _has_names_and_units(rows, candidates[1:]):  # a logger's line of metadata
        candidates = candidates[1:]
    if width <= 2:  # A title or a key-value pair is as wide as the header, so take the last row that is not units.
        candidates = [i for i in candidates if not all(map(_UNIT.fullmatch, rows[i]))][-1:] or candidates
    return list(range(candidates[0], end))


def _has_names_and_units(rows: list[Row], indexes: list[int]) -> bool:
    """Return whether `indexes` has two or more rows, and the first has distinct cells that are not all units."""
    if len(indexes) < 2:
        return False
    row = rows[indexes[0]]
    return len(set(row)) == len(row) and not all(map(_UNIT.fullmatch, row))


def _merge_names(headings: list[Row], width: int) -> list[str]:
    """Return the first row's names. A duplicate name is extended by the cells below it."""
    width = max([width, *map(len, headings[:1])])
    columns = [[" ".join(row[j].split()) for row in headings if j < len(row)] or [""] for j in range(width)]
    columns[0][0] = columns[0][0].removeprefix("# ")
    counts = Counter(parts[0] for parts in columns)
    names = [" ".join(filter(None, parts)) if counts[parts[0]] > 1 else parts[0] for parts in columns]
    return [unicodedata.normalize("NFC", name) for name in names]


def _count_cells(row: Row, typed_columns: list[int]) -> tuple[int, int]:
    """Return the counts of values and of words in `typed_columns`."""
    flags = [_is_value(row[j]) for j in typed_columns if j < len(row) and row[j].lower() not in MISSING_NUMBERS]
    return sum(flags), len(flags) - sum(flags)


def _is_typed(cells: list[str]) -> bool:
    value_count, word_count = _count_cells(cells, list(range(len(cells))))
    return value_count > 0 and word_count <= max(min(value_count, 3), (value_count + word_count) / 10)


def _is_value(cell: str) -> bool:
    if cell.lower().lstrip("+-") in (*BOOLEANS, "inf") or re.fullmatch(r"-?\d+(:\d\d)*(\.\d+)?", cell):
        return True
    if is_quantity(cell):
        return True
    return is_date_like(cell) and bool(re.search(r"\d\d", cell))


def _is_repeated(row: Row, column: int, others: list[Row]) -> bool:
    return any(other[column : column + 1] == [row[column]] for other in others)


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))
