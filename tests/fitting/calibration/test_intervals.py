import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def compute_coverage_mask(model, X, y, **options):
    lower, upper = model.predict_interval(X, **options)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("noise", [True, False])
def test_linear_fit_matches_ols_intervals(noise, rng):
    x = np.arange(12.0)
    x_new = np.array([-5.0, 5, 30])
    y = 3 + 2 * x + rng.normal(size=12)
    model = pf.Regressor(pf.Polynomial(1), l2=0).fit(x, y)
    variance = np.sum((y - model.predict(x)) ** 2) / 10
    std = np.sqrt(variance * (noise + 1 / 12 + (x_new - x.mean()) ** 2 / (12 * x.var())))
    assert_close(model.predict(x_new, return_std=True, noise=noise)[1], std, 1e-8)
    assert_close(
        np.array(model.predict_interval(x_new, 0.95, noise=noise)),
        stats.t.interval(0.95, 10, model.predict(x_new), std),
        1e-8,
    )


def test_frequency_weight_equals_repeated_rows(rng):
    x = np.arange(15.0)
    y = rng.normal(size=15)
    repeats = rng.integers(0, 4, 15)
    weighted = pf.Regressor(pf.Polynomial(2), l2=0).fit(x, y, frequency_weight=repeats)
    repeated = pf.Regressor(pf.Polynomial(2), l2=0).fit(x.repeat(repeats), y.repeat(repeats))
    assert_close(np.array(weighted.predict_interval(x)), repeated.predict_interval(x), 1e-8)


@pytest.mark.parametrize(
    "model",
    [
        pf.Regressor(pf.Spline(15)),
        pf.Regressor(pf.MLP([6])),
        pf.Regressor(pf.MLP([16]), solver="adam", max_iter=60, ensemble=2),
        pf.Regressor(pf.Spline(15), loss="huber"),
        pf.Regressor(pf.Spline(15), loss="quantile", quantile=0.8),
    ],
    ids=["spline", "network", "ensemble", "huber", "quantile"],
)
def test_intervals_track_heteroscedastic_noise_and_widen_on_extrapolation(model, rng):
    x = rng.uniform(0, 6, 12_000)
    y = np.sin(x) + (0.05 + 0.08 * x) * rng.normal(size=len(x))
    is_covered = compute_coverage_mask(model.fit(x[:3000], y[:3000]), x[3000:], y[3000:])
    assert abs(is_covered.mean() - 0.9) < 0.025
    assert all(0.8 < is_covered[np.abs(x[3000:] - x_new) < 0.75].mean() < 0.98 for x_new in (0.75, 3, 5.25))
    _, (low_std, high_std, extrapolated_std) = model.predict([0.5, 5.5, 20], return_std=True)
    assert 3 * low_std < high_std < extrapolated_std / 1.5


def test_skewed_noise_gives_asymmetric_interval(rng):
    x = rng.random(4000)
    model = pf.Regressor(pf.Polynomial(1)).fit(x, x + rng.exponential(size=len(x)))
    assert_close(np.ravel(model.predict_interval([0.5])), 0.5 + stats.expon.interval(0.9) * np.ones(2), 0.05)


def test_noise_variance_is_estimated_per_target(rng):
    x = rng.random(2000)
    y = np.c_[np.sin(4 * x), 100 * x] + rng.normal(0, [0.5, 0.01], (len(x), 2))
    _, std = pf.Regressor(pf.Spline(8)).fit(x, y).predict(x[:5], return_std=True)
    assert_close(std / [0.5, 0.01], np.ones((5, 2)), 0.06)


def test_intervals_cover_with_more_parameters_than_rows(rng):
    X = rng.normal(size=(3060, 100))
    y = X @ rng.normal(0, 0.1, 100) + rng.normal(0, 0.5, len(X))
    assert 0.8 < compute_coverage_mask(pf.Regressor(pf.Identity()).fit(X[:60], y[:60]), X[60:], y[60:]).mean() < 0.97


def test_pickle_preserves_intervals_and_omits_training_rows(rng):
    X = rng.random((500, 3))
    model = pf.Regressor(pf.Spline(5)).fit(X, X[:, 0] + rng.normal(size=500))
    pickled = pickle.dumps(model)
    last = X[-1].copy()
    assert X[250].tobytes() not in pickled
    X[:] = 0
    assert np.array_equal(pickle.loads(pickled).predict_interval([last]), model.predict_interval([last]))


def test_mutating_training_arrays_after_fit_does_not_change_intervals(rng):
    x = rng.random(100)
    y = rng.random(100)
    first, second = (pf.Regressor(pf.Spline(5)).fit(x, y) for _ in range(2))
    expected = first.predict_interval([0.5])
    x[:] = 0
    y[:] = 0
    assert np.array_equal(second.predict_interval([0.5]), expected)


def test_level_outside_unit_interval_raises():
    with pytest.raises(ValueError, match="between 0 and 1, got 95"):
        pf.Regressor(pf.Identity()).fit([1, 2, 3], [1, 2, 4]).predict_interval([1], 95)


def test_outliers_do_not_widen_a_robust_interval(rng):
    x = rng.random(80)
    y = x + rng.normal(0, 0.1, 80)
    y[:2] = 1e6
    lower, upper = pf.Regressor(pf.Identity(), loss="huber").fit(x, y).predict_interval([0.5])
    assert_close([lower[0], upper[0]], [0.335, 0.665], 0.05)


def test_zero_residual_dof_gives_infinite_interval():
    assert np.isinf(pf.Regressor(pf.Identity()).fit([0, 1], [0, 1]).predict_interval([0.5])).all()


def test_overparameterized_fit_keeps_coverage(rng):
    X = rng.normal(size=(1050, 200))
    y = X[:, :3].sum(axis=1) + rng.normal(0, 0.5, len(X))
    model = pf.Regressor(pf.Identity()).fit(X[:50], y[:50])
    assert 0.8 < compute_coverage_mask(model, X[50:], y[50:]).mean() < 0.98


def test_intervals_are_invariant_to_sample_weight_scale(rng):
    x = rng.random(80)
    weights = rng.uniform(0.5, 1.5, 80)
    y = x + rng.normal(size=80)
    small, large = (pf.Regressor(pf.Spline(10)).fit(x, y, scale * weights).predict_interval(x) for scale in (1e-3, 1e3))
    assert_close(np.array(small), large, 1e-3)


def test_gap_in_training_support_increases_predictive_std(rng):
    x = np.r_[rng.uniform(0, 2, 150), rng.uniform(8, 10, 150)]
    model = pf.Regressor(pf.Spline(20)).fit(x, np.sin(x) + rng.normal(0, 0.1, 300))
    _, (data_std, gap_std) = model.predict([1.0, 5.0], return_std=True)
    assert gap_std > 5 * data_std


@pytest.mark.parametrize(("row", "expected_std"), [(["new", 0.0], 3), (["0", None], 10)])
def test_unseen_or_missing_value_increases_predictive_std(row, expected_std, rng):
    codes = rng.integers(0, 100, 600)
    x = rng.normal(size=600)
    X = [[f"{code}", value] for code, value in zip(codes, x, strict=True)]
    model = pf.Regressor(pf.Identity()).fit(X, rng.normal(0, 3, 100)[codes] + 10 * x + rng.normal(0, 0.3, 600))
    with pytest.warns(UserWarning, match="neutral"):
        _, (unknown, known) = model.predict([row, X[0]], return_std=True)
    assert (unknown, known) == pytest.approx((expected_std, 0.33), rel=0.25)


def test_tree_intervals_are_calibrated_on_duplicated_rows(rng):
    X = rng.normal(size=(3150, 5))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=len(X))
    model = pf.Regressor(pf.Trees()).fit(np.tile(X[:150], (3, 1)), np.tile(y[:150], 3))
    assert 0.84 < compute_coverage_mask(model, X[150:], y[150:]).mean() < 0.96
    assert 0.2 < model.predict(X, return_std=True, noise=False)[1].mean() < 0.8


def test_intervals_widen_on_later_dates_only_if_the_level_drifts(rng):
    X = pd.DataFrame({"date": pd.date_range("2022", periods=500)})
    coverages = []
    for _ in range(12):
        y = np.cumsum(rng.normal(size=400))
        lower, upper = pf.Regressor("additive").fit(X[:400], y).predict_interval(X[400:])
        future = stats.norm(y[-1], np.sqrt(np.arange(1, 101)))
        coverages.append(np.mean(future.cdf(upper) - future.cdf(lower)))
    assert np.mean(coverages) > 0.83
    model = pf.Regressor("additive").fit(X[:400], rng.normal(np.arange(400) / 10))
    assert model.predict(X[-1:], return_std=True)[1] < 1.5


@pytest.mark.parametrize(("row_count", "min_ratio", "max_ratio"), [(12, 1.05, np.inf), (3000, 1, 1.15)])
def test_only_many_rows_rule_out_a_drift(row_count, min_ratio, max_ratio, rng):
    dates = pd.date_range("2022", "2024", row_count)
    X = pd.DataFrame({"x": rng.random(row_count), "date": dates})
    y = X["x"] + np.resize([0.3, -0.3], row_count)
    new_rows = pd.DataFrame({"x": 0.5, "date": pd.to_datetime(["2023-06-01", "2024-06-01"])})
    _, stds = pf.Regressor(pf.Columns("x")).fit(X, y).predict(new_rows, return_std=True)
    assert min_ratio <= stds[1] / stds[0] < max_ratio


@pytest.mark.parametrize("day_count", [750, 1000])
def test_yearly_season_is_not_a_drift(day_count, rng):
    days = np.append(np.linspace(0, day_count, 200), day_count + 100)
    X = pd.DataFrame({"date": pd.Timestamp("2020") + pd.to_timedelta(days.round(), "D")})
    y = rng.normal(days / 100 + 8 * np.sin(2 * np.pi * days / 365.25 + 1))
    model = pf.Regressor("additive").fit(X[:-1], y[:-1])
    assert 0.9 < model.predict(X[-1:], return_std=True)[1] < 1.6


def test_season_that_trees_cannot_continue_has_a_periodic_variance(rng):
    days = np.append(np.linspace(0, 1500, 200), [1500 + 183, 1500 + 365])
    X = pd.DataFrame({"date": pd.Timestamp("2020") + pd.to_timedelta(days.round(), "D")})
    y = rng.normal(4 * np.sin(2 * np.pi * days / 365.25))
    stds = pf.Regressor(pf.Trees()).fit(X[:-2], y[:-2]).predict(X[-2:], return_std=True)[1]
    assert stds[0] == pytest.approx(4 * np.sqrt(2), rel=0.25)  # a sinusoid's change over half a period
    assert stds[1] < 0.6 * stds[0]


def test_selected_linear_family_has_the_variance_of_its_selection():
    rng = np.random.default_rng([9, 50, 2])
    X = rng.random((50, 2))
    y = rng.normal(4 * np.exp(-3 * X[:, 0]) + X[:, 1])
    model = pf.Regressor().fit(X, y)
    assert [member.name for member in model.model_.ensemble.members] == ["linear"]
    linear_model = pf.Regressor(pf.Identity()).fit(X, y)
    std, linear_std = (fitted.predict(X, return_std=True)[1].mean() for fitted in (model, linear_model))
    mean_std, linear_mean_std = (
        fitted.predict(X, return_std=True, noise=False)[1].mean() for fitted in (model, linear_model)
    )
    assert std == pytest.approx(linear_std, rel=0.1)
    assert 1.2 < mean_std / linear_mean_std < 2.5


def test_confidence_interval_includes_the_bias_of_the_automatic_model():
    masks = []
    for seed in range(3):
        rng = np.random.default_rng([seed, 50, 3])
        X = rng.random((650, 3))
        mean = 1.5 * (X[:, 0] > 0.5) + 2 * X[:, 1]
        model = pf.Regressor(random_state=seed).fit(X[:50], rng.normal(mean[:50], 0.5))
        masks.append(compute_coverage_mask(model, X[50:], mean[50:], noise=False))
    assert 0.8 < np.mean(masks) < 0.97


def test_minor_interpolant_does_not_inflate_intervals():
    rng = np.random.default_rng([10, 50, 3])
    X, X_test = rng.random((50, 3)), rng.random((600, 3))
    y = 1.5 * (X[:, 0] > 0.5) + 2 * X[:, 1] + rng.normal(0, 0.5, 50)
    model = pf.Regressor(random_state=10).fit(X, y)
    assert any(member.name == "gp" and not member.is_penalty_tuned for member in model.model_.ensemble.members)
    assert 0.4 < model.predict(X_test, return_std=True)[1].mean() < 0.8


def test_count_intervals_have_the_poisson_coverage(rng):
    x = rng.random(20_300)
    y = rng.poisson(np.exp(3 * x))
    model = pf.Regressor(pf.Identity(), loss="poisson").fit(x[:300], y[:300])
    assert compute_coverage_mask(model, x[300:], y[300:]).mean() == pytest.approx(0.9, abs=0.03)


def test_confidence_interval_of_linear_fit_matches_sandwich_covariance(rng):
    x = rng.random(3000)
    design = np.c_[np.ones(3000), x]
    stds = 0.05 + x**2
    expected = np.linalg.norm(np.array([[1, 0], [1, 1]]) @ np.linalg.pinv(design) * stds, axis=1)
    model = pf.Regressor(pf.Identity()).fit(x, rng.normal(x, stds))
    assert model.predict([0.0, 1.0], return_std=True, noise=False)[1] == pytest.approx(expected, rel=0.12)


def test_covariance_of_many_levels_is_exact_and_small(rng):
    codes = np.arange(3000) % 600
    x = rng.normal(size=3000)
    X = pd.DataFrame({"level": [f"level {code}" for code in codes], "x": x})
    y = rng.normal(rng.normal(size=600)[codes] + x)
    model = pf.Regressor(pf.Identity(), l2=1e-6).fit(X, y)
    within = x - np.bincount(codes, x)[codes] / 5
    expected = np.sqrt(np.sum((y - model.predict(X)) ** 2) / (3000 - 601) * (1 / 5 + within**2 / (within @ within)))
    assert_close(model.predict(X, return_std=True, noise=False)[1], expected, 1e-4)
    assert len(pickle.dumps(model)) < 600**2


def test_no_residual_is_stored(rng):
    x = rng.random(15)
    model = pf.Regressor(pf.Identity()).fit(x, rng.normal(x))
    quantiles = model.model_.uncertainty.get_calibration().noise_models[0].quantiles
    assert quantiles.levels.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("fitted_row_count", [0, 200])
def test_intervals_after_adam_partial_fit_include_optimization_error(fitted_row_count, rng, tmp_path):
    X = rng.uniform(-2, 2, (3000, 2))
    mean = np.sin(X[:, 0]) + X[:, 1] ** 2 / 2
    y = rng.normal(mean, 0.2)
    model = pf.Regressor(pf.MLP([8]))
    if fitted_row_count:
        model.fit(X[:fitted_row_count], y[:fitted_row_count])
    for batch in np.arange(fitted_row_count, 2000).reshape(-1, 100):
        model.partial_fit(X[batch], y[batch])
    pf.save(model, tmp_path / "model.phifit")
    for estimator in (model, pf.load(tmp_path / "model.phifit")):
        assert compute_coverage_mask(estimator, X[2000:], mean[2000:], noise=False).mean() == pytest.approx(
            0.9, abs=0.08
        )
        assert compute_coverage_mask(estimator, X[2000:], y[2000:]).mean() == pytest.approx(0.9, abs=0.04)


def test_poisson_trees_cover_high_and_low_rates(rng):
    X = rng.uniform(0, 10, (2600, 2))
    rates = 0.05 + 100 * np.maximum(np.sin(0.6 * X[:, 0]), 0)
    counts = rng.poisson(rates)
    model = pf.Regressor(pf.Trees(), loss="poisson").fit(X[:600], counts[:600])
    X, rates, counts = X[600:], rates[600:], counts[600:]
    is_high = rates > 80
    lower, upper = model.predict_interval(X[is_high])
    poisson_lower, poisson_upper = stats.poisson.interval(0.9, rates[is_high])
    assert np.mean(upper - lower) < 1.5 * np.mean(poisson_upper - poisson_lower)
    assert compute_coverage_mask(model, X[is_high], counts[is_high]).mean() > 0.85
    assert compute_coverage_mask(model, X[rates < 1], rates[rates < 1], noise=False).mean() > 0.8


@pytest.mark.parametrize("distribution", [stats.expon(), stats.lognorm(1)], ids=["exponential", "lognormal"])
def test_extreme_level_covers_skewed_noise_with_few_rows(distribution, rng):
    x_new = np.linspace(0, 1, 11)
    coverages = []
    for _ in range(30):
        x = rng.random(60)
        model = pf.Regressor(pf.Identity()).fit(x, 3 * x + distribution.rvs(60, random_state=rng))
        lower, upper = model.predict_interval(x_new, 0.99)
        coverages.append(distribution.cdf(upper - 3 * x_new) - distribution.cdf(lower - 3 * x_new))
    assert 0.98 < np.mean(coverages) < 0.997


def test_tree_intervals_follow_proportional_noise(rng):
    coverages = []
    for _ in range(6):
        X = rng.uniform(1, 10, (2500, 2))
        mean = X.prod(axis=1)
        y = rng.normal(mean, 0.1 * mean)
        is_covered = compute_coverage_mask(pf.Regressor(pf.Trees()).fit(X[:500], y[:500]), X[500:], y[500:])
        coverages.append([is_covered[mean[500:] < 10].mean(), is_covered[mean[500:] > 55].mean()])
    assert np.mean(coverages, axis=0) == pytest.approx([0.9, 0.9], abs=0.06)


def test_poisson_tree_intervals_match_the_errors_of_large_counts(rng):
    X = rng.random((3000, 2))
    counts = rng.poisson(1e6 * np.exp(X[:, 0] + np.sin(3 * X[:, 1])))
    model = pf.Regressor(pf.Trees(), loss="poisson").fit(X[:1000], counts[:1000])
    std = model.predict(X[1000:], return_std=True)[1]
    assert 0.75 < np.sqrt(np.mean(((counts[1000:] - model.predict(X[1000:])) / std) ** 2)) < 1.2


def test_automatic_intervals_do_not_count_the_variance_between_folds_twice():
    rng = np.random.default_rng(0)
    X = np.round(rng.random((4000, 6)) * 5) / 5
    smooth_part = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 2 * np.sin(9 * X[:, 1] * X[:, 3])
    y = smooth_part + 10 * X[:, 3] + 4 * (X[:, 4] > 0.5) * (X[:, 0] > X[:, 5]) + rng.normal(0, 0.3, 4000)
    model = pf.Regressor().fit(X[:1000], y[:1000])
    assert compute_coverage_mask(model, X[1000:], y[1000:]).mean() == pytest.approx(0.9, abs=0.025)
