"""A bank of Kalman filters, each with other variances of the trend and the season. A series averages their states.

A member's weight is its likelihood for the series, times a score of its multi-step forecasts of that series, times a
prior, which the whole panel estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from phifit.engine.native.filter_bank import FilterResult, run_filter_bank
from phifit.forecasting.panel.pooling import estimate_variance_prior, shrink_variances
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.states import StateSpec
from phifit.forecasting.terms import TIME, compute_column_offsets
from phifit.graph.node import Array

LEAD_TIMES = 2.0 ** np.arange(15)  # in steps, at which a series stores its predictive variance
# Likelihoods are tempered, because no member is the true model. A sparse series is far from Gaussian, and its
# likelihood mostly measures its largest values, so it counts for little beside the panel's mean likelihood.
_TEMPERATURE = 0.8
_SPARSE_TEMPERATURE = 0.1
_SPARSE_PRIOR_ROWS = 250
_SATURATION_DOF = 10.0  # beyond this, evidence grows as a root, so that a long series still averages several members
_EM_ITERATIONS = 5  # more would concentrate the prior on a few members
# The one-step likelihood favours a level that follows every deviation, which forecasts the next cycles poorly.
_FORECAST_TEMPERATURE = 0.95
_FORECAST_CYCLES = 2
_MIN_FORECAST_ROWS = 5
_MIN_ORIGIN_ROWS = 3
GOLDEN_RATIO = (
    1 + np.sqrt(5)
) / 2  # the fractional parts of its multiples are evenly spread, without aliasing a season
_RECENT_SCALE_FRACTION = 1 / 8  # of the rows: the time scale of the volatility, which trades its noise for its lag
_MIN_RECENT_SCALE_ROWS = 8  # also the weight of the whole history's scale
_PRIOR_SERIES_COUNT = 5
_MAX_VARIANCE_GROWTH = 3.0  # of the one-step variance over the last row; only an anomaly causes more
_MAX_SLOPE_VARIANCE_QUANTILE = 0.85  # a higher one keeps diffuse members under a uniform prior
_UNIFORM_FRACTION = 0.1  # of the prior, so that an unusual series can still choose any member


@dataclass(frozen=True)
class Evidence:
    """The terms of each series' likelihood under each member. `dof` is the total weight of its rows.

    `forecast_scores` are the log likelihoods of its multi-step errors under a Laplace distribution.
    """

    log_determinants: Array
    squares: Array
    dof: Array
    forecast_scores: Array

    @property
    def log_likelihoods(self) -> Array:
        """With the scale at its maximum."""
        return np.asarray(-(self.log_determinants + self.dof * np.log(self.squares + 1e-300)) / 2)


@dataclass(frozen=True)
class MemberPrior:
    """The members' log probabilities, and the distribution of the scale under each."""

    log_probabilities: Array
    scale: Sequence[Array]
    temperature: float
    forecast_temperature: float
    saturation_dof: float

    @staticmethod
    def estimate(evidence: Evidence, is_sparse: bool) -> MemberPrior:
        series_count, member_count = evidence.squares.shape
        scale = estimate_variance_prior(evidence.squares, evidence.dof)
        # The absolute error would favour a sparse series' median over its mean.
        tempering = (
            (_SPARSE_TEMPERATURE, 0.0, np.inf) if is_sparse else (_TEMPERATURE, _FORECAST_TEMPERATURE, _SATURATION_DOF)
        )
        prior = MemberPrior(np.zeros(member_count), scale, *tempering)
        pseudo_count = (_PRIOR_SERIES_COUNT + _UNIFORM_FRACTION * series_count) / member_count
        for _ in range(_EM_ITERATIONS):
            weights, _ = prior.compute_weights(evidence)
            prior = replace(prior, log_probabilities=np.log(weights.sum(axis=0) + pseudo_count))
        if not is_sparse:
            return prior
        deficits = evidence.log_likelihoods - evidence.log_likelihoods.max(axis=1, keepdims=True)
        row_deficits = np.maximum(deficits / np.maximum(evidence.dof, 1), -1)
        pooled = _SPARSE_PRIOR_ROWS * row_deficits.sum(axis=0) / (series_count + _PRIOR_SERIES_COUNT)
        return replace(prior, log_probabilities=prior.log_probabilities + pooled)

    def compute_weights(self, evidence: Evidence) -> tuple[Array, Array]:
        """Return each series' posterior probability of each member, and its scale under that member."""
        scales, log_densities = shrink_variances(evidence.squares, evidence.dof, self.scale)
        log_likelihoods = evidence.log_likelihoods + log_densities
        scores = self.temperature * log_likelihoods + self.forecast_temperature * evidence.forecast_scores
        scores /= np.sqrt(1 + evidence.dof / self.saturation_dof)
        return softmax(scores + self.log_probabilities, axis=1), scales


@dataclass(frozen=True)
class SeriesStates:
    """Each series' final state, and its predictive `variances` at `LEAD_TIMES`, which include the `noise`.

    They also include `anomaly_variances`, the allowance for an extreme last value that may be a new level.
    """

    means: Array
    variances: Array
    noise: Array
    anomaly_variances: Array
    dof: Array


@dataclass(frozen=True)
class FilterBank:
    """`members` is as in `run_filter_bank`, and `states` has unit process variances.

    `period` is that of the shortest season, or 1.
    """

    states: StateSpec
    members: Array
    period: float

    def run(self, rows: PanelRows, inputs: Array, z: Array, scales: Array) -> tuple[FilterResult, Evidence]:
        """Filter `z`. An error is an anomaly if its square is far above the series' entry of `scales`."""
        lags = np.where(rows.positions > 0, np.diff(inputs[:, TIME], prepend=0), 0)
        level_index = compute_column_offsets(self.states.terms)[-1]
        transitions = np.stack(self.states.compute_transition(lags), axis=1)
        features = self.states.build_observation_matrix(inputs)
        targets, forecast_weights = self._choose_forecast_targets(rows)
        projections = features[targets] * self.states.compute_transition(inputs[targets, TIME] - inputs[:, TIME])[0]
        result = run_filter_bank(rows.offsets, scales, z, features, transitions, projections, self.members, level_index)
        errors = rows.compute_weighted_sums(forecast_weights, np.abs(z[targets, None] - result.forecasts))
        scores = -rows.compute_sums(forecast_weights)[:, None] * np.log(errors + 1e-12)
        # The oldest rows count a third as much as the newest. The first only sets the level.
        weights = rows.compute_recency_weights() * (rows.positions > 0)
        log_determinants = rows.compute_weighted_sums(weights, np.log(result.variances))
        squares = rows.compute_weighted_sums(weights, result.losses)
        return result, Evidence(log_determinants, squares, rows.compute_sums(weights)[:, None], scores)

    def _choose_forecast_targets(self, rows: PanelRows) -> tuple[Array, Array]:
        """Return the later row that each row forecasts, and the weight of that error, which overlaps with others."""
        horizon = max(_MIN_FORECAST_ROWS, _FORECAST_CYCLES * self.period)
        remaining = rows.repeat(rows.counts) - 1 - rows.positions
        leads = np.ceil(np.minimum(horizon, remaining) * (remaining * GOLDEN_RATIO % 1)).astype(int)
        is_origin = (rows.positions >= max(_MIN_ORIGIN_ROWS, self.period)) & (leads > 0)
        return np.arange(len(leads)) + leads, is_origin * rows.compute_recency_weights() / np.sqrt(horizon)

    def trim_slope_variances(self, weights: Array) -> Array:
        """Return `weights` without each series' upper tail of members, in the order of their slope's prior variance.

        Without rows that determine the slope, an improbable member with a diffuse one dominates a mixture's variance.
        """
        has_smaller_variance = np.less.outer(self.members[0], self.members[0])
        trimmed = weights * (weights @ has_smaller_variance < _MAX_SLOPE_VARIANCE_QUANTILE)
        return np.asarray(trimmed / trimmed.sum(axis=1, keepdims=True))

    def average_members(
        self, rows: PanelRows, inputs: Array, result: FilterResult, weights: Array, scales: Array, dof: Array
    ) -> SeriesStates:
        """Return the moments of each series' mixture of members."""
        size = len(self.states.columns)
        means = np.matvec(result.means, weights)
        deviations = (result.means - means[..., None]) * np.sqrt(weights[:, None])
        scaled_weights = weights * scales
        covariances = np.matvec(result.covariances, scaled_weights[:, None]) + deviations @ deviations.mT
        process_variances = scaled_weights @ self.members[size:-1].T
        noise = scaled_weights @ self.members[-1]

        inputs = inputs[rows.last_rows, None, :2] + LEAD_TIMES[:, None] * [1, 0]
        features = self.states.build_observation_matrix(inputs.reshape(-1, 2)).reshape(len(means), -1, size)
        decay, unit_variances = self.states.compute_transition(LEAD_TIMES)
        loadings = features * decay
        variances = np.vecdot(loadings @ covariances, loadings) + np.matvec(
            features**2 * unit_variances, process_variances
        )
        variances = np.maximum(variances, 0) + noise[:, None]
        last_variances = np.vecdot(scaled_weights, result.variances[rows.last_rows])
        anomaly_variances = np.maximum(variances[:, 0] - _MAX_VARIANCE_GROWTH * last_variances, 0)
        return SeriesStates(means, variances, noise, anomaly_variances, dof)


def compute_volatility_factors(rows: PanelRows, result: FilterResult, weights: Array, scales: Array) -> Array:
    """Return the ratio of each series' recent variance to its `scales`, from its absolute one-step errors."""
    expected = np.vecdot(weights, scales) * 2 / np.pi + 1e-300
    ratios = np.sqrt(np.vecdot(rows.repeat(weights), result.losses) / rows.repeat(expected))
    time_scales = np.maximum(_RECENT_SCALE_FRACTION * rows.counts, _MIN_RECENT_SCALE_ROWS)
    recency = np.exp((rows.positions + 1 - rows.repeat(rows.counts)) / rows.repeat(time_scales)) * (rows.positions > 0)
    excess = rows.compute_sums(recency * (ratios - 1)) / (rows.compute_sums(recency) + _MIN_RECENT_SCALE_ROWS)
    return np.asarray((1 + excess) ** 2)
