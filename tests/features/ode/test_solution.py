"""The solution and its derivatives, against closed forms and SciPy."""

import math
import signal

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.signal import square
from scipy.special import erf

import phifit as pf

TIMES = np.linspace(0, 10, 47)


def compute_predator_prey_rates(t, y, a, b, c, d):
    return [(a - b * y[1]) * y[0], (d * y[0] - c) * y[1]]


def compute_robertson_rates(t, y, a, b, c):
    return np.array([-a * y[0] + c * y[1] * y[2], a * y[0] - c * y[1] * y[2] - b * y[1] ** 2, b * y[1] ** 2])


def compute_relaxation_rates(t, y, mu):
    position, velocity = y
    return velocity, mu * (1 - position**2) * velocity - position


def assert_matches(ode, t, compute_expected, value_tolerance=1e-7, derivative_tolerance=2e-5):
    """Compare `ode` with `compute_expected(*theta)`, and its Jacobian with central differences of that."""
    theta = ode.theta
    expected = np.reshape(compute_expected(*theta), (len(t), -1))
    assert (np.abs(ode(t) - expected) <= value_tolerance * np.abs(expected).max(axis=0)).all()
    jacobian = ode.jacobian(t).reshape(*expected.shape, -1)
    for index, step in enumerate(np.diag(1e-5 * np.where(theta, theta, 1))):
        differences = (compute_expected(*(theta + step)) - compute_expected(*(theta - step))) / (2 * step[index])
        errors = jacobian[..., index] - differences.reshape(expected.shape)
        assert np.abs(errors).max() <= derivative_tolerance * np.abs(differences).max()


@pytest.mark.parametrize(
    ("rhs", "initial_state", "t", "params"),
    [
        (compute_predator_prey_rates, [30, 4], 2 * TIMES, {"a": 0.5, "b": 0.025, "c": 0.8, "d": 0.025}),
        (compute_robertson_rates, [1, 0, 0], np.geomspace(1e-4, 1e5, 30), {"a": 0.04, "b": 3e7, "c": 1e4}),
        (compute_relaxation_rates, [2, 0], 10 * TIMES, {"mu": 50}),
        (lambda t, y, w: -1e6 * (y - np.cos(w * t)), [0], TIMES, {"w": 1}),
    ],
)
def test_matches_scipy(rhs, initial_state, t, params):
    def integrate(*values):
        return solve_ivp(rhs, (0, t[-1]), initial_state, "LSODA", t, args=values, rtol=1e-12, atol=1e-16).y.T

    assert_matches(pf.ODE(rhs, initial_state=initial_state, **params), t, integrate, derivative_tolerance=1e-4)


def test_long_chain_from_zero_states():
    matrix = np.eye(30, k=-1) - np.eye(30)
    ode = pf.ODE(lambda t, y, k: k * matrix @ y, initial_state=np.eye(30)[0], k=4)
    assert_matches(ode, TIMES, lambda k: expm(k * TIMES[:, None, None] * matrix)[:, :, 0])


@pytest.mark.parametrize(("time_unit", "state_unit"), [(1e-12, 1e20), (1e12, 1e-25)])
def test_extreme_units(time_unit, state_unit):
    ode = pf.ODE(lambda t, y, k: -k * y, initial_state=[pf.Param(state_unit)], k=1 / time_unit)
    assert_matches(ode, TIMES * time_unit, lambda k, y0: y0 * np.exp(-k * TIMES * time_unit))


@pytest.mark.parametrize("rate", [20, 100])
def test_state_regrows_after_decaying_by_many_orders(rate):
    t = np.linspace(0, 6.2, 30)
    ode = pf.ODE(lambda t, y, a: -a * np.sin(t) * y, initial_state=[1], a=rate)
    expected = np.exp(rate * (np.cos(t) - 1))
    assert np.allclose(ode(t).ravel(), expected, rtol=1e-5, atol=1e-5 * np.maximum(expected, 1e-80))
    assert ode.jacobian(t)[-1].item() == pytest.approx(expected[-1] * (np.cos(t[-1]) - 1), rel=1e-3)


@pytest.mark.parametrize(
    "rhs", [lambda t, y: [y[1], np.sin(y[0] / 4 + np.pi) - 0.3 * y[1]], lambda t, y: 1e5 * (0.3 - 3 * (y + 0.1)) - y]
)
def test_state_decays_to_the_rounding_noise_of_its_rate(rhs):
    assert np.abs(pf.ODE(rhs, initial_state=[1, 2])([1e4])).max() < 1e-12


def test_derivative_at_an_equilibrium():
    ode = pf.ODE(lambda t, y: [y[1], -y[0]], initial_state=[pf.Param(0), 0], observed=[0])
    assert_matches(ode, 10 * TIMES, lambda y0: y0 * np.cos(10 * TIMES))


def test_a_row_does_not_depend_on_the_others():
    ode = pf.ODE(compute_predator_prey_rates, initial_state=[30, 4], start_time=1900, a=0.5, b=0.025, c=0.8, d=0.025)
    t = 1900 + np.array([7.0, 0, 3, 7, 55, 1])
    assert np.array_equal(ode(t), np.concatenate([ode([time]) for time in t]))


def test_doses_with_fitted_lag_and_amount():
    def compute_expected(k, lag, fraction):
        elapsed = TIMES[:, None] - lag - [0, 4, 4]
        return np.sum(100 * fraction * (elapsed >= 0) * np.exp(-k * elapsed), axis=1)

    ode = pf.ODE(
        lambda t, y, k: -k * y,
        initial_state=[0],
        doses=lambda lag, fraction: [(time + lag, 0, 100 * fraction) for time in (4, 0, 4)],
        k=0.7,
        lag=0.3,
        fraction=0.8,
    )
    assert_matches(ode, TIMES, compute_expected)


def test_a_row_at_the_time_of_a_dose_includes_it():
    ode = pf.ODE(lambda t, y: [0], initial_state=[1], doses=[(0, 0, 2), (5, 0, 4)])
    assert ode([0, 4.999, 5]).ravel().tolist() == [3, 3, 7]


def test_a_row_includes_a_dose_whose_time_differs_by_rounding():
    ode = pf.ODE(lambda t, y: [0], initial_state=[0], doses=[(0.1 * index, 0, 1) for index in range(10)])
    assert ode(np.arange(10) / 10).ravel().tolist() == list(range(1, 11))


def test_derivative_by_a_dose_time_at_the_start():
    ode = pf.ODE(lambda t, y: -y, initial_state=[0], doses=[(pf.Param(0), 0, 1)])
    assert ode.jacobian([1.0]).item() == pytest.approx(np.exp(-1))


@pytest.mark.parametrize(
    ("compute_input", "expected"),
    [
        (lambda t: (t - 500) ** 2 < 0.04, 0.4),
        (lambda t: np.sin(2 * np.pi * t / 24) > 0.995, 100 * 24 * np.arccos(0.995) / np.pi),
        (lambda t: np.cos(2 * np.pi * t) < -0.9, 2400 * np.arccos(0.9) / np.pi),
        (lambda t: np.maximum(0, 1 - 25 * (t - 700) ** 2), 4 / 15),
    ],
)
def test_pulses_of_nonmonotonic_conditions_are_not_skipped(compute_input, expected):
    ode = pf.ODE(lambda t, y: [compute_input(t)], initial_state=[0])
    assert ode([2400]).item() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("order", [0.5, 2 / 3])
def test_fractional_order_continues_after_depletion(order):
    ode = pf.ODE(lambda t, y, k: -k * y**order, initial_state=[1], observed=lambda y: y**1.5, k=0.7)
    assert_matches(ode, TIMES, lambda k: np.maximum(1 - (1 - order) * k * TIMES, 0) ** (1.5 / (1 - order)))


def test_integer_power_of_a_negative_state_is_unchanged():
    ode = pf.ODE(lambda t, y, n: -(y**n), initial_state=[-1], n=3)
    assert np.allclose(ode(TIMES).ravel(), -((1 + 2 * TIMES) ** -0.5))


@pytest.mark.parametrize(
    ("compute_input", "compute_integral"),
    [
        (lambda t, p: (t > p) & (t < 7.0011), lambda t, p: np.clip(t, p, 7.0011) - p),
        (lambda t, p: t % 3 < p / 100, lambda t, p: t // 3 * p / 100 + np.minimum(t % 3, p / 100)),
        (lambda t, p: np.interp(t, [6.99, 7, 7.01], [0, 1, 0]) * p, lambda t, p: 0.01 * p * (t > 7)),
        (lambda t, p: np.exp(-((10 * (t - p)) ** 2)), lambda t, p: np.sqrt(np.pi) / 20 * (1 + erf(10 * (t - p)))),
    ],
)
def test_short_pulses_are_not_skipped(compute_input, compute_integral):
    ode = pf.ODE(lambda t, y, p: [compute_input(t, p)], initial_state=[1], p=7)
    assert_matches(ode, TIMES, lambda p: 1 + compute_integral(TIMES, p))


def test_derivative_through_a_threshold_on_the_state():
    def compute_expected(rate, limit):
        crossing = np.log(limit) / rate
        return np.where(crossing > TIMES, np.exp(rate * TIMES), limit + 0.1 * (TIMES - crossing))

    ode = pf.ODE(lambda t, y, rate, limit: np.where(y < limit, rate * y, 0.1), initial_state=[1], rate=0.5, limit=6)
    assert_matches(ode, TIMES, compute_expected)


def compute_forcing(t):
    return math.exp(-t) if t < 3 or t > 7 else 1.0


def test_code_for_single_numbers():
    def compute_rates(t, y, k):
        rates = np.zeros(2)
        rates[0] = compute_forcing(t) - k * math.sqrt(max(y[0], 0))
        rates[1] += min(y[0], 1.0)
        return rates

    def integrate(k):
        return solve_ivp(compute_rates, (0, 10), [2, 0], "DOP853", TIMES, args=(k,), rtol=1e-13, atol=1e-13).y.T

    assert_matches(pf.ODE(compute_rates, initial_state=[2, 0], k=0.4), TIMES, integrate, derivative_tolerance=1e-4)


def test_columns_and_observed_function():
    frame = pd.DataFrame({"dose": [2.0, 5, 2, 5], "t": [1.0, 1, 3, 0], "weight": [4.0, 4, 4, 8]})
    ode = pf.ODE(
        lambda t, y, k, weight: -k / weight * y,
        initial_state=["dose"],
        observed=lambda y, volume: y[0] / volume,
        k=2,
        volume=10,
        weight="weight",
        constant_columns=["weight"],
    )
    assert np.allclose(ode(frame).ravel(), frame.dose / 10 * np.exp(-2 / frame.weight * frame.t), rtol=1e-7)


@pytest.mark.parametrize(
    ("rhs", "times", "message"),
    [
        (lambda t, y, a: a * y**2, [2], r"diverges.* t=0\.5.*the state is \[.*a=2"),
        (lambda t, y, a: -a * np.log(y - 1), [2], r"not finite, at t=0, where the state is \[1\]"),
        (lambda t, y, a: -a * np.sqrt(y - 2), [2], "not finite, at t=0"),
        (lambda t, y, a: [a * np.cos(1e7 * t)], [2], r"limit of 100,000 steps at t=0\.0.*a=2"),
        (lambda t, y, a: -a * y, [1, -3], "time -3 is before start_time=0"),
    ],
)
def test_failures_name_the_time_state_and_parameters(rhs, times, message):
    with pytest.raises(ValueError, match=message):
        pf.ODE(rhs, initial_state=[1], a=2)(times)


@pytest.mark.parametrize(
    ("rhs", "arguments", "message"),
    [
        (lambda t, y: [1, 2], {}, "2 rates, but initial_state has 1"),
        (lambda t, y: [sum(1 for hour in range(30) if t > hour)], {}, "more than 256 paths"),
        (lambda t, y: [float(y[0])], {}, "cannot be traced.*np.where"),
        (lambda t, y: -y, {"observed": [1]}, "observed must be an integer from 0 to 0, got 1"),
        (lambda t, y: -y, {"doses": [(1, 5)]}, r"\(time, state index, amount\)"),
        (lambda t, y: -y, {"doses": [(-1, 0, 5)]}, "dose's time is NaN or before start_time"),
        (lambda y, t: -y, {}, r"start with \('y', 't'\), as for odeint"),
        (lambda y, x: -y, {}, "as for odeint"),
        (lambda t, y: -y, {"observed": lambda t, y: 2 * y}, "observed must take the state first"),
        (lambda t, y: -y, {"rate": 1}, r"\['rate'\], which none"),
        (lambda t, y, k: -y, {"k": "weight"}, r"reads the columns \['weight'\]"),
    ],
)
def test_invalid_arguments(rhs, arguments, message):
    with pytest.raises(ValueError, match=message):
        pf.ODE(rhs, initial_state=[1], **arguments)(TIMES)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_interrupt_reaches_a_native_fit():
    ode = pf.ODE(lambda t, y, w: [y[1], -w * w * y[0]], initial_state=[1, 0], observed=[0], w=2000)
    Y = np.random.default_rng(0).normal(size=(5000, len(TIMES)))
    pf.fit_curves(ode, TIMES / 1e4, Y[:1])  # loads the kernels
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            pf.fit_curves(ode, TIMES, Y, n_jobs=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def decay_until_depleted(t, y, k):
    y[y < 0.5] = 0
    return -k * y


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        (lambda t, y, k: k * np.interp(t, [0, 8, 8.05, 8.1], [0, 0, 1, 0], period=24), 1.2),
        (lambda t, y, k: k * (np.round(t) == 50), 2.0),
        (decay_until_depleted, 0.5),
    ],
)
def test_periodic_table_rounding_and_masked_assignment_are_integrated(rhs, expected):
    assert pf.ODE(rhs, initial_state=[1], k=1.0)(np.array([100.0])).item() == pytest.approx(expected, rel=1e-6)


def test_untraceable_library_function_is_named():
    with pytest.raises(ValueError, match=r"scipy's square does not accept traced values.*for a square wave"):
        pf.ODE(lambda t, y, k: square(t) - k * y, initial_state=[0], k=1.0)(np.array([1.0]))


def assign_matrix_row(t, y):
    matrix = np.zeros((2, 2))
    if t > 5:
        matrix[1][0] = 0.3
    return matrix @ y


def increment_slice(t, y):
    rates = 0 * y
    tail = rates[1:]
    tail += 0.3 * y[:1] * (t > 5)
    return rates


def increment_concrete_view(t, y):
    rates = np.zeros(2)
    _, tail = rates.reshape(2, 1)
    tail += 0.3 * y[:1] * (t > 5)
    return rates


def read_view_after_assignment(t, y):
    matrix = np.zeros((2, 2))
    column = matrix.T[0]
    copies = matrix.flatten(), matrix.T.ravel(), matrix[[0]]
    matrix[1, 0] = 0.3 * y[0] * (t > 5)
    for copy in copies:
        copy += t > 5
    return column


@pytest.mark.parametrize(
    "rhs", [assign_matrix_row, increment_slice, increment_concrete_view, read_view_after_assignment]
)
def test_views_share_assignments(rhs):
    expected = np.column_stack([np.ones(len(TIMES)), 0.3 * np.maximum(TIMES - 5, 0)])
    np.testing.assert_allclose(pf.ODE(rhs, initial_state=[1, 0])(TIMES), expected, atol=1e-8)
