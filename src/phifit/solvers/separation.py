"""Detects separated classes, for which unpenalized logistic regression has no finite solution."""

import numpy as np
from numpy.linalg import LinAlgError

from phifit.graph.node import Array
from phifit.solvers.curvature import GramMatrix
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.quadratic import expand_loss

_MAX_SEPARATED_LOSS = 0.01  # summed over the rows; one misclassified row costs at least log(2)
_NEWTON_STEP_COUNT = 6
_STEP_MULTIPLE = 8.0
_SHRINKAGE = 0.5
_MIN_STEP = 1e-3  # in standardized units; under separation each Newton step adds about one to a logit


def is_separated(problem: Problem, theta: Array, expansion: Array | None) -> bool:
    """Return whether the classes are completely or quasi-completely separated.

    Near a finite minimum, more than twice the Newton step increases the loss. Under separation it still decreases it.
    `expansion` is the matrix of a `QuadraticLoss` centered on the converged `theta`, if the solver stored one.
    """
    no_penalty = Penalty.from_priors(problem.size, [], 0.0, is_tunable=False)
    if expansion is None:  # L-BFGS can continue until the separated rows' curvature is below rounding error
        theta = _SHRINKAGE * theta
    for _ in range(_NEWTON_STEP_COUNT):
        if expansion is None:
            expansion = expand_loss(*problem.compute_loss_and_gradient(theta), problem.compute_curvature(theta, False))
        loss = expansion[-1, -1] / 2
        gradient = expansion[-1, :-1]
        curvature = GramMatrix(expansion[:-1, :-1])
        if loss < _MAX_SEPARATED_LOSS * problem.total_weight / len(problem.rows):
            return True
        try:
            step = curvature.factorize(no_penalty, np.full(problem.size, 1e-14 * curvature.diagonal.max())).solve(
                gradient
            )
        except LinAlgError:
            return False
        if np.abs(step).max() < _MIN_STEP:
            return False
        theta = theta - step
        expansion = None
    return bool(problem.compute_loss(theta - _STEP_MULTIPLE * step) < (1 - 1e-13) * loss)
