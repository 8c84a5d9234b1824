"""A formula as a graph of raw parameters, at the points that all curves share."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.features.base import FeatureFunction, require_feature_function
from phifit.features.context import BuildContext
from phifit.features.param import Param
from phifit.fitting.coupling import find_graph_coupling
from phifit.fitting.formulas.parameters import find_formula_parameters
from phifit.graph.callback import get_untraced_reason
from phifit.graph.node import PARAMETER, Array, Node, as_per_row, constant
from phifit.graph.traversal import find_nodes, substitute_nodes
from phifit.solvers.batch.lm import predict_curves
from phifit.solvers.search.expression import Expression


@dataclass(frozen=True)
class CurveFormula:
    """The graph `prediction` of one point, which reads `points` and the vector theta.

    Attributes
    ----------
    function : FeatureFunction
        A built copy of the user's formula.
    params : dict of Param
        The user's parameters by name.
    indexes : dict of array
        The indexes in theta of each parameter that is not a constant, in the parameter's shape.
    initial_theta, lower, upper : array
        An initial value is NaN if the parameter has none.
    """

    function: FeatureFunction
    params: Mapping[str, Param]
    prediction: Node
    points: Mapping[str, Array]
    indexes: Mapping[str, Array]
    initial_theta: Array
    lower: Array
    upper: Array

    @property
    def point_count(self) -> int:
        return len(self.points["X"])

    @cached_property
    def expression(self) -> Expression:
        return Expression(self.prediction, self.points, len(self.lower))

    def predict(self, theta: Array) -> Array:
        return predict_curves(self.prediction, self.points, theta)

    def is_feasible(self, theta: Array) -> Array:
        """Return whether each row of `theta` is within the bounds."""
        return np.asarray(((theta >= self.lower) & (theta <= self.upper)).all(axis=1))

    def replace_points(self, x: Any) -> CurveFormula:
        _require_point_rows(x)
        return _trace_formula(self.function, self.params, x)

    def require_consistent(self, other: CurveFormula, theta: Array) -> None:
        """Raise ValueError if the points of `other` change the curve of a row of `theta`, as in `x - x.min()`."""
        if not get_untraced_reason([self.prediction]):
            return
        for row in theta:
            constants = {
                node: constant(row[node.attrs["start"] :][: node.size].reshape(node.shape))
                for node in find_nodes([self.prediction], PARAMETER)
            }
            (output,) = substitute_nodes([self.prediction], constants)
            if coupling := find_graph_coupling(repr(self.function), output, self.points["X"]):
                coupling.require_consistent(other.points["X"], "the formula with `params`")


def build_curve_formula(curve: FeatureFunction, x: Any, names_by_curve: Collection[str]) -> CurveFormula:
    """Trace `curve` at `x`. A fixed parameter in `names_by_curve` is part of theta, so that it can differ by curve."""
    if callable(curve) and not isinstance(curve, FeatureFunction | type):
        raise TypeError(f"curve must be a formula, such as pf.Function({getattr(curve, '__name__', 'fn')}).")
    require_feature_function(curve, "fit_curves")
    _require_point_rows(x)
    function = copy.deepcopy(curve)
    locations = find_formula_parameters(function)
    params = {name: copy.copy(owner[key]) for name, (owner, key) in locations.items()}
    if unknown_names := [name for name in names_by_curve if name not in params]:
        raise ValueError(f"initial_params has the unknown names {unknown_names}. The parameters are {list(params)}.")
    if grouped_names := [name for name, param in params.items() if param.by is not None]:
        raise ValueError(f"fit_curves fits each curve separately, so {grouped_names} cannot have `by`. Use Regressor.")
    for name in names_by_curve:
        owner, key = locations[name]
        owner[key].fixed = False
    return _trace_formula(function.build(x), params, x)


def _require_point_rows(x: Any) -> None:
    if len(shape := np.shape(x)) > 2:
        raise ValueError(
            f"x must have the shape (points,) or (points, inputs), got {shape}. For images, flatten the pixels: "
            "x = np.indices((height, width)).reshape(2, -1).T and Y = images.reshape(-1, height * width)."
        )


def _trace_formula(function: FeatureFunction, params: Mapping[str, Param], x: Any) -> CurveFormula:
    schema = function.get_input_schema()
    assert schema is not None
    context = BuildContext(InMemoryDataset({"X": schema.encode(x, "fit_curves")}), schema)
    output = function.build_output(context)
    if output.raw.size != 1:
        raise ValueError(
            f"fit_curves needs one value for each point, but {function!r} returns {output.raw.shape}. "
            "All curves share x, whose rows are the points and whose columns are the inputs."
        )
    table = context.table
    indexes = {}
    initial_theta, lower, upper = np.full((3, table.size), np.nan)
    for name, location in find_formula_parameters(function).items():
        if (block := table.find_block(*location)) and not block.is_fixed:
            param = params[name]
            indexes[name] = np.arange(table.size)[block.span].reshape(param.value.shape)
            initial_theta[indexes[name]] = param.value if param.has_value else np.nan
            lower[indexes[name]] = param.value if param.fixed else param.lower
            upper[indexes[name]] = param.value if param.fixed else param.upper
    if np.isnan(lower).any():
        raise ValueError(f"fit_curves fits only the parameters of pf.Function, but {function!r} has others.")
    if not table.size:
        raise ValueError(f"{function!r} has no free parameter to fit.")
    points = {"X": np.asarray(context.rows["X"], float)}
    return CurveFormula(function, params, as_per_row(output.raw), points, indexes, initial_theta, lower, upper)
