"""Model selection: choose the integrators and the order, train several such systems, and keep those that agree."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np

from phifit.dynamics.candidates import (
    FINAL_STAGE,
    LINEAR_STAGE,
    MEMBER_STAGE,
    TRIAL_STAGE,
    SystemCandidate,
    SystemTrainer,
)
from phifit.dynamics.dead_time import estimate_delays
from phifit.dynamics.excitation import is_step_test
from phifit.dynamics.state_space import StateSpaceModel
from phifit.dynamics.subspace import identify_integrating_systems, identify_linear_systems

_ORDERS = 1, 2, 3, 4, 6, 8, 12
_MAX_LAGS = 24
_TRIAL_WIDTH = 8
_INITIAL_STDS = (0.5, 1.0, 2.0)
_AFFINE_STD = 4.0  # units that are steep from the start find friction, which switches with the sign of a velocity
_MIN_SYSTEMS = 4
_MAX_SYSTEMS = 24
_INTEGRATING_SYSTEMS = 8
_MAX_MEMBER_ERROR_RATIO = 2.0  # to the lower quartile of the candidates' errors
_MAX_INTEGRATING_ERROR_RATIO = 10.0  # the same; drift varies widely between systems that are equally good on new inputs
_MAX_DISAGREEMENT = 2.0  # times the median distance from the median simulation
_MAX_SLOW_POLE_DISTANCE = 0.01  # from 1. A higher value spends time on integrators for more systems that have none.
_MAX_DRIFT_RATIO = 4.0  # of errors. A higher value gives integrators to more systems that are only slow.
_UNSTABLE_DRIFT_RATIO = 10.0  # the same for unstable systems, which are rarer and whose errors grow exponentially
_MAX_TIME_CONSTANT = 0.75  # of the sample count. A lower value mistakes more slow poles for drift.
_MAX_RISK_RATIO = 4.0  # to the lowest risk. A lower value drops true states because of the risk's sampling error.
_MIN_DEAD_TIME = 3  # samples. A lower value spends time on delays that a few more states represent exactly.
_DEAD_TIME_ORDERS = 1, 2, 3
_LONG_TRIAL_ITERATIONS = 8
_LONG_MEMBER_ITERATIONS = 12


class SystemSearch:
    """An `order` or a `width` that is None is selected from the data."""

    def __init__(self, trainer: SystemTrainer, order: int | None, width: int | None) -> None:
        self._trainer = trainer
        self._orders = [order] if order else _ORDERS
        # Any single step response is also that of a linear system, so hidden units could only memorise disturbances.
        is_linear = width is None and is_step_test([each[:, : trainer.input_count] for each in trainer.recordings])
        self._width = 0 if is_linear else width
        supported_lags = trainer.sample_count // (10 * trainer.recordings[0].shape[1])
        self._lag_count = max(order or 1, min(_MAX_LAGS, trainer.warmup_length, supported_lags))

    def find_members(self, rng: np.random.Generator) -> list[SystemCandidate]:
        """Return the trained members of the ensemble."""
        trainer = self._trainer
        systems = identify_linear_systems(trainer.recordings, trainer.input_count, self._lag_count, self._orders)
        linear = trainer.train_systems(systems, LINEAR_STAGE)
        best_linear = trainer.select_best(linear)
        best = self._run_trials(linear, best_linear, rng)
        is_slow = np.abs(1 - best_linear.system.compute_poles()).min() < _MAX_SLOW_POLE_DISTANCE
        if is_slow and (integrating := self._find_integrating_members([best_linear, best], deepcopy(rng))):
            return self._select_members(integrating, _MAX_INTEGRATING_ERROR_RATIO)
        if best.system.width:
            initial = [candidate.system for candidate in linear if candidate.system.order >= best.system.order]
            members = [*self._train_members(initial[:2], rng), best]
        else:
            stage = FINAL_STAGE if trainer.sample_count > MEMBER_STAGE.sample_count else MEMBER_STAGE
            members = [*trainer.train_systems([best.system], stage), best]
        if is_slow and trainer.long_horizon > FINAL_STAGE.horizon and trainer.deadline.has_time_left():
            members.sort(key=_get_error)
            members = trainer.extend_horizons(members[:_MIN_SYSTEMS], _LONG_MEMBER_ITERATIONS)
        return self._select_members(members, _MAX_MEMBER_ERROR_RATIO)

    def _run_trials(
        self, linear: Sequence[SystemCandidate], best_linear: SystemCandidate, rng: np.random.Generator
    ) -> SystemCandidate:
        """Train a nonlinear system of each order until two in a row are no better. Return the best system."""
        trainer = self._trainer
        if self._width == 0 or not trainer.deadline.has_time_left():
            return best_linear
        trials: list[SystemCandidate] = []
        for initial in linear:
            trials.append(self._run_trial(initial.system, rng))
            has_plateaued = trainer.select_best(trials) not in trials[-2:]
            has_plateaued &= initial.system.order >= best_linear.system.order
            if has_plateaued or not trainer.deadline.has_time_left():
                break
        return self._select_linearity(best_linear, trainer.select_best(trials))

    def _run_trial(self, linear: StateSpaceModel, rng: np.random.Generator) -> SystemCandidate:
        width = self._width or _TRIAL_WIDTH
        systems = [linear.add_hidden_units(width, 1.0, rng, is_saturating=flag) for flag in (True, False)]
        return min(self._trainer.train_systems(systems, TRIAL_STAGE), key=_get_error)

    def _select_linearity(self, linear: SystemCandidate, nonlinear: SystemCandidate) -> SystemCandidate:
        """Return `nonlinear` if it is better than `linear`, and than a linear system with a dead time.

        Hidden units can imitate a dead time with a state that drifts to a threshold. That fits a few steps with fewer
        states than a linear system needs, but only at the amplitudes of those steps.
        """
        if self._width:
            return nonlinear
        is_better = partial(self._trainer.is_better, nonlinear, use_bic=False)
        outputs = linear.system.integrated_outputs
        return nonlinear if is_better(linear) and all(map(is_better, self._train_delayed_systems(outputs))) else linear

    def _train_delayed_systems(self, integrated_outputs: tuple[int, ...]) -> list[SystemCandidate]:
        """Return linear systems of low order whose inputs are delayed, or none if there is no dead time."""
        delays = estimate_delays(self._trainer.recordings, self._trainer.input_count)
        if delays.max() < _MIN_DEAD_TIME or not self._trainer.deadline.has_time_left():
            return []
        trainer = self._trainer.apply_delays(delays)
        arguments = trainer.recordings, trainer.input_count, self._lag_count, _DEAD_TIME_ORDERS
        if not integrated_outputs:
            return trainer.train_systems(identify_linear_systems(*arguments), LINEAR_STAGE)
        trials = trainer.train_systems(identify_integrating_systems(*arguments, integrated_outputs), LINEAR_STAGE)
        return trainer.extend_horizons(sorted(trials, key=_get_error)[:1], _LONG_TRIAL_ITERATIONS)

    def _train_members(self, linear: Sequence[StateSpaceModel], rng: np.random.Generator) -> list[SystemCandidate]:
        """Train as many varied systems as the budget allows. On long recordings, refine the best on more samples."""
        trainer = self._trainer
        width = self._width or int(np.clip(4 * round(trainer.sample_count**0.25 / 3), 8, 20))
        systems = _draw_systems(linear, _MAX_SYSTEMS, width, rng)
        costs = np.cumsum([MEMBER_STAGE.estimate_cost(system) for system in systems])
        count = max(_MIN_SYSTEMS, int(np.sum(costs <= _MIN_SYSTEMS * MEMBER_STAGE.budget)))
        members = trainer.train_systems(systems[:count], MEMBER_STAGE)
        if trainer.sample_count < MEMBER_STAGE.sample_count / 2 or not trainer.deadline.has_time_left():
            return members
        best = sorted(members, key=_get_error)[:_MIN_SYSTEMS]
        return trainer.train_systems([candidate.system for candidate in best], FINAL_STAGE)

    def _find_integrating_members(
        self, alternatives: Sequence[SystemCandidate], rng: np.random.Generator
    ) -> list[SystemCandidate]:
        """Return systems with integrators, or none if one of `alternatives`, the first of them linear, is better."""
        trainer = self._trainer
        systems = self._identify_integrators()
        if not systems or not trainer.deadline.has_time_left():
            return []
        best, affine_trials = self._run_integrating_trials(systems, rng)
        alternatives = trainer.extend_horizons(list(dict.fromkeys(alternatives)), _LONG_TRIAL_ITERATIONS)
        is_resolved = self._are_poles_resolved(alternatives[0].system)
        is_unstable = np.abs(alternatives[0].system.compute_poles()).max() > 1
        # A pole near 1 fits the drift that disturbances cause, and then gives long simulations that decay or diverge.
        # A stable system whose errors are uncorrelated has no such drift.
        alternatives = [each for each in alternatives if each.system.width or not self._width]
        if is_unstable:
            alternatives = [each for each in alternatives if _UNSTABLE_DRIFT_RATIO * each.error < best.error]
        elif not is_resolved:
            alternatives = [
                each
                for each in alternatives
                if min(each.correlation_length, _MAX_DRIFT_RATIO) * each.error < best.error
            ]
        if trainer.select_best(sorted([best, *alternatives], key=lambda each: each.system.parameter_count)) is not best:
            return []
        if not best.system.width or not trainer.deadline.has_time_left():
            return [best]
        simpler = [trial for trial in affine_trials if trial.system.parameter_count < best.system.parameter_count]
        best = self._select_identified_trial([*simpler, best], systems, rng)
        is_input_affine = best.system.is_input_affine
        initial = [system for system in systems if system.order >= best.system.order][: 1 if is_input_affine else 2]
        width = self._width or _TRIAL_WIDTH
        varied = _draw_systems(initial, _INTEGRATING_SYSTEMS, width, rng, is_input_affine=is_input_affine)
        members = sorted(trainer.train_systems(varied, TRIAL_STAGE), key=_get_error)[: _MIN_SYSTEMS + 1]
        return trainer.refit_observers(trainer.extend_horizons([best, *members], _LONG_MEMBER_ITERATIONS))

    def _are_poles_resolved(self, linear: StateSpaceModel) -> bool:
        """Return whether every mode of `linear`, apart from its integrators, decays within the recordings."""
        decay_rate = 1 - np.abs(linear.compute_poles()).max(initial=0)
        return bool(decay_rate * _MAX_TIME_CONSTANT * self._trainer.sample_count > 1)

    def _select_identified_trial(
        self, trials: Sequence[SystemCandidate], linear: Sequence[StateSpaceModel], rng: np.random.Generator
    ) -> SystemCandidate:
        """Return the last of `trials`, which are sorted by their number of parameters, whose response is identified.

        Under feedback control the input is correlated with the disturbances, so spurious terms can fit them. Their
        response to other inputs then depends on the initial weights. The risk of a trial is its error plus the
        variance of that response, which is estimated with a replica that is trained from other initial weights.
        """
        trainer = self._trainer
        if len(trials) == 1:
            return trials[0]
        linear_by_order = {system.order: system for system in linear}
        initial = [
            linear_by_order[system.order].add_hidden_units(
                system.width,
                _AFFINE_STD if system.is_input_affine else 1.0,
                rng,
                is_saturating=system.is_saturating,
                is_input_affine=system.is_input_affine,
            )
            for system in (trial.system for trial in trials)
        ]
        replicas = trainer.extend_horizons(trainer.train_systems(initial, TRIAL_STAGE), _LONG_TRIAL_ITERATIONS)
        if not trainer.deadline.has_time_left():
            return trials[-1]
        risks = [
            trial.error + trainer.compute_response_variance([trial.system, replica.system])
            for trial, replica in zip(trials, replicas, strict=True)
        ]
        return trials[int(np.flatnonzero(np.less_equal(risks, _MAX_RISK_RATIO * min(risks)))[-1])]

    def _identify_integrators(self) -> list[StateSpaceModel]:
        """Return initial systems of each order, whose integrators are those of the smoothest outputs that fit best."""
        trainer = self._trainer
        increments = np.concatenate([np.diff(recording, axis=0) for recording in trainer.recordings])
        ranking = np.argsort(increments[:, trainer.input_count :].std(axis=0)).tolist()
        families = [
            identify_integrating_systems(
                trainer.recordings, trainer.input_count, self._lag_count, self._orders, tuple(sorted(ranking[:count]))
            )
            for count in range(1, len(ranking) + 1)
        ]
        families = [family for family in families if family]
        if len(families) < 2:
            return families[0] if families else []
        samples = [family[: len(ranking) + 1][-1] for family in families]
        trained = trainer.extend_horizons(trainer.train_systems(samples, LINEAR_STAGE), _LONG_TRIAL_ITERATIONS)
        return families[int(np.argmin([candidate.error for candidate in trained]))]

    def _run_integrating_trials(
        self, systems: Sequence[StateSpaceModel], rng: np.random.Generator
    ) -> tuple[SystemCandidate, list[SystemCandidate]]:
        """Return the best linear, input-affine or general trial on long horizons, and all input-affine trials.

        Under feedback control the input is a function of the state, so a general hidden layer can fit the recordings
        with a response to the input that is wrong elsewhere. It is selected only if it is significantly better.
        """
        trainer = self._trainer
        linear: list[SystemCandidate] = []
        nonlinear: list[SystemCandidate] = []
        affine_trials: list[SystemCandidate] = []
        for system in systems:
            trials = trainer.train_systems([system], LINEAR_STAGE)
            if self._width != 0:
                if system.feedback_order:
                    affine = _draw_systems([system], 2, self._width or _TRIAL_WIDTH, rng, is_input_affine=True)
                    trials.append(min(trainer.train_systems(affine, TRIAL_STAGE), key=_get_error))
                trials.append(self._run_trial(system, rng))
            trials = trainer.extend_horizons(trials, _LONG_TRIAL_ITERATIONS)
            linear.append(trials[0])
            affine_trials += [trial for trial in trials[1:] if trial.system.is_input_affine]
            if trials[1:]:
                nonlinear.append(trainer.select_best(trials[1:]))
            # These trials are expensive, so from the third order on, one that is no better ends them.
            trials = nonlinear or linear
            if (trials[2:] and trainer.select_best(trials) is not trials[-1]) or not trainer.deadline.has_time_left():
                break
        best = trainer.select_best(linear)
        if nonlinear:
            trial = trainer.select_best(nonlinear)
            # A second integrator turns the error of the initial slope into a drift, which hidden units can fit.
            if self._width or self._are_poles_resolved(best.system) or _MAX_DRIFT_RATIO * trial.error < best.error:
                best = self._select_linearity(best, trial)
        return best, affine_trials

    def _select_members(self, candidates: Sequence[SystemCandidate], max_error_ratio: float) -> list[SystemCandidate]:
        """Keep the systems with low errors that also agree on new inputs, for which the reversed recordings serve."""
        trainer = self._trainer
        lower_quartile = np.quantile([candidate.error for candidate in candidates], 0.25, method="lower")
        members = [candidate for candidate in candidates if candidate.error <= max_error_ratio * lower_quartile]
        if len(members) <= 2:
            return members
        reversed_recordings = [
            np.concatenate([recording[: trainer.warmup_length], recording[::-1]])
            for recording in trainer.evaluation_recordings
        ]
        outputs = np.array([trainer.simulate_system(member.system, reversed_recordings) for member in members])
        distances = np.sqrt(np.mean((outputs - np.median(outputs, axis=0)) ** 2, axis=(1, 2)))
        return [members[index] for index in np.flatnonzero(distances <= _MAX_DISAGREEMENT * np.median(distances))]


def _get_error(candidate: SystemCandidate) -> float:
    return candidate.error


def _draw_systems(
    linear: Sequence[StateSpaceModel],
    count: int,
    width: int,
    rng: np.random.Generator,
    *,
    is_input_affine: bool = False,
) -> list[StateSpaceModel]:
    """Return `count` systems that vary in their `linear` part and in their initial hidden units."""
    return [
        linear[index // 2 % len(linear)].add_hidden_units(
            width,
            _AFFINE_STD if is_input_affine else _INITIAL_STDS[index % 3],
            rng,
            is_saturating=is_input_affine or index % 2 == 0,
            is_input_affine=is_input_affine,
        )
        for index in range(count)
    ]
