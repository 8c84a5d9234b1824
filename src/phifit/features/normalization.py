"""Normalization, soft clipping, scaling and dropout."""

from dataclasses import replace
from typing import Any

import numpy as np

from phifit.data.statistics import compute_mean_and_std, compute_median_and_robust_std
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric, split_numeric_columns
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterScaling
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor, concatenate_columns
from phifit.graph.elementwise import maximum, minimum
from phifit.graph.node import constant, dropout_mask
from phifit.graph.numpy_rules import trace

_GAIN_STEP_SCALE = 4.0  # the parameter scale of a gain; gains must train faster than weights to select inputs early
_SATURATION_RATIO = 1e9  # in multiples of `limit`; the square of a larger ratio could overflow


class Standardize(FeatureFunction):
    """Subtract each numeric column's training mean and divide by its standard deviation.

    Categories are one-hot encoded. `Dense` and the bases standardize internally, so use this
    layer before `Clip` or user-defined code.

    Parameters
    ----------
    robust : bool
        Use the median and the interquartile range (rescaled to the standard deviation of a
        normal distribution), which are insensitive to outliers.

    Examples
    --------
    >>> pf.Standardize().build([10.0, 30.0])([40.0])
    array([[2.]])
    """

    is_initialized_from_data = True

    def __init__(self, *, robust: bool = False) -> None:
        self.robust = robust

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        numeric_part, encoded_parts = split_numeric_columns(x, context)
        if self.built_parameters is None and context.is_building:
            self.built_parameters = {}
            if numeric_part:
                compute_statistics = compute_median_and_robust_std if self.robust else compute_mean_and_std
                center, std = compute_statistics(*context.sample_values(numeric_part.raw))
                self.built_parameters = {"centre": Param(center, fixed=True), "spread": Param(std, fixed=True)}
        params = self.get_built_parameters()
        if not numeric_part:
            return concatenate_columns(encoded_parts)
        center = params["centre"].value
        std = params["spread"].value
        self._require_width(len(center), numeric_part.width)
        z = context.restandardize(numeric_part, AffineTransform.from_center_and_std(center, std))
        standardized = ScaledTensor.from_scaled(z * (std > 0))  # training has no information on a constant column
        return concatenate_columns([standardized, *encoded_parts])


class Clip(FeatureFunction):
    """Soft clipping, `x / sqrt(1 + (x / limit)²)`, which leaves small values almost unchanged.

    Parameters
    ----------
    limit : float
        The positive bound that the magnitude of the output approaches.

    Examples
    --------
    >>> pf.Clip()([0.1, 4.0, 1e6]).round(2).ravel()
    array([0.1, 2.4, 3. ])
    """

    def __init__(self, limit: float = 3.0) -> None:
        if not 0 < limit < np.inf:
            raise ValueError(f"The limit of Clip must be a positive number, got {limit!r}.")
        self.limit = limit

    def forward(self, x: Any) -> Any:
        return x / np.sqrt(1 + (x / self.limit) ** 2)

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(x, context)
        bound = constant(_SATURATION_RATIO * self.limit)
        output = trace(self.forward, minimum(maximum(x.raw, -bound), bound))
        return ScaledTensor.from_scaled(output) if x.is_unscaled else context.standardize(output)


class Scale(FeatureFunction):
    """Multiply each column by a trainable gain, with which a network can suppress a whole input.

    Parameters
    ----------
    start : float
        The positive initial value of each gain.

    Examples
    --------
    >>> pf.Scale(0.5).build([[1.0, 3.0]])([[2.0, 4.0]])
    array([[1., 2.]])
    """

    is_initialized_from_data = True

    def __init__(self, start: float = 1.0) -> None:
        if not 0 < start < np.inf:
            raise ValueError(f"The start of Scale must be a positive number, got {start!r}.")
        self.start = start

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(context.remove_basis_changes(x), context)
        if self.built_parameters is None and context.is_building:
            self.built_parameters = {"gain": Param(np.full(x.width, self.start))}
        params = self.get_built_parameters()
        self._require_width(len(params["gain"].value), x.width)
        gain_scale = _GAIN_STEP_SCALE * self.start
        gain = context.table.add_block(params, "gain", ParameterScaling(scale=gain_scale)) * gain_scale
        return replace(ScaledTensor.from_scaled(x.z * gain, x.shift * gain, x.scale), is_constant=x.is_constant)


class LayerNorm(FeatureFunction):
    """Layer normalization: standardize each row along the last axis, then apply a gain and a bias per column.

    The gains and biases are trainable. The constructor has no parameters.

    Examples
    --------
    >>> pf.LayerNorm().build([[1.0, 3.0]])([[10.0, 30.0]]).round(3)
    array([[-1.,  1.]])
    """

    is_initialized_from_data = True

    def forward(self, x: Any, gain: Any, bias: Any) -> Any:
        centered = x - x.mean(axis=-1, keepdims=True)
        return centered * (1 / np.sqrt((centered**2).mean(axis=-1, keepdims=True) + 1e-5)) * gain + bias

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(x, context)
        if self.built_parameters is None and context.is_building:
            self.built_parameters = {"gain": Param(np.ones(x.width)), "bias": Param(np.zeros(x.width))}
        params = self.get_built_parameters()
        self._require_width(len(params["gain"].value), x.width)
        nodes = [context.table.add_block(params, name, ParameterScaling()) for name in params]
        return ScaledTensor.from_scaled(trace(self.forward, x.raw, *nodes))


class Dropout(FeatureFunction):
    """During minibatch training, zero each entry at random and scale the others by `1 / (1 - rate)`.

    In prediction, and under full-batch solvers, it is the identity.

    Parameters
    ----------
    rate : float
        The probability that an entry is zeroed, in [0, 1).

    Examples
    --------
    >>> pf.Dropout(0.5)([1.0, 2.0]).ravel()
    array([1., 2.])
    """

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"The rate of Dropout must be in [0, 1), got {rate!r}.")
        self.rate = rate

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(x, context)
        if not (context.rng and self.rate):
            return x
        x = context.remove_basis_changes(x)
        return ScaledTensor.from_scaled(
            x.z * dropout_mask(x.z.shape, self.rate, int(context.rng.integers(2**31))), x.shift, x.scale
        )
