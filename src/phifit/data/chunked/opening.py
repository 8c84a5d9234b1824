"""Opening of large memory-mapped arrays and Dask collections as chunks of X and of the per-row arguments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import (
    ChunkedInput,
    as_sliceable,
    get_chunk_length,
    has_rows,
    is_dask,
    take_rows,
)
from phifit.engine.chunked.source import LocalSource


def open_chunked(X: Any, other_arguments: dict[str, Any], n_jobs: int | None) -> ChunkedInput:
    """Return `X` and `other_arguments` in aligned chunks. Each of the latter is per-row, a scalar or None."""
    if isinstance(X, ChunkedInput):
        return X
    if is_dask(X):
        from phifit.data.chunked.dask_collections import open_collections  # Dask is optional

        return open_collections(X, other_arguments)
    arguments = [X, *(as_sliceable(values, name, len(X)) for name, values in other_arguments.items())]
    length = get_chunk_length(math.prod(X.shape[1:]))
    starts = np.arange(0, len(X), length)
    loaders = [partial(_slice_arguments, arguments, slice(start, start + length)) for start in starts]
    return ChunkedInput(LocalSource(loaders, n_jobs), np.minimum(length, len(X) - starts))


def _slice_arguments(arguments: Sequence[Any], row_slice: slice) -> tuple[Any, ...]:
    return tuple(take_rows(values, row_slice) if has_rows(values) else values for values in arguments)
