"""Seconds until a two-layer tanh network matches a smooth function on held-out points.

torch-levenberg-marquardt is timed step by step. The others are fitted from scratch with
increasing iteration counts, so that Adam's schedule spans each run, and phifit's time is that of a whole
`fit`. The time to a target error is interpolated between the adjacent runs. Compilation is excluded.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import jax_peers
import matplotlib.pyplot as plt
import numpy as np
import sklearn_peers
import torch_peers
from harness import ROOT, limit_blas_threads, print_header, print_table, time_call
from workloads import Workload, prepare_fit

TARGET_ERRORS = (0.01, 0.001)
ITERATION_GROWTH = 1.4
PLOT_PATH = ROOT / "docs" / "images" / "time_to_accuracy.png"


def evaluate_forrester(x):
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def evaluate_borehole(*unit_inputs):
    """Return the water flow through a borehole, with each input scaled from [0, 1] to its usual range."""
    ranges = (
        (0.05, 0.15),
        (100, 5e4),
        (63070, 115600),
        (990, 1110),
        (63.1, 116),
        (700, 820),
        (1120, 1680),
        (9855, 12045),
    )
    (
        radius,
        influence_radius,
        upper_transmissivity,
        upper_head,
        lower_transmissivity,
        lower_head,
        length,
        conductivity,
    ) = (np.interp(u, (0, 1), bounds) for u, bounds in zip(unit_inputs, ranges, strict=True))
    resistance = np.log(influence_radius / radius) * (
        1 / upper_transmissivity + 1 / lower_transmissivity
    ) + 2 * length / (radius**2 * conductivity)
    return 2 * np.pi * (upper_head - lower_head) / resistance


def evaluate_friedman(a, b, c, d, e):
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


TASKS = {
    "Forrester": (evaluate_forrester, Workload("lm", row_count=101, input_count=1, hidden_widths=(10, 10))),
    "borehole": (evaluate_borehole, Workload("lm", row_count=2000, input_count=8, hidden_widths=(16, 16))),
    "Friedman": (evaluate_friedman, Workload("lm", row_count=5000, input_count=5, hidden_widths=(16, 16))),
}


def make_task_data(function, workload):
    """Return standardized training data, and a function that computes a model's relative test RMSE."""
    rng = np.random.default_rng(0)
    training_points = (
        rng.random((workload.row_count, workload.input_count))
        if workload.input_count > 1
        else np.linspace(0, 1, workload.row_count)[:, None]
    )
    points = np.vstack([training_points, rng.random((2000, workload.input_count))])
    values = function(*points.T)
    X, X_test = np.split((points - 0.5) * 12**0.5, [workload.row_count])
    y, y_test = np.split(
        (values - values[: workload.row_count].mean()) / values[: workload.row_count].std(), [workload.row_count]
    )
    return X, y, lambda predict: math.sqrt(workload.compute_loss(predict(X_test), y_test))


def generate_workloads(workload, iterations):
    while iterations < 1e7:
        yield replace(workload, iterations=iterations)
        iterations = math.ceil(ITERATION_GROWTH * iterations)


def time_fastest_fit(fit):
    """Return the fastest run of `fit`. Short fits are repeated, to exclude warm-up and timing noise."""
    runs = [time_call(fit)]
    while len(runs) < 7 and sum(seconds for seconds, _ in runs) < 0.3:
        runs.append(time_call(fit))
    return min(runs, key=lambda run: run[0])


def generate_sklearn_runs(workload, X, y):
    for run in generate_workloads(replace(workload, solver="lbfgs"), 10):
        model = sklearn_peers.build_network(run)
        yield time_fastest_fit(limit_blas_threads(prepare_fit(model, X, y)))
        if model.n_iter_ < run.iterations:
            return


def generate_jax_runs(workload, X, y):
    adam_workload = replace(
        workload, solver="adam", dtype="float32", batch_size=min(workload.row_count, 128), learning_rate=2e-2
    )
    for run in generate_workloads(adam_workload, 20_000 // workload.row_count):
        yield time_fastest_fit(jax_peers.prepare_adam(run, X.astype(run.dtype), y.astype(run.dtype)))


def generate_torch_runs(workload, X, y):
    next(torch_peers.generate_lm_steps(workload, X, y))  # warm up
    steps = torch_peers.generate_lm_steps(workload, X, y)
    total_seconds = 0.0
    while True:
        seconds, predict = time_call(lambda: next(steps))
        total_seconds += seconds
        yield total_seconds, predict


def generate_phifit_runs(workload, X, y):
    replace(workload, iterations=50).build_estimator().fit(X, y)  # warm up
    for run in generate_workloads(workload, 1):
        model = run.build_estimator()
        yield time_fastest_fit(prepare_fit(model, X, y))
        if model.n_iter_ < run.iterations:
            return


LIBRARIES = {
    "scikit-learn L-BFGS": generate_sklearn_runs,
    "JAX Adam": generate_jax_runs,
    "torch-levenberg-marquardt": generate_torch_runs,
    "phifit": generate_phifit_runs,
}


def measure_error_curve(runs, compute_error, timeout):
    """Return rows of (seconds, error), until the smallest target error or `timeout` is reached."""
    points = []
    for seconds, predict in runs:
        points.append((seconds, compute_error(predict)))
        if points[-1][1] <= min(TARGET_ERRORS) or seconds > timeout:
            break
    return np.array(points)


def interpolate_seconds(target_error, points):
    reached = np.flatnonzero(points[:, 1] <= target_error)
    if not len(reached):
        return math.inf
    seconds, errors = np.log(points[max(0, reached[0] - 1) : reached[0] + 1][::-1]).T
    return math.exp(np.interp(math.log(target_error), errors, seconds))


def generate_rows(curves):
    for target_error in TARGET_ERRORS:
        for task, by_name in curves.items():
            times = [
                np.median([interpolate_seconds(target_error, points) for points in seed_curves])
                for seed_curves in by_name.values()
            ]
            ratio = min(times[:-1]) / times[-1]
            cells = [f"{seconds:.3g}" if seconds < math.inf else "not reached" for seconds in times]
            yield [task, str(target_error), *cells, f"{ratio:.1f}x" if 0 < ratio < math.inf else "-"]


def plot_curves(curves, path):
    figure, axes = plt.subplots(1, len(curves), figsize=(11, 3.6), sharey=True, layout="constrained")
    for panel, (task, by_name) in zip(axes, curves.items(), strict=True):
        for color_index, (name, seed_curves) in enumerate(by_name.items()):
            for seed, points in enumerate(seed_curves):
                panel.loglog(*points.T, color=f"C{color_index}", linewidth=1.2, label=None if seed else name)
        for target_error in TARGET_ERRORS:
            panel.axhline(target_error, color="grey", linestyle=":", linewidth=1)
        panel.set(title=task, xlabel="seconds", ylim=(min(TARGET_ERRORS) / 2, 1))
    axes[0].set_ylabel("relative test RMSE, one line per seed")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=85, pil_kwargs={"optimize": True})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cutoff", type=float, default=4.0, help="the timeout for each library, in seconds")
    parser.add_argument("--plot", type=Path, default=PLOT_PATH)
    arguments = parser.parse_args()

    print_header("jax", "optax", "torch", "torch-levenberg-marquardt")
    curves = {}
    for task, (function, workload) in TASKS.items():
        X, y, compute_error = make_task_data(function, workload)
        workloads = [replace(workload, seed=seed) for seed in range(arguments.seeds)]
        curves[task] = {
            name: [
                measure_error_curve(generate_runs(seeded_workload, X, y), compute_error, arguments.cutoff)
                for seeded_workload in workloads
            ]
            for name, generate_runs in LIBRARIES.items()
        }
    print_table(
        f"Seconds to a relative test RMSE: median of {arguments.seeds} seeds, cut off after {arguments.cutoff:g} s.",
        ["Task", "RMSE", *LIBRARIES, "Against the best peer"],
        generate_rows(curves),
    )
    plot_curves(curves, arguments.plot)
    print(f"\nPlot: {arguments.plot}")


if __name__ == "__main__":
    main()
