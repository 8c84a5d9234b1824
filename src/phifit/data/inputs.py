"""Conversion and validation of arrays, lists, series and data frames."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from phifit.data.cells import exceeds_exact_integers
from phifit.data.formats import ColumnFormat
from phifit.data.lazy_pandas import pd
from phifit.data.sequences import is_ragged, stack_sequences
from phifit.graph.node import Array, Shape

ColumnNames = tuple[str, ...]
_MAX_DOT_CHECK_SIZE = 1000  # up to this size, one dot product tests for finiteness faster than min and max
_MAX_SMALL_FRAME_ROW_COUNT = 8  # with more rows, boxing each cell costs more than a series for each column
_FORMATS_ATTRIBUTE = "phifit.formats"
FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


@dataclass(frozen=True)
class InputTable:
    """X before encoding. `values` has shape `(rows, ...)` if X holds only numbers, and else lists its raw columns."""

    values: Array | list[Any]
    names: ColumnNames | None = None
    is_one_dimensional: bool = False  # whether X had one dimension
    lengths: Array | None = None  # of its sequences, if they differ
    formats: Mapping[str | int, ColumnFormat] = field(default_factory=dict)  # of columns that are parsed already

    @property
    def column_names(self) -> Sequence[str | int]:
        """The names, or else the positions."""
        return self.names or range(self.shape[0])

    @property
    def shape(self) -> Shape:
        return self.values.shape[1:] if isinstance(self.values, np.ndarray) else (len(self.values),)

    def __len__(self) -> int:
        return len(self.values if isinstance(self.values, np.ndarray) else self.values[0])


class _AttachedFormats(dict[str | int, ColumnFormat]):
    def __deepcopy__(self, memo: object) -> _AttachedFormats:
        """pandas copies a frame's `attrs` for each column that is read, which would take quadratic time."""
        return self


def attach_formats(frame: pd.DataFrame, formats: Mapping[str | int, ColumnFormat]) -> pd.DataFrame:
    """Mark the columns of `frame` as parsed by `formats`, which a schema that is learned from it then stores."""
    frame.attrs[_FORMATS_ATTRIBUTE] = _AttachedFormats(formats)
    return frame


def get_attached_formats(frame: Any) -> Mapping[str | int, ColumnFormat]:
    return frame.attrs.get(_FORMATS_ATTRIBUTE, {}) if nw.dependencies.is_pandas_dataframe(frame) else {}


def read_input(X: Any, expected_names: ColumnNames | None = None, optional_names: Sequence[str] = ()) -> InputTable:
    """Return X as an `InputTable`, without copying floats.

    From a data frame, `expected_names` selects the columns, of which it may lack the `optional_names` ones.
    """
    if expected_names and (table := _read_small_frame(X, expected_names)) is not None:
        return table
    if expected_names and not isinstance(X, np.ndarray):
        X = _join_named_rows(X, expected_names)
    if isinstance(X, np.ndarray | np.void) and X.dtype.names:
        X = _split_records(np.atleast_1d(X))
    if is_ragged(X):
        values, lengths = stack_sequences(X, "X")
        return InputTable(np.atleast_3d(values), lengths=lengths)
    if not isinstance(X, np.ndarray):
        require_in_memory(X)
        is_mapping = isinstance(X, Mapping) and not hasattr(X, "shape")  # a sparse matrix may be a mapping too
        if is_mapping or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
            X = pd.DataFrame([X] if is_mapping and not any(map(np.ndim, X.values())) else X)
        if isinstance(frame := nw.from_native(X, pass_through=True), nw.LazyFrame):
            frame = frame.collect()
        if isinstance(frame, nw.DataFrame):
            table = _read_frame(frame, expected_names, optional_names)
            return replace(table, formats=formats) if (formats := get_attached_formats(X)) else table
        if hasattr(X, "__arrow_c_stream__") and hasattr(X, "column_names"):
            return _read_frame(nw.from_arrow(X, backend="pyarrow"), expected_names, optional_names)
        if nw.dependencies.is_pandas_index(X):
            X = X.to_series()
        if nw.dependencies.is_into_series(X):
            series = nw.from_native(X, series_only=True)
            _require_nonempty((len(series),), "X")
            return InputTable([series], is_one_dimensional=True)
        if isinstance(X, list | tuple):
            array = np.asarray(X)
            is_rounded = array.dtype.kind == "f" and exceeds_exact_integers(array)
            X = array if array.dtype.kind in "biufcMm" and not is_rounded else np.asarray(X, object)
    if isinstance(X, np.ndarray) and X.ndim in (1, 2) and X.size and not _converts_to_floats(X):
        return InputTable(list(reshape_to_columns(X).T), is_one_dimensional=X.ndim == 1)
    array = convert_to_floats(X, "X")
    return InputTable(reshape_to_columns(array), is_one_dimensional=array.ndim == 1)


def _read_small_frame(X: Any, expected_names: ColumnNames) -> InputTable | None:
    """Return a pandas frame of a few numbers and strings without a series for each column, or None for any other X."""
    if not nw.dependencies.is_pandas_dataframe(X) or not 0 < len(X) <= _MAX_SMALL_FRAME_ROW_COUNT:
        return None
    indexes = {label: index for index, label in enumerate(X.columns.tolist())}
    if X.attrs or len(indexes) < X.shape[1] or not all(name in indexes for name in expected_names):
        return None
    cells = X.to_numpy(object)[:, [indexes[name] for name in expected_names]]
    types = [set(map(type, column)) for column in cells.T.tolist()]
    if not set().union(*types) <= {float, int, bool, str}:
        return None
    if all(column_types == {float} for column_types in types):
        return InputTable(cells.astype(float), expected_names)
    columns = [
        column.astype(float) if kinds == {float} else column for column, kinds in zip(cells.T, types, strict=True)
    ]
    return InputTable(columns, expected_names)


def _join_named_rows(X: Any, expected_names: ColumnNames) -> Any:
    """Return a data frame if X is a row such as `frame.iloc[0]` or a list of them, and otherwise X."""
    rows = X if isinstance(X, list | tuple) else [X]
    if not rows or not all(map(nw.dependencies.is_pandas_series, rows)) or rows[0].name in expected_names:
        return X
    index = rows[0].index
    has_names = index.inferred_type in ("string", "mixed-integer") and any(name in index for name in expected_names)
    return pd.DataFrame(list(rows)) if has_names else X


def _split_records(records: Array) -> dict[str, Array]:
    """Return the columns of a structured array by their field names, in native byte order as pandas requires."""
    columns = {name: records[name] for name in records.dtype.names or ()}
    for name, column in columns.items():
        if column.ndim != 1 or column.dtype.names:
            raise ValueError(
                f"Field {name!r} of X must hold one value in each row, but has shape {column.shape} and dtype "
                f"{column.dtype}. Give each value a separate field."
            )
    return {name: column.astype(column.dtype.newbyteorder("="), copy=False) for name, column in columns.items()}


def _converts_to_floats(array: Array) -> bool:
    """Return whether the array holds only numbers, and no integers that a float would round."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        return not exceeds_exact_integers(array)
    return array.dtype.kind not in "OUSTMm"


def require_in_memory(X: Any) -> None:
    if hasattr(X, "__dask_graph__"):
        raise TypeError("Only fitting and prediction accept a Dask collection. Compute X, or a sample of it.")


def _read_frame(
    frame: nw.DataFrame[Any], expected_names: ColumnNames | None, optional_names: Sequence[str]
) -> InputTable:
    _require_nonempty(frame.shape, "X")
    labels = frame.columns
    names = tuple(map(str, labels))
    is_named = any(label != index for index, label in enumerate(list[Any](labels)))  # pandas' defaults are positions
    if expected_names and names != expected_names and (is_named or set(names) == set(expected_names)):
        indexes = dict.fromkeys(optional_names, 0) | {name: index for index, name in enumerate(names)}
        if missing_names := [name for name in expected_names if name not in indexes]:
            raise ValueError(f"X lacks the columns {missing_names} that the model was fitted on. It has {list(names)}.")
        return InputTable([frame.get_column(labels[indexes[name]]) for name in expected_names], expected_names)
    dtypes = frame.schema.values()
    if all(dtype.is_numeric() for dtype in dtypes) and (array := frame.to_numpy()).dtype != object:
        is_exact = all(dtype.is_float() for dtype in dtypes) or not exceeds_exact_integers(array)
        if is_exact:
            return InputTable(convert_to_floats(array, "X"), names if is_named else None)
    return InputTable(list(frame.iter_columns()), names if is_named else None)


def convert_to_floats(values: Any, name: str) -> Array:
    """Return `values` as a float32 or float64 array with at least one row. Errors call the argument `name`."""
    if type(values) is np.ndarray and values.dtype in FLOAT_DTYPES and values.ndim and values.size:
        return values
    if type(values) is np.ndarray and values.dtype.kind in "biu" and values.ndim and values.size:
        return values.astype(float)
    if np.ma.is_masked(values):
        values = np.ma.filled(values.astype(float), np.nan)
    if (kind := getattr(getattr(values, "dtype", None), "kind", None)) == "c":
        raise ValueError(f"Complex data not supported: give the real and imaginary parts of {name} as two columns.")
    if kind in ("M", "m"):
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers, such as days.")
    from sklearn.utils import check_array  # slow to import

    options = {"ensure_2d": len(getattr(values, "shape", ())) == 2, "allow_nd": True, "ensure_all_finite": False}
    array: Array = check_array(values, dtype=FLOAT_DTYPES, input_name=name, ensure_min_samples=0, **options)
    _require_nonempty(array.shape, name)
    return array


def _require_nonempty(shape: Shape, name: str) -> None:
    if not shape or not all(shape):
        raise ValueError(f"{name} is empty or a single number: its shape is {shape}. It needs at least one row.")


def require_length(length: int, name: str, row_count: int) -> None:
    if length != row_count:
        raise ValueError(f"X and {name} have inconsistent numbers of samples: {row_count} rows and {length}.")


def is_all_finite(array: Array) -> bool:
    has_finite_norm = array.size <= _MAX_DOT_CHECK_SIZE and math.isfinite(
        np.vdot(array, array)
    )  # a fifth of the time for one row
    return has_finite_norm or (math.isfinite(array.min()) and math.isfinite(array.max()))


def require_finite(array: Array, name: str, column_names: Sequence[str] | None = None) -> None:
    """Raise a ValueError with the row and column of the first NaN or infinity in the argument `name`."""
    if is_all_finite(array):
        return
    invalid_indexes = np.argwhere(~np.isfinite(array))
    row, *inner_index = invalid_indexes[0].tolist()
    location = f"row {row}"
    if inner_index:
        location += f", column {column_names[inner_index[0]] if column_names else inner_index[-1]!r}"
    cause = "NaN (a missing value)" if np.isnan(array[tuple(invalid_indexes[0])]) else "infinity"
    suffix = f" and {len(invalid_indexes) - 1} more that are not finite" if len(invalid_indexes) > 1 else ""
    raise ValueError(f"{name} contains {cause} at {location}{suffix}. Remove those rows or impute the values.")


def reshape_to_columns(array: Array) -> Array:
    """Return a one-dimensional `array` as one column, and any other unchanged."""
    return array[:, None] if array.ndim == 1 else array
