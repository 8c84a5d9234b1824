"""A Parquet file, or a directory of them, as one table with random access to rows."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pandas.core.arrays.arrow.extension_types  # Registers the Arrow type of pandas' periods.
import pyarrow as pa
import pyarrow.parquet as pq

from phifit.data.chunked.chunks import get_chunk_length
from phifit.data.files.messages import format_list, logger
from phifit.data.files.names import make_unique
from phifit.engine.dataset import get_max_rows_in_memory
from phifit.graph.node import Array

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_HIDDEN_NAME = re.compile(r"\..*|_[^=]*")
_UNNAMED_INDEX = re.compile("__index_level_|__null_dask_index__")  # pandas' and Dask's names for it
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetDataset:
    """Columns are matched across files by name, in any letter case. Directories named key=value add a column."""

    def __init__(self, path: Path) -> None:
        self._files = _list_files(path) if path.is_dir() else [path]
        self._partitions = [_parse_partitions(file.relative_to(path)) for file in self._files]
        self._names_by_lower_case: dict[str, str] = {}
        row_counts = []
        templates = []
        for index, file in enumerate(self._files):
            with _open_file(file) as reader:
                row_counts.append(reader.metadata.num_rows)
                templates.append(self._convert_table(reader.schema_arrow.empty_table(), index))
        self._starts = np.r_[0, np.cumsum(row_counts)]
        template = pd.concat(templates)
        # A stored row number says nothing about new rows, but leaks the target of a sorted table.
        row_numbers = [name for name in template if _UNNAMED_INDEX.match(name) and template[name].dtype.kind in "iu"]
        self._template = template.drop(columns=row_numbers)
        self._categorical = {name for file_template in templates for name in file_template.select_dtypes("category")}
        stored_names = list(self._template)
        names = make_unique(["" if _UNNAMED_INDEX.match(name) else name.strip() for name in stored_names])
        self._stored_names = dict(zip(names, stored_names, strict=True))
        self.names = names
        if incomplete := [
            name for name in stored_names if not all(name in file_template for file_template in templates)
        ]:
            logger.warning(f"Some of the files lack {format_list(incomplete)}, which counts as missing there.")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sample_rows(self) -> Array | None:
        """Return the sorted indexes of one chunk of random rows, or None if all rows fit in memory.

        The rows of each column's minimum and maximum are included, so that a rare class or code is not missed.
        """
        if len(self) <= get_max_rows_in_memory(len(self.names)):
            return None
        length = get_chunk_length(len(self.names))
        extremes = None
        for span in self.iter_row_ranges(length):
            rows = pd.concat([extremes, self.read(span, self.names).set_axis(span)])
            extremes = rows.loc[sorted({index for _, column in rows.items() for index in _find_extremes(column)})]
        assert extremes is not None
        return np.union1d(np.random.default_rng(0).choice(len(self), length, replace=False), extremes.index.astype(int))

    def iter_row_ranges(self, max_length: int) -> Iterator[range]:
        """Partition the rows into ranges of several whole files, or of a part of one."""
        start = 0
        while start < len(self):
            end = self._starts[np.searchsorted(self._starts, start + max_length, "right") - 1]
            if start not in self._starts or end <= start:
                end = min(start + max_length, self._starts[np.searchsorted(self._starts, start, "right")])
            yield range(start, start := int(end))

    def read(self, rows: range | Array, names: Collection[str]) -> pd.DataFrame:
        """Return the columns `names` at the sorted indexes `rows`."""
        indexes = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        stored_names = [self._stored_names[name] for name in names]
        by_file = np.split(indexes, np.searchsorted(indexes, self._starts[1:-1]))
        parts = [
            self._read_file(i, part - self._starts[i], stored_names) for i, part in enumerate(by_file) if len(part)
        ]
        frame = pd.concat([self._template[stored_names], *parts], ignore_index=True)[stored_names].infer_objects()
        frame = frame.astype(dict.fromkeys(self._categorical.intersection(stored_names), "category"))
        return frame.set_axis(list(names), axis=1)

    def _read_file(self, index: int, rows: Array, stored_names: list[str]) -> pd.DataFrame:
        keys = {name.lower() for name in stored_names}
        with _open_file(self._files[index]) as reader:
            columns = [name for name in reader.schema_arrow.names if name.lower() in keys]
            batches = []
            end = 0
            for group in range(reader.num_row_groups):
                start = end
                end += reader.metadata.row_group(group).num_rows
                if not columns or end <= rows[0] or start > rows[-1]:
                    continue
                for batch in reader.iter_batches(row_groups=[group], columns=columns):
                    first, last = np.searchsorted(rows, [start, start + len(batch)])
                    batches.append(batch if last - first == len(batch) else batch.take(rows[first:last] - start))
                    start += len(batch)
            table = pa.Table.from_batches(batches) if columns else pa.table({})
            table = table.replace_schema_metadata(reader.schema_arrow.metadata)
        return self._convert_table(table, index, len(rows))

    def _convert_table(self, table: pa.Table, index: int, row_count: int = 0) -> pd.DataFrame:
        """Convert rows of the file at `index` by its Arrow and pandas metadata. A stored index becomes a column."""
        if metadata := table.schema.pandas_metadata:
            metadata |= {"index_columns": [], "column_indexes": []}
            metadata["columns"] = [column | {"name": column.get("field_name")} for column in metadata["columns"]]
            table = table.replace_schema_metadata({"pandas": json.dumps(metadata)})
        # float64 would merge integer codes above 2**53 in a column that has nulls.
        frame = table.to_pandas(date_as_object=False, types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        frame = frame.reindex(range(row_count))
        for field in table.schema:
            if pa.types.is_decimal(field.type):
                frame[field.name] = table[field.name].cast(pa.float64()).to_numpy()
            elif pa.types.is_nested(field.type):
                frame[field.name] = frame[field.name].map(str, na_action="ignore").astype(str)
        for key, value in self._partitions[index].items():
            if key not in frame:
                frame[key] = pd.Series(value, frame.index, str)
        if len({name.lower() for name in frame}) < frame.shape[1]:
            return frame
        return frame.rename(columns=lambda name: self._names_by_lower_case.setdefault(name.lower(), name))


def _open_file(path: Path) -> pq.ParquetFile:
    path.stat()  # Raises an error that has the file's name.
    try:
        return pq.ParquetFile(path)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path.name} is not a valid Parquet file ({error})") from None


def _find_extremes(column: pd.Series) -> list[int]:
    values = column.dropna()
    values = values.astype(str) if values.dtype in ("category", object) else values
    return [(values == extreme).idxmax() for extreme in (values.min(), values.max())] if len(values) else []


def _parse_partitions(relative_path: Path) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in relative_path.parent.parts if "=" in part)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}


def _list_files(directory: Path) -> list[Path]:
    """Return the Parquet files in natural order, except writers' metadata and temporary files (`.*` and `_*`)."""
    files = [file for file in directory.rglob("*") if file.suffix.lower() in PARQUET_SUFFIXES and file.is_file()]
    files = [file for file in files if not any(map(_HIDDEN_NAME.fullmatch, file.relative_to(directory).parts))]
    if not files:
        raise ValueError("it is a directory, and holds no Parquet files")
    if (directory / "_delta_log").is_dir():
        raise ValueError("it is a Delta table, whose files include deleted rows. Export it as plain Parquet")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
