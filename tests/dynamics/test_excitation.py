import numpy as np
import pytest
from scipy.signal import lfilter

import phifit as pf
from phifit.dynamics.excitation import is_step_test


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([[0, 0.05, 1, 0.95]], True),
        ([[(0, 0), (1, 0)], [(0, 0), (0, 1)]], True),
        ([[0, 1, 0]], False),
        ([[0, 0.5, 1]], False),
        ([[0, 1], [1, 0]], False),
        ([[0, 1], [1, 1]], False),
        ([[1, 1, 1]], False),
    ],
    ids=["noisy step", "two inputs", "pulse", "staircase", "both directions", "free response", "constant"],
)
def test_step_test_has_one_step_for_each_input(inputs, expected):
    assert is_step_test([np.reshape(u, (len(u), -1)) for u in inputs]) is expected


def test_outlier_in_step_test_does_not_change_response_to_smaller_step(rng):
    u = np.repeat([0.0, 1.0], [30, 90])
    expected = lfilter([0, 0.2], [1, -0.9], u)
    y = rng.normal(expected, 0.02)
    y[60] += 0.8
    assert pf.Dynamics(order=2).fit(u, y).predict(u / 2) == pytest.approx(expected / 2, abs=0.1)
