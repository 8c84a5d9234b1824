"""Forward- and reverse-mode automatic differentiation, as transformations from graph to graph."""

from collections.abc import Mapping, Sequence

from phifit.graph.layout import add_cotangents, broadcast, zeros
from phifit.graph.node import Node, as_per_row
from phifit.graph.products import sum_over_rows
from phifit.graph.traversal import sort_topologically


def _broadcast_like(derivative: Node, node: Node) -> Node:
    derivative = broadcast(derivative, node.shape)
    return as_per_row(derivative) if node.is_per_row else derivative


def jvp(output: Node, tangents: Mapping[Node, Node]) -> Node:
    """Return the Jacobian-vector product: the directional derivative of `output` along `tangents`."""
    node_tangents = {node: _broadcast_like(tangent, node) for node, tangent in tangents.items()}
    for node in sort_topologically([output], tangents):
        input_tangents = [node_tangents.get(source) for source in node.inputs]
        if any(input_tangents) and (tangent := node.op.jvp(node, input_tangents)):
            node_tangents[node] = _broadcast_like(tangent, node)
    return node_tangents.get(output) or _broadcast_like(zeros(()), output)


def vjp(output: Node, cotangent: Node, sources: Sequence[Node], *, summed: bool = True) -> list[Node]:
    """Return the vector-Jacobian product: the gradient of `sum(cotangent * output)` for each of `sources`.

    The gradient for a row-invariant source is summed over the rows. With `summed=False` it stays per-row, which gives
    the rows of the Jacobian.
    """
    active = set(sources)
    order = sort_topologically([output], active)
    for node in order:
        if not active.isdisjoint(node.inputs):
            active.add(node)

    cotangents = {output: [_broadcast_like(cotangent, output)]}
    for node in reversed(order):
        if node not in cotangents or node not in active:
            continue
        needs_grad = [source in active for source in node.inputs]
        terms = (node.op.summed_vjp if summed else node.op.vjp)(node, add_cotangents(cotangents.pop(node)), needs_grad)
        for source, is_needed, term in zip(node.inputs, needs_grad, terms, strict=True):
            if is_needed and term:
                if summed and term.is_per_row and not source.is_per_row:
                    term = sum_over_rows(term)
                cotangents.setdefault(source, []).append(term)
    gradients = [add_cotangents(cotangents.get(source) or [_broadcast_like(zeros(()), source)]) for source in sources]
    return gradients if summed or not output.is_per_row else [as_per_row(gradient) for gradient in gradients]
