"""The fitted model of a dynamic system, in the user's units, and the function that fits it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.inputs import ColumnNames
from phifit.data.statistics import compute_mean_and_std
from phifit.dynamics.candidates import SystemTrainer
from phifit.dynamics.ensemble import SystemEnsemble
from phifit.dynamics.excitation import Excitation
from phifit.dynamics.initial_state import StatePrior, build_prior_mean, find_settling_length
from phifit.dynamics.recordings import (
    is_recording_list,
    read_signals,
    require_channel_count,
    require_matching_recordings,
)
from phifit.dynamics.search import SystemSearch
from phifit.dynamics.uncertainty import Simulation, SimulationUncertainty, estimate_uncertainty
from phifit.engine.threads import open_thread_pool
from phifit.features.scaled_tensor import AffineTransform
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import Array, Node, as_per_row, constant, input_data
from phifit.solvers.loop import Deadline

_MIN_SAMPLES = 10
_DIVERGENCE_FACTOR = 20  # times the largest output in training, scaled up if the input is larger than it was there
# The excitation warning. Lower thresholds also warn of predictions that are accurate; higher ones miss wrong ones.
_MIN_WEAK_POWER_RATIO = 30.0  # of a new input to the training input, along a direction of their lags
_MIN_WEAK_FRACTION = 0.02  # of a new input's power along such directions, above which the model's variance is computed
_MAX_RELATIVE_STD = 0.2  # from the weights' covariance, relative to the output's variation
_MIN_ABSENT_ENERGY_RATIO = 100.0  # of one new sample to all training samples, along a direction
_MIN_ABSENT_FRACTION = 0.1  # of a new input's power along such directions, above which no model is reliable


@dataclass(frozen=True, eq=False)
class DynamicsModel:
    """The whole fitted state of a `Dynamics`.

    `is_1d` is whether y had no channel axis. `max_magnitudes` has the largest standardised value of each input and
    output in training, and `rmse` each output's simulation error there. `initial_levels` is the first training value
    of each integrated output, and `settling_length` the number of steps to a steady state. `state_prior`,
    `excitation` and `uncertainty` are None in a model that release 0.1.0 saved.
    """

    ensemble: SystemEnsemble
    input_scaling: AffineTransform
    output_scaling: AffineTransform
    input_names: ColumnNames | None
    output_names: ColumnNames | None
    is_1d: bool
    max_magnitudes: Array
    rmse: Array
    initial_levels: Array
    settling_length: int
    state_prior: StatePrior | None
    excitation: Excitation | None
    uncertainty: SimulationUncertainty | None

    @property
    def input_count(self) -> int:
        return len(self.input_scaling.scale)

    @property
    def output_count(self) -> int:
        return len(self.output_scaling.scale)

    @property
    def warmup_length(self) -> int:
        return self.ensemble.warmup_length

    @property
    def integrated_outputs(self) -> list[int]:
        return list(self.ensemble.systems[0].integrated_outputs)

    @property
    def _is_integrated(self) -> Array:
        return self.ensemble.systems[0].is_output_integrated

    def predict(self, u: Any, initial: Any) -> Any:
        """Validate the user's signals and simulate them. A list of recordings gives a list."""
        inputs, initial_outputs = self._read_arguments(u, initial)
        return self._format_outputs(self._simulate_and_warn(inputs, initial_outputs)[0], u)

    def predict_interval(self, u: Any, initial: Any, level: float) -> tuple[Any, Any]:
        """Return the bounds of the measured output, each like the result of `predict`."""
        if not self.uncertainty:
            raise ValueError("This Dynamics was saved by phifit 0.1.0, without error statistics. Fit it again.")
        inputs, initial_outputs = self._read_arguments(u, initial)
        quantile = stdtrit(self.uncertainty.dof, (1 + level) / 2)
        bounds = []
        for measured, y, simulation in zip(
            initial_outputs, *self._simulate_and_warn(inputs, initial_outputs), strict=True
        ):
            margin = np.zeros_like(y)
            if len(measured) < len(y):
                with np.errstate(all="ignore"):
                    simulated = _standardize_signal(y[len(measured) :], self.output_scaling)
                    if not len(measured):
                        simulated -= self._is_integrated * simulated[0]
                    variance = self.uncertainty.compute_variance(self.ensemble, simulation, simulated)
                margin[len(measured) :] = quantile * np.sqrt(variance) * self.output_scaling.scale
            center = np.where(np.isfinite(margin), y, 0)
            bounds.append((center - margin, center + margin))
        lower, upper = zip(*bounds, strict=True)
        return self._format_outputs(lower, u), self._format_outputs(upper, u)

    def _read_arguments(self, u: Any, initial: Any) -> tuple[list[Array], list[Array]]:
        """Return the inputs and the initial outputs, which have no rows if `initial` is None."""
        is_list = is_recording_list(u)
        inputs, _ = read_signals(u, "u", is_list, self.input_names)
        require_channel_count(inputs, "u", self.input_count)
        if initial is None:
            return inputs, [np.zeros((0, self.output_count))] * len(inputs)
        initial_outputs, _ = read_signals(initial, "initial", is_list, self.output_names)
        require_channel_count(initial_outputs, "initial", self.output_count)
        lengths = list(map(len, inputs))
        initial_lengths = list(map(len, initial_outputs))
        if len(initial_lengths) != len(lengths) or np.greater(initial_lengths, lengths).any():
            raise ValueError(
                f"initial must hold the first samples of each recording, but has {initial_lengths} "
                f"samples where u has {lengths}."
            )
        return inputs, initial_outputs

    def _format_outputs(self, outputs: Sequence[Array], u: Any) -> Any:
        outputs = [y[:, 0] if self.is_1d else y for y in outputs]
        return outputs if is_recording_list(u) else outputs[0]

    def _simulate_and_warn(
        self, inputs: Sequence[Array], initial_outputs: Sequence[Array]
    ) -> tuple[list[Array], list[Simulation]]:
        outputs, simulations = self.simulate(inputs, initial_outputs)
        for index, (u, measured) in enumerate(zip(inputs, initial_outputs, strict=True)):
            location = f" of recording {index}" if len(inputs) > 1 else ""
            self._warn_of_weak_excitation(u, len(measured), simulations[index], location)
        return outputs, simulations

    def simulate(
        self, inputs: Sequence[Array], initial_outputs: Sequence[Array]
    ) -> tuple[list[Array], list[Simulation]]:
        """Return the output and the `Simulation` for each of `inputs`. An output starts with its `initial_outputs`."""
        simulations = list(map(self._build_simulation, inputs, initial_outputs, strict=True))
        simulations, states = self._estimate_states(simulations)
        free_inputs = [each.samples[each.feedback_length :, : self.input_count] for each in simulations]
        outputs = []
        for index, standardized in enumerate(self.ensemble.simulate(states, free_inputs)):
            with np.errstate(all="ignore"):
                simulated = standardized * self.output_scaling.scale + self.output_scaling.shift
                if not simulations[index].feedback_length:
                    simulated = self._drop_settling_transient(simulated)
            outputs.append(np.concatenate([initial_outputs[index], simulated]))
            self._warn_of_divergence(inputs[index], outputs[index], f" of recording {index}" if len(inputs) > 1 else "")
        return outputs, simulations

    def _estimate_states(self, simulations: Sequence[Simulation]) -> tuple[list[Simulation], Array]:
        """Return `simulations` with their fitted first states, and the state at which each one's free run starts.

        That is the observer's after a complete warm-up, and a least-squares fit to a shorter one. Without measured
        outputs it is the first state, from which the system settles.
        """
        simulations = list(simulations)
        states = np.stack([simulation.state for simulation in simulations])
        warmups = [simulation.samples[: simulation.feedback_length] for simulation in simulations]
        if complete := [index for index, each in enumerate(simulations) if each.feedback_length and not each.prior]:
            signals = np.stack([warmups[index][:, :-2] for index in complete])
            states[complete] = self.ensemble.estimate_states(*np.split(signals, [self.input_count], axis=-1))
        if self.state_prior and (short := [index for index, each in enumerate(simulations) if each.prior]):
            first_states, states[short] = self.state_prior.fit_states(
                self.ensemble, [warmups[index] for index in short]
            )
            for index, state in zip(short, first_states, strict=True):
                simulations[index] = simulations[index]._replace(state=state)
        return simulations, states

    def _drop_settling_transient(self, simulated: Array) -> Array:
        """Return the rows after `settling_length`, with the integrated outputs shifted to start at `initial_levels`."""
        settled = simulated[self.settling_length :]
        settled[:, self._is_integrated] += self.initial_levels - settled[0, self._is_integrated]
        return settled

    def build_step_graph(self) -> tuple[Node, Node]:
        """Return the next state and the current output, from the data "state" `(states,)` and "u" `(inputs,)`.

        The input and the output are in the user's units. The state has none.
        """
        u = input_data("u", (self.input_count,), self.input_scaling.shift, self.input_scaling.scale)
        state, output = self.ensemble.build_step(input_data("state", (self.ensemble.order,)), u)
        return state, output * self.output_scaling.scale + self.output_scaling.shift

    def build_initial_state_graph(self) -> Node:
        """Return the state after the data "u" and "y", which are `(warmup_length, channels)` in the user's units.

        A step from this state gives the output at row `warmup_length`.
        """
        u = input_data("u", (self.warmup_length, self.input_count), self.input_scaling.shift, self.input_scaling.scale)
        y = input_data(
            "y", (self.warmup_length, self.output_count), self.output_scaling.shift, self.output_scaling.scale
        )
        return self.ensemble.build_observer(u, y)

    def build_state_fitting_graphs(self, prior: StatePrior) -> tuple[Node, Node, Node]:
        """Return the mean of `prior`, and the observer's next state and standardised errors.

        They read the data "state", and one sample of "u" and "y" in the user's units.
        """
        u = input_data("u", (self.input_count,), self.input_scaling.shift, self.input_scaling.scale)
        y = input_data("y", (self.output_count,), self.output_scaling.shift, self.output_scaling.scale)
        sample = concatenate_flat([u, y, as_per_row(constant(np.ones(2)))])
        state = input_data("state", (self.ensemble.order,))
        return build_prior_mean(self.ensemble, prior.mean, u, y), *self.ensemble.build_observer_step(state, sample)

    def _build_simulation(self, u: Array, initial_output: Array) -> Simulation:
        """Precede the predicted samples with the end of `initial_output`, or else with copies of the first input.

        A model without a `state_prior` pads a short `initial_output` with copies of its first sample.
        """
        measured_count = len(initial_output)
        prior = self.state_prior if 0 < measured_count < self.warmup_length else None
        start = measured_count if prior else self.warmup_length if measured_count else self.settling_length
        rows = np.arange(measured_count - start, len(u)).clip(0)
        y = np.zeros((len(rows), self.output_count))
        has_feedback = np.zeros(len(rows))
        if measured_count:
            y[:start] = _standardize_signal(initial_output[rows[:start]], self.output_scaling)
            has_feedback[:start] = 1
        samples = np.c_[_standardize_signal(u[rows], self.input_scaling), y, has_feedback, np.ones(len(rows))]
        return Simulation(samples, start, self.ensemble.get_observer_states(samples[:1])[0], prior)

    def _warn_of_weak_excitation(self, u: Array, measured_count: int, simulation: Simulation, location: str) -> None:
        """Warn if training lacked much of `u` altogether, or had too little of it to determine the response."""
        if not (self.excitation and self.uncertainty) or len(u) == measured_count:
            return
        ratios = _MIN_WEAK_POWER_RATIO, _MIN_ABSENT_ENERGY_RATIO * self.excitation.sample_count
        with np.errstate(all="ignore"):
            standardized = _standardize_signal(u, self.input_scaling)
            weak, absent = self.excitation.compute_excess_fractions(standardized, measured_count, ratios)
            if not weak.max() > _MIN_WEAK_FRACTION:
                return
            if absent.max() <= _MIN_ABSENT_FRACTION:
                y, variance, _ = self.uncertainty.propagate_covariances(self.ensemble, 0, simulation)
                if np.all(variance.mean(axis=0) <= _MAX_RELATIVE_STD**2 * np.maximum(np.mean(y**2, axis=0), 1)):
                    return
        channel = int(weak.argmax())
        name = self.input_names[channel] if self.input_names else channel
        warnings.warn(
            f"The training input was not persistently exciting for this simulation: {weak[channel]:.0%} of the power "
            f"of input {name!r}{location} is at frequencies, amplitudes or combinations of inputs that training "
            "lacked, so the response is not identified. Add a recording with such an input.",
            RuntimeWarning,
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )

    def _warn_of_divergence(self, u: Array, y: Array, location: str) -> None:
        max_u, max_y = np.split(np.maximum(self.max_magnitudes, 1), [self.input_count])
        limit = _DIVERGENCE_FACTOR * max_y * max(1, (np.abs(_standardize_signal(u, self.input_scaling)) / max_u).max())
        with np.errstate(all="ignore"):
            standardized = _standardize_signal(y, self.output_scaling)
            # An integrated output is unbounded, so the limit applies to its increments.
            deviations = np.where(
                self._is_integrated, np.diff(standardized, axis=0, prepend=standardized[:1]), standardized
            )
        is_bounded = (np.abs(deviations) <= limit).all(axis=1)
        if not is_bounded.all():
            row = is_bounded.argmin()
            warnings.warn(
                f"The simulation diverges: at row {row}{location} the output is {y[row].tolist()}, far beyond "
                "training. The system may be unstable there, or need recordings with such inputs.",
                RuntimeWarning,
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )


def fit_dynamics_model(
    u: Any,
    y: Any,
    *,
    order: int | None,
    width: int | None,
    rng: np.random.Generator,
    deadline: Deadline,
    n_jobs: int | None,
    verbose: bool | str,
) -> DynamicsModel:
    """Fit the user's signals. Once `deadline` has expired or recorded Ctrl-C, the best systems so far are returned."""
    is_list = is_recording_list(u)
    if y is None or is_list != is_recording_list(y):
        raise ValueError("u and y must both be one recording, or both be lists of recordings.")
    inputs, input_names = read_signals(u, "u", is_list)
    outputs, output_names = read_signals(y, "y", is_list)
    require_matching_recordings(inputs, outputs, max(_MIN_SAMPLES, 3 * (order or 0)))
    input_scaling = _fit_scaling(inputs)
    output_scaling = _fit_scaling(outputs)
    recordings = [
        np.c_[_standardize_signal(input_signal, input_scaling), _standardize_signal(output_signal, output_scaling)]
        for input_signal, output_signal in zip(inputs, outputs, strict=True)
    ]
    with open_thread_pool(n_jobs) as thread_pool:
        trainer = SystemTrainer(recordings, len(input_scaling.scale), deadline, verbose, thread_pool.size)
        members = SystemSearch(trainer, order, width).find_members(rng)
    ensemble = SystemEnsemble(tuple(member.system for member in members), trainer.warmup_length)
    excitation = Excitation.from_inputs(
        [recording[:, : trainer.input_count] for recording in trainer.recordings], trainer.warmup_length
    )
    integrated_outputs = list(ensemble.systems[0].integrated_outputs)
    model = DynamicsModel(
        ensemble,
        input_scaling,
        output_scaling,
        input_names,
        output_names,
        is_1d=np.ndim(y[0] if is_list else y) == 1,
        max_magnitudes=np.abs(np.concatenate(recordings)).max(axis=0),
        rmse=np.zeros(0),
        initial_levels=outputs[0][0, integrated_outputs],
        settling_length=find_settling_length(ensemble, recordings),
        state_prior=StatePrior.from_recordings(ensemble, recordings),
        excitation=excitation,
        uncertainty=None,
    )
    rmse = _compute_rmse(model, inputs, outputs)
    uncertainty = estimate_uncertainty(trainer, members, rmse / output_scaling.scale, excitation.sample_count)
    return replace(model, rmse=rmse, uncertainty=uncertainty)


def _compute_rmse(model: DynamicsModel, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
    start = model.warmup_length
    simulations, _ = model.simulate(inputs, [y[:start] for y in outputs])
    errors = np.concatenate([(simulated - y)[start:] for simulated, y in zip(simulations, outputs, strict=True)])
    scale = model.output_scaling.scale
    with np.errstate(all="ignore"):
        return np.asarray(np.sqrt(np.mean((errors / scale) ** 2, axis=0)) * scale)


def _fit_scaling(signals: Sequence[Array]) -> AffineTransform:
    values = np.concatenate(signals)
    return AffineTransform.from_center_and_std(*compute_mean_and_std(values, np.ones(len(values))))


def _standardize_signal(values: Array, scaling: AffineTransform) -> Array:
    return np.asarray((values - scaling.shift) / scaling.scale)
