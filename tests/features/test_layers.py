import numpy as np
import pytest

import phifit as pf
from tests.support import assert_close, check_jacobian


def test_linear_reads_theta_in_row_order(executor, rng):
    X = rng.normal(size=(9, 3))
    weight = rng.normal(size=(3, 2))
    assert_close(pf.Linear(2, theta=weight)(X), X @ weight)
    assert_close(pf.Linear(2, theta=weight.ravel())(X), X @ weight)


def test_bias_broadcasts_one_column(executor):
    assert_close(pf.Bias(theta=[1, 2])([0.0, 10.0]), [[1, 2], [11, 12]])
    assert_close(pf.Bias(theta=[1, 2])([[0.0, 10.0]]), [[1, 12]])


def test_mlp_matches_numpy(executor, rng):
    X = 5 + rng.normal(size=(20, 3))
    f = pf.MLP([7, 2]).build(X)
    w, b, v, c = np.split(f.theta, [21, 28, 42])
    assert_close(f(X), np.tanh(np.tanh(X @ w.reshape(3, 7) + b) @ v.reshape(7, 2) + c))
    check_jacobian(f, X)


def test_dense_acts_on_the_last_axis(executor, rng):
    X = rng.normal(size=(6, 4, 3))
    f = pf.Dense(2).build(X)
    assert_close(f(X), X @ f.theta[:6].reshape(3, 2) + f.theta[6:])
    check_jacobian(f, X)


def test_build_preserves_explicit_initial_values(rng):
    f = pf.Bias(theta=[0.0, -0.5]) >> pf.ReLU() >> pf.Linear(1, theta=[1.0, -2.0]) >> pf.Bias(theta=[3.0])
    assert_close(f.build(100 + 30 * rng.normal(size=20)).theta, [0, -0.5, 1, -2, 3])


def test_default_initialization_standardizes_any_input_scale(rng):
    X = rng.normal(size=(200, 3)) * [1e-6, 1, 1e6] + [0, 1e4, -1e9]
    hidden = pf.Dense(50).build(X)(X)
    assert 0.5 < hidden.std(axis=0).mean() < 2
    assert np.abs(hidden.mean(axis=0)).max() < 3


def test_mlp_copies_activation_for_each_layer():
    assert pf.MLP([2, 2], pf.Function(lambda x, a: np.sin(a * x), a=1)).build(np.eye(2)).n_theta == 2 * (6 + 1)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: pf.Dense(0), "width of Dense"),
        (lambda: pf.Linear(True), "width of Linear"),
        (lambda: pf.Linear(2, theta=[1, 2, 3]), r"shape \(inputs, 2\), got \(3,\)"),
        (lambda: pf.Linear(2, theta=np.ones((2, 3))), r"got \(2, 3\)"),
        (lambda: pf.Linear(1, theta=[1, 2])(np.eye(3)), "2 input columns, but its input has 3"),
        (lambda: pf.Bias(theta=[1, 2])(np.eye(3)), "2 values, but its input has 3"),
        (lambda: pf.Bias(theta=[]), "Bias needs"),
        (lambda: pf.MLP([4], "swish"), "one of.*silu.*swish"),
        (lambda: pf.MLP([]), "MLP needs at least one"),
    ],
)
def test_invalid_argument_raises_descriptive_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


MASK = np.array([[1, 0], [1, 1], [0, 1]])


def test_masked_weights_are_excluded_from_theta(rng):
    X = rng.normal(size=(6, 3))
    weight = rng.normal(size=(3, 2))
    f = pf.Linear(2, mask=MASK, theta=weight)
    assert_close(f.theta, weight[MASK > 0])
    assert_close(f(X), X @ (weight * MASK))
    check_jacobian(f, X)


@pytest.mark.parametrize("solver", ["lm", "lbfgs", "adam"])
def test_masked_linear_recovers_weights_in_raw_units(solver, rng):
    X = rng.normal(size=(150, 3)) * [1, 1e3, 1e-2] + [5, 0, 1]
    weight = np.array([[2, 0], [1e-3, 3e-3], [0, -100]])
    model = pf.Regressor(pf.Linear(2, mask=MASK) >> pf.Bias(), readout=False, solver=solver, l2=0).fit(X, X @ weight)
    np.testing.assert_allclose(model.features_.theta[:4], weight[MASK > 0], rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK.T}, r"\(inputs, 2\), got \(2, 3\)"),
        ({"mask": MASK[:2]}, r"Linear.*\(2, 2\), but its input has shape \(3,\)"),
        ({"mask": 0.5 * MASK}, "only True and False"),
        ({"mask": MASK, "theta": [1, 2, 3]}, "or 4 values"),
    ],
)
def test_invalid_mask_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        pf.Linear(2, **options).build(np.eye(3))
