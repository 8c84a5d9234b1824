"""The error variance of a simulation: the noise, the drift of integrators, and the uncertainty of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import nnls

from phifit.dynamics.candidates import SystemCandidate, SystemTrainer, clip_diverging_values
from phifit.dynamics.disturbances import draw_disturbances
from phifit.dynamics.ensemble import SystemEnsemble, Trajectory
from phifit.dynamics.free_run import compute_excess_factor
from phifit.dynamics.initial_state import StatePrior
from phifit.dynamics.training import PRIOR_PRECISION, SimulationProblem
from phifit.engine.dataset import InMemoryDataset
from phifit.graph.node import Array

_MAX_SYSTEMS = 4  # whose weights are perturbed. Each costs one Gauss-Newton matrix in the fit.
_MAX_DIRECTIONS = 31  # more directions reduce the sampling error of the variance, and each costs a simulation
_DIFFERENCE_STEP = 1e-5  # in standard deviations
_DISTURBANCE_STEP = 0.01  # the same, but a gradient has larger rounding errors
_MIN_DOF = 2.0
_DISTURBANCE_COUNT = 48  # more reduce the sampling error of the weights' covariance, and each costs a gradient


class Simulation(NamedTuple):
    """The `samples` of `build_observer_step`, of which those from `start` on are predicted.

    The outputs that are not measured are zero. `state` is the ensemble's state at the first sample, and `prior` is
    None unless that state was fitted to the measured samples.
    """

    samples: Array
    start: int
    state: Array
    prior: StatePrior | None = None

    @property
    def feedback_length(self) -> int:
        """The number of leading samples with a measured output: `start`, or 0 for a run from a steady state."""
        return self.start if self.samples[0, -2] else 0


@dataclass(frozen=True, eq=False)
class SimulationUncertainty:
    """All values are standardised.

    Attributes
    ----------
    weight_factors : tuple of array
        For the first systems of the ensemble, rows whose outer products sum to the covariance of `theta`.
    noise_variance, drift_rate : array
        For each output, the error variance at the start of a free run, and its increase in each step.
    dof : float
        The degrees of freedom of those estimates.
    """

    weight_factors: tuple[Array, ...]
    noise_variance: Array
    drift_rate: Array
    dof: float

    def compute_variance(self, ensemble: SystemEnsemble, simulation: Simulation, simulated: Array) -> Array:
        """Return the error variance of `simulated`, which is the output of `ensemble` in `simulation`."""
        variances = []
        for index in range(len(self.weight_factors)):
            outputs, weight_variance, state_variance = self.propagate_covariances(ensemble, index, simulation)
            variances.append(weight_variance + state_variance + (outputs - simulated) ** 2)
        steps = np.arange(1, len(simulated) + 1)[:, None]
        model_variance = np.median(np.nan_to_num(variances, nan=np.inf, posinf=np.inf), axis=0)
        return np.asarray(self.noise_variance + steps * self.drift_rate + model_variance)

    def propagate_covariances(
        self, ensemble: SystemEnsemble, index: int, simulation: Simulation
    ) -> tuple[Array, Array, Array]:
        """Return the outputs of system `index`, and their variances from the weights and from a fitted state.

        Both are by the delta method. Without any feedback, integrated outputs are relative to their first value.
        """
        system = ensemble.systems[index]
        samples, start, state, prior = simulation
        order = system.order
        state_factor = prior.factors[index, :order, :order] if prior else np.zeros((0, order))
        directions = _DIFFERENCE_STEP * block_diag(state_factor, self.weight_factors[index])
        state_offsets, theta_offsets = np.split(np.pad(directions, [(1, 0), (0, 0)]), [order], axis=1)
        states = state[sum(each.order for each in ensemble.systems[:index]) :][:order] + state_offsets
        shape = len(states), *samples.shape
        trajectory = Trajectory(system.build_flat_observer_step, order, shape, system.theta + theta_offsets)
        errors = trajectory.run(states, samples[None])[1]
        if not simulation.feedback_length:
            errors = errors - errors[:, start, None] * system.is_output_integrated
        by_state, by_weights = np.split((errors[1:] - errors[0]) / _DIFFERENCE_STEP, [len(state_factor)])
        if prior:
            # Other weights would give another state. Ignoring that would count a change of basis as an error.
            state_jacobian, weight_jacobian = (
                _whiten(each[:, : ensemble.warmup_length], prior.error_stds[index]) for each in (by_state, by_weights)
            )
            shifts = weight_jacobian @ np.linalg.pinv(np.c_[state_jacobian, np.eye(order)])[:-order]
            by_weights = by_weights - np.tensordot(shifts, by_state, 1)
            measured = np.c_[state_jacobian[:, : start * system.output_count], np.eye(order)]
            by_state = np.tensordot(np.linalg.inv(np.linalg.qr(measured.T, mode="r")).T, by_state, 1)
        return -errors[0, start:], np.sum(by_weights[:, start:] ** 2, axis=0), np.sum(by_state[:, start:] ** 2, axis=0)


def _whiten(sensitivities: Array, error_stds: Array) -> Array:
    return np.asarray(np.nan_to_num(sensitivities / error_stds).clip(-1e100, 1e100).reshape(len(sensitivities), -1))


def estimate_uncertainty(
    trainer: SystemTrainer, members: Sequence[SystemCandidate], rmse: Array, sample_count: int
) -> SimulationUncertainty:
    """`rmse` is the error of the ensemble of `members` over the `sample_count` scored training samples."""
    ensemble = SystemEnsemble(tuple(member.system for member in members), trainer.warmup_length)
    covariances = (_factorize_covariance(trainer, member) for member in members[:_MAX_SYSTEMS])
    factors, parameter_counts = zip(*covariances, strict=True)
    noise_variance = rmse**2
    drift_rate = np.zeros_like(rmse)
    if outputs := list(ensemble.systems[0].integrated_outputs):
        noise_variance[outputs], drift_rate[outputs] = _fit_drift(ensemble, members[0].windows.rows["X"], outputs)
    independent_count = sample_count * len(rmse) / np.median(list(map(_estimate_correlation_length, members)))
    dof = max(_MIN_DOF, independent_count - np.median(parameter_counts))
    # Training errors are smaller than new ones, by the degrees of freedom that the fit used.
    correction = max(1.0, independent_count / dof)
    return SimulationUncertainty(factors, correction * noise_variance, correction * drift_rate, float(dof))


def _estimate_correlation_length(member: SystemCandidate) -> float:
    """Remove the bias that the sampling error of a mean of few periodograms gives `member.correlation_length`."""
    independent_window_count = len(member.windows.rows) / member.windows.overlap
    return max(1.0, member.correlation_length / (1 + 1 / independent_window_count))


def _factorize_covariance(trainer: SystemTrainer, member: SystemCandidate) -> tuple[Array, float]:
    """Return a factor of the Laplace approximation's covariance, and the effective number of parameters."""
    system = member.system
    rows = member.windows.rows["X"].copy()
    rows[..., -1] /= np.sqrt(member.windows.count_multiplicities())  # overlapping windows count each sample once
    problem = SimulationProblem(system, InMemoryDataset({"X": rows}))
    errors = clip_diverging_values(problem.compute_errors(system.theta))
    mean_square = np.sum(errors**2) / (np.sum(rows[..., -1] ** 2) * system.output_count) + 1e-14
    correlation_length = _estimate_correlation_length(member)
    noise_variance = mean_square * correlation_length
    prior_stds = ~problem.is_fixed / np.sqrt(PRIOR_PRECISION * problem.compute_relative_precisions())
    gram = np.nan_to_num(problem.compute_gram(system.theta), posinf=0, neginf=0)
    information, directions = np.linalg.eigh(gram * np.outer(prior_stds, prior_stds) / noise_variance)
    variance_ratios = 1 / (1 + information.clip(0))
    factor = (directions * np.sqrt(variance_ratios)).T  # in units of prior_stds
    if system.integrated_outputs:
        # The sandwich estimator. Drift is strongest at the low frequencies that determine a gain, so no single
        # correlation length describes it.
        gradients = _draw_gradients(trainer, member, problem, rows) * prior_stds / noise_variance
        factor = np.linalg.qr(np.vstack([gradients, np.eye(len(factor))]) @ factor.T @ factor, mode="r")
    if any(trainer.padding_lengths):
        excess = compute_excess_factor(trainer, system, factor, prior_stds, correlation_length)
        factor = np.linalg.qr(np.vstack([factor, excess]), mode="r")
    if len(factor) > _MAX_DIRECTIONS:
        signs = np.random.default_rng(0).choice([-1, 1], (_MAX_DIRECTIONS, len(factor)))
        factor = signs @ factor / np.sqrt(_MAX_DIRECTIONS)
    return factor * prior_stds, float(np.sum(1 - variance_ratios))


def _draw_gradients(trainer: SystemTrainer, member: SystemCandidate, problem: SimulationProblem, rows: Array) -> Array:
    """Return a factor of the covariance of the gradient of `problem` on its `rows`, by a parametric bootstrap."""
    system = member.system
    recordings = trainer.evaluation_recordings
    outputs = [recording[trainer.warmup_length :, trainer.input_count :] for recording in recordings]
    errors = np.concatenate(outputs) - trainer.simulate_system(system, recordings)
    residuals = np.split(errors, np.cumsum(list(map(len, outputs)))[:-1])
    # The windows of a long recording cover only a part of it, so the gaps between them are omitted.
    indexes = member.windows.sample_indexes
    used_indexes = np.unique(indexes)
    rng = np.random.default_rng(0)
    disturbances = [
        draw_disturbances(
            [residual[:, output] for residual in residuals],
            len(used_indexes),
            _DISTURBANCE_COUNT,
            rng,
            is_integrated=output in system.integrated_outputs,
        )
        for output in range(system.output_count)
    ]
    gradients = []
    signal = np.zeros((max(trainer.sample_count, used_indexes[-1] + 1), system.output_count))
    for disturbance in [np.zeros((len(used_indexes), system.output_count)), *np.stack(disturbances, axis=-1)]:
        signal[used_indexes] = disturbance
        windows = rows.copy()
        windows[..., system.input_count : -2] += _DISTURBANCE_STEP * signal[indexes]
        gradients.append(problem.compute_gradient(system.theta, windows))
    differences = np.nan_to_num(np.subtract(gradients[1:], gradients[0]), posinf=0, neginf=0)
    return np.asarray(differences / (_DISTURBANCE_STEP * np.sqrt(_DISTURBANCE_COUNT)))


def _fit_drift(ensemble: SystemEnsemble, windows: Array, outputs: Sequence[int]) -> Array:
    """Return the intercepts and the slopes of the mean squared errors of `outputs`, against the step in `windows`."""
    start = ensemble.warmup_length
    u, y, _, is_scored = np.split(windows, [ensemble.systems[0].input_count, -2, -1], axis=-1)
    simulated = ensemble.simulate(ensemble.estimate_states(u[:, :start], y[:, :start]), list(u[:, start:]))
    errors = clip_diverging_values(simulated - y[:, start:])
    mean_squares = np.sum(is_scored[:, start:] * errors**2, axis=0) / is_scored[:, start:].sum(axis=0).clip(1)
    design = np.c_[np.ones(len(mean_squares)), np.arange(1, len(mean_squares) + 1)]
    return np.transpose([nnls(design, mean_squares[:, output])[0] for output in outputs])
