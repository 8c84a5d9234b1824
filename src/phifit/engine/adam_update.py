"""Adam's update rule, written to run both on JAX arrays and on SIMD vectors inside a kernel."""

from typing import Any

import numpy as np

BETA1 = 0.9  # decay rate of the first moment
BETA2 = 0.99  # decay rate of the second moment


def compute_adam_update(
    theta: Any, first_moment: Any, second_moment: Any, gradient: Any, rate: Any, sqrt: Any = np.sqrt
) -> tuple[Any, ...]:
    """Return the updated `theta` and moments. The learning `rate` must include the bias correction."""
    gradient = gradient + 1e-17  # a dead unit's moments would decay into slow subnormal numbers
    first_moment = BETA1 * first_moment + (1 - BETA1) * gradient
    second_moment = BETA2 * second_moment + (1 - BETA2) * gradient * gradient
    return theta - rate * first_moment / (sqrt(second_moment) + 1e-9), first_moment, second_moment
