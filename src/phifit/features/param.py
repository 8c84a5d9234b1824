"""A parameter's initial value and bounds, and its groups."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phifit.features.repr_mixin import ReprMixin
from phifit.graph.node import Array, Shape

# The value of a random effect is its mean, then the deviation of an unseen group, then that of each group. No training
# row determines the second entry, so it is zero, and its posterior variance is the variance between the groups.
MEAN_INDEX = 0
UNSEEN_GROUP_INDEX = 1

type GroupLabel = str | int | float


class Param(ReprMixin):
    """A parameter's initial value, with optional bounds. One object used in several places is one parameter.

    Parameters
    ----------
    value : float or array, optional
        The initial value, which must be finite. Without one, the fit of a formula searches for it.
    lower, upper : float or array, optional
        Bounds that every solver enforces. Equal bounds fix the value.
    fixed : bool
        Hold the value constant, which excludes it from `theta`.
    by : str or int, optional
        A column of X. Each of its labels gets a value, and the formula receives the rows' values as `(n, 1)`.
        The column is not part of the formula's x.
    random : bool
        Draw the groups' values from a normal distribution, whose mean and standard deviation are estimated.
        With `fixed=True` the mean is `value`.

    Examples
    --------
    >>> pf.Function(lambda x, rate: np.exp(-rate * x), rate=pf.Param(1.0, lower=0)).theta
    array([1.])
    """

    has_value = True  # if false, `value` is a placeholder within the bounds
    by: str | int | None = None
    random = False
    has_fixed_mean = False  # of a random effect, whose deviations are free
    labels: tuple[GroupLabel, ...] | None = None  # of the groups, once `value` has an entry for each
    is_frozen = False  # whether `fixed` holds only during one fit, because of `frozen_layers`
    is_pooled = False  # whether all groups share one value, in a preliminary fit

    def __init__(
        self,
        value: ArrayLike | None = None,
        lower: ArrayLike | None = None,
        upper: ArrayLike | None = None,
        fixed: bool = False,
        *,
        by: str | int | None = None,
        random: bool = False,
    ) -> None:
        self.lower: Array = np.asarray(-np.inf if lower is None else lower, dtype=float)
        self.upper: Array = np.asarray(np.inf if upper is None else upper, dtype=float)
        if value is None:
            if fixed:
                raise ValueError("A parameter with fixed=True needs a value, got None.")
            self.has_value = False
            value = _choose_placeholder(self.lower, self.upper)
        self.value: Array = np.array(value, dtype=float)
        if not np.isfinite(self.value).all():
            raise ValueError(f"An initial value must be finite, got {self.value}.")
        self.fixed = bool(fixed)
        if lower is not None or upper is not None:
            self._validate_bounds()
            self.fixed |= bool((self.lower == self.upper).all())
        if by is not None or random:
            self.by = by
            self.random = bool(random)
            if random and fixed:
                self.has_fixed_mean = True
                self.fixed = False
            self._validate_grouping()

    def _validate_bounds(self) -> None:
        if not (is_broadcastable(self.lower, self.value.shape) and is_broadcastable(self.upper, self.value.shape)):
            raise ValueError(
                f"The bounds [{self.lower}, {self.upper}] do not broadcast to the value's shape {self.value.shape}."
            )
        if not ((self.lower <= self.value) & (self.value <= self.upper)).all():
            raise ValueError(f"The initial value {self.value} is outside its bounds [{self.lower}, {self.upper}].")

    def _validate_grouping(self) -> None:
        if isinstance(self.by, bool) or not isinstance(self.by, str | int):
            raise ValueError(f"by must be the name or index of the column of group labels, got {self.by!r}.")
        if self.value.ndim or self.fixed:
            raise ValueError(f"A parameter with by={self.by!r} must be one free number, got {self!r}.")
        if self.random and np.isfinite([self.lower, self.upper]).any():
            raise ValueError(
                f"A parameter with random=True is normally distributed and cannot have bounds, got {self!r}. "
                "To keep it positive, fit its logarithm and apply np.exp in the formula."
            )

    def get_group_values(self) -> dict[GroupLabel, float]:
        """Return the value of each group or, for a random effect, its deviation from the mean."""
        return dict(zip(self.labels, self.value[-len(self.labels) :].tolist(), strict=True)) if self.labels else {}

    def set_labels(self, labels: tuple[GroupLabel, ...]) -> None:
        """Resize `value` for the groups `labels`, in place. A group that it had before keeps its value."""
        previous_values = self.get_group_values()
        if self.random:
            deviations = [previous_values.get(label, 0.0) for label in labels]
            self.value = np.array([self.value.flat[MEAN_INDEX], 0.0, *deviations])
        else:
            default = float(np.median(self.value))
            self.value = np.array([previous_values.get(label, default) for label in labels])
        self.labels = labels

    def __deepcopy__(self, memo: dict[int, Any]) -> Param:
        """Copy only the arrays. Each fit copies its features, and the generic protocol is slow."""
        copied = object.__new__(type(self))
        vars(copied).update({name: x.copy() if isinstance(x, np.ndarray) else x for name, x in vars(self).items()})
        return copied

    def with_value(self, value: ArrayLike) -> Param:
        """Return a copy with a new `value` and the same bounds."""
        updated = object.__new__(type(self))
        vars(updated).update(vars(self))
        updated.value = np.array(value, dtype=float)
        vars(updated).pop("has_value", None)
        return updated


def _choose_placeholder(lower: Array, upper: Array) -> Array:
    """Return 1, or a value strictly between the bounds if they exclude 1."""
    if not (lower <= upper).all():
        raise ValueError(f"The lower bound must not exceed the upper bound, got [{lower}, {upper}].")
    with np.errstate(invalid="ignore"):
        margin = np.minimum((upper - lower) / 2, np.maximum(1, np.minimum(np.abs(lower), np.abs(upper))))
        return np.where(lower >= 1, lower + margin, np.where(upper <= 1, upper - margin, 1.0))


def is_broadcastable(values: ArrayLike, shape: Shape) -> bool:
    """Return whether `values` can be broadcast to `shape`."""
    lengths = zip(reversed(np.shape(values)), reversed(shape), strict=False)
    return np.ndim(values) <= len(shape) and all(length in (1, target_length) for length, target_length in lengths)


def as_param(value: Param | ArrayLike | None) -> Param:
    return value if isinstance(value, Param) else Param(value)
