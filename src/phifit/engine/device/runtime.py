"""GPU discovery, and the scoped JAX configuration of the GPU executor."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from phifit.extras import import_optional_dependency

DeviceArray = Any

_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@cache
def get_gpu() -> Any:
    """Return the first CUDA device. Raise an error that names the missing requirement if there is none."""
    jax = import_optional_dependency("jax", "cuda", "device='cuda'")
    try:
        with _disable_preallocation():
            return jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "device='cuda' needs an NVIDIA GPU, but JAX finds none. If there is one, check its driver and install "
            "phifit's 'cuda' extra: pip install 'jax[cuda13]'. Its wheels are for Linux only, which includes WSL 2. "
            "Otherwise set device='cpu'."
        ) from error


@contextmanager
def _disable_preallocation() -> Iterator[None]:
    """Stop JAX from preallocating 75% of GPU memory, which would starve the other workers of a parallel search."""
    if _PREALLOCATE_VARIABLE in os.environ:
        yield
        return
    os.environ[_PREALLOCATE_VARIABLE] = "false"
    try:
        yield
    finally:
        os.environ.pop(_PREALLOCATE_VARIABLE, None)


def wait_until_ready(arrays: Iterable[DeviceArray | None]) -> None:
    for array in arrays:
        if array is not None:
            array.block_until_ready()


@contextmanager
def use_device() -> Iterator[None]:
    """Select the GPU, enable float64 and disable TF32 matrix products, for the current thread only."""
    device = get_gpu()
    import jax

    from phifit.engine.device.compilation import compilation_cache

    with (
        compilation_cache,
        jax.default_device(device),
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either one
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError("The GPU has too little free memory for these rows and this model.") from error
