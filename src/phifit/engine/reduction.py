"""Map-reduce of a graph over a dataset: in one call if it is in memory, and otherwise where each chunk is stored."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial, reduce
from typing import Any

import numpy as np

from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.pool import ProgramPool
from phifit.engine.program import Executor, compile_program
from phifit.engine.threads import ThreadPool
from phifit.graph.node import Array, Node
from phifit.graph.traversal import sort_topologically


class Reduction:
    """A thread-safe and picklable program for any dataset. Each process compiles it on first use."""

    def __init__(self, outputs: Sequence[Node], executor: Executor, dtype: str, row_count: int) -> None:
        self._outputs = outputs
        self._settings = (executor, dtype, row_count)
        self._programs = ProgramPool(partial(compile_program, outputs, *self._settings))

    def __call__(self, parameters: Mapping[str, Array], rows: Dataset, thread_pool: ThreadPool) -> list[Array]:
        """Return the outputs, as a `Program` does."""
        if isinstance(rows, InMemoryDataset):
            return self._programs.run(parameters, rows, thread_pool)
        merge = partial(_merge_outputs, [output.is_per_row for output in self._outputs])
        outputs: list[Array] = self.map_reduce(parameters, rows, thread_pool, len(rows), _pack_outputs, merge)
        return outputs

    def map_reduce(
        self,
        parameters: Mapping[str, Array],
        rows: Dataset,
        thread_pool: ThreadPool,
        block_size: int,
        transform: Callable[..., Any],
        merge: Callable[[Any, Any], Any],
    ) -> Any:
        """Apply `transform(*outputs)` to each block of `block_size` rows, and reduce the results with `merge`."""
        chunk_pool = (
            thread_pool if isinstance(rows, InMemoryDataset) else ThreadPool()
        )  # out-of-core chunks already run in parallel
        return rows.reduce(partial(self._fold_chunk, parameters, chunk_pool, block_size, transform, merge), merge)

    def _fold_chunk(
        self,
        parameters: Mapping[str, Array],
        thread_pool: ThreadPool,
        block_size: int,
        transform: Callable[..., Any],
        merge: Callable[[Any, Any], Any],
        chunk: InMemoryDataset,
        _start: int,
    ) -> Any:
        blocks = chunk.iter_chunks(block_size) if block_size < len(chunk) else [chunk]
        with np.errstate(all="ignore"):
            return reduce(merge, (transform(*self._programs.run(parameters, block, thread_pool)) for block in blocks))

    @cached_property
    def _pickled(self) -> bytes:
        # With the nodes in topological order, a deep graph is pickled without deep recursion.
        return pickle.dumps((sort_topologically(self._outputs), self._outputs, *self._settings))

    def __reduce__(self) -> tuple[Callable[[bytes], Reduction], tuple[bytes]]:
        return _unpickle_reduction, (self._pickled,)


@lru_cache(maxsize=8)
def _unpickle_reduction(pickled: bytes) -> Reduction:
    """Cached, so that a worker compiles each of a fit's graphs once rather than in every iteration."""
    return Reduction(*pickle.loads(pickled)[1:])


def _pack_outputs(*outputs: Array) -> list[Array]:
    return list(outputs)


def _merge_outputs(has_rows: Sequence[bool], first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    """Concatenate the outputs that have a row axis, and add the others."""
    pairs = zip(has_rows, first, second, strict=True)
    with np.errstate(all="ignore"):
        return [np.concatenate([a, b]) if is_per_row else a + b for is_per_row, a, b in pairs]
