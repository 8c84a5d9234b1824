"""Dask arrays and frames as chunked input. Every per-row argument is split at the same rows as X."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import numpy as np
from dask import config
from dask.core import flatten
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef

from phifit.data.chunked.alignment import (
    RowSummary,
    require_matching_indexes,
    require_repeatable_pairs,
    require_shared_shuffles,
    summarize_rows,
)
from phifit.data.chunked.chunks import (
    ChunkedInput,
    as_sliceable,
    concatenate_chunks,
    has_rows,
    is_dask,
    is_dask_array,
    take_rows,
)
from phifit.data.inputs import require_length
from phifit.engine.chunked.dask_source import DaskSource, upload_values
from phifit.graph.node import Array

_MAX_UPLOAD_CELLS = 1 << 18  # per message: more would reach the size at which Dask warns of a large graph


def open_collections(X: Any, other_arguments: dict[str, Any]) -> ChunkedInput:
    arguments = {"X": X, **other_arguments}
    collections = {name: values for name, values in arguments.items() if is_dask(values) and values.ndim}
    graph, blocks = _build_block_graph(collections)
    per_row_names = [name for name, values in arguments.items() if has_rows(values)]
    require_shared_shuffles({name: _cull_graph(graph, blocks.get(name, [])) for name in per_row_names})
    annotations = _collect_annotations(collections)
    summaries = _summarize_blocks(collections, blocks, graph, annotations)

    lengths = _get_lengths(summaries["X"])
    if not (row_count := int(lengths.sum())):
        raise ValueError("X is empty. It needs at least one row.")
    for name in arguments:
        if name in collections:
            require_length(int(_get_lengths(summaries[name]).sum()), name, row_count)
            continue
        arguments[name] = as_sliceable(arguments[name], name, row_count)
        if name in per_row_names:
            parts = _split_rows(arguments[name])
            blocks[name] = upload_values(parts)
            summaries[name] = [summarize_rows(part) for part in parts]
    require_matching_indexes({name: arguments[name] for name in per_row_names}, summaries)

    lengths = lengths[lengths > 0]
    spans = [(end - length, end) for end, length in zip(np.cumsum(lengths).tolist(), lengths.tolist(), strict=True)]
    columns = [
        _realign_blocks(name, blocks[name], _get_lengths(summaries[name]), spans)
        if name in per_row_names
        else [DataNode(None, values)] * len(spans)
        for name, values in arguments.items()
    ]
    source = DaskSource(
        graph,
        [Task(None, _make_tuple, *chunk_arguments) for chunk_arguments in zip(*columns, strict=True)],
        annotations,
    )
    if len(per_row_names) > 1 and not _are_optimized_together([arguments[name] for name in per_row_names]):
        require_repeatable_pairs(source.select([int(lengths.argmax())]), list(arguments))
    return ChunkedInput(source, lengths)


def merge_column_blocks(X: Any) -> Any:
    """Return a Dask array rechunked so that each row lies in one block. A frame is returned unchanged."""
    return X.rechunk(dict.fromkeys(range(1, X.ndim), -1)) if is_dask_array(X) else X


def _are_optimized_together(arguments: Sequence[Any]) -> bool:
    are_frames = all(is_dask(values) and not is_dask_array(values) for values in arguments)
    return are_frames and len({frame.npartitions for frame in arguments}) == 1


def _build_block_graph(collections: dict[str, Any]) -> tuple[dict[Any, Any], dict[str, list[Any]]]:
    """Return a task graph, and references to each collection's blocks or partitions in it.

    Frames are optimized together, so that a file is read once and rows that were shuffled together stay aligned.
    """
    graph = dict[Any, Any]()
    blocks = dict[str, list[Any]]()

    def add_collection(collection: Any) -> list[Any]:
        graph.update(collection.__dask_graph__())
        return [TaskRef(key) for key in flatten(collection.__dask_keys__())]

    frames = {name: values for name, values in collections.items() if not is_dask_array(values)}
    if _are_optimized_together(list(frames.values())):
        first, *rest = frames.values()
        options = {"meta": (None, object), "enforce_metadata": False, "transform_divisions": False}
        with config.set({"optimization.tune.active": False}):  # it would merge each frame's partitions differently
            tuples = add_collection(
                first.map_partitions(_make_tuple, *rest, align_dataframes=False, **options).optimize()
            )
        blocks = {name: [Task(None, getitem, partition, i) for partition in tuples] for i, name in enumerate(frames)}
    return graph, blocks | {
        name: add_collection(merge_column_blocks(values)) for name, values in collections.items() if name not in blocks
    }


def _collect_annotations(collections: dict[str, Any]) -> list[tuple[frozenset[Any], dict[str, Any]]]:
    """Return the keys and annotations of each annotated layer. Dask keeps none for frames."""
    graphs = [values.__dask_graph__() for values in collections.values() if is_dask_array(values)]
    layers = {name: layer for graph in graphs for name, layer in graph.layers.items()}
    return [(frozenset(layer), layer.annotations) for layer in layers.values() if layer.annotations]


def _cull_graph(graph: dict[Any, Any], blocks: list[Any]) -> Any:
    return cull(graph, list(Task(None, _make_tuple, *blocks).dependencies))[0] if blocks else {}


def _summarize_blocks(
    collections: dict[str, Any], blocks: dict[str, list[Any]], graph: dict[Any, Any], annotations: Sequence[Any]
) -> dict[str, list[RowSummary]]:
    """Return a summary of each block. Those whose length is not in Dask's metadata are computed in one pass."""
    known = {
        name: [RowSummary(length) for length in values.chunks[0]]
        for name, values in collections.items()
        if is_dask_array(values) and not math.isnan(values.shape[0])
    }
    unknown = [block for name in collections if name not in known for block in blocks[name]]
    summaries = iter(DaskSource(graph, unknown, annotations).map(summarize_rows).collect() if unknown else ())
    return {name: known.get(name) or [next(summaries) for _ in blocks[name]] for name in collections}


def _get_lengths(summaries: Sequence[RowSummary]) -> Array:
    return np.array([summary.length for summary in summaries])


def _split_rows(values: Any) -> list[Any]:
    length = max(1, _MAX_UPLOAD_CELLS // max(1, math.prod(values.shape[1:])))
    return [take_rows(values, slice(start, start + length)) for start in range(0, len(values), length)]


def _realign_blocks(name: str, blocks: Sequence[Any], lengths: Array, spans: Sequence[tuple[int, int]]) -> list[Any]:
    """Return a task for each of the row `spans`, which slices and concatenates the `blocks` that overlap it."""
    ends = np.cumsum(lengths)
    chunk_tasks = []
    starts = (ends - lengths).tolist()
    for start, stop in spans:
        overlapping = range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1)
        rows = {i: slice(max(0, start - starts[i]), stop - starts[i]) for i in overlapping}
        parts = [Task(None, _slice_block, name, blocks[i], int(lengths[i]), rows[i]) for i in rows]
        chunk_tasks.append(parts[0] if len(parts) == 1 else Task(None, concatenate_chunks, *parts))
    return chunk_tasks


def _slice_block(name: str, block: Any, expected_length: int, rows: slice) -> Any:
    if len(block) != expected_length:
        raise ValueError(
            f"A chunk of {name} has {len(block):,} rows where {expected_length:,} were expected. Seed any random "
            "step in its computation, or persist it; for an array, call compute_chunk_sizes after a filter."
        )
    return take_rows(block, rows)


def _make_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts
