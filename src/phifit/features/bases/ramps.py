"""The piecewise linear encoding."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from phifit.data.statistics import compute_weighted_quantiles, find_distinct_values
from phifit.features.base import require_count
from phifit.features.bases.basis import Basis
from phifit.features.context import BuildContext
from phifit.features.param import Param
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.elementwise import maximum, minimum
from phifit.graph.layout import take
from phifit.graph.node import Array, constant


class Ramps(Basis):
    """A piecewise linear encoding: for each column and knot interval, a ramp from 0 to 1 that is constant outside it.

    A fit is piecewise linear, and constant beyond the outer knots. As a network's input, ramps
    resolve steps and fine detail in a column, regardless of its outliers.

    Parameters
    ----------
    knots : int or array
        Distinct positions, or the number of knots at quantiles of each column. A column with
        fewer distinct values gets a knot at each.

    Examples
    --------
    >>> pf.Ramps([0.0, 2.0, 6.0])([3.0])
    array([[1.  , 0.25]])
    """

    has_local_support = True

    def __init__(self, knots: int | ArrayLike) -> None:
        self.explicit_knots: Array | None = None
        if np.ndim(knots) == 0:
            self.knot_count = require_count(knots, "The number of knots of Ramps (positions go in a list)", 2)
            return
        self.explicit_knots = np.unique(Param(knots).value)
        if np.ndim(knots) > 1 or len(self.explicit_knots) < max(2, np.size(knots)):
            raise ValueError(f"Ramps needs a list of at least two distinct knots, got {knots!r}.")

    def _requires_data(self) -> bool:
        return self.explicit_knots is None

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        if self.built_parameters is None and self.explicit_knots is None and context.is_building:
            values, weights = self._sample_input(x, context)
            self.built_parameters = {
                str(i): Param(self._compute_knots(v, weights), fixed=True) for i, v in enumerate(values.T)
            }
        knots = [param.value for param in self.get_built_parameters().values()]
        knots = knots or [np.asarray(self.explicit_knots)] * x.width
        self._require_width(len(knots), x.width)
        middle_intervals = np.array([column_knots[len(column_knots) // 2 - 1 :][:2] for column_knots in knots])
        transform = AffineTransform(middle_intervals[:, 0], middle_intervals[:, 1] - middle_intervals[:, 0])
        column = np.arange(x.width).repeat([len(column_knots) - 1 for column_knots in knots])
        left_knots = np.concatenate([column_knots[:-1] for column_knots in knots])
        starts = (left_knots - transform.shift[column]) / transform.scale[column]
        slopes = transform.scale[column] / np.concatenate([np.diff(column_knots) for column_knots in knots])
        inputs = take(context.restandardize(x, transform), column)
        ramps = minimum(maximum((inputs - starts) * slopes, 0), constant(1.0))
        # Center the ramps, so that their means do not add up in the next layer.
        mean = np.concatenate(
            [1 - (np.arange(len(column_knots) - 1) + 1) / len(column_knots) for column_knots in knots]
        )
        tensor = ScaledTensor.from_scaled(ramps - mean, constant(mean))
        return replace(tensor, raw=ramps, is_constant=x.is_constant[column])

    def _compute_knots(self, values: Array, weights: Array) -> Array:
        distinct, _ = find_distinct_values(values)
        if 1 < len(distinct) <= self.knot_count:
            return distinct
        return np.unique(
            compute_weighted_quantiles(values, weights, np.linspace(0, 1, self.knot_count if len(distinct) > 1 else 2))
        )
