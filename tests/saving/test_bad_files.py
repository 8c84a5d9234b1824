"""Corrupt, foreign and inconsistent files raise errors that name the cause."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import phifit as pf
from phifit.engine import program
from phifit.saving import container
from phifit.saving.container import encode_container, read_container
from tests.saving.samples import build_table, fit_sample


@pytest.fixture
def path(tmp_path):
    pf.save(fit_sample("network")[0], tmp_path / "model.phifit")
    return tmp_path / "model.phifit"


def load_edited(path, edit):
    """Load the model after `edit(entries, tensors)`, with a valid checksum."""
    _, entries_json, tensors = read_container(path)
    entries = json.loads(entries_json)
    edit(entries, tensors)
    path.with_suffix(".edited").write_bytes(encode_container(entries, tensors))
    return pf.load(path.with_suffix(".edited"))


def find_content(entries, tag, op=None):
    return next(content for name, content in entries if name == tag and (op is None or content["op"] == op))


def test_truncated_or_corrupt_file_raises(path, rng):
    original = path.read_bytes()
    flipped = (
        original[:i] + bytes([original[i] ^ 4]) + original[i + 1 :] for i in rng.integers(200, len(original), 40)
    )
    for content in (*(original[:length] for length in (0, 5, 8, 1000, len(original) - 1)), original + b"\n", *flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.phifit.*(corrupt|not a phifit model)"):
            pf.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"x,y\n1,2\n3,4\n", "not a phifit model file"),
        (pickle.dumps([1, 2, 3]), "not a phifit model file"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "not a phifit model file"),
        (safetensors.numpy.save({"weight": np.ones(3)}), "safetensors file, but not a phifit model"),
        (safetensors.numpy.save({}, {"format": "phifit model", "version": "99", "release": "7.0"}), "99.*7.0.*Upgrade"),
    ],
    ids=["table", "pickle", "huge header", "other weights", "newer"],
)
def test_foreign_or_newer_file_raises(content, cause, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        pf.load(path)


def test_missing_or_oversized_file_raises(path, monkeypatch):
    for missing_path in (path.parent, path.with_name("other")):
        with pytest.raises(FileNotFoundError, match="There is no model file"):
            pf.load(missing_path)
    monkeypatch.setattr(container, "MAX_FILE_SIZE", 1000)
    for action in (lambda: pf.load(path), lambda: pf.save(fit_sample("network")[0], path)):
        with pytest.raises(ValueError, match="limit of a model file is 1,000"):
            action()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda e, _: e.append(["os.system", {"command": "true"}]), "'os.system' is unknown to this release"),
        (lambda e, _: e.append(["list", []]), "it holds a list"),
        (lambda e, _: find_content(e, "Classifier").update(predict=1), r"unknown keys \['predict'\]"),
        (lambda e, _: find_content(e, "Classifier").pop("loss"), r"missing keys \['loss'\]"),
        (
            lambda e, _: find_content(e, "Classifier").update(user_attributes=[["predict", 1]]),
            "'predict'.*override methods",
        ),
        (lambda e, _: find_content(e, "fit.Network").update(theta={"ref": len(e)}), "out of range"),
        (lambda e, _: find_content(e, "node", "tanh").update(op="python_callback"), "python_callback.*is inconsistent"),
        (lambda e, _: find_content(e, "node", "matmul").update(shape=[9]), "matmul.*is inconsistent"),
        (lambda e, _: find_content(e, "node", "input").update(shape=[1 << 40]), "input.*is inconsistent"),
        (lambda e, _: find_content(e, "node", "parameter").update(offset=-1), "parameter.*is inconsistent"),
        (
            lambda e, _: e[find_content(e, "parameter.Block")["node"]["ref"]][1].update(offset=10**6),
            "does not start at offset",
        ),
        (lambda _, t: t.update({k: v + 100 for k, v in t.items() if v.dtype == np.int8}), "take.*is inconsistent"),
    ],
)
def test_invalid_entry_raises(edit, cause, path):
    with pytest.raises(ValueError, match=f"does not describe a valid model: .*{cause}"):
        load_edited(path, edit)


def test_schema_narrower_than_graph_raises_before_out_of_bounds_read(path):
    def truncate_columns(entries, _):
        for tag, content in entries:
            if tag == "data.Schema":
                content.update(shape=[1], columns=content["columns"][:1])

    model = load_edited(path, truncate_columns)
    model.model_.predictor._executor = "native"
    with pytest.raises(ValueError, match="reads 5 numbers of each row of 'X', which has 1"):
        model.predict(build_table())


def test_out_of_range_tree_column_raises_before_native_execution(tmp_path, monkeypatch):
    def shift_column_indices(entries, tensors):
        parameters = dict(entries[find_content(entries, "feature.Trees")["parameters"]["ref"]][1])
        name = entries[entries[parameters["columns"]["ref"]][1]["value"]["ref"]][1][0]
        tensors[name] = tensors[name] - 3

    monkeypatch.setattr(program, "_MAX_NUMPY_COST", -1)
    X = build_table()
    pf.save(fit_sample("trees")[0], tmp_path / "trees")
    with pytest.raises(ValueError, match=r"take.*is inconsistent"):
        load_edited(tmp_path / "trees", shift_column_indices).components(X)


def test_edited_file_cannot_inject_code_into_export(path):
    model = pf.load(path)
    injected_name = pf.Param(0.0)
    injected_name.constructor_call = "print('code')"
    model.model_.schema.columns = tuple(replace(column, name=injected_name) for column in model.model_.schema.columns)
    pf.save(model, path)
    with pytest.raises(ValueError, match="malformed"):
        pf.export(pf.load(path), path.with_suffix(".py"))


def test_save_raises_for_oversized_header(tmp_path):
    model = pf.Regressor(pf.Identity()).fit([[0], [1], [2]], [1, 3, 4])
    model.notes = "x" * 100_000_000
    with pytest.raises(ValueError, match=r"take 100,0\d\d,\d+ bytes.*header is 100 MB"):
        pf.save(model, tmp_path / "model.phifit")
    assert not list(tmp_path.iterdir())
