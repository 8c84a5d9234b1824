"""Lowering of matrix products: the selection of a microkernel by shape, and the strides of its operands."""

from phifit.engine.native.abi import FROM_BIAS, FROM_RESULT, FROM_TOTAL, FROM_ZERO
from phifit.engine.native.machine import get_target_cpu
from phifit.engine.native.tape import Instructions, Tape
from phifit.graph.node import Array, Node
from phifit.graph.products import GRAM

_MAX_TRANSPOSED_ROWS = 64


def _select_kernel(tape: Tape, m: int, n: int, name: str = "products.multiply") -> int:
    """Return the kernel whose register block computes an `(m, n)` result in the fewest estimated cycles."""
    blocks = [(6, 4), (8, 2), (8, 1), (1, 4)] if get_target_cpu().register_count == 32 else [(6, 2), (8, 1), (1, 4)]

    def estimate_cycles(block: tuple[int, int]) -> float:
        height, vectors = block
        # The throughput or the latency of the multiplications, plus the loads.
        cycles_per_step = max(height * vectors / 2, 4) + (height + vectors) / 2
        return -(-m // height) * -(-n // (vectors * tape.lanes)) * cycles_per_step

    return tape.get_kernel(name, *min((block for block in blocks if block[0] <= m), key=estimate_cycles))


def _get_matrix_strides(node: Node) -> tuple[int, int]:
    """Return the strides of the weight matrix along its output axis and its input axis."""
    return (node.inputs[0].shape[-1], 1) if node.attrs["transposed"] else (1, node.shape[-1])


def _get_transposed_stride(tape: Tape, width: int) -> int:
    return (-(-width // tape.lanes) | 1) * tape.lanes  # an odd vector count avoids cache set conflicts


def emit_matmul(tape: Tape, node: Node, out: int, x: int, matrix: int, bias: int = 0) -> Instructions:
    k = node.inputs[0].shape[-1]
    m = node.shape[-1]
    tile_size = tape.tile_size
    entry_bytes = tape.tile_size * tape.itemsize
    kernel = _select_kernel(tape, m, tile_size)
    weights = (matrix, *_get_matrix_strides(node))
    initial_mode = FROM_BIAS if bias else FROM_ZERO
    for i in range(node.size // m):
        result = (out + i * m * entry_bytes, tile_size)
        rows = (x + i * k * entry_bytes, tile_size)
        yield kernel, *result, *weights, *rows, m, tile_size, k, initial_mode, bias, tape.state, False


def emit_patch_matmul(
    node: Node, sources: Array, targets: tuple[Array, int] | None, tape: Tape, out: int, x: int, matrix: int,
    bias: int = 0,
) -> Instructions:  # fmt: skip
    """Multiply the patches of `x` at the indices `sources` by `matrix`.

    If `targets` (indices, row size) is set, scatter-add the products into a zeroed result.
    """
    k = node.inputs[0].shape[-1]
    m = node.shape[-1]
    tile_size = tape.tile_size
    height = max(h for h in (1, 4, get_target_cpu().register_count // 4) if h <= m)
    result = (tape.add_constants(targets[0] * tile_size), targets[1] * tile_size) if targets else (0, 0)
    operands = x, tape.add_constants(sources * tile_size), matrix, *_get_matrix_strides(node)
    kernel = tape.get_kernel("convolution.multiply_patches", height)
    yield kernel, out, *result, *operands, node.size // m, m, k, tile_size, bias, bias != 0


def emit_outer_sum(tape: Tape, node: Node, out: int, a: int, b: int = 0, *, resume: bool = False) -> Instructions:
    k, m = node.shape
    tile_size = tape.tile_size
    entry_bytes = tape.tile_size * tape.itemsize
    stride = _get_transposed_stride(tape, m)
    transposed = tape.allocate_buffer(tile_size * stride)
    kernel = _select_kernel(tape, k, m)
    for i in range(node.inputs[0].size // k):
        yield tape.get_kernel("products.transpose"), transposed, stride, (b or a) + i * m * entry_bytes, m, tile_size
        operands = (a + i * k * entry_bytes, tile_size, 1, transposed, stride)
        initial_mode = FROM_RESULT if i or resume else FROM_TOTAL
        yield kernel, out, m, *operands, k, m, 0, initial_mode, 0, tape.state, node.op is GRAM
    tape.free_buffer(transposed, tile_size * stride)


def emit_patch_outer_sum(node: Node, sources: Array, tape: Tape, out: int, a: int, b: int) -> Instructions:
    k, m = node.shape
    tile_size = tape.tile_size
    stride = _get_transposed_stride(tape, m)
    group_size = max(1, _MAX_TRANSPOSED_ROWS // tile_size)
    transposed = tape.allocate_buffer(group_size * tile_size * stride)
    kernel = _select_kernel(tape, k, m, "convolution.sum_outer_products")
    operands = a, tape.add_constants(sources * tile_size), b, transposed, stride, group_size
    yield kernel, out, *operands, sources.size // k, k, m, tile_size, tape.state
    tape.free_buffer(transposed, group_size * tile_size * stride)


def emit_sparse_gram(tape: Tape, node: Node, out: int, values: int, index: int) -> Instructions:
    kernel = tape.get_kernel("products.sparse_gram")
    count = node.inputs[0].size
    yield kernel, out, tape.state, values, index, count, tape.tile_size, node.shape[0], tape.reserve_bytes(8 * count)
