"""The driver of the kernel that runs a bank of Kalman filters over many series."""

from typing import NamedTuple

import numpy as np

from phifit.engine.native.abi import FILTER_LANES
from phifit.engine.native.tape import allocate_aligned, get_address
from phifit.engine.native.workspace import get_kernel_function
from phifit.graph.node import Array


class FilterResult(NamedTuple):
    """The last axis of each array is the bank's members.

    `means` and `covariances` describe each series' final state. `variances` has each row's one-step variance, and
    `losses` its squared error divided by that variance, bounded for an anomaly. `forecasts` are the dot products
    of each row's filtered state and its `projections`.
    """

    means: Array
    covariances: Array
    losses: Array
    variances: Array
    forecasts: Array


def run_filter_bank(
    offsets: Array,
    scales: Array,
    z: Array,
    features: Array,
    transitions: Array,
    projections: Array,
    members: Array,
    level_index: int,
) -> FilterResult:
    """Filter the series `z[offsets[i]:offsets[i + 1]]` under each member's variances.

    Parameters
    ----------
    scales : array of shape (series,)
        The typical value of a row's loss. A far larger loss is an outlier or a shift of the state `level_index`.
    features : array of shape (rows, states)
        The observation vectors.
    transitions : array of shape (rows, 2, states)
        Since the previous row, each state's decay factor and the variance that a unit process adds.
    projections : array of shape (rows, states)
        The vectors that map a row's state to a forecast of some later row.
    members : array of shape (2 * states + 1, members)
        The states' prior variances, their process variances, and the noise variance. The members fill whole vectors.
    """
    row_count, size = features.shape
    series_count = len(offsets) - 1
    member_count = members.shape[1]
    shapes = ((series_count, size), (series_count, size, size), (row_count,), (row_count,), (row_count,))
    result = FilterResult(*(np.empty((*shape, member_count)) for shape in shapes))
    arrays = [
        np.ascontiguousarray(offsets, np.int64),
        *(np.ascontiguousarray(array, float) for array in (scales, z, features, transitions, projections, members)),
        *result,
        allocate_aligned(size * (size + 2) * FILTER_LANES, float),
    ]
    kernel = get_kernel_function(4 + len(arrays), "filter_bank.filter_series")
    kernel(series_count, size, member_count, level_index, *map(get_address, arrays))
    return result
