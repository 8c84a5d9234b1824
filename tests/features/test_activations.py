import numpy as np
import pytest
from scipy import stats

import phifit as pf
from phifit.features.activations import ACTIVATIONS
from tests.support import assert_close, check_jacobian

FORMULAS = {
    "relu": lambda x: x * (x > 0),
    "tanh": np.tanh,
    "sigmoid": stats.logistic.cdf,
    "gelu": lambda x: x * stats.norm.cdf(x),
    "silu": lambda x: x * stats.logistic.cdf(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "sine": np.sin,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_value_matches_reference(name, executor):
    x = np.r_[-1000, np.linspace(-20, 20, 81), 1000][:, None]
    np.testing.assert_allclose(ACTIVATIONS[name]()(x), FORMULAS[name](x), rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_mlp_value_and_jacobian_match_reference(name, executor, rng):
    X = rng.normal(size=(20, 2))
    f = pf.MLP([3], name).build(X)
    assert_close(f(X), FORMULAS[name](X @ f.theta[:6].reshape(2, 3) + f.theta[6:]))
    check_jacobian(pf.MLP([3, 2], name).build(X), X)


@pytest.mark.parametrize("name", sorted(ACTIVATIONS.keys() - {"sine"}))
def test_gradient_is_exact_at_extreme_inputs(name, executor):
    gradients = (pf.Bias(theta=[0.0]) >> ACTIVATIONS[name]()).jacobian([-1e6, 1e6])
    assert_close(gradients, [[0], [name not in ("tanh", "sigmoid")]])


def test_subclass_overrides_forward():
    class Leaky(pf.ReLU):
        def forward(self, x):
            return np.maximum(x, 0.1 * x)

    assert_close(Leaky()([-1.0, 2.0]), [[-0.1], [2]])
