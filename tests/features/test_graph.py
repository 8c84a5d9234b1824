import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import phifit as pf
from tests.support import assert_close, check_jacobian


def test_graph_matches_formula_in_any_node_order(rng):
    X = rng.normal(size=(9, 3))
    (a, b, c) = (rng.normal(size=shape) for shape in [(3, 4), (4, 2), (5, 1)])
    f = pf.Graph(
        out=(pf.Linear(1, theta=c), "second * first[-2:] - 0.5 * first[0]", "input"),
        second=(pf.Linear(2, theta=b), "first"),
        first=pf.Linear(4, theta=a) >> pf.Tanh(),
    )
    first = np.tanh(X @ a)
    assert_close(f(X), np.c_[first @ b * first[:, -2:] - 0.5 * first[:, :1], X] @ c)
    assert_close(f.theta, np.r_[a.ravel(), b.ravel(), c.ravel()])
    check_jacobian(f, X)


def test_one_function_in_two_nodes_shares_its_parameters(rng):
    X = rng.normal(size=(60, 2)) * [1, 50] + [0, 100]
    shared = pf.Dense(3) >> pf.Tanh()
    f = pf.Graph(left=(shared, "input[0]"), right=(shared, "input[1]"), out="left - right")
    model = clone(pf.Regressor(f, max_iter=200)).fit(X, np.tanh(X[:, 0]))
    assert model.features_.n_theta == 6
    assert_close(model.features_(X) @ model.coef_ + model.intercept_, model.predict(X), 1e-8)
    check_jacobian(f.build(X), X / 50)


def test_sink_nodes_are_components(rng):
    X = pd.DataFrame({"a": rng.normal(size=40), "b": rng.normal(size=40)})
    f = pf.Graph(curve=pf.Columns("a") >> pf.Polynomial(2), line=pf.Columns("b"))
    components = pf.Regressor(f, l2=0).fit(X, X.a**2 + 3 * X.b).components(X)
    assert_close(components[["curve", "line"]].to_numpy(), np.c_[X.a**2, 3 * X.b], 1e-8)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"a": "b", "b": "input + c", "c": "a"}, "cycle: (a|b|c) -> . -> . -> "),
        ({"a": "a"}, "cycle: a -> a"),
        ({"a": "inputs"}, "'a' reads 'inputs'"),
        ({"a": "exp(input)"}, "cannot read 'exp"),
        ({"a": (pf.ReLU(), 0)}, "cannot read 0"),
        ({"input": pf.ReLU()}, "another name"),
        ({"a": pf.Dense(2), "b": "a + input"}, r"node 'b'.*\(2,\) and \(3,\)"),
        ({"a": "input[5:]"}, "none of the 3 columns"),
    ],
)
def test_invalid_graph_raises_descriptive_error(nodes, message):
    with pytest.raises(ValueError, match=message):
        pf.Graph(**nodes).build(np.eye(3))


def test_forty_residual_layers_train_at_the_default_rate(rng):
    X = rng.normal(size=(2400, 3))
    deep = pf.Dense(16)
    for _ in range(20):
        deep = deep >> pf.Residual(pf.LayerNorm() >> pf.Dense(16) >> pf.SiLU() >> pf.Dense(16))
    y = np.sin(X[:, 0] * X[:, 1]) + X[:, 2]
    assert pf.Regressor(deep, max_iter=25).fit(X[:2200], y[:2200]).score(X[2200:], y[2200:]) > 0.9
