"""Penalty strengths that maximize the marginal likelihood, by MacKay's fixed-point updates."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.linalg import LinAlgError

from phifit.engine.cost import COST_PER_SECOND
from phifit.graph.node import Array
from phifit.solvers.curvature import FIXED_PRECISION, Curvature, Factorization
from phifit.solvers.likelihoods import Likelihood
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem

_MIN_STRENGTH = 1e-13  # per unit of weight
MAX_STRENGTH = 1e8  # per unit of weight
_MIN_LOGIT_STRENGTH = 1.0
_MIN_RESIDUAL_DOF_FRACTION = 0.1  # of the observations; the noise variance is estimated from these
_MAX_UPDATE_COST = 0.5 * COST_PER_SECOND
_MAX_MATRIX_SIZE = 4000
# With fewer slopes, or more rows for each, a shared strength gains too little to justify tuning it as well.
_MIN_SHARED_SLOPES = 10
_MAX_ROWS_PER_SHARED_SLOPE = 10
_SHARING_MARGIN_NATS = 3.0  # a smaller margin gives up the selection of a few weak effects by chance


def is_tuning_affordable(problem: Problem) -> bool:
    return (
        problem.matrix_cost <= max(_MAX_UPDATE_COST, 20 * problem.pass_cost)
        and min(problem.size, problem.residual_count) <= _MAX_MATRIX_SIZE
    )


@dataclass(frozen=True)
class ObservationModel:
    """The likelihood and the effective sample size, which together convert a loss to a log likelihood."""

    likelihood: Likelihood
    total_weight: float = 1.0
    observations_per_weight: float = 1.0
    output_count: int = 1
    fixed_count: int = 0  # parameters that use no degree of freedom

    @staticmethod
    def from_problem(problem: Problem, total_weight: float | None = None) -> ObservationModel:
        return ObservationModel(
            problem.likelihood,
            total_weight or problem.total_weight,
            problem.rows.observations_per_weight * (problem.targets_per_row / problem.output_count),
            problem.output_count,
            problem.fixed_count,
        )

    @property
    def effective_count(self) -> float:
        """The number of independent scalar observations."""
        return self.total_weight * self.observations_per_weight * self.output_count / self.likelihood.design_effect

    def estimate_variance(self, loss: float, model_dof: float = 0.0) -> float:
        """Return the loss per unit of log likelihood, for a model with `model_dof` effective degrees of freedom."""
        likelihood = self.likelihood
        if likelihood.dispersion:
            return likelihood.design_effect * likelihood.dispersion
        residual_dof = max(self.effective_count - model_dof, 0.5)
        pearson_statistic = 2 * loss * likelihood.get_pearson_ratio()
        return max(pearson_statistic / residual_dof, likelihood.design_effect * likelihood.min_dispersion)

    def compute_negative_log_likelihood(self, loss: float) -> float:
        """Return the negative log likelihood of rows with this `loss`, up to an additive constant."""
        variance = self.estimate_variance(loss) + 1e-300
        return loss / variance + self.effective_count / (2 * self.likelihood.get_pearson_ratio()) * math.log(variance)


def _compute_group_dof(penalty: Penalty, factor: Factorization) -> Array:
    """Return each group's effective degrees of freedom: the number of its parameters that the data determine."""
    ranks = penalty.compute_effective_ranks()
    return np.asarray(np.maximum(np.minimum(ranks - penalty.strengths * factor.compute_traces(), ranks), 1e-9))


def update_strengths(
    observations: ObservationModel,
    penalty: Penalty,
    factor: Factorization,
    theta: Array,
    loss: float,
    max_change: float,
) -> Penalty:
    """Return `penalty` after one MacKay update, which changes each strength by at most the factor `max_change`."""
    group_dof = _compute_group_dof(penalty, factor)
    relative_effects = penalty.average_by_group(observations.likelihood.relative_design_effects)
    unpenalized_count = penalty.size - penalty.compute_effective_ranks().sum() - observations.fixed_count
    model_dof = group_dof @ relative_effects + unpenalized_count
    observation_count = observations.effective_count
    variances = observations.estimate_variance(loss, model_dof) * relative_effects
    strengths = penalty.estimate_strengths(theta, group_dof, variances, observation_count, observations.output_count)
    if observations.likelihood.dispersion is None and penalty.size > observation_count:
        # An overparameterized model can interpolate the rows, and the estimated noise variance would then be zero.
        dof_ratio = max(observation_count - model_dof, 1e-9) / (_MIN_RESIDUAL_DOF_FRACTION * observation_count)
        if dof_ratio < 3:
            strengths = np.maximum(strengths, penalty.strengths / dof_ratio)
    strengths = np.minimum(np.maximum(strengths, penalty.strengths / max_change), penalty.strengths * max_change)
    total_weight = observations.total_weight
    return penalty.replace_strengths(
        np.minimum(np.maximum(strengths, _MIN_STRENGTH * total_weight), MAX_STRENGTH * total_weight)
    )


def propose_shared_slopes(observations: ObservationModel, penalty: Penalty) -> Penalty | None:
    """Return an initial penalty with one strength for all slopes, or None unless there are many for the rows.

    A strength for each slope suits a few large effects, and one for all suits many small ones.
    """
    is_slope = penalty.find_slope_groups(observations.output_count)
    row_count = observations.effective_count / observations.output_count
    if not penalty.is_tunable or is_slope.sum() < max(_MIN_SHARED_SLOPES, row_count / _MAX_ROWS_PER_SHARED_SLOPE):
        return None
    strengths = np.where(is_slope, observations.total_weight, penalty.strengths)
    return replace(penalty, strengths=strengths, has_shared_slopes=True)


def score_slope_penalty(
    observations: ObservationModel, penalty: Penalty, factor: Factorization, objective: float
) -> float:
    """Return the negative log marginal likelihood, plus the description length of selecting any separate slopes."""
    score = observations.compute_negative_log_likelihood(objective)
    score += 0.5 * float(factor.compute_log_determinant() - penalty.compute_log_determinant())
    if penalty.has_shared_slopes:
        return score + _SHARING_MARGIN_NATS
    output_count = observations.output_count
    slope_dof = _compute_group_dof(penalty, factor)[penalty.find_slope_groups(output_count)] / output_count
    return score + float(slope_dof.sum() * (1 - np.log(slope_dof.mean())))


class PenaltyTuner:
    """Updates the penalty during an iterative fit.

    In a network, repeated updates drift towards large readout weights on nearly equal features, which overfits. The
    marginal likelihood decreases on that path, so for a network each update also scores the parameters, and the loop
    keeps the best.
    """

    def __init__(self, problem: Problem, max_change: float, total_weight: float | None = None) -> None:
        """Pass `total_weight` to include earlier batches."""
        self.observations = ObservationModel.from_problem(problem, total_weight)
        self._problem = problem
        self._max_change = max_change
        self._readout_start = problem.readout.span.start if problem.readout else problem.size
        # An unpenalized parameter gets a unit-variance prior if it is well scaled, and otherwise a diffuse one.
        self._prior_precisions = np.where(problem.is_well_scaled, 1.0, 1e-3)
        self._fixed_precisions = FIXED_PRECISION * self.observations.total_weight * problem.is_fixed

    def factorize_hessian(
        self, penalty: Penalty, theta: Array, objective: float, curvature: Curvature | None = None
    ) -> tuple[Factorization, Array]:
        """Return the factorized Hessian of `objective`, and the prior precisions of the unpenalized parameters."""
        problem = self._problem
        total_weight = self.observations.total_weight
        curvature = curvature or problem.compute_curvature(theta, penalty.is_diagonal)
        is_unpenalized = penalty.diagonal == 0
        precision = self._prior_precisions * self.observations.estimate_variance(objective)
        precision = is_unpenalized * (1e-9 * curvature.diagonal + precision + _MIN_STRENGTH * total_weight)
        return curvature.factorize(penalty, precision + self._fixed_precisions), precision[is_unpenalized]

    def update_penalty(
        self, penalty: Penalty, theta: Array, loss: float, curvature: Curvature | None = None
    ) -> tuple[Penalty, float | None]:
        """Return the next penalty and, for a network, the negative log marginal likelihood under `penalty`."""
        observations = self.observations
        is_network = self._problem.is_network
        objective = loss + penalty(theta)
        try:
            factor, precisions = self.factorize_hessian(penalty, theta, objective, curvature)
        except LinAlgError:
            return penalty.replace_strengths(2 * penalty.strengths), math.inf if is_network else None
        next_penalty = update_strengths(observations, penalty, factor, theta, loss, self._max_change)
        if not is_network:
            return next_penalty, None
        # Bound the readout's L2 strength from below: logits diverge on classes that a network can separate.
        if observations.likelihood.is_categorical:
            is_readout_group = np.bincount(penalty.group, penalty.row >= self._readout_start) > 0
            min_strengths = is_readout_group * _MIN_LOGIT_STRENGTH * observations.likelihood.design_effect
            next_penalty = next_penalty.replace_strengths(np.maximum(next_penalty.strengths, min_strengths))
            # Saturated logits have no curvature, which inflates the marginal likelihood.
            if (penalty.strengths < min_strengths).any():
                return next_penalty, None
        prior_log_determinant = penalty.compute_log_determinant() + float(np.log(precisions).sum())
        score = observations.compute_negative_log_likelihood(objective)
        return next_penalty, score + 0.5 * float(factor.compute_log_determinant() - prior_log_determinant)
