"""The Gram matrix `XᵀX` of wide rows, computed in blocks so that symmetry saves at least half of the work."""

from collections.abc import Callable, Iterator
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np

from phifit.engine.device.runtime import DeviceArray
from phifit.engine.device.uploads import round_up_to_power_of_two
from phifit.graph.layout import CONCATENATE
from phifit.graph.node import Node
from phifit.graph.products import match_outer_product

_BLOCK_SIZE = 512
_MAX_ASPECT_RATIO = 4  # above it, the longer factor's column pairs exceed a tile's memory budget
_FULL_OCCUPANCY_SIZE = 1 << 21  # result entries that occupy all multiprocessors of a large GPU


def compute_lower_gram(x: Node, evaluate_masked: Callable[[Node], DeviceArray]) -> DeviceArray:
    """Return the lower triangle of `xᵀx`. `evaluate_masked` returns a node's value with zeros in the padding rows."""
    if x.size <= _BLOCK_SIZE:
        return _multiply_transposed(rows := evaluate_masked(x), rows)
    # The barrier materializes each block once. Otherwise XLA copies it out of the full X for each use.
    blocks, diagonal_blocks = zip(*_iter_column_blocks(x, evaluate_masked), strict=True)
    blocks = jax.lax.optimization_barrier(blocks)  # type: ignore[no-untyped-call, unused-ignore]
    block_rows = []
    for i, (block, diagonal_block) in enumerate(zip(blocks, diagonal_blocks, strict=True)):
        off_diagonal = [_multiply_transposed(block, previous_block) for previous_block in blocks[:i]]
        block_rows.append(
            jnp.hstack(
                [*off_diagonal, _multiply_transposed(block, block) if diagonal_block is None else diagonal_block]
            )
        )
    return jnp.vstack([jnp.pad(block_row, [(0, 0), (0, x.size - block_row.shape[1])]) for block_row in block_rows])


def _iter_column_blocks(
    x: Node, evaluate_masked: Callable[[Node], DeviceArray]
) -> Iterator[tuple[DeviceArray, DeviceArray | None]]:
    """Yield blocks of adjacent columns, each with its Gram matrix if its structure makes that cheap, or else None."""

    def evaluate_flat(node: Node) -> DeviceArray:
        return evaluate_masked(node).reshape(-1, node.size)

    for is_wide_layer, parts in groupby(x.inputs if x.op is CONCATENATE else [x], _is_wide_layer):
        if is_wide_layer:
            for part in parts:
                yield (
                    evaluate_flat(part),
                    _compute_outer_product_gram(*map(evaluate_flat, match_outer_product(part) or ())),
                )
        else:
            columns = jnp.hstack([evaluate_flat(part) for part in parts])
            yield from (
                (columns[:, start : start + _BLOCK_SIZE], None) for start in range(0, columns.shape[1], _BLOCK_SIZE)
            )


def _is_wide_layer(part: Node) -> bool:
    """Return whether `part` is a large outer product of two vectors, like a dense layer's per-row weight gradient."""
    factors = match_outer_product(part)
    if not factors or factors[0].shape[0] > 1:
        return False
    return _BLOCK_SIZE <= part.size <= _MAX_ASPECT_RATIO * min(part.shape) ** 2


def _compute_outer_product_gram(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """Return the sums of `a[i] a[k] b[j] b[l]` at (ij, kl). By symmetry only a quarter of them are computed."""
    a_pairs, ik = _multiply_column_pairs(a)
    b_pairs, jl = _multiply_column_pairs(b)
    return _multiply_transposed(a_pairs, b_pairs)[ik][:, :, jl].swapaxes(1, 2).reshape(len(ik) * len(jl), -1)


def _multiply_column_pairs(x: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return the product of each unordered pair of columns of `x`, and the matrix of each pair's index."""
    first, second = np.tril_indices(x.shape[1])
    pair_indices = np.zeros((x.shape[1],) * 2, np.int32)
    pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
    return x[:, first] * x[:, second], pair_indices


def _multiply_transposed(a: DeviceArray, b: DeviceArray) -> DeviceArray:
    """Return `aᵀb`. Groups of rows are multiplied in parallel (split-K), as a small result underuses the GPU."""
    a, b = (x.reshape(len(x), -1) for x in (a, b))
    group_count = round_up_to_power_of_two(
        max(1, min(_FULL_OCCUPANCY_SIZE // (a.shape[1] * b.shape[1]), len(a) // 512))
    )
    return jnp.einsum("gni,gnj->gij", *(x.reshape(group_count, -1, x.shape[1]) for x in (a, b))).sum(axis=0)
