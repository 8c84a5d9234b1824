"""Fringes whose phase is nonlinear in x reach the global optimum, and their second solutions are reported."""

import re

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import phifit as pf
from tests.support import list_rival_notes


def compute_reflectance(wavelength, thickness, base_index, dispersion):
    index = base_index + dispersion / wavelength**2
    top, bottom = (1 - index) / (1 + index), (index - 3.9) / (index + 3.9)
    round_trip = np.exp(-4j * np.pi * index * thickness / wavelength)
    return abs((top + bottom * round_trip) / (1 + top * bottom * round_trip)) ** 2


def compute_transmittance(wavelength, thickness, index, extinction):
    complex_index = index + 1j * extinction
    reflection = (1 - complex_index) / (1 + complex_index)
    one_way = np.exp(2j * np.pi * complex_index * thickness / wavelength)
    return abs((1 - reflection**2) * one_way / (1 - (reflection * one_way) ** 2)) ** 2


def fit_simulated_data(formula, x, true_values, **initial_values):
    y = np.random.default_rng(0).normal(formula(x, *true_values), 0.003)
    return pf.Regressor(pf.Function(formula, **initial_values), readout=False).fit(x, y)


def test_search_finds_thickness_of_thick_film():
    constants = {"base_index": pf.Param(1.45, fixed=True), "dispersion": pf.Param(3600, fixed=True)}
    model = fit_simulated_data(compute_reflectance, np.linspace(400, 900, 250), [8200, 1.45, 3600], **constants)
    assert model.params_["thickness"] == pytest.approx(8200, abs=0.5)


def test_search_separates_index_from_thickness():
    true_values = [3.1, 1.6, 0.008]
    model = fit_simulated_data(compute_reflectance, np.linspace(0.4, 0.9, 300), true_values)
    assert list(model.params_.values()) == pytest.approx(true_values, rel=0.01)


def test_search_finds_fringes_of_absorbing_film():
    true_values = [3000, 2.1, 0.004]
    model = fit_simulated_data(compute_transmittance, np.linspace(500, 1000, 200), true_values, index=pf.Param(lower=1))
    assert list(model.params_.values()) == pytest.approx(true_values, rel=0.01)


def test_reciprocal_index_is_rival():
    x = np.linspace(500, 1000, 400)
    y = np.random.default_rng(13).normal(compute_transmittance(x, 3000, 2.1, 0.004), 0.003)
    model = pf.Regressor(pf.Function(compute_transmittance), readout=False).fit(x, y)
    (note,) = list_rival_notes(model)
    rival_index = float(re.search(r"index=([\d.]+)", note)[1])
    assert rival_index * model.params_["index"] == pytest.approx(1, abs=0.01)


def test_exchanged_loss_and_coupling_of_resonator_is_rival():
    def compute_transmission(wavelength, loss, coupling, center, period):
        round_trip = loss * np.exp(2j * np.pi * (wavelength - center) / period)
        return abs((coupling - round_trip) / (1 - coupling * round_trip)) ** 2

    bounded = {name: pf.Param(lower=0, upper=1) for name in ("loss", "coupling")}
    x = np.linspace(1545, 1555, 200)
    model = fit_simulated_data(compute_transmission, x, [0.9, 0.6, 1550.3, 2.3], **bounded)
    (note,) = list_rival_notes(model)
    assert sorted([model.params_["loss"], model.params_["coupling"]]) == pytest.approx([0.6, 0.9], abs=0.01)
    assert f"loss={model.params_['coupling']:.4f}"[:-2] in note


def test_exchanged_factors_of_product_are_no_rival():
    with pytest.warns(ConvergenceWarning, match="cannot determine"):
        model = fit_simulated_data(lambda x, a, b, c: c * np.exp(-a * b * x), np.linspace(0, 5, 40), [1, 1, 1])
    assert not list_rival_notes(model)


def test_index_with_same_optical_thickness_is_rival():
    x = np.linspace(400, 900, 200)
    model = fit_simulated_data(compute_reflectance, x, [1050, 1.46, 0], dispersion=pf.Param(0, fixed=True))
    (note,) = list_rival_notes(model)
    rival_index = float(re.search(r"base_index=(\d\.\d+)", note)[1])
    assert rival_index * model.params_["base_index"] == pytest.approx(3.9, abs=0.01)
