"""The solver state that persists between the batches of `partial_fit`."""

from dataclasses import dataclass, field, replace
from typing import Any

from phifit.graph.node import Array


@dataclass
class PartialFitState:
    """The state that `fit` or `partial_fit` stores for the next `partial_fit`.

    Attributes
    ----------
    total_weight : float
        The total weight of all rows so far.
    step_count, adam_moments
        The number of updates in a stream, and Adam's moment estimates.
    normal_equations : array
        The linear solver's Gram matrix. It can reveal a row's target, so only that of a stream is pickled.
    converged_weight : float
        The part of `total_weight` that had been fitted before Adam's stream began.
    penalty_strengths : array
        The penalty strengths of the latest fit.
    quadratic, unsaved_quadratic : array
        The matrix of a `QuadraticLoss` centered on the fitted parameters. It can reveal a row's target, so that of
        `fit` is neither saved nor pickled.
    """

    total_weight: float = 0.0
    step_count: int = 0
    adam_moments: list[Array] | None = None
    normal_equations: Array | None = None
    converged_weight: float = 0.0
    penalty_strengths: Array | None = None
    quadratic: Array | None = None
    unsaved_quadratic: Array | None = field(default=None, init=False)

    def get_quadratic(self) -> Array | None:
        return self.unsaved_quadratic if self.quadratic is None else self.quadratic

    def set_quadratic(self, matrix: Array | None, *, is_streaming: bool) -> None:
        self.quadratic = matrix if is_streaming else None
        self.unsaved_quadratic = None if is_streaming else matrix

    def __getstate__(self) -> dict[str, Any]:
        return vars(self if self.step_count else replace(self, normal_equations=None)) | {"unsaved_quadratic": None}
