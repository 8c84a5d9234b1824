"""What a least-squares solver knows at its solution, kept with the rows so that the posterior needs no further pass."""

from typing import NamedTuple

from phifit.graph.node import Array, Node
from phifit.solvers.curvature import Curvature, GramMatrix
from phifit.solvers.likelihoods import Likelihood
from phifit.solvers.problem import Problem

_CACHE_KEY = "linearization"


class Linearization(NamedTuple):
    """`JᵀJ` and the weighted sum of squared residuals of `prediction` at `theta`."""

    prediction: Node
    theta: Array
    curvature: Curvature
    square_sum: float
    weighting: Likelihood | None


def store_linearization(problem: Problem, theta: Array, curvature: Curvature, loss: float) -> None:
    linearization = Linearization(problem.prediction, theta, curvature, 2 * loss, _get_weighting(problem))
    problem.rows.cache[_CACHE_KEY] = linearization


def find_linearization(problem: Problem, theta: Array) -> Linearization | None:
    """Return what a solver stored for the problem's rows, if its solution for this prediction was `theta`."""
    cached: Linearization | None = problem.rows.cache.get(_CACHE_KEY)
    if not (cached and cached.prediction is problem.prediction and cached.weighting == _get_weighting(problem)):
        return None
    if cached.theta.tobytes() != theta.tobytes() or problem.size != len(theta):
        return None
    if isinstance(cached.curvature, GramMatrix):
        return cached._replace(curvature=problem.attach_jacobian(cached.curvature, theta))
    return cached


def _get_weighting(problem: Problem) -> Likelihood | None:
    """Return None for least squares, whose linearization does not depend on the likelihood's settings."""
    return None if problem.likelihood.is_least_squares else problem.likelihood
