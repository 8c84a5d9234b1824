"""Sandwich covariances, for noise that is correlated within groups or whose variance the weights misspecify."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from phifit.data.duplicates import enumerate_keys
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.graph.node import Array, as_per_row, constant
from phifit.inference.block_posterior import compute_block_posterior
from phifit.inference.covariance import Covariance
from phifit.inference.posterior import MAX_NETWORK_PARAMETER_COUNT, Posterior, compute_laplace_posterior
from phifit.inference.target_variances import TargetVariances, estimate_relative_variances
from phifit.solvers.penalty import GroupKind, Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.solve import SolverResult

_BANDWIDTH_FACTOR = 3.6  # Hall and Sheather's rule at the median of normal noise, in median absolute deviations
_MAX_GROUP_LEVERAGE = 0.9  # bounds the small-sample correction of a group's score
_MAX_RELAXED_RANK = 4  # more weights estimate their common prior variance, and a weak prior would only widen intervals
_MAX_SCALE_ROW_COUNT = 20_000  # these rows estimate a standard deviation to 1%, and more are slow to sort
_MAX_TARGET_ELEMENT_COUNT = 1 << 18  # targets times squared parameters; bounds the size of a model file
_MAX_SCORE_ELEMENT_COUNT = 1 << 22  # groups times parameters; further groups are merged, which keeps them independent


def compute_posterior(
    problem: Problem, result: SolverResult, copy_count: int = 1, *, is_sample: bool = False
) -> Posterior:
    """Return the Laplace posterior, with a sandwich covariance if the rows have groups or classes have weights."""
    if problem.block_indexes is not None:
        needs_sandwich = "group" in problem.rows.shapes or problem.likelihood.is_robust or problem.likelihood.is_custom
        if not (needs_sandwich and problem.size <= MAX_NETWORK_PARAMETER_COUNT):
            return compute_block_posterior(problem, result, copy_count)
        problem = replace(problem, block_indexes=None)
    posterior = compute_laplace_posterior(problem, result, copy_count, is_sample=is_sample)
    if problem.likelihood.is_custom:
        return _apply_empirical_sandwich(posterior, problem)
    has_groups = "group" in problem.rows.shapes
    if not has_groups and _has_formula_in_network(problem) and has_dense_factor(posterior):
        return _apply_target_variances(posterior, problem)
    has_class_weights = problem.likelihood.is_categorical and "weight" in problem.rows.shapes
    if not ((has_groups or has_class_weights) and has_dense_factor(posterior)):
        return posterior
    rows, scale = _load_rows(problem)
    if has_groups:
        penalty = _relax_removed_terms(posterior, problem, result.penalty)
        if penalty is not result.penalty:
            relaxed = compute_laplace_posterior(
                problem, replace(result, penalty=penalty), copy_count, is_sample=is_sample
            )
            posterior = replace(posterior, covariance_blocks=relaxed.covariance_blocks)
        max_group_count = _MAX_SCORE_ELEMENT_COUNT // len(posterior.covariance_blocks[0].factor)
        group_ids = enumerate_keys(rows["group"])[1] % max_group_count
        if not group_ids.any():  # one group gives no estimate of the variance between groups
            return replace(posterior, dispersion=np.inf)
        bias_gradient = result.penalty.compute_gradient(result.theta) - penalty.compute_gradient(result.theta)
        return _apply_cluster_sandwich(posterior, problem, penalty, rows, group_ids, bias_gradient)
    if not has_unequal_precisions(rows):
        return posterior
    # The weight of a class label is not a precision, so the variance of the scores is estimated empirically.
    gradients, curvatures = _compute_derivatives(posterior, problem, rows)
    extra_weights = scale * (gradients**2 / rows.frequencies[:, None] - curvatures)
    return _apply_sandwich(posterior, _add_outer_products(posterior, rows, extra_weights, problem.thread_pool), 0.0)


def update_posterior(posterior: Posterior, problem: Problem, theta: Array) -> Posterior:
    """Return the posterior at `theta`, with the information of the problem's rows added to its precision."""
    if not has_dense_factor(posterior):
        return posterior
    posterior = replace(posterior, theta=theta, target_variances=None)
    rows, scale = _load_rows(problem)
    curvatures = scale * _compute_derivatives(posterior, problem, rows)[1]
    precisions = _add_outer_products(posterior, rows, curvatures, problem.thread_pool)
    return _apply_sandwich(posterior, [np.linalg.inv(precision) for precision in precisions], 0.0)


def has_unequal_precisions(rows: InMemoryDataset) -> bool:
    return bool(np.ptp(rows.weights / rows.frequencies) > 1e-9)


def has_dense_factor(posterior: Posterior) -> bool:
    return all(block.factor.size and not block.diagonal.any() for block in posterior.covariance_blocks)


def apply_relative_variances(posterior: Posterior, problem: Problem, relative_variances: Array) -> Posterior:
    """Return the posterior for noise with `relative_variances` `(rows, outputs)` times the assumed variance."""
    rows, _ = _load_rows(problem)
    extra_weights = _compute_derivatives(posterior, problem, rows)[1] * (relative_variances - 1)
    return _apply_sandwich(posterior, _add_outer_products(posterior, rows, extra_weights, problem.thread_pool), 0.0)


def apply_target_variances(posterior: Posterior, problem: Problem, result: SolverResult, copy_count: int) -> Posterior:
    """Return the posterior of a formula with the error of its targets' weights, if those are estimated.

    A target that is fitted closely by chance gets a high weight, so the covariance for known weights is too small.
    """
    is_weighted = len(problem.likelihood.get_target_weights() or ()) > 1 and not problem.likelihood.dispersion
    is_small = problem.output_count * problem.size**2 <= _MAX_TARGET_ELEMENT_COUNT
    is_joint = not (problem.random_effect_indexes or problem.is_network or posterior.readout_features)
    if not (is_weighted and is_small and is_joint and posterior.residual_dof):
        return posterior
    if problem.block_indexes is not None:
        posterior = compute_laplace_posterior(replace(problem, block_indexes=None), result, copy_count)
    if not has_dense_factor(posterior):
        return posterior
    rows, scale = _load_rows(problem)
    gradients, curvatures = _compute_derivatives(posterior, problem, rows)
    factor = posterior.covariance_blocks[0].factor
    informations = np.zeros((problem.output_count, factor.shape[1], factor.shape[1]))
    for row_slice, output, _, design in posterior.iterate_designs(rows, problem.thread_pool):
        whitened = design @ factor
        informations[output] += scale * whitened.T @ (whitened * curvatures[row_slice, output, None])
    is_observed = curvatures > 0
    dofs = np.maximum(rows.frequencies @ is_observed / copy_count - np.trace(informations, axis1=1, axis2=2), 0)
    square_sums = np.sum(gradients**2 / np.where(is_observed, curvatures, 1), axis=0)
    relative_variances = estimate_relative_variances(square_sums, dofs)
    dofs = np.maximum(dofs, 1)
    middle = np.eye(factor.shape[1]) + np.tensordot(relative_variances - 1, informations, 1)
    middle += np.tensordot(4 * relative_variances / dofs, informations - informations @ informations, 1)
    variances = TargetVariances(factor @ informations @ factor.T, dofs)
    return replace(_apply_sandwich(posterior, [middle], 0.0), target_variances=variances)


def apply_robust_variances(posterior: Posterior, problem: Problem, relative_variances: Array | None) -> Posterior:
    """Return an M-estimator's posterior for a noise scale that varies by target, weight and `relative_variances`.

    The loss has one threshold for all rows, so neither its curvature nor its score's variance scales with the weights.
    """
    likelihood = problem.likelihood
    if not has_dense_factor(posterior) or problem.is_network or len(problem.target.shape) > 1:
        return posterior
    rows, scale = _load_rows(problem)
    weights = rows.weights[:, None]
    precisions = weights / rows.frequencies[:, None]
    relative_stds = np.sqrt((1.0 if relative_variances is None else relative_variances) / precisions)
    (residuals,) = run_once([problem.target - problem.prediction], {"theta": posterior.theta}, rows)
    sample = slice(None, None, 1 + len(rows) // _MAX_SCALE_ROW_COUNT)
    stds = relative_stds * likelihood.estimate_normal_stds(
        (residuals / relative_stds)[sample], rows.frequencies[sample]
    )
    mean_curvatures, score_variances = likelihood.compute_gradient_moments(stds)
    assumed_weights = _compute_derivatives(posterior, problem, rows)[1]
    bread_weights = scale * (weights * mean_curvatures - assumed_weights)
    meat_weights = scale * (weights * precisions * score_variances / (likelihood.dispersion or 1.0) - assumed_weights)
    breads = _add_outer_products(posterior, rows, bread_weights, problem.thread_pool)
    meats = _add_outer_products(posterior, rows, meat_weights, problem.thread_pool)
    if not np.isfinite(breads).all():
        return posterior
    inverses = [np.linalg.pinv(bread, hermitian=True) for bread in breads]
    sandwiches = [inverse @ meat @ inverse for inverse, meat in zip(inverses, meats, strict=True)]
    return _apply_sandwich(posterior, sandwiches, 0.0)


def _has_formula_in_network(problem: Problem) -> bool:
    """Return whether a network and a formula's parameters are fitted to several targets of unknown noise."""
    likelihood = problem.likelihood
    has_targets = likelihood.is_gaussian and not likelihood.dispersion and problem.output_count > 1
    return has_targets and len(problem.target.shape) == 1 and problem.is_network and not problem.is_all_well_scaled


def _apply_target_variances(posterior: Posterior, problem: Problem) -> Posterior:
    """Return the posterior for each target's own noise variance, where that exceeds the pooled one.

    A noiseless target, such as an equation's residual, dilutes the pooled variance. A network can also interpolate a
    sparse target, so a lower estimate is not used.
    """
    rows, _ = _load_rows(problem)
    gradients, curvatures = _compute_derivatives(posterior, problem, rows)
    square_sums = np.sum(gradients**2 / np.maximum(curvatures, 1e-300), axis=0)
    if not square_sums.any():
        return posterior
    counts = rows.frequencies @ (curvatures > 0)
    relative_variances = square_sums / square_sums.sum() * counts.sum() / np.maximum(counts, 1e-300)
    return apply_relative_variances(posterior, problem, np.maximum(relative_variances, 1))


def _apply_empirical_sandwich(posterior: Posterior, problem: Problem) -> Posterior:
    """Return the posterior of a loss that is no likelihood, from the rows' gradients and a smoothed Hessian.

    Its dispersion is the residuals' variance, as intervals expect.
    """
    if problem.is_network or not (has_dense_factor(posterior) and posterior.residual_dof):
        return posterior
    rows, scale = _load_rows(problem)
    (residuals,) = run_once([problem.target - problem.prediction], {"theta": posterior.theta}, rows)
    dispersion = float(np.nanmean(residuals**2))
    if not dispersion > 0:
        return posterior
    gradients, assumed_weights = _compute_derivatives(posterior, problem, rows)
    bread_weights = _compute_smoothed_curvatures(posterior, problem, rows, residuals) - assumed_weights
    breads = _add_outer_products(posterior, rows, scale * bread_weights, problem.thread_pool)
    if not np.isfinite(breads).all():
        return posterior
    if "group" in rows.arrays:
        cluster_ids = enumerate_keys(rows["group"])[1]
        correction = 1 + 1 / max(cluster_ids.max(), 1e-300)
    else:
        cluster_ids = np.arange(len(rows))
        gradients = gradients / np.sqrt(rows.frequencies)[:, None]
        correction = scale * rows.observation_count * problem.targets_per_row
        correction /= posterior.residual_dof
    scores = np.zeros((len(breads), cluster_ids.max() + 1, len(breads[0])))
    for row_slice, output, block, design in posterior.iterate_designs(rows, problem.thread_pool):
        whitened = design @ posterior.covariance_blocks[block].factor
        np.add.at(scores[block], cluster_ids[row_slice], whitened * gradients[row_slice, output, None])
    # The identity less the rows' information is the penalty's part of the precision.
    priors = _add_outer_products(posterior, rows, -scale * assumed_weights, problem.thread_pool)
    sandwiches = []
    for bread, score, prior in zip(breads, scores, priors, strict=True):
        inverse = np.linalg.pinv(bread, hermitian=True)
        meat = scale * correction * score.T @ score + posterior.dispersion * prior
        sandwiches.append(inverse @ meat @ inverse / dispersion)
    return _apply_sandwich(replace(posterior, dispersion=dispersion), sandwiches, 0.0)


def _compute_smoothed_curvatures(
    posterior: Posterior, problem: Problem, rows: InMemoryDataset, residuals: Array
) -> Array:
    """Return the weighted central differences of the loss's gradient, which also detect a kink (Powell's estimator)."""
    deviations = np.abs(residuals - np.nanmedian(residuals, axis=0))
    bandwidths = _BANDWIDTH_FACTOR * np.nanmedian(deviations, axis=0) * rows.observation_count ** (-1 / 3) + 1e-12
    below, above = (
        problem.likelihood.compute_gradient(problem.prediction + sign * bandwidths, problem.target) for sign in (-1, 1)
    )
    graph = as_per_row(problem.row_weight * (above - below) / (2 * bandwidths))
    return np.nan_to_num(run_once([graph], {"theta": posterior.theta}, rows)[0])


def _load_rows(problem: Problem) -> tuple[InMemoryDataset, float]:
    """Return the problem's rows, or a sample that fits in memory, and the ratio of their total weights."""
    rows = problem.rows.load_rows(problem.rows.max_rows_in_memory, np.random.default_rng(0))
    return rows, problem.rows.total_weight / rows.total_weight


def _add_outer_products(
    posterior: Posterior, rows: InMemoryDataset, weights: Array, thread_pool: ThreadPool
) -> list[Array]:
    """Return, for each block, the identity plus the weighted outer products of the rows' whitened Jacobians."""
    sums = [np.eye(block.factor.shape[1]) for block in posterior.covariance_blocks]
    for row_slice, output, block, design in posterior.iterate_designs(rows, thread_pool):
        whitened = design @ posterior.covariance_blocks[block].factor
        sums[block] += whitened.T @ (whitened * weights[row_slice, output, None])
    return sums


def _relax_removed_terms(posterior: Posterior, problem: Problem, penalty: Penalty) -> Penalty:
    """Return `penalty` with a weak prior on the slopes and small categories that have under half a degree of freedom.

    Few groups often fail to detect a large effect, whose tuned prior then has no variance. Under the weak prior,
    those terms together have the variance of the residuals, which bounds the covariance if they outnumber the groups.
    """
    blocks = posterior.covariance_blocks
    if problem.is_network or not penalty.is_tunable or len(blocks) * len(blocks[0].factor) != penalty.size:
        return penalty
    factors = np.stack([block.factor for block in blocks], axis=1).reshape(penalty.size, -1)
    ranks = penalty.ranks / problem.output_count
    is_candidate = (penalty.kinds != GroupKind.CURVATURE) & (ranks <= _MAX_RELAXED_RANK)
    entries = np.flatnonzero(is_candidate[penalty.group])
    covariances = np.zeros(len(penalty.row))
    covariances[entries] = np.vecdot(factors[penalty.row[entries]], factors[penalty.column[entries]])
    dofs = ranks - penalty.strengths * penalty.compute_group_traces(covariances) / problem.output_count
    is_removed = is_candidate & (dofs < 0.5)
    if not is_removed.any():
        return penalty
    max_strengths = np.where(is_removed, problem.likelihood.design_effect * ranks[is_removed].sum(), np.inf)
    return penalty.replace_strengths(np.minimum(penalty.strengths, max_strengths))


def _apply_cluster_sandwich(
    posterior: Posterior,
    problem: Problem,
    penalty: Penalty,
    rows: InMemoryDataset,
    group_ids: Array,
    bias_gradient: Array,
) -> Posterior:
    """Return the posterior with a cluster-robust covariance.

    Each group's score is corrected for its leverage along that score, which approximates the jackknife (CR3).
    The unbiased CR2 estimator undercovers with few or unequal groups, since its own variance is large.
    `bias_gradient` is the gradient of the fit's penalty less that of `penalty`. Its Newton step is the bias of the fit.
    """
    likelihood = problem.likelihood
    gradients, curvatures = _compute_derivatives(posterior, problem, rows)
    group_count = group_ids.max() + 1
    size = posterior.covariance_blocks[0].factor.shape[1]
    scores = np.zeros((len(posterior.covariance_blocks), group_count, size))
    leverages = np.zeros(scores.shape[:2])
    informations = np.zeros((len(scores), size, size))
    for row_slice, output, block, design in posterior.iterate_designs(rows, problem.thread_pool):
        whitened = design @ posterior.covariance_blocks[block].factor
        np.add.at(scores[block], group_ids[row_slice], whitened * gradients[row_slice, output, None])
        informations[block] += whitened.T @ (whitened * curvatures[row_slice, output, None])
    for row_slice, output, block, design in posterior.iterate_designs(rows, problem.thread_pool):
        whitened = design @ posterior.covariance_blocks[block].factor
        projections = np.einsum("ij,ij->i", whitened, scores[block, group_ids[row_slice]])
        leverages[block] += np.bincount(
            group_ids[row_slice], curvatures[row_slice, output] * projections**2, group_count
        )
    leverages /= np.maximum(np.sum(scores**2, axis=2), 1e-300)
    scores /= 1 - np.minimum(leverages, _MAX_GROUP_LEVERAGE)[..., None]

    residuals = gradients if likelihood.is_robust else gradients / np.sqrt(np.maximum(curvatures, 1e-300))
    dispersions = np.full(len(scores), posterior.dispersion)
    if len(scores) > 1 and not likelihood.dispersion:
        dispersions *= np.mean(residuals**2, axis=0) / np.mean(residuals**2)
    if bias_gradient.any():
        biases = [
            bias_gradient[index :: len(scores)] @ covariance.factor
            for index, covariance in enumerate(posterior.covariance_blocks)
        ]
        scores = np.concatenate([scores, np.array(biases)[:, None]], axis=1)
    priors = np.eye(size) - informations
    if likelihood.relative_design_effects:
        excess_fractions = 1 - penalty.average_by_group(likelihood.relative_design_effects)
        excess = penalty.replace_strengths(penalty.strengths * excess_fractions).to_sparse()
        for index, covariance in enumerate(posterior.covariance_blocks):
            block_slice = slice(index, None, len(priors))
            priors[index] -= covariance.factor.T @ (excess[block_slice, block_slice] @ covariance.factor)
    middles = [
        score.T @ score / dispersion + likelihood.design_effect * prior
        for score, dispersion, prior in zip(scores, dispersions, priors, strict=True)
    ]
    # With few groups the scores are rank deficient, but within-group noise adds variance in every direction.
    return _apply_sandwich(posterior, middles, 1 - estimate_group_correlation(residuals, group_ids))


def estimate_group_correlation(residuals: Array, group_ids: Array) -> float:
    """Return the intraclass correlation, from 0 to 1, of `residuals` `(rows, outputs)`, which have a mean of zero."""
    sizes = np.bincount(group_ids)
    means = np.stack([np.bincount(group_ids, column) for column in residuals.T], axis=1) / sizes[:, None]
    if len(sizes) == len(residuals) or not (variance := np.sum(residuals**2) / len(residuals)) > 0:
        return 0.0
    within_variance = np.sum((residuals - means[group_ids]) ** 2) / (len(residuals) - len(sizes))
    return float(np.clip(1 - within_variance / variance, 0, 1))


def _compute_derivatives(posterior: Posterior, problem: Problem, rows: InMemoryDataset) -> list[Array]:
    """Return the weighted loss's first and second derivatives with respect to each output, as in `posterior`."""
    arguments = problem.prediction, problem.target
    curvature = problem.likelihood.compute_hessian_diagonal(*arguments)
    if (problem.likelihood.is_robust or problem.likelihood.is_custom) and not posterior.readout_features:
        curvature = problem.likelihood.apply_hessian(*arguments, constant(np.ones(problem.prediction.shape)))
    graphs = [
        as_per_row(problem.row_weight * node) for node in (problem.likelihood.compute_gradient(*arguments), curvature)
    ]
    return [values.reshape(len(rows), -1) for values in run_once(graphs, {"theta": posterior.theta}, rows)]


def _apply_sandwich(posterior: Posterior, middles: Sequence[Array], min_eigenvalue: float) -> Posterior:
    """Return the posterior whose covariance blocks are `factor @ middle @ factor.T`."""
    if not np.isfinite(middles).all():  # an exact fit has no residuals to estimate them from
        return posterior
    blocks = []
    for block, middle in zip(posterior.covariance_blocks, middles, strict=True):
        eigenvalues, eigenvectors = np.linalg.eigh(middle)
        middle_factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, min_eigenvalue))
        blocks.append(Covariance.from_factor(block.factor @ middle_factor))
    return replace(posterior, covariance_blocks=tuple(blocks))
