"""The declarations in saving/states agree with the classes, so that no attribute is lost or stored by accident."""

import ast
import dataclasses
import inspect
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, cached_property

import pytest

import phifit as pf
from phifit.graph.node import PRIMITIVES
from phifit.saving.state import State, map_keys
from phifit.saving.states import STATES_BY_CLASS, STATES_BY_TAG
from phifit.saving.states.graph import PRIMITIVE_NAMES
from phifit.saving.writer import write_entries
from tests.saving.samples import FILES, SAMPLES, fit_sample

ADVICE = 'See "Changing what is stored" in docs/model-file.md.'
CLASS_STATES = [state for state in STATES_BY_TAG.values() if not issubclass(state.cls, Enum)]
ENUM_STATES = [state for state in STATES_BY_TAG.values() if issubclass(state.cls, Enum)]


@cache
def collect_instance_attributes():
    """Return, by tag, the attribute names of all objects in the samples and fixtures that have no user attributes."""
    attributes = defaultdict(set)
    get_values = State.get_values

    def record_attributes(state, instance):
        attributes[state.tag] |= getattr(instance, "__dict__", {}).keys()
        return get_values(state, instance)

    models = [fit_sample(name)[0] for name in SAMPLES if name != "annotated"]
    models += [pf.load(path) for path in FILES.glob("*/*.phifit") if path.stem != "annotated"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(State, "get_values", record_attributes)
        for model in models:
            write_entries(model)
    return dict(attributes)


@cache
def find_assigned_attributes(cls):
    """Return the dataclass fields of `cls`, and the attributes that its own source assigns on `self`."""
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls)}
    if not cls.__module__.startswith("phifit"):
        return set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    targets = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {target.attr for target in targets if ast.unparse(target.value) == "self"} - {"__dict__"}


def compare_attributes(state, instance_attributes):
    """Return the attributes that `state` does not declare, and the declared ones that do not exist."""
    existing = instance_attributes.union(*map(find_assigned_attributes, state.cls.__mro__))
    properties = {name for name in existing if isinstance(getattr(state.cls, name, None), property | cached_property)}
    declared = {*state.keys.values(), *state.derived}
    return existing - declared - properties, {name for name in declared - existing if not hasattr(state.cls, name)}


@pytest.mark.parametrize("state", CLASS_STATES, ids=lambda state: state.tag)
def test_declaration_matches_attributes(state):
    attributes = collect_instance_attributes()
    undeclared, nonexistent = compare_attributes(state, attributes.get(state.tag, set()))
    assert not undeclared, f"{undeclared} are neither stored nor derived. {ADVICE}"
    # An optional attribute that is set from outside the class need only occur on one class that shares its key.
    optional = {state.keys[key] for key in state.optional} & set().union(*attributes.values())
    assert not nonexistent - optional, f"{nonexistent} do not exist. {ADVICE}"


def test_comparison_detects_undeclared_and_nonexistent_attributes():
    @dataclass
    class Point:
        x: float
        y: float

    state = State("Point", Point, map_keys("x"), derived=("y",))
    assert compare_attributes(state, set()) == (set(), set())
    assert compare_attributes(state, {"label"}) == ({"label"}, set())
    assert compare_attributes(replace(state, keys=map_keys(x="z")), set()) == ({"x"}, {"z"})


@pytest.mark.parametrize("state", ENUM_STATES, ids=lambda state: state.tag)
def test_every_enum_member_round_trips(state):
    assert [state.build_instance(state.get_values(member)) for member in state.cls] == list(state.cls)


def test_keys_are_not_private_names():
    keys = {key for state in STATES_BY_TAG.values() for key in state.keys}
    assert not {key for key in keys if key != key.strip("_")}


def test_every_tag_occurs_in_a_sample_or_a_released_file():
    assert collect_instance_attributes().keys() == STATES_BY_TAG.keys(), ADVICE


def test_every_public_class_has_a_state():
    classes = {getattr(pf, name) for name in pf.__all__ if isinstance(getattr(pf, name), type)}
    assert classes - STATES_BY_CLASS.keys() == {pf.FeatureFunction}, ADVICE


def test_every_primitive_has_one_stored_name():
    assert sorted(PRIMITIVE_NAMES.values()) == sorted(PRIMITIVES), ADVICE
