"""Weighting several targets by their estimated noise."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import phifit as pf


def test_noisy_target_does_not_degrade_the_precise_target_of_a_network():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 1, (150, 1))
    expected = np.c_[np.sin(12 * x), x]
    model = pf.Regressor(pf.MLP([8])).fit(x, expected + [0.05, 0.5] * rng.normal(size=expected.shape))
    assert np.std(model.predict(x)[:, 0] - expected[:, 0]) < 0.025


def compute_amounts(t, total, rate):
    return np.concatenate([total * np.exp(-rate * t), total * (1 - np.exp(-rate * t))], axis=1)


def fit_reactions(group_count, row_count, *, random=False):
    """Return a model of two targets whose noise is 0.01 and 0.05, its X, and each group's true rate."""
    rng = np.random.default_rng(0)
    groups = np.arange(group_count).repeat(row_count)
    X = pd.DataFrame({"t": np.tile(np.linspace(0.5, 3, row_count), group_count), "run": groups})
    totals = rng.normal(2, 0.3, group_count)
    rates = rng.normal(0.8, 0.1, group_count)
    y = rng.normal(compute_amounts(X[["t"]].to_numpy(), totals[groups, None], rates[groups, None]), [0.01, 0.05])
    params = {name: pf.Param(1, by="run", random=random) for name in ("total", "rate")}
    return pf.Regressor(pf.Function(compute_amounts, **params), readout=False).fit(X, y), X, rates


def test_parameters_by_group_do_not_shrink_the_noise_of_the_precise_target():
    model, _, rates = fit_reactions(500, 3)
    scores = [(model.params_["rate"][run] - rate) / model.stderr_["rate"][run] for run, rate in enumerate(rates)]
    assert np.std(scores) == pytest.approx(1, abs=0.08)


def test_random_effects_do_not_shrink_the_noise_of_the_precise_target():
    model, _, _ = fit_reactions(150, 3, random=True)
    member = model.model_.ensemble.primary_member
    stds = model.model_.task.target_scaling.scale / np.sqrt(member.likelihood.get_target_weights())
    assert stds[1] / stds[0] == pytest.approx(5, rel=0.2)


def test_few_rows_in_each_of_many_groups_widen_a_parameter_interval():
    model, X, _ = fit_reactions(12, 3)
    rate = model.propagate_uncertainty(lambda params: params["rate"][0])
    pooled_critical_value = stats.t.ppf(0.975, 2 * len(X) - 24)
    assert rate.upper - rate.value > 1.01 * pooled_critical_value * rate.stderr


def test_target_with_four_observations_has_its_own_noise():
    def compute_lines(t, precise_slope, noisy_slope):
        return np.concatenate([precise_slope * t, noisy_slope * t], axis=1)

    t = np.linspace(1, 5, 30)
    y = np.random.default_rng(0).normal(np.c_[t, t], [0.005, 0.5])
    y[np.arange(30) % 8 > 0, 1] = np.nan
    model = pf.Regressor(pf.Function(compute_lines, precise_slope=2, noisy_slope=2), readout=False).fit(t, y)
    for name, rows, target in [("precise_slope", slice(None), 0), ("noisy_slope", slice(None, None, 8), 1)]:
        _, covariance = optimize.curve_fit(np.multiply, t[rows], y[rows, target], p0=[1])
        assert model.stderr_[name] == pytest.approx(np.sqrt(covariance.item()), rel=1e-3)


def test_interpolated_target_has_one_degree_of_freedom():
    t = np.linspace(1, 5, 30)
    y = np.random.default_rng(0).normal(compute_amounts(t[:, None], 2, 0.8), 0.01)
    y[1:, 1] = np.nan
    formula = pf.Function(lambda t, rate, level: np.c_[2 * np.exp(-rate * t), level + 0 * t], rate=1, level=1)
    level = pf.Regressor(formula, readout=False).fit(t, y).propagate_uncertainty(lambda params: params["level"])
    assert (level.upper - level.value) / level.stderr == pytest.approx(stats.t.ppf(0.975, 1))
