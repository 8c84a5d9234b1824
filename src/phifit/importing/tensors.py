"""The ONNX operators that compute elementwise, reduce, or rearrange tensors."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto
from scipy import special

from phifit.graph.node import Shape
from phifit.graph.tracer import TRACED_ROW_COUNT, Tracer, TracingError, rearrange

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
MAX_TENSOR_SIZE = 20_000_000  # elements, for a batch of `TRACED_ROW_COUNT` rows


def require_size(shape: Sequence[Any]) -> Shape:
    lengths = tuple(map(int, shape))
    if math.prod(lengths) > MAX_TENSOR_SIZE:
        raise ValueError(f"a tensor has the shape {lengths}, and the limit is {MAX_TENSOR_SIZE:,} elements")
    return lengths


def pad_constant(x: Any, widths: Sequence[tuple[int, int]], value: Any) -> Any:
    require_size([length + sum(width) for length, width in zip(x.shape, widths, strict=True)])
    if not isinstance(x, Tracer):
        return np.pad(x, widths, constant_values=value)
    return rearrange(lambda fill, labels: np.pad(labels, widths, constant_values=fill), [float(value), x])


def crop_edges(x: Any, widths: Any) -> Any:
    """Remove as many elements from the ends of the last axes as the pairs `widths` are negative."""
    return x[(..., *(slice(-first, last or None) for first, last in np.minimum(widths, 0).tolist()))]


def _divide(a: Any, b: Any) -> Any:
    is_integer = all(x.dtype.kind == "i" for x in (a, b))
    return np.trunc(a / b).astype(int) if is_integer else a / b


def _cast(x: Any, *, to: int, saturate: int = 1) -> Any:
    return x.astype(float if to in FLOAT_TYPES else bool if to == TensorProto.BOOL else int)


def _reshape(x: Any, shape: Any, *, allowzero: int = 0, batch_size: int) -> Any:
    """A file with a fixed `batch_size` has that number in `shape`, where the tracer needs its own."""
    lengths = [x.shape[axis] if length == 0 and not allowzero else int(length) for axis, length in enumerate(shape)]
    if isinstance(x, Tracer) and x.node.is_per_row:
        for axis in sorted(range(len(lengths)), key=lambda axis: axis != x.axis):
            if lengths[axis] == batch_size or (lengths[axis] == -1 and axis == x.axis):
                with suppress(ValueError, TracingError):
                    return np.reshape(x, [*lengths[:axis], TRACED_ROW_COUNT, *lengths[axis + 1 :]])
    return np.reshape(x, lengths)


def _expand(x: Any, shape: Any, *, batch_size: int) -> Any:
    """With a fixed `batch_size`, one of `x` and `shape` may have that length where the other has the tracer's."""
    lengths = list(require_size(shape))
    for axis in range(-min(x.ndim, len(lengths)), 0):
        if (x.shape[axis], lengths[axis]) == (TRACED_ROW_COUNT, batch_size):
            lengths[axis] = TRACED_ROW_COUNT
        elif lengths[axis] == TRACED_ROW_COUNT:
            x = _resize_batch(x, axis, batch_size)
    return np.broadcast_to(x, require_size(np.broadcast_shapes(x.shape, tuple(lengths))))


def _resize_batch(x: Any, axis: int, batch_size: int) -> Any:
    """Return `x` for the tracer's rows, if it is a constant that repeats `batch_size` times on the negative `axis`."""
    if isinstance(x, Tracer) or x.ndim < -axis or not 0 < batch_size == x.shape[axis]:
        return x
    first_row = np.take(x, [0], axis)
    return np.repeat(first_row, TRACED_ROW_COUNT, axis) if (x == first_row).all() else x


def _align_batches(operands: Sequence[Any], batch_size: int) -> Sequence[Any]:
    """Return `operands` with constants of the file's fixed `batch_size`, such as an initial state, resized."""
    for axis in {x.axis - x.ndim for x in operands if isinstance(x, Tracer) and x.node.is_per_row}:
        operands = [_resize_batch(x, axis, batch_size) for x in operands]
    return operands


def _flatten(x: Any, *, axis: int = 1) -> Any:
    return np.reshape(x, (math.prod(x.shape[:axis]), -1))


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0, output_count: int) -> tuple[Any, ...]:
    stops = np.cumsum([math.ceil(x.shape[axis] / output_count)] * output_count if split is None else split)
    return tuple(_slice(x, [start], [stop], [axis]) for start, stop in zip([0, *stops], stops, strict=False))


def _pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: Any = "constant") -> Any:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    if widths.min() < 0:
        x = crop_edges(x, widths)
    pairs = np.maximum(widths, 0).tolist()
    padded = pad_constant(x, pairs, 0 if value is None else np.asarray(value).item())
    return padded if mode == "constant" else np.pad(x, pairs, mode)


def _tile(x: Any, repeats: Any) -> Any:
    require_size([length * int(count) for length, count in zip(x.shape, repeats, strict=True)])
    return np.tile(x, repeats)


def _gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    if isinstance(indices, Tracer):
        raise ValueError("its indices depend on the input")
    return np.take(x, indices, axis)


def _keep_triangle(x: Any, k: Any = 0, *, upper: int = 1) -> Any:
    select_triangle = np.triu if upper else np.tril
    return np.where(select_triangle(np.ones(x.shape[-2:], bool), int(k)), x, np.zeros((), x.dtype))


def _resize_nearest(
    x: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *, mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel", nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = 0, antialias: int = 0, exclude_outside: int = 0, extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:  # fmt: skip
    """Resize the axes after the batch. The attributes that are not read only affect other modes."""
    settings = mode, coordinate_transformation_mode, nearest_mode, keep_aspect_ratio_policy
    if settings != (supported := ("nearest", "asymmetric", "floor", "stretch")):
        raise ValueError(f"it has the modes {settings}, and only {supported} are supported")
    lengths = require_size(np.multiply(x.shape, scales) if sizes is None else [len(x), *sizes[1:]])
    for axis, length in enumerate(lengths[1:], 1):
        positions = np.arange(length) / scales[axis] if sizes is None else np.arange(length) * x.shape[axis] / length
        x = np.take(x, positions.astype(int), axis)
    return x


def _create_constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    return np.asarray(next(x for x in (value, value_float, value_floats, value_int, value_ints) if x is not None))


def _make_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        listed = () if axes is None else tuple(map(int, axes))
        return x if noop_with_empty_axes and not listed else function(x, listed or None, keepdims=bool(keepdims))

    return apply


def _make_elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*inputs: Any, batch_size: int) -> Any:
        operands = _align_batches(inputs, batch_size)
        require_size(np.broadcast_shapes(*(x.shape for x in operands)))
        return function(*operands)

    return apply


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Cos": np.cos, "Div": _divide, "Equal": np.equal, "Erf": special.erf, "Exp": np.exp,
    "Greater": np.greater, "Less": np.less, "Log": np.log, "Mul": np.multiply, "Neg": np.negative, "Pow": np.power,
    "Reciprocal": np.reciprocal, "Sigmoid": special.expit, "Sin": np.sin, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Tanh": np.tanh, "Where": np.where, "Identity": lambda x: x, "Sum": lambda *xs: reduce(np.add, xs),
    "Not": np.logical_not, "Sign": np.sign, "Floor": np.floor, "Ceil": np.ceil,
    "Max": lambda *xs: reduce(np.maximum, xs), "Min": lambda *xs: reduce(np.minimum, xs),
}  # fmt: skip
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _make_elementwise(function) for name, function in _ELEMENTWISE.items()},
    "Cast": _cast,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "Concat": lambda *parts, axis, batch_size: np.concatenate(_align_batches(parts, batch_size), axis),
    "Constant": _create_constant,
    "ConstantOfShape": lambda shape, value=0.0: np.full(require_size(shape), np.ravel(value)[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "ReduceL2": _make_reduction(lambda x, axes, keepdims: np.sqrt(np.sum(x * x, axes, keepdims=keepdims))),
    "ReduceLogSumExp": _make_reduction(np.logaddexp.reduce),
    "ReduceMax": _make_reduction(np.max),
    "ReduceMean": _make_reduction(np.mean),
    "ReduceMin": _make_reduction(np.min),
    "ReduceProd": _make_reduction(np.prod),
    "ReduceSum": _make_reduction(np.sum),
    "Reshape": _reshape,
    "Resize": _resize_nearest,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], int),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(map(int, axes))),
    "Tile": _tile,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Trilu": _keep_triangle,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(map(int, np.ravel(axes)))),
}
