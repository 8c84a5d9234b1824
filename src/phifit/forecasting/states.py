"""The state vector of the Kalman filter. Each state multiplies one column of the design matrix."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phifit.forecasting.process_noise import LEVEL, ProcessNoise
from phifit.forecasting.terms import TREND, DesignTerm, build_design_with_intercept, compute_column_offsets
from phifit.graph.node import Array


@dataclass(frozen=True)
class StateSpec:
    """The column, decay rate and process variance per step of each state.

    The first states are the terms' own weights, and the next is the level. `membership` is a 0/1 matrix shaped
    `(states, components)`.
    """

    terms: tuple[DesignTerm, ...]
    columns: Array
    decay_rates: Array
    variances: Array
    component_names: tuple[str, ...]
    membership: Array

    @staticmethod
    def from_terms(terms: Sequence[DesignTerm], processes: Sequence[ProcessNoise], variances: Array) -> StateSpec:
        totals: dict[tuple[str, int, float], float] = defaultdict(float)
        for term, offset in zip(terms, compute_column_offsets(terms), strict=False):
            totals.update({(term.name, column, 0.0): 0.0 for column in range(offset, offset + term.width)})
        totals[TREND, LEVEL, 0.0] = 0.0
        for process, variance in zip(processes, variances, strict=True):
            for rate, sign in process.states:
                for column, relative_variance in zip(process.columns, process.relative_variances, strict=True):
                    totals[process.name, column, rate] += sign * relative_variance * variance
        state_names, columns, rates = zip(*totals, strict=True)
        names = tuple(dict.fromkeys([TREND, *state_names]))
        membership = np.equal.outer(state_names, names).astype(float)
        state_variances = np.array([*totals.values()])
        return StateSpec(tuple(terms), np.array(columns), np.array(rates), state_variances, names, membership)

    def build_observation_matrix(self, inputs: Array) -> Array:
        return build_design_with_intercept(self.terms, inputs).take(self.columns, axis=1)

    @cached_property
    def _distinct_rates(self) -> tuple[Array, Array]:
        return np.unique(self.decay_rates, return_inverse=True)

    def compute_transition(self, lags: Array) -> tuple[Array, Array]:
        """Return each state's decay factor and added variance over each of `lags`, shaped `(lags, states)`."""
        rates, rate_indexes = self._distinct_rates
        decay = np.exp(-rates * lags[:, None])
        unit_variances = np.column_stack([lags, -np.expm1(-2 * rates[1:] * lags[:, None]) / (2 * rates[1:])])
        return decay.take(rate_indexes, axis=1), unit_variances.take(rate_indexes, axis=1) * self.variances

    def compute_prior_covariance(self, weight_variances: Array, span: float) -> Array:
        """Return the covariance before the first row, given the prior variances of the terms' weights."""
        # The spectrum measures a random walk from the mean of its ends, whereas the filter starts at the first row.
        factors = np.full(len(self.decay_rates), span / 4)
        variances = self.variances * np.divide(0.5, self.decay_rates, factors, where=self.decay_rates > 0)
        level_index = len(weight_variances)
        # The level's diffuse prior also outweighs the smoothing states' negative variances.
        variances[level_index] += 100 + 10 * np.abs(variances[self.columns == LEVEL]).sum()
        variances[:level_index] += weight_variances
        return np.diag(variances)
