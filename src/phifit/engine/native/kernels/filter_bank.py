"""Robust Kalman filters with a diagonal transition. Each vector lane filters the series under other variances."""

from phifit.engine.native.abi import FILTER_LANES
from phifit.engine.native.kernels.compiler import Float64Pointer, Int64Pointer, Kernel
from phifit.engine.native.kernels.memory import make_loaders, offset_pointer, store
from phifit.engine.native.kernels.simd import full_like, select

_ANOMALY_THRESHOLD = 50.0  # a squared error, in units of its variance


def filter_series() -> Kernel:
    lanes = FILTER_LANES
    load, _ = make_loaders(lanes)

    def kernel(
        series_count: int, size: int, member_count: int, level: int, offsets: Int64Pointer, scales: Float64Pointer,
        z: Float64Pointer, features: Float64Pointer, transitions: Float64Pointer, projections: Float64Pointer,
        members: Float64Pointer, means: Float64Pointer, covariances: Float64Pointer, losses: Float64Pointer,
        variances: Float64Pointer, forecasts: Float64Pointer, scratch: Float64Pointer,
    ) -> None:  # fmt: skip
        """See `engine.native.filter_bank` for the arrays. `scratch` holds `size * (size + 2)` vectors."""
        mean = scratch
        gain = offset_pointer(scratch, size * lanes)
        covariance = offset_pointer(scratch, 2 * size * lanes)  # only the lower triangle is used
        level_entry = (level * size + level) * lanes
        for task in range(series_count * (member_count // lanes)):
            series = task // (member_count // lanes)
            member = task % (member_count // lanes) * lanes
            first, stop = offsets[series], offsets[series + 1]
            noise = load(members, 2 * size * member_count + member)
            zero = full_like(noise, 0.0)
            for i in range(size):
                store(mean, i * lanes, full_like(noise, z[first] if i == level else 0.0))
                for j in range(i):
                    store(covariance, (i * size + j) * lanes, zero)
                store(covariance, (i * size + i) * lanes, load(members, i * member_count + member))

            for row in range(first, stop):
                loadings = offset_pointer(features, row * size)
                decay = offset_pointer(transitions, 2 * row * size)
                error = full_like(noise, z[row])
                for i in range(size):
                    total = zero
                    for j in range(i):
                        entry = load(covariance, (i * size + j) * lanes) * (decay[i] * decay[j])
                        store(covariance, (i * size + j) * lanes, entry)
                        store(gain, j * lanes, load(gain, j * lanes) + entry * loadings[i])
                        total = total + entry * loadings[j]
                    entry = load(covariance, (i * size + i) * lanes) * (decay[i] * decay[i])
                    entry = entry + load(members, (size + i) * member_count + member) * decay[size + i]
                    store(covariance, (i * size + i) * lanes, entry)
                    store(gain, i * lanes, total + entry * loadings[i])
                    store(mean, i * lanes, load(mean, i * lanes) * decay[i])
                    error = error - load(mean, i * lanes) * loadings[i]
                variance = noise
                for i in range(size):
                    variance = variance + load(gain, i * lanes) * loadings[i]

                # An anomaly's excess variance is divided between a level shift and an outlier, by the next error.
                loss = error * error / variance
                limit = _ANOMALY_THRESHOLD * scales[series]
                is_anomaly = loss > limit
                store(losses, row * member_count + member, select(is_anomaly, limit * (2.0 - limit / loss), loss))
                store(variances, row * member_count + member, variance)
                excess = select(is_anomaly, (loss / limit - 1.0) * variance * _ANOMALY_THRESHOLD, 0.0)
                # The last row has no next error. The more extreme it is, the likelier it is an outlier.
                persistence = (variance - noise) / variance * select(is_anomaly, limit / loss, 1.0)
                if row + 1 < stop:
                    next_error = full_like(noise, z[row + 1])
                    for i in range(size):
                        next_error = next_error - load(mean, i * lanes) * (decay[2 * size + i] * loadings[size + i])
                    persistence = next_error / error
                shift = excess * select(persistence > 0.0, select(persistence < 1.0, persistence, 1.0), 0.0)
                store(covariance, level_entry, load(covariance, level_entry) + shift)
                store(gain, level * lanes, load(gain, level * lanes) + shift)
                precision = 1.0 / (variance + excess)

                forecast = zero
                for i in range(size):
                    weight = load(gain, i * lanes) * precision
                    store(mean, i * lanes, load(mean, i * lanes) + weight * error)
                    forecast = forecast + load(mean, i * lanes) * projections[row * size + i]
                    for j in range(i + 1):
                        entry = load(covariance, (i * size + j) * lanes) - weight * load(gain, j * lanes)
                        store(covariance, (i * size + j) * lanes, entry)
                store(forecasts, row * member_count + member, forecast)
                if row + 1 == stop:  # nothing tells yet whether a last anomaly persists
                    store(covariance, level_entry, load(covariance, level_entry) + excess / 4.0)

            for i in range(size):
                store(means, (series * size + i) * member_count + member, load(mean, i * lanes))
                for j in range(size):
                    entry = load(covariance, (max(i, j) * size + min(i, j)) * lanes)
                    store(covariances, ((series * size + i) * size + j) * member_count + member, entry)

    return kernel
