"""The tensors that feature functions exchange: raw values together with a well-conditioned form."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from phifit.data.columns import Column
from phifit.features.priors import Prior, PriorRuns
from phifit.graph.layout import (
    broadcast,
    concatenate,
    concatenate_flat,
    flatten,
    get_flat_indexes,
    reshape,
    sum_over,
    take,
    zeros,
)
from phifit.graph.node import CONSTANT, INPUT, Array, Node, constant, input_data
from phifit.records import replace_fields


@dataclass(frozen=True)
class AffineTransform:
    """A shift and a scale for each column: `raw = shift + scale * scaled`."""

    shift: Array
    scale: Array

    @staticmethod
    def from_center_and_std(center: Array, std: Array) -> AffineTransform:
        """Return the standardizing transform. A constant column's scale is its magnitude, or 1 if it is zero."""
        if np.count_nonzero(std > 0) == std.size:
            return AffineTransform(center, std.copy())
        return AffineTransform(center, np.where(std > 0, std, np.where(center == 0, 1.0, np.abs(center))))


@dataclass(frozen=True)
class BasisChange:
    """A block-diagonal change of basis on equal groups of columns, from index `start`.

    Both matrices are `(groups, size, size)`. `to_raw` maps weights on the conditioned
    columns to weights on the raw columns.
    """

    start: int
    to_raw: Node
    from_raw: Node


def apply_basis_changes(weights: Node, basis_changes: Sequence[BasisChange], *, to_raw: bool) -> Node:
    """Return `weights` of shape `(columns, width)`, converted to the raw basis if `to_raw`, and otherwise from it."""
    if not basis_changes:
        return weights
    parts = []
    offset = 0
    index = get_flat_indexes(weights)
    for basis_change in basis_changes:
        matrix = basis_change.to_raw if to_raw else basis_change.from_raw
        group_count, group_size, _ = matrix.shape
        block = take(
            weights, index[basis_change.start :][: group_count * group_size].reshape(group_count, 1, group_size, -1)
        )
        parts += [
            take(weights, index[offset : basis_change.start]),
            sum_over(reshape(matrix, (*matrix.shape, 1)) * block, [2]),
        ]
        offset = basis_change.start + group_count * group_size
    return reshape(
        concatenate_flat([part for part in (*parts, take(weights, index[offset:])) if part.size]), weights.shape
    )


@dataclass(frozen=True)
class Branch:
    """A named term of a tensor: the raw values that it adds to the columns from index `start`."""

    name: str
    raw: Node
    start: int


@dataclass(frozen=True)
class ScaledTensor:
    """A tensor with `raw = shift + scale * z` along the last axis, after any `basis_changes`. `z` is of order one.

    `raw` defines a feature function's output. A layer that can do so computes from `z` instead, and
    absorbs the transform into its parameter scaling. Nodes that no output reads are never evaluated.
    """

    raw: Node
    z: Node
    shift: Node
    scale: Array
    is_constant: Array  # whether each column is known to be constant
    priors: PriorRuns
    basis_changes: tuple[BasisChange, ...] = ()
    columns: tuple[Column, ...] = field(default=(), kw_only=True)  # if these are unmodified input columns
    branches: tuple[Branch, ...] = field(default=(), kw_only=True)  # if it comes from a Concat or a Sum

    @staticmethod
    def from_scaled(z: Node, shift: Node | None = None, scale: Array | float = 1.0) -> ScaledTensor:
        width = z.shape[-1]
        shift = zeros((width,)) if shift is None else broadcast(shift, (width,))
        scale = np.ones(width) * scale
        return ScaledTensor(z * scale + shift, z, shift, scale, np.zeros(width, bool), ((width, Prior.RIDGE),))

    @staticmethod
    def from_raw(raw: Node, transform: AffineTransform, is_constant: Array | None = None) -> ScaledTensor:
        """Return the tensor whose `z` is `raw` standardized by `transform`."""
        shift, scale = transform.shift, transform.scale
        z = input_data(raw.attrs["name"], raw.shape, shift, scale) if raw.op is INPUT else (raw - shift) / scale
        is_constant = np.zeros(len(scale), bool) if is_constant is None else is_constant
        return ScaledTensor(raw, z, constant(shift), scale, is_constant, ((len(scale), Prior.RIDGE),))

    @property
    def width(self) -> int:
        return self.z.shape[-1]

    @property
    def is_unscaled(self) -> bool:
        """Whether `raw` is `z`, and so is itself of order one."""
        return self.raw is self.z

    @property
    def transform(self) -> AffineTransform | None:
        """The map from `z` to `raw`, or None if it depends on parameters or includes a basis change."""
        if self.shift.op is not CONSTANT or self.basis_changes:
            return None
        return AffineTransform(self.shift.attrs["value"], self.scale)

    def with_prior(self, prior: Prior, run_count: int = 1) -> ScaledTensor:
        return replace_fields(self, priors=((self.width // run_count, prior),) * run_count)

    def with_values(self, z: Node) -> ScaledTensor:
        """Return a tensor with the values `z` and the same column scaling. There must be no basis changes."""
        return replace_fields(
            ScaledTensor.from_scaled(z, self.shift, self.scale), is_constant=self.is_constant, priors=self.priors
        )

    def select_columns(self, indexes: Sequence[int]) -> ScaledTensor:
        """Return the columns at `indexes`. There must be no basis changes."""
        priors: PriorRuns = ((len(indexes), Prior.PARAMETRIC if self.columns else Prior.RIDGE),)
        if list(indexes) == list(range(self.width)):
            priors = priors if self.columns else self.priors
            return replace_fields(self, branches=(), priors=priors) if self.branches or priors != self.priors else self
        index_array = np.array(indexes)
        z = take(self.z, get_flat_indexes(self.z)[..., index_array])
        raw = z if self.is_unscaled else take(self.raw, get_flat_indexes(self.z)[..., index_array])
        columns = tuple(self.columns[i] for i in indexes if self.columns)
        return ScaledTensor(
            raw,
            z,
            take(self.shift, index_array),
            self.scale[index_array],
            self.is_constant[index_array],
            priors,
            columns=columns,
        )

    def apply_scaling(self, transform: AffineTransform) -> Node:
        """Return `(raw - transform.shift) / transform.scale`."""
        if (own := self.transform) and own.scale is transform.scale and own.shift is transform.shift:
            return self.z
        if not self.basis_changes and np.array_equal(self.scale, transform.scale):
            return self.z + (self.shift - transform.shift) / transform.scale
        return (self.raw - transform.shift) / transform.scale

    def flatten_rows(self) -> ScaledTensor:
        """Return this tensor with each row flattened to a vector. There must be no basis changes."""
        if len(self.z.shape) == 1:
            return self
        shift = flatten(broadcast(self.shift, self.z.shape))
        repeat_count = self.z.size // self.width
        scale = np.tile(self.scale, repeat_count)
        is_constant = np.tile(self.is_constant, repeat_count)
        return ScaledTensor(
            flatten(self.raw), flatten(self.z), shift, scale, is_constant, ((self.z.size, Prior.RIDGE),)
        )


def concatenate_columns(parts: Sequence[ScaledTensor]) -> ScaledTensor:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.width for part in parts[:-1])]).tolist()
    z = concatenate([part.z for part in parts])
    return ScaledTensor(
        z if all(part.is_unscaled for part in parts) else concatenate([part.raw for part in parts]),
        z,
        concatenate_flat([part.shift for part in parts]),
        np.concatenate([part.scale for part in parts]),
        np.concatenate([part.is_constant for part in parts]),
        tuple(run for part in parts for run in part.priors),
        tuple(
            replace_fields(basis_change, start=basis_change.start + offset)
            for part, offset in zip(parts, starts, strict=True)
            for basis_change in part.basis_changes
        ),
    )
