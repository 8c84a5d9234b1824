"""The quadratic penalty: a strength for each group of parameters, times that group's matrix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy import sparse

from phifit.features.priors import Prior, SplinePrior, TensorPrior, WeightPrior, is_monotone
from phifit.graph.node import Array
from phifit.records import replace_fields
from phifit.solvers.roughness import (
    SparseEntries,
    build_curvature_matrix,
    build_difference_matrix,
    build_slope_matrix,
    build_tensor_matrices,
)

type PriorBlock = tuple[Array, WeightPrior]  # the indexes `(inputs, outputs)` of weights, and their prior

# The usual weakly informative prior on a standardized coefficient. It keeps the fit of separable classes finite.
_WEAK_PRIOR_STD = 2.5
_MIN_SLOPE_DOF = 1e-4
_NEGLIGIBLE_DOF = 0.02


class GroupKind(IntEnum):
    PARAMETRIC = auto()
    SLOPE = auto()
    CURVATURE = auto()
    OTHER = auto()


class _PenaltyGroup(NamedTuple):
    row: Array
    column: Array
    value: Array
    rank: int
    kind: GroupKind
    spectra: Array | None = None


@dataclass(frozen=True)
class Penalty:
    """`θᵀSθ / 2`. S is symmetric, the sum of `strengths[group] * value` at (row, column).

    `is_tunable` lets the marginal likelihood select the strengths.
    `is_explicit` means that the user chose the features, and that only the readout is free.
    `has_shared_slopes` gives the groups of all slopes one strength, as in ridge regression.
    `spectra` is set for the first of consecutive groups that overlap, to their eigenvalues in a common basis.
    """

    size: int
    row: Array
    column: Array
    value: Array
    group: Array
    ranks: Array
    strengths: Array
    is_tunable: bool
    kinds: Array  # the GroupKind of each group
    is_explicit: bool = False
    has_shared_slopes: bool = False
    spectra: tuple[Array | None, ...] = ()

    @staticmethod
    def from_priors(
        size: int, blocks: Sequence[PriorBlock], strength: float, *, is_tunable: bool, use_roughness: bool = True
    ) -> Penalty:
        """Return a ridge penalty on `blocks`. If `is_tunable` and `use_roughness`, splines get a roughness penalty."""
        penalized = [
            (index, prior) for index, prior in blocks if strength and not (is_tunable and prior is Prior.UNPENALIZED)
        ]
        use_roughness = is_tunable and use_roughness
        groups = [group for index, prior in penalized for group in _build_groups(index, prior, use_roughness)]
        if not groups:
            indexes = np.zeros(0, int)
            values = np.zeros(0)
            return Penalty(size, indexes, indexes, values, indexes, values, values, False, indexes)
        return Penalty(
            size,
            row=np.concatenate([group.row for group in groups], dtype=int),
            column=np.concatenate([group.column for group in groups], dtype=int),
            value=np.concatenate([group.value for group in groups], dtype=float),
            group=np.arange(len(groups)).repeat([len(group.row) for group in groups]),
            ranks=np.array([group.rank for group in groups], float),
            strengths=np.full(len(groups), strength),
            is_tunable=is_tunable,
            kinds=np.array([group.kind for group in groups], int),
            spectra=tuple(group.spectra for group in groups),
        )

    def _iterate_overlaps(self) -> Iterator[tuple[slice, Array, float]]:
        """Yield the groups of each overlap, their eigenvalues times their strengths, and its number of outputs."""
        for start, spectra in enumerate(self.spectra):
            if spectra is not None:
                groups = slice(start, start + len(spectra))
                yield groups, self.strengths[groups, None] * spectra, self.ranks[start] / np.count_nonzero(spectra[0])

    def compute_effective_ranks(self) -> Array:
        """Return `tr(S⁺ S_g)` for each group g: its rank, or its share of the rank of groups that overlap."""
        ranks = self.ranks.copy()
        for groups, eigenvalues, output_count in self._iterate_overlaps():
            ranks[groups] = output_count * np.sum(eigenvalues / eigenvalues.sum(axis=0), axis=1)
        return ranks

    def compute_log_determinant(self) -> float:
        """Return the logarithm of the pseudo-determinant of S, up to a constant."""
        terms = self.ranks * np.log(self.strengths)
        for groups, eigenvalues, output_count in self._iterate_overlaps():
            terms[groups] = output_count * np.log(eigenvalues.sum(axis=0)).sum() / len(eigenvalues)
        return float(terms.sum())

    @cached_property
    def _kind_masks(self) -> tuple[Array, Array]:
        """The masks of the linear groups and of the curvature groups."""
        # NumPy compares with an int several times faster than with a member of an enumeration.
        is_linear = (self.kinds == GroupKind.PARAMETRIC.value) | (self.kinds == GroupKind.SLOPE.value)
        return is_linear, self.kinds == GroupKind.CURVATURE.value

    def find_slope_groups(self, output_count: int) -> Array:
        """Return a mask of the groups that hold one column's slope for each output."""
        return np.asarray(self._kind_masks[0] & (self.ranks == output_count))

    def find_unshrunk_groups(self, observation_count: float, output_count: int) -> Array:
        """Return a mask of the groups that the rows determine without shrinkage: an explicit model's linear terms.

        The required row count grows as the square of the number of terms: 4 for one, 80 for 10 and 1,400 for 50.
        A lower limit would give unshrunk estimates more often, at a higher prediction error for weak effects.
        """
        is_linear = self._kind_masks[0]
        term_count = float(self.ranks.dot(is_linear)) / output_count
        has_enough_rows = observation_count / output_count >= term_count * (3 + term_count / 2)
        return np.asarray(is_linear & (self.is_explicit and has_enough_rows))

    def average_by_group(self, feature_values: Sequence[float] | None) -> Array:
        """Return each group's mean of `feature_values`, which has one for each row of the readout, or else ones."""
        if feature_values is None:
            return np.ones(len(self.ranks))
        values = np.repeat(feature_values, self.size // len(feature_values))[self.row]
        entry_counts = np.bincount(self.group, minlength=len(self.ranks))
        return np.asarray(np.bincount(self.group, values, len(self.ranks)) / entry_counts)

    def estimate_strengths(
        self, theta: Array, group_dof: Array, variances: Array, observation_count: float, output_count: int
    ) -> Array:
        """Return MacKay's update of the strengths, given each group's degrees of freedom and noise variance.

        Of many irrelevant terms, each with a separate strength, a third would fit noise. So a term's first degree
        of freedom costs more as fewer of its kind are active, as in a false discovery rate threshold.
        """
        active_dof = np.minimum(group_dof, 1)
        is_slope = self.find_slope_groups(output_count)
        is_linear, is_curvature = self._kind_masks
        cost = group_dof
        for is_member in (is_linear, is_curvature):
            if (member_count := np.count_nonzero(is_member)) > 1:
                sparsity = member_count / (1 + active_dof @ is_member)
                cost = cost + is_member * active_dof * math.log(max(1, sparsity))
        squares = np.maximum(self.compute_group_traces(theta[self.row] * theta[self.column]), 1e-200)
        strengths = variances * cost / squares
        # A slope's degrees of freedom fall as 1 / strength, and must stay above rounding error for it to recover.
        max_strengths = self.strengths * np.maximum(1, group_dof / _MIN_SLOPE_DOF)
        np.minimum(strengths, max_strengths, out=strengths, where=is_slope)
        if self.has_shared_slopes:
            strengths[is_slope] = variances[is_slope] @ group_dof[is_slope] / squares[is_slope].sum()
        # A stronger penalty on a negligible component would only increase the condition number.
        is_negligible = (group_dof < _NEGLIGIBLE_DOF) & is_curvature
        np.minimum(strengths, self.strengths, out=strengths, where=is_negligible)
        is_unshrunk = self.find_unshrunk_groups(observation_count, output_count)
        return np.asarray(np.minimum(strengths, variances / _WEAK_PRIOR_STD**2, out=strengths, where=is_unshrunk))

    def replace_strengths(self, strengths: Array) -> Penalty:
        penalty = replace_fields(self, strengths=strengths)
        # A tuning calls this at each update, and these cached properties do not depend on the strengths.
        vars(penalty).update(is_diagonal=self.is_diagonal, _kind_masks=self._kind_masks)
        return penalty

    def select_span(self, span: slice) -> Penalty:
        """Return the penalty on the parameters in `span`, whose ends no group may cross."""
        if span == slice(0, self.size):
            return self
        is_kept = (span.start <= self.row) & (self.row < span.stop)
        return replace_fields(
            self,
            size=span.stop - span.start,
            row=self.row[is_kept] - span.start,
            column=self.column[is_kept] - span.start,
            value=self.value[is_kept],
            group=self.group[is_kept],
        )

    def select_parameters(self, index: Array) -> Penalty:
        """Return the penalty on the parameters at `index`, without the groups that have none of them.

        A group may also cover other parameters, if it repeats the same matrix for them, as it does for each output.
        """
        new_index = np.full(self.size, -1)
        new_index[index] = np.arange(len(index))
        is_kept = new_index[self.row] >= 0
        kept_counts = np.bincount(self.group[is_kept], minlength=len(self.ranks))
        groups = kept_counts.nonzero()[0]
        return replace_fields(
            self,
            size=len(index),
            row=new_index[self.row[is_kept]],
            column=new_index[self.column[is_kept]],
            value=self.value[is_kept],
            group=groups.searchsorted(self.group[is_kept]),
            ranks=self.ranks[groups] * kept_counts[groups] / np.bincount(self.group)[groups],
            strengths=self.strengths[groups],
            is_tunable=self.is_tunable and bool(len(groups)),
            kinds=self.kinds[groups],
            spectra=tuple(self.spectra[group] for group in groups if self.spectra),
        )

    def replace_groups(self, parts: Sequence[Penalty], indexes: Sequence[Array]) -> Penalty:
        """Return a penalty of this size with only the groups of `parts`, each on the parameters at its `indexes`."""
        offsets = accumulate((len(part.ranks) for part in parts), initial=0)
        return replace_fields(
            self,
            row=np.concatenate([index[part.row] for part, index in zip(parts, indexes, strict=True)]),
            column=np.concatenate([index[part.column] for part, index in zip(parts, indexes, strict=True)]),
            value=np.concatenate([part.value for part in parts]),
            group=np.concatenate([part.group + offset for part, offset in zip(parts, offsets, strict=False)]),
            ranks=np.concatenate([part.ranks for part in parts]),
            strengths=np.concatenate([part.strengths for part in parts]),
            kinds=np.concatenate([part.kinds for part in parts]),
            spectra=tuple(spectra for part in parts for spectra in part.spectra),
        )

    def add_group(self, row: Array, column: Array, value: Array, rank: int) -> Penalty:
        """Return a penalty that is not tunable, with one more group of unit strength."""
        return replace_fields(
            self,
            row=np.append(self.row, row),
            column=np.append(self.column, column),
            value=np.append(self.value, value),
            group=np.append(self.group, np.full(len(row), len(self.ranks))),
            ranks=np.append(self.ranks, rank),
            strengths=np.append(self.strengths, 1.0),
            is_tunable=False,
            kinds=np.append(self.kinds, GroupKind.OTHER),
        )

    @cached_property
    def entries(self) -> Array:
        return np.asarray(self.strengths[self.group] * self.value)

    @cached_property
    def is_diagonal(self) -> bool:
        return not np.count_nonzero(self.row != self.column)

    @cached_property
    def diagonal(self) -> Array:
        if not len(self.row):
            return np.zeros(self.size)
        entries = self.entries if self.is_diagonal else self.entries * (self.row == self.column)
        return np.bincount(self.row, entries, self.size)

    def __call__(self, theta: Array) -> float:
        return 0.5 * float(theta.dot(self.compute_gradient(theta)))

    def compute_gradient(self, theta: Array) -> Array:
        if self.is_diagonal:
            return np.asarray(self.diagonal * theta)
        return np.bincount(self.row, self.entries * theta[self.column], self.size)

    def compute_group_traces(self, matrix_entries: Array) -> Array:
        """Return `tr(M S_g)` for each group g at unit strength, given M's entries at (row, column)."""
        return np.bincount(self.group, self.value * matrix_entries, len(self.ranks))

    def to_sparse(self) -> sparse.csc_array:
        return sparse.csc_array((self.entries, (self.row, self.column)), (self.size, self.size))


def iterate_prior_blocks(
    start: int, shape: tuple[int, ...], priors: Sequence[tuple[int, WeightPrior]]
) -> Iterator[PriorBlock]:
    """Split the parameter array at offset `start` into blocks. `priors` has each block's row count and prior."""
    width = math.prod(shape[1:])
    for length, prior in priors:
        yield np.arange(start, start + length * width).reshape(length, width), prior
        start += length * width


def _build_groups(index: Array, prior: WeightPrior, use_roughness: bool) -> list[_PenaltyGroup]:
    """Return the groups for the weights at `index`. A spline has one for its curvature and one for its slope."""
    count = len(index)
    width = math.prod(index.shape[1:])

    def build_group(kind: GroupKind, rank: int, entries: SparseEntries) -> _PenaltyGroup:
        rows, columns, values = entries
        return _PenaltyGroup(index[rows].ravel(), index[columns].ravel(), values.repeat(width), rank * width, kind)

    if use_roughness and isinstance(prior, SplinePrior):
        return [
            build_group(GroupKind.CURVATURE, count - 1, build_curvature_matrix(prior)),
            build_group(GroupKind.SLOPE, 1, build_slope_matrix(prior)),
        ]
    if use_roughness and isinstance(prior, TensorPrior):
        curvatures, spectra, null_space = build_tensor_matrices(prior)
        ranks = np.count_nonzero(spectra, axis=1)
        first, *others = map(partial(build_group, GroupKind.CURVATURE), ranks, curvatures, strict=True)
        null_group = build_group(GroupKind.OTHER, count - spectra.shape[1], null_space)
        return [first._replace(spectra=spectra), *others, null_group]
    if use_roughness and prior in (Prior.SMOOTH, Prior.MONOTONE):
        return [build_group(GroupKind.OTHER, count, build_difference_matrix(count, is_monotone=is_monotone(prior)))]
    kind = GroupKind.PARAMETRIC if prior is Prior.PARAMETRIC else GroupKind.OTHER
    return [_PenaltyGroup(index.ravel(), index.ravel(), np.ones(index.size), index.size, kind)]
