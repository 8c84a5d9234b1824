"""Intervals of a new group under random effects."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf


def compute_decay(t, log_amplitude, log_rate):
    return np.exp(log_amplitude - np.exp(log_rate) * t)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_interval_of_a_new_group_has_equal_tails(loss):
    rng = np.random.default_rng(0)

    def simulate_groups(sites):
        effects = rng.normal(size=(2, sites.max() + 1))
        effects = (effects - effects.mean(axis=1, keepdims=True)) / effects.std(axis=1, keepdims=True)
        t = rng.uniform(0, 2, len(sites))
        mean = compute_decay(t, 5 + 0.8 * effects[0, sites], 0.3 * effects[1, sites])
        samples = {"squared": rng.normal(mean, 2), "poisson": rng.poisson(mean)}
        return pd.DataFrame({"t": t, "site": sites}), mean, samples[loss]

    X, _, y = simulate_groups(np.repeat(np.arange(80), 10))
    params = {"log_amplitude": pf.Param(5, by="site", random=True), "log_rate": pf.Param(0, by="site", random=True)}
    model = pf.Regressor(pf.Function(compute_decay, **params), readout=False, loss=loss).fit(X, y)
    new_X, mean, new_y = simulate_groups(np.arange(80, 1580))
    for noise, expected in ((True, new_y), (False, mean)):
        lower, upper = model.predict_interval(new_X, noise=noise)
        assert [np.mean(expected < lower), np.mean(expected > upper)] == pytest.approx([0.05, 0.05], abs=0.025)
    mixed_X = pd.concat([X[:2], new_X[:2]])
    expected = np.hstack([model.predict_interval(X[:2]), model.predict_interval(new_X[:2])])
    assert np.array(model.predict_interval(mixed_X)) == pytest.approx(expected)


def simulate_offsets(group_count):
    """Return rows with a random intercept, and noise whose standard deviation grows tenfold with t."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"t": rng.uniform(0, 4, 8 * group_count), "site": np.repeat(np.arange(group_count), 8)})
    return X, rng.normal(rng.normal(0, 2, group_count)[X["site"]] + X["t"], 0.1 + 0.25 * X["t"])


def test_variance_between_groups_does_not_scale_with_the_noise():
    line = pf.Function(lambda t, a, b: a + b * t, a=pf.Param(0, by="site", random=True), b=1)
    model = pf.Regressor(line, readout=False).fit(*simulate_offsets(40))
    _, std = model.predict(pd.DataFrame({"t": [0.1, 3.9], "site": 99}), return_std=True, noise=False)
    assert std == pytest.approx([model.random_effect_std_["a"]] * 2, rel=0.05)


def test_numeric_label_of_a_new_group_is_not_an_extrapolation():
    formula = pf.Function(lambda t, a, f: a + f(t), a=pf.Param(0, fixed=True, by="site", random=True), f=pf.Dense(1))
    model = pf.Regressor(formula, readout=False, l2=0).fit(*simulate_offsets(15))
    _, std = model.predict(pd.DataFrame({"t": 2.0, "site": [15, 9999]}), return_std=True, noise=False)
    assert std == pytest.approx([model.random_effect_std_["a"]] * 2, rel=0.1)
