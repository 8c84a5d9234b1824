"""Stacking: the weight of each model family, fitted to the families' out-of-fold predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from phifit.engine.dataset import InMemoryDataset, concatenate_rows
from phifit.engine.numpy_program import NumpyProgram
from phifit.engine.program import run_once
from phifit.fitting.class_frequencies import compute_prior_output
from phifit.fitting.ensemble import Ensemble, OutOfFoldPredictions
from phifit.fitting.job import Job, Task
from phifit.graph.derivatives import vjp
from phifit.graph.layout import reshape, sum_over
from phifit.graph.node import Array, as_per_row, input_data, parameter
from phifit.graph.products import sum_over_rows

_UNIFORM_PRIOR_STRENGTH = 8.0  # in nats; shrinks towards equal weights, so that few rows do not favour one family
_WRONG_LABEL_WEIGHT = 0.5  # in rows
_CLASS_PSEUDOCOUNT = 1.0  # Laplace's rule, which matters only to the class frequencies of very few rows
# A linear family is used alone if it is within these margins of the other families and of the ensemble, or leads the
# families by more than it trails the ensemble. Wider margins recover a linear truth more often, but forgo the
# ensemble on more of the tables in benchmarks/public_tables.py.
_FAMILY_MARGIN_NATS = 2.0
_ENSEMBLE_MARGIN_NATS = 3.0
_MIN_FAMILY_WEIGHT = 0.05
_MIN_T_STATISTIC = 2.5  # 2.5% for the best of four families


@dataclass(frozen=True)
class Stacking:
    """The ensemble's output is the families' outputs times `weights`, plus any `offset`.

    `loss_factor` is the ratio of its expected loss to its validation loss, which early stopping has lowered.
    """

    weights: Array
    offset: Array | None
    loss_factor: float


def fit_stacking(
    job: Job,
    validation_sets: Sequence[InMemoryDataset],
    optimisms: Array,
    is_eligible: Array,
    is_linear: Array,
    max_family_count: int,
) -> Stacking:
    """Return the stacking weights that minimize the loss on `validation_sets`, of which the first is a random split.

    Each set has an array "outputs" of shape `(rows, families, outputs)`. `optimisms` is added to each family's mean
    loss, in proportion to its weight. In a regression, a family that `is_linear` gets all the weight if the rows are
    consistent with that: the others would add a large error in a column's tail, which few rows cannot measure.
    """
    task = job.task
    assert isinstance(job.rows, InMemoryDataset)
    is_finite = np.all(
        [np.isfinite(validation_set["outputs"]).all(axis=(0, 2)) for validation_set in validation_sets], axis=0
    )
    kept_indexes = np.flatnonzero(is_finite & is_eligible)
    family_weights = np.zeros(len(is_finite))
    # Logits are scaled about those of the class frequencies, so that a lower confidence does not raise a rare class.
    origin = compute_prior_output(task, job.rows, pseudocount=1e-3)
    while True:
        kept_sets = [_select_families(task, rows, kept_indexes, origin) for rows in validation_sets]
        fitted_weights, loss_factor = _fit_family_weights(task, kept_sets, optimisms[kept_indexes], origin)
        has_min_weights = fitted_weights.min() >= _MIN_FAMILY_WEIGHT * fitted_weights.sum()
        if len(kept_indexes) == 1 or (len(kept_indexes) <= max_family_count and has_min_weights):
            break
        kept_indexes = np.delete(kept_indexes, fitted_weights.argmin())
    family_weights[kept_indexes] = fitted_weights
    if task.classes is not None:
        smoothed_origin = compute_prior_output(task, job.rows, _CLASS_PSEUDOCOUNT)
        return Stacking(family_weights, smoothed_origin - fitted_weights.sum() * origin, loss_factor)
    if (is_candidate := is_linear & is_finite & is_eligible).any():
        candidates = np.vstack([np.eye(len(is_finite)), family_weights])
        scores = sum(_score_weights(task, rows, candidates, optimisms) for rows in validation_sets)
        scores = np.where(np.append(is_finite, True), scores, np.inf)
        index = np.where(is_candidate, scores[:-1], np.inf).argmin()
        lead = scores[:-1].min(where=~is_candidate, initial=np.inf) - scores[index]
        if lead >= -_FAMILY_MARGIN_NATS and scores[index] - scores[-1] <= max(lead, _ENSEMBLE_MARGIN_NATS):
            return Stacking(candidates[index], None, 1.0)
    return Stacking(family_weights, None, loss_factor)


def _stack_outputs(validation_set: InMemoryDataset, candidates: Array) -> Array:
    """Return the outputs `(rows, candidates, outputs)` for each row of weights in `candidates`."""
    return np.asarray(
        np.einsum("nfk,cf->nck", np.nan_to_num(validation_set["outputs"], posinf=0, neginf=0), candidates)
    )


def _score_weights(task: Task, validation_set: InMemoryDataset, candidates: Array, optimisms: Array) -> Array:
    """Return a regression's negative log likelihood, up to a constant, for each row of weights in `candidates`."""
    outputs = _stack_outputs(validation_set, candidates)
    losses = _compute_row_losses(task, validation_set, outputs).sum(axis=1) / validation_set.total_weight
    observation_count = len(validation_set) / task.likelihood.design_effect
    return np.asarray(observation_count / 2 * np.log(losses + candidates @ optimisms + 1e-30))


def _compute_row_losses(task: Task, validation_set: InMemoryDataset, outputs: Array) -> Array:
    """Return the weighted losses `(models, rows)` of `outputs`, which is `(rows, models, outputs)`."""
    program = NumpyProgram(
        [input_data("weight", ()) * task.likelihood.compute_loss(input_data("f", (task.output_count,)), task.target)]
    )
    arrays = {"y": validation_set["y"], "weight": validation_set.weights, "exposure": validation_set.exposures}
    return np.array([program({}, InMemoryDataset({**arrays, "f": f}))[0].ravel() for f in outputs.swapaxes(0, 1)])


def find_significant_families(task: Task, validation_set: InMemoryDataset) -> Array:
    """Return a mask of the first family, and of those whose loss is significantly lower than its."""
    losses = _compute_row_losses(task, validation_set, validation_set["outputs"])
    gains = losses[0] - losses
    return np.asarray(gains.mean(axis=1) >= _MIN_T_STATISTIC * gains.std(axis=1) / np.sqrt(len(validation_set)))


def fit_total_offset(job: Job, ensemble: Ensemble, out_of_fold: OutOfFoldPredictions) -> Array:
    """Return the offset under which the ensemble predicts as many events as there are.

    Averaging logarithms of small rates or odds lowers their mean, and overfitting lowers it further on new rows.
    """
    task = job.task
    rows = job.rows.load_rows(job.rows.max_rows_in_memory, np.random.default_rng(0))
    outputs, targets = run_once([as_per_row(ensemble.build_output()), task.target], {}, rows)
    if task.is_count:
        return np.asarray(np.log((rows.weights @ targets) / (rows.weights @ np.exp(outputs))))
    assert ensemble.offset is not None
    base_rate = float(np.average(targets[:, 0], weights=rows.weights))
    shifts = [
        _match_base_rate(outputs, rows, base_rate),
        _match_base_rate(out_of_fold.mean + ensemble.offset, out_of_fold.rows, base_rate),
    ]
    return ensemble.offset + (max(shifts) if base_rate < 0.5 else min(shifts))


def _match_base_rate(logits: Array, rows: InMemoryDataset, base_rate: float) -> float:
    """Return the shift of `logits`. It has a unit normal prior, since separated classes leave it undetermined."""
    limit = rows.total_weight + 1
    return float(brentq(lambda shift: rows.weights @ (base_rate - expit(logits[:, 0] + shift)) - shift, -limit, limit))


def _select_families(task: Task, validation_set: InMemoryDataset, families: Array, origin: Array) -> InMemoryDataset:
    y = validation_set["y"]
    weights = validation_set.weights / validation_set.weights.mean() / task.likelihood.design_effect
    outputs = validation_set["outputs"][:, families] - origin
    rows = InMemoryDataset({"outputs": outputs, "y": y, "weight": weights, "exposure": validation_set.exposures})
    if task.classes is None:
        return rows
    # As in Platt's scaling, a little weight on wrong labels keeps the logits finite on separable rows.
    wrong_labels = (y + 1 + np.arange(len(y))[:, None] % (len(task.classes) - 1)) % len(task.classes)
    wrong_labels = 1 - y if task.likelihood.is_multilabel else wrong_labels
    return concatenate_rows(
        rows, InMemoryDataset({**rows.arrays, "y": wrong_labels, "weight": _WRONG_LABEL_WEIGHT * weights / len(y)})
    )


def _fit_family_weights(
    task: Task, validation_sets: Sequence[InMemoryDataset], optimisms: Array, origin: Array
) -> tuple[Array, float]:
    """Return the weights and `Stacking.loss_factor`.

    The weights sum to 1 for regression. For classification their sum is an inverse temperature.
    """
    family_count = validation_sets[0].arrays["outputs"].shape[1]
    is_regression = task.classes is None
    family_weights = parameter("family_weights", (family_count,))
    terms = input_data("outputs", (family_count, task.output_count)) * reshape(family_weights, (family_count, 1))
    stacked_output = reshape(sum_over(terms, [0]), (task.output_count,)) + origin
    weight = input_data("weight", ())
    value = weight * task.likelihood.compute_loss(stacked_output, task.target)
    output_gradient = weight * task.likelihood.compute_gradient(stacked_output, task.target)
    program = NumpyProgram([sum_over_rows(value), *vjp(stacked_output, output_gradient, [family_weights])])

    # Heavy-tailed losses reduce the effective sample size.
    initial_weights = np.full(family_count, 1 / family_count)
    row_losses = [NumpyProgram([value])({"family_weights": initial_weights}, rows)[0] for rows in validation_sets]
    effective_counts = [
        rows.total_weight * min(1.0, 2 * losses.mean() ** 2 / (losses.var() + 1e-300))
        for rows, losses in zip(validation_sets, row_losses, strict=True)
    ]

    def compute_objective(raw_weights: Array) -> tuple[float, Array]:
        weight_sum = raw_weights.sum()
        candidate_weights = raw_weights / weight_sum if is_regression else raw_weights
        deviations = candidate_weights - candidate_weights.mean()
        objective = _UNIFORM_PRIOR_STRENGTH * (deviations @ deviations)
        gradient = 2 * _UNIFORM_PRIOR_STRENGTH * deviations
        for rows, effective_count in zip(validation_sets, effective_counts, strict=True):
            total_loss, loss_gradient = program({"family_weights": candidate_weights}, rows)
            loss = total_loss.item() + rows.total_weight * (optimisms @ candidate_weights) + 1e-30
            loss_gradient = loss_gradient + rows.total_weight * optimisms
            if is_regression:  # each validation set has its own noise variance
                loss_gradient = effective_count / 2 * loss_gradient / loss
                loss = effective_count / 2 * math.log(loss)
            objective = objective + loss
            gradient = gradient + loss_gradient
        if is_regression:
            gradient = (gradient - gradient @ candidate_weights) / weight_sum
        excess = weight_sum - 1
        return objective + _UNIFORM_PRIOR_STRENGTH * excess**2, gradient + 2 * _UNIFORM_PRIOR_STRENGTH * excess

    fitted_weights = minimize(
        compute_objective, initial_weights, jac=True, method="L-BFGS-B", bounds=[(1e-9, 3)] * family_count
    ).x
    fitted_weights = fitted_weights / fitted_weights.sum() if is_regression else fitted_weights
    mean_loss = (
        program({"family_weights": fitted_weights}, validation_sets[0])[0].item() / validation_sets[0].total_weight
    )
    return fitted_weights, float(1 + optimisms @ fitted_weights / (mean_loss + 1e-30))
