"""Data movement within a row: copies, gathers and scatters, with static or data-dependent indices."""

from phifit.engine.native.abi import BEGIN, COUNT, START
from phifit.engine.native.kernels.compiler import FloatPointer, Int64Pointer, Kernel, inline
from phifit.engine.native.kernels.functions import FUNCTIONS
from phifit.engine.native.kernels.memory import make_loaders, offset_pointer, store_masked
from phifit.engine.native.kernels.simd import full_like
from phifit.engine.native.machine import get_lane_count


def gather_reduce(dtype: str, name: str) -> Kernel:
    lanes = get_lane_count(dtype)
    combine = inline(FUNCTIONS[name])
    load, _ = make_loaders(lanes)

    def kernel(
        out: FloatPointer, run_count: int, width: int, x: FloatPointer, starts: Int64Pointer, offsets: Int64Pointer
    ) -> None:
        """Set run r (`width` contiguous elements) of `out` by reducing `x` at `offsets[starts[r]:starts[r + 1]]`."""
        for run in range(run_count):
            first = starts[run]
            last = starts[run + 1]
            t = 0
            while t < width:
                result = load(x, offsets[first] + t) if first < last else full_like(load(x, 0), 0.0)
                for i in range(first + 1, last):
                    result = combine(result, load(x, offsets[i] + t), result)
                store_masked(out, run * width + t, result, width - t)
                t += lanes

    return kernel


def copy(dtype: str) -> Kernel:
    lanes = get_lane_count(dtype)
    load, _ = make_loaders(lanes)

    def kernel(
        out: FloatPointer, x: FloatPointer, size: int, step: Int64Pointer, out_stride: int, x_stride: int
    ) -> None:
        """Copy `size` elements. The strides offset the destination and the source by a scan's current `step`."""
        out = offset_pointer(out, step[0] * out_stride)
        x = offset_pointer(x, step[0] * x_stride)
        t = 0
        while t < size:
            store_masked(out, t, load(x, t), size - t)
            t += lanes

    return kernel


@inline
def clip_index(index: float, length: int) -> int:
    return int(min(index, length - 1)) if index > 0 else 0


# In `lookup` and `scatter`, an operand's stride is the tile size, or 1 if the operand is row-invariant.


def lookup(dtype: str) -> Kernel:
    def kernel(
        out: FloatPointer, out_stride: int, state: Int64Pointer, table: FloatPointer, table_stride: int,
        index: FloatPointer, index_stride: int, count: int, length: int, width: int,
    ) -> None:  # fmt: skip
        row_count = state[COUNT] if out_stride > 1 else 1
        table_step = int(table_stride > 1)
        index_step = int(index_stride > 1)
        for i in range(count):
            for j in range(width):
                run = offset_pointer(out, (i * width + j) * out_stride)
                column = offset_pointer(table, j * table_stride)
                t = 0
                while t < row_count:
                    entry = clip_index(index[i * index_stride + t * index_step], length)
                    run[t] = column[entry * width * table_stride + t * table_step]
                    t += 1

    return kernel


def scatter(dtype: str) -> Kernel:
    def kernel(
        out: FloatPointer, out_stride: int, state: Int64Pointer, values: FloatPointer, values_stride: int,
        index: FloatPointer, index_stride: int, count: int, length: int, width: int,
    ) -> None:  # fmt: skip
        """If `out` is row-invariant and `values` is not, the result is summed over rows."""
        row_count = state[COUNT] if values_stride > 1 else 1
        out_step = int(out_stride > 1)
        index_step = int(index_stride > 1)
        if out_stride == values_stride or state[START] == state[BEGIN]:
            for i in range(length * width * out_stride):
                out[i] = 0
        for i in range(count):
            for j in range(width):
                run = offset_pointer(values, (i * width + j) * values_stride)
                column = offset_pointer(out, j * out_stride)
                t = 0
                while t < row_count:
                    entry = clip_index(index[i * index_stride + t * index_step], length)
                    column[entry * width * out_stride + t * out_step] += run[t]
                    t += 1

    return kernel


def bucket(dtype: str) -> Kernel:
    def kernel(
        out: FloatPointer, tile_size: int, edges: FloatPointer, x: FloatPointer, column_count: int, length: int
    ) -> None:
        """Find the bucket of each entry of `x` by a branchless binary search in its column's `edges`."""
        for i in range(column_count):
            column = offset_pointer(edges, i * length)
            for t in range(i * tile_size, (i + 1) * tile_size):
                low = 0
                span = length
                value = x[t]
                while span > 1:
                    half = span >> 1
                    low += half * (column[low + half - 1] <= value)
                    span -= half
                out[t] = low + (column[low] <= value)

    return kernel
