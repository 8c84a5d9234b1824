"""Checks that the rows of a Dask collection X pair up, by position, with those of y and the other arguments.

Dask optimizes each collection separately, so a step that orders rows at random may run once for X and again for y.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import has_rows, is_dask, is_pandas
from phifit.data.lazy_pandas import pd
from phifit.engine.chunked.source import ChunkSource
from phifit.graph.node import Array

_SHUFFLE = re.compile(r"(disk|task|simple|p2p)shuffle|shuffle[-_](p2p|transfer)|hash-?join")  # in the names of tasks
_MODULUS = 1 << 64
_SAMPLED_LABELS = 64  # more would detect rarer duplicates, and enlarge each partition's summary
_HASHED_COLUMNS = 32  # enough to tell rows apart without hashing whole images


@dataclass(frozen=True)
class RowSummary:
    """The length of consecutive rows, and checksums of their index if they have one.

    `label_sum` ignores the order of the labels and `ordered_sum` does not. `smallest_hashes` is a sample of the labels
    that has all copies of each.
    """

    length: int
    label_sum: int | None = None
    ordered_sum: int = 0
    smallest_hashes: tuple[int, ...] = ()

    def __add__(self, other: RowSummary) -> RowSummary:
        if self.label_sum is None or other.label_sum is None:
            return RowSummary(self.length + other.length)
        return RowSummary(
            self.length + other.length,
            (self.label_sum + other.label_sum) % _MODULUS,
            (self.ordered_sum + other.ordered_sum + self.length * other.label_sum) % _MODULUS,
            tuple(sorted(self.smallest_hashes + other.smallest_hashes)[:_SAMPLED_LABELS]),
        )

    @property
    def has_duplicate_labels(self) -> bool:
        return len(set(self.smallest_hashes)) < len(self.smallest_hashes)


def summarize_rows(values: Any) -> RowSummary:
    if not is_pandas(values):
        return RowSummary(len(values))
    hashes = pd.util.hash_pandas_object(values.index, categorize=False).to_numpy()
    ordered_sum = hashes @ np.arange(len(hashes), dtype=np.uint64)
    smallest_hashes = tuple(np.sort(hashes)[:_SAMPLED_LABELS].tolist())
    return RowSummary(len(hashes), int(hashes.sum()), int(ordered_sum), smallest_hashes)


def require_shared_shuffles(task_keys: Mapping[str, Iterable[Any]]) -> None:
    """Raise ValueError if an argument depends on other shuffle tasks than X does.

    `task_keys` has the task keys of each argument. Arrays have no index, so only task names reveal their shuffles.
    """
    shuffles = {}
    for name, keys in task_keys.items():
        task_names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
        shuffles[name] = set(filter(_SHUFFLE.search, task_names))
        if shuffles[name] != shuffles["X"]:
            raise _build_error(name, "a merge, sort or shuffle may order them differently in each computation")


def require_matching_indexes(arguments: Mapping[str, Any], summaries: Mapping[str, Sequence[RowSummary]]) -> None:
    """Raise ValueError if the indexes of `arguments` show, or cannot rule out, a different row order from that of X.

    Indexes with different labels say nothing about the order, so such rows pair by position, as they do in memory.
    """
    X = arguments["X"]
    x_index = reduce(add, summaries["X"])
    for name, values in arguments.items():
        index = reduce(add, summaries[name])
        if x_index.label_sum is None or index.label_sum is None:
            continue
        if index.label_sum == x_index.label_sum and index != x_index:
            raise _build_error(name, "their indexes have the same labels in different orders")
        is_verified = index == x_index and not index.has_duplicate_labels
        was_partitioned = is_dask(values) or index.has_duplicate_labels
        if was_partitioned and not is_verified and not _has_same_row_order(X, values):
            reason = "they were merged, sorted, shuffled or persisted separately, and no unique index pairs them"
            raise _build_error(name, reason)


def _has_same_row_order(X: Any, values: Any) -> bool:
    """Return whether the frame `X` and the frame or series `values` went through the same reordering steps."""
    x_steps = _find_reordering_steps(X)
    if is_dask(values):
        return x_steps.keys() == _find_reordering_steps(values).keys()
    columns = set(pd.DataFrame(values).columns)
    return all(columns <= step_columns for step_columns in x_steps.values())


def _find_reordering_steps(frame: Any) -> dict[str, set[Any]]:
    """Return the columns, by step name, of each merge, sort, shuffle and persisted frame (which may hide one)."""
    # Imported here because Dask's arrays work without the dependencies of its frames.
    from dask.dataframe.dask_expr._merge import Merge
    from dask.dataframe.dask_expr._shuffle import BaseSetIndexSortValues, ShuffleBase
    from dask.dataframe.dask_expr.io import FromGraph

    steps = frame.expr.find_operations((Merge, BaseSetIndexSortValues, ShuffleBase, FromGraph))
    return {step._name: set(step.columns) for step in steps}


def require_repeatable_pairs(chunk: ChunkSource, names: Sequence[str]) -> None:
    """Compute `chunk` twice, and raise ValueError unless the rows of all arguments, `names`, are permuted alike."""
    (first,), (second,) = (chunk.map(_hash_pairs).collect() for _ in range(2))
    for name, first_hash, second_hash in zip(names[1:], first, second, strict=True):
        if first_hash != second_hash:
            raise _build_error(name, "computing them twice gave different pairs, as a step with no seed does")


def _hash_pairs(chunk: tuple[Any, ...]) -> list[int | None]:
    """Return, for each argument after X, an order-independent checksum of its pairs with the rows of X."""
    x_hashes = _hash_rows(chunk[0])
    return [int(x_hashes @ _hash_rows(values)) if has_rows(values) else None for values in chunk[1:]]


def _hash_rows(values: Any) -> Array:
    if not is_pandas(values):
        matrix = np.asarray(values).reshape(len(values), -1)
        values = pd.DataFrame(matrix[:, :: 1 + matrix.shape[1] // _HASHED_COLUMNS])
    hashes: Array = pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()
    return hashes


def _build_error(name: str, reason: str) -> ValueError:
    return ValueError(
        f"The rows of X and {name} may not match: {reason}. "
        "Pass both as columns of one Dask frame, or persist that frame before you take them from it."
    )
