"""Shape validation and sliding windows for rows that are sequences or images."""

from collections.abc import Sequence

import numpy as np

from phifit.features.base import FeatureFunction, require_count
from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import ScaledTensor
from phifit.graph.elementwise import floor, maximum
from phifit.graph.node import Array, Node, Shape

AxisSizes = int | Sequence[int]
_ROW_SHAPES = {1: "(steps, channels)", 2: "(height, width, channels)"}


def require_grid(
    x: ScaledTensor, context: BuildContext, layer: FeatureFunction, ranks: Sequence[int] = (1, 2)
) -> ScaledTensor:
    """Return `x` without basis changes. Raise ValueError unless its number of spatial axes is in `ranks`."""
    if len(x.z.shape) - 1 not in ranks:
        hint = " Add a channel with X[..., None]." if len(x.z.shape) in ranks else ""
        expected = " or ".join(_ROW_SHAPES[rank] for rank in ranks)
        raise ValueError(f"{layer!r} needs rows of shape {expected}, but its input has shape {x.z.shape}.{hint}")
    return context.remove_basis_changes(x)


def expand_per_axis(sizes: AxisSizes, rank: int, name: str) -> Shape:
    axis_sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank
    if len(axis_sizes) != rank:
        raise ValueError(f"{name} must be one number, or one for each of the {rank} axes, got {sizes!r}.")
    return tuple(require_count(size, name) for size in axis_sizes)


def extract_windows(index: Array, kernel: Shape, stride: Shape, dilation: Shape, layer: FeatureFunction) -> Array:
    """Return the sliding windows `(*positions, taps, channels)` of `index`, of shape `(*lengths, channels)`."""
    rank = len(kernel)
    spans = tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))
    if any(span > length for span, length in zip(spans, index.shape, strict=False)):
        raise ValueError(f"{layer!r} has a window of shape {spans}, which does not fit rows of shape {index.shape}.")
    views = np.lib.stride_tricks.sliding_window_view(index, (*spans, index.shape[-1]))
    strided = views[tuple(slice(None, None, step) for step in (*stride, 1, *dilation))]
    return strided.reshape(*strided.shape[:rank], -1, index.shape[-1])


def record_output_length(context: BuildContext, x: Node, result: Node, dropped_step_count: int, stride: int) -> None:
    """Record the unpadded length of `result`, at least 1, if `x` holds ragged sequences."""
    if length := context.get_sequence_length(x):
        context.sequence_lengths[result.shape[0]] = maximum(floor((length - dropped_step_count - 0.5) / stride) + 1, 1)
