"""Out-of-core fits, a local Dask cluster, and networks with millions of parameters. Linux only.

Name sections to run only those. They need 6 GB of disk space for temporary files.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import dask.array as da
import numpy as np
import pandas as pd
from distributed import Client
from harness import format_duration, print_header, print_table, run_in_new_process, run_sections, time_call, time_median
from scaling import measure_peak_memory, read_memory_bytes

import phifit as pf

INPUT_COUNT = 8
FITS = {
    "Linear, splines": partial(pf.Regressor, pf.Spline(20)),
    "LM, 433 parameters, 5 steps": partial(pf.Regressor, pf.MLP([16, 16]), solver="lm", max_iter=5),
    "L-BFGS, 4,801 parameters, 10 steps": partial(pf.Regressor, pf.MLP([64, 64]), solver="lbfgs", l2=1, max_iter=10),
}


def compute_target(X):
    return np.sin(X).sum(axis=1) + X[:, 0] * X[:, 1]


def make_dask_data(row_count, chunk_row_count):
    X = da.random.default_rng(0).uniform(-2, 2, (row_count, INPUT_COUNT), chunks=(chunk_row_count, INPUT_COUNT))
    return X, X.map_blocks(compute_target, drop_axis=1, dtype=float)


@contextmanager
def start_cluster(worker_count, memory_limit=4e9):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with Client(n_workers=worker_count, threads_per_worker=1, memory_limit=memory_limit, **options) as client:
        yield client


def time_cluster_fit(worker_count, build_model, X, y):
    """Time a fit on persisted data, so that it is comparable with the in-memory fit."""
    with start_cluster(worker_count):
        X, y = dask.persist(X, y)
        return time_median(lambda: build_model().fit(X, y))


def benchmark_worker_count():
    def generate_rows():
        for row_count in (100_000, 1_000_000):
            lazy_data = make_dask_data(row_count, row_count // 8)
            X, y = dask.compute(*lazy_data)
            for name, build_model in FITS.items():
                local_seconds, model = time_median(lambda: build_model().fit(X, y))  # noqa: B023
                (one_worker_seconds, _), (two_worker_seconds, cluster_model) = (
                    time_cluster_fit(worker_count, build_model, *lazy_data) for worker_count in (1, 2)
                )
                max_error = np.abs(cluster_model.predict(X[:10_000]) - model.predict(X[:10_000])).max() / y.std()
                yield [
                    name,
                    f"{row_count:,}",
                    *map(format_duration, (local_seconds, one_worker_seconds, two_worker_seconds)),
                    f"{one_worker_seconds / two_worker_seconds:.2f}x",
                    f"{max_error:.0e}",
                ]

    print_table(
        "A whole fit of rows in eight chunks. The difference is the maximum over 10,000 predictions, divided by sd(y).",
        ["Fit", "Rows", "In memory", "One worker", "Two workers", "Speed-up", "Difference"],
        generate_rows(),
    )


def benchmark_out_of_core():
    memory_limit = 600_000_000
    X, y = make_dask_data(4 * 2 * memory_limit // (8 * INPUT_COUNT), 150_000)
    X_test = np.random.default_rng(1).uniform(-2, 2, (10_000, INPUT_COUNT))

    def compute_gram(X, y):
        terms = np.c_[np.ones(len(X)), X, X * X, X * X * X, y]
        return (terms.T @ terms)[None]

    def fit_with_dask():
        width = 3 * INPUT_COUNT + 2
        chunk_grams = da.map_blocks(
            compute_gram, X, y[:, None], new_axis=2, chunks=(1, width, width), meta=np.zeros((0, 0, 0))
        )
        gram = chunk_grams.sum(axis=0).compute()
        return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])

    def generate_rows():
        with start_cluster(2, memory_limit) as client:
            pf.Regressor(pf.Polynomial(3)).fit(X[:400_000], y[:400_000])
            initial_workers = set(client.nthreads())
            functions = {
                "Generating the rows once": lambda: y.sum().compute(),
                "Cubic terms, normal equations by hand in Dask": fit_with_dask,
                "Cubic terms, phifit": lambda: pf.Regressor(pf.Polynomial(3)).fit(X, y),
                "Splines, phifit": lambda: pf.Regressor(pf.Spline(20)).fit(X, y),
            }
            for name, function in functions.items():
                seconds, result = time_call(function)
                score = (
                    f"{result.score(X_test, compute_target(X_test)):.3f}" if isinstance(result, pf.Regressor) else ""
                )
                peak_bytes = max(client.run(read_memory_bytes, "VmHWM").values())
                lost_count = len(initial_workers - set(client.nthreads()))
                yield [name, format_duration(seconds), score, f"{peak_bytes / 1e6:.0f}", str(lost_count)]

    print_table(
        f"{len(X):,} rows, {X.nbytes / 1e9:.1f} GB, on two workers with a limit of {memory_limit / 1e6:.0f} MB each.",
        ["Work", "Time", "Test R²", "A worker's peak so far, MB", "Workers lost"],
        generate_rows(),
    )


def benchmark_killed_worker():
    X, y = make_dask_data(2_000_000, 125_000)
    fit = partial(FITS["LM, 433 parameters, 5 steps"]().fit, X, y)
    with start_cluster(2) as client:
        fit()
        seconds, expected = time_call(lambda: fit().features_.theta)
        worker_pid = min(client.run(os.getpid).values())
        threading.Timer(seconds / 2, os.kill, (worker_pid, signal.SIGKILL)).start()
        recovery_seconds, result = time_call(lambda: fit().features_.theta)
        is_killed = worker_pid not in client.run(os.getpid).values()
    print_table(
        "LM on two million rows, with one of two workers killed halfway.",
        ["Without failure", "With failure", "Killed", "Largest change of a parameter"],
        [
            [
                format_duration(seconds),
                format_duration(recovery_seconds),
                str(is_killed),
                f"{np.abs(result - expected).max():g}",
            ]
        ],
    )


def benchmark_sorted_file():
    from sklearn.neural_network import MLPRegressor

    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (8_000_000, INPUT_COUNT))
    X_test = rng.uniform(-2, 2, (10_000, INPUT_COUNT))
    X = X[np.argsort(compute_target(X))]
    y = compute_target(X)
    model = pf.Regressor(pf.MLP([64, 64], "relu"), solver="adam", max_iter=2)

    def fit_shuffled_chunks(X):
        peer = MLPRegressor(hidden_layer_sizes=(64, 64), batch_size=256, random_state=0)
        for start in np.concatenate([rng.permutation(range(0, len(X), 100_000)) for _ in range(2)]):
            peer.partial_fit(X[start : start + 100_000], y[start : start + 100_000])
        return peer

    def generate_rows(X_mapped):
        functions = {
            "phifit, in memory": lambda: model.fit(X, y),
            "phifit, memory-mapped": lambda: model.fit(X_mapped, y),
            "scikit-learn, `partial_fit` on chunks in random order": lambda: fit_shuffled_chunks(X_mapped),
        }
        model.fit(X[::1000], y[::1000])
        for name, function in functions.items():
            seconds, fitted = time_call(function)
            yield [
                name,
                format_duration(seconds),
                f"{np.sqrt(np.mean((fitted.predict(X_test) - compute_target(X_test)) ** 2)):.3g}",
            ]

    with TemporaryDirectory() as directory:
        np.save(Path(directory, "X.npy"), X)
        print_table(
            f"Two epochs of Adam on {len(X):,} rows that are sorted by the target, whose sd is {y.std():.2f}.",
            ["Fit", "Time", "Test RMSE"],
            generate_rows(np.load(Path(directory, "X.npy"), mmap_mode="r")),
        )


def benchmark_parquet_directory():
    with TemporaryDirectory() as directory:
        for file_index in range(10):
            rng = np.random.default_rng(file_index)
            X = rng.uniform(-2, 2, (1_000_000, INPUT_COUNT))
            frame = pd.DataFrame(X).add_prefix("x").assign(kind=rng.choice(list("abcde"), len(X)))
            frame.assign(y=compute_target(X) + (frame.kind == "a")).to_parquet(Path(directory, f"{file_index}.parquet"))
        arguments = ["fit", directory, "--target", "y", "--model", "additive", "-o", Path(directory, "model.phifit")]
        command = subprocess.Popen([sys.executable, "-m", "phifit", *arguments], stdout=subprocess.DEVNULL)
        seconds, (_, status, usage) = time_call(partial(os.wait4, command.pid, 0))
    print_table(
        "`phifit fit --model additive` on ten million rows of ten columns in ten files.",
        ["Time", "Peak memory, MB", "Exit status"],
        [[format_duration(seconds), f"{usage.ru_maxrss / 1e3:,.0f}", str(status)]],
    )


def measure_epoch(library, width):
    X = np.random.default_rng(0).normal(size=(25_600, 100)).astype(np.float32)
    y = compute_target(X[:, :INPUT_COUNT])

    def fit_with_phifit(width):
        pf.Regressor(pf.MLP([width, width], "relu"), max_iter=1, early_stopping=False).fit(X, y)

    def fit_with_torch(width):
        import torch
        from torch.nn import Linear, ReLU, Sequential

        network = Sequential(Linear(100, width), ReLU(), Linear(width, width), ReLU(), Linear(width, 1))
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        for indexes in torch.randperm(len(X)).split(256):
            optimizer.zero_grad()
            ((network(torch.from_numpy(X)[indexes])[:, 0] - torch.from_numpy(y)[indexes]) ** 2).mean().backward()
            optimizer.step()

    fit = fit_with_phifit if library == "phifit" else fit_with_torch
    fit(128)
    return time_call(partial(measure_peak_memory, partial(fit, width)))


def benchmark_large_networks():
    def generate_rows():
        for width in (950, 2190, 3110):
            (phifit_seconds, phifit_bytes), (torch_seconds, torch_bytes) = (
                run_in_new_process(measure_epoch, library, width) for library in ("phifit", "torch")
            )
            sizes = [f"{size / 1e6:,.0f}" for size in (phifit_bytes, torch_bytes)]
            yield [
                f"{width * (width + 103) + 1:,}",
                format_duration(phifit_seconds),
                format_duration(torch_seconds),
                f"{torch_seconds / phifit_seconds:.2f}x",
                *sizes,
            ]

    print_table(
        "One epoch of 100 steps under solver='auto', including setup.",
        ["Parameters", "phifit", "PyTorch", "Speed-up", "phifit, MB", "PyTorch, MB"],
        generate_rows(),
    )


if __name__ == "__main__":
    print_header("dask", "torch")
    run_sections(
        [
            benchmark_worker_count,
            benchmark_out_of_core,
            benchmark_killed_worker,
            benchmark_sorted_file,
            benchmark_parquet_directory,
            benchmark_large_networks,
        ],
        [],
    )
