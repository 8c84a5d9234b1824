"""The design matrix, as named blocks of columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from phifit.features.priors import Prior
from phifit.graph.node import Array
from phifit.solvers.penalty import Penalty

# The columns of `inputs`: the time in steps, the local time, and then the encoded regressors.
TIME = 0
LOCAL_TIME = 1
TREND = "trend"
_BLOCK_ROWS = 2048  # bounds the memory of the features that are computed at once

PenaltyGroup = tuple[Array, Prior]  # column indexes `(along, across)` whose weights share one penalty strength


@dataclass(frozen=True)
class DesignTerm:
    """Features of the inputs that belong to the component `name`.

    The weights of a fixed effect are estimated before the Kalman filter runs, and are not among its states.
    """

    name: str
    features: Callable[[Array], Array]
    groups: tuple[PenaltyGroup, ...]
    is_fixed_effect: bool = False

    @staticmethod
    def from_shape(
        name: str,
        features: Callable[[Array], Array],
        *shape: int,
        prior: Prior = Prior.RIDGE,
        is_fixed_effect: bool = False,
    ) -> DesignTerm:
        """Return a term with one penalty group. A smoothness prior acts along the first axis of `shape`."""
        columns = np.arange(np.prod(shape)).reshape(shape[0], -1)
        return DesignTerm(name, features, ((columns, prior),), is_fixed_effect)

    @property
    def width(self) -> int:
        return sum(columns.size for columns, _ in self.groups)


def split_rows(row_count: int) -> list[slice]:
    """Return the slices of blocks of rows. Zero rows give one empty block, so that results keep their shape."""
    return [slice(row, row + _BLOCK_ROWS) for row in range(0, max(row_count, 1), _BLOCK_ROWS)]


def compute_column_offsets(terms: Sequence[DesignTerm]) -> Array:
    """Return each term's first column in the design matrix, followed by the total column count."""
    return np.cumsum([0, *(term.width for term in terms)])


def build_design(terms: Sequence[DesignTerm], inputs: Array) -> Array:
    offsets = compute_column_offsets(terms)
    matrix = np.empty((len(inputs), offsets[-1]))
    for rows in split_rows(len(inputs)) if len(inputs) else ():
        for term, start, stop in zip(terms, offsets, offsets[1:], strict=False):
            matrix[rows, start:stop] = term.features(inputs[rows])
    return matrix


def build_design_with_intercept(terms: Sequence[DesignTerm], inputs: Array) -> Array:
    """Return the design matrix followed by a column of ones."""
    return np.column_stack([build_design(terms, inputs), np.ones(len(inputs))])


def build_penalty(terms: Sequence[DesignTerm]) -> Penalty:
    offsets = compute_column_offsets(terms)
    groups = [
        (offset + columns, prior)
        for term, offset in zip(terms, offsets, strict=False)
        for columns, prior in term.groups
    ]
    return Penalty.from_priors(offsets[-1], groups, 1.0, is_tunable=True)
