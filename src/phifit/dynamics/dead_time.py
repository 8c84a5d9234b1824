"""Estimation of each input's dead time, from the one-step errors of low-order ARX models."""

from collections.abc import Sequence

import numpy as np

from phifit.graph.node import Array

_MAX_DELAY = 100  # each candidate costs a least-squares fit
_MAX_SAMPLES = 3200
_OUTPUT_LAGS = np.arange(1, 5)  # more lags average more noise, but blur the minimum over the delay
_INPUT_LAGS = np.arange(2)


def estimate_delays(recordings: Sequence[Array], input_count: int) -> Array:
    """Return the delay of each input in samples, by one coordinate search. A recording has the inputs first."""
    lengths = list(map(len, recordings))
    u, y = np.split(np.concatenate(recordings)[:_MAX_SAMPLES], [input_count], axis=1)
    first_indexes = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)[: len(u), None]

    def take_lags(signal: Array, lags: Array) -> Array:
        return np.asarray(signal[np.maximum(np.arange(len(u))[:, None] - lags, first_indexes)].reshape(len(u), -1))

    delays = np.zeros(input_count, int)
    for channel in range(input_count):
        others = [take_lags(u[:, index], delay + _INPUT_LAGS) for index, delay in enumerate(delays) if index != channel]
        fixed = np.column_stack([np.ones(len(u)), take_lags(y, _OUTPUT_LAGS), *others])
        basis = np.linalg.qr(fixed).Q
        residuals = y - basis @ (basis.T @ y)
        errors = []
        for delay in range(min(_MAX_DELAY, max(lengths) // 3) + 1):
            lagged = take_lags(u[:, channel], delay + _INPUT_LAGS)
            lagged -= basis @ (basis.T @ lagged)
            errors.append(np.sum((residuals - lagged @ np.linalg.lstsq(lagged, residuals)[0]) ** 2))
        delays[channel] = np.argmin(errors)
    return delays


def delay_inputs(recording: Array, delays: Array) -> Array:
    """Return `recording` with its first channels shifted by `delays`. They were constant before the first sample."""
    shifts = np.pad(delays, (0, recording.shape[1] - len(delays)))
    return np.take_along_axis(recording, (np.arange(len(recording))[:, None] - shifts).clip(0), axis=0)
