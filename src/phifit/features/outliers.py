"""Compresses the far outliers of a network's inputs, which would otherwise standardize all other rows to one value."""

import numpy as np

from phifit.data.statistics import compute_mean_and_std
from phifit.features.context import BuildContext
from phifit.features.encoding import split_numeric_columns
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor, concatenate_columns
from phifit.graph.elementwise import log1p, maximum, minimum
from phifit.graph.node import Array, constant

_PROBE_ROW_COUNT = 64
_MIN_GAP_RATIO = 10.0  # between consecutive distances from the median; a heavy tail has no such gap
_MIN_INFLATION = 3.0  # of the standard deviation by outliers; a network compensates for less by larger weights
_MARGIN = 2.0  # standard deviations beyond the other rows' range, within which values are unchanged
_NO_LIMIT = 1e30  # a finite substitute for infinity


def find_compression(x: ScaledTensor, context: BuildContext) -> Array | None:
    """Return the center, scale and standardized lower and upper limit of each numeric column, if any has outliers."""
    numeric_part = split_numeric_columns(x, context)[0]
    if numeric_part is None or (transform := numeric_part.transform) is None:
        return None
    values, weights = context.sample_values(numeric_part.raw)
    probe = values[:: 1 + len(values) // _PROBE_ROW_COUNT]
    lower, median, upper = np.quantile(probe, [0.25, 0.5, 0.75], axis=0)
    compression = np.stack(np.broadcast_arrays(transform.shift, transform.scale, -_NO_LIMIT, _NO_LIMIT))
    for index in np.flatnonzero((upper > lower) & (upper - lower < 2 * transform.scale / _MIN_INFLATION)):
        column = values[:, [index]]
        distances = np.abs(column[:, 0] - median[index])
        ordered = np.sort(np.maximum(distances, upper[index] - lower[index]))
        is_inlier = distances <= ordered[np.append(ordered[1:] > _MIN_GAP_RATIO * ordered[:-1], True).argmax()]
        (center,), (std,) = compute_mean_and_std(column[is_inlier], weights[is_inlier])
        if 0 < std < transform.scale[index] / _MIN_INFLATION:
            inliers = (column[is_inlier] - center) / std
            compression[:, index] = center, std, inliers.min() - _MARGIN, inliers.max() + _MARGIN
    return compression if (compression[3] < _NO_LIMIT).any() else None


def compress_outliers(x: ScaledTensor, context: BuildContext, compression: Array) -> ScaledTensor:
    """Return the encoded columns, with each number's excess over its limits replaced by `log(1 + excess)`."""
    numeric_part, encoded_parts = split_numeric_columns(x, context)
    assert numeric_part
    center, scale, lower, upper = compression
    z = context.restandardize(numeric_part, AffineTransform(center, scale))
    clipped = minimum(maximum(z, constant(lower)), constant(upper))
    compressed = clipped + log1p(maximum(z - upper, 0)) - log1p(maximum(-z + lower, 0))
    return concatenate_columns([ScaledTensor.from_scaled(compressed, constant(center), scale), *encoded_parts])
