"""A dataset in chunks. Row indices are global, so a sample is the same as for the in-memory dataset."""

from collections.abc import Callable, Mapping
from functools import cached_property
from operator import attrgetter

import numpy as np

from phifit.engine.chunked.source import ChunkSource
from phifit.engine.dataset import Dataset, InMemoryDataset, RowTotals, concatenate_rows
from phifit.graph.node import Array, Shape


class ChunkedDataset(Dataset):
    """Each chunk of `source` is an `InMemoryDataset`. Passing their `lengths` saves one pass over them."""

    def __init__(self, source: ChunkSource, lengths: Array | None = None) -> None:
        self.source = source
        self.lengths = np.array([totals.row_count for totals in self._chunk_totals]) if lengths is None else lengths
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return int(self.lengths.sum())

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        return dict(self.source.select([0]).map(attrgetter("shapes")).collect()[0])

    @cached_property
    def _chunk_totals(self) -> list[RowTotals]:
        return self.source.map(attrgetter("totals")).collect()

    @property
    def totals(self) -> RowTotals:
        rows, weights, observations = zip(*self._chunk_totals, strict=True)
        return RowTotals(sum(rows), sum(weights), sum(observations))

    def select_rows(self, indices: Array) -> InMemoryDataset:
        """Load the rows at `indices`, which must be sorted."""
        indices_by_chunk = {
            index: local_indices
            for index, local_indices in enumerate(self._split_indices(indices))
            if len(local_indices)
        }
        return concatenate_rows(
            *self.source.select(indices_by_chunk).map(_copy_rows, indices_by_chunk.values()).collect()
        )

    def drop_rows(self, indices: Array) -> ChunkedDataset:
        dropped = self._split_indices(indices)
        return ChunkedDataset(
            self.source.map(InMemoryDataset.drop_rows, dropped),
            self.lengths - [len(local_indices) for local_indices in dropped],
        )

    def load_rows(self, max_rows: int, rng: np.random.Generator) -> InMemoryDataset:
        return (
            self.sample_rows(max_rows, rng)
            if len(self) > max_rows
            else concatenate_rows(*self.source.map(InMemoryDataset.materialize).collect())
        )

    def map_chunks(self, function: Callable[[InMemoryDataset], InMemoryDataset]) -> ChunkedDataset:
        return ChunkedDataset(self.source.select(self._nonempty_chunks).map(function))

    def reduce[Result](
        self, function: Callable[[InMemoryDataset, int], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        result: Result = (
            self.source.select(self._nonempty_chunks).map(function, self.starts[self._nonempty_chunks]).reduce(merge)
        )
        return result

    @property
    def _nonempty_chunks(self) -> Array:
        return np.flatnonzero(self.lengths)

    def _split_indices(self, indices: Array) -> list[Array]:
        parts = np.split(indices, np.searchsorted(indices, self.starts[1:]))
        return [part - start for part, start in zip(parts, self.starts, strict=True)]


def _copy_rows(rows: InMemoryDataset, indices: Array) -> InMemoryDataset:
    return rows.select_rows(indices).materialize()
