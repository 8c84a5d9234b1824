"""Gradient boosting of symmetric (oblivious) trees, in which all nodes of a level share one split."""

import math

from phifit.engine.native.abi import COLUMN_FRACTION, LEARNING_RATE, MAX_BINS, RIDGE, ROW_FRACTION
from phifit.engine.native.kernels.compiler import (
    BytePointer,
    Float64Pointer,
    FloatPointer,
    Int64Pointer,
    Kernel,
    inline,
    inline_with_reassociation,
)
from phifit.engine.native.kernels.control import run_tape
from phifit.engine.native.kernels.memory import make_loaders, offset_pointer, store
from phifit.engine.native.kernels.random import draw_uniform

_POOLING_SWEEP_COUNT = 8  # more sweeps come closer to the isotonic regression of a tree's leaves, and take longer
_load_pair = make_loaders(2)[0]


@inline_with_reassociation
def _compute_split_gain(left: FloatPointer, totals: FloatPointer, leaf_count: int, ridge: float) -> float:
    """Return the gain of splitting every leaf. `left` and `totals` hold a (gradient sum, weight sum) pair per leaf."""
    gain = ridge - ridge
    for leaf in range(leaf_count):
        gradient = left[2 * leaf]
        weight = left[2 * leaf + 1]
        right_gradient = totals[2 * leaf] - gradient
        right_weight = totals[2 * leaf + 1] - weight
        gain += gradient * gradient / (weight + ridge) + right_gradient * right_gradient / (right_weight + ridge)
    return gain


@inline_with_reassociation
def _compute_monotone_gain(
    left: FloatPointer, totals: FloatPointer, leaf_count: int, ridge: float, direction: int
) -> float:
    """Return the gain of splitting only the leaves whose children would be ordered in `direction`."""
    gain = ridge - ridge
    for leaf in range(leaf_count):
        gradient = left[2 * leaf]
        right_gradient = totals[2 * leaf] - gradient
        step = gradient / (left[2 * leaf + 1] + ridge)
        right_step = right_gradient / (totals[2 * leaf + 1] - left[2 * leaf + 1] + ridge)
        pooled_gain = totals[2 * leaf] * totals[2 * leaf] / (totals[2 * leaf + 1] + ridge + ridge)
        is_ordered = (step > right_step) == (direction > 0)
        gain += gradient * step + right_gradient * right_step if is_ordered else pooled_gain
    return gain


@inline
def _order_leaves(
    values: Float64Pointer, weights: Float64Pointer, splits: Int64Pointer, directions: Int64Pointer, depth: int,
    output_count: int,
) -> None:  # fmt: skip
    """Make a tree monotone by pooling adjacent violators. The last sweep takes maxima, to remove all violations."""
    for sweep in range(_POOLING_SWEEP_COUNT + 1):
        for level in range(depth):
            direction = directions[splits[2 * level]]
            for leaf in range(1 << depth if direction else 0):
                if (leaf >> level & 1) == (direction > 0):  # the bit is set below the threshold
                    for k in range(output_count):
                        low = leaf * output_count + k
                        high = (leaf ^ (1 << level)) * output_count + k
                        if values[low] > values[high]:
                            if sweep < _POOLING_SWEEP_COUNT:
                                fraction = weights[high] / (weights[low] + weights[high])
                                values[low] += fraction * (values[high] - values[low])
                            values[high] = values[low]


@inline
def _add_pair(histogram: FloatPointer, cell: int, gradient_pairs: FloatPointer, index: int) -> None:
    store(histogram, 2 * cell, _load_pair(histogram, 2 * cell) + _load_pair(gradient_pairs, 2 * index))


@inline
def _fill_histogram(
    histogram: FloatPointer, column: BytePointer, bin_count: int, sample: Int64Pointer, sample_size: int,
    gradient_pairs: FloatPointer, leaf_indices: BytePointer, level: int,
) -> None:  # fmt: skip
    """Sum the sampled rows' `gradient_pairs` into `histogram`, which is `(bins, leaves, 2)`."""
    for i in range(2 * bin_count << level):
        histogram[i] = 0.0
    # Four cells are located before any is updated, so that those loads do not wait for the stores' addresses.
    for i in range(0, sample_size - 3, 4):
        first = (column[sample[i]] << level) + leaf_indices[sample[i]]
        second = (column[sample[i + 1]] << level) + leaf_indices[sample[i + 1]]
        third = (column[sample[i + 2]] << level) + leaf_indices[sample[i + 2]]
        fourth = (column[sample[i + 3]] << level) + leaf_indices[sample[i + 3]]
        _add_pair(histogram, first, gradient_pairs, i)
        _add_pair(histogram, second, gradient_pairs, i + 1)
        _add_pair(histogram, third, gradient_pairs, i + 2)
        _add_pair(histogram, fourth, gradient_pairs, i + 3)
    for i in range(sample_size - sample_size % 4, sample_size):
        _add_pair(histogram, (column[sample[i]] << level) + leaf_indices[sample[i]], gradient_pairs, i)


@inline_with_reassociation
def _compute_null_gain(gradient_pairs: FloatPointer, sample_size: int) -> float:
    """Return the mean squared gradient, which is the expected gain of a random split of one leaf."""
    total = 0.0
    for i in range(sample_size):
        total += gradient_pairs[2 * i] * gradient_pairs[2 * i]
    return total / max(1, sample_size)


@inline
def _find_best_split(
    histogram: FloatPointer, signed_bin_count: int, leaf_count: int, ridge: float, direction: int
) -> tuple[float, int]:
    """Return the gain and the bin of the best split of a column's `histogram`, which is overwritten."""
    stride = 2 * leaf_count
    bin_count = abs(signed_bin_count)
    totals = offset_pointer(histogram, MAX_BINS * stride)
    for i in range(stride):
        totals[i] = 0.0
    for bin_index in range(bin_count):
        left = offset_pointer(histogram, bin_index * stride)
        for i in range(stride):
            totals[i] += left[i]
        for i in range(stride if signed_bin_count > 0 else 0):
            left[i] = totals[i]
    best_gain = -1.0
    best_bin = 0
    for bin_index in range(max(1, bin_count - 1)):
        left = offset_pointer(histogram, bin_index * stride)
        if direction:
            gain = _compute_monotone_gain(left, totals, leaf_count, ridge, direction)
        else:
            gain = _compute_split_gain(left, totals, leaf_count, ridge)
        if gain > best_gain:
            best_gain = gain
            best_bin = bin_index
    return best_gain, best_bin


def sample_rows(dtype: str) -> Kernel:
    def kernel(
        sample: Int64Pointer, gradient_pairs: FloatPointer, gradients: Float64Pointer, weights: Float64Pointer,
        train_count: int, output_count: int, hyperparameters: FloatPointer, rng_state: Int64Pointer,
    ) -> None:  # fmt: skip
        """Subsample the rows into `sample`: its size, then the row indices.

        `gradient_pairs` receives each row's gradient, projected on random signs of the outputs, and its weight.
        """
        rng_state[0] += train_count + output_count
        counter = rng_state[0]
        fraction = hyperparameters[ROW_FRACTION]
        rows = offset_pointer(sample, 1)
        sample_size = 0
        for row in range(train_count):
            rows[sample_size] = row
            sample_size += draw_uniform(counter - output_count - row) < fraction
        for k in range(output_count):
            sign = 1.0 if output_count == 1 or draw_uniform(counter - k) < 0.5 else -1.0
            for i in range(sample_size):
                gradient = sign * gradients[rows[i] * output_count + k]
                gradient_pairs[2 * i] = gradient + gradient_pairs[2 * i] if k else gradient
                gradient_pairs[2 * i + 1] = weights[rows[i]]
        sample[0] = sample_size

    return kernel


def grow_tree(dtype: str) -> Kernel:
    def kernel(
        splits: Int64Pointer, leaf_indices: BytePointer, bins: BytePointer, row_count: int, column_count: int,
        bin_counts: Int64Pointer, sample: Int64Pointer, gradient_pairs: FloatPointer, depth: int,
        histogram: FloatPointer, hyperparameters: FloatPointer, rng_state: Int64Pointer, tree_index: Int64Pointer,
        directions: Int64Pointer,
    ) -> None:  # fmt: skip
        """Select one split per level. `bins` is `(columns, rows)`; `bin_counts` is negative for categorical columns.

        Each level searches a random subset of the columns, and adds noise on the scale of a null split's gain.
        """
        sample_size = sample[0]
        sampled_rows = offset_pointer(sample, 1)
        null_gain = _compute_null_gain(gradient_pairs, sample_size)
        for row in range(row_count):
            leaf_indices[row] = 0
        for level in range(depth):
            rng_state[0] += 2 * column_count + 1
            best_gain = -math.inf
            best_column = 0
            best_bin = 0
            forced_column = int(draw_uniform(rng_state[0]) * column_count)
            for j in range(column_count):
                if j == forced_column or draw_uniform(rng_state[0] - 1 - 2 * j) < hyperparameters[COLUMN_FRACTION]:
                    column = offset_pointer(bins, j * row_count)
                    _fill_histogram(
                        histogram, column, abs(bin_counts[j]), sampled_rows, sample_size, gradient_pairs, leaf_indices,
                        level,
                    )  # fmt: skip
                    gain, bin_index = _find_best_split(
                        histogram, bin_counts[j], 1 << level, hyperparameters[RIDGE], directions[j]
                    )
                    gain += null_gain * math.sqrt(12 << level) * draw_uniform(rng_state[0] - 2 - 2 * j)
                    if gain > best_gain:
                        best_gain = gain
                        best_column = j
                        best_bin = bin_index
            offset = 2 * (tree_index[0] * depth + level)
            splits[offset] = best_column
            splits[offset + 1] = best_bin
            column = offset_pointer(bins, best_column * row_count)
            low = 0 if bin_counts[best_column] > 0 else best_bin
            for row in range(row_count):
                leaf_indices[row] += ((low <= column[row]) & (column[row] <= best_bin)) << level

    return kernel


def fit_leaves(dtype: str) -> Kernel:
    def kernel(
        leaves: Float64Pointer, predictions: Float64Pointer, leaf_indices: BytePointer, gradients: Float64Pointer,
        hessians: Float64Pointer, row_count: int, train_count: int, output_count: int, size: int,
        hessian_sums: Float64Pointer, hyperparameters: FloatPointer, tree_index: Int64Pointer,
        splits: Int64Pointer, directions: Int64Pointer, depth: int,
    ) -> None:  # fmt: skip
        """Set each leaf to its shrunken Newton step, monotone in `directions`, and add the values to `predictions`."""
        values = offset_pointer(leaves, tree_index[0] * size)
        hessian_total = 0.0
        for i in range(size):
            hessian_sums[i] = 0.0
        for k in range(output_count):  # as the inner loop, its vectorized prologue would run for each row
            for row in range(train_count):
                index = leaf_indices[row] * output_count + k
                values[index] += gradients[row * output_count + k]
                hessian_sums[index] += hessians[row * output_count + k]
        for i in range(size):
            hessian_total += hessian_sums[i]
        ridge = hyperparameters[RIDGE] * max(hessian_total / (train_count * output_count), 0.75)
        for i in range(size):
            hessian_sums[i] += ridge
            values[i] = min(1.0, max(-1.0, -hyperparameters[LEARNING_RATE] * values[i] / hessian_sums[i]))
        tree_splits = offset_pointer(splits, 2 * tree_index[0] * depth)
        _order_leaves(values, hessian_sums, tree_splits, directions, depth, output_count)
        for k in range(output_count):
            for row in range(row_count):
                predictions[row * output_count + k] += values[leaf_indices[row] * output_count + k]

    return kernel


def run_boosting() -> Kernel:
    def kernel(
        first: int,
        last: int,
        tree_index: Int64Pointer,
        tree_tape: Int64Pointer,
        gradient_tape: Int64Pointer,
        current_losses: Float64Pointer,
        losses: Float64Pointer,
    ) -> None:
        """After each tree, recompute the derivatives and record the two `current_losses` computed with them."""
        for index in range(first, last):
            tree_index[0] = index
            run_tape(tree_tape)
            run_tape(gradient_tape)
            losses[2 * index] = current_losses[0]
            losses[2 * index + 1] = current_losses[1]

    return kernel
