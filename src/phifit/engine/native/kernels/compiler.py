"""Compilation of a kernel's Python source to self-contained object code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, cast, get_type_hints

import numba
from llvmlite import binding as llvm
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from phifit.engine.native.libm import rename_imports
from phifit.engine.native.machine import get_target_cpu

# A kernel's annotations give its signature. `FloatPointer` points to the variant's dtype.
type FloatPointer = Any
type Float64Pointer = Any
type Int64Pointer = Any
type BytePointer = Any
Kernel = Callable[..., None]

# Without reference counting or exceptions, the code does not depend on Numba's runtime.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "forceinline": True}
# Numba's defaults. Other values, set to debug the user's own code, would break a kernel or cache a slow one.
_SETTINGS = {
    "DISABLE_JIT": 0,
    "OPT": config._OptLevel(3),
    "LOOP_VECTORIZE": 1,
    "BOUNDSCHECK": None,
    "DEBUGINFO_DEFAULT": 0,
}


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` for inlining into kernels."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def inline_with_reassociation[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline`, but allow floating-point reassociation, so that sums are vectorized."""
    return cast(Function, register_jitable(**_OPTIONS, fastmath={"reassoc"})(function))


@contextmanager
def _override_settings() -> Iterator[None]:
    with global_compiler_lock:
        config.reload_config()  # otherwise Numba reloads it while compiling, if the environment has changed
        original = {name: getattr(config, name) for name in _SETTINGS}
        vars(config).update(_SETTINGS)
        try:
            yield
        finally:
            vars(config).update(original)


@_override_settings()
def compile_kernel(name: str, variant: tuple[Any, ...]) -> bytes:
    module, factory = name.split(".")
    kernel = getattr(import_module(f"{__package__}.{module}"), factory)(*variant)
    numba_types: dict[object, Any] = {
        int: types.int64,
        Int64Pointer: types.CPointer(types.int64),
        Float64Pointer: types.CPointer(types.float64),
        BytePointer: types.CPointer(types.uint8),
    }
    if variant:
        numba_types[FloatPointer] = types.CPointer(getattr(types, variant[0]))
    signature = types.void(*(numba_types[hint] for name, hint in get_type_hints(kernel).items() if name != "return"))
    compiled = numba.cfunc(signature, **_OPTIONS)(kernel)

    code = llvm.parse_assembly(compiled.inspect_llvm())
    for function in code.functions:
        if function.name == compiled.native_name:
            function.name = "phifit_kernel"
        elif not function.is_declaration:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    target = get_target_cpu().create_target_machine()
    passes.run(code, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    # These symbols resolve in this process, but would crash one that loads the code without Numba.
    if symbols := [function.name for function in code.functions if function.name.startswith(("numba_", "NRT_"))]:
        raise RuntimeError(f"The kernel {name} may raise or allocate, which needs Numba's runtime: {symbols}.")
    rename_imports(code)
    return bytes(target.emit_object(code))
