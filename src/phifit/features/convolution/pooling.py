"""Pooling and flattening layers for sequences and images."""

import math
from collections.abc import Sequence

import numpy as np

from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.convolution.grids import (
    AxisSizes,
    expand_per_axis,
    extract_windows,
    record_output_length,
    require_grid,
)
from phifit.features.encoding import encode_numeric
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.elementwise import where
from phifit.graph.layout import flatten, get_flat_indexes, max_over, reshape, sum_over, take
from phifit.graph.node import Node


class _Pool(FeatureFunction):
    def __init__(self, size: AxisSizes) -> None:
        expand_per_axis(size, len(size) if isinstance(size, Sequence) else 1, f"The size of {type(self).__name__}")
        self.size = size

    def _reduce_windows(self, taps: Node) -> Node:
        raise NotImplementedError

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = require_grid(x, context, self, [len(self.size)] if isinstance(self.size, Sequence) else (1, 2))
        size = expand_per_axis(self.size, len(x.z.shape) - 1, "size")
        # Replace padding by the last step, for a sequence that is shorter than one window.
        z = where(step_mask, x.z, context.select_last_step(x.z)) if (step_mask := context.build_step_mask(x.z)) else x.z
        index = np.moveaxis(extract_windows(get_flat_indexes(z), size, size, (1,) * len(size), self), -2, 0)
        pooled = reshape(self._reduce_windows(take(z, np.ascontiguousarray(index))), index.shape[1:])
        record_output_length(context, z, pooled, size[0] - 1, size[0])
        return x.with_values(pooled)


class MaxPool(_Pool):
    """Max pooling: the maximum of each channel in non-overlapping windows. A partial window is dropped.

    Parameters
    ----------
    size : int or sequence of int
        The window size, for all axes or for each one.

    Examples
    --------
    >>> pf.MaxPool(2)([[[1.0], [4.0], [3.0], [2.0]]]).ravel()
    array([4., 3.])
    """

    def _reduce_windows(self, taps: Node) -> Node:
        return max_over(taps, [0])


class AveragePool(_Pool):
    """Average pooling: the mean of each channel in non-overlapping windows. A partial window is dropped.

    Parameters
    ----------
    size : int or sequence of int
        The window size, for all axes or for each one.

    Examples
    --------
    >>> pf.AveragePool(2)([[[1.0], [4.0], [3.0], [2.0]]]).ravel()
    array([2.5, 2.5])
    """

    def _reduce_windows(self, taps: Node) -> Node:
        return sum_over(taps, [0]) * (1 / taps.shape[0])


class GlobalPool(FeatureFunction):
    """Global average pooling: the mean of each channel over all steps or pixels. It has no parameters.

    Examples
    --------
    >>> pf.GlobalPool()([[1.0, 2.0, 6.0], [5.0]])
    array([[3.],
           [5.]])
    """

    keeps_step_axis = False

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = require_grid(x, context, self)
        z = where(step_mask, x.z, 0) if (step_mask := context.build_step_mask(x.z)) else x.z
        summed = flatten(sum_over(z, range(len(z.shape) - 1)))
        return x.with_values(summed / (context.get_sequence_length(z) or math.prod(z.shape[:-1])))


class Flatten(FeatureFunction):
    """Flatten each row to a vector, with the channels varying fastest. It has no parameters.

    Examples
    --------
    >>> pf.Flatten()(np.ones((5, 4, 3))).shape
    (5, 12)
    """

    keeps_step_axis = False

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        return context.flatten_rows(encode_numeric(x, context), repr(self))
