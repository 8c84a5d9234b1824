"""Estimates the noise level from a member's residuals, for likelihoods that depend on it."""

import math
from dataclasses import replace

import numpy as np

from phifit.data.missing_targets import compute_observed_moments
from phifit.data.statistics import compute_median_and_robust_std
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.features.derivative import has_derivative
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.graph.node import Array, as_per_row, constant
from phifit.inference.block_posterior import compute_block_posterior
from phifit.inference.posterior import compute_laplace_posterior
from phifit.inference.target_variances import MIN_TARGET_DOF, estimate_relative_variances
from phifit.solvers.likelihoods import Likelihood, MaskedSquaredLoss, NonnegativeLikelihood, WeightedSquaredLoss

_LOG_TOLERANCE = 0.15  # a smaller change of a noise level or precision is not worth a refit
_UNPENALIZED_TOLERANCE = 1e-4  # an unpenalized GLM or formula reaches the joint maximum of its likelihood
_MAX_SHAPE_ROW_COUNT = 200_000  # more rows estimate a family's shape more precisely, at 20 passes for each refit
_MIN_OBSERVED_COUNT = 10  # of a target with missing values; a model can interpolate fewer, and hide their noise
_MIN_COUNT_PER_PARAMETER = 8  # with more, leverages change a variance by less than `_LOG_TOLERANCE`, and cost a pass
_MIN_STD = 1e-8
_MAX_SAMPLE_ROW_COUNT = 20_000
# A network's refit is slow, and its residuals include lack of fit, so only a clear difference reweights its targets.
_NETWORK_LOG_TOLERANCE = math.log(4)
_MIN_NETWORK_VARIANCE = 0.005  # of a standardized target; a lower floor spends refits on nearly noiseless data


def propose_likelihood(member: Member, job: Job, thread_pool: ThreadPool) -> Likelihood | None:
    """Return the likelihood for the estimated noise level, or None if the member's is within tolerance."""
    likelihood = member.likelihood
    table = member.network.parameter_table
    if likelihood.is_robust:
        adapted = adapt_likelihood(member, job)
        ratios = adapted.get_noise_stds() / likelihood.get_noise_stds()
        return None if np.abs(np.log(ratios)).max() < _LOG_TOLERANCE else adapted
    if likelihood.is_noise_adaptive and isinstance(likelihood, NonnegativeLikelihood):
        adapted = _adapt_shape(likelihood, member, job)
        is_exact = not (member.network.is_network or member.network.boosting_reports or member.is_penalty_tuned)
        tolerance = _UNPENALIZED_TOLERANCE if is_exact or table.has_formula else _LOG_TOLERANCE
        return adapted if likelihood.measure_change(adapted) > tolerance else None
    is_formula = table.has_formula and not member.network.is_network
    sufficient_count = table.size + MIN_TARGET_DOF
    min_row_count = min(2 * table.size + 1, sufficient_count if table.has_formula else math.inf)
    is_estimable = (
        job.task.output_count > 1
        and not (job.task.is_per_step or job.task.image_shape)
        and (is_formula or len(job.rows) >= min_row_count)
    )
    if not (likelihood.is_gaussian and not likelihood.dispersion and is_estimable):
        return None
    # Targets that share parameters are weighted by the inverse of their noise variances.
    if table.has_formula and member.report.solver != "linear" and not _has_network_constraint(member, job):
        min_variance = _MIN_STD**2
        tolerance = _LOG_TOLERANCE
    elif job.options.has_explicit_features and member.network.is_network and member.report.solver in ("lm", "lbfgs"):
        min_variance = _MIN_NETWORK_VARIANCE
        tolerance = _NETWORK_LOG_TOLERANCE
    else:
        return None
    residuals, weights = _compute_residuals(member, job)
    observed_weights = weights @ ~np.isnan(residuals)
    counts = np.count_nonzero(~np.isnan(residuals), axis=0)
    if counts.min() < (1 if is_formula else min(len(residuals), _MIN_OBSERVED_COUNT, sufficient_count)):
        return None
    variances = weights @ np.nan_to_num(residuals) ** 2 / observed_weights
    is_sparse = counts.min() < _MIN_OBSERVED_COUNT  # the fit shrinks a sparse target's residuals most
    if is_formula and (is_sparse or counts.min() < _MIN_COUNT_PER_PARAMETER * table.size):
        variances = _correct_variances(variances, member, job, thread_pool)
    elif is_sparse:
        variances /= np.maximum(1 - table.size / counts, 0.5)
    precisions = 1 / np.maximum(variances, min_variance)
    precisions /= precisions.mean()
    if not np.ptp(np.log(precisions / (likelihood.get_target_weights() or 1.0))) > tolerance:
        return None
    if isinstance(likelihood, MaskedSquaredLoss):
        return replace(likelihood, target_weights=tuple(precisions.tolist()))
    return WeightedSquaredLoss(target_weights=tuple(precisions.tolist()), design_effect=likelihood.design_effect)


def _correct_variances(mean_squares: Array, member: Member, job: Job, thread_pool: ThreadPool) -> Array:
    """Return the targets' noise variances by restricted maximum likelihood, from their residuals' `mean_squares`.

    The parameters absorb a part of the noise, which does not vanish with more groups if each has its own. That part is
    largest in the target with the highest weight, so uncorrected variances would raise this weight at each refit.
    """
    task = replace(job.task, likelihood=member.likelihood)
    problem = member.network.create_problem(task, job.rows, thread_pool)
    compute_posterior = compute_laplace_posterior if problem.block_indexes is None else compute_block_posterior
    rows = _sample_rows(member, job, _MAX_SAMPLE_ROW_COUNT)
    curvature = problem.row_weight * task.likelihood.compute_hessian_diagonal(problem.prediction, problem.target)
    target_weights = np.array(task.likelihood.get_target_weights() or 1.0)
    with np.errstate(all="ignore"):
        posterior = compute_posterior(problem, member.result, task.copy_count)
        (curvatures,) = run_once([as_per_row(curvature)], {"theta": posterior.theta}, rows)
        hat_traces = np.nansum(curvatures * posterior.compute_leverages(rows, thread_pool), axis=0)
        counts = rows.frequencies @ (curvatures > 0) / task.copy_count
        dofs = np.maximum(counts - hat_traces, 0)
        square_sums = mean_squares * counts * target_weights
        pooled_variance = square_sums.sum() / max(dofs.sum(), 1)
        return np.asarray(estimate_relative_variances(square_sums, dofs) * pooled_variance / target_weights)


def _has_network_constraint(member: Member, job: Job) -> bool:
    """Return whether a target may be an equation for a network to satisfy, rather than a measurement.

    It has no noise, and a constant network can fit it exactly, so its estimated precision would grow without bound.
    """
    if not member.network.is_network:
        return False
    return has_derivative(member.network.features) or not compute_observed_moments(job.rows)[1].all()


def adapt_likelihood(member: Member, job: Job) -> Likelihood:
    """Return the likelihood for the scale or shape of the member's residuals, if it depends on them."""
    if member.likelihood.is_noise_adaptive and isinstance(member.likelihood, NonnegativeLikelihood):
        return _adapt_shape(member.likelihood, member, job)
    if not member.likelihood.is_robust:
        return member.likelihood
    stds = np.maximum(compute_median_and_robust_std(*_compute_residuals(member, job))[1], _MIN_STD)
    return member.likelihood.adapt_to_noise(stds, round(job.rows.observation_count))


def _adapt_shape(likelihood: NonnegativeLikelihood, member: Member, job: Job) -> NonnegativeLikelihood:
    rows = _sample_rows(member, job, _MAX_SHAPE_ROW_COUNT)
    (targets,) = run_once([member.network.mask_target(job.task)], {}, rows)
    outputs = member.compute_output(rows)
    if job.task.is_per_step:  # each step that is not padding becomes a row
        (mask,) = run_once([as_per_row(member.network.step_mask or constant(np.ones((targets.shape[1], 1))))], {}, rows)
        row_indexes, step_indexes = np.nonzero(mask[..., 0])
        rows = rows.select_rows(row_indexes)
        targets = targets[row_indexes, step_indexes]
        outputs = outputs[row_indexes, step_indexes]
    return likelihood.adapt_to_residuals(targets, outputs, rows)


def _sample_rows(member: Member, job: Job, max_count: int) -> InMemoryDataset:
    """Return a sample of the validation rows, or else of the training rows."""
    rows = member.validation_rows or job.rows
    return rows.sample_rows(len(rows) if member.network.untraced_reason else max_count, np.random.default_rng(0))


def _compute_residuals(member: Member, job: Job) -> tuple[Array, Array]:
    """Return the residuals and weights of a sample of the rows."""
    rows = _sample_rows(member, job, _MAX_SAMPLE_ROW_COUNT)
    return member.compute_output(rows) - run_once([member.network.mask_target(job.task)], {}, rows)[0], rows.weights
