"""Graph nodes, the base class of primitives, and the leaf nodes.

A node's `shape` is that of one row. A *per-row* node has a value for each data row. Any other is *row-invariant*: a
parameter, a constant, or a sum over the rows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    """An operation with a NumPy implementation and derivative rules. Instances register in `PRIMITIVES`.

    The default `jvp` is valid for an operation that is linear in each of its inputs.
    """

    is_row_reduction = False
    ufunc: Callable[..., Array] | None = None  # if it equals `compute_value`, which the interpreter then bypasses
    is_host_call = False  # whether only `compute_value` implements it, and shares work among the rows of a call

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def __call__(self, inputs: Sequence[Node], shape: Shape, /, **attrs: Any) -> Node:
        """Return a node that applies this primitive to `inputs`, with constant folding."""
        is_per_row = False
        is_constant = True
        for node in inputs:
            is_per_row = is_per_row or node.is_per_row
            is_constant = is_constant and node.op is CONSTANT
        node = Node(self, tuple(inputs), shape, is_per_row and not self.is_row_reduction, attrs)
        if is_constant:
            with np.errstate(all="ignore"):
                return constant(self.compute_value(node, *(i.attrs["value"] for i in inputs)))
        return node

    def __reduce__(self) -> tuple[Callable[[str], Primitive], tuple[str]]:
        return _get_primitive, (self.name,)

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        """Return the value of `node` for the input values `arrays`. Per-row values have a leading row axis.

        An implementation that takes its functions from `get_array_namespace` also runs on the GPU.
        """
        raise NotImplementedError(f"{self.name} is a leaf: the executor supplies its value")

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        """Return the tangent of `node`, from the `tangents` of its inputs. None represents zero."""
        return add_optional(
            self([*node.inputs[:i], tangent, *node.inputs[i + 1 :]], node.shape, **node.attrs)
            for i, tangent in enumerate(tangents)
            if tangent is not None
        )

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        """Return the per-row cotangent of each input. It may be None where `needs_grad` is false."""
        raise NotImplementedError(f"{self.name} has no reverse-mode derivative rule")

    def summed_vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        """Like `vjp`, but the cotangent of a row-invariant input may be summed over the rows."""
        return self.vjp(node, cotangent, needs_grad)


class ArrayNamespace(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Array]: ...


def get_array_namespace(array: Array) -> ArrayNamespace:
    """Return NumPy, or its equivalent for the device of `array`."""
    return array.__array_namespace__()


def _get_primitive(name: str) -> Primitive:
    return PRIMITIVES[name]


CONSTANT = Primitive("constant")
PARAMETER = Primitive("parameter")
INPUT = Primitive("input")
ONES = Primitive("ones")
DROPOUT_MASK = Primitive("dropout_mask")
PLACEHOLDER = Primitive("placeholder")


def _make_operator(name: str, is_reflected: bool = False) -> Callable[[Node, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        operand = other if isinstance(other, Node) else constant(other)
        return PRIMITIVES[name]((operand, self) if is_reflected else (self, operand), ())

    return method


class Node:
    """One value in a graph. Arithmetic operators broadcast within a row by NumPy's rules.

    A node is immutable, so `graph/traversal.py` caches its `dependencies` in topological order, and `analyses` of them.
    """

    __slots__ = ("analyses", "attrs", "dependencies", "inputs", "is_per_row", "op", "shape", "size")
    __array_ufunc__ = None  # makes `array * node` reach __rmul__

    def __init__(
        self, op: Primitive, inputs: tuple[Node, ...], shape: Shape, is_per_row: bool, attrs: dict[str, Any]
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.is_per_row = is_per_row
        self.attrs = attrs
        self.size = math.prod(shape)
        self.dependencies: list[Node] | None = None
        self.analyses: dict[object, Any] | None = None

    def __reduce__(self) -> tuple[type[Node], tuple[Any, ...]]:
        return Node, (self.op, self.inputs, self.shape, self.is_per_row, self.attrs)

    def equals_constant(self, number: float) -> bool:
        """Return whether this node is a constant whose elements all equal `number`."""
        if self.op is not CONSTANT:
            return False
        value = self.attrs["value"]
        return bool(not value.size or (value.item(0) == number and (value.size == 1 or (value == number).all())))

    def __repr__(self) -> str:
        return f"<{self.op.name} {'rows of ' * self.is_per_row}{self.shape}>"

    __add__ = _make_operator("add")
    __radd__ = _make_operator("add", True)
    __sub__ = _make_operator("subtract")
    __rsub__ = _make_operator("subtract", True)
    __mul__ = _make_operator("multiply")
    __rmul__ = _make_operator("multiply", True)
    __truediv__ = _make_operator("divide")
    __rtruediv__ = _make_operator("divide", True)

    def __neg__(self) -> Node:
        return PRIMITIVES["negative"]([self], ())


def constant(value: ArrayLike) -> Node:
    array = np.asarray(value, dtype=np.float64)
    return Node(CONSTANT, (), array.shape, False, {"value": array})


def parameter(name: str, shape: Shape, start: int = 0) -> Node:
    """Return a row-invariant node that reads the flat input `name` from the offset `start`."""
    return Node(PARAMETER, (), shape, False, {"name": name, "start": start})


def input_data(name: str, shape: Shape, shift: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> Node:
    """Return the rows of the input `name` as `(x - shift) / scale`, computed in float64 before any cast."""
    return Node(INPUT, (), shape, True, {"name": name, "shift": shift, "scale": scale})


def ones() -> Node:
    """Return a per-row scalar that equals 1."""
    return Node(ONES, (), (), True, {})


def dropout_mask(shape: Shape, rate: float, seed: int) -> Node:
    """Return an inverted-dropout mask: zero with probability `rate`, and mean 1. Only minibatch steps apply it."""
    return Node(DROPOUT_MASK, (), shape, True, {"rate": rate, "seed": seed})


def placeholder(shape: Shape, is_per_row: bool) -> Node:
    """Return an argument of a loop body."""
    return Node(PLACEHOLDER, (), shape, is_per_row, {"key": object()})


def as_node(value: Node | ArrayLike) -> Node:
    return value if isinstance(value, Node) else constant(value)


def as_per_row(node: Node) -> Node:
    """Return `node`, repeated in every row if it is row-invariant."""
    return node if node.is_per_row else node * ones()


def add_optional(terms: Iterable[Node | None]) -> Node | None:
    """Return the sum of `terms`, where None represents zero."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result
