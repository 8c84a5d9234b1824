"""Terminal output: results on standard output, and messages on standard error."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TextIO

from phifit.data.errors import LABEL_REMEDY
from phifit.data.files.messages import logger

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CATEGORY_REMEDY = "With --category COLUMN, every label that occurs in at least two rows is fitted."


def print_result(result: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # may be unable to encode a column name
    _print_text(result.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)


def print_message(message: str) -> None:
    """Print `message` as one line on standard error, with the command's remedy instead of the Python API's."""
    line = " ".join(message.replace(LABEL_REMEDY, _CATEGORY_REMEDY).splitlines())
    _print_text(line, sys.stderr)


def _print_text(text: str, stream: TextIO) -> None:
    """Print `text`, or discard it if `stream` is a closed pipe, so that the command still writes its output files."""
    try:
        print(replace_control_characters(text), file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())  # the interpreter flushes `stream` again at exit


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_message(prefix + record.getMessage())


@contextmanager
def redirect_library_messages() -> Iterator[None]:
    """Print the log records of the file readers, and each distinct warning once, as messages of the command."""
    printed_warnings: set[str] = set()

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in printed_warnings:
            printed_warnings.add(str(message))
            print_message(f"Warning: {message}")

    handler = _MessageHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def show_spinner(activity: str) -> AbstractContextManager[object]:
    """Return a context that shows a spinner for `activity` if standard error is a terminal."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console

    return Console(stderr=True).status(activity)


def replace_control_characters(text: str) -> str:
    """Return `text` with `?` for each control character, so that user data cannot inject terminal escape codes."""
    return _CONTROL_CHARACTER.sub("?", text)
