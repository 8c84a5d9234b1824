"""Levenberg-Marquardt with geodesic acceleration, variable projection of the readout, and bounds."""

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from numpy.linalg import LinAlgError

from phifit.graph.node import Array
from phifit.solvers import irls
from phifit.solvers.checkpoint import RunState
from phifit.solvers.curvature import FIXED_PRECISION, Curvature, GramMatrix, JacobianMatrix
from phifit.solvers.linearization import store_linearization
from phifit.solvers.loop import SolverLoop, Termination, TerminationReason
from phifit.solvers.marginal_likelihood import ObservationModel, PenaltyTuner
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.quadratic import (
    QuadraticLoss,
    estimate_earlier_loss,
    expand_loss,
    has_quadratic_loss,
    measure_expansion_error,
)

_INITIAL_DAMPING = 1e-2
_INITIAL_CONVEX_DAMPING = 1e-6
_MIN_DAMPING = 1e-30
_MAX_DAMPING = 1e16
_READOUT_DAMPING = 0.03  # undamped, early readout weights are large and cancel, and later steps converge slowly
_MAX_ACCELERATION_RATIO = 1.5  # the acceleration's norm divided by the velocity's
# An expensive Gauss-Newton matrix is formed in float32 while the damping exceeds its rounding error.
_MIN_FLOAT32_COST = 2e7
_MIN_FLOAT32_DAMPING = 1e-5
# The range of a parameter's damping scale, relative to its diagonal entry in the Gauss-Newton matrix.
_MIN_RELATIVE_SCALE = 1e-3
_MAX_RELATIVE_SCALE = 1e9
_REJECTIONS_BEFORE_ACCELERATION = 3
_SMALL_STEPS_TO_CONVERGE = 3
_NEGLIGIBLE_NATS = 1e-3
# Ridges relative to the diagonal, each with the reduction of the deviance that its step must reach. The second admits
# directions near the rounding error of J, so its gain must be significant.
_GAUSS_NEWTON_STAGES = ((1e-26, 1e-3), (1e-32, 10.0))
_EXACT_LOSS = 1e-20  # per unit of weight
_MAX_EXPANSION_NATS = 10.0  # lower values also warn during the first few shuffled batches
_RESUMED_ATTRIBUTES = ("damping", "_uses_acceleration", "_rejection_count", "_can_use_float32")
_EXPANSION_DETAIL = (
    "this batch moved the parameters so far that partial_fit's approximation of the earlier batches is inaccurate; "
    "shuffle the rows, start with a larger batch, or call fit on all rows"
)


@dataclass(frozen=True)
class _Iterate:
    """Parameters with their unpenalized loss, its gradient and, if the same pass computed it, `JᵀJ`."""

    theta: Array
    loss: float
    gradient: Array
    gram: GramMatrix | None = None

    def compute_objective(self, penalty: Penalty) -> float:
        return self.loss + penalty(self.theta)


class _LevenbergMarquardt:
    """Minimizes the problem's loss plus `earlier_loss` and the penalty. `total_weight` includes earlier batches."""

    def __init__(
        self, problem: Problem, penalty: Penalty, earlier_loss: QuadraticLoss | None, total_weight: float
    ) -> None:
        self.problem = problem
        self.penalty = penalty
        self.total_weight = total_weight
        self.damping = _INITIAL_CONVEX_DAMPING if problem.is_convex else _INITIAL_DAMPING
        self.best: tuple[_Iterate, Curvature] | None = None  # the loop's best iterate, if it is from this run
        self.predicted_reduction = math.inf  # of the next step, by the latest matrix
        self._earlier_loss = earlier_loss
        # Most formulas converge in a few unaccelerated steps, too few to amortize the second derivative's graph.
        self._uses_acceleration = problem.is_network
        self._rejection_count = 0
        # The relative rounding error of the loss, which grows with the terms of its sum. No smaller gain is measurable.
        self._loss_error = max(np.finfo(problem.dtype).eps / 4, math.ulp(1) * math.sqrt(len(problem.rows)) / 16)
        self._can_use_float32 = problem.is_all_well_scaled and problem.matrix_cost > _MIN_FLOAT32_COST

    def evaluate_iterate(self, theta: Array) -> _Iterate:
        """Return the iterate at `theta`, after variable projection where that applies."""
        if self._earlier_loss:
            loss, gradient = self.problem.compute_loss_and_gradient(theta)
            earlier_loss, earlier_gradient = self._earlier_loss.evaluate(theta)
            return _Iterate(theta, loss + earlier_loss, gradient + earlier_gradient)
        readout = self.problem.readout
        if readout and not self.problem.is_convex and not self.problem.has_bounded_readout:
            projected = self._project_readout(theta, readout.span)
            iterate = _Iterate(projected, *self.problem.compute_loss_and_gradient(projected))
            if not self.problem.likelihood.is_custom:
                return iterate
            # The Newton step can overshoot a custom loss's minimum or leave its domain, whatever the damping.
            if iterate.compute_objective(self.penalty) <= self.problem.compute_loss(theta) + self.penalty(theta):
                return iterate
        return self._expand_loss(theta)

    def _expand_loss(self, theta: Array) -> _Iterate:
        if self.problem.is_expansion_cheap:
            return _Iterate(theta, *self.problem.compute_expansion(theta))
        return _Iterate(theta, *self.problem.compute_loss_and_gradient(theta))

    def restore_state(self, state: RunState) -> tuple[_Iterate, Curvature | None]:
        """Continue from a checkpoint. Return its iterate, and any curvature that the last penalty update computed."""
        for name in _RESUMED_ATTRIBUTES:
            setattr(self, name, state[name])
        iterate = self._expand_loss(state["theta"])
        curvature = None
        if state["curvature_strengths"] is not None:
            self.penalty = self.penalty.replace_strengths(state["curvature_strengths"])
            curvature = self.compute_curvature(iterate)
        self.penalty = self.penalty.replace_strengths(state["strengths"])
        return iterate, curvature

    def _project_readout(self, theta: Array, readout: slice) -> Array:
        """Return `theta` after a Newton step on the readout alone, which reaches its optimum under squared loss."""
        curvature, gradient = self.problem.compute_readout_system(theta)
        penalty = self.penalty.select_span(readout)
        damping = 1e-12 * curvature.diagonal + _READOUT_DAMPING * min(1.0, self.damping) * self.problem.total_weight
        is_fixed = self.problem.is_fixed[readout]
        try:
            factor = curvature.factorize(penalty, damping + FIXED_PRECISION * self.total_weight * is_fixed)
            step = ~is_fixed * factor.solve(gradient + penalty.compute_gradient(theta[readout]))
        except LinAlgError:
            return theta
        return np.concatenate([theta[: readout.start], theta[readout] - step])

    def compute_curvature(self, iterate: _Iterate) -> Curvature:
        problem = self.problem
        penalty = self.penalty
        if self._earlier_loss:
            return self._earlier_loss.add_curvature(problem.compute_curvature(iterate.theta, False))
        if iterate.gram:
            return problem.attach_jacobian(iterate.gram, iterate.theta) if penalty.is_diagonal else iterate.gram
        # The marginal likelihood uses the undamped matrix, so there only the penalty masks rounding error.
        regularization = penalty.strengths.min() / problem.total_weight if penalty.is_tunable else self.damping
        use_float32 = self._can_use_float32 and regularization > _MIN_FLOAT32_DAMPING
        return problem.compute_curvature(iterate.theta, penalty.is_diagonal, use_float32=use_float32)

    def _compute_damping_scale(self, theta: Array, objective: float, curvature: Curvature) -> Array:
        """Return each parameter's damping scale. One of unknown scale is damped relative to its magnitude.

        Under Marquardt's diagonal scaling alone, a parameter with a small derivative would jump to a plateau and stay.
        """
        problem = self.problem
        diagonal = curvature.diagonal
        if problem.is_all_well_scaled:
            return np.full(problem.size, self.total_weight)
        scale = 200 * objective / (1e-2 + theta**2)
        scale = np.clip(scale, _MIN_RELATIVE_SCALE * diagonal, _MAX_RELATIVE_SCALE * diagonal)
        return np.where(problem.is_well_scaled | (diagonal == 0), self.total_weight, scale)

    def take_step(self, iterate: _Iterate, objective: float, curvature: Curvature) -> _Iterate | None:
        """Return an iterate with a lower `objective`, increasing the damping as needed, or None if there is none."""
        problem = self.problem
        penalty = self.penalty
        theta = iterate.theta
        gradient = iterate.gradient + penalty.compute_gradient(theta)
        scale = self._compute_damping_scale(theta, objective, curvature)
        lower, upper = problem.get_bounds(theta)
        active_bounds: Array | float = 0.0
        if problem.is_bounded:
            active_bounds = ((theta <= lower) & (gradient >= 0)) | ((theta >= upper) & (gradient <= 0))
        descent_sign = active_bounds - 1.0
        damping_factor = 2.0
        while self.damping < _MAX_DAMPING:
            try:
                factor = curvature.factorize(penalty, scale * (self.damping + FIXED_PRECISION * active_bounds))
            except LinAlgError:
                self.damping *= 10
                self._can_use_float32 = False
                continue
            velocity = descent_sign * factor.solve(gradient)
            if -(gradient @ velocity) <= self._loss_error * objective:
                return None
            step: Array | None = velocity
            is_accelerated = self._uses_acceleration and not problem.has_ode  # which has no second derivatives
            if is_accelerated and np.isfinite(rhs := problem.compute_geodesic_term(theta, velocity)).all():
                acceleration = descent_sign * factor.solve(rhs)
                is_small = scale @ acceleration**2 <= _MAX_ACCELERATION_RATIO**2 * (scale @ velocity**2)
                step = velocity + 0.5 * acceleration if is_small else None
            if step is not None:
                trial_theta = np.clip(theta + step, lower, upper) if problem.is_bounded else theta + step
                trial = self.evaluate_iterate(trial_theta)
                if trial.compute_objective(penalty) < objective and np.isfinite(trial.gradient).all():
                    self.damping = max(self.damping / 4, _MIN_DAMPING)
                    trial_gradient = trial.gradient + penalty.compute_gradient(trial.theta)
                    self.predicted_reduction = 0.5 * float(trial_gradient @ factor.solve(trial_gradient))
                    return trial
            self.damping *= damping_factor
            damping_factor *= 1.5
            self._rejection_count += 1
            if self._rejection_count >= _REJECTIONS_BEFORE_ACCELERATION and not problem.is_convex:
                self._uses_acceleration = True
        return None


def take_gauss_newton_step(
    problem: Problem, theta: Array, loss: float, gradient: Array, curvature: Curvature
) -> Array | None:
    """Return `theta` after an undamped step, or None if that gains nothing. The problem must have no penalty.

    With nearly collinear derivatives, as of a polynomial in epoch seconds, damped steps gain less than the loss's
    rounding error long before the minimum.
    """
    if not (isinstance(curvature, JacobianMatrix) and loss > _EXACT_LOSS * problem.total_weight):
        return None
    lower, upper = problem.get_bounds(theta)
    diagonal = curvature.diagonal
    is_free = (lower < theta) & (theta < upper) & (diagonal > 0)
    no_penalty = Penalty.from_priors(problem.size, [], 0.0, is_tunable=False)
    for ridge, min_deviance in _GAUSS_NEWTON_STAGES:
        try:
            factor = curvature.factorize(
                no_penalty, np.where(is_free, ridge * diagonal, 1 + FIXED_PRECISION * diagonal)
            )
        except LinAlgError:
            return None
        step = is_free * factor.solve(gradient)
        min_reduction = min_deviance * loss / problem.residual_count
        trial = np.clip(theta - step, lower, upper)
        if gradient @ step > min_reduction and problem.compute_loss(trial) < loss - min_reduction:
            return np.asarray(trial)
    return None


def solve(problem: Problem, theta: Array, penalty: Penalty, options: SolverOptions, loop: SolverLoop) -> NoReturn:
    """In a stream, a `QuadraticLoss` replaces the earlier batches. If they stored none, each batch estimates it."""
    if irls.is_applicable(problem, loop):
        irls.solve(problem, theta, penalty, options, loop)
    state = loop.partial_fit_state
    matrix = state.get_quadratic()
    earlier_loss = QuadraticLoss(theta, matrix) if state.total_weight and matrix is not None else None
    if is_estimated := bool(state.total_weight) and not earlier_loss:
        earlier_loss = estimate_earlier_loss(problem, theta, penalty, state.total_weight)
        penalty = replace(penalty, is_tunable=False)
        loop.report.notes.append("The earlier rows left no statistics, so this batch was combined approximately.")
    optimizer = _LevenbergMarquardt(problem, penalty, earlier_loss, state.total_weight + problem.total_weight)
    try:
        _run_iterations(optimizer, theta, options, loop)
    except Termination:
        if earlier_loss and optimizer.best:
            error = state.total_weight * measure_expansion_error(problem, theta, loop.best_theta)
            variance = ObservationModel.from_problem(problem, optimizer.total_weight).estimate_variance(
                optimizer.best[0].loss
            )
            if error > _MAX_EXPANSION_NATS * variance:
                raise Termination(TerminationReason.STALLED, _EXPANSION_DETAIL) from None
        raise
    finally:
        if optimizer.best and not is_estimated:
            iterate, curvature = optimizer.best
            state.set_quadratic(expand_loss(iterate.loss, iterate.gradient, curvature), is_streaming=loop.is_streaming)
            if iterate.gram and problem.likelihood.is_least_squares and penalty.is_diagonal and not problem.readout:
                store_linearization(problem, iterate.theta, iterate.gram, iterate.loss)


def _run_iterations(optimizer: _LevenbergMarquardt, theta: Array, options: SolverOptions, loop: SolverLoop) -> NoReturn:
    problem = optimizer.problem
    total_weight = optimizer.total_weight
    tuner = PenaltyTuner(problem, 4.0 if problem.is_convex else 2.0, total_weight)
    tol = options.tol if options.tol is not None else 1e-7 if problem.is_all_well_scaled else 1e-14
    iterate = optimizer.evaluate_iterate(theta)
    curvature = None
    small_step_count = 0
    if not (math.isfinite(iterate.loss) and np.isfinite(iterate.gradient).all()):
        raise Termination(TerminationReason.STALLED, "the gradient is not finite at the initial values")
    if state := loop.resumed_state:
        iterate, curvature = optimizer.restore_state(state)
        small_step_count = state["small_step_count"]
    while True:
        loop.check_limits()
        penalty = optimizer.penalty
        step_curvature = curvature or optimizer.compute_curvature(iterate)
        previous_objective = iterate.compute_objective(penalty)
        next_iterate = optimizer.take_step(iterate, previous_objective, step_curvature)
        iterate = next_iterate or iterate
        curvature = None
        objective = iterate.compute_objective(penalty)
        loop.record_iteration(iterate.theta, objective / total_weight, penalty)
        if penalty.is_tunable and not loop.is_warming_up:
            curvature = optimizer.compute_curvature(iterate)
            optimizer.penalty, score = tuner.update_penalty(penalty, iterate.theta, iterate.loss, curvature)
            loop.record_score(iterate.theta, penalty, score)
        if loop.best_theta is iterate.theta and has_quadratic_loss(problem):
            optimizer.best = iterate, curvature or step_curvature

        if next_iterate is None and penalty.is_tunable:
            optimizer.damping = min(optimizer.damping, _INITIAL_DAMPING)
        # Under a tuned penalty, a reduction far below the noise variance is statistically insignificant.
        if penalty.is_tunable and options.tol is None and (problem.is_network or problem.is_all_well_scaled):
            min_reduction = _NEGLIGIBLE_NATS * tuner.observations.estimate_variance(iterate.loss)
        else:
            min_reduction = tol * objective
        reduction = previous_objective - objective
        small_step_count = small_step_count + 1 if reduction <= min_reduction and not loop.is_warming_up else 0
        if next_iterate is None and not penalty.is_tunable:
            detail = "no step reduces the loss"
        elif problem.is_convex and not penalty.is_tunable and optimizer.predicted_reduction <= min_reduction:
            detail = f"the predicted loss reduction is {optimizer.predicted_reduction / total_weight:.1e}"
        elif small_step_count == _SMALL_STEPS_TO_CONVERGE:
            detail = f"the loss reduction per step is {reduction / total_weight:.1e}"
        else:
            if loop.on_state:
                loop.save_state(
                    **{name: getattr(optimizer, name) for name in _RESUMED_ATTRIBUTES},
                    theta=iterate.theta,
                    strengths=optimizer.penalty.strengths,
                    curvature_strengths=penalty.strengths if curvature else None,
                    small_step_count=small_step_count,
                )
            continue
        can_refine = options.tol is None and not (loop.is_streaming or penalty.is_tunable or penalty.diagonal.any())
        refined = None
        if can_refine:
            refined = take_gauss_newton_step(problem, iterate.theta, iterate.loss, iterate.gradient, step_curvature)
        if refined is None:
            raise Termination(TerminationReason.CONVERGED, detail)
        iterate = optimizer.evaluate_iterate(refined)
        small_step_count = 0
        optimizer.damping = min(optimizer.damping, _INITIAL_DAMPING)
        loop.record_checkpoint(iterate.theta)
