"""Parameters by group, shared parameters and random effects."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import phifit as pf
from tests.exporting.runners import run_export


def compute_decay(x, amplitude, rate):
    return amplitude * np.exp(-rate * x["t"])


def simulate_decays(group_count, row_count=6):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(group_count), row_count)
    X = pd.DataFrame({"t": rng.uniform(0, 3, len(groups)), "site": groups})
    return X, rng.normal(compute_decay(X, rng.normal(5, 1, group_count)[groups], 0.8), 0.1)


def fit_formula(formula, X, y, **params):
    return pf.Regressor(pf.Function(formula, **params), readout=False).fit(X, y)


def fit_decays(X, y, *, random=False, value=4):
    return fit_formula(compute_decay, X, y, amplitude=pf.Param(value, by="site", random=random), rate=1)


@pytest.mark.parametrize("group_count", [3, 30], ids=["dense", "block_arrow"])
def test_estimates_and_covariance_match_curve_fit(group_count):
    X, y = simulate_decays(group_count)
    expected, covariance = optimize.curve_fit(
        lambda _, *theta: compute_decay(X, np.array(theta)[X["site"]], theta[-1]), None, y, np.ones(group_count + 1)
    )
    model = fit_decays(X.assign(site=[f"s{site:02}" for site in X["site"]]), y)
    assert [*model.params_["amplitude"].values(), model.params_["rate"]] == pytest.approx(expected, rel=1e-5)
    assert np.allclose(model.covariance_, covariance, rtol=1e-3, atol=1e-10)
    assert model.stderr_["amplitude"]["s02"] == pytest.approx(covariance[2, 2] ** 0.5, rel=1e-3)
    assert model.edf_ == group_count + 1


def test_confidence_interval_uses_the_covariance_within_a_group():
    X, y = simulate_decays(15)
    formula = pf.Function(compute_decay, amplitude=pf.Param(4, by="site"), rate=pf.Param(1, by="site"))
    model = pf.Regressor(formula, readout=False).fit(X, y, sigma=0.1)
    row = pd.DataFrame({"t": [1.5], "site": [7]})
    expected = model.propagate_uncertainty(lambda p: compute_decay({"t": 1.5}, p["amplitude"][7], p["rate"][7]), 0.9)
    assert np.ravel(model.predict_interval(row, noise=False)) == pytest.approx(expected[2:], rel=1e-4)


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("value", [None, 1e-5])
def test_missing_or_poor_initial_value_is_replaced_by_a_pooled_fit(random, value):
    X, y = simulate_decays(8)
    assert fit_decays(X, 1e4 * y, random=random, value=value).params_["rate"] == pytest.approx(0.8, abs=0.03)


def test_group_in_a_local_minimum_is_restarted():
    def compute_peak(x, height, center, width):
        return height * np.exp(-(((x["t"] - center) / width) ** 2))

    X = pd.DataFrame({"t": np.tile(np.linspace(0, 10, 50), 4), "site": np.repeat(list("abcd"), 50)})
    centers = [1, 4.9, 5.2, 9]
    y = np.random.default_rng(0).normal(compute_peak(X, 3, np.repeat(centers, 50), 0.5), 0.1)
    model = fit_formula(compute_peak, X, y, height=3, center=pf.Param(5, by="site"), width=0.5)
    assert list(model.params_["center"].values()) == pytest.approx(centers, abs=0.05)


def test_memory_is_linear_in_the_groups():
    X, y = simulate_decays(6000, 4)
    fit_decays(X[:400], y[:400]).predict_interval(X[:1])
    tracemalloc.start()
    model = fit_decays(X, y)
    model.predict_interval(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6000**2 * 8 / 5
    assert model.params_["rate"] == pytest.approx(0.8, abs=0.003)
    with pytest.raises(ValueError, match="limited to 5,000"):
        _ = model.covariance_


def test_unseen_label_has_no_fixed_effect():
    model = fit_decays(*simulate_decays(3))
    with pytest.raises(ValueError, match="Row 1 has a label in column 'site'"):
        model.predict(pd.DataFrame({"t": [1.0, 1.0], "site": [0, 9]}))


def test_number_finds_the_label_of_a_categorical_column():
    X, y = simulate_decays(3)
    actual = fit_decays(X.astype({"site": "category"}), y).params_["amplitude"][2]
    assert actual == pytest.approx(fit_decays(X, y).params_["amplitude"][2])


def test_shared_param_is_one_parameter(tmp_path):
    t = np.linspace(0, 3, 20)
    Y = np.column_stack([3 * np.exp(-0.7 * t), 0.7 * t])
    rate = pf.Param(1)
    features = pf.Concat(
        pf.Function(lambda x, a, k: a * np.exp(-k * x), a=1, k=rate), pf.Function(lambda x, k: k * x, k=rate)
    )
    model = pf.Regressor(features, readout=False).fit(t, Y, sigma=0.1)
    assert model.features_.theta == pytest.approx([3, 0.7])
    assert model.features_(t) == pytest.approx(Y)
    jacobian = np.block([[np.exp(-0.7 * t), 0 * t], [-3 * t * np.exp(-0.7 * t), t]]).T
    assert np.allclose(model.covariance_, 0.01 * np.linalg.inv(jacobian.T @ jacobian))
    pf.save(model, tmp_path / "model.phifit")
    assert pf.load(tmp_path / "model.phifit").features_.n_theta == 2
    assert features.set_theta([1, 2])([1.0]).ravel() == pytest.approx([np.exp(-2), 2])


def test_one_way_model_has_the_closed_form_estimates():
    rng = np.random.default_rng(0)
    values = rng.normal(rng.normal(10, 2, (8, 1)), 1, (8, 5))
    X = pd.DataFrame({"site": np.repeat(np.arange(8), 5)})
    model = fit_formula(lambda x, mean: mean, X, values.ravel(), mean=pf.Param(0, by="site", random=True))
    means = values.mean(axis=1)
    between_variance = means.var() - values.var(axis=1, ddof=1).mean() / 5
    assert model.params_["mean"] == pytest.approx(means.mean())
    assert model.random_effect_std_["mean"] == pytest.approx(between_variance**0.5, rel=1e-4)
    expected_deviations = (means - means.mean()) * between_variance / means.var()
    assert list(model.random_effects_["mean"].values()) == pytest.approx(expected_deviations, abs=1e-4)
    expected = stats.ttest_1samp(means, 0).confidence_interval(0.95)
    assert model.profile_parameters(X, values.ravel())["mean"] == pytest.approx(expected, abs=0.01)
    assert model.propagate_uncertainty(lambda params: params["mean"])[2:] == pytest.approx(expected, abs=0.01)


def test_correlated_and_crossed_effects_maximize_the_marginal_likelihood():
    rng = np.random.default_rng(1)
    t = rng.uniform(0, 5, 80)
    sites, items = rng.integers(10, size=80), rng.integers(6, size=80)
    effects = rng.multivariate_normal([1, 2], [[4, -1], [-1, 1]], 10)[sites]
    y = rng.normal(effects[:, 0] + effects[:, 1] * t + rng.normal(size=6)[items], 0.5)
    model = fit_formula(
        lambda x, a, b, c: a + b * x + c,
        pd.DataFrame({"t": t, "site": sites, "item": items}),
        y,
        a=pf.Param(0, by="site", random=True),
        b=pf.Param(0, by="site", random=True),
        c=pf.Param(0, fixed=True, by="item", random=True),
    )

    def compute_cost(theta):
        loadings = np.column_stack([theta[2] + theta[3] * t, theta[4] * t])
        covariance = loadings @ loadings.T * (sites == sites[:, None]) + theta[5] ** 2 * (items == items[:, None])
        return -stats.multivariate_normal.logpdf(y, theta[0] + theta[1] * t, covariance + theta[6] ** 2 * np.eye(80))

    expected = optimize.minimize(compute_cost, [1, 2, 2, -0.5, 1, 1, 0.5])
    slope_std = np.hypot(*expected.x[3:5])
    assert model.log_likelihood_ == pytest.approx(-expected.fun, abs=1e-4)
    assert model.aic_ == pytest.approx(2 * expected.fun + 2 * 7, abs=1e-3)
    assert list(model.random_effect_std_.values()) == pytest.approx([expected.x[2], slope_std, expected.x[5]], rel=1e-3)
    assert model.random_effect_correlation_[0] == pytest.approx([1, expected.x[3] / slope_std, 0], abs=1e-3)


def test_new_group_gets_the_mean_and_the_variance_between_groups(tmp_path):
    model = fit_decays(*simulate_decays(40), random=True)
    X = pd.DataFrame({"t": [0.0, 0.0], "site": [3, 99]})
    prediction, std = model.predict(X, return_std=True, noise=False)
    assert prediction[1] == pytest.approx(model.params_["amplitude"])
    assert std[1] == pytest.approx(
        np.hypot(model.random_effect_std_["amplitude"], model.stderr_["amplitude"]), rel=0.02
    )
    assert std[0] < std[1] / 5
    pf.save(model, tmp_path / "model.phifit")
    loaded = pf.load(tmp_path / "model.phifit")
    assert np.array_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert (loaded.aic_, loaded.random_effects_) == (model.aic_, model.random_effects_)
    pf.export(loaded, tmp_path / "model.py")
    assert run_export(tmp_path / "model.py", X.to_numpy(), (2,)) == pytest.approx(prediction)


@pytest.mark.parametrize(
    ("param_options", "options", "message"),
    [
        ({"by": "plant"}, {}, "not a column of X"),
        ({"random": True}, {}, "by must be the name"),
        ({"by": "site", "random": True, "lower": 0}, {}, "cannot have bounds"),
        ({"by": "site", "random": True}, {"loss": "huber"}, "needs a likelihood"),
        ({"by": "row", "random": True}, {}, "cannot be told from the noise"),
        ({"by": "partial"}, {}, "missing labels"),
    ],
)
def test_invalid_grouping_is_refused(param_options, options, message):
    X, y = simulate_decays(3)
    X = X.assign(row=range(18), partial=["a", None, "b"] * 6)
    with pytest.raises(ValueError, match=message):
        formula = pf.Function(compute_decay, amplitude=pf.Param(4, **param_options), rate=1)
        pf.Regressor(formula, readout=False, **options).fit(X, y)


def test_partial_fit_is_refused():
    model = pf.Regressor(pf.Function(compute_decay, amplitude=pf.Param(by="site")), readout=False)
    with pytest.raises(ValueError, match="partial_fit cannot update parameters by group"):
        model.partial_fit(*simulate_decays(3))


@pytest.mark.parametrize("is_only_parameter", [False, True])
def test_fixed_mean_survives_the_pooled_fit(is_only_parameter):
    X, y = simulate_decays(8)
    offset = pf.Param(0.25, fixed=True, by="site", random=True)
    amplitude = pf.Param(-5, fixed=True) if is_only_parameter else pf.Param()
    model = fit_formula(lambda x, a, u: compute_decay(x, a + u**3 + u, 0.8), X, y, a=amplitude, u=offset)
    assert model.params_["u"] == 0.25


def test_overdispersed_counts_scale_only_the_noise_within_groups():
    """Events that occur in fours have the dispersion 4, and carry the information of a quarter of their count."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(16), 12)
    X = pd.DataFrame({"site": site, "t": rng.normal(size=len(site))})
    clusters = rng.poisson(np.exp(1.5 + rng.normal(0, 0.5, 16)[site]))
    counts = 4 * clusters + (np.arange(len(site)) == 0)  # an odd count, so that the unit is one event

    def fit_counts(y, slope):
        intercept = pf.Param(2, by="site", random=True)
        formula = pf.Function(lambda x, a, b: np.exp(a + b * x["t"]), a=intercept, b=slope)
        return pf.Regressor(formula, readout=False, loss="poisson").fit(X, y)

    expected, actual = fit_counts(clusters, 0), fit_counts(counts, 0)
    assert actual.stderr_["a"] == pytest.approx(expected.stderr_["a"], rel=0.03)
    assert actual.random_effect_std_["a"] == pytest.approx(expected.random_effect_std_["a"], rel=0.03)
    p_value = pf.compare_models(fit_counts(counts, pf.Param(0, fixed=True)), actual)["p_value"][1]
    assert p_value == pytest.approx(actual.get_coefficient_table()["p_value"][1], rel=0.05)
    lower, upper = actual.profile_parameters(X, counts, level=0.95, names="b")["b"]
    assert upper - lower == pytest.approx(2 * 1.98 * actual.stderr_["b"], rel=0.03)


@pytest.mark.parametrize("readout", [True, False])
def test_random_effect_before_weights_is_refused(readout):
    offset = pf.Function(lambda x, a: a, a=pf.Param(0, fixed=True, by="site", random=True))
    features = pf.Concat(pf.Columns("t") >> pf.Spline(4), offset)
    with pytest.raises(ValueError, match="random=True cannot precede a readout"):
        pf.Regressor(features if readout else features >> pf.Dense(1), readout=readout).fit(*simulate_decays(5))


@pytest.mark.parametrize("random", [False, True])
def test_confidence_interval_of_a_group_pools_the_noise_of_its_rows(random):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"t": rng.uniform(0, 4, 1600), "site": np.repeat(np.arange(200), 8)})
    amplitudes = rng.normal(10, 2, 200)
    mean = compute_decay(X, amplitudes[X["site"]], 0.8)
    model = fit_decays(X, rng.normal(mean, 0.1 * mean), random=random)
    for t in (0.2, 3.8):
        rows = pd.DataFrame({"t": t, "site": np.arange(200)})
        lower, upper = model.predict_interval(rows, noise=False)
        expected = compute_decay(rows, amplitudes, 0.8)
        assert np.mean((lower < expected) & (expected < upper)) == pytest.approx(0.9, abs=0.07)


@pytest.mark.filterwarnings("ignore:The data cannot determine")
def test_offsets_by_group_are_fitted_under_a_readout():
    X, _ = simulate_decays(5)
    y = 3 * X["t"] + X["site"] % 3
    features = pf.Concat(pf.Columns("t"), pf.Function(lambda x, a: a, a=pf.Param(0, by="site")))
    assert pf.Regressor(features, l2=0).fit(X, y).predict(X) == pytest.approx(y.to_numpy(), abs=1e-4)


def test_unidentifiable_group_gives_a_warning():
    X, y = simulate_decays(5)
    X.loc[X["site"] == 4, "t"] = 0.0
    with pytest.warns(UserWarning, match=r"cannot determine \['rate'\]"):
        model = fit_formula(compute_decay, X, y, amplitude=pf.Param(4, by="site"), rate=pf.Param(1, by="site"))
    assert np.isinf(model.stderr_["rate"]).tolist() == [False] * 4 + [True]
