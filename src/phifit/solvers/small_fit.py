"""A small, unpenalized least-squares problem as a batch of one curve, with no Python between its iterations."""

from typing import NoReturn

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.features.priors import Prior
from phifit.graph.node import INPUT, Array, Node
from phifit.graph.vectorize import can_vectorize
from phifit.solvers import lm
from phifit.solvers.batch.lm import CurveStatus, solve_curves
from phifit.solvers.curvature import Curvature, JacobianMatrix
from phifit.solvers.linearization import store_linearization
from phifit.solvers.loop import SolverLoop, Termination, TerminationReason
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.quadratic import expand_loss
from phifit.solvers.raw_units import remove_output_scaling

# A larger problem amortizes the Python overhead of the general solver, which also uses several threads.
_MAX_PARAMETER_COUNT = 20
_MAX_RESIDUAL_COUNT = 2000
_MAX_ITER = 5000  # trial steps; NIST's slowest problems take about 1,000
_TOLERANCE = 1e-7  # in standard errors
_ODE_TOLERANCE = 1e-4  # the integration error hides the gain of a smaller step


def is_small_fit(problem: Problem, options: SolverOptions, loop: SolverLoop) -> bool:
    """Return whether the problem suits the batched solver, and no option needs control over each iteration."""
    has_own_limits = options.max_iter is not None or options.tol is not None
    has_own_limits |= loop.deadline.has_timeout and problem.has_ode  # whose iterations can be slow
    if has_own_limits or options.verbose is True or loop.has_validation or loop.is_streaming or problem.readout:
        return False
    return (
        loop.report.solver == "lm"
        and 0 < problem.size <= _MAX_PARAMETER_COUNT
        and problem.size <= problem.residual_count <= _MAX_RESIDUAL_COUNT
        and isinstance(problem.rows, InMemoryDataset)
        and (problem.likelihood.is_least_squares or (problem.likelihood.is_gaussian and problem.has_ode))
        and problem.block_indexes is None
        and problem.target.op is INPUT
        and problem.dtype == "float64"
        and not (options.l2 or problem.well_scaled_count)
        and all(prior is Prior.UNPENALIZED for _, prior in problem.priors)
        and can_vectorize(problem.prediction)
    )


def solve(problem: Problem, theta: Array, penalty: Penalty, options: SolverOptions, loop: SolverLoop) -> NoReturn:
    """Only the last iteration enters the history. It stays empty if the model is not finite at `theta`."""
    rows = problem.rows
    assert isinstance(rows, InMemoryDataset)
    loop.check_limits()
    prediction, y, scale = _read_curve(problem, rows)
    lower, upper = problem.get_bounds(theta)
    target_weights = np.divide(problem.likelihood.get_target_weights() or 1.0, scale * scale)
    if "target_weight" in rows.arrays:
        target_weights = target_weights * rows["target_weight"]
    result = solve_curves(
        prediction,
        {name: rows[name] for name in rows.arrays if name not in ("y", "weight")},
        y.ravel(),
        theta[None],
        weights=(rows.weights[:, None] * target_weights).ravel(),
        bounds=(lower, upper) if problem.is_bounded else None,
        max_iter=_MAX_ITER,
        tol=_ODE_TOLERANCE if problem.has_ode else _TOLERANCE,
        with_factor=True,
    )
    loop.report.executor = "native"
    loop.report.is_small_fit = True
    status = result.status.item()
    if status == CurveStatus.NOT_FINITE:
        raise Termination(TerminationReason.STALLED, "the gradient is not finite at the initial values")
    theta = result.theta[0]
    loss = result.loss.item()
    loop.report.unrecorded_iteration_count = max(0, int(result.iteration_count.item()) - 1)
    loop.record_iteration(theta, loss / problem.total_weight, penalty)
    assert result.factor is not None
    curvature: Curvature = JacobianMatrix(result.factor[0].T)
    gradient = np.zeros(problem.size)
    # The factor omits fixed parameters, and nearly collinear directions that the general solver's QR can resolve.
    if 0 in result.factor[0].diagonal().tolist() or (
        problem.is_bounded and ((theta <= lower) | (theta >= upper)).any()
    ):
        gradient = problem.compute_loss_and_gradient(theta)[1]
        curvature = problem.compute_curvature(theta, True)
        refined = lm.take_gauss_newton_step(problem, theta, problem.compute_loss(theta), gradient, curvature)
        if refined is not None:
            lm.solve(problem, refined, penalty, options, loop)
    else:
        store_linearization(problem, theta, curvature, loss)
    loop.partial_fit_state.set_quadratic(expand_loss(loss, gradient, curvature), is_streaming=False)
    if status == CurveStatus.MAX_ITER:
        raise Termination(TerminationReason.MAX_ITER, f"reached {_MAX_ITER} iterations")
    if status == CurveStatus.STALLED:
        raise Termination(TerminationReason.STALLED, "the formula is not finite beyond the best parameters")
    raise Termination(TerminationReason.CONVERGED, "no step reduces the loss")


def _read_curve(problem: Problem, rows: InMemoryDataset) -> tuple[Node, Array, Array]:
    """Return the prediction, the target's values and their scale, in raw units if possible."""
    attrs = problem.target.attrs
    y = rows[attrs["name"]]
    if unscaled := remove_output_scaling(problem.prediction, problem.target):
        return unscaled[0], y, unscaled[1]
    return (
        problem.prediction,
        np.subtract(y, attrs["shift"], dtype=float) / attrs["scale"],
        np.ones(problem.target.size),
    )
