"""Minibatch Adam in native code, with each batch partitioned among the threads."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from phifit.engine.cost import COST_PER_SECOND
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.native.abi import BARRIER_STRIDE, INSTRUCTION_WORDS
from phifit.engine.native.epochs import EpochOrder
from phifit.engine.native.plan import ExecutionPlan
from phifit.engine.native.program import MAX_CALL_COST
from phifit.engine.native.tape import allocate_aligned, get_address
from phifit.engine.native.workspace import Workspace, get_kernel_function
from phifit.engine.threads import ThreadPool
from phifit.graph.node import Array, Node

_MIN_COST_PER_THREAD = 1e-5 * COST_PER_SECOND  # per step, which has two spin barriers
_TARGET_COST_PER_RUN = 5e-3 * COST_PER_SECOND  # amortizes the Python overhead of `run`
_UPDATE_COST = 40  # per parameter
_MIN_CALL_COST = 5000  # per parameter; amortizes the caller's copy of theta after each call, but delays Ctrl-C


class NativeOptimizer:
    def __init__(
        self,
        loss: Node,
        gradient: Node,
        row_cost: float,
        rows: InMemoryDataset,
        batch_size: int,
        dtype: str,
        thread_pool: ThreadPool,
        *,
        yields_each_epoch: bool = False,
    ) -> None:
        self._yields_each_epoch = yields_each_epoch
        self._thread_pool = thread_pool
        self._batch_size = batch_size
        self._parameter_count = gradient.size
        self._rows = rows
        useful_threads = int(row_cost * batch_size / _MIN_COST_PER_THREAD)
        self._thread_count = thread_count = max(1, min(thread_pool.size, useful_threads, batch_size // 16))
        padded_size = -(-gradient.size // 16) * 16
        self.state = allocate_aligned(3 * padded_size, dtype).reshape(3, -1)[:, : gradient.size]
        step_cost = row_cost * batch_size + _UPDATE_COST * self._parameter_count
        self.steps_per_epoch = -(-len(rows) // batch_size)
        self.epochs_per_call = int(np.clip(_TARGET_COST_PER_RUN / (step_cost * self.steps_per_epoch), 1, 100))
        call_cost = max(MAX_CALL_COST, _MIN_CALL_COST * self._parameter_count)
        self._steps_per_call = max(1, int(call_cost * thread_count / step_cost))
        self._rates = allocate_aligned(self.epochs_per_call * self.steps_per_epoch, dtype)

        self._plan = ExecutionPlan([loss, gradient], dtype, -(-batch_size // thread_count), {"theta": self.state[0]})
        self._epochs = EpochOrder(rows, self.epochs_per_call)
        self._workspaces = [Workspace(self._plan) for _ in range(thread_count)]
        for workspace in self._workspaces:
            workspace.bind_inputs(InMemoryDataset(rows.arrays, self._epochs.order.ravel()))
        self._gradient_addresses = np.array([get_address(workspace.results[1]) for workspace in self._workspaces])
        self._barrier = allocate_aligned((thread_count + 1) * BARRIER_STRIDE, np.int64)
        self._step_indices = allocate_aligned((thread_count + 1) * BARRIER_STRIDE, np.int64)
        self._losses = np.zeros((thread_count, self.epochs_per_call + BARRIER_STRIDE))

    def reload_rows(self) -> None:
        """Do nothing, because the kernels read the arrays in place."""

    def set_hyperparameters(self, factor: float, penalty: Array, decay: Array, lower: Array, upper: Array) -> None:
        hyperparameters = penalty, decay, lower, upper
        tape = self._plan.tape
        thread_count = self._thread_count
        is_change = np.logical_or.reduce([values[1:] != values[:-1] for values in hyperparameters])
        change_points = 1 + np.flatnonzero(is_change)
        boundaries = [self._parameter_count * i // thread_count // 16 * 16 for i in range(thread_count)]
        boundaries.append(self._parameter_count)
        common_words = (
            tape.get_kernel("minibatch.update_parameters"),
            *map(get_address, self.state),
            get_address(self._gradient_addresses),
            thread_count,
        )
        self._updates = []
        self._arguments = []
        for thread_index, workspace in enumerate(self._workspaces):
            low, high = boundaries[thread_index : thread_index + 2]
            segments = list(pairwise([low, *change_points[(low < change_points) & (change_points < high)], high]))
            step = get_address(self._step_indices[thread_index * BARRIER_STRIDE :])
            update = np.zeros((len(segments) + 1, INSTRUCTION_WORDS), np.int64)
            for words, (start, stop) in zip(update, segments, strict=False):
                constants = tape.add_constants([factor, *(values[start] for values in hyperparameters)], tape.dtype)
                words[:11] = *common_words, start, stop, constants, get_address(self._rates), step
            self._updates.append(update)
            losses = get_address(workspace.results[0]), get_address(self._losses[thread_index])
            tapes = workspace.entry, get_address(workspace.state), get_address(update), step
            sizes = self._batch_size, len(self._rows)
            self._arguments.append((*tapes, *sizes, *losses, get_address(self._barrier), thread_index, thread_count))

    def skip(self, step_count: int, seed: int) -> None:
        self._epochs.shuffle(step_count // self.steps_per_epoch, seed)

    def run(self, rates: Array, seed: int) -> Iterator[tuple[int, Array]]:
        kernel = get_kernel_function(13, "minibatch.run_steps", self._plan.tape.dtype)
        epoch_count = len(rates) // self.steps_per_epoch
        self._epochs.shuffle(epoch_count, seed)
        self._rates[: len(rates)] = rates
        self._losses[:] = 0
        for workspace in self._workspaces:
            workspace.random_counter[0] = seed % 2**32  # so that no dropout mask depends on an earlier call
        boundaries = {*range(0, len(rates), self._steps_per_call), len(rates)}
        if self._yields_each_epoch:
            boundaries.update(range(0, len(rates), self.steps_per_epoch))

        def run_thread(thread_index: int) -> None:
            kernel(first, last, *self._arguments[thread_index])

        for first, last in pairwise(sorted(boundaries)):  # noqa: B007
            try:
                self._thread_pool.map(run_thread, self._thread_count)
            except BaseException:  # set the abort flag, since a worker may be waiting at the barrier
                self._barrier[self._thread_count * BARRIER_STRIDE] = 1
                self._thread_pool.close()
                raise
            yield last, self._losses[:, :epoch_count].sum(axis=0)
