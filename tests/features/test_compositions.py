"""Random compositions match a NumPy reference implementation of the same expression."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import phifit as pf
from tests.features.test_activations import FORMULAS
from tests.features.test_bases import compute_b_splines, compute_harmonics, map_columns
from tests.support import assert_close, check_jacobian

deterministic_settings = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
KNOTS = np.array([-2.1, -0.4, 0.7, 2.3])


class Saturation(pf.FeatureFunction):
    def parameters(self, shape):
        return {"a": pf.Param(0.5, lower=0)}

    def forward(self, x, a):
        return x / (1 + a * x * x)


def list_leaves(width):
    """Return each leaf's feature function, output width and reference, which reads parameters from `take`."""

    def compute_rbf(X, take):
        centers = take(2, width)
        widths = take(2, width)
        return np.exp(-0.5 * (((X[:, None] - centers) / widths) ** 2).sum(-1))

    def apply_per_column(basis, count):
        return lambda X, take: map_columns(lambda x: basis(x, take(count)), X)

    return [
        (pf.Dense(3), 3, lambda X, take: X @ take(width, 3) + take(3)),
        (pf.Linear(2), 2, lambda X, take: X @ take(width, 2)),
        (pf.Bias(), width, lambda X, take: X + take(width)),
        (pf.Tanh(), width, lambda X, take: np.tanh(X)),
        (pf.GELU(), width, lambda X, take: FORMULAS["gelu"](X)),
        (pf.Softplus(), width, lambda X, take: FORMULAS["softplus"](X)),
        (pf.Identity(), width, lambda X, take: X),
        (pf.Columns(-1, 0), 2, lambda X, take: X[:, [-1, 0]]),
        (pf.Polynomial(2), 2 * width, lambda X, take: map_columns(lambda x: np.c_[x, x * x], X)),
        (pf.Fourier(7.0, trainable=True), 2 * width, apply_per_column(lambda x, p: compute_harmonics(x, p[0], 1), 1)),
        (pf.Hinge(KNOTS[:2], trainable=True), 2 * width, apply_per_column(lambda x, k: (x[:, None] - k).clip(0), 2)),
        (
            pf.Spline(KNOTS, trainable=True),
            5 * width,
            apply_per_column(lambda x, k: compute_b_splines(x, np.sort(k)), 4),
        ),
        (pf.Spline(KNOTS), 5 * width, lambda X, take: map_columns(lambda x: compute_b_splines(x, KNOTS), X)),
        (pf.RBF(np.outer([0.3, 1], np.ones(width)), width=2, trainable=True), 2, compute_rbf),
        (Saturation(), width, lambda X, take: X / (1 + take(1) * X * X)),
    ]


@st.composite
def compositions(draw, width=2, depth=3):
    kind = (
        draw(st.sampled_from(["chain", "chain", "concat", "sum", "product", "residual", "leaf"])) if depth else "leaf"
    )
    if kind == "leaf":
        choices = list_leaves(width)
        return choices[draw(st.integers(0, len(choices) - 1))]
    f, m, first = draw(compositions(width, depth - 1))
    if m > 6:
        return f >> pf.Linear(2), 2, lambda X, take: first(X, take) @ take(m, 2)
    if kind == "residual":
        return pf.Residual(f >> pf.Linear(width)), width, lambda X, take: X + first(X, take) @ take(m, width)
    g, n, second = draw(compositions(m if kind == "chain" else width, depth - 1))
    if kind == "chain":
        return f >> g, n, lambda X, take: second(first(X, take), take)
    if kind == "sum" and (m == n or 1 in (m, n)):
        return pf.Sum(f, g), max(m, n), lambda X, take: first(X, take) + second(X, take)
    if kind == "product" and m * n <= 30:
        return (
            pf.Product(f, g),
            m * n,
            lambda X, take: (first(X, take)[:, :, None] * second(X, take)[:, None]).reshape(len(X), -1),
        )
    return pf.Concat(f, g), m + n, lambda X, take: np.c_[first(X, take), second(X, take)]


def create_parameter_reader(theta):
    numbers = iter(theta)
    return lambda *shape: np.fromiter(numbers, float, np.prod(shape)).reshape(shape)


def generate_data(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 2)) * [0.6, 1.3] + [0.8, -0.4]
    return X, np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1]


@deterministic_settings
@given(compositions())
def test_value_and_jacobian_match_reference(executor, case):
    (f, _, reference) = case
    (X, _) = generate_data(12)
    f = f.build(X)
    assert_close(f(X), reference(X, create_parameter_reader(f.theta)))
    if f.n_theta:
        check_jacobian(f, X, 1e-5)


@ignore_convergence_warnings
@deterministic_settings
@given(compositions(), st.sampled_from(["lm", "lbfgs", "adam"]))
def test_fitted_features_and_readout_reproduce_prediction(executor, case, solver):
    (f, _, reference) = case
    (X, y) = generate_data(50)
    model = pf.Regressor(f, solver=solver, max_iter=3, dtype="float64").fit(X, y)
    features = reference(X, create_parameter_reader(model.features_.theta))
    assert_close(model.features_(X), features, 1e-8)
    assert_close(features @ model.coef_ + model.intercept_, model.predict(X), 1e-6)


MODELS = [
    pf.MLP([4, 3]),
    pf.MLP([4], "relu") >> pf.Residual(pf.Dense(4) >> pf.SiLU()),
    pf.Polynomial(4),
    pf.Polynomial(2) >> pf.MLP([3]),
    pf.Hinge(4),
    pf.Hinge(2, trainable=True),
    pf.Spline(6),
    pf.Spline(4, trainable=True),
    pf.RBF(5),
    pf.RBF(3, trainable=True),
    pf.Concat(pf.Identity(), pf.Columns(1) >> pf.Spline(5), pf.MLP([2])),
    pf.Product(pf.Columns(0) >> pf.Spline(4), pf.Columns(1) >> pf.Hinge(2)),
    pf.Sum(pf.Columns(0) >> pf.MLP([3]), pf.Columns(1) >> pf.MLP([3])),
    pf.Dense(2) >> pf.Spline(4),
]


@ignore_convergence_warnings
@pytest.mark.parametrize("f", MODELS, ids=repr)
def test_predictions_are_invariant_to_shift_and_scale(f):
    X, y = generate_data(80)
    rescaled = X * [1e-5, 3e4] + [2e-3, -1e7]
    expected = pf.Regressor(f, max_iter=4).fit(X, y).predict(X)
    actual = pf.Regressor(f, max_iter=4).fit(rescaled, 250 * y - 1e5).predict(rescaled)
    # Rounding decides the side of a row that lies on a knot, and so changes a step a little.
    assert_close((actual + 1e5) / 250, expected, 1e-3)


@ignore_convergence_warnings
@pytest.mark.parametrize("f", MODELS, ids=repr)
def test_warm_start_begins_at_fitted_features(f):
    X, y = generate_data(80)
    first = pf.Regressor(f, max_iter=4).fit(X, y).features_
    theta = first.theta
    # The linear solver updates only the readout, and half the rows give other scalings and quantiles.
    second = pf.Regressor(first, solver="linear").fit(X[:40], y[:40]).features_
    assert_close(second(X), first(X), 1e-9)
    assert np.array_equal(first.theta, theta)


@ignore_convergence_warnings
def test_warm_start_without_readout_keeps_reducing_error():
    X, y = generate_data(80)
    f = pf.MLP([5]) >> pf.Dense(1)
    errors = []
    for _ in range(4):
        model = pf.Regressor(f, readout=False, l2=0, max_iter=3).fit(100 + X, 50 + y)
        f = model.features_
        assert_close(f(100 + X)[:, 0], model.predict(100 + X))
        errors.append(1 - model.score(100 + X, 50 + y))
    assert (np.diff(errors) < 0).all()
