"""Lazy sequences of chunks, each of which is computed on demand."""

import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from phifit.engine.chunked.temporary_file import SharedTemporaryFile, get_free_disk_bytes
from phifit.engine.threads import open_thread_pool


class ChunkSource(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Yield the chunks in order, with only a few in memory at a time."""

    @abstractmethod
    def map(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> ChunkSource:
        """Lazily replace each chunk by `function(chunk, ...)`, with one item from each iterable in `arguments`."""

    @abstractmethod
    def select(self, indices: Iterable[int]) -> ChunkSource: ...

    def collect(self) -> list[Any]:
        """Return all chunks as a list. They must fit in memory."""
        return list(self)

    def reduce(self, merge: Callable[[Any, Any], Any]) -> Any:
        """Combine the chunks with `merge`, in an order that depends only on their count, so sums are reproducible."""
        return reduce(merge, self)

    def persist(self, byte_count: int) -> ChunkSource:
        """Return the same chunks, cached if that avoids recomputation and there is space for `byte_count` bytes."""
        return self


@dataclass(frozen=True)
class LocalSource(ChunkSource):
    """Chunks computed in this process, one per thread."""

    loaders: Sequence[Callable[[], Any]]
    n_jobs: int | None = None
    is_expensive: bool = False  # whether computing a chunk is slower than reading it from a file

    def __len__(self) -> int:
        return len(self.loaders)

    def __iter__(self) -> Iterator[Any]:
        with open_thread_pool(self.n_jobs) as thread_pool, ThreadPoolExecutor(thread_pool.size, "phifit") as executor:
            pending: deque[Future[Any]] = deque()
            for load_chunk in self.loaders:
                pending.append(executor.submit(load_chunk))
                if len(pending) > thread_pool.size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def map(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> ChunkSource:
        loaders = [
            partial(_load_and_apply, function, *chunk_arguments)
            for chunk_arguments in zip(self.loaders, *arguments, strict=True)
        ]
        return replace(self, loaders=loaders)

    def select(self, indices: Iterable[int]) -> ChunkSource:
        return replace(self, loaders=[self.loaders[index] for index in indices])

    def persist(self, byte_count: int) -> ChunkSource:
        if not self.is_expensive or 3 * byte_count > get_free_disk_bytes():  # Adam's shuffle buckets also need space
            return self
        file = SharedTemporaryFile()
        loaders = []
        offset = 0
        for content in self.map(pickle.dumps):
            file.write(offset, content)
            loaders.append(partial(_read_chunk, file, offset, len(content)))
            offset += len(content)
        return LocalSource(loaders, self.n_jobs)


def _read_chunk(file: SharedTemporaryFile, offset: int, byte_count: int) -> Any:
    file.read(offset, content := bytearray(byte_count))
    return pickle.loads(content)


def _load_and_apply(function: Callable[..., Any], load_chunk: Callable[[], Any], *arguments: Any) -> Any:
    return function(load_chunk(), *arguments)
