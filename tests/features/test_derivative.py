"""`Derivative`, alone and in physics-informed fits."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf

X = np.random.default_rng(0).normal([5, 0], [3, 0.1], (50, 2))


@pytest.mark.parametrize("before", [pf.Identity(), pf.Dense(2), pf.Polynomial(1)])
@pytest.mark.parametrize("order", [1, 2])
def test_derivative_equals_finite_differences(before, order):
    network = pf.MLP([5]) >> pf.Dense(1)
    features = before >> pf.Concat(network.named("f"), pf.Derivative(network, 1, order), pf.Identity())
    model = pf.Regressor(features, solver="linear", l2=1).fit(X, X[:, 0])
    outputs = model.features_(X)
    below, center, above = (model.features_["f"](outputs[:, 2:] + [0, step])[:, 0] for step in (-1e-4, 0, 1e-4))
    expected = (above - below) / 2e-4 if order == 1 else (above - 2 * center + below) / 1e-8
    np.testing.assert_allclose(outputs[:, 1], expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(outputs @ model.coef_ + model.intercept_, model.predict(X), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("unit", [1, 1e4])
def test_network_integrates_observed_slopes(unit):
    t = np.linspace(0, 6, 120)
    network = pf.MLP([12]) >> pf.Dense(1)
    Y = np.c_[np.where(t <= 1, np.sin(t), np.nan) * unit**2, np.cos(t) * unit]
    frame = pd.DataFrame({"time": t * unit})
    model = pf.Regressor(pf.Concat(network, pf.Derivative(network, "time")), readout=False).fit(frame, Y)
    np.testing.assert_allclose(model.predict(frame)[:, 0] / unit**2, np.sin(t), atol=1e-4)


def test_categorical_column_is_rejected():
    with pytest.raises(ValueError, match="needs a numeric column"):
        pf.Derivative(pf.Dense(1), "site").build(pd.DataFrame({"site": list("abab")}))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("amplitude", "boundary_value"), [(1, np.sin(np.pi)), (1, 1e-5), (1e-8, 0)])
def test_boundary_values_near_zero_do_not_limit_the_amplitude(amplitude, boundary_value):
    x = np.linspace(0, 1, 30)
    expected = amplitude * np.sin(np.pi * x)
    Y = np.c_[np.full(30, np.nan), -(np.pi**2) * expected]
    Y[[0, -1], 0] = 0, boundary_value
    network = pf.MLP([6]) >> pf.Dense(1)
    model = pf.Regressor(pf.Concat(network, pf.Derivative(network, order=2)), readout=False).fit(x, Y)
    np.testing.assert_allclose(model.predict(x)[:, 0], expected, atol=0.01 * amplitude)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_initial_value_with_rounding_error_solves_a_homogeneous_equation():
    t = np.linspace(np.pi, 2 * np.pi, 30)
    Y = np.c_[np.full((30, 2), np.nan), np.zeros(30)]
    Y[0, :2] = np.sin(np.pi), -1
    network = pf.MLP([6]) >> pf.Dense(1)
    features = pf.Concat(network, pf.Derivative(network), pf.Sum(pf.Derivative(network, order=2), network))
    np.testing.assert_allclose(pf.Regressor(features, readout=False).fit(t, Y).predict(t)[:, 0], np.sin(t), atol=0.01)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_coefficient_is_estimated_from_noisy_measurements():
    t = np.linspace(0, 3, 100)
    Y = np.c_[np.sin(2 * t) + np.random.default_rng(0).normal(0, 0.05, 100), np.zeros(100)]
    network = pf.MLP([6]) >> pf.Dense(1)
    terms = pf.Concat(pf.Derivative(network, order=2), network)
    residual = terms >> pf.Function(lambda x, stiffness: x[:, 0] + stiffness * x[:, 1], stiffness=2)
    model = pf.Regressor(pf.Concat(network, residual), readout=False).fit(t, Y)
    assert model.params_["stiffness"] == pytest.approx(4, abs=0.1)
    np.testing.assert_allclose(model.predict(t)[:, 0], np.sin(2 * t), atol=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_collocation_points_do_not_shrink_the_standard_error():
    t = np.linspace(0, 3, 400)
    Y = np.c_[np.full(400, np.nan), np.zeros(400)]
    Y[::8, 0] = np.sin(2 * t[::8]) + np.random.default_rng(0).normal(0, 0.03, 50)
    network = pf.MLP([6]) >> pf.Dense(1)
    terms = pf.Concat(pf.Derivative(network, order=2), network)
    residual = terms >> pf.Function(lambda x, stiffness: x[:, 0] + stiffness * x[:, 1], stiffness=2)
    model = pf.Regressor(pf.Concat(network, residual), readout=False).fit(t, Y)
    # The exact solution's derivatives by its two amplitudes and by the stiffness.
    jacobian = np.c_[np.sin(2 * t), np.cos(2 * t), t * np.cos(2 * t) / 4][::8]
    expected = 0.03 * np.sqrt(np.linalg.inv(jacobian.T @ jacobian)[2, 2])
    assert model.stderr_["stiffness"] == pytest.approx(expected, rel=0.25)
