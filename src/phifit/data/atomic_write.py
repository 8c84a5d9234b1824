"""Atomic file writes."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, run the block's cleanup code and then terminate by that signal.

    A handler that the program has installed stays in effect. Only the main thread can install one.
    """
    received_signals: list[int] = []

    def raise_exit(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # A second signal must not interrupt the cleanup.
            raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    try:
        for signal_number in handled_signals:
            signal.signal(signal_number, raise_exit)
        yield
    finally:
        for signal_number in handled_signals:
            signal.signal(signal_number, signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])


@_unwind_on_termination()
def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, preserving an existing file's permissions."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory or a device, not a file.")
    temporary_path = target.with_name(f".phifit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # name `path`, not the temporary file
    finally:
        temporary_path.unlink(missing_ok=True)
