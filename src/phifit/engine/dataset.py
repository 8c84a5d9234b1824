"""Datasets: the named arrays that a program is evaluated on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Final, NamedTuple, Self

import numpy as np

from phifit.graph.node import Array, Shape

_MAX_VALUES_IN_MEMORY = 1 << 25


def get_max_rows_in_memory(width: int) -> int:
    """Return the maximum row count held in memory for rows of `width` float64 values (256 MiB)."""
    return max(1, _MAX_VALUES_IN_MEMORY // width)


def sample_indexes(row_count: int, size: int, rng: np.random.Generator) -> Array:
    """Return `size` distinct random row indexes in ascending order."""
    return np.sort(rng.choice(row_count, size, replace=False))


class RowTotals(NamedTuple):
    row_count: int
    weight: float
    observation_count: float  # the sum of the frequencies


class Dataset(ABC):
    """Immutable named float arrays with a common row axis, in memory or out-of-core."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def shapes(self) -> Mapping[str, Shape]:
        """The shape of one row of each array."""

    @property
    @abstractmethod
    def totals(self) -> RowTotals: ...

    @abstractmethod
    def select_rows(self, indices: Array) -> InMemoryDataset:
        """Return the rows at `indices` as an in-memory dataset."""

    @abstractmethod
    def drop_rows(self, indices: Array) -> Self:
        """Return all rows except those at `indices`."""

    @abstractmethod
    def load_rows(self, max_rows: int, rng: np.random.Generator) -> InMemoryDataset:
        """Return all rows if they are already in memory, and otherwise a sample of at most `max_rows`."""

    @abstractmethod
    def map_chunks(self, function: Callable[[InMemoryDataset], InMemoryDataset]) -> Self:
        """Apply `function` to each chunk. It must process rows independently."""

    @abstractmethod
    def reduce[Result](
        self, function: Callable[[InMemoryDataset, int], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """Call `function(chunk, first_row_index)` where each chunk is stored, and `merge` the results in order."""

    @cached_property
    def cache(self) -> dict[str, Any]:
        """Results derived from the rows, cached to avoid another pass over them."""
        return {}

    @property
    def width(self) -> int:
        """The number of values per row, summed over all arrays."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def max_rows_in_memory(self) -> int:
        return get_max_rows_in_memory(self.width)

    @property
    def total_weight(self) -> float:
        return self.totals.weight if "weight" in self.shapes else float(len(self))

    @property
    def observation_count(self) -> float:
        """The number of rows, weighted by their frequencies."""
        return self.totals.observation_count if "frequency" in self.shapes else float(len(self))

    @property
    def observations_per_weight(self) -> float:
        """The number of observations per unit of sample weight."""
        return self.observation_count / self.total_weight

    def sample_rows(self, count: int, rng: np.random.Generator) -> InMemoryDataset:
        """Return at most `count` rows in memory, sampled without replacement and in their original order."""
        if len(self) <= count:
            return self.load_rows(count, rng)
        return self.select_rows(sample_indexes(len(self), count, rng))

    def split_holdout(self, indices: Array) -> tuple[Self, InMemoryDataset]:
        """Return the remaining rows and the held-out rows at the sorted `indices`."""
        return self.drop_rows(indices), self.select_rows(indices)


class InMemoryDataset(Dataset):
    """An in-memory dataset. The optional `index` selects rows without copying them."""

    def __init__(self, arrays: Mapping[str, Array], index: Array | None = None) -> None:
        self.arrays: Final = arrays
        self.index: Final = index
        self._row_count = len(next(iter(arrays.values()), ()) if index is None else index)

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name] if self.index is None else self.arrays[name][self.index]

    def __sizeof__(self) -> int:
        """Return the size in bytes, which Dask's workers use for memory management."""
        return sum(array.nbytes for array in self.arrays.values())

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        return {name: array.shape[1:] for name, array in self.arrays.items()}

    @property
    def weights(self) -> Array:
        return self["weight"] if "weight" in self.arrays else np.ones(len(self))

    @property
    def frequencies(self) -> Array:
        return self["frequency"] if "frequency" in self.arrays else np.ones(len(self))

    @property
    def precisions(self) -> Array:
        """The weight of each of the observations that a row represents."""
        return self.weights / self.frequencies

    @property
    def exposures(self) -> Array:
        return self["exposure"] if "exposure" in self.arrays else np.ones(len(self))

    @cached_property
    def totals(self) -> RowTotals:
        sums = [float(self[name].sum() if name in self.arrays else len(self)) for name in ("weight", "frequency")]
        return RowTotals(len(self), *sums)

    def select_rows(self, indices: Array) -> InMemoryDataset:
        return InMemoryDataset(self.arrays, np.array(indices if self.index is None else self.index[indices], np.int64))

    def drop_rows(self, indices: Array) -> InMemoryDataset:
        return self.select_rows(np.delete(np.arange(len(self)), indices))

    def load_rows(self, max_rows: int, rng: np.random.Generator) -> InMemoryDataset:
        return self

    def map_chunks(self, function: Callable[[InMemoryDataset], InMemoryDataset]) -> InMemoryDataset:
        return function(self)

    def reduce[Result](
        self, function: Callable[[InMemoryDataset, int], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        return function(self, 0)

    def materialize(self) -> InMemoryDataset:
        """Return a dataset without an `index`, whose arrays hold only the selected rows."""
        return InMemoryDataset({name: self[name] for name in self.arrays})

    def scale_weights(self, factors: Array | None) -> InMemoryDataset:
        """Multiply the weights by `factors`, one per row of the underlying arrays, and drop rows of zero weight."""
        if factors is None:
            return self
        weights = factors * self.arrays["weight"] if "weight" in self.arrays else factors
        return InMemoryDataset({**self.arrays, "weight": weights}, None if weights.all() else np.flatnonzero(weights))

    def iter_chunks(self, length: int) -> Iterator[InMemoryDataset]:
        for start in range(0, len(self), length):
            row_slice = slice(start, start + length)
            if self.index is None:
                yield InMemoryDataset({name: array[row_slice] for name, array in self.arrays.items()})
            else:
                yield InMemoryDataset(self.arrays, self.index[row_slice])


def concatenate_rows(*parts: InMemoryDataset) -> InMemoryDataset:
    return InMemoryDataset({name: np.concatenate([part[name] for part in parts]) for name in parts[0].arrays})
