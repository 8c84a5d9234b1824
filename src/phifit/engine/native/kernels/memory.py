"""Builtins for pointer arithmetic, vector loads and stores, and atomics. Offsets are in elements."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from phifit.engine.native.abi import INSTRUCTION_WORDS
from phifit.engine.native.kernels.simd import (
    I32,
    I64,
    Vector,
    define_builtin,
    emit_call,
    get_intrinsic_suffix,
    shuffle,
    splat,
)

_BYTE_POINTER = ir.IntType(8).as_pointer()


def _infer_void(a: Any = None, b: Any = None, c: Any = None, d: Any = None) -> Any:
    return types.none


def _emit_vector_pointer(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), llvm_type.as_pointer())


def _emit_lane_mask(builder: Any, lanes: int, count: Any) -> Any:
    lane_indices = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", lane_indices, splat(builder, builder.trunc(count, I32), lanes))


@cache
def make_loaders(lanes: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return `load(pointer, offset)` for vectors of `lanes` elements, and `load_broadcast`, which repeats one."""

    def load(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> Any:
        return builder.load(_emit_vector_pointer(builder, llvm_type, pointer, offset), align=4)

    def load_broadcast(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> Any:
        return splat(builder, builder.load(builder.gep(pointer, [offset])), lanes)

    register = define_builtin(lambda pointer, offset: Vector(pointer.dtype, lanes))
    return register(load), register(load_broadcast)


@define_builtin(_infer_void)
def store(builder: Any, llvm_type: Any, pointer: Any, offset: Any, x: Any) -> None:
    builder.store(x, _emit_vector_pointer(builder, x.type, pointer, offset), align=4)


@define_builtin(_infer_void)
def store_masked(builder: Any, llvm_type: Any, pointer: Any, offset: Any, x: Any, count: Any) -> None:
    """Store the first `count` lanes of `x`, or all of them if it has fewer."""
    address = _emit_vector_pointer(builder, x.type, pointer, offset)
    lanes = x.type.count
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True) as (full_store, masked_store):
        with full_store:
            builder.store(x, address, align=4)
        with masked_store:
            name = f"llvm.masked.store.{get_intrinsic_suffix(x.type)}.p0"
            emit_call(builder, name, ir.VoidType(), x, address, I32(4), _emit_lane_mask(builder, lanes, count))


@cache
def make_register_allocator(count: int) -> Callable[..., Any]:
    """Return a builtin that allocates `count` vectors on the stack. Loop unrolling promotes them to registers."""

    def allocate(builder: Any, llvm_type: Any, like: Any) -> Any:
        return cgutils.alloca_once(builder, like.type, size=count)

    return define_builtin(lambda like: types.CPointer(like))(allocate)  # type: ignore[no-any-return]


@cache
def make_transposer(lanes: int) -> Callable[..., Any]:
    """Return `transpose(out, out_stride, source, source_stride)` for one square block, computed in registers."""

    def transpose(builder: Any, llvm_type: Any, out: Any, out_stride: Any, source: Any, source_stride: Any) -> None:
        vector = ir.VectorType(source.type.pointee, lanes)
        rows = [
            builder.load(_emit_vector_pointer(builder, vector, source, builder.mul(source_stride, I64(i))), align=4)
            for i in range(lanes)
        ]
        # Swap the off-diagonal blocks of each size. Only the largest cross the halves of a register, which is slow.
        for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
            upper = [lanes + j - size if j & size else j for j in range(lanes)]
            lower = [j + size for j in upper]
            rows = [
                shuffle(builder, rows[i & ~size], rows[i | size], lower if i & size else upper) for i in range(lanes)
            ]
        for i, row in enumerate(rows):
            builder.store(row, _emit_vector_pointer(builder, vector, out, builder.mul(out_stride, I64(i))), align=4)

    return define_builtin(_infer_void)(transpose)  # type: ignore[no-any-return]


@define_builtin(lambda pointer, offset: pointer)
def offset_pointer(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@define_builtin(lambda address, element_type: types.CPointer(element_type.instance_type))
def cast_to_pointer(builder: Any, llvm_type: Any, address: Any, element_type: Any) -> Any:
    return builder.inttoptr(address, llvm_type)


@define_builtin(lambda vectors: types.CPointer(vectors.dtype.dtype))
def cast_to_elements(builder: Any, llvm_type: Any, vectors: Any) -> Any:
    return builder.bitcast(vectors, llvm_type)


@define_builtin(_infer_void)
def prefetch(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), _BYTE_POINTER)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@define_builtin(_infer_void)
def order_loads(builder: Any, llvm_type: Any) -> None:
    """Keep the compiler from moving loads across this point. It emits no instruction."""
    builder.fence("acquire", "singlethread")


@define_builtin(_infer_void)
def execute_instruction(builder: Any, llvm_type: Any, instruction: Any) -> None:
    """Call the kernel of `instruction`. The C calling convention lets it ignore surplus arguments."""
    address, *arguments = (builder.load(builder.gep(instruction, [I64(i)])) for i in range(INSTRUCTION_WORDS))
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@define_builtin(lambda pointer, offset: types.int64)
def load_acquire(builder: Any, llvm_type: Any, pointer: Any, offset: Any) -> Any:
    return builder.load_atomic(builder.gep(pointer, [offset]), "acquire", 8)


@define_builtin(_infer_void)
def store_release(builder: Any, llvm_type: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store_atomic(value, builder.gep(pointer, [offset]), "release", 8)


@define_builtin(_infer_void)
def yield_thread(builder: Any, llvm_type: Any) -> None:
    emit_call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
