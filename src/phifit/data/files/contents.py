"""Reading of any supported file into a frame of cells."""

import csv
import lzma
import re
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from phifit.data.files.messages import format_count, logger
from phifit.data.files.names import make_unique
from phifit.data.files.parquet_dataset import PARQUET_SUFFIXES, ParquetDataset
from phifit.data.files.read_options import ReadOptions
from phifit.data.files.text import parse_text, read_text
from phifit.data.files.workbook import read_sheet
from phifit.graph.node import Array

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SUMMARY_LABEL = re.compile(
    r"(?i)((grand )?totals?|sum|summe|gesamt|count|mean|average|avg|median|minimum|maximum|std?\.? ?dev\.?):?"
)
_EXTREMUM_LABEL = re.compile(r"(?i)(min|max)[.:]?")  # also first names
_FORMAT_ERRORS = (
    ValueError, OSError, EOFError, csv.Error, pa.ArrowException,
    lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class FileContents:
    """A file's cells under unique column names: strings for text and workbooks, and the stored types for Parquet.

    If `sample_indexes` is not None, `cells` has only those rows of `parquet`.
    """

    cells: pd.DataFrame
    has_header: bool = True
    delimiter: str = ","
    parquet: ParquetDataset | None = None
    sample_indexes: Array | None = None


def read_file(
    path: Path, read_options: ReadOptions, *, sample: bool = False, keep_empty_rows: bool = False
) -> FileContents:
    """Return the contents of `path`. With `sample`, Parquet data that is too large for memory is sampled."""
    try:
        if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
            contents = _read_parquet(path, sample=sample)
        else:
            contents = _read_cells(path, read_options, keep_empty_rows=keep_empty_rows)
        if contents.cells.empty:
            raise ValueError("it has no rows of data")
    except _FORMAT_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"Cannot read {path}: {reason}.") from None
    return contents


def _read_parquet(path: Path, *, sample: bool) -> FileContents:
    dataset = ParquetDataset(path)
    sample_indexes = dataset.sample_rows() if sample else None
    cells = dataset.read(range(len(dataset)) if sample_indexes is None else sample_indexes, dataset.names)
    if sample_indexes is not None:
        logger.info(f"Streaming {len(dataset):,} rows. Column types are inferred from a sample of {len(cells):,}.")
    return FileContents(cells, parquet=dataset, sample_indexes=sample_indexes)


def _read_cells(path: Path, read_options: ReadOptions, *, keep_empty_rows: bool) -> FileContents:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        cells, delimiter = parse_text(read_sheet(path, read_options.sheet), ",", read_options)
    else:
        cells, delimiter = parse_text(read_text(path, read_options.encoding), read_options.delimiter, read_options)
    is_filled = cells.ne("").to_numpy(bool)
    is_used = is_filled.any(axis=0) | (cells.columns != "")
    cells = cells.loc[:, is_used]
    has_header = any(cells.columns)
    cells = cells.set_axis(make_unique(list(cells.columns)), axis=1)
    if len(is_used) > 1:
        is_empty = ~is_filled.any(axis=1)
        if is_empty.any() and not keep_empty_rows:
            logger.info(f"Skipped {format_count(int(is_empty.sum()), 'row')} of empty cells.")
            cells = cells[~is_empty].reset_index(drop=True)
        cells = _drop_summary_rows(cells)
    if not has_header:
        logger.info(f"Found no header, so the columns are 1 to {cells.shape[1]}. If there is one, add --header LINE.")
    return FileContents(cells, has_header, "," if delimiter == " " else delimiter)


def _drop_summary_rows(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop each last row whose first non-empty cell is a label such as Total that no other row has."""
    name, label = next(((name, cell) for name, column in cells[-1:].items() for cell in column if cell), (None, ""))
    is_extremum = _EXTREMUM_LABEL.fullmatch(label.strip()) and _repeats_earlier_cells(cells.drop(columns=name))
    if not (is_extremum or _SUMMARY_LABEL.fullmatch(label.strip())) or (cells[name] == label).sum() > 1:
        return cells
    logger.info(f"Skipped 1 line below the data, starting with {label!r}.")
    return _drop_summary_rows(cells[:-1])


def _repeats_earlier_cells(cells: pd.DataFrame) -> bool:
    """Return whether each cell of the last row is empty or occurs earlier in its column, as an extremum does."""
    return all(not column.iloc[-1] or (column == column.iloc[-1]).sum() > 1 for _, column in cells.items())
