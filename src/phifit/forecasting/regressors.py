"""Encoding and terms of the columns of X: splines for numbers, indicators for categories, and seasonal interactions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from scipy.linalg import solve_banded

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.missing import MISSING
from phifit.features.bases import Spline
from phifit.features.combinators import Columns, Product
from phifit.features.priors import Prior
from phifit.forecasting.anomalies import find_final_run
from phifit.forecasting.columns import is_missing
from phifit.forecasting.seasons import Season, SeasonalBasis
from phifit.forecasting.terms import DesignTerm
from phifit.forecasting.times.spacing import compute_nearest_distances
from phifit.graph.node import Array

MAX_LEVELS = 50
_MAX_INTERACTION_LEVELS = 8
_MIN_SPLINE_VALUES = 4  # distinct values
_VALUE_KNOTS = 8
_AVERAGE_KNOTS = 6
_INTERACTION_KNOTS = 4
_INSTANT_KNOTS = 7
# In interquartile ranges of the distinct values. Smaller resolves a skewed column better, and extrapolates more noise.
_MIN_KNOT_SPACING = 0.05
_TIME_CONSTANTS_IN_DAYS = (1 / 6, 1.5)
_TIME_CONSTANT_IN_STEPS = 2.0


@dataclass(frozen=True)
class CategoricalRegressor:
    """An indicator for each level. The blank is one of them if it is the column's usual value."""

    name: str
    levels: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.levels)

    @property
    def accepts_blanks(self) -> bool:
        return len(self.levels) == 1 or MISSING in self.levels

    def encode_values(self, times: Array, values: Array) -> Array:
        indicators = np.equal.outer(values, np.array(self.levels, str))
        if unseen_levels := np.unique(values[~indicators.any(axis=1) & ~is_missing(values)]).tolist():
            warnings.warn(
                f"Column {self.name!r} of X has the rare or new categories {unseen_levels}. "
                "They get no effect, since a category needs two times in the history.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
        return np.asarray(indicators, float)

    def build_terms(self, offset: int, inputs: Array, seasons: Sequence[Season]) -> list[DesignTerm]:
        """Return the terms, given the `offset` of this regressor's first column in `inputs`."""
        return build_indicator_terms(self.name, range(offset, offset + self.width), seasons) if self.levels else []


@dataclass(frozen=True)
class BinaryRegressor:
    """Zero at `reference_value`, the more frequent of a column's two values, and one at `active_value`.

    The reference is NaN in a column that has one value in some rows and is missing in the others.
    """

    name: str
    reference_value: float
    active_value: float
    width: ClassVar[int] = 1

    @property
    def accepts_blanks(self) -> bool:
        return bool(np.isnan(self.reference_value))

    def encode_values(self, times: Array, values: Array) -> Array:
        if self.accepts_blanks:
            return np.asarray(values[:, None] == self.active_value, float)
        difference = self.active_value - self.reference_value
        return np.nan_to_num((values[:, None] - self.reference_value) / (difference or np.inf))

    def build_terms(self, offset: int, inputs: Array, seasons: Sequence[Season]) -> list[DesignTerm]:
        return build_indicator_terms(self.name, [offset], seasons)


@dataclass(frozen=True)
class NumericRegressor:
    """A standardised number and its exponential moving averages, which model a lagged response.

    `time_constants` are in steps. The averages continue from the history's `values`, whose mean, standard deviation,
    lag-one correlation and longest time gap are stored. After `drop_rows` only the last value is left, and
    `last_averages` holds the averages at its time.
    """

    name: str
    time_constants: tuple[float, ...]
    times: Array
    values: Array
    mean: float
    std: float
    correlation: float
    max_gap: float
    last_averages: Array | None = None

    @staticmethod
    def from_history(name: str, time_constants: tuple[float, ...], times: Array, values: Array) -> NumericRegressor:
        return NumericRegressor(
            name,
            time_constants,
            times,
            values,
            mean=float(values.mean()),
            std=float(values.std()),
            correlation=float(max(1 - np.mean(np.diff(values) ** 2) / (2 * values.var()), 0.0)),
            max_gap=float(np.diff(times).max()),
        )

    @property
    def width(self) -> int:
        return 1 + len(self.time_constants)

    def compute_unknown_fractions(self, times: Array) -> Array:
        """Return each moving average's weight on the part of the gap before `times` that exceeds any in the history."""
        known_times = np.union1d(self.times, times)
        previous_times = known_times[np.maximum(np.searchsorted(known_times, times) - 1, 0)]
        excess_gaps = np.maximum((times - previous_times - self.max_gap).round(), 0)
        return np.asarray(-np.expm1(-excess_gaps[:, None] / self.time_constants))

    def drop_rows(self) -> NumericRegressor:
        """Return the regressor with only the state that later times need."""
        if self.last_averages is not None:
            return self
        last_value = self.values[self.times == self.times[-1]].mean(keepdims=True)
        averages = self.mean + self.std * self.encode_values(self.times[-1:], last_value)[0, 1:]
        return replace(self, times=self.times[-1:], values=last_value, last_averages=averages)

    def encode_values(self, times: Array, values: Array) -> Array:
        is_present = ~is_missing(values)
        is_retained = ~np.isin(self.times, times[is_present])
        all_times = np.concatenate([self.times[is_retained], times[is_present]])
        all_values = np.concatenate([self.values[is_retained], values[is_present]])
        known_times, time_indexes = np.unique(all_times, return_inverse=True)
        means = np.bincount(time_indexes, all_values) / np.bincount(time_indexes)
        if not is_present.all():
            values = np.where(is_present, values, self._impute_values(times, known_times, means))
        # Each row updates the average at the previous time, so rows at one time do not affect each other.
        previous = np.searchsorted(known_times, times) - 1
        gaps = np.where(previous < 0, np.inf, times - known_times[previous])
        columns = [values]
        for index, time_constant in enumerate(self.time_constants):
            decay = np.exp(-np.diff(known_times, prepend=-np.inf) / time_constant)
            increments = (1 - decay) * means
            if self.last_averages is not None:
                decay[known_times == self.times[0]] = 0
                increments[known_times == self.times[0]] = self.last_averages[index]
            averages = solve_banded((1, 0), [np.ones(len(decay)), -np.roll(decay, -1)], increments)
            columns.append(values + np.exp(-gaps / time_constant) * (averages[previous] - values))
        return np.asarray((np.column_stack(columns) - self.mean) / self.std)

    def _impute_values(self, times: Array, known_times: Array, known_values: Array) -> Array:
        """Interpolate linearly, and shrink towards the mean with the distance from the nearest known value."""
        weights = self.correlation ** compute_nearest_distances(known_times, times)
        return np.asarray(self.mean + weights * (np.interp(times, known_times, known_values) - self.mean))

    def build_terms(self, offset: int, inputs: Array, seasons: Sequence[Season]) -> list[DesignTerm]:
        columns = range(offset, offset + self.width)
        terms = [DesignTerm.from_shape(self.name, Columns(column), 1, is_fixed_effect=True) for column in columns]
        if len(np.unique(self.values)) < _MIN_SPLINE_VALUES:
            return terms
        terms.append(self._build_spline(offset, inputs, _VALUE_KNOTS))
        terms += [self._build_spline(column, inputs, _AVERAGE_KNOTS) for column in columns[1:]]
        if base_season := _get_base_season(seasons):  # interactions need the row count of sub-daily data
            for column in columns[:2]:
                terms.append(self._build_spline(column, inputs, _INTERACTION_KNOTS, base_season.build_basis(3)))
            yearly_bases = (season.build_basis(1) for season in seasons if season.name == "yearly")
            terms += [self._build_spline(offset, inputs, _INTERACTION_KNOTS, basis) for basis in yearly_bases]
        return terms

    def _build_spline(
        self, column: int, inputs: Array, knot_count: int, basis: SeasonalBasis | None = None
    ) -> DesignTerm:
        """Return a spline of `column`, or its interaction with a seasonal `basis`."""
        interquartile_range = np.ptp(np.quantile(np.unique(self.values), [0.25, 0.75])) / self.std
        knots = _select_knots(inputs[:, column], knot_count, _MIN_KNOT_SPACING * interquartile_range)
        spline = Columns(column) >> Spline(knots)
        features, width = (Product(spline, basis[0]), basis[1]) if basis else (spline, 1)
        return DesignTerm.from_shape(
            self.name, features, len(knots) + 1, width, prior=Prior.SMOOTH, is_fixed_effect=True
        )


@dataclass(frozen=True)
class InstantRegressor:
    """A number without a lagged response, as the series of a panel share it. A missing value stays NaN.

    Its columns are the number, its logarithm if `log_floor` is positive, and a hinge at each of the `knots`.
    """

    name: str
    mean: float
    std: float
    log_floor: float
    knots: Array

    @staticmethod
    def from_values(name: str, values: Array) -> InstantRegressor:
        # Below half of the smallest typical value, the logarithm would extrapolate without bound.
        log_floor = float(np.quantile(values[values > 0], 0.001) / 2) if values.min() >= 0 else 0.0
        knots = _select_knots(values, _INSTANT_KNOTS, _MIN_KNOT_SPACING * values.std())[1:-1]
        return InstantRegressor(name, float(values.mean()), float(values.std()), log_floor, knots)

    @property
    def width(self) -> int:
        return 2 + len(self.knots)

    def encode_values(self, times: Array, values: Array) -> Array:
        logarithms = np.log(np.maximum(values, self.log_floor) / self.mean) if self.log_floor else 0 * values
        hinges = np.maximum(values[:, None] - self.knots, 0) / self.std
        return np.column_stack([(values - self.mean) / self.std, logarithms, hinges])

    def build_terms(self, offset: int, inputs: Array, seasons: Sequence[Season]) -> list[DesignTerm]:
        blocks = ([offset], [offset + 1], range(offset + 2, offset + self.width))
        return [DesignTerm.from_shape(self.name, Columns(*columns), len(columns)) for columns in blocks if columns]


ExogenousRegressor = CategoricalRegressor | BinaryRegressor | NumericRegressor | InstantRegressor


def build_regressor(name: str, times: Array, values: Array, seasons: Sequence[Season]) -> ExogenousRegressor:
    is_present = ~is_missing(values)
    distinct, counts = np.unique(values[is_present], return_counts=True)
    if values.dtype.kind == "U":
        if len(distinct) > MAX_LEVELS:
            raise ValueError(f"Column {name!r} of X has {len(distinct)} categories. The limit is {MAX_LEVELS}.")
        # The label of a single row would identify that row in a model file, and its effect would reveal the target.
        levels = tuple(level for level in distinct.tolist() if np.ptp(times[values == level]) > 0)
        return CategoricalRegressor(
            name, (MISSING, *levels) if len(levels) > 1 and _is_mostly_blank(values) else levels
        )
    if len(distinct) < 2 and not is_present.all():
        return BinaryRegressor(name, np.nan, float(distinct[0]) if is_present.any() else np.nan)
    if len(distinct) <= 2:
        reference_value, active_value = distinct[np.argsort(-counts, kind="stable")[[0, -1]]].tolist()
        return BinaryRegressor(name, reference_value, active_value)
    time_constants: tuple[float, ...] = (_TIME_CONSTANT_IN_STEPS,)
    if seasons and seasons[0].name == "daily":
        time_constants = tuple(days * seasons[0].period for days in _TIME_CONSTANTS_IN_DAYS)
    return NumericRegressor.from_history(name, time_constants, times[is_present], values[is_present])


def needs_missing_indicator(values: Array) -> bool:
    """Return whether a column's missing values get an effect of their own.

    A column with one value is its own indicator. If most missing values are at the end, an indicator would be
    confounded with the level.
    """
    missing = is_missing(values)
    trailing_count = find_final_run(missing).sum()
    has_several_values = len(np.unique(values[~missing])) > 1
    return bool(missing.sum() > 2 * trailing_count and has_several_values and not _is_mostly_blank(values))


def _is_mostly_blank(values: Array) -> bool:
    """Return whether `values` are labels and over half are blank, as a promotion's type is between promotions."""
    return bool(values.dtype.kind == "U" and is_missing(values).mean() > 0.5)


def build_indicator_terms(name: str, columns: Sequence[int], seasons: Sequence[Season]) -> list[DesignTerm]:
    """Return the main effect of indicator `columns`, and their interactions with the daily and weekly seasons."""
    # A single indicator is unpenalised, so its interactions get only what the main effect cannot explain.
    prior = Prior.RIDGE if len(columns) > 1 else Prior.UNPENALIZED
    terms = [DesignTerm.from_shape(name, Columns(*columns), len(columns), prior=prior, is_fixed_effect=True)]
    if len(columns) > _MAX_INTERACTION_LEVELS:
        return terms
    base_season = _get_base_season(seasons)
    bases = [base_season.build_basis(8)] if base_season else []
    bases += [season.build_basis(3) for season in seasons if season.name == "weekly"]
    for harmonics, width in bases:
        interaction = Product(Columns(*columns), harmonics)
        terms.append(DesignTerm.from_shape(name, interaction, len(columns) * width, is_fixed_effect=True))
    return terms


def _select_knots(values: Array, knot_count: int, min_spacing: float) -> Array:
    """Return the extremes of `values`, and the inner quantiles that are over `min_spacing` from any other knot.

    A moving average converges to a value that is held constant, so its quantiles nearly tie. The slope within such a
    knot interval is noise divided by a tiny width, and the spline would extrapolate it.
    """
    first, *inner_quantiles, last = np.quantile(values, np.linspace(0, 1, knot_count)).round(9)
    knots = [first]
    for quantile in inner_quantiles:
        if min(quantile - knots[-1], last - quantile) > min_spacing:
            knots.append(quantile)
    return np.array([*knots, last])


def _get_base_season(seasons: Sequence[Season]) -> Season | None:
    """Return the shortest season, if it is the daily one or has no calendar name."""
    return seasons[0] if seasons and seasons[0].name not in ("weekly", "monthly", "yearly") else None
