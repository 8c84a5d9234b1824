"""The entry point of `phifit` and of `python -m phifit`."""

import gc
import sys

from phifit.cli import main


def run() -> None:
    # Garbage collection of the imported modules, repeatedly and again at exit, takes a fifth of a short command.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
