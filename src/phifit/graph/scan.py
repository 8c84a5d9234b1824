"""A loop over the steps of a sequence. Its body is a subgraph and is never unrolled."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from phifit.graph.derivatives import jvp, vjp
from phifit.graph.elementwise import absolute, multiply_no_nan, relu_backward
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import (
    concatenate,
    concatenate_flat,
    flatten,
    get_flat_indexes,
    reshape,
    split,
    sum_over,
    take,
    zeros,
)
from phifit.graph.node import INPUT, PARAMETER, Array, Node, Primitive, as_per_row, constant, placeholder
from phifit.graph.products import OUTER_SUM_OVER_ROWS, match_outer_product, outer
from phifit.graph.scan_reduce import scan_reduce
from phifit.graph.traversal import deduplicate_nodes, sort_topologically, substitute_nodes

_MIN_ADJOINT = 1e-24  # smaller adjoints are flushed to zero: they would soon be subnormal, which is slow

Nodes = Sequence[Node]


@dataclass(frozen=True, eq=False)
class LoopBody:
    """The body of a scan: `output` as a function of the `placeholders` (state, item, *operands)."""

    placeholders: tuple[Node, ...]
    output: Node

    def __call__(self, *arguments: Node) -> Node:
        return substitute_nodes([self.output], dict(zip(self.placeholders, arguments, strict=True)))[0]


def scan(
    step: Callable[..., Node],
    start: Node,
    items: Node,
    operands: Sequence[Node] = (),
    *,
    reverse: bool = False,
    truncate: int | None = None,
) -> Node:
    """Return the stacked results of `step(state, item, *operands)` over `items` `(steps, channels)`.

    The state is a vector, initially `start`, and the leading elements of each result are the next state. All other
    inputs of `step` must be passed in `operands`. With `truncate`, a gradient that is summed over the rows is
    backpropagated only within segments of that many steps.
    """
    inputs = [as_per_row(start), as_per_row(items), *operands]
    signatures = [(start.shape, True), (items.shape[1:], True), *((x.shape, x.is_per_row) for x in operands)]
    placeholders = tuple(placeholder(shape, rows) for shape, rows in signatures)
    (output,) = deduplicate_nodes([as_per_row(flatten(step(*placeholders)))])
    if any(node.op in (INPUT, PARAMETER) for node in sort_topologically([output])):
        raise ValueError("The step of a scan reads data or parameters that are not among its operands.")
    truncation = {"truncate": truncate} if truncate else {}
    return SCAN(
        inputs, (items.shape[0], output.size), body=LoopBody(placeholders, output), reverse=reverse, **truncation
    )


def _split_columns(sequence: Node, widths: Sequence[int]) -> list[Node]:
    return [take(sequence, index) for index in np.split(get_flat_indexes(sequence), np.cumsum(widths), axis=1)[:-1]]


def _pad_state(state: Node, width: int) -> Node:
    """Return `state` padded with zeros to `width`, the size of a step's whole output."""
    return concatenate_flat([state, zeros((width - state.size,))]) if width > state.size else state


class ScanOp(Primitive):
    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        body = node.attrs["body"]
        state, items, *operands = arrays
        order = sort_topologically([body.output], body.placeholders)
        result = np.empty((len(state), *node.shape), state.dtype)
        for t in range(node.shape[0])[:: -1 if node.attrs["reverse"] else 1]:
            values = dict(zip(body.placeholders, (state, items[:, t], *operands), strict=True))
            evaluate_nodes(order, values, {}, len(state), state.dtype)
            result[:, t] = values[body.output]
            state = result[:, t, : state.shape[1]]
        return result

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        """Return the tangent from one scan whose state is augmented with its tangent."""
        body = node.attrs["body"]
        start, items, *operands = node.inputs
        d_start, d_items, *d_operands = (t or zeros(x.shape) for t, x in zip(tangents, node.inputs, strict=True))
        state_size = start.size
        output_size = node.shape[1] - start.size

        def step(states: Node, pair: Node, *step_operands: Node) -> Node:
            state, d_state = split(states, [start.shape] * 2)
            item, d_item = split(pair, [items.shape[1:]] * 2)
            arguments = [state, item, *step_operands[: len(operands)]]
            argument_tangents = [d_state, d_item, *step_operands[len(operands) :]]
            output = body(*arguments)
            nonzero_tangents = {
                x: tangent
                for i, (x, tangent) in enumerate(zip(arguments, argument_tangents, strict=True))
                if i == 0 or tangents[i]
            }
            return concatenate_flat([take(output, np.arange(state_size)), jvp(output, nonzero_tangents)])

        augmented = scan(
            step,
            concatenate_flat([start, d_start]),
            concatenate([items, d_items]),
            [*operands, *d_operands],
            reverse=node.attrs["reverse"],
        )
        return _split_columns(augmented, [state_size, state_size + output_size])[1]

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        """Return the cotangents from a reversed scan, which stacks each step's terms to be summed afterwards."""
        body = node.attrs["body"]
        reverse = node.attrs["reverse"]
        start, items, *operands = node.inputs
        step_count, width = node.shape
        state_index = start.size + get_flat_indexes(node)[:, : start.size]
        previous_index = (
            [state_index[1:], get_flat_indexes(start)[None]]
            if reverse
            else [get_flat_indexes(start)[None], state_index[:-1]]
        )
        states = take(concatenate_flat([start, node]), np.concatenate(previous_index))
        terms: list[list[Node]] = []

        def step(adjoint: Node, record: Node, *step_operands: Node) -> Node:
            state, item, step_cotangent = split(record, [start.shape, items.shape[1:], (width,)])
            step_cotangent += _pad_state(adjoint, width)
            sources = [
                x
                for x, is_needed in zip((state, item, *step_operands), (True, *needs_grad[1:]), strict=True)
                if is_needed
            ]
            for gradient in vjp(body(state, item, *step_operands), step_cotangent, sources, summed=False):
                terms.append(list(match_outer_product(gradient) or [gradient]))
            return concatenate_flat([part for term in terms for part in term])

        step_terms = scan(
            step, zeros(start.shape), concatenate([states, items, cotangent]), operands, reverse=not reverse
        )
        columns = iter(_split_columns(step_terms, [part.size for term in terms for part in term]))
        stacks = iter([[reshape(next(columns), (step_count, *part.shape)) for part in term] for term in terms])
        (adjoints,) = next(stacks)
        yield take(adjoints, get_flat_indexes(adjoints)[-1 if reverse else 0])
        yield next(stacks)[0] if needs_grad[1] else None
        for operand, is_needed in zip(operands, needs_grad[2:], strict=True):
            if is_needed:
                stack = next(stacks)
                yield outer(*stack) if len(stack) == 2 else reshape(sum_over(stack[0], [0]), operand.shape)
            else:
                yield None

    def summed_vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        """Return the cotangents from a reversed `scan_reduce`. It stores only the items' gradients, if needed."""
        body = node.attrs["body"]
        reverse = node.attrs["reverse"]
        start, items, *operands = node.inputs
        step_count, width = node.shape
        state_size = start.size
        padded_start = _pad_state(start, width)
        shifted = take(
            concatenate_flat([node, padded_start] if reverse else [padded_start, node]),
            get_flat_indexes(node) + width * reverse,
        )
        sequences = [shifted, items, cotangent]
        if truncation_length := node.attrs.get("truncate"):
            sequences.append(constant((np.arange(step_count) % truncation_length > 0)[:: -1 if reverse else 1, None]))
        active_indexes = [i for i, is_needed in enumerate(needs_grad[2:]) if is_needed]

        def backpropagate_step(
            previous_output: Node, item: Node, step_cotangent: Node, step_operands: Sequence[Node]
        ) -> list[Node]:
            state = take(previous_output, np.arange(state_size))
            sources = [state, *[item] * needs_grad[1], *(step_operands[i] for i in active_indexes)]
            return vjp(body(state, item, *step_operands), step_cotangent, sources, summed=False)

        # A matrix's gradient is reduced as a matrix product. Others accumulate per row in the state, after the adjoint.
        dummy = placeholder((width,), True)
        probe_gradients = backpropagate_step(dummy, body.placeholders[1], dummy, body.placeholders[2:])
        del probe_gradients[: 1 + needs_grad[1]]  # those of the state and the item
        matrix_indexes = [
            i
            for i, x in zip(active_indexes, probe_gradients, strict=True)
            if match_outer_product(x) and not operands[i].is_per_row
        ]
        other_indexes = [i for i in active_indexes if i not in matrix_indexes]
        shapes = [start.shape, *(operands[i].shape for i in other_indexes)]

        def step(
            sums: Node, previous_output: Node, item: Node, step_cotangent: Node, *step_operands: Node
        ) -> tuple[Node, Nodes, Nodes]:
            adjoint, *partial_sums = split(sums, shapes)
            step_cotangent += _pad_state(adjoint, width)
            adjoint, *step_gradients = backpropagate_step(
                previous_output, item, step_cotangent, step_operands[len(sequences) - 3 :]
            )
            adjoint = relu_backward(adjoint, absolute(adjoint), _MIN_ADJOINT)
            terms = dict(zip(active_indexes, step_gradients[needs_grad[1] :], strict=True))
            updated_sums = (partial_sum + terms[i] for i, partial_sum in zip(other_indexes, partial_sums, strict=True))
            reductions = [
                OUTER_SUM_OVER_ROWS(match_outer_product(terms[i]) or (), operands[i].shape) for i in matrix_indexes
            ]
            if truncation_length:
                adjoint = multiply_no_nan(adjoint, step_operands[0])
            return concatenate_flat([adjoint, *updated_sums]), step_gradients[: needs_grad[1]], reductions

        initial_state = concatenate_flat([zeros(shape) for shape in shapes])
        final_state, stacks, reductions = scan_reduce(step, initial_state, sequences, operands, reverse=not reverse)
        adjoint, *sums = split(final_state, shapes)
        gradients = dict(zip([*other_indexes, *matrix_indexes], [*sums, *reductions], strict=True))
        return [adjoint, stacks[0] if stacks else None, *map(gradients.get, range(len(operands)))]


SCAN = ScanOp("scan")
