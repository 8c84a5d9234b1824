import numpy as np
import pandas as pd
import pytest

import phifit as pf
from tests.support import assert_close, check_jacobian

WEIGHT = np.array([[0.5, -1.0], [2.0, 0.3]])


def create_linear():
    return pf.Linear(2, theta=WEIGHT)


CASES = [
    (pf.Identity() >> create_linear(), lambda X: X @ WEIGHT),
    (pf.Columns(-1, 0) >> create_linear(), lambda X: X[:, ::-1] @ WEIGHT),
    (create_linear() >> pf.Columns(1, 1), lambda X: X @ WEIGHT[:, [1, 1]]),
    (pf.Concat(create_linear(), pf.Tanh(), pf.Columns(0)), lambda X: np.c_[X @ WEIGHT, np.tanh(X), X[:, 0]]),
    (pf.Sum(create_linear(), pf.Sine(), pf.Columns(0)), lambda X: X @ WEIGHT + np.sin(X) + X[:, :1]),
    (pf.Residual(create_linear() >> pf.Tanh()), lambda X: X + np.tanh(X @ WEIGHT)),
    (
        pf.Product(create_linear(), pf.Sine(), pf.Identity()),
        lambda X: np.einsum("ni,nj,nk->nijk", X @ WEIGHT, np.sin(X), X).reshape(len(X), 8),
    ),
]


@pytest.mark.parametrize(("f", "formula"), CASES, ids=[type(f).__name__ for f, _ in CASES])
def test_value_and_jacobian_match_reference(f, formula, executor, rng):
    X = 2 + rng.normal(size=(15, 2))
    assert_close(f(X), formula(X))
    assert_close(f.build(X)(X), formula(X))
    check_jacobian(f, X)


def test_product_of_splines_equals_outer_product(executor, rng):
    X = rng.normal(size=(30, 2))
    a, b = ((pf.Columns(i) >> pf.Spline(n, trainable=True)).build(2 * X) for i, n in enumerate([12, 9]))
    assert_close(pf.Product(a, b)(X), (a(X)[:, :, None] * b(X)[:, None]).reshape(30, -1))
    check_jacobian((pf.Product(a, b) >> pf.Linear(1)).build(X), X)


def test_columns_are_selected_by_name(rng):
    frame = pd.DataFrame(rng.normal(size=(10, 3)), columns=["a", "b", "c"])
    f = (pf.Columns("c", "a") >> pf.Columns("a")).build(frame)
    for X in (frame, frame[["c", "a", "b"]], frame.to_numpy()):
        assert_close(f(X), frame[["a"]])


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda: pf.Columns([0, 1]), TypeError, "names or positions"),
        (lambda: pf.Columns(3)(np.eye(3)), ValueError, "position 3.*3 columns"),
        (lambda: pf.Columns("a")(np.eye(3)), ValueError, "data frame"),
        (lambda: pf.Columns("tmp")(pd.DataFrame({"temp": [1.0]})), ValueError, "no column 'tmp'.*temp"),
        (lambda: pf.Concat(), ValueError, "at least one"),
        (lambda: pf.Concat(pf.Tanh), TypeError, r"Write Tanh\(...\)"),
        (lambda: pf.Tanh() >> np.sin, TypeError, "Wrap a NumPy formula in Function"),
        (lambda: pf.Residual(pf.Dense(2)).build(np.eye(3)), ValueError, r"cannot add.*\(3,\), \(2,\)"),
    ],
)
def test_invalid_argument_raises_descriptive_error(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()
