"""Iterates the updates of the penalty's strengths on a quadratic loss, which needs no pass over the rows."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.linalg import LinAlgError

from phifit.graph.node import Array
from phifit.solvers.curvature import Factorization
from phifit.solvers.marginal_likelihood import ObservationModel, update_strengths
from phifit.solvers.penalty import Penalty

_MAX_PENALTY_UPDATE_COUNT = 100
# Momentum on the logarithms of the strengths halves the updates on tables of 6 to 20 columns. More of it overshoots.
_MOMENTUM = 0.7
_MAX_SPEEDUP = 3.0
_NEGLIGIBLE_STRENGTH = 1e-12  # per unit of weight; it represents zero, but keeps collinear columns solvable


class QuadraticSystem(Protocol):
    """A quadratic loss of one output's weights."""

    @property
    def total_weight(self) -> float: ...

    def compute_loss(self, weights: Array) -> float: ...

    def factorize_and_solve(self, penalty: Penalty) -> tuple[Factorization, Array]:
        """Return the factorized Hessian of the penalized loss, and its minimum."""


def tune_penalty(
    system: QuadraticSystem, observations: ObservationModel, penalty: Penalty, is_unshrunk: Array
) -> Iterator[Penalty]:
    """Yield the penalty after each update of its strengths, until they converge."""

    def remove_shrinkage(penalty: Penalty) -> Penalty:
        return penalty.replace_strengths(
            np.where(is_unshrunk, _NEGLIGIBLE_STRENGTH * system.total_weight, penalty.strengths)
        )

    penalty = previous = remove_shrinkage(penalty)
    if penalty.is_tunable and np.count_nonzero(is_unshrunk) == len(is_unshrunk):  # no update could change a strength
        yield penalty
        return
    step = np.zeros(len(penalty.strengths))
    for _ in range(_MAX_PENALTY_UPDATE_COUNT if penalty.is_tunable else 0):
        try:
            factor, weights = system.factorize_and_solve(penalty)
            loss = system.compute_loss(weights)
            updated = remove_shrinkage(update_strengths(observations, penalty, factor, weights, loss, 1e3))
        except LinAlgError:
            yield previous
            return
        previous = penalty
        yield updated
        # The strengths have converged once their change would move the solution by 1% of its standard error.
        gradient_change = updated.compute_gradient(weights) - previous.compute_gradient(weights)
        if gradient_change @ factor.solve(gradient_change) <= 1e-4 * observations.estimate_variance(loss):
            return
        # The updates converge only linearly, so a strength that keeps its direction gets momentum.
        change = np.log(updated.strengths / previous.strengths)
        momentum = np.where(change * step > 0, _MOMENTUM * step, 0.0)
        momentum = np.clip(momentum, -_MAX_SPEEDUP * np.abs(change), _MAX_SPEEDUP * np.abs(change)).clip(-1, 1)
        step = change + momentum
        penalty = updated.replace_strengths(updated.strengths * np.exp(momentum))
