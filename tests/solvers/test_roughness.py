import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import quad
from scipy.interpolate import BSpline

import phifit as pf
from phifit.features.priors import SplinePrior, TensorPrior
from phifit.solvers.penalty import Penalty
from phifit.solvers.roughness import build_curvature_matrix, build_slope_matrix
from tests.support import assert_close, compute_rmse


def build_dense_matrix(entries, size):
    rows, columns, values = entries
    return sparse.coo_array((values, (rows, columns)), (size, size)).toarray()


@pytest.mark.parametrize("is_monotone", [False, True])
def test_curvature_penalty_is_the_integral_of_the_squared_second_derivative(is_monotone, rng):
    knots = np.array([0.0, 1.0, 2.5, 3.5, 5.5, 7.0])
    matrix = build_dense_matrix(build_curvature_matrix(SplinePrior(knots, is_monotone)), 7)
    ratios = []
    for weights in rng.normal(size=(3, 7)):
        spline = BSpline(np.pad(knots, 3, "edge"), np.r_[0, weights.cumsum() if is_monotone else weights], 3)
        integral, _ = quad(lambda x, spline=spline: spline(x, nu=2) ** 2, 0, 7, points=knots)
        ratios.append(weights @ matrix @ weights / integral)
    assert ratios == pytest.approx([ratios[0]] * 3)


@pytest.mark.parametrize("is_monotone", [False, True])
@pytest.mark.parametrize("knots", [np.array([0.0, 1.0]), np.geomspace(1, 1000, 9), np.r_[-1000, np.arange(6.0)]])
def test_only_slope_group_penalizes_line(knots, is_monotone):
    greville = np.convolve(np.pad(knots, 2, "edge"), np.ones(3) / 3, "valid")
    line = (np.diff(greville) if is_monotone else greville[1:] - greville[0]) / np.ptp(knots)
    prior = SplinePrior(knots, is_monotone)
    assert np.abs(build_dense_matrix(build_curvature_matrix(prior), len(line)) @ line).max() < 1e-12
    assert line @ build_dense_matrix(build_slope_matrix(prior), len(line)) @ line > 1e-6


@pytest.mark.parametrize("features", ["additive", pf.Spline(20)], ids=str)
@pytest.mark.parametrize("design", ["uniform", "skewed", "capped", "zero-inflated"])
def test_line_is_extrapolated(features, design, rng):
    errors = []
    for uniform in rng.random((5, 300)):
        x = {
            "uniform": 100 * uniform,
            "skewed": 100 * uniform**4,
            "capped": np.minimum(150 * uniform, 100),
            "zero-inflated": np.maximum(400 * uniform - 300, 0),
        }[design]
        model = pf.Regressor(features).fit(x[:, None], rng.normal(x, 3))
        errors.append(np.abs(model.predict([[-20.0], [150.0]]) - [-20, 150]).max())
    assert np.median(errors) < 3


@pytest.mark.parametrize("sentinel", [-99999, -1e15, 1e15, 9.97e36])
def test_sentinel_value_does_not_distort_spline(sentinel, rng):
    x = np.where(rng.random(600) < 0.1, sentinel, rng.random(600))
    expected = np.where(x == sentinel, 2, np.sin(6 * x))
    assert compute_rmse(pf.Regressor(pf.Spline(20)).fit(x, rng.normal(expected, 0.1)).predict(x), expected) < 0.02


def test_logarithm_of_skewed_column_is_recovered(rng):
    x = rng.lognormal(0, 2, 1000)
    grid = np.geomspace(*np.quantile(x, [0.02, 0.995]), 50)
    assert (
        compute_rmse(pf.Regressor(pf.Spline(20)).fit(x, rng.normal(np.log(x), 0.2)).predict(grid), np.log(grid)) < 0.06
    )


@pytest.mark.parametrize("jitter", [1e-14, 1e-8, 1e-4])
def test_jittered_upper_limit_does_not_distort_extrapolation(jitter, rng):
    x = np.minimum(rng.uniform(0, 3, 900), 2) + jitter * rng.normal(size=900)
    model = pf.Regressor(pf.Spline(20)).fit(x, rng.normal(np.sin(2 * x), 0.1))
    assert_close(model.predict([1.0, 2.0, 2.05]), np.sin([2.0, 4.0, 4.1]), 0.06)


@pytest.mark.parametrize("jitter", [0, 1e-9, 1e-6, 1e-3])
def test_nearly_tied_design_points_are_interpolated(jitter, rng):
    x = np.arange(300) % 7 + jitter * rng.normal(size=300)
    grid = np.linspace(-0.2, 6.2, 30)
    model = pf.Regressor(pf.Spline(20)).fit(x, rng.normal(np.sin(x / 2), 0.1))
    assert_close(model.predict(grid), np.sin(grid / 2), 0.06)


def test_more_knots_than_rows_still_smooth(rng):
    x = rng.random(150)
    expected = np.sin(6 * x)
    assert compute_rmse(pf.Regressor(pf.Spline(300)).fit(x, rng.normal(expected, 0.1)).predict(x), expected) < 0.035


@pytest.mark.parametrize("axis", [0, 1])
def test_tensor_product_selects_a_strength_for_each_axis(axis, rng):
    """The surface is linear along one axis, and varies along both edges through the origin."""
    X = rng.random((2400, 2))
    truth = np.cos(10 * X[:, axis]) * (1 + X[:, 1 - axis])
    surface = pf.Product(pf.Columns(0) >> pf.Spline(12), pf.Columns(1) >> pf.Spline(12))
    model = pf.Regressor(surface).fit(X[:400], rng.normal(truth, 0.2)[:400])
    assert model.report_.l2[1 - axis] > 100 * model.report_.l2[axis]
    assert np.std(model.predict(X) - truth) < 0.065


def test_tensor_penalty_has_the_determinant_and_ranks_of_its_matrix():
    factors = tuple(((count + 1, SplinePrior(np.arange(count) ** 1.5, False)),) for count in (4, 5))
    penalty = Penalty.from_priors(41, [(np.arange(41)[:, None], TensorPrior(factors, True))], 1.0, is_tunable=True)
    scaled = penalty.replace_strengths(np.array([50.0, 0.2, 3.0]))
    matrix = scaled.to_sparse().toarray()
    expected = np.linalg.slogdet(matrix)[1] - np.linalg.slogdet(penalty.to_sparse().toarray())[1]
    assert scaled.compute_log_determinant() - penalty.compute_log_determinant() == pytest.approx(expected)
    traces = scaled.compute_group_traces(np.linalg.inv(matrix)[scaled.row, scaled.column])
    assert scaled.compute_effective_ranks() == pytest.approx(scaled.strengths * traces)


def test_spline_with_many_knots_does_not_overshoot_in_a_sparse_tail():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    x = x[np.abs(x) < 2.5]
    y = (np.minimum(np.abs(x), 1) + 0.001) * rng.lognormal(0, 0.1, len(x))  # the cusp at zero needs a weak penalty
    model = pf.Regressor(pf.Spline(40), loss="gamma").fit(np.r_[x, 2.6, 2.8, 3.7], np.r_[y, 0.6, 1.2, 1])
    assert model.predict(np.linspace(2.8, 3.7, 50)).max() < 1.4
