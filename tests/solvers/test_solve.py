"""`solve_problem` alone, against SciPy and NumPy."""

import numpy as np
import pytest
from scipy.optimize import least_squares

from phifit.engine.dataset import InMemoryDataset
from phifit.features.priors import Prior
from phifit.graph.elementwise import exp, tanh
from phifit.graph.node import input_data, parameter
from phifit.graph.products import matmul
from phifit.solvers.loop import Deadline, SolverLoop
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import iterate_prior_blocks
from phifit.solvers.problem import Readout
from phifit.solvers.selection import SOLVERS
from phifit.solvers.solve import build_problem, solve_problem

TOLERANCES = {"linear": 1e-9, "lm": 1e-5, "lbfgs": 1e-4, "adam": 1e-2}
x = np.linspace(0, 3, 60)
decay = 1.5 * np.exp(-1.2 * x) + 0.4 + np.random.default_rng(0).normal(0, 0.02, 60)


def build_decay_problem(**fields):
    amplitude, rate, offset = (parameter("theta", (1,), index) for index in range(3))
    prediction = amplitude * exp(-rate * input_data("X", (1,))) + offset
    return build_problem(
        prediction, input_data("y", (1,)), InMemoryDataset({"X": x[:, None], "y": decay[:, None]}), **fields
    )


def build_readout_problem(X, Y, features=None, start=0, **fields):
    features = features or input_data("X", X.shape[1:])
    weights = parameter("theta", (features.size, Y.shape[1]), start)
    intercepts = parameter("theta", Y.shape[1:], start + weights.size)
    priors = [(features.size, Prior.RIDGE)]
    return build_problem(
        matmul(features, weights) + intercepts,
        input_data("y", Y.shape[1:]),
        InMemoryDataset({"X": X, "y": Y}),
        is_well_scaled=True,
        readout=Readout(features, slice(start, start + weights.size + intercepts.size)),
        priors=list(iterate_prior_blocks(start, weights.shape, priors)),
        **fields,
    )


def simulate_table(row_count, column_count, target_count=1):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(row_count, column_count))
    return X, rng.normal(0.5 + X @ rng.normal(0, 0.5, (column_count, target_count)), 0.3)


def solve_with_scipy(compute_residuals, theta, fixed):
    is_free = ~np.isin(np.arange(len(theta)), fixed)

    def expand_theta(free_values):
        expanded = np.array(theta, float)
        expanded[is_free] = free_values
        return expanded

    solution = least_squares(
        lambda values: compute_residuals(expand_theta(values)), theta[is_free], ftol=1e-14, xtol=1e-14
    )
    return expand_theta(solution.x)


@pytest.mark.parametrize("fixed", [[], [1], [0, 2]])
@pytest.mark.parametrize("solver", ["auto", "lm", "lbfgs", "adam"])
def test_formula_matches_scipy(solver, fixed):
    theta = np.array([1.3, 0.9, 0.3])
    result = solve_problem(build_decay_problem(fixed=fixed), theta, SolverOptions(solver))
    expected = solve_with_scipy(lambda p: p[0] * np.exp(-p[1] * x) + p[2] - decay, theta, fixed)
    assert result.theta == pytest.approx(expected, abs=TOLERANCES[result.report.solver])
    assert result.theta[fixed].tolist() == theta[fixed].tolist()


@pytest.mark.parametrize("fixed", [[], [2], [1, 8]])
@pytest.mark.parametrize("solver", SOLVERS)
def test_ridge_regression_matches_scipy(solver, fixed):
    X, Y = simulate_table(60, 4, 2)
    theta = np.full(10, 0.1)

    def compute_residuals(p):
        return np.r_[(X @ p[:8].reshape(4, 2) + p[8:] - Y).ravel(), np.sqrt(3.0) * p[:8]]

    result = solve_problem(build_readout_problem(X, Y, fixed=fixed), theta, SolverOptions(solver, l2=3.0))
    expected = solve_with_scipy(compute_residuals, theta, fixed)
    assert result.theta == pytest.approx(expected, abs=max(1e-7, TOLERANCES[solver]))
    assert result.theta[fixed].tolist() == theta[fixed].tolist()
    assert result.penalty.diagonal.tolist() == [3.0] * 8 + [0.0] * 2


@pytest.mark.parametrize("fixed", [[0], [0, 20]])
@pytest.mark.parametrize("l2", [0.0, 2.0])
@pytest.mark.parametrize("row_count", [8, 60])
def test_linear_solver_with_fixed_weights_finds_minimum_norm_solution(row_count, l2, fixed):
    X, Y = simulate_table(row_count, 20)
    X[:, 2] = X[:, 1]
    theta = np.full(21, 0.7)
    result = solve_problem(build_readout_problem(X, Y, fixed=fixed), theta, SolverOptions("linear", l2=l2))

    design = X[:, 1:]
    target = Y[:, 0] - 0.7 * X[:, 0]
    if 20 in fixed:
        target = target - 0.7
    else:
        design = design - design.mean(axis=0)
        target = target - target.mean()
    expected = np.linalg.lstsq(np.vstack([design, np.sqrt(l2) * np.eye(19)]), np.r_[target, np.zeros(19)])[0]
    assert result.theta[1:20] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("solver", ["linear", "lm", "lbfgs"])
def test_tuned_penalty_reproduces_the_solution(solver):
    X, Y = simulate_table(30, 8, 2)
    problem = build_readout_problem(X, Y, fixed=[3])
    theta = np.full(18, 0.2)
    result = solve_problem(problem, theta, SolverOptions(solver))
    gradient = problem.compute_loss_and_gradient(result.theta)[1] + result.penalty.compute_gradient(result.theta)
    assert np.abs(np.delete(gradient, 3)).max() < 1e-2 < np.abs(result.penalty.compute_gradient(result.theta)).max()

    repeated = solve_problem(problem, theta, SolverOptions("linear", l2=result.penalty))
    assert repeated.theta == pytest.approx(result.theta, abs=1e-3)


@pytest.mark.parametrize(("fixed", "expected_solver"), [([0, 1, 2, 3], "linear"), ([0, 5], "lm")])
def test_network_with_fixed_weights_reaches_a_stationary_point(fixed, expected_solver):
    X, Y = simulate_table(80, 2)
    features = tanh(matmul(input_data("X", (2,)), parameter("theta", (2, 2))))
    problem = build_readout_problem(X, np.tanh(Y), features, 4, fixed=fixed)
    theta = np.array([0.5, -0.3, 0.2, 0.8, 0.1, 0.4, 0.0])
    result = solve_problem(problem, theta, SolverOptions(l2=0.1, tol=1e-12))
    gradient = problem.compute_loss_and_gradient(result.theta)[1] + result.penalty.compute_gradient(result.theta)
    assert result.report.solver == expected_solver
    assert result.theta[fixed].tolist() == theta[fixed].tolist()
    assert np.abs(np.delete(gradient, fixed)).max() < 1e-3 < np.abs(gradient[fixed]).max()


def test_problem_without_free_parameters_is_solved_at_once():
    result = solve_problem(build_decay_problem(fixed=np.ones(3, bool)), np.ones(3))
    assert (result.theta.tolist(), result.report.reason, result.report.n_iter) == ([1, 1, 1], "solved", 0)


def test_interrupt_is_raised_unless_deadline_stores_it(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SolverLoop, "check_limits", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        solve_problem(build_decay_problem(), np.ones(3))
    deadline = Deadline(None)
    assert solve_problem(build_decay_problem(), np.ones(3), deadline=deadline).report.reason == "interrupted"
    assert deadline.interrupt


def test_invalid_arguments_raise_value_error():
    with pytest.raises(ValueError, match=r"theta must have the shape \(3,\), got \(2,\)"):
        solve_problem(build_decay_problem(), np.ones(2))
    with pytest.raises(ValueError, match="got 'newton'"):
        solve_problem(build_decay_problem(), np.ones(3), SolverOptions("newton"))
