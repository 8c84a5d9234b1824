"""The fit of a panel: a sample of its series sets what all share, and then each shard is processed alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from phifit.engine.native.filter_bank import FilterResult
from phifit.engine.threads import open_thread_pool
from phifit.forecasting.panel.autoregression import compute_corrections, fit_coefficients, select_recent_rows
from phifit.forecasting.panel.bank import LEAD_TIMES, Evidence, FilterBank, MemberPrior, compute_volatility_factors
from phifit.forecasting.panel.calibration import calibrate_variances, shrink_sparse_levels, split_holdout
from phifit.forecasting.panel.closures import Closures, drop_leading_zeros
from phifit.forecasting.panel.effects import (
    SeriesEffects,
    choose_smoothing_gain,
    compute_robust_mean,
    compute_statistics,
    estimate_correlations,
    fit_effects,
    measure_recurring_outliers,
    whiten_series,
)
from phifit.forecasting.panel.keys import SeriesKeys
from phifit.forecasting.panel.lifetimes import add_placeholders, find_zero_runs
from phifit.forecasting.panel.members import build_members
from phifit.forecasting.panel.model import PanelModel
from phifit.forecasting.panel.predictor import DISCONTINUED, PanelPredictor, SeriesFits
from phifit.forecasting.panel.records import concatenate_records, select_series
from phifit.forecasting.panel.recurring_dates import add_recurring_dates
from phifit.forecasting.panel.rows import MIN_ROWS, PanelRows
from phifit.forecasting.panel.schedules import fit_time_axis, infer_schedules
from phifit.forecasting.panel.shards import ShardMapper
from phifit.forecasting.panel.specification import PanelSpec, build_panel_spec
from phifit.forecasting.panel.transforms import SeriesTransforms
from phifit.forecasting.single.model import validate_power
from phifit.forecasting.terms import TIME, compute_column_offsets
from phifit.graph.node import Array

# Larger samples estimate the shared settings more precisely, and cost time in every fit.
_SAMPLE_SERIES = 300
_SAMPLE_ROWS = 40_000
_SEARCH_SERIES = 60
_SEARCH_ROWS = 10_000
_MIN_ROBUST_ROWS = 8
_MIN_AUTOREGRESSION_SERIES = 30  # fewer series share too little to outweigh the noise of the coefficients
_MIN_SCALE_FRACTION = 0.03  # of the mean change; a higher one misses the outliers of a smooth series
_PEAK_SCALE_FRACTION = 0.5  # an anomaly then starts at 3.5 times a recurring peak; lower fractions reject its growth
_SHARED_SLOPE_FRACTION = 0.5  # the panel's slope is never damped, and all of it overshoots on yearly series


def fit_panel_model(
    keys: SeriesKeys,
    rows: PanelRows,
    map_shards: ShardMapper,
    *,
    periods: Any,
    features: Any,
    holidays: Any,
    events: Any,
    power: float | str,
    nonnegative: bool,
) -> PanelModel:
    """Fit the `rows` of the series `keys`. The keyword arguments are the parameters of `Forecaster`."""
    fixed_power = validate_power(power)
    rows = fit_time_axis(rows.drop_gross_errors(keys))
    with open_thread_pool():
        sample = rows.select_sample(_SEARCH_SERIES, _SEARCH_ROWS)
        spec = build_panel_spec(rows, sample, periods, features, holidays, events)
        launched = drop_leading_zeros(rows, spec)
        closures = Closures.from_rows(launched, spec, len(keys))
        launched = closures.select_open_rows(launched, spec)
        sample = closures.select_open_rows(sample, spec)
        transforms = SeriesTransforms.from_rows(sample, fixed_power, nonnegative)
        gain = choose_smoothing_gain(spec, sample, transforms)
        spec = add_recurring_dates(spec, sample, transforms.apply(sample), gain)
        groupings = keys.build_groupings()
        correlations = estimate_correlations(spec, sample, transforms, gain, groupings[:, sample.series])
        bank = FilterBank(*build_members(spec, float(np.median(launched.counts))), spec.shortest_period or 1)
        fitter = _PanelFitter(spec, closures, bank, fixed_power, nonnegative, gain, groupings, correlations, map_shards)
        training, holdout = split_holdout(launched.select_sample(_SAMPLE_SERIES, _SAMPLE_ROWS), spec)
        trial = fitter.fit(training)
        predictor = shrink_sparse_levels(fitter.fit(launched))
        if holdout is not None:
            predictor = replace(predictor, variance_factors=calibrate_variances(trial, holdout))
    return PanelModel(keys, predictor, *infer_schedules(rows, len(keys)), rows.history.summarize(), rows)


@dataclass
class _PanelFitter:
    """`groupings` has a column for each series of the panel.

    The first fit, which is of a sample, estimates the `priors` of the other and of the sparse series.
    """

    spec: PanelSpec
    closures: Closures
    bank: FilterBank
    power: float | None
    nonnegative: bool
    gain: float
    groupings: Array
    correlations: Array
    map_shards: ShardMapper
    priors: list[MemberPrior] | None = None

    def fit(self, observed: PanelRows) -> PanelPredictor:
        """Return a predictor of all series, also those without `observed` rows."""
        rows = observed.reset_series()
        transforms = self._map(
            partial(SeriesTransforms.from_rows, power=self.power, nonnegative=self.nonnegative), rows
        )
        effects = None
        for _ in range(2):  # the second fit is without the outliers of the first
            statistics = self._map(partial(compute_statistics, self.spec, self.gain), rows, transforms, effects)
            powers, effects = fit_effects(self.spec, statistics, self.groupings[:, observed.series], self.correlations)
            transforms = transforms.replace_free_powers(powers)

        if self.priors is None:
            evidence = self._map(lambda *shard: self._run_filters(*shard)[2], rows, transforms, effects)
            self.priors = [
                MemberPrior.estimate(select_series(evidence, transforms.is_sparse == kind), kind)
                for kind in (False, True)
            ]
        fits = self._map(partial(self._fit_shard, self.priors), rows, transforms, effects)
        fits = self._add_corrections(select_recent_rows(rows, self.spec, fits), fits)
        return self._build_predictor(add_placeholders(self.spec, fits, observed.series, self.groupings.shape[1]))

    def _build_predictor(self, fits: SeriesFits) -> PanelPredictor:
        return PanelPredictor(self.spec, self.bank.states, fits, self.closures, np.ones(len(LEAD_TIMES)))

    def _add_corrections(self, rows: PanelRows, fits: SeriesFits) -> SeriesFits:
        """Return `fits` with the autoregression's corrections for the series of `rows`."""
        if len(rows.series) < _MIN_AUTOREGRESSION_SERIES:
            return fits
        coefficients = fit_coefficients(self._build_predictor(fits), rows.select_sample(_SAMPLE_SERIES, _SAMPLE_ROWS))
        corrections = fits.corrections.copy()
        if len(coefficients):
            corrections[rows.series] = self._map(partial(self._correct_shard, coefficients), rows, fits)
        return replace(fits, corrections=corrections)

    def _correct_shard(self, coefficients: Array, rows: PanelRows, fits: SeriesFits) -> Array:
        return compute_corrections(self._build_predictor(fits), rows.reset_series(), coefficients)

    def _map[Record](self, function: Callable[..., Record], rows: PanelRows, *records: Any) -> Record:
        """Call `function` on each shard of `rows` and on its series' part of `records`, and join the results."""
        argument_lists = [
            (shard, *(record and select_series(record, shard.series) for record in records))
            for shard in rows.split_shards()
        ]
        results: Sequence[Record] = self.map_shards(function, argument_lists)
        return concatenate_records(results)

    def _fit_shard(
        self, priors: list[MemberPrior], rows: PanelRows, transforms: SeriesTransforms, effects: SeriesEffects
    ) -> SeriesFits:
        fixed_effects = self._get_fixed_effects(effects)
        zero_runs, run_lengths = find_zero_runs(rows, self.spec, transforms, fixed_effects)
        last_times = rows.history.time_axis.to_steps(rows.history.local_times[rows.last_rows])
        # A temporary run of zeros, such as a stockout, says nothing about the level after it.
        is_outage = (zero_runs != DISCONTINUED) & ~transforms.is_sparse
        rows = rows.select_rows(rows.positions < rows.repeat(rows.counts - run_lengths * is_outage))
        inputs, result, evidence = self._run_filters(rows, transforms, effects)
        dense, sparse = (prior.compute_weights(evidence) for prior in priors)
        weights, scales = np.where(transforms.is_sparse[:, None], sparse, dense)
        is_short = rows.counts < MIN_ROWS
        weights[is_short] = self.bank.trim_slope_variances(weights[is_short])
        scales *= np.where(transforms.is_sparse, 1, compute_volatility_factors(rows, result, weights, scales))[:, None]
        recency = rows.compute_recency_weights()
        return SeriesFits(
            transforms,
            fixed_effects,
            self.bank.average_members(rows, inputs, result, weights, scales, evidence.dof[:, 0]),
            last_times=last_times,
            recent_means=rows.compute_sums(recency * rows.history.y) / rows.compute_sums(recency),
            zero_runs=zero_runs,
            corrections=np.zeros((len(rows.series), len(LEAD_TIMES))),
        )

    def _run_filters(
        self, rows: PanelRows, transforms: SeriesTransforms, effects: SeriesEffects
    ) -> tuple[Array, FilterResult, Evidence]:
        inputs = self.spec.encode_rows(rows)
        design = self.spec.build_design(inputs)
        z = transforms.apply(rows)
        errors = np.abs(whiten_series(rows, effects.compute_residuals(rows, design, z)[:, None], self.gain)[:, 0])
        is_recent = rows.positions >= rows.repeat(rows.counts * 2 // 3)
        recent_errors = compute_robust_mean(rows.select_rows(is_recent), errors[is_recent])
        scales = np.pi / 2 * np.maximum(compute_robust_mean(rows, errors), recent_errors) ** 2
        residuals = self._get_fixed_effects(effects).compute_residuals(rows, design, z)
        # Without noise, the slope and the season that the filter has yet to estimate would count as anomalies.
        changes = np.abs(np.diff(residuals, prepend=0)) * (rows.positions > 0)
        scales = np.maximum(scales, (_MIN_SCALE_FRACTION * compute_robust_mean(rows, changes)) ** 2)
        if season := self.spec.adaptive_season:  # a peak that recurs is no anomaly, even if no other series has it
            peaks = measure_recurring_outliers(rows, inputs[:, TIME], residuals, season.period)
            scales = np.maximum(scales, (_PEAK_SCALE_FRACTION * peaks) ** 2)
        # The spikes of a sparse series are its signal, and a short one gives no reliable scale.
        scales = np.where(transforms.is_sparse | (rows.counts < _MIN_ROBUST_ROWS), np.inf, scales + 1e-24)
        return inputs, *self.bank.run(rows, inputs, residuals, scales)

    def _get_fixed_effects(self, effects: SeriesEffects) -> SeriesEffects:
        """Return `effects` without what the filter estimates: a series' own part of the slope and the first season."""
        columns = np.arange(effects.own.shape[1])
        is_fixed = columns >= compute_column_offsets(self.spec.adaptive_terms)[-1]
        shared = effects.shared * np.where(columns == 0, _SHARED_SLOPE_FRACTION, 1)
        return replace(effects, shared=shared, own=effects.own * is_fixed, variances=effects.variances * is_fixed)
