"""Finite differences against exact derivatives, at any offset and in any unit."""

import numpy as np
import pytest

from phifit.engine.differences import estimate_jacobian
from tests.support import assert_close

GRID = np.linspace(-3, 3, 25)


@pytest.mark.parametrize(("center", "width"), [(0, 1), (1e-17, 1), (1550, 0.002), (1.7e9, 1), (0, 1e-9), (3e-9, 1e-9)])
def test_step_adapts_to_peak_width(center, width):
    x = center + width * GRID
    value, jacobian = estimate_jacobian(lambda theta: np.exp(-(((x - theta) / width) ** 2)), np.array([center], float))
    assert_close(jacobian.ravel(), 2 * (x - center) / width**2 * value, 1e-5)


def test_step_grows_for_float32_code():
    _, jacobian = estimate_jacobian(lambda theta: np.sin(theta * GRID).astype(np.float32).astype(float), np.ones(1))
    assert_close(jacobian.ravel(), GRID * np.cos(GRID), 1e-4)


@pytest.mark.parametrize("value", [1.0, 2.0])
def test_steps_stay_within_the_bounds(value):
    def compute_exponential(theta):
        assert 1 <= theta[0] <= 2
        return np.exp(theta * GRID)

    _, jacobian = estimate_jacobian(compute_exponential, np.array([value]), 1.0, 2.0)
    assert_close(jacobian.ravel(), GRID * np.exp(value * GRID), 1e-8)
