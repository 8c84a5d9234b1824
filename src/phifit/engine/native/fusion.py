"""Operator fusion: one kernel call computes adjacent nodes, without storing their intermediate values."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from phifit.engine.native.abi import PATCH_GROUP_SIZE
from phifit.engine.native.matmul import emit_matmul, emit_patch_matmul, emit_patch_outer_sum
from phifit.engine.native.tape import Instructions, Tape
from phifit.graph.layout import INDEX_ADD, TAKE, get_flat_indexes, strip_reshape
from phifit.graph.node import PRIMITIVES, Array, Node
from phifit.graph.products import MATMUL, OUTER_SUM_OVER_ROWS

Rule = Callable[..., Instructions]


def fuse_nodes(order: Sequence[Node], outputs: Sequence[Node]) -> tuple[dict[Node, Sequence[Node]], dict[Node, Rule]]:
    """Return the operands of each live node, and a rule `(tape, out, *addresses)` for each fused node."""
    use_counts = Counter(x for inputs in (outputs, *(node.inputs for node in order)) for x in inputs)
    operands: dict[Node, Sequence[Node]] = {node: node.inputs for node in order}
    rules: dict[Node, Rule] = {}
    for node in order:
        product = node
        bias = node.inputs[:0]
        targets = None
        if (
            node.op in (PRIMITIVES["add"], INDEX_ADD)
            and node.inputs[0].op is MATMUL
            and use_counts[node.inputs[0]] == 1
        ):
            inner = node.inputs[0]
            if node.op is INDEX_ADD and _has_patches(inner):
                product = inner
                targets = (node.attrs["index"], node.size)
            elif (
                node.op is not INDEX_ADD and not node.inputs[1].is_per_row and node.inputs[1].shape == inner.shape[-1:]
            ):
                product = inner
                bias = node.inputs[1:]
            if inner not in operands:  # it is computed outside this loop
                continue
        if _has_patches(product):
            x, index = _resolve_gather(product.inputs[0])
            operands[node] = x, product.inputs[1], *bias
            if product.op is MATMUL:
                rules[node] = partial(emit_patch_matmul, product, index, targets)
            else:
                rules[node] = partial(emit_patch_outer_sum, product, index)
        elif product is not node:
            operands[node] = (*product.inputs, *bias)
            rules[node] = partial(_emit_biased_matmul, product)
    live_nodes = set(outputs)
    for node in reversed(order):
        if node in live_nodes:
            live_nodes.update(operands[node])
    return {node: inputs for node, inputs in operands.items() if node in live_nodes}, rules


def _emit_biased_matmul(product: Node, tape: Tape, out: int, *addresses: int) -> Instructions:
    return emit_matmul(tape, product, out, *addresses)


def _has_patches(node: Node) -> bool:
    """Return whether `node` applies one matrix to at least `PATCH_GROUP_SIZE` patches of each row."""
    return (
        node.op in (MATMUL, OUTER_SUM_OVER_ROWS) and node.inputs[0].size >= PATCH_GROUP_SIZE * node.inputs[0].shape[-1]
    )


def _resolve_gather(x: Node) -> tuple[Node, Array]:
    """Return the node that stores the entries of `x`, and their indices in it."""
    source = strip_reshape(x)
    return (source.inputs[0], source.attrs["index"]) if source.op is TAKE else (x, get_flat_indexes(x))
