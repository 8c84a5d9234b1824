"""Parsing and validation of the recordings of input and output signals."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from phifit.data.inputs import ColumnNames, convert_to_floats, read_input, require_finite, reshape_to_columns
from phifit.graph.node import Array

_MAX_LIST_CHANNELS = 8


def is_recording_list(signals: Any) -> bool:
    """Return whether `signals` has several recordings. A list of short, equally long lists is the rows of one."""
    if not isinstance(signals, list | tuple):
        return getattr(signals, "ndim", 0) == 3
    if not signals or not all(np.ndim(recording) for recording in signals):
        return False
    if any(np.ndim(recording) > 1 for recording in signals) or len({len(recording) for recording in signals}) > 1:
        return True
    return len(signals[0]) > (_MAX_LIST_CHANNELS if len(signals) > len(signals[0]) else 1)


def read_signals(
    signals: Any, argument_name: str, is_list: bool, names: ColumnNames | None = None
) -> tuple[list[Array], ColumnNames | None]:
    """Return each recording as `(samples, channels)`, and the channel names of data frames."""
    arrays: list[Array] = []
    for index, recording in enumerate(signals if is_list else [signals]):
        label = f"Recording {index} of {argument_name}" if is_list else argument_name
        if hasattr(recording, "columns"):
            table = read_input(recording, names)
            names = names or table.names
            recording = table.values
            if isinstance(recording, list):
                recording = np.column_stack([_read_channel(column, label) for column in recording])
        array = reshape_to_columns(convert_to_floats(recording, label)).astype(float)
        if array.ndim > 2 or (arrays and array.shape[1] != arrays[0].shape[1]):
            raise ValueError(
                f"{label} has shape {array.shape}. Each must be (samples, channels), with the same channels."
            )
        require_finite(array, label, names)
        arrays.append(array)
    return arrays, names


def _read_channel(column: nw.Series[Any], label: str) -> Array:
    if not column.dtype.is_temporal():
        with suppress(TypeError, ValueError):
            return np.asarray(column.to_numpy(), float)
    raise ValueError(
        f"Column {column.name!r} of {label} is not numeric: it has the type {column.dtype} and starts with "
        f"{column[0]!r}. Convert it to numbers or drop it. The samples are evenly spaced, so they need no time column."
    )


def require_matching_recordings(inputs: Sequence[Array], outputs: Sequence[Array], min_length: int) -> None:
    if len(inputs) != len(outputs):
        raise ValueError(f"u has {len(inputs)} recordings, but y has {len(outputs)}.")
    for index, (u, y) in enumerate(zip(inputs, outputs, strict=True)):
        location = f" in recording {index}" if len(inputs) > 1 else ""
        for name, signal, recordings in (("u", u, inputs), ("y", y, outputs)):
            if signal.shape[1] > sum(map(len, recordings)):
                raise ValueError(
                    f"{name} has shape {signal.shape}{location}, with more channels than samples. A recording must be "
                    "(samples, channels), so transpose it. Pass several recordings as a list."
                )
        if len(u) != len(y):
            raise ValueError(f"u has {len(u)} samples{location}, but y has {len(y)}.")
        if len(u) < min_length:
            raise ValueError(
                f"Dynamics needs at least {min_length} samples in a recording, but has {len(u)}{location}."
            )


def require_channel_count(signals: Sequence[Array], argument_name: str, count: int) -> None:
    if signals[0].shape[1] != count:
        raise ValueError(
            f"{argument_name} has shape {signals[0].shape}, but Dynamics was fitted on {count} channel(s)."
        )
