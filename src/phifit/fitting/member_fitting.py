"""Fits one ensemble member: builds its network and calls the solver."""

from dataclasses import replace
from functools import partial

import numpy as np

from phifit.data.splitting import hold_out_within_groups
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.threads import ThreadPool
from phifit.features.base import FeatureFunction
from phifit.fitting.grouped_fit import fit_random_effects, validate_grouped_fit
from phifit.fitting.initialization import initialize_network, move_into_loss_domain
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.network import Network
from phifit.fitting.refinement.design_effects import apply_feature_design_effects
from phifit.fitting.refinement.horizons import fit_early_rows
from phifit.fitting.refinement.noise_level import propose_likelihood
from phifit.fitting.refinement.restarts import propose_steep_start
from phifit.fitting.refinement.temperature_scaling import (
    calibrate_member,
    calibrate_on_new_groups,
    compute_scaled_loss,
    has_few_groups,
    may_be_overconfident,
    should_scale_on_new_groups,
)
from phifit.fitting.refinement.truth_tables import is_truth_table, reproduce_truth_table, weaken_penalty
from phifit.fitting.refinement.warm_start import select_warm_or_cold_start
from phifit.records import replace_fields
from phifit.solvers.partial_fit_state import PartialFitState
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.selection import choose_solver
from phifit.solvers.solve import solve_problem

_MAX_NOISE_REFIT_COUNT = 12
_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_ROW_COUNT = 20_000
_MIN_EARLY_STOPPING_ROW_COUNT = 200


def fit_member(
    features: FeatureFunction,
    has_readout: bool,
    job: Job,
    rng: np.random.Generator,
    thread_pool: ThreadPool,
    *,
    estimate_noise: bool = True,
    calibrate: bool = False,
    network: Network | None = None,
    partial_fit_state: PartialFitState | None = None,
) -> Member:
    """Build the network of `features` and solve for its parameters.

    Parameters
    ----------
    estimate_noise : bool
        Whether to alternate fits with estimates of the noise level until they agree, if the loss depends on it.
    calibrate : bool
        Whether to correct what `l2="auto"` cannot regularize within one fit: truth tables and overconfident logits.
    network : Network, optional
        A fitted network to continue from, in place of a new one.
    partial_fit_state : optional
        The state left by earlier batches, if the job's rows are one batch of a stream.
    """
    calibrate = calibrate and job.options.l2 is None and not job.validation_rows and job.options.max_iter != 0
    calibrate = calibrate and not job.task.likelihood.is_multilabel
    has_truth_table = calibrate and is_truth_table(job.rows, has_classes=job.task.classes is not None)
    if has_truth_table := has_truth_table and initialize_network(features, has_readout, job, rng).is_network:
        job = weaken_penalty(job)

    if network is None and features.find_group_keys():
        network = initialize_network(features, has_readout, job, rng)
        validate_grouped_fit(network.features, network.parameter_table, job, is_streaming=bool(partial_fit_state))

    current_job = job
    is_split_by_row = False
    for remaining_refits in reversed(range(1 + estimate_noise * _MAX_NOISE_REFIT_COUNT)):
        # Trees are fitted only by a new initialization.
        if network is None or not (network.parameter_table.size or partial_fit_state):
            network = initialize_network(features, has_readout, current_job, rng)
        is_first_fit = current_job is job
        if network.boosting_reports and not network.parameter_table.size:
            member = _build_tree_member(network, current_job, partial_fit_state)
        else:
            current_job = apply_feature_design_effects(current_job, network)
            problem = network.create_problem(current_job.task, job.rows, thread_pool)
            problem.has_explicit_features = job.options.has_explicit_features
            problem.pretraining_loss = job.warm_start.loss if job.warm_start else 0.0
            if problem.likelihood.is_custom:
                move_into_loss_domain(network, problem)
            # The solver is selected on all rows, before any are held out.
            solver, solver_reason = choose_solver(problem, job.options.solver, partial_fit_state)
            is_scaled = calibrate and should_scale_on_new_groups(network, job)
            is_split_by_row = is_scaled and has_few_groups(job)
            validation_rows = job.validation_rows
            if not partial_fit_state:
                problem, validation_rows = _split_rows(problem, solver, job, rng, within_groups=is_split_by_row)
            options = replace_fields(job.options, solver=solver)
            components = None
            is_scaled = is_scaled and bool(validation_rows) and not is_split_by_row
            is_new_grey_box = problem.is_network and problem.has_ode and not (problem.is_anchored or partial_fit_state)
            if is_new_grey_box and is_first_fit and solver == "lm" and options.max_iter is None:
                network.theta = fit_early_rows(problem, network.theta, job.deadline)
            if problem.random_effect_indexes and options.max_iter != 0:
                result, components = fit_random_effects(problem, network.theta, options, job)
            else:
                result = solve_problem(
                    problem,
                    network.theta,
                    options,
                    rng=rng,
                    deadline=job.deadline,
                    partial_fit_state=partial_fit_state,
                    validation_rows=validation_rows if _uses_validation(problem, job) else None,
                    score_validation_rows=partial(compute_scaled_loss, network, job) if is_scaled else None,
                    propose_start=partial(propose_steep_start, network, problem),
                    observer=job.create_observer(network, current_job) if job.create_observer else None,
                )
            network.theta = result.theta
            result.report.choice = solver_reason
            member = Member(
                network,
                result.report,
                current_job.task.likelihood,
                job.options.l2 is None and not components,
                result.partial_fit_state,
                validation_rows,
                penalty=result.penalty,
                score=result.score,
                variance_components=components,
            )
            if is_scaled:
                calibrate_on_new_groups(member, job)
        can_refit = remaining_refits and job.deadline.has_time_left()
        if not (can_refit and (likelihood := propose_likelihood(member, job, thread_pool))):
            break
        current_job = job.replace_likelihood(likelihood)

    if not partial_fit_state:
        fit_once = partial(fit_member, has_readout=has_readout, rng=rng, thread_pool=thread_pool, estimate_noise=False)
        member = select_warm_or_cold_start(member, features, job, fit_once)
    refit = partial(fit_member, features, has_readout, rng=rng, thread_pool=thread_pool)
    if has_truth_table:
        return reproduce_truth_table(member, job, refit)
    if (is_split_by_row and member.validation_rows) or (calibrate and may_be_overconfident(member, job)):
        calibrate_member(member, job, refit, rng)
    return member


def _build_tree_member(network: Network, job: Job, partial_fit_state: PartialFitState | None) -> Member:
    """Return the member for trees alone, which the boosting stage has already fitted."""
    partial_fit_state = partial_fit_state or PartialFitState(job.rows.total_weight)
    no_penalty = Penalty.from_priors(0, [], 0.0, is_tunable=False)
    return Member(
        network,
        network.boosting_reports[-1],
        job.task.likelihood,
        False,
        partial_fit_state,
        job.validation_rows,
        penalty=no_penalty,
    )


def _split_rows(
    problem: Problem, solver: str, job: Job, rng: np.random.Generator, *, within_groups: bool
) -> tuple[Problem, InMemoryDataset | None]:
    """Return the problem on the training rows, and the rows that are held out for early stopping."""
    if job.validation_rows or not _should_stop_early(problem, solver, job):
        return problem, job.validation_rows
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_ROW_COUNT / len(problem.rows))
    if within_groups and isinstance(problem.rows, InMemoryDataset):
        fitted_rows, held_out_rows = hold_out_within_groups(problem.rows, job.schema, fraction, rng)
        return replace(problem, rows=fitted_rows), held_out_rows
    training_rows, validation_rows = job.hold_out_rows(problem.rows, fraction, rng)
    return replace(problem, rows=training_rows), validation_rows


def _should_stop_early(problem: Problem, solver: str, job: Job) -> bool:
    if not _uses_validation(problem, job) or job.options.max_iter == 0:
        return False
    if job.options.early_stopping is None:
        return solver == "adam" and len(problem.rows) >= _MIN_EARLY_STOPPING_ROW_COUNT
    if problem.untraced_reason:
        raise ValueError(f"Early stopping cannot hold rows out: {problem.untraced_reason}.")
    return solver != "linear" and len(problem.rows) > 1


def _uses_validation(problem: Problem, job: Job) -> bool:
    """Return whether the solver monitors validation rows. By default only a neural network does.

    Other problems have a unique solution, and should converge to it.
    """
    return problem.is_network if job.options.early_stopping is None else job.options.early_stopping
