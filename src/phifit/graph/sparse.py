"""Primitives with data-dependent indexes, for banded bases and embeddings.

An index is an integer stored as a float. An index out of range is clipped.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from phifit.graph.layout import CONCATENATE, concatenate_flat, flatten, get_flat_indexes, reshape, strip_reshape
from phifit.graph.node import Array, Node, Primitive, as_per_row, constant, get_array_namespace


def clip_index(index: Array, length: int) -> Array:
    """Return `index` as integers clipped to `[0, length - 1]`. NaN becomes 0."""
    xp = get_array_namespace(index)
    return xp.fmin(xp.fmax(index, 0), length - 1).astype(np.intp)


class GatherOp(Primitive):
    """Gathers from a table `(length, width)` at an index `(count,)`. The result is `(count, width)`."""

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        table = arrays[0]
        index = clip_index(arrays[1], node.inputs[0].shape[0])
        return table[np.arange(len(table))[:, None], index] if node.inputs[0].is_per_row else table[index]

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and self([tangents[0], node.inputs[1]], node.shape)

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        return scatter_add(cotangent, node.inputs[1], node.inputs[0].shape[0]), None


class ScatterAddOp(Primitive):
    """The transpose of `GatherOp`: adds values `(count, width)` into zeros `(length, width)`."""

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        values = arrays[0]
        length, width = node.shape
        flat_index = clip_index(arrays[1], length)[..., None] * width + np.arange(width)
        shape = values.shape[: node.is_per_row] + node.shape
        if node.is_per_row:
            flat_index = flat_index + node.size * np.arange(len(values))[:, None, None]
        sums = np.bincount(np.broadcast_to(flat_index, values.shape).ravel(), values.ravel(), math.prod(shape))
        return sums.reshape(shape).astype(values.dtype, copy=False)

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        return tangents[0] and scatter_add(tangents[0], node.inputs[1], node.shape[0])

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        return gather(cotangent, node.inputs[1]), None


class ScatterSumOverRowsOp(ScatterAddOp):
    is_row_reduction = True


class BucketizeOp(Primitive):
    """Counts, per column, the sorted row-invariant edges `(columns, count)` that are <= x `(columns,)`."""

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        edges, x = arrays
        counts = [np.searchsorted(column, x[..., i], side="right") for i, column in enumerate(edges)]
        return np.stack(counts, axis=-1).astype(x.dtype)

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        return None

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        return None, None


GATHER = GatherOp("gather")
SCATTER_ADD = ScatterAddOp("scatter_add")
SCATTER_SUM_OVER_ROWS = ScatterSumOverRowsOp("scatter_sum_over_rows")
BUCKETIZE = BucketizeOp("bucketize")


def gather(table: Node, index: Node) -> Node:
    """Return `table[index]`."""
    length = table.shape[0]
    width = math.prod(table.shape[1:])
    gathered = GATHER([reshape(table, (length, width)), flatten(index)], (index.size, width))
    return reshape(gathered, index.shape + table.shape[1:])


def scatter_add(values: Node, index: Node, length: int) -> Node:
    """Return `length` zeros with `values` added at `index`."""
    trailing_shape = values.shape[len(index.shape) :]
    values = reshape(as_per_row(values) if index.is_per_row else values, (index.size, math.prod(trailing_shape)))
    return reshape(SCATTER_ADD([values, flatten(index)], (length, values.shape[1])), (length, *trailing_shape))


def bucketize(edges: Node, x: Node) -> Node:
    return BUCKETIZE([edges, x], x.shape)


def get_nonzeros(x: Node) -> tuple[Node, Node]:
    """Return the values and flat indexes of the structural nonzeros of `x`."""
    source = strip_reshape(x)
    if source.op is SCATTER_ADD:
        values, index = source.inputs
        width = source.shape[1]
        return flatten(values), flatten(reshape(index, (index.size, 1)) * width + np.arange(width))
    if source.op is CONCATENATE:
        parts = []
        start = 0
        for part in source.inputs:
            values, index = get_nonzeros(part)
            parts.append((values, index + start))
            start += part.size
        return concatenate_flat([values for values, _ in parts]), concatenate_flat([index for _, index in parts])
    return flatten(x), constant(get_flat_indexes(x).ravel())


def count_nonzeros(x: Node) -> int:
    """Return the number of structural nonzeros in a row of `x`."""
    source = strip_reshape(x)
    if source.op is CONCATENATE:
        return sum(count_nonzeros(part) for part in source.inputs)
    return source.inputs[0].size if source.op is SCATTER_ADD else x.size


def kronecker_product(a: Node, b: Node) -> Node:
    """Return the Kronecker product of the flattened `a` and `b`. It is sparse if either is."""
    if count_nonzeros(a) * count_nonzeros(b) == a.size * b.size:
        return flatten(reshape(a, (a.size, 1)) * flatten(b))
    u, i = get_nonzeros(a)
    v, j = get_nonzeros(b)
    return scatter_add(reshape(u, (u.size, 1)) * v, reshape(i, (i.size, 1)) * b.size + j, a.size * b.size)
