"""The behavior that all solvers have in common."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear
from sklearn.linear_model import LogisticRegression, Ridge

import phifit as pf
from phifit.solvers.selection import SOLVERS
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ITERATIVE_SOLVERS = [name for name in SOLVERS if name != "linear"]
parametrize_solver = pytest.mark.parametrize("solver", ITERATIVE_SOLVERS)


def get_tolerance(solver):
    return 4e-2 if solver == "adam" else 2e-3


def simulate_standardized_inputs(rng, row_count=200):
    X = rng.normal(size=(row_count, 3))
    return (X - X.mean(axis=0)) / X.std(axis=0)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("target_count", [1, 3])
def test_ridge_regression_matches_scikit_learn(solver, target_count, executor, rng):
    X = simulate_standardized_inputs(rng)
    Y = X @ rng.normal(size=(3, target_count)) + rng.normal(size=(200, target_count)) + 4
    model = pf.Regressor(pf.Identity(), solver=solver, l2=30).fit(X, Y)
    assert_close(model.predict(X) - 4, Ridge(30).fit(X, Y).predict(X).reshape(Y.shape) - 4, get_tolerance(solver))


@parametrize_solver
@pytest.mark.parametrize("class_count", [2, 4])
def test_logistic_regression_matches_scikit_learn(solver, class_count, executor, rng):
    X = simulate_standardized_inputs(rng)
    y = (X @ rng.normal(size=(3, class_count)) + rng.gumbel(size=(200, class_count))).argmax(axis=1)
    model = pf.Classifier(pf.Identity(), solver=solver, l2=5).fit(X, y)
    reference = LogisticRegression(alpha=5, tol=1e-10).fit(X, y)
    assert_close(model.predict_proba(X), reference.predict_proba(X), get_tolerance(solver))
    assert_close(model.coef_, reference.coef_, get_tolerance(solver))


@parametrize_solver
@pytest.mark.parametrize("task", ["one target", "two targets", "two classes", "three classes"])
def test_network_generalizes(solver, task, dtype, rng):
    X = rng.uniform(-2, 2, (700, 2))
    curve = np.sin(2 * X[:, 0]) + 0.5 * X[:, 0] * X[:, 1]
    y = {
        "one target": curve,
        "two targets": np.c_[1e3 * curve, 1e-3 * X[:, 1] ** 2],
        "two classes": curve > 0,
        "three classes": np.digitize(curve, [-0.5, 0.5]),
    }[task]
    estimator_type = pf.Regressor if "target" in task else pf.Classifier
    min_score = 0.98 if "target" in task else 0.87
    model = estimator_type(pf.MLP([12, 7]), solver=solver, dtype=dtype, max_iter=60 if solver == "lm" else 400)
    assert model.fit(X[:450], y[:450]).score(X[450:], y[450:]) > min_score
    assert (model.report_.solver, model.report_.dtype) == (solver, dtype)


@parametrize_solver
def test_bounded_least_squares_matches_scipy(solver, executor, rng):
    X = simulate_standardized_inputs(rng)
    y = X @ [3, -2, 0.5] + 0.1 * rng.normal(size=200)
    f = pf.Function(lambda x, w: x @ w, w=pf.Param([0.5, 0.3, 0.9], lower=0.1, upper=[1.7, 9, 9]))
    weights = pf.Regressor(f, readout=False, solver=solver).fit(X, y).params_["w"]
    assert weights[:2].tolist() == [1.7, 0.1]
    assert_close(weights, lsq_linear(X, y, (0.1, [1.7, 9, 9])).x, get_tolerance(solver))


@pytest.mark.parametrize("solver", SOLVERS)
def test_frequency_weights_equal_repeated_rows(solver, executor, rng):
    X = simulate_standardized_inputs(rng, 100)
    counts = rng.integers(4, size=100)
    y = X[:, 0] + counts + rng.normal(size=100)
    model = pf.Regressor(pf.Polynomial(2), solver=solver, l2=20)
    weighted = model.fit(X, y, frequency_weight=counts).predict(X)
    assert_close(weighted, model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict(X), get_tolerance(solver))


@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_weights_equal_dropped_rows(solver, rng):
    X = rng.normal(size=(120, 2))
    is_kept = rng.random(120) < 0.7
    y = np.where(is_kept, np.sin(X[:, 0]), 1e30)
    X[~is_kept] *= 1e6
    model = pf.Regressor(pf.Concat(pf.Spline(5), pf.MLP([3])), solver=solver, max_iter=5, dtype="float64")
    weighted = model.fit(X, y, sample_weight=is_kept).predict(X[is_kept])
    assert_close(weighted, model.fit(X[is_kept], y[is_kept]).predict(X[is_kept]), 1e-7)


@parametrize_solver
def test_random_state_determines_result(solver, rng):
    X = rng.normal(size=(600, 3))
    first, repeated, other = (
        pf.Regressor(pf.MLP([8]), solver=solver, max_iter=5, random_state=seed).fit(X, X[:, 0] ** 2).predict(X)
        for seed in (3, 3, 4)
    )
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_lm_interpolates_with_more_parameters_than_rows(executor, rng):
    X = rng.normal(size=(20, 3))
    y = rng.normal(size=20)
    assert_close(pf.Regressor(pf.MLP([60, 60]), solver="lm", l2=0).fit(X, y).predict(X), y, 1e-4)


def test_lm_reaches_high_accuracy_on_a_smooth_curve():
    x = np.linspace(0, 1, 101)
    y = (6 * x - 2) ** 2 * np.sin(12 * x - 4)
    assert np.std(pf.Regressor(pf.MLP([12, 12]), solver="lm").fit(x, y).predict(x) - y) < 1e-3 * y.std()


def test_formula_accepts_float32_and_int32(executor):
    x = np.arange(10, dtype=np.float32)
    model = pf.Regressor(pf.Function(lambda x, a, b: a + b * x, a=3, b=5), readout=False)
    assert_close(model.fit(x, (2 * x).astype(np.int32)).features_.theta, [0, 2], 1e-8)


@pytest.mark.parametrize("solver", ["lm", "lbfgs"])
def test_step_outside_domain_is_rejected(solver, executor):
    x = np.linspace(1, 5, 30)
    model = pf.Regressor(pf.Function(lambda x, a: np.log(x - a), a=-5), readout=False, solver=solver)
    assert model.fit(x, np.log(x - 0.99)).params_["a"] == pytest.approx(0.99, abs=1e-5)
