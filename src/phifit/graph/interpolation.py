"""The tracing rule of `np.interp`. The abscissas and the ordinates may both depend on parameters."""

from typing import Any

import numpy as np

from phifit.graph import elementwise as e
from phifit.graph.node import CONSTANT, Node, constant
from phifit.graph.sparse import gather
from phifit.graph.tracer import Tracer, TracingError, apply_broadcast, as_tracer

_UNIFORM_TOLERANCE = 1e-12  # in spacings; within it of a knot, the adjacent segment may be extrapolated


def trace_interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tracer:
    abscissas = as_tracer(xp)
    ordinates = as_tracer(fp)
    if abscissas.node.is_per_row or ordinates.node.is_per_row:
        raise TracingError("it interpolates between rows")
    if period is not None:
        if abscissas.node.op is not CONSTANT or isinstance(period, Tracer):
            raise TracingError("interp with a period needs constant xp and period; use np.interp(x % period, xp, fp)")
        period = abs(period)
        phases = abscissas.node.attrs["value"] % period
        order = np.argsort(phases)
        indexes = np.r_[order[-1], order, order[0]]
        shifts = np.r_[-period, np.zeros(len(order)), period]
        return trace_interp(as_tracer(x) % period, phases[indexes] + shifts, ordinates[indexes])
    slopes = (ordinates[1:] - ordinates[:-1]) / (abscissas[1:] - abscissas[:-1])
    first = ordinates[0]
    last = ordinates[-1]

    def interpolate(x: Node, left: Node, right: Node) -> Node:
        index = _find_segment(abscissas.node, x)
        value = gather(ordinates.node, index) + (x - gather(abscissas.node, index)) * gather(slopes.node, index)
        value = e.where(e.equal(x, abscissas[-1].node), last.node, value)
        return e.where(e.greater(abscissas[0].node, x), left, e.where(e.greater(x, abscissas[-1].node), right, value))

    return apply_broadcast(interpolate, [x, first if left is None else left, last if right is None else right])


def _find_segment(abscissas: Node, x: Node) -> Node:
    """Return the index of the last of the sorted `abscissas` that is <= x. Only a uniform grid needs no bisection."""
    if abscissas.op is CONSTANT:
        grid = abscissas.attrs["value"]
        spacing = (grid[-1] - grid[0]) / (grid.size - 1)
        if (np.abs(np.linspace(grid[0], grid[-1], grid.size) - grid) < _UNIFORM_TOLERANCE * spacing).all():
            return e.floor(e.minimum((x - grid[0]) / spacing, constant(grid.size - 2)))
    index = constant(0.0)
    for level in reversed(range((abscissas.size - 1).bit_length())):
        candidate = index + 2**level
        index = e.where(e.greater_equal(x, gather(abscissas, candidate)), candidate, index)
    return index
