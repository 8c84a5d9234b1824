"""A formula as a graph of scalars, in which each parameter and each column of data is a leaf."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np

from phifit.graph import layout
from phifit.graph.elementwise import Elementwise, sqrt
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.linearity import is_linear_in_parameters
from phifit.graph.node import PARAMETER, Array, Node, constant, input_data, parameter
from phifit.graph.products import MATMUL
from phifit.graph.traversal import deduplicate_nodes, sort_topologically

# Their NumPy implementations also accept arrays of nodes.
_STRUCTURAL_PRIMITIVES = (layout.RESHAPE, layout.BROADCAST, layout.TAKE, layout.CONCATENATE, layout.SUM, MATMUL)


class Expression:
    """The scalar form of `prediction` on the arrays `points`.

    The result of an operation that has no scalar form, such as untraced code, is replaced by the constant 1.

    Attributes
    ----------
    outputs : list of Node
        One graph for each element of the prediction.
    parameters : list of Node
        The leaf for each element of theta.
    columns : dict
        The values of each data leaf, which is a largest subexpression without parameters.
    parameter_indexes : dict
        For each node, the elements of theta that it depends on.
    first_columns : dict
        For each node, the first data leaf that it depends on, or None.
    """

    def __init__(self, prediction: Node, points: Mapping[str, Array], parameter_count: int) -> None:
        self.parameters = [parameter("theta", (), index) for index in range(parameter_count)]
        self.columns: dict[Node, Array] = {}
        self._opaque_parameters: set[Node] = set()
        self.outputs = self._expand_graph(deduplicate_nodes([prediction])[0], points)
        self.parameter_indexes = {node: frozenset([index]) for index, node in enumerate(self.parameters)}
        self.first_columns: dict[Node, Node | None] = dict.fromkeys(self.parameters)
        for node in sort_topologically(self.outputs, set(self.parameters)):
            self.parameter_indexes[node] = frozenset().union(*(self.parameter_indexes[x] for x in node.inputs))
            columns = filter(None, (self.first_columns[x] for x in node.inputs))
            self.first_columns[node] = node if node in self.columns else next(columns, None)

    def evaluate_node(self, node: Node, theta: Array, point_indexes: Array) -> Array:
        """Return the values of `node` for each row of `theta`, at the points in that column of `point_indexes`."""
        order = sort_topologically([node])
        values = {x: self.columns[x][point_indexes] for x in order if x in self.columns}
        values |= {x: theta[:, x.attrs["start"]] for x in order if x.op is PARAMETER}
        evaluate_nodes([x for x in order if x not in values], values, {}, 0, float)
        return np.broadcast_to(values[node], (len(point_indexes), len(theta)))

    def find_linear_parameters(self, is_free: Array) -> Array:
        """Return a mask of free parameters in which the prediction is jointly linear. Outer factors take precedence."""
        total = reduce(add, self.outputs)
        depths = {total: 0}
        for node in reversed(sort_topologically([total])):
            depths |= {x: max(depths.get(x, 0), depths[node] + 1) for x in node.inputs}
        selected: set[Node] = set()
        for node in sorted((x for x in self.parameters if x in depths), key=depths.__getitem__):
            is_eligible = is_free[node.attrs["start"]] and node not in self._opaque_parameters
            if is_eligible and is_linear_in_parameters(total, selected | {node}):
                selected.add(node)
        return np.array([node in selected for node in self.parameters])

    def list_periodic_arguments(self) -> list[Node]:
        """Return the arguments of sines and cosines that depend on both the data and the parameters."""
        arguments = (node.inputs[0] for node in self.first_columns if node.op.name in ("sin", "cos"))
        return list(dict.fromkeys(node for node in arguments if self.first_columns[node]))

    def find_locations(self) -> dict[int, Array]:
        """Return the values of `x` by the index in theta of each `x0` that occurs as `x - x0` or `x0 - x`."""
        return {
            location.attrs["start"]: self.columns[column]
            for node in self.first_columns
            if node.op.name == "subtract"
            for column, location in (node.inputs, node.inputs[::-1])
            if column in self.columns and location.op is PARAMETER
        }

    def list_parameter_differences(self) -> list[Node]:
        """Return the differences, such as `ka - ke`, whose operands both depend on parameters and not on the data."""
        nodes = (node for node, column in self.first_columns.items() if node.op.name == "subtract" and not column)
        return [node for node in nodes if all(self.parameter_indexes[x] for x in node.inputs)]

    def evaluate_without_data(self, node: Node, theta: Array) -> Array:
        """Return the value of `node`, which depends only on parameters, for each row of `theta`."""
        return np.asarray(self.evaluate_node(node, theta, np.zeros((1, 1), int))[0])

    def evaluate_differences(self, theta: Array) -> Array:
        """Return a column for each of `list_parameter_differences`, with a value for each row of `theta`."""
        columns = [self.evaluate_without_data(node, theta) for node in self.list_parameter_differences()]
        return np.reshape(columns, (len(columns), len(theta))).T

    def _expand_graph(self, prediction: Node, points: Mapping[str, Array]) -> list[Node]:
        values: dict[Node, Array] = {}
        elements: dict[Node, Array] = {}
        point_count = max(map(len, points.values()), default=1)

        def get_elements(node: Node) -> Array:
            if node not in elements:
                elements[node] = _to_object_array(self._create_leaves(node, values[node]), node)
            return elements[node]

        for node in sort_topologically([prediction]):
            if node.op is PARAMETER:
                elements[node] = _to_object_array(self.parameters[node.attrs["start"] :][: node.size], node)
            elif all(source in values for source in node.inputs):
                evaluate_nodes([node], values, points, point_count, float)
            else:
                elements[node] = _to_object_array(self._expand_node(node, list(map(get_elements, node.inputs))), node)
        return list(get_elements(prediction).flat)

    def _expand_node(self, node: Node, operands: Sequence[Array]) -> list[Node]:
        if isinstance(node.op, Elementwise):
            return [_apply_to_scalars(node.op, scalars) for scalars in np.broadcast(*operands)]
        if node.op in _STRUCTURAL_PRIMITIVES:
            result = node.op.compute_value(node, *operands)
            return list(result.flat)
        self._opaque_parameters.update(sort_topologically([x for operand in operands for x in operand.flat]))
        return [constant(1.0)] * node.size

    def _create_leaves(self, node: Node, values: Array) -> list[Node]:
        leaves = []
        for column in values.reshape(-1, node.size).T:
            is_constant = (column == column[0]).all()
            leaves.append(constant(column[0]) if is_constant else input_data(str(len(self.columns)), ()))
            if not is_constant:
                self.columns[leaves[-1]] = column
        return leaves


def _apply_to_scalars(op: Elementwise, scalars: Sequence[Node]) -> Node:
    """Return `op` of `scalars`, without the operations that say nothing about the scale of a parameter.

    The real part of `1j * x / a` is `0 / a`, which has the same size for any `a`. The trace of `hypot`, and so of a
    complex modulus or quotient, first compares its larger operand with the limits of the floating-point range.
    """
    factors = {"multiply": scalars, "divide": scalars[:1]}.get(op.name, ())
    if any(factor.equals_constant(0) for factor in factors):
        return constant(0.0)
    if op.name == "where" and _is_overflow_guard(scalars[0]):
        left, right = scalars[0].inputs[0].inputs
        return sqrt(left * left + right * right)
    return op(scalars)


def _is_overflow_guard(condition: Node) -> bool:
    """Return whether `condition` is `fmax(a, b) == inf`, with which the trace of `hypot` ends."""
    if condition.op.name != "equal":
        return False
    larger, limit = condition.inputs
    return larger.op.name == "fmax" and limit.equals_constant(np.inf)


def _to_object_array(scalars: Sequence[Node], node: Node) -> Array:
    """Return `scalars` in the shape of the value of `node` for one row."""
    return np.fromiter(scalars, object).reshape((1,) * node.is_per_row + node.shape)
