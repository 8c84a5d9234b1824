"""Predictions, intervals and components of a panel, from each series' final state."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solveh_banded
from scipy.special import stdtrit

from phifit.forecasting.distributions import compute_sparse_quantiles
from phifit.forecasting.panel.bank import LEAD_TIMES, SeriesStates
from phifit.forecasting.panel.closures import Closures, drop_leading_zeros
from phifit.forecasting.panel.effects import SeriesEffects
from phifit.forecasting.panel.records import select_series
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.panel.transforms import SeriesTransforms
from phifit.forecasting.process_noise import RECENT
from phifit.forecasting.states import StateSpec
from phifit.forecasting.terms import TIME, TREND, split_rows
from phifit.graph.node import Array

DISCONTINUED = 2
_ERROR_DOF = 8.0  # real forecast errors have heavy tails, however long the history
_PRIOR_DOF = 4.0  # the other series' contribution to a variance
# A series with n degrees of freedom has its variance raised by this times the root of the lead time over n, since its
# slope and its member are uncertain. Chosen by the coverage on M1 and on the training periods of other competitions.
_ESTIMATION_ERROR = 4.0


@dataclass(frozen=True)
class SeriesFits:
    """What is estimated for each series. `last_times` are in steps.

    `effects` holds what the filter does not. `recent_means` is the level of y at which `states.noise` was measured.
    `zero_runs` is 1 if a series ends with a significant run of zeros, `DISCONTINUED` if that is permanent, and else 0.
    `corrections` are what the `autoregression` adds to the trend at each of `LEAD_TIMES`.
    """

    transforms: SeriesTransforms
    effects: SeriesEffects
    states: SeriesStates
    last_times: Array
    recent_means: Array
    zero_runs: Array
    corrections: Array


@dataclass(frozen=True)
class PanelPredictor:
    """In its methods, row `i` of `inputs` belongs to `series[i]`, and only past times need the training `rows`.

    `variance_factors` calibrates the predictive variance at each of `LEAD_TIMES`.
    """

    spec: PanelSpec
    states: StateSpec
    fits: SeriesFits
    closures: Closures
    variance_factors: Array

    @property
    def component_names(self) -> list[str]:
        return list(dict.fromkeys([*self.states.component_names, *(term.name for term in self.spec.terms)]))

    @property
    def level_mask(self) -> Array:
        """Whether each component is a part of the level, rather than a season or an effect."""
        return np.isin(self.component_names, [TREND, RECENT])

    def compute_lead_times(self, series: Array, inputs: Array) -> Array:
        return np.asarray((inputs[:, TIME] - self.fits.last_times[series]).round(6))

    def predict(self, series: Array, inputs: Array, rows: PanelRows | None, statistic: str) -> Array:
        # Under a power below 1, the allowance for an extreme last value would multiply the mean.
        components, variance = self.compute_moments(series, inputs, rows, includes_anomalies=statistic != "mean")
        return self._compute_statistic(series, inputs, components.sum(axis=1), variance, statistic)

    def predict_interval(
        self, series: Array, inputs: Array, rows: PanelRows | None, level: float
    ) -> tuple[Array, Array]:
        components, variance = self.compute_moments(series, inputs, rows)
        lower, upper = (
            self._compute_quantiles(series, inputs, components.sum(axis=1), variance, (1 + sign * level) / 2)
            for sign in (-1, 1)
        )
        lower[(self.fits.zero_runs[series] > 0) & (self.compute_lead_times(series, inputs) > 0)] = 0
        is_closed = self.closures.find_closed_rows(series, inputs)
        lower[is_closed] = upper[is_closed] = 0
        is_count = self.fits.transforms.is_count[series]
        return np.where(is_count, lower.round(), lower), np.where(is_count, upper.round(), upper)

    def compute_components(self, series: Array, inputs: Array, rows: PanelRows | None) -> dict[str, Array]:
        """Return the components in the units of y. They sum to the median or, for a sparse series, to the mean."""
        components, _ = self.compute_moments(series, inputs, rows)
        values = self.fits.transforms.get_transform(series).convert_components(components)
        return dict(zip(self.component_names, values * self._is_active(series, inputs), strict=True))

    def compute_moments(
        self, series: Array, inputs: Array, rows: PanelRows | None, includes_anomalies: bool = True
    ) -> tuple[Array, Array]:
        """Return the components on the Box-Cox scale, of which the first is the trend, and the predictive variance."""
        lead_times = self.compute_lead_times(series, inputs)
        components, variance = map(np.concatenate, zip(*self._generate_blocks(series, inputs), strict=True))
        if rows is not None and (is_past := lead_times < 0).any():
            rows = rows.select_rows(rows.repeat(np.isin(rows.series, series[is_past])))
            rows = self.closures.select_open_rows(drop_leading_zeros(rows, self.spec), self.spec)
            is_past &= np.isin(series, rows.series)  # a placeholder has no rows
        if rows is not None and is_past.any():
            components[is_past, self.component_names.index(RECENT)] = 0
            components[is_past, 0] = self._smooth_trends(rows, series[is_past], inputs[is_past, TIME])
        positions = np.log2(np.maximum(lead_times, 1))
        indexes = np.minimum(positions, len(LEAD_TIMES) - 2).astype(int)
        fractions = np.clip(lead_times / LEAD_TIMES[indexes] - 1, 0, 1)
        earlier, later = (self.fits.corrections[series, index] for index in (indexes, indexes + 1))
        components[:, 0] += (earlier + fractions * (later - earlier)) * np.clip(lead_times, 0, 1)
        excluded = 0 if includes_anomalies else self.fits.states.anomaly_variances[series]
        earlier, later = (
            np.maximum(self.fits.states.variances[series, index] - excluded, 1e-300) * self.variance_factors[index]
            for index in (indexes, indexes + 1)
        )
        return components, variance + earlier * (later / earlier) ** (positions - indexes)

    def compute_error_quantiles(self, series: Array, inputs: Array, variance: Array, probability: float) -> Array:
        """Return the quantile of each row's error on the Box-Cox scale, given the `variance` of `compute_moments`."""
        dof = self.fits.states.dof[series] + _PRIOR_DOF
        inflation = 1 + _ESTIMATION_ERROR * np.sqrt(np.clip(self.compute_lead_times(series, inputs), 1, dof)) / dof
        return np.asarray(stdtrit(_ERROR_DOF, probability) * np.sqrt(variance * inflation * (1 - 2 / _ERROR_DOF)))

    def remove_effects(self, rows: PanelRows, inputs: Array) -> Array:
        """Return the transformed y of `rows`, without the seasons and the effects."""
        components = np.concatenate([block for block, _ in self._generate_blocks(rows.repeat(rows.series), inputs)])
        z = select_series(self.fits.transforms, rows.series).apply(rows)
        return np.asarray(z - components[:, ~self.level_mask].sum(axis=1))

    def _generate_blocks(self, series: Array, inputs: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the components that the final states give, and the variance of the effects, for blocks of rows."""
        names = self.component_names
        term_membership = np.equal.outer(self.spec.feature_names, names)
        state_membership = self.states.membership @ np.equal.outer(self.states.component_names, names)
        for block in split_rows(len(inputs)):
            effects = select_series(self.fits.effects, series[block])
            features = np.nan_to_num(self.spec.build_design(inputs[block]) - effects.feature_means)
            decay, _ = self.states.compute_transition(
                np.maximum(self.compute_lead_times(series[block], inputs[block]), 0)
            )
            states = self.states.build_observation_matrix(inputs[block]) * decay * self.fits.states.means[series[block]]
            components = states @ state_membership + features * (effects.shared + effects.own) @ term_membership
            yield components, np.vecdot(features**2, effects.variances)

    def _smooth_trends(self, rows: PanelRows, series: Array, times: Array) -> Array:
        """Return the level at past `times`: the Whittaker smoother of what the seasons and the effects leave."""
        row_series = rows.repeat(rows.series)
        inputs = self.spec.encode_rows(rows)
        residuals = self.remove_effects(rows, inputs)
        states = self.fits.states
        level_variances = np.abs(states.variances[row_series, 3] - states.variances[row_series, 0]) / (
            LEAD_TIMES[3] - 1
        )
        lags = np.maximum(np.diff(inputs[:, TIME], prepend=0), 1e-3)
        stiffness = np.minimum(states.noise[row_series] / (level_variances * lags + 1e-300), 1e6) * (rows.positions > 0)
        trends = solveh_banded([-stiffness, 1 + stiffness + np.roll(stiffness, -1)], residuals)
        return rows.interpolate_values(inputs[:, TIME], trends, np.searchsorted(rows.series, series), times)

    def _is_active(self, series: Array, inputs: Array) -> Array:
        is_discontinued = (self.fits.zero_runs[series] == DISCONTINUED) & (self.compute_lead_times(series, inputs) >= 0)
        return np.asarray(~is_discontinued & ~self.closures.find_closed_rows(series, inputs))

    def _compute_statistic(self, series: Array, inputs: Array, z: Array, variance: Array, statistic: str) -> Array:
        if statistic == "median":
            values = self._compute_quantiles(series, inputs, z, variance, 0.5)
        else:
            noiseless = np.where(self.fits.transforms.is_sparse[series], 0, variance)
            values = self.fits.transforms.get_transform(series).compute_mean(z, noiseless)
        return np.asarray(values * self._is_active(series, inputs))

    def _compute_quantiles(self, series: Array, inputs: Array, z: Array, variance: Array, probability: float) -> Array:
        transforms = self.fits.transforms
        is_sparse = transforms.is_sparse[series]
        errors = np.where(is_sparse, 0, self.compute_error_quantiles(series, inputs, variance, probability))
        transform = transforms.get_transform(series)
        quantiles = transform.inverse_transform(np.maximum(z, transform.transformed_floor) + errors)
        if is_sparse.any():  # the noise variance is proportional to the mean
            series, means = series[is_sparse], quantiles[is_sparse]
            noise = np.minimum(self.fits.states.noise[series], variance[is_sparse])
            variance = variance[is_sparse] + noise * (means / np.maximum(self.fits.recent_means[series], 1e-300) - 1)
            variance *= transforms.unit[series] ** 2
            quantiles[is_sparse] = compute_sparse_quantiles(means, variance, transforms.is_count[series], probability)
        return quantiles
