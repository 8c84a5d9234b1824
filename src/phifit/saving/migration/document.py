"""Conversion between a file's JSON entries and linked `Entry` objects."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from phifit.saving.arrays import unpack_array
from phifit.saving.migration.entry import Entry


def link_entries(entries: Sequence[Any], tensors: Mapping[str, Any]) -> list[Any]:
    """Return the value of each format-1 entry: an array, a number, or an `Entry` with its references resolved."""
    linked: list[Any] = []

    def resolve(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(resolve, stored))
        if isinstance(stored, dict):
            return linked[stored["ref"]] if "ref" in stored else {key: resolve(stored[key]) for key in stored}
        return stored

    value: Any
    for tag, content in entries:
        match tag:
            case "array" | "triangle":
                name, dtype, shape = content
                value = unpack_array(tensors[name], dtype, tuple(shape), is_triangular=tag == "triangle")
            case "float":
                value = float(content)
            case "scalar":
                value = resolve(content)[()]
            case "node":  # format 1 has bare entry numbers as inputs, and nests the attributes
                fields = {key: content[key] for key in ("op", "shape", "rows")} | content["attrs"]
                value = Entry(tag, resolve(fields) | {"inputs": tuple(linked[index] for index in content["inputs"])})
            case _:
                value = Entry(tag, resolve(content))
        linked.append(value)
    return linked


def flatten_entries(root: Entry) -> tuple[list[Any], dict[str, Any]]:
    """Return the JSON entries that `root` depends on, in topological order, and their tensors."""
    entries: list[Any] = []
    tensors: dict[str, Any] = {}
    indices: dict[int, int] = {}

    def append(tag: str, content: Any) -> int:
        entries.append([tag, content])
        return len(entries) - 1

    def encode(value: Any) -> Any:
        match value:
            case dict():
                return {key: encode(value[key]) for key in value}
            case tuple() | list():
                return [encode(element) for element in value]
            case np.generic() if value.dtype.kind in "biuf":
                return {"ref": append("scalar", {"ref": append_array(np.asarray(value))})}
            case float() if not math.isfinite(value):
                return {"ref": append("float", repr(value))}
            case np.ndarray() if id(value) not in indices:
                indices[id(value)] = append_array(value)
        return {"ref": indices[id(value)]} if isinstance(value, Entry | np.ndarray) else value

    def append_array(array: Any) -> int:
        name = str(len(tensors))
        tensors[name] = array.ravel()
        return append("array", [name, array.dtype.name, list(array.shape)])

    for entry in _sort_topologically(root):
        indices[id(entry)] = append(entry.tag, encode(entry.content))
    return entries, tensors


def _sort_topologically(root: Entry) -> Iterator[Entry]:
    """Yield each entry after those that it refers to. It does not recurse, since graphs may be deep."""
    visited = {root}
    stack = [(root, _find_references(root.content))]
    while stack:
        entry, references = stack[-1]
        child = next((reference for reference in references if reference not in visited), None)
        if child is None:
            stack.pop()
            yield entry
        else:
            visited.add(child)
            stack.append((child, _find_references(child.content)))


def _find_references(value: Any) -> Iterator[Entry]:
    if isinstance(value, Entry):
        yield value
    elif isinstance(value, dict | tuple | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _find_references(element)
