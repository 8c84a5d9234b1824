"""Encoding of local times and columns of X as the matrix `inputs`, which every term takes."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.formats import ColumnFormat
from phifit.forecasting.columns import is_missing
from phifit.forecasting.events import Event
from phifit.forecasting.regressors import BinaryRegressor, CategoricalRegressor, ExogenousRegressor, NumericRegressor
from phifit.forecasting.terms import LOCAL_TIME, TIME
from phifit.forecasting.times.time_axis import TimeAxis
from phifit.graph.node import Array


@dataclass(frozen=True)
class InputEncoder:
    """`missing_indicators` names the regressors whose missing values have an effect of their own."""

    time_axis: TimeAxis
    regressors: tuple[ExogenousRegressor, ...]
    events: tuple[Event, ...]
    missing_indicators: tuple[str, ...] = ()
    formats: dict[str, ColumnFormat] = field(default_factory=dict)

    def encode_rows(self, local_times: Array, columns: dict[str, Array]) -> Array:
        """Return `inputs`, with a warning for each column in which values are imputed."""
        self._match_columns(columns)
        for name, is_imputed in self.find_missing_values(columns, len(local_times)):
            if is_imputed.any():
                warnings.warn(
                    f"Column {name!r} of X lacks {is_imputed.sum()} values, which are imputed.",
                    skip_file_prefixes=(PACKAGE_DIRECTORY,),
                )
        return np.hstack(self.encode_blocks(local_times, columns))

    def find_missing_values(self, columns: dict[str, Array], row_count: int) -> Iterator[tuple[str, Array]]:
        """Yield each regressor's name, and a mask of the rows that lack it. A blank that means "off" is a value."""
        for regressor in self.regressors:
            if regressor.name not in columns:
                yield regressor.name, np.ones(row_count, bool)
            elif not (isinstance(regressor, BinaryRegressor | CategoricalRegressor) and regressor.accepts_blanks):
                yield regressor.name, is_missing(columns[regressor.name])

    def encode_blocks(self, local_times: Array, columns: dict[str, Array]) -> list[Array]:
        """Return the column blocks of `inputs`: the times, each regressor, each event and each missing indicator."""
        times = self.time_axis.to_steps(local_times)
        pairs = self._match_columns(columns)
        return [
            np.column_stack([times, local_times]),
            *(regressor.encode_values(times, values) for regressor, values in pairs),
            *(event.encode_times(local_times) for event in self.events),
            *(is_missing(columns[name])[:, None] for name in self.missing_indicators),
        ]

    def drop_rows(self) -> InputEncoder:
        """Return an encoder for later times that holds no rows of the history."""
        regressors = (
            regressor.drop_rows() if isinstance(regressor, NumericRegressor) else regressor
            for regressor in self.regressors
        )
        return replace(self, regressors=tuple(regressors))

    def perturb_unknown_averages(self, inputs: Array) -> Iterator[tuple[str, Array, Array]]:
        """For each numeric regressor whose moving averages some rows lack the history for, yield three values.

        They are its name, those rows of `inputs`, and a copy in which the averages are off by their typical error.
        """
        column = LOCAL_TIME + 1
        for regressor in self.regressors:
            if isinstance(regressor, NumericRegressor):
                errors = regressor.compute_unknown_fractions(inputs[:, TIME]) * np.sqrt(1 - regressor.correlation)
                is_unknown = errors.any(axis=1)
                rows = inputs[is_unknown]
                perturbed = rows.copy()
                perturbed[:, column + 1 : column + regressor.width] += errors[is_unknown]
                if rows.size:
                    yield regressor.name, rows, perturbed
            column += regressor.width

    def _match_columns(self, columns: dict[str, Array]) -> list[tuple[ExogenousRegressor, Array]]:
        names = [regressor.name for regressor in self.regressors]
        if missing_names := [name for name in names if name not in columns]:
            raise ValueError(f"The model needs the columns {missing_names} in X, with a value for each time.")
        return [(regressor, columns[regressor.name]) for regressor in self.regressors]
