"""Conversion of a workbook's sheet to the CSV text that a spreadsheet would save."""

import csv
import io
import re
import warnings
import zipfile
from datetime import datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from phifit.data.files.messages import format_list, logger
from phifit.data.files.text import require_shape, require_size

# openpyxl is ten times as slow as calamine, so later rows take their column's last number format.
_FORMAT_ROW_COUNT = 1100
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_].')


def read_sheet(path: Path, sheet_name: str | None) -> str:
    """Return the named sheet, or else the only visible one with several columns, as comma-separated text."""
    require_size(path.stat().st_size)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_size(sum(member.file_size for member in archive.infolist()))
    content = path.read_bytes()
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = _select_sheet(book, sheet_name)
    except CalamineError as error:
        raise ValueError(f"it is no workbook, or is too large, damaged or protected by a password ({error})") from None
    require_shape(*(index + 1 for index in sheet.end or (0, 0)))
    formats = _read_percent_formats(content, sheet.name) if path.suffix.lower() in (".xlsx", ".xlsm") else []
    is_percent: dict[int, bool] = {}
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    rows = sheet.to_python(skip_empty_area=False)
    if any("" in row for row in rows):  # loading the merged ranges parses the sheet again
        _fill_merged_cells(rows, book, sheet.name)
    for i, row in enumerate(rows):
        is_percent |= formats[i] if i < len(formats) else {}
        writer.writerow(_format_cell(cell, is_percent=is_percent.get(j, False)) for j, cell in enumerate(row))
    return buffer.getvalue()


def _select_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet:
    if name is not None:
        if name not in book.sheet_names:
            raise ValueError(f"it has no sheet {name!r}, only {format_list(book.sheet_names)}")
        return book.get_sheet_by_name(name, load_merged_cells=False)
    sheets = [
        book.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if not any(sheet.height for sheet in sheets):
        raise ValueError(f"no visible sheet has cells. Choose one of {format_list(book.sheet_names)} with --sheet")
    tables = [sheet for sheet in sheets if sheet.width > 1] or [max(sheets, key=lambda sheet: sheet.height)]
    if len(tables) > 1:
        raise ValueError(
            f"the sheets {format_list(sheet.name for sheet in tables)} hold tables. Choose one with --sheet"
        )
    return tables[0]


def _fill_merged_cells(rows: list[list[Any]], book: CalamineWorkbook, sheet_name: str) -> None:
    """Copy the value of each cell that is merged over several rows to those of them that are not empty."""
    try:
        ranges = book.get_sheet_by_name(sheet_name, load_merged_cells=True).merged_cell_ranges
    except MergedCellsNotSupported:
        return
    for (first_row, column), (last_row, _) in ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row) and any(cell != "" for cell in row):
                row[column] = rows[first_row][column]


def _read_percent_formats(content: bytes, sheet_name: str) -> list[dict[int, bool]]:
    """For each of the first rows, map the column index of each number to whether it is formatted as a percentage."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it does not support
            sheet = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)[sheet_name]
            sheet.reset_dimensions()
            return [
                {j: _is_percent_format(cell.number_format) for j, cell in enumerate(row) if _is_number(cell.value)}
                for row in sheet.iter_rows(max_row=_FORMAT_ROW_COUNT)
            ]
    except Exception as error:  # openpyxl rejects some styles that Excel accepts, and has no common error type.
        logger.warning(f"The number formats cannot be read ({error}), so percent cells are read as fractions.")
        return []


def _is_percent_format(number_format: str) -> bool:
    return "%" in _FORMAT_LITERAL.sub("", number_format)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _format_cell(cell: object, *, is_percent: bool) -> str:
    if is_percent and _is_number(cell):
        return f"{Decimal(str(cell)).scaleb(2):f}%"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    if isinstance(cell, timedelta):
        hours, remainder = divmod(abs(cell), timedelta(hours=1))
        return f"{'-' * (cell < timedelta())}{hours}{str(remainder).removeprefix('0')}"
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
