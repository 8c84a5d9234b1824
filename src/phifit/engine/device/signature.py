"""The structure of a graph without its constants, so that one compilation serves all fits of the same shapes."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from phifit.engine.device.compilation import jit
from phifit.engine.device.runtime import DeviceArray
from phifit.graph.node import CONSTANT, INPUT, PARAMETER, Array, Node
from phifit.graph.scan import LoopBody
from phifit.graph.scan_reduce import ScanReduceBody
from phifit.graph.traversal import deduplicate_nodes, sort_topologically

_CONSTANT_ATTRIBUTES = ("value", "shift", "scale", "rate", "seed")
_MAX_CACHED_FUNCTIONS = 128


class GraphSignature:
    """Two signatures are equal if their graphs differ only in constants, shifts, scales, dropout rates and seeds.

    Those values are arguments of the compiled function. `constant_indices` maps (node, attribute) to their order.
    """

    def __init__(self, outputs: Sequence[Node], dtype: str) -> None:
        self.outputs = deduplicate_nodes(outputs)
        self.dtype = dtype
        self.constant_indices: dict[tuple[Node, str], int] = {}
        self._key = dtype, self._describe_graph(self.outputs)
        order = sort_topologically(self.outputs)
        self.columns = {node.attrs["name"] for node in order if node.op is INPUT}
        self.parameters = {node.attrs["name"] for node in order if node.op is PARAMETER}
        self.starts = {node.attrs["start"] for node in order if node.op is PARAMETER}

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphSignature) and self._key == other._key

    def upload_constants(self) -> list[DeviceArray]:
        constants: list[Array] = [
            np.asarray(node.attrs[name], self.dtype if node.op is CONSTANT else float)
            for node, name in self.constant_indices
        ]
        return list(jax.device_put(constants))

    def _describe_graph(self, outputs: Sequence[Node], placeholders: Sequence[Node] = ()) -> Hashable:
        node_indices = {node: i for i, node in enumerate(sort_topologically([*placeholders, *outputs]))}
        nodes = tuple(
            (
                x.op,
                x.shape,
                x.is_per_row,
                *(node_indices[y] for y in x.inputs),
                *(self._describe_attribute(x, name) for name in x.attrs),
            )
            for x in node_indices
        )
        return nodes, tuple(node_indices[node] for node in outputs)

    def _describe_attribute(self, node: Node, name: str) -> Hashable:
        value = node.attrs[name]
        if name in _CONSTANT_ATTRIBUTES:
            return self.constant_indices.setdefault((node, name), len(self.constant_indices)), np.shape(value)
        if isinstance(value, LoopBody):
            return self._describe_graph([value.output], value.placeholders)
        if isinstance(value, ScanReduceBody):
            graph = self._describe_graph([value.state, *value.outputs, *value.reductions], value.placeholders)
            return graph, len(value.outputs), value.sequence_count, value.reverse
        if isinstance(value, np.ndarray):
            return value.shape, value.astype(np.int64).tobytes()
        return None if name == "key" else (name, value)  # a placeholder is identified by its index


@lru_cache(_MAX_CACHED_FUNCTIONS)
def compile_cached(function: Callable[..., Any], signature: GraphSignature) -> Callable[..., Any]:
    """Return `function` compiled with its first argument bound to a signature equal to `signature`."""
    return jit(partial(function, signature))
