"""The normal equations of a linear fit reveal its targets, so a file holds them only after partial_fit."""

import numpy as np

import phifit as pf
from tests.support import assert_close


def save_and_load(model, directory):
    pf.save(model, directory / "model.phifit")
    return pf.load(directory / "model.phifit")


def test_fit_stores_no_normal_equations_but_still_resumes_in_memory(tmp_path, rng):
    X = rng.normal(size=(60, 3))
    y = rng.normal(X.sum(axis=1))
    model = pf.Regressor(pf.Identity(), l2=0).fit(X[:30], y[:30])
    assert save_and_load(model, tmp_path).model_.ensemble.primary_member.partial_fit_state.normal_equations is None
    expected = np.linalg.lstsq(np.c_[X, np.ones(60)], y)[0][:3]
    assert_close(model.partial_fit(X[30:], y[30:]).coef_, expected)


def test_partial_fit_resumes_exactly_from_a_file(tmp_path, rng):
    X = rng.normal(size=(60, 3))
    y = rng.normal(X.sum(axis=1))
    loaded = save_and_load(pf.Regressor(pf.Identity(), l2=0).partial_fit(X[:30], y[:30]), tmp_path)
    expected = np.linalg.lstsq(np.c_[X, np.ones(60)], y)[0][:3]
    assert_close(loaded.partial_fit(X[30:], y[30:]).coef_, expected)
