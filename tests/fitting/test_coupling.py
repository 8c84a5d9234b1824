"""Untraced code whose result for one row depends on the other rows."""

import pickle

import numpy as np
import pytest
from scipy.integrate import odeint, solve_ivp
from scipy.signal import lfilter

import phifit as pf
from tests.support import assert_close

TIMES = np.linspace(0, 10, 41)


def fit_formula(formula, x, y, **initial_values):
    return pf.Regressor(pf.Function(formula, **initial_values), readout=False).fit(x, y)


def integrate_from_first_row(t, rate):
    return odeint(lambda n, _: -rate * n, 1.0, t[:, 0], rtol=1e-10, atol=1e-10)


def subtract_mean(x, a, b):
    return a * (x - x.mean()) + b


def test_batch_statistic_is_rejected_on_other_rows():
    model = fit_formula(subtract_mean, TIMES, 2 * TIMES, a=1, b=0)
    assert_close(model.predict(TIMES), 2 * TIMES, 1e-7)
    for method in (model.predict, model.predict_interval, model.components, pickle.loads(pickle.dumps(model)).predict):
        with pytest.raises(ValueError, match=r"subtract_mean.*depends on the other rows"):
            method([10.0])
    with pytest.raises(ValueError, match="gradient is undefined"):
        model.gradient(TIMES)
    assert_close(model.features_([10.0]), [[10]], 1e-7)


def test_ode_started_at_first_row_requires_same_initial_time():
    model = fit_formula(integrate_from_first_row, TIMES, np.exp(-0.3 * TIMES), rate=1)
    grid = np.linspace(0, 12, 30)
    assert_close(model.predict(grid), np.exp(-0.3 * grid), 1e-7)
    with pytest.raises(ValueError, match="these 2 rows do not reproduce"):
        model.predict([5.0, 10.0])


def test_filter_along_rows_is_rejected_on_new_signal(rng):
    u = rng.normal(size=(2, 50))
    model = fit_formula(lambda u, a: lfilter([1], [1, -a], u[:, 0]), u[0], lfilter([1], [1, -0.8], u[0]), a=0.5)
    with pytest.raises(ValueError, match=r"call features_\(X\)"):
        model.predict(u[1])


def test_captured_array_is_rejected_for_other_rows_of_same_length():
    captured = np.cos(TIMES)
    model = fit_formula(lambda x, a: a * x[:, 0] + captured, TIMES, TIMES + captured, a=2)
    with pytest.raises(ValueError, match="depends on the other rows"):
        model.predict(TIMES + 0.1)


def test_ode_solver_at_default_tolerance_is_not_rejected():
    def integrate_from_zero(t, rate):
        return solve_ivp(lambda _, n: -rate * n, (0, t.max()), [1.0], dense_output=True).sol(t[:, 0])[0]

    model = fit_formula(integrate_from_zero, TIMES, np.exp(-0.3 * TIMES), rate=1)
    assert_close(model.predict([10.0, 5.0]), np.exp([-3, -1.5]), 1e-2)
