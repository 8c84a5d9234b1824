"""Translation of lowered nodes to ONNX operators."""

import ast
import itertools
from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from phifit.exporting.constant_pool import ConstantPool
from phifit.exporting.lowering import sort_scan_body
from phifit.exporting.op_templates import OP_TEMPLATES
from phifit.graph.node import Node, Shape

_BINARY_OPERATORS = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div",
    ast.Eq: "Equal", ast.Gt: "Greater", ast.GtE: "GreaterOrEqual", ast.Lt: "Less",
}  # fmt: skip
_EXPRESSIONS = {name: ast.parse(template.onnx, mode="eval").body for name, template in OP_TEMPLATES.items()}


def _get_element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "str" else dtype))


def make_value_info(name: str, dtype: str, shape: Shape) -> ValueInfoProto:
    """Return the declaration of a graph input or output, in which each row has `shape`."""
    return helper.make_tensor_value_info(name, _get_element_type(dtype), ["rows", *shape])


class OnnxGraphBuilder:
    """Accumulates ONNX operators. Methods take and return value names, and `value_names` has that of each node.

    No generated name is among `reserved_names`. `batch_input_name` names a value whose first axis is the row count.
    """

    def __init__(self, reserved_names: Container[str], batch_input_name: str) -> None:
        self.nodes: list[NodeProto] = []
        self.value_names: dict[Node, str] = {}
        self._unused_names = (name for index in itertools.count() if (name := f"v{index}") not in reserved_names)
        self.constants = ConstantPool(self._unused_names)
        self._operator_cache: ChainMap[tuple[object, ...], str] = ChainMap()
        self._batch_input_name = batch_input_name

    def add_op(self, op_type: str, *inputs: str, output_count: int = 1, **attributes: Any) -> str:
        """Return the first output of the operator, with common subexpression elimination."""
        if (key := (op_type, inputs, repr(attributes))) not in self._operator_cache:
            outputs = list(itertools.islice(self._unused_names, output_count))
            self._operator_cache[key] = outputs[0]
            self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return self._operator_cache[key]

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        return self.constants.add_array(np.asarray(value, dtype))

    def add_output(self, name: str, value: str, dtype: str, shape: Shape) -> ValueInfoProto:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return make_value_info(name, dtype, shape)

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        """Add the operators of the topologically sorted `nodes`."""
        for node in nodes:
            self.value_names[node] = self._add_node(node, *(self.value_names[x] for x in node.inputs))

    def cast(self, x: str, dtype: str) -> str:
        return self.add_op("Cast", x, to=_get_element_type(dtype))

    def reshape(self, x: str, shape: Shape) -> str:
        return self.add_op("Reshape", x, self._add_integers(0, *shape))  # a zero keeps the row count

    def expand(self, x: str, shape: Shape) -> str:
        """Broadcast `x` to `(rows, *shape)`."""
        row_count = self.add_op("Shape", self._batch_input_name, end=1)
        return self.add_op("Expand", x, self.add_op("Concat", row_count, self._add_integers(*shape), axis=0))

    def _add_integers(self, *values: int) -> str:
        return self.add_constant(values, np.int64)

    def _flatten(self, x: Node) -> str:
        return self.value_names[x] if len(x.shape) == 1 else self.reshape(self.value_names[x], (x.size,))

    def _clip_index(self, index: Node, length: int) -> str:
        dtype = index.attrs["dtype"]
        operands = {"a": self.value_names[index], "b": self.add_constant(length - 1, dtype)}
        clipped = self._add_expression(ast.parse("Where(a > 0, Min(a, b), 0)", mode="eval").body, operands, dtype)
        return self.cast(clipped, "int64")

    def _expand_index(self, index: Node, length: int, width: int) -> str:
        """Return `index` clipped to `length` and broadcast to `(rows, index.size, width)`."""
        column = self.add_op("Unsqueeze", self._clip_index(index, length), self._add_integers(-1))
        return self.expand(column, (index.size, width))

    def _add_node(self, node: Node, x: str = "", *others: str) -> str:
        attrs = node.attrs
        dtype = attrs["dtype"]
        match node.op.name:
            case "constant":
                return self.add_constant(attrs["value"])
            case "ones":
                return self.expand(self.add_constant(1, dtype), ())
            case "cast":
                return self.cast(x, dtype)
            case "reshape":
                return self.reshape(x, node.shape)
            case "broadcast":
                return self.expand(x, node.shape)
            case "sum" | "max":
                axes = self._add_integers(*(axis + 1 for axis in attrs["axes"]))
                return self.add_op(f"Reduce{node.op.name.title()}", x, axes)
            case "take":
                flattened = self._flatten(node.inputs[0])
                return self.add_op("Gather", flattened, self.add_constant(attrs["index"], np.int32), axis=1)
            case "concatenate":
                return self.add_op("Concat", *map(self._flatten, node.inputs), axis=1)
            case "matmul":
                matrix = self.add_op("Transpose", others[0]) if attrs["transposed"] else others[0]
                return self.add_op("MatMul", x, matrix)
            case "gather":
                table, index = node.inputs
                if table.is_per_row:
                    return self.add_op("GatherElements", x, self._expand_index(index, *table.shape), axis=1)
                return self.add_op("Gather", x, self._clip_index(index, table.shape[0]))
            case "scatter_add":
                zeros = self.expand(self.add_constant(0, dtype), node.shape)
                indexes = self._expand_index(node.inputs[1], *node.shape)
                return self.add_op("ScatterElements", zeros, indexes, x, axis=1, reduction="add")
            case "bucketize":
                reaches_edge = self.add_op("LessOrEqual", x, self.reshape(others[0], (*node.shape, 1)))
                return self.add_op("ReduceSum", self.cast(reaches_edge, dtype), self._add_integers(2), keepdims=0)
            case "scan":
                return self._add_scan(node, x, others[0])
        return self._add_elementwise(node.op.name, [x, *others], dtype)

    def _add_elementwise(self, op_name: str, operands: Sequence[str], dtype: str) -> str:
        return self._add_expression(_EXPRESSIONS[op_name], dict(zip("abc", operands, strict=False)), dtype)

    def _add_expression(self, expression: ast.expr, operands: Mapping[str, str], dtype: str) -> str:
        """Add the operators of a parsed template. `operands` maps its variables to value names."""

        def add_arguments(*arguments: ast.expr) -> list[str]:
            return [self._add_expression(argument, operands, dtype) for argument in arguments]

        match expression:
            case ast.Name(name):
                return operands[name]
            case ast.Constant(value):
                return self.add_constant(value, dtype)
            case ast.UnaryOp(ast.USub(), x):
                return self.add_op("Neg", *add_arguments(x))
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]):
                return self.add_op(_BINARY_OPERATORS[type(operator)], *add_arguments(a, b))
            case ast.Call(ast.Name("in_float32"), [ast.Name(op_type), x]):
                return self.cast(self.add_op(op_type, self.cast(add_arguments(x)[0], "float32")), dtype)
            case ast.Call(ast.Name("Mod"), arguments):
                return self.add_op("Mod", *add_arguments(*arguments), fmod=1)
            case ast.Call(ast.Name(name), arguments):
                values = add_arguments(*arguments)
                return (
                    self._add_elementwise(name, values, dtype) if name in OP_TEMPLATES else self.add_op(name, *values)
                )
        raise ValueError(f"The template expression {ast.unparse(expression)} has no translation to ONNX.")

    def _add_scan(self, node: Node, initial_state: str, items: str) -> str:
        body = node.attrs["body"]
        dtype = node.attrs["dtype"]
        outer_nodes = self.nodes
        self.nodes = []
        self._operator_cache = self._operator_cache.new_child()  # the body's values are out of scope outside it
        self.value_names |= {x: next(self._unused_names) for x in body.placeholders}
        self.add_nodes(sort_scan_body(node))
        result = self.value_names[body.output]
        state = body.placeholders[0]
        next_state = self.add_op("Slice", result, *map(self._add_integers, (0, state.size, 1)))
        body_inputs = [make_value_info(self.value_names[x], dtype, x.shape) for x in body.placeholders]
        body_outputs = [
            self.add_output(next(self._unused_names), value, dtype, shape)
            for value, shape in ((next_state, state.shape), (result, body.output.shape))
        ]
        body_graph = helper.make_graph(self.nodes, next(self._unused_names), body_inputs, body_outputs)
        self.nodes = outer_nodes
        self._operator_cache = self._operator_cache.parents
        directions = [int(node.attrs["reverse"])]
        final_state, step_outputs = itertools.islice(self._unused_names, 2)
        scan_node = helper.make_node(
            "Scan",
            [initial_state, items],
            [final_state, step_outputs],
            body=body_graph,
            num_scan_inputs=1,
            scan_input_axes=[1],
            scan_output_axes=[1],
            scan_input_directions=directions,
            scan_output_directions=directions,
        )
        self.nodes.append(scan_node)
        return step_outputs
