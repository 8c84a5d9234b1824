"""Conversion of a causal graph of whole sequences to a function of one sample and a state, which is initially zero."""

from dataclasses import dataclass

import numpy as np

from phifit.exporting.canonicalization import canonicalize_graph
from phifit.exporting.lowering import CAST, LAYOUT_OPS
from phifit.graph.elementwise import Elementwise, greater, maximum, where
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import (
    CONCATENATE,
    MAX,
    RESHAPE,
    SUM,
    TAKE,
    concatenate_flat,
    flatten,
    get_flat_indexes,
    max_over,
    reshape,
    split,
    sum_over,
    take,
)
from phifit.graph.node import INPUT, Array, Node, Shape, as_per_row, constant, input_data, placeholder
from phifit.graph.products import MATMUL
from phifit.graph.scan import SCAN
from phifit.graph.traversal import find_nodes, sort_topologically, substitute_nodes

_CONSTANT_TIME = -1
# Relative to a layer's largest. It trades a stream's error against the drift of weights that have no gradient.
_NEGLIGIBLE_WEIGHT = 1e-4


class NotCausalError(Exception):
    """The graph reads later steps, skips steps, or depends on a step's position."""


@dataclass(frozen=True)
class _Stream:
    """An array whose elements are those of the vector `step` at the indexes `slots`, as of the steps `times`."""

    step: Node
    times: Array
    slots: Array


def build_step_graph(output: Node, step_count: int, *, is_ragged: bool, is_per_step: bool) -> tuple[Node, Node]:
    """Return the next state and the output for the samples so far, from the data "state" and one step of "X".

    `output` reads encoded sequences of up to `step_count` steps. Raise NotCausalError if it cannot be streamed.
    """
    if is_ragged:
        output = _remove_padding_mask(output)
    converter = _StreamConverter(step_count)
    for node in sort_topologically([output]):
        converter.convert_node(node)
    result = converter.get_step(output) if is_per_step else converter.get_final(output)
    if result is None or not converter.updates:
        raise NotCausalError
    state_size = sum(x.size for x in converter.updates)
    state = input_data("state", (state_size,), scale=np.ones(state_size))
    parts = dict(zip(converter.updates, split(state, [x.shape for x in converter.updates]), strict=True))
    next_state, result = substitute_nodes([concatenate_flat(list(converter.updates.values())), result], parts)
    return next_state, result


def is_causal_on_last_axis(output: Node, shape: Shape) -> bool:
    """Return whether `output` can be streamed only if its input of `shape` is `(channels, steps)`, as in PyTorch."""

    def is_causal(*, is_transposed: bool) -> bool:
        try:
            graph = canonicalize_graph(transpose_input(output) if is_transposed else output)
            build_step_graph(graph, shape[is_transposed], is_ragged=False, is_per_step=False)
        except NotCausalError:
            return False
        return True

    return len(shape) == 2 and not is_causal(is_transposed=False) and is_causal(is_transposed=True)


def transpose_input(output: Node) -> Node:
    """Return `output` as a function of the transpose of its unscaled, two-dimensional input."""
    inputs = find_nodes([output], INPUT)
    if any(np.size(x.attrs["shift"]) > 1 or np.size(x.attrs["scale"]) > 1 for x in inputs):
        raise NotCausalError
    transposes = {x: transpose_rows(Node(INPUT, (), x.shape[::-1], True, x.attrs)) for x in inputs}
    return substitute_nodes([output], transposes)[0]


def transpose_rows(x: Node) -> Node:
    return take(x, get_flat_indexes(x).T)


def _remove_padding_mask(output: Node) -> Node:
    """Return `output` for sequences without padding, whose last channel is 1."""
    masks = {
        node: constant(np.ones(node.shape))
        for node in sort_topologically([output])
        if node.op is TAKE and node.inputs[0].op is INPUT
        if ((node.attrs["index"] + 1) % node.inputs[0].shape[-1] == 0).all()
    }
    return substitute_nodes([output], masks)[0]


class _StreamConverter:
    """Classifies each node as a constant, a stream, or a final value, which depends on all steps so far.

    `updates` maps the placeholder of each part of the state to its next value.
    """

    def __init__(self, step_count: int) -> None:
        self.updates: dict[Node, Node] = {}
        self._step_count = step_count
        self._constants: dict[Node, Array] = {}
        self._streams: dict[Node, _Stream] = {}
        self._finals: dict[Node, Node] = {}
        self._steps: dict[Node, Node] = {}
        self._last_steps: dict[Node, Node] = {}  # the last step of each sequence whose other steps are masked to zero
        self._sums: dict[Node, tuple[Node, int]] = {}  # each sum over time: its running step count, and its term count

    def convert_node(self, node: Node) -> None:
        if node.op is INPUT:
            if np.ndim(node.attrs["shift"]) > 1 or np.ndim(node.attrs["scale"]) > 1:
                raise NotCausalError
            self._add_stream(node, Node(INPUT, (), node.shape[1:], True, node.attrs))
        elif all(x in self._constants for x in node.inputs):
            evaluate_nodes([node], self._constants, {}, 1, float)
        elif node.op in LAYOUT_OPS and all(x in self._streams or x in self._constants for x in node.inputs):
            self._rearrange_streams(node)
        elif len(finals := [final for x in node.inputs if (final := self.get_final(x))]) == len(node.inputs):
            self._convert_final(node, finals)
        elif node.op in (SUM, MAX):
            self._convert_reduction(node)
        elif node.op is SCAN:
            self._convert_scan(node)
        elif node.op is CAST:
            self._add_stream(node, node.op([self.get_step(node.inputs[0])], node.shape[1:], **node.attrs))
        elif node.op is MATMUL and len(node.shape) > 1:
            x, weights = node.inputs
            magnitudes = np.abs(self._get_constant(weights)).max(axis=int(not node.attrs["transposed"]))
            is_read = magnitudes > _NEGLIGIBLE_WEIGHT * magnitudes.max()
            self._add_stream(node, node.op([self.get_step(x, is_read), weights], node.shape[1:], **node.attrs))
        elif isinstance(node.op, Elementwise):
            self._convert_elementwise(node)
        else:
            raise NotCausalError

    def get_final(self, node: Node) -> Node | None:
        """Return the value of `node` after the current step, unless it reads the arrays of earlier steps."""
        if node in self._constants:
            return node
        if (stream := self._streams.get(node)) and np.isin(stream.times, (self._step_count - 1, _CONSTANT_TIME)).all():
            return take(stream.step, stream.slots)
        return self._finals.get(node)

    def get_step(self, node: Node, is_read: Array | bool = True) -> Node:
        """Return the current row of `node`, whose first axis is time. Earlier steps come from a delay line.

        `is_read` says which channels affect the result.
        """
        if not (stream := self._streams.get(node)) or node.shape[:1] != (self._step_count,):
            raise NotCausalError
        if np.any(is_read & (stream.times[-1] == _CONSTANT_TIME)):
            raise NotCausalError  # a tap that reads padding even at the last step has an unknown lag
        if node not in self._steps:
            self._steps[node] = reshape(self._select_row(stream), node.shape[1:])
        return self._steps[node]

    def _select_row(self, stream: _Stream) -> Node:
        times, slots = (x.reshape(self._step_count, -1) for x in (stream.times, stream.slots))
        lags = self._step_count - 1 - times[-1]
        expected_times = np.maximum(np.arange(self._step_count)[:, None] - lags, _CONSTANT_TIME)
        if (times != expected_times).any() or (slots != np.where(times < 0, slots[0], slots[-1])).any():
            raise NotCausalError
        if not lags.any():
            return take(stream.step, slots[-1])
        is_delayed = lags > 0
        # Each pair of a channel and the padding that precedes it has a column in the delay line.
        (channels, fill_slots), columns = np.unique(slots[[-1, 0]][:, is_delayed], axis=1, return_inverse=True)
        fill = take(stream.step, fill_slots)
        history = placeholder((int(lags.max()), len(channels)), True)  # less the padding, so that it starts at zero
        shifted = concatenate_flat([take(stream.step, channels) - fill, history])
        self.updates[history] = take(shifted, np.arange(history.size))
        index = slots[-1].copy()
        index[is_delayed] = stream.step.size + (lags[is_delayed] - 1) * len(channels) + columns.ravel()
        return take(concatenate_flat([stream.step, history + fill]), index)

    def _get_constant(self, node: Node) -> Array:
        if node not in self._constants:
            raise NotCausalError
        return self._constants[node].reshape(node.shape)

    def _add_stream(self, node: Node, step: Node) -> None:
        times, slots = np.divmod(get_flat_indexes(node), step.size)
        self._streams[node] = _Stream(flatten(step), times, slots)

    def _rearrange_streams(self, node: Node) -> None:
        streams = [
            self._streams.get(x)
            or _Stream(constant(self._get_constant(x)), np.full(x.shape, _CONSTANT_TIME), get_flat_indexes(x))
            for x in node.inputs
        ]
        starts = np.cumsum([0, *(stream.step.size for stream in streams)])
        times = node.op.compute_value(node, *(stream.times[None] for stream in streams))
        slots = node.op.compute_value(node, *(x.slots[None] + start for x, start in zip(streams, starts, strict=False)))
        step = concatenate_flat([stream.step for stream in streams]) if node.op is CONCATENATE else streams[0].step
        self._streams[node] = _Stream(step, times[0], slots[0])

    def _convert_final(self, node: Node, finals: list[Node]) -> None:
        """Convert a function of final values. A sum over time that it divides by the term count becomes a mean."""
        result = node.op(finals, node.shape, **node.attrs)
        if running_sum := self._sums.get(node.inputs[0]):
            step_count, term_count = running_sum
            if node.op in (RESHAPE, TAKE):
                self._sums[node] = running_sum
            elif node.op.name == "divide" and np.all(self._constants.get(node.inputs[1]) == term_count):
                result = result * (self._step_count / step_count)
        self._finals[node] = result

    def _convert_elementwise(self, node: Node) -> None:
        if node.op.name == "where" and node.inputs[2].equals_constant(0) and node.inputs[0] in self._constants:
            condition = np.broadcast_to(self._get_constant(node.inputs[0]), node.shape)
            if condition[-1].all() and not condition[:-1].any():
                self._last_steps[node] = self.get_step(node.inputs[1])
                return
        steps = []
        for x in node.inputs:
            if x in self._constants:
                values = self._get_constant(x).reshape((1,) * (len(node.shape) - len(x.shape)) + x.shape)
                if not np.array_equal(values, np.broadcast_to(values[:1], values.shape), equal_nan=True):
                    raise NotCausalError
                steps.append(constant(values[0]))
            else:
                steps.append(self.get_step(x))
        self._add_stream(node, node.op(steps, node.shape[1:]))

    def _convert_reduction(self, node: Node) -> None:
        (x,) = node.inputs
        axes = node.attrs["axes"]
        if node.op is SUM and axes == (0,) and x in self._last_steps:
            self._finals[node] = reshape(self._last_steps[x], node.shape)
            return
        step = (sum_over if node.op is SUM else max_over)(self.get_step(x), [axis - 1 for axis in axes if axis])
        if 0 not in axes:
            self._add_stream(node, step)
            return
        count = placeholder((1,), True)
        previous = placeholder((step.size,), True)
        self.updates[count] = count + 1
        if node.op is SUM:  # the state is the running mean, which stays bounded
            self.updates[previous] = previous + (flatten(step) - previous) / self.updates[count]
            result = self.updates[previous] * self.updates[count]
            self._sums[node] = self.updates[count], x.size // node.size
        else:
            result = self.updates[previous] = where(greater(count, 0), maximum(previous, flatten(step)), flatten(step))
        self._finals[node] = reshape(result, node.shape)

    def _convert_scan(self, node: Node) -> None:
        initial_state, items, *operands = node.inputs
        if node.attrs["reverse"] or not all(x in self._constants for x in operands):
            raise NotCausalError
        initial_values = self._get_constant(initial_state)
        state = placeholder(initial_state.shape, True)  # less its initial value
        step = as_per_row(node.attrs["body"](state + initial_values, self.get_step(items), *operands))
        self.updates[state] = take(step, np.arange(state.size)) - initial_values
        self._add_stream(node, step)
