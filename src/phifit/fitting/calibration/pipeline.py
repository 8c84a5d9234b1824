"""The stages of calibration: out-of-sample errors, noise models, drift, extrapolation and sandwich covariance."""

import math
from dataclasses import replace

import numpy as np

from phifit.data.duplicates import enumerate_keys
from phifit.data.splitting import Splitter
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.fitting.calibration.calibration import Calibration
from phifit.fitting.calibration.drift_fit import fit_drift
from phifit.fitting.calibration.epistemic_variance import (
    EpistemicVariance,
    ExtrapolationVariance,
    build_member_problem,
)
from phifit.fitting.calibration.noise_fit import NoiseFit, fit_noise_model
from phifit.fitting.calibration.optimization_error import estimate_optimization_variances
from phifit.fitting.calibration.sample import CalibrationSample
from phifit.fitting.calibration.selection_bias import estimate_squared_bias
from phifit.fitting.calibration.validation import estimate_tree_variance, predict_out_of_sample
from phifit.fitting.ensemble import Ensemble, OutOfFoldPredictions
from phifit.fitting.job import Task
from phifit.graph.node import Array
from phifit.inference.block_posterior import BlockPosterior
from phifit.inference.posterior import MIN_RESIDUAL_DOF, Posterior
from phifit.inference.sandwich import (
    apply_relative_variances,
    apply_robust_variances,
    estimate_group_correlation,
    has_dense_factor,
)

_MAX_PERMUTED_COLUMN_COUNT = 3000  # the memory of an `ExtrapolationVariance` fit is quadratic in the column count
_MIN_OBSERVED_COUNT = 5  # a target with fewer errors gets an infinite interval
_MIN_POINT_MASS_FRACTION = 0.02  # of the rows, at a target's minimum or maximum, for that value to limit intervals


def calibrate_intervals(
    ensemble: Ensemble, sample: CalibrationSample, posterior: Posterior | None, thread_pool: ThreadPool
) -> Calibration:
    """Return the calibration of `ensemble` on `sample`. `posterior` is that of a single member, if it is known."""
    member = ensemble.primary_member
    network = member.network
    task = sample.job.task
    if task.likelihood.is_robust and "group" not in sample.rows.arrays:
        posterior = None  # it has a sandwich covariance, which gives no leverages
    epistemic_variance = EpistemicVariance.from_ensemble(ensemble, task, sample.scaled_rows, thread_pool, posterior)
    calibration = _calibrate_noise(epistemic_variance, sample, thread_pool)
    if member.report.solver == "adam" and member.partial_fit_state.step_count:
        variances = estimate_optimization_variances(epistemic_variance, sample, thread_pool)
        calibration = replace(calibration, optimization_variances=variances)

    splitter = Splitter.from_rows(sample.rows, network.schema) if sample.refit and network.schema.columns else None
    if splitter and splitter.dates is not None:
        calibration = replace(calibration, drift=fit_drift(calibration, sample, splitter, thread_pool))
    if 0 < len(network.schema.columns) <= _MAX_PERMUTED_COLUMN_COUNT and not network.untraced_reason:
        extrapolation_variance = ExtrapolationVariance.from_ensemble(ensemble, sample.rows["X"], sample.support)
        if calibration.drift:
            extrapolation_variance.slopes[calibration.drift.column_index] = 0
        epistemic_variance = replace(epistemic_variance, extrapolation_variance=extrapolation_variance)
        calibration = replace(calibration, epistemic_variance=epistemic_variance)
    return _apply_heteroscedasticity(calibration, sample, thread_pool)


def _calibrate_noise(
    epistemic_variance: EpistemicVariance, sample: CalibrationSample, thread_pool: ThreadPool
) -> Calibration:
    """Return a calibration with a noise model for each target, fitted to out-of-sample errors."""
    ensemble = epistemic_variance.ensemble
    task = sample.job.task
    rows = sample.rows
    table = predict_out_of_sample(epistemic_variance, sample, thread_pool)
    extra_variances = np.zeros(task.output_count)
    if (
        len(ensemble.members) == 1
        and ensemble.primary_member.network.boosting_reports
        and sample.refit
        and len(rows) >= 4
    ):
        extra_variances = estimate_tree_variance(ensemble, sample, thread_pool)
    if isinstance(sample.out_of_sample, OutOfFoldPredictions):
        extra_variances = extra_variances + estimate_squared_bias(task, sample.out_of_sample)

    effective_count = _estimate_effective_sample_size(table)
    fits = [
        _fit_target_noise(table, target, sample, ensemble, extra_variances[target], effective_count)
        for target in range(task.output_count)
    ]
    group_count = len(np.unique(rows["group"])) if "group" in rows.arrays else None
    residual_dof = 0.0 if group_count == 1 else _estimate_residual_dof(table, sample, effective_count)
    if not residual_dof:
        fits = list(map(_set_infinite_variance, fits))
    return Calibration(
        epistemic_variance=epistemic_variance,
        dispersions=np.array([fit.dispersion for fit in fits]),
        noise_models=[fit.noise_model for fit in fits],
        residual_dof=residual_dof,
        target_limits=_find_target_limits(task, rows, isinstance(sample.out_of_sample, OutOfFoldPredictions)),
        scales_leverage=True,
        extra_variances=np.array([fit.extra_variance for fit in fits]),
        is_discrete=bool(np.ptp(table["precision"]) < 1e-9),
        group_count=group_count,
    )


def _fit_target_noise(
    table: InMemoryDataset,
    target: int,
    sample: CalibrationSample,
    ensemble: Ensemble,
    extra_variance: float,
    effective_count: float,
) -> NoiseFit:
    """Fit the noise of one target to the rows in which it is not missing."""
    likelihood = ensemble.primary_member.likelihood
    observed_indexes = np.flatnonzero(~np.isnan(table["y"][:, target]))
    is_estimable = len(observed_indexes) >= min(len(table), _MIN_OBSERVED_COUNT)
    if is_estimable and len(observed_indexes) < len(table):
        effective_count *= len(observed_indexes) / len(table)
        table = table.select_rows(observed_indexes).materialize()
    fit = fit_noise_model(table, target, sample.job, likelihood, extra_variance, effective_count)
    return fit if is_estimable else _set_infinite_variance(fit)


def _set_infinite_variance(fit: NoiseFit) -> NoiseFit:
    return replace(fit, noise_model=replace(fit.noise_model, variance=math.inf), dispersion=math.inf)


def _estimate_effective_sample_size(table: InMemoryDataset) -> float:
    """Return the number of independent errors that would estimate a variance as precisely as those in `table`."""
    count = float(table["observation_count"].sum())
    if "group" not in table.arrays:
        return count
    group_ids = enumerate_keys(table["group"])[1]
    group_sizes = np.bincount(group_ids, table["observation_count"])
    correlation = estimate_group_correlation(table["residual"], group_ids)
    return count / float(1 + (group_sizes @ group_sizes / count - 1) * correlation**2)


def _estimate_residual_dof(table: InMemoryDataset, sample: CalibrationSample, effective_count: float) -> float:
    """Return the degrees of freedom of the noise variance: infinite for a known `sigma`, zero for an interpolation."""
    task = sample.job.task
    if task.sigma:
        return math.inf
    counts = table["observation_count"]
    dof = float(np.sum(counts[:, None] * (1 - table["hat_diagonal"])) / task.output_count)
    dof = (
        dof
        * task.likelihood.observed_fraction
        * effective_count
        / counts.sum()
        * (sample.expansion_factor if table["hat_diagonal"].any() else 1)
    )
    return dof if dof > MIN_RESIDUAL_DOF else 0.0


def _find_target_limits(task: Task, rows: InMemoryDataset, is_automatic: bool) -> Array:
    """Return `Calibration.target_limits`. Only an automatic model has finite ones."""
    no_limits = np.tile([[-np.inf], [np.inf]], task.output_count)
    if not is_automatic:
        return no_limits
    (y,) = run_once([task.target], {}, InMemoryDataset({"y": rows["y"]}))
    extremes = np.stack([y.min(axis=0), y.max(axis=0)])
    is_point_mass = (y == extremes[:, None]).sum(axis=1) >= 3 + _MIN_POINT_MASS_FRACTION * len(y)
    # The margin keeps a value at a limit inside the interval after the conversion to raw units.
    return np.where(is_point_mass, extremes + np.array([[-1e-12], [1e-12]]), no_limits)


def _apply_heteroscedasticity(
    calibration: Calibration, sample: CalibrationSample, thread_pool: ThreadPool
) -> Calibration:
    """Return the calibration with an epistemic variance that accounts for the fitted noise models.

    A model that is linear in few parameters averages the noise of all rows, and a group's parameters that of its rows,
    so these get a sandwich covariance. For other models, the leverage is scaled by the local noise variance.
    """
    epistemic_variance = calibration.epistemic_variance
    ensemble = epistemic_variance.ensemble
    member = ensemble.primary_member
    rows = sample.scaled_rows
    calibration = replace(calibration, scales_leverage=not member.likelihood.dispersion)
    if len(ensemble.members) > 1 or not epistemic_variance.posteriors:
        return calibration
    posterior = epistemic_variance.posteriors[0][1]
    is_heteroscedastic = any(noise_model.log_scale for noise_model in calibration.noise_models)
    if isinstance(posterior, BlockPosterior) and not (member.likelihood.is_robust or member.likelihood.is_custom):
        if not ((is_heteroscedastic or member.network.is_network) and 0 < posterior.dispersion < math.inf):
            return calibration
        # The prior of a random effect is per unit of the posterior's dispersion. The rows are not weighted up to
        # the population, since a sample does not represent each group.
        relative_variances = _compute_residual_factors(calibration, sample.rows) * calibration.dispersions
        problem = build_member_problem(member, sample.job.task, sample.rows, thread_pool)
        posterior = posterior.apply_relative_variances(
            problem, member.result.penalty, relative_variances / posterior.dispersion
        )
        dispersions = np.full_like(calibration.dispersions, posterior.dispersion)
        return _replace_posterior(replace(calibration, dispersions=dispersions), posterior)
    if member.network.is_network or not has_dense_factor(posterior):
        return calibration
    if (
        "group" in rows.arrays or member.likelihood.is_custom
    ):  # a sandwich covariance is already robust to heteroscedasticity
        return replace(calibration, scales_leverage=False)
    if not (member.likelihood.is_robust or is_heteroscedastic):
        return calibration
    apply_variances = apply_robust_variances if member.likelihood.is_robust else apply_relative_variances
    problem = build_member_problem(member, sample.job.task, rows, thread_pool)
    posterior = apply_variances(posterior, problem, _compute_residual_factors(calibration, rows))
    return _replace_posterior(calibration, posterior)


def _compute_residual_factors(calibration: Calibration, rows: InMemoryDataset) -> Array:
    """Return the noise models' variances, `(rows, targets)`, relative to those that the weights specify."""
    output, ensemble_variance = calibration.epistemic_variance.ensemble.compute_moments(rows)
    table = InMemoryDataset({"X": rows["X"], "output": output, "ensemble_variance": ensemble_variance})
    return np.asarray(calibration.compute_noise_factors(table)[1])


def _replace_posterior(calibration: Calibration, posterior: Posterior) -> Calibration:
    """Return the calibration with a `posterior` that already accounts for the noise models."""
    epistemic_variance = replace(calibration.epistemic_variance, posteriors=[(1.0, posterior)])
    return replace(calibration, epistemic_variance=epistemic_variance, scales_leverage=False)
