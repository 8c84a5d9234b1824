"""Cholesky factorization on the GPU. The CPU would take longer to factor a large matrix than the GPU to form it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from phifit.engine.device.compilation import jit
from phifit.engine.device.runtime import DeviceArray, use_device
from phifit.graph.node import Array


class DeviceMatrix:
    """A symmetric matrix on the device, of which only the lower triangle is read."""

    def __init__(self, lower: Array) -> None:
        with use_device():
            self._lower = jax.device_put(lower)

    def compute_cholesky(
        self, row: Array, column: Array, entries: Array, diagonal_shift: Array
    ) -> DeviceCholeskyFactor:
        """Factor the matrix after adding `entries` at `(row, column)` and `diagonal_shift` to its diagonal."""
        with use_device():
            return DeviceCholeskyFactor(*_compute_cholesky(self._lower, row, column, entries, diagonal_shift))


class DeviceCholeskyFactor:
    """A lower Cholesky factor. Its `diagonal` is NaN if the matrix was not positive definite."""

    def __init__(self, lower: DeviceArray, diagonal: DeviceArray) -> None:
        self._lower = lower
        self.diagonal = np.asarray(diagonal)

    def solve(self, rhs: Array) -> Array:
        with use_device():
            return np.array(_solve_factored(self._lower, rhs))

    def compute_inverse_entries(self, row: Array, column: Array) -> Array:
        with use_device():
            return np.asarray(_compute_inverse_entries(self._lower, row, column))


@jit
def _compute_cholesky(
    lower: DeviceArray, row: Array, column: Array, entries: Array, diagonal_shift: Array
) -> tuple[DeviceArray, DeviceArray]:
    factor = jax.lax.linalg.cholesky(
        lower.at[row, column].add(entries) + jnp.diag(diagonal_shift), symmetrize_input=False
    )
    return factor, factor.diagonal()


@jit
def _solve_factored(factor: DeviceArray, rhs: Array) -> DeviceArray:
    return cho_solve((factor, True), rhs)


@jit
def _compute_inverse_entries(factor: DeviceArray, row: Array, column: Array) -> DeviceArray:
    return cho_solve((factor, True), jnp.eye(len(factor)))[row, column]
