"""Structural analysis of whether a graph is linear in its parameters."""

import math
from collections.abc import Container

from phifit.graph import layout
from phifit.graph.node import PARAMETER, PRIMITIVES, Node
from phifit.graph.products import MATMUL
from phifit.graph.traversal import cache_in_node, sort_topologically

_LINEAR_PRIMITIVES = (
    *(PRIMITIVES[name] for name in ("add", "subtract", "negative")),
    *(layout.RESHAPE, layout.BROADCAST, layout.SUM, layout.TAKE, layout.CONCATENATE),
)


def is_linear_in_parameters(output: Node, parameters: Container[Node] | None = None) -> bool:
    """Return whether the output is a polynomial of degree at most 1 in `parameters`, which default to all."""
    return _is_linear_in_all(output) if parameters is None else _is_linear_in(output, parameters)


@cache_in_node
def _is_linear_in_all(output: Node) -> bool:
    return _is_linear_in(output, {node for node in sort_topologically([output]) if node.op is PARAMETER})


def _is_linear_in(output: Node, parameters: Container[Node]) -> bool:
    degrees: dict[Node, float] = {}
    for node in sort_topologically([output]):
        degree: float = node in parameters
        if node.inputs and not degree:
            degree = _compute_degree(node, [degrees[source] for source in node.inputs])
        if degree > 1:  # no operation lowers the degree
            return False
        degrees[node] = degree
    return True


def _compute_degree(node: Node, input_degrees: list[float]) -> float:
    if not any(input_degrees):
        return 0
    if node.op in (PRIMITIVES["multiply"], MATMUL):
        return sum(input_degrees)
    has_fixed_divisor = node.op is PRIMITIVES["divide"] and not input_degrees[1]
    has_fixed_condition = node.op is PRIMITIVES["where"] and not input_degrees[0]
    return max(input_degrees) if node.op in _LINEAR_PRIMITIVES or has_fixed_divisor or has_fixed_condition else math.inf
