"""A small formula gets the same result from the batched solver as from the general one."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

import phifit as pf
from phifit.engine import reduction
from phifit.solvers.batch import lm as batch_lm

x = np.linspace(0, 4, 40)


def evaluate_decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def create_model(k=1.0, **options):
    return pf.Regressor(pf.Function(evaluate_decay, a=1, k=k, c=1), readout=False, **options)


@pytest.mark.parametrize("k", [1.0, pf.Param(1, upper=1.2)], ids=["free", "at a bound"])
@pytest.mark.parametrize("argument", ["sample_weight", "frequency_weight", "sigma"])
def test_result_equals_that_of_the_general_solver(argument, k, rng):
    y = rng.normal(evaluate_decay(x, 5, 1.5, 2), 0.3)
    arguments = {argument: rng.integers(argument == "sigma", 4, len(x))}
    batched, general = (create_model(k, max_iter=limit).fit(x, y, **arguments) for limit in (None, 1000))
    assert (len(batched.report_.history), len(general.report_.history)) == (1, general.n_iter_)
    assert batched.n_iter_ > 2
    assert batched.report_.history[-1] == pytest.approx(general.report_.history[-1])
    assert batched.params_ == pytest.approx(general.params_, rel=1e-6)
    assert np.allclose(batched.covariance_, general.covariance_, rtol=1e-5, atol=0)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_many_rows_reuse_one_program_and_give_the_errors_of_curve_fit(is_weighted, rng, monkeypatch):
    long_x = np.linspace(0, 4, 3000)
    sigma = 0.1 + is_weighted * long_x
    arguments = {"sample_weight": sigma**-2} if is_weighted else {}
    create_model().fit(long_x, rng.normal(evaluate_decay(long_x, 7, 1.1, -3), sigma), **arguments)
    y = rng.normal(evaluate_decay(long_x, 5, 1.5, 2), sigma)
    monkeypatch.setattr(reduction, "compile_program", lambda *_: pytest.fail("a graph was compiled again"))
    model = create_model().fit(long_x, y, **arguments)
    expected_values, expected_covariance = curve_fit(evaluate_decay, long_x, y, [5, 1.5, 2], sigma)
    assert np.allclose(list(model.params_.values()), expected_values, rtol=1e-5, atol=0)
    assert np.allclose(model.covariance_, expected_covariance, rtol=1e-4, atol=0)
    assert np.allclose(list(model.stderr_.values()), np.sqrt(expected_covariance.diagonal()), rtol=1e-4, atol=0)


def test_other_data_reuse_the_compiled_program():
    create_model().fit(x, evaluate_decay(x, 5, 1.5, 2))
    miss_count = batch_lm._get_program_pool.cache_info().misses
    create_model().fit(2 * x, evaluate_decay(x, 7, 1.1, -3))
    assert batch_lm._get_program_pool.cache_info().misses == miss_count
