"""A file's columns, selected by name or position and parsed with the library's formats."""

import copy
import difflib
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from phifit.data.cells import ColumnKind, NumberCells, TextCells, TypedCells, read_cells, read_text_cells
from phifit.data.columns import get_column_kind
from phifit.data.errors import AmbiguousFormatError, InvalidCellError
from phifit.data.files.contents import WORKBOOK_SUFFIXES, read_file
from phifit.data.files.messages import format_list
from phifit.data.files.read_options import ReadOptions
from phifit.data.formats import ColumnFormat, DateFormat, DurationFormat, NumberFormat
from phifit.data.missing import MISSING, MISSING_NUMBERS, is_missing_label, select_missing_labels
from phifit.data.numbers import BOOLEANS, count_decimal_votes
from phifit.data.type_inference import (
    INFERENCE_SAMPLE_SIZE,
    ParseOptions,
    could_be_versions,
    find_table_decimals,
    infer_date_format,
    infer_format,
    infer_number_format,
)
from phifit.graph.node import Array

_REMEDIES = {
    "decimal": "Add --decimal . or --decimal , to say which is the decimal mark",
    "dayfirst": "Add --dayfirst or --monthfirst",
    "year": "Add --dayfirst or --monthfirst if the year is last, or else write it with four digits",
}


class FileTable:
    """The table in the file `path`. If it has no header, its columns are named by their one-based positions.

    With `sample`, only the rows at `sample_indexes` are loaded from Parquet data that is too large for memory.
    """

    def __init__(
        self, path: Path, read_options: ReadOptions, *, sample: bool = False, keep_empty_rows: bool = False
    ) -> None:
        contents = read_file(path, read_options, sample=sample, keep_empty_rows=keep_empty_rows)
        self.path = path
        self.read_options = read_options
        self.names: list[str] = list(contents.cells.columns)
        self.has_header = contents.has_header
        self.parquet = contents.parquet
        self.sample_indexes = contents.sample_indexes
        self.is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
        self._delimiter = contents.delimiter
        self._frame = contents.cells
        self._formats: dict[str, ColumnFormat] = {}
        self._missing_labels: dict[str, frozenset[str]] = {}  # shared with each chunk, like the formats
        self._cached_cells: dict[str, TypedCells] = {}  # of one column, since text takes much memory

    def read_chunk(self, span: range, names: Collection[str]) -> FileTable:
        """Return the columns `names` of the Parquet rows `span`, as a table that shares this one's formats."""
        assert self.parquet
        part = copy.copy(self)
        part._frame = self.parquet.read(span, names)
        part._cached_cells = {}
        return part

    def __len__(self) -> int:
        return len(self._frame)

    @cached_property
    def parse_options(self) -> ParseOptions:
        sample_columns = (
            read_cells(_to_series(column))
            for _, column in self._frame[:INFERENCE_SAMPLE_SIZE].select_dtypes("str").items()
        )
        read_options = self.read_options
        return ParseOptions(
            read_options.na,
            read_options.decimal,
            read_options.dayfirst,
            self._delimiter,
            find_table_decimals(sample_columns),
        )

    def find_column(self, name: str) -> str | None:
        """Return the column `name`, or its only match if case, spaces, `_` and `-` are ignored, or None."""
        if name in self._frame:
            return name
        matches = [candidate for candidate in self.names if _normalize_name(candidate) == _normalize_name(name)]
        return matches[0] if len(matches) == 1 else None

    def resolve_column(self, reference: str) -> str:
        """Return the name of the column that `reference` denotes, by name or else by one-based position."""
        if (
            re.fullmatch(r"-?\d+", reference)
            and reference not in self.names
            and 0 < abs(int(reference)) <= len(self.names)
        ):
            return self.names[int(reference) - (int(reference) > 0)]
        if (name := self.find_column(reference)) is not None:
            return name
        names_by_key = {_normalize_name(name): name for name in self.names}
        keys = [
            *difflib.get_close_matches(_normalize_name(reference), names_by_key),
            *(key for key in names_by_key if _normalize_name(reference) in key),
        ]
        if suggestions := dict.fromkeys(names_by_key[key] for key in keys):
            raise ValueError(f"{self.path} has no column {reference!r}. Did you mean {format_list(suggestions)}?")
        raise ValueError(f"{self.path} has no column {reference!r}. {self.describe_columns()}")

    def resolve_columns(self, references: Iterable[str]) -> list[str]:
        """Return the column names for `references`, each of which is one column or a comma-separated list."""
        parts = (
            part
            for reference in references
            for part in ([reference] if reference in self.names else reference.split(","))
        )
        return [self.resolve_column(part) for part in parts]

    def describe_columns(self) -> str:
        if self.has_header:
            return f"Its columns are {format_list(self.names)}."
        return f"It has no header, so give a position from 1 to {len(self.names)}."

    def read_cells(self, name: str) -> TypedCells:
        """Return the column's cells. Booleans are labels, as they are in a text file."""
        if name not in self._cached_cells:
            column = self._frame[name]
            read = read_text_cells if pd.api.types.infer_dtype(column) == "boolean" else read_cells
            literals = None if self.read_options.decimal == "," else _read_literals(column)
            with self.explain_errors(name):
                self._cached_cells = {name: literals or read(_to_series(column))}
        return self._cached_cells[name]

    def contains_text(self, name: str, text: str) -> bool:
        """Return whether a cell of the column contains `text` in any letter case, without parsing the column."""
        column = self._frame[name]
        return column.dtype == "str" and bool(column.str.contains(text, case=False, regex=False).any())

    def infer_format(self, name: str) -> ColumnFormat:
        if name not in self._formats:
            cells = self.read_cells(name)
            with self.explain_errors(name):
                self._formats[name] = infer_format(cells, self.parse_options)
            if isinstance(cells, NumberCells) and self._frame[name].dtype == "str":
                self._formats[name] = NumberFormat(self.read_options.na, ".")
        return self._formats[name]

    def infer_kind(self, name: str) -> ColumnKind:
        return get_column_kind(self.infer_format(name))

    def parse(self, name: str, column_format: ColumnFormat) -> Array:
        """Return the column as finite numbers or days, with NaN where missing."""
        cells = self.read_cells(name)
        has_commas = isinstance(column_format, NumberFormat) and column_format.decimal == "," and not self.is_workbook
        with self.explain_errors(name):
            if has_commas and isinstance(cells, NumberCells):
                cells = read_cells(_to_series(self._frame[name]))
            values = column_format.parse(cells)
            if (is_infinite := np.isinf(values)).any():
                row = int(is_infinite.argmax())
                raise InvalidCellError(str(values[row]), row, "a finite number")
        return values

    def read_numbers(self, name: str) -> Array:
        """Return the column as floats, whatever its inferred kind. Durations are in days."""
        column_format = self.infer_format(name)
        if not isinstance(column_format, NumberFormat | DurationFormat):
            cells = self.read_cells(name)
            column_format = NumberFormat(self.read_options.na)
            if isinstance(cells, TextCells):
                with self.explain_errors(name):
                    column_format, *_ = infer_number_format(cells, self.parse_options)
        return self.parse(name, column_format)

    def read_dates(self, name: str) -> Any:
        """Return the column as datetime64, or as it is if it has a time zone, whatever its inferred kind."""
        cells = self.read_cells(name)
        with self.explain_errors(name):
            date_format = infer_date_format(cells, self.parse_options) if isinstance(cells, TextCells) else DateFormat()
            timestamps = date_format.read_timestamps(cells)
        if timestamps.offsets is None:
            return convert_days(timestamps.days)
        return (
            np.asarray(self.read_labels(name, MISSING_NUMBERS), object)
            if isinstance(cells, TextCells)
            else self._frame[name]
        )

    def read_texts(self, name: str) -> TextCells:
        """Return the column's cells as text, whatever their type."""
        cells = self._cached_cells.get(name)
        return cells if isinstance(cells, TextCells) else read_text_cells(_to_series(self._frame[name]))

    def read_labels(self, name: str, missing: frozenset[str] | None = None) -> pd.Categorical:
        texts = self.read_texts(name)
        if missing is None:
            missing = self.find_missing_classes(name)
        codes = {MISSING, *self.read_options.na}
        labels = [
            None if is_missing_label(text, missing) or text in codes else _normalize_label(text)
            for text in texts.labels
        ]
        merged_codes, categories = pd.factorize(np.array(labels, object))
        return pd.Categorical.from_codes(merged_codes[texts.codes], pd.Index(categories, dtype=object))

    def find_missing_classes(self, name: str) -> frozenset[str]:
        """Return the lower-case spellings of a missing label in the column."""
        if name not in self._missing_labels:
            self._missing_labels[name] = select_missing_labels(self.read_texts(name).labels)
        return self._missing_labels[name]

    def add_missing_codes[F: ColumnFormat](self, column_format: F) -> F:
        return replace(
            column_format, missing_codes=tuple(dict.fromkeys(column_format.missing_codes + self.read_options.na))
        )

    @contextmanager
    def explain_errors(self, name: str) -> Iterator[None]:
        """Name the column in a parse error, and the option that resolves it."""
        try:
            yield
        except InvalidCellError as error:
            raise ValueError(
                f"Column {name!r} holds {error.text!r} in row {error.row + 1:,} of the data, which is not "
                f"{error.expected}. Correct it, or add --na {shlex.quote(error.text)} if it marks a missing value."
            ) from error
        except AmbiguousFormatError as error:
            raise ValueError(f"In column {name!r}, {error.problem}. {_REMEDIES[error.setting]}.") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"Column {name!r} cannot be read: {str(error).rstrip('.')}.") from None


def convert_days(days: Array) -> Array:
    """Return days since 1970 as datetime64, to the microsecond."""
    whole_days = np.floor(days)
    return np.asarray(
        whole_days.astype("datetime64[D]") + np.round((days - whole_days) * 86_400e6).astype("timedelta64[us]")
    )


def _read_literals(column: pd.Series) -> NumberCells | None:
    """Return a column of plain literals that shows a decimal point, or else None. Arrow is ten times as fast.

    Possible version numbers, such as 1.1 and 1.10, are left as text for type inference.
    """
    sample = column[:INFERENCE_SAMPLE_SIZE].dropna().tolist() if column.dtype == "str" else []
    if not sample or set(count_decimal_votes(sample)) != {"."} or could_be_versions(sample):
        return None
    try:
        literals = column.mask(column.str.lower().isin(MISSING_NUMBERS)).astype("float64[pyarrow]")
    except ValueError:
        return None
    return NumberCells(literals.to_numpy(float, na_value=np.nan))


def _to_series(column: pd.Series) -> nw.Series[Any]:
    series: nw.Series[Any] = nw.from_native(column, series_only=True)
    return series


def _normalize_label(label: str) -> str:
    return label.title() if label.lower() in BOOLEANS else unicodedata.normalize("NFC", label)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
