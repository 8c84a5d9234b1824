"""The model families that the automatic search evaluates, each sized from the table statistics."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import rshift
from typing import Any

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.missing_targets import impute_targets
from phifit.data.sampling import draw_retained_sample
from phifit.engine.dataset import Dataset
from phifit.features.activations import SiLU
from phifit.features.base import FeatureFunction
from phifit.features.bases import Ramps
from phifit.features.categories import Embedding
from phifit.features.combinators import Concat, Identity
from phifit.features.gaussian_process import GaussianProcess
from phifit.features.layers import MLP, Dense
from phifit.features.normalization import Clip, Dropout, Scale, Standardize
from phifit.features.trees import Trees
from phifit.fitting.automatic.family_fitting import (
    FitFunction,
    fit_additive_model,
    fit_features,
    fit_gaussian_process,
    fit_screened_features,
)
from phifit.fitting.automatic.lack_of_fit import find_residual_frequency
from phifit.fitting.automatic.table_stats import TableStats, concatenate_features, count_encoded_columns, select_columns

_MAX_ONE_HOT_LEVEL_COUNT = 48
_EMBEDDING_WIDTH = 8
_MIN_NETWORK_ROW_COUNT = 100
_MIN_TREE_ROW_COUNT = 20
_MAX_SMOOTH_ROW_COUNT = 5000
_MAX_SMOOTH_STEP_COST = 1e9
_MAX_LINEAR_STEP_COST = 2e9
_LARGE_SAMPLE_BUDGET = 1e7  # rows times epochs; if four epochs exceed this, fewer suffice
_MAX_LINEAR_ROW_COUNT = 50_000
_MAX_SMOOTH_LABEL_COUNT = 350
_MIN_DETAILED_ROW_COUNT = 300  # on fewer rows, that network takes a fifth of the time and gains nothing
_MIN_TUNING_LABEL_COUNT = 40
_PRIOR_LOGIT_VARIANCE = 2.5  # with fewer labels; a larger one suits separable classes, and is overconfident on others
_LINEAR_SOLVERS = "linear", "lm", "lbfgs"
# The minimum row count for each tree count, depth and learning rate. Shallow, slow trees overfit few rows less.
_TREE_SETTINGS = (5000, (1000, 8, 0.06)), (2000, (1000, 6, 0.08)), (300, (2000, 5, 0.05)), (0, (2000, 4, 0.04))
_MAX_PROCESS_ROW_COUNT = 2000  # above it, the networks are as accurate
_MAX_PROCESS_WIDTH = 200
_MAX_PROCESS_CLASS_COUNT = 8  # a step's cost is cubic in the class count
# A network overfits few labels within a few epochs, so a long schedule would stop at its peak learning rate, with
# noisy weights. A shorter one than this underfits.
_SHORT_SCHEDULE = {"max_iter": 25, "learning_rate": 0.005}
_MAX_ADDITIVE_COLUMN_COUNT = 40
# In half periods over a column. The ramps of the networks resolve up to about twice this, so a lower value would
# add the additive model's time where it gains nothing.
_MIN_ADDITIVE_FREQUENCY = 10


@dataclass(frozen=True)
class ModelFamily:
    """A candidate architecture, the solvers that support it, and defaults for the `options` that the user left unset.

    If `is_evidence_tuned`, the marginal likelihood regularizes it, so its members need no validation rows.
    If `is_expensive`, it is dropped unless it is among the best on the first fold, and clearly beats the linear one.
    If `needs_smooth_response`, a large table fits it only if another family beats the trees on the first fold.
    If `is_linear`, it replaces the ensemble of a regression unless that is clearly better, since it extrapolates.
    `fit` fits one member, given `features`.
    """

    name: str
    features: FeatureFunction
    solvers: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)
    is_evidence_tuned: bool = False
    is_expensive: bool = False
    needs_smooth_response: bool = False
    is_linear: bool = False
    fit: FitFunction = fit_features
    max_member_count: int = 100
    max_row_count: int = 2**62


def build_families(stats: TableStats, rows: Dataset) -> list[ModelFamily]:
    """Return the applicable families, the fastest first, so that a fit that times out still has a member."""
    families = [
        _build_linear_family(stats),
        _build_sparse_family(stats),
        *_build_unclipped_families(stats),
        _build_process_family(stats),
        _build_smooth_family(stats),
        _build_tree_family(stats),
        *_build_network_families(stats),
        _build_additive_family(stats, rows),
    ]
    return [family for family in families if family]


def _build_outlier_clipping(stats: TableStats) -> FeatureFunction:
    """Return a function that clips outliers if the table has heavy tails, and otherwise the identity."""
    return Standardize(robust=True) >> Clip(5.0) if stats.has_heavy_tails else Identity()


def _build_basic_inputs(stats: TableStats) -> tuple[FeatureFunction, int]:
    """Return the input features of a small model, and their encoded width."""
    columns = stats.get_low_cardinality_columns(_MAX_ONE_HOT_LEVEL_COUNT) or list(stats.columns)
    calendar_features = stats.build_calendar_features()
    inputs = concatenate_features([stats.apply_to_columns(columns, _build_outlier_clipping(stats)), *calendar_features])
    return inputs, count_encoded_columns(columns) + 16 * len(calendar_features)


def _estimate_step_cost(parameter_count: int, equation_count: int) -> float:
    """Return the approximate number of multiply-adds in one Gauss-Newton step."""
    smaller, larger = sorted((parameter_count, equation_count))
    return smaller**2 * larger / 2


def _has_few_labels(stats: TableStats) -> bool:
    """Return whether the marginal likelihood of the labels is too flat to tune a penalty: it would fit a constant."""
    return stats.is_classification and stats.row_count < _MIN_TUNING_LABEL_COUNT


def _build_linear_family(stats: TableStats) -> ModelFamily | None:
    inputs, width = _build_basic_inputs(stats)
    row_count = min(stats.row_count, _MAX_LINEAR_ROW_COUNT)
    step_cost = _estimate_step_cost(width * stats.output_count, row_count * stats.output_count)
    if stats.row_count >= _MIN_NETWORK_ROW_COUNT and step_cost > _MAX_LINEAR_STEP_COST:
        return None
    return ModelFamily(
        "linear",
        inputs,
        _LINEAR_SOLVERS,
        {"l2": width / _PRIOR_LOGIT_VARIANCE} if _has_few_labels(stats) else {},
        is_evidence_tuned=True,
        is_linear=not stats.has_heavy_tails,
        max_member_count=1,
        max_row_count=_MAX_LINEAR_ROW_COUNT,
    )


def _build_sparse_family(stats: TableStats) -> ModelFamily | None:
    if sum(column.is_continuous for column in stats.columns) < max(10, stats.row_count / 10) or stats.row_count < 12:
        return None
    return ModelFamily(
        "sparse",
        _build_outlier_clipping(stats),
        _LINEAR_SOLVERS,
        is_evidence_tuned=True,
        is_linear=not stats.has_heavy_tails,
        fit=fit_screened_features,
        max_member_count=1,
    )


def _build_unclipped_families(stats: TableStats) -> list[ModelFamily]:
    """Return the linear families without clipping, since a heavy tail can be as informative as the other rows."""
    if not stats.has_heavy_tails or stats.is_classification:  # a probability saturates in the tail anyway
        return []
    unclipped_stats = replace(stats, has_heavy_tails=False)
    families = _build_linear_family(unclipped_stats), _build_sparse_family(unclipped_stats)
    return [replace(family, name=f"unclipped_{family.name}") for family in families if family]


def _build_process_family(stats: TableStats) -> ModelFamily | None:
    inputs, width = _build_basic_inputs(stats)
    class_count = stats.output_count if stats.is_classification else 1
    if stats.row_count > _MAX_PROCESS_ROW_COUNT or width > _MAX_PROCESS_WIDTH or class_count > _MAX_PROCESS_CLASS_COUNT:
        return None
    features = Concat(inputs, _build_basic_inputs(stats)[0] >> GaussianProcess(128 // class_count))
    return ModelFamily(
        "gp", features, _LINEAR_SOLVERS, is_evidence_tuned=True, fit=fit_gaussian_process, max_member_count=1
    )


def _build_additive_family(stats: TableStats, rows: Dataset) -> ModelFamily | None:
    """Return the additive model if the target oscillates too fast in some column for the other families."""
    if stats.output_count > 3 or len(stats.columns) > _MAX_ADDITIVE_COLUMN_COUNT:
        return None
    sample = draw_retained_sample(rows)
    y = impute_targets(sample["y"])
    deviations = y - np.average(y, axis=0, weights=sample.weights)
    frequencies = (
        find_residual_frequency(
            sample["X"][:, column.position], deviations, sample.weights, _MIN_ADDITIVE_FREQUENCY, 1e-3
        )
        for column in stats.columns
        if column.is_continuous and column.kind is not ColumnKind.DATE
    )
    if all(frequency <= 2 * _MIN_ADDITIVE_FREQUENCY for frequency in frequencies):
        return None
    return ModelFamily(
        "additive",
        Identity(),
        (),
        is_evidence_tuned=True,
        is_expensive=True,
        fit=fit_additive_model,
        max_member_count=1,
        max_row_count=2 * _MAX_SMOOTH_ROW_COUNT,
    )


def _build_smooth_family(stats: TableStats) -> ModelFamily | None:
    inputs, column_count = _build_basic_inputs(stats)
    row_count = min(stats.row_count, _MAX_SMOOTH_ROW_COUNT)
    width = int(np.clip(row_count**0.35, 6, 16))
    parameter_count = width * (column_count + width + stats.output_count)
    step_cost = _estimate_step_cost(parameter_count, row_count * stats.output_count)
    if column_count > max(6, min(40, row_count / 4)) or step_cost > _MAX_SMOOTH_STEP_COST:
        return None
    features = inputs >> MLP([width, width], "tanh")
    if stats.is_classification and (stats.row_count >= _MAX_SMOOTH_LABEL_COUNT or _has_few_labels(stats)):
        return None
    return ModelFamily(
        "smooth",
        features,
        ("lm", "lbfgs"),
        {"solver": "lm"},
        is_evidence_tuned=True,
        is_expensive=True,
        needs_smooth_response=True,
        max_row_count=_MAX_SMOOTH_ROW_COUNT,
    )


def _build_tree_family(stats: TableStats) -> ModelFamily | None:
    if stats.row_count < _MIN_TREE_ROW_COUNT or stats.output_count > 12:
        return None
    trees: FeatureFunction = Trees(*next(settings for count, settings in _TREE_SETTINGS if stats.row_count >= count))
    if calendar_features := stats.build_calendar_features():
        inputs = stats.apply_to_columns(stats.get_low_cardinality_columns(_MAX_ONE_HOT_LEVEL_COUNT), Identity())
        trees = concatenate_features([inputs, *calendar_features]) >> trees
    return ModelFamily("trees", trees, ())


def _build_network_families(stats: TableStats) -> list[ModelFamily]:
    """Return the MLP families: one with high-resolution ramp encodings, and others regularized by dropout."""
    row_count = stats.row_count
    if row_count < _MIN_NETWORK_ROW_COUNT:
        return []
    effective_size = row_count * math.sqrt(stats.output_count)
    width = 64 if effective_size < 30_000 else 128
    sample_budget = max(3e5, 4200 * math.sqrt(effective_size))
    options = {
        "solver": "adam",
        "learning_rate": 0.02 if width == 64 else 0.012,
        "batch_size": 256 if row_count > 100_000 else math.ceil(0.9 * row_count / math.ceil(row_count / 140)),
        "max_iter": int(np.clip(sample_budget / row_count, np.clip(_LARGE_SAMPLE_BUDGET / row_count, 1, 4), 200)),
    }
    knot_count = 24 if row_count < 5000 else 40
    detailed_features = _build_network_inputs(stats, knot_count, Scale(0.7)) >> MLP([width] * 3, "silu")
    layers = [Dense(width) >> SiLU() >> Dropout(0.1) if width > 64 else Dense(width) >> SiLU() for _ in range(3)]
    dropout_features = reduce(rshift, layers, _build_network_inputs(stats, 12, Scale(0.7) >> Dropout(0.2)))
    is_small_classification = (
        stats.is_classification
        and row_count <= _MAX_PROCESS_ROW_COUNT
        and stats.output_count <= _MAX_PROCESS_CLASS_COUNT
    )
    detailed = ModelFamily("detailed", detailed_features, ("adam",), options, is_expensive=is_small_classification)
    calm = ModelFamily("calm", dropout_features, ("adam",), options)
    has_detail = row_count >= _MIN_DETAILED_ROW_COUNT
    if is_small_classification:  # one long schedule remains, for intricate class boundaries
        return [detailed if has_detail else calm, replace(calm, name="brief", options=options | _SHORT_SCHEDULE)]
    return [detailed, calm] if has_detail else [calm]


def _build_network_inputs(stats: TableStats, knot_count: int, after_ramps: FeatureFunction) -> FeatureFunction:
    low_cardinality = stats.get_low_cardinality_columns(_MAX_ONE_HOT_LEVEL_COUNT)
    parts = []
    if low_cardinality:
        parts.append(stats.apply_to_columns(low_cardinality, Standardize(robust=True) >> Clip() >> Scale()))
    continuous = [
        column for column in stats.columns if column.is_continuous and stats.count_distinct_values(column) > 2
    ]
    if continuous and (knot_count := min(knot_count, 20 * knot_count // len(continuous))) >= 4:
        parts.append(stats.apply_to_columns(continuous, Ramps(knot_count) >> after_ramps))
    if high_cardinality := [column for column in stats.columns if len(column.levels) > _MAX_ONE_HOT_LEVEL_COUNT]:
        parts.append(select_columns(high_cardinality) >> Embedding(_EMBEDDING_WIDTH))
    return concatenate_features([*parts, *stats.build_calendar_features()])
