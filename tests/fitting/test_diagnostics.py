"""Fit diagnostics are reported for misleading results, and only for those."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

import phifit as pf

pytestmark = pytest.mark.filterwarnings("error")
x = np.linspace(0, 10, 200)


def create_model(formula, loss="squared", **initial_values):
    return pf.Regressor(pf.Function(formula, **initial_values), readout=False, loss=loss)


def compute_peak(x, height, center, offset):
    return height * np.exp(-((x - center) ** 2)) + offset


def create_line_model():
    return create_model(lambda x, a, b: a + b * x[:, 0], a=0, b=1)


def draw_correlated_noise(rng, row_count):
    return lfilter([1], [1, -0.9], rng.normal(size=row_count))


@pytest.mark.parametrize("loss", ["squared", "huber", "poisson"])
def test_peak_outside_data_warns_with_initial_values(loss, rng):
    y = rng.poisson(compute_peak(x, 60, 5, 20))
    model = create_model(compute_peak, loss, height=1, center=500, offset=10).set_params(solver="lm")
    with pytest.warns(ConvergenceWarning, match=r"constant.*initial values \(height=1, center=500, offset=10\)"):
        model.fit(x, y)
    assert "no better than a constant" in model.summary()
    assert (
        model.set_params(features=pf.Function(compute_peak, height=9, center=4, offset=9)).fit(x, y).report_.notes == []
    )


@pytest.mark.parametrize("frequency", [1, 2, 12])
def test_wrong_frequency_warns_with_initial_values(frequency, rng):
    model = create_model(lambda x, a, w: a * np.sin(w * x), a=1, w=frequency).set_params(solver="lm")
    with pytest.warns(ConvergenceWarning, match=rf"initial values \(a=1, w={frequency}\)"):
        model.fit(x, rng.normal(np.sin(5 * x), 0.1))


def test_linear_formula_gets_no_local_minimum_warning(rng):
    assert create_line_model().fit(x, rng.normal(size=len(x))).report_.notes == []


def test_robust_fit_with_outliers_is_not_reported_as_constant(rng):
    y = rng.normal(compute_peak(x, 5, 5, 0), 0.1) + 1e4 * (np.arange(len(x)) % 40 == 0)
    assert create_model(compute_peak, "huber", height=4, center=4.8, offset=0).fit(x, y).report_.notes == []


@pytest.mark.parametrize("row_count", [400, 20_000])
@pytest.mark.parametrize("model", [create_line_model(), pf.Regressor(pf.Polynomial(1))], ids=["formula", "basis"])
def test_correlated_noise_is_reported(model, row_count, rng):
    t = np.linspace(0, 10, row_count)
    with pytest.warns(ConvergenceWarning, match=r"lag-1 autocorrelation of 0\.(8[5-9]|9[0-2]) in row order"):
        model.fit(t, t + draw_correlated_noise(rng, row_count))
    assert "lag-1 autocorrelation" in model.summary()


def test_autocorrelation_is_detected_along_shuffled_dates(rng):
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=300), "u": rng.normal(size=300)})
    y = frame["u"] + draw_correlated_noise(rng, 300)
    order = rng.permutation(300)
    with pytest.warns(ConvergenceWarning, match="along column 'day'"):
        pf.Regressor(pf.Identity()).fit(frame.iloc[order], y[order])


@pytest.mark.parametrize("order", ["by x", "by y", "by y within halves", "duplicated"])
def test_independent_noise_is_not_reported(order, rng):
    for _ in range(10):
        y = rng.normal(0.2 * x)
        indexes = {
            "by x": np.arange(len(x)),
            "by y": np.argsort(-y),
            "by y within halves": np.lexsort([y, x > 5]),
            "duplicated": np.arange(len(x)).repeat(5),
        }[order]
        notes = create_line_model().fit(x[indexes], y[indexes]).report_.notes
        assert [note[:30] for note in notes] == ["The average row occurs 5 times"] * (order == "duplicated")


def test_summary_reports_heteroscedasticity(rng):
    y = rng.normal(1 + x, 0.1 * (1 + x))
    assert "varies with the prediction" in create_line_model().fit(x, y).summary()
    assert create_line_model().fit(x, y, sigma=0.1 * (1 + x)).report_.notes == []


def test_noiseless_approximation_error_is_not_reported():
    assert pf.Regressor(pf.Polynomial(3)).fit(x, np.sin(x)).report_.notes == []


def test_formula_with_only_default_arguments_warns_that_nothing_was_fitted():
    def compute_decay(x, amplitude=1.0, rate=2):
        return amplitude * np.exp(-rate * x)

    y = compute_decay(x, 5.0, 0.5)
    with pytest.warns(ConvergenceWarning, match=r"Nothing was fitted.*Function\(fn, amplitude=1.0, rate=2\)"):
        create_model(compute_decay).fit(x, y)
    assert create_model(compute_decay, rate=2).fit(x, y / 5).params_ == pytest.approx({"rate": 0.5})
