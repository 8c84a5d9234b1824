"""The time axis, the seasons and the terms that all series of a panel use."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, cast

import numpy as np

from phifit.features.activations import Tanh
from phifit.features.combinators import Columns, Product
from phifit.forecasting.encoder import InputEncoder
from phifit.forecasting.events import build_events
from phifit.forecasting.history import History
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.transforms import SeriesTransforms
from phifit.forecasting.regressors import CategoricalRegressor, InstantRegressor, NumericRegressor, build_regressor
from phifit.forecasting.seasons import Season
from phifit.forecasting.specification import (
    LinearTrend,
    fit_user_features,
    require_distinct_name,
    require_feature_count,
    select_seasons,
)
from phifit.forecasting.terms import TREND, DesignTerm, build_design, compute_column_offsets
from phifit.graph.node import Array

_MAX_ADAPTIVE_HARMONICS = 8  # a filter's time is quadratic in this
_DAILY_INTERACTION_HARMONICS = 4
_MAX_INTERACTING_REGRESSORS = 6  # the number of pairs is quadratic in this
_MAX_FEATURES_WITH_INTERACTIONS = 320  # they are optional, and time is quadratic in this
MAX_FEATURES = 400  # each series holds a square matrix of this size


@dataclass(frozen=True)
class PanelSpec:
    """Each series' filter estimates the weights of `adaptive_terms`: a slope, and harmonics of any first season.

    The weights of `fixed_terms` are constant in time. `dropped_seasons` is as in `ForecastSpec`.
    """

    encoder: InputEncoder
    seasons: tuple[Season, ...]
    adaptive_terms: tuple[DesignTerm, ...]
    fixed_terms: tuple[DesignTerm, ...]
    dropped_seasons: dict[str, float]

    @property
    def terms(self) -> tuple[DesignTerm, ...]:
        return self.adaptive_terms + self.fixed_terms

    @property
    def feature_names(self) -> Array:
        """The name of the term of each column of the design matrix."""
        return np.repeat([term.name for term in self.terms], [term.width for term in self.terms])

    @property
    def span(self) -> float:
        """The steps over which the slope's feature rises by one."""
        return cast(LinearTrend, self.adaptive_terms[0].features).span

    @property
    def adaptive_season(self) -> Season | None:
        return cast(Season, self.adaptive_terms[1].features) if self.seasons else None

    @property
    def shortest_period(self) -> float:
        """In steps, or 0 without a season."""
        return self.seasons[0].period if self.seasons else 0.0

    @property
    def daily_season(self) -> Season | None:
        return next((season for season in self.seasons if season.name == "daily"), None)

    @property
    def indicator_mask(self) -> Array:
        """Whether each column of `inputs` after the times is 0 or 1."""
        regressors = self.encoder.regressors
        mask = [not isinstance(regressor, InstantRegressor) for regressor in regressors for _ in range(regressor.width)]
        return np.array(mask + [True] * sum(len(event.starts) for event in self.encoder.events), bool)

    def encode_rows(self, rows: PanelRows) -> Array:
        return np.hstack(self.encoder.encode_blocks(rows.history.local_times, rows.history.columns))

    def build_design(self, inputs: Array) -> Array:
        """Return the features of `terms`. Those that depend on a NaN in `inputs` are NaN."""
        is_incomplete = np.isnan(inputs).any(axis=1)
        if not is_incomplete.any():
            return build_design(self.terms, inputs)
        # A feature function would add missing-value indicators, so two fill values reveal the dependence.
        design = build_design(self.terms, np.nan_to_num(inputs, nan=0))
        alternative = build_design(self.terms, np.nan_to_num(inputs[is_incomplete], nan=1))
        design[is_incomplete] = np.where(np.isclose(design[is_incomplete], alternative), alternative, np.nan)
        return design


def build_panel_spec(
    rows: PanelRows, sample: PanelRows, periods: Any, features: Any, holidays: Any, events: Any
) -> PanelSpec:
    """Return the specification. The seasons are searched for in `sample`, which includes the longest series."""
    history = rows.history
    common = compute_common_series(sample, SeriesTransforms.from_rows(sample, None, nonnegative=False).apply(sample))
    _, seasons, dropped_seasons = select_seasons(periods, common, common.steps - common.steps[0], common.y)
    span = np.array([history.local_times.min(), history.local_times.max()])
    adaptive_terms = [DesignTerm.from_shape(TREND, LinearTrend(float(np.ptp(history.time_axis.to_steps(span)))), 1)]
    fixed_seasons = seasons[1:]
    if seasons:
        low_orders, high_orders = np.split(seasons[0].orders, [_MAX_ADAPTIVE_HARMONICS])
        adaptive_terms.append(replace(seasons[0], orders=low_orders).build_term())
        fixed_seasons += [replace(seasons[0], orders=high_orders)] * bool(high_orders.size)
    fixed_terms = [season.build_term() for season in fixed_seasons]
    if features is not None:
        fixed_terms.append(fit_user_features(features, common))

    regressors = tuple(_build_regressor(name, history, values) for name, values in history.columns.items())
    encoder = InputEncoder(
        history.time_axis,
        regressors,
        tuple(build_events(holidays, events, history.time_axis, span)),
        (),
        history.formats,
    )
    blocks = encoder.encode_blocks(span[:0], {name: values[:0] for name, values in history.columns.items()})
    offsets = np.cumsum([block.shape[1] for block in blocks]).tolist()
    for source, offset in zip(encoder.regressors + encoder.events, offsets, strict=False):
        require_distinct_name(source.name, adaptive_terms + fixed_terms)
        fixed_terms += source.build_terms(offset, np.hstack(blocks), ())
    require_feature_count(adaptive_terms + fixed_terms, MAX_FEATURES)
    for term in _build_interactions(encoder, offsets, seasons):
        if compute_column_offsets([*adaptive_terms, *fixed_terms, term])[-1] <= _MAX_FEATURES_WITH_INTERACTIONS:
            fixed_terms.append(term)
    return PanelSpec(encoder, tuple(seasons), tuple(adaptive_terms), tuple(fixed_terms), dropped_seasons)


def _build_interactions(encoder: InputEncoder, offsets: list[int], seasons: list[Season]) -> list[DesignTerm]:
    """Return the products of pairs of regressors, and of each with the daily season.

    `offsets` are the regressors' first columns. A number enters through `Tanh`, so that no product extrapolates.
    """
    factors = [
        (regressor.name, Columns(offset) >> Tanh() if isinstance(regressor, InstantRegressor) else Columns(offset))
        for regressor, offset in zip(encoder.regressors, offsets, strict=False)
        if not isinstance(regressor, CategoricalRegressor)
    ]
    pairs = combinations(factors, 2) if len(factors) <= _MAX_INTERACTING_REGRESSORS else ()
    terms = [DesignTerm.from_shape(name, Product(first, second), 1) for (_, first), (name, second) in pairs]
    if seasons and seasons[0].name == "daily":
        basis, width = seasons[0].build_basis(_DAILY_INTERACTION_HARMONICS)
        terms += [DesignTerm.from_shape(name, Product(factor, basis), width) for name, factor in factors]
    return terms


def _build_regressor(name: str, history: History, values: Array) -> Any:
    regressor = build_regressor(name, history.local_times, values, ())
    return (
        InstantRegressor.from_values(name, regressor.values) if isinstance(regressor, NumericRegressor) else regressor
    )


def compute_common_series(sample: PanelRows, values: Array) -> History:
    """Return the series whose changes are the mean changes of `values`, so that it has no step where one starts."""
    history = sample.history
    changes = np.diff(values, prepend=0)
    is_change = sample.positions > 0
    scales = sample.repeat(sample.compute_means(np.abs(changes) * is_change))
    changes = np.divide(changes, scales, np.zeros(len(changes)), where=is_change & (scales > 0))
    local_times, indexes = np.unique(history.local_times, return_inverse=True)
    y = np.cumsum(np.bincount(indexes, changes) / np.maximum(np.bincount(indexes, is_change), 1))
    return History(history.time_axis, local_times, y / (y.std() or 1), {})
