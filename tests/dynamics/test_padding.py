import numpy as np
import pytest
from scipy.signal import lfilter

import phifit as pf
from phifit.dynamics.padding import build_padding_weights, compute_padding


def pad_recording(recording):
    return np.vstack([compute_padding(build_padding_weights(recording, 1, 40), recording), recording])


def create_pulse(start, stop):
    return 1.0 * ((np.arange(200) >= start) & (np.arange(200) < stop))


@pytest.mark.parametrize(("start", "stop", "margin"), [(41, 200, 0.05), (5, 195, 0.08)])
def test_step_test_with_few_scored_samples_at_one_level_identifies_gain(start, stop, margin, rng):
    """With 5 baseline samples and a free initial state, least squares gives that level a standard error of 0.039."""
    u = create_pulse(start, stop)
    model = pf.Dynamics(order=1, width=0).fit(u, rng.normal(lfilter([0, 0.2], [1, -0.9], u), 0.03))
    bounds = [np.ravel(model.predict_interval([level])) for level in (0.0, 1.0)]
    assert np.array(bounds) == pytest.approx(np.array([[-margin, margin], [1.95, 2.05]]), abs=0.03)


def test_step_test_of_unbalanced_integrator_identifies_baseline_slope(rng):
    u = create_pulse(25, 200)
    model = pf.Dynamics(order=1, width=0).fit(u, rng.normal(0.02 * np.cumsum(u - 0.3), 0.02))
    assert np.diff(model.predict(np.zeros(100))).mean() == pytest.approx(-0.006, abs=0.0015)


def test_interval_of_unbalanced_integrator_includes_standard_error_of_baseline_slope(rng):
    u = create_pulse(15, 200)
    model = pf.Dynamics(order=1, width=0).fit(u, rng.normal(0.02 * np.cumsum(u - 0.5), 0.02))
    lower, upper = model.predict_interval(np.zeros(1000))
    slope_stderr = 0.02 / np.sqrt(15 * np.arange(15).var())
    assert (upper - lower)[-1] / 2 == pytest.approx(1.645 * 1000 * slope_stderr, rel=0.35)


@pytest.mark.parametrize(
    ("pole", "gain", "offset", "initial_state"), [(1.0, 0.02, -0.3, 0.0), (0.9, 0.2, 0.0, 0.2)], ids=["ramp", "decay"]
)
def test_intervals_cover_when_noise_hides_unsteady_baseline(pole, gain, offset, initial_state, rng):
    u = create_pulse(8, 200)
    expected = lfilter([0, gain], [1, -pole], np.full(100, offset))
    coverages = []
    for _ in range(5):
        y, _ = lfilter([0, gain], [1, -pole], u + offset, zi=[initial_state])
        model = pf.Dynamics(order=1, width=0).fit(u, rng.normal(y, 0.03))
        lower, upper = model.predict_interval(np.zeros(100), expected[:1], level=0.9)
        coverages.append(lower[-1] < expected[-1] < upper[-1])
    assert sum(coverages) >= 4


def test_linear_baseline_is_extrapolated():
    u = create_pulse(10, 200)
    padded = pad_recording(np.c_[u, np.cumsum(u - 0.3)])
    assert padded[:50] == pytest.approx(np.c_[np.zeros(50), -0.3 * np.arange(-39, 11)])


def test_curved_baseline_is_padded_with_first_sample():
    recording = np.c_[create_pulse(30, 200), 0.9 ** np.arange(200)]
    assert np.array_equal(pad_recording(recording), np.pad(recording, [(40, 0), (0, 0)], "edge"))


def test_persistently_exciting_input_is_not_padded(rng):
    for u in create_pulse(5, 100), rng.normal(size=200), np.repeat(rng.choice([-1.0, 1.0], 40), 5):
        assert len(pad_recording(np.c_[u, u])) == len(u)
