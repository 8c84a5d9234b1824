"""The inverse of a penalized Gauss-Newton matrix, in a factored form whose size depends on the matrix's sparsity."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from scipy import linalg, sparse
from scipy.linalg import lapack

from phifit.graph.node import Array

MAX_DENSE_SIZE = 5000  # parameters, above which correlations are ignored to bound memory and time
_MIN_SPARSE_SIZE = 200  # parameters, below which a dense factorization is cheap enough


@dataclass(frozen=True)
class Covariance:
    """The matrix `diag(diagonal) + factor @ factor.T`. `factor` may have low rank, or no columns."""

    diagonal: Array
    factor: Array

    @staticmethod
    def from_factor(factor: Array) -> Covariance:
        return Covariance(np.zeros(len(factor)), factor)

    @staticmethod
    def from_diagonal(diagonal: Array) -> Covariance:
        return Covariance(diagonal, np.zeros((len(diagonal), 0)))

    @property
    def variances(self) -> Array:
        return np.asarray(self.diagonal + np.vecdot(self.factor, self.factor))

    def compute_variances(self, design: Any) -> Array:
        """Return the variance of each row of `design @ theta`. `design` is a dense or sparse matrix."""
        whitened = design @ self.factor
        variances = np.einsum("ij,ij->i", whitened, whitened)
        return np.asarray(variances + (design * design) @ self.diagonal if self.diagonal.any() else variances)

    def multiply_vector(self, vector: Array) -> Array:
        return np.asarray(self.diagonal * vector + self.factor @ (self.factor.T @ vector))

    def propagate_covariance(self, design: Array) -> Array:
        """Return the covariance of `design @ theta`."""
        whitened = design @ self.factor
        return np.asarray(whitened @ whitened.T + (design * self.diagonal) @ design.T)

    def compute_trace(self, matrix: Any) -> float:
        """Return the trace of the product of this covariance and the symmetric `matrix`."""
        return float(self.diagonal @ matrix.diagonal() + np.sum(self.factor * (matrix @ self.factor)))


def invert_precision(precision: sparse.csr_array) -> Covariance:
    """Eliminate mutually uncoupled parameters, such as a category's levels, and factor their Schur complement.

    Raises LinAlgError if `precision` is not positive definite.
    """
    size = precision.shape[0]
    diagonal = precision.diagonal()
    is_uncoupled = _find_independent_set(precision) if size > _MIN_SPARSE_SIZE else np.zeros(size, bool)
    coupled = np.flatnonzero(~is_uncoupled)
    uncoupled = np.flatnonzero(is_uncoupled)
    if len(coupled) * size > MAX_DENSE_SIZE**2 or not len(coupled):
        return Covariance.from_diagonal(1 / diagonal)
    coupling = precision[uncoupled][:, coupled]
    regression = sparse.diags_array(1 / diagonal[uncoupled]) @ coupling
    schur_complement = (precision[coupled][:, coupled] - coupling.T @ regression).toarray()
    if not np.isfinite(schur_complement).all():
        raise LinAlgError("The Schur complement of precision contains NaN or inf.")
    inverse_cholesky = np.triu(lapack.dtrtri(linalg.cholesky(schur_complement))[0])
    factor = np.empty((size, len(coupled)))
    factor[coupled] = inverse_cholesky
    factor[uncoupled] = -(regression @ inverse_cholesky)
    return Covariance(is_uncoupled / diagonal, factor)


def _find_independent_set(matrix: sparse.csr_array) -> Array:
    """Return a mask of rows whose submatrix is diagonal, selected greedily from the sparsest row on.

    The mask is all False unless it would select more than half of the rows.
    """
    is_selected, is_excluded = np.zeros((2, matrix.shape[0]), bool)
    for row in np.argsort(np.diff(matrix.indptr), kind="stable"):
        if not is_excluded[row]:
            is_selected[row] = True
            is_excluded[matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]]] = True
    return is_selected if 2 * is_selected.sum() > len(is_selected) else np.zeros(len(is_selected), bool)
