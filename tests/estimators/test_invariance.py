"""Transformations of the data that must not change a model's predictions or intervals."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import seed as set_seed
from hypothesis import strategies as st

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CONVEX = {
    "linear": pf.Regressor(pf.Identity()),
    "spline": pf.Regressor(pf.Spline(6)),
    "additive": pf.Regressor("additive"),
    "huber": pf.Regressor(pf.Polynomial(2), loss="huber"),
    "logistic": pf.Classifier("additive"),
}
# These draw initial weights by column and validation rows by index, so a permutation changes the random draws.
RANDOMIZED = {
    "network": pf.Regressor(pf.MLP([3]), max_iter=5),
    "trees": pf.Regressor(pf.Trees(20, 2)),
    "automatic": pf.Regressor(max_iter=3),
}
MODELS = CONVEX | RANDOMIZED
seeds = st.integers(0, 999)
scales = st.floats(-6, 6).map(lambda exponent: 10**exponent)
offsets = st.floats(-1e4, 1e4)


def use_fixed_examples(test):
    """Seed Hypothesis explicitly: `derandomize` hashes the test's source, so a rename would change the examples."""
    return set_seed(0)(settings(max_examples=3, deadline=None, database=None)(test))


def generate_table(seed):
    """Return X, y and weights, all exactly representable in float32."""
    rng = np.random.default_rng(seed)
    X = rng.random((60, 3), np.float32).astype(float)
    y = np.sin(4 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.2, 60)
    return X, y.astype(np.float32).astype(float), rng.integers(1, 5, 60).astype(float)


def compute_outputs(model, X):
    if isinstance(model, pf.Classifier):
        return model.predict_proba(X).T
    return np.array([model.predict(X), *model.predict_interval(X)])


def fit_and_predict(name, X, y, weights, X_new):
    model = MODELS[name]
    return compute_outputs(model.fit(X, y > np.median(y) if name == "logistic" else y, weights), X_new)


@pytest.mark.parametrize("name", MODELS)
@use_fixed_examples
@given(seed=seeds, scale=scales, offset=offsets)
def test_fit_is_invariant_to_scale_and_offset_of_X(name, seed, scale, offset):
    X, y, weights = generate_table(seed)
    converted = (X + np.array([offset, 0, -offset])) * [scale, 1 / scale, 7]
    assert_close(fit_and_predict(name, converted, y, weights, converted), fit_and_predict(name, X, y, weights, X), 1e-4)


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"logistic"}))
@use_fixed_examples
@given(seed=seeds, scale=scales, offset=offsets)
def test_fit_is_equivariant_to_scale_and_offset_of_y(name, seed, scale, offset):
    X, y, weights = generate_table(seed)
    offset += np.sign(offset) * 10  # a target whose minimum is just above zero is treated as nonnegative
    actual = fit_and_predict(name, X, (y + offset) * scale, weights, X) / scale - offset
    assert_close(actual, fit_and_predict(name, X, y, weights, X), 1e-4)


@pytest.mark.parametrize("name", MODELS)
@use_fixed_examples
@given(seed=seeds, scale=scales)
def test_fit_is_invariant_to_scale_of_sample_weight(name, seed, scale):
    X, y, weights = generate_table(seed)
    assert_close(fit_and_predict(name, X, y, scale * weights, X), fit_and_predict(name, X, y, weights, X), 1e-4)


def test_gam_regularization_is_invariant_to_scale_of_sample_weight():
    X, y, weights = generate_table(178)
    actual = fit_and_predict("additive", X, y, 100 * weights, X)
    assert_close(actual, fit_and_predict("additive", X, y, weights, X), 1e-4)


@pytest.mark.parametrize("name", CONVEX)
@use_fixed_examples
@given(seed=seeds, rows=st.permutations(range(60)), columns=st.permutations(range(3)))
def test_fit_is_invariant_to_row_and_column_order(name, seed, rows, columns):
    X, y, weights = generate_table(seed)
    actual = fit_and_predict(name, X[rows][:, columns], y[rows], weights[rows], X[:, columns])
    assert_close(actual, fit_and_predict(name, X, y, weights, X), 1e-4)


@pytest.mark.parametrize("name", MODELS)
@use_fixed_examples
@given(seed=seeds)
def test_fit_is_invariant_to_container_and_dtype(name, seed):
    X, y, weights = generate_table(seed)
    expected = fit_and_predict(name, X, y, weights, X)
    converters = [np.float32, pd.DataFrame, np.ndarray.tolist, np.asfortranarray, pl.DataFrame]
    for convert in converters if name in CONVEX else converters[:2]:
        assert_close(fit_and_predict(name, convert(X), np.float32(y), weights.astype(int), convert(X)), expected, 1e-4)


@pytest.mark.parametrize("name", MODELS)
@use_fixed_examples
@given(seed=seeds, row=st.integers(0, 59))
def test_single_row_prediction_matches_batch(name, seed, row):
    X, y, weights = generate_table(seed)
    expected = fit_and_predict(name, X, y, weights, 2 * X - 0.5)[:, [row]]
    assert_close(compute_outputs(MODELS[name], 2 * X[[row]] - 0.5), expected, 1e-6)
