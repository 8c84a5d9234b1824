"""Result tables as CSV, TSV or Parquet."""

import io
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from phifit.cli.outputs import write_output
from phifit.data.numbers import parse_number

_DELIMITERS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t", ".parquet": None}
_FORMULA = re.compile(r"\s*(=|[-+@].)", re.DOTALL)


def get_delimiter(path: Path | None) -> str | None:
    """Return the delimiter for the suffix of `path`, or None for Parquet. Raise ValueError for any other suffix."""
    if (suffix := path.suffix.lower() if path else "") not in _DELIMITERS:
        raise ValueError(f"Cannot write {path}: a table is written as .csv, .tsv or .parquet.")
    return _DELIMITERS[suffix]


def write_table(columns: Mapping[str, Any], path: Path | None) -> None:
    """Write to `path`, or to standard output if it is None."""
    buffer = io.BytesIO()
    if delimiter := get_delimiter(path):
        _write_delimited(columns, delimiter, buffer)
    else:
        pyarrow.parquet.write_table(_build_table(columns), buffer)
    if path:
        write_output(path, buffer.getvalue())
    else:
        sys.stdout.buffer.write(buffer.getvalue())
        sys.stdout.flush()


def _write_delimited(columns: Mapping[str, Any], delimiter: str, buffer: io.BytesIO) -> None:
    """Arrow formats numbers several times as fast as pandas, but quotes either every string or none."""
    columns = {_escape_formula(name): _escape_column(values) for name, values in columns.items()}
    labels = [label for values in columns.values() if values.dtype == "category" for label in values.categories]
    special_character = re.compile(f'["\r\n,{delimiter}]')
    options = pyarrow.csv.WriteOptions(
        delimiter=delimiter,
        quoting_header="needed" if special_character.search("".join(columns)) else "none",
        quoting_style="needed" if special_character.search("".join(labels)) else "none",
    )
    pyarrow.csv.write_csv(_build_table(columns), buffer, options)


def _build_table(columns: Mapping[str, Any]) -> pa.Table:
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})


def _escape_column(values: Any) -> Any:
    if (array := np.asarray(values)).dtype.kind not in "OUT":
        return array
    codes, labels = pd.factorize(array.astype(object))
    escaped = pd.Categorical([*(_escape_formula(str(label)) for label in labels), None])
    return escaped[codes]


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it as a formula (CSV injection)."""
    return f"'{text}" if _FORMULA.match(text) and parse_number(text, ".") is None else text
