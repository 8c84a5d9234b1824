"""Minibatch Adam steps, dropout masks and shuffling, which run without returning to Python."""

import numpy as np

from phifit.engine.adam_update import compute_adam_update
from phifit.engine.native.abi import BARRIER_STRIDE, BEGIN, END, START
from phifit.engine.native.kernels.compiler import Float64Pointer, FloatPointer, Int64Pointer, Kernel, inline
from phifit.engine.native.kernels.control import run_tape
from phifit.engine.native.kernels.memory import (
    cast_to_pointer,
    load_acquire,
    make_loaders,
    store_masked,
    store_release,
    yield_thread,
)
from phifit.engine.native.kernels.random import hash_splitmix64
from phifit.engine.native.kernels.simd import select
from phifit.engine.native.machine import get_lane_count

_MAX_SPINS = 2000  # before a waiting thread yields: trades latency against wasted CPU time
_compute_update = inline(compute_adam_update)


@inline
def _wait_at_barrier(barrier: Int64Pointer, thread_index: int, thread_count: int) -> bool:
    """Wait for all threads. Return False if the abort flag, which follows the threads' counters, is set."""
    generation = barrier[thread_index * BARRIER_STRIDE] + 1
    store_release(barrier, thread_index * BARRIER_STRIDE, generation)
    for other in range(thread_count):
        spin_count = 0
        while load_acquire(barrier, other * BARRIER_STRIDE) < generation:
            spin_count += 1
            if spin_count > _MAX_SPINS:  # the other thread may be scheduled on this core
                if load_acquire(barrier, thread_count * BARRIER_STRIDE):
                    return False
                yield_thread()
    return True


def run_steps(dtype: str) -> Kernel:
    def kernel(
        first: int, last: int, gradient_tape: Int64Pointer, state: Int64Pointer, update_tape: Int64Pointer,
        step: Int64Pointer, batch_size: int, row_count: int, loss: FloatPointer, losses: Float64Pointer,
        barrier: Int64Pointer, thread_index: int, thread_count: int,
    ) -> None:  # fmt: skip
        """Each thread computes the gradient of its part of a batch, then updates its part of theta."""
        steps_per_epoch = (row_count + batch_size - 1) // batch_size
        for step_index in range(first, last):
            epoch = step_index // steps_per_epoch
            offset = step_index % steps_per_epoch * batch_size
            start = epoch * row_count + offset
            size = min(batch_size, row_count - offset)
            state[BEGIN] = start + size * thread_index // thread_count
            state[END] = start + size * (thread_index + 1) // thread_count
            run_tape(gradient_tape)
            losses[epoch] += loss[0]
            if not _wait_at_barrier(barrier, thread_index, thread_count):
                return
            step[0] = step_index
            run_tape(update_tape)
            if not _wait_at_barrier(barrier, thread_index, thread_count):
                return

    return kernel


def update_parameters(dtype: str) -> Kernel:
    lanes = get_lane_count(dtype)
    element_type = np.dtype(dtype).type
    load, load_broadcast = make_loaders(lanes)

    def kernel(
        theta: FloatPointer, first_moments: FloatPointer, second_moments: FloatPointer, gradients: Int64Pointer,
        thread_count: int, start: int, stop: int, constants: FloatPointer, rates: FloatPointer, step: Int64Pointer,
    ) -> None:  # fmt: skip
        """Update `theta[start:stop]`. `constants` holds the gradient factor, penalty, weight decay and bounds."""
        factor = load_broadcast(constants, 0)
        penalty = load_broadcast(constants, 1)
        rate = load_broadcast(rates, step[0])
        decay_factor = 1.0 - rate * load_broadcast(constants, 2)
        lower = load_broadcast(constants, 3)
        upper = load_broadcast(constants, 4)
        first_gradient = cast_to_pointer(gradients[0], element_type)
        i = start
        while i < stop:
            value = load(theta, i)
            gradient = load(first_gradient, i)
            for thread_index in range(1, thread_count):
                gradient = gradient + load(cast_to_pointer(gradients[thread_index], element_type), i)
            gradient = factor * gradient + penalty * value
            value, first_moment, second_moment = _compute_update(
                decay_factor * value, load(first_moments, i), load(second_moments, i), gradient, rate
            )
            store_masked(theta, i, select(value < lower, lower, select(value > upper, upper, value)), stop - i)
            store_masked(first_moments, i, first_moment, stop - i)
            store_masked(second_moments, i, second_moment, stop - i)
            i += lanes

    return kernel


def draw_dropout_mask(dtype: str) -> Kernel:
    def kernel(
        out: FloatPointer,
        state: Int64Pointer,
        size: int,
        seed: int,
        threshold: int,
        scale: FloatPointer,
        call_count: Int64Pointer,
    ) -> None:
        """The mask depends on `call_count` and on the tile's first row, which differs between threads."""
        call_count[0] += 1
        call_key = hash_splitmix64(seed + (call_count[0] << 31))
        counter = hash_splitmix64(call_key + np.uint64(state[START])) << np.uint64(32)
        kept = scale[0]
        dropped = scale[0] - scale[0]
        for i in range(size):
            out[i] = kept if hash_splitmix64(counter + np.uint64(i)) < np.uint64(threshold) else dropped

    return kernel


def shuffle_epochs() -> Kernel:
    def kernel(index: Int64Pointer, epoch_count: int, row_count: int, seed: int) -> None:
        """Apply a Fisher-Yates shuffle to each epoch's row indices."""
        for epoch in range(epoch_count):
            start = epoch * row_count
            for i in range(start + 1, start + row_count):
                j = start + np.int64((hash_splitmix64(seed + i) * np.uint64(i - start + 1)) >> np.uint64(32))
                index[i], index[j] = index[j], index[i]

    return kernel
