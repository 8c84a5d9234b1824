"""Evaluation of a compiled graph over fixed-size tiles of rows."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from phifit.engine.cost import estimate_row_footprint
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.device.runtime import DeviceArray, use_device, wait_until_ready
from phifit.engine.device.signature import GraphSignature, compile_cached
from phifit.engine.device.tile import TileEvaluator
from phifit.engine.device.uploads import gather, round_up_to_power_of_two, split_with_padding, upload_arrays
from phifit.engine.threads import ThreadPool
from phifit.graph.node import Array, Node
from phifit.graph.products import SPARSE_GRAM
from phifit.graph.traversal import sort_topologically

_MAX_TILE_BYTES = 1 << 30  # a tile's intermediate values: trades device memory against dispatch overhead
_MAX_DOWNLOAD_BYTES = 1 << 24  # a tile's outputs, which are copied to the host


def _choose_tile_size(signature: GraphSignature, row_count: int) -> int:
    """Return the rows per tile: a power of two, so that similar row counts share a compilation."""
    order = sort_topologically(signature.outputs)
    itemsize = np.dtype(signature.dtype).itemsize
    values_per_row = estimate_row_footprint(order) + sum(
        node.inputs[0].size ** 2 for node in order if node.op is SPARSE_GRAM
    )
    max_rows = (
        min(_MAX_TILE_BYTES // values_per_row, _MAX_DOWNLOAD_BYTES // estimate_row_footprint(signature.outputs))
        // itemsize
    )
    return round_up_to_power_of_two(max(1, min(row_count, max_rows // 2)))


class DeviceProgram:
    def __init__(self, outputs: Sequence[Node], dtype: str, row_count: int) -> None:
        self._signature = GraphSignature(outputs, dtype)
        self._tile_size = _choose_tile_size(self._signature, row_count)
        self._tile_indices: WeakKeyDictionary[InMemoryDataset, list[DeviceArray]] = WeakKeyDictionary()
        with use_device():
            self._constants = self._signature.upload_constants()

    def __call__(self, parameters: Mapping[str, Array], rows: InMemoryDataset, thread_pool: ThreadPool) -> list[Array]:
        signature = self._signature
        row_count = len(rows)
        tile_size = self._tile_size
        row_outputs = {
            i: np.empty((row_count, *x.shape), signature.dtype) for i, x in enumerate(signature.outputs) if x.is_per_row
        }
        with use_device():
            accumulate_tile = compile_cached(_accumulate_tile, signature)
            arrays = upload_arrays(rows, signature.columns)
            device_parameters = jax.device_put(
                {name: np.asarray(parameters[name], signature.dtype) for name in signature.parameters}
            )
            results = [None if node.is_per_row else jnp.zeros(node.shape) for node in signature.outputs]
            for start, indices in zip(range(0, row_count, tile_size), self._upload_tile_indices(rows), strict=True):
                sums = [None if i in row_outputs else result for i, result in enumerate(results)]
                inputs = device_parameters | gather(arrays, indices)
                results = accumulate_tile(self._constants, inputs, indices, row_count - start, sums)
                wait_until_ready(sums)  # one queued tile keeps the device busy and Ctrl-C responsive
                for i, row_output in row_outputs.items():
                    row_output[start : start + tile_size] = np.asarray(results[i])[: row_count - start]
            return [np.asarray(row_outputs.get(i, result)) for i, result in enumerate(results)]

    def _upload_tile_indices(self, rows: InMemoryDataset) -> list[DeviceArray]:
        if rows not in self._tile_indices:
            index = np.arange(len(rows)) if rows.index is None else rows.index
            self._tile_indices[rows] = jax.device_put(list(split_with_padding(index, self._tile_size)))
        return self._tile_indices[rows]


def _accumulate_tile(
    signature: GraphSignature,
    constants: Sequence[DeviceArray],
    inputs: Mapping[str, DeviceArray],
    indices: DeviceArray,
    row_count: DeviceArray,
    sums: Sequence[DeviceArray | None],
) -> list[DeviceArray]:
    """Return the tile's rows of each per-row output, and the updated float64 partial sum of each other output."""
    values = TileEvaluator(signature, constants, inputs, jnp.arange(len(indices)) < row_count).evaluate(
        signature.outputs
    )
    return [
        value if partial_sum is None else partial_sum + value for value, partial_sum in zip(values, sums, strict=True)
    ]
