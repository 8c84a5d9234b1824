"""The converter from format 1 to format 2."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest

import phifit as pf
from phifit.saving import migration
from phifit.saving.container import read_container
from phifit.saving.migration.document import flatten_entries, link_entries
from phifit.saving.migration.entry import Entry
from phifit.saving.reader import read_entries
from tests.saving.samples import FILES
from tests.support import assert_close


def load_fixture(name):
    return pf.load(FILES / "version-1" / f"{name}.phifit")


def test_converter_imports_no_class_of_the_library():
    sources = [path.read_text() for path in Path(migration.__file__).parent.glob("*.py")]
    imports = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    modules = {node.module for node in imports if node.module.startswith("phifit")}
    outside = {module for module in modules if not module.startswith(migration.__name__)}
    assert outside <= {"phifit.saving.arrays", "phifit.saving.state"}


@pytest.mark.parametrize("path", sorted(FILES.glob("version-1/*.phifit")), ids=lambda path: path.stem)
def test_converted_entries_are_json_and_have_no_stray_attributes(path):
    _, entries_json, tensors = read_container(path)
    entries, _ = migration.convert_version_1(json.loads(entries_json), tensors)
    assert json.loads(json.dumps(entries, allow_nan=False)) == entries
    states = [content for _, content in entries if isinstance(content, dict)]
    names = {name for state in states for name, _ in state.get("user_attributes", ())}
    assert names == ({"notes", "version"} if path.stem == "annotated" else set())


def test_user_attributes_are_migrated():
    model = load_fixture("annotated")
    assert model.notes == {"author": "Ada", "limits": [0, np.inf]}
    assert model.features_.version == 3


def test_sigma_is_converted_to_standardized_units():
    task = load_fixture("annotated").model_.task
    assert_close(task.sigma * task.target_scaling.scale, [5.0])


def test_partial_fit_resumes_from_adam_moments():
    x = np.linspace(0, 4, 30)
    model = load_fixture("streaming").partial_fit(x, np.sin(x))
    assert_close(model.predict(x[::10]), [0.4840039, 0.4005612, 0.3171636], 1e-5)  # the output of release 0.1.0


def test_entry_helpers_leave_the_source_unchanged():
    entry = Entry("old", {"a": 1, "b": 2, "c": 3})
    entry.rename("new", b="a", a="b").drop("c", "absent").add(d=4).add_defaults(d=0, e=5)
    assert (entry.tag, entry.content) == ("new", {"a": 2, "b": 1, "d": 4, "e": 5})
    assert (entry.source_tag, entry.source) == ("old", {"a": 1, "b": 2, "c": 3})


def test_flattening_orders_new_entries_keeps_sharing_and_drops_unreferenced_entries():
    _, shared, root = link_entries([["set", []], ["list", [1]], ["list", [{"ref": 1}]]], {})
    root.content = (Entry("list", [shared, np.eye(2), np.float32(2), -np.inf]), shared)
    entries, tensors = flatten_entries(root)
    (first, matrix, scalar, infinity), second = read_entries(entries, tensors)
    assert first is second
    assert (first, matrix.tolist(), type(scalar), infinity) == ([1], [[1, 0], [0, 1]], np.float32, -np.inf)
    assert "set" not in [tag for tag, _ in entries]
