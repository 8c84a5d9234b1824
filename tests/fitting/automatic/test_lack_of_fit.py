"""The spectral lack-of-fit test."""

import numpy as np
import pytest

from phifit.fitting.automatic.lack_of_fit import find_residual_frequency


@pytest.mark.parametrize("noise", ["normal", "heteroscedastic", "heavy-tailed", "duplicated"])
def test_false_positive_rate_on_noise_is_low(noise, rng):
    false_positive_count = 0
    for _ in range(100):
        x = rng.random(500)
        residuals = rng.standard_t(2, 500) if noise == "heavy-tailed" else rng.normal(size=500)
        residuals *= x**4 if noise == "heteroscedastic" else 1
        index = np.arange(500) // 5 if noise == "duplicated" else np.arange(500)
        false_positive_count += find_residual_frequency(x[index], residuals[index, None], np.ones(500), 10, 0.01) > 0
    assert false_positive_count <= 3
