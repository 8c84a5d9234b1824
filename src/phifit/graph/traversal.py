"""Graph traversal and rewriting. They are iterative, so the recursion limit does not bound a graph's depth."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import wraps

import numpy as np

from phifit.graph.node import CONSTANT, Node, Primitive

_MAX_CACHED_ORDER_LENGTH = 256  # caching the order of every node of a larger graph could take quadratic memory


def sort_topologically(outputs: Iterable[Node], boundary: Container[Node] = ()) -> list[Node]:
    """Return `outputs` and their dependencies in topological order, stopping before the nodes in `boundary`."""
    if boundary != () or not (roots := list(outputs)):
        return _extend_order([], outputs, boundary)
    first = roots[0]
    if first.dependencies is None:
        order = _extend_order([], [first], ())
        if len(order) <= _MAX_CACHED_ORDER_LENGTH:
            first.dependencies = order[:-1]  # without the node itself, which would be a reference cycle
    else:
        order = [*first.dependencies, first]
    return _extend_order(order, roots, ()) if len(roots) > 1 else order


def cache_in_node[Result](analyze: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Decorate a function of a graph, so that its result is stored in the output node."""

    @wraps(analyze)
    def get_result(output: Node) -> Result:
        if output.analyses is None:
            output.analyses = {}
        if analyze not in output.analyses:
            output.analyses[analyze] = analyze(output)
        result: Result = output.analyses[analyze]
        return result

    return get_result


@cache_in_node
def get_ops(output: Node) -> frozenset[Primitive]:
    """Return the primitives of `output` and its dependencies."""
    return frozenset([node.op for node in sort_topologically([output])])


def find_nodes(outputs: Iterable[Node], op: Primitive) -> list[Node]:
    """Return the nodes of the primitive `op` among `outputs` and their dependencies, in topological order."""
    roots = list(outputs)
    if len(roots) == 1 and op not in get_ops(roots[0]):
        return []
    return [node for node in sort_topologically(roots) if node.op is op]


def _extend_order(order: list[Node], outputs: Iterable[Node], boundary: Container[Node]) -> list[Node]:
    visited = set(order)
    path: list[Node] = []
    stack = [iter(outputs)]
    while stack:
        for node in stack[-1]:
            if node not in visited and node not in boundary:
                visited.add(node)
                if node.inputs:
                    path.append(node)
                    stack.append(iter(node.inputs))
                    break
                order.append(node)
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def substitute_nodes(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return `outputs` rebuilt with `replacements`, each of which has the shape of the node that it replaces."""
    copies = dict(replacements)
    for node in sort_topologically(outputs, replacements):
        inputs = tuple([copies[source] for source in node.inputs])
        copies[node] = node if inputs == node.inputs else node.op(inputs, node.shape, **node.attrs)
    return [copies[node] for node in outputs]


def deduplicate_nodes(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` rebuilt so that equal subexpressions are one node."""
    unique_nodes: dict[tuple[object, ...], Node] = {}
    copies: dict[Node, Node] = {}
    for node in sort_topologically(outputs):
        inputs = tuple([copies[source] for source in node.inputs])
        key: tuple[object, ...] = (node.op, inputs, node.shape)
        if node.op is CONSTANT and not node.shape:
            key += (node.attrs["value"].tobytes(),)
        elif node.attrs:
            key += tuple([id(a) if isinstance(a, np.ndarray) else a for a in node.attrs.values()])
        if key not in unique_nodes:
            is_unchanged = inputs == node.inputs
            unique_nodes[key] = node if is_unchanged else Node(node.op, inputs, node.shape, node.is_per_row, node.attrs)
        copies[node] = unique_nodes[key]
    return [copies[node] for node in outputs]


def describe_structure(output: Node) -> Hashable:
    """Return a key that is equal for graphs with the same operations and constants."""
    indexes: dict[Node, int] = {}
    tokens: list[Hashable] = []
    for node in sort_topologically([output]):
        indexes[node] = len(indexes)
        tokens += node.op, node.shape, len(node.inputs)
        for source in node.inputs:
            tokens.append(indexes[source])
        for value in node.attrs.values():
            tokens.append((value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value)
    return tuple(tokens)
