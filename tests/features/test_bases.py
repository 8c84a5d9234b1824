import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.spatial.distance import cdist

import phifit as pf
from tests.support import assert_close, check_jacobian

KNOTS = np.array([-1.0, -0.3, 0.1, 0.9, 2.0])
CENTERS = np.array([[0.0, 1.0], [1.0, -1.0], [-0.5, 0.3]])


def map_columns(function, X):
    return np.hstack([function(x) for x in X.T])


def compute_b_splines(x, knots):
    """Return SciPy's cubic B-splines except the first, extrapolated linearly."""
    splines = BSpline(np.pad(knots, 3, "edge"), np.eye(len(knots) + 2), 3)
    clipped = np.clip(x, knots[0], knots[-1])
    return (splines(clipped) + splines(clipped, nu=1) * (x - clipped)[:, None])[:, 1:]


def compute_harmonics(x, period, order):
    return np.stack([f(2 * np.pi * k * x / period) for k in range(1, order + 1) for f in (np.sin, np.cos)], axis=1)


# The constructor, the reference implementation, and the trainable parameter count on two columns.
BASES = {
    "Fourier": (
        lambda **k: pf.Fourier(1.7, 3, **k),
        lambda X: map_columns(lambda x: compute_harmonics(x, 1.7, 3), X),
        2,
    ),
    "Hinge": (lambda **k: pf.Hinge(KNOTS, **k), lambda X: map_columns(lambda x: (x[:, None] - KNOTS).clip(0), X), 10),
    "Spline": (lambda **k: pf.Spline(KNOTS, **k), lambda X: map_columns(lambda x: compute_b_splines(x, KNOTS), X), 10),
    "RBF": (lambda **k: pf.RBF(CENTERS, width=0.8, **k), lambda X: np.exp(-0.5 * (cdist(X, CENTERS) / 0.8) ** 2), 12),
}


@pytest.fixture
def X(rng):
    return rng.uniform(-2, 3, (40, 2))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("name", BASES)
def test_value_matches_reference_before_and_after_build(name, trainable, executor, X):
    create_basis, reference, count = BASES[name]
    f = create_basis(trainable=trainable)
    built = f.build(5 + 3 * X)
    assert_close(f(X), reference(X))
    assert_close(built(X), reference(X))
    assert built.n_theta == count * trainable


@pytest.mark.parametrize("name", BASES)
def test_jacobian_matches_finite_differences(name, executor, X):
    create_basis = BASES[name][0]
    check_jacobian(create_basis(trainable=True), X)
    check_jacobian(create_basis(trainable=True).build(X), X)
    assert create_basis().jacobian(X).shape == (*create_basis()(X).shape, 0)


@pytest.mark.parametrize("degree", [1, 2, 5])
def test_polynomial_matches_vandermonde_matrix(degree, executor, X):
    expected = map_columns(lambda x: np.vander(x, degree + 1, increasing=True)[:, 1:], X)
    assert_close(pf.Polynomial(degree)(X), expected)
    assert_close(pf.Polynomial(degree).build(X)(X), expected)


@pytest.mark.parametrize("name", BASES)
def test_unpenalized_fit_equals_least_squares_on_raw_columns(name, executor, X, rng):
    create_basis, reference, _ = BASES[name]
    y = rng.normal(size=len(X))
    model = pf.Regressor(create_basis(), l2=0).fit(X, y)
    expected = np.linalg.lstsq(np.c_[reference(X), np.ones(len(X))], y)[0]
    assert_close(np.r_[model.coef_, model.intercept_], expected, 1e-7)


@pytest.mark.parametrize("count", [2, 3, 4, 30])
def test_spline_matches_scipy_for_any_knot_count(count, executor):
    knots = np.linspace(0, 1, count) ** 2
    x = np.r_[knots, np.linspace(-0.5, 1.5, 41)]
    assert_close(pf.Spline(knots)(x), compute_b_splines(x, knots))


@pytest.mark.parametrize("trainable", [False, True])
def test_spline_accepts_unsorted_knots(trainable, X):
    assert_close(pf.Spline(KNOTS[[3, 0, 4, 2, 1]], trainable=trainable)(X[:, 0]), compute_b_splines(X[:, 0], KNOTS))


def test_spline_accepts_per_column_knots(X):
    assert_close(
        pf.Spline([KNOTS, 2 * KNOTS])(X),
        np.c_[compute_b_splines(X[:, 0], KNOTS), compute_b_splines(X[:, 1], 2 * KNOTS)],
    )


def test_knot_count_selects_quantiles(rng):
    X = np.c_[rng.exponential(size=101), 100 + rng.normal(size=101)]
    assert_close(pf.Hinge(3, trainable=True).build(X).theta, np.quantile(X, [0.25, 0.5, 0.75], axis=0).T.ravel())
    knots = pf.Spline(3, trainable=True).build(X).theta.reshape(2, 3).T
    assert_close(knots[[0, 2]], np.quantile(X, [0, 1], axis=0))
    assert np.mean(knots[1] > X, axis=0) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("values", [[0.0, 1.0], [7.0]])
@pytest.mark.parametrize("basis", [pf.Spline(8), pf.Hinge(8), pf.Polynomial(4), pf.Fourier(9, 3)], ids=repr)
def test_basis_fits_fewer_distinct_values_than_outputs(basis, values):
    x = np.resize(values, 30)
    assert_close(pf.Regressor(basis, l2=0).fit(x, 2 * x + 1).predict(x), 2 * x + 1, 1e-7)


def test_center_count_selects_cluster_means(rng):
    X = 10 * np.repeat(CENTERS, 30, axis=0) + 0.01 * rng.normal(size=(90, 2))
    centers = pf.RBF(3, trainable=True).build(X).theta[:6].reshape(3, 2)
    assert cdist(10 * CENTERS, centers).min(axis=1).max() < 0.02


def test_extrapolation_matches_documentation():
    x = np.linspace(0, 1, 60)
    steps = np.array([2.0, 3.0, 4.0])

    def fit_basis(basis):
        return pf.Regressor(basis).fit(x, np.sin(5 * x))

    hinge, spline, radial, fourier = map(fit_basis, [pf.Hinge(5), pf.Spline(8), pf.RBF(5), pf.Fourier(1.0, 2)])
    assert_close(hinge.predict(-steps), np.full(3, hinge.intercept_))
    for model, outside_points in [(hinge, steps), (spline, steps), (spline, -steps)]:
        first, second = np.diff(model.predict(outside_points))
        assert first == pytest.approx(second)
        assert abs(first) > 0.1
    assert_close(radial.predict(100 * steps), np.full(3, radial.intercept_))
    assert_close(fourier.predict(x + 7), fourier.predict(x))


@pytest.mark.parametrize(
    ("basis", "curve", "theta"),
    [
        (pf.Hinge(1, trainable=True), lambda x: 2 * np.maximum(x - 1003.3, 0), [1003.3]),
        (pf.Fourier(3.1, trainable=True), lambda x: np.sin(2 * np.pi * x / 3 + 1), [3.0]),
        (pf.RBF(1, trainable=True), lambda x: np.exp(-0.5 * ((x - 1004) / 1.5) ** 2), [1004, 1.5]),
    ],
    ids=["knot", "period", "center"],
)
def test_trainable_basis_recovers_true_parameters_in_raw_units(basis, curve, theta, executor):
    x = np.linspace(1000, 1010, 80)
    np.testing.assert_allclose(pf.Regressor(basis, l2=0).fit(x, curve(x)).features_.theta, theta, rtol=1e-6)


def test_trainable_spline_knots_reduce_error():
    x = np.linspace(0, 1, 200)
    y = np.tanh(30 * (x - 0.3))
    fixed_score, trainable_score = (
        pf.Regressor(pf.Spline(7, trainable=t), l2=0).fit(x, y).score(x, y) for t in (False, True)
    )
    assert 1 - trainable_score < 0.1 * (1 - fixed_score)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: pf.Polynomial(0), "degree of Polynomial.*>= 1, got 0"),
        (lambda: pf.Polynomial(2.5), "must be an integer"),
        (lambda: pf.Fourier(-1), "one positive number"),
        (lambda: pf.Fourier([7, 365]), "Concat joins several"),
        (lambda: pf.Fourier(7, order=0), "order of Fourier"),
        (lambda: pf.Hinge(0.5), "positions go in a list"),
        (lambda: pf.Hinge([]), "at least 1 knots"),
        (lambda: pf.Hinge([np.nan]), "finite"),
        (lambda: pf.Spline(1), ">= 2"),
        (lambda: pf.Spline([0, 1, 1]), "distinct"),
        (lambda: pf.RBF(3, width=0), "positive"),
        (lambda: pf.RBF(3, width=[1, 2, 3]).build(np.eye(4)), "width of RBF"),
        (lambda: pf.RBF(5).build([1, 2, 2, 1]), "5 distinct rows, got 2"),
        (lambda: pf.RBF(CENTERS)(np.eye(3)), "2 dimensions.*3 columns"),
        (lambda: pf.Hinge(2).build(np.eye(2))(np.eye(3)), "has 3 features.*expecting 2"),
    ],
)
def test_invalid_argument_raises_descriptive_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
