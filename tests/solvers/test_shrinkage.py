"""Which terms `l2="auto"` shrinks."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import PoissonRegressor

import phifit as pf
from tests.support import assert_close


@pytest.mark.parametrize(
    ("features", "shape"),
    [
        (pf.Polynomial(1), (5, 1)),
        (pf.Polynomial(3), (20, 1)),
        (pf.Identity(), (40, 5)),
        (pf.Concat(pf.Polynomial(1), pf.Fourier(2.0), pf.Hinge([0.0])), (40, 1)),
    ],
    ids=repr,
)
def test_small_explicit_basis_matches_ordinary_least_squares(features, shape, rng):
    X = rng.normal(size=shape)
    y = rng.normal(0.05 * X[:, 0])
    design = np.c_[features(X), np.ones(len(X))]
    coefficients, (residual_sum,), *_ = np.linalg.lstsq(design, y)
    leverage = np.diag(design @ np.linalg.pinv(design))
    model = pf.Regressor(features).fit(X, y)
    assert_close(np.r_[model.coef_, model.intercept_], coefficients, 1e-8)
    expected_std = np.sqrt(leverage * residual_sum / (len(X) - design.shape[1]))
    assert_close(model.predict(X, return_std=True, noise=False)[1], expected_std, 1e-6)


def test_duplicate_and_constant_columns_keep_the_least_squares_fit(rng):
    x = rng.normal(size=50)
    y = rng.normal(0.1 * x)
    slope = np.polyfit(x, y, 1)[0]
    assert_close(pf.Regressor(pf.Identity()).fit(np.c_[x, x, np.ones(50)], y).coef_, [slope / 2, slope / 2, 0], 1e-3)


def test_coefficients_are_shrunk_with_few_rows_per_column(rng):
    X = rng.normal(size=(50, 30))
    assert pf.Regressor(pf.Identity()).fit(X, rng.normal(size=50)).predict(rng.normal(size=(200, 30))).std() < 0.4


def test_category_levels_are_shrunk_beside_an_unshrunk_slope(rng):
    X = pd.DataFrame({"x": rng.normal(size=200), "level": pd.Categorical(np.arange(200) % 40)})
    y = rng.normal(0.02 * X["x"])
    coefficients = pf.Regressor(pf.Identity()).fit(X, y).coef_
    assert coefficients[0] == pytest.approx(np.polyfit(X["x"], y, 1)[0], abs=0.01)
    assert coefficients[1:].std() < 0.15  # unshrunk, it would be 0.45


def test_weak_poisson_slope_matches_maximum_likelihood_estimate(rng):
    X = rng.normal(size=(200, 1))
    y = rng.poisson(5, 200)
    expected = PoissonRegressor(alpha=0, tol=1e-10).fit(X, y).coef_
    assert pf.Regressor(pf.Identity(), loss="poisson").fit(X, y).coef_ == pytest.approx(expected, 0.01)


def test_separable_classes_keep_a_finite_slope(rng):
    X = rng.normal(size=(60, 1))
    assert 3 < pf.Classifier(pf.Identity()).fit(X, X[:, 0] > 0).coef_.item() < 100


def test_irrelevant_columns_leave_the_additive_model_flat(rng):
    models = [pf.Regressor("additive").fit(X, rng.normal(size=150)) for X in rng.random((5, 150, 12))]
    errors = [model.predict(rng.random((300, 12))).std() for model in models]
    assert np.mean(errors) < 0.15  # unshrunk slopes alone would give 0.29


@pytest.mark.parametrize(("effect_count", "effect", "max_error_ratio"), [(60, 0.8, 1.05), (3, 2.0, 0.5)])
def test_wide_additive_classifier_shares_slope_penalty_only_for_dense_effects(effect_count, effect, max_error_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 60))
    probabilities = expit(effect * X[:, :effect_count].sum(axis=1))
    labels = rng.random(100) > 1 - probabilities[:100]
    additive, ridge = (pf.Classifier(features).fit(X[:100], labels) for features in ("additive", pf.Identity()))
    errors = [np.linalg.norm(model.predict_proba(X[100:])[:, 1] - probabilities[100:]) for model in (additive, ridge)]
    assert errors[0] < max_error_ratio * errors[1]
    assert (len(np.unique(additive.report_.l2)) == 1) == (effect_count == 60)


def test_monotone_spline_extrapolates_line(rng):
    x = np.linspace(0, 100, 200)
    models = [pf.Regressor(pf.Spline(20, "decreasing")).fit(x, rng.normal(-x, 3)) for _ in range(5)]
    assert np.median([abs(model.predict([150.0])[0] + 150) for model in models]) < 3
