"""Relocatable instructions and the layout of their thread-local memory."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from phifit.engine.native.abi import INSTRUCTION_WORDS, STATE_WORDS
from phifit.engine.native.cache import get_kernel_address
from phifit.engine.native.machine import CACHE_LINE, get_lane_count
from phifit.graph.node import Array, Node

Instruction = tuple[int, ...]
Instructions = Iterator[Instruction]

# Added to an offset into thread-local memory, to distinguish it from an integer or a shared address.
THREAD_LOCAL_TAG = 1 << 62
# Kernels load full vectors, so every array is padded by this many bytes.
_PADDING_BYTES = 8 * CACHE_LINE


def get_address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times faster than the general way
    except TypeError, ValueError:  # the array is read-only, empty or not contiguous
        return int(array.__array_interface__["data"][0])


def allocate_aligned(size: int, dtype: DTypeLike) -> Array:
    """Return `size` zeros that are aligned to a cache line and padded for reads past their end."""
    byte_count = size * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE + _PADDING_BYTES, np.uint8)
    start = -get_address(memory) % CACHE_LINE
    return memory[start : start + byte_count].view(dtype)


def encode_instructions(instructions: list[Instruction]) -> Array:
    """Encode `instructions` as int64 words, terminated by an all-zero instruction."""
    return np.array([(*i, *(0,) * (INSTRUCTION_WORDS - len(i))) for i in (*instructions, ())], np.int64).ravel()


class Tape:
    def __init__(self, dtype: str, tile_size: int) -> None:
        self.dtype = dtype
        self.tile_size = tile_size
        self.itemsize = np.dtype(dtype).itemsize
        self.lanes = get_lane_count(dtype)
        self._size = 0
        self._free_buffers: defaultdict[int, list[int]] = defaultdict(list)
        self._constants: list[Array] = []
        self._blocks: list[tuple[int, Array]] = []
        self.state = self.reserve_bytes(8 * STATE_WORDS)
        self.zero = self.reserve_bytes(8)
        self.random_counter = self.reserve_bytes(8)  # incremented for each dropout mask

    @contextmanager
    def use_inner_tile(self, tile_size: int) -> Iterator[None]:
        """Emit instructions for a nested tile of `tile_size` rows, which has its own state."""
        outer_tile = self.tile_size, self.state
        self.tile_size = tile_size
        self.state = self.reserve_bytes(8 * STATE_WORDS)
        yield
        self.tile_size, self.state = outer_tile

    def get_stride(self, node: Node) -> int:
        """Return the stride between the entries of `node`, in elements."""
        return self.tile_size if node.is_per_row else 1

    def reserve_bytes(self, byte_count: int) -> int:
        """Return the address of `byte_count` bytes of thread-local memory that are never reused."""
        start = self._size
        self._size += -(-byte_count // CACHE_LINE) * CACHE_LINE
        return THREAD_LOCAL_TAG + start

    def allocate_buffer(self, size: int) -> int:
        """Return a buffer of `size` elements. Freed buffers are reused in LIFO order, for cache locality."""
        return self._free_buffers[size].pop() if self._free_buffers[size] else self.reserve_bytes(size * self.itemsize)

    def free_buffer(self, address: int, size: int) -> None:
        self._free_buffers[size].append(address)

    def add_constants(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> int:
        """Store `values` in memory that all threads share, and return their address."""
        flat = np.ravel(values)
        self._constants.append(np.zeros(flat.size + _PADDING_BYTES // 4, dtype))
        self._constants[-1][: flat.size] = flat
        return get_address(self._constants[-1])

    def get_kernel(self, name: str, *variant: str | int) -> int:
        return get_kernel_address(name, self.dtype, *variant)

    def add_block(self, instructions: list[Instruction]) -> int:
        """Store `instructions` in thread-local memory, and return their address."""
        words = encode_instructions(instructions)
        self._blocks.append((self.reserve_bytes(words.nbytes), words))
        return self._blocks[-1][0]

    def instantiate(self) -> Array:
        """Return one thread's memory as bytes, with the instructions' thread-local addresses relocated to it."""
        padding = CACHE_LINE * self.tile_size  # a transpose reads this far past the end
        memory = allocate_aligned(self._size + padding, np.uint8)
        relocation = get_address(memory) - THREAD_LOCAL_TAG
        for address, words in self._blocks:
            memory[address - THREAD_LOCAL_TAG :][: words.nbytes].view(np.int64)[:] = words + relocation * (
                words >= THREAD_LOCAL_TAG
            )
        return memory
