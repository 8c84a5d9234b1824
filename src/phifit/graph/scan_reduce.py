"""A loop that accumulates products over its steps and rows, so that their factors need not be stored.

Solvers use it for gradients and Gram matrices. It has no derivative rules, and never occurs in a prediction graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import split
from phifit.graph.node import Array, Node, Primitive, as_per_row, placeholder
from phifit.graph.traversal import deduplicate_nodes, sort_topologically


@dataclass(frozen=True, eq=False)
class ScanReduceBody:
    """One step of `scan_reduce`, as a function of the `placeholders` (state, *items, *operands).

    Each of `reductions` is an `OUTER_SUM_OVER_ROWS` or a `GRAM` node. `outputs` has at most one node.
    """

    placeholders: tuple[Node, ...]
    state: Node
    outputs: tuple[Node, ...]
    reductions: tuple[Node, ...]
    sequence_count: int
    reverse: bool


def scan_reduce(
    step: Callable[..., tuple[Node, Sequence[Node], Sequence[Node]]],
    start: Node,
    sequences: Sequence[Node],
    operands: Sequence[Node],
    *,
    reverse: bool = False,
) -> tuple[Node, list[Node], list[Node]]:
    """Return the final state, stacked outputs and accumulated reductions of `step(state, *items, *operands)`."""
    inputs = [as_per_row(start), *map(as_per_row, sequences), *operands]
    step_count = sequences[0].shape[0]
    items = [placeholder(x.shape[1:], True) for x in sequences]
    placeholders = placeholder(start.shape, True), *items, *(placeholder(x.shape, x.is_per_row) for x in operands)
    state, outputs, reductions = step(*placeholders)
    state, *others = deduplicate_nodes([state, *outputs, *reductions])
    reductions = others[len(outputs) :]
    outputs = others[: len(outputs)]
    loop_body = ScanReduceBody(placeholders, state, tuple(outputs), tuple(reductions), len(sequences), reverse)
    loop = SCAN_REDUCE(inputs, (start.size + sum(step_count * x.size for x in outputs),), loop_body=loop_body)
    final_state, *stacks = split(loop, [start.shape, *((step_count, *x.shape) for x in outputs)])
    accumulated = SCAN_REDUCE_OVER_ROWS([loop, *inputs], (sum(x.size for x in reductions),), loop_body=loop_body)
    return final_state, stacks, split(accumulated, [x.shape for x in reductions])


def _run_loop(loop_body: ScanReduceBody, state: Array, *others: Array) -> tuple[Array, list[Array]]:
    sequences = others[: loop_body.sequence_count]
    operands = others[loop_body.sequence_count :]
    order = sort_topologically([loop_body.state, *loop_body.outputs, *loop_body.reductions], loop_body.placeholders)
    stacks = [np.empty((*sequences[0].shape[:2], *x.shape), state.dtype) for x in loop_body.outputs]
    sums = [np.zeros(x.size, state.dtype) for x in loop_body.reductions]
    for t in range(sequences[0].shape[1])[:: -1 if loop_body.reverse else 1]:
        values = dict(zip(loop_body.placeholders, (state, *(x[:, t] for x in sequences), *operands), strict=True))
        evaluate_nodes(order, values, {}, len(state), state.dtype)
        state = values[loop_body.state]
        for stack, node in zip(stacks, loop_body.outputs, strict=True):
            stack[:, t] = values[node]
        for accumulated, node in zip(sums, loop_body.reductions, strict=True):
            accumulated += values[node].ravel()
    return np.hstack([part.reshape(len(part), -1) for part in (state, *stacks)]), sums


class ScanReduceOp(Primitive):
    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return _run_loop(node.attrs["loop_body"], *arrays)[0]


class ScanReduceOverRowsOp(Primitive):
    """Its inputs are a `SCAN_REDUCE` node and that node's inputs. The native executor reuses the node's sums."""

    is_row_reduction = True

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return np.concatenate(_run_loop(node.attrs["loop_body"], *arrays[1:])[1])


SCAN_REDUCE = ScanReduceOp("scan_reduce")
SCAN_REDUCE_OVER_ROWS = ScanReduceOverRowsOp("scan_reduce_over_rows")
