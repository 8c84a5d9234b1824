"""Buffer allocation: views and the parts of a concatenation alias one buffer, and dead buffers are reused."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from phifit.engine.native.tape import Tape
from phifit.graph.elementwise import Elementwise
from phifit.graph.layout import CONCATENATE, RESHAPE, TAKE, strip_reshape
from phifit.graph.node import Node


def get_view_offset(node: Node) -> int | None:
    """Return the offset of `node` in its input if it is a contiguous view of that input, and otherwise None."""
    if node.op is RESHAPE:
        return 0
    if node.op is TAKE:
        index = node.attrs["index"].ravel()
        if index[-1] - index[0] == index.size - 1 and (np.diff(index) == 1).all():
            return int(index[0])
    return None


class BufferAllocator:
    """Assigns addresses to nodes that are computed in the order of `operands`. Nodes in `fixed` are preallocated."""

    def __init__(
        self, tape: Tape, operands: Mapping[Node, Sequence[Node]], outputs: Sequence[Node], fixed: Mapping[Node, int]
    ) -> None:
        self._tape = tape
        self._operands = operands
        self._fixed = fixed
        self._buffers = dict(fixed)
        self._parents: dict[Node, tuple[Node, int]] = {}
        self.views: set[Node] = set()
        for node in operands:
            if (offset := get_view_offset(node)) is not None:
                self._parents[node] = node.inputs[0], offset
                self.views.add(node)
            elif node.op is CONCATENATE:
                self._alias_parts(node)
        self._locations = {node: self._find_location(node) for node in (*fixed, *operands)}
        reads = [x for node, inputs in operands.items() if node not in self.views for x in inputs]
        self._remaining_reads = Counter(self._locations[x][0] for x in (*reads, *outputs))

    def _alias_parts(self, join: Node) -> None:
        offset = 0
        for part in map(strip_reshape, join.inputs):
            # Other row-invariant values are stored as full vectors, which would overwrite the adjacent part.
            if (part.is_per_row or part.op.is_row_reduction) and part not in self._parents and part not in self._fixed:
                self._parents[part] = join, offset
            offset += part.size

    def _find_location(self, node: Node) -> tuple[Node, int]:
        """Return the node that owns the buffer of `node`, and the offset of `node` in it."""
        offset = 0
        while node in self._parents:
            node, parent_offset = self._parents[node]
            offset += parent_offset
        return node, offset

    def __getitem__(self, node: Node) -> int:
        owner, offset = self._locations[node]
        if owner not in self._buffers:
            tape = self._tape
            self._buffers[owner] = (
                tape.allocate_buffer(owner.size * tape.tile_size)
                if owner.is_per_row
                else tape.reserve_bytes(owner.size * tape.itemsize)
            )
        return self._buffers[owner] + offset * self._tape.get_stride(node) * self._tape.itemsize

    def overwrites_input(self, node: Node) -> bool:
        """Return whether `node` can be computed in place, so that its inputs may be released before its allocation."""
        return isinstance(node.op, Elementwise) and all(
            x.size == node.size == self._locations[x][0].size for x in self._operands[node] if x.is_per_row
        )

    def release(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            owner = self._locations[node][0]
            self._remaining_reads[owner] -= 1
            if owner.is_per_row and not self._remaining_reads[owner] and owner not in self._fixed:
                self._tape.free_buffer(self._buffers[owner], owner.size * self._tape.tile_size)
