"""The base class of knot-based bases, and the hinge basis."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phifit.data.statistics import compute_knots
from phifit.features.base import require_count
from phifit.features.bases.basis import Basis
from phifit.features.context import BuildContext
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterGroup, ParameterScaling
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.node import Array, Node
from phifit.graph.numpy_rules import trace

_MAX_PARAMETRIC_KNOTS = 3  # up to this count, hinges are a segmented regression; more need shrinkage


class KnotBasis(Basis):
    _min_knot_count = 1
    has_local_support = True
    is_initialized_from_data = True

    def __init__(self, knots: int | ArrayLike, *, trainable: bool = False) -> None:
        self.trainable = trainable
        class_name = type(self).__name__
        if np.ndim(knots) == 0:
            self.knot_count = require_count(
                knots, f"The number of knots of {class_name} (positions go in a list)", self._min_knot_count
            )
        else:
            self.knot_count = np.shape(knots)[-1]
            if np.ndim(knots) > 2 or self.knot_count < self._min_knot_count:
                raise ValueError(
                    f"{class_name} needs a list of at least {self._min_knot_count} knots, got shape {np.shape(knots)}."
                )
            self.built_parameters = {"knots": Param(np.atleast_2d(knots), fixed=not trainable)}

    def _compute_knots(self, values: Array, weights: Array) -> Array:
        """Return `count` increasing knots for one column's raw values."""
        raise NotImplementedError

    def _add_knots(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> Node:
        """Register the knots, computing them from the data if necessary, and return them in the units of `x.z`."""
        if self.built_parameters is None and context.is_building:
            values, weights = self._sample_input(x, context)
            knots = np.stack([self._compute_knots(column, weights) for column in values.T])
            self.built_parameters = {"knots": Param(knots, fixed=not self.trainable)}
        scaling = ParameterScaling(transform.shift[:, None], transform.scale[:, None])
        return self._add_column_parameter("knots", scaling, x.width, context, ParameterGroup.NETWORK)


class Hinge(KnotBasis):
    """The truncated linear basis: `max(0, x - knot)` for each column and knot.

    A fit is constant below the first knot, and extrapolates linearly beyond the last.

    Parameters
    ----------
    knots : int or array
        Positions, or the number of knots at evenly spaced inner quantiles of each column.
    trainable : bool
        Whether to fit the knot positions.

    Examples
    --------
    >>> pf.Hinge([0.0, 2.0])([3.0])
    array([[3., 1.]])
    """

    def forward(self, x: Any, knots: Any) -> Any:
        return np.maximum(x[:, :, None] - knots, 0).reshape(len(x), -1)

    def _compute_knots(self, values: Array, weights: Array) -> Array:
        return compute_knots(values, weights, self.knot_count + 2)[1:-1]

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        knots = self._add_knots(x, transform, context)
        hinges = ScaledTensor.from_scaled(
            trace(self.forward, x.z, knots), None, transform.scale.repeat(self.knot_count)
        )
        prior = Prior.PARAMETRIC if self.knot_count <= _MAX_PARAMETRIC_KNOTS else Prior.RIDGE
        return replace(hinges.with_prior(prior), is_constant=x.is_constant.repeat(self.knot_count))
