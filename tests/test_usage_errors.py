"""Common usage errors, and their messages."""

import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import phifit as pf

x = np.linspace(0, 4, 40)
frame = pd.DataFrame({"b": x, "c": x**2, "a": np.cos(x)})


def fit_line(X=x, y=x, **fit_arguments):
    return pf.Regressor(pf.Identity()).fit(X, y, **fit_arguments)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: pf.Fourier(timedelta(7)), "in days for dates"),
        (lambda: pf.Regressor([16, 16]).fit(x, x), r"Write MLP\(\[16, 16\]\)"),
        (lambda: pf.Dense(4) >> pf.Tanh, ">> got the class Tanh"),
        (lambda: pf.Columns("A")(frame), r"nearest are \['a'"),
        (lambda: fit_line(y=x * 1j), "^Complex data not supported: give the real and imaginary parts of y"),
        (lambda: fit_line(sigma=np.eye(40)), "cannot be a covariance matrix"),
    ],
)
def test_error_names_the_remedy(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()


def test_transposed_input_warns():
    with pytest.warns(UserWarning, match="transpose"):
        fit_line(x[None], x[None])


def test_formula_with_redundant_readout_warns():
    with pytest.warns(UserWarning, match="readout=False"):
        pf.Regressor(pf.Function(lambda x, a, k: a * np.exp(-k * x), a=1, k=2)).fit(x, 5 * np.exp(-x))


def test_predict_accepts_one_row_as_a_dictionary():
    model = fit_line(frame)
    assert model.predict(frame.iloc[3].to_dict()) == model.predict(frame[3:4])


@pytest.mark.parametrize(
    ("module", "extra", "use_extra"),
    [
        ("onnx", "onnx", lambda directory: pf.export(fit_line(), directory / "m.onnx")),
        ("matplotlib.pyplot", "plot", lambda _: pf.plot.history(fit_line())),
        ("holidays", "holidays", lambda _: pf.Forecaster(holidays="US").fit(pd.date_range("2024", periods=40), x)),
    ],
)
def test_import_error_names_the_missing_extra(module, extra, use_extra, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"phifit's '{extra}' extra: pip install"):
        use_extra(tmp_path)
