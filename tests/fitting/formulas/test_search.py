"""Formulas reach the global optimum without initial values, or from poor ones."""

import re
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.optimize import least_squares
from sklearn.exceptions import ConvergenceWarning

import phifit as pf
from phifit.fitting.formulas import search as formula_search
from phifit.solvers.loop import Deadline
from phifit.solvers.search import curve as search_curve
from tests.support import list_rival_notes

x = np.linspace(400, 700, 120)


def evaluate_peak(x, height, center, width, offset):
    return height * np.exp(-(((x - center) / width) ** 2)) + offset


def evaluate_untraced_peak(x, height, center, width, offset):
    return evaluate_peak(x, height, float(center), width, offset)


PEAK = {"height": 40, "center": 560, "width": 12, "offset": 5}
CASES = {
    "peak": (evaluate_peak, x, list(PEAK.values())),
    "lorentzian dip": (
        lambda x, a, c, w, b: b - a / (1 + ((x - c) / w) ** 2),
        np.linspace(2.8e9, 2.95e9, 100),
        [2e-3, 2.871e9, 4e6, 1],
    ),
    "damped sine": (
        lambda x, a, t, f, p: a * np.exp(-x / t) * np.sin(2 * np.pi * f * x + p),
        np.linspace(0, 2e-6, 200),
        [0.02, 9e-7, 2.1e7, -1],
    ),
    "many cycles": (lambda x, a, w, p: a * np.sin(w * x + p), np.linspace(0, 100, 6000), [1, 90.3, 2]),
    "hill": (lambda x, v, k, n: v * x**n / (k**n + x**n), np.geomspace(1e-10, 1e-5, 12), [120, 3e-8, 1.7]),
    "logistic in years": (lambda x, k, a, b: k / (1 + np.exp(a - b * x)), np.linspace(1990, 2020, 31), [90, 602, 0.3]),
    "arrhenius": (lambda x, a, e: a * np.exp(-e / (8.314 * x)), np.linspace(290, 350, 10), [3e13, 9e4]),
    "critical exponent": (lambda x, a, c, b: a * (c - x) ** b, np.linspace(600, 626, 25), [3, 627.2, 0.36]),
}


def fit_formula(formula, x, y, loss="squared", **initial_values):
    return pf.Regressor(pf.Function(formula, **initial_values), readout=False, loss=loss).fit(x, y)


@pytest.fixture
def peak_y(rng):
    return rng.normal(evaluate_peak(x, **PEAK), 0.5)


@pytest.mark.parametrize("name", CASES)
def test_search_finds_the_optimum_near_the_true_parameters(name, rng):
    formula, x, true_values = CASES[name]
    true_y = formula(x, *true_values)
    y = rng.normal(true_y, 0.02 * true_y.std())
    result = least_squares(lambda ratios: (formula(x, *ratios * true_values) - y) / y.std(), np.ones(len(true_values)))
    model = fit_formula(formula, x, y)
    deviations = np.array(list(model.params_.values())) - result.x * true_values
    assert (np.abs(deviations) < 0.05 * np.array(list(model.stderr_.values()))).all()


def compute_cardinal_growth_rate(x, rate, low, optimum, high):
    """Rosso's model. Its second stationary point, above `high`, gives the same curve as `optimum`."""
    denominator = (optimum - low) * (x - optimum) - (optimum - high) * (optimum + low - 2 * x)
    return rate * (x - high) * (x - low) ** 2 / ((optimum - low) * denominator)


@pytest.mark.parametrize("origin", [0, 273.15, 1e4])
def test_equivalent_location_within_the_data_is_found_for_any_origin(origin, rng):
    temperatures = origin + np.arange(8.0, 46, 3)
    y = rng.normal(compute_cardinal_growth_rate(temperatures, 1.5, *origin + np.array([4, 37, 46])), 0.02, (3, 13))
    model = fit_formula(compute_cardinal_growth_rate, temperatures, y[0])
    fits = pf.fit_curves(pf.Function(compute_cardinal_growth_rate), temperatures, y)
    np.testing.assert_allclose([model.params_["optimum"], *fits.params["optimum"]], origin + 37, rtol=0, atol=0.5)


def compute_capacitor_impedance(x, resistance, inductance, capacitance):
    return np.abs(resistance + 2j * np.pi * x * inductance + 1 / (2j * np.pi * x * capacitance))


def compute_inductor_impedance(x, resistance, inductance, capacitance):
    return np.abs(1 / (1 / (resistance + 2j * np.pi * x * inductance) + 2j * np.pi * x * capacitance))


@pytest.mark.parametrize(
    ("formula", "frequencies", "true_values", "lower", "seed"),
    [
        (compute_capacitor_impedance, np.geomspace(1e3, 1e8, 60), [0.05, 2e-9, 1e-6], 0, 2),
        (compute_inductor_impedance, np.geomspace(1e5, 1e8, 80), [2, 1e-5, 2e-11], 0, 2),
        (compute_inductor_impedance, np.geomspace(1e5, 1e8, 80), [2, 1e-5, 2e-11], None, 3),
    ],
)
def test_search_fits_an_impedance_that_spans_decades(formula, frequencies, true_values, lower, seed):
    true_y = formula(frequencies, *true_values)
    y = np.random.default_rng(seed).normal(true_y, 0.02 * true_y)
    params = {name: pf.Param(lower=lower) for name in ("resistance", "inductance", "capacitance")}
    model = pf.Regressor(pf.Function(formula, **params), readout=False).fit(frequencies, y, sigma=0.02 * true_y)
    assert np.sum(((model.predict(frequencies) - y) / true_y) ** 2) < np.sum((1 - y / true_y) ** 2)
    assert model.params_["resistance"] == pytest.approx(true_values[0], rel=0.3)


def test_standard_error_of_a_tiny_amplitude_does_not_underflow(rng):
    years = np.arange(1990.0, 2021)
    y = rng.normal(100 * np.exp(0.25 * (years - 1990)), 500)
    model = fit_formula(lambda x, amplitude, rate: amplitude * np.exp(rate * x), years, y)
    reference = fit_formula(lambda x, log_amplitude, rate: np.exp(log_amplitude + rate * x), years, y)
    relative_error = model.stderr_["amplitude"] / model.params_["amplitude"]
    assert relative_error == pytest.approx(reference.stderr_["log_amplitude"], rel=1e-3)


def test_unpacking_x_as_in_curve_fit_gets_a_note_on_its_shape(rng):
    def evaluate_plane(x, slope):
        first, second = x
        return first + slope * second

    with pytest.raises(ValueError, match=r"x is a NumPy array of shape \(10, 2\)"):
        fit_formula(evaluate_plane, rng.normal(size=(10, 2)), np.arange(10.0))


def test_result_does_not_depend_on_the_random_state(peak_y):
    first, second = (pf.Regressor(pf.Function(evaluate_peak), readout=False, random_state=None) for _ in range(2))
    assert first.fit(x, peak_y).params_ == second.fit(x, peak_y).params_


@pytest.mark.parametrize("loss", ["squared", "huber", "poisson"])
def test_poor_initial_values_are_replaced(loss, rng):
    model = fit_formula(evaluate_peak, x, rng.poisson(evaluate_peak(x, **PEAK)), loss, **dict.fromkeys(PEAK, 1))
    assert model.params_ == pytest.approx(PEAK, rel=0.2)
    assert "The given initial values led to a worse fit" in model.summary()


def test_good_initial_values_cause_no_note(peak_y):
    assert fit_formula(evaluate_peak, x, peak_y, **PEAK).report_.notes == []


def test_nonfinite_initial_values_are_replaced():
    model = fit_formula(lambda x, a, c: a * np.log(c - x), x, 3 * np.log(750 - x), a=1, c=1)
    assert model.params_ == pytest.approx({"a": 3, "c": 750})


def test_robust_search_ignores_gross_outliers(peak_y):
    peak_y[::30] += 1e5
    assert fit_formula(evaluate_peak, x, peak_y, "huber").params_ == pytest.approx(PEAK, rel=0.05)


def test_bounds_select_the_smaller_peak(peak_y):
    y = peak_y + evaluate_peak(x, 15, 450, 8, 0)
    with pytest.warns(ConvergenceWarning):
        model = fit_formula(
            evaluate_peak, x, y, center=pf.Param(upper=500), height=pf.Param(lower=0), width=pf.Param(8, fixed=True)
        )
    assert model.params_["center"] == pytest.approx(450, abs=1)


def test_given_centers_keep_their_terms(peak_y):
    def evaluate_peaks(x, h1, c1, w1, h2, c2, w2, offset):
        return evaluate_peak(x, h1, c1, w1, offset) + evaluate_peak(x, h2, c2, w2, 0)

    y = peak_y + evaluate_peak(x, 15, 450, 8, 0)
    for centers in ({"c1": 455, "c2": 555}, {"c1": 555, "c2": 455}):
        params = fit_formula(evaluate_peaks, x, y, **centers).params_
        assert {name: params[name] for name in centers} == pytest.approx(centers, abs=6)


def test_search_fits_the_readout(peak_y):
    model = pf.Regressor(pf.Function(lambda x, center, width: np.exp(-(((x - center) / width) ** 2)))).fit(x, peak_y)
    assert [*model.coef_, *model.params_.values(), model.intercept_] == pytest.approx(list(PEAK.values()), rel=0.05)


def test_search_fits_untraced_code(peak_y):
    model = fit_formula(evaluate_untraced_peak, x, peak_y)
    assert "cannot be traced" in model.summary()
    assert np.abs(list(model.params_.values())) == pytest.approx(list(PEAK.values()), rel=0.05)


def test_first_batch_is_searched(peak_y):
    model = pf.Regressor(pf.Function(evaluate_peak), readout=False)
    model.partial_fit(x[::2], peak_y[::2]).partial_fit(x[1::2], peak_y[1::2])
    assert model.params_ == pytest.approx(PEAK, rel=0.05)


def test_summary_reports_exchanged_rates_as_a_rival(rng):
    def evaluate_concentration(t, volume, absorption, elimination):
        return absorption / volume / (absorption - elimination) * (np.exp(-elimination * t) - np.exp(-absorption * t))

    t = np.geomspace(0.25, 24, 12)
    model = fit_formula(evaluate_concentration, t, rng.normal(evaluate_concentration(t, 0.1, 1.5, 0.08), 0.05))
    (note,) = (note for note in model.report_.notes if note.startswith("Another optimum"))
    assert f"absorption={model.params_['elimination']:.4g}" in note
    assert note in model.summary()


def test_summary_reports_a_second_peak_as_a_rival():
    y = evaluate_peak(x, 10, 475, 8, 0) + evaluate_peak(x, 10, 625, 8, 0)
    with pytest.warns(ConvergenceWarning):
        model = fit_formula(lambda x, height, center: evaluate_peak(x, height, center, 8, 0), x, y)
    assert f"center={1100 - round(model.params_['center'])}." in model.summary()


def test_unidentifiable_parameters_are_named(peak_y):
    with pytest.warns(ConvergenceWarning, match=r"cannot determine \['a', 'b'\]"):
        model = fit_formula(lambda x, a, b, c: evaluate_peak(x, a * b, c, 12, 5), x, peak_y)
    assert "Another optimum" not in model.summary()


def test_search_fits_a_bias_layer(peak_y):
    peak = pf.Function(lambda x, height, center, width: evaluate_peak(x, height, center, width, 0))
    model = pf.Regressor(peak >> pf.Bias(), readout=False).fit(x, peak_y)
    assert model.features_.theta == pytest.approx(list(PEAK.values()), rel=0.05)


@pytest.mark.parametrize("unit", [1e-170, 1e120])
def test_search_does_not_depend_on_the_unit_of_y(unit, peak_y):
    formula = pf.Function(lambda x, center, width: unit * evaluate_peak(x, 40, center, width, 5))
    model = pf.Regressor(formula, readout=False).fit(x, unit * peak_y)
    assert model.params_ == pytest.approx({"center": 560, "width": 12}, rel=0.02)


def test_search_fits_overdispersed_counts_with_exposure(rng):
    exposure = rng.uniform(5, 20, len(x))
    y = rng.poisson(exposure * evaluate_peak(x, **PEAK) * rng.gamma(100, 0.01, len(x)))
    model = pf.Regressor(pf.Function(evaluate_peak), readout=False, loss="negative_binomial")
    assert model.fit(x, y, exposure=exposure).params_ == pytest.approx(PEAK, rel=0.15)


EPOCH_SECONDS = 1.7e9
POLYNOMIALS = {
    1: lambda t, a, b: a + b * t,
    2: lambda t, a, b, c: a + b * t + c * t**2,
    3: lambda t, a, b, c, d: a + b * t + c * t**2 + d * t**3,
}


def compute_square_sum(model, inputs, targets):
    return np.sum((model.predict(inputs) - targets) ** 2)


@pytest.mark.filterwarnings("ignore:The data cannot determine")
@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize(("degree", "duration", "initial_value"), [(1, 1, None), (1, 60, 0), (2, 3600, 1), (3, 6e5, 1)])
def test_polynomial_in_epoch_seconds_reaches_least_squares_minimum(degree, duration, initial_value, row_count):
    fractions = np.linspace(0, 1, row_count)
    times = EPOCH_SECONDS + duration * fractions
    y = np.random.default_rng(0).normal(np.polyval([2, -3, 1.5, 20][-degree - 1 :], fractions), 0.02)
    initial_values = {} if initial_value is None else dict.fromkeys("abcd"[: degree + 1], initial_value)
    model = fit_formula(POLYNOMIALS[degree], times, y, **initial_values)
    expected = np.polyfit(fractions, y, degree, full=True)[1].item()
    assert compute_square_sum(model, times, y) == pytest.approx(expected, rel=0.01)


def test_polynomial_beyond_float64_warns_about_input_offset():
    fractions = np.linspace(0, 1, 100)
    y = np.random.default_rng(0).normal(np.polyval([2, -3, 1.5, 20], fractions), 0.02)
    with pytest.warns(ConvergenceWarning, match="subtract its first value"):
        model = fit_formula(POLYNOMIALS[3], EPOCH_SECONDS + 3600 * fractions, y, a=1, b=1, c=1, d=1)
    assert not any("cannot be traced" in note for note in model.report_.notes)
    assert np.std(model.predict(EPOCH_SECONDS + 3600 * fractions) - y) < 0.05


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (lambda t, a, w, p: a * np.sin(w * t + p), [2, 0.076, 1]),
        (lambda t, a, w, p: a * np.sin(2 * np.pi * t / w + p), [2, 83, 1]),
        (lambda t, a, m, s, w, c: a * np.exp(-(((t - m) / s) ** 2)) + w * t + c, [2, 240, 40, 1e-3, 1]),
    ],
)
def test_standard_error_does_not_depend_on_time_origin(formula, values):
    times = np.linspace(0, 600, 200)
    y = np.random.default_rng(0).normal(formula(times, *values), 0.1)
    expected = fit_formula(formula, times, y).stderr_["w"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The data cannot determine \['p'\]")  # the phase at the origin
        assert fit_formula(formula, EPOCH_SECONDS + times, y).stderr_["w"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("row_count", [8, 16])
def test_precise_five_parameter_logistic_is_searched_from_ones(row_count):
    def evaluate_logistic(x, a, d, c, b, g):
        return d + (a - d) / (1 + (x / c) ** b) ** g

    doses = np.geomspace(0.1, 1000, row_count)
    truth = {"a": 0.05, "d": 3, "c": 5, "b": -1.2, "g": 0.7}
    y = np.random.default_rng(0).normal(evaluate_logistic(doses, **truth), 0.003)
    model = fit_formula(evaluate_logistic, doses, y, **dict.fromkeys(truth, 1))
    assert model.params_ == pytest.approx(fit_formula(evaluate_logistic, doses, y, **truth).params_, rel=1e-4)


def test_alias_with_insignificant_gain_is_not_returned():
    def evaluate_double_slit(x, height, center, width, spacing):
        return height * np.sinc((x - center) / width) ** 2 * np.cos(np.pi * (x - center) / spacing) ** 2

    positions = np.linspace(-0.02, 0.02, 300)
    y = np.random.default_rng(1).normal(evaluate_double_slit(positions, 5, 0.001, 0.008, 0.0017), 0.05)
    assert fit_formula(evaluate_double_slit, positions, y).params_["spacing"] == pytest.approx(0.0017, rel=0.01)


def test_second_solution_with_identical_curve_is_reported():
    def evaluate_parabola(x, first, second):
        return (first + second**2) * x + first * second * x**2

    inputs = np.linspace(0, 1, 50)
    y = np.random.default_rng(0).normal(evaluate_parabola(inputs, 6, 1), 0.001)
    model = fit_formula(evaluate_parabola, inputs, y)  # (3, 2) gives the same coefficients as (6, 1)
    assert np.round(list(model.params_.values()), 1).tolist() in ([3, 2], [6, 1])
    assert sum("Another optimum" in note for note in model.report_.notes) == 1


def test_exchanged_rates_are_reported_if_no_other_parameter_changes():
    def evaluate_concentration(t, ke, ka, clearance):
        return ke * ka * (np.exp(-ke * t) - np.exp(-ka * t)) / (clearance * (ka - ke))

    times = np.geomspace(0.2, 24, 20)
    y = np.random.default_rng(0).normal(evaluate_concentration(times, 0.08, 1.5, 0.04), 0.02)
    notes = fit_formula(evaluate_concentration, times, y).report_.notes
    assert sum("Another optimum" in note for note in notes) == 1


def test_small_fit_reports_native_executor():
    y = np.random.default_rng(0).normal(evaluate_peak(x, **PEAK), 0.5)
    report = fit_formula(evaluate_peak, x, y, **PEAK).report_
    assert (report.executor, report.is_small_fit) == ("native", True)


def evaluate_oral_dose(t, ka, ke, volume):
    return 100 * ka / (volume * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))


@pytest.mark.parametrize(("initial_values", "expected"), [({}, [1.5, 0.1, 30]), ({"ka": 0.1}, [0.1, 1.5, 2])])
def test_positive_difference_is_preferred_unless_an_initial_value_selects_the_optimum(initial_values, expected):
    times = np.geomspace(0.25, 48, 14)
    y = np.random.default_rng(0).normal(evaluate_oral_dose(times, 1.5, 0.1, 30), 0.01)
    model = fit_formula(evaluate_oral_dose, times, y, **initial_values)
    assert [model.params_[name] for name in ("ka", "ke", "volume")] == pytest.approx(expected, rel=0.05)
    assert len(list_rival_notes(model)) == 1


@pytest.mark.parametrize("noise_std", [0, 0.01])
def test_exchanged_rates_are_found_if_one_rate_is_a_quotient(noise_std):
    def evaluate_concentration(t, ka, clearance, volume):
        return evaluate_oral_dose(t, ka, clearance / volume, volume)

    times = np.geomspace(0.25, 48, 14)
    y = np.random.default_rng(0).normal(evaluate_concentration(times, 1.5, 3, 30), noise_std)
    model = fit_formula(evaluate_concentration, times, y)
    assert model.params_ == pytest.approx({"ka": 1.5, "clearance": 3, "volume": 30}, rel=0.05)
    assert len(list_rival_notes(model)) == 1


@pytest.mark.parametrize("origin", [0, 280, 1e5])
def test_rivals_do_not_depend_on_the_origin_of_x(origin):
    def evaluate_line(x, height, center):
        return evaluate_peak(x, height, center, 0.3, 0)

    def evaluate_doublet(x, height1, center1, height2, center2):
        return evaluate_line(x, height1, center1) + evaluate_line(x, height2, center2)

    energies = origin + np.linspace(0, 12, 121)
    y = np.random.default_rng(0).normal(evaluate_doublet(energies, 3, origin + 4.8, 1, origin + 6.3), 0.02)
    assert not list_rival_notes(fit_formula(evaluate_doublet, energies, y))
    with pytest.warns(ConvergenceWarning):
        model = fit_formula(evaluate_line, energies, evaluate_doublet(energies, 1, origin + 4.8, 1, origin + 6.3))
    assert len(list_rival_notes(model)) == 1


@pytest.mark.filterwarnings("ignore:The data cannot determine")
@pytest.mark.parametrize(("slope", "rival_count"), [(-1.2, 1), (-50, 1), (1.2, 0)])
def test_exchanged_plateaus_are_reported_only_if_the_fitted_top_is_below_the_bottom(slope, rival_count):
    def evaluate_response(log_dose, bottom, top, log_ec50, slope):
        return bottom + (top - bottom) / (1 + 10 ** ((log_ec50 - log_dose) * slope))

    log_doses = np.repeat(np.linspace(-10, -5, 10), 3)
    y = np.random.default_rng(0).normal(evaluate_response(log_doses, 5, 100, -7.5, slope), 3)
    assert len(list_rival_notes(fit_formula(evaluate_response, log_doses, y))) == rival_count


def test_standard_errors_are_finite_if_sigma_spans_many_decades():
    temperatures = np.linspace(300, 600, 20)
    rates = 1e13 * np.exp(-1.2e5 / (8.314 * temperatures))
    y = np.random.default_rng(0).normal(rates, 0.05 * rates)
    formula = pf.Function(lambda t, factor, energy: factor * np.exp(-energy / (8.314 * t)))
    model = pf.Regressor(formula, readout=False).fit(temperatures, y, sigma=0.05 * rates)
    inverse_temperatures = 1 / (8.314 * temperatures)
    expected = 0.05 / (inverse_temperatures.std() * np.sqrt(len(y)))  # of the slope of log(y)
    assert model.stderr_["energy"] == pytest.approx(expected, rel=0.05)


def evaluate_tire_force(slip, B, C, D, E):
    return D * np.sin(C * np.arctan(B * slip - E * (B * slip - np.arctan(B * slip))))


@pytest.mark.parametrize(("seed", "start"), [(2, [15, 1.3, 4000, -0.2]), (5, [10, 1.9, 4000, 0.97])])
def test_distant_optimum_with_almost_the_same_curve_is_reported(seed, start):
    slip = np.linspace(-0.3, 0.3, 80)
    y = np.random.default_rng(seed).normal(evaluate_tire_force(slip, 10, 1.9, 4000, 0.97), 40)
    expected = least_squares(lambda theta: evaluate_tire_force(slip, *theta) - y, start).x
    model = fit_formula(evaluate_tire_force, slip, y)
    assert abs(model.params_["B"] - expected[0]) > 10 * model.stderr_["B"]
    (note,) = list_rival_notes(model)
    assert np.allclose(np.array(re.findall(r"=(-?\d+(?:\.\d+)?)", note), float), expected, rtol=5e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_better_optimum_is_reported_if_the_local_fit_is_kept():
    def evaluate_pulse(time, height, center):
        return height * np.exp(-4 * (time - center) ** 2)

    time = np.linspace(0, 10, 100)
    y = evaluate_pulse(time, 1, 3) + evaluate_pulse(time, 1.05, 7)
    model = fit_formula(evaluate_pulse, time, y, height=1, center=3)
    assert model.params_["center"] == pytest.approx(3)
    (note,) = list_rival_notes(model)
    assert "lower by 9.1: height=1.05, center=7." in note  # 98 * (1 - 1 / 1.05**2)


def evaluate_yield_curve(maturity, level, slope, hump1, hump2, scale1, scale2):
    loading1, loading2 = (-np.expm1(-maturity / scale) * scale / maturity for scale in (scale1, scale2))
    humps = hump1 * (loading1 - np.exp(-maturity / scale1)) + hump2 * (loading2 - np.exp(-maturity / scale2))
    return level + slope * loading1 + humps


def test_terms_with_equal_initial_values_are_separated():
    maturities = np.array([1 / 12, 0.25, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 25, 30])
    true_values = [4.5, -2, 3, -2, 1.2, 9]
    y = np.random.default_rng(0).normal(evaluate_yield_curve(maturities, *true_values), 0.02)
    expected = least_squares(lambda theta: evaluate_yield_curve(maturities, *theta) - y, true_values).x
    initial_values = dict.fromkeys(["level", "slope", "hump1", "hump2", "scale1", "scale2"], 1)
    model = fit_formula(evaluate_yield_curve, maturities, y, **initial_values)
    assert np.allclose(list(model.params_.values()), expected, rtol=1e-2)


def test_threshold_leaves_its_initial_value():
    years = np.arange(1960.0, 2020)
    y = np.random.default_rng(0).normal(1 + 2 * (years > 1991), 0.1)
    with pytest.warns(ConvergenceWarning, match="cannot determine .'start'"):
        model = fit_formula(
            lambda x, base, jump, start: base + jump * (x > start), years, y, base=1, jump=1, start=1990
        )
    assert 1991 <= model.params_["start"] < 1992


def test_redundant_parameters_stay_near_their_initial_values(rng):
    y = rng.normal(3 * np.exp(-x / 200), 0.002)
    with pytest.warns(ConvergenceWarning, match="cannot determine"):
        model = fit_formula(lambda x, a, b, scale: a * np.exp(b - x / scale), x, y, a=2, b=0.4, scale=200)
    assert 1 < model.params_["a"] < 4


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(("center", "is_searched"), [(3, True), (7, False)])
def test_chi_square_starts_a_search_only_if_it_rejects_the_fit(center, is_searched, unit, monkeypatch):
    def evaluate_line(time, height, center, slope):
        return height * np.exp(-4 * (time - center) ** 2) + slope * time

    search = Mock(wraps=formula_search._search_start)
    monkeypatch.setattr(formula_search, "_search_start", search)
    time = np.arange(11.0)
    y = unit * np.random.default_rng(0).normal(evaluate_line(time, 1, 7.2, 5), 0.005)
    formula = pf.Function(evaluate_line, height=unit, center=center + 0.2, slope=5 * unit)
    model = pf.Regressor(formula, readout=False).fit(time, y, sigma=0.005 * unit)
    assert search.called == is_searched
    assert model.params_["center"] == pytest.approx(7.2, abs=0.02)


@pytest.mark.parametrize("seed", [10, 34])
def test_wrong_frequency_on_sparse_points_is_replaced(seed):
    def evaluate_ringdown(time, amplitude, lifetime, frequency, phase, offset):
        return amplitude * np.exp(-time / lifetime) * np.cos(2 * np.pi * frequency * time + phase) + offset

    rng = np.random.default_rng(seed)
    time = np.sort(rng.uniform(0, 2e-5, 25))
    y = rng.normal(evaluate_ringdown(time, 0.45, 1e-5, 3e5, 0.4, 0.5), 0.02)
    model = fit_formula(evaluate_ringdown, time, y, amplitude=0.5, lifetime=1e-5, frequency=1e6, phase=0, offset=0.5)
    assert model.params_["frequency"] == pytest.approx(3e5, rel=0.02)


def test_search_of_untraced_code_stops_at_max_time(monkeypatch):
    formula = Mock(side_effect=evaluate_untraced_peak)
    monkeypatch.setattr(Deadline, "elapsed_seconds", property(lambda _: formula.call_count))
    f = pf.Function(lambda x, height, center, width, offset: formula(x, height, center, width, offset))
    with pytest.warns(ConvergenceWarning) as records:
        pf.Regressor(f, readout=False, max_time=100).fit(x, evaluate_peak(x, **PEAK))
    assert any("Raise max_time" in str(record.message) for record in records)
    assert formula.call_count < 250


def test_batched_search_stops_at_max_time(monkeypatch):
    solver = Mock(side_effect=search_curve.solve_curves)

    def count_iterations(_=None):
        return sum(call.kwargs["max_iter"] + 1 for call in solver.call_args_list)

    monkeypatch.setattr(search_curve, "solve_curves", solver)
    monkeypatch.setattr(Deadline, "elapsed_seconds", property(count_iterations))
    with pytest.warns(ConvergenceWarning, match="Raise max_time"):
        pf.Regressor(pf.Function(evaluate_peak), readout=False, max_time=40).fit(x, evaluate_peak(x, **PEAK))
    assert count_iterations() < 50


def test_unreached_max_time_does_not_change_search(rng):
    y = rng.normal(evaluate_peak(x, **PEAK), 1)
    models = [pf.Regressor(pf.Function(evaluate_peak), readout=False, max_time=limit) for limit in (None, 1e6)]
    assert models[0].fit(x, y).params_ == models[1].fit(x, y).params_


def test_negative_amplitude_is_preferred_to_negative_stoichiometry():
    def compute_heat(ratio, sites, affinity, enthalpy, dilution):
        root = np.sqrt((1 + ratio / sites + 1 / affinity) ** 2 - 4 * ratio / sites)
        return enthalpy / 2 * (1 + (1 - ratio / sites - 1 / affinity) / root) + dilution

    x = np.linspace(0.05, 2.5, 19)
    true_values = [0.9, 120, -40, -3]
    y = np.random.default_rng(0).normal(compute_heat(x, *true_values), 0.05)
    model = pf.Regressor(pf.Function(compute_heat), readout=False).fit(x, y)
    assert list(model.params_.values()) == pytest.approx(true_values, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_narrow_resonance_of_inductance_and_capacitance(seed):
    def compute_admittance(frequency, resistance, inductance, capacitance):
        reactance = 2 * np.pi * frequency * inductance - 1 / (2 * np.pi * frequency * capacitance)
        return 1 / np.sqrt(resistance**2 + reactance**2)

    x = np.linspace(4.9e6, 5.1e6, 101)
    true_values = [4000, 0.04, 2.533e-14]
    y = np.random.default_rng(seed).normal(compute_admittance(x, *true_values), 2e-6)
    model = pf.Regressor(pf.Function(compute_admittance), readout=False).fit(x, y)
    assert list(model.params_.values()) == pytest.approx(true_values, rel=0.05, abs=0)


def evaluate_ringdown(t, amplitude, frequency, lifetime, offset):
    return amplitude * np.exp(-t / lifetime) * np.cos(2 * np.pi * frequency * t) + offset


@pytest.mark.parametrize("frequency", [8.5, 13, 14])
def test_local_fit_does_not_end_at_alias(frequency):
    t = np.linspace(0, 2, 80)
    y = np.random.default_rng(0).normal(evaluate_ringdown(t, 2, frequency, 1.2, 0.5), 0.1)
    formula = pf.Function(evaluate_ringdown, amplitude=1, frequency=5, lifetime=1, offset=1)
    model = pf.Regressor(formula, readout=False).fit(t, y)
    assert abs(model.params_["frequency"]) == pytest.approx(frequency, abs=0.05)


def compute_loop_gain(frequency, gain, zero, pole, resonance, quality):
    filter_denominator = 1 - (frequency / resonance) ** 2 + 1j * frequency / resonance / quality
    denominator = (1 + 1j * frequency / pole) * filter_denominator
    return 20 * np.log10(np.abs(gain * (1 + 1j * frequency / zero) / denominator))


def compute_crystal_admittance(frequency, resistance, resonance, quality, capacitance):
    impedance = resistance * (1 + 1j * quality * (frequency / resonance - resonance / frequency))
    return np.abs(1 / impedance + 2j * np.pi * frequency * capacitance)


@pytest.mark.parametrize(
    ("formula", "frequencies", "true_values", "noise_std"),
    [
        (compute_loop_gain, np.geomspace(1, 1e6, 100), [300, 800, 20, 4e4, 5], 0.3),
        (compute_crystal_admittance, np.linspace(9.98e6, 10.04e6, 200), [20, 1e7, 8000, 5e-11], 1e-4),
    ],
)
def test_search_fits_a_complex_frequency_response(formula, frequencies, true_values, noise_std, rng):
    expected = formula(frequencies, *true_values)
    model = pf.Regressor(pf.Function(formula), readout=False).fit(frequencies, rng.normal(expected, noise_std))
    np.testing.assert_allclose(model.predict(frequencies), expected, atol=3 * noise_std)
