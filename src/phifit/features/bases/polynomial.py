"""The monomial basis, fitted through polynomials that are orthogonal on the data."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from phifit.features.base import require_count
from phifit.features.bases.basis import Basis
from phifit.features.context import BuildContext
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, BasisChange, ScaledTensor
from phifit.graph.layout import concatenate, flatten, reshape
from phifit.graph.node import Array, constant
from phifit.graph.numpy_rules import trace


class Polynomial(Basis):
    """The monomials `x, x**2, ..., x**degree` of each column. A fit extrapolates as its highest power.

    Parameters
    ----------
    degree : int
        The highest power, and the number of outputs for each column.

    Examples
    --------
    >>> pf.Polynomial(3)([2.0])
    array([[2., 4., 8.]])
    """

    def __init__(self, degree: int) -> None:
        self.degree = require_count(degree, "The degree of Polynomial")

    def forward(self, x: Any) -> Any:
        return np.stack(list(accumulate([x] * self.degree, np.multiply)), axis=-1).reshape(len(x), -1)

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        if self.degree == 1:
            return replace(x, columns=()).with_prior(Prior.PARAMETRIC)
        powers = trace(self.forward, x.raw)
        if not context.is_building:
            return ScaledTensor.from_scaled(powers)
        recurrence = _compute_recurrence(*context.sample_values(x.z), self.degree)

        # Apply the recurrence to the graph, and to each polynomial's coefficients in the raw x.
        nodes = [constant(0.0), constant(1.0)]
        series: list[Any] = [0.0, np.eye(self.degree + 1, 1)]
        for alpha, beta, norm in recurrence:
            nodes.append(((x.z - alpha) * nodes[-1] - beta * nodes[-2]) / norm)
            times_z = (np.roll(series[-1], 1, axis=0) - transform.shift * series[-1]) / transform.scale
            series.append((times_z - alpha * series[-1] - beta * series[-2]) / norm)
        coefficients = np.stack(series[2:], axis=-1).swapaxes(0, 1)  # column, power, polynomial
        z = flatten(concatenate([reshape(node, (x.width, 1)) for node in nodes[2:]]))
        basis_change = BasisChange(0, constant(coefficients[:, 1:]), constant(np.linalg.inv(coefficients[:, 1:])))
        tensor = ScaledTensor.from_scaled(z, constant(-coefficients[:, 0].ravel())).with_prior(Prior.PARAMETRIC)
        return replace(tensor, raw=powers, basis_changes=(basis_change,), is_constant=x.is_constant.repeat(self.degree))


def _compute_recurrence(z: Array, weights: Array, degree: int) -> list[tuple[Array, Array, Array]]:
    """Return the Stieltjes coefficients of the recurrence `((z - alpha) * current - beta * previous) / norm`."""
    normalized_weights = weights / weights.sum()
    terms = []
    previous = np.zeros_like(z)
    current = np.ones_like(z)
    beta = np.zeros(z.shape[1])
    for _ in range(degree):
        alpha = normalized_weights @ (z * current**2)
        unnormalized = (z - alpha) * current - beta * previous
        rms = np.sqrt(normalized_weights @ unnormalized**2)
        # With too few distinct values the polynomial is zero on the data, and must stay so.
        is_nonzero = rms > 1e-7
        norm = np.where(is_nonzero, rms, 1.0)
        terms.append((alpha, beta, norm))
        previous = current
        current = unnormalized / norm
        beta = norm * is_nonzero
    return terms
