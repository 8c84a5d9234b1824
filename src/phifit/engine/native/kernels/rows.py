"""Kernels that read tiles from input arrays, write them to output arrays, and sum them over rows."""

import numpy as np

from phifit.engine.native.abi import ADDRESS, BEGIN, COLUMN_STRIDE, COUNT, INDEX, ITEM_SIZE, ROW_STRIDE, START
from phifit.engine.native.kernels.compiler import Float64Pointer, FloatPointer, Int64Pointer, Kernel, inline
from phifit.engine.native.kernels.memory import (
    cast_to_elements,
    cast_to_pointer,
    make_loaders,
    make_register_allocator,
    make_transposer,
    offset_pointer,
    prefetch,
)
from phifit.engine.native.kernels.simd import convert, full_like, sum_lanes
from phifit.engine.native.machine import get_lane_count

_COLUMN_BLOCK_SIZE = 16  # keeps the written cache lines in the L1 cache


def read_tile(dtype: str) -> Kernel:
    lanes = get_lane_count("float64")
    element_type = np.dtype(dtype).type
    load, _ = make_loaders(lanes)
    allocate_registers = make_register_allocator(lanes)
    transpose_block = make_transposer(lanes)

    @inline
    def read_blocks(
        out: FloatPointer,
        state: Int64Pointer,
        source: FloatPointer,
        stride: int,
        size: int,
        tile_size: int,
        affine: Float64Pointer,
    ) -> None:
        """Read row-major data in square blocks. The last block overlaps the previous one."""
        square = allocate_registers(load(out, 0))
        row_count = state[COUNT]
        for block_start in range(0, size, _COLUMN_BLOCK_SIZE):
            for t in range(0, row_count, lanes):
                for first in range(block_start, min(size, block_start + _COLUMN_BLOCK_SIZE), lanes):
                    j = min(first, size - lanes)
                    for r in range(lanes):
                        row = offset_pointer(source, _get_row_index(state, min(t + r, row_count - 1)) * stride)
                        prefetch(row, j + 2 * _COLUMN_BLOCK_SIZE)
                        standardized = (convert(load(row, j), np.float64) - load(affine, j)) * load(affine, size + j)
                        square[r] = convert(standardized, element_type)
                    transpose_block(offset_pointer(out, j * tile_size + t), tile_size, cast_to_elements(square), lanes)

    @inline
    def read_array(
        out: FloatPointer,
        state: Int64Pointer,
        descriptor: Int64Pointer,
        source: FloatPointer,
        size: int,
        tile_size: int,
        affine: Float64Pointer,
    ) -> None:
        row_count = state[COUNT]
        row_stride = descriptor[ROW_STRIDE]
        column_stride = descriptor[COLUMN_STRIDE]
        for t in range(row_count * (state[INDEX] != 0)):  # hardware prefetching misses shuffled rows
            prefetch(source, _get_row_index(state, t) * row_stride)
        if column_stride == 1 and size >= lanes:
            read_blocks(out, state, source, row_stride, size, tile_size, affine)
            return
        for j in range(size):
            column = offset_pointer(source, j * column_stride)
            shift = affine[j]
            factor = affine[size + j]
            for t in range(row_count):
                out[j * tile_size + t] = (column[_get_row_index(state, t) * row_stride] - shift) * factor

    def kernel(
        out: FloatPointer,
        state: Int64Pointer,
        descriptor: Int64Pointer,
        size: int,
        tile_size: int,
        affine: Float64Pointer,
    ) -> None:
        """`affine` holds the columns' shifts, then their inverse scales."""
        if descriptor[ITEM_SIZE] == 4:
            read_array(
                out, state, descriptor, cast_to_pointer(descriptor[ADDRESS], np.float32), size, tile_size, affine
            )
        else:
            read_array(
                out, state, descriptor, cast_to_pointer(descriptor[ADDRESS], np.float64), size, tile_size, affine
            )

    return kernel


@inline
def _get_row_index(state: Int64Pointer, t: int) -> int:
    position = state[START] + t
    return int(cast_to_pointer(state[INDEX], np.int64)[position] if state[INDEX] else position)


def write_tile(dtype: str) -> Kernel:
    element_type = np.dtype(dtype).type

    def kernel(x: FloatPointer, state: Int64Pointer, descriptor: Int64Pointer, size: int, tile_size: int) -> None:
        out = offset_pointer(cast_to_pointer(descriptor[ADDRESS], element_type), state[START] * size)
        for t in range(state[COUNT]):
            j = 0
            while j < size:
                out[t * size + j] = x[j * tile_size + t]
                j += 1

    return kernel


def sum_rows(dtype: str) -> Kernel:
    lanes = get_lane_count(dtype)
    load, _ = make_loaders(lanes)

    def kernel(out: FloatPointer, state: Int64Pointer, x: FloatPointer, size: int, tile_size: int) -> None:
        row_count = state[COUNT]
        is_first_tile = state[START] == state[BEGIN]
        for j in range(size):
            row = offset_pointer(x, j * tile_size)
            t = 0
            sums = full_like(load(row, 0), 0.0)
            while t + lanes <= row_count:
                sums = sums + load(row, t)
                t += lanes
            result = sum_lanes(sums)
            while t < row_count:
                result += row[t]
                t += 1
            out[j] = result if is_first_tile else out[j] + result

    return kernel
