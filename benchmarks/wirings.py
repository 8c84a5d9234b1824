"""Training steps of recurrent and convolutional networks, and Fashion-MNIST, against PyTorch and compiled JAX.

Name sections to run only those: `steps`, `fashion`. The second needs Debian's `dataset-fashion-mnist`.
"""

import gzip
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import optax
import torch
from harness import format_duration, print_header, print_table, run_sections, time_call, time_median
from torch import nn

import phifit as pf

FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
CLASS_COUNT = 10
WIDTH = 32


class TorchCell(nn.Module):
    def __init__(self, cell_class, channels):
        super().__init__()
        self.cell = cell_class(channels, WIDTH, batch_first=True)
        self.readout = nn.Linear(WIDTH, CLASS_COUNT)

    def forward(self, x):
        return self.readout(self.cell(x)[0][:, -1])


class ChannelsFirst(nn.Module):
    def forward(self, x):
        return x.movedim(-1, 1)


def build_torch_conv1d():
    layers = nn.Conv1d(4, 16, 5, padding=2), nn.ReLU(), nn.Conv1d(16, 16, 5, padding=2), nn.ReLU()
    return nn.Sequential(ChannelsFirst(), *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, CLASS_COUNT))


def build_torch_conv2d():
    layers = [m for i, o in ((1, 32), (32, 64)) for m in (nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    network = nn.Sequential(ChannelsFirst(), *layers, nn.Flatten(), nn.Linear(7 * 7 * 64, CLASS_COUNT))
    return network.to(memory_format=torch.channels_last)  # the faster layout on a CPU


def apply_jax_gru(params, x):
    def run_step(h, input_gates):
        hidden_gates = h @ params[2] + params[3]
        reset_gate, update_gate = jax.numpy.split(jax.nn.sigmoid((input_gates + hidden_gates)[:, :-WIDTH]), 2, axis=1)
        return update_gate * h + (1 - update_gate) * jax.nn.tanh(
            input_gates[:, -WIDTH:] + reset_gate * hidden_gates[:, -WIDTH:]
        ), None

    return jax.lax.scan(run_step, np.zeros((len(x), WIDTH), "f4"), x.swapaxes(0, 1) @ params[0] + params[1])[0]


def apply_jax_lstm(params, x):
    def run_step(state, input_gates):
        input_gate, forget_gate, candidate, output_gate = jax.numpy.split(input_gates + state[0] @ params[2], 4, axis=1)
        cell_state = jax.nn.sigmoid(forget_gate + 1) * state[1] + jax.nn.sigmoid(input_gate) * jax.nn.tanh(candidate)
        return (jax.nn.sigmoid(output_gate) * jax.nn.tanh(cell_state), cell_state), None

    return jax.lax.scan(run_step, tuple(np.zeros((2, len(x), WIDTH), "f4")), x.swapaxes(0, 1) @ params[0] + params[1])[
        0
    ][0]


def apply_jax_convolutions(params, x):
    is_image = x.ndim == 4
    axes = ("NHWC", "HWIO", "NHWC") if is_image else ("NWC", "WIO", "NWC")
    for weight, bias in (params[:2], params[2:4]):
        x = jax.nn.relu(
            jax.lax.conv_general_dilated(x, weight, [1] * (x.ndim - 2), "SAME", dimension_numbers=axes) + bias
        )
        if is_image:
            x = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max(axis=(2, 4))
    return x.reshape(len(x), -1) if is_image else x.mean(axis=1)


@dataclass
class Case:
    """The same network in each library. `weight_shapes` are for JAX, and `step_count` is the steps per epoch."""

    name: str
    shape: tuple
    batch_size: int
    step_count: int
    features: pf.FeatureFunction
    build_torch: object
    apply_jax: object
    weight_shapes: list


CONV2D_FEATURES = (
    pf.Conv2D(32, 3) >> pf.ReLU() >> pf.MaxPool(2) >> pf.Conv2D(64, 3) >> pf.ReLU() >> pf.MaxPool(2) >> pf.Flatten()
)
CONV1D_FEATURES = pf.Conv1D(16, 5) >> pf.ReLU() >> pf.Conv1D(16, 5) >> pf.ReLU() >> pf.GlobalPool()
CASES = [
    Case(
        "GRU(32), 100×4",
        (100, 4),
        32,
        128,
        pf.GRU(WIDTH) >> pf.Last(),
        lambda: TorchCell(nn.GRU, 4),
        apply_jax_gru,
        [(4, 96), (96,), (32, 96), (96,), (32, CLASS_COUNT)],
    ),
    Case(
        "LSTM(32), 100×4",
        (100, 4),
        32,
        128,
        pf.LSTM(WIDTH) >> pf.Last(),
        lambda: TorchCell(nn.LSTM, 4),
        apply_jax_lstm,
        [(4, 128), (128,), (32, 128), (32, CLASS_COUNT)],
    ),
    Case(
        "Conv1D 16-16, 100×4",
        (100, 4),
        32,
        256,
        CONV1D_FEATURES,
        build_torch_conv1d,
        apply_jax_convolutions,
        [(5, 4, 16), (16,), (5, 16, 16), (16,), (16, CLASS_COUNT)],
    ),
    Case(
        "Conv2D 32-64, 28×28",
        (28, 28, 1),
        64,
        16,
        CONV2D_FEATURES,
        build_torch_conv2d,
        apply_jax_convolutions,
        [(3, 3, 1, 32), (32,), (3, 3, 32, 64), (64,), (7 * 7 * 64, CLASS_COUNT)],
    ),
]
EPOCHS = 12  # phifit's, since its timing includes setting the fit up


def run_torch_epoch(network, optimizer, X, y, batch_size):
    for indexes in torch.randperm(len(X)).split(batch_size):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(X[indexes]), y[indexes]).backward()
        optimizer.step()


def prepare_jax_epoch(case, X, y):
    rng = np.random.default_rng(0)
    optimizer = optax.adam(1e-3)
    initial_params = [(0.1 * rng.normal(size=shape)).astype("f4") for shape in [*case.weight_shapes, (CLASS_COUNT,)]]

    def compute_loss(params, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(
            case.apply_jax(params, x) @ params[-2] + params[-1], labels
        ).mean()

    def run_step(state, batch):
        updates, moments = optimizer.update(jax.grad(compute_loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    state = initial_params, optimizer.init(initial_params)
    batches = jax.device_put((X.reshape(-1, case.batch_size, *case.shape), y.reshape(-1, case.batch_size)))
    if case.apply_jax is not apply_jax_convolutions:
        compiled_epoch = jax.jit(lambda state, batches: jax.lax.scan(run_step, state, batches)[0])
        return lambda: jax.block_until_ready(compiled_epoch(state, batches))
    # XLA's convolutions can be far slower within a loop, so each of these steps is its own call.
    compiled_step = jax.jit(run_step)
    batch_list = list(zip(*batches, strict=True))
    return lambda: jax.block_until_ready([compiled_step(state, batch) for batch in batch_list])


def measure_case(case):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(case.step_count * case.batch_size, *case.shape)).astype("f4")
    y = rng.integers(CLASS_COUNT, size=len(X))
    network = case.build_torch()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    tensors = (torch.from_numpy(X), torch.from_numpy(y))
    model = pf.Classifier(case.features, batch_size=case.batch_size, max_iter=EPOCHS, tol=0, early_stopping=False)
    functions = (
        lambda: run_torch_epoch(network, optimizer, *tensors, case.batch_size),
        prepare_jax_epoch(case, X, y),
        lambda: model.fit(X, y),
    )
    *peer_seconds, phifit_seconds = (time_median(function)[0] / case.step_count for function in functions)
    phifit_seconds /= model.n_iter_
    return [
        f"{case.name}, {case.batch_size}",
        *map(format_duration, [*peer_seconds, phifit_seconds]),
        f"{min(peer_seconds) / phifit_seconds:.2f}x",
    ]


def benchmark_steps():
    columns = ["Network, rows, batch", "PyTorch", "JAX", "phifit", "Against the faster"]
    print_table(
        "Time per Adam step in float32. phifit's includes setting up the fit.", columns, map(measure_case, CASES)
    )


def read_fashion(split):
    images, labels = (
        gzip.decompress((FASHION_DIRECTORY / f"{split}-{kind}-ubyte.gz").read_bytes())
        for kind in ("images-idx3", "labels-idx1")
    )
    X = np.frombuffer(images, "u1", offset=16)
    y = np.frombuffer(labels, "u1", offset=8)
    return X.reshape(-1, 28, 28, 1).astype("f4"), y.astype(int)


def fit_torch_fashion(X, y, X_test, y_test, epochs, batch_size=64):
    """Return the fit time and test accuracy, with phifit's schedule and a peak rate for PyTorch's initialization."""
    torch.manual_seed(0)
    start = time.perf_counter()
    network = build_torch_conv2d()
    mean = X.mean()
    std = X.std()
    optimizer = torch.optim.Adam(network.parameters(), 4e-3, fused=True)
    step_count = epochs * -(-len(X) // batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (1 + step_count // 20), 1 - step / step_count)
    )
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    for _ in range(epochs):
        run_torch_epoch(network, optimizer, torch.from_numpy((X - mean) / std), torch.from_numpy(y), batch_size)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits = torch.cat([network(batch) for batch in torch.from_numpy((X_test - mean) / std).split(200)])
    return seconds, np.mean(logits.argmax(1).numpy() == y_test)


def fit_phifit_fashion(X, y, X_test, y_test, epochs):
    model = pf.Classifier(CONV2D_FEATURES, max_iter=epochs, batch_size=64, early_stopping=False)
    return time_call(lambda: model.fit(X, y))[0], model.score(X_test, y_test)


def benchmark_fashion():
    if not FASHION_DIRECTORY.exists():
        print(f"\nFashion-MNIST is skipped: there is no {FASHION_DIRECTORY}.")
        return
    data = *read_fashion("train"), *read_fashion("t10k")

    def generate_rows():
        for name, fit, target_accuracy in ("phifit", fit_phifit_fashion, 0.91), ("PyTorch", fit_torch_fashion, 0.90):
            for epochs in range(1, 7):
                seconds, accuracy = fit(*data, epochs)
                yield [name, str(epochs), format_duration(seconds), f"{accuracy:.4f}"]
                if accuracy >= target_accuracy:
                    break

    print_table(
        "Fashion-MNIST: whole fits by epoch count, batch 64.",
        ["Library", "Epochs", "Time", "Test accuracy"],
        generate_rows(),
    )


if __name__ == "__main__":
    print_header("torch", "jax", "optax")
    run_sections((benchmark_steps, benchmark_fashion), ())
