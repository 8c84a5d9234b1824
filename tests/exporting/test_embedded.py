"""The size, the float32 interface and the quantization of C exports, on the host and on an emulated Cortex-M4."""

import ctypes
import re

import numpy as np
import pytest
from sklearn.datasets import load_digits

import phifit as pf
from benchmarks.cortex_m4 import is_toolchain_installed, run_firmware
from tests.exporting.runners import compile_library, run_export
from tests.importing.test_import_onnx import load_sample, write_model
from tests.saving.samples import fit_sample
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def digits():
    """Return a convolutional classifier, its training images, and test images with their labels."""
    X, y = load_digits(return_X_y=True)
    X = X.reshape(-1, 8, 8, 1)
    features = pf.Conv2D(8, 3) >> pf.ReLU() >> pf.Conv2D(8, 3) >> pf.ReLU() >> pf.MaxPool(2) >> pf.Flatten()
    return pf.Classifier(features, solver="adam", max_iter=10).fit(X[:800], y[:800]), X[:800], X[800:], y[800:]


def read_scratch_bytes(path):
    return int(re.search(r"keeps ([\d,]+) bytes", path.read_text())[1].replace(",", ""))


@pytest.mark.skipif(not is_toolchain_installed(), reason="needs gcc-arm-none-eabi, newlib and qemu-system-arm")
@pytest.mark.parametrize(("dtype_name", "value_bytes"), [("float32", 4), ("int8", 1)])
def test_cortex_m4_matches_host_within_memory_budget(digits, dtype_name, value_bytes, tmp_path):
    model, X, X_test, _ = digits
    pf.export(model, path := tmp_path / "model.c", dtype=dtype_name, X=X if dtype_name == "int8" else None)
    source = '#include "model.c"\nvoid run_model(const float *row, float *output) { model_predict(row, output); }'
    measurement = run_firmware(tmp_path, source, X_test[:10], 10)
    # A fused multiply-add can change the rounding of an 8-bit activation.
    assert_close(measurement.outputs, run_export(path, X_test[:10], (10,)), 1e-2 if dtype_name == "int8" else 1e-5)
    weight_bytes = value_bytes * (model.features_.n_theta + model.coef_.size)
    assert weight_bytes < measurement.flash_bytes < weight_bytes + 5000
    activation_bytes = 2 * 8 * 8 * 8 * value_bytes
    assert activation_bytes < measurement.stack_bytes < activation_bytes + 1000
    assert not re.search("__aeabi_d|malloc", measurement.symbols)


@pytest.mark.parametrize(
    ("features", "shape"),
    [
        (pf.Conv1D(3, 4, dilation=3) >> pf.Conv1D(3, 5, stride=2) >> pf.AveragePool(3), (41, 2)),
        (pf.Concat(pf.Conv1D(2, 3, padding="causal"), pf.Conv1D(3, 5)) >> pf.Conv1D(2, 2, padding="valid"), (30, 2)),
        (pf.Conv2D(3, (2, 5), stride=(1, 2)) >> pf.MaxPool(2) >> pf.Conv2D(17, 3, dilation=2), (13, 15, 2)),
    ],
    ids=["dilation", "branches", "image"],
)
def test_windows_need_no_index_tables(features, shape, tmp_path, rng):
    X = rng.normal(size=(20, *shape))
    model = pf.Regressor(features >> pf.GlobalPool(), solver="linear").fit(X, rng.normal(size=20))
    pf.export(model, path := tmp_path / "model.c", dtype="float32")
    assert_close(run_export(path, X, ()), model.predict(X), 1e-5)
    assert "static const uint" not in path.read_text()


def test_transposed_convolution_needs_no_index_table(tmp_path, rng):
    body = "y = ConvTranspose<strides=[2], pads=[2, 1]>(x, w)"
    network = pf.import_onnx(write_model(tmp_path, body, "N, 3, 20", w=rng.normal(size=(3, 2, 5))))
    X = rng.normal(size=(4, 3, 20))
    model = pf.Regressor(network, readout=False, max_iter=0).fit(X, expected := network(X).reshape(4, -1))
    pf.export(model, path := tmp_path / "model.c", dtype="float32")
    assert_close(run_export(path, X, expected.shape[1:]), expected, 1e-5)
    assert "static const uint" not in path.read_text()


@pytest.mark.parametrize("reduction", [pf.Last, pf.GlobalPool])
def test_recurrent_layer_stores_one_step(reduction, tmp_path, rng):
    X = rng.normal(size=(10, 200, 2))
    model = pf.Regressor(pf.LSTM(4) >> reduction(), solver="linear").fit(X, X[:, -1, 0])
    pf.export(model, path := tmp_path / "model.c", dtype="float32")
    assert_close(run_export(path, X, ()), model.predict(X), 1e-5)
    assert read_scratch_bytes(path) < 400


@pytest.mark.parametrize("name", ["torch_images", "torch_signals", "torch_gru", "torch_lstm"])
def test_imported_network_needs_no_index_tables(name, tmp_path):
    network, X, expected = load_sample(name)
    model = pf.Regressor(network, readout=False, max_iter=0).fit(X, expected)
    pf.export(model, path := tmp_path / "model.c", dtype="float32")
    assert_close(run_export(path, X, expected.shape[1:]), expected, 1e-4)
    assert "static const uint" not in path.read_text()


def test_interface_is_float_only_on_request_and_where_it_resolves_the_data(tmp_path):
    x = np.linspace(0, 2, 30)
    model = pf.Regressor(pf.Spline(4)).fit(x, np.sin(x))
    for dtype_name, expected in (("auto", ctypes.c_double), ("float32", ctypes.c_float)):
        pf.export(model, path := tmp_path / f"{dtype_name}.c", dtype=dtype_name)
        assert compile_library(path).real_type is expected
    for name, inputs, target in (("X", x + 1.7e9, x), ("y", x, x + 1e8), ("y", x, x * 1e-60)):
        with pytest.warns(UserWarning, match=f"return double.*values of {name}"):
            pf.export(pf.Regressor(pf.Spline(4)).fit(inputs, target), tmp_path / "model.c", dtype="float32")


def test_int8_costs_under_one_point_of_accuracy(digits, tmp_path):
    model, X, X_test, y_test = digits
    pf.export(model, path := tmp_path / "model.c", dtype="int8", X=X[:100])
    accuracy = np.mean(run_export(path, X_test, (10,)).argmax(axis=1) == y_test)
    assert accuracy > max(0.8, model.score(X_test, y_test) - 0.01)


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_int8_resolves_similar_classes_beside_a_distant_one(is_multilabel, tmp_path, rng):
    """Classes 0 and 1 differ by less than the quantization step that class 2 sets."""
    labels = np.arange(300) % 3
    X = rng.normal(0, 0.1, (300, 24))
    X[:, 0] += labels == 1
    X[:, 1] += 1000 * (labels == 2)
    weights = np.zeros((24, 3))
    weights[:2] = [[-1, 1, 0], [-1, -1, 1]]
    features = pf.Function(lambda x, w: x @ w + [0.5, -0.5, -20], w=weights)
    y = np.eye(3, dtype=int)[labels] if is_multilabel else labels
    model = pf.Classifier(features, readout=False, max_iter=0).fit(X, y)
    pf.export(model, path := tmp_path / "model.c", dtype="int8", X=X)
    assert np.mean(run_export(path, X, (3,)).argmax(axis=1) == labels) > 0.99


def test_sensitive_layer_stays_in_float32(tmp_path, rng):
    """The target is the small difference of two correlated columns, which 8 bits cannot resolve."""
    X = rng.normal(size=(200, 1)) + 1e-3 * rng.normal(size=(200, 60))
    model = pf.Regressor(pf.Identity(), l2=0).fit(X, X[:, :30].sum(axis=1) - X[:, 30:] @ np.linspace(0.5, 1.5, 30))
    with pytest.warns(UserWarning, match="60 of 60 weights stay in float32"):
        pf.export(model, path := tmp_path / "model.c", dtype="int8", X=X)
    assert_close(run_export(path, X, ()), model.predict(X), 1e-3)


@pytest.mark.parametrize(("row_count", "extreme_value"), [(40_000, 12), (400, 1000)])
def test_int8_is_accurate_with_one_extreme_calibration_row(row_count, extreme_value, tmp_path, rng):
    """The row must neither saturate, nor hide the quantization error of the other rows."""
    X = rng.normal(size=(row_count, 60))
    model = pf.Regressor(pf.Identity()).fit(X[:400], X[:400].sum(axis=1))
    X[0] = extreme_value
    pf.export(model, path := tmp_path / "model.c", dtype="int8", X=X)
    np.testing.assert_allclose(run_export(path, X[:50], ()), model.predict(X[:50]), rtol=0.01, atol=1)
    assert "saturates 20% beyond its range" in path.read_text()


def test_invalid_int8_export_raises(digits, tmp_path):
    model, X, *_ = digits
    for estimator, file_name, options, message in [
        (model, "m.c", {"dtype": "int8"}, "needs calibration rows X"),
        (model, "m.c", {"X": X}, "only for dtype='int8'"),
        (model, "m.onnx", {"dtype": "int8", "X": X}, r"ends in \.c"),
        (model, "m.c", {"dtype": "int8", "X": X[:3]}, "at least 10 calibration rows"),
        (model, "m.c", {"dtype": "int8", "X": X[:, :4]}, "shape"),
        (model, "m.c", {"dtype": "int8", "X": X[[0] * 20]}, "predictions vary"),
        (fit_sample("dynamics")[0], "m.c", {"dtype": "int8", "X": X}, "Dynamics"),
    ]:
        with pytest.raises(ValueError, match=message):
            pf.export(estimator, tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())
