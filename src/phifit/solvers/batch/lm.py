"""Many independent small fits of one formula: a batch of curves, the starts of a search, or a single curve."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.pool import ProgramPool
from phifit.engine.program import Executor, compile_program
from phifit.engine.threads import ThreadPool
from phifit.graph.elementwise import equal, greater, multiply_no_nan, sqrt, where
from phifit.graph.layout import concatenate_flat, get_flat_indexes, split, sum_over, take
from phifit.graph.node import Array, Node, Shape, as_per_row, constant, input_data, parameter
from phifit.graph.traversal import describe_structure
from phifit.graph.vectorize import can_vectorize
from phifit.solvers.batch.formula import BatchFormula
from phifit.solvers.batch.iteration import CurveStatus as CurveStatus
from phifit.solvers.batch.iteration import (
    clip_to_bounds,
    compute_square_norms,
    compute_variances,
    minimize_loss,
    select_parameters,
)
from phifit.solvers.likelihoods import Likelihood, SquaredLoss

_MAX_CACHED_PROGRAMS = 32
_MAX_PLANNED_CURVE_COUNT = 1024  # a native plan is the same for any larger count
_POINT_PREFIX = "points."


@dataclass(frozen=True)
class BatchResult:
    """The arrays have one row for each curve.

    Attributes
    ----------
    theta : array
        The best parameters.
    variance : array
        The diagonal of `(JᵀWJ)⁻¹`. It is infinite for an unidentifiable parameter, and zero for a fixed one.
    loss : array
        The weighted loss, which is infinite if the status is `NOT_FINITE`.
    pearson_statistic : array
        The sum of the squared working residuals. Under squared loss it is twice the loss.
    observation_count : array
        The number of observations that are not missing.
    status : array
        A `CurveStatus`.
    iteration_count : array
        The number of trial steps.
    factor : array or None
        The lower-triangular L with `L Lᵀ = JᵀWJ`.
    """

    theta: Array
    variance: Array
    loss: Array
    pearson_statistic: Array
    observation_count: Array
    status: Array
    iteration_count: Array
    factor: Array | None = None


@dataclass(frozen=True)
class _ProgramKey:
    """All that a compiled program depends on.

    The outputs are `build_outputs(formula, nodes, *options)`. `arguments` has the name and row shape of each of those
    nodes, and whether it is per-row.
    """

    prediction: Node = field(compare=False)
    structure: Hashable
    build_outputs: Callable[..., list[Node]]
    options: tuple[Hashable, ...]
    arguments: tuple[tuple[str, Shape, bool], ...]
    device: str
    curve_count: int


def solve_curves(
    prediction: Node,
    points: Mapping[str, Array],
    y: Array,
    theta: Array,
    *,
    weights: Array | None = None,
    bounds: tuple[Array, Array] | None = None,
    likelihood: Likelihood | None = None,
    is_standardized: bool = False,
    max_iter: int = 200,
    tol: float = 1e-3,
    with_factor: bool = False,
    device: str = "cpu",
    thread_pool: ThreadPool | None = None,
) -> BatchResult:
    """Minimize the loss of each curve by Levenberg-Marquardt, from the initial values `theta`.

    `prediction` is a graph of one point, which reads the arrays `points` and the parameter "theta". Each of `y`,
    `theta`, `weights` and `bounds` is a vector that all curves share, or a matrix with a row for each curve. With
    `weights`, NaN in `y` is a missing observation. They multiply the loss or, if `is_standardized`, their square roots
    multiply its arguments. Equal bounds fix a parameter. A curve has converged when its Gauss-Newton step is below
    `tol` standard errors. The result of a curve does not depend on the other curves.
    """
    arrays = {"y": y, "theta": theta, "limits": np.array([max_iter, tol])}
    if weights is not None:
        arrays["weights"] = weights
    if bounds:
        arrays["lower"], arrays["upper"] = bounds
    options = likelihood or SquaredLoss(), is_standardized, with_factor
    packed = _run_program(_build_solution, options, prediction, points, arrays, device, thread_pool)
    size = theta.shape[-1]
    loss, pearson_statistic, observation_count, status, iteration_count = packed.T[:5]
    parameter_rows = packed[:, 5:].reshape(len(packed), -1, size)
    theta, variance = parameter_rows[:, 0], parameter_rows[:, 1]
    factor = parameter_rows[:, 2:] if with_factor else None
    return BatchResult(theta, variance, loss, pearson_statistic, observation_count, status, iteration_count, factor)


def predict_curves(
    prediction: Node, points: Mapping[str, Array], theta: Array, thread_pool: ThreadPool | None = None
) -> Array:
    """Return the observations that each row of `theta` predicts. The arguments are those of `solve_curves`."""
    return _run_program(_build_prediction, (), prediction, points, {"theta": theta}, "cpu", thread_pool)


def _run_program(
    build_outputs: Callable[..., list[Node]],
    options: tuple[Hashable, ...],
    prediction: Node,
    points: Mapping[str, Array],
    arrays: Mapping[str, Array],
    device: str,
    thread_pool: ThreadPool | None,
) -> Array:
    rows = {name: _as_floats(array) for name, array in arrays.items() if array.ndim == 2}
    shared = {name: array for name, array in arrays.items() if array.ndim == 1}
    shared |= {_POINT_PREFIX + name: array for name, array in points.items()}
    curves = InMemoryDataset(rows)
    curve_count = 1 << (len(curves) - 1).bit_length()
    if device == "cpu":  # few counts, so that few plans are built
        curve_count = min(curve_count << (curve_count.bit_length() + 1) % 2, _MAX_PLANNED_CURVE_COUNT)
    arguments = [(name, array.shape[1:], True) for name, array in rows.items()]
    arguments += [(name, array.shape, False) for name, array in shared.items()]
    structure = describe_structure(prediction)
    key = _ProgramKey(prediction, structure, build_outputs, options, tuple(arguments), device, curve_count)
    parameters = {name: array.ravel() for name, array in shared.items()}
    return _get_program_pool(key).run(parameters, curves, thread_pool or ThreadPool())[0]


def _as_floats(array: Array) -> Array:
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


@lru_cache(_MAX_CACHED_PROGRAMS)
def _get_program_pool(key: _ProgramKey) -> ProgramPool[[Mapping[str, Array], InMemoryDataset, ThreadPool], list[Array]]:
    nodes = {name: (input_data if is_per_row else parameter)(name, shape) for name, shape, is_per_row in key.arguments}
    points = {name.removeprefix(_POINT_PREFIX): node for name, node in nodes.items() if name.startswith(_POINT_PREFIX)}
    outputs = key.build_outputs(BatchFormula(key.prediction, points), nodes, *key.options)
    executor: Executor = "cuda" if key.device == "cuda" else "native" if can_vectorize(key.prediction) else "numpy"
    return ProgramPool(partial(compile_program, outputs, executor, "float64", key.curve_count))


def _build_prediction(formula: BatchFormula, nodes: Mapping[str, Node]) -> list[Node]:
    return [formula.build_prediction(nodes["theta"])]


def _build_solution(
    formula: BatchFormula, nodes: Mapping[str, Node], likelihood: Likelihood, is_standardized: bool, with_factor: bool
) -> list[Node]:
    """Return the fields of `BatchResult` as one node, scalars first, since each output has a cost in every call."""
    y = nodes["y"]
    root_weights = None
    observation_count = constant(y.size)
    if "weights" in nodes:
        is_observed = equal(y, y) * greater(nodes["weights"], 0)
        root_weights = where(is_observed, sqrt(nodes["weights"]), 0)
        observation_count = sum_over(is_observed)
    bounds = (nodes["lower"], nodes["upper"]) if "lower" in nodes else None
    theta = clip_to_bounds(nodes["theta"], bounds) if bounds else nodes["theta"]
    linearize = partial(
        formula.build_linearization,
        y=y,
        root_weights=root_weights,
        bounds=bounds,
        likelihood=likelihood,
        is_standardized=is_standardized,
    )
    state = minimize_loss(linearize, theta, bounds, *split(nodes["limits"], [(), ()]))

    is_free = greater(bounds[1], bounds[0]) if bounds else constant(1.0)
    factor = select_parameters(state.factor, is_free) if bounds else state.factor
    variances = multiply_no_nan(is_free, compute_variances(factor))
    pearson_statistic = take(compute_square_norms(state.factor), np.array(theta.size))
    scalars = state.loss, pearson_statistic, as_per_row(observation_count), state.status, state.iteration
    factors = [take(factor, get_flat_indexes(factor)[:-1, :-1])] if with_factor else []
    return [concatenate_flat([*scalars, state.theta, variances, *factors])]
