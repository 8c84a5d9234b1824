"""The reference interpreter, which evaluates a graph with NumPy."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from phifit.graph.node import CONSTANT, DROPOUT_MASK, INPUT, ONES, PARAMETER, Array, Node


def evaluate_nodes(
    order: Iterable[Node], values: dict[Node, Array], inputs: Mapping[str, Array], row_count: int, dtype: DTypeLike
) -> None:
    """Store the value of each node of `order` in `values`, which must hold those of all other dependencies."""
    with np.errstate(all="ignore"):
        for node in order:
            op = node.op
            sources = node.inputs
            if not sources:
                values[node] = _evaluate_leaf(node, inputs, row_count, dtype)
            elif op.ufunc is None:
                values[node] = op.compute_value(node, *[values[source] for source in sources])
            elif len(sources) == 1:
                values[node] = op.ufunc(values[sources[0]], out=...)
            else:
                values[node] = op.ufunc(values[sources[0]], values[sources[1]], out=...)


def _evaluate_leaf(node: Node, inputs: Mapping[str, Array], row_count: int, dtype: DTypeLike) -> Array:
    op = node.op
    attrs = node.attrs
    if op is CONSTANT:
        value = attrs["value"]
    elif op is PARAMETER:
        value = inputs[attrs["name"]][attrs["start"] : attrs["start"] + node.size].reshape(node.shape)
    elif op is INPUT:
        value = inputs[attrs["name"]]
        shift, scale = attrs["shift"], attrs["scale"]
        if not (isinstance(shift, float) and isinstance(scale, float) and shift == 0 and scale == 1):
            value = np.subtract(value, shift, dtype=np.float64) / scale
    elif op is ONES or op is DROPOUT_MASK:
        value = np.ones((row_count, *node.shape))
    else:
        raise ValueError(f"{node} is used outside the scan that it belongs to")
    return np.asarray(value, dtype)
