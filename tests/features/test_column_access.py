import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import phifit as pf

FRAME = pd.DataFrame({"dose": np.linspace(1, 2, 30) ** 3, "time": np.cos(np.arange(30)) + 1})
TARGET = 3 * FRAME["dose"] * np.exp(-0.5 * FRAME["time"])


def compute_decay(x, gain, rate):
    return gain * x["dose"] * np.exp(-rate * x["time"])


def compute_untraceable_decay(x, gain, rate):
    assert x["dose"].shape == (len(x), 1)
    assert isinstance(x.max(), float)
    return compute_decay(x, float(gain), rate)


def fit_formula(formula, X):
    return pf.Regressor(pf.Function(formula, gain=1, rate=1), readout=False).fit(X, TARGET)


@pytest.mark.filterwarnings("ignore:.*cannot be traced")
@pytest.mark.parametrize("formula", [compute_decay, compute_untraceable_decay])
def test_columns_are_selected_by_name(formula):
    model = fit_formula(formula, FRAME[["time", "dose"]])
    np.testing.assert_allclose(model.features_.theta, [3, 0.5], rtol=1e-6)
    np.testing.assert_allclose(model.predict(FRAME), TARGET, rtol=1e-6)


def test_list_of_names_selects_columns_in_order():
    np.testing.assert_array_equal(pf.Function(lambda x: x[["time", "dose"]])(FRAME), FRAME[["time", "dose"]])


def test_loaded_formula_is_refitted_on_reordered_columns(tmp_path):
    pf.save(fit_formula(compute_decay, FRAME), tmp_path / "model.phifit")
    loaded = pf.load(tmp_path / "model.phifit")
    np.testing.assert_allclose(loaded.features_(FRAME)[:, 0], TARGET, rtol=1e-6)
    refitted = clone(loaded).fit(FRAME[["time", "dose"]], TARGET)
    np.testing.assert_allclose(refitted.features_.theta, [3, 0.5], rtol=1e-6)


def test_unknown_name_lists_the_nearest_columns():
    with pytest.raises(ValueError, match=r"no column 'dose'. The nearest names are \['Dose', 'time'\]"):
        fit_formula(compute_decay, FRAME.rename(columns={"dose": "Dose"}))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, gain, rate: gain * x.dose**rate, r"uses \.dose, .* Write x\['dose'\]"),
        (lambda x, gain, rate: gain * x["dose"].values ** rate, r"uses \.values, .* Use NumPy instead of pandas"),
    ],
)
def test_pandas_attribute_is_rejected_with_advice(formula, message):
    with pytest.raises(ValueError, match=message):
        fit_formula(formula, FRAME)


def test_name_requires_a_data_frame():
    with pytest.raises(ValueError, match=r"x\['dose'\] needs column names"):
        fit_formula(compute_decay, FRAME.to_numpy())


def test_label_column_is_rejected_with_its_cause():
    with pytest.raises(ValueError, match=r"x\['dose'\], which holds labels.*Param\(by='dose'\)"):
        fit_formula(compute_decay, FRAME.assign(dose=["low", "high"] * 15))


def test_missing_values_are_rejected_only_in_a_column_that_is_read(tmp_path):
    incomplete = np.r_[np.nan, np.nan, np.arange(28.0)]
    frame = FRAME.assign(age=incomplete)[["age", "dose", "time"]]
    pf.save(fit_formula(compute_decay, frame), tmp_path / "model.phifit")
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").predict(frame), TARGET, rtol=1e-6)
    with pytest.raises(ValueError, match=r"missing values .* of column 'time'"):
        fit_formula(compute_decay, FRAME.assign(time=incomplete))


def test_reading_a_group_column_names_the_cause():
    formula = pf.Function(lambda x, gain: gain * x["dose"] * x["batch"], gain=pf.Param(1, by="batch"))
    with pytest.raises(ValueError, match=r"x\['batch'\] is not available, since a parameter's `by` names"):
        pf.Regressor(formula, readout=False).fit(FRAME.assign(batch=np.arange(30) // 10), TARGET)
