"""Serialization of a model as a list of entries, each of which refers only to earlier ones."""

import copy
import hashlib
import math
from collections.abc import Iterable, Mapping, Set
from datetime import date, timedelta
from typing import Any

import numpy as np

from phifit.features.base import FeatureFunction
from phifit.features.seeding import create_generator
from phifit.graph.callback import PYTHON_CALLBACK
from phifit.graph.node import Array, Node
from phifit.graph.traversal import sort_topologically
from phifit.saving.arrays import pack_array
from phifit.saving.recorded import untraceable
from phifit.saving.state import USER_ATTRIBUTES, State
from phifit.saving.states import STATES_BY_CLASS
from phifit.saving.states.graph import NODE_ATTRIBUTES, PRIMITIVE_NAMES
from phifit.saving.user_code import UserCodeReplacer

type JsonEntry = tuple[str, Any]

_STORED_PRIMITIVE_NAMES = {name: stored for stored, name in PRIMITIVE_NAMES.items()}
_STORED_NODE_KEYS = {name: stored for stored, name in NODE_ATTRIBUTES.items()}


def write_entries(model: Any) -> tuple[list[JsonEntry], dict[str, Array]]:
    """Return the entries of `model`, which is the last of them, and their tensors by name."""
    writer = _EntryWriter()
    writer.encode_value(model)
    return writer.entries, writer.tensors


class _EntryWriter:
    """Stores each object once, so that shared parameters are still shared after loading."""

    def __init__(self) -> None:
        self.entries: list[JsonEntry] = []
        self.tensors: dict[str, Array] = {}
        self._indices_by_id: dict[int, int] = {}
        self._written: list[object] = []  # keeps the objects alive, so that their ids are not reused
        self._written_nodes: set[Node] = set()
        self._tensor_names: dict[tuple[object, ...], str] = {}
        self._replacer = UserCodeReplacer()
        self._location = "model"  # the attribute being written, for error messages

    def encode_value(self, value: Any) -> Any:
        """Return `value` as JSON: a scalar as itself, a tuple as a list, and anything else as a reference."""
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is tuple:
            return self._encode_values(value)
        # Topological order avoids recursion on deep graphs.
        for item in sort_topologically([value], self._written_nodes) if isinstance(value, Node) else [value]:
            if id(item) not in self._indices_by_id:
                entry = self._encode_object(item)
                self._indices_by_id[id(item)] = len(self.entries)
                self._written.append(item)
                self.entries.append(entry)
        return {"ref": self._indices_by_id[id(value)]}

    def _encode_values(self, values: Iterable[Any]) -> list[Any]:
        return [self.encode_value(value) for value in values]

    def _encode_object(self, item: Any) -> JsonEntry:
        if isinstance(item, FeatureFunction):
            item = self._replacer.replace_code(item)
        if state := STATES_BY_CLASS.get(type(item)):
            return state.tag, self._encode_state(state, item)
        match item:
            case Node():
                return "node", self._encode_node(item)
            case np.ndarray():
                return self._encode_array(item)
            case np.generic():
                return "scalar", self.encode_value(np.asarray(item))
            case float():
                return "float", repr(item)
            case list() | range():
                return "list", self._encode_values(item)
            case Set():
                return "set", self._encode_values(item)
            case Mapping():
                return "dict", self._encode_values(item.items())
            case slice():
                return "slice", self._encode_values([item.start, item.stop, item.step])
            case date():
                return "date" if type(item) is date else "datetime", item.isoformat()
            case timedelta():
                return "timedelta", [item.days, item.seconds, item.microseconds]
            case np.random.Generator() | np.random.RandomState():
                return "generator", _encode_generator(item)
            case np.dtype() | type() if item in (float, np.float32, np.float64):
                return "dtype", np.dtype(item).name
        if type(item) is object:
            return "sentinel", None
        if hasattr(item, "__array__"):  # a Series or an Index
            return self._encode_array(np.asarray(item))
        raise TypeError(
            f"The model cannot be saved: {self._location} has the unsupported type {type(item).__name__}. "
            "Remove it, or convert it to numbers, strings, dates, arrays, lists, tuples, sets and dicts."
        )

    def _encode_state(self, state: State, instance: Any) -> dict[str, Any]:
        def encode_attribute(name: str, value: Any) -> Any:
            self._location = f"{state.cls.__name__}.{name}"
            return self.encode_value(value)

        outer_location = self._location
        content = {}
        for key, value in state.get_values(instance).items():
            if key == USER_ATTRIBUTES:
                content[key] = [[name, encode_attribute(name, attribute)] for name, attribute in value]
            else:
                content[key] = encode_attribute(key, value)
        self._location = outer_location
        return content

    def _encode_node(self, node: Node) -> dict[str, Any]:
        if node.op is PYTHON_CALLBACK:
            raise untraceable(node.attrs["reason"])
        self._written_nodes.add(node)
        return {
            "op": _STORED_PRIMITIVE_NAMES[node.op.name],
            "inputs": [{"ref": self._indices_by_id[id(source)]} for source in node.inputs],
            "shape": [int(length) for length in node.shape],
            "is_per_row": node.is_per_row,
            **{_STORED_NODE_KEYS[name]: self.encode_value(value) for name, value in node.attrs.items()},
        }

    def _encode_array(self, array: Array) -> JsonEntry:
        if array.dtype.kind in "Mm":
            return "time_array", [array.dtype.name, self.encode_value(array.astype(np.int64))]
        if array.dtype.kind not in "biuf":
            tag = "string_array" if array.dtype.kind == "U" else "object_array"
            return tag, [array.shape, self._encode_values(array.ravel().tolist())]
        tensor, is_triangular = pack_array(array)
        digest = hashlib.sha256(tensor.tobytes()).digest()
        name = self._tensor_names.setdefault((tensor.dtype, digest), str(len(self._tensor_names)))
        self.tensors[name] = tensor
        return "triangle" if is_triangular else "array", [name, array.dtype.name, list(array.shape)]


def _encode_generator(random_state: Any) -> list[str]:
    """Return the state of a PCG64. Any other bit generator is replaced by a PCG64 that it seeds."""
    rng = create_generator(copy.deepcopy(random_state))
    if type(rng.bit_generator) is not np.random.PCG64:
        rng = create_generator(rng.integers(2**63))
    state = rng.bit_generator.state
    return [str(number) for number in (*state["state"].values(), state["has_uint32"], state["uinteger"])]
