"""Tracing rules, which express each supported NumPy function in primitives."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import special

from phifit.graph import elementwise as e
from phifit.graph.complex_rules import COMPLEX_VALUED_RULES
from phifit.graph.interpolation import trace_interp
from phifit.graph.layout import get_flat_indexes, max_over, reshape, sum_over, take
from phifit.graph.node import PRIMITIVES, Node, as_per_row, constant, ones
from phifit.graph.products import matmul
from phifit.graph.special_rules import SPECIAL_RULES
from phifit.graph.tracer import (
    COMPLEX_RULES,
    FUNCTIONS,
    UFUNCS,
    Tracer,
    TracingError,
    apply_broadcast,
    as_tracer,
    rearrange,
)


def _is_nonzero(x: Node) -> Node:
    return 1 - e.equal(x, 0)


def _logaddexp(a: Node, b: Node) -> Node:
    if a.equals_constant(0) and not a.shape:
        return e.softplus(b)
    larger = e.maximum(a, b)
    negative_distance = e.fmax(
        (a - larger) + (b - larger), -math.inf
    )  # an infinite operand gives NaN, which fmax drops
    return larger + e.log1p(e.exp(negative_distance))


def _hypot(a: Node, b: Node) -> Node:
    larger = e.fmax(e.absolute(a), e.absolute(b))
    # Rescale only where a square could overflow or underflow in float32, so that hypot(5, 12) is exactly 13.
    is_extreme = e.greater(larger, 1e18) + e.greater(1e-18, larger) * e.greater(larger, 0)
    scale = e.where(is_extreme, larger, 1)
    a = a / scale
    b = b / scale
    return e.where(e.equal(larger, math.inf), larger, scale * e.sqrt(a * a + b * b))


def _propagate_nan(x: Node, result: Node) -> Node:
    return e.where(e.equal(x, x), result, x)


def _compute_remainder(a: Node, b: Node) -> Node:
    """Return `a % b`, which has the sign of b."""
    aligned = e.sign(b) * e.fmod(a, b)
    return e.sign(b) * (aligned + e.where(e.greater(0, aligned), e.absolute(b), 0))


def _compute_floor_quotient(a: Node, b: Node) -> Node:
    """Return `a // b` from the exact remainder, as NumPy does: `1 // 0.1` is 9, although `1 / 0.1` rounds to 10."""
    remainder = e.fmod(a, b)
    quotient = (a - remainder) / b - e.greater(0, e.sign(b) * remainder)
    rounded = e.floor(quotient) + e.greater(quotient - e.floor(quotient), 0.5)
    signed_zero_or_infinity = e.floor(e.equal(b, 0) * (a / b))
    return e.where(_is_nonzero(quotient) * _is_nonzero(b), rounded, signed_zero_or_infinity)


def _round_half_to_even(x: Node) -> Node:
    lower = e.floor(x)
    is_odd = _is_nonzero(e.fmod(lower, 2))
    return lower + e.where(is_odd, e.greater_equal(x, lower + 0.5), e.greater(x, lower + 0.5))


_NUMERIC_RULES: dict[Any, Callable[..., Node]] = {
    **{
        op.function: op.apply
        for op in PRIMITIVES.values()
        if isinstance(op, e.Elementwise) and isinstance(op.function, np.ufunc)
    },
    np.power: e.power,
    np.float_power: e.power,
    np.minimum: e.minimum,
    np.fmin: lambda a, b: -e.fmax(-a, -b),
    np.positive: lambda x: x,
    np.fabs: e.absolute,
    np.sign: lambda x: _propagate_nan(x, e.sign(x)),
    np.ceil: lambda x: -e.floor(-x),
    np.rint: _round_half_to_even,
    np.floor_divide: _compute_floor_quotient,
    np.remainder: _compute_remainder,
    np.heaviside: lambda x, at_zero: _propagate_nan(x, e.where(x, e.greater(x, 0), at_zero)),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.hypot: _hypot,
    np.exp2: lambda x: e.power(constant(2.0), x),
    np.logaddexp: _logaddexp,
    np.tan: lambda x: e.sin(x) / e.cos(x),
    np.arctan: lambda x: e.arctan2(x, 1),
    np.sinh: lambda x: (e.expm1(x) - e.expm1(-x)) / 2,
    np.cosh: lambda x: (e.exp(x) + e.exp(-x)) / 2,
    np.arctanh: lambda x: (e.log1p(x) - e.log1p(-x)) / 2,
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.arccosh: lambda x: 2 * e.arcsinh(e.sqrt((x - 1) / 2)),
    np.conjugate: lambda x: x,
    **SPECIAL_RULES,
}
_BOOLEAN_RULES: dict[Any, Callable[..., Node]] = {
    np.greater: e.greater,
    np.greater_equal: e.greater_equal,
    np.less: lambda a, b: e.greater(b, a),
    np.less_equal: lambda a, b: e.greater_equal(b, a),
    np.equal: e.equal,
    np.not_equal: lambda a, b: 1 - e.equal(a, b),
    np.isnan: lambda x: 1 - e.equal(x, x),
    np.isfinite: lambda x: e.greater(math.inf, e.absolute(x)),
    np.logical_and: lambda a, b: _is_nonzero(a) * _is_nonzero(b),
    np.logical_or: lambda a, b: e.maximum(_is_nonzero(a), _is_nonzero(b)),
    np.logical_not: lambda x: e.equal(x, 0),
}
# If all operands are Boolean, these ufuncs are logical operations.
_LOGICAL_EQUIVALENTS: dict[Any, Any] = {
    **dict.fromkeys([np.bitwise_and, np.multiply, np.minimum], np.logical_and),
    **dict.fromkeys([np.bitwise_or, np.add, np.maximum], np.logical_or),
    np.bitwise_xor: np.not_equal,
    np.invert: np.logical_not,
}


def _make_ufunc_rule(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def rule(*operands: Any) -> Tracer:
        tracers = [as_tracer(operand) for operand in operands]
        effective_ufunc = _LOGICAL_EQUIVALENTS.get(ufunc, ufunc) if all(x.is_boolean for x in tracers) else ufunc
        if effective_ufunc in _BOOLEAN_RULES:
            return apply_broadcast(_BOOLEAN_RULES[effective_ufunc], tracers, is_boolean=True)
        return apply_broadcast(_NUMERIC_RULES[effective_ufunc], tracers)

    return rule


def _make_reduction_rule(function: Callable[[Node, Iterable[int]], Node]) -> Callable[..., Tracer]:
    def rule(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        if x.node.is_per_row and x.axis in axes:
            raise TracingError("it reduces over the rows")
        node_axes = [a - (x.node.is_per_row and a > x.axis) for a in axes]
        reduced = function(x.node, node_axes)
        if keepdims:
            return Tracer(reduced, x.axis)
        shape = tuple(n for a, n in enumerate(reduced.shape) if a not in node_axes)
        return Tracer(reshape(reduced, shape), x.axis - sum(a < x.axis for a in axes))

    return rule


def _mean(x: Node, axes: Iterable[int]) -> Node:
    summed = sum_over(x, axes)
    return summed / (x.size // summed.size)


def _nansum(x: Node, axes: Iterable[int]) -> Node:
    return sum_over(e.where(e.equal(x, x), x, 0), axes)


def _logsumexp(x: Node, axes: Iterable[int]) -> Node:
    largest = max_over(x, axes)
    shift = e.where(e.greater(math.inf, e.absolute(largest)), largest, 0)
    return shift + e.log(sum_over(e.exp(x - shift), axes))


def _var(x: Node, axes: Iterable[int]) -> Node:
    deviation = x - _mean(x, axes)
    return _mean(deviation * deviation, axes)


def _prod(x: Node, axes: Iterable[int]) -> Node:
    for axis in axes:
        x = reduce(e.multiply, [take(x, index) for index in np.split(get_flat_indexes(x), x.shape[axis], axis)])
    return x


def _matmul(left: Any, right: Any) -> Any:
    a = as_tracer(left)
    b = as_tracer(right)
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if b.node.is_per_row or b.ndim > 2 or (a.node.is_per_row and a.axis == a.ndim - 1):
        if b.ndim == 1:
            return (a * b).sum(axis=-1)
        return (a[..., None] * (b[..., None, :, :] if a.ndim > 1 else b)).sum(axis=-2)
    product = matmul(a.node, reshape(b.node, (len(b), b.size // len(b))))
    return Tracer(reshape(product, a.node.shape[:-1] + b.shape[1:]), a.axis)


def _dot(left: Any, right: Any) -> Any:
    a = as_tracer(left)
    b = as_tracer(right)
    if b.ndim > 2:
        raise TracingError("dot with more than two dimensions has no traced form")
    return _matmul(a, b) if a.ndim and b.ndim else a * b


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bound in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        x = x if bound is None else limit(x, bound)
    return x


def _select(conditions: Any, choices: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):  # the first match takes precedence
        default = np.where(condition, choice, default)
    return default


def _piecewise(x: Any, conditions: Any, pieces: Any, *args: Any, **kwargs: Any) -> Any:
    values = [piece(x, *args, **kwargs) if callable(piece) else piece for piece in pieces]
    default = values.pop() if len(values) > len(conditions) else 0
    return _select(conditions[::-1], values[::-1], default) + np.zeros_like(x)  # the last match takes precedence


def _full_like(x: Tracer, fill_value: Any, dtype: Any = None) -> Any:
    zero = Tracer(e.multiply(np.zeros(x.node.shape), ones() if x.node.is_per_row else 1), x.axis)
    return (zero + fill_value).astype(x.dtype if dtype is None else dtype)


def _cumsum(x: Any, axis: int | None = None) -> Any:
    if axis is None:
        x = x.ravel()
        axis = 0
    # A parallel prefix sum: a product with a triangular matrix would propagate NaN and infinity backwards.
    sums = np.moveaxis(x, axis, -1).astype(float)
    for level in range((sums.shape[-1] - 1).bit_length()):
        offset = 2**level
        sums = np.concatenate([sums[..., :offset], sums[..., offset:] + sums[..., :-offset]], axis=-1)
    return np.moveaxis(sums, -1, axis)


def _polyval(coefficients: Any, x: Any) -> Any:
    return reduce(lambda value, c: value * x + c, coefficients, 0 * x)


def _diff(x: Any, *, axis: int = -1) -> Any:
    last = np.moveaxis(x, axis, -1)
    return np.moveaxis(last[..., 1:] - last[..., :-1], -1, axis)


def _round(x: Tracer, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale


def _pad(x: Tracer, pad_width: Any, mode: Any = "constant") -> Tracer:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TracingError(f"pad with mode {mode!r} has no traced form")
    return rearrange(lambda zero, labels: np.pad(labels, pad_width, mode), [0.0, x])  # zero's label is 0


def _make_rearrangement_rule(function: Callable[..., Any]) -> Callable[..., Tracer]:
    return lambda x, *args, **kwargs: rearrange(lambda labels: function(labels, *args, **kwargs), [x])


def _make_concatenation_rule(function: Callable[..., Any]) -> Callable[..., Tracer]:
    return lambda parts, *args, **kwargs: rearrange(lambda *labels: function(labels, *args, **kwargs), list(parts))


_REARRANGEMENTS: list[Callable[..., Any]] = [
    np.reshape, np.ravel, np.squeeze, np.expand_dims, np.transpose, np.moveaxis, np.swapaxes, np.flip, np.roll,
    np.repeat, np.tile, np.take, np.broadcast_to, np.atleast_1d, np.atleast_2d, np.copy,
    np.lib.stride_tricks.sliding_window_view,
]  # fmt: skip
_CONCATENATIONS: list[Callable[..., Any]] = [np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack]

UFUNCS.update({ufunc: _make_ufunc_rule(ufunc) for ufunc in (*_NUMERIC_RULES, *_BOOLEAN_RULES, *_LOGICAL_EQUIVALENTS)})
UFUNCS.update(COMPLEX_VALUED_RULES)
UFUNCS[np.matmul] = _matmul
COMPLEX_RULES[np.polyval] = _polyval
FUNCTIONS.update({function: _make_rearrangement_rule(function) for function in _REARRANGEMENTS})
FUNCTIONS.update({function: _make_concatenation_rule(function) for function in _CONCATENATIONS})
FUNCTIONS.update(
    {
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.where: lambda condition, a, b: apply_broadcast(e.where, [condition, a, b]),
        np.select: _select,
        np.piecewise: _piecewise,
        np.clip: _clip,
        np.round: _round,
        np.around: _round,
        np.interp: trace_interp,
        np.real: lambda x: x,
        np.imag: lambda x: x.imag,
        np.angle: COMPLEX_RULES[np.angle],
        np.i0: special.i0,
        np.sinc: lambda x: np.where(x == 0, 1.0, np.sin(np.pi * x) / (np.pi * x)),
        np.polyval: _polyval,
        np.full_like: _full_like,
        np.zeros_like: lambda x, dtype=None: _full_like(x, 0.0, dtype),
        np.ones_like: lambda x, dtype=None: _full_like(x, 1.0, dtype),
        np.sum: _make_reduction_rule(sum_over),
        np.mean: _make_reduction_rule(_mean),
        np.nansum: _make_reduction_rule(_nansum),
        np.nanmean: _make_reduction_rule(lambda x, axes: _nansum(x, axes) / sum_over(e.equal(x, x), axes)),
        np.logaddexp.reduce: lambda x, axis=0, **options: _make_reduction_rule(_logsumexp)(x, axis, **options),
        np.var: _make_reduction_rule(_var),
        np.std: _make_reduction_rule(lambda x, axes: e.sqrt(_var(x, axes))),
        np.max: _make_reduction_rule(max_over),
        np.min: _make_reduction_rule(lambda x, axes: -max_over(-x, axes)),
        np.prod: _make_reduction_rule(_prod),
        np.linalg.norm: lambda x, *, axis=None, keepdims=False: np.sqrt((x * x).sum(axis, keepdims=keepdims)),
        np.cumsum: _cumsum,
        np.diff: _diff,
        np.pad: _pad,
        np.dot: _dot,
        np.diag: lambda x, k=0: rearrange(lambda zero, labels: np.diag(labels, k), [0.0, x]),  # zero's label is 0
        np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    }
)


def trace(function: Callable[..., Any], *inputs: Node) -> Node:
    """Return the graph of `function(*inputs)`, a NumPy function whose result has one row per data row."""
    result = as_tracer(function(*map(Tracer, inputs)))
    if result.node.is_per_row and result.axis != 0:
        raise TracingError("its result does not have the rows first")
    if result.node.is_per_row:
        return result.node
    return as_per_row(
        apply_broadcast(e.multiply, [result, Tracer(reshape(ones(), (1,) * max(0, result.ndim - 1)))]).node
    )
