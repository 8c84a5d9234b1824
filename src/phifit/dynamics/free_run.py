"""The uncertainty of the weights given only the measured samples, with an unknown initial state in each recording.

A padding is an assumption about the time before a recording, but training scores it like measured samples.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from phifit.dynamics.candidates import SystemTrainer, clip_diverging_values
from phifit.dynamics.ensemble import SystemEnsemble, Trajectory
from phifit.dynamics.state_space import StateSpaceModel
from phifit.graph.node import Array

_DIFFERENCE_STEP = 1e-7  # in prior standard deviations. A higher value is nonlinear in a long run of a slow system.


def compute_excess_factor(
    trainer: SystemTrainer, system: StateSpaceModel, factor: Array, prior_stds: Array, correlation_length: float
) -> Array:
    """Return rows that raise the covariance of `factor`, in each direction, to the posterior's without the paddings.

    The last row is the Gauss-Newton step to that posterior's mean. Both factors are in units of `prior_stds`.
    """
    gain_size = system.observer_gain.size  # the first weights, on which a free run does not depend
    weight_steps = np.diag(prior_stds)[gain_size:]
    rows = np.vstack(list(_linearize_errors(trainer, system, weight_steps)))
    rows /= np.sqrt(correlation_length * np.mean(rows[:, -1] ** 2) + 1e-14)
    prior_rows = np.eye(len(weight_steps), rows.shape[1])
    precision_root, errors = np.split(np.linalg.qr(np.vstack([rows, prior_rows]), mode="r")[:-1], [-1], axis=1)
    directions, std_ratios, _ = np.linalg.svd(precision_root @ factor[:, gain_size:].T)
    excess = solve_triangular(precision_root, np.c_[directions * np.sqrt(1 - std_ratios.clip(max=1) ** 2), errors])
    return np.pad(excess.T, [(0, 0), (gain_size, 0)])


def _linearize_errors(trainer: SystemTrainer, system: StateSpaceModel, weight_steps: Array) -> Iterator[Array]:
    """Yield the derivatives along `weight_steps` of each recording's free-run errors, and then those errors.

    The effect of the initial state is projected out of each column.
    """
    order = system.order
    offsets = np.pad(_DIFFERENCE_STEP * block_diag(np.eye(order), weight_steps), [(0, 1), (0, 0)])
    state_offsets, theta_offsets = np.split(offsets, [order], axis=1)
    recordings = trainer.evaluation_recordings
    starts = np.maximum(trainer.padding_lengths, trainer.warmup_length)
    warmups = np.stack([each[:start][-trainer.warmup_length :] for each, start in zip(recordings, starts, strict=True)])
    ensemble = SystemEnsemble((system,), trainer.warmup_length)
    states = ensemble.estimate_states(*np.split(warmups, [trainer.input_count], axis=-1))
    shape = len(offsets), max(map(len, recordings)), warmups.shape[-1] + 2
    trajectory = Trajectory(system.build_flat_observer_step, order, shape, system.theta + theta_offsets)
    for recording, start, state in zip(recordings, starts, states, strict=True):
        samples = np.c_[recording, np.tile([0, 1], (len(recording), 1))][None, start:]
        errors = clip_diverging_values(trajectory.run(state + state_offsets, samples)[1]).reshape(len(offsets), -1)
        errors[:-1] = (errors[:-1] - errors[-1]) / _DIFFERENCE_STEP
        by_state, rows = np.split(errors.T, [order], axis=1)
        yield rows - by_state @ np.linalg.lstsq(by_state, rows, rcond=_DIFFERENCE_STEP)[0]
