"""The standard errors that `summary()` prints, against closed forms."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import phifit as pf
from phifit.engine.dataset import InMemoryDataset
from phifit.graph.elementwise import exp
from phifit.graph.node import input_data, parameter
from phifit.inference.sandwich import compute_posterior
from phifit.solvers.solve import build_problem, solve_problem


def read_coefficients(model):
    """Return `{label: (estimate, standard error)}`."""
    matches = re.findall(r"(?m)^  (\S.*?) +(\S+)  ± (\S+)$", model.summary())
    return {label: (float(value), float(error)) for label, value, error in matches}


def test_posterior_is_computed_from_problem_and_result(rng):
    x = rng.random((50, 1))
    y = rng.normal(np.exp(2 * x), 0.1)
    rate = parameter("theta", (1,), 0)
    problem = build_problem(exp(rate * input_data("X", (1,))), input_data("y", (1,)), InMemoryDataset({"X": x, "y": y}))
    result = solve_problem(problem, np.ones(1))
    predictions = np.exp(result.theta * x)
    expected = np.sum((y - predictions) ** 2) / 49 / np.sum((x * predictions) ** 2)
    assert compute_posterior(problem, result).compute_covariance(rate).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("l2", ["auto", 0])
def test_categories_are_listed_as_contrasts(l2, rng):
    is_placebo = np.arange(2000) % 2
    X = pd.DataFrame({"age": rng.normal(50, 10, 2000), "arm": np.where(is_placebo, "placebo", "drug")})
    coefficients = read_coefficients(pf.Regressor(pf.Identity(), l2=l2).fit(X, rng.normal(X["age"] - 2 * is_placebo)))
    estimate, error = coefficients["[arm=placebo] - [arm=drug]"]
    assert error == pytest.approx(2 / np.sqrt(2000), rel=0.05)
    assert estimate == pytest.approx(-2, abs=3 * error)
    assert coefficients["intercept + [arm=drug]"][1] < 0.2


def test_errors_of_shrunk_coefficients_include_the_bias(rng):
    is_covered = []
    for _ in range(30):
        X = rng.normal(size=(60, 10)) + rng.normal(size=(60, 1))
        model = pf.Regressor(pf.Identity()).fit(X, rng.normal(0.5 * X[:, 0]))
        estimate, error = read_coefficients(model)["x0"]
        is_covered.append(abs(estimate - 0.5) < 1.96 * error)
    assert np.mean(is_covered) >= 0.9
    assert "include that bias" in model.summary()


def test_class_weights_give_sandwich_errors(rng):
    x = rng.normal(size=4000)
    y = rng.random(4000) < expit(x - 4)
    model = pf.Classifier(pf.Identity(), class_weight="balanced", l2=0).fit(x, y)
    design = np.c_[x, np.ones(4000)]
    weights = np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))
    probabilities = model.predict_proba(x)[:, 1]
    inverse = np.linalg.inv(design.T * (weights * probabilities * (1 - probabilities)) @ design)
    expected = np.linalg.norm((inverse @ design.T * weights * (y - probabilities))[0])
    assert read_coefficients(model)["x"][1] == pytest.approx(expected, rel=0.01)


def test_balanced_classes_do_not_overfit(rng):
    X = rng.normal(size=(6000, 5))
    y = rng.random(6000) < expit(X[:, 0] - 4)
    model = pf.Classifier("additive", class_weight="balanced").fit(X[:1000], y[:1000])
    assert model.predict(X[1000:])[y[1000:]].mean() > 0.55


def test_quantile_errors_follow_the_density_of_skewed_noise(rng):
    x = rng.normal(size=20_000)
    model = pf.Regressor(pf.Identity(), loss="quantile", quantile=0.95).fit(x, x + rng.exponential(size=len(x)))
    assert read_coefficients(model)["x"][1] == pytest.approx(np.sqrt(0.95 / 0.05 / len(x)), rel=0.15)


def test_trees_fit_frequency_table_like_expanded_rows():
    doses = np.tile(np.arange(6.0), 2)
    response_counts = np.array([10, 40, 90, 130, 180, 195])
    frequencies = np.r_[response_counts, 200 - response_counts]
    model = pf.Classifier(pf.Trees()).fit(doses, np.arange(12) < 6, frequency_weight=frequencies)
    assert model.predict_proba(doses[:6])[:, 1] == pytest.approx(response_counts / 200, abs=0.05)
