"""Whole fits with device="cuda": against PyTorch on the same GPU, and against phifit on the CPU."""

import os
import shutil
from dataclasses import replace
from importlib import import_module
from tempfile import TemporaryDirectory

import numpy as np
from harness import format_duration, print_header, print_table, run_in_new_process, run_sections, time_call, time_median
from workloads import Workload, prepare_fit

import phifit as pf
from phifit.engine.cache_directory import open_cache_directory
from phifit.engine.device.runtime import get_gpu

LM = Workload("lm", row_count=1_000_000, input_count=8, hidden_widths=(40, 39), iterations=10)  # 1,999 parameters
ADAM = Workload(
    "adam",
    61_440,
    784,
    (1024, 512),
    "relu",
    output_count=10,
    dtype="float32",
    iterations=10,
    batch_size=256,
    learning_rate=1e-3,
)
WORKLOADS = {
    "LM, float64": LM,
    "LM, float32": replace(LM, dtype="float32"),
    "Adam, 10 epochs": ADAM,
    "Adam, 80 epochs": replace(ADAM, iterations=80),
}
PEERS = {"lm": ["packaged_lm", "functional_lm"], "adam": ["eager_adam", "captured_adam"]}


def measure_fit(workload, fit, X, y):
    """Return the seconds of a first fit and of a later one, and the training loss."""
    first_seconds, predict = time_call(fit)
    return (
        first_seconds,
        np.median([time_call(fit)[0] for _ in range(1 if first_seconds > 4 else 3)]),
        workload.compute_loss(predict(X), y),
    )


def measure_phifit(workload):
    """Initialize JAX and the CPU kernels first, so that the first timed fit adds only the model's compilation."""
    pf.Regressor(pf.Identity(), solver="adam", device="cuda").fit([0, 1], [0, 1])
    X, y = workload.make_data()
    return measure_fit(workload, prepare_fit(workload.build_estimator().set_params(device="cuda"), X, y), X, y)


def measure_pytorch():
    peers = import_module("torch_gpu_peers")
    results = {}
    for name, workload in WORKLOADS.items():
        X, y = workload.make_data()
        results[name] = {
            peer: measure_fit(workload, getattr(peers, f"prepare_{peer}")(workload, X, y), X, y)
            for peer in PEERS[workload.solver]
        }
    return results


def benchmark_pytorch():
    peers = run_in_new_process(measure_pytorch)

    def generate_rows():
        for name, workload in WORKLOADS.items():
            shutil.rmtree(open_cache_directory("xla"))
            uncached = run_in_new_process(measure_phifit, workload)
            cached = run_in_new_process(measure_phifit, workload)
            for library, (first_seconds, later_seconds, loss) in {
                "phifit": uncached,
                "phifit, cached": cached,
                **peers[name],
            }.items():
                yield [
                    name,
                    library,
                    format_duration(first_seconds),
                    format_duration(later_seconds),
                    f"{later_seconds / uncached[1]:.2f}x",
                    f"{loss:.3g}",
                ]

    print_table(
        "Whole fits from arrays in the host's memory. A first fit includes compilation, or loading from the cache.",
        ["Work", "Library", "First fit", "Later fits", "phifit's speed-up", "Training MSE"],
        generate_rows(),
    )


def generate_jobs():
    """Yield each job's name, its model, and a function that runs the job on the model."""
    rng = np.random.default_rng(0)
    images = rng.normal(size=(10_000, 28, 28, 1))
    sequences = rng.normal(size=(10_000, 50, 4))
    X, y = LM.make_data()
    X_wide, y_wide = ADAM.make_data()
    X_small, y_small = replace(LM, row_count=10_000).make_data()
    convolution = pf.Conv2D(16, 3) >> pf.ReLU() >> pf.MaxPool(2) >> pf.Conv2D(32, 3) >> pf.ReLU() >> pf.GlobalPool()

    def make_job(X, y):
        return lambda model: model.fit(X, y)

    yield (
        "LM, 1,999 parameters, 100,000 rows, 3 steps",
        replace(LM, iterations=3).build_estimator(),
        make_job(X[::10], y[::10]),
    )
    yield (
        "L-BFGS, the same, 1,000,000 rows, 30 steps",
        replace(LM, solver="lbfgs", iterations=30).build_estimator(),
        make_job(X, y),
    )
    yield "Linear, splines, 1,000,000 rows", pf.Regressor(pf.Spline(20)), make_job(X, y)
    large_model = replace(ADAM, iterations=2).build_estimator()
    yield "Adam, 784-1024-512-10, 2 epochs", large_model, make_job(X_wide, y_wide)
    yield "Predicting its 61,440 rows", large_model, lambda model: model.predict(X_wide)
    yield "Adam, 8-64-64-1, 1,000,000 rows, 2 epochs", pf.Regressor(pf.MLP([64, 64]), max_iter=2), make_job(X, y)
    yield "Two convolutions, 10,000 images, 5 epochs", pf.Regressor(convolution, max_iter=5), make_job(images, y_small)
    yield (
        "GRU(64), 10,000 rows of 50 steps, 5 epochs",
        pf.Regressor(pf.GRU(64) >> pf.Last(), max_iter=5),
        make_job(sequences, y_small),
    )
    yield "The automatic model, 10,000 rows", pf.Regressor(), make_job(X_small, y_small)


def benchmark_cpu():
    def measure_job(name, model, run_job):
        cpu_seconds = time_median(lambda: run_job(model.set_params(device="cpu")), min_seconds=0.2)[0]
        first_seconds, later_seconds = (
            time_call(lambda: run_job(model.set_params(device="cuda")))[0] for _ in range(2)
        )
        return [
            name,
            format_duration(cpu_seconds),
            format_duration(first_seconds),
            format_duration(later_seconds),
            f"{cpu_seconds / later_seconds:.2g}x",
            model.report_.executor,
        ]

    columns = ["Work", '"cpu"', '"cuda", first time', '"cuda", later', "Speed-up", "Executor of the fit"]
    print_table("phifit with each device, on all cores.", columns, (measure_job(*job) for job in generate_jobs()))


if __name__ == "__main__":
    print_header("jax", "torch", "torch-levenberg-marquardt")
    print(f"- GPU: {get_gpu().device_kind}")
    with TemporaryDirectory() as cache_directory:
        os.environ["NUMBA_CACHE_DIR"] = cache_directory
        run_sections([benchmark_pytorch, benchmark_cpu], data_sections=[])
