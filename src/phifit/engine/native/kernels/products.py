"""Matrix products on tiles.

A tile is too small to amortize the packing and call overhead of BLAS. These microkernels keep a block of the result in
registers, and read every operand but a column-major one in place.
"""

import numpy as np

from phifit.engine.native.abi import BEGIN, COUNT, FROM_BIAS, FROM_RESULT, FROM_TOTAL, START
from phifit.engine.native.kernels.compiler import FloatPointer, Int64Pointer, Kernel, inline
from phifit.engine.native.kernels.memory import (
    cast_to_elements,
    make_loaders,
    make_register_allocator,
    make_transposer,
    offset_pointer,
    order_loads,
    prefetch,
    store_masked,
)
from phifit.engine.native.kernels.movement import clip_index
from phifit.engine.native.kernels.simd import full_like
from phifit.engine.native.machine import CACHE_LINE, get_lane_count

# The maximum rows and bytes of a block of B, which stays in the L2 cache while strips of A pass through the L1 cache.
_BLOCK_DEPTH = 256
_BLOCK_BYTES = 1 << 17
_PACKED_BYTES = 192  # copied at once from each column of a column-major A: trades stack size against cache misses
_PACKED_DEPTH = _BLOCK_DEPTH + 2  # not a power of two, which would map all strips to one cache set


def multiply(dtype: str, height: int, vectors: int) -> Kernel:
    lanes = get_lane_count(dtype)
    panel = vectors * lanes
    itemsize = np.dtype(dtype).itemsize
    line_size = CACHE_LINE // itemsize
    load, load_broadcast = make_loaders(panel)
    allocate_registers = make_register_allocator(height)
    packed_height = 1 << (height - 1).bit_length()
    strip_count = _PACKED_BYTES // (height * itemsize)
    load_column, _ = make_loaders(packed_height)
    allocate_strips = make_register_allocator(strip_count * _PACKED_DEPTH)

    @inline
    def pack_strips(strips: FloatPointer, a: FloatPointer, stride: int, first: int, m: int, depth: int) -> None:
        """Copy the strips of `height` rows of a column-major A from row `first` on, so that each is contiguous."""
        for k in range(depth):
            column = offset_pointer(a, k * stride)
            target = offset_pointer(strips, k)
            i = first
            while i < min(m, first + strip_count * height):
                target[0] = load_column(column, min(i, m - height))
                target = offset_pointer(target, _PACKED_DEPTH)
                i += height

    @inline
    def accumulate(
        sums: FloatPointer, a: FloatPointer, a_row_stride: int, a_column_stride: int, b: FloatPointer, b_stride: int,
        depth: int,
    ) -> None:  # fmt: skip
        """One stride of A must be a constant. Otherwise a chain of address additions limits the loop's speed."""
        for k in range(depth):
            run = load(b, k * b_stride)
            for r in range(height):
                sums[r] = sums[r] + load_broadcast(a, r * a_row_stride + k * a_column_stride) * run
            order_loads()  # grouping the adjacent loads of unrolled iterations would spill the sums

    def kernel(
        c: FloatPointer, c_stride: int, a: FloatPointer, a_row_stride: int, a_column_stride: int, b: FloatPointer,
        b_stride: int, m: int, n: int, depth: int, initial_mode: int, bias: FloatPointer, state: Int64Pointer,
        is_lower: int,
    ) -> None:  # fmt: skip
        """Compute C (m, n) = A (m, depth) B (depth, n), where one stride of A is 1.

        With `is_lower`, skip the blocks above the diagonal.
        """
        zero = full_like(load(b, 0), 0.0)
        sums = allocate_registers(zero)
        strips = allocate_strips(load_column(a, 0))
        is_accumulating = False
        block_start = 0
        if initial_mode >= FROM_TOTAL:
            depth = state[COUNT]
            is_accumulating = initial_mode == FROM_RESULT or state[START] != state[BEGIN]
        while True:
            block_depth = min(depth - block_start, _BLOCK_DEPTH)
            block_width = _BLOCK_BYTES // (itemsize * panel * max(block_depth, 1)) * panel
            a_block = offset_pointer(a, block_start * a_column_stride)
            left = 0
            while left < n:
                strip = 0
                for i in range(left if is_lower else 0, m, height):
                    top = min(i, m - height)  # the last strip overlaps the previous one
                    if a_column_stride != 1 and strip == 0:
                        pack_strips(strips, a_block, a_column_stride, i, m, block_depth)
                    packed = cast_to_elements(offset_pointer(strips, strip * _PACKED_DEPTH))
                    strip = (strip + 1) % strip_count
                    for j in range(left, min(left + block_width, top + height if is_lower else n), panel):
                        result = offset_pointer(c, top * c_stride + j)
                        for r in range(height):
                            for line in range(0, panel, line_size):
                                prefetch(result, (height + r) * c_stride + line)
                            if is_accumulating:
                                sums[r] = load(result, r * c_stride)
                            else:
                                sums[r] = load_broadcast(bias, top + r) if initial_mode == FROM_BIAS else zero
                        b_panel = offset_pointer(b, block_start * b_stride + j)
                        if a_column_stride == 1:
                            rows = offset_pointer(a_block, top * a_row_stride)
                            accumulate(sums, rows, a_row_stride, 1, b_panel, b_stride, block_depth)
                        else:
                            accumulate(sums, packed, 1, packed_height, b_panel, b_stride, block_depth)
                        for r in range(height):
                            if top + r >= i:
                                store_masked(result, r * c_stride, sums[r], n - j)
                left += block_width
            is_accumulating = True
            block_start += block_depth
            if block_start >= depth:
                break

    return kernel


def transpose(dtype: str) -> Kernel:
    lanes = get_lane_count(dtype)
    transpose_block = make_transposer(lanes)

    def kernel(out: FloatPointer, out_stride: int, x: FloatPointer, size: int, tile_size: int) -> None:
        """Transpose in full square blocks, which reads up to `lanes` entries per row past the end of `x`."""
        for j in range(0, size, lanes):
            for t in range(0, tile_size, lanes):
                transpose_block(
                    offset_pointer(out, t * out_stride + j), out_stride, offset_pointer(x, j * tile_size + t), tile_size
                )

    return kernel


def sparse_gram(dtype: str) -> Kernel:
    def kernel(
        out: FloatPointer,
        state: Int64Pointer,
        values: FloatPointer,
        index: FloatPointer,
        count: int,
        tile_size: int,
        length: int,
        indices: Int64Pointer,
    ) -> None:
        if state[START] == state[BEGIN]:
            for i in range(length * length):
                out[i] = 0
        for t in range(state[COUNT]):
            for i in range(count):
                indices[i] = clip_index(index[i * tile_size + t], length)
            for i in range(count):
                p = indices[i]
                value = values[i * tile_size + t]
                for j in range(i):
                    q = indices[j]
                    product = value * values[j * tile_size + t]
                    if q < p:
                        out[p * length + q] += product
                    else:
                        out[q * length + p] += product + product if p == q else product
                out[p * length + p] += value * value

    return kernel
