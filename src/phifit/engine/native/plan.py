"""Lowering of a graph to a tape: row-invariant values, then a loop over tiles, then values that depend on row sums."""

from collections.abc import Mapping, Sequence

import numpy as np

from phifit.engine.cost import estimate_row_cost, estimate_row_footprint
from phifit.engine.native.cache import get_kernel_address
from phifit.engine.native.fusion import fuse_nodes
from phifit.engine.native.host_calls import HostCalls
from phifit.engine.native.instructions import RULES, emit_copy
from phifit.engine.native.machine import get_lane_count
from phifit.engine.native.matmul import emit_outer_sum
from phifit.engine.native.storage import BufferAllocator
from phifit.engine.native.tape import THREAD_LOCAL_TAG, Instruction, Instructions, Tape, get_address
from phifit.graph.node import CONSTANT, INPUT, ONES, PARAMETER, Array, Node
from phifit.graph.products import GRAM, MATMUL
from phifit.graph.scan import SCAN
from phifit.graph.scan_reduce import SCAN_REDUCE, SCAN_REDUCE_OVER_ROWS, ScanReduceBody
from phifit.graph.traversal import deduplicate_nodes, sort_topologically
from phifit.graph.validation import validate_node
from phifit.graph.while_loop import WHILE

_TILE_BYTES = 1 << 17  # target size of a tile's values, so that they stay in cache
_MAX_SEQUENCE_TILE_BYTES = 1 << 21  # limit for convolutions and recurrences
_MAX_TILE_BYTES = 1 << 26  # limit for any graph
_DESCRIPTOR_BYTES = 32
# The rows that a while loop draws from. More keep its lanes fuller at the end of a tile, and fewer stay in cache. It is
# not a power of two, which would map all entries of a row to one cache set.
_WHILE_QUEUE_SIZE = 496
_WHILE_TILE_BYTES = 1 << 19  # target size of a loop body's values: trades cache misses against kernel calls


def _reuses_matrices(node: Node) -> bool:
    """Return whether `node` applies a matrix to many time steps or patches of each row."""
    return node.op is SCAN or node.op is SCAN_REDUCE or (node.op is MATMUL and node.size > 8 * node.shape[-1])


def _choose_tile_size(order: Sequence[Node], dtype: str, row_count: int) -> int:
    """Return the rows per tile: few enough to stay in cache, unless each tile must read large matrices."""
    lanes = get_lane_count(dtype)
    itemsize = np.dtype(dtype).itemsize
    panel = 4 * lanes
    footprint = estimate_row_footprint(order) * itemsize
    matrix_size = sum(x.size for node in order if node.op is MATMUL for x in node.inputs[1:])
    matrix_size += sum(node.size for node in order if node.op is GRAM)
    # Elementwise kernels alone are brief, and need more rows to amortize each call.
    max_panel_count = 4 if any(node.op is MATMUL for node in order) else 16
    panel_count = max(1, min(max_panel_count, _TILE_BYTES // (footprint * panel)))
    tile_size = 128 if matrix_size * itemsize > _TILE_BYTES else panel * panel_count
    if any(map(_reuses_matrices, order)):
        tile_size = min(tile_size, max(lanes, _MAX_SEQUENCE_TILE_BYTES // footprint))
    if any(node.op is WHILE and node.is_per_row for node in order):
        tile_size = min(_WHILE_QUEUE_SIZE, max(panel, _MAX_SEQUENCE_TILE_BYTES // footprint))
    tile_size = min(tile_size, max(1, _MAX_TILE_BYTES // footprint))
    tile_count = -(-row_count // tile_size)
    return -(-(tile_size if tile_count > 2 else -(-row_count // tile_count)) // lanes) * lanes


def _choose_while_tile_size(order: Sequence[Node], tape: Tape, row_count: int) -> int:
    """Return the rows that a while loop iterates together, from the `row_count` rows of the enclosing tile."""
    vector_count = _WHILE_TILE_BYTES // (estimate_row_footprint(order) * tape.itemsize * tape.lanes)
    return tape.lanes * min(max(1, min(vector_count, 8)), -(-row_count // tape.lanes))


class TapeBuilder:
    """Lowers nodes to instructions of `tape`. Those of row-invariant nodes are collected in a prologue."""

    def __init__(self, tape: Tape, parameter_addresses: Mapping[str, int]) -> None:
        self.tape = tape
        self.inputs: dict[str, int] = {}  # the address of each input's descriptor
        self.host_calls = HostCalls()
        self._parameter_addresses = parameter_addresses
        self._prologue: list[Instruction] = []
        self._epilogue: list[Instruction] = []
        self._sweep_totals: dict[ScanReduceBody, int] = {}  # the address of each sweep's row sums

    def _lower_nodes(
        self, order: Sequence[Node], outputs: Sequence[Node], bindings: Mapping[Node, int], body: list[Instruction]
    ) -> BufferAllocator:
        for node in order:
            validate_node(node)
        fixed = {
            **bindings,
            **{node: self._allocate_leaf(node) for node in order if node.op in (CONSTANT, ONES, PARAMETER)},
        }
        operands, rules = fuse_nodes([node for node in order if node not in fixed], outputs)
        allocator = BufferAllocator(self.tape, operands, outputs, fixed)
        after_row_sum = set[Node]()
        for node, inputs in operands.items():
            if node.op.is_row_reduction or not after_row_sum.isdisjoint(inputs):
                after_row_sum.add(node)
            if node in allocator.views:
                continue
            addresses = [allocator[x] for x in inputs]
            rule = rules.get(node)
            if is_in_place := not rule and allocator.overwrites_input(node):
                allocator.release(inputs)
            section = (
                body
                if node.is_per_row or node.op.is_row_reduction
                else self._epilogue
                if node in after_row_sum
                else self._prologue
            )
            out = allocator[node]
            section.extend(rule(self.tape, out, *addresses) if rule else self._emit_node(node, out, addresses))
            if not is_in_place:
                allocator.release(inputs)
        return allocator

    def _allocate_leaf(self, node: Node) -> int:
        if node.op is CONSTANT:
            return self.tape.add_constants(node.attrs["value"], self.tape.dtype)
        if node.op is ONES:
            return self.tape.add_constants(np.ones(self.tape.tile_size), self.tape.dtype)
        return int(self._parameter_addresses[node.attrs["name"]] + node.attrs["start"] * self.tape.itemsize)

    def _emit_node(self, node: Node, out: int, addresses: Sequence[int]) -> Instructions:
        if node.op is INPUT:
            return self._emit_read(node, out)
        if node.op is SCAN:
            return self._emit_scan(node, out, *addresses)
        if node.op is WHILE:
            return self._emit_while(node, out, *addresses)
        if node.op is SCAN_REDUCE:
            return self._emit_sweep(node, out, *addresses)
        if node.op is SCAN_REDUCE_OVER_ROWS:
            return iter([emit_copy(self.tape, out, self._sweep_totals[node.attrs["loop_body"]], node.size)])
        if node.op.is_host_call:
            return iter([self.host_calls.emit_call(self.tape, node, out, addresses)])
        return RULES[node.op](self.tape, node, out, *addresses)

    def _emit_read(self, node: Node, out: int) -> Instructions:
        tape = self.tape
        affine = np.empty((2, *node.shape))
        affine[0] = node.attrs["shift"]
        affine[1] = 1 / node.attrs["scale"]
        descriptor = self.inputs[node.attrs["name"]]
        yield (
            tape.get_kernel("rows.read_tile"),
            out,
            tape.state,
            descriptor,
            node.size,
            tape.tile_size,
            tape.add_constants(affine, float),
        )

    def _emit_scan(self, node: Node, out: int, start: int, items: int, *operands: int) -> Instructions:
        tape = self.tape
        body = node.attrs["body"]
        state_size, item_size, result_size = (x.size * tape.tile_size for x in (*body.placeholders[:2], body.output))
        state = tape.allocate_buffer(state_size)
        item = tape.allocate_buffer(item_size)
        step = tape.reserve_bytes(8)
        loop = [emit_copy(tape, item, items, item_size, step, 0, item_size)]
        bindings = dict(zip(body.placeholders, (state, item, *operands), strict=True))
        allocator = self._lower_nodes(sort_topologically([body.output], bindings), [body.output], bindings, loop)
        loop.append(emit_copy(tape, out, allocator[body.output], result_size, step, result_size, 0))
        loop.append(emit_copy(tape, state, out, state_size, step, 0, result_size))
        yield emit_copy(tape, state, start, state_size)
        yield (
            get_kernel_address("control.loop_over_steps"),
            tape.add_block(loop),
            step,
            node.shape[0],
            node.attrs["reverse"],
        )

    def _emit_while(self, node: Node, out: int, start: int, *operands: int) -> Instructions:
        tape = self.tape
        body = node.attrs["body"]
        order = sort_topologically([body.output], body.placeholders)
        outer_state = tape.state
        outer_stride = tape.get_stride(node)
        tile_size = _choose_while_tile_size(order, tape, outer_stride)
        outer = dict(zip(body.placeholders, (out, *operands), strict=True))
        inner = {x: tape.reserve_bytes(x.size * tile_size * tape.itemsize) for x in outer if x.is_per_row}
        loop: list[Instruction] = []
        with tape.use_inner_tile(tile_size):
            inner_state = tape.state
            allocator = self._lower_nodes(order, [body.output], outer | inner, loop)
            loop.append(emit_copy(tape, inner[body.placeholders[0]], allocator[body.output], node.size * tile_size))
        yield emit_copy(tape, out, start, node.size * outer_stride)
        yield (
            tape.get_kernel("control.loop_while"),
            tape.add_block(loop),
            outer_state,
            inner_state,
            tape.add_block([(outer[x], address, x.size) for x, address in inner.items()]),
            outer_stride,
            tile_size,
            node.attrs["max_iter"],
            tape.reserve_bytes(8 * tile_size),
            tape.reserve_bytes(8 * tile_size),
        )

    def _emit_sweep(self, node: Node, out: int, start: int, *others: int) -> Instructions:
        tape = self.tape
        loop_body = node.attrs["loop_body"]
        loop = []
        state_size = loop_body.state.size * tape.tile_size
        step = tape.reserve_bytes(8)
        addresses = [out, *others]
        for i in range(1, 1 + loop_body.sequence_count):
            size = loop_body.placeholders[i].size * tape.tile_size
            addresses[i] = tape.allocate_buffer(size)
            loop.append(emit_copy(tape, addresses[i], others[i - 1], size, step, 0, size))
        bindings = dict(zip(loop_body.placeholders, addresses, strict=True))
        outputs = [loop_body.state, *loop_body.outputs, *(x for total in loop_body.reductions for x in total.inputs)]
        allocator = self._lower_nodes(sort_topologically(outputs, bindings), outputs, bindings, loop)

        size = sum(total.size for total in loop_body.reductions)
        address = self._sweep_totals[loop_body] = tape.reserve_bytes(size * tape.itemsize)
        self._prologue.append(emit_copy(tape, address, tape.add_constants(np.zeros(size), tape.dtype), size))
        for total in loop_body.reductions:
            loop += emit_outer_sum(tape, total, address, *(allocator[x] for x in total.inputs), resume=True)
            address += total.size * tape.itemsize
        for x in loop_body.outputs:
            size = x.size * tape.tile_size
            loop.append(emit_copy(tape, out + state_size * tape.itemsize, allocator[x], size, step, size, 0))
        loop.append(emit_copy(tape, out, allocator[loop_body.state], state_size))
        yield emit_copy(tape, out, start, state_size)
        yield (
            get_kernel_address("control.loop_over_steps"),
            tape.add_block(loop),
            step,
            node.inputs[1].shape[0],
            loop_body.reverse,
        )


class ExecutionPlan(TapeBuilder):
    """The tape that computes `outputs`. All threads read the parameters in `shared` in place, without a copy."""

    def __init__(
        self, outputs: Sequence[Node], dtype: str, row_count: int, shared: Mapping[str, Array] | None = None
    ) -> None:
        self.outputs = deduplicate_nodes(outputs)
        order = sort_topologically(self.outputs)
        self.cost = estimate_row_cost(order)
        tape = Tape(dtype, _choose_tile_size(order, dtype, max(1, row_count)))
        self.input_sizes = {(node.attrs["name"], node.size) for node in order if node.op is INPUT}

        sizes: dict[str, int] = {}
        for node in order:
            if node.op is PARAMETER and node.attrs["name"] not in (shared or {}):
                sizes[node.attrs["name"]] = max(sizes.get(node.attrs["name"], 0), node.attrs["start"] + node.size)
        self.parameters = {name: (tape.reserve_bytes(size * tape.itemsize), size) for name, size in sizes.items()}
        addresses = {name: address for name, (address, _) in self.parameters.items()}
        super().__init__(tape, addresses | {name: get_address(array) for name, array in (shared or {}).items()})
        self.inputs = {node.attrs["name"]: tape.reserve_bytes(_DESCRIPTOR_BYTES) for node in order if node.op is INPUT}

        per_tile: list[Instruction] = []
        allocator = self._lower_nodes(order, self.outputs, {}, per_tile)
        # The address of the array descriptor of each per-row output, and of the value of each other output.
        self.results = [
            tape.reserve_bytes(_DESCRIPTOR_BYTES) if node.is_per_row else allocator[node] for node in self.outputs
        ]
        for i, (node, result) in enumerate(zip(self.outputs, self.results, strict=True)):
            if result < THREAD_LOCAL_TAG:  # a constant, which is outside thread-local memory
                self.results[i] = tape.reserve_bytes(node.size * tape.itemsize)
                self._epilogue.append(emit_copy(tape, self.results[i], result, node.size))
            elif node.is_per_row:
                per_tile.append(
                    (tape.get_kernel("rows.write_tile"), allocator[node], tape.state, result, node.size, tape.tile_size)
                )
        tile_loop = get_kernel_address("control.loop_over_tiles"), tape.add_block(per_tile), tape.state, tape.tile_size
        self.entry = tape.add_block([*self._prologue, tile_loop, *self._epilogue])
