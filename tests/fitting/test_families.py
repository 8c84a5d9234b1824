"""The gamma, Tweedie and negative binomial losses, and `exposure`."""

import numpy as np
import pytest
from scipy import optimize, stats

import phifit as pf

LOSSES = ["poisson", "negative_binomial", "gamma", "tweedie"]


def simulate_totals(loss, row_count, rng):
    """Return x, y and exposures that span two orders of magnitude. The rate is `exp(x)`."""
    x = rng.uniform(-1, 1, row_count)
    exposure = rng.lognormal(3, 1, row_count)
    factors = rng.gamma(2, 0.5, row_count)
    if loss == "gamma":
        return x, exposure * np.exp(x) * factors, exposure
    if loss == "tweedie":
        return x, rng.gamma(rng.poisson(exposure * np.exp(x / 2) / 3), 3 * np.exp(x / 2)), exposure
    return x, rng.poisson(exposure * np.exp(x) * (1 if loss == "poisson" else factors)), exposure


@pytest.mark.parametrize(("loss", "power"), [("gamma", 2), ("tweedie", 1.3)])
def test_amounts_match_fisher_scoring(loss, power, rng):
    x, y, exposure = simulate_totals(loss, 200, rng)
    design = np.c_[np.ones(200), x]
    precisions = exposure if loss == "tweedie" else 1.0
    expected = np.zeros(2)
    for _ in range(30):
        mean = np.exp(design @ expected)
        weights = precisions * mean ** (2 - power)
        residuals = y / exposure / mean - 1
        covariance = np.linalg.inv(design.T * weights @ design)
        expected += covariance @ design.T @ (weights * residuals)
    stderrs = np.sqrt(covariance.diagonal() * (weights @ residuals**2) / 198)
    options = {"tweedie_power": power} if loss == "tweedie" else {}
    table = pf.Regressor(pf.Identity(), loss=loss, l2=0, **options).fit(x, y, exposure=exposure).get_coefficient_table()
    assert table["estimate"].tolist() == pytest.approx(expected, abs=2e-4)
    assert table["stderr"].tolist() == pytest.approx(stderrs, rel=1e-3)


@pytest.mark.parametrize("readout", [True, False])
def test_negative_binomial_maximizes_the_likelihood(readout, rng):
    x, y, exposure = simulate_totals("negative_binomial", 200, rng)

    def compute_cost(parameters):
        shape = np.exp(parameters[2])
        mean = exposure * np.exp(parameters[0] + parameters[1] * x)
        return -stats.nbinom.logpmf(y, shape, shape / (shape + mean)).sum()

    expected = optimize.minimize(compute_cost, [0, 1, 0])
    features = pf.Identity() if readout else pf.Function(lambda x, a, b: np.exp(a + b * x), a=0, b=1)
    model = pf.Regressor(features, readout=readout, loss="negative_binomial", l2=0, solver="lm").fit(
        x, y, exposure=exposure
    )
    assert model.get_coefficient_table()["estimate"].tolist() == pytest.approx(expected.x[:2], abs=2e-4)
    assert model.aic_ == pytest.approx(2 * expected.fun + 6, abs=1e-3)


def test_tweedie_log_likelihood_matches_its_series(rng):
    x, y, exposure = simulate_totals("tweedie", 100, rng)
    model = pf.Regressor(pf.Identity(), loss="tweedie", l2=0).fit(x, y, exposure=exposure)
    root_rate = np.sqrt(model.predict(x))
    counts = np.arange(1, 400)[:, None]

    def compute_cost(dispersion):
        event_counts = 2 * exposure * root_rate / dispersion
        terms = stats.poisson.pmf(counts, event_counts) * stats.gamma.pdf(y, counts, scale=dispersion * root_rate / 2)
        return -np.sum(np.where(y > 0, np.log(terms.sum(axis=0)), -event_counts))

    assert model.log_likelihood_ == pytest.approx(-optimize.minimize_scalar(compute_cost, bounds=(3, 12)).fun, abs=0.01)


def test_structural_zeros_do_not_weaken_the_tweedie_penalty(rng):
    X = np.column_stack([np.arange(1000) < 100, rng.normal(size=1000)])
    y = X[:, 0] * rng.gamma(2, 0.5, 1000)
    model = pf.Regressor("additive", loss="tweedie").fit(X, y)
    assert model.get_term_table()["edf"].iloc[1] < 2.5
    assert np.ptp(np.log(model.predict(X[:100]))) < 0.7


@pytest.mark.parametrize("features", [pf.Identity(), pf.Trees()], ids=repr)
@pytest.mark.parametrize("loss", LOSSES)
def test_intervals_cover_at_small_and_large_exposures(loss, features, rng):
    x, y, exposure = simulate_totals(loss, 2000, rng)
    model = pf.Regressor(features, loss=loss).fit(x, y, exposure=exposure)
    x, y, exposure = simulate_totals(loss, 6000, rng)
    assert model.predict(x, exposure=exposure) == pytest.approx(exposure * model.predict(x))
    lower, upper = model.predict_interval(x, exposure=exposure)
    is_covered = (lower <= y) & (y <= upper)
    assert 0.86 < is_covered[exposure < 10].mean() < 0.97
    assert 0.85 < is_covered[exposure > 40].mean() < 0.95


@pytest.mark.parametrize("loss", LOSSES)
def test_units_of_exposure_and_weights_do_not_matter(loss, rng):
    x, y, exposure = simulate_totals(loss, 100, rng)
    expected = pf.Regressor(pf.Identity(), loss=loss).fit(x, y, exposure=exposure).predict_interval(x, exposure=20)
    model = pf.Regressor(pf.Identity(), loss=loss).fit(x, y, np.full(100, 7), exposure=1e9 * exposure)
    assert np.array(model.predict_interval(x, exposure=2e10)) == pytest.approx(np.array(expected), rel=1e-4)


def test_gamma_fits_a_level_far_above_the_others(rng):
    codes = np.r_[np.zeros(1500), 1, 1]
    y = np.where(codes, 1e6, 1) * rng.gamma(2, 0.5, len(codes))
    model = pf.Regressor(pf.OneHot(), loss="gamma", l2=0).fit(codes, y)
    assert model.predict([0, 1]) == pytest.approx([y[:-2].mean(), y[-2:].mean()], rel=5e-3)


@pytest.mark.parametrize(
    ("options", "y", "arguments", "message"),
    [
        ({"loss": "gamma"}, [1, 0, 2], {}, "y is zero at row 1"),
        ({"loss": "tweedie"}, [1, 2, -1], {}, "y is negative at row 2"),
        ({"loss": "negative_binomial"}, [1, 0.5, 2], {}, "not an integer at row 1"),
        ({"loss": "tweedie", "tweedie_power": 2}, [1, 2, 3], {}, "between 1 and 2"),
        ({"loss": "gamma", "tweedie_power": 1.2}, [1, 2, 3], {}, "needs loss='tweedie'"),
        ({}, [1, 2, 3], {"exposure": [1, 2, 3]}, "requires a loss among"),
        ({"loss": "poisson"}, [1, 2, 3], {"exposure": [1, 0, 3]}, "exposure is zero at row 1"),
        ({"loss": "poisson"}, [1, 2, 3], {"exposure": 2, "X_val": [1], "y_val": [1]}, "X_val"),
    ],
)
def test_invalid_arguments_are_refused(options, y, arguments, message):
    with pytest.raises(ValueError, match=message):
        pf.Regressor(pf.Identity(), **options).fit([0, 1, 2], y, **arguments)


def test_gamma_weight_divides_the_dispersion_in_the_log_likelihood(rng):
    x = rng.random(30)
    weights = rng.uniform(1, 5, 30)
    y = rng.gamma(3, np.exp(x) / 3)
    model = pf.Regressor(pf.Identity(), loss="gamma", l2=0).fit(x, y, weights)
    mean = model.predict(x)
    shapes = weights / np.mean(2 * weights * (y / mean - 1 - np.log(y / mean)))
    assert model.log_likelihood_ == pytest.approx(stats.gamma.logpdf(y, shapes, scale=mean / shapes).sum())
