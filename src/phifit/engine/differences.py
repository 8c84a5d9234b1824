"""Derivatives of untraced code by central differences, with steps that adapt to the function."""

from collections.abc import Callable
from functools import partial

import numpy as np

from phifit.graph.node import Array

_EPSILON = float(np.finfo(float).eps)
# Relative to the variable, in the order tried. The first is optimal if the function varies on the scale of the
# variable. Smaller steps resolve a narrow peak far from zero, and larger ones a variable that is almost zero.
_RELATIVE_STEPS = _EPSILON ** (1 / 3) * 100.0 ** np.array([0, -1, 1, -2, 2, -3, -4, *range(3, 13)])
# Relative to max(|variable|, 1). A larger step could leave the function's domain or make an ODE stiff.
_MAX_STEP = 0.1
# Estimated relative errors: the search ends below the first, and no step above the second replaces the first step.
_TARGET_ERROR = 1e-6
_MAX_ERROR = 1e-2


def estimate_jacobian(
    function: Callable[[Array], Array], theta: Array, lower: Array | float = -np.inf, upper: Array | float = np.inf
) -> tuple[Array, Array]:
    """Return `function(theta)` and its Jacobian `(rows, outputs, parameters)`. Every step respects the bounds."""

    def evaluate_at(index: int, entry: Array) -> Array:
        perturbed = theta.copy()
        perturbed[index] = entry.item()
        return function(perturbed).reshape(1, -1)

    value = function(theta)
    columns = [
        estimate_derivatives(partial(evaluate_at, index), np.array([entry]), value.reshape(1, -1), *bounds)
        for index, (entry, *bounds) in enumerate(np.broadcast(theta, lower, upper))
    ]
    return value, np.stack(columns, axis=-1).reshape(len(value), -1, len(theta))


def estimate_derivatives(
    function: Callable[[Array], Array], x: Array, value: Array, lower: float = -np.inf, upper: float = np.inf
) -> Array:
    """Return the derivative of each row of `value = function(x)` with respect to the same entry of the vector x."""
    magnitude = np.where(x == 0, 1.0, np.abs(x))
    max_step = _MAX_STEP * np.maximum(np.abs(x), 1)
    estimate = partial(_compute_difference_quotient, function, x, value, lower, upper)
    derivative, error = estimate(_RELATIVE_STEPS[0] * magnitude)
    for relative_step in _RELATIVE_STEPS[1:] if error.max() > _TARGET_ERROR else ():
        step = relative_step * magnitude
        if not ((error > _TARGET_ERROR) & (step <= max_step)).any():
            break
        trial_derivative, trial_error = estimate(np.minimum(step, max_step))
        is_better = trial_error < np.minimum(error, _MAX_ERROR)
        derivative[is_better] = trial_derivative[is_better]
        error[is_better] = trial_error[is_better]
    return derivative


def _compute_difference_quotient(
    function: Callable[[Array], Array], x: Array, value: Array, lower: float, upper: float, step: Array
) -> tuple[Array, Array]:
    """Return the slope at x of a parabola through three points within the bounds, and its relative error."""
    step = np.minimum(step, (upper - lower) / 2)
    step = (x + step) - x  # exactly representable
    center = np.minimum(np.maximum(x, lower + step), upper - step)
    middle = value if (center == x).all() else function(center)
    forward = function(np.minimum(center + step, upper))
    backward = function(np.maximum(center - step, lower))
    with np.errstate(all="ignore"):
        first = (forward - backward) / 2
        second = forward - 2 * middle + backward
        change, curvature, size = np.abs([first, second, middle]).max(axis=2)
        error = (curvature / change) ** 2 + _EPSILON * size / change  # truncation and rounding
        step = np.where(step == 0, 1.0, step)
        derivative = (first + second * ((x - center) / step)[:, None]) / step[:, None]
    return derivative, np.where(np.isnan(error), np.inf, error)
