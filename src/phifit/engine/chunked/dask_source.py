"""Chunks as Dask tasks, which run on a cluster's workers if a `Client` is open and otherwise on threads."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import call
from typing import Any

from dask import threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef

from phifit.engine.chunked.source import ChunkSource

_FAN_IN = 8  # results merged by one task of a tree reduction
_CHUNKS_PER_FETCH = 4  # chunks per scheduler call during iteration: trades memory against overhead
_MAX_PERSISTED_FRACTION = 0.3  # of the workers' memory; they begin to spill to disk at twice that
_MAX_LOCAL_PERSISTED_BYTES = 1 << 31


@dataclass(frozen=True)
class DaskSource(ChunkSource):
    """Each chunk is an expression over the keys of `graph`. All operations on a chunk are fused into one task.

    `annotations` pairs the keys of each annotated layer of the user's graph with its annotations, such as `retries`.
    """

    graph: Mapping[Any, Any]
    chunks: Sequence[Any]
    annotations: Sequence[tuple[frozenset[Any], dict[str, Any]]] = ()

    def __len__(self) -> int:
        return len(self.chunks)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _CHUNKS_PER_FETCH):
            yield from self.select(range(len(self))[start : start + _CHUNKS_PER_FETCH]).collect()

    def map(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> DaskSource:
        key = _create_key("function")  # a separate key is sent to each worker only once
        chunks = [
            Task(None, call, TaskRef(key), *chunk_arguments)
            for chunk_arguments in zip(self.chunks, *arguments, strict=True)
        ]
        return replace(self, graph={**self.graph, key: DataNode(key, function)}, chunks=chunks)

    def select(self, indices: Iterable[int]) -> DaskSource:
        return replace(self, chunks=[self.chunks[index] for index in indices])

    def collect(self) -> list[Any]:
        return list(_get_scheduler()(*self._build_annotated_graph()))

    def reduce(self, merge: Callable[[Any, Any], Any]) -> Any:
        if len(self) == 1:
            return self.collect()[0]
        graph, keys = self._build_graph()
        groups = (List(*map(TaskRef, keys[start : start + _FAN_IN])) for start in range(0, len(keys), _FAN_IN))
        chunks = [Task(None, partial(reduce, merge), group) for group in groups]
        return replace(self, graph=graph, chunks=chunks).reduce(merge)

    def persist(self, byte_count: int) -> DaskSource:
        """Persist the chunks if they fit in memory. Dask recomputes a chunk whose worker is lost."""
        if client := _get_client():
            limits = [worker["memory_limit"] for worker in client.scheduler_info(n_workers=-1)["workers"].values()]
            if byte_count > _MAX_PERSISTED_FRACTION * sum(limit or _MAX_LOCAL_PERSISTED_BYTES for limit in limits):
                return self
            return DaskSource({}, client.get(*self._build_annotated_graph(), sync=False))
        return (
            self
            if byte_count > _MAX_LOCAL_PERSISTED_BYTES
            else DaskSource({}, [DataNode(None, chunk) for chunk in self.collect()])
        )

    def _build_graph(self) -> tuple[dict[Any, Any], list[Any]]:
        """Return a culled task graph with one key per chunk, and those keys."""
        name = _create_key("chunk")
        tasks = {(name, i): Task((name, i), _identity, chunk) for i, chunk in enumerate(self.chunks)}
        return cull({**self.graph, **tasks}, list(tasks))[0], list(tasks)

    def _build_annotated_graph(self) -> tuple[Any, list[Any]]:
        graph, keys = self._build_graph()
        layers = {}
        for layer_keys, annotations in self.annotations:
            tasks = {key: graph.pop(key) for key in layer_keys & graph.keys()}
            layers[_create_key("layer")] = MaterializedLayer(tasks, annotations)
        layers[_create_key("layer")] = MaterializedLayer(graph)
        return HighLevelGraph(layers, {name: set() for name in layers}), keys


def upload_values(values: Sequence[Any]) -> list[Any]:
    """Return an expression for each of `values`. A cluster receives a value once, not in the graph of each pass.

    Data from `Client.scatter` is lost with its worker, whereas the scheduler reruns a task.
    """
    if client := _get_client():
        return [client.submit(_identity, value, pure=False) for value in values]
    return [DataNode(None, value) for value in values]


def _get_client() -> Any:
    return getattr(_get_scheduler(), "__self__", None)


def _get_scheduler() -> Any:
    return get_scheduler() or threaded.get


def _create_key(prefix: str) -> str:
    return f"phifit_{prefix}-{uuid.uuid4().hex}"


def _identity(chunk: Any) -> Any:
    return chunk
