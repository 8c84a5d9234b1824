"""Elementwise primitives and their partial derivatives.

One rule serves forward and reverse mode: it multiplies a tangent or cotangent `g` by the partial derivative.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import special

from phifit.graph.layout import expand_to_rank, unbroadcast
from phifit.graph.node import (
    CONSTANT,
    Array,
    Node,
    Primitive,
    Shape,
    add_optional,
    constant,
    get_array_namespace,
)

Operation = Callable[..., Node]
Partial = Callable[..., Node]


class Elementwise(Primitive):
    """A primitive that applies `function` to each element, with broadcasting.

    `partials` has one rule `(g, result, *operands)` per operand, or None for a zero derivative. `identities` has the
    identity element of each operand: the constant that leaves the other operand unchanged.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *partials: Partial | None,
        identities: tuple[float | None, ...] = (),
    ) -> None:
        super().__init__(name)
        self.function = function
        self.partials = partials
        self.identities = identities
        if (
            isinstance(function, np.ufunc)
            and {"d->d", "dd->d"} & {*function.types}
            and {"f->f", "ff->f"} & {*function.types}
        ):
            self.ufunc = function

    def __call__(self, inputs: Sequence[Node], shape: Shape = (), /, **attrs: Any) -> Node:
        shape = ()
        for operand in inputs:
            if operand.shape != shape and operand.shape:
                shape = np.broadcast_shapes(shape, operand.shape) if shape else operand.shape
        operands = list(inputs)
        for index, operand in enumerate(inputs):
            if operand.op is CONSTANT and self.identities:
                identity = self.identities[index]
                if identity is not None and inputs[1 - index].shape == shape and operand.equals_constant(identity):
                    return inputs[1 - index]
            elif operand.is_per_row and len(operand.shape) < len(shape):
                operands[index] = expand_to_rank(operand, len(shape))
        return Primitive.__call__(self, operands, shape)

    def apply(self, *operands: Node | Array | float) -> Node:
        return self([x if isinstance(x, Node) else constant(x) for x in operands])

    def compute_value(self, node: Node, /, *arrays: Array) -> Array:
        return np.asarray(self.function(*arrays), dtype=arrays[0].dtype)

    def jvp(self, node: Node, tangents: Sequence[Node | None]) -> Node | None:
        return add_optional(
            partial(tangent, node, *node.inputs)
            for partial, tangent in zip(self.partials, tangents, strict=True)
            if partial and tangent
        )

    def vjp(self, node: Node, cotangent: Node, needs_grad: Sequence[bool]) -> Iterable[Node | None]:
        for partial, source, is_needed in zip(self.partials, node.inputs, needs_grad, strict=True):
            if is_needed and partial:
                yield unbroadcast(partial(cotangent, node, *node.inputs), source.shape)
            else:
                yield None


def _define_primitive(
    name: str, function: Callable[..., Any], *partials: Partial | None, identities: tuple[float | None, ...] = ()
) -> Operation:
    return Elementwise(name, function, *partials, identities=identities).apply


def _pass_through(g: Node, *_: Node) -> Node:
    return g


def _negate(g: Node, *_: Node) -> Node:
    return -g


def _multiply_no_nan(a: Array, b: Array) -> Any:
    product = a * b
    if isinstance(a, np.ndarray) and not math.isnan(np.vdot(product, product)):
        return product
    return get_array_namespace(a).where((a == 0) | (b == 0), 0, product)


_PRODUCT_PARTIALS = (lambda g, _, a, b: multiply_no_nan(g, b), lambda g, _, a, b: multiply_no_nan(g, a))
_MAXIMUM_PARTIALS = (lambda g, y, a, b: relu_backward(g, y, b), lambda g, y, a, b: multiply_no_nan(g, equal(y, b)))

add = _define_primitive("add", np.add, _pass_through, _pass_through, identities=(0, 0))
subtract = _define_primitive("subtract", np.subtract, _pass_through, _negate, identities=(None, 0))
negative = _define_primitive("negative", np.negative, _negate)
multiply = _define_primitive("multiply", np.multiply, *_PRODUCT_PARTIALS, identities=(1, 1))
divide = _define_primitive(
    "divide",
    np.divide,
    lambda g, y, a, b: multiply_no_nan(g, 1 / b),
    lambda g, y, a, b: multiply_no_nan(g, -y / b),
    identities=(None, 1),
)
_power: Operation = _define_primitive(
    "power",
    np.power,
    lambda g, y, a, b: multiply_no_nan(g, multiply_no_nan(b, _power(a, b - 1))),
    lambda g, y, a, b: multiply_no_nan(g, multiply_no_nan(y, log(a))),
)
maximum = _define_primitive("maximum", np.maximum, *_MAXIMUM_PARTIALS)
fmax = _define_primitive("fmax", np.fmax, *_MAXIMUM_PARTIALS)
absolute = _define_primitive("absolute", np.absolute, lambda g, y, x: multiply_no_nan(g, sign(x)))
floor = _define_primitive("floor", np.floor, None)
fmod = _define_primitive("fmod", np.fmod, _pass_through, lambda g, y, a, b: multiply_no_nan(g, (y - a) / b))
greater = _define_primitive("greater", np.greater, None, None)
greater_equal = _define_primitive("greater_equal", np.greater_equal, None, None)
equal: Operation = _define_primitive("equal", np.equal, None, None)
where: Operation = _define_primitive(
    "where", np.where, None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)
)

sqrt = _define_primitive("sqrt", np.sqrt, lambda g, y, x: multiply_no_nan(g, 0.5 / y))
cbrt = _define_primitive("cbrt", np.cbrt, lambda g, y, x: multiply_no_nan(g, 1 / (3 * y * y)))
exp = _define_primitive("exp", np.exp, lambda g, y, x: multiply_no_nan(g, y))
expm1 = _define_primitive("expm1", np.expm1, lambda g, y, x: multiply_no_nan(g, exp(x)))
log: Operation = _define_primitive("log", np.log, lambda g, y, x: multiply_no_nan(g, 1 / x))
log2 = _define_primitive("log2", np.log2, lambda g, y, x: multiply_no_nan(g, 1 / math.log(2) / x))
log10 = _define_primitive("log10", np.log10, lambda g, y, x: multiply_no_nan(g, 1 / math.log(10) / x))
log1p = _define_primitive("log1p", np.log1p, lambda g, y, x: multiply_no_nan(g, 1 / (1 + x)))
tanh = _define_primitive("tanh", np.tanh, lambda g, y, x: tanh_backward(g, y))
expit = _define_primitive("expit", special.expit, lambda g, y, x: multiply_no_nan(g, y - y * y))
erfc = _define_primitive(
    "erfc", special.erfc, lambda g, y, x: multiply_no_nan(g, -2 / math.sqrt(math.pi) * exp(-(x * x)))
)
erf = _define_primitive("erf", special.erf, lambda g, y, x: multiply_no_nan(g, 2 / math.sqrt(math.pi) * exp(-(x * x))))
sin = _define_primitive("sin", np.sin, lambda g, y, x: multiply_no_nan(g, cos(x)))
cos: Operation = _define_primitive("cos", np.cos, lambda g, y, x: multiply_no_nan(g, -sin(x)))
arcsin = _define_primitive("arcsin", np.arcsin, lambda g, y, x: multiply_no_nan(g, 1 / sqrt(1 - x * x)))
arccos = _define_primitive("arccos", np.arccos, lambda g, y, x: multiply_no_nan(g, -1 / sqrt(1 - x * x)))
arcsinh = _define_primitive("arcsinh", np.arcsinh, lambda g, y, x: multiply_no_nan(g, 1 / sqrt(1 + x * x)))
arctan2 = _define_primitive(
    "arctan2",
    np.arctan2,
    lambda g, y, a, b: multiply_no_nan(g, b / (a * a + b * b)),
    lambda g, y, a, b: multiply_no_nan(g, -a / (a * a + b * b)),
)

# The product in the chain rule. Zero times infinity or NaN is zero, so that derivatives stay finite for `x**b` at
# zero and for the unselected branch of `where`.
multiply_no_nan: Operation = _define_primitive(
    "multiply_no_nan", _multiply_no_nan, *_PRODUCT_PARTIALS, identities=(1, 1)
)
# Fused backward passes of ReLU and tanh: one pass over memory each, instead of two or three.
relu_backward: Operation = _define_primitive(
    "relu_backward",
    lambda g, a, b: get_array_namespace(g).where(a > b, g, 0),
    lambda g, y, _, a, b: relu_backward(g, a, b),
    None,
    None,
)
tanh_backward: Operation = _define_primitive(
    "tanh_backward",
    lambda g, y: get_array_namespace(g).where(g == 0, 0, g * (1 - y * y)),
    lambda g, _, h, y: tanh_backward(g, y),
    lambda g, _, h, y: multiply_no_nan(g, -2 * h * y),
)


def sign(x: Node) -> Node:
    return greater(x, 0) - greater(0, x)


def minimum(a: Node, b: Node) -> Node:
    return -maximum(-a, -b)


def power(x: Node, exponent: Node) -> Node:
    """Return `x ** exponent`, by repeated squaring if `exponent` is a small constant integer."""
    n = exponent.attrs["value"].item() if exponent.op is CONSTANT and not exponent.shape else math.nan
    if n == 0.5:
        return sqrt(x)
    if not (0 < abs(n) <= 16 and n.is_integer()):
        return _power(x, exponent)
    if n < 0:
        return 1 / power(x, -exponent)
    if n == 1:
        return x
    half_power = power(x, constant(n // 2))
    return half_power * half_power * x if n % 2 else half_power * half_power


def softplus(x: Node) -> Node:
    """Return `log(1 + exp(x))` without overflow. Reusing `positive_part` keeps the derivative correct at 0."""
    positive_part = maximum(x, 0)
    return positive_part + log1p(exp(x - 2 * positive_part))
