"""The cost model of a graph. It depends only on shapes, so decisions based on it are deterministic."""

from collections.abc import Iterable

from phifit.graph.layout import RESHAPE
from phifit.graph.linear_algebra import TRIANGULARIZE
from phifit.graph.node import INPUT, Node
from phifit.graph.products import GRAM, MATMUL, OUTER_SUM_OVER_ROWS, SPARSE_GRAM
from phifit.graph.scan import SCAN
from phifit.graph.scan_reduce import SCAN_REDUCE, SCAN_REDUCE_OVER_ROWS
from phifit.graph.sparse import BUCKETIZE, GATHER, SCATTER_ADD, SCATTER_SUM_OVER_ROWS
from phifit.graph.traversal import cache_in_node, sort_topologically
from phifit.graph.while_loop import WHILE

# The unit of cost is one multiply-add in a matrix product. This is the approximate throughput of one core.
COST_PER_SECOND = 5e10
_VECTOR_COST = 6  # per element of a vectorized operation
_SCALAR_COST = 30  # per element of an operation that is not vectorized
_TYPICAL_TRIP_COUNT = 20  # of a while loop


def estimate_row_cost(nodes: Iterable[Node]) -> float:
    """Return the cost per row of evaluating `nodes`, in multiply-adds."""
    return 1 + sum([_estimate_node_cost(node) for node in nodes if node.is_per_row or node.op.is_row_reduction])


@cache_in_node
def estimate_graph_cost(output: Node) -> float:
    """Return the cost per row of evaluating `output` and its dependencies."""
    return estimate_row_cost(sort_topologically([output]))


def estimate_row_footprint(nodes: Iterable[Node]) -> int:
    """Return the number of values that `nodes` store per row, assuming no buffer reuse."""
    return 1 + sum([node.size for node in nodes if node.is_per_row and node.op is not RESHAPE])


def _estimate_node_cost(node: Node) -> float:
    op = node.op
    if op.ufunc:
        return _VECTOR_COST * node.size
    if op is MATMUL:
        return node.size * node.inputs[0].shape[-1]
    if op is OUTER_SUM_OVER_ROWS:
        return node.inputs[0].size * node.shape[1]
    if op is GRAM:
        return node.inputs[0].size * node.shape[1] / 2
    if op is SCAN_REDUCE:
        loop_body = node.attrs["loop_body"]
        return node.inputs[1].shape[0] * estimate_row_cost(
            sort_topologically([loop_body.state, *loop_body.outputs, *loop_body.reductions])
        )
    if op is SPARSE_GRAM:
        return _SCALAR_COST * node.inputs[0].size ** 2 / 2
    if op is SCAN:
        return node.shape[0] * estimate_row_cost(sort_topologically([node.attrs["body"].output]))
    if op is WHILE:
        trip_count: int = min(node.attrs["max_iter"], _TYPICAL_TRIP_COUNT)
        return trip_count * estimate_row_cost(sort_topologically([node.attrs["body"].output]))
    if op is TRIANGULARIZE:
        return node.inputs[0].size * node.shape[0]
    if op is SCATTER_SUM_OVER_ROWS:
        return _SCALAR_COST * node.inputs[0].size
    if op is INPUT or op is GATHER or op is SCATTER_ADD or op is BUCKETIZE:
        return _SCALAR_COST * node.size
    return 0 if op is RESHAPE or op is SCAN_REDUCE_OVER_ROWS else _VECTOR_COST * node.size
