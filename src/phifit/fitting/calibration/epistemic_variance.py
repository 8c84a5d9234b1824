"""The epistemic variance: that of the fitted mean on the link scale, without the noise."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.features.grouping import is_group_column
from phifit.features.process_kernel import NOISELESS_RATIO
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.job import Task
from phifit.fitting.member import Member
from phifit.graph.node import Array
from phifit.inference.posterior import Posterior
from phifit.inference.sandwich import compute_posterior
from phifit.inference.variance_function import MIN_MISSING_ROW_COUNT
from phifit.solvers.problem import Problem

_MAX_PROBE_ROW_COUNT = 128  # more rows estimate the slopes more precisely, at one prediction per row and column
_MAX_PROBE_ELEMENT_COUNT = 1 << 22  # bounds the memory of the permuted rows of a wide table
_MIN_DISTINCT_COUNT = 20  # a column with fewer distinct values has no gap
_MIN_GAP_RATIO = 10  # of a gap's width to the mean spacing of the distinct values


@dataclass(frozen=True)
class ExtrapolationVariance:
    """The predictive variance added for inputs outside the training support.

    Outside `support` or inside `widest_gaps`, the true function may continue at the column's typical slope.
    An unseen or missing value adds the variance of the column's whole effect. So does a missing indicator that is
    too rare for the noise model: its support is 0, and its slope the standard deviation of that effect.

    Attributes
    ----------
    support, widest_gaps : array
        Lower and upper bounds, `(2, columns)`.
    slopes, effect_variances : array
        `(columns, outputs)`.
    """

    support: Array
    widest_gaps: Array
    slopes: Array
    effect_variances: Array

    @staticmethod
    def from_ensemble(ensemble: Ensemble, X: Array, support: Array | None) -> ExtrapolationVariance:
        """Estimate slopes and effects by permuting each column of `X`. The slopes are zero if `support` is None."""
        network = ensemble.primary_member.network
        group_keys = network.features.find_group_keys()  # numeric labels have no distance between them
        columns = [column for column in network.schema.columns if not is_group_column(column, group_keys)]
        column_count = X.shape[1]
        row_count = int(np.clip(_MAX_PROBE_ELEMENT_COUNT // column_count**2, 2, _MAX_PROBE_ROW_COUNT))
        probe = X[np.random.default_rng(0).permutation(len(X))[:row_count]].astype(float)
        column_indexes = np.arange(column_count)
        permuted = np.tile(probe, (column_count + 1, 1, 1))
        permuted[column_indexes, :, column_indexes] = np.roll(probe, 1, axis=0).T
        (outputs,) = run_once([ensemble.build_output()], {}, InMemoryDataset({"X": permuted.reshape(-1, column_count)}))
        changes = outputs[: -len(probe)].reshape(column_count, len(probe), -1) - outputs[-len(probe) :]
        gaps = np.zeros((2, column_count))
        slopes = np.zeros((column_count, outputs.shape[1]))
        for index in (column.position for column in columns if column.is_continuous and support is not None):
            gaps[:, index] = _find_widest_gap(X[:, index])
            gapless = probe[:, index] - np.clip(probe[:, index], *gaps[:, index])
            mean_step = np.abs(gapless - np.roll(gapless, 1)).mean()
            slopes[index] = np.abs(changes[index]).mean(axis=0) / (mean_step or np.inf)
        support = np.array(gaps if support is None else support)
        effect_variances = np.mean(changes**2, axis=1) / 2
        for column in columns:
            if column.indicator_position is not None and column.missing_count < MIN_MISSING_ROW_COUNT:
                support[:, column.indicator_position] = 0
                # The indicator's coefficient is the mean effect of `missing_count` rows, which adds its own variance.
                variance = effect_variances[column.position] * (1 + 1 / column.missing_count)
                slopes[column.indicator_position] = np.sqrt(variance)
        return ExtrapolationVariance(support, gaps, slopes, effect_variances)

    def compute_variance(self, X: Array, unknown_rows: Mapping[int, Array]) -> Array:
        """Return `(rows, outputs)` variances. `unknown_rows` has the rows with an unknown value, by column index."""
        gap_distances = np.maximum(np.minimum(X - self.widest_gaps[0], self.widest_gaps[1] - X), 0)
        max_slopes = self.slopes.max(axis=1)
        deviations = (np.abs(X - np.clip(X, *self.support)) + gap_distances) * max_slopes
        variance = deviations**2 @ (self.slopes / np.where(max_slopes > 0, max_slopes, 1)[:, None]) ** 2
        for column_index, rows in unknown_rows.items():
            variance[rows] += self.effect_variances[column_index]
        return np.asarray(variance)


def _find_widest_gap(values: Array) -> Array:
    """Return the bounds of the widest gap in `values`. They are equal unless it far exceeds the mean spacing."""
    distinct = np.unique(values).astype(float)
    spacings = np.diff(distinct, append=distinct[-1])
    index = spacings.argmax()
    is_gap = len(distinct) >= _MIN_DISTINCT_COUNT and spacings[index] > _MIN_GAP_RATIO * spacings.mean()
    return distinct[[index, index + is_gap]]


def _is_minor_interpolant(member: Member) -> bool:
    """Return whether `member` is a noiseless Gaussian process with at most half of the ensemble's weight.

    Its leverages are per unit of its own noise variance, near zero, so the ensemble's dispersion cannot scale them.
    """
    is_noiseless = not member.is_penalty_tuned and bool(np.all(np.less(member.report.l2, NOISELESS_RATIO)))
    return member.name == "gp" and is_noiseless and member.weight <= 0.5


def build_member_problem(member: Member, task: Task, rows: Dataset, thread_pool: ThreadPool) -> Problem:
    """Return the problem that `member` solved, on `rows`."""
    if task.likelihood is not member.likelihood:
        task = replace(task, likelihood=member.likelihood)
    return member.network.create_problem(task, rows, thread_pool)


@dataclass(frozen=True)
class EpistemicVariance:
    """The sum of three variances: of each model family's parameters, between ensemble members, and of extrapolation.

    `posteriors` has the ensemble weight and the posterior of each family that has one.
    """

    ensemble: Ensemble
    posteriors: list[tuple[float, Posterior]]
    extrapolation_variance: ExtrapolationVariance | None

    @staticmethod
    def from_ensemble(
        ensemble: Ensemble,
        task: Task,
        rows: InMemoryDataset,
        thread_pool: ThreadPool,
        posterior: Posterior | None = None,
    ) -> EpistemicVariance:
        """For members fitted by Adam or by boosting, and minor interpolants, the ensemble variance is used alone."""
        members = ensemble.members
        if len(members) > 1:
            members = [
                member
                for member in members
                if member.report.solver != "adam"
                and member.network.parameter_table.size
                and not _is_minor_interpolant(member)
            ]
        posteriors = []
        for name in dict.fromkeys(member.name for member in members):
            family = [member for member in members if member.name == name]
            family_posterior = posterior
            if family_posterior is None:
                problem = build_member_problem(family[0], task, rows, thread_pool)
                family_posterior = compute_posterior(problem, family[0].result, task.copy_count)
            posteriors.append((sum(member.weight for member in family), family_posterior))
        return EpistemicVariance(ensemble, posteriors, None)

    def compute_leverages(self, rows: InMemoryDataset, thread_pool: ThreadPool) -> Array:
        """Return the output variance from the parameters' posteriors, per unit of dispersion."""
        leverages = np.zeros((len(rows), self.ensemble.primary_member.network.output.size))
        for weight, posterior in self.posteriors:
            leverages += weight * posterior.compute_leverages(rows, thread_pool)
        return leverages
