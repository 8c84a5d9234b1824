"""The training rows of a panel, sorted by series and then by time."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.forecasting.history import History
from phifit.forecasting.panel.keys import SeriesKeys
from phifit.graph.node import Array

MIN_ROWS = 3  # a shorter series gets a warning
_MAX_MAGNITUDE = 1e150  # the square of a larger value would overflow
# A data error is this many times as large as all other values. A lower ratio would also skip bulk orders and peaks.
_GROSS_ERROR_RATIO = 100.0
_MAX_GROSS_ERRORS = 3  # in one series
_MIN_REFERENCE_ROWS = 6  # the nonzero values that a gross error is compared with
# These bound the memory of a shard, whose filter states take about 100 kB for each series.
_SHARD_ROWS = 16_384
_SHARD_SERIES = 128


@dataclass(frozen=True)
class PanelRows:
    """The series with the index `series[i]` has the rows `offsets[i]` to `offsets[i + 1]`: one or more."""

    history: History
    series: Array
    offsets: Array

    @staticmethod
    def from_input(times: Any, y: Any, X: Any, by: Any, zone: str | None) -> tuple[SeriesKeys, PanelRows]:
        history = History.read_rows(times, y, X, zone)
        keys, series = SeriesKeys.from_input(by, len(history.y))
        is_invalid = np.abs(history.y) > _MAX_MAGNITUDE
        if is_invalid.any():
            _warn(f"Skipped infinite values of y in the series {keys.format_keys(np.unique(series[is_invalid]))}.")
            history = replace(history, y=np.where(is_invalid, np.nan, history.y))
        rows = history.find_valid_rows()
        rows = rows[np.lexsort((history.local_times[rows], series[rows]))]
        history = replace(history.take_rows(rows), skipped_count=len(series) - len(rows))
        series = series[rows]
        duplicates = np.flatnonzero((np.diff(series) == 0) & (np.diff(history.local_times) == 0))
        if duplicates.size:
            (time,) = history.time_axis.format_local_times(history.local_times[duplicates[:1]])
            raise ValueError(
                f"The series {keys.format_keys(series[duplicates[0]])} has several rows at the time {time}, and "
                f"{len(duplicates):,} rows repeat a time in all. Add the key that tells them apart, or sum them."
            )
        if (short := np.flatnonzero(np.bincount(series, minlength=len(keys)) < MIN_ROWS)).size:
            _warn(
                f"The series {keys.format_keys(short)} have fewer than {MIN_ROWS} values. They get the seasons and the "
                "noise of the other series, and also their level if they have no value."
            )
        return keys, PanelRows.from_sorted(history, series)

    @staticmethod
    def from_sorted(history: History, row_series: Array) -> PanelRows:
        starts = np.flatnonzero(np.diff(row_series, prepend=-1))
        return PanelRows(history, row_series[starts], np.append(starts, len(row_series)))

    @cached_property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def positions(self) -> Array:
        """Each row's index within its series."""
        return np.asarray(np.arange(self.offsets[-1]) - self.repeat(self.offsets[:-1]))

    @property
    def last_rows(self) -> Array:
        return np.asarray(self.offsets[1:] - 1)

    def get_slice(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def compute_recency_weights(self) -> Array:
        """Return weights that rise exponentially from 1/e before each series' first row to 1 at its last."""
        return np.asarray(np.exp((self.positions + 1) / self.repeat(self.counts) - 1))

    def repeat(self, values: Array) -> Array:
        """Return each row's entry of `values`, which has one for each series."""
        return values.repeat(self.counts, axis=0)

    def compute_sums(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self.offsets[:-1]))

    def compute_weighted_sums(self, weights: Array, values: Array) -> Array:
        return np.asarray(csr_array((weights, np.arange(len(weights)), self.offsets)) @ values)

    def compute_means(self, values: Array) -> Array:
        return np.asarray((self.compute_sums(values).T / self.counts).T)

    def interpolate_values(self, times: Array, values: Array, indexes: Array, new_times: Array) -> Array:
        """Interpolate the rows' `values` at `new_times` of the series at `indexes`. They are constant outside it."""
        # Offsetting each series' times past the previous series' lets one call interpolate all.
        starts, stops = times[self.offsets[:-1]], times[self.last_rows]
        offsets = np.cumsum(stops - starts + 1) - stops
        positions = np.clip(new_times, starts[indexes], stops[indexes]) + offsets[indexes]
        return np.asarray(np.interp(positions, times + self.repeat(offsets), values))

    def reset_series(self) -> PanelRows:
        """Return these rows as a panel of their own, whose series are numbered from 0."""
        return replace(self, series=np.arange(len(self.series)))

    def select_rows(self, mask: Array) -> PanelRows:
        return PanelRows.from_sorted(self.history.take_rows(mask), self.repeat(self.series)[mask])

    def drop_gross_errors(self, keys: SeriesKeys) -> PanelRows:
        """Return the rows without values such as a barcode in `y`, which would dominate a series' least squares.

        The `count` largest magnitudes must exceed the others by the ratio to the power of `count`, so that a recurring
        peak is kept. So is a series' last value, which may be a new level.
        """
        remaining = np.abs(self.history.y)
        is_largest, is_error = np.zeros((2, len(remaining)), bool)
        maxima = np.maximum.reduceat(remaining, self.offsets[:-1])
        for _ in range(_MAX_GROSS_ERRORS):
            is_largest |= remaining == self.repeat(maxima)
            remaining[is_largest] = 0
            previous_maxima, maxima = maxima, np.maximum.reduceat(remaining, self.offsets[:-1])
            counts = self.compute_sums(is_largest * 1)
            is_gross = (counts <= _MAX_GROSS_ERRORS) & (previous_maxima * _GROSS_ERROR_RATIO**-counts > maxima)
            is_gross &= (self.compute_sums(np.sign(remaining)) >= _MIN_REFERENCE_ROWS) & ~is_largest[self.last_rows]
            is_error |= is_largest & self.repeat(is_gross)
        if not is_error.any():
            return self
        _warn(
            f"Skipped values of y that are over {_GROSS_ERROR_RATIO:.0f} times as large as the others in the series "
            f"{keys.format_keys(np.unique(self.repeat(self.series)[is_error]))}."
        )
        return self.select_rows(~is_error)

    def select_sample(self, series_count: int, row_count: int) -> PanelRows:
        """Return the longest series and evenly spaced ones, up to about `series_count` or `row_count` rows."""
        stride = max(1, len(self.series) / series_count, self.offsets[-1] / row_count)
        is_selected = np.arange(len(self.series)) % stride < 1
        is_selected[self.counts.argmax()] = True
        return self.select_rows(self.repeat(is_selected))

    def split_shards(self) -> list[PanelRows]:
        """Return consecutive groups of whole series."""
        costs = np.cumsum(np.maximum(self.counts, _SHARD_ROWS // _SHARD_SERIES)) // _SHARD_ROWS
        edges = [*np.flatnonzero(np.diff(costs, prepend=-1)), len(self.series)]
        return [
            PanelRows(
                self.history.take_rows(slice(self.offsets[start], self.offsets[stop])),
                self.series[start:stop],
                self.offsets[start : stop + 1] - self.offsets[start],
            )
            for start, stop in pairwise(edges)
        ]


def _warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,))
