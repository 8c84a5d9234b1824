"""XLA's compiler options for our functions, and the persistent cache of their executables."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from phifit.engine.cache_directory import open_cache_directory

# Autotuning Triton's matrix products took 10 to 17 s of a first fit on an H100, and cuBLAS was as fast.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with our compiler options, which thus do not apply to the user's own functions."""
    return jax.jit(function, compiler_options=_COMPILER_OPTIONS)


class _CompilationCache:
    """Enables JAX's persistent cache in our cache directory, unless the user has configured a directory.

    JAX's cache is global, so overlapping threads share one activation, and the last to exit restores the settings.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._cleanup = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            is_configured = jax.config.jax_compilation_cache_dir is not None
            if not is_configured and (directory := open_cache_directory("xla")):
                self._cleanup.callback(reset_cache)
                self._override_option("jax_compilation_cache_dir", str(directory))
                # Most of our functions compile in less than JAX's default minimum of one second.
                self._override_option("jax_persistent_cache_min_compile_time_secs", 0)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._cleanup.close()

    def _override_option(self, name: str, value: object) -> None:
        self._cleanup.callback(jax.config.update, name, getattr(jax.config, name))
        jax.config.update(name, value)  # type: ignore[no-untyped-call, unused-ignore]


compilation_cache = _CompilationCache()
