import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge

import phifit as pf
from tests.support import assert_close


def test_tuned_penalty_matches_bayesian_ridge(rng):
    X = rng.normal(size=(300, 30))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = X @ rng.normal(size=30) + 8 * rng.normal(size=300)
    reference = BayesianRidge(tol=1e-10).fit(X, y)
    model = pf.Regressor(pf.Identity()).fit(X, y)
    assert model.report_.l2 == pytest.approx([reference.lambda_ / reference.alpha_], rel=0.1)
    assert_close(model.coef_, reference.coef_, 0.02)


def test_each_column_gets_separate_smoothing_strength(rng):
    X = rng.random((600, 2))
    expected = np.sin(20 * X[:, 0]) + X[:, 1]
    y = expected + 0.3 * rng.normal(size=600)
    tuned, unpenalized = (pf.Regressor(pf.Spline(40), l2=l2).fit(X, y) for l2 in ("auto", 0))
    assert tuned.report_.l2[2] > 30 * tuned.report_.l2[0]
    assert np.std(tuned.predict(X) - expected) < 0.75 * np.std(unpenalized.predict(X) - expected)


def test_each_target_is_fitted_as_if_alone(rng):
    x = rng.random(200)
    Y = np.c_[np.sin(15 * x), 1e3 * x] + rng.normal(size=(200, 2)) * [0.1, 300]
    expected = [pf.Regressor(pf.Spline(20)).fit(x, y).predict(x) for y in Y.T]
    np.testing.assert_allclose(pf.Regressor(pf.Spline(20)).fit(x, Y).predict(x).T, expected, rtol=1e-6)


def test_network_does_not_overfit_pure_noise(rng):
    X, X_test = rng.normal(size=(2, 150, 4))
    assert pf.Regressor(pf.MLP([16])).fit(X, rng.normal(size=150)).predict(X_test).std() < 0.35


def test_network_recovers_signal_under_noise(rng):
    x = np.linspace(-3, 3, 150)
    model = pf.Regressor(pf.MLP([16, 16])).fit(x, np.sin(2 * x) + 0.3 * rng.normal(size=150))
    assert np.std(model.predict(x) - np.sin(2 * x)) < 0.13


def test_spline_does_not_oscillate_between_monthly_observations(rng):
    months = 30.4375 * np.arange(48)
    days = np.arange(1400.0)
    y = np.sin(2 * np.pi * months / 365.25) + 0.05 * rng.normal(size=48)
    assert (
        np.abs(pf.Regressor(pf.Spline(150)).fit(months, y).predict(days) - np.sin(2 * np.pi * days / 365.25)).max()
        < 0.25
    )


@pytest.mark.parametrize("solver", ["lm", "lbfgs"])
def test_network_fits_high_frequency_signal(solver, rng):
    x = np.linspace(0, 6, 200)
    model = pf.Regressor(pf.MLP([20]), solver=solver).fit(x, np.sin(5 * x) + 0.1 * rng.normal(size=200))
    assert model.score(x, np.sin(5 * x)) > 0.98
