"""Exports under older runtimes, compilers and interpreters than those that run the tests."""

import ast
import subprocess

import numpy as np
import onnx
import pandas as pd
import pytest

import phifit as pf
from tests.exporting.runners import STRICT_C_FLAGS, SUFFIXES, run_export
from tests.exporting.test_export import run_export_on_frame
from tests.saving.samples import fit_sample
from tests.support import assert_close


def test_onnx_has_no_cosine_operator(tmp_path):
    x = np.linspace(0, 1e6, 50)[:, None]
    model = pf.Regressor(pf.Fourier(7.0)).fit(x, np.cos(2 * np.pi * x[:, 0] / 7))
    pf.export(model, path := tmp_path / "model.onnx")
    assert "Cos" not in {node.op_type for node in onnx.load(path).graph.node}
    assert_close(run_export(path, x, ()), model.predict(x))


def test_c_compiles_where_nan_is_not_a_constant(tmp_path, dtype):
    x = np.linspace(1, 2, 20)[:, None]
    formula = pf.Function(lambda x, a: a * np.where(x > 0, x, np.nan), a=1)
    pf.export(pf.Regressor(formula, readout=False).fit(x, 2 * x[:, 0]), path := tmp_path / "model.c", dtype=dtype)
    (tmp_path / "sdk.h").write_text("#include <math.h>\n#undef NAN\nextern float sdk_nan;\n#define NAN sdk_nan\n")
    subprocess.run(["cc", *STRICT_C_FLAGS, "-fsyntax-only", "-include", tmp_path / "sdk.h", path], check=True)
    np.testing.assert_allclose(run_export(path, np.array([[3.0], [-1.0]]), ()), [6, np.nan], 1e-6)


@pytest.mark.parametrize("name", ["bases", "dynamics"])
def test_python_export_parses_as_python_3_10(name, tmp_path):
    pf.export(fit_sample(name)[0], path := tmp_path / "model.py")
    tree = ast.parse(path.read_text(), feature_version=(3, 10))
    assert tree.body[1].module == "__future__"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_whitespace_around_labels_is_ignored(suffix, tmp_path):
    prices = {"Perth": 80, "Ayr": 0, "St Andrews": 30, "St\tAndrews": 50, "": 10}
    X = pd.DataFrame({"town": list(prices) * 4})
    model = pf.Regressor(pf.Identity(), l2=1e-9).fit(X, X["town"].map(prices))
    pf.export(model, path := tmp_path / f"model{suffix}")
    for labels in (
        [" Perth", "Perth  ", "\t Perth\xa0\r\n", " St Andrews ", " St\tAndrews ", "\u3000Ayr"],
        [" ", "\n", ""],
    ):
        expected = [prices[label.strip()] for label in labels]
        np.testing.assert_allclose(run_export_on_frame(path, pd.DataFrame({"town": labels}), ()), expected, atol=1e-4)
