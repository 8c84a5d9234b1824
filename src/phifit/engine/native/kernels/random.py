"""A counter-based random number generator."""

from typing import Any

import numpy as np

from phifit.engine.native.kernels.compiler import inline


@inline
def hash_splitmix64(counter: Any) -> Any:
    """Return 32 bits of the SplitMix64 output at index `counter`."""
    z = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB) >> np.uint64(32)


@inline
def draw_uniform(counter: Any) -> Any:
    """Return a uniform variate in [0, 1) for `counter`."""
    return np.int64(hash_splitmix64(counter)) * 2.0**-32
