"""Products of one matrix with many patches of a row, as in a convolution.

Offset tables address each entry (indirect convolution), so patches are read and written in place, without im2col.
"""

from phifit.engine.native.abi import BEGIN, COUNT, PATCH_GROUP_SIZE, START
from phifit.engine.native.kernels.compiler import FloatPointer, Int64Pointer, Kernel
from phifit.engine.native.kernels.memory import (
    make_loaders,
    make_register_allocator,
    make_transposer,
    offset_pointer,
    store,
    store_masked,
)
from phifit.engine.native.kernels.simd import full_like
from phifit.engine.native.machine import get_lane_count


def multiply_patches(dtype: str, height: int) -> Kernel:
    lanes = get_lane_count(dtype)
    load, load_broadcast = make_loaders(lanes)
    allocate_registers = make_register_allocator(PATCH_GROUP_SIZE * height)

    def kernel(
        out: FloatPointer, targets: Int64Pointer, cleared_size: int, x: FloatPointer, sources: Int64Pointer,
        matrix: FloatPointer, output_stride: int, input_stride: int, patch_count: int, m: int, depth: int,
        tile_size: int, bias: FloatPointer, has_bias: int,
    ) -> None:  # fmt: skip
        """Process three patches per loaded weight. If `cleared_size` > 0, zero `out` and scatter-add to `targets`."""
        zero = full_like(load(x, 0), 0.0)
        sums = allocate_registers(zero)
        for t in range(0, cleared_size, lanes):
            store(out, t, zero)
        for p in range(0, patch_count, PATCH_GROUP_SIZE):
            first = offset_pointer(sources, p * depth)
            second = offset_pointer(sources, min(p + 1, patch_count - 1) * depth)
            third = offset_pointer(sources, min(p + 2, patch_count - 1) * depth)
            for t in range(0, tile_size, lanes):
                for i in range(0, m, height):
                    top = min(i, m - height)  # the last block overlaps the previous one
                    rows = offset_pointer(x, t)
                    for r in range(height):
                        sums[r] = sums[height + r] = sums[2 * height + r] = (
                            load_broadcast(bias, top + r) if has_bias else zero
                        )
                    for k in range(depth):
                        a = load(rows, first[k])
                        b = load(rows, second[k])
                        c = load(rows, third[k])
                        column = offset_pointer(matrix, top * output_stride + k * input_stride)
                        for r in range(height):
                            weight = load_broadcast(column, r * output_stride)
                            sums[r] = sums[r] + weight * a
                            sums[height + r] = sums[height + r] + weight * b
                            sums[2 * height + r] = sums[2 * height + r] + weight * c
                    for q in range(PATCH_GROUP_SIZE):
                        for r in range(height):
                            if p + q < patch_count and top + r >= i:
                                entry = (p + q) * m + top + r
                                value = sums[q * height + r]
                                if cleared_size:
                                    store(out, targets[entry] + t, load(out, targets[entry] + t) + value)
                                else:
                                    store(out, entry * tile_size + t, value)

    return kernel


def sum_outer_products(dtype: str, height: int, vectors: int) -> Kernel:
    lanes = get_lane_count(dtype)
    panel = vectors * lanes
    transpose_block = make_transposer(lanes)
    load, load_broadcast = make_loaders(panel)
    allocate_registers = make_register_allocator(height)

    def kernel(
        out: FloatPointer, a: FloatPointer, sources: Int64Pointer, b: FloatPointer, transposed: FloatPointer,
        stride: int, group_size: int, patch_count: int, m: int, n: int, tile_size: int, state: Int64Pointer,
    ) -> None:  # fmt: skip
        """Sum `outer(a, b)` over patches and rows into `out` (m, n), transposing `b` in groups of patches."""
        zero = full_like(load(b, 0), 0.0)
        sums = allocate_registers(zero)
        row_count = state[COUNT]
        group_count = (patch_count + group_size - 1) // group_size
        for group_index in range(group_count):  # a range with a variable step could raise
            p = group_index * group_size
            group_length = min(group_size, patch_count - p)
            for q in range(group_length):
                for j in range(0, n, lanes):
                    for t in range(0, tile_size, lanes):
                        source = offset_pointer(b, ((p + q) * n + j) * tile_size + t)
                        transpose_block(
                            offset_pointer(transposed, (q * tile_size + t) * stride + j), stride, source, tile_size
                        )
            is_accumulating = p > 0 or state[START] != state[BEGIN]
            for j in range(0, n, panel):
                for i in range(0, m, height):
                    top = min(i, m - height)
                    for r in range(height):
                        sums[r] = load(out, (top + r) * n + j) if is_accumulating else zero
                    for q in range(group_length):
                        offsets = offset_pointer(sources, (p + q) * m + top)
                        runs = offset_pointer(transposed, q * tile_size * stride + j)
                        for t in range(row_count):
                            run = load(runs, t * stride)
                            column = offset_pointer(a, t)
                            for r in range(height):
                                sums[r] = sums[r] + load_broadcast(column, offsets[r]) * run
                    for r in range(height):
                        if top + r >= i:
                            store_masked(out, (top + r) * n + j, sums[r], n - j)

    return kernel
