"""The likelihoods and class weights that the options select."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def x(rng):
    return rng.uniform(0, 4, 1000)


@pytest.mark.parametrize("features", [pf.Spline(10), pf.MLP([4]), pf.Trees(300, 2)], ids=repr)
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_huber_is_robust_to_outliers_at_any_scale(features, scale, x, rng):
    y = np.sin(x) + rng.normal(0, 0.05, len(x))
    y[::20] += 1000
    model = pf.Regressor(features, loss="huber").fit(x, scale * y)
    assert np.abs(model.predict(x) / scale - np.sin(x)).mean() < 0.02


@pytest.mark.parametrize("level", [0.1, 0.5, 0.95])
def test_quantile_agrees_with_linear_programming(level, x, rng):
    y = x + (0.2 + 0.3 * x) * rng.exponential(size=len(x))
    predicted = pf.Regressor(pf.Identity(), loss="quantile", quantile=level, l2=0).fit(x, y).predict(x)
    assert (
        np.abs(predicted - QuantileRegressor(quantile=level, alpha=0).fit(x[:, None], y).predict(x[:, None])).max()
        < 0.08
    )
    assert abs(np.mean(y < predicted) - level) < 0.025


def test_poisson_agrees_with_scikit_learn(x, rng):
    y = rng.poisson(np.exp(0.8 * x - 1))
    model = pf.Regressor(pf.Identity(), loss="poisson", l2=0).fit(x, y)
    reference = PoissonRegressor(alpha=0, tol=1e-10, solver="newton-cholesky").fit(x[:, None], y)
    assert_close([*model.coef_, model.intercept_], [*reference.coef_, reference.intercept_], 1e-4)
    assert_close(model.predict(x), reference.predict(x[:, None]), 1e-3)
    assert_close(model.gradient(x)[:, 0], model.coef_ * model.predict(x))
    assert model.predict_interval(x)[0].min() == 0


def test_poisson_formula_uses_identity_link(x, rng):
    y = rng.poisson(3 * x)
    model = pf.Regressor(pf.Function(lambda x, a: a * x, a=1), readout=False, loss="poisson").fit(x, y)
    assert_close(model.params_["a"], y.sum() / x.sum(), 1e-6)
    assert model.stderr_["a"] == pytest.approx(np.sqrt(y.sum()) / x.sum(), rel=0.1)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"loss": "poisson"}, [1, -1, 2], "negative at row 1"),
        ({"loss": "poisson"}, [0, 0, 0], "at least one y > 0"),
        ({"loss": "quantile", "quantile": 90}, [1, 2, 3], "between 0 and 1, got 90"),
    ],
)
def test_invalid_target_or_quantile_is_rejected(options, y, message):
    with pytest.raises(ValueError, match=message):
        pf.Regressor(pf.Identity(), **options).fit([1, 2, 3], y)


@pytest.mark.parametrize("weights", ["balanced", {"rare": 5}])
def test_class_weights_agree_with_scikit_learn(weights, x, rng):
    y = np.where(x + rng.normal(size=len(x)) > 4, "rare", "usual")
    model = pf.Classifier(pf.Identity(), class_weight=weights, l2=0).fit(x, y)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # scikit-learn 1.10 deprecates C
        reference = LogisticRegression(C=np.inf, class_weight=weights, tol=1e-10).fit(x[:, None], y)
    assert_close(model.predict_proba(x), reference.predict_proba(x[:, None]), 1e-3)


def test_unknown_class_weight_label_is_rejected():
    with pytest.raises(ValueError, match=r"\['c'\]"):
        pf.Classifier(pf.Identity(), class_weight={"c": 2}).fit([0, 1], ["a", "b"])
