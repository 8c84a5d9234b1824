"""The initial parameters and penalty of each run of a solver on one problem."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.linalg import LinAlgError

from phifit.graph.node import Array
from phifit.records import replace_fields
from phifit.solvers.loop import SolverLoop, Termination, TerminationReason
from phifit.solvers.marginal_likelihood import (
    MAX_STRENGTH,
    ObservationModel,
    PenaltyTuner,
    is_tuning_affordable,
    propose_shared_slopes,
    score_slope_penalty,
)
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import GroupKind, Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.separation import is_separated

type StartProposer = Callable[[Array], tuple[Array, float] | None]

_INITIAL_STRENGTH = 1.0
_ADAM_STRENGTH = 0.1
_WEAK_STRENGTH = 1e-3
_PRETRAINED_CLASSIFIER_STRENGTH = 100.0  # under a weak penalty, it separates a dozen rows and loses its pretraining
# Prior precisions of the scaled weights of an ODE's term: a strength divided by the noise variance.
_MIN_COLLAPSED_PRECISION = 3.0  # a lower limit restarts more fits that gain nothing
_RESTART_PRECISION = 3e-3  # a higher precision collapses again more often, and a lower one overfits
_WARMUP_LENGTHS = {"lm": 15, "lbfgs": 300}  # iterations
_NEGLIGIBLE_LOSS = 1e-4  # per unit of weight; it leaves no signal for another run to fit
_REFIT_MARGIN_NATS = 1.5  # about what tuning the strengths gains by chance
_MIN_NOISE_ROW_COUNT = (
    5  # to distinguish drift from noise; a higher count fits more noise after a noiseless pretraining
)
_MAX_PRETRAINING_LOSS_RATIO = 9.0  # three standard deviations; a lower ratio fits more noise, a higher one less drift
_SEPARATION_DETAIL = (
    "the features separate the classes, completely or for some rows, so with l2=0 some coefficients have no "
    "finite estimate; use l2='auto'"
)


def iterate_starts(
    problem: Problem, theta: Array, options: SolverOptions, loop: SolverLoop, propose_start: StartProposer | None
) -> Iterator[tuple[Array, Penalty]]:
    """Yield the start of each run. The caller completes one run on `loop` before it requests the next.

    From a strong penalty the marginal likelihood can attribute an unfitted signal to noise, and from a weak one it can
    overfit. So a network is fitted from both, and the loop keeps the result with the higher marginal likelihood.
    """
    report = loop.report
    if options.max_iter == 0:
        loop.report_termination(Termination(TerminationReason.SOLVED, "max_iter=0 keeps the initial parameters"))
        return
    if problem.fixed_count == problem.size:
        loop.report_termination(Termination(TerminationReason.SOLVED, "no parameter is free"))
        return
    can_restart = options.l2 is None and report.solver in _WARMUP_LENGTHS
    can_restart = can_restart and problem.is_network and is_tuning_affordable(problem)
    is_pretrained = problem.is_at_anchor(theta)
    if can_restart and is_pretrained:
        _score_pretrained_parameters(problem, theta, loop)
    strength = _ADAM_STRENGTH if report.solver == "adam" and not is_pretrained else _INITIAL_STRENGTH
    if problem.has_ode:  # the known dynamics explain most of the signal, so a strong penalty would flatten a term
        strength = _WEAK_STRENGTH
        can_restart = can_restart and not problem.is_anchored
    yield theta, _build_penalty(problem, strength, options, loop)
    if loop.is_streaming:
        return
    if _has_separated_classes(problem, options, loop):
        loop.report_termination(Termination(TerminationReason.DIVERGED, _SEPARATION_DETAIL))
    if problem.is_convex and report.solver in _WARMUP_LENGTHS and report.reason is TerminationReason.CONVERGED:
        yield from _try_shared_slopes(problem, loop)
    if not can_restart or report.reason in (TerminationReason.MAX_ITER, TerminationReason.MAX_TIME):
        return
    if problem.has_ode:
        yield from _restart_collapsed_term(problem, theta, options, loop)
        return
    if problem.compute_loss(loop.best_theta) < _NEGLIGIBLE_LOSS * problem.total_weight:
        return
    if problem.is_anchored and problem.likelihood.is_categorical:
        _start_run("second start, with a strong penalty", loop)
        yield theta, _build_penalty(problem, _PRETRAINED_CLASSIFIER_STRENGTH, options, loop)
        return
    _start_run("second start, with a weak penalty", loop)
    yield theta, _build_penalty(problem, _WEAK_STRENGTH, options, loop)
    if propose_start and report.n_iter < loop.max_iter and (proposal := propose_start(loop.best_theta)):
        steep_theta, gain = proposal
        _start_run("third start, with steep units", loop)
        steep_theta = np.where(problem.is_fixed, theta, steep_theta)
        yield steep_theta, _build_penalty(problem, _WEAK_STRENGTH / gain**2, options, loop)


def _restart_collapsed_term(
    problem: Problem, theta: Array, options: SolverOptions, loop: SolverLoop
) -> Iterator[tuple[Array, Penalty]]:
    """Yield a start that perturbs any layer of an ODE's term that the first run shrank towards zero.

    Without biases, all units are centered on one input value. The marginal likelihood has a local maximum there, with a
    nearly linear term, because the strength of small weights grows at each update. The warmup lets them grow first.
    """
    variance = ObservationModel.from_problem(problem).estimate_variance(problem.compute_loss(loop.best_theta))
    penalty = loop.best_penalty
    is_group_collapsed = (penalty.kinds == GroupKind.OTHER) & (penalty.strengths > _MIN_COLLAPSED_PRECISION * variance)
    if not is_group_collapsed.any():
        return
    indexes = np.unique(penalty.row[is_group_collapsed[penalty.group]])
    perturbed_theta = theta.copy()
    perturbed_theta[indexes] += np.random.default_rng(0).standard_normal(len(indexes))
    perturbed_theta = np.clip(perturbed_theta, *problem.get_bounds(theta))
    initial_theta = perturbed_theta if math.isfinite(problem.compute_loss(perturbed_theta)) else theta
    _start_run("second start, with a weaker penalty", loop)
    yield initial_theta, _build_penalty(problem, _RESTART_PRECISION * variance, options, loop)


def _try_shared_slopes(problem: Problem, loop: SolverLoop) -> Iterator[tuple[Array, Penalty]]:
    """Yield a start with one strength for all slopes of a wide table, and keep its result if its score is lower."""
    report = loop.report
    theta = loop.best_theta
    separate = loop.best_penalty
    shared = propose_shared_slopes(ObservationModel.from_problem(problem), separate)
    if shared is None or loop.has_validation or not is_tuning_affordable(problem):
        return
    termination = Termination(report.reason, report.detail)
    quadratic = loop.partial_fit_state.get_quadratic()
    report.notes.append(f"A second start, with one penalty for all slopes, began after iteration {report.n_iter}.")
    loop.start_run(0)
    yield theta, shared
    if report.reason is TerminationReason.CONVERGED and loop.best_theta is not theta:
        shared_score = _score_solution(problem, loop.best_theta, loop.best_penalty)
        if shared_score < _score_solution(problem, theta, separate):
            return
    loop.best_theta = theta
    loop.best_penalty = separate
    loop.partial_fit_state.set_quadratic(quadratic, is_streaming=False)
    if report.reason is not TerminationReason.INTERRUPTED:
        loop.report_termination(termination)


def _score_solution(problem: Problem, theta: Array, penalty: Penalty) -> float:
    tuner = PenaltyTuner(problem, max_change=1.0)
    objective = problem.compute_loss(theta) + penalty(theta)
    try:
        factor, _ = tuner.factorize_hessian(penalty, theta, objective)
    except LinAlgError:
        return math.inf
    return score_slope_penalty(tuner.observations, penalty, factor, objective)


def _start_run(description: str, loop: SolverLoop) -> None:
    loop.report.notes.append(f"A {description}, began after iteration {loop.report.n_iter}.")
    loop.start_run(_WARMUP_LENGTHS[loop.report.solver])


def _build_penalty(problem: Problem, initial_strength: float, options: SolverOptions, loop: SolverLoop) -> Penalty:
    """Return the penalty for `options.l2`. A tunable one starts from the previous batch's strengths."""
    if isinstance(options.l2, Penalty):
        return replace(options.l2, is_tunable=False)
    solver = loop.report.solver
    strength = initial_strength * problem.likelihood.design_effect if options.l2 is None else options.l2
    penalty = Penalty.from_priors(
        problem.size, problem.priors, strength, is_tunable=options.l2 is None, use_roughness=solver != "adam"
    )
    penalty = replace_fields(penalty, is_explicit=problem.has_explicit_features and problem.is_convex)
    previous_strengths = None if solver == "linear" else loop.partial_fit_state.penalty_strengths
    if penalty.is_tunable and previous_strengths is not None and len(previous_strengths) == len(penalty.strengths):
        return penalty.replace_strengths(previous_strengths)
    return penalty


def _score_pretrained_parameters(problem: Problem, theta: Array, loop: SolverLoop) -> None:
    """Make the unchanged pretrained parameters a candidate. They are the solution under an infinite penalty.

    On very few rows, the marginal likelihood would attribute errors of any size to noise. The parameters are then a
    candidate only if their loss is comparable with that of the pretraining.
    """
    loss = problem.compute_loss(theta)
    observations = ObservationModel.from_problem(problem)
    is_noise_known = problem.likelihood.dispersion or problem.rows.observation_count >= _MIN_NOISE_ROW_COUNT
    if not is_noise_known and loss > _MAX_PRETRAINING_LOSS_RATIO * problem.pretraining_loss * problem.total_weight:
        return
    penalty = Penalty.from_priors(problem.size, problem.priors, MAX_STRENGTH * problem.total_weight, is_tunable=True)
    loop.record_score(theta, penalty, observations.compute_negative_log_likelihood(loss) - _REFIT_MARGIN_NATS)
    loop.start_run(0)


def _has_separated_classes(problem: Problem, options: SolverOptions, loop: SolverLoop) -> bool:
    is_unconstrained = problem.is_convex and options.l2 == 0 and not problem.is_bounded
    if not (problem.likelihood.is_categorical and is_unconstrained):
        return False
    if not (loop.deadline.has_time_left() and is_tuning_affordable(problem)):
        return False
    quadratic = loop.partial_fit_state.get_quadratic()
    return is_separated(replace(problem, dtype="float64"), loop.best_theta.astype(float), quadratic)
