"""Evaluates an ONNX graph on a tracer. Values that do not depend on the input or on a weight stay NumPy arrays."""

import inspect
from typing import Any

import numpy as np
import onnx

from phifit.features.param import Param
from phifit.features.parameter_table import ParameterValues
from phifit.features.user_code import Trace
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.node import Array, Node, Shape, constant, input_data, parameter
from phifit.graph.tracer import Tracer
from phifit.graph.traversal import sort_topologically
from phifit.importing import layers, recurrent, tensors

OPERATORS = tensors.OPERATORS | layers.OPERATORS | recurrent.OPERATORS
# The inputs that are weights if they are constant. Other constants, such as a scaler's, are never fitted.
_WEIGHT_INPUTS = {
    **dict.fromkeys(["Gemm", "Conv", "ConvTranspose"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "LayerNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["MatMul", "PRelu", "RMSNormalization"], (1,)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3)),
}
_RANGE_PRESERVING_OPERATORS = {
    "AveragePool", "Cast", "Clip", "Flatten", "Gather", "GlobalAveragePool", "GlobalMaxPool", "Identity", "MaxPool",
    "Normalizer", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape", "Slice", "Split", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip
_PROBE_ROW_COUNT = 2
_MAX_LISTED_NAMES = 12
_MIN_PROBABILITY = 1e-37  # keeps a logarithm finite in float32


class Interpreter:
    def __init__(self, graph: Any, opset: int) -> None:
        self._graph = graph
        self._opset = opset
        self._producers = {name: node for node in graph.node for name in node.output if name}
        self._values: dict[str, Any] = {tensor.name: _read_tensor(tensor) for tensor in graph.initializer}
        self._weights: ParameterValues = {}
        self._placeholders: dict[str, Node] = {}

    def trace_output(
        self, input_name: str, shape: Shape, batch_size: int, output: str | None
    ) -> tuple[Trace, tuple[Trace, ...], ParameterValues]:
        """Return the graph of the tensor `output`, those of any logits (see `ImportedNetwork`), and the weights."""
        output = self._select_output(output)
        nodes = self._list_ancestors(output)
        if unsupported := sorted({name for name in map(_get_operator_name, nodes) if name not in OPERATORS}):
            raise ValueError(f"it needs the unsupported operators {', '.join(unsupported)}")
        x = input_data("x", tensors.require_size(shape))
        self._values[input_name] = Tracer(x)
        for node in nodes:
            try:
                self._run_node(node, batch_size)
            except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                raise ValueError(f"its {node.op_type} node {node.name or node.output[0]!r} fails: {error}") from None
        result = self._values[output]
        if not (isinstance(result, Tracer) and result.node.is_per_row):
            raise ValueError(f"its tensor {output!r} does not depend on the input")

        def build_trace(tensor: Tracer) -> Trace:
            return Trace(tuple(sort_topologically([tensor.node])), (x, *self._placeholders.values()))

        trace = build_trace(result)
        logits = self._find_logits(output)
        if not logits and (self._is_probability(output) or self._is_distribution(trace)):
            logits = _compute_log(result), _compute_log_odds(result)
        return trace, tuple(map(build_trace, logits)), self._weights

    def _is_distribution(self, trace: Trace) -> bool:
        """Return whether the output is nonnegative and sums to one on random rows, like an average of softmaxes."""
        x = trace.inputs[0]
        output = trace.apply(x, [constant(weight.value) for weight in self._weights.values()])
        rows = np.random.default_rng(0).random((_PROBE_ROW_COUNT, *x.shape))
        values: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            evaluate_nodes(sort_topologically([output]), values, {"x": rows}, len(rows), float)
            return output.shape[-1] > 1 and values[output].min() >= 0 and np.allclose(values[output].sum(-1), 1)

    def _is_probability(self, name: str) -> bool:
        """Return whether the tensor `name` selects, averages, concatenates or complements probabilities."""
        probabilities: set[str] = set()
        for node in self._list_ancestors(name):
            transform = next((x.s.decode() for x in node.attribute if x.name == "post_transform"), "NONE")
            if (
                node.op_type in ("Softmax", "Sigmoid")
                or (node.op_type == "LinearClassifier" and transform != "NONE")
                or (node.op_type in _RANGE_PRESERVING_OPERATORS and node.input[0] in probabilities)
                or (node.op_type == "Concat" and probabilities.issuperset(node.input))
                or (self._is_complement(node) and node.input[1] in probabilities)
            ):
                probabilities.update(node.output)
        return name in probabilities

    def _is_complement(self, node: Any) -> bool:
        """Return whether `node` subtracts a tensor from the constant 1."""
        minuend = self._values[node.input[0]] if node.op_type == "Sub" else None
        return isinstance(minuend, np.ndarray) and bool((minuend == 1).all())

    def _find_logits(self, name: str) -> tuple[Any, ...]:
        """Return the class logits and the label logits of the tensor `name`, if its operator is a link function."""
        node = self._producers.get(name, onnx.NodeProto())
        match node.op_type, [self._get_producer_type(key) for key in node.input]:
            case "Softmax", _:
                return self._values[node.input[0]], _compute_log_odds(self._values[name])
            case "LogSoftmax", _:
                return self._values[name], _compute_log_odds(np.exp(self._values[name]))
            case "Sigmoid", _:
                log_odds = self._values[node.input[0]]
                return -np.logaddexp(0, -log_odds), log_odds
            case "Concat", ["Sub", "Sigmoid"] if node.input[1] == self._producers[node.input[0]].input[1]:
                return self._find_logits(node.input[1])  # scikit-learn's [1 - p, p]
            case "Cast" | "Flatten" | "Identity" | "Reshape" | "Squeeze", _:
                return self._find_logits(node.input[0])
            case _:
                return ()

    def _get_producer_type(self, name: str) -> str:
        return str(self._producers[name].op_type) if name in self._producers else ""

    def _select_output(self, name: str | None) -> str:
        if name is not None and name not in self._producers:
            raise ValueError(f"it has no tensor {name!r}. The last ones are {[*self._producers][-_MAX_LISTED_NAMES:]}")
        for value in self._graph.output if name is None else ():
            producer = self._producers.get(value.name)
            if producer and producer.op_type == "ZipMap":  # scikit-learn's probabilities by class
                return str(producer.input[0])
            if producer and self._is_stacking_targets(producer):
                return str(producer.input[0])
            if value.type.tensor_type.elem_type in tensors.FLOAT_TYPES:
                return str(value.name)
        if name is None:
            raise ValueError("it has no floating-point output. Name a tensor as output")
        return name

    def _is_stacking_targets(self, node: Any) -> bool:
        """Return whether `node` reshapes a dense layer to one column, as skl2onnx does for any number of targets."""
        is_reshape = node.op_type == "Reshape" and self._get_producer_type(node.input[0]) == "Add"
        return is_reshape and np.array_equal(self._values.get(node.input[1], ()), [-1, 1])

    def _list_ancestors(self, output: str) -> list[Any]:
        needed = {output}
        nodes = []
        for node in reversed(self._graph.node):  # the checker has verified that they are in topological order
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        return nodes[::-1]

    def _run_node(self, node: Any, batch_size: int) -> None:
        name = _get_operator_name(node)
        weight_indexes = _WEIGHT_INPUTS.get(name, ())
        if name == "Add" and "MatMul" in map(self._get_producer_type, node.input):
            weight_indexes = (0, 1)
        inputs = [
            self._get_weight(key) if key and index in weight_indexes else self._values[key] if key else None
            for index, key in enumerate(node.input)
        ]
        attributes = _read_attributes(node)
        parameters = inspect.signature(OPERATORS[name]).parameters
        if unknown := attributes.keys() - parameters.keys():
            raise ValueError(f"its attributes {sorted(unknown)} are unsupported")
        context = {"batch_size": batch_size, "opset": self._opset, "output_count": len(node.output)}
        with np.errstate(all="ignore"):
            results = OPERATORS[name](*inputs, **attributes, **{k: v for k, v in context.items() if k in parameters})
        results = results if isinstance(results, tuple) else (results,)
        for key, result in zip(node.output, results, strict=False):
            self._values[key] = result

    def _get_weight(self, name: str) -> Any:
        value = self._values[name]
        if isinstance(value, Tracer) or value.dtype.kind != "f" or not value.ndim:
            return value
        if name not in self._weights:
            if not np.isfinite(value).all():
                raise ValueError(f"its weight {name!r} is not finite")
            self._weights[name] = Param(value)
            self._placeholders[name] = parameter(str(len(self._placeholders)), value.shape)
        return Tracer(self._placeholders[name])


def _compute_log(probabilities: Any) -> Any:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def _compute_log_odds(probabilities: Any) -> Any:
    return _compute_log(probabilities) - _compute_log(1 - probabilities)


def _get_operator_name(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def _read_tensor(tensor: Any) -> Any:
    array = onnx.numpy_helper.to_array(tensor)
    return array.astype(float) if tensor.data_type in tensors.FLOAT_TYPES else array


def _read_attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: _read_attribute(attribute) for attribute in node.attribute}


def _read_attribute(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _read_tensor(value)
    return value.decode() if isinstance(value, bytes) else value
