"""`fit_curves` without initial values finds each curve's optimum, and the same equivalent of it for all curves."""

from unittest.mock import Mock

import dask.array as da
import numpy as np
import pytest

import phifit as pf
from phifit.fitting.curves import initialization
from phifit.fitting.curves.losses import BlockFits

COUNT = 400


def evaluate_peak(x, height, center, width):
    return height * np.exp(-(((x - center) / width) ** 2)) + 2


def evaluate_sinusoid(x, amplitude, omega, phase):
    return amplitude * np.sin(omega * x + phase)


def evaluate_two_decays(x, a, slow, b, fast):
    return a * np.exp(-slow * x) + b * np.exp(-fast * x)


def evaluate_dose_response(x, low, high, midpoint, slope):
    return low + (high - low) / (1 + (midpoint / x) ** slope)


def evaluate_polarization(angle, amplitude, orientation, baseline):
    return amplitude * np.cos(np.radians(angle - orientation)) ** 2 + baseline


def evaluate_daily_cycle(hour, amplitude, peak_hour):
    return amplitude * np.cos(2 * np.pi * (hour - peak_hour) / 24)


def evaluate_edge(x, step, center, width, baseline):
    return step * (1 + np.tanh((x - center) / width)) + baseline


# The points, the noise level, and the range of each parameter.
CASES = {
    evaluate_peak: (np.linspace(400, 700, 60), 1, {"height": (20, 200), "center": (430, 670), "width": (8, 30)}),
    evaluate_sinusoid: (np.linspace(0, 10, 60), 0.1, {"amplitude": (1, 3), "omega": (1, 6), "phase": (-2.8, 2.8)}),
    evaluate_two_decays: (np.linspace(0, 8, 40), 0.01, {"a": (1, 5), "slow": (0.2, 0.5), "b": (1, 5), "fast": (2, 4)}),
    evaluate_polarization: (
        np.arange(0, 180, 10),
        4,
        {"amplitude": (50, 200), "orientation": (-80, 80), "baseline": (90, 110)},
    ),
    evaluate_daily_cycle: (np.arange(0, 48, 2), 0.1, {"amplitude": (1, 3), "peak_hour": (-11, 11)}),
    evaluate_edge: (
        np.arange(40),
        2,
        {"step": (-99, -25), "center": (10, 30), "width": (2, 4), "baseline": (290, 310)},
    ),
    evaluate_dose_response: (
        np.geomspace(1e-9, 1e-4, 12),
        1,
        {"low": (80, 100), "high": (0, 10), "midpoint": (1e-7, 2e-6), "slope": (0.8, 1.5)},
    ),
}


def simulate_curves(function, rng):
    x, noise_std, ranges = CASES[function]
    true_params = {name: rng.uniform(*limits, COUNT) for name, limits in ranges.items()}
    return x, rng.normal(function(x, *(values[:, None] for values in true_params.values())), noise_std), true_params


def assert_reaches_true_optimum(curve, x, Y, true_params, tolerance=0.01, **options):
    expected = pf.fit_curves(curve, x, Y, **options | {"initial_params": true_params})
    actual = pf.fit_curves(curve, x, Y, **options)
    np.testing.assert_array_equal(actual.converged, expected.converged)
    for name in true_params:
        assert np.nanmax(np.abs(actual.params[name] - expected.params[name]) / expected.stderr[name]) < tolerance


@pytest.mark.parametrize("function", CASES)
def test_no_initial_values(function, rng):
    x, Y, true_params = simulate_curves(function, rng)
    Y[5] = Y[::7, 3] = np.nan
    assert_reaches_true_optimum(pf.Function(function), x, Y, true_params)


def test_given_values_order_the_terms(rng):
    x, Y, true_params = simulate_curves(evaluate_two_decays, rng)
    exchanged = dict(zip(["b", "fast", "a", "slow"], true_params.values(), strict=True))
    assert_reaches_true_optimum(pf.Function(evaluate_two_decays, slow=3, fast=0.3), x, Y, exchanged)


def test_some_initial_values_by_curve_with_dask(rng):
    x, Y, true_params = simulate_curves(evaluate_peak, rng)
    initial_params = {"center": x[Y.argmax(axis=1)]}
    Y = da.from_array(Y, (150, -1))
    assert_reaches_true_optimum(pf.Function(evaluate_peak), x, Y, true_params, initial_params=initial_params)


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_other_losses(loss, rng):
    x, Y, true_params = simulate_curves(evaluate_peak, rng)
    if loss == "poisson":
        Y = rng.poisson(evaluate_peak(x, *(values[:, None] for values in true_params.values())))
    else:
        Y[np.arange(COUNT), rng.integers(60, size=COUNT)] += 10
    assert_reaches_true_optimum(pf.Function(evaluate_peak), x, Y, true_params, tolerance=0.2, loss=loss)


@pytest.mark.parametrize("center", [1, 550])
def test_poor_initial_values_are_recovered_from(center, rng):
    x, Y, true_params = simulate_curves(evaluate_peak, rng)
    assert_reaches_true_optimum(pf.Function(evaluate_peak, height=50, center=center, width=15), x, Y, true_params)


def test_rare_curves_are_searched(rng):
    x = CASES[evaluate_sinusoid][0]
    frequencies = np.ones(5000)
    frequencies[[17, 4000]] = 9, 13
    Y = rng.normal(evaluate_sinusoid(x, 2, frequencies[:, None], 1), 0.1).reshape(50, 100, -1)
    fits = pf.fit_curves(pf.Function(evaluate_sinusoid), x, Y)
    np.testing.assert_allclose(fits.params["omega"].ravel(), frequencies, atol=0.02)


@pytest.mark.parametrize("has_nightly_cadence", [False, True])
def test_periods_below_the_spacing_of_irregular_points(has_nightly_cadence, rng):
    x = np.sort(rng.choice(600, 50, replace=False) + rng.uniform(0, 0.3 if has_nightly_cadence else 1, 50))
    frequencies = 2 * np.pi / np.array([0.37, 0.57, 3.1, 140])
    Y = rng.normal(evaluate_sinusoid(x, 1, frequencies[:, None], 1), 0.1)
    fits = pf.fit_curves(pf.Function(evaluate_sinusoid), x, Y)
    np.testing.assert_allclose(fits.params["omega"], frequencies, atol=1e-3)


def test_jitter_of_a_grid_selects_no_alias(rng):
    x = np.arange(40) + rng.uniform(0, 0.06, 40)
    frequencies = np.array([0.3, 0.9, 1.5, 2.2])
    Y = rng.normal(evaluate_sinusoid(x, 1, frequencies[:, None], 1), 0.4)
    fits = pf.fit_curves(pf.Function(evaluate_sinusoid), x, Y)
    np.testing.assert_allclose(fits.params["omega"], frequencies, atol=0.04)


def test_no_usable_curve():
    assert not pf.fit_curves(pf.Function(evaluate_peak), np.arange(5), np.full((2, 5), np.nan)).converged.any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("loss", "spike_fraction"), [("squared", 0), ("huber", 0), ("huber", 0.02)])
def test_narrow_peak_far_from_initial_values_is_found(loss, spike_fraction, rng):
    x = np.linspace(500, 600, 100)
    centers = rng.uniform(510, 590, 40)
    Y = rng.normal(evaluate_peak(x, 9, centers[:, None], 2.5), 1)
    Y += 20 * (rng.random(Y.shape) < spike_fraction) * (np.abs(x - centers[:, None]) > 5) * (np.arange(100) % 2)
    curve = pf.Function(evaluate_peak, height=10, center=550, width=pf.Param(3, lower=2, upper=10))
    fits = pf.fit_curves(curve, x, Y, loss=loss)
    assert np.mean(np.abs(fits.params["center"] - centers) < 1) > 0.94


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_curves_without_signal_do_not_prolong_the_search(rng, monkeypatch):
    search = Mock(wraps=initialization.search_initial_values)
    monkeypatch.setattr(initialization, "search_initial_values", search)
    x = np.linspace(500, 600, 100)
    Y = rng.normal(2, 1, (60, 100))
    Y[:10] += evaluate_peak(x, 20, 530, 4) - 2
    fits = pf.fit_curves(pf.Function(evaluate_peak), x, Y)
    np.testing.assert_allclose(fits.params["center"][:10], 530, atol=0.5)
    assert search.call_count < 10


def evaluate_mixture(x, total, fraction, slow, fast):
    return total * (fraction * np.exp(-fast * x) + (1 - fraction) * np.exp(-slow * x))


def evaluate_oral_dose(x, volume, baseline, slow, fast):
    return 100 * fast / (volume * (fast - slow)) * (np.exp(-slow * x) - np.exp(-fast * x)) + baseline


@pytest.mark.parametrize("function", [evaluate_mixture, evaluate_oral_dose])
def test_exchanged_rates_that_change_another_parameter_ascend(function, rng):
    x = np.linspace(0, 8, 30)
    true_params = rng.uniform([5, 0.2, 0.2, 2], [20, 0.8, 0.5, 4], (COUNT, 4)).T
    Y = rng.normal(function(x, *true_params[..., None]), 0.01)
    fits = pf.fit_curves(pf.Function(function), x, Y)
    np.testing.assert_allclose(fits.params["fast"], true_params[3], 0.2)
    fits = pf.fit_curves(pf.Function(function, slow=3, fast=0.3), x, Y)
    np.testing.assert_allclose(fits.params["slow"], true_params[3], 0.2)


def test_huber_prefers_the_peak_to_a_higher_spike(rng):
    x, Y, true_params = simulate_curves(evaluate_peak, rng)
    Y[np.arange(0, COUNT, 4), rng.integers(len(x), size=COUNT // 4)] += 3000
    fits = pf.fit_curves(pf.Function(evaluate_peak), x, Y, loss="huber")
    assert np.mean(np.abs(fits.params["center"] - true_params["center"]) < 5) >= 0.99


def test_fit_that_no_regular_template_reaches_is_retained(rng, monkeypatch):
    monkeypatch.setattr(BlockFits, "is_regular", property(lambda fits: np.abs(fits.theta[:, 1] - 450) < 1))
    x = np.linspace(400, 700, 150)
    centers = np.array([450, 450, 450, 650])
    Y = rng.normal(evaluate_peak(x, 20, centers[:, None], 4), 0.3)
    np.testing.assert_allclose(pf.fit_curves(pf.Function(evaluate_peak), x, Y).params["center"], centers, atol=0.5)


@pytest.mark.parametrize("valid_count", [0, 3])
@pytest.mark.parametrize("initial_values", [{}, {"height": 15, "center": 540}])
def test_curve_without_its_fixed_value_is_missing(valid_count, initial_values, rng):
    x = np.linspace(400, 700, 40)
    Y = rng.normal(evaluate_peak(x, 20, 550, 30), 0.3, (6, len(x)))
    is_valid = np.arange(len(Y)) >= len(Y) - valid_count
    curve = pf.Function(evaluate_peak, width=pf.Param(25.0, fixed=True), **initial_values)
    fits = pf.fit_curves(curve, x, Y, initial_params={"width": np.where(is_valid, 30, np.nan)})
    np.testing.assert_array_equal(fits.converged, is_valid)
    np.testing.assert_allclose(fits.params["center"], np.where(is_valid, 550, np.nan), atol=1)


def test_subharmonic_is_not_kept_among_curves_without_signal(rng):
    def evaluate_harmonics(x, first, omega, second, baseline):
        return first * np.sin(omega * x) + second * np.cos(2 * omega * x) + baseline

    x = np.arange(80.0)
    frequencies = rng.uniform(0.2, 2.4, 30)
    values = np.vstack([evaluate_harmonics(x, 1.2, frequencies[:, None], 0.25, 1), np.ones((40, 80))])
    fits = pf.fit_curves(pf.Function(evaluate_harmonics), x, rng.normal(values, 0.1))
    np.testing.assert_allclose(fits.params["omega"][:30], frequencies, atol=0.01)
