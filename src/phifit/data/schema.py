"""The columns that a model was fitted on, and the encoding of any X by them.

Encoded rows keep the order of the user's columns, as numbers, days or codes. They are followed by a
missing indicator for each column that had several missing numbers in training.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phifit.data.cells import ColumnKind, read_cells, read_text_cells
from phifit.data.column_fitting import add_fill_values, add_missing_indicators, learn_columns, warn_of_exclusions
from phifit.data.columns import UNSEEN_CODE, Column, ColumnPolicy, ColumnRole
from phifit.data.errors import PACKAGE_DIRECTORY, name_column_in_errors
from phifit.data.inputs import FLOAT_DTYPES, InputTable, is_all_finite, read_input, require_finite
from phifit.data.sequences import pad_sequences
from phifit.graph.node import Array, Shape

_MAX_LISTED_VALUES = 5  # of each column in a warning


@dataclass
class Schema:
    """The encoding of X that a fit learned.

    Attributes
    ----------
    shape : tuple
        The shape of one row of X.
    columns : tuple of Column
        Empty if the rows are not vectors.
    is_ragged : bool
        Whether the rows are sequences of up to `shape[0]` steps, which `pad_sequences` encodes.
    """

    shape: Shape
    columns: tuple[Column, ...] = ()
    is_ragged: bool = False

    def __post_init__(self) -> None:
        has_names = self.columns and isinstance(self.columns[0].name, str)
        self.names = tuple(str(column.name) for column in self.columns) if has_names else None
        self._accepts_floats = {
            is_named: all(column.accepts_floats(is_named) for column in self.columns) for is_named in (False, True)
        }
        # Whether the encoding of finite floats is the identity.
        self.is_identity = self._accepts_floats[False] and not self.is_ragged
        self.is_identity &= all(column.indicator_position is None and not column.levels for column in self.columns)

    @staticmethod
    def from_table(
        table: InputTable, training_indexes: Array | None = None, *, policy: ColumnPolicy | None = None,
        frequencies: Array | None = None, label_counts: Sequence[Counter[str] | None] = (),
        unknown_masks: dict[int, Array] | None = None,
    ) -> tuple[Schema, Array]:  # fmt: skip
        """Return the schema fitted on the rows at `training_indexes`, and all rows encoded.

        `policy` gives each column's role in an estimator, and `frequencies` each row's observation count.
        If `table` is a sample, `label_counts` has the counts of all rows for each column.
        `unknown_masks` receives, by column position, a mask of the missing numbers that have no indicator.
        """
        if len(table.shape) > 1:
            schema = Schema(table.shape, is_ragged=table.lengths is not None)
            return schema, schema._encode_tensors(table)
        roles = policy(table.column_names) if policy else [ColumnRole.TRANSFORMED] * table.shape[0]
        columns, array = learn_columns(table, roles, training_indexes, frequencies, label_counts)
        is_complete = is_all_finite(array)
        imputed_columns = add_fill_values(columns, array, training_indexes, frequencies, is_complete)
        schema = Schema(table.shape, add_missing_indicators(imputed_columns, roles, len(table)))
        if not policy:  # an estimator warns once its schema is final
            warn_of_exclusions(schema.columns, roles)
        for column in schema.columns:
            if column.rare_row_count == 1:  # its row may have joined the first level since it was encoded
                np.maximum(array[:, column.position], column.fallback_code, out=array[:, column.position])
        if not (is_complete and schema.is_identity):
            array = schema._impute_missing(array, None, unknown_masks, warn=False)
        return schema, array

    def exclude_rows(self, array: Array, unknown_masks: dict[int, Array], weights: Array | None) -> Array | None:
        """Return the `weights` of the encoded training rows, with zero for each that `Column.has_excluded_row`."""
        for column in self.columns:
            if column.has_excluded_row:
                position = column.position
                is_excluded = (
                    unknown_masks.get(position, False) if column.missing_count else array[:, position] == UNSEEN_CODE
                )
                weights = np.where(is_excluded, 0.0, np.ones(len(array)) if weights is None else weights)
        return weights

    def encode(
        self, X: Any, model_name: str, unknown_masks: dict[int, Array] | None = None, *, warn: bool = True
    ) -> Array:
        """Return X as encoded floats, copying only if necessary. Errors name the model as `model_name`.

        `unknown_masks` receives, by column position, a mask of the unseen categories and unexpected missing values.
        """
        if (
            self.is_identity
            and type(X) is np.ndarray
            and X.shape[1:] == self.shape
            and X.dtype in FLOAT_DTYPES
            and len(X)
        ):
            return X if is_all_finite(X) else self._impute_missing(X, None, unknown_masks, warn=warn)
        excluded_names = [str(column.name) for column in self.columns if column.kind is ColumnKind.EXCLUDED]
        table = read_input(X, self.names, excluded_names)
        positions = tuple(map(str, range(len(self.columns))))
        if table.names and not self.names and set(table.names) == set(positions):
            table = read_input(X, positions)
        if len(self.shape) > 1:
            return self._encode_tensors(table, model_name)
        self._require_shape(table.shape, model_name)
        if isinstance(table.values, np.ndarray) and self._accepts_floats[table.names is not None]:
            return self._impute_missing(table.values, None, unknown_masks, warn=warn)
        array = np.zeros((len(table), len(self.columns)))
        unseen_labels = {}
        raw_columns = table.values.T if isinstance(table.values, np.ndarray) else table.values
        for column, raw_column in zip(self.columns, raw_columns, strict=True):
            with name_column_in_errors(column.name):
                if column.is_continuous:
                    array[:, column.position] = column.parse(read_cells(raw_column), table)
                elif column.kind is ColumnKind.CATEGORY:
                    texts = read_text_cells(raw_column)
                    array[:, column.position], is_unknown = column.encode_labels(texts)
                    listed_indexes = is_unknown.nonzero()[0][:_MAX_LISTED_VALUES]
                    unseen_labels[column.name] = [texts.labels[index] for index in listed_indexes]
        return self._impute_missing(array, unseen_labels, unknown_masks, warn=warn)

    def _encode_tensors(self, table: InputTable, model_name: str = "") -> Array:
        """Return the encoding of rows that are sequences or images."""
        values = np.atleast_3d(table.values) if self.is_ragged else np.asarray(table.values)
        if not (self.is_ragged and values.shape[1] <= self.shape[0] and values.shape[2:] == self.shape[1:]):
            self._require_shape(table.shape, model_name)
        if table.lengths is not None and not self.is_ragged:
            raise ValueError(
                f"The sequences of X differ in length, but {model_name} was fitted on {self.shape[0]} steps."
            )
        return self._impute_missing(pad_sequences(values, table.lengths, self.shape[0]) if self.is_ragged else values)

    def _require_shape(self, shape: Shape, model_name: str) -> None:
        if shape == self.shape:
            return
        if len(shape) == len(self.shape) == 1:
            hint = " Reshape your data with X.reshape(1, -1) if it is a single row." if shape == (1,) else ""
            raise ValueError(
                f"X has {shape[0]} features, but {model_name} is expecting {self.shape[0]} features as input.{hint}"
            )
        raise ValueError(
            f"The rows of X have shape {shape}, but {model_name} was fitted on rows of shape {self.shape}."
        )

    def _impute_missing(
        self,
        array: Array,
        unseen_labels: dict[Any, Any] | None = None,
        unknown_masks: dict[int, Array] | None = None,
        *,
        warn: bool = True,
    ) -> Array:
        """Impute missing values and append their indicators, with one warning for all values unseen in training."""
        if not self.columns:
            require_finite(array, "X")
            return array
        unseen_values = {
            name: [label or "missing" for label in labels] for name, labels in (unseen_labels or {}).items()
        }
        unknown_masks = {} if unknown_masks is None else unknown_masks
        indicator_count = sum(column.indicator_position is not None for column in self.columns)
        if indicator_count or not is_all_finite(array):
            array = np.concatenate([array, np.zeros((len(array), indicator_count), array.dtype)], axis=1)
            for column in self.columns:
                values = array[:, column.position]
                if (is_missing := np.isnan(values)).any() and not column.is_required:
                    values[is_missing] = column.fill_value
                    if column.indicator_position is None:
                        unseen_values[column.name] = [] if column.missing_count else ["missing"]
                        unknown_masks[column.position] = is_missing
                    else:
                        array[:, column.indicator_position] = is_missing
            require_finite(array, "X", self.names)
        for column in self.columns:
            values = array[:, column.position]
            if column.is_continuous and column.levels:
                unknown_masks[column.position] = ~np.isin(values, column.levels)
                unseen_values[column.name] = np.unique(values[unknown_masks[column.position]]).tolist()
            elif column.levels and unseen_values.get(column.name):
                unknown_masks[column.position] = values < 0
        listed_values = {name: values[:_MAX_LISTED_VALUES] for name, values in unseen_values.items() if values}
        if warn and listed_values:
            is_pooled = any(column.rare_row_count for column in self.columns if column.name in listed_values)
            description = "were absent or rare in training" if is_pooled else "training did not contain"
            warnings.warn(
                f"X has values that {description}, which count as neutral: {listed_values}.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
        return array
