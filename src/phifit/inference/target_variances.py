"""Inference with targets that are weighted by estimated noise variances, after Kenward and Roger."""

from dataclasses import dataclass

import numpy as np

from phifit.graph.node import Array

MIN_TARGET_DOF = 3  # a target with fewer residual degrees of freedom is nearly interpolated


def estimate_relative_variances(square_sums: Array, dofs: Array) -> Array:
    """Return each target's noise variance relative to the pooled one, from its weighted residuals' `square_sums`.

    The residuals of a nearly interpolated target do not estimate its noise, so its ratio is shrunk towards one.
    """
    prior_dofs = np.maximum(MIN_TARGET_DOF - dofs, 0)
    return np.asarray((square_sums / square_sums.sum() * dofs.sum() + prior_dofs) / (dofs + prior_dofs))


@dataclass(frozen=True)
class TargetVariances:
    """Each target's term of the parameters' covariance, and the degrees of freedom of its noise variance.

    `covariances` has the shape `(targets, parameters, parameters)`. Its sum is the covariance for known weights, per
    unit of dispersion.
    """

    covariances: Array
    dofs: Array

    def compute_terms(self, gradient: Array) -> Array:
        """Return each target's term of the variance of `gradient @ theta`."""
        return np.asarray(self.covariances @ gradient @ gradient)

    def estimate_dof(self, gradient: Array) -> float:
        """Return Satterthwaite's degrees of freedom for `gradient @ theta`."""
        terms = self.compute_terms(gradient)
        if not terms.sum() > 0:
            return float(self.dofs.sum())
        return float(1 / np.sum((terms / terms.sum()) ** 2 / self.dofs))
