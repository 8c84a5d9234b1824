"""Dates on which the series of a panel share a peak or a dip in every year, too sharp for the yearly harmonics."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import median_filter

from phifit.data.dates import YEAR
from phifit.forecasting.history import History
from phifit.forecasting.panel.effects import regress_separately
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import MAX_FEATURES, PanelSpec, compute_common_series
from phifit.forecasting.seasons import Season
from phifit.forecasting.terms import LOCAL_TIME, DesignTerm, compute_column_offsets
from phifit.graph.node import Array

_MAX_STEP_DAYS = 14  # with longer steps, the harmonics resolve a single row
_DAILY_YEAR = Season("yearly", YEAR, np.arange(0))
_POSITION_COUNT = 12 * 31
_BASELINE_DAYS = 63  # a peak must be shorter than half of this; a longer baseline mistakes a smooth season for one
# Lower thresholds find weaker peaks, and also unrelated shocks that fall on one date by chance.
_THRESHOLD = 4.5  # in median absolute deviations
_MIN_YEAR_FRACTION = 0.75
_MAX_DATE_COUNT = 32  # each is a feature of every series


@dataclass(frozen=True)
class RecurringDates:
    """For each of `positions` in the year, whether it is among the `day_count` days that start at a row's time."""

    positions: Array
    day_count: int

    def __call__(self, inputs: Array) -> Array:
        days, indexes = np.unique(np.floor(inputs[:, LOCAL_TIME]), return_inverse=True)
        covered_days = np.add.outer(days, np.arange(self.day_count)).ravel()
        covered = _DAILY_YEAR.compute_positions(np.column_stack([covered_days, covered_days]))
        return np.asarray((covered.reshape(-1, self.day_count, 1) == self.positions).any(axis=1)[indexes], float)


def add_recurring_dates(spec: PanelSpec, sample: PanelRows, z: Array, gain: float) -> PanelSpec:
    """Return `spec` with a term for the recurring dates of `z` that its events and regressors do not explain."""
    if spec.encoder.time_axis.step > _MAX_STEP_DAYS or all(season.name != "yearly" for season in spec.seasons):
        return spec
    design = spec.build_design(spec.encode_rows(sample))[:, spec.feature_names != "yearly"]
    _, residuals = regress_separately(sample, design, z, gain)
    max_count = min(_MAX_DATE_COUNT, MAX_FEATURES - compute_column_offsets(spec.terms)[-1])
    dates = _find_dates(compute_common_series(sample, residuals), max_count)
    if not dates.positions.size:
        return spec
    return replace(spec, fixed_terms=(*spec.fixed_terms, DesignTerm.from_shape("yearly", dates, len(dates.positions))))


def _find_dates(residuals: History, max_count: int) -> RecurringDates:
    """Return the dates on which `residuals` is far from its running median, with one sign, in most years."""
    day_count = max(1, round(residuals.time_axis.step))
    days, indexes = np.unique(np.floor(residuals.local_times), return_inverse=True)
    values = np.bincount(indexes, residuals.y) / np.bincount(indexes)
    deviations = values - median_filter(values, _BASELINE_DAYS // day_count | 1, mode="mirror")
    # A row that is its own running median has no deviation, and would make the scale too small.
    magnitudes = np.abs(deviations[deviations != 0])
    threshold = _THRESHOLD * np.median(magnitudes) if magnitudes.size else np.inf
    membership = RecurringDates(np.arange(_POSITION_COUNT), day_count)(np.column_stack([days, days])).T
    counts = np.maximum(membership @ (deviations > threshold), membership @ (deviations < -threshold))
    year_counts = membership.sum(axis=1)
    candidates = np.flatnonzero(counts >= np.maximum(2, _MIN_YEAR_FRACTION * year_counts))
    # Of the dates that have always been in the same weekly rows, the middle one is the most likely to stay with them.
    groups = np.unique(membership[candidates], axis=0, return_inverse=True)[1]
    positions = np.array(
        [candidates[groups == group][np.sum(groups == group) // 2] for group in np.unique(groups)], int
    )
    sizes = np.abs(membership[positions] @ deviations) / year_counts[positions]
    return RecurringDates(np.sort(positions[np.argsort(-sizes)[:max_count]]), day_count)
