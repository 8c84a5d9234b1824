"""Linear maps, biases, dense layers and multilayer perceptrons."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phifit.features.activations import ACTIVATIONS
from phifit.features.base import Chain, FeatureFunction, require_count
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric
from phifit.features.outliers import compress_outliers, find_compression
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterScaling
from phifit.features.priors import Prior, is_monotone
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.layout import INDEX_ADD, broadcast
from phifit.graph.node import Array, Node, constant
from phifit.graph.numpy_rules import trace
from phifit.graph.products import matmul
from phifit.graph.sparse import count_nonzeros

_INITIAL_BIAS_STD = 0.5


class Linear(FeatureFunction):
    """`x @ weight`. As a network's first layer in an estimator, it first compresses far outliers logarithmically.

    Parameters
    ----------
    width : int
        The number of output columns.
    theta : array, optional
        Initial weights `(inputs, width)`, or flat in row order.
    mask : array of bool, optional
        `(inputs, width)`: which weights exist. The others are zero and are not parameters, so
        `theta` may also list only those that exist.

    Examples
    --------
    >>> pf.Linear(1, theta=[1.0, -2.0])([[3.0, 1.0]])
    array([[1.]])
    >>> pf.Linear(2, mask=np.eye(2), theta=[2.0, 3.0])([[1.0, 1.0]])
    array([[2., 3.]])
    """

    is_initialized_from_data = True
    outlier_compression: Array | None = None  # for input columns with far outliers

    def __init__(self, width: int, *, theta: ArrayLike | None = None, mask: ArrayLike | None = None) -> None:
        self.width = require_count(width, "The width of Linear")
        self.mask = None if mask is None else _validate_mask(mask, width)
        if theta is not None and self.mask is not None:
            self.built_parameters = {"weight": Param(_select_unmasked(np.asarray(theta, dtype=float), self.mask))}
        elif theta is not None:
            weight = np.asarray(theta, dtype=float)
            if not weight.size or weight.size % width or weight.shape[1:] not in ((), (width,)):
                raise ValueError(f"Linear({width}) needs theta of shape (inputs, {width}), got {weight.shape}.")
            self.built_parameters = {"weight": Param(weight.reshape(-1, width))}

    def forward(self, x: Any, weight: Any) -> Any:
        return x @ weight

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if self.built_parameters is None and context.is_fitting and x.columns and not output_scaling:
            self.outlier_compression = find_compression(x, context)
        compression = self.outlier_compression
        x = encode_numeric(x, context) if compression is None else compress_outliers(x, context, compression)
        output_scale = (
            output_scaling.scale if output_scaling and len(output_scaling.scale) == self.width else np.ones(1)
        )
        if self.mask is None:
            weight = self._add_dense_weight(x, context, output_scale)
            if output_scaling:
                context.unconstrained_monotone_count -= sum(length for length, prior in x.priors if is_monotone(prior))
        else:
            x = context.remove_basis_changes(x)  # a change of basis would destroy the sparsity pattern
            weight = self._add_masked_weight(x, context, output_scale, self.mask)
        shift = None if x.shift.equals_constant(0) else matmul(x.shift / x.scale, weight) * output_scale
        return ScaledTensor.from_scaled(trace(self.forward, x.z, weight), shift, output_scale)

    def _add_dense_weight(self, x: ScaledTensor, context: BuildContext, output_scale: Array) -> Node:
        initial_value = None
        if self.built_parameters is None and context.rng:
            self.built_parameters = {}
            initial_value = context.rng.standard_normal((x.width, self.width))
            fan_in = min(max(x.width - int(np.count_nonzero(x.is_constant)), 1), count_nonzeros(x.z))
            initial_value *= (~x.is_constant / np.sqrt(fan_in))[:, None]
        params = self.get_built_parameters()
        if "weight" in params:
            self._require_width(len(params["weight"].value), x.width)
        scaling = ParameterScaling(0.0, output_scale / x.scale[:, None], x.basis_changes)
        return context.table.add_block(params, "weight", scaling, initial_value, x.priors)

    def _add_masked_weight(self, x: ScaledTensor, context: BuildContext, output_scale: Array, mask: Array) -> Node:
        if len(mask) != x.width:
            raise ValueError(f"{self!r} has a mask of shape {mask.shape}, but its input has shape {x.z.shape}.")
        initial_value = None
        index = np.flatnonzero(mask)
        if self.built_parameters is None and context.rng:
            self.built_parameters = {}
            is_varying = mask & ~x.is_constant[:, None]
            initial_value = (
                context.rng.standard_normal(index.size) * (is_varying / np.sqrt(is_varying.sum(axis=0).clip(1)))[mask]
            )
        scaling = ParameterScaling(0.0, np.broadcast_to(output_scale / x.scale[:, None], mask.shape)[mask])
        priors = [(index.size, Prior.RIDGE)]
        unmasked = context.table.add_block(self.get_built_parameters(), "weight", scaling, initial_value, priors)
        return INDEX_ADD([unmasked], mask.shape, index=index)


def _validate_mask(mask: ArrayLike, width: int) -> Array:
    array = np.asarray(mask)
    if array.shape[1:] != (width,):
        raise ValueError(f"Linear({width}) needs a mask of shape (inputs, {width}), got {array.shape}.")
    if not (np.isin(array, (0, 1)).all() and array.any()):
        raise ValueError(f"The mask of Linear must hold only True and False, and at least one True, got {array!r}.")
    return array.astype(bool)


def _select_unmasked(theta: Array, mask: Array) -> Array:
    """Return the entries of `theta` that `mask` selects. `theta` may already be restricted to them."""
    if theta.shape in (mask.shape, (mask.size,)):
        return np.asarray(theta.reshape(mask.shape)[mask])
    if theta.shape != (mask.sum(),):
        raise ValueError(
            f"Linear needs theta of its mask's shape {mask.shape}, or {mask.sum()} values, got {theta.shape}."
        )
    return theta


class Bias(FeatureFunction):
    """`x + bias`. One input column is broadcast over all the biases.

    Parameters
    ----------
    theta : array, optional
        Initial values. By default there is one bias for each input column.

    Examples
    --------
    >>> (pf.Bias(theta=[0.0, -0.5]) >> pf.ReLU())([0.25, 1.0])
    array([[0.25, 0.  ],
           [1.  , 0.5 ]])
    """

    only_shifts_input = True
    is_initialized_from_data = True

    def __init__(self, *, theta: ArrayLike | None = None) -> None:
        if theta is not None:
            if not np.size(theta):
                raise ValueError("Bias needs at least one value in theta. Omit theta for one bias per column.")
            self.built_parameters = {"bias": Param(np.ravel(theta))}

    def forward(self, x: Any, bias: Any) -> Any:
        return x + bias

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(context.remove_basis_changes(x), context)
        initial_value = None
        if self.built_parameters is None and context.rng:
            self.built_parameters = {}
            initial_value = (
                np.zeros(x.width) if output_scaling else _INITIAL_BIAS_STD * context.rng.standard_normal(x.width)
            )
        params = self.get_built_parameters()
        width = len(params["bias"].value) if "bias" in params else x.width
        if x.width not in (1, width):
            raise ValueError(f"{self!r} has {width} values, but its input has {x.width} columns.")
        output_shift = constant(
            output_scaling.shift if output_scaling and len(output_scaling.shift) == width else np.zeros(width)
        )
        scaling = ParameterScaling(output_shift - broadcast(x.shift, (width,)), x.scale)
        priors = () if output_scaling else [(width, Prior.RIDGE)]
        bias = context.table.add_block(params, "bias", scaling, initial_value, priors)
        return ScaledTensor.from_scaled(trace(self.forward, x.z, bias), output_shift, x.scale)


class Dense(Chain):
    """A fully connected layer, `Linear(width) >> Bias()`.

    Parameters
    ----------
    width : int
        The number of output columns.

    Examples
    --------
    >>> pf.Dense(4).build(np.eye(3)).n_theta
    16
    """

    def __init__(self, width: int) -> None:
        super().__init__(Linear(require_count(width, "The width of Dense")), Bias())


class MLP(Chain):
    """A multilayer perceptron: a dense layer and an activation for each width.

    Parameters
    ----------
    widths : int or sequence of int
        The number of units in each layer.
    activation : str or FeatureFunction
        "relu", "tanh", "sigmoid", "gelu", "silu", "softplus" or "sine". A feature function
        is copied for each layer.

    Examples
    --------
    >>> pf.MLP([8, 4]).build(np.eye(3))(np.eye(3)).shape
    (3, 4)
    """

    def __init__(self, widths: int | Sequence[int], activation: str | FeatureFunction = "tanh") -> None:
        if isinstance(activation, str):
            if activation.lower() not in ACTIVATIONS:
                raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}.")
            activation = ACTIVATIONS[activation.lower()]()
        super().__init__(*(part for width in np.ravel(widths) for part in (Dense(width), copy.deepcopy(activation))))
