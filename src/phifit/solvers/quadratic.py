"""The second-order expansion of a loss, which replaces the rows of earlier batches in `partial_fit`."""

from dataclasses import dataclass

import numpy as np

from phifit.graph.node import Array
from phifit.solvers.curvature import Curvature, GramMatrix, JacobianMatrix
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem

MAX_PARAMETER_COUNT = 2000  # the matrix then takes 32 MB


@dataclass(frozen=True)
class QuadraticLoss:
    """`vᵀ matrix v / 2`, where v is `theta - center` followed by a one."""

    center: Array
    matrix: Array

    def evaluate(self, theta: Array) -> tuple[float, Array]:
        """Return the loss and its gradient."""
        offset = np.append(theta - self.center, 1.0)
        product = self.matrix @ offset
        return 0.5 * float(offset @ product), product[:-1]

    def add_curvature(self, curvature: Curvature) -> GramMatrix:
        return GramMatrix(self.matrix[:-1, :-1] + _densify_curvature(curvature))


def has_quadratic_loss(problem: Problem) -> bool:
    """Return whether an expansion can replace the rows. That of a network holds only for very small steps."""
    return not problem.is_network and problem.size <= MAX_PARAMETER_COUNT and problem.block_indexes is None


def measure_expansion_error(problem: Problem, center: Array, theta: Array) -> float:
    """Return the change of the loss's second-order term between `center` and `theta`, per unit of weight."""
    before = problem.compute_curvature(center, False).compute_quadratic_form(theta - center)
    after = problem.compute_curvature(theta, False).compute_quadratic_form(theta - center)
    return 0.5 * abs(after - before) / problem.total_weight


def expand_loss(loss: float, gradient: Array, curvature: Curvature) -> Array:
    """Return the matrix of a `QuadraticLoss` with this value, gradient and curvature at its center."""
    matrix = np.empty((len(gradient) + 1,) * 2)
    matrix[:-1, :-1] = _densify_curvature(curvature)
    matrix[-1, :-1] = matrix[:-1, -1] = gradient
    matrix[-1, -1] = 2 * loss
    return matrix


def estimate_earlier_loss(problem: Problem, theta: Array, penalty: Penalty, earlier_weight: float) -> QuadraticLoss:
    """Approximate the loss of earlier rows that stored no expansion, assuming that they resemble the problem's rows.

    `theta` minimizes the result plus `penalty`. A batch with few rows for each parameter underestimates the
    curvature in most directions, so the diagonal is increased in proportion.
    """
    hessian = _densify_curvature(problem.compute_curvature(theta, False))
    diagonal = np.where(problem.is_well_scaled, hessian.diagonal().mean(), hessian.diagonal())
    hessian = hessian + np.diag(diagonal * problem.size / (problem.size + problem.residual_count))
    ratio = earlier_weight / problem.total_weight
    matrix = expand_loss(
        ratio * problem.compute_loss(theta), -penalty.compute_gradient(theta), GramMatrix(ratio * hessian)
    )
    return QuadraticLoss(theta, matrix)


def _densify_curvature(curvature: Curvature) -> Array:
    if type(curvature) is JacobianMatrix:
        return curvature.gram.lower  # a matrix product has both triangles
    if isinstance(curvature, JacobianMatrix):
        curvature = curvature.gram
    assert isinstance(curvature, GramMatrix)
    indexes = np.arange(len(curvature.lower))
    return np.where(indexes[:, None] >= indexes, curvature.lower, curvature.lower.T)
