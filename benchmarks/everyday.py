"""Latency of common operations: startup, prediction, a spline fit and a grid search."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import onnxruntime
import sklearn_peers
from harness import format_duration, print_header, print_table, time_median
from onnx import helper, numpy_helper
from sklearn.model_selection import GridSearchCV
from workloads import Workload, prepare_fit

NETWORK = Workload("adam", row_count=500_000, input_count=8, hidden_widths=(64, 64), batch_size=256, iterations=2)
SPLINE = Workload("linear", row_count=500_000, input_count=8, basis="spline", basis_size=20, l2="auto")

# The row count, and the same network in phifit and in scikit-learn. Small jobs need no kernels at all.
FIRST_FITS = {
    "101 rows": (101, "pf.MLP([10, 10])", "hidden_layer_sizes=(10, 10), solver='lbfgs'"),
    "Adam on 20,000 rows": (
        20_000,
        "pf.MLP([64, 64]), solver='adam', max_iter=10, batch_size=200",
        "hidden_layer_sizes=(64, 64), max_iter=10, batch_size=200",
    ),
}


def format_row(task, phifit_seconds, peer, peer_seconds):
    return [
        task,
        format_duration(phifit_seconds),
        peer,
        format_duration(peer_seconds),
        f"{peer_seconds / phifit_seconds:.2f}x",
    ]


def fit_in_new_process(row_count, model_code, empty_cache=False):
    script = (
        f"import numpy as np; x = np.linspace(0, 1, {row_count})[:, None]; "
        f"{model_code}.fit(x, np.sin(9 * x[:, 0])).predict(x)"
    )
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | ({"NUMBA_CACHE_DIR": directory} if empty_cache else {})
        subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True)


def measure_startup():
    for name, (row_count, phifit_arguments, peer_arguments) in FIRST_FITS.items():
        phifit_code = f"import phifit as pf; pf.Regressor({phifit_arguments})"
        peer_code = (
            f"from sklearn.neural_network import MLPRegressor; MLPRegressor({peer_arguments}, activation='tanh')"
        )
        peer_seconds, _ = time_median(partial(fit_in_new_process, row_count, peer_code), min_seconds=2)
        for cache in ("warm", "empty"):
            seconds, _ = time_median(
                partial(fit_in_new_process, row_count, phifit_code, empty_cache=cache == "empty"), min_seconds=2
            )
            yield format_row(f"New process, {name}, {cache} kernel cache", seconds, "scikit-learn", peer_seconds)


def build_onnx_predictor(model, workload):
    """Return a prediction function that runs the weights of `model` in ONNX Runtime."""
    theta = np.r_[model.features_.theta, model.coef_, model.intercept_].astype(workload.dtype)
    nodes = []
    constants = []
    input_name = "x"
    for i, (input_width, width) in enumerate(pairwise(workload.widths)):
        weight, bias, theta = np.split(theta, [input_width * width, (input_width + 1) * width])
        constants += [numpy_helper.from_array(weight.reshape(input_width, width), f"w{i}")]
        constants += [numpy_helper.from_array(bias, f"b{i}")]
        nodes += [helper.make_node("Gemm", [input_name, f"w{i}", f"b{i}"], [f"z{i}" if len(theta) else "y"])]
        if len(theta):
            nodes += [helper.make_node("Tanh", [f"z{i}"], [f"h{i}"])]
            input_name = f"h{i}"
    tensor_type = helper.np_dtype_to_tensor_dtype(theta.dtype)
    x, y = (helper.make_tensor_value_info(name, tensor_type, [None, None]) for name in "xy")
    graph = helper.make_graph(nodes, "network", [x], [y], constants)
    network = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(network.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda X: session.run(None, {"x": X})[0][:, 0]


def measure_prediction(workload):
    X, y = workload.make_data()
    model, peer = (
        estimator.fit(X[:2048], y[:2048])
        for estimator in (workload.build_estimator(), sklearn_peers.build_network(workload))
    )
    peers = {"scikit-learn": peer.predict, "ONNX Runtime": build_onnx_predictor(model, workload)}
    np.testing.assert_allclose(peers["ONNX Runtime"](X[:100]), model.predict(X[:100]), atol=1e-4)
    for name, X_batch in (("one row", X[:1]), (f"{len(X):,} rows", X)):
        phifit_seconds, _ = time_median(partial(model.predict, X_batch), min_seconds=0.5)
        for peer_name, predict in peers.items():
            peer_seconds, _ = time_median(partial(predict, X_batch), min_seconds=0.5)
            yield format_row(
                f"Predict {name}, {'-'.join(map(str, workload.widths))} tanh, {workload.dtype}",
                phifit_seconds,
                peer_name,
                peer_seconds,
            )


def measure_spline_fit():
    X, y = SPLINE.make_data()
    phifit_seconds, predict = time_median(prepare_fit(SPLINE.build_estimator(), X, y))
    name = f"Spline fit on {len(X):,} rows, penalty chosen (MSE {SPLINE.compute_loss(predict(X), y):.4f})"
    for peer, pipeline in sklearn_peers.build_pipelines(SPLINE).items():
        peer_seconds, predict = time_median(prepare_fit(pipeline, X, y))
        yield format_row(
            name, phifit_seconds, f"{peer}, penalty given (MSE {SPLINE.compute_loss(predict(X), y):.4f})", peer_seconds
        )


def measure_grid_search():
    workload = replace(NETWORK, row_count=30_000, iterations=10, dtype="float32")
    data = workload.make_data()
    grid = {"learning_rate": [1e-3, 2e-3, 5e-3, 1e-2]}
    serial_seconds, parallel_seconds = (
        time_median(
            partial(GridSearchCV(workload.build_estimator(), grid, cv=3, n_jobs=n_jobs).fit, *data), min_seconds=2
        )[0]
        for n_jobs in (1, 2)
    )
    return format_row(
        "GridSearchCV(n_jobs=2), 12 fits and the refit",
        parallel_seconds,
        "phifit, GridSearchCV(n_jobs=1)",
        serial_seconds,
    )


def generate_rows():
    yield from measure_startup()
    for dtype in ("float32", "float64"):
        yield from measure_prediction(replace(NETWORK, dtype=dtype))
    yield from measure_spline_fit()
    yield measure_grid_search()


if __name__ == "__main__":
    print_header("onnxruntime")
    print_table(
        "Median times. A new process imports, fits and predicts.",
        ["Work", "phifit", "Peer", "Peer's time", "Speed-up"],
        generate_rows(),
    )
