"""Combinators and networks fit columns with large offsets, large scales or extreme outliers."""

import numpy as np
import pytest

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e5), (1e4, 1e5)])
@pytest.mark.parametrize(
    "features",
    [
        pf.Residual(pf.MLP([8, 2])),
        pf.Residual(pf.MLP([8]) >> pf.Dense(2)),
        pf.Concat(pf.Identity(), pf.Product(pf.Columns(0), pf.Columns(1))),
        pf.Concat(pf.Polynomial(2), pf.Product(pf.Columns(0), pf.Columns(1))),
    ],
    ids=repr,
)
def test_combinator_fits_columns_with_large_offset(features, scale, offset, rng, tmp_path):
    unscaled = rng.uniform(-2, 2, (200, 2))
    X = scale * unscaled + offset
    y = rng.normal(unscaled[:, 0] * unscaled[:, 1] + unscaled[:, 1], 0.05)
    pf.save(pf.Regressor(features, max_iter=40).fit(X, y), tmp_path / "model.phifit")
    model = pf.load(tmp_path / "model.phifit")
    expected_score = pf.Regressor(features, max_iter=40).fit(unscaled, y).score(unscaled, y)
    assert model.score(X, y) > max(0.9, expected_score - 0.005)
    assert_close(model.features_(X) @ model.coef_ + model.intercept_, model.predict(X), 1e-4)


def test_product_with_large_offset_recovers_coefficient(rng):
    X = rng.normal(1e3, 1, (100, 2))
    model = pf.Regressor(pf.Product(pf.Columns(0), pf.Columns(1))).fit(X, 3 * X[:, 0] * X[:, 1])
    assert model.coef_ == pytest.approx([3])


@pytest.mark.parametrize("outlier", [200, -1e9])
@pytest.mark.parametrize(("activation", "solver", "max_iter"), [("tanh", "lm", 30), ("relu", "adam", 300)])
def test_network_fits_inliers_despite_outlier(activation, solver, max_iter, outlier, rng):
    X = rng.uniform(-2, 2, (300, 2))
    y = np.sin(2 * X[:, 0]) + X[:, 1]
    X[0, 0] = outlier
    model = pf.Regressor(pf.MLP([12], activation), solver=solver, max_iter=max_iter).fit(X, y)
    assert model.score(X[1:], y[1:]) > 0.98
    assert_close(model.features_(X) @ model.coef_ + model.intercept_, model.predict(X), 1e-4)


def test_heavy_tail_is_not_compressed(rng):
    x = rng.lognormal(0, 2, 300)
    model = pf.Regressor(pf.Dense(1)).fit(x, x)
    assert model.predict([10 * x.max()]) == pytest.approx(10 * x.max(), rel=1e-3)
