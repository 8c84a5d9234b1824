"""The data that a fitted model retains for lazy calibration: a sample of its rows, and a function that refits them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phifit.data.sampling import draw_retained_sample, draw_summary_sample
from phifit.engine.cost import COST_PER_SECOND
from phifit.engine.dataset import Dataset, InMemoryDataset, concatenate_rows
from phifit.engine.threads import ThreadPool
from phifit.fitting.calibration.raking import rake_sample, scale_rows
from phifit.fitting.ensemble import Ensemble, OutOfFoldPredictions, RefitFunction
from phifit.fitting.job import Job
from phifit.graph.node import Array
from phifit.records import replace_fields
from phifit.solvers.loop import Deadline

_MIN_HELD_OUT_COUNT = 20  # a smaller validation set is ignored
_MIN_REPRESENTATIVE_COUNT = 1000  # rows that can calibrate a model that was fitted to many more
_REFIT_BUDGET = 3 * COST_PER_SECOND  # a larger budget gives slow models more folds, and delays their first interval
_STEP_OVERHEAD = 1e-3 * COST_PER_SECOND  # the fixed cost of one solver iteration


@dataclass(frozen=True)
class CalibrationSample:
    """A copy of a bounded sample of the training rows.

    Attributes
    ----------
    job : Job
        Its rows are the sample, and its held-out rows the user's validation set.
    population_count : int
        The number of rows that the sample was drawn from.
    expansion_factor : float
        The number of fitted rows that each row of the sample represents.
    out_of_sample : InMemoryDataset or OutOfFoldPredictions or None
        Rows that the fit itself held out, or its out-of-fold predictions.
    support : array or None
        Each column's minimum and maximum, `(2, columns)`, unless the model's parametric form extrapolates.
    raked_rows : InMemoryDataset or None
        The sample, weighted so that a rare level of a category has its true total weight.
    """

    job: Job
    population_count: int
    expansion_factor: float
    out_of_sample: InMemoryDataset | OutOfFoldPredictions | None
    refit: RefitFunction | None
    support: Array | None
    raked_rows: InMemoryDataset | None

    @staticmethod
    def from_fit(ensemble: Ensemble, job: Job, previous: CalibrationSample | None) -> CalibrationSample:
        """Copy a sample of `job.rows`, merged with `previous`, the sample of earlier `partial_fit` batches."""
        member = ensemble.primary_member
        network = member.network
        is_single_member = len(ensemble.members) == 1

        def copy_rows(source: Dataset) -> InMemoryDataset:
            if network.untraced_reason and isinstance(
                source, InMemoryDataset
            ):  # untraced code also receives the excluded rows
                return InMemoryDataset({name: array.copy() for name, array in source.arrays.items()}, source.index)
            rows = draw_retained_sample(source)
            return InMemoryDataset({name: np.array(rows[name]) for name in rows.arrays})

        def copy_held_out(rows: InMemoryDataset | None) -> InMemoryDataset | None:
            return copy_rows(rows) if rows and len(rows) >= _MIN_HELD_OUT_COUNT else None

        support = None
        has_local_layer = any(layer.has_local_support for _, layer in network.features.walk_functions())
        is_local = network.is_network or not is_single_member or has_local_layer
        if is_local and job.schema.columns and job.task.classes is None:  # a classifier has no intervals
            X = draw_summary_sample(job.rows, "X")["X"]
            support = np.stack([X.min(axis=0), X.max(axis=0)])
        rows = copy_rows(job.rows)
        population_count = len(job.rows)
        if previous and not network.untraced_reason:
            previous_factor = previous.population_count / len(previous.rows)
            rows = _merge_samples(previous.rows, previous_factor, rows, population_count / len(rows))
            population_count += previous.population_count
            if support is not None and previous.support is not None:
                support = np.stack(
                    [np.minimum(support[0], previous.support[0]), np.maximum(support[1], previous.support[1])]
                )
        expansion_factor = max(job.rows.total_weight, member.partial_fit_state.total_weight) / rows.total_weight
        options = replace_fields(job.options, verbose=False, checkpoint=None)
        sample_job = replace_fields(
            job,
            rows=rows,
            validation_rows=copy_held_out(job.validation_rows),
            options=options,
            deadline=Deadline(None),
            create_observer=None,
        )
        out_of_sample = ensemble.out_of_fold or copy_held_out(
            member.validation_rows if is_single_member and not job.validation_rows else None
        )
        categorical_indexes = [
            column.position for column in job.schema.columns if column.levels and not column.is_continuous
        ]
        is_sampled = not previous and len(rows) < population_count and job.task.classes is None
        raked_rows = None
        if categorical_indexes and is_sampled and isinstance(job.rows, InMemoryDataset):
            raked_rows = rake_sample(rows, job.rows, categorical_indexes)
        refit = None if network.untraced_reason else ensemble.refit
        return CalibrationSample(
            sample_job, population_count, expansion_factor, out_of_sample, refit, support, raked_rows
        )

    @property
    def rows(self) -> InMemoryDataset:
        assert isinstance(self.job.rows, InMemoryDataset)
        return self.job.rows

    @property
    def is_representative(self) -> bool:
        """False for a few rows that `partial_fit` added to a loaded model, whose training rows are unknown."""
        return self.expansion_factor < 2 or len(self.rows) >= _MIN_REPRESENTATIVE_COUNT

    @cached_property
    def scaled_rows(self) -> InMemoryDataset:
        """The sample, weighted to represent all fitted rows."""
        return self.raked_rows or scale_rows(self.rows, self.expansion_factor)

    def append_rows(self, rows: InMemoryDataset, max_sample_count: int | None = None) -> InMemoryDataset:
        """Return the sample, or a random subset of `max_sample_count` of its rows, followed by `rows`."""
        earlier_rows = self.rows.sample_rows(max_sample_count or len(self.rows), np.random.default_rng(0))
        return concatenate_rows(_select_common_arrays(earlier_rows), _select_common_arrays(rows))

    def refit_model(self, rows: InMemoryDataset, seed: int, thread_pool: ThreadPool) -> Ensemble:
        """Refit the same model specification to `rows`, a subset of the sample."""
        assert self.refit
        job = replace(self.job, rows=rows, validation_rows=None, deadline=Deadline(self.job.options.max_time))
        return self.refit(job, np.random.default_rng(seed), thread_pool)

    def count_refits_in_budget(self, ensemble: Ensemble) -> int:
        """Return the number of refits, at least 1, that `_REFIT_BUDGET` allows.

        The cost model uses only sizes and iteration counts, so that no result depends on a timing.
        """
        refit_cost = 1.0
        for member in ensemble.members:
            if member.network.parameter_table.size:
                problem = member.network.create_problem(self.job.task, self.rows, ThreadPool())
                step_cost = problem.matrix_cost if member.report.solver in ("lm", "linear") else problem.pass_cost
                refit_cost += member.report.n_iter * (step_cost + _STEP_OVERHEAD * (member.report.solver != "adam"))
        return math.ceil(_REFIT_BUDGET / refit_cost)


def _merge_samples(
    first: InMemoryDataset, first_factor: float, second: InMemoryDataset, second_factor: float
) -> InMemoryDataset:
    """Return a uniform sample of two datasets' union, from a sample of each and its expansion factor."""
    rng = np.random.default_rng(len(first) + round(1e3 * first_factor))
    max_factor = max(first_factor, second_factor)
    parts = []
    for rows, factor in ((first, first_factor), (second, second_factor)):
        thinned = rows.select_rows(np.flatnonzero(rng.random(len(rows)) * max_factor < factor * (1 + 1e-9)))
        parts.append(_select_common_arrays(thinned))
    return draw_retained_sample(concatenate_rows(*parts)).materialize()


def _select_common_arrays(rows: InMemoryDataset) -> InMemoryDataset:
    """Return the arrays that every batch has, whichever per-row arguments it was given."""
    arrays = {name: rows[name] for name in ("X", "y", "exposure") if name in rows.arrays}
    return InMemoryDataset({**arrays, "weight": rows.weights, "frequency": rows.frequencies})
