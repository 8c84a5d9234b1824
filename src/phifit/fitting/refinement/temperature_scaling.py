"""Temperature scaling: shrinks an overconfident classifier's logits towards those of the class frequencies."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # loads its submodules on first use
from scipy.special import log_softmax

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.network import Network
from phifit.graph.node import Array, as_per_row

_FOLD_COUNT = 3
_ITERATION_FRACTION = 0.25  # of the fit's iterations for each fold, which adds about half to its time
_MIN_ITERATION_COUNT = 20
_MIN_ROW_COUNT = 12
_MIN_GROUP_COUNT_TO_HOLD_OUT = 30  # a higher limit stops more fits accurately, each at the cost of a cross-validation
_MAX_RESCALING = 10.0  # a fold with still smaller logits is nearly constant, and does not identify the factor
_MIN_FACTOR = 0.02
_LOG_FACTOR_PRIOR_STD = 1.0  # a wider prior lets a dozen rows flatten a good fit by chance
_WRONG_LABEL_WEIGHT = 0.5  # in rows; as in Platt scaling, a few rows without errors do not justify certainty


def may_be_overconfident(member: Member, job: Job) -> bool:
    """Return whether `member` needs temperature scaling.

    Validation rows prevent overconfidence. So does the marginal likelihood, unless a network separates the classes.
    A pretrained readout has its own prior, and the class frequencies of a few new rows would bias it.
    """
    can_validate = (
        member.likelihood.is_categorical and job.options.early_stopping is not False and job.deadline.has_time_left()
    )
    if not can_validate or member.validation_rows or not (member.network.is_network and member.network.readout):
        return False
    if member.network.parameter_table.has_anchored_readout:
        return False
    has_initial_strengths = len(np.unique(member.report.l2)) <= 1
    if member.report.solver == "adam" or has_initial_strengths:
        return True
    if member.network.parameter_table.size < len(job.rows) or not isinstance(job.rows, InMemoryDataset):
        return False
    return bool((compute_logits(member, job.rows).argmax(axis=1) == job.rows["y"][:, 0]).all())


def calibrate_member(member: Member, job: Job, refit: Callable[[Job], Member], rng: np.random.Generator) -> None:
    """Scale the readout in place by the factor that minimizes the log loss of shorter fits on other folds."""
    rows = job.rows.sample_rows(job.rows.max_rows_in_memory, rng)
    if len(rows) < _MIN_ROW_COUNT or (splitter := job.create_splitter(rows)).cluster_count < _FOLD_COUNT:
        return
    labels = rows["y"][:, 0].astype(int)
    folds = splitter.assign_folds(_FOLD_COUNT, rng)
    base_logits = _compute_base_logits(rows, job)

    def compute_deviations(fitted_member: Member) -> Array:
        return compute_logits(fitted_member, rows) - base_logits

    report = member.report
    options = replace(job.options, solver=report.solver, verbose=False)
    if member.validation_rows:  # a fold must not stop early on one of its few groups
        options = replace(options, early_stopping=False)
    if report.solver != "lm":  # its few iterations cannot be shortened without omitting a restart
        iteration_count = max(_MIN_ITERATION_COUNT, round(_ITERATION_FRACTION * report.n_iter))
        options = replace(options, max_iter=min(report.n_iter, iteration_count))
    deviations = compute_deviations(member)
    magnitude = np.abs(deviations).mean()
    for fold in range(_FOLD_COUNT):
        is_held_out = folds == fold
        fold_deviations = compute_deviations(
            refit(replace(job, rows=rows.drop_rows(np.flatnonzero(is_held_out)), options=options))
        )
        if not job.deadline.has_time_left():
            return
        # A shorter fit has smaller logits, so they are rescaled to agree on the training rows.
        fold_magnitude = max(np.abs(fold_deviations[~is_held_out]).mean(), magnitude / _MAX_RESCALING, 1e-12)
        deviations[is_held_out] = fold_deviations[is_held_out] * magnitude / fold_magnitude

    factor, _ = _fit_factor(base_logits, deviations, labels, rows.weights / job.task.likelihood.design_effect)
    _scale_logits(member, factor, base_logits, "cross-validation")


def should_scale_on_new_groups(network: Network, job: Job) -> bool:
    """Return whether the logits are scaled for new groups: by `calibrate_on_new_groups`, unless `has_few_groups`.

    A network is overconfident on new groups long before its accuracy on them stops improving.
    """
    has_groups = isinstance(job.rows, InMemoryDataset) and "group" in job.rows.arrays
    has_new_readout = network.readout is not None and not network.parameter_table.has_anchored_readout
    return has_groups and has_new_readout and network.is_network and job.task.likelihood.is_categorical


def has_few_groups(job: Job) -> bool:
    """Return whether early stopping should hold out rows of every group, and `calibrate_member` follow it.

    One or two held-out groups would stop at a random epoch, and their variation would be missing from the fit.
    """
    return _FOLD_COUNT <= (job.task.group_count or 0) < _MIN_GROUP_COUNT_TO_HOLD_OUT


def compute_scaled_loss(network: Network, job: Job, theta: Array, rows: InMemoryDataset) -> float:
    """Return the total log loss of `rows` after temperature scaling."""
    return _fit_validation_factor(network, job, theta, rows)[1]


def calibrate_on_new_groups(member: Member, job: Job) -> None:
    """Scale the readout in place by the factor that minimizes the log loss of `member.validation_rows`."""
    assert member.validation_rows and isinstance(job.rows, InMemoryDataset)
    factor, _ = _fit_validation_factor(member.network, job, member.network.theta, member.validation_rows)
    _scale_logits(member, factor, _compute_base_logits(job.rows, job), "the held-out groups")


def _fit_validation_factor(network: Network, job: Job, theta: Array, rows: InMemoryDataset) -> tuple[float, float]:
    assert isinstance(job.rows, InMemoryDataset)
    base_logits = _compute_base_logits(job.rows, job)
    (output,) = run_once([as_per_row(network.output)], {"theta": theta}, rows)
    return _fit_factor(base_logits, _center_logits(output) - base_logits, rows["y"][:, 0].astype(int), rows.weights)


def _compute_base_logits(rows: InMemoryDataset, job: Job) -> Array:
    """Return the centered logits of the class frequencies."""
    counts = np.bincount(rows["y"][:, 0].astype(int), rows.weights, max(2, job.task.output_count))
    logits = np.log(counts + _WRONG_LABEL_WEIGHT)
    return np.asarray(logits - logits.mean())


def _scale_logits(member: Member, factor: float, base_logits: Array, method: str) -> None:
    is_single_logit = member.network.output.size == 1
    scale_readout(member.network, factor, np.diff(base_logits) if is_single_logit else base_logits)
    member.report.notes.append(f"The logits were scaled by {factor:.2f}, chosen by {method}.")


def compute_logits(member: Member, rows: InMemoryDataset) -> Array:
    """Return one logit for each row and class. Each row sums to zero."""
    return _center_logits(member.compute_output(rows))


def _center_logits(output: Array) -> Array:
    return output * [-0.5, 0.5] if output.shape[1] == 1 else output - output.mean(axis=1, keepdims=True)


def scale_readout(network: Network, factor: float, origin: Array | float = 0.0) -> None:
    """Replace the network's output f by `origin + factor * (f - origin)`."""
    for block, block_origin in zip(network.parameter_table.readout_blocks, (0.0, origin), strict=True):
        network.theta[block.span] *= factor
        network.theta[block.span] += (1 - factor) * np.ravel(block_origin - block.anchor)


def _fit_factor(base_logits: Array, deviations: Array, labels: Array, weights: Array) -> tuple[float, float]:
    """Return the factor on `deviations`, and the total log loss plus the factor's prior."""
    smoothing = _WRONG_LABEL_WEIGHT / len(labels)
    targets = (1 - smoothing) * np.eye(len(base_logits))[labels] + smoothing / len(base_logits)

    def compute_loss(factor: float) -> float:
        log_likelihoods = np.sum(targets * log_softmax(base_logits + factor * deviations, axis=1), axis=1)
        return float(0.5 * (np.log(factor) / _LOG_FACTOR_PRIOR_STD) ** 2 - weights @ log_likelihoods)

    result = scipy.optimize.minimize_scalar(compute_loss, bounds=(_MIN_FACTOR, 1), method="bounded")
    return float(result.x), float(result.fun)
