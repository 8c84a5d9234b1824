"""The fit of a structural model: its variances, its filter, the correction by its recent errors, and a recent shift."""

from dataclasses import replace

import numpy as np

from phifit.forecasting.anomalies import SeasonalSpikes
from phifit.forecasting.box_cox import BoxCoxTransform
from phifit.forecasting.distributions import ZeroInflation, estimate_outlier_bias, is_count_series
from phifit.forecasting.replicates import Replicates, winsorize_squares
from phifit.forecasting.single.correction import ValidationPairs, fit_correction
from phifit.forecasting.single.kalman import GaussianState, KalmanPosterior
from phifit.forecasting.single.omitted_seasons import OmittedSeason
from phifit.forecasting.single.structural import StructuralModel
from phifit.forecasting.single.tuning import SpectralTuner
from phifit.forecasting.specification import ForecastSpec
from phifit.forecasting.states import StateSpec
from phifit.forecasting.terminal_runs import find_zero_run
from phifit.forecasting.terms import LOCAL_TIME, TIME, build_design
from phifit.forecasting.times.monthly_rules import MonthlyDates
from phifit.graph.node import Array

# A history holds few independent windows as long as a distant lead time, so it determines the process variances there
# poorly. Fewer degrees of freedom raise the coverage on real series, and overcover simulated deterministic trends.
# Chosen on such simulations and on the training periods of 800 competition series.
_MIN_SIGNAL_DOF = 4.0
_MAX_PAIRS = 2000
# A log Bayes factor. A lower value finds an end sooner, but also stops real series at a pause after which they resume.
# Three of 750 competition series exceeded this one in their training periods.
_MIN_TREND_END_EVIDENCE = 4.0
_MIN_SHIFT_EVIDENCE = 6.0  # a log Bayes factor; a lower value finds smaller shifts, and more in a random walk


def fit_structural_model(spec: ForecastSpec, y: Array, transform: BoxCoxTransform, is_sparse: bool) -> StructuralModel:
    """Fit `y`. If it ends at a new level, also fit a step there, and keep either model as the other's alternative."""
    tuner = SpectralTuner(spec, y, transform, is_sparse, None).fit()
    if not is_sparse and (shift_cell := _find_absorbed_shift(spec, y, tuner)) is not None:
        tuner = SpectralTuner(spec, y, transform, is_sparse, shift_cell).fit()
    model = _build_model(spec, y, tuner, is_sparse)
    is_discontinued = model.zero_run is not None and model.zero_run.is_permanent
    if is_discontinued:
        return model
    if not is_sparse and (plateau := _fit_plateau(spec, y, tuner)):
        return replace(plateau, alternative=model)
    if (shift := tuner.find_recent_shift()) is None:
        return model
    shifted = _build_model(spec, y, SpectralTuner(spec, y, transform, is_sparse, shift.cell).fit(), is_sparse)
    if not tuner.is_outlier[shift.cell :].all():  # the level has followed the jump
        tuner.mark_final_outliers(shift.cell)
        model = _build_model(spec, y, tuner, is_sparse)
    if not shift.is_probable or model.zero_run is not None:  # most closures end
        return replace(model, alternative=shifted)
    return shifted if shift.is_certain else replace(shifted, alternative=model)


def _find_absorbed_shift(spec: ForecastSpec, y: Array, tuner: SpectralTuner) -> int | None:
    """Return the cell of a level shift that fits far better than the trend and the season of `tuner` do."""
    cell = tuner.find_unseasonal_jump()
    if cell is None:
        return None
    shifted_tuner = SpectralTuner(spec, y, replace(tuner.transform, is_power_free=False), False, cell).fit()
    return cell if shifted_tuner.compute_log_evidence() - tuner.compute_log_evidence() > _MIN_SHIFT_EVIDENCE else None


def _fit_plateau(spec: ForecastSpec, y: Array, tuner: SpectralTuner) -> StructuralModel | None:
    """Return a model whose linear trend has ended, if it fits far better than that of `tuner`."""
    end = tuner.find_trend_end()
    if end is None:
        return None
    transform = replace(tuner.transform, is_power_free=False)  # the same scale makes the likelihoods comparable
    spec = spec.truncate_trend(end)
    truncated_tuner = SpectralTuner(spec, y, transform, False, None).fit()
    if truncated_tuner.compute_log_evidence() - tuner.compute_log_evidence() < _MIN_TREND_END_EVIDENCE:
        return None
    end_time = float(np.interp(end, spec.inputs[:, TIME], spec.inputs[:, LOCAL_TIME]))
    return replace(_build_model(spec, y, truncated_tuner, False), trend_end_time=end_time)


def _build_model(spec: ForecastSpec, y: Array, tuner: SpectralTuner, is_sparse: bool) -> StructuralModel:
    """Run the Kalman filter with the variances and the anomalies of the fitted `tuner`."""
    grid = spec.grid
    inputs = spec.inputs
    effects = tuner.fixed_effects.compute_components(inputs).sum(axis=1)
    z = tuner.transform(y) - effects

    # The rows at one time have a common error, which averaging does not reduce, and each has its own.
    replicates = Replicates.from_times(inputs[:, TIME])
    row_variance = replicates.estimate_variance(z)
    _require_single_series(spec, replicates, tuner.transform(y), row_variance)
    mean_variance = _estimate_time_variance(spec, tuner, z, replicates)
    averaged_row_variance = row_variance * np.mean(1 / replicates.counts)
    outlier_variances = np.pad((tuner.outlier_variances * grid.row_counts)[grid.row_cells], (grid.first_row, 0))
    is_outlier = np.pad(tuner.is_outlier[grid.row_cells], (grid.first_row, 0))

    states = StateSpec.from_terms(tuner.terms, tuner.processes, tuner.variances[1:])
    prior_covariance = states.compute_prior_covariance(1 / tuner.penalty.diagonal, grid.size * grid.width)
    prior = GaussianState(np.zeros(len(prior_covariance)), prior_covariance)
    rounding_variance = 1e-12 * np.abs(prior_covariance).max()
    common_variance = max(mean_variance - averaged_row_variance, rounding_variance)
    noise_variances = row_variance + common_variance * replicates.counts.repeat(replicates.counts) + outlier_variances
    periods = [season.period for season in spec.seasons]
    pairs = ValidationPairs.from_times(inputs[:, TIME], periods)
    observations = z - _compute_closure_offsets(tuner, inputs, y)
    posterior, origin_means = KalmanPosterior.from_observations(
        states, prior, inputs, observations, noise_variances, pairs.origins.ravel()
    )
    # Student's t accounts for a small sample, so the priors' inflation would count it twice.
    deflated_common_variance = max(mean_variance / tuner.inflation - averaged_row_variance, rounding_variance)
    shift_rows = np.searchsorted(inputs[:, TIME], np.sort(tuner.shift_times))

    correction = None
    if pairs.origins.size and not is_sparse:  # the absolute error would favour a sparse series' median over its mean
        shift_times = inputs[shift_rows, TIME]
        correction = fit_correction(
            pairs, posterior, origin_means, mean_variance, is_outlier, spec.seasons, shift_times
        )

    final_trend = float(posterior.compute_components(inputs[-1:])[0, 0])
    dropped_periods = [grid.occupied_span / cycle_count for cycle_count in spec.dropped_seasons.values()]
    distinct_replicate_count = np.count_nonzero((np.diff(inputs[:, TIME]) == 0) & (np.diff(y) != 0))
    tuned_y = y[grid.first_row :]
    zero_inflation = None
    if is_sparse:
        means = tuner.transform.inverse_transform(tuner.predict_rows() + effects[grid.first_row :])
        is_regular = ~is_outlier[grid.first_row :]
        zero_inflation = ZeroInflation.from_series(tuned_y[is_regular], means[is_regular])
    return StructuralModel(
        tuner.transform,
        tuner.fixed_effects,
        posterior,
        noise_variance=float(row_variance + deflated_common_variance),
        dof=2 + (len(grid.occupied) + distinct_replicate_count) / 2,
        outlier_times=inputs[is_outlier, LOCAL_TIME],
        shift_times=inputs[shift_rows, LOCAL_TIME],
        signal_variance_factor=float(1 / tuner.inflation),
        min_signal_dof=_MIN_SIGNAL_DOF,
        variance_factor_above_floor=1.0 if is_sparse else tuner.estimate_variance_factor_above_floor(),
        omitted_seasons=_fit_omitted_seasons(spec, tuner, final_trend),
        power_std=tuner.power_std,
        final_trend=final_trend,
        zero_run=find_zero_run(inputs[:, TIME], y, z + effects, effects, max(periods + dropped_periods, default=0.0)),
        correction=correction,
        is_count=is_count_series(y),
        sparse_mean=float(y[~is_outlier].mean()) if is_sparse else None,
        zero_inflation=zero_inflation,
        outlier_bias=estimate_outlier_bias(tuned_y, tuner.compute_cleaned_rows(), tuner.transform.floor == 0),
        trend_end_time=None,
        min_interval_center=float(tuner.transform.transformed_floor),
        alternative=None,
    )


def _compute_closure_offsets(tuner: SpectralTuner, inputs: Array, y: Array) -> Array | float:
    """Return how far below the floor to place the zeros of a recurring date on which y is always 0.

    They are censored, so the date's effect must reach the floor from any level and on any weekday.
    """
    terms = [term for term in tuner.terms if isinstance(term.features, SeasonalSpikes | MonthlyDates)]
    if not terms or not (y == tuner.transform.floor).any():
        return 0.0
    indicators = build_design(terms, inputs)
    is_closed = indicators[:, y @ indicators == 0].any(axis=1)
    return np.asarray(is_closed * np.ptp(tuner.transform(y)))


def _estimate_time_variance(spec: ForecastSpec, tuner: SpectralTuner, z: Array, replicates: Replicates) -> float:
    """Return the noise variance of the mean at one time.

    The spectrum gives that of a cell's mean. Adjacent times within a cell may show more, which that mean hides.
    """
    is_tuned = replicates.starts >= spec.grid.first_row
    rows = replicates.starts[is_tuned]
    cells = spec.grid.row_cells[rows - spec.grid.first_row]
    variance = float(tuner.variances[0] / np.mean(1 / np.bincount(cells)))
    pairs = np.flatnonzero(np.diff(cells) == 0)
    if len(pairs) <= len(cells) / 10:
        return variance
    pairs = pairs[:: 1 + len(pairs) // _MAX_PAIRS]
    means = replicates.compute_means(z)[is_tuned]
    earlier, later = (tuner.compute_residuals(spec.inputs[rows[index]], means[index]) for index in (pairs, pairs + 1))
    return max(variance, float(winsorize_squares((later - earlier) ** 2 / 2).mean()))


def _fit_omitted_seasons(spec: ForecastSpec, tuner: SpectralTuner, final_trend: float) -> tuple[OmittedSeason, ...]:
    end = float(spec.inputs[-1, TIME])
    return tuple(
        OmittedSeason.fit(spec.grid.occupied_span / cycle_count, *tuner.get_cleaned_series(), end, final_trend)
        for cycle_count in spec.dropped_seasons.values()
    )


def _require_single_series(spec: ForecastSpec, replicates: Replicates, z: Array, unexplained_variance: float) -> None:
    """Reject stacked series, unless the regressors explain most of the difference between the rows at one time."""
    rows = replicates.find_stacked_rows(z)
    if rows.size and unexplained_variance >= replicates.estimate_variance(z) / 2:
        examples = ", ".join(spec.encoder.time_axis.format_local_times(spec.inputs[rows[:3], LOCAL_TIME]))
        raise ValueError(
            f"times has {len(rows):,} duplicate times ({examples}, ...), whose values of y lie at distinct levels, "
            "as those of several stacked series do. Pass each row's key as by, or aggregate y by time."
        )
