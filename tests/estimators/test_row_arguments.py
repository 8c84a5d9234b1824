"""The semantics of sample_weight, frequency_weight, sigma and groups."""

import numpy as np
import pytest
from scipy import optimize, stats

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def evaluate_line(x, a, b):
    return a + b * x


def build_line(**options):
    return pf.Regressor(pf.Function(evaluate_line, a=1, b=1), readout=False, **options)


def test_integer_sample_weights_are_inverse_variances(rng):
    x = np.arange(40.0)
    weights = np.repeat([100, 400], 20)
    y = rng.normal(x, weights**-0.5)
    expected = optimize.curve_fit(evaluate_line, x, y, sigma=weights**-0.5)[1]
    np.testing.assert_allclose(build_line().fit(x, y, weights).covariance_, expected, rtol=1e-4)


def test_frequency_weights_give_the_errors_of_repeated_rows(rng):
    x = np.arange(20.0)
    y = rng.normal(size=20)
    frequencies = rng.integers(0, 4, 20)
    expected = optimize.curve_fit(evaluate_line, x.repeat(frequencies), y.repeat(frequencies))[1]
    np.testing.assert_allclose(build_line().fit(x, y, frequency_weight=frequencies).covariance_, expected, rtol=1e-4)


def test_replicated_table_does_not_reduce_uncertainty(rng):
    x = rng.random(30)
    y = rng.normal(x)
    original = build_line().fit(x, y)
    replicated = build_line().fit(np.tile(x, 3), np.tile(y, 3))
    assert_close(replicated.covariance_, original.covariance_, 1e-6)
    assert_close(np.array(replicated.predict_interval(x)), original.predict_interval(x), 1e-6)


@pytest.mark.parametrize("argument", ["sigma", "sample_weight"])
@pytest.mark.parametrize("row_count", [24, 1000])
def test_interval_width_is_proportional_to_specified_noise(argument, row_count, rng):
    x = np.geomspace(1, 128, row_count)
    values = {"sigma": 0.15 * x, "sample_weight": x**-2}[argument]
    lower, upper = build_line().fit(x, rng.normal(3 * x, 0.15 * x), **{argument: values}).predict_interval([1.0, 128])
    assert (upper - lower) / 2 == pytest.approx(1.645 * 0.15 * np.array([1, 128]), rel=0.35)


def test_sigma_of_new_rows_sets_their_intervals(rng):
    x = rng.random(50)
    model = build_line().fit(x, rng.normal(x, 0.1), sigma=0.1)
    mean, curve_std = model.predict([0.2, 0.9], return_std=True, noise=False)
    expected = stats.norm.interval(0.9, mean, np.hypot(curve_std, [1, 3]))
    assert_close(np.array(model.predict_interval([0.2, 0.9], sigma=[1, 3])), expected, 1e-6)


def test_sigma_may_differ_by_row_and_target(rng):
    x = rng.random(30)
    sigma = rng.lognormal(size=(30, 2))
    Y = rng.normal(x[:, None] * [1, 50], sigma)
    model = pf.Regressor(pf.Function(lambda x, a: a * x * np.array([1, 50]), a=2), readout=False).fit(x, Y, sigma=sigma)
    design = x[:, None] * [1, 50] / sigma
    assert model.params_["a"] == pytest.approx(np.sum(design * Y / sigma) / np.sum(design**2))
    assert model.stderr_["a"] == pytest.approx(np.sum(design**2) ** -0.5)


def test_targets_of_a_formula_are_weighted_by_their_noise(rng):
    x = rng.random(400)
    Y = rng.normal(x[:, None] * [1, 100], [0.01, 50])
    model = pf.Regressor(pf.Function(lambda x, a: a * x * np.array([1, 100]), a=2), readout=False).fit(x, Y)
    expected_stderr = 0.01 / np.sqrt(x @ x)
    assert model.stderr_["a"] == pytest.approx(expected_stderr, rel=0.1)
    assert abs(model.params_["a"] - 1) < 3 * expected_stderr


def test_poisson_dispersion_is_one_unless_the_counts_exceed_it(rng):
    model = pf.Regressor(pf.Function(lambda x, mean: mean + 0 * x, mean=50), readout=False, loss="poisson")
    x = np.arange(400.0)
    assert model.fit(x, 100 + (x == 7)).stderr_["mean"] == pytest.approx(0.5, rel=1e-3)
    y = rng.negative_binomial(5, 0.05, 400)
    assert model.fit(x, y).stderr_["mean"] == pytest.approx(stats.sem(y), rel=1e-3)


def test_poisson_fit_is_equivariant_to_exposure_unit(rng):
    x = rng.random((2000, 2))
    days = rng.integers(1, 365, 2000)
    claims = rng.poisson(days / 365 * 0.3 * np.exp(np.sin(5 * x[:, 0])))
    model = pf.Regressor("additive", loss="poisson")
    daily = model.fit(x, claims / days, days).predict(x)
    np.testing.assert_allclose(model.fit(x, claims / (days / 365), days / 365).predict(x), 365 * daily, rtol=1e-4)


def test_groups_give_cluster_robust_errors(rng):
    groups = np.arange(2000) % 100
    x = rng.random(100)[groups]
    y = x + rng.normal(size=100)[groups] + rng.normal(0, 0.3, 2000)
    group_means = np.bincount(groups, y) / 20
    expected = stats.linregress(x[:100], group_means).stderr
    labels = [f"patient {group}" for group in groups]
    assert build_line().fit(x, y, groups=labels).stderr_["b"] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("features", [pf.Trees(300, 4), "additive"], ids=repr)
def test_intervals_cover_new_groups(features, rng):
    groups = np.arange(4000) // 10
    X = rng.random((400, 3))[groups]
    y = X[:, 0] + rng.normal(size=400)[groups] + rng.normal(0, 0.2, 4000)
    lower, upper = pf.Regressor(features).fit(X[:1000], y[:1000], groups=groups[:1000]).predict_interval(X[1000:])
    assert 0.84 < np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) < 0.96


def test_fit_is_invariant_to_scale_of_class_weight(rng):
    x = rng.normal(size=80)
    y = x > rng.logistic(size=80)
    small, large = (pf.Classifier(pf.Spline(8), class_weight={False: k, True: 3 * k}).fit(x, y) for k in (1, 1000))
    assert_close(small.predict_proba(x), large.predict_proba(x), 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frequency_weight": [1, -2, 1]}, "frequency_weight is negative at row 1"),
        ({"groups": ["a", None, "b"]}, "groups has a missing label at row 1"),
        ({"groups": [1, 2]}, "X and groups have inconsistent"),
        ({"sigma": np.ones((3, 2))}, r"sigma must have shape \(3,\), got \(3, 2\)"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_line().fit([1, 2, 3], [1, 2, 4], **arguments)


@pytest.mark.parametrize("argument", ["sample_weight", "sigma"])
def test_validation_set_is_compatible_with_weights(argument, rng):
    x = rng.uniform(1, 10, 300)
    y = rng.normal(2 * x, 0.2 * x)
    values = {"sample_weight": x**-2, "sigma": 0.2 * x}[argument]
    model = pf.Regressor(pf.MLP([8]), solver="adam", max_iter=200)
    model.fit(x[:200], y[:200], X_val=x[200:], y_val=y[200:], **{argument: values[:200]})
    assert model.predict([2.0, 8.0], return_std=True)[1] == pytest.approx([0.4, 1.6], rel=0.35)
