"""Runs independent fits on a thread pool, under one deadline."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from phifit.solvers.loop import Deadline
from phifit.solvers.progress import ProgressBar


def run_in_parallel[T](
    tasks: Sequence[Callable[[], T]], deadline: Deadline, verbose: bool | str, thread_count: int
) -> list[T | None]:
    """Run each task on one thread, so that no result depends on `thread_count`.

    After a timeout or Ctrl-C, the tasks that have not started return None, except the first.
    """

    def run_task(index: int) -> T | None:
        return tasks[index]() if index == 0 or deadline.has_time_left() else None

    with ProgressBar(verbose, "members", len(tasks)) as progress, ThreadPoolExecutor(thread_count, "phifit") as pool:
        futures = [pool.submit(run_task, index) for index in range(len(tasks))]
        while True:
            try:
                done, pending = wait(futures, timeout=0.1)
                progress.update(len(done))
            except KeyboardInterrupt as interrupt:
                deadline.interrupt = interrupt
                continue
            if not pending:
                return [future.result() for future in futures]
