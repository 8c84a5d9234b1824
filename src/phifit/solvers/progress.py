"""The progress bar."""

import math
import sys
import time
from typing import Any, Self

_AUTO_DELAY_SECONDS = 1.0


class ProgressBar:
    """A progress bar on stderr. With `verbose="auto"` it appears after a delay, only on a terminal or in a notebook."""

    def __init__(self, verbose: bool | str, label: str, max_iter: int) -> None:
        self._is_automatic = verbose == "auto"
        delay = _AUTO_DELAY_SECONDS if self._is_automatic else 0.0 if verbose else math.inf
        self._display_time = time.perf_counter() + delay
        self._label = label
        self._max_iter = max_iter
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, iteration: int, loss: float | None = None, validation_loss: float | None = None) -> None:
        if time.perf_counter() < self._display_time:
            return
        if not self._bar:
            if self._is_automatic and not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
                self._display_time = math.inf
                return
            from rich import console, progress

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                redirect_stdout=False,
                redirect_stderr=False,
                transient=self._is_automatic,
            )
            self._task = self._bar.add_task("", total=self._max_iter)
            self._bar.start()
        description = self._label if loss is None else f"{self._label}, loss {loss:.4g}"
        if validation_loss is not None:
            description += f", validation loss {validation_loss:.4g}"
        self._bar.update(self._task, completed=iteration, description=description)
