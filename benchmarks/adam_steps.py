"""Microseconds per Adam step for four ReLU networks in float32: a whole fit divided by its steps."""

from dataclasses import replace
from itertools import pairwise

import jax_peers
import numpy as np
import sklearn_peers
import torch_peers
from harness import print_header, print_table, time_call, time_median
from workloads import Workload, prepare_fit

BASE_WORKLOAD = Workload(
    "adam", row_count=25_600, input_count=8, activation="relu", dtype="float32", batch_size=256, learning_rate=1e-3
)
SMALL_WORKLOADS = [
    replace(BASE_WORKLOAD, input_count=8, hidden_widths=(32, 32), batch_size=32, iterations=80),
    replace(BASE_WORKLOAD, input_count=16, hidden_widths=(64, 64), iterations=100),
]
LARGE_WORKLOADS = [
    replace(BASE_WORKLOAD, input_count=32, hidden_widths=(256, 256, 256), iterations=15),
    replace(BASE_WORKLOAD, input_count=784, hidden_widths=(1024, 512), output_count=10, iterations=4),
]


def format_label(workload):
    return f"{'-'.join(map(str, workload.widths))}, {workload.batch_size}"


def measure_step_times(workload):
    """Return the seconds per step and the final loss of each library. The slow libraries run fewer epochs."""
    X, y = workload.make_data()

    def measure_fit(workload, fit):
        seconds, predict = time_median(fit)
        return seconds / (workload.iterations * workload.row_count / workload.batch_size), workload.compute_loss(
            predict(X), y
        )

    short_workload = replace(workload, iterations=max(1, workload.iterations // 20))
    return {
        "scikit-learn": measure_fit(short_workload, prepare_fit(sklearn_peers.build_network(short_workload), X, y)),
        "PyTorch": measure_fit(short_workload, torch_peers.prepare_adam(short_workload, X, y)),
        "JAX": measure_fit(workload, jax_peers.prepare_adam(workload, X, y)),
        "phifit": measure_fit(workload, prepare_fit(workload.build_estimator(), X, y)),
    }


def format_step_row(workload, results):
    jax_seconds, jax_loss = results["JAX"]
    phifit_seconds, phifit_loss = results["phifit"]
    step_times = [f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}" for seconds, _ in results.values()]
    return [
        format_label(workload),
        *step_times,
        f"{jax_seconds / phifit_seconds:.2f}x",
        f"{jax_loss:.3g}",
        f"{phifit_loss:.3g}",
    ]


def measure_peak_flops(size=2048):
    """Return the peak floating-point operations per second of NumPy's float32 matrix multiplication."""
    a, b, out = np.random.default_rng(0).random((3, size, size), dtype=np.float32)
    return 2 * size**3 / min(time_call(lambda: np.matmul(a, b, out=out))[0] for _ in range(10))


def format_flops_row(workload, seconds, peak_flops):
    # Each layer takes three products, except that the input needs no gradient.
    weight_counts = [input_width * width for input_width, width in pairwise(workload.widths)]
    flops = 2 * workload.batch_size * (3 * sum(weight_counts) - weight_counts[0]) / seconds
    return [format_label(workload), f"{flops / 1e9:.0f}", f"{peak_flops / 1e9:.0f}", f"{flops / peak_flops:.0%}"]


def main():
    print_header("jax", "optax", "torch")
    results = {workload: measure_step_times(workload) for workload in SMALL_WORKLOADS + LARGE_WORKLOADS}
    print_table(
        "Microseconds per Adam step, float32, ReLU. Losses are the training MSE after the same number of steps.",
        [
            "Network, batch",
            "scikit-learn",
            "PyTorch",
            "JAX scan",
            "phifit",
            "Against JAX",
            "JAX's loss",
            "phifit's loss",
        ],
        (format_step_row(*item) for item in results.items()),
    )
    peak_flops = measure_peak_flops()
    print_table(
        "GFLOP/s in a whole fit, counting only its matrix products, against one large float32 product.",
        ["Network, batch", "phifit", "NumPy's product", "Fraction"],
        (format_flops_row(workload, results[workload]["phifit"][0], peak_flops) for workload in LARGE_WORKLOADS),
    )


if __name__ == "__main__":
    main()
