"""The ONNX operators of dense, convolutional, pooling and normalization layers, and of activations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from phifit.graph.tracer import rearrange
from phifit.importing.tensors import crop_edges, pad_constant, require_size


@dataclass(frozen=True)
class _Window:
    """The geometry of a convolution or a pooling, for tensors shaped `(batch, channels, *lengths)`."""

    kernel: Sequence[int]
    strides: Any
    dilations: Any
    pads: Any
    auto_pad: str

    def extract_patches(self, x: Any, fill: float, ceil_mode: int = 0, pad_fill: float | None = None) -> Any:
        """Return `(batch, channels, *positions, taps)`. `ceil_mode` extends the padding, which has `pad_fill`."""
        rank = len(self.kernel)
        lengths = np.array(x.shape[2:])
        strides, dilations = (np.array(values or [1] * rank) for values in (self.strides, self.dilations))
        spans = (np.array(self.kernel) - 1) * dilations + 1
        before, after = np.reshape(self.pads or [0] * 2 * rank, (2, rank))
        if self.auto_pad.startswith("SAME"):
            total = np.maximum((lengths - 1) // strides * strides + spans - lengths, 0)
            before = (total + (self.auto_pad == "SAME_LOWER")) // 2
            after = total - before
        x = pad_constant(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], fill if pad_fill is None else pad_fill)
        if ceil_mode:  # a last, partial window counts unless it starts in the padding
            last_starts = -((spans - x.shape[2:]) // strides) * strides
            extra = np.where(last_starts < lengths + before, last_starts + spans - x.shape[2:], 0)
            x = pad_constant(x, [(0, 0), (0, 0), *((0, width) for width in extra)], fill)
        require_size([*x.shape, *spans])
        views: Any = np.lib.stride_tricks.sliding_window_view(x, tuple(spans), tuple(range(2, 2 + rank)))
        patches = views[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
        return patches.reshape(*patches.shape[: 2 + rank], -1)


def _convolve(
    x: Any, weight: Any, bias: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    patches = np.moveaxis(_Window(weight.shape[2:], strides, dilations, pads, auto_pad).extract_patches(x, 0), 1, -2)
    positions = patches.shape[:-2]
    if group == 1:
        output = patches.reshape(*positions, -1) @ weight.reshape(len(weight), -1).T
    else:
        products = patches.reshape(*positions, group, 1, -1) * weight.reshape(group, len(weight) // group, -1)
        output = products.sum(axis=-1).reshape(*positions, -1)
    return np.moveaxis(output if bias is None else output + bias, -1, 1)


def _convolve_transposed(
    x: Any, weight: Any, bias: Any = None, *, dilations: Any = None, group: int = 1, kernel_shape: Any = None,
    output_padding: Any = 0, pads: Any = None, strides: Any = None, auto_pad: str = "NOTSET",
) -> Any:  # fmt: skip
    """Convolve the flipped kernel with `x`, which has `stride - 1` zeros after each element."""
    if auto_pad.startswith("SAME"):
        raise ValueError(f"its auto_pad {auto_pad!r} is unsupported")
    rank = x.ndim - 2
    kernel = weight.shape[2:]
    margins = (np.array(kernel) - 1) * (dilations or 1)
    strides = np.array(strides or [1] * rank)
    before, after = margins - np.reshape(pads or [0] * 2 * rank, (2, rank))
    widths = np.array([before, after + output_padding - (strides - 1)])  # a negative one crops
    shape = require_size([x.shape[0], *(strides * x.shape[2:]), x.shape[1]])  # channels-last needs no index table in C

    def insert_zeros(zero: Any, labels: Any) -> Any:
        result = np.full(shape, zero)
        result[:, *(slice(None, None, stride) for stride in strides)] = labels
        return result

    spaced: Any = rearrange(insert_zeros, [0.0, np.moveaxis(x, 1, -1)])
    filters = np.swapaxes(weight.reshape(group, -1, weight.shape[1], math.prod(kernel)), 1, 2)[..., ::-1]
    filters = filters.reshape(-1, len(weight) // group, *kernel)
    pads = np.maximum(widths, 0).ravel().tolist()
    output = _convolve(np.moveaxis(spaced, -1, 1), filters, bias, dilations=dilations, group=group, pads=pads)
    return crop_edges(output, widths.T)


def _pool_maximum(
    x: Any, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, dilations: Any = None,
    pads: Any = None, storage_order: int = 0, strides: Any = None,
) -> Any:  # fmt: skip
    window = _Window(kernel_shape, strides, dilations, pads, auto_pad)
    return window.extract_patches(x, float(np.finfo(np.float32).min), ceil_mode).max(axis=-1)


def _pool_average(
    x: Any, *, kernel_shape: Any, auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0,
    dilations: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    window = _Window(kernel_shape, strides, dilations, pads, auto_pad)
    counts = window.extract_patches(np.ones((1, 1, *x.shape[2:])), 0, ceil_mode, count_include_pad).sum(axis=-1)
    return window.extract_patches(x, 0, ceil_mode).sum(axis=-1) / counts


def _multiply_matrices(a: Any, b: Any) -> Any:
    """A constant zero, such as an unrolled recurrence's initial state, stays a constant that any batch can share."""
    is_zero = isinstance(a, np.ndarray) and b.ndim == 2 and not a.any()
    return np.zeros((*[1] * (a.ndim - 1), b.shape[1])) if is_zero else a @ b


def _apply_gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    product = alpha * _multiply_matrices(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


def _standardize(x: Any, first_axis: int, epsilon: float, *, is_centered: bool = True) -> Any:
    axes = tuple(range(first_axis % x.ndim, x.ndim))
    x = x - x.mean(axes, keepdims=True) if is_centered else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


def _align_channels(values: Any, x: Any) -> Any:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _normalize_batch(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float = 1e-5, momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:  # fmt: skip
    if training_mode:
        raise ValueError("it was exported in training mode")
    factor = scale / np.sqrt(variance + epsilon)
    return (x - _align_channels(mean, x)) * _align_channels(factor, x) + _align_channels(bias, x)


def _normalize_layer(
    x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return _standardize(x, axis, epsilon) * scale + (0 if bias is None else bias)


def _compute_log_softmax(x: Any, axis: int | None = None, opset: int = 13) -> Any:
    axis = (-1 if opset >= 13 else 1) if axis is None else axis
    axes = axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim))
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _apply_gelu(x: Any, *, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + special.erf(x / math.sqrt(2)))


def _apply_elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _apply_dropout(x: Any, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> Any:
    if training_mode:
        raise ValueError("it was exported in training mode")
    return x


def _apply_linear_model(
    x: Any, *, coefficients: Any, intercepts: Any = 0.0, post_transform: str = "NONE", targets: int = 1
) -> Any:
    transforms = {"NONE": np.positive, "LOGISTIC": special.expit, "SOFTMAX": OPERATORS["Softmax"]}
    if post_transform not in transforms:
        raise ValueError(f"its post_transform {post_transform!r} is unsupported")
    scores = x @ np.reshape(coefficients, (-1, x.shape[-1])).T + np.asarray(intercepts)
    return transforms[post_transform](scores)


def _apply_linear_classifier(
    x: Any, *, coefficients: Any, intercepts: Any = 0.0, post_transform: str = "NONE", multi_class: int = 0,
    classlabels_ints: Any = None, classlabels_strings: Any = None,
) -> tuple[None, Any]:  # fmt: skip
    if len(coefficients) == x.shape[-1]:
        raise ValueError("it must have coefficients for each class")
    return None, _apply_linear_model(x, coefficients=coefficients, intercepts=intercepts, post_transform=post_transform)


def _normalize_rows(x: Any, *, norm: str = "MAX") -> Any:
    """As in scikit-learn and ONNX's reference, "MAX" is the largest magnitude. ONNX Runtime takes the largest value."""
    norms = {"MAX": np.abs(x).max(-1), "L1": np.abs(x).sum(-1), "L2": np.sqrt((x * x).sum(-1))}[norm][..., None]
    return x / np.where(norms == 0, 1, norms)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gemm": _apply_gemm,
    "MatMul": _multiply_matrices,
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "MaxPool": _pool_maximum,
    "AveragePool": _pool_average,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "BatchNormalization": _normalize_batch,
    "LayerNormalization": _normalize_layer,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: (
        _standardize(x, 2, epsilon) * _align_channels(scale, x) + _align_channels(bias, x)
    ),
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5, stash_type=1: (
        _standardize(x, axis, epsilon, is_centered=False) * scale
    ),
    "Dropout": _apply_dropout,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "PRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Elu": _apply_elu,
    "Celu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0) / alpha)),
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * _apply_elu(x, alpha),
    "Gelu": _apply_gelu,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Swish": lambda x, alpha=1.0: x * special.expit(alpha * x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LogSoftmax": _compute_log_softmax,
    "Softmax": lambda x, axis=None, opset=13: np.exp(_compute_log_softmax(x, axis, opset)),
    "ai.onnx.ml.ArrayFeatureExtractor": lambda x, indexes: np.take(x, np.ravel(indexes), -1),
    "ai.onnx.ml.Scaler": lambda x, offset=0.0, scale=1.0: (x - np.asarray(offset)) * np.asarray(scale),
    "ai.onnx.ml.LinearRegressor": _apply_linear_model,
    "ai.onnx.ml.LinearClassifier": _apply_linear_classifier,
    "ai.onnx.ml.Normalizer": _normalize_rows,
}
