"""Detection of non-Gaussian behaviour: outliers, spikes that recur in every cycle, and shifts of a level or season."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from phifit.forecasting.grid import RegularGrid
from phifit.forecasting.seasons import Season
from phifit.forecasting.terms import TIME
from phifit.graph.node import Array

MAX_SHIFTS = 12
_NORMAL_MAD = 0.6745
_OUTLIER_THRESHOLD = 3.0  # standard deviations of a leave-one-out residual
_SHIFT_THRESHOLD = 4.0  # standard errors of a shift's height
_SHIFT_SEPARATION = 3.0  # standard deviations of the residuals around a shift
_BURST_THRESHOLD = 3.0  # times the upper quartile of the series' absolute changes
_JUMP_THRESHOLD = 2.0  # likewise; a lower value finds more shifts, and costs more short series a second fit
_MAX_OUTLIER_PASSES = 4
_MAX_SPIKES = 20  # in one iteration
_MIN_PAIR_SCORE = 8.0  # standard deviations; a lower value accepts smaller effects, and more heavy-tailed noise
_MIN_PAIR_RATIO = 0.75  # of the smaller outlier to the larger; a lower value accepts more unrelated outliers
_MAX_PAIR_PROBABILITY = 0.005  # of a coincidence; a higher value tolerates more other outliers, and more false pairs
_MAX_SHIFT_CANDIDATES = 20
_COMMON_OUTLIER_COUNT = 9  # after so many, the Jeffreys probability that the next is a shift is under 5%
_MIN_SHIFT_CELLS = 3  # on either side; with fewer, a shift is indistinguishable from an outlier
_MIN_RECENT_WINDOW = 24  # cells; in a shorter history a shift inflates the variances that `find_shifts` tests it with
_SHIFT_LENGTH_RATIO = 1.5  # to the longest earlier excursion of that size, which ended
_MIN_SHIFT_POSITIONS = 4  # in a cycle; the median of fewer does not separate one position from the level
_MIN_SHIFT_CYCLES = 4  # on either side of a seasonal shift; fewer may be holidays that fall on one weekday
_MIN_SEASONAL_SHIFT = 1.5  # standard deviations of the earlier values; a screen that is faster than the quantiles
_SEASONAL_SHIFT_SEPARATION = 2.5  # times the 95th percentile of the absolute residuals; a linear drift reaches 2.1


@dataclass(frozen=True)
class LevelShifts:
    """A unit step function at each of `times`."""

    times: Array

    def __call__(self, inputs: Array) -> Array:
        return (inputs[:, TIME, None] >= self.times).astype(float)


@dataclass(frozen=True)
class SeasonalSpikes:
    """An indicator for each of `positions` in a season's cycle, such as 25 December."""

    season: Season
    positions: Array

    def __call__(self, inputs: Array) -> Array:
        return np.asarray(np.equal.outer(self.season.compute_positions(inputs), self.positions), float)


@dataclass(frozen=True)
class SeasonalShifts:
    """An indicator for each of `positions` in a cycle from its time in `starts` on, such as Sundays since a closure."""

    season: Season
    positions: Array
    starts: Array

    def __call__(self, inputs: Array) -> Array:
        return np.asarray(SeasonalSpikes(self.season, self.positions)(inputs) * LevelShifts(self.starts)(inputs))


@dataclass(frozen=True)
class RecentShift:
    """A jump at the occupied `cell` that lasts until the end. It is more probable than outliers if `is_probable`."""

    cell: int
    is_probable: bool
    is_certain: bool


@dataclass(frozen=True)
class AnomalyDetector:
    """Tests residuals on `grid` against the Gaussian process whose DCT has the expected `power`."""

    grid: RegularGrid
    power: Array

    def _apply_precision(self, residuals: Array) -> Array:
        """Return the inverse covariance matrix times `residuals`, in all cells."""
        return self.grid.invert_dct(self.grid.compute_dct(residuals) / self.power)

    @property
    def leave_one_out_variance(self) -> float:
        return float(1 / np.mean(1 / self.power))

    def compute_leave_one_out_errors(self, residuals: Array, corrections: Array) -> Array:
        """Return each of `residuals` minus its prediction from the others, after subtracting their `corrections`."""
        weighted = self._apply_precision(residuals - corrections)[self.grid.occupied]
        return np.asarray(self.leave_one_out_variance * weighted + corrections)

    def find_outliers(self, residuals: Array, is_candidate: Array) -> tuple[Array, Array]:
        """Return the correction to subtract from each residual, and the extra noise variance with the same effect.

        The test uses leave-one-out residuals. An outlier inflates those of its neighbours too, so one pass
        downweights only the largest of adjacent cells.
        """
        variance = self.leave_one_out_variance
        corrections = np.zeros(len(residuals))
        weights = np.ones(len(residuals))
        for iteration in range(_MAX_OUTLIER_PASSES):
            errors = self.compute_leave_one_out_errors(residuals, corrections)
            if iteration == 0:
                threshold = _OUTLIER_THRESHOLD * max(np.median(np.abs(errors)) / _NORMAL_MAD, np.sqrt(variance))
            scores = np.pad(np.abs(errors) / threshold * is_candidate, 1)
            is_tested = (scores[1:-1] >= np.maximum(scores[2:], scores[:-2])) | (weights < 1)
            weights = np.where(is_tested, np.maximum(scores[1:-1], 1) ** -2, 1.0)
            corrections = (1 - weights) * errors
            if not corrections.any():
                break
        return corrections, variance * (1 / weights - 1)

    def find_shifts(self, residuals: Array, max_count: int) -> list[int]:
        """Return the occupied cells at which a step function is significant, and more so than an outlier."""
        size = self.grid.size
        occupied = self.grid.occupied
        weights = 1 / (4 * size * np.sin(np.pi * np.arange(1, size) / (2 * size)) ** 2 * self.power)
        information = (weights.sum() - fft.fft(np.concatenate([[0.0], weights])).real)[occupied]
        information[:_MIN_SHIFT_CELLS] = information[1 - _MIN_SHIFT_CELLS :] = np.inf
        shift_cells: list[int] = []
        while len(shift_cells) < max_count:
            weighted = self._apply_precision(residuals)
            heights = np.cumsum(weighted[::-1])[::-1][occupied] / information
            scores = np.abs(heights) * np.sqrt(np.where(heights == 0, 0, information))
            outlier_scores = np.abs(weighted[occupied]) * np.sqrt(self.leave_one_out_variance)
            scores[scores < np.maximum(outlier_scores, np.roll(outlier_scores, 1))] = 0
            candidates = np.argsort(-scores)[: min(_MAX_SHIFT_CANDIDATES, np.sum(scores > _SHIFT_THRESHOLD))].tolist()
            cell = next((cell for cell in candidates if _is_persistent(residuals, cell, heights[cell])), None)
            if cell is None:
                break
            shift_cells.append(cell)
            residuals = residuals - heights[cell] * (np.arange(len(residuals)) >= cell)
        return shift_cells


def find_recurring_spikes(positions: Array, corrections: Array) -> Array:
    """Return the positions in a cycle at which most values are outliers of the same sign."""
    counts = np.abs(np.bincount(positions, np.sign(corrections)))
    min_count = 2 if len(counts) < 60 else 3  # among many positions, two outliers often coincide by chance
    spikes = np.flatnonzero((counts >= min_count) & (counts > np.bincount(positions) / 2))
    return spikes[np.argsort(-counts[spikes], kind="stable")[:_MAX_SPIKES]]


def find_paired_spikes(positions: Array, scores: Array) -> Array:
    """Return the positions that occur twice, as similar extreme outliers that are unlikely to coincide by chance.

    `scores` are the outliers' corrections in standard deviations.
    """
    counts = np.bincount(positions)
    is_extreme = np.abs(scores) > _MIN_PAIR_SCORE
    is_pair = (counts == 2) & (np.bincount(positions, is_extreme) == 2)
    unpaired_scores = scores[~is_pair[positions]]
    collision_probability = np.sum(counts * (counts - 1)) / len(positions) ** 2
    spikes = []
    for position in np.flatnonzero(is_pair):
        smaller, larger = sorted(scores[positions == position], key=abs)
        similar_count = 2 + np.count_nonzero(unpaired_scores / smaller > 0.5)
        probability = math.comb(similar_count, 2) * collision_probability
        if smaller / larger > _MIN_PAIR_RATIO and probability < _MAX_PAIR_PROBABILITY:
            spikes.append(position)
    return np.array(spikes[:_MAX_SPIKES], int)


def find_final_peak(times: Array, values: Array, period: float) -> Array:
    """Return the cells of a peak or a dip at the end of the history and of the same one in the previous cycle.

    Its start looks like a level shift, but every earlier cycle has that jump, within one step, and the last returned.
    """
    jumps = np.diff(values, prepend=values[0])
    is_extreme = np.abs(jumps) > _BURST_THRESHOLD * np.quantile(np.abs(jumps), 0.75) + 1e-4
    for start in np.flatnonzero(is_extreme & (times > times[-1] - _MAX_SPIKES)):
        ratios = jumps / jumps[start]
        is_similar = is_extreme & (ratios > 0.5) & (ratios < 2)
        earlier_times = np.arange(times[start] - period, times[0] + 1, -period)
        is_match = is_similar & (np.abs(times - earlier_times[:, None]) < 1.5)
        if not earlier_times.size or not is_match.any(axis=1).all():
            continue
        previous = int(is_match[0].argmax())
        has_returned = np.cumsum(ratios[previous : previous + _MAX_SPIKES]) < ratios[previous] / 2
        length = int(has_returned.argmax())
        if length >= _MIN_SHIFT_CELLS and len(values) - start < 2 * length:
            return np.asarray(np.r_[previous : previous + length, start : min(start + length, len(values))])
    return np.zeros(0, int)


def find_unseasonal_jump(times: Array, values: Array, period: float) -> int | None:
    """Return the cell of the largest persistent jump that the adjacent cycles lack, if it is far above the noise."""
    cells = np.arange(_MIN_SHIFT_CELLS, len(values) - _MIN_SHIFT_CELLS)
    jumps = np.diff(values, prepend=np.nan)
    seasonal = np.interp(times + np.where(times - period > times[1] - 0.5, -period, period), times[1:], jumps[1:])
    has_counterpart = (times - period > times[1] - 0.5) | (times + period < times[-1] + 0.5)
    excess = np.abs(jumps - seasonal * has_counterpart)
    scores = np.minimum(excess, np.abs(jumps))[cells]
    cell = int(cells[scores.argmax()])
    height = np.median(values[cell : cell + _MIN_SHIFT_CELLS]) - np.median(values[cell - _MIN_SHIFT_CELLS : cell])
    is_extreme = scores.max() > _JUMP_THRESHOLD * np.quantile(excess[1:], 0.75) + 1e-4
    return cell if is_extreme and height / jumps[cell] > 0.25 else None


def find_seasonal_shifts(positions: Array, values: Array) -> list[int]:
    """Return the cells from which a position in a cycle keeps a new level relative to the other positions."""
    distinct_positions, labels = np.unique(positions, return_inverse=True)
    groups = [np.flatnonzero(positions == position) for position in distinct_positions]
    if len(groups) < _MIN_SHIFT_POSITIONS:
        return []
    deviations = values.copy()
    # A median polish: alternately subtract the season and the local level.
    for _ in range(2):
        deviations -= ndimage.median(deviations, labels, np.arange(len(groups)))[labels]
        deviations -= ndimage.median_filter(deviations, len(groups) | 1, mode="mirror")
    return [int(cells[index]) for cells in groups if (index := _find_change_point(deviations[cells])) is not None]


def _find_change_point(values: Array) -> int | None:
    """Return the index of the least-squares step in `values`, if it is far above the noise and lasts until the end."""
    count = len(values)
    if count < 2 * _MIN_SHIFT_CYCLES:
        return None
    splits = np.arange(1, count)
    index = int(splits[np.argmax(np.cumsum(values - values.mean())[:-1] ** 2 / (splits * (count - splits)))])
    if min(index, count - index) < _MIN_SHIFT_CYCLES:
        return None
    if abs(values[index:].mean() - values[:index].mean()) < _MIN_SEASONAL_SHIFT * values[:index].std():
        return None
    old_level = np.median(values[:index])
    height = np.median(values[index:]) - old_level
    errors = np.abs(values - old_level - height * (np.arange(count) >= index))
    # The quantile of a few errors is noisy, so the threshold rises in a short history.
    is_separated = abs(height) > _SEASONAL_SHIFT_SEPARATION * (1 + (12 / count) ** 2) * np.quantile(errors, 0.95) + 1e-4
    if not is_separated or np.median(errors[-_MIN_SHIFT_CYCLES:]) > abs(height) / 4:
        return None
    # The new level is temporary if an earlier run of it was about as long, as with opening on Sundays each December.
    return index if count - index >= 2 * _count_longest_run((values[:index] - old_level) / height > 0.5) else None


def winsorize_series(series: Array) -> Array:
    """Clip far outside the usual range, so that a sentinel such as -9999 does not dominate an initial fit."""
    low, high = np.quantile(series, [0.03, 0.97])
    return np.asarray(np.clip(series, low - 2 * (high - low), high + 2 * (high - low)))


def find_bursts(residuals: Array) -> Array:
    """Return the deviation of extreme values from the running median, and zero elsewhere.

    Consecutive outliers mask one another in `AnomalyDetector`. A run at the end of the series may be a level shift,
    and is excluded once it is longer than a few cells.
    """
    radius = min(max(len(residuals) // 50, 6), 100, len(residuals) // 4)
    if radius < 4:
        return np.zeros(len(residuals))
    deviations = residuals - ndimage.median_filter(residuals, 2 * radius + 1, mode="mirror")
    changes = residuals[radius:] - residuals[:-radius]
    scale = max(np.quantile(np.abs(deviations), 0.75), np.quantile(np.abs(changes), 0.75))
    is_extreme = np.abs(deviations) > _BURST_THRESHOLD * scale + 1e-4
    if is_extreme[-_MIN_SHIFT_CELLS - 1 :].all():
        is_extreme &= ~find_final_run(is_extreme)
    return np.asarray(deviations * is_extreme)


def find_recent_shift(residuals: Array, period: float, shift_count: int) -> RecentShift | None:
    """Return the jump to the final level, if it is too recent or the series too short for `find_shifts`.

    `period` is the shortest season in cells, and `shift_count` the number of earlier level shifts.
    """
    jumps = np.diff(residuals)
    window = min(max(len(residuals) // 20, _MIN_RECENT_WINDOW), len(residuals) - 2 * _MIN_SHIFT_CELLS)
    if window < _MIN_SHIFT_CELLS:
        return None
    for run_length in (np.argsort(-np.abs(jumps[::-1][:window]))[:_MIN_SHIFT_CELLS] + 1).tolist():
        cell = len(residuals) - run_length
        lag = min(max(run_length, 2 * _MIN_SHIFT_CELLS), cell - 1)
        old_level = np.median(residuals[cell - lag : cell])
        height = np.median(residuals[cell:]) - old_level
        changes = np.abs(residuals[lag:cell] - residuals[: cell - lag])
        # The quartile of a few changes is noisy, so the threshold rises in a short history.
        if abs(height) <= _BURST_THRESHOLD * (1 + 6 / len(changes)) * np.quantile(changes, 0.75) + 1e-4:
            continue
        is_abrupt_and_sustained = min(jumps[cell - 1] / height, (residuals[-1] - old_level) / height) > 0.5
        is_common_outlier = run_length == 1 and np.sum(jumps / height > 0.5) > _COMMON_OUTLIER_COUNT
        # Noise can exceed a threshold from very few changes, but then many values lie at the old level.
        returned_count = np.count_nonzero((residuals[cell:] - old_level) / height < 0.5)
        is_noise = returned_count > max(_MIN_SHIFT_CELLS, run_length / 4)
        if is_abrupt_and_sustained and not is_common_outlier and not is_noise:
            baseline = ndimage.median_filter(residuals[:cell], 6 * run_length + 1, mode="mirror")
            longest = _count_longest_run((residuals[:cell] - baseline) / height > 0.5)
            # The values at the old level count against it, so that nearby spikes are not a shift.
            net_length = run_length - 2 * returned_count
            is_long = net_length > max(_MIN_SHIFT_CELLS, period / 3 - 1, _SHIFT_LENGTH_RATIO * longest)
            is_probable = is_long or (shift_count > 1 and longest == 0)
            return RecentShift(int(cell), bool(is_probable), bool(is_long and run_length >= len(residuals) / 40))
    return None


def find_final_run(mask: Array) -> Array:
    """Return a mask of the consecutive true values at the end of `mask`."""
    return np.logical_and.accumulate(mask[::-1])[::-1]


def _count_longest_run(mask: Array) -> int:
    return int(np.bincount(ndimage.label(mask)[0])[1:].max(initial=0))


def _is_persistent(residuals: Array, cell: int, height: float) -> bool:
    """Return whether the medians on both sides of `cell` still differ by `height`, unlike those around a holiday."""
    window = max(len(residuals) // 20, 2 * _MIN_SHIFT_CELLS)
    before = residuals[max(cell - window, 0) : cell]
    after = residuals[cell : cell + window]
    difference = np.median(after) - np.median(before)
    std = np.median(np.abs(np.concatenate([before - np.median(before), after - np.median(after)]))) / _NORMAL_MAD
    return bool(2 * len(after) >= window and difference / height > 0.8 and abs(difference) > _SHIFT_SEPARATION * std)
