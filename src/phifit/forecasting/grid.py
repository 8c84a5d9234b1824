"""Binning of irregular times into a regular grid of cells, which the discrete cosine transform (DCT) requires."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft

from phifit.graph.node import Array

MAX_CELLS = 40_000
_MAX_CELLS_PER_OCCUPIED = 4
_MAX_MODELLED_GAP = 12  # cells; longer gaps are too rare to spread noise evenly over the frequencies


@dataclass(frozen=True)
class RegularGrid:
    """`size` cells of `width` steps each, which hold the rows from `first_row` on.

    `occupied` lists the nonempty cells, `row_counts` their row counts, and `row_cells` each row's index among them.
    """

    size: int
    width: int
    first_row: int
    row_cells: Array
    occupied: Array
    row_counts: Array

    @staticmethod
    def from_times(times: Array, width: int = 1, min_span: float = 0.0, min_gap: float = 0.0) -> RegularGrid:
        """Bin sorted `times`, shortening very long gaps, but not to less than `min_gap` steps.

        A long history keeps its end, at least `min_span` steps.
        """
        gaps = np.diff(np.floor((times + 0.5) / width)).astype(int)
        max_gap = gaps.max(initial=1)
        while np.minimum(gaps, max_gap).sum() > _MAX_CELLS_PER_OCCUPIED * np.count_nonzero(gaps):
            max_gap //= 2
        if min_span / width <= 2 * MAX_CELLS:  # otherwise the empty cells could exhaust the memory
            max_gap = max(max_gap, int(min_gap / width))
        cells = np.cumsum(np.concatenate([[0], np.minimum(gaps, max_gap)]))
        first_row = int(np.searchsorted(cells, cells[-1] - max(MAX_CELLS, min_span / width), "right"))
        cells = cells[first_row:] - cells[first_row]
        occupied, row_cells, row_counts = np.unique(cells, return_inverse=True, return_counts=True)
        size = int(occupied[-1]) + 1
        padding = fft.next_fast_len(size) - size if size > 500 else 0
        return RegularGrid(size + padding, width, first_row, row_cells, occupied + padding, row_counts)

    def drop_empty_cells(self) -> RegularGrid:
        return replace(self, size=len(self.occupied), occupied=np.arange(len(self.occupied)))

    @property
    def lags(self) -> Array:
        return self.width * np.arange(self.size)

    @property
    def occupied_span(self) -> float:
        """The steps from the first occupied cell to the end of the last."""
        return float((np.ptp(self.occupied) + 1) * self.width)

    def compute_means(self, values: Array) -> Array:
        """Return the mean of the rows in each occupied cell."""
        values = values[self.first_row :]
        if len(values) == len(self.row_counts):
            return values
        return compute_group_means(values, self.row_counts)

    def interpolate_gaps(self, values: Array) -> Array:
        """Expand the occupied cells' `values` to all cells by linear interpolation."""
        if len(values) == self.size:
            return values
        positions = np.interp(np.arange(self.size), self.occupied, np.arange(len(values)))
        previous = positions.astype(int)
        result = values[previous]
        empty = np.flatnonzero(positions > previous)
        result[empty] += ((values[previous[empty] + 1] - result[empty]).T * (positions - previous)[empty]).T
        return np.asarray(result)

    def adjust_spectra_for_gaps(self, spectra: Array) -> Array:
        """Return the expected power after `interpolate_gaps`, which moves white noise to lower frequencies."""
        if len(self.occupied) == self.size:
            return spectra
        gaps = np.diff(self.occupied, prepend=self.occupied[0] - 1, append=self.size)
        pairs, counts = np.unique(np.minimum([gaps[:-1], gaps[1:]], _MAX_MODELLED_GAP), axis=1, return_counts=True)
        # A cell's noise becomes a hat function, whose transform is that of its second differences over a squared sine.
        angles = np.pi * np.geomspace(1, self.size, 200) / self.size
        left, right = pairs[:, :, None]
        differences = np.expm1(1j * angles * left) / left + np.expm1(-1j * angles * right) / right
        noise_gain = counts @ np.abs(differences) ** 2 / (2 * np.sin(angles / 2)) ** 4 / self.size
        noise_gain = np.interp(np.pi * np.arange(1, self.size) / self.size, angles, noise_gain)
        noise_floor = spectra.min(axis=1, keepdims=True)
        return np.asarray(noise_floor * noise_gain + (spectra - noise_floor) * np.minimum(noise_gain, 1))

    def compute_dct(self, values: Array) -> Array:
        """Return the DCT of the occupied cells' `values`, without the constant term, which the level absorbs."""
        return np.asarray(fft.dct(self.interpolate_gaps(values), axis=0, norm="ortho")[1:])

    def invert_dct(self, coefficients: Array) -> Array:
        """Return the values in all cells, occupied or not."""
        return np.asarray(fft.idct(np.concatenate([[0.0], coefficients]), norm="ortho"))


def compute_group_means(values: Array, row_counts: Array) -> Array:
    """Return the means of consecutive groups of `row_counts` rows."""
    return np.asarray((np.add.reduceat(values, np.cumsum(row_counts) - row_counts).T / row_counts).T)
