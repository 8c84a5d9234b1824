"""A matrix of workloads, each against the fastest peer library, in ascending order of speed-up.

Each cell changes one factor of its group's base case. Adam and L-BFGS take the same number of
steps on both sides. An LM step is not the same work in any two libraries, so there the peer
takes a fixed number and phifit as many as it needs to come within 2% of the peer's loss, up to
five times as many. phifit's time is that of a whole `fit`. Compilation is excluded.
"""

import argparse
import os
import re
import sys
from dataclasses import replace

import numpy as np
import sklearn_peers
from harness import format_duration, limit_blas_threads, print_header, print_table, run_in_new_process, time_median
from workloads import Workload, prepare_fit

MIN_SECONDS = 0.3  # total duration of the repeated fits of each library
MAX_LOSS_RATIO = 1.02

ONE_THREAD = {"one thread": {"core_count": 1}} if hasattr(os, "sched_setaffinity") else {}
COMMON = {"base": {}, "data frame": {"as_frame": True}, **ONE_THREAD}
WIDTHS = {f"width {width}": {"hidden_widths": (width, width)} for width in (7, 33, 100)}
ACTIVATIONS = {name: {"activation": name} for name in ("relu", "sigmoid", "gelu", "silu", "softplus", "sine")}
CUSTOM_LAYER = {"custom layer": {"activation": "snake"}}

GROUPS = {
    "adam": (
        Workload(
            "adam",
            row_count=25_600,
            input_count=16,
            hidden_widths=(64, 64),
            dtype="float32",
            batch_size=128,
            iterations=10,
        ),
        COMMON | WIDTHS | ACTIVATIONS | CUSTOM_LAYER | {
            "float64": {"dtype": "float64"},
            "50 rows": {"row_count": 50, "batch_size": 50, "iterations": 1000},
            "1,024 rows": {"row_count": 1024, "iterations": 250},
            "1,000,000 rows": {"row_count": 1_000_000, "iterations": 1},
            "batch 16": {"batch_size": 16, "iterations": 3},
            "batch 1,024": {"batch_size": 1024},
            "20 outputs": {"output_count": 20},
            "2 classes": {"class_count": 2},
            "10 classes": {"class_count": 10},
        },
    ),
    "lbfgs": (
        Workload("lbfgs", row_count=2000, input_count=8, hidden_widths=(32, 32), iterations=50),
        COMMON | WIDTHS | CUSTOM_LAYER | {
            "relu": {"activation": "relu"},
            "float32": {"dtype": "float32"},
            "50 rows": {"row_count": 50},
            "50,000 rows": {"row_count": 50_000, "iterations": 10},
            "20 outputs": {"output_count": 20},
            "10 classes": {"class_count": 10},
        },
    ),
    "lm": (
        Workload("lm", row_count=2000, input_count=4, hidden_widths=(12, 12), iterations=15),
        COMMON | CUSTOM_LAYER | {
            "width 7": {"hidden_widths": (7, 7)},
            "width 33": {"hidden_widths": (33, 33), "iterations": 6},
            "relu": {"activation": "relu"},
            "float32": {"dtype": "float32"},
            "50 rows": {"row_count": 50},
            "30,000 rows": {"row_count": 30_000, "iterations": 6},
            "4 outputs": {"output_count": 4},
            "4 classes": {"class_count": 4},
        },
    ),
    "trainable": (
        Workload("lm", row_count=2000, input_count=1, iterations=30),
        {
            "hinge": {"basis": "hinge"},
            "spline": {"basis": "spline"},
            "fourier": {"basis": "fourier", "basis_size": 3},
            "rbf": {"basis": "rbf", "basis_size": 20, "input_count": 3},
        },
    ),
    "linear": (
        Workload("linear", row_count=50_000, input_count=8, basis="spline", basis_size=20, l2=1.0),
        COMMON | {
            "penalty chosen": {"l2": "auto"},
            "float32": {"dtype": "float32"},
            "50 rows": {"row_count": 50},
            "1,000,000 rows": {"row_count": 1_000_000, "input_count": 2},
            "20 outputs": {"output_count": 20},
            "200 knots": {"basis_size": 200, "row_count": 10_000},
            "no basis": {"basis": "identity"},
            "polynomial": {"basis": "polynomial", "basis_size": 5},
            "fourier": {"basis": "fourier", "basis_size": 5},
            "hinge": {"basis": "hinge"},
            "rbf": {"basis": "rbf", "basis_size": 50},
        },
    ),
    "logistic": (
        Workload("auto", row_count=50_000, input_count=20, basis="identity", class_count=2, l2=1.0),
        {
            "base": {},
            "50 rows": {"row_count": 50},
            "1,000,000 rows": {"row_count": 1_000_000},
            "10 classes": {"class_count": 10},
            "spline": {"basis": "spline", "input_count": 8},
        },
    ),
}  # fmt: skip

CELLS = {
    f"{group}: {name}": replace(base, **change)
    for group, (base, changes) in GROUPS.items()
    for name, change in changes.items()
}


def prepare_peers(workload, X, y):
    """Return the peers' fit functions by name. JAX and PyTorch are imported lazily, since that takes seconds."""
    if workload.solver in ("linear", "auto"):
        fits = {name: prepare_fit(pipeline, X, y) for name, pipeline in sklearn_peers.build_pipelines(workload).items()}
        if workload.class_count:
            fits["scikit-learn lbfgs"] = limit_blas_threads(fits["scikit-learn lbfgs"])
        return fits
    if workload.solver == "lm" and not workload.basis:
        import torch_peers

        return {"torch-levenberg-marquardt": torch_peers.prepare_lm(workload, X, y)}

    import jax_peers

    if workload.basis:
        return {"SciPy least_squares + JAX": limit_blas_threads(jax_peers.prepare_trainable_basis(workload, X, y))}
    if workload.solver == "adam":
        return {"JAX scan": jax_peers.prepare_adam(workload, X, y)}
    fits = {"SciPy + JAX": limit_blas_threads(jax_peers.prepare_lbfgs(workload, X, y))}
    if workload.activation in sklearn_peers.ACTIVATIONS:
        fits["scikit-learn"] = limit_blas_threads(prepare_fit(sklearn_peers.build_network(workload), X, y))
    return fits


def count_steps_to_loss(workload, X, y, loss):
    history = replace(workload, iterations=5 * workload.iterations).build_estimator().fit(X, y).report_.history
    # For regression the history holds half the squared error, averaged or summed over standardized targets.
    losses = np.array(history) * (1 if workload.class_count else 2 / workload.output_count)
    reached = np.flatnonzero(losses <= MAX_LOSS_RATIO * loss)
    return int(reached[0]) + 1 if len(reached) else len(losses)


def measure_cell(workload):
    """Return the speed-up, and the other columns of the cell's row."""
    X, y = workload.make_data()

    def measure_fit(fit):
        seconds, predict = time_median(fit, MIN_SECONDS)
        return seconds, workload.compute_loss(predict(X), y)

    peer_seconds, peer_loss, peer = min(
        (*measure_fit(fit), name) for name, fit in prepare_peers(workload, X, y).items()
    )
    if workload.solver == "lm":
        workload = replace(workload, iterations=count_steps_to_loss(workload, X, y, peer_loss))
    model = workload.build_estimator()
    phifit_seconds, phifit_loss = measure_fit(prepare_fit(model, X, y))
    columns = [
        format_duration(phifit_seconds),
        format_duration(peer_seconds),
        peer,
        f"{phifit_loss:.3g}",
        f"{peer_loss:.3g}",
        str(model.n_iter_),
    ]
    return peer_seconds / phifit_seconds, columns


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the cells to run, such as 'adam: width'")
    parser.add_argument("--list", action="store_true", help="list the cells and exit")
    arguments = parser.parse_args()
    names = [name for name in CELLS if any(re.search(pattern, name) for pattern in arguments.patterns or [""])]
    if not names:
        parser.error("no cell matches; --list names them")
    if arguments.list:
        print("\n".join(names))
        return

    print_header("jax", "optax", "torch", "torch-levenberg-marquardt")
    results = []
    for name in names:
        workload = CELLS[name]
        ratio, columns = (
            run_in_new_process(measure_cell, workload, core_count=workload.core_count)
            if workload.core_count
            else measure_cell(workload)
        )
        results.append((ratio, [name, f"{ratio:.2f}x", *columns]))
        print(*results[-1][1], sep="  ", file=sys.stderr)
    print_table(
        "Speed-up of a whole fit over the fastest peer. Losses are on the training rows: MSE, or log loss for classes.",
        ["Cell", "Speed-up", "phifit", "Peer", "Fastest peer", "phifit's loss", "Peer's loss", "phifit's iterations"],
        (row for _, row in sorted(results)),
    )


if __name__ == "__main__":
    main()
