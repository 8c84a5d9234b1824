"""Deserialization of a file's entries. Only declared classes are instantiated, and every graph node is validated."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np

from phifit.graph.node import PRIMITIVES, Array, Node, Shape
from phifit.graph.validation import validate_node
from phifit.saving.arrays import unpack_array
from phifit.saving.states import STATES_BY_TAG
from phifit.saving.states.graph import NODE_ATTRIBUTES, PRIMITIVE_NAMES


def read_entries(entries: Sequence[Any], tensors: Mapping[str, Array]) -> Any:
    """Return the object of the last entry."""
    objects: list[Any] = []

    def decode(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(decode, stored))
        return objects[stored["ref"]] if isinstance(stored, dict) else stored

    def build_object(tag: str, content: Any) -> Any:
        if tag in ("array", "triangle"):
            name, dtype, shape = content
            return unpack_array(tensors[name], dtype, tuple(shape), is_triangular=tag == "triangle")
        if tag in _BUILDERS:
            return _BUILDERS[tag](decode(content))
        if tag != "node" and tag not in STATES_BY_TAG:
            raise ValueError(f"the tag {tag!r} is unknown to this release")
        values = {key: decode(value) for key, value in content.items()}
        return _build_node(**values) if tag == "node" else STATES_BY_TAG[tag].build_instance(values)

    for tag, content in entries:
        objects.append(build_object(tag, content))
    return objects[-1]


def _build_node(op: str, inputs: tuple[Node, ...], shape: Shape, is_per_row: bool, **attributes: Any) -> Node:
    if not all(isinstance(source, Node) for source in inputs):
        raise ValueError(f"the inputs of a {op!r} node must be nodes")
    if not all(type(length) is int and length > 0 for length in shape):
        raise ValueError(f"the shape of a {op!r} node must consist of positive integers, got {shape}")
    attrs = {NODE_ATTRIBUTES[key]: value for key, value in attributes.items()}
    node = Node(PRIMITIVES[PRIMITIVE_NAMES[op]], tuple(inputs), tuple(shape), bool(is_per_row), attrs)
    validate_node(node)
    return node


def _build_generator(numbers: Sequence[str]) -> np.random.Generator:
    state, increment, has_uint32, uinteger = map(int, numbers)
    words: Any = {"state": state, "inc": increment}
    bit_generator = np.random.PCG64(0)
    bit_generator.state = {"bit_generator": "PCG64", "state": words, "has_uint32": has_uint32, "uinteger": uinteger}
    return np.random.Generator(bit_generator)


def _build_time_array(dtype: str, counts: Array) -> Array:
    if np.dtype(dtype).kind not in "Mm":
        raise ValueError(f"a time array must be datetime64 or timedelta64, got {dtype!r}")
    return counts.astype(dtype)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "list": list,
    "set": set,
    "dict": dict,
    "slice": lambda bounds: slice(*bounds),
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda components: timedelta(*components),
    "scalar": lambda array: array[()],
    "time_array": lambda pair: _build_time_array(*pair),
    "string_array": lambda pair: np.array(pair[1], str).reshape(pair[0]),
    "object_array": lambda pair: np.fromiter(pair[1], object).reshape(pair[0]),
    "dtype": {"float32": np.float32, "float64": np.float64}.__getitem__,
    "generator": _build_generator,
    "sentinel": lambda _: object(),
}
