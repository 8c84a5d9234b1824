"""The background of Shapley values: synthetic rows with the marginals and rank correlations of the training rows.

No synthetic row derives from one training row. Each number is the mean of a quantile bin, a point of a regular grid or
a repeated value of a binary column, and a Gaussian copula combines the columns, as in the method of Iman and Conover.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads its submodules on first use
from scipy.special import ndtri

from phifit.data.cells import ColumnKind
from phifit.data.columns import Column
from phifit.data.schema import Schema
from phifit.graph.node import Array

# More bins resolve the marginals better, but enlarge the model file and slow down an exact enumeration.
_MAX_BIN_COUNT = 128
_MIN_WIDE_BIN_COUNT = 8
_MAX_VALUE_COUNT = 1 << 14
_MIN_BIN_SIZE = 3  # in training rows
_MIN_GRID_BIN_COUNT = 16  # fewer grid points would miss the column's mean, which the bins' means keep exactly
_MAX_STEP_RATIO = 1.15  # to the shortest step of a regular grid; it admits months of 28 to 31 days


@dataclass(frozen=True)
class Background:
    """Encoded synthetic rows and their weights.

    Consecutive rows whose weights sum to one are a stratum: they share a quantile bin of every column, and differ in
    the labels that those bins contain. Each prefix of the strata is representative.
    """

    rows: Array
    weights: Array

    def compute_mean(self, values: Array) -> Array:
        """Return the weighted mean of `values`, whose first axis runs over the rows."""
        return np.asarray(np.average(values, axis=0, weights=self.weights))

    def select_median_rows(self) -> Array:
        """Return the row at the middle of each stratum. These rows have equal weights."""
        edges = np.cumsum(self.weights)
        return np.asarray(self.rows[np.searchsorted(edges, np.arange(round(edges[-1])) + 0.5)])


@dataclass(frozen=True)
class _Marginal:
    """A step function from ranks, between 0 and the bin count, to `values`. `edges` has each step's upper end."""

    edges: Array
    values: Array

    @property
    def inner_edges(self) -> Array:
        """The edges that divide a bin."""
        edges = self.edges.round(9)
        return np.asarray(edges[edges % 1 > 0])

    def compute_values(self, ranks: Array) -> Array:
        return np.asarray(self.values[np.searchsorted(self.edges[:-1], ranks)])


def build_background(X: Array, frequencies: Array, schema: Schema) -> Background:
    """Return synthetic rows that summarize the encoded rows `X`."""
    values = X.reshape(len(X), -1).astype(float)
    width = values.shape[1]
    affordable_count = int(np.clip(_MAX_VALUE_COUNT // width, _MIN_WIDE_BIN_COUNT, _MAX_BIN_COUNT))
    bin_count = max(1, min(affordable_count, len(X) // _MIN_BIN_SIZE))
    columns = {column.position: column for column in schema.columns}
    indicators = {column.position: column.indicator_position for column in schema.columns}
    indicator_positions = set(indicators.values())
    marginals = {}
    scores = np.zeros(values.shape)
    for position in range(width):
        if position not in indicator_positions:
            keys = values[:, position]
            if (indicator_position := indicators.get(position)) is not None:
                keys = np.where(values[:, indicator_position] == 0, keys, np.inf)
            marginals[position] = _build_marginal(
                keys, frequencies, bin_count, columns.get(position), can_split=width <= affordable_count
            )
            scores[:, position] = _compute_normal_scores(keys, frequencies)
    ranks = _draw_correlated_ranks(scores * np.sqrt(frequencies)[:, None], bin_count)
    ranks = ranks[_order_by_herding(ranks)]
    edges = _split_strata(marginals, ranks, affordable_count)
    offsets, strata = np.modf((edges[1:] + edges[:-1]) / 2)
    ranks = ranks[strata.astype(int)] + offsets[:, None]
    rows = np.zeros(ranks.shape)
    for position, marginal in marginals.items():
        rows[:, position] = marginal.compute_values(ranks[:, position])
        if (indicator_position := indicators.get(position)) is not None:
            is_missing = np.isinf(rows[:, position])
            rows[is_missing, position] = columns[position].fill_value
            rows[:, indicator_position] = is_missing
    return Background(rows.reshape(-1, *X.shape[1:]), np.diff(edges))


def _build_marginal(
    keys: Array, weights: Array, bin_count: int, column: Column | None, *, can_split: bool
) -> _Marginal:
    """Return the distribution of `keys`, in which a missing number is infinite.

    Labels keep their exact frequencies. So do the values of a binary column if `can_split`, which means that the
    background can afford another row for each column.
    """
    distinct_keys, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    masses = np.bincount(codes, weights) * (bin_count / weights.sum())
    is_finite = np.isfinite(distinct_keys)
    is_binary = can_split and is_finite.sum() <= 2 and (counts[is_finite] >= _MIN_BIN_SIZE).all()
    if is_binary or (column and column.levels) or not is_finite.any():
        return _Marginal(np.cumsum(masses), distinct_keys)
    present_mass = round(masses[is_finite].sum(), 9)
    full_bin_count = int(present_mass)
    is_present = is_finite[codes]
    present = keys[is_present], weights[is_present]
    is_date = column is not None and column.kind is ColumnKind.DATE
    bin_values = _summarize_bins(*present, full_bin_count, is_date=is_date) if full_bin_count else np.empty(0)
    # The bin that the numbers share with missing values gets their overall mean, which leaves that mean unchanged.
    edges = np.append(np.arange(1, full_bin_count + 1), [present_mass, bin_count])
    return _Marginal(edges, np.append(bin_values, [np.average(present[0], weights=present[1]), np.inf]))


def _split_strata(marginals: dict[int, _Marginal], ranks: Array, max_split_count: int) -> Array:
    """Return the cumulative weights, from zero, of rows that divide each stratum wherever a column's value changes.

    So a label that is rarer than one bin keeps its frequency. Columns with the fewest edges have priority.
    """
    edges = np.arange(len(ranks) + 1.0)
    for position, marginal in sorted(marginals.items(), key=lambda item: len(item[1].inner_edges)):
        offsets, bins = np.modf(marginal.inner_edges)
        if len(edges) + len(bins) > len(ranks) + 1 + max_split_count:
            break
        if len(bins):
            edges = np.union1d(edges, (ranks[:, position].argsort()[bins.astype(int)] + offsets).round(9))
    return edges


def _compute_bin_means(values: Array, weights: Array, bin_count: int) -> Array:
    """Return the ascending means of `bin_count` quantile bins of equal weight."""
    order = np.argsort(values)
    sorted_values = values[order]
    row_edges = np.append(0, np.cumsum(weights[order])) * (bin_count / weights.sum())
    # Each segment between consecutive edges belongs to one row and one bin.
    edges = np.union1d(row_edges[:-1].round(9), np.arange(bin_count + 1))
    midpoints = (edges[1:] + edges[:-1]) / 2
    segment_values = sorted_values[np.minimum(np.searchsorted(row_edges, midpoints) - 1, len(values) - 1)]
    starts = np.searchsorted(edges, np.arange(bin_count))
    means = np.add.reduceat(segment_values * np.diff(edges), starts)
    # Rounding must not move the mean of equal values, which a formula may compare with a constant.
    return np.clip(means, segment_values[starts], np.maximum.reduceat(segment_values, starts))


def _summarize_bins(values: Array, weights: Array, bin_count: int, *, is_date: bool) -> Array:
    """Return the mean of each quantile bin or, for dates or an index on a regular grid, a grid point in it.

    Equally spaced means would alias a cycle: bins of seven days all give the same weekday. So the position within each
    bin follows a low-discrepancy sequence. Dates may have gaps, and an isolated one is never selected, because it could
    identify a row.
    """
    means = _compute_bin_means(values, weights, bin_count)
    distinct_values = np.unique(values)
    steps = np.diff(distinct_values)
    is_grid_step = steps <= _MAX_STEP_RATIO * steps.min(initial=np.inf)
    is_regular = 2 * is_grid_step.sum() > len(steps) if is_date else len(steps) >= bin_count and is_grid_step.all()
    if not is_regular or bin_count < _MIN_GRID_BIN_COUNT:
        return means
    indexes = np.arange(bin_count)
    probabilities = (indexes + (0.5 + indexes * scipy.constants.golden) % 1) / bin_count
    quantiles = np.quantile(values, probabilities, weights=weights, method="inverted_cdf")
    grid_points = distinct_values[np.append(is_grid_step, False) | np.append(False, is_grid_step)]
    return np.where(np.isin(quantiles, grid_points), quantiles, means)


def _compute_normal_scores(values: Array, weights: Array) -> Array:
    """Return the centred normal quantiles of the mid-ranks of `values`."""
    codes = np.unique(values, return_inverse=True)[1]
    masses = np.bincount(codes, weights) / weights.sum()
    scores = ndtri(np.clip(np.cumsum(masses) - masses / 2, 1e-9, 1 - 1e-9))
    return np.asarray((scores - masses @ scores)[codes])


def _draw_correlated_ranks(scores: Array, row_count: int) -> Array:
    """Return each column's ranks in `row_count` normal draws whose covariance is proportional to `scoresᵀ scores`."""
    rng = np.random.default_rng(0)
    width = scores.shape[1]
    if width < row_count:  # orthonormal draws have no sampling error in their correlations
        eigenvalues, eigenvectors = np.linalg.eigh(scores.T @ scores)
        root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T
        noise = rng.standard_normal((row_count, width))
        draws = np.linalg.qr(noise - noise.mean(axis=0))[0] @ root
    else:
        draws = rng.standard_normal((row_count, len(scores))) @ scores
    return np.asarray(draws.argsort(axis=0).argsort(axis=0))


def _order_by_herding(points: Array) -> list[int]:
    """Return an order in which each point brings its prefix closest to all `points` in energy distance."""
    distances = scipy.spatial.distance.cdist(points, points)
    mean_distances = distances.mean(axis=1)
    costs = mean_distances.copy()
    order = []
    for _ in points:
        order.append(int(costs.argmin()))
        costs += mean_distances - distances[order[-1]]
        costs[order[-1]] = np.inf
    return order
