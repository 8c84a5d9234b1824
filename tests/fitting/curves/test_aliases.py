"""On a grid of points, `fit_curves` returns the frequency below the Nyquist frequency."""

import numpy as np
import pytest

import phifit as pf
from phifit.fitting.curves.aliases import find_grid_frequencies
from phifit.fitting.curves.formula import build_curve_formula

T = np.linspace(0, 2, 80)  # the Nyquist frequency is 19.75


def evaluate_ringdown(t, amplitude, frequency, lifetime, baseline):
    return amplitude * np.exp(-t / lifetime) * np.cos(2 * np.pi * frequency * t) + baseline


def simulate_ringdowns(frequencies, rng):
    return rng.normal(evaluate_ringdown(T, 0.8, frequencies[:, None], 1.3, 1), 0.1)


@pytest.mark.parametrize("initial_values", [{}, {"amplitude": 1, "frequency": 5, "lifetime": 1, "baseline": 1}])
def test_frequencies_are_recovered(initial_values, rng):
    frequencies = rng.uniform(1, 15, 120)
    fits = pf.fit_curves(pf.Function(evaluate_ringdown, **initial_values), T, simulate_ringdowns(frequencies, rng))
    np.testing.assert_allclose(fits.params["frequency"], frequencies, atol=0.1)


@pytest.mark.parametrize("frequency", [45, pf.Param(lower=40, upper=59)])
def test_initial_value_or_bounds_select_an_alias(frequency, rng):
    frequencies = rng.uniform(44.9, 45.1, 4)
    curve = pf.Function(evaluate_ringdown, amplitude=1, frequency=frequency, lifetime=1, baseline=1)
    fits = pf.fit_curves(curve, T, simulate_ringdowns(frequencies, rng))
    np.testing.assert_allclose(fits.params["frequency"], frequencies, atol=0.1)


@pytest.mark.parametrize("x", [np.arange(20) + 0.3, np.array([0.3, 1.3, 3.3, 3.3, 7.3, 9.3, 13.3, 16.3, 19.3])])
@pytest.mark.parametrize(
    ("function", "aliases", "expected"),
    [
        (lambda x, f, phase: np.sin(2 * np.pi * f * x + phase), [0.9, 7.1], 0.1),
        (lambda x, period, x0: np.cos(2 * np.pi * (x - x0) / period), [1 / 0.9, 1 / 7.1], 10),
        (lambda x, f, phase: np.sin(np.pi * f * x + phase) ** 2, [0.9, 7.1], 0.1),
    ],
)
def test_folding_keeps_the_values(x, function, aliases, expected):
    formula = build_curve_formula(pf.Function(function), x, ())
    (frequency,) = find_grid_frequencies(formula)
    theta = np.full((2, 2), 0.4)
    theta[:, frequency.index] = aliases
    folded = frequency.fold(theta, formula.lower, formula.upper)
    assert frequency.is_aliased(theta).all()
    np.testing.assert_allclose(folded[:, frequency.index], expected)
    np.testing.assert_allclose(formula.predict(folded), formula.predict(theta), atol=1e-9)
