"""Representations of the Gauss-Newton matrix `JᵀJ`, and their factorizations."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.linalg import LinAlgError
from scipy import sparse
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import splu

from phifit.graph.node import Array
from phifit.solvers.penalty import Penalty

if TYPE_CHECKING:
    from phifit.engine.device.cholesky import DeviceMatrix

FIXED_PRECISION = 1e30  # relative to a diagonal entry's scale; adding it removes that parameter from the system
_MIN_RELATIVE_PIVOT = 1e-5  # a Cholesky pivot divided by its diagonal entry; below it QR is used


class Factorization(NamedTuple):
    """Operations on a factorized symmetric positive definite matrix A.

    Attributes
    ----------
    compute_traces : callable
        Returns `tr(A⁻¹ S_g)` for each group g of the penalty at unit strength.
    estimate_condition_number : callable
        Returns the condition number of A with its diagonal scaled to one.
    upper : array or None
        The upper triangular U with `UᵀU = A`, if the factorization has one.
    """

    solve: Callable[[Array], Array]
    compute_traces: Callable[[], Array]
    compute_log_determinant: Callable[[], float]
    estimate_condition_number: Callable[[], float]
    upper: Array | None = None


class Curvature(Protocol):
    @property
    def diagonal(self) -> Array: ...

    def compute_quadratic_form(self, vector: Array) -> float:
        """Return `vᵀ JᵀJ v` for `v = vector`."""

    def factorize(self, penalty: Penalty, damping: Array) -> Factorization:
        """Factorize `JᵀJ + S + diag(damping)`, or raise LinAlgError if that is not positive definite."""


def _compute_cholesky(lower: Array) -> Array:
    """Return the upper Cholesky factor in Fortran order. It overwrites the C-order `lower`."""
    upper, error_code = lapack.dpotrf(lower.T, overwrite_a=True)
    if error_code or not math.isfinite(upper[-1, -1]):
        raise LinAlgError("The matrix is not positive definite.")
    return np.asarray(upper)


def _build_factorization(upper: Array, penalty: Penalty) -> Factorization:
    def compute_traces() -> Array:
        if penalty.is_diagonal:
            inverse = np.ascontiguousarray(lapack.dtrtri(upper)[0])
            return penalty.compute_group_traces(np.vecdot(inverse, inverse)[penalty.row])
        inverse = lapack.dpotri(upper)[0]
        return penalty.compute_group_traces(
            inverse[np.minimum(penalty.row, penalty.column), np.maximum(penalty.row, penalty.column)]
        )

    def solve(rhs: Array) -> Array:
        return np.asarray(blas.dtrsv(upper, blas.dtrsv(upper, rhs, trans=1), overwrite_x=True))

    def compute_log_determinant() -> float:
        return 2 * float(np.log(np.abs(upper.diagonal())).sum())

    def estimate_condition_number() -> float:
        return float(max(lapack.dtrcon(upper / np.linalg.norm(upper, axis=0))[0], 1e-100) ** -2)

    return Factorization(solve, compute_traces, compute_log_determinant, estimate_condition_number, upper)


@dataclass(frozen=True)
class GramMatrix:
    """The dense matrix `JᵀJ`, of which only the lower triangle is read."""

    lower: Array

    @property
    def diagonal(self) -> Array:
        return self.lower.diagonal()

    def compute_quadratic_form(self, vector: Array) -> float:
        return float(vector @ blas.dsymv(1.0, self.lower.T, vector))

    def factorize(self, penalty: Penalty, damping: Array) -> Factorization:
        matrix = self.lower.copy()
        if not penalty.is_diagonal:
            np.add.at(matrix.ravel(), penalty.row * len(matrix) + penalty.column, penalty.entries)
        matrix.ravel()[:: len(matrix) + 1] = self.diagonal + penalty.diagonal + damping
        return _build_factorization(_compute_cholesky(matrix), penalty)


class DeviceGramMatrix(GramMatrix):
    """A dense Gram matrix that is factorized on the GPU."""

    @cached_property
    def _matrix(self) -> DeviceMatrix:
        from phifit.engine.device.cholesky import DeviceMatrix  # JAX is an optional dependency

        return DeviceMatrix(self.lower)

    def factorize(self, penalty: Penalty, damping: Array) -> Factorization:
        cholesky = self._matrix.compute_cholesky(penalty.row, penalty.column, penalty.entries, damping)
        if not np.isfinite(cholesky.diagonal).all():
            raise LinAlgError("The matrix is not positive definite.")
        return Factorization(
            cholesky.solve,
            lambda: penalty.compute_group_traces(cholesky.compute_inverse_entries(penalty.row, penalty.column)),
            lambda: 2 * float(np.log(cholesky.diagonal).sum()),
            lambda: GramMatrix.factorize(self, penalty, damping).estimate_condition_number(),
        )


class JacobianMatrix:
    """The explicit Jacobian J. The penalty must be diagonal.

    With fewer rows than parameters it solves the smaller, dual system. Otherwise it uses QR where the squared
    condition number of the normal equations would lose precision.
    """

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self._is_wide = len(matrix) < matrix.shape[1]

    @cached_property
    def diagonal(self) -> Array:
        return np.asarray(np.einsum("ij,ij->j", self.matrix, self.matrix)) if self._is_wide else self.gram.diagonal

    def compute_quadratic_form(self, vector: Array) -> float:
        product = self.matrix @ vector
        return float(product @ product)

    def factorize(self, penalty: Penalty, damping: Array) -> Factorization:
        ridge = penalty.diagonal + damping
        if self._is_wide:
            return self._factorize_by_woodbury(penalty, ridge)
        with suppress(LinAlgError):
            factor = self.gram.factorize(penalty, damping)
            assert factor.upper is not None
            pivots = factor.upper.diagonal()
            if np.count_nonzero(pivots * pivots > _MIN_RELATIVE_PIVOT * (self.diagonal + ridge)) == len(ridge):
                return factor
        upper = compute_r_factor(np.vstack([self._r_factor, np.diag(np.sqrt(ridge))]))
        if not (np.isfinite(upper).all() and upper.diagonal().all()):
            raise LinAlgError("The matrix is singular.")
        return _build_factorization(upper, penalty)

    @cached_property
    def gram(self) -> GramMatrix:
        return GramMatrix(self.matrix.T @ self.matrix)

    @cached_property
    def _r_factor(self) -> Array:
        return compute_r_factor(self.matrix)

    def _factorize_by_woodbury(self, penalty: Penalty, ridge: Array) -> Factorization:
        """Factorize `JᵀJ + diag(ridge)` through its capacitance matrix, which has a row for each row of J."""
        if not ridge.all():
            raise LinAlgError("The matrix is singular.")
        scale = 1 / np.sqrt(ridge)
        scaled_jacobian = self.matrix * scale
        capacitance = blas.dsyrk(1.0, scaled_jacobian.T, trans=1).T
        capacitance.ravel()[:: len(capacitance) + 1] += 1
        upper = _compute_cholesky(capacitance)
        dual = _build_factorization(upper, penalty)

        def solve(rhs: Array) -> Array:
            rhs = rhs * scale
            return np.asarray(scale * (rhs - dual.solve(scaled_jacobian @ rhs) @ scaled_jacobian))

        def compute_traces() -> Array:
            whitened = blas.dtrsm(1.0, upper, scaled_jacobian.T, side=1)
            return penalty.compute_group_traces(((1 - np.einsum("ij,ij->i", whitened, whitened)) / ridge)[penalty.row])

        return Factorization(
            solve,
            compute_traces,
            lambda: dual.compute_log_determinant() + np.log(ridge).sum(),
            dual.estimate_condition_number,
        )


class LazyJacobianMatrix(JacobianMatrix):
    """A tall Jacobian whose `JᵀJ` is known. `compute_matrix` is called only if that is too ill-conditioned."""

    def __init__(self, gram: GramMatrix, compute_matrix: Callable[[], Array]) -> None:
        self.gram = gram
        self._is_wide = False
        self._compute_matrix = compute_matrix

    @cached_property
    def matrix(self) -> Array:  # type: ignore[override]
        return self._compute_matrix()


@dataclass(frozen=True)
class SparseGramMatrix:
    """A banded or otherwise sparse `JᵀJ`, with both triangles stored."""

    matrix: sparse.csc_array

    @property
    def diagonal(self) -> Array:
        return np.asarray(self.matrix.diagonal())

    def compute_quadratic_form(self, vector: Array) -> float:
        return float(vector @ (self.matrix @ vector))

    def factorize(self, penalty: Penalty, damping: Array) -> Factorization:
        solve, pivots = self._compute_lu(penalty, damping)

        def compute_traces() -> Array:
            """Return finite differences: a trace is the log determinant's derivative by its group's strength."""
            steps = 1e-3 * np.diag(penalty.strengths)
            perturbed_pivots = [
                self._compute_lu(penalty.replace_strengths(penalty.strengths + step), damping)[1] for step in steps
            ]
            return np.asarray(np.log(np.array(perturbed_pivots) / pivots).sum(axis=1) / steps.diagonal())

        return Factorization(
            solve,
            compute_traces,
            lambda: np.log(pivots).sum(),
            lambda: float(np.max((self.diagonal + penalty.diagonal + damping) / pivots)),
        )

    def _compute_lu(self, penalty: Penalty, damping: Array) -> tuple[Callable[[Array], Array], Array]:
        """Return the solve function and the pivots of an LU factorization without permutations."""
        matrix = (self.matrix + penalty.to_sparse() + sparse.diags_array(damping)).tocsc()
        try:
            factors = splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise LinAlgError("The matrix is singular.") from error
        if not ((pivots := factors.U.diagonal()) > 0).all():
            raise LinAlgError("The matrix is not positive definite.")
        return factors.solve, pivots


def compute_r_factor(matrix: Array) -> Array:
    """Return R of the QR factorization of `matrix`."""
    return np.asfortranarray(np.triu(lapack.dgeqrf(matrix, lwork=64 * matrix.shape[1])[0][: matrix.shape[1]]))
