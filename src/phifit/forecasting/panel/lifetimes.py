"""Series that are not launched yet, or that end with a run of zeros."""

from dataclasses import replace

import numpy as np

from phifit.forecasting.panel.closures import MIN_RUN_LENGTH
from phifit.forecasting.panel.effects import SeriesEffects
from phifit.forecasting.panel.predictor import DISCONTINUED, SeriesFits
from phifit.forecasting.panel.records import select_series
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.panel.transforms import SeriesTransforms
from phifit.forecasting.regressors import InstantRegressor
from phifit.forecasting.terminal_runs import find_zero_run
from phifit.forecasting.terms import TIME
from phifit.graph.node import Array

_MIN_BETWEEN_SERIES_VARIANCE = 0.5  # as a fraction; a lower one would also drop the effect of regional weather


def find_zero_runs(
    rows: PanelRows, spec: PanelSpec, transforms: SeriesTransforms, effects: SeriesEffects
) -> tuple[Array, Array]:
    """Return `SeriesFits.zero_runs`, and the number of rows in each of those runs."""
    y = rows.history.y
    kinds = np.zeros(len(rows.series), int)
    lengths = np.zeros(len(rows.series), int)
    is_final = rows.positions >= rows.repeat(rows.counts - MIN_RUN_LENGTH)
    candidates = np.flatnonzero(rows.compute_sums(is_final & (y != 0)) == 0)
    if candidates.size:
        inputs = spec.encode_rows(rows)
        z = transforms.apply(rows)
        fitted = z - effects.compute_residuals(rows, spec.build_design(inputs), z)
        max_period = max((season.period for season in spec.seasons), default=0.0)
        for index in candidates:
            span = rows.get_slice(int(index))
            if run := find_zero_run(inputs[span, TIME], y[span], z[span], fitted[span], max_period):
                kinds[index] = DISCONTINUED if run.is_permanent else 1
                lengths[index] = np.sum(inputs[span, TIME] >= run.start)
    return kinds, lengths


def add_placeholders(spec: PanelSpec, fits: SeriesFits, series: Array, series_count: int) -> SeriesFits:
    """Return the fits of all series, given those of `series`.

    Any other series gets the fit of the one with the median level, and the variance of the levels as well.
    """
    if len(series) == series_count:
        return fits
    is_active = (fits.zero_runs == 0) | (fits.zero_runs > 0).all()
    levels = fits.recent_means[is_active]
    median_index = np.flatnonzero(is_active)[np.argsort(levels)[len(levels) // 2]]
    indexes = np.full(series_count, median_index)
    indexes[series] = np.arange(len(series))
    transform = fits.transforms.get_transform(np.array([median_index]))
    spread = (
        np.nanmean((transform(levels) - transform(fits.recent_means[[median_index]]))[levels != 0] ** 2)
        if levels.any()
        else 0
    )
    is_specific = _find_series_specific_features(spec, fits.effects.feature_means)
    fits = select_series(fits, indexes)
    is_new = ~np.isin(np.arange(series_count), series)[:, None]
    effects = replace(fits.effects, feature_means=np.where(is_new & is_specific, np.nan, fits.effects.feature_means))
    return replace(
        fits, effects=effects, states=replace(fits.states, variances=fits.states.variances + spread * is_new)
    )


def _find_series_specific_features(spec: PanelSpec, feature_means: Array) -> Array:
    """Return a mask of the features of numeric regressors that vary mostly between series, as prices of items do.

    Another series' mean of such a regressor is no reference for a new series.
    """
    names = spec.feature_names
    # A numeric regressor's first feature has unit variance over all rows.
    specific_names = [
        regressor.name
        for regressor in spec.encoder.regressors
        if isinstance(regressor, InstantRegressor)
        and np.nanvar(feature_means[:, np.argmax(names == regressor.name)]) > _MIN_BETWEEN_SERIES_VARIANCE
    ]
    return np.isin(names, specific_names)
