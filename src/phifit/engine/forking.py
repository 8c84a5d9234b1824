"""Critical sections that `os.fork` waits for.

A child process has only the thread that forked. A lock held by another thread, such as llvmlite's or a module's import
lock, would never be released in the child.
"""

import logging  # noqa: F401 - its fork handler takes a lock that the sections need, so it must be registered first
import os
import threading
from contextlib import ContextDecorator

_lock = threading.RLock()
_condition = threading.Condition(_lock)
_active_threads: list[int] = []


class defer_fork(ContextDecorator):
    """Make a fork in another thread wait until the block ends. Blocks may nest and overlap, and must be brief."""

    def __enter__(self) -> None:
        with _lock:
            _active_threads.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with _lock:
            _active_threads.remove(threading.get_ident())
            _condition.notify_all()


def _wait_for_other_threads() -> None:
    _condition.acquire()
    _condition.wait_for(lambda: set(_active_threads) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_other_threads, after_in_parent=_condition.release, after_in_child=_condition.release
    )
