"""Shared timing functions, the hardware description, and Markdown output."""

import os
import platform
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import joblib
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController, threadpool_info

import phifit as pf

ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = Path(os.environ.get("PHIFIT_DATA") or ROOT.parent / "shared" / "data")

# Benchmarks deliberately stop fits at a fixed iteration count.
warnings.simplefilter("ignore", ConvergenceWarning)


def time_call(function):
    """Return the elapsed seconds of one call, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_median(function, min_seconds=1.0):
    """Return the median seconds of calls repeated for `min_seconds`, and the result of an untimed warm-up call."""
    result = function()
    time.sleep(0.1)  # the previous library's threads spin for a while before they sleep
    times = []
    while sum(times) < min_seconds:
        times.append(time_call(function)[0])
    return statistics.median(times), result


def limit_blas_threads(function):
    """Wrap `function` to use one BLAS thread: idle ones spin, and often slow SciPy's optimizers severalfold."""
    return ThreadpoolController().wrap(limits=1, user_api="blas")(function)


def run_in_new_process(function, *arguments, core_count=None):
    """Call a function in a fresh interpreter, optionally limited to `core_count` cores (Linux only).

    JAX has no setting for its number of threads, but every library sizes its pool by the affinity.
    """
    if core_count:
        allowed_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed_cores)[:core_count])
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        if core_count:
            os.sched_setaffinity(0, allowed_cores)


def format_duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds / 1e-3:.3g} ms"
    return f"{seconds / 1e-6:.3g} µs"


def print_header(*peers):
    """Print the hardware, the BLAS kernels, and the versions of the core packages and of the packages in `peers`."""
    blas_descriptions = {
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture') or 'default'} kernels)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    packages = [f"{name} {version(name)}" for name in ("numpy", "scipy", "numba", "scikit-learn", *peers)]
    print(
        f"- Hardware: {_get_processor_name()}, {joblib.cpu_count()} cores, {platform.system()} on {platform.machine()}"
    )
    print(f"- BLAS: {', '.join(sorted(blas_descriptions)) or 'unknown'}")
    print(f"- Versions: phifit {pf.__version__}, Python {platform.python_version()}, {', '.join(packages)}", flush=True)


def print_table(caption, columns, rows):
    """Print a Markdown table, flushing each row as `rows` yields it."""
    print(f"\n{caption}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _get_processor_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or "unknown processor")


def run_sections(sections, data_sections):
    """Run the `benchmark_NAME` functions whose NAME is on the command line, or all of them.

    Those in `data_sections` are skipped if DATA_DIRECTORY does not exist.
    """
    sections_by_name = {section.__name__.removeprefix("benchmark_"): section for section in sections}
    requested_names = set(sys.argv[1:] or sections_by_name)
    if unknown_names := requested_names - set(sections_by_name):
        sys.exit(f"Unknown sections {sorted(unknown_names)}. Choose from {list(sections_by_name)}.")
    for name, section in sections_by_name.items():
        if name not in requested_names:
            continue
        if section in data_sections and not DATA_DIRECTORY.is_dir():
            print(f"\nSkipped {name}: the directory {DATA_DIRECTORY} does not exist. Set PHIFIT_DATA.")
        else:
            section()
