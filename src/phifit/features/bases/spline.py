"""Cubic B-splines. Only the four that are nonzero in a row are computed."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from phifit.data.statistics import compute_knots
from phifit.features.bases.knots import KnotBasis
from phifit.features.context import BuildContext
from phifit.features.priors import Prior, PriorRuns, SplinePrior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.elementwise import equal, greater, maximum, minimum
from phifit.graph.layout import concatenate_flat, flatten, get_flat_indexes, reshape, sum_over, take
from phifit.graph.node import Array, Node, constant
from phifit.graph.products import matmul
from phifit.graph.sparse import bucketize, gather, scatter_add

_DEGREE = 3
# Knots at quantiles leave a long tail in one interval. A larger fraction resolves the tail, at the cost of the bulk.
_TAIL_FRACTION = 0.3
_MIN_STANDARDIZED_SPACING = 1e-10  # relative; it leaves six digits within a knot interval
_DIRECTIONS = {None: 0, 0: 0, "increasing": 1, 1: 1, "decreasing": -1, -1: -1}


class Spline(KnotBasis):
    """Cubic B-splines of each column, extrapolated linearly beyond the outer knots.

    Each column gives `knots + 1` outputs: the first B-spline is omitted, since the full set sums
    to a constant. With `l2="auto"` the fit selects each column's smoothness. It penalizes the
    second derivative, so a linear function is not shrunk.

    Parameters
    ----------
    knots : int or array
        Distinct positions, or the number of knots from each column's minimum to its maximum:
        near its quantiles, with extra knots in long tails.
    monotone : {"increasing", "decreasing"}, optional
        The prediction's direction in each column, also beyond the knots. The outputs are then
        monotone splines whose weights the fit constrains to be nonnegative, so they must feed the
        readout directly or through `Concat`. 1 and -1 are equivalent to the two names.
    trainable : bool
        Whether to fit the knot positions.

    Examples
    --------
    >>> x = np.linspace(0, 6, 200)
    >>> pf.Regressor(pf.Spline(12)).fit(x, np.sin(x)).predict([np.pi / 2]).round(2)
    array([1.])
    """

    _min_knot_count = 2

    def __init__(self, knots: int | ArrayLike, monotone: str | int | None = None, *, trainable: bool = False) -> None:
        super().__init__(knots, trainable=trainable)
        if monotone not in _DIRECTIONS:
            raise ValueError(f"monotone must be 'increasing', 'decreasing' or None, got {monotone!r}.")
        self.monotone = monotone
        if self.built_parameters and not np.diff(np.sort(self.built_parameters["knots"].value)).all():
            raise ValueError(f"The knots of Spline must be distinct, got {knots!r}.")

    def _compute_knots(self, values: Array, weights: Array) -> Array:
        knots = compute_knots(values, weights, self.knot_count, _TAIL_FRACTION)
        # The second derivative jumps at an outer knot, so rounding must not decide on which side the extreme row lies.
        knots[[0, -1]] += 1e-10 * np.diff(knots).min() * np.array([-1, 1])
        return knots

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        knots = self._add_knots(x, transform, context)
        inputs, sorted_knots = (
            (x.z, _sort_knots(knots)) if self.trainable else self._align_fixed_knots(x, knots, context)
        )
        splines = _build_b_splines(inputs, sorted_knots)
        width = self.knot_count + 1
        if direction := _DIRECTIONS[self.monotone]:
            splines = flatten(matmul(reshape(splines, (x.width, width)), constant(direction * np.tri(width))))
            context.unconstrained_monotone_count += splines.size
        priors = self._build_priors(sorted_knots, monotone=bool(direction))
        return replace(ScaledTensor.from_scaled(splines), priors=priors, is_constant=x.is_constant.repeat(width))

    def _align_fixed_knots(self, x: ScaledTensor, knots: Node, context: BuildContext) -> tuple[Node, Node]:
        """Return the input and the sorted knots in common units.

        After standardizing by a huge outlier, such as a fill value of 1e30, the other values would be equal.
        The median knot interval is then the unit.
        """
        standardized = np.sort(knots.attrs["value"])
        if (np.diff(standardized) > _MIN_STANDARDIZED_SPACING * np.abs(standardized[:, 1:])).all():
            return x.z, constant(standardized)
        raw = np.broadcast_to(np.sort(self.get_built_parameters()["knots"].value), knots.shape)
        transform = AffineTransform(raw[:, self.knot_count // 2], np.median(np.diff(raw), axis=1))
        scaled_knots = (raw - transform.shift[:, None]) / transform.scale[:, None]
        return context.restandardize(x, transform), constant(scaled_knots)

    def _build_priors(self, knots: Node, *, monotone: bool) -> PriorRuns:
        """Trainable knots have no fixed spacing to integrate over, so their weights get a difference penalty."""
        width = self.knot_count + 1
        if self.trainable:
            return ((width, Prior.MONOTONE if monotone else Prior.SMOOTH),) * knots.shape[0]
        return tuple((width, SplinePrior(column_knots, monotone)) for column_knots in knots.attrs["value"])


def _sort_knots(knots: Node) -> Node:
    """Sort each column's knots within the graph, since trainable knots can cross."""
    column_count, knot_count = knots.shape
    knot = reshape(knots, (column_count, knot_count, 1))
    other_knot = reshape(knots, (column_count, 1, knot_count))
    rank = sum_over(greater(knot, other_knot) + equal(knot, other_knot) * np.tri(knot_count, k=-1), [2])
    indexes = reshape(rank, knots.shape) + knot_count * np.arange(column_count)[:, None]
    return reshape(scatter_add(knots, indexes, knots.size), knots.shape)


def _build_b_splines(x: Node, knots: Node) -> Node:
    """Evaluate the basis by de Boor's recurrence, for `x` `(columns,)` and sorted `knots` `(columns, count)`."""
    column_count, knot_count = knots.shape
    index = get_flat_indexes(knots)
    clipped = minimum(maximum(x, take(knots, index[:, 0])), take(knots, index[:, -1]))
    interval = bucketize(take(knots, index[:, 1:-1]), x) if knot_count > 2 else 0 * x
    # The six knots around each interval, with the outer ones repeated.
    windows = np.clip(np.arange(knot_count - 1)[:, None] + np.arange(1 - _DEGREE, _DEGREE + 1), 0, knot_count - 1)
    row = interval + (knot_count - 1) * np.arange(column_count)
    local_knots = [gather(flatten(take(knots, index[:, window])), row) for window in windows.T]

    values: list[Node | float] = [1.0]
    for degree in range(1, _DEGREE + 1):
        # At the last degree, this shift adds slope times distance: the linear extrapolation.
        point = clipped + _DEGREE * (x - clipped) if degree == _DEGREE else clipped
        next_values = []
        carry = None
        for i, value in enumerate(values):
            low = local_knots[_DEGREE - degree + i]
            high = local_knots[_DEGREE + i]
            ratio = value / (high - low)
            rising = ratio * (point - low)
            falling = ratio * (high - point)  # `value - rising` would cancel beside a huge interval
            next_values.append(falling if carry is None else carry + falling)
            carry = rising
        values = [*next_values, rising]

    first_index = interval + ((knot_count + 1) * np.arange(column_count) - 1)
    is_first_included = greater(interval, 0)
    indexes = [first_index + 1 - is_first_included, *(first_index + i for i in range(1, _DEGREE + 1))]
    return scatter_add(
        concatenate_flat([is_first_included * values[0], *next_values[1:], rising]),
        concatenate_flat(indexes),
        column_count * (knot_count + 1),
    )
