import numpy as np
import pytest
from scipy.signal import lfilter

import phifit as pf
from phifit.dynamics.dead_time import delay_inputs, estimate_delays


def simulate_lag(u, delay):
    return lfilter(np.r_[np.zeros(delay), 0.2], [1, -0.9], u)


def test_estimates_delay_of_each_input(rng):
    inputs = rng.choice([0.0, 1.0], (2, 40, 2)).repeat(5, axis=1)
    recordings = [np.c_[u, rng.normal(simulate_lag(u[:, 0], 1) - simulate_lag(u[:, 1], 20), 0.02)] for u in inputs]
    assert estimate_delays(recordings, 2) == pytest.approx([1, 20], abs=1)


def test_delayed_inputs_hold_first_value_and_leave_outputs_unchanged():
    recording = np.arange(12.0).reshape(3, 4).T
    assert delay_inputs(recording, np.array([2, 0])).T.tolist() == [[0, 0, 0, 1], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_pulse_test_with_dead_time_gives_linear_model(rng):
    u = np.repeat([0.0, 1.0, 0.0], [30, 60, 60])
    model = pf.Dynamics(order=2).fit(u, rng.normal(simulate_lag(u, 18), 0.02))
    assert model.predict(u / 2) == pytest.approx((model.predict(u) + model.predict(0 * u)) / 2, abs=1e-6)
