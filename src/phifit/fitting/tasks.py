"""Creates the `Task`: the likelihood and the target's scaling, from the options and the training rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from operator import add
from typing import Any

import numpy as np
from scipy.special import ndtr

from phifit.data.missing_targets import compute_observed_moments, measure_observed_fraction
from phifit.data.sampling import draw_retained_sample, draw_summary_sample
from phifit.data.statistics import compute_mean_and_std, compute_median_and_robust_std
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.program import run_once
from phifit.features.scaled_tensor import AffineTransform
from phifit.fitting.custom_loss import create_custom_loss, estimate_prediction_moments, read_loss
from phifit.fitting.job import Task
from phifit.fitting.options import FitOptions, require_probability
from phifit.graph.node import Array, Node, Shape, as_per_row, input_data
from phifit.solvers.likelihoods import LIKELIHOODS, Likelihood, MaskedSquaredLoss, MultiLabel, NegativeBinomial, Poisson

_MIN_BOUND_EVIDENCE = 4  # in rows; with 4 expected negative values, none occurs by chance in 2% of fits
_MAX_BOUND_ROW_COUNT = 2000
_MAX_SCALE_RATIO = 10.0  # a higher one keeps a warm start's units for more targets, and conditions those worse


def create_task(
    rows: Dataset,
    options: FitOptions,
    classes: Array | None,
    previous: Task | None,
    *,
    target_shape: Shape,
    is_streaming: bool,
) -> Task:
    """Return a classification task if there are `classes`, and otherwise a regression task.

    `previous` is the task of the model that a warm start continues.
    """
    if classes is None:
        task = _create_regression_task(rows, options, previous, target_shape=target_shape, is_streaming=is_streaming)
    else:
        task = _create_classification_task(rows, classes, options.class_weight, previous)
    if len(shape := rows.shapes["y"]) == 1:
        return task
    if task.class_weights is not None:
        raise ValueError("class_weight needs one label for each row, but y has one for each step.")
    attrs = task.target.attrs
    return replace(task, target=input_data("y", (shape[0], *task.target.shape), attrs["shift"], attrs["scale"]))


def _create_likelihood(options: FitOptions) -> Likelihood:
    """Return the likelihood of a regression, with the settings of its loss."""
    loss = options.loss
    power = options.tweedie_power
    settings: dict[str, Any] = {}
    if loss == "quantile":
        settings["level"] = require_probability(options.quantile, "quantile")
    elif options.quantile != FitOptions.quantile:
        raise ValueError(f"quantile={options.quantile!r} needs loss='quantile', but the loss is {loss!r}.")
    if loss == "tweedie":
        if not (isinstance(power, Real) and 1 < power < 2):
            raise ValueError(
                f"tweedie_power must lie between 1 and 2, got {power!r}. The limits are loss='poisson' and 'gamma'."
            )
        settings["power"] = float(power)
    elif power != FitOptions.tweedie_power:
        raise ValueError(f"tweedie_power={power!r} needs loss='tweedie', but the loss is {loss!r}.")
    # Without a readout the features give the mean itself.
    return LIKELIHOODS[loss].select_link(None if options.readout else "identity")(**settings)


def _create_regression_task(
    rows: Dataset, options: FitOptions, previous: Task | None, *, target_shape: Shape, is_streaming: bool
) -> Task:
    loss = options.loss
    likelihood = _create_likelihood(options)
    if loss != "squared" and "sigma" in rows.shapes:
        raise ValueError(f"sigma requires loss='squared', got {loss!r}. Use sample_weight instead.")
    if options.loss_function and "sigma" in rows.shapes:
        raise ValueError("sigma requires loss='squared', got a function. Use sample_weight instead.")
    observed_fraction = measure_observed_fraction(rows, allow_unobserved=_has_same_targets(previous, rows))
    if observed_fraction < 1:
        if loss != "squared":
            raise ValueError(f"y contains NaN. Missing targets need loss='squared' or a function, got {loss!r}.")
        has_sigma_by_target = rows.shapes.get("sigma", (1,))[0] > 1
        target_weights = None if has_sigma_by_target else (1.0,) * rows.shapes["y"][-1]
        likelihood = MaskedSquaredLoss(target_weights=target_weights, observed_fraction=observed_fraction)
        centre, std = compute_observed_moments(rows)
        if previous and (is_unobserved := np.isnan(centre)).any():
            centre = np.where(is_unobserved, previous.target_scaling.shift, centre)
            std = np.where(is_unobserved, previous.target_scaling.scale, std)
    else:
        sample = draw_summary_sample(rows, "y")
        compute_moments = compute_median_and_robust_std if likelihood.is_robust else compute_mean_and_std
        centre, std = compute_moments(sample["y"], sample["weight"])
    if options.loss_function:
        sample = draw_summary_sample(rows, "y")
        scaling = AffineTransform.from_center_and_std(centre, std)
        traced_loss = read_loss(options.loss_function, target_shape, sample, scaling)
        target_means = centre
        centre, std = estimate_prediction_moments(traced_loss, sample, centre, std)
    if len(target_shape) > 1:  # the pixels share a unit, so a nearly constant one gets no extra weight
        std = np.full(len(std), np.sqrt(np.mean(std**2 + (centre - centre.mean()) ** 2)))
        centre = np.full(len(centre), centre.mean())
    output_scaling = target_scaling = AffineTransform.from_center_and_std(centre, std)
    if previous and _is_scaling_reusable(previous, centre, std):
        output_scaling = target_scaling = previous.target_scaling
    weight_scale = 1 / rows.observations_per_weight
    sigma = None
    if "sigma" in rows.shapes:
        # Each target's unit is proportional to its typical sigma, so that one dispersion serves all.
        root_precisions = rows.reduce(_compute_root_precisions, _add_in_quadrature)
        typical_sigmas = np.sqrt(rows.total_weight) / root_precisions
        sigma = float((typical_sigmas / target_scaling.scale).min())
        output_scaling = target_scaling = AffineTransform(centre, np.full(centre.shape, typical_sigmas / sigma))
        likelihood = replace(likelihood, dispersion=sigma**2)
    elif likelihood.is_nonnegative:
        if is_streaming:  # the first event may be in a later batch
            centre = np.where(centre > 0, centre, 1.0)
        elif not centre.all():
            raise ValueError(f"loss={loss!r} requires at least one y > 0 in each target, but a target is all zero.")
        output_scaling = target_scaling = AffineTransform(0 * centre, np.full(len(centre), centre.mean()))
    exposure_scale = rows.reduce(_sum_exposures, add) / rows.observation_count if "exposure" in rows.shapes else None
    if isinstance(likelihood, NegativeBinomial):
        event_rate = float(1 / (centre.mean() * (exposure_scale or 1.0)))
        shapes = (1.0,) * len(centre)
        likelihood = replace(likelihood, dispersion=event_rate, shapes=shapes, has_exposure=bool(exposure_scale))
    elif isinstance(likelihood, Poisson):
        min_dispersion = _find_count_unit(draw_retained_sample(rows)) / (centre.mean() * weight_scale)
        likelihood = replace(likelihood, min_dispersion=float(min_dispersion))
    if likelihood.link_name == "log":
        output_scaling = AffineTransform(np.log(target_scaling.scale), np.ones(len(centre)))
    if options.loss_function:
        custom_loss = create_custom_loss(traced_loss, sample, target_scaling, target_means)
        likelihood = replace(custom_loss, observed_fraction=observed_fraction)
    likelihood = likelihood.adapt_to_noise(np.ones(1), round(rows.observation_count))
    target = input_data("y", centre.shape, target_scaling.shift, target_scaling.scale)
    return Task(
        likelihood,
        target,
        output_scaling,
        target_scaling,
        not target_shape,
        image_shape=target_shape if len(target_shape) > 1 else (),
        sigma=sigma,
        has_varying_sigma=bool(sigma and _has_distinct_rows(draw_retained_sample(rows)["sigma"])),
        weight_scale=weight_scale,
        exposure_scale=exposure_scale,
    )


def _has_same_targets(previous: Task | None, rows: Dataset) -> bool:
    """Return whether `rows` can have the targets of `previous`, so that its readout predicts any that they lack."""
    return previous is not None and previous.target.shape[-1] == rows.shapes["y"][-1]


def _has_distinct_rows(values: Array) -> bool:
    return bool(np.count_nonzero(values != values[0]))


def _is_scaling_reusable(previous: Task, centre: Array, std: Array) -> bool:
    """Return whether targets with this `centre` and `std` are of order one in the units of `previous`."""
    scaling = previous.target_scaling
    if previous.classes is not None or scaling.scale.shape != centre.shape:
        return False
    is_near = np.hypot(centre - scaling.shift, std) < _MAX_SCALE_RATIO * scaling.scale
    is_resolved = (std == 0) | (std * _MAX_SCALE_RATIO**2 > scaling.scale)
    return bool(is_near.all() and is_resolved.any())


def _create_classification_task(rows: Dataset, classes: Array, class_weight: Any, previous: Task | None) -> Task:
    link_name, output_count = ("logit", 1) if len(classes) == 2 else ("softmax", len(classes))
    likelihood = LIKELIHOODS["log"].select_link(link_name)(dispersion=1.0)
    label_count = rows.shapes["y"][-1]
    if label_count > 1:
        if class_weight is not None:
            raise ValueError("class_weight needs one label for each row, but y has several columns. Use sample_weight.")
        observed_fraction = measure_observed_fraction(rows, allow_unobserved=_has_same_targets(previous, rows))
        likelihood = MultiLabel(dispersion=1.0, observed_fraction=observed_fraction)
        output_count = label_count
    logits = AffineTransform(np.zeros(output_count), np.ones(output_count))
    class_weights = None
    total_weight = rows.total_weight
    if class_weight is not None:
        class_totals = rows.reduce(partial(_sum_class_weights, len(classes)), add)
        class_weights = _read_class_weights(class_weight, classes, class_totals)
        total_weight = float(class_weights @ class_totals)
    if not total_weight:
        raise ValueError("Every row has a weight of zero, by class_weight or by sample_weight.")
    weight_scale = total_weight / rows.observation_count
    return Task(
        likelihood,
        input_data("y", (label_count,)),
        logits,
        logits,
        False,
        classes,
        class_weights,
        weight_scale=weight_scale,
    )


def find_lower_bounds(task: Task, rows: Dataset, output: Node) -> tuple[float, ...] | None:
    """Return zero, in the task's units, for each target that is evidently nonnegative, and otherwise -inf.

    The evidence is that no value is negative, where many are zero or the residuals would make several negative.
    """
    is_nonnegative = draw_summary_sample(rows, "y")["y"].min(axis=0) >= 0
    if task.likelihood.is_nonnegative or task.classes is not None or not is_nonnegative.any():
        return None
    sample = draw_retained_sample(rows)
    scaled_zeros = -task.target_scaling.shift / task.target_scaling.scale
    sample = sample.select_rows(np.arange(0, len(sample), 1 + len(sample) // _MAX_BOUND_ROW_COUNT))
    predictions, targets = run_once([as_per_row(output), task.target], {}, sample)
    residual_stds = np.sqrt(np.mean((predictions - targets) ** 2, axis=0)) + 1e-300
    expected_counts = ndtr((scaled_zeros - predictions) / residual_stds).sum(axis=0)
    is_bounded = is_nonnegative & (np.maximum(expected_counts, np.sum(sample["y"] == 0, axis=0)) >= _MIN_BOUND_EVIDENCE)
    return tuple(np.where(is_bounded, scaled_zeros, -np.inf).tolist()) if is_bounded.any() else None


def _compute_root_precisions(rows: InMemoryDataset, _start: int) -> Array:
    """Return the square root of the weighted sum of `1 / sigma²` for each column of sigma, without overflow."""
    min_sigmas = rows["sigma"].min(axis=0)
    return np.asarray(np.sqrt(rows.weights @ (min_sigmas / rows["sigma"]) ** 2) / min_sigmas)


def _sum_exposures(rows: InMemoryDataset, _start: int) -> float:
    return float(rows.frequencies @ rows.exposures)


def _add_in_quadrature(first: Array, second: Array) -> Array:
    return np.hypot(first, second)


def _find_count_unit(rows: InMemoryDataset) -> float:
    """Return the amount of `y * sample_weight` that one event adds, or 0 if those products are not counts."""
    totals = (rows["y"].T * rows.precisions).ravel()
    positive_totals = totals[totals > 0]
    # Where zeros occur, so does a single event, whatever its unit.
    candidates = [float(positive_totals.min())] if 0 < len(positive_totals) < len(totals) else []
    if "exposure" in rows.arrays:  # y itself is then the count, and the scale of sample_weight is arbitrary
        candidates.append(float(np.mean(rows.precisions / rows.exposures)))
    for unit in [*candidates, 1.0]:
        counts = positive_totals / unit
        if np.allclose(counts, np.maximum(1, counts.round()), rtol=1e-6, atol=0):
            return unit
    return 0.0


def _sum_class_weights(class_count: int, rows: InMemoryDataset, _start: int) -> Array:
    return np.bincount(rows["y"].reshape(len(rows), -1)[:, 0].astype(int), rows.weights, class_count)


def _read_class_weights(class_weight: Any, classes: Array, class_totals: Array) -> Array:
    if isinstance(class_weight, str) and class_weight == "balanced":
        mean_total = class_totals.sum() / np.count_nonzero(class_totals)
        return np.asarray(mean_total / np.where(class_totals > 0, class_totals, class_totals.max()))
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, got {class_weight!r}.")
    weights = np.array([class_weight.get(label, 1.0) for label in classes.tolist()], float)
    weighted_labels = set(class_weight)
    labels = set(classes.tolist())
    if (unknown_labels := weighted_labels - labels) and labels - weighted_labels:
        raise ValueError(
            f"class_weight names {sorted(unknown_labels)}, which are not among the classes {classes.tolist()}."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"class_weight must be finite, not negative and not all zero, got {class_weight!r}.")
    return weights
