"""Standard deviations and intervals of a prediction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.threads import ThreadPool, open_thread_pool
from phifit.fitting.calibration.calibration import Calibration
from phifit.fitting.calibration.drift import DRIFT_DOF
from phifit.fitting.calibration.epistemic_variance import build_member_problem
from phifit.fitting.calibration.new_groups import NewGroupDistribution
from phifit.fitting.calibration.pipeline import calibrate_intervals
from phifit.fitting.calibration.sample import CalibrationSample
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.job import Task
from phifit.graph.node import Array
from phifit.inference.noise import compute_student_bounds
from phifit.inference.posterior import Posterior
from phifit.inference.sandwich import (
    apply_robust_variances,
    apply_target_variances,
    compute_posterior,
    update_posterior,
)
from phifit.inference.satterthwaite import compute_mixed_critical_value, count_group_dof
from phifit.inference.variance_function import MIN_POOLED_ROW_COUNT
from phifit.solvers.random_effects import VarianceComponents

# A classifier has no intervals, so it needs a posterior only if `summary()` can list its standard errors.
_MAX_CLASSIFIER_PARAMETER_COUNT = 100


class Uncertainty:
    """The posterior and the calibration of a fitted model, computed lazily so that `fit` does not pay for them.

    Pickling computes both, and omits the training rows.
    """

    sample: CalibrationSample | None = None  # kept for a later `partial_fit`
    _loaded: Uncertainty | None = None  # that of the loaded model, while `sample` has only the rows added to it

    def __init__(self, ensemble: Ensemble, task: Task, sample: CalibrationSample) -> None:
        self._ensemble = ensemble
        self._task = task
        self._posterior: Posterior | None = None
        self._calibration: CalibrationSample | Calibration = sample  # the calibration replaces the sample on first use
        self.sample = sample

    def inherit_calibration(self, previous: Uncertainty) -> None:
        """Keep the noise model of `previous`, the same network before its latest batch, and update its posterior."""
        self._loaded = previous._loaded or previous

    def _update_posterior(self, posterior: Posterior) -> Posterior:
        """Return a posterior of `_loaded` with the rows added since. That assumes a minimum, so not after Adam."""
        member = self._ensemble.primary_member
        if member.report.solver == "adam":
            return posterior
        assert self.sample
        with open_thread_pool() as thread_pool, np.errstate(all="ignore"):
            problem = build_member_problem(member, self._task, self.sample.rows, thread_pool)
            return update_posterior(posterior, problem, member.network.theta)

    def __getstate__(self) -> dict[str, Any]:
        calibration = self.get_calibration() if self._task.classes is None and not self._task.is_per_step else None
        return {
            "_ensemble": self._ensemble,
            "_task": self._task,
            "_posterior": self.get_posterior(),
            "_calibration": calibration,
        }

    def get_posterior(self) -> Posterior | None:
        """Return the posterior of the parameters, or None for an ensemble or a large classifier."""
        if self._posterior is None and self._loaded:
            posterior = self._loaded.get_posterior()
            self._posterior = posterior and self._update_posterior(posterior)
        elif self._posterior is None and isinstance(sample := self._calibration, CalibrationSample):
            with open_thread_pool() as thread_pool:
                self.fit_posterior(sample.scaled_rows, thread_pool, is_required=False)
        return self._posterior

    def fit_posterior(self, rows: Dataset, thread_pool: ThreadPool, *, is_required: bool) -> None:
        member = self._ensemble.primary_member
        is_single_member = len(self._ensemble.members) == 1
        is_used = self._task.classes is None or member.network.parameter_table.size <= _MAX_CLASSIFIER_PARAMETER_COUNT
        if is_required or (is_single_member and is_used):
            with np.errstate(all="ignore"):
                problem = build_member_problem(member, self._task, rows, thread_pool)
                sample = self.sample
                is_sample = bool(sample and sample.expansion_factor > 1 + 1e-9 and rows is sample.scaled_rows)
                posterior = compute_posterior(problem, member.result, self._task.copy_count, is_sample=is_sample)
                if member.likelihood.is_robust and "group" not in rows.shapes:
                    posterior = apply_robust_variances(posterior, problem, None)
                elif not is_sample and "group" not in rows.shapes:
                    posterior = apply_target_variances(posterior, problem, member.result, self._task.copy_count)
                self._posterior = posterior

    def get_calibration(self) -> Calibration:
        state = self._calibration
        if isinstance(state, CalibrationSample) and self._loaded:
            state = self._loaded.get_calibration()
            posteriors = [(weight, self._update_posterior(old)) for weight, old in state.epistemic_variance.posteriors]
            state = replace(state, epistemic_variance=replace(state.epistemic_variance, posteriors=posteriors))
            self._calibration = state
        elif isinstance(state, CalibrationSample):
            with open_thread_pool() as thread_pool, np.errstate(all="ignore"):
                posterior = self.get_posterior()
                if posterior and posterior.target_variances:
                    posterior = None  # leverages need the covariance for known weights
                state = calibrate_intervals(self._ensemble, state, posterior, thread_pool)
                self._calibration = state
        return state

    def compute_std(
        self, X: Array, unknown_rows: Mapping[int, Array], *, noise: bool, exposures: Array | float = 1.0
    ) -> Array:
        """Return the standard deviations in the task's units. `Schema.encode` returns `X` and `unknown_rows`."""
        table = self._build_table(X, exposures)
        return np.asarray(np.sqrt(self._compute_moments(table, unknown_rows, None, noise=noise)[1]))

    def compute_interval(
        self,
        X: Array,
        unknown_rows: Mapping[int, Array],
        level: float,
        *,
        noise: bool,
        sigma: Array | None,
        exposures: Array | float = 1.0,
    ) -> Array:
        """Return the bounds, `(2, rows, targets)`. They and the new rows' known `sigma` are in the task's units."""
        table = self._build_table(X, exposures)
        bounds = self._compute_linearized_bounds(table, unknown_rows, level, noise=noise, sigma=sigma)
        member = self._ensemble.primary_member
        if not (member.variance_components and (posterior := self.get_posterior())):
            return bounds

        def compute_bounds(subtable: InMemoryDataset, rows: Array, level: float) -> Array:
            masks = {column: mask[rows] for column, mask in unknown_rows.items()}
            row_sigma = None if sigma is None else np.broadcast_to(sigma, bounds.shape[1:])[rows]
            return self._compute_linearized_bounds(subtable, masks, level, noise=noise, sigma=row_sigma)

        critical_value = _compute_group_critical_value(member.variance_components, level)
        if 0 < critical_value * posterior.dispersion < np.inf:
            with np.errstate(all="ignore"):
                distribution = NewGroupDistribution(member, member.variance_components, posterior.dispersion)
                distribution.correct_bounds(bounds, table, level, critical_value, compute_bounds)
        return bounds

    def _compute_linearized_bounds(
        self,
        table: InMemoryDataset,
        unknown_rows: Mapping[int, Array],
        level: float,
        *,
        noise: bool,
        sigma: Array | None,
    ) -> Array:
        calibration = self.get_calibration()
        likelihood = self._task.likelihood
        mean, variance, drift_variance = self._compute_moments(table, unknown_rows, sigma, noise=noise)
        dof = calibration.residual_dof if noise else calibration.epistemic_dof
        critical_values = np.tile(compute_student_bounds(level, dof), (self._task.output_count, 1))
        if noise and sigma is None:
            critical_values[:] = [
                noise_model.quantiles.compute_bounds(level, dof, is_robust=likelihood.is_robust)
                for noise_model in calibration.noise_models
            ]
        critical_values = critical_values.T[:, None, :]
        if noise and sigma is None:
            critical_values = critical_values * calibration.compute_missing_factors(table["X"], level)
        if drift_variance.any():
            drift_values = compute_student_bounds(level, min(DRIFT_DOF, calibration.residual_dof))[:, None, None]
            drift_fraction = np.divide(drift_variance, variance, where=variance > 0, out=0 * mean)
            critical_values = critical_values + (drift_values - critical_values) * drift_fraction
        if components := self._ensemble.primary_member.variance_components:
            mixed_value = _compute_group_critical_value(components, level)
            mixed_fraction = self._compute_moments(table, unknown_rows, None, noise=False)[1] / variance
            critical_values = (
                critical_values + (np.sign(critical_values) * mixed_value - critical_values) * mixed_fraction**2
            )
        offsets = critical_values * np.sqrt(variance)
        bounds: Array = mean + offsets if noise else likelihood.shift_mean(mean, offsets)
        if noise and sigma is None and calibration.is_discrete:
            probabilities = np.array([1 - level, 1 + level]) / 2
            exposures = table.exposures[:, None]
            moments = (values.ravel() for values in np.broadcast_arrays(np.maximum(mean, 0), variance, exposures))
            quantiles = likelihood.compute_quantiles(probabilities, *moments)
            if quantiles is not None:
                lower, upper = quantiles.reshape(bounds.shape)
                bounds = np.stack([np.minimum(lower, mean), np.maximum(upper, mean)])
        if noise:
            lower_limits, upper_limits = calibration.target_limits
            bounds = np.clip(bounds, np.minimum(lower_limits, mean), np.maximum(upper_limits, mean))
        return np.maximum(bounds, likelihood.get_min_target())

    def _build_table(self, X: Array, exposures: Array | float) -> InMemoryDataset:
        """Return the table that `Calibration.compute_variances` reads."""
        epistemic_variance = self.get_calibration().epistemic_variance
        rows = InMemoryDataset({"X": X})
        output, ensemble_variance = epistemic_variance.ensemble.compute_moments(rows)
        with open_thread_pool() as thread_pool:
            leverages = epistemic_variance.compute_leverages(rows, thread_pool)
        arrays = {"X": X, "output": output, "ensemble_variance": ensemble_variance, "leverage": leverages}
        return InMemoryDataset({**arrays, "exposure": np.full((len(X), 1), exposures)[:, 0]})

    def _compute_moments(
        self, table: InMemoryDataset, unknown_rows: Mapping[int, Array], sigma: Array | None, *, noise: bool
    ) -> tuple[Array, Array, Array]:
        """Return the mean, the total variance and the part of it that is due to drift, on the response scale."""
        calibration = self.get_calibration()
        epistemic_variance = calibration.epistemic_variance
        X = table["X"]
        output = table["output"]
        output_variance, noise_variance = calibration.compute_variances(table, self._task)
        group_variances = np.array([noise_model.group_variance for noise_model in calibration.noise_models])
        noise_variance = (noise_variance if sigma is None else sigma**2) + group_variances
        if extrapolation := epistemic_variance.extrapolation_variance:
            pooled_rows = {
                column.position: X[:, column.position] == column.fallback_code
                for column in self._ensemble.primary_member.network.schema.columns
                if 0 < column.rare_row_count < MIN_POOLED_ROW_COUNT
            }
            output_variance += extrapolation.compute_variance(X, {**unknown_rows, **pooled_rows})
        drift = calibration.drift
        drift_variance = drift.compute_variance(X, output_variance) if drift else np.zeros(output.shape)
        if drift:
            output_variance += drift.compute_seasonal_variance(X)
        mean, link_derivative, _ = self._task.likelihood.compute_moments(output)
        # The residuals include the optimization error. A known `sigma` does not.
        if not noise or sigma is not None:
            output_variance = output_variance + calibration.optimization_variances
        drift_variance = drift_variance * link_derivative**2
        variance = output_variance * link_derivative**2 + drift_variance + (noise_variance if noise else 0)
        return mean, variance, drift_variance


def _compute_group_critical_value(components: VarianceComponents, level: float) -> float:
    """The variance between groups is estimated from their number, not from that of the rows."""
    return compute_mixed_critical_value(level, min(map(count_group_dof, components.indexes)))
