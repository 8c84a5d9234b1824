"""The initial readout of a pretrained feature function."""

import numpy as np
import pytest

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(("gain", "offset", "max_ratio"), [(1, 0, 1.01), (1.2, 0.3, 0.5)])
def test_warm_start_on_twelve_rows_is_no_worse_than_no_refit(gain, offset, max_ratio, rng):
    X = rng.uniform(-2, 2, (512, 2))
    truth = np.sin(X[:, 0]) * X[:, 1]
    expected = gain * truth + offset
    model = pf.Regressor(pf.MLP([12]), max_iter=60).fit(X[:300], rng.normal(truth, 0.05)[:300])
    refitted = pf.Regressor(model.features_).fit(X[500:], rng.normal(expected, 0.05)[500:])
    errors = [np.linalg.norm(candidate.predict(X) - expected) for candidate in (refitted, model)]
    assert errors[0] < max_ratio * errors[1]
    assert refitted.features_(X) @ refitted.coef_ + refitted.intercept_ == pytest.approx(refitted.predict(X))


def test_warm_start_replaces_the_readout_for_another_target(rng):
    x = rng.uniform(-2, 2, 100)
    features = pf.Regressor(pf.MLP([8]), max_iter=30).fit(x, 1e6 * np.sin(x)).features_
    assert pf.Regressor(features, max_iter=30).fit(x, x**2).score(x, x**2) > 0.99
