"""The solution of a system as a node, and its forward sensitivities as another.

The inputs are times `(points,)` and operands `(size, 1 or points)`, whose concatenation is the system's arguments.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from phifit.engine.forking import defer_fork
from phifit.engine.ode.system import OdeSystem
from phifit.engine.ode.trajectories import Solution, SolverLimits, group_points
from phifit.graph.elementwise import multiply_no_nan
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import flatten, get_flat_indexes, reshape, sum_over, take, unbroadcast
from phifit.graph.node import Array, Node, Primitive, add_optional, as_per_row
from phifit.graph.traversal import deduplicate_nodes, find_nodes, sort_topologically, substitute_nodes
from phifit.graph.validation import VALIDATORS
from phifit.graph.vectorize import VECTORIZATION_RULES

_MAX_CACHED_SIZE = 1 << 21  # of the latest sensitivities, which the loss and each output's Jacobian share
_DURATION_TOLERANCE = 1e-2  # as a fraction of the points; above the error of a converged fit


class IntegrationError(ValueError):
    """A trajectory diverged, exceeded the step limit, or was requested before its start."""


class _IntegrationOp(Primitive):
    """A point at which the integration has failed is NaN, so that a solver rejects the trial step."""

    is_host_call = True

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        size, point_count = node.shape
        row_count = max((len(a) for x, a in zip(node.inputs, arrays, strict=True) if x.is_per_row), default=1)
        values = self.solve_points(node, arrays).values if row_count else np.empty(0)
        values = values.reshape(row_count, point_count, size).transpose(0, 2, 1).astype(arrays[0].dtype)
        return values if node.is_per_row else values[0]

    def solve_points(self, node: Node, arrays: Sequence[Array]) -> Solution:
        batches = [a if x.is_per_row else a[None] for x, a in zip(node.inputs, arrays, strict=True)]
        settings = node.attrs["system"], self is SENSITIVITIES, node.attrs["limits"]
        if self is SENSITIVITIES and node.shape[1] == 1 and len(batches[0]) * node.size <= _MAX_CACHED_SIZE:
            return _solve_serialized(*settings, *[(x.shape, x.dtype, x.tobytes()) for x in batches])
        return _solve_batches(*settings, batches)


def _solve_batches(
    system: OdeSystem, has_derivatives: bool, limits: tuple[float, int], batches: Sequence[Array]
) -> Solution:
    with defer_fork():
        from phifit.engine.ode.integrator import get_integrator_pool  # a model without an ODE may not need LLVM

    trajectories = group_points(batches[0], batches[1:])
    return get_integrator_pool(system, has_derivatives).run(trajectories, SolverLimits(*limits))


@lru_cache(2)
def _solve_serialized(
    system: OdeSystem,
    has_derivatives: bool,
    limits: tuple[float, int],
    *batches: tuple[tuple[int, ...], np.dtype, bytes],
) -> Solution:
    arrays = [np.frombuffer(content, dtype).reshape(shape) for shape, dtype, content in batches]
    return _solve_batches(system, has_derivatives, limits, arrays)


class SolutionOp(_IntegrationOp):
    """The state at each time, of shape `(states, points)`."""

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        terms = (
            sum_over(multiply_no_nan(partial, reshape(tangent, (partial.shape[0], 1, tangent.shape[-1]))), [0])
            for partial, tangent in zip(_build_partials(node), tangents, strict=True)
            if tangent
        )
        return (total := add_optional(terms)) and reshape(total, node.shape)

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        for partial, source, is_needed in zip(_build_partials(node), node.inputs, needs_grad, strict=True):
            gradient = sum_over(multiply_no_nan(partial, cotangent), [1]) if is_needed else None
            yield gradient and unbroadcast(reshape(gradient, partial.shape[::2]), source.shape)


class SensitivitiesOp(_IntegrationOp):
    """The state, its derivative by each argument and its derivative by the time, concatenated for each time."""

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        raise ValueError("This operation needs second derivatives of an ODE's solution, which are not available.")

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        return [self.jvp(node, [])]


SOLUTION = SolutionOp("ode_solution")
SENSITIVITIES = SensitivitiesOp("ode_sensitivities")


def integrate_system(system: OdeSystem, time: Node, operands: Sequence[Node]) -> Node:
    """Return the state at `time`. The elements of `operands` are the system's arguments, and there is at least one."""
    inputs = [reshape(time, (1,)), *(reshape(x, (x.size, 1)) for x in operands)]
    return flatten(SOLUTION(inputs, (system.state.size, 1), system=system, limits=tuple(SolverLimits())))


def find_solutions(outputs: Iterable[Node]) -> list[Node]:
    return find_nodes(outputs, SOLUTION)


def compute_elapsed_times(output: Node, inputs: Mapping[str, Array], row_count: int) -> Array:
    """Return each row's time since the start, for the first integration in `output`."""
    solution = find_solutions([output])[0]
    times = as_per_row(solution.inputs[0])
    values: dict[Node, Array] = {}
    evaluate_nodes(sort_topologically([times]), values, inputs, row_count, float)
    return np.nan_to_num(values[times].ravel()) - float(solution.attrs["system"].start_time)


def detect_slow_states(output: Node, theta: Array, points: Mapping[str, Array]) -> Array:
    """Return, for each row of `theta`, whether the states in `output` decay more slowly than with another row.

    Of the two equivalent optima of an oral dose, this detects the one whose absorption is slower than its elimination.
    """
    solutions = [as_per_row(node) for node in find_solutions([output])]
    durations = np.zeros(len(theta))  # the sum of each state's mean magnitude, relative to its maximum
    for index, row in enumerate(theta if solutions else []):
        values: dict[Node, Array] = {}
        point_count = max(map(len, points.values()))
        evaluate_nodes(sort_topologically(solutions), values, {"theta": row, **points}, point_count, float)
        magnitudes = np.hstack([np.abs(values[node]).reshape(point_count, -1) for node in solutions])
        durations[index] = np.sum(magnitudes.mean(axis=0) / (magnitudes.max(axis=0) + np.finfo(float).tiny))
    return np.asarray(durations > np.fmin.reduce(durations) + _DURATION_TOLERANCE)


def replace_limits(output: Node, limits: SolverLimits) -> Node:
    """Return `output` with other `limits` for each of its integrations."""
    for index in range(len(find_solutions([output]))):
        node = find_solutions([output])[index]
        replacement = SOLUTION(node.inputs, node.shape, system=node.attrs["system"], limits=tuple(limits))
        (output,) = substitute_nodes([output], {node: replacement})
    return output


def fuse_solutions(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` with each solution read from its sensitivities, if those are computed anyway."""
    if not find_solutions(outputs):
        return list(outputs)
    outputs = deduplicate_nodes(outputs)
    order = sort_topologically(outputs)
    sensitivities = {(node.inputs, *node.attrs.values()): node for node in order if node.op is SENSITIVITIES}
    replacements = {
        node: take(source, get_flat_indexes(node))
        for node in order
        if node.op is SOLUTION and (source := sensitivities.get((node.inputs, *node.attrs.values())))
    }
    return substitute_nodes(outputs, replacements)


def require_solutions(outputs: Iterable[Node], inputs: Mapping[str, Array], row_count: int) -> None:
    """Raise IntegrationError if an integration that `outputs` depend on fails."""
    values: dict[Node, Array] = {}
    for node in find_solutions(outputs):
        evaluate_nodes(sort_topologically(node.inputs, values), values, inputs, row_count, float)
        if describe_failure := SOLUTION.solve_points(node, [values[x] for x in node.inputs]).describe_failure:
            raise IntegrationError(describe_failure())


def _build_partials(solution: Node) -> list[Node]:
    """Return the derivative `(size, states, points)` of `solution` by each of its inputs."""
    state_count, point_count = solution.shape
    sizes = [x.shape[0] for x in solution.inputs[1:]]
    node = SENSITIVITIES(solution.inputs, ((2 + sum(sizes)) * state_count, point_count), **solution.attrs)
    indexes = get_flat_indexes(node).reshape(-1, *solution.shape)
    stops = 1 + np.cumsum(sizes)
    return [
        take(node, indexes[-1:]),
        *(take(node, indexes[stop - n : stop]) for n, stop in zip(sizes, stops, strict=True)),
    ]


def _vectorize_integration(node: Node, times: Node, *operands: Node) -> Node:
    point_count = max(x.shape[-1] for x in (times, *operands))
    times = flatten(times * np.ones(point_count))
    inputs = [times, *(reshape(x, (x.shape[0], x.shape[-1])) for x in operands)]
    return reshape(node.op(inputs, (node.shape[0], point_count), **node.attrs), (*node.shape, point_count))


def _is_valid_integration(node: Node, times: Node, *operands: Node) -> bool:
    system = node.attrs["system"]
    tolerance, max_step_count = node.attrs["limits"]
    (point_count,) = times.shape
    argument_count = sum(x.shape[0] for x in operands)
    return (
        system.has_valid_graphs()
        and 0 < argument_count == len(system.argument_names)
        and all(x.shape[1:] in ((1,), (point_count,)) for x in operands)
        and node.shape == (system.state.size * (1 if node.op is SOLUTION else 2 + argument_count), point_count)
        and tolerance > 0
        and 0 < max_step_count <= SolverLimits().max_step_count
    )


VALIDATORS.update(dict.fromkeys([SOLUTION, SENSITIVITIES], _is_valid_integration))
VECTORIZATION_RULES.update(dict.fromkeys([SOLUTION, SENSITIVITIES], _vectorize_integration))
