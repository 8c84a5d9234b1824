"""Chunked input, and row operations that work on NumPy arrays, pandas objects and Dask collections."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from phifit.data.inputs import require_length
from phifit.engine.chunked.source import ChunkSource
from phifit.engine.dataset import get_max_rows_in_memory
from phifit.graph.node import Array


@dataclass(frozen=True)
class ChunkedInput:
    """Input in chunks of `lengths` rows. Each chunk is a tuple of arguments, X first, as arrays or pandas objects."""

    source: ChunkSource
    lengths: Array

    def __len__(self) -> int:
        return int(self.lengths.sum())

    @property
    def starts(self) -> list[int]:
        return list((np.cumsum(self.lengths) - self.lengths).tolist())


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__") and hasattr(X, "npartitions")


def is_dask_array(X: Any) -> bool:
    return is_dask(X) and hasattr(type(X), "chunks")


def is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc")


def is_chunked(X: Any) -> bool:
    """Return whether `X` is read out of core. A small memory-mapped array, such as joblib passes, is not."""
    return (
        is_dask(X) or isinstance(X, ChunkedInput) or (isinstance(X, np.memmap) and X.size > get_max_rows_in_memory(1))
    )


def get_chunk_length(width: int) -> int:
    """Return the rows per chunk for rows of `width` values, such that several chunks fit in memory."""
    return max(1, get_max_rows_in_memory(width) // 8)


def as_sliceable(values: Any, name: str, row_count: int) -> Any:
    """Return `values` as an array or pandas object of `row_count` rows. A scalar or None is returned unchanged."""
    values = values.compute() if is_dask(values) else values
    if not has_rows(values):
        return values
    values = values if is_pandas(values) else np.asanyarray(values)
    require_length(len(values), name, row_count)
    return values


def has_rows(values: Any) -> bool:
    return values is not None and np.ndim(values) > 0


def take_rows(values: Any, indexes: Array | slice) -> Any:
    if is_pandas(values):
        return values.iloc[indexes]
    return np.asarray(values[indexes]) if isinstance(values, np.memmap) else values[indexes]


def concatenate_chunks(*parts: Any) -> Any:
    """Return `parts` concatenated by rows. A categorical column stays categorical, even if the categories differ."""
    if not is_pandas(parts[0]):
        return (np.ma if any(map(np.ma.is_masked, parts)) else np).concatenate(parts)
    concatenated = import_module("pandas").concat(parts)
    if concatenated.ndim == 1:
        return concatenated.astype("category") if parts[0].dtype == "category" else concatenated
    return concatenated.astype({name: "category" for name, dtype in parts[0].dtypes.items() if dtype == "category"})


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix a TypeError or ValueError with `location`, to which the row numbers in its message are relative."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"In {location}: {error}") from None


def prefix_chunk_errors(start: int) -> AbstractContextManager[None]:
    return prefix_errors(f"the chunk that begins at row {start:,}")
