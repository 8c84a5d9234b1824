import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import phifit as pf
from tests.support import assert_close


def fit_linear(X, y, l2=0, features=None, **fit_params):
    model = pf.Regressor(features or pf.Identity(), l2=l2).fit(X, y, **fit_params)
    assert (model.report_.solver, model.report_.reason) == ("linear", "solved")
    return model


@pytest.mark.parametrize("shape", [(60, 5), (12, 40)], ids=["tall", "wide"])
def test_fixed_l2_matches_ridge_on_standardized_columns(shape, executor, rng):
    X = rng.normal(size=shape) * rng.uniform(0.1, 100, shape[1]) + 7
    y = 30 * rng.normal(size=(shape[0], 2))
    ridge = Ridge(3.0).fit(X / X.std(axis=0), y)
    model = fit_linear(X, y, 3.0)
    assert_close(model.coef_, ridge.coef_ / X.std(axis=0), 1e-8)
    assert_close(model.intercept_, ridge.intercept_, 1e-8)


def test_unpenalized_wide_data_gets_minimum_norm_solution(executor, rng):
    X = rng.normal(size=(10, 30))
    y = rng.normal(size=10)
    expected = np.linalg.pinv((X - X.mean(axis=0)) / X.std(axis=0), 1e-10) @ y
    assert_close(fit_linear(X, y).coef_ * X.std(axis=0), expected, 1e-8)


def test_duplicate_columns_get_equal_weights(executor, rng):
    a, b = rng.normal(size=(2, 50))
    model = fit_linear(np.c_[a, a, b], 4 * a - b + 1)
    assert_close([*model.coef_, model.intercept_], [2, 2, -1, 1], 1e-8)


@pytest.mark.parametrize("l2", [0, 1.0, "auto"])
def test_all_zero_feature_gets_zero_weight(l2, executor):
    x = np.linspace(0, 1, 30)
    model = fit_linear(x, np.maximum(x - 0.5, 0), l2, pf.Hinge([0.5, 2.0]))
    assert model.coef_[0] > 0.5
    assert model.coef_[1] == 0


@pytest.mark.parametrize("is_weighted", [False, True])
def test_constant_column_is_ignored_and_small_scale_column_is_used(is_weighted, rng):
    x = rng.normal(size=40)
    model = fit_linear(np.c_[np.full(40, 0.1), 1e-12 * x], 3 * x, sample_weight=rng.random(40) if is_weighted else None)
    assert model.predict([[500.0, 2e-12]]) == pytest.approx(6)


def test_polynomial_on_unix_timestamps_is_accurate(executor):
    x = 1.7e9 + np.linspace(0, 2, 15)
    assert fit_linear(x, 3 * (x - 1.7e9), "auto", pf.Polynomial(1)).coef_ == pytest.approx([3], 1e-6)
    y = (x - 1.7e9) ** 2
    assert_close(fit_linear(x, y, 0, pf.Polynomial(2)).predict(x), y, 1e-12)


def test_high_degree_polynomial_on_int32_does_not_overflow():
    x = np.arange(60, 87, dtype=np.int32)
    y = np.sin(x / 3)
    assert_close(fit_linear(x, y, 0, pf.Polynomial(10)).predict(x), np.polynomial.Chebyshev.fit(x, y, 10)(x), 1e-9)
    assert pf.Polynomial(10)(x)[13, -1] == pytest.approx(73.0**10)


def test_nearly_collinear_columns_keep_precision(executor):
    X = np.vander(np.linspace(1, 2, 100), 8)[:, :-1]
    assert_close(fit_linear(X, X @ np.arange(1.0, 8)).coef_, np.arange(1.0, 8), 1e-5)


def test_large_banded_spline_recovers_signal(rng):
    x = rng.uniform(0, 100, 60_000)
    model = fit_linear(x, np.sin(2 * x) + 0.3 * rng.normal(size=len(x)), "auto", pf.Spline(1500))
    assert np.std(model.predict(x) - np.sin(2 * x)) < 0.04


def test_banded_spline_interpolates_interval_without_rows():
    x = np.r_[np.linspace(0, 0.3, 2000), np.linspace(0.7, 1, 2000)]
    spline = pf.Spline(np.linspace(0, 1, 300))
    assert_close(fit_linear(x, x * x, 0, spline).predict(x), x * x, 1e-6)
    assert fit_linear(x, x * x, "auto", spline).predict([0.5]) == pytest.approx(0.25, abs=0.02)


def test_spline_with_many_knots_allocates_no_dense_matrix(rng):
    x = rng.uniform(0, 1000, 40_000)
    y = np.sin(x) + rng.normal(0, 0.1, len(x))
    model = pf.Regressor(pf.Spline(4000))
    model.fit(x, y)  # excludes kernel compilation from the measurement
    tracemalloc.start()
    try:
        model.fit(x, y, np.full(len(x), 2.0))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4000**2 * 8 / 4
    assert np.std(model.predict(x) - np.sin(x)) < 0.03


def test_partial_fit_supports_more_knots_than_rows(rng):
    x = rng.uniform(0, 2, 40)
    model = pf.Regressor(pf.Spline(np.linspace(0, 2, 1200)))
    for batch in np.split(x, 2):
        model.partial_fit(batch, np.sin(batch))
    assert_close(model.predict(x), np.sin(x), 0.01)
