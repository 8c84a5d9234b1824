"""The Laplace posterior of a problem with parameters for each group, in memory linear in the number of groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy import sparse

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.jacobian import build_row_gradients, build_sparse_matrix, compute_jacobian
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.graph.callback import get_untraced_reason
from phifit.graph.node import Array, as_per_row, constant
from phifit.graph.sparse import get_nonzeros
from phifit.inference.covariance import Covariance
from phifit.inference.posterior import (
    JITTERS,
    MAX_VARIANCE_INFLATION,
    MIN_RESIDUAL_DOF,
    Posterior,
    compute_pearson_statistic,
)
from phifit.solvers.block_arrow import BlockArrowInverse, BlockArrowMatrix, list_block_entries
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.solve import SolverResult

_CHUNK_ELEMENT_COUNT = 1 << 22  # rows times common parameters in memory at a time
_DIFFUSE_PRECISION = 1e-40  # the prior of a parameter that has no effect on any row


@dataclass(frozen=True)
class BlockCovariance(Covariance):
    """A `Covariance` plus the off-diagonal entries of each group's block: `values` at `(rows, columns)`."""

    rows: Array
    columns: Array
    values: Array

    @staticmethod
    def from_inverse(inverse: BlockArrowInverse) -> BlockCovariance:
        rows, columns = list_block_entries(inverse.block_indexes)
        values = inverse.blocks.ravel()
        is_off_diagonal = rows != columns
        diagonal = np.bincount(rows, values * ~is_off_diagonal, len(inverse.factor))
        return BlockCovariance(diagonal, inverse.factor, *(part[is_off_diagonal] for part in (rows, columns, values)))

    def compute_variances(self, design: Any) -> Array:
        corrections = (design * (design @ self._build_off_diagonal())).sum(axis=1)
        return np.asarray(np.maximum(super().compute_variances(design) + corrections, 0))

    def multiply_vector(self, vector: Array) -> Array:
        return np.asarray(super().multiply_vector(vector) + self._build_off_diagonal() @ vector)

    def propagate_covariance(self, design: Any) -> Array:
        whitened = design @ self.factor
        blocks = self._build_off_diagonal() + sparse.diags_array(self.diagonal)
        return np.asarray(whitened @ whitened.T + design @ blocks @ design.T)

    def compute_trace(self, matrix: Any) -> float:
        return super().compute_trace(matrix) + float((self._build_off_diagonal() * matrix).sum())

    def compute_entries(self, rows: Array, columns: Array) -> Array:
        """Return the entries at `(rows, columns)`."""
        block_entries = self._build_off_diagonal()[rows, columns] + self.diagonal[rows] * (rows == columns)
        return np.asarray(block_entries + np.einsum("ij,ij->i", self.factor[rows], self.factor[columns]))

    def apply_sandwich(self, excess: sparse.csr_array, scale: float) -> BlockCovariance:
        """Return `scale * (C + C @ excess @ C)` for this covariance C. `excess` must not couple two groups.

        The result is exact except between two groups, which no row's prediction depends on.
        """
        blocks = self._build_off_diagonal() + sparse.diags_array(self.diagonal)
        coupling = excess @ self.factor
        middle = np.eye(self.factor.shape[1]) + self.factor.T @ coupling
        eigenvalues, eigenvectors = np.linalg.eigh(middle)
        roots = np.sqrt(np.maximum(eigenvalues, np.finfo(float).eps))
        shifts = blocks @ coupling @ eigenvectors / roots
        indexes = np.arange(len(self.diagonal))
        rows, columns = np.r_[indexes, self.rows], np.r_[indexes, self.columns]
        entries = (blocks + blocks @ excess @ blocks)[rows, columns] - np.vecdot(shifts[rows], shifts[columns])
        diagonal, values = np.split(scale * entries, [len(indexes)])
        factor = np.sqrt(scale) * (self.factor @ eigenvectors * roots + shifts)
        return replace(self, diagonal=diagonal, factor=factor, values=values)

    def _build_off_diagonal(self) -> sparse.csr_array:
        return sparse.csr_array((self.values, (self.rows, self.columns)), (len(self.diagonal),) * 2)


class BlockPosterior(Posterior):
    """A posterior of all parameters, with one `BlockCovariance` and sparse Jacobians."""

    def iterate_designs(self, rows: InMemoryDataset, thread_pool: ThreadPool) -> Iterator[tuple[slice, int, int, Any]]:
        if get_untraced_reason([self.prediction]):
            designs = compute_jacobian(self.prediction, self.parameters, self.theta, rows, thread_pool)
            yield from ((slice(None), output, 0, designs[:, output]) for output in range(designs.shape[1]))
            return
        chunk_length = 1 + _CHUNK_ELEMENT_COUNT // (16 + self.covariance_blocks[0].factor.shape[1])
        for output, seed in enumerate(np.eye(self.prediction.size)):
            gradients = build_row_gradients(self.prediction, as_per_row(constant(seed)), self.parameters)
            graph = [as_per_row(node) for node in get_nonzeros(gradients)]
            for index, chunk in enumerate(rows.iter_chunks(chunk_length)):
                values, columns = run_once(graph, {"theta": self.theta}, chunk)
                row_slice = slice(index * chunk_length, index * chunk_length + len(chunk))
                yield row_slice, output, 0, build_sparse_matrix(values, columns, len(self.theta))

    def apply_relative_variances(self, problem: Problem, penalty: Penalty, relative_variances: Array) -> BlockPosterior:
        """Return the posterior if the noise of the problem's rows has `relative_variances` times the dispersion.

        If those rows are a sample, the others get the leverage-weighted mean of `relative_variances`. The prior, which
        is `penalty`, keeps its variance, so a random effect's variance between groups is unchanged.
        """
        (covariance,) = self.covariance_blocks
        assert isinstance(problem.rows, InMemoryDataset)
        curvature = problem.row_weight * problem.likelihood.compute_hessian_diagonal(problem.prediction, problem.target)
        (curvatures,) = run_once([as_per_row(curvature)], {"theta": self.theta}, problem.rows)
        curvatures = curvatures.reshape(relative_variances.shape)
        hat_diagonal = curvatures * self.compute_leverages(problem.rows, problem.thread_pool)
        scale = np.sum(hat_diagonal * relative_variances) / hat_diagonal.sum()
        if not (isinstance(covariance, BlockCovariance) and 0 < scale < np.inf):
            return self
        weights = curvatures * (relative_variances / scale - 1)
        excess = sparse.csr_array(penalty.to_sparse() * (1 / scale - 1))
        for row_slice, output, _, design in self.iterate_designs(problem.rows, problem.thread_pool):
            jacobian = sparse.csr_array(design)
            excess += jacobian.T @ sparse.diags_array(weights[row_slice, output]) @ jacobian
        return replace(self, covariance_blocks=(covariance.apply_sandwich(excess, scale),))


def compute_block_posterior(problem: Problem, result: SolverResult, copy_count: int) -> BlockPosterior:
    """Return the posterior of a problem that has `block_indexes`. See `compute_laplace_posterior`."""
    curvature = problem.compute_curvature(result.theta, True)
    assert isinstance(curvature, BlockArrowMatrix)
    diagonal = curvature.diagonal + result.penalty.diagonal
    covariance: Covariance = Covariance.from_diagonal(np.full(problem.size, np.inf))
    model_dof = float(problem.size)
    for jitter in JITTERS:
        damping = jitter * diagonal + _DIFFUSE_PRECISION * (diagonal == 0)
        try:
            covariance = BlockCovariance.from_inverse(curvature.invert(result.penalty, damping))
        except LinAlgError:
            continue
        model_dof -= covariance.compute_trace(result.penalty.to_sparse() + sparse.diags_array(damping))
        break
    residual_dof = problem.rows.observation_count * problem.targets_per_row / copy_count - model_dof
    residual_dof = residual_dof if residual_dof > MIN_RESIDUAL_DOF else 0.0
    pearson = compute_pearson_statistic(problem, result.theta) / copy_count
    return BlockPosterior(
        problem.prediction,
        result.theta,
        tuple(problem.parameters),
        None,
        (covariance,),
        problem.likelihood.estimate_dispersion(pearson, residual_dof) * copy_count,
        residual_dof,
        pearson / residual_dof if residual_dof else np.inf,
        (diagonal == 0) | (covariance.variances * diagonal > MAX_VARIANCE_INFLATION),
    )
