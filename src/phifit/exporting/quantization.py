"""Post-training quantization: int8 weights with a scale for each output, and uint8 activations with one for each array.

Products accumulate in integers. Rescaling, biases and activation functions stay in float32, so it suits any graph.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.exporting.lowering import FLOAT32, LAYOUT_OPS, UINT8, cast
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import MAX, SUM, TAKE
from phifit.graph.node import CONSTANT, Array, Node, constant
from phifit.graph.products import MATMUL
from phifit.graph.scan import SCAN, LoopBody
from phifit.graph.traversal import sort_topologically

MIN_ROW_COUNT = 10
# The RMS error of the predictions or log probabilities, relative to their standard deviation. Less keeps more layers
# in float32. At this value the classifiers of benchmarks/embedded.py lose under one point of accuracy.
_MAX_RELATIVE_ERROR = 0.04
# The limit of `_compute_margin_error`, at which about 1% of the labels change. Less keeps more layers in float32.
_MAX_MARGIN_ERROR = 0.2
_MIN_PROBABILITY = 1e-6  # a smaller complement of a probability is within float32's rounding error
_RANGE_MARGIN = 1.2  # trades resolution against the saturation of rows beyond the calibration range
_MIN_WEIGHT_COUNT = 48  # a smaller matrix saves less flash than its rescaling takes
_MAX_INPUT_COUNT = 2**31 // (255 * 127)  # a longer sum could overflow int32
_MAX_ERROR_ROW_COUNT = 500  # trades the export's time against the sampling error. Ranges come from all rows.
_OUTLIER_QUANTILE = 0.05  # the largest fraction of outliers in each tail. More would also clip skewed predictions.
_MAX_CHUNK_VALUES = 1 << 23


class _Level(IntEnum):
    FLOAT = 0
    WEIGHTS = 1
    ACTIVATIONS = 2  # and any weights


@dataclass
class _Statistics:
    """The range of an array on the calibration rows, including zero, and the mean of each element of its last axis."""

    minimum: float = 0.0
    maximum: float = 0.0
    mean: Array | float = 0.0

    def compute_grid(self) -> tuple[float, float]:
        """Return the step between quantized values, and the one that represents zero."""
        step = _RANGE_MARGIN * (self.maximum - self.minimum) / 255 or 1.0
        return step, round(-_RANGE_MARGIN * self.minimum / step)


def quantize_graph(output: Node, rows: Array, *, is_probability: bool, is_multilabel: bool) -> Node:
    """Return `output` quantized for the encoded `rows`. The most sensitive layers stay in float32 if they must."""
    if len(rows) < MIN_ROW_COUNT:
        raise ValueError(f"X must have at least {MIN_ROW_COUNT} calibration rows for dtype='int8', got {len(rows)}.")
    error_rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MAX_ERROR_ROW_COUNT]]
    levels = dict(_find_quantizable_nodes(output))
    statistics = _collect_statistics([_get_activation(x) for x in levels if levels[x] is _Level.ACTIVATIONS], rows)

    def compute_predictions(graph: Node) -> Array:
        predictions = np.concatenate([values[graph] for values in _evaluate_chunks([graph], error_rows)])
        return predictions.reshape(-1, *graph.shape[-1:])

    def compute_scores(predictions: Array) -> Array:
        return np.log(predictions + 1e-30) if is_probability else predictions

    expected_predictions = compute_predictions(output)
    expected = compute_scores(expected_predictions)
    if not np.isfinite(expected).all():
        raise ValueError("dtype='int8' needs finite predictions for the calibration rows X, got NaN or infinity.")
    variances = expected.var(axis=0)
    is_varying = variances > np.finfo(np.float32).eps ** 2 * np.mean(expected**2, axis=0)
    if levels and not is_varying.any():
        raise ValueError("dtype='int8' needs calibration rows X whose predictions vary, but all are equal.")
    if not is_probability:  # log probabilities are bounded, and those of a rare class are not outliers
        variances = _compute_robust_variances(expected)

    def compute_error(selected_levels: Mapping[Node, _Level]) -> float:
        """Return the error as a multiple of its limit."""
        predictions = compute_predictions(_Quantizer(selected_levels, statistics).rewrite(output))
        errors = (compute_scores(predictions) - expected) ** 2
        error = np.sqrt(np.mean(errors[..., is_varying] / variances[..., is_varying])) / _MAX_RELATIVE_ERROR
        if is_probability:
            margin_error = _compute_margin_error(predictions, expected_predictions, is_multilabel=is_multilabel)
            error = np.maximum(error, margin_error / _MAX_MARGIN_ERROR)
        return float(np.nan_to_num(error, nan=np.inf))

    errors: dict[Node, float] = {}
    while any(levels.values()) and compute_error(levels) > 1:
        errors = {x: errors[x] if x in errors else compute_error({x: level}) for x, level in levels.items() if level}
        node = max(errors, key=lambda x: errors[x] ** 2 / _count_quantized_values(x, levels[x]))
        del errors[node]
        levels[node] = _Level(levels[node] - 1) if node.op is MATMUL else _Level.FLOAT
    _warn_of_float_weights(levels)
    return _Quantizer(levels, statistics).rewrite(output)


def _compute_margin_error(probabilities: Array, expected: Array, *, is_multilabel: bool) -> float:
    """Return the RMS of each row's largest relative error in the log odds of its label against another, at most 1.

    Well-separated classes inflate the variance of the log probabilities, which hides the error between similar ones.
    """
    pair = np.stack([probabilities, expected])
    pair = np.stack([pair, 1 - pair], axis=-1).reshape(2, -1, 2) if is_multilabel else pair
    scores = np.log(np.maximum(pair, _MIN_PROBABILITY))
    margins, expected_margins = np.take_along_axis(scores, scores[1:].argmax(axis=-1, keepdims=True), -1) - scores
    errors = np.abs(margins - expected_margins) / np.maximum(expected_margins, _MIN_PROBABILITY)
    return float(np.sqrt(np.mean(np.minimum(errors.max(axis=-1), 1) ** 2)))


def _compute_robust_variances(scores: Array) -> Array:
    """Return the variance that each score's squared error is relative to. An outlier increases only its own.

    It widens the quantization steps, so in a shared variance it would hide the error that it causes in all other rows.
    """
    low, high = np.quantile(scores, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], axis=0, method="nearest")
    clipped = np.clip(scores, low - (high - low), high + (high - low))
    return np.where(high > low, clipped.var(axis=0) + (scores - clipped) ** 2, scores.var(axis=0))


def _find_quantizable_nodes(output: Node) -> Iterator[tuple[Node, _Level]]:
    """Yield the matrix products and the windows of pooling layers, each with its highest level."""
    follows_convolution = False
    for node in sort_topologically([output]):
        if node.op is SCAN:
            # A cell's activations take little memory, and their errors would accumulate over the steps.
            yield from (
                (x, _Level.WEIGHTS) for x, _ in _find_quantizable_nodes(node.attrs["body"].output) if x.op is MATMUL
            )
        elif node.op is MATMUL and node.inputs[1].op is CONSTANT:
            x, weights = node.inputs
            is_convolution = node.size > node.shape[-1] > 1
            follows_convolution |= is_convolution
            if is_convolution or (weights.size >= _MIN_WEIGHT_COUNT and x.size > 2):
                yield node, _Level.ACTIVATIONS if x.shape[-1] <= _MAX_INPUT_COUNT else _Level.WEIGHTS
        elif node.op in (SUM, MAX) and node.inputs[0].op is TAKE and len(node.shape) > 2 and follows_convolution:
            yield node.inputs[0], _Level.ACTIVATIONS


def _get_activation(node: Node) -> Node:
    return node.inputs[0] if node.op is MATMUL else node


def _count_quantized_values(node: Node, level: _Level) -> int:
    """Return the number of stored values that return to float32 if `node` leaves `level`."""
    if level is _Level.WEIGHTS:
        return node.inputs[1].size
    source = activation = _get_activation(node)
    while source.op in LAYOUT_OPS:
        source = source.inputs[0]
    return min(source.size, activation.size)


def _evaluate_chunks(outputs: list[Node], rows: Array) -> Iterator[dict[Node, Array]]:
    order = sort_topologically(outputs)
    chunk_length = max(1, _MAX_CHUNK_VALUES // (1 + sum(node.size for node in order if node.is_per_row)))
    for start in range(0, len(rows), chunk_length):
        chunk = rows[start : start + chunk_length]
        values: dict[Node, Array] = {}
        evaluate_nodes(order, values, {"X": chunk}, len(chunk), float)
        yield values


def _collect_statistics(nodes: list[Node], rows: Array) -> dict[Node, _Statistics]:
    statistics = {node: _Statistics() for node in nodes}
    for values in _evaluate_chunks(nodes, rows):
        for node, entry in statistics.items():
            vectors = np.nan_to_num(values[node], posinf=0, neginf=0).reshape(-1, node.shape[-1])
            entry.minimum = min(entry.minimum, vectors.min())
            entry.maximum = max(entry.maximum, vectors.max())
            entry.mean += vectors.mean(axis=0) * len(values[node]) / len(rows)
    return statistics


def _warn_of_float_weights(levels: Mapping[Node, _Level]) -> None:
    weight_counts = {node: node.inputs[1].size for node in levels if node.op is MATMUL}
    float_count = sum(count for node, count in weight_counts.items() if not levels[node])
    if not weight_counts:
        message = "The model has no dense, convolutional or recurrent layer to quantize, so it is exported in float32."
    elif float_count:
        message = (
            f"{float_count:,} of {sum(weight_counts.values()):,} weights stay in float32, since int8 would change the "
            f"predictions for X by over {_MAX_RELATIVE_ERROR:.0%} of their standard deviation, or about 1% of a "
            "classifier's labels. A larger l2 may help."
        )
    else:
        return
    warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))


class _Quantizer:
    """Rewrites a graph, with each node of `levels` quantized to its level."""

    def __init__(self, levels: Mapping[Node, _Level], statistics: Mapping[Node, _Statistics]) -> None:
        self._levels = levels
        self._statistics = statistics
        self._quantized_arrays: dict[tuple[Node, float, float], Node] = {}
        self._offsets: dict[Node, tuple[Node, Array]] = {}  # a rescaled product, as its two terms

    def rewrite(self, output: Node) -> Node:
        copies: dict[Node, Node] = {}
        for node in sort_topologically([output]):
            copies[node] = self._rewrite_node(node, [copies[x] for x in node.inputs])
        return copies[output]

    def _rewrite_node(self, node: Node, inputs: list[Node]) -> Node:
        if level := self._levels.get(node):
            if node.op is MATMUL:
                return self._quantize_product(node, inputs[0], level)
            step, zero_point = self._statistics[node].compute_grid()
            return (
                self._quantize_array(node.op(inputs, node.shape, **node.attrs), step, zero_point) - zero_point
            ) * step
        if node.op is SCAN:
            body = node.attrs["body"]
            return SCAN(
                inputs, node.shape, **node.attrs | {"body": LoopBody(body.placeholders, self.rewrite(body.output))}
            )
        if node.op.name == "add" and inputs[0] in self._offsets and inputs[1].op is CONSTANT:
            product, offset = self._offsets[inputs[0]]
            return product + constant(offset + inputs[1].attrs["value"])  # one table for the bias and the offset
        return node if tuple(inputs) == node.inputs else node.op(inputs, node.shape, **node.attrs)

    def _quantize_product(self, node: Node, x: Node, level: _Level) -> Node:
        weights = node.inputs[1].attrs["value"]
        weights = weights.T if node.attrs["transposed"] else weights
        scales = np.abs(weights).max(axis=0) / 127
        integers = np.rint(weights / np.where(scales, scales, 1))
        statistics = self._statistics.get(node.inputs[0], _Statistics())
        offset = np.broadcast_to(statistics.mean, len(weights)) @ (weights - integers * scales)  # the rounding's bias
        if is_integer := level is _Level.ACTIVATIONS:
            step, zero_point = statistics.compute_grid()
            x = self._quantize_array(x, step, zero_point)
            scales = scales * step
            offset -= zero_point * integers.sum(axis=0) * scales
        # Compilers vectorize an integer dot product along the inputs, but may not reorder a floating-point sum.
        matrix = constant(integers.T if is_integer else integers)
        product = MATMUL([x, matrix], node.shape, transposed=is_integer, is_quantized=True) * constant(scales)
        result = product + constant(offset)
        self._offsets[result] = product, offset
        return result

    def _quantize_array(self, x: Node, step: float, zero_point: float) -> Node:
        """Return `x` in uint8. It is quantized before any rearrangement, so that its source is stored in bytes."""
        if (key := (x, step, zero_point)) not in self._quantized_arrays:
            if x.op in LAYOUT_OPS and 4 * x.size > x.inputs[0].size:  # a small slice is smaller in float32
                quantized = x.op([self._quantize_array(y, step, zero_point) for y in x.inputs], x.shape, **x.attrs)
            else:
                quantized = cast(cast(x, FLOAT32) * (1 / step) + zero_point, UINT8)
            self._quantized_arrays[key] = quantized
        return self._quantized_arrays[key]
