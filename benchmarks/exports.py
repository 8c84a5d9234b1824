"""The size of the automatic model in each format, and the time to write, read and run it.

python benchmarks/exports.py [ROWS]
"""

import ctypes
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import print_header, print_table, time_call
from sklearn.datasets import make_friedman1

import phifit as pf

_TIMED_ROW_COUNT = 2000


def load_c_model(path):
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", path, "-o", path.with_suffix(".so"), "-lm"], check=True)
    function = ctypes.CDLL(path.with_suffix(".so")).model_predict
    y = ctypes.c_double()

    def predict_row(row):
        function(row.ctypes.data_as(ctypes.c_void_p), ctypes.byref(y))
        return y.value

    return lambda X: np.array([predict_row(row) for row in X])


def load_onnx_model(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda X: session.run(None, {"X": X})[0]


LOADERS = {
    ".phifit": lambda path: pf.load(path).predict,
    ".onnx": load_onnx_model,
    ".c": load_c_model,
    ".py": lambda path: runpy.run_path(str(path))["predict"],
}


def measure_format(path, model, X, target_std):
    write_seconds, _ = time_call(partial(pf.save if path.suffix == ".phifit" else pf.export, model, path))
    load_seconds, predict = time_call(partial(LOADERS[path.suffix], path))
    max_error = np.abs(predict(X) - model.predict(X)).max() / target_std
    row_microseconds = min(time_call(partial(predict, X))[0] for _ in range(3)) / len(X) * 1e6
    megabytes = path.stat().st_size / 1e6
    return [
        f"`{path.suffix}`",
        f"{megabytes:.2f}",
        f"{write_seconds:.2f}",
        f"{load_seconds:.2f}",
        f"{row_microseconds:.1f}",
        f"{max_error:.0e}",
    ]


def main(row_count):
    X, y = make_friedman1(row_count + _TIMED_ROW_COUNT, noise=0.5, random_state=0)
    y += 6 * (X[:, 5] > 0.5) * (X[:, 6] > 0.3)  # a step, so that the ensemble includes trees
    model = pf.Regressor(n_jobs=1).fit(X[:row_count], y[:row_count])
    X_new = X[row_count:]
    model.predict_interval(X_new[:1])  # calibrate now, to exclude it from the time of the first save
    print_header("onnxruntime")
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            model.summary().split("\n\n")[0],
            ["Format", "Size, MB", "Write, s", "Open or compile, s", "µs a row", "Maximum error / sd(y)"],
            (measure_format(Path(directory, f"model{suffix}"), model, X_new, y.std()) for suffix in LOADERS),
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
