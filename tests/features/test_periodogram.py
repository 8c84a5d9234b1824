import numpy as np
import pytest

import phifit as pf


@pytest.mark.parametrize("initial_period", [0.05, 0.5, 2.7, 500.0])
@pytest.mark.parametrize("is_regular", [False, True])
def test_period_and_standard_error_are_recovered_from_distant_initial_value(initial_period, is_regular, rng):
    x = np.linspace(0, 60, 300) if is_regular else rng.uniform(0, 60, 300)
    y = rng.normal(np.sin(2 * np.pi * x / 3 + 1), 0.3)
    model = pf.Regressor(pf.Fourier(initial_period, trainable=True)).fit(x, y)
    cramer_rao_bound = 3**2 / (2 * np.pi) * 0.3 * np.sqrt(2 / 300) / x.std()
    assert model.stderr_["period"] == pytest.approx(cramer_rao_bound, 0.2)
    assert model.params_["period"] == pytest.approx(3, abs=4 * cramer_rao_bound)
    assert f"± {model.stderr_['period']:.3g}" in model.summary()


@pytest.mark.parametrize("initial_periods", [(7.0, 365.0), (9.0, 200.0)])
def test_each_term_recovers_distinct_period_despite_trend(initial_periods, rng):
    x = np.arange(1500.0)
    y = rng.normal(0.01 * x + np.sin(2 * np.pi * x / 7) + 4 * np.sin(2 * np.pi * x / 365), 0.3)
    terms = [pf.Fourier(period, trainable=True) for period in initial_periods]
    model = pf.Regressor(pf.Concat(pf.Polynomial(1), *terms)).fit(x, y)
    assert sorted([model.params_["period"], model.params_["period2"]]) == pytest.approx([7, 365], 0.003)


def test_fundamental_period_of_sawtooth_is_recovered(rng):
    x = rng.uniform(0, 100, 500)
    model = pf.Regressor(pf.Fourier(40, order=4, trainable=True)).fit(x, rng.normal(x % 6, 0.3))
    assert model.params_["period"] == pytest.approx(6, 0.003)
