"""Elementwise activation functions, without parameters."""

from typing import Any

import numpy as np
from scipy import special

from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.numpy_rules import trace


class Activation(FeatureFunction):
    """Base class of the activations. A subclass defines `forward`."""

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if type(self) not in ACTIVATIONS.values():  # a user-defined subclass, whose trace must be validated
            return super().build_graph(x, context)
        x = encode_numeric(x, context)
        output = trace(self.forward, x.raw)
        return ScaledTensor.from_scaled(output) if x.is_unscaled else context.standardize(output)


class ReLU(Activation):
    """The rectified linear unit, `max(0, x)`. It has no parameters.

    Examples
    --------
    >>> pf.ReLU()([-1.0, 2.0]).ravel()
    array([0., 2.])
    """

    def forward(self, x: Any) -> Any:
        return np.maximum(x, 0)


class Tanh(Activation):
    """The hyperbolic tangent. It has no parameters.

    Examples
    --------
    >>> pf.Tanh()([0.0, 1.0]).ravel().round(3)
    array([0.   , 0.762])
    """

    def forward(self, x: Any) -> Any:
        return np.tanh(x)


class Sigmoid(Activation):
    """The logistic function, `1 / (1 + exp(-x))`. It has no parameters.

    Examples
    --------
    >>> pf.Sigmoid()([0.0, 2.0]).ravel().round(3)
    array([0.5  , 0.881])
    """

    def forward(self, x: Any) -> Any:
        return special.expit(x)


class GELU(Activation):
    """The exact Gaussian error linear unit: `x` times the standard normal CDF of `x`. It has no parameters.

    Examples
    --------
    >>> pf.GELU()([-1.0, 1.0]).ravel().round(3)
    array([-0.159,  0.841])
    """

    def forward(self, x: Any) -> Any:
        return x * special.ndtr(x)


class SiLU(Activation):
    """The sigmoid linear unit, or swish: `x * sigmoid(x)`. It has no parameters.

    Examples
    --------
    >>> pf.SiLU()([-1.0, 1.0]).ravel().round(3)
    array([-0.269,  0.731])
    """

    def forward(self, x: Any) -> Any:
        return x * special.expit(x)


class Softplus(Activation):
    """A smooth rectifier, `log(1 + exp(x))`. It has no parameters.

    Examples
    --------
    >>> pf.Softplus()([0.0, 10.0]).ravel().round(3)
    array([ 0.693, 10.   ])
    """

    def forward(self, x: Any) -> Any:
        return np.logaddexp(0.0, x)


class Sine(Activation):
    """The periodic activation `sin(x)`. It has no parameters.

    Examples
    --------
    >>> pf.Sine()([0.0, np.pi / 2]).ravel()
    array([0., 1.])
    """

    def forward(self, x: Any) -> Any:
        return np.sin(x)


ACTIVATIONS: dict[str, type[Activation]] = {
    activation_type.__name__.lower(): activation_type
    for activation_type in (ReLU, Tanh, Sigmoid, GELU, SiLU, Softplus, Sine)
}
