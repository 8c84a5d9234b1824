"""Time and peak memory of each solver as rows and parameters grow. Linux only.

Each case runs in a separate process. Its memory is the peak resident size during a fit, less
the resident size just before it, when the data and the kernels are already loaded.
"""

import argparse
import ctypes
import gc
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness import format_duration, print_header, print_table, run_in_new_process, time_median
from workloads import Workload, prepare_fit

MILLION_ROWS = {"row_count": 1_000_000}

# The base workload, then changes that give ten times the rows, a million rows, and ten times the parameters.
SERIES = {
    "linear, splines": (
        Workload("linear", row_count=10_000, input_count=8, basis="spline", basis_size=20, l2="auto"),
        [{"row_count": 100_000}, MILLION_ROWS, {"basis_size": 200}],
    ),
    "linear, one long spline": (
        Workload("linear", row_count=100_000, input_count=1, basis="spline", basis_size=500, l2="auto"),
        [MILLION_ROWS, {"basis_size": 2000}, {"basis_size": 5000}],
    ),
    "linear, RBF": (
        Workload("linear", row_count=10_000, input_count=8, basis="rbf", basis_size=100, l2="auto"),
        [{"row_count": 100_000}, MILLION_ROWS, {"basis_size": 1000}],
    ),
    "LM": (
        Workload("lm", row_count=5000, input_count=8, hidden_widths=(16, 16), iterations=3),
        [{"row_count": 50_000}, MILLION_ROWS, {"hidden_widths": (61, 61)}],
    ),
    "LM, more parameters than rows": (
        Workload("lm", row_count=100, input_count=8, hidden_widths=(40, 40), iterations=3),
        [{"row_count": 1000}, {"hidden_widths": (138, 138)}],
    ),
    "L-BFGS": (
        Workload("lbfgs", row_count=5000, input_count=8, hidden_widths=(32, 32), iterations=10),
        [{"row_count": 50_000}, MILLION_ROWS, {"hidden_widths": (112, 112)}],
    ),
    "Adam": (
        Workload(
            "adam",
            row_count=25_600,
            input_count=16,
            hidden_widths=(64, 64),
            dtype="float32",
            batch_size=256,
            iterations=5,
        ),
        [{"row_count": 256_000}, MILLION_ROWS, {"hidden_widths": (221, 221)}],
    ),
}


def read_memory_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_memory(function):
    """Return the peak increase of the resident set size during a call, in bytes."""
    gc.collect()
    with suppress(AttributeError):  # glibc keeps freed memory, which the call could reuse without being measured
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    initial_bytes = read_memory_bytes("VmRSS")
    function()
    return read_memory_bytes("VmHWM") - initial_bytes


def measure_workload(workload):
    X, y = workload.make_data()
    model = workload.build_estimator()
    seconds, _ = time_median(prepare_fit(model, X, y), min_seconds=0.3)
    parameter_count = model.features_.n_theta + model.coef_.size + 1
    return (
        parameter_count,
        model.n_iter_,
        seconds,
        X.nbytes + y.nbytes,
        measure_peak_memory(prepare_fit(workload.build_estimator(), X, y)),
    )


def generate_rows(pattern):
    for name, (base, changes) in SERIES.items():
        if not re.search(pattern, name, re.IGNORECASE):
            continue
        base_seconds = None
        for workload in [base, *(replace(base, **change) for change in changes)]:
            parameter_count, iterations, seconds, data_bytes, peak_bytes = run_in_new_process(
                measure_workload, workload
            )
            base_seconds = base_seconds or seconds
            sizes = [f"{count:,}" for count in (workload.row_count, parameter_count, iterations)]
            times = [format_duration(seconds), f"{seconds / base_seconds:.1f}x"]
            yield [
                name,
                *sizes,
                *times,
                f"{data_bytes / 1e6:,.2f}",
                f"{peak_bytes / 1e6:,.1f}",
                f"{peak_bytes / data_bytes:,.2f}x",
            ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the series to run")
    pattern = parser.parse_args().pattern
    print_header()
    print_table(
        "Time of a whole fit, also as a multiple of its series' first, and its peak memory above the data.",
        ["Solver", "Rows", "Parameters", "Iterations", "Time", "Growth", "Data, MB", "Memory, MB", "Memory / data"],
        generate_rows(pattern),
    )
