"""Convolutional layers for sequences and images."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from phifit.features.base import Composite, require_count
from phifit.features.context import BuildContext
from phifit.features.convolution.grids import (
    AxisSizes,
    expand_per_axis,
    extract_windows,
    record_output_length,
    require_grid,
)
from phifit.features.layers import Dense
from phifit.features.param import Param
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.elementwise import where
from phifit.graph.layout import broadcast, concatenate_flat, flatten, get_flat_indexes, take
from phifit.graph.node import Node, constant


class _Convolution(Composite):
    _rank: ClassVar[int]
    keeps_step_axis = True
    is_initialized_from_data = True

    def __init__(
        self, channels: int, kernel: AxisSizes, stride: AxisSizes = 1, padding: str = "same", dilation: AxisSizes = 1
    ) -> None:
        name = type(self).__name__
        paddings = ["same", "valid", "causal"][: 4 - self._rank]
        super().__init__(Dense(require_count(channels, f"The channels of {name}")))
        self.kernel = expand_per_axis(kernel, self._rank, f"The kernel of {name}")
        self.stride = expand_per_axis(stride, self._rank, f"The stride of {name}")
        self.dilation = expand_per_axis(dilation, self._rank, f"The dilation of {name}")
        if padding not in paddings:
            raise ValueError(f"The padding of {name} must be one of {paddings}, got {padding!r}.")
        self.padding = padding

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = require_grid(x, context, self, [self._rank])
        if self.built_parameters is None and context.is_building:
            # Zero is arbitrary in raw input units, so pad with the mean, which is shift-equivariant.
            fill = context.ensure_affine(x)[1].shift if context.is_fitting and not x.is_unscaled else np.zeros(x.width)
            self.built_parameters = {"fill": Param(fill, fixed=True)}
        fill = self.get_built_parameters()["fill"].value
        if len(fill) != x.width:
            raise ValueError(
                f"{self!r} has weights for rows of shape {(*x.z.shape[:-1], len(fill))}, "
                f"but its input has shape {x.z.shape}."
            )
        patches = self._extract_patches(x, (constant(fill) - x.shift) / x.scale, context)
        return self.sub_functions[0].build_graph(patches, context, output_scaling)

    def _extract_patches(self, x: ScaledTensor, fill: Node, context: BuildContext) -> ScaledTensor:
        pad_totals = [(k - 1) * d * (self.padding != "valid") for k, d in zip(self.kernel, self.dilation, strict=True)]
        pads = [
            (pad_total, 0) if self.padding == "causal" else (pad_total // 2, pad_total - pad_total // 2)
            for pad_total in pad_totals
        ]
        padded = np.pad(get_flat_indexes(x.z), [*pads, (0, 0)], constant_values=-1)
        padded = np.where(padded < 0, x.z.size + np.arange(x.width), padded)
        index = extract_windows(padded, self.kernel, self.stride, self.dilation, self)
        z = where(step_mask, x.z, fill) if (step_mask := context.build_step_mask(x.z)) else x.z
        patches = take(concatenate_flat([z, fill]) if any(pad_totals) else z, index.reshape(*index.shape[:-2], -1))
        dropped_step_count = (self.kernel[0] - 1) * self.dilation[0] - pad_totals[0]
        record_output_length(context, z, patches, dropped_step_count, self.stride[0])
        tap_count = index.shape[-2]
        tensor = ScaledTensor.from_scaled(
            patches, flatten(broadcast(x.shift, (tap_count, x.width))), np.tile(x.scale, tap_count)
        )
        # A tap that reads only padding gets no gradient, so a random initial weight would be noise on longer rows.
        is_padding = (index >= x.z.size).reshape(-1, patches.shape[-1]).all(axis=0)
        return replace(tensor, is_constant=np.tile(x.is_constant, tap_count) | is_padding)


_PARAMETERS_DOC = """
    Parameters
    ----------
    channels : int
        The number of output channels.
    kernel, stride, dilation : int, or one for each axis
        The window size, the step between windows, and the spacing of a window's taps.
    padding : str
        "same" gives `ceil(length / stride)` positions, and "valid" only those where the kernel fits.
        For sequences, "causal" pads only the start, so that no output depends on a later step. The
        padding is zero, except that an estimator pads its input data with their training mean.
"""


class Conv1D(_Convolution):
    __doc__ = f"""A 1-D convolution: a dense layer on each window of rows `(steps, channels)`.

    `theta` is the weights `(kernel, inputs, channels)` and then the biases.
    {_PARAMETERS_DOC}
    Examples
    --------
    >>> x = np.array([[[1.0], [4.0], [9.0]]])
    >>> pf.Conv1D(1, 2, padding="valid").build(x).set_theta([-1, 1, 0])(x).ravel()
    array([3., 5.])
    """
    _rank = 1


class Conv2D(_Convolution):
    __doc__ = f"""A 2-D convolution: a dense layer on each patch of rows `(height, width, channels)`.

    `theta` is the weights `(*kernel, inputs, channels)` and then the biases.
    {_PARAMETERS_DOC}
    Examples
    --------
    >>> images = np.ones((5, 8, 8, 3))
    >>> pf.Conv2D(4, 3, stride=2).build(images)(images).shape
    (5, 4, 4, 4)
    """
    _rank = 2
