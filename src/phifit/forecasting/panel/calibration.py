"""Calibration of a panel's predictions: of the variances on held-out windows of series, and of the sparse levels."""

from dataclasses import dataclass, replace

import numpy as np

from phifit.forecasting.panel.bank import GOLDEN_RATIO, LEAD_TIMES
from phifit.forecasting.panel.predictor import PanelPredictor
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.terms import compute_column_offsets
from phifit.graph.node import Array

_MIN_SERIES_ROWS = 10
_MAX_HOLDOUT_FRACTION = 0.25
_MIN_HOLDOUT_ROWS = 6
_HOLDOUT_CYCLES = 2
_LEVEL = 0.9
# One period's shocks are common to all series, so the windows are staggered. More would leave less to fit.
_MAX_WINDOW_COUNT = 4
_MAX_STAGGER_FRACTION = 0.35  # of a series' rows, which includes its window
_PRIOR_SERIES_COUNT = 20  # a panel of this size gets half of the correction


@dataclass(frozen=True)
class Holdout:
    """A window of `rows` of each series. Together they span `window_count` times the length of one."""

    rows: PanelRows
    window_count: float


def split_holdout(sample: PanelRows, spec: PanelSpec) -> tuple[PanelRows, Holdout | None]:
    """Return the rows to fit, and the window after them in each series that is long enough, if there is one."""
    length = max(_MIN_HOLDOUT_ROWS, _HOLDOUT_CYCLES * spec.shortest_period)
    is_long = sample.counts >= _MIN_SERIES_ROWS
    if not is_long.any():
        return sample, None
    lengths = np.minimum(length, _MAX_HOLDOUT_FRACTION * sample.counts)
    max_offsets = np.minimum(_MAX_STAGGER_FRACTION * sample.counts, _MAX_WINDOW_COUNT * lengths) - lengths
    stops = sample.counts - np.floor(max_offsets * (np.arange(len(lengths)) * GOLDEN_RATIO % 1)) * is_long
    is_training = sample.positions < sample.repeat(stops - lengths * is_long)
    rows = sample.select_rows(~is_training & (sample.positions < sample.repeat(stops)))
    return sample.select_rows(is_training), Holdout(rows, 1 + np.mean(max_offsets / lengths, where=is_long))


def calibrate_variances(predictor: PanelPredictor, holdout: Holdout) -> Array:
    """Return the factor at each of `LEAD_TIMES` under which `predictor` would have covered `holdout`.

    It is shrunk towards 1, which counts as one more window.
    """
    series = holdout.rows.repeat(holdout.rows.series)
    inputs = predictor.spec.encode_rows(holdout.rows)
    components, variance = predictor.compute_moments(series, inputs, None)
    z = predictor.fits.transforms.get_transform(series)(holdout.rows.history.y)
    half_widths = predictor.compute_error_quantiles(series, inputs, variance, (1 + _LEVEL) / 2)
    ratios = np.abs(z - components.sum(axis=1)) / half_widths
    is_valid = ~predictor.fits.transforms.is_sparse[series] & np.isfinite(ratios) & (ratios > 1e-6)
    if not is_valid.any():
        return np.ones(len(LEAD_TIMES))
    log_leads = np.log(np.maximum(predictor.compute_lead_times(series, inputs), 1))[is_valid]
    halves = [log_leads <= np.median(log_leads), log_leads >= np.median(log_leads)]
    log_factors = np.clip([np.log(np.quantile(ratios[is_valid][half], _LEVEL)) for half in halves], -1, 1)
    series_count = len(np.unique(series[is_valid]))
    log_factors *= (
        holdout.window_count / (holdout.window_count + 1) * series_count / (series_count + _PRIOR_SERIES_COUNT)
    )
    return np.asarray(
        np.exp(2 * np.interp(np.log(LEAD_TIMES), [log_leads[half].mean() for half in halves], log_factors))
    )


def shrink_sparse_levels(predictor: PanelPredictor) -> PanelPredictor:
    """Shrink each sparse series' level towards their mean, by its variance relative to that between the series.

    The total of the levels does not change.
    """
    fits = predictor.fits
    series = np.flatnonzero(fits.transforms.is_sparse & (fits.recent_means > 0))
    if len(series) < _PRIOR_SERIES_COUNT:
        return predictor
    units = fits.transforms.unit[series]
    features = predictor.states.build_observation_matrix(np.column_stack([fits.last_times[series]] * 2))
    levels = units * (1 + (features * fits.states.means[series]) @ predictor.states.membership[:, 0])
    # As under a gamma prior, a variance is proportional to the level, and is taken at the mean level.
    dispersions = units**2 * (fits.states.variances[series, 0] - fits.states.noise[series]) / fits.recent_means[series]
    variances = dispersions * fits.recent_means[series].mean() + 1e-300
    fractions = variances / (variances + levels.var())
    changes = fractions * (np.average(levels, weights=fractions) - levels)
    means = fits.states.means.copy()
    means[series, compute_column_offsets(predictor.states.terms)[-1]] += changes / units
    return replace(predictor, fits=replace(fits, states=replace(fits.states, means=means)))
