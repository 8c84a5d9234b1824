"""The penalty matrices of splines, as sparse entries over one spline's weights.

The weights omit the first B-spline coefficient, which is zero.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from phifit.features.priors import PriorRuns, SplinePrior, TensorPrior, has_spline, list_tensor_blocks
from phifit.graph.node import Array

type SparseEntries = tuple[Array, Array, Array]  # row indexes, column indexes and values

# A larger ratio between adjacent knot intervals is a gap or a cluster, such as a sentinel, and not skew.
_MAX_SMOOTH_RATIO = 10.0
_MAX_SKEW_KNOTS = 20  # the spacing of more knots would show sampling noise as well as skew
_MAX_TAIL_SPACING_RATIO = 2.0  # to the median interval; a lower one also flattens true oscillations in a sparse tail


def build_curvature_matrix(prior: SplinePrior) -> SparseEntries:
    """Return the weighted integral of the squared second derivative. Its null space is the straight line."""
    knots = prior.knots / np.median(np.diff(prior.knots))
    padded = np.pad(knots, 3, "edge")
    slope_factors = 3 / (padded[4:-1] - padded[1:-4])
    # The second derivative at each knot, from two consecutive increments or three consecutive coefficients.
    stencils = 2 * np.c_[-slope_factors[:-1], slope_factors[1:]] / (padded[4:-2] - padded[2:-4])[:, None]
    if not prior.monotone:
        stencils = -np.diff(stencils, axis=1, prepend=0, append=0)

    # It is linear within an interval, so its mean and its change there give the exact integral.
    left = np.pad(stencils[:-1], [(0, 0), (0, 1)])
    right = np.pad(stencils[1:], [(0, 0), (1, 0)])
    roots = np.stack([(left + right) / 2, (right - left) / np.sqrt(12)])
    blocks = np.einsum("i,kia,kib->iab", np.diff(knots) * _compute_interval_weights(knots), roots, roots)

    index = np.arange(len(blocks))[:, None] + np.arange(blocks.shape[1]) - (not prior.monotone)
    rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None, :])
    is_weight = (rows >= 0) & (columns >= 0)
    matrix = sparse.coo_array((blocks[is_weight], (rows[is_weight], columns[is_weight])))
    matrix.sum_duplicates()
    # The scale sets only the meaning of a strength: at 1, the most penalized weight gets a unit ridge.
    return matrix.row, matrix.col, matrix.data / matrix.data.max()


def _compute_interval_weights(knots: Array) -> Array:
    """Return a weight for each knot interval: equal for even knots, and growing with the spacing for skewed ones.

    An effect of a heavily skewed column, such as its logarithm, has most curvature where the rows are dense, and one
    strength would not suit both ends. The exponent 0 is the plain integral, and 3 measures distance in knots.
    Its dependence on the skew was tuned on smooth functions of normal, exponential and log-normal columns.
    Fine detail needs many knots and a weak penalty, under which the spline would overshoot between the few rows of a
    tail. So with many knots, an interval's prior variance stops growing with its width at `_MAX_TAIL_SPACING_RATIO`.
    """
    edges = np.linspace(0, len(knots) - 1, min(len(knots), _MAX_SKEW_KNOTS)).round().astype(int)
    steps = np.diff(np.log(np.diff(knots[edges]) / np.diff(edges)))
    log_spacing = np.r_[0, np.cumsum(steps * np.exp(-((steps / np.log(_MAX_SMOOTH_RATIO)) ** 4)))]
    exponent = np.clip((np.ptp(log_spacing) - 1) / 2, 0, 3)
    log_spacing = np.interp(np.arange(len(knots) - 1) + 0.5, (edges[1:] + edges[:-1]) / 2, log_spacing)
    log_spacing -= np.median(log_spacing)
    log_weights = exponent * log_spacing
    if len(knots) > _MAX_SKEW_KNOTS:
        log_weights = np.maximum(log_weights, 3 * (log_spacing - np.log(_MAX_TAIL_SPACING_RATIO)))
    return np.asarray(np.exp(log_weights - log_weights.max()))


def build_slope_matrix(prior: SplinePrior) -> SparseEntries:
    """Return the squared increase over the middle half of the coefficients, which penalizes the straight line."""
    count = len(prior.knots) + 1
    first = (count + 1) // 4
    last = count - first
    if prior.monotone:
        index = np.arange(first, last)
        signs = np.ones(len(index))
    else:
        index = np.array([first, last]) - 1
        signs = np.array([-1.0, 1.0])
    return index.repeat(len(index)), np.tile(index, len(index)), np.outer(signs, signs).ravel()


def build_difference_matrix(count: int, *, is_monotone: bool) -> SparseEntries:
    """Return squared second differences, plus a small multiple of the first, so that a slope is also shrunk.

    Monotone weights are first differences already.
    """
    first = sparse.eye_array(count, format="csr")
    if not is_monotone:
        first = first - sparse.eye_array(count, k=-1, format="csr")
    second = first[1:] - first[:-1]
    matrix = (second.T @ second + first.T @ first / count**2).tocoo()
    return matrix.row, matrix.col, matrix.data


class TensorMatrices(NamedTuple):
    """The penalty matrices of a tensor product.

    Attributes
    ----------
    curvatures : list
        The roughness along each factor that has a spline. These matrices overlap.
    spectra : array
        Their eigenvalues, `(len(curvatures), rank)`, in a basis that diagonalizes them all.
    null_space : tuple
        A matrix that penalizes what they do not. Its rank is the weight count minus theirs.
    """

    curvatures: list[SparseEntries]
    spectra: Array
    null_space: SparseEntries


class _FactorMatrices(NamedTuple):
    curvature: sparse.csr_array
    metric: sparse.csr_array  # the sum of the squared B-spline coefficients
    slope: sparse.csr_array  # it penalizes the null space of `curvature`, apart from a constant
    level: sparse.csr_array  # it penalizes that constant, if the factor has one
    eigenvalues: Array  # of `curvature` relative to `metric`


def build_tensor_matrices(prior: TensorPrior) -> TensorMatrices:
    """Return, for each spline factor, its curvature matrix summed over the coefficients of the other factors."""
    factors = [_build_factor_matrices(runs, has_constant=prior.has_margins) for runs in prior.factors]
    grid = np.arange(np.prod([len(factor.eigenvalues) for factor in factors]))
    order = grid
    if prior.has_margins:
        grid = grid.reshape([len(factor.eigenvalues) for factor in factors])
        blocks = list_tensor_blocks(len(factors))
        keys = [tuple(slice(1, None) if axis in block else 0 for axis in range(len(factors))) for block in blocks]
        order = np.concatenate([grid[key].ravel() for key in keys])

    def build_product(matrices: Iterable[sparse.csr_array]) -> sparse.csr_array:
        return sparse.csr_array(reduce(sparse.kron, matrices))[order][:, order]

    axes = [axis for axis, runs in enumerate(prior.factors) if has_spline(runs)]
    curvatures = [
        _list_entries(build_product(f.curvature if i == axis else f.metric for i, f in enumerate(factors)))
        for axis in axes
    ]
    grids = np.meshgrid(*(factor.eigenvalues for factor in factors), indexing="ij")
    spectra = np.array([grids[axis].ravel() for axis in axes])
    # The product of all constants is the intercept, which is not penalized.
    null_space = build_product(f.slope + f.level for f in factors) - build_product(f.level for f in factors)
    return TensorMatrices(curvatures, spectra[:, spectra.any(axis=0)], _list_entries(null_space))


def _list_entries(matrix: sparse.csr_array) -> SparseEntries:
    rows, columns, values = sparse.find(matrix)
    return rows, columns, values


def _build_factor_matrices(runs: PriorRuns, *, has_constant: bool) -> _FactorMatrices:
    """Return one factor's matrices. Columns other than a spline's have no curvature, and get a ridge penalty."""
    curvatures = [sparse.csr_array((int(has_constant),) * 2)]
    slopes = [sparse.csr_array((int(has_constant),) * 2)]
    rank = 0
    for count, prior in runs:
        if isinstance(prior, SplinePrior):
            pairs = build_curvature_matrix(prior), build_slope_matrix(prior)
            curvature, slope = (sparse.csr_array((v, (r, c)), (count, count)) for r, c, v in pairs)
            rank += count - 1
        else:
            curvature = sparse.csr_array((count, count))
            slope = sparse.eye_array(count, format="csr")
        curvatures.append(curvature)
        slopes.append(slope)
    curvature = sparse.block_diag(curvatures, "csr")
    slope = sparse.block_diag(slopes, "csr")
    coefficients = sparse.eye_array(curvature.shape[0], format="lil")
    level = sparse.csr_array((1, curvature.shape[0]))
    if has_constant:  # it adds to each coefficient of the first spline, and is that of the omitted B-spline
        count = runs[0][0] if isinstance(runs[0][1], SplinePrior) else 0
        coefficients[: count + 1, 0] = 1.0
        level = coefficients.tocsr()[[(count + 1) // 2]]
    metric = sparse.csr_array(coefficients.T @ coefficients)
    eigenvalues = np.zeros(metric.shape[0])
    if rank:
        eigenvalues[-rank:] = np.maximum(linalg.eigvalsh(curvature.toarray(), metric.toarray())[-rank:], 1e-300)
    return _FactorMatrices(curvature, metric, slope, level.T @ level, eigenvalues)
