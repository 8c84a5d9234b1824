"""The derivative of a feature function by one of its inputs."""

import numpy as np

from phifit.features.base import Composite, FeatureFunction, require_count
from phifit.features.combinators import resolve_column_index
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.callback import get_untraced_reason
from phifit.graph.derivatives import jvp
from phifit.graph.node import INPUT, Node, constant
from phifit.graph.traversal import find_nodes


class Derivative(Composite):
    """The derivative of `f` with respect to an input column, for physics-informed fits. It shares `f`'s parameters.

    Parameters
    ----------
    f : FeatureFunction
        The function to differentiate. Its input rows must be vectors.
    column : str or int
        The name or position of the input column.
    order : int
        The number of differentiations.

    Examples
    --------
    >>> pf.Derivative(pf.Polynomial(3), order=2)([2.0])
    array([[ 0.,  2., 12.]])
    """

    def __init__(self, f: FeatureFunction, column: str | int = 0, order: int = 1) -> None:
        super().__init__(f)
        if isinstance(column, bool) or not isinstance(column, str | int | np.integer):
            raise ValueError(f"column must be the name or position of one input column, got {column!r}.")
        self.column = column
        self.order = require_count(order, "The order of Derivative")

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if len(x.z.shape) > 1:
            raise ValueError(f"{self!r} needs rows that are vectors, but they have shape {x.z.shape}.")
        index = resolve_column_index(self, self.column, x)
        if x.columns and not x.columns[index].is_continuous:
            raise ValueError(f"{self!r} needs a numeric column, but {x.columns[index].name!r} is categorical.")
        x = context.remove_basis_changes(x)
        unit = x.scale[index] ** self.order
        inner_scaling = output_scaling and AffineTransform(0 * output_scaling.shift, output_scaling.scale * unit)
        output = encode_numeric(self.sub_functions[0].build_graph(x, context, inner_scaling), context)
        derivative = output.raw
        if reason := get_untraced_reason([derivative]):
            raise ValueError(f"{self!r} needs automatic differentiation, but {reason}.")
        tangents = _build_tangents(derivative, x, index)
        for _ in range(self.order):
            derivative = jvp(derivative, tangents)
        return context.standardize(derivative)


def has_derivative(features: FeatureFunction) -> bool:
    """Return whether `features` contain a `Derivative`."""
    return any(isinstance(function, Derivative) for _, function in features.walk_functions())


def _build_tangents(output: Node, x: ScaledTensor, index: int) -> dict[Node, Node]:
    """Return the derivative, by the raw column `index` of `x`, of each node through which `output` reads `x`."""
    if not x.columns:
        direction = np.arange(x.width) == index
        return {x.z: constant(direction / x.scale), x.raw: constant(1.0 * direction)}
    # Layers read the model's input again, each with its own scaling.
    inputs = (node for node in find_nodes([output], INPUT) if node.attrs["name"] == "X")
    position = x.columns[index].position
    return {node: constant((np.arange(node.size) == position) / node.attrs["scale"]) for node in inputs}
