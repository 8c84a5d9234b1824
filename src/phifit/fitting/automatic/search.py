"""Automatic model selection: cross-validates each family, stacks them, and adds members to those with weight."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from typing import Any

import numpy as np

from phifit.engine.dataset import Dataset, InMemoryDataset, concatenate_rows, sample_indexes
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.fitting.automatic.families import ModelFamily, build_families
from phifit.fitting.automatic.fold_leverages import compute_fold_leverages
from phifit.fitting.automatic.monotone import constrain_families
from phifit.fitting.automatic.stacking import Stacking, find_significant_families, fit_stacking, fit_total_offset
from phifit.fitting.automatic.table_stats import TableStats
from phifit.fitting.averaging import fit_ensemble, propagate_stop_reason
from phifit.fitting.class_frequencies import count_events
from phifit.fitting.ensemble import Ensemble, OutOfFoldPredictions
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.member_fitting import fit_member
from phifit.fitting.parallel import run_in_parallel
from phifit.graph.node import Array, input_data
from phifit.graph.products import sum_over_rows

_FOLD_COUNT = 10
# A smaller table is validated on fifths. Tenths would take twice as long to cover it, and stop early on too few rows.
_MIN_CLUSTERS_FOR_SINGLE_FOLDS = 2000
_MAX_FULLY_VALIDATED_CLUSTER_COUNT = 600
_MAX_VALIDATION_ROW_COUNT = 20_000
_MIN_ROW_COUNT = 6
_MIN_DEFERRING_ROW_COUNT = 2000  # on fewer, a deferred fit idles the other threads for longer than a skipped one saves
_OUT_OF_FOLD_ROW_COUNT = 1000
_ADDED_MEMBER_COUNT = 4
# On a small table, evidence-tuned networks end in different minima, and those of the folds are seldom kept. More
# members average more of that variance, and take longer.
_MIN_RESTART_COUNT = 3
_STREAMED_FOLD = -1  # sentinel fold index: train on all chunks
_LATEST_FOLD = -2  # sentinel fold index: validate on the latest dates
_LATEST_FRACTION = 0.15
_MAX_RARE_FRACTION = 0.1
_MIN_EVENT_COUNT = 30  # more folds are evaluated until they contain this many rare events
_MAX_RARE_EVENT_ROW_COUNT = 10_000
_SHORT_MAX_ITER = 40
_FULL_MAX_ITER = 300
_INTERPOLATING_FAMILY_NAMES = "gp", "smooth"
_DOMINANT_WEIGHT = 0.9
_MAX_EXPENSIVE_LINEAR_RATIO = 0.8  # of the linear family's loss; on noisier tables, the cheaper families suffice
# Relative to the lowest loss.
_MAX_EXPENSIVE_LOSS_RATIO = 1.2
_MAX_SMALL_FOLD_LOSS_RATIO = 5.0  # replaces it on a fully validated table, where a few rows can dominate a fold's loss
_MAX_MEMBER_LOSS_RATIO = 2.0
_MAX_FAMILY_LOSS_RATIO = 30.0
_MIN_FOLD_LOG_LOSS = 1.0  # in nats, about one error; a higher floor cross-validates more families that are poor


def fit_automatic(job: Job, rng: np.random.Generator, thread_pool: ThreadPool) -> Ensemble:
    stats = TableStats.from_job(job)
    families = build_families(stats, job.rows)
    if stats.directions:
        families = constrain_families(families, stats, is_gaussian=job.task.likelihood.is_gaussian)
    if (solver := job.options.solver) != "auto":
        families = [family for family in families if solver in family.solvers] or families[:1]
    search = _FamilySearch(job, rng, thread_pool.size)
    is_single = len(families) == 1 and families[0].max_member_count == 1
    if len(job.rows) < _MIN_ROW_COUNT or search.fold_count < 2 or is_single:
        ensemble = fit_ensemble(
            families[0].features, True, replace(job, options=replace(job.options, ensemble=1)), rng, thread_pool
        )
        ensemble.members[0].name = families[0].name
        return ensemble
    if job.options.ensemble:
        families = [replace(family, max_member_count=job.options.ensemble) for family in families]
    if job.task.likelihood.is_noise_adaptive:
        search.estimate_noise_level(next((family for family in families if family.name == "trees"), families[0]))
    candidates, stacking, out_of_fold = search.cross_validate_families(families)
    weights = stacking.weights
    added_members = search.add_members(candidates, weights)
    members = []
    for (family, fold_members), new_members, weight in zip(candidates, added_members, weights, strict=True):
        selected = search.select_members(family, [*new_members, *fold_members]) if weight else []
        members.append([replace(member, name=family.name) for member in selected])
    counts = _apportion_members(weights, job.options.ensemble, [len(group) for group in members])
    propagate_stop_reason(chain(*members), job)
    weighted_groups = list(zip(members, counts, weights.tolist(), strict=True))
    weighted_members = [
        replace(member, weight=weight / count) for group, count, weight in weighted_groups for member in group[:count]
    ]
    ensemble = Ensemble(weighted_members, stacking.offset)
    if job.task.is_count or (search.has_rare_events and job.task.output_count == 1):
        ensemble.offset = fit_total_offset(job, ensemble, out_of_fold)
    leverage = search.estimate_leverages(ensemble, candidates, weights)
    mse_reduction: Array | float = 0.0
    if job.task.classes is None:  # a classifier has no intervals
        rows = InMemoryDataset({"X": out_of_fold.rows["X"][:_OUT_OF_FOLD_ROW_COUNT]})
        final_members = [group[:count] for group, count, _ in weighted_groups]
        mse_reduction = _estimate_mse_reduction([group for _, group in candidates], final_members, weights, rows)
    ensemble.out_of_fold = replace(out_of_fold, mse_reduction=mse_reduction, leverage=leverage)
    family_weights = [
        (family, float(weight)) for (family, _), weight in zip(candidates, weights, strict=True) if weight
    ]
    ensemble.refit = partial(_refit_families, family_weights)
    return ensemble


def _fit_family(family: ModelFamily, job: Job, max_iter: int, max_row_count: int, rng: np.random.Generator) -> Member:
    defaults: dict[str, Any] = ({"max_iter": max_iter} if family.is_evidence_tuned else {}) | family.options
    applied_defaults = {name: value for name, value in defaults.items() if getattr(job.options, name) in (None, "auto")}
    options = replace(job.options, verbose=False, **applied_defaults)
    validation_rows = None if family.is_evidence_tuned else job.validation_rows
    rows = job.rows.sample_rows(max_row_count, rng) if len(job.rows) > max_row_count else job.rows
    family_job = replace(job, rows=rows, validation_rows=validation_rows, options=options)
    member = family.fit(family.features, family_job, rng)
    if "solver" in applied_defaults:
        member.report.choice = f"that of the {family.name} family"
    return replace(member, validation_rows=job.validation_rows, name=family.name)


def _refit_families(
    family_weights: Sequence[tuple[ModelFamily, float]], job: Job, rng: np.random.Generator, thread_pool: ThreadPool
) -> Ensemble:
    """Fit one member of each family that the search kept."""
    fits = [
        partial(_fit_family, family, job, _SHORT_MAX_ITER, family.max_row_count, child_rng)
        for (family, _), child_rng in zip(family_weights, rng.spawn(len(family_weights)), strict=True)
    ]
    members = run_in_parallel(fits, job.deadline, job.options.verbose, thread_pool.size)
    pairs = [(member, weight) for member, (_, weight) in zip(members, family_weights, strict=True) if member]
    total_weight = sum(weight for _, weight in pairs)
    return Ensemble([replace(member, weight=weight / total_weight) for member, weight in pairs])


def _predict_validation_rows(members: Sequence[Member]) -> InMemoryDataset:
    """Return the rows that the members of one fold held out, with their "outputs" `(rows, members, outputs)`."""
    rows = members[0].validation_rows
    assert rows
    return InMemoryDataset(
        {**rows.materialize().arrays, "outputs": np.stack([member.compute_output(rows) for member in members], axis=1)}
    )


def _estimate_stopping_optimism(members: Sequence[Member]) -> float:
    """Return the amount by which the mean validation loss is too low because each member stopped at its minimum.

    It is the increase if all folds had stopped at the same iteration.
    """
    histories = [member.report.validation_history for member in members]
    if not all(histories):
        return 0.0
    iterations = sorted(set(chain(*histories)))
    losses = np.array([np.interp(iterations, list(history), list(history.values())) for history in histories])
    return float(np.nan_to_num(losses.mean(axis=0).min() - losses.min(axis=1).mean(), posinf=0))


def _estimate_mse_reduction(
    fold_members: Sequence[Sequence[Member]],
    final_members: Sequence[Sequence[Member]],
    weights: Array,
    rows: InMemoryDataset,
) -> Array:
    """Return `OutOfFoldPredictions.mse_reduction`. Each fold had one member per family, and the ensemble has several.

    The members of a fold lack the same rows, so their errors are correlated. The variance of the final members is
    therefore scaled by the stacked prediction's variance between folds over the sum of its families'.
    """
    outputs_by_network: dict[int, Array] = {}

    def compute_outputs(members: Sequence[Member], weight: float) -> Array:
        for member in members:
            if id(member.network) not in outputs_by_network:
                outputs_by_network[id(member.network)] = weight * member.compute_output(rows)
        return np.array([outputs_by_network[id(member.network)] for member in members])

    indexes = [index for index, weight in enumerate(weights) if weight]
    fold_count = min(map(len, fold_members))
    outputs = np.array([compute_outputs(fold_members[index][:fold_count], weights[index]) for index in indexes])
    stacked_variance = outputs.sum(axis=0).var(axis=0).mean(axis=0)
    independent_variance = outputs.var(axis=1).sum(axis=0).mean(axis=0)
    variances = [compute_outputs(final_members[index], weights[index]).var(axis=0) for index in indexes]
    final_variance = np.sum(variances, axis=0)
    return np.asarray(np.mean(final_variance, axis=0) * np.fmax(1, stacked_variance / (independent_variance + 1e-300)))


def _apportion_members(
    weights: Array, count: int | None, max_counts: Sequence[int], min_counts: Array | None = None
) -> list[int]:
    """Return member counts proportional to `weights` (Sainte-Laguë), or `max_counts` if `count` is None."""
    if count is None:
        return list(max_counts)
    counts = (weights > 0).astype(int) if min_counts is None else min_counts.astype(int)
    while counts.sum() < count and (quotients := weights / (counts + 0.5) * (counts < max_counts)).any():
        counts[quotients.argmax()] += 1
    return list(counts.tolist())


class _FamilySearch:
    """The folds and fits of one search. Out-of-core data is sampled, but the added networks train on all rows."""

    def __init__(self, job: Job, rng: np.random.Generator, thread_count: int) -> None:
        all_rows = job.rows
        is_out_of_core = not isinstance(all_rows, InMemoryDataset) and len(all_rows) > all_rows.max_rows_in_memory
        sampled_indexes = sample_indexes(len(all_rows), all_rows.max_rows_in_memory, rng) if is_out_of_core else None
        self._rows = (
            all_rows.load_rows(len(all_rows), rng) if sampled_indexes is None else all_rows.select_rows(sampled_indexes)
        )
        self._job = replace(job, rows=self._rows)
        self._rng = rng
        self._thread_count = thread_count
        self._seconds_by_family: dict[str, float] = {}
        row_count = len(self._rows)
        splitter = job.create_splitter(self._rows)
        self._folds = splitter.assign_folds(max(_FOLD_COUNT, row_count // _MAX_VALIDATION_ROW_COUNT), rng)
        self._latest_indexes = None if splitter.dates is None else splitter.select_latest_rows(_LATEST_FRACTION)
        cluster_count = splitter.cluster_count
        self._validation_folds = self._folds // (
            2 if _FOLD_COUNT <= cluster_count < _MIN_CLUSTERS_FOR_SINGLE_FOLDS else 1
        )
        self.fold_count = int(self._validation_folds.max()) + 1
        required_fold_count = math.ceil(_OUT_OF_FOLD_ROW_COUNT * self.fold_count / cluster_count)
        self._is_fully_validated = cluster_count <= _MAX_FULLY_VALIDATED_CLUSTER_COUNT
        self._evaluated_fold_count = self.fold_count if self._is_fully_validated else min(required_fold_count, 3)
        event_count = count_events(job.task, self._rows)
        self._has_event_per_fold = event_count > self._folds.max()
        self.has_rare_events = event_count < _MAX_RARE_FRACTION * row_count
        if self.has_rare_events and row_count <= _MAX_RARE_EVENT_ROW_COUNT:
            self._evaluated_fold_count = max(
                self._evaluated_fold_count, min(self.fold_count, _MIN_EVENT_COUNT * self.fold_count // event_count)
            )
        # The streaming members all hold out the last fold, so that the rows are shuffled only once.
        self._streamed_rows: Dataset | None = None
        if sampled_indexes is not None:
            self._streamed_rows = (
                all_rows
                if job.validation_rows
                else all_rows.drop_rows(sampled_indexes[self._folds == self._folds.max()])
            )

    def _build_fold_job(self, fold: int) -> Job:
        job = self._job
        if not job.validation_rows:
            folds = self._validation_folds if 0 <= fold < self._evaluated_fold_count else self._folds
            indexes = (
                self._latest_indexes if fold == _LATEST_FOLD else np.flatnonzero(folds == fold % (folds.max() + 1))
            )
            assert indexes is not None
            rows, validation_rows = self._rows.split_holdout(indexes)
            job = replace(job, rows=rows, validation_rows=validation_rows)
        return replace(job, rows=self._streamed_rows) if fold == _STREAMED_FOLD and self._streamed_rows else job

    def _fit_member(self, family: ModelFamily, fold: int | None, max_iter: int, rng: np.random.Generator) -> Member:
        job = self._job if fold is None else self._build_fold_job(fold)
        max_row_count = family.max_row_count // (2 if family.is_expensive and fold is not None else 1)
        start_time = time.perf_counter()
        member = _fit_family(family, job, max_iter, max_row_count, rng)
        self._seconds_by_family[family.name] = time.perf_counter() - start_time
        return member

    def _run_fits(self, plans: Sequence[tuple[ModelFamily, int | None, int]]) -> list[Member | None]:
        """Return the member of each plan. The longest fits start first, so that the threads finish together.

        The order affects no member. Under `max_time` it is that of `plans`, so that whole folds finish first.
        """
        job = self._job
        rngs = self._rng.spawn(len(plans))
        order = list(range(len(plans)))
        if job.options.max_time is None:
            seconds = self._seconds_by_family
            order.sort(key=lambda index: (plans[index][1] is not None, -seconds.get(plans[index][0].name, 0)))
        fits = [partial(self._fit_member, *plans[index], rngs[index]) for index in order]
        members = run_in_parallel(fits, job.deadline, job.options.verbose, self._thread_count)
        return [members[index] for index in np.argsort(order)]

    def estimate_noise_level(self, family: ModelFamily) -> None:
        """Set the noise level or shape of the likelihood from a pilot fit of `family`."""
        pilot_job = self._build_fold_job(0)
        pilot_job = replace(pilot_job, options=replace(pilot_job.options, verbose=False))
        self._job = self._job.replace_likelihood(
            fit_member(family.features, True, pilot_job, self._rng, ThreadPool()).likelihood
        )

    def _fit_first_fold(self, families: Sequence[ModelFamily]) -> list[tuple[ModelFamily, list[Member]]]:
        members = self._run_fits([(family, 0, _SHORT_MAX_ITER) for family in families])
        return [(family, [member]) for family, member in zip(families, members, strict=True) if member]

    def cross_validate_families(
        self, families: Sequence[ModelFamily]
    ) -> tuple[list[tuple[ModelFamily, list[Member]]], Stacking, OutOfFoldPredictions]:
        """Return the remaining families with their members, the stacking weights and the out-of-fold predictions."""
        job = self._job
        evaluated_fold_count = 1 if self._job.validation_rows else self._evaluated_fold_count
        is_large = len(self._rows) >= _MIN_DEFERRING_ROW_COUNT
        deferred = [family for family in families if family.needs_smooth_response and is_large]
        immediate = [family for family in families if all(family is not other for other in deferred)]
        candidates = self._fit_first_fold(immediate or deferred)
        first_validation_rows = candidates[0][1][0].validation_rows
        assert first_validation_rows
        losses = self._compute_losses([group[0] for _, group in candidates], first_validation_rows)
        is_smooth = candidates[losses.argmin()][0].name != "trees"
        if immediate and deferred and is_smooth and job.deadline.has_time_left():
            later = self._fit_first_fold(deferred)
            losses = np.append(losses, self._compute_losses([group[0] for _, group in later], first_validation_rows))
            candidates += later
        linear_loss = losses[0] if candidates[0][0].name == "linear" else np.inf
        max_ratio = _MAX_SMALL_FOLD_LOSS_RATIO if self._is_fully_validated else _MAX_EXPENSIVE_LOSS_RATIO
        max_expensive_loss = min(max_ratio * losses.min(), _MAX_EXPENSIVE_LINEAR_RATIO * linear_loss)
        # On a separable fold, the ratio of two log losses measures only confidence.
        max_loss = _MAX_FAMILY_LOSS_RATIO * max(losses.min(), 0 if job.task.classes is None else _MIN_FOLD_LOG_LOSS)
        candidates = [
            pair
            for pair, loss in zip(candidates, losses, strict=True)
            if loss <= (max_expensive_loss if pair[0].is_expensive else max_loss)
        ] or candidates
        fold_members = self._run_fits(
            [(family, fold, _SHORT_MAX_ITER) for fold in range(1, evaluated_fold_count) for family, _ in candidates]
        )
        for index, (_, group) in enumerate(candidates):  # if time ran out, only the first few folds have members
            group += filter(None, takewhile(bool, fold_members[index :: len(candidates)]))
        folds = list(zip(*(group for _, group in candidates), strict=False))
        validation_sets = [concatenate_rows(*map(_predict_validation_rows, folds))]
        # Members that lack the latest dates only measure extrapolation in time, and are discarded.
        if self._latest_indexes is not None and not job.validation_rows and job.deadline.has_time_left():
            plans = [(family, _LATEST_FOLD, _SHORT_MAX_ITER) for family, _ in candidates]
            latest_members = [member for member in self._run_fits(plans) if member]
            validation_sets += (
                [_predict_validation_rows(latest_members)] if len(latest_members) == len(candidates) else []
            )
        # A flexible family drives a rare event's rate towards zero wherever its rows have none, and few events
        # cannot detect that. So it needs evidence that it is better than the linear one.
        is_eligible = np.ones(len(candidates), bool)
        if self.has_rare_events and candidates[0][0].name == "linear":
            is_eligible = find_significant_families(job.task, concatenate_rows(*validation_sets))
            # Early stopping on a fold without events drives the rate to zero, which that fold then scores as a gain.
            is_eligible[1:] &= self._has_event_per_fold
        optimisms = np.array([_estimate_stopping_optimism(group) for _, group in candidates])
        is_linear = np.array([family.is_linear for family, _ in candidates])
        stacking = fit_stacking(
            job, validation_sets, optimisms, is_eligible, is_linear, job.options.ensemble or len(candidates)
        )
        weights = stacking.weights[stacking.weights > 0]
        validation_set = validation_sets[0]
        outputs = validation_set["outputs"][:, stacking.weights > 0]
        mean = np.einsum("nfk,f->nk", outputs, weights)
        variance = np.einsum("nfk,f->nk", (outputs - mean[:, None]) ** 2, weights)
        # On large folds early stopping is barely optimistic, and the final members' additional rows offset that.
        loss_factor = stacking.loss_factor if self._is_fully_validated else 1.0
        optimism = loss_factor * (1 + (len(candidates) - 1) / len(validation_set))
        return candidates, stacking, OutOfFoldPredictions(validation_set, mean, variance, optimism=optimism)

    def estimate_leverages(
        self, ensemble: Ensemble, candidates: Sequence[tuple[ModelFamily, list[Member]]], weights: Array
    ) -> Array | None:
        """Return `OutOfFoldPredictions.leverage`, if the Gaussian process dominates a small regression.

        If the smooth family dominates, its linearization would give intervals that are too narrow.
        """
        job = self._job
        is_small_regression = job.task.classes is None and len(self._rows) <= _MAX_FULLY_VALIDATED_CLUSTER_COUNT
        is_process = ensemble.primary_member.name == "gp" and weights.max() > 0.5
        if not (is_small_regression and is_process and job.deadline.has_time_left()):
            return None
        groups = [
            (weight, fold_members, next(member for member in ensemble.members if member.name == family.name))
            for (family, fold_members), weight in zip(candidates, weights, strict=True)
            if weight and family.name in _INTERPOLATING_FAMILY_NAMES
        ]
        fold_jobs = [self._build_fold_job(fold) for fold in range(len(groups[0][1]))]
        return np.asarray(
            sum(weight * compute_fold_leverages(final, members, fold_jobs) for weight, members, final in groups)
        )

    def add_members(self, candidates: Sequence[tuple[ModelFamily, list[Member]]], weights: Array) -> list[list[Member]]:
        """Return additional members for each candidate family, in proportion to `weights`.

        Half as many are added if the folds have already given each family many.
        """
        families = [family for family, _ in candidates]
        requested_count = self._job.options.ensemble
        max_counts = [family.max_member_count for family in families]
        is_evidence_tuned = np.array([family.is_evidence_tuned for family in families])
        min_counts = np.minimum(max_counts, _MIN_RESTART_COUNT if self._is_fully_validated else 1)
        counts = _apportion_members(
            weights,
            requested_count or _ADDED_MEMBER_COUNT // (2 if len(candidates[0][1]) > _ADDED_MEMBER_COUNT else 1),
            max_counts,
            None if requested_count else min_counts * is_evidence_tuned * (weights > 0),
        )
        plans = [
            (
                family,
                self._select_fold(family, len(group) + index),
                _FULL_MAX_ITER if weight > _DOMINANT_WEIGHT else 2 * _SHORT_MAX_ITER,
            )
            for (family, group), weight, count in zip(candidates, weights, counts, strict=True)
            for index in range(count)
        ]
        members = self._run_fits(plans) if self._job.deadline.has_time_left() else []
        return [
            [member for member, plan in zip(members, plans, strict=False) if member and plan[0] is family]
            for family in families
        ]

    def _select_fold(self, family: ModelFamily, fold: int) -> int | None:
        """Return the fold that an added member of `family` holds out, or None if it is fitted to all rows."""
        if family.is_evidence_tuned:
            return None
        return _STREAMED_FOLD if self._streamed_rows and "adam" in family.solvers else fold

    def select_members(self, family: ModelFamily, members: list[Member]) -> list[Member]:
        """Return `members` without those that converged poorly, unless the user set the member count."""
        if not family.is_evidence_tuned or family.max_member_count == 1:
            return members[: family.max_member_count]
        losses = self._compute_losses(
            members, self._job.rows.sample_rows(family.max_row_count, np.random.default_rng(0))
        )
        order = np.argsort(losses, kind="stable")
        max_loss = _MAX_MEMBER_LOSS_RATIO * losses.min()
        return [members[index] for index in order if self._job.options.ensemble or losses[index] <= max_loss]

    def _compute_losses(self, members: Sequence[Member], rows: InMemoryDataset) -> Array:
        task = self._job.task
        weight = input_data("weight", ()) if "weight" in rows.arrays else 1.0
        graphs = [
            sum_over_rows(weight * task.likelihood.compute_loss(member.network.build_fitted_output(), task.target))
            for member in members
        ]
        return np.asarray(np.nan_to_num(np.ravel(run_once(graphs, {}, rows)), nan=np.inf))
