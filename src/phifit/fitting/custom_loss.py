"""Traces a user's loss function, validates the trace against NumPy, and normalizes it on a sample of the targets."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.features.scaled_tensor import AffineTransform
from phifit.graph.layout import flatten, reshape
from phifit.graph.node import Array, Shape, input_data, parameter
from phifit.graph.tracer import Tracer, as_tracer
from phifit.graph.traversal import sort_topologically, substitute_nodes
from phifit.solvers.likelihoods import CustomLoss, TracedLoss
from phifit.solvers.likelihoods.custom import DOMAIN_STEP

_MAX_SAMPLE_VALUE_COUNT = 20_000  # more targets normalize the loss more precisely, and slow each fit
_TEST_STEP = 1e-3  # in standard deviations of the target
_TRIAL_OFFSETS = (0, 0.5, 1, 2, 4, 8, 16)  # in the same unit
_CONSTANT_LEVELS = (0.02, 0.2, 0.8, 0.98)  # more find a better constant prediction, and slow each fit
_DESCENT_STEP_COUNT = 40  # more steps find a row's minimum more precisely, and slow each fit
_CONSTANT_STEP_COUNT = 120  # more steps reach a constant prediction of a larger magnitude, and slow each fit
_MAX_DOUBLING_COUNT = 60  # the same for its spread
_CONSTANT_TOLERANCE = 1e-2  # of the mean gradient, relative to the rows'; a lower one takes more steps
_SPREAD_PER_DISTANCE = math.sqrt(2)  # the search stops at half the spread, and overshoots it by a factor of 1 to 2
_MAX_DISPERSION = 2.0  # a higher one takes more losses for log likelihoods, and can overestimate their noise
_MAX_PADDED_TARGET_COUNT = 64  # each target takes up to three evaluations of the loss
_RPROP_FACTORS = (0.4, 1.0, 1.6)  # of the step size, if the gradient's sign flips, is zero or persists
_UNBOUNDED_EXCESS_RATIO = 10.0  # a lower one takes a distant minimum for an unbounded loss


def read_loss(
    function: Callable[..., Any], target_shape: Shape, sample: InMemoryDataset, scaling: AffineTransform
) -> TracedLoss:
    """Return the graph of `function(y, prediction)`, whose arguments have rows of shape `target_shape`."""
    if len(sample.shapes["y"]) > 1:
        raise ValueError("A function as loss does not support a target for each step of a sequence.")
    y = _select_targets(sample, scaling.shift)[0]
    loss = function if isinstance(function, TracedLoss) else _trace_loss(function, target_shape, y, scaling)
    if loss.inputs[0].size != y.shape[1]:
        raise ValueError(f"The loaded loss {loss} takes {loss.inputs[0].size} targets, but y has {y.shape[1]}.")
    return loss


def estimate_prediction_moments(
    loss: TracedLoss, sample: InMemoryDataset, centre: Array, std: Array
) -> tuple[Array, Array]:
    """Return the centre and spread of each output's predictions, given those of the targets.

    They differ from the targets' if `loss` reads an output as a logit, a log rate or a log variance.
    """
    scaling = AffineTransform.from_center_and_std(centre, std)
    y, weights = _select_targets(sample, centre)
    if _find_losses_at_targets(loss, y, scaling) is not None:
        return centre, std
    step_sizes = _TEST_STEP * np.minimum(scaling.scale, 1)
    best_constant = min(
        (_fit_constant(loss, y, weights, start, step_sizes) for start in (centre, np.zeros_like(centre))),
        key=lambda candidate: np.nan_to_num(weights @ loss(y, np.broadcast_to(candidate, y.shape)), nan=np.inf),
    )
    spread = _measure_spread(loss, y, np.broadcast_to(best_constant, y.shape), step_sizes)
    return np.where(spread > 0, best_constant, centre), np.where(spread > 0, spread, std)


def create_custom_loss(
    loss: TracedLoss, sample: InMemoryDataset, scaling: AffineTransform, fill_values: Array
) -> CustomLoss:
    """Return the likelihood of `loss`, normalized on the targets of `sample`, with `fill_values` for missing ones."""
    y, weights = _select_targets(sample, fill_values)
    constant_losses = loss(y, np.broadcast_to(scaling.shift, y.shape))
    if not np.isfinite(constant_losses).all():
        raise ValueError(
            f"The loss {loss} is not finite for y={y[np.argmin(np.isfinite(constant_losses))].squeeze()} and the "
            f"mean as prediction, {scaling.shift.squeeze()}. Check its domain."
        )
    min_losses = _find_losses_at_targets(loss, y, scaling)
    min_loss = None
    is_unbounded = False
    if min_losses is None:
        min_losses, is_unbounded = _search_min_losses(loss, y, scaling, constant_losses)
        min_loss = float(np.average(min_losses, weights=weights))
    # Under a steep asymmetric loss, the mean is so poor a constant that any fit would seem exact beside it.
    quantiles = np.quantile(y, _CONSTANT_LEVELS, axis=0)
    trial_losses = [constant_losses, *(loss(y, np.broadcast_to(quantile, y.shape)) for quantile in quantiles)]
    excess = np.nanmin(np.average(trial_losses - min_losses, axis=1, weights=weights))
    if not excess > 0:  # a constant target
        excess = np.nanmean(np.fmax(*(loss(y, y + sign * scaling.scale) for sign in (-1, 1))) - min_losses)
    if not excess > 0:
        raise ValueError(f"The loss {loss} does not depend on the prediction, its second argument.")
    factor = float(0.5 * y.shape[1] / excess)
    shift, scale = tuple(scaling.shift.tolist()), tuple(scaling.scale.tolist())
    likelihood = CustomLoss(loss=loss, shift=shift, scale=scale, factor=factor, min_loss=min_loss)
    if min_loss is None:
        return likelihood
    likelihood = replace(
        likelihood,
        fill_values=tuple(((fill_values - scaling.shift) / scaling.scale).tolist()),
        padding_indexes=_find_padding_indexes(loss, y, scaling) if np.isnan(sample["y"]).any() else (),
    )
    if not is_unbounded:
        dispersion = _find_discrete_dispersion(loss, y, weights, scaling)
        return replace(likelihood, dispersion=dispersion and factor * dispersion)
    # Such a loss has no deviance from which to estimate a dispersion, so it is taken as a negative log likelihood.
    # The lower offset keeps it positive, as the solvers' relative tolerances require.
    return replace(likelihood, dispersion=factor, min_loss=min_loss - _UNBOUNDED_EXCESS_RATIO * float(excess))


def _select_targets(sample: InMemoryDataset, fill_values: Array) -> tuple[Array, Array]:
    """Return the targets and weights of evenly spaced rows, with `fill_values` in place of NaN."""
    sample = sample.select_rows(np.arange(0, len(sample), 1 + sample["y"].size // _MAX_SAMPLE_VALUE_COUNT))
    return np.where(np.isnan(sample["y"]), fill_values, sample["y"]), sample.weights


def _find_padding_indexes(loss: TracedLoss, y: Array, scaling: AffineTransform) -> tuple[int, ...]:
    """Return the indexes of the targets that `loss` does not read, such as a placeholder for a predicted variance."""
    if y.shape[1] > _MAX_PADDED_TARGET_COUNT:
        return ()
    predictions = np.broadcast_to(scaling.shift + scaling.scale / 2, y.shape)
    losses = loss(y, predictions)
    return tuple(
        index
        for index, is_selected in enumerate(np.eye(y.shape[1], dtype=bool))
        if all(np.array_equal(loss(np.where(is_selected, value, y), predictions), losses) for value in (np.nan, 0, 1))
    )


def _find_losses_at_targets(loss: TracedLoss, y: Array, scaling: AffineTransform) -> Array | None:
    """Return each row's loss at `prediction = y`, or None if some row has a lower loss elsewhere."""
    constant_losses = loss(y, np.broadcast_to(scaling.shift, y.shape))
    interior = y + np.where(y > scaling.shift, -DOMAIN_STEP, DOMAIN_STEP) * scaling.scale
    losses = np.fmin(loss(y, y), loss(y, interior))
    # This comparison comes first because a poor constant, as under a variance of 1, inflates the tolerance below.
    stepped_losses = _minimize_rows(loss, y, y, scaling.scale, 1)
    if not np.isfinite(losses).all() or (stepped_losses < losses - 1e-9 * np.abs(losses)).any():
        return None
    tolerance = 1e-9 * (np.abs(losses) + np.abs(constant_losses).mean())
    nearby_losses = _minimize_rows(loss, y, interior, scaling.scale, 1)
    return np.asarray(losses) if (np.fmin(nearby_losses, constant_losses) >= losses - tolerance).all() else None


def _fit_constant(loss: TracedLoss, y: Array, weights: Array, start: Array, step_sizes: Array) -> Array:
    """Return the constant prediction that minimizes the weighted loss, by Rprop from `start`."""
    prediction = candidate = start
    signs = np.zeros(start.shape)
    for _ in range(_CONSTANT_STEP_COUNT):
        gradients = loss.compute_gradient(y, np.broadcast_to(candidate, y.shape))
        if np.isfinite(gradients).all():
            prediction = candidate
            mean_gradient, mean_magnitude = weights / weights.sum() @ np.array([gradients, np.abs(gradients)])
            if (np.abs(mean_gradient) <= _CONSTANT_TOLERANCE * mean_magnitude).all():
                break
            previous_signs = signs
            signs = np.sign(mean_gradient)
            step_sizes = _adapt_step_sizes(step_sizes, signs * previous_signs)
        else:
            step_sizes = step_sizes * _RPROP_FACTORS[0]
        candidate = prediction - signs * step_sizes
    return prediction


def _measure_spread(loss: TracedLoss, y: Array, predictions: Array, distances: Array) -> Array:
    """Return the distance from the optimal constant `predictions` over which a gradient changes by its own RMS.

    Under squared loss that is the target's standard deviation. It is zero for an output without a finite optimum. The
    search starts from `distances`, and doubles them.
    """
    gradients = loss.compute_gradient(y, predictions)
    has_optimum = (gradients > 0).any(axis=0) & (gradients < 0).any(axis=0)
    is_growing = has_optimum
    with np.errstate(all="ignore"):
        thresholds = 0.5 * np.sqrt(np.mean(gradients**2, axis=0))
        for _ in range(_MAX_DOUBLING_COUNT):
            changes = _measure_gradient_change(loss, y, predictions, gradients, distances)
            is_growing = is_growing & (np.abs(changes) < thresholds)
            if not is_growing.any():
                break
            distances = np.where(is_growing, 2 * distances, distances)
    return np.where(has_optimum & ~is_growing, _SPREAD_PER_DISTANCE * distances, 0)


def _find_discrete_dispersion(loss: TracedLoss, y: Array, weights: Array, scaling: AffineTransform) -> float | None:
    """Return the loss per nat if it is a negative log likelihood of labels or rare events, and otherwise None.

    Their deviance underestimates the dispersion, and more so as a model overfits. The information equality identifies
    such a loss: at the optimal constant, the variance of its gradient equals its curvature.
    """
    if np.mean((y == 0) | (y == 1)) <= 0.5:
        return None
    predictions = np.broadcast_to(scaling.shift, y.shape)
    gradients = loss.compute_gradient(y, predictions)
    with np.errstate(all="ignore"):
        distances = _TEST_STEP * scaling.scale
        curvature = np.sum(_measure_gradient_change(loss, y, predictions, gradients, distances) / distances)
        dispersion = float(np.average(gradients**2, axis=0, weights=weights).sum() / curvature)
    # The loss may be a mean over the targets instead of their sum.
    return dispersion if 1 / (_MAX_DISPERSION * y.shape[1]) < dispersion < _MAX_DISPERSION else None


def _measure_gradient_change(
    loss: TracedLoss, y: Array, predictions: Array, gradients: Array, distances: Array
) -> Array:
    """Return the mean change of each output's gradient over `distances`. Random signs cancel the other outputs'."""
    directions = np.random.default_rng(0).choice([-1.0, 1.0], y.shape)
    changes = loss.compute_gradient(y, predictions + directions * distances) - gradients
    return np.asarray(np.mean(directions * changes, axis=0))


def _adapt_step_sizes(step_sizes: Array, sign_products: Array) -> Array:
    return np.asarray(step_sizes * np.choose((1 + sign_products).astype(int), _RPROP_FACTORS))


def _search_min_losses(
    loss: TracedLoss, y: Array, scaling: AffineTransform, constant_losses: Array
) -> tuple[Array, bool]:
    """Return each row's minimum loss, and whether the loss is unbounded below.

    An unbounded loss, such as a density's with a predicted variance, has its lowest value on a grid as the minimum.
    """
    mean = np.broadcast_to(scaling.shift, y.shape)
    offsets = np.r_[_TRIAL_OFFSETS, np.negative(_TRIAL_OFFSETS)]
    grid_losses = np.fmin.reduce([loss(y, start + offset * scaling.scale) for offset in offsets for start in (y, mean)])
    descent_losses = [_minimize_rows(loss, y, start, scaling.scale, _DESCENT_STEP_COUNT) for start in (y, mean)]
    min_losses = np.fmin.reduce([grid_losses, *descent_losses])
    if np.sum(grid_losses - min_losses) > _UNBOUNDED_EXCESS_RATIO * np.sum(constant_losses - grid_losses) > 0:
        return grid_losses, True
    return min_losses, False


def _minimize_rows(loss: TracedLoss, y: Array, predictions: Array, scale: Array, step_count: int) -> Array:
    """Return each row's lowest loss in `step_count` steps of Rprop from `predictions`."""
    min_losses = np.full(len(y), np.inf)
    step_sizes = _TEST_STEP * scale
    signs = np.zeros(y.shape)
    for _ in range(step_count):
        previous_signs = signs
        signs = np.sign(np.nan_to_num(loss.compute_gradient(y, predictions)))
        step_sizes = _adapt_step_sizes(step_sizes, signs * previous_signs)
        predictions = predictions - signs * step_sizes
        min_losses = np.fmin(min_losses, loss(y, predictions))
    return min_losses


def _trace_loss(function: Callable[..., Any], target_shape: Shape, y: Array, scaling: AffineTransform) -> TracedLoss:
    """Trace a batch of one row, so that `function` may return the losses of elements or rows, or their mean or sum."""
    name = getattr(function, "__name__", repr(function))
    predictions = (np.roll(y, 1, axis=0) + y[::-1] + scaling.shift) / 3
    with np.errstate(all="ignore"):
        expected = np.asarray(function(*(x.reshape(-1, *target_shape).copy() for x in (y, predictions))), float)
    if expected.ndim and (len(expected) != len(y) or expected.size not in (len(y), y.size)):
        raise ValueError(
            f"The loss {name} must return a value for each target or row, or their mean, but returned shape "
            f"{expected.shape} for y of shape {(len(y), *target_shape)}."
        )
    placeholders = [parameter(key, (1, *target_shape)) for key in ("y", "prediction")]
    inputs = input_data("y", y.shape[1:]), input_data("prediction", y.shape[1:])
    try:
        output = flatten(as_tracer(function(*map(Tracer, placeholders))).node)
    except Exception as error:  # the same call has succeeded on arrays
        raise ValueError(
            f"The loss {name} cannot be traced: {error}. Use NumPy operations, with np.where for if and "
            "np.logaddexp.reduce for logsumexp."
        ) from None
    replacements = {old: reshape(new, old.shape) for old, new in zip(placeholders, inputs, strict=True)}
    loss = TracedLoss(name, tuple(sort_topologically(substitute_nodes([output], replacements))), inputs)
    if not loss.nodes[-1].is_per_row:
        raise ValueError(f"The loss {name} does not depend on the prediction, its second argument.")
    actual = loss(y, predictions)
    if expected.ndim:
        tolerance = 1e-12 * np.max(np.abs(actual), where=np.isfinite(actual), initial=0)
        is_equal = np.allclose(actual, expected.reshape(len(y), -1).sum(axis=1), 1e-7, tolerance, equal_nan=True)
    else:
        is_equal = any(math.isclose(total, expected, rel_tol=1e-7) for total in (actual.mean(), actual.sum()))
    if not is_equal and np.isfinite(expected).any():
        raise ValueError(
            f"The loss {name} is not a mean over rows: one row's value depends on the others, or on an array with an "
            "entry for each row. Return each row's loss, and pass the rows' weights as sample_weight."
        )
    return loss
