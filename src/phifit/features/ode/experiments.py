"""Validation that the columns which an integration reads are constants of experiments, not functions of time."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from phifit.data.cells import read_text_cells
from phifit.data.columns import UNSEEN_CODE
from phifit.data.inputs import read_input
from phifit.data.schema import Schema
from phifit.features.grouping import find_group_column
from phifit.graph.node import Array

type ColumnKey = str | int

_SPACING_TOLERANCE = 1e-3  # relative; allows for the rounding of a regular grid


@dataclass(frozen=True)
class ConstantColumns:
    """The columns `keys`, which had one value in each group of `group_keys` in the training rows."""

    keys: tuple[ColumnKey, ...]
    time_key: ColumnKey
    group_keys: tuple[ColumnKey, ...]

    def validate_rows(self, X: Any, encoded: Array, schema: Schema) -> None:
        """Raise ValueError if a column varies in a group, unless each of its values occurs at each time."""
        labels: list[Array] = []
        times = encoded[:, find_group_column(self.time_key, schema).position]
        for key in self.keys:
            values = encoded[:, find_group_column(key, schema).position]
            if (values == values[0]).all():
                continue
            labels = labels or [_read_labels(X, encoded, schema, group_key) for group_key in self.group_keys]
            if not all(starmap(_is_grid, _find_varying_groups(times, values, labels))):
                raise ValueError(f"{_describe_varying_column(key)} Or predict each value in a separate call.")


def require_constant_columns(
    times: Array,
    columns: Mapping[ColumnKey, Array],
    group_keys: Collection[ColumnKey],
    rate_keys: Collection[ColumnKey],
    setup_keys: Collection[ColumnKey],
) -> tuple[ColumnKey, ...]:
    """Raise ValueError if a column may vary during an experiment. Return those that are constant in each group.

    A table alone cannot distinguish an input from interleaved experiments. So a column of `rate_keys` must be constant
    in each group of `group_keys`. Any other column is rejected if the table looks like a time series or an event log.
    """
    constant_keys = []
    for key in dict.fromkeys([*rate_keys, *setup_keys]):
        labels = [columns[group_key] for group_key in group_keys if group_key != key]
        groups = _find_varying_groups(times, columns[key], labels)
        if key in group_keys:
            if groups and all(starmap(_is_time_series, groups)):
                raise ValueError(
                    f"The groups of by={key!r} follow each other in time, but ODE integrates each group from "
                    "start_time, as a separate experiment. For a parameter that changes at a known time, write "
                    f"np.where(t < change_time, before, after) in rhs. {_describe_declaration(key)}"
                )
        elif not groups:
            constant_keys.append(key)
        elif key in rate_keys or all(starmap(_is_function_of_time, groups)) or any(starmap(_is_event_log, groups)):
            raise ValueError(_describe_varying_column(key))
    return tuple(constant_keys)


def _describe_varying_column(key: ColumnKey) -> str:
    return (
        f"The column {key!r} has several values, but ODE holds a row's value constant from start_time. For "
        f"an input that varies in time, remove it from X and write np.interp(t, times, values) in rhs, where "
        f"times and values are arrays of the time and of {key!r}. List boluses in doses, as "
        f"(time, state index, amount). {_describe_declaration(key)}"
    )


def _describe_declaration(key: ColumnKey) -> str:
    return f"If each value is a separate experiment, pass constant_columns=[{key!r}]."


def _read_labels(X: Any, encoded: Array, schema: Schema, key: ColumnKey) -> Array:
    """Return a code for each row's group. New groups share one code in `encoded`, so they are read from X."""
    column = find_group_column(key, schema)
    codes = encoded[:, column.position]
    if column.is_continuous or UNSEEN_CODE not in codes:
        return codes
    table = read_input(X, (str(column.name),))
    raw_columns = table.values.T if isinstance(table.values, np.ndarray) else table.values
    return read_text_cells(raw_columns[0 if table.names else column.position]).codes


def _find_varying_groups(times: Array, values: Array, labels: list[Array]) -> list[tuple[Array, Array]]:
    """Return the times and the values of each combination of `labels` that has several values."""
    codes = np.unique(np.column_stack([np.zeros(len(times)), *labels]), return_inverse=True, axis=0)[1].ravel()
    order = codes.argsort()
    groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(times) else []
    return [(times[rows], values[rows]) for rows in groups if np.ptp(values[rows]) > 0]


def _is_grid(times: Array, values: Array) -> bool:
    """Return whether each value occurs at each time."""
    return len(np.unique(times + 1j * values)) == len(np.unique(times)) * len(np.unique(values))


def _is_event_log(times: Array, values: Array) -> bool:
    """Return whether a minority of the rows, at a minority of the times, is nonzero, as in NONMEM's AMT column."""
    event_times = times[values != 0]
    return 2 * len(event_times) < len(times) and 2 * len(np.unique(event_times)) < len(np.unique(times))


def _is_function_of_time(times: Array, values: Array) -> bool:
    order = times.argsort()
    return not np.diff(values[order])[np.diff(times[order]) == 0].any()


def _is_time_series(times: Array, values: Array) -> bool:
    """Return whether each time has one value, and the values are consecutive periods or the times are regular."""
    unique_times, indexes = np.unique(times, return_index=True)
    if not _is_function_of_time(times, values):
        return False
    steps = np.diff(unique_times)
    is_consecutive = np.count_nonzero(np.diff(values[indexes])) < len(np.unique(values))
    return bool(is_consecutive or np.ptp(steps) < _SPACING_TOLERANCE * steps.min())
