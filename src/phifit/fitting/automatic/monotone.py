"""The model families under monotone constraints. Stacking weights are nonnegative, so the ensemble is monotone too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.features.base import FeatureFunction
from phifit.features.bases import Ramps
from phifit.features.categories import Embedding
from phifit.features.combinators import Identity
from phifit.features.monotone import MonotoneMLP
from phifit.features.normalization import Clip, Dropout, Scale, Standardize
from phifit.features.trees import Trees
from phifit.fitting.automatic.families import ModelFamily
from phifit.fitting.automatic.family_fitting import fit_features
from phifit.fitting.automatic.table_stats import TableStats, concatenate_features, count_encoded_columns, select_columns
from phifit.fitting.job import Job
from phifit.fitting.member import Member

_MAX_ONE_HOT_LEVEL_COUNT = 48
_EMBEDDING_WIDTH = 8
_SOLVERS = "lm", "lbfgs"
# These trade the accuracy of distillation against its time.
_MAX_STUDENT_SIZE = 30  # inputs times outputs
_STUDENT_WIDTHS = 6, 6  # with one layer, a product of constrained columns had three times the error
_STUDENT_MAX_ITER = 50
_SYNTHETIC_ROW_COUNT = 1000
_MIXTURE_SHAPE = 0.2  # of a beta distribution; a larger one fills gaps between rows, but neglects the columns' extremes
_MAX_RAMP_COUNT = 600  # of all columns; more resolve finer detail in a wide table, and take longer


def constrain_families(families: Sequence[ModelFamily], stats: TableStats, *, is_gaussian: bool) -> list[ModelFamily]:
    """Return the monotone counterparts of `families`, with the same settings. A family without one is dropped."""
    directions = stats.directions
    low_cardinality = stats.get_low_cardinality_columns(_MAX_ONE_HOT_LEVEL_COUNT)
    clipping = Standardize(robust=True) >> Clip(5.0) if stats.has_heavy_tails else Identity()
    calendar_features = stats.build_calendar_features()
    basic_inputs = concatenate_features([stats.apply_to_columns(low_cardinality, clipping), *calendar_features])
    smooth_width = int(np.clip(stats.row_count**0.3, 5, 10))
    width = 48 if stats.row_count < 30_000 else 96
    knot_count = 24 if stats.row_count < 5000 else 40
    features = {
        "smooth": basic_inputs >> MonotoneMLP(directions, [smooth_width] * 2),
        "detailed": _build_inputs(stats, knot_count, Identity()) >> MonotoneMLP(directions, [width] * 3),
        "calm": _build_inputs(stats, 12, Dropout(0.2)) >> MonotoneMLP(directions, [width] * 3),
    }
    features["brief"] = features["calm"]
    student_size = count_encoded_columns(low_cardinality) * stats.output_count
    constrained = []
    for family in families:
        if family.name in features:
            constrained.append(replace(family, features=features[family.name]))
        elif family.name.endswith(("linear", "sparse")):
            constrained.append(replace(family, features=family.features >> MonotoneMLP(directions), solvers=_SOLVERS))
        elif family.name == "additive" or _is_boosted(family):
            constrained.append(family)
        elif family.name == "gp" and is_gaussian and student_size <= _MAX_STUDENT_SIZE:
            student = basic_inputs >> MonotoneMLP(directions, _STUDENT_WIDTHS)
            fit = partial(_distill_family, family)
            distilled = replace(family, name="distilled", features=student, solvers=_SOLVERS, fit=fit)
            # A student can end in a poor minimum, which `select_members` detects only among several.
            constrained.append(replace(distilled, options={"max_iter": _STUDENT_MAX_ITER}, max_member_count=2))
    return constrained


def _distill_family(teacher: ModelFamily, features: FeatureFunction, job: Job, rng: np.random.Generator) -> Member:
    """Fit `features` to the predictions of the unconstrained `teacher` on mixtures of pairs of training rows.

    On few rows a Gaussian process is far more accurate than a network, but has no form that is monotone everywhere.
    """
    rows = job.rows.load_rows(len(job.rows), rng)
    first, second = (rows.select_rows(rng.integers(len(rows), size=_SYNTHETIC_ROW_COUNT)) for _ in range(2))
    fractions = rng.beta(_MIXTURE_SHAPE, _MIXTURE_SHAPE, first["X"].shape)
    for column in job.schema.columns:
        if column.levels or column.indicator_position is not None:  # a code or a missing value cannot be interpolated
            positions = [column.position, column.indicator_position or column.position]
            fractions[:, positions] = fractions[:, [column.position]].round()
    arrays = {"X": first["X"] + fractions * (second["X"] - first["X"])}
    outputs = teacher.fit(teacher.features, job, rng).compute_output(InMemoryDataset(arrays))
    arrays["y"] = job.task.output_scaling.shift + job.task.output_scaling.scale * outputs
    if "target_weight" in rows.arrays:
        arrays["target_weight"] = first["target_weight"]
    return fit_features(features, replace(job, rows=InMemoryDataset(arrays)), rng)


def _is_boosted(family: ModelFamily) -> bool:
    """Return whether the family is `Trees`, whose boosting reads the constraints from the job."""
    return any(isinstance(layer, Trees) for _, layer in family.features.walk_functions())


def _build_inputs(stats: TableStats, knot_count: int, after_ramps: FeatureFunction) -> FeatureFunction:
    """Return a network's inputs. Constrained columns get no trainable gain, which could turn negative."""
    low_cardinality = stats.get_low_cardinality_columns(_MAX_ONE_HOT_LEVEL_COUNT)
    knot_count = min(knot_count, _MAX_RAMP_COUNT // len(low_cardinality))
    parts = stats.build_calendar_features()
    for is_constrained, gain, ramp_gain in ((True, Identity(), Identity()), (False, Scale(), Scale(0.7))):
        columns = [column for column in low_cardinality if (column.position in stats.directions) == is_constrained]
        if columns:
            parts.append(select_columns(columns) >> Standardize(robust=True) >> Clip() >> gain)
        continuous = [column for column in columns if column.is_continuous and stats.count_distinct_values(column) > 2]
        if continuous and knot_count >= 4:
            parts.append(select_columns(continuous) >> Ramps(knot_count) >> ramp_gain >> after_ramps)
    if high_cardinality := [column for column in stats.columns if len(column.levels) > _MAX_ONE_HOT_LEVEL_COUNT]:
        parts.append(select_columns(high_cardinality) >> Embedding(_EMBEDDING_WIDTH))
    return concatenate_features(parts)
