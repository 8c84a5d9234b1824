"""Training of candidate systems in stages of limited cost, and their comparison."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from phifit.dynamics.dead_time import delay_inputs
from phifit.dynamics.ensemble import SystemEnsemble
from phifit.dynamics.padding import build_padding_weights, compute_padding
from phifit.dynamics.state_space import StateSpaceModel
from phifit.dynamics.training import PRIOR_PRECISION, SimulationProblem, Windows, build_windows, estimate_sample_cost
from phifit.engine.cost import COST_PER_SECOND
from phifit.fitting.parallel import run_in_parallel
from phifit.graph.node import Array
from phifit.solvers.loop import Deadline

_MAX_WARMUP_LENGTH = 50
_MAX_EVALUATION_SAMPLES = 30_000
_MIN_ERROR_RATIO = 1.15  # of mean squared errors, to justify more parameters
_MAX_LOG_ERROR_RATIO = 2.5  # the most that an information criterion may require
_MAX_HORIZON_GROWTH = 6  # between stages. A higher value needs fewer stages, but each starts further from its minimum.
_MAX_LONG_HORIZON = 7500  # a longer one resolves a slower drift, at a proportional cost
_LONG_WINDOW_COUNT = 8  # fewer windows would leave SIMD lanes empty
# In standard deviations of the input. A higher value tests responses that are further from the recordings.
_PERTURBATION_AMPLITUDE = 0.3
_OBSERVER_PENALTY = 1e-9  # negligible, since a shrunken gain converges slowly


@dataclass(frozen=True)
class TrainingStage:
    """Up to `max_iter` iterations on `sample_count` scored samples, or on fewer if the cost would exceed `budget`."""

    horizon: int
    sample_count: int
    max_iter: int
    budget: float

    def estimate_cost(self, system: StateSpaceModel) -> float:
        return self.sample_count * self.max_iter * estimate_sample_cost(system)


LINEAR_STAGE = TrainingStage(100, 3200, 16, 1 * COST_PER_SECOND)
TRIAL_STAGE = TrainingStage(80, 3200, 32, 2 * COST_PER_SECOND)
MEMBER_STAGE = TrainingStage(160, 6400, 64, 6 * COST_PER_SECOND)
FINAL_STAGE = TrainingStage(320, 64_000, 48, 6 * COST_PER_SECOND)


@dataclass(frozen=True, eq=False)
class SystemCandidate:
    """A trained system, its mean squared error, and the number of consecutive errors per independent one.

    `windows` are those of its last stage.
    """

    system: StateSpaceModel
    error: float
    correlation_length: float
    windows: Windows


class SystemTrainer:
    """The recordings are standardised, and shaped `(samples, inputs + outputs)`."""

    def __init__(
        self, recordings: Sequence[Array], input_count: int, deadline: Deadline, verbose: bool | str, thread_count: int
    ) -> None:
        self.input_count = input_count
        self.deadline = deadline
        self._verbose = verbose
        self._thread_count = thread_count
        self.warmup_length = min(_MAX_WARMUP_LENGTH, min(map(len, recordings)) // 5)
        paddings = [
            compute_padding(build_padding_weights(each, input_count, self.warmup_length), each) for each in recordings
        ]
        self.padding_lengths = list(map(len, paddings))
        self.recordings = list(map(np.vstack, zip(paddings, recordings, strict=True)))
        self.sample_count = sum(map(len, self.recordings))
        self.evaluation_recordings = [
            recording[: max(5 * self.warmup_length, len(recording) * _MAX_EVALUATION_SAMPLES // self.sample_count)]
            for recording in self.recordings
        ]

    def apply_delays(self, delays: Array) -> SystemTrainer:
        """Return a trainer that scores the same samples, with each input delayed by its entry of `delays`."""
        trainer = copy(self)
        trainer.recordings = [delay_inputs(each, delays) for each in self.recordings]
        trainer.evaluation_recordings = [delay_inputs(each, delays) for each in self.evaluation_recordings]
        return trainer

    def is_better(self, larger: SystemCandidate, smaller: SystemCandidate, *, use_bic: bool = True) -> bool:
        """Compare by BIC, or else by AIC, with the effective sample size of the autocorrelated errors."""
        added_count = larger.system.parameter_count - smaller.system.parameter_count
        length = max(larger.correlation_length, smaller.correlation_length) if use_bic else larger.correlation_length
        effective_size = min(self.sample_count, TRIAL_STAGE.sample_count) * larger.system.output_count / length
        penalty = added_count * (max(2, math.log(effective_size)) if use_bic else 2) / effective_size
        # Drift is so autocorrelated that the limit decides the order of integrating systems, so theirs is lower.
        adds_state = bool(smaller.system.integrated_outputs) and larger.system.order > smaller.system.order
        max_penalty = _MAX_LOG_ERROR_RATIO / (2 if adds_state and larger.system.integrated_outputs else 1)
        return larger.error * max(_MIN_ERROR_RATIO, math.exp(min(penalty, max_penalty))) < smaller.error

    def select_best(self, candidates: Sequence[SystemCandidate]) -> SystemCandidate:
        """Return the best of `candidates`, which are sorted by their number of parameters."""
        best = candidates[0]
        for candidate in candidates[1:]:
            if self.is_better(candidate, best):
                best = candidate
        return best

    @property
    def long_horizon(self) -> int:
        """The horizon that resolves the drift of a slow system: a part of the data, within one recording."""
        longest_span = max(map(len, self.recordings)) - self.warmup_length
        return min(longest_span, int(np.clip(self.sample_count // 4, MEMBER_STAGE.horizon, _MAX_LONG_HORIZON)))

    def train_systems(self, systems: Sequence[StateSpaceModel], stage: TrainingStage) -> list[SystemCandidate]:
        return self._run_tasks([partial(self._train_system, system, stage) for system in systems])

    def extend_horizons(self, candidates: Sequence[SystemCandidate], max_iter: int) -> list[SystemCandidate]:
        """Refine `candidates` on horizons that grow up to `long_horizon`, with `max_iter` iterations for each."""
        return self._run_tasks([partial(self._extend_horizon, candidate.system, max_iter) for candidate in candidates])

    def refit_observers(self, candidates: Sequence[SystemCandidate]) -> list[SystemCandidate]:
        """Train only the observer gains, on short windows. On a few long ones they overfit, to cancel the drift."""
        windows = build_windows(self.recordings, self.warmup_length, TRIAL_STAGE.horizon, TRIAL_STAGE.sample_count)
        refitted = []
        for candidate in candidates:
            system = candidate.system
            problem = SimulationProblem(system, windows.rows)
            problem.fixed = np.arange(system.observer_gain.size, len(system.theta))
            theta = problem.minimize_error(system.theta, _OBSERVER_PENALTY, LINEAR_STAGE.max_iter, self.deadline)
            refitted.append(replace(candidate, system=system.replace_theta(theta)))
        return refitted

    def compute_response_variance(self, systems: Sequence[StateSpaceModel]) -> float:
        """Return the mean variance, between `systems`, of the response to zero-mean pulses added to the inputs."""
        perturbed = [recording.copy() for recording in self.evaluation_recordings]
        for recording in perturbed:
            u = recording[self.warmup_length :, : self.input_count]
            phases = np.arange(len(u))[:, None] // self.warmup_length + np.arange(self.input_count)
            u += _PERTURBATION_AMPLITUDE * np.array([1, -1, -1, 1])[phases % 4]
        responses = [
            self.simulate_system(system, perturbed) - self.simulate_system(system, self.evaluation_recordings)
            for system in systems
        ]
        return float(np.var(responses, axis=0, ddof=1).mean())

    def _run_tasks(self, tasks: Sequence[Callable[[], SystemCandidate]]) -> list[SystemCandidate]:
        return list(filter(None, run_in_parallel(tasks, self.deadline, self._verbose, self._thread_count)))

    def _train_system(self, system: StateSpaceModel, stage: TrainingStage) -> SystemCandidate:
        stage = replace(stage, sample_count=min(stage.sample_count, self.sample_count))
        fraction = min(1.0, stage.budget / stage.estimate_cost(system))
        horizon = max(stage.horizon // 2, int(stage.horizon * fraction**0.5))
        windows = build_windows(self.recordings, self.warmup_length, horizon, int(fraction * stage.sample_count))
        return self._fit_windows(system, windows, stage.max_iter)

    def _extend_horizon(self, system: StateSpaceModel, max_iter: int) -> SystemCandidate:
        stage_count = max(1, math.ceil(math.log(self.long_horizon / MEMBER_STAGE.horizon, _MAX_HORIZON_GROWTH)))
        for horizon in np.geomspace(MEMBER_STAGE.horizon, self.long_horizon, stage_count + 1)[1:].round().astype(int):
            sample_count = max(MEMBER_STAGE.sample_count, min(2 * _LONG_WINDOW_COUNT * horizon, 4 * self.long_horizon))
            windows = build_windows(self.recordings, self.warmup_length, horizon, sample_count, _LONG_WINDOW_COUNT)
            candidate = self._fit_windows(system, windows, max_iter, is_extension=True)
            system = candidate.system
        return candidate

    def _fit_windows(
        self,
        system: StateSpaceModel,
        windows: Windows,
        max_iter: int,
        *,
        is_extension: bool = False,
    ) -> SystemCandidate:
        problem = SimulationProblem(system, windows.rows)
        scored_count = windows.rows["X"][..., -1].sum()
        theta = system.theta
        # The initial errors of an extension are mostly drift, so they overestimate the noise.
        initial_penalty_factor = 1e-3 if is_extension else 1.0
        # The penalty is proportional to the error variance, so it is estimated again as the fit improves.
        for iteration_fraction, factor in (0.25, initial_penalty_factor), (0.25, 1.0), (0.5, 1.0):
            statistics = _compute_error_statistics(problem.compute_errors(theta), scored_count)
            strength = factor * PRIOR_PRECISION * windows.overlap * math.prod(statistics)
            theta = problem.minimize_error(theta, strength, math.ceil(iteration_fraction * max_iter), self.deadline)
        system = system.replace_theta(theta)
        window_errors = problem.compute_errors(theta) * problem.error_scale
        window_error, correlation_length = _compute_error_statistics(window_errors, scored_count)
        outputs = [recording[self.warmup_length :, self.input_count :] for recording in self.evaluation_recordings]
        errors = self.simulate_system(system, self.evaluation_recordings) - np.concatenate(outputs)
        # The geometric mean: windows miss a slow drift, which dominates a long run of a chaotic or integrating system.
        error = math.sqrt(window_error * np.mean(errors**2))
        return SystemCandidate(system, error, correlation_length, windows)

    def simulate_system(self, system: StateSpaceModel, recordings: Sequence[Array]) -> Array:
        """Return the concatenated free-run outputs after each warm-up, with diverging values clipped."""
        ensemble = SystemEnsemble((system,), self.warmup_length)
        warmups = np.stack([recording[: self.warmup_length] for recording in recordings])
        states = ensemble.estimate_states(*np.split(warmups, [self.input_count], axis=-1))
        inputs = [recording[self.warmup_length :, : self.input_count] for recording in recordings]
        outputs = np.concatenate(ensemble.simulate(states, inputs))
        return clip_diverging_values(outputs)


def clip_diverging_values(values: Array) -> Array:
    """Return standardised `values` within ±1e6, with NaN replaced by the upper limit."""
    return np.asarray(np.clip(np.nan_to_num(values, nan=1e6), -1e6, 1e6))


def _compute_error_statistics(errors: Array, scored_count: float) -> tuple[float, float]:
    """Return the mean square and the correlation length of `errors`, shaped `(windows, steps, outputs)`."""
    errors = np.clip(np.nan_to_num(errors, nan=10), -10, 10)
    power = np.mean(np.abs(np.fft.rfft(errors, 2 * errors.shape[1], axis=1)) ** 2, axis=(0, 2)) + 1e-30
    mean_square = float(np.sum(errors**2) / (scored_count * errors.shape[2])) + 1e-14
    return mean_square, float(np.mean(power**2) / np.mean(power) ** 2)
