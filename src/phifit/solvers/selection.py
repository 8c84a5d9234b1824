"""The registry of solvers, and the automatic selection of a solver, its precision and its iteration limit."""

import math

import numpy as np

from phifit.engine.cost import COST_PER_SECOND
from phifit.graph.node import INPUT
from phifit.graph.traversal import sort_topologically
from phifit.solvers import adam, lbfgs, linear, lm
from phifit.solvers.partial_fit_state import PartialFitState
from phifit.solvers.problem import Problem
from phifit.solvers.quadratic import MAX_PARAMETER_COUNT, has_quadratic_loss
from phifit.solvers.resumption import Solver

# A solver reports each iteration to the loop, and ends by raising `Termination`.
SOLVERS: dict[str, Solver] = {
    "linear": linear.solve,
    "lm": lm.solve,
    "lbfgs": lbfgs.solve,
    "adam": adam.solve,
}

_MAX_LM_STEP_COST = 0.1 * COST_PER_SECOND
# The default budget of a convolutional or recurrent network, and the step count that it gets in any case.
_MAX_SHARED_WEIGHT_COST = 100 * COST_PER_SECOND
_MIN_SHARED_WEIGHT_STEP_COUNT = 200
_MAX_FULL_BATCH_ROW_COUNT = 2000
_MAX_FULL_BATCH_PARAMETER_COUNT = 250_000
_MAX_MATRIX_ENTRY_COUNT = 1e8
_MAX_NEW_STREAM_PARAMETER_COUNT = 500  # every batch, however small, costs several factorizations of this size


def choose_solver(problem: Problem, requested: str, state: PartialFitState | None) -> tuple[str, str]:
    """Return the solver's name and the rationale for it. `state` is None except in `partial_fit`."""
    if requested != "auto":
        if requested not in SOLVERS:
            raise ValueError(f"solver must be one of {['auto', *SOLVERS]}, got {requested!r}.")
        return requested, "as requested"
    if problem.training_prediction:
        return "adam", "Dropout and truncation act only on minibatches"
    sizes = f"{problem.size:,} parameters on {len(problem.rows):,} rows"
    if problem.is_convex and problem.likelihood.is_least_squares and not find_incompatibility(problem, "linear", state):
        return "linear", f"only the readout is free: {sizes}"
    if state:
        return "lm" if _can_stream_by_lm(problem, state) else "adam", "the rows come in batches"
    if problem.has_shared_weights and not problem.untraced_reason:
        return "adam", f"weights are shared over steps or pixels: {sizes}"
    if _is_lm_affordable(problem) and not find_incompatibility(problem, "lm", state):
        return "lm", f"a Gauss-Newton step is affordable for {sizes}"
    is_small = len(problem.rows) <= _MAX_FULL_BATCH_ROW_COUNT and problem.size <= _MAX_FULL_BATCH_PARAMETER_COUNT
    if problem.is_convex or is_small or problem.untraced_reason or problem.has_ode:
        return "lbfgs", f"too large for Gauss-Newton, but suited to full batches: {sizes}"
    return "adam", f"too large for Gauss-Newton or full batches: {sizes}"


def choose_dtype(problem: Problem, solver: str, requested: str | None) -> str:
    """Return the precision. By default only Adam uses float32, and only on standardized inputs and parameters."""
    if problem.untraced_reason or problem.has_ode:
        return "float64"
    if requested or solver != "adam" or not problem.is_all_well_scaled:
        return requested or "float64"
    inputs = (node for node in sort_topologically([problem.prediction]) if node.op is INPUT)
    has_raw_inputs = any(np.isscalar(node.attrs["scale"]) for node in inputs)
    return "float64" if has_raw_inputs else "float32"


def _is_lm_affordable(problem: Problem) -> bool:
    return problem.matrix_cost <= max(_MAX_LM_STEP_COST, 10 * problem.pass_cost)


def _can_stream_by_lm(problem: Problem, state: PartialFitState) -> bool:
    max_size = MAX_PARAMETER_COUNT if state.total_weight else _MAX_NEW_STREAM_PARAMETER_COUNT
    is_affordable = problem.size <= max_size and _is_lm_affordable(problem)
    return has_quadratic_loss(problem) and is_affordable and state.adam_moments is None


def find_incompatibility(problem: Problem, solver: str, state: PartialFitState | None) -> str | None:
    """Return the reason why `solver` cannot solve `problem`, or None if it can."""
    if solver == "adam" and problem.untraced_reason:
        return problem.untraced_reason
    if solver == "adam" and problem.has_ode:
        return "each minibatch would integrate the ODE again; use 'lm' or 'lbfgs'"
    if state and (solver == "lbfgs" or (solver == "lm" and not has_quadratic_loss(problem))):
        return "it needs all rows at once; use solver='auto' for partial_fit"
    if solver == "linear":
        if problem.readout is None or not problem.likelihood.is_least_squares:
            return "it fits only a readout under squared loss; use 'lm'"
        if problem.has_bounded_readout:
            return "it does not support the nonnegative weights of a monotone spline; use 'lm'"
        if state and state.total_weight and state.normal_equations is None:
            return "the previous fit stored no normal equations to add this batch to; use solver='auto'"
        feature_count = problem.readout.features.size
        entry_count = feature_count * (feature_count if state else min(feature_count, len(problem.rows)))
    else:
        is_dense = solver == "lm" and problem.block_indexes is None
        entry_count = problem.size * min(problem.size, problem.residual_count) if is_dense else 0
    if entry_count > _MAX_MATRIX_ENTRY_COUNT:
        return f"its matrices would need about {entry_count * 8 * 4 / 1e9:,.1f} GB; use 'lbfgs' or 'adam'"
    return None


def choose_max_iter(problem: Problem, solver: str, batch_size: int | None, *, is_streaming: bool) -> int:
    """Return the default iteration limit, which for Adam counts epochs."""
    if is_streaming and solver == "adam":
        return 1
    if solver == "adam":
        row_count = len(problem.rows)
        epoch_count = adam.choose_epoch_count(row_count, batch_size)
        if not problem.has_shared_weights:
            return epoch_count
        # A row of many steps or pixels is expensive, and fewer rows than the SIMD width cost as much as a full vector.
        affordable_count = _MAX_SHARED_WEIGHT_COST / (problem.pass_cost * max(1, 16 / row_count))
        min_count = _MIN_SHARED_WEIGHT_STEP_COUNT * adam.choose_batch_size(row_count, batch_size) / row_count
        return min(epoch_count, math.ceil(max(10, affordable_count, min_count)))
    if solver == "lm":
        return 500 if problem.is_all_well_scaled or problem.size > 50 else 2000
    return 2000
