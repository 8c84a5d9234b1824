"""Embeddings, normalization layers, ramps, monotone splines and trees."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf
from tests.support import assert_close


@pytest.fixture
def X(rng):
    return rng.normal([1e6, 0], [2, 1e-3], (200, 2))


@pytest.mark.parametrize(
    ("f", "reference"),
    [
        (pf.Standardize(), lambda x: (x - x.mean(0)) / x.std(0)),
        (pf.Clip(2), lambda x: x / np.sqrt(1 + x**2 / 4)),
        (pf.Scale(0.5), lambda x: x / 2),
        (pf.Dropout(0.5), lambda x: x),
        (pf.LayerNorm(), lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)),
        (pf.Columns(1) >> pf.Ramps([-1e-3, 0, 2e-3]), lambda x: np.clip((x[:, 1:] - [-1e-3, 0]) / [1e-3, 2e-3], 0, 1)),
    ],
    ids=lambda value: repr(value) if isinstance(value, pf.FeatureFunction) else "",
)
def test_value_matches_reference(f, reference, X, executor):
    assert_close(f.build(X)(X), reference(X), 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "f",
    [pf.Standardize(robust=True) >> pf.Clip(), pf.Ramps(5) >> pf.Scale(), pf.Dense(3) >> pf.LayerNorm(), pf.Trees(5)],
    ids=repr,
)
def test_fitted_features_and_readout_reproduce_prediction(f, X, rng):
    model = pf.Regressor(pf.Concat(f, pf.Columns(1)), max_iter=3).fit(X, rng.normal(size=len(X)) + X[:, 0])
    assert_close(model.features_(X) @ model.coef_ + model.intercept_, model.predict(X), 1e-9)


@pytest.mark.parametrize("f", [pf.Standardize(), pf.Scale(), pf.LayerNorm(), pf.Ramps(3), pf.Hinge(2)], ids=repr)
def test_shared_layer_rejects_different_input_widths(f, X):
    with pytest.raises(ValueError, match="set up for 2 input columns, but its input has 1"):
        pf.Concat(f, pf.Columns(0) >> f).build(X)


def test_embedding_jacobian_is_exact(executor):
    labels = ["a", "b", "c", "a"]
    f = pf.Embedding(2).build(labels)
    assert_close(f(labels), f.theta.reshape(3, 2)[[0, 1, 2, 0]])
    assert_close(f.jacobian(labels) @ f.theta, f(labels))


def test_outlier_does_not_reduce_precision_of_other_rows(rng):
    x = np.r_[rng.normal(size=2000), 1e15]
    y = np.tanh(x)
    features = pf.Standardize(robust=True) >> pf.Clip() >> pf.MLP([16])
    model = pf.Regressor(features, solver="adam", max_iter=40).fit(x, y)
    assert model.report_.dtype == "float32"
    assert model.score(x, y) > 0.999


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_dropout_matches_equivalent_ridge_shrinkage(rate, rng):
    x = rng.choice([-1.0, 1.0], 20_000)
    x[:10_000] = -x[10_000:]
    model = pf.Regressor(pf.Dropout(rate), l2=0, max_iter=10).fit(x, x)
    assert model.report_.solver == "adam"
    assert_close(model.coef_, [1 - rate], 0.02)
    assert np.array_equal(model.predict(x), model.predict(x))


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "adam"])
@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_monotone_spline_is_monotone_beyond_knots(direction, sign, solver, rng):
    X = rng.uniform(0, 10, (300, 2))
    y = sign * (X[:, 0] + 2 * np.sin(2 * X[:, 0])) + np.cos(X[:, 1]) + rng.normal(0, 0.1, len(X))
    features = pf.Concat(pf.Columns(0) >> pf.Spline(15, monotone=direction), pf.Columns(1) >> pf.Spline(8))
    model = pf.Regressor(features, solver=solver).fit(X, y)
    assert np.diff(sign * model.predict(np.c_[np.linspace(-20, 30, 2000), np.ones(2000)])).min() > -1e-4
    assert model.score(X, y) > 0.88


@pytest.mark.parametrize("next_layer", [pf.MLP([3]), pf.Sine(), pf.Scale(), pf.Dense(2)], ids=repr)
def test_monotone_spline_before_another_layer_is_rejected(next_layer, X):
    with pytest.raises(ValueError, match="monotone"):
        pf.Regressor(pf.Spline(5, monotone=1) >> next_layer).fit(X, X[:, 0])


def test_trees_fit_interaction_of_numeric_categorical_and_missing_values(rng):
    frame = pd.DataFrame({"t": 1.7e9 + rng.random(1500), "kind": rng.choice(list("abcd"), 1500), "z": rng.random(1500)})
    frame.loc[::5, "z"] = np.nan
    y = 100 + 5 * ((frame["t"] > 1.7e9 + 0.5) & (frame["kind"] == "c")) + 2 * frame["z"].isna()
    model = pf.Regressor(pf.Trees(200, depth=3)).fit(frame[:1000], y[:1000])
    assert np.quantile(np.abs(model.predict(frame[1000:]) - y[1000:]), 0.95) < 0.1
    assert_close(model.features_(frame)[:, 0], model.predict(frame))
    assert model.report_.history[-1] < model.report_.history[0] / 20


def test_trees_stop_early_on_noise(rng):
    X = rng.random((1000, 3))
    y = rng.random(1000) < 0.5
    assert np.abs(pf.Classifier(pf.Trees()).fit(X, y).predict_proba(rng.random((500, 3))) - 0.5).mean() < 0.08


def test_trees_build_without_target_is_rejected(X):
    with pytest.raises(ValueError, match="needs a target"):
        pf.Trees().build(X)
