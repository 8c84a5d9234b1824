"""Intervals for a group that training did not contain, where the mean is nonlinear in the random effects.

Such effects vary too widely to linearize: under `exp`, a symmetric interval misses mostly above. So their quantiles
are propagated through the formula, and combined with the other errors by the first-order reliability method. A bound
is then the extreme over all orthogonal divisions of the critical value between the two sources.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, special

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import compile_program
from phifit.engine.threads import open_thread_pool
from phifit.fitting.member import Member
from phifit.graph.node import Array
from phifit.inference.satterthwaite import count_group_dof
from phifit.solvers.random_effects import VarianceComponents

_DRAW_COUNT = 512  # more draws give more precise quantiles of several effects, at one prediction each
_MAX_NORMAL_SCORE = 2.4  # few draws lie beyond it, so a higher level scales the draws instead
_PROBE_COUNT = 8  # draws that detect a nonlinear row
_MIN_NONLINEARITY = 0.01  # relative to the change of the mean; a row with less keeps its linearized interval
_DIFFERENCE_STEP = 1e-3  # in standard deviations of the effects
_ANGLES = np.linspace(0.02, np.pi / 2, 9)  # with this spacing, the maximum is underestimated by at most 0.5%
_CHUNK_ELEMENT_COUNT = 1 << 23  # outputs of all draws in memory at a time

# Maps a table for `Calibration.compute_variances`, its row indexes and a level to the linearized bounds.
type BoundsFunction = Callable[[InMemoryDataset, Array, float], Array]


@dataclass(frozen=True)
class NewGroupDistribution:
    """The distribution of a new group's parameters, including the error of their mean. `dispersion` scales it."""

    member: Member
    components: VarianceComponents
    dispersion: float

    def correct_bounds(
        self, bounds: Array, table: InMemoryDataset, level: float, critical_value: float, compute_bounds: BoundsFunction
    ) -> None:
        """Overwrite the linearized `bounds`, `(2, rows, targets)`, of the rows of `table` that are nonlinear."""
        normal_value = float(special.ndtri((1 + level) / 2))
        score = min(normal_value, _MAX_NORMAL_SCORE)
        probabilities = special.ndtr(score * np.outer([-1, 1], np.cos(_ANGLES)))
        levels = 2 * special.ndtr(normal_value * np.sin(_ANGLES)) - 1
        steps = _DIFFERENCE_STEP * np.eye(len(self._factor))
        differences = self._compute_outputs(table["X"], steps) - self._compute_outputs(table["X"], -steps)
        slopes = np.nan_to_num(differences / (2 * _DIFFERENCE_STEP))
        leverages = np.maximum(table["leverage"] - np.sum(slopes**2, axis=0) / self.dispersion, 0)
        indexes = np.flatnonzero(self._find_nonlinear_rows(table, slopes))
        chunk_length = max(1, _CHUNK_ELEMENT_COUNT // (_DRAW_COUNT * bounds.shape[-1]))
        for start in range(0, len(indexes), chunk_length):
            rows = indexes[start : start + chunk_length]
            arrays = {name: table[name][rows] for name in table.arrays} | {"leverage": leverages[rows]}
            outputs = self._compute_outputs(arrays["X"], _draw_normal_points(len(steps)) * critical_value / score)
            outputs = np.where(np.isnan(outputs), arrays["output"], np.nan_to_num(outputs))
            quantiles = np.quantile(outputs, probabilities, axis=0, method="hazen")
            mean = self.member.likelihood.compute_moments(arrays["output"])[0]
            for side, select_extreme in enumerate((np.fmin, np.fmax)):
                candidates = [
                    compute_bounds(InMemoryDataset(arrays | {"output": output}), rows, conditional_level)[side]
                    for output, conditional_level in zip(quantiles[side], levels, strict=True)
                ]
                bounds[side, rows] = select_extreme.reduce([mean, *candidates])

    @cached_property
    def _factor(self) -> Array:
        """A square root of the covariance of the new group's deviations."""
        factors = []
        for indexes, covariance in zip(self.components.indexes, self.components.covariances, strict=True):
            scale = (1 + 1 / (count_group_dof(indexes) + 1)) * self.dispersion / self.components.dispersion
            values, vectors = linalg.eigh(covariance)
            factors.append(vectors[:, ::-1] * np.sqrt(scale * np.maximum(values[::-1], 0)))
        return np.asarray(linalg.block_diag(*factors))

    def _find_nonlinear_rows(self, table: InMemoryDataset, slopes: Array) -> Array:
        """Return a mask of the rows whose mean departs from its linearization. A known group's does not change."""
        points = np.random.default_rng(0).normal(0, math.sqrt(2), (_PROBE_COUNT, len(slopes)))
        compute_moments = self.member.likelihood.compute_moments
        mean, link_derivative, _ = compute_moments(table["output"])
        changes = compute_moments(self._compute_outputs(table["X"], points))[0] - mean
        errors = np.abs(changes - link_derivative * np.tensordot(points, slopes, 1)).max(axis=0)
        is_linear = errors <= _MIN_NONLINEARITY * np.minimum(np.abs(changes).max(axis=0), np.finfo(float).max)
        return np.asarray(np.any(~is_linear & np.isfinite(mean), axis=1))

    def _compute_outputs(self, X: Array, points: Array) -> Array:
        """Return the outputs, `(points, rows, targets)`, for the deviations at these standard normal coordinates."""
        network = self.member.network
        unseen_indexes = np.concatenate([indexes[0] for indexes in self.components.indexes])
        rows = InMemoryDataset({"X": X})
        program = compile_program([network.output], "numpy", "float64", len(rows))
        outputs = []
        with open_thread_pool() as thread_pool:
            for deviations in points @ self._factor.T:
                theta = network.theta.copy()
                theta[unseen_indexes] += deviations
                outputs.append(np.array(program({"theta": theta}, rows, thread_pool)[0]))
        return np.array(outputs)


def _draw_normal_points(dimension: int) -> Array:
    """Return a Sobol sequence whose every coordinate has the standard normal quantiles at equal spacing."""
    from scipy.stats import qmc  # slow to import

    return np.asarray(special.ndtri(qmc.Sobol(dimension, scramble=False).random(_DRAW_COUNT) + 0.5 / _DRAW_COUNT))
