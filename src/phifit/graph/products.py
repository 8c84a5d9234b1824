"""Matrix products, and sums over the rows."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.sparse import csr_array

from phifit.graph.layout import SUM, flatten, reshape, strip_reshape, sum_over
from phifit.graph.node import PRIMITIVES, Array, Node, Primitive, as_per_row
from phifit.graph.sparse import SCATTER_ADD, SCATTER_SUM_OVER_ROWS, clip_index, count_nonzeros, gather, get_nonzeros


class MatmulOp(Primitive):
    """Multiplies rows `(..., k)` by a row-invariant matrix `(k, m)`, or `(m, k)` if `transposed`."""

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        x, matrix = arrays
        product: Array = x.reshape(-1, x.shape[-1]) @ (matrix.T if node.attrs["transposed"] else matrix)
        return product.reshape(*x.shape[:-1], node.shape[-1])

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        x, matrix = node.inputs
        transposed = node.attrs["transposed"]
        yield self([cotangent, matrix], x.shape, transposed=not transposed) if needs_grad[0] else None
        yield outer(*((cotangent, x) if transposed else (x, cotangent))) if needs_grad[1] else None


class SumOverRowsOp(Primitive):
    is_row_reduction = True

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return arrays[0].sum(axis=0)[...]  # an array, not a scalar


class OuterSumOverRowsOp(Primitive):
    """Computes `sum_over_rows(outer(a, b))` as one matrix product."""

    is_row_reduction = True

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        a, b = (array.reshape(-1, width) for array, width in zip(arrays, node.shape, strict=True))
        return a.T @ b


class GramOp(OuterSumOverRowsOp):
    """Computes the Gram matrix `sum_over_rows(outer(x, x))`. Only the lower triangle is defined."""

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return super().compute_value(node, *arrays, *arrays)


class SparseGramOp(Primitive):
    """`GramOp` for sparse rows, given as values and column indexes."""

    is_row_reduction = True

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return np.asarray(compute_sparse_gram(arrays[0], arrays[1], node.shape[0]).toarray())


def compute_sparse_gram(values: Array, index: Array, width: int) -> csr_array:
    """Return `XᵀX`, where the rows of X have `values` at the column indexes `index`."""
    row_offsets = np.arange(len(values) + 1) * values.shape[1]
    x = csr_array((values.ravel(), clip_index(index, width).ravel(), row_offsets), (len(values), width))
    return x.T @ x


MATMUL = MatmulOp("matmul")
SUM_OVER_ROWS = SumOverRowsOp("sum_over_rows")
OUTER_SUM_OVER_ROWS = OuterSumOverRowsOp("outer_sum_over_rows")
GRAM = GramOp("gram")
SPARSE_GRAM = SparseGramOp("sparse_gram")


def is_sparse(x: Node, max_density: float = 0.1) -> bool:
    """Return whether `x` is a vector whose fraction of structural nonzeros is at most `max_density`.

    Dense products use all SIMD lanes, so a sparse product is faster only at a low density.
    """
    return len(x.shape) == 1 and count_nonzeros(x) <= max_density * x.size


def matmul(x: Node, matrix: Node) -> Node:
    """Return the product of `x` `(..., k)` and `matrix` `(k, m)`."""
    shape = (*x.shape[:-1], matrix.shape[1])
    if is_sparse(x, 0.025 + 0.15 / matrix.shape[1]):
        x, index = get_nonzeros(x)
        matrix = gather(matrix, index)
    if x.is_per_row and not matrix.is_per_row:
        return MATMUL([x, matrix], shape, transposed=False)
    return reshape(sum_over(reshape(x, (*x.shape, 1)) * matrix, [-2]), shape)


def outer(a: Node, b: Node) -> Node:
    """Return the outer product of the last axes of `a` and `b`, summed over any other axes within the row."""
    k = a.shape[-1]
    m = b.shape[-1]
    products = reshape(a, (a.size // k, k, 1)) * reshape(b, (b.size // m, 1, m))
    return reshape(sum_over(products, [0]), (k, m))


def match_outer_product(x: Node) -> tuple[Node, Node] | None:
    """Return the two matrices from which `outer` built `x`, or None if it did not."""
    product = strip_reshape(x)
    if product.op is SUM and product.attrs["axes"] == (0,):
        product = product.inputs[0]
    if product.op is not PRIMITIVES["multiply"] or len(product.shape) != 3:
        return None
    a, b = product.inputs
    count, k, m = product.shape
    if a.is_per_row and b.is_per_row and (a.shape, b.shape, x.shape) == ((count, k, 1), (count, 1, m), (k, m)):
        return reshape(a, (count, k)), reshape(b, (count, m))
    return None


def sum_over_rows(x: Node) -> Node:
    """Return the sum of `x` over all rows, without materializing per-row outer products or scatters."""
    if (factors := match_outer_product(x)) and x.shape[1] > 2:  # narrower products would leave SIMD lanes idle
        return OUTER_SUM_OVER_ROWS(factors, x.shape)
    if (source := strip_reshape(x)).op is SCATTER_ADD:
        return reshape(SCATTER_SUM_OVER_ROWS(source.inputs, source.shape), x.shape)
    return SUM_OVER_ROWS([as_per_row(x)], x.shape)


def gram(x: Node, factor: Node | float = 1.0, max_density: float = 0.1) -> Node:
    """Return the lower triangle of `XᵀX`, where X has the rows `factor * x`."""
    x = flatten(x)
    shape = (x.size, x.size)
    if is_sparse(x, max_density):
        values, index = get_nonzeros(x)
        return SPARSE_GRAM([values * factor, as_per_row(index)], shape)
    return GRAM([as_per_row(x * factor)], shape)
