"""Overwrite protection and the format of output tables."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.cli.table_writer import write_table

FIT = "fit houses.csv --target price --drop id --model additive"
PREDICT = "predict m.phifit houses.csv"


@pytest.fixture
def model_file(phifit, houses):
    pf.save(pf.Regressor(pf.Polynomial(1)).fit(houses[["area"]], houses["price"]), "m.phifit")


@pytest.mark.parametrize(
    "command",
    [
        f"{FIT} -o notes",
        f"{PREDICT} -o out.csv",
        f"{PREDICT} -o out.parquet",
        "export m.phifit -o model.py",
        "forecast sales.csv --horizon 1 -o out.csv",
    ],
)
def test_only_an_unmodified_output_is_replaced_without_force(phifit, model_file, sales, command):
    path = Path(command.split()[-1])
    path.write_text("user data")
    assert "--force" in phifit(command).error_line
    assert path.read_text() == "user data"
    assert phifit(f"{command} --force").status == 0
    assert phifit(command).status == 0
    path.write_bytes(edited := path.read_bytes() + b"edit")
    assert "--force" in phifit(command).error_line
    assert path.read_bytes() == edited


def test_report_is_protected_and_can_be_rewritten(phifit, sales):
    command = "forecast sales.csv --horizon 1 -o out.csv --report index.html"
    Path("index.html").write_text("user data")
    assert "index.html" in phifit(command).error_line
    assert not Path("out.csv").exists()
    assert phifit(f"{command} --force").status == 0
    assert "No such file" in phifit(command.replace("sales", "absent")).error_line  # The outputs are checked first.


def test_companion_file_of_an_export_is_protected(phifit, model_file, monkeypatch):
    files = {Path("m.onnx"): b"step", Path("m.initial.onnx"): b"state"}
    monkeypatch.setattr("phifit.exporting.file.render_files", lambda *_, **__: files)
    Path("m.initial.onnx").write_text("user data")
    assert "m.initial.onnx" in phifit("export m.phifit -o m.onnx").error_line
    assert not Path("m.onnx").exists()


def test_force_never_replaces_an_input(phifit, model_file, monkeypatch):
    content = Path("houses.csv").read_bytes()
    Path("link.csv").hardlink_to("houses.csv")
    assert "is also an input" in phifit(f"{PREDICT} -o link.csv --force").error_line
    with open("houses.csv") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "is also an input" in phifit("predict m.phifit - -o houses.csv --force").error_line
    assert Path("houses.csv").read_bytes() == content


def test_unwritable_state_directory_only_warns(phifit, model_file, monkeypatch):
    monkeypatch.setattr("phifit.cli.outputs.user_state_path", lambda *_, **__: Path("houses.csv"))
    result = phifit(f"{PREDICT} -o out.csv")
    assert result.status == 0 and "will need --force" in result.err


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize("label", ["plain", 'a,"b"\n\tc'])
def test_written_table_round_trips(phifit, name, delimiter, label):
    columns = {label: np.array([label, None], object), "value": np.array([0.1 + 0.2, np.nan])}
    write_table(columns, Path(name))
    actual = pd.read_csv(name, sep=delimiter)
    pd.testing.assert_frame_equal(actual, pd.DataFrame(columns), check_exact=True)
    assert ('"' in Path(name).read_text()) == (label != "plain")
