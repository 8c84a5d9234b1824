"""Sequences of unequal length, padded to one array whose last channel is the step mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phifit.graph.node import Array


def is_ragged(values: Any) -> bool:
    """Return whether `values` is a collection of sequences of unequal length."""
    is_container = isinstance(values, list | tuple) or (
        getattr(values, "dtype", None) == np.dtype(object) and values.ndim == 1
    )
    if not (is_container and len(values) and _is_sequence(next(iter(values)))):
        return False
    return all(map(_is_sequence, values)) and len(set(map(len, values))) > 1


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or bool(getattr(item, "shape", ()))


def stack_sequences(sequences: Sequence[Any], name: str, dtype: Any = float) -> tuple[Array, Array]:
    """Return an array `(n, steps, ...)` and the lengths. Padding is cyclic, to preserve each sequence's statistics."""
    arrays = [np.asarray(sequence, dtype) for sequence in sequences]
    for index, array in enumerate(arrays):
        if not array.size or array.ndim > 2 or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"Sequence {index} of {name} has shape {array.shape}, and the first has {arrays[0].shape}. "
                "Each must be (steps, channels), with the same channels and at least one step."
            )
    lengths = np.array([len(array) for array in arrays])
    return np.stack([array[np.arange(lengths.max()) % len(array)] for array in arrays]), lengths


def pad_sequences(values: Array, lengths: Array | None, step_count: int) -> Array:
    """Return `values` padded cyclically to `step_count` steps, with the step mask as the last channel."""
    step_mask = np.arange(step_count) < (np.full(len(values), values.shape[1]) if lengths is None else lengths)[:, None]
    return np.concatenate([values[:, np.arange(step_count) % values.shape[1]], step_mask[..., None]], axis=2)


def trim_sequences(rows: Array, lengths: Array) -> list[Array]:
    """Return each of the `rows` without its padding."""
    return [row[:length] for row, length in zip(rows, lengths.astype(int).ravel(), strict=True)]
