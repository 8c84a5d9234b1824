"""A SIMD vector type for Numba, which has none, so that kernels read like scalar code.

LLVM maps a vector of any length onto the registers of AVX-512, AVX2 or NEON. Arithmetic and comparisons are overloaded
for vectors, and a scalar operand is broadcast to all lanes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

I32 = ir.IntType(32)
I64 = ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lanes))


def define_builtin(infer_type: Callable[..., Any], *names: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, llvm_type, *values)` callable from kernels, under `names` if there are any.

    `infer_type` maps the argument types to the result type, or to None if `emit` does not apply. If any argument is a
    vector, scalar arguments are broadcast to its lanes.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector = _find_numeric_vector(*signature.args)
            if vector and not isinstance(signature.args[0], types.CPointer):
                values = [
                    splat(builder, context.cast(builder, value, value_type, vector.dtype), vector.lanes)
                    if isinstance(value_type, types.Number)
                    else value
                    for value, value_type in zip(values, signature.args, strict=True)
                ]
            emitted = emit(builder, context.get_value_type(signature.return_type), *values)
            return context.get_dummy_value() if emitted is None else emitted

        for name in names or [emit]:
            type_callable(name)(lambda context: infer_type)
            if names:  # Numba also defines these names for scalars
                for pattern in ((Vector,), (Vector, types.Any), (types.Number, Vector)):
                    lower_builtin(name, *pattern)(lower)
            else:
                lower_builtin(name, types.VarArg(types.Any))(lower)
        return emit

    return register


def _find_numeric_vector(a: Any = None, b: Any = None, c: Any = None, *_: Any) -> Vector | None:
    return next((x for x in (a, b, c) if isinstance(x, Vector) and x.dtype != types.boolean), None)


def infer_vector_type(a: Any, b: Any = None, c: Any = None) -> Vector | None:
    return _find_numeric_vector(a, b, c)


def _infer_mask_type(a: Any, b: Any) -> Vector | None:
    vector = _find_numeric_vector(a, b)
    return vector and Vector(types.boolean, vector.lanes)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, I32(0)), empty, [0] * lanes)


def shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def emit_call(builder: Any, name: str, llvm_type: Any, *values: Any) -> Any:
    function = ir.FunctionType(llvm_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), values)


def get_intrinsic_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _make_arithmetic_emitter(instruction: str) -> Callable[..., Any]:
    # `contract` allows fused multiply-adds and, unlike fastmath, keeps NaN and infinity.
    return lambda builder, llvm_type, *values: getattr(builder, instruction)(*values, flags=["contract"])


def _make_comparison_emitter(symbol: str) -> Callable[..., Any]:
    method = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, llvm_type, a, b: getattr(builder, method)(symbol, a, b)


def _make_intrinsic_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, llvm_type, *values: emit_call(
        builder, f"llvm.{name}.{get_intrinsic_suffix(llvm_type)}", llvm_type, *values
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "neg": "fneg"}.items():
    define_builtin(infer_vector_type, getattr(operator, _name))(_make_arithmetic_emitter(_instruction))
for _name, _symbol in {"gt": ">", "ge": ">=", "lt": "<", "eq": "==", "ne": "!="}.items():
    define_builtin(_infer_mask_type, getattr(operator, _name))(_make_comparison_emitter(_symbol))
for _function, _name in {abs: "fabs", np.sqrt: "sqrt", np.floor: "floor", np.rint: "rint"}.items():
    define_builtin(infer_vector_type, _function)(_make_intrinsic_emitter(_name))


@define_builtin(infer_vector_type)
def select(builder: Any, llvm_type: Any, mask: Any, a: Any, b: Any) -> Any:
    return builder.select(mask, a, b)


@define_builtin(lambda mask: types.boolean)
def any_lane(builder: Any, llvm_type: Any, mask: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.or.v{mask.type.count}i1", llvm_type, mask)


@define_builtin(lambda x: x.dtype)
def sum_lanes(builder: Any, llvm_type: Any, x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        x = builder.fadd(shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
    return builder.extract_element(x, I32(0))


@define_builtin(lambda like, scalar: like)
def full_like(builder: Any, llvm_type: Any, like: Any, scalar: Any) -> Any:
    return scalar


@define_builtin(lambda x, element_type: Vector(element_type.instance_type, x.lanes))
def convert(builder: Any, llvm_type: Any, x: Any, element_type: Any) -> Any:
    if llvm_type == x.type:
        return x
    return (builder.fptrunc if isinstance(llvm_type.element, ir.FloatType) else builder.fpext)(x, llvm_type)
