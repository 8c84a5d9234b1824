"""A fitted model's `features_` stay equal to the graph that predicts."""

import copy
import pickle

import numpy as np
import pytest

import phifit as pf
from tests.support import assert_close

SETTINGS = {"power": 2}
x = np.linspace(0.5, 3, 30)


def compute_power(x, a):
    return a * x ** SETTINGS["power"]


@pytest.fixture
def model():
    return pf.Regressor(pf.Function(compute_power, a=1), readout=False).fit(x, 3 * x**2)


def test_global_changed_after_fit_has_no_effect(model, monkeypatch, tmp_path):
    monkeypatch.setitem(SETTINGS, "power", 1)
    pf.save(model, tmp_path / "model.phifit")
    for variant in (model, pickle.loads(pickle.dumps(model)), pf.load(tmp_path / "model.phifit")):
        for actual in (variant.predict(x), variant.components(x).to_numpy()[:, 0], variant.features_(x)[:, 0]):
            assert_close(actual, 3 * x**2, 1e-8)
        assert "y = 3*x^2" in variant.summary()
    assert pf.Regressor(model.features_, readout=False).fit(x, 5 * x).params_["a"] == pytest.approx(5)


def test_set_theta_is_rejected_except_on_a_copy(model):
    for features in (model.features_, copy.deepcopy(model).features_, model.features_ >> pf.Tanh()):
        with pytest.raises(ValueError, match="belongs to a fitted model"):
            features.set_theta([1.0])
    for features in (copy.deepcopy(model.features_), model.features_.build(x)):
        assert_close(features.set_theta([1.0])(x)[:, 0], x**2)
    assert model.features_.theta == pytest.approx([3])
