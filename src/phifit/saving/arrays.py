"""Lossless packing of numeric arrays into flat tensors."""

import numpy as np

from phifit.graph.node import Array, Shape

_MIN_TRIANGULAR_SIZE = 8  # a smaller matrix saves too few bytes to be worth the check


def pack_array(array: Array) -> tuple[Array, bool]:
    """Return a flat tensor in the narrowest exact dtype, and whether it is the upper triangle of `array`."""
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1] >= _MIN_TRIANGULAR_SIZE
    is_triangular = is_square and not np.tril(array, -1).any()
    flat = array[np.triu_indices(len(array))] if is_triangular else array.ravel()
    for dtype in (np.float32,) if flat.dtype.kind == "f" else (np.int8, np.int16, np.int32):
        with np.errstate(all="ignore"):
            narrowed = flat.astype(dtype)
        if np.array_equal(narrowed, flat):
            return narrowed, is_triangular
    return flat, is_triangular


def unpack_array(tensor: Array, dtype: str, shape: Shape, is_triangular: bool) -> Array:
    """Return the array that `pack_array` packed. It is always a copy, since equal arrays share a tensor."""
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"a numeric array has dtype {dtype!r}")
    if not is_triangular:
        return tensor.astype(dtype).reshape(shape)
    if shape != shape[:1] * 2 or tensor.size != shape[0] * (shape[0] + 1) // 2:
        raise ValueError(f"a tensor of size {tensor.size} is not the upper triangle of shape {shape}")
    array = np.zeros(shape, dtype)
    array[np.triu_indices(shape[0])] = tensor
    return array
