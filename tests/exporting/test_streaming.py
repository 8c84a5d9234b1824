"""`NAME_predict_step`, compared with the prediction of each prefix of a sequence."""

import ctypes
import re

import numpy as np
import pytest

import phifit as pf
from tests.exporting.runners import compile_library, run_export
from tests.importing.test_import_onnx import write_model
from tests.saving.samples import fit_sample
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def run_stream(path, samples, state=None):
    """Return the first output after each of `samples`."""
    library = compile_library(path)
    state = np.zeros(1000, library.real_type) if state is None else state
    samples = np.ascontiguousarray(samples, library.real_type)
    outputs = np.zeros((len(samples), 1), library.real_type)
    for sample, output in zip(samples, outputs, strict=True):
        library.model_predict_step(*(x.ctypes.data_as(ctypes.c_void_p) for x in (state, sample, output)))
    return outputs[:, 0]


def build_causal_convolutions():
    return pf.Conv1D(4, 3, padding="causal") >> pf.ReLU() >> pf.Conv1D(4, 3, dilation=2, padding="causal")


@pytest.mark.parametrize("is_ragged", [False, True], ids=["fixed", "ragged"])
@pytest.mark.parametrize(
    "features",
    [
        pf.GRU(3) >> pf.Last(),
        pf.LSTM(3) >> pf.Dense(2) >> pf.RNN(2) >> pf.GlobalPool(),
        build_causal_convolutions() >> pf.Concat(pf.GRU(2) >> pf.Last(), pf.GlobalPool()),
        pf.Conv1D(4, 3, dilation=5, padding="causal") >> pf.Last(),
    ],
    ids=["gru", "stacked", "convolutions", "kernel longer than the sequences"],
)
def test_each_step_predicts_the_sequence_so_far(features, is_ragged, tmp_path, rng):
    X = [rng.normal(5, 2, (8 - is_ragged * (i % 3), 2)) for i in range(30)]
    model = pf.Regressor(features, solver="linear", l2=0.1).fit(X, [x[-2, 0] for x in X])
    pf.export(model, path := tmp_path / "model.c", dtype="float32" if is_ragged else "float64")
    samples = rng.normal(5, 2, (12, 2))
    assert_close(run_stream(path, samples), model.predict([samples[: t + 1] for t in range(12)]), 1e-5)


def test_a_sum_and_a_mean_cover_the_steps_so_far(tmp_path, rng):
    X = rng.normal(size=(30, 8, 2))
    features = pf.Function(lambda x: np.stack([x[..., 0].sum(axis=1), x.mean(axis=(1, 2))], axis=1))
    model = pf.Regressor(features, l2=0).fit(X, X[..., 0].sum(axis=1) + X.mean(axis=(1, 2)))
    pf.export(model, path := tmp_path / "model.c")
    samples = rng.normal(size=(12, 2))
    expected = samples[:, 0].cumsum() + samples.mean(axis=1).cumsum() / np.arange(1, 13)
    assert_close(run_stream(path, samples), expected, 1e-5)


def test_imported_kernel_longer_than_the_input_has_no_step_function(tmp_path, rng):
    body = "h = Conv<pads=[10, 0], dilations=[5]>(x, w) y = Gather<axis=2>(h, i)"
    network = pf.import_onnx(write_model(tmp_path, body, "N, 2, 8", "int64 i = {-1}", w=rng.normal(size=(1, 2, 3))))
    X = rng.normal(size=(20, 2, 8))
    pf.export(pf.Regressor(network, readout=False, max_iter=0).fit(X, X[:, 0, 0]), path := tmp_path / "model.c")
    assert not hasattr(compile_library(path), "model_predict_step")


def test_per_step_target_is_streamed(tmp_path, rng):
    X = rng.normal(size=(20, 8, 2))
    model = pf.Regressor(pf.GRU(3), max_iter=2).fit(X, X[..., 0].cumsum(axis=1))
    pf.export(model, path := tmp_path / "model.c")
    assert_close(run_stream(path, X[0]), model.predict(X)[0], 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_imported_channels_first_network_is_streamed(dtype, tmp_path, rng):
    body = "z = Sub(x, mean) h = Conv<pads=[2, 0]>(z, w) r = Relu(h) last = Gather<axis=2>(r, i) y = MatMul(last, v)"
    arrays = {"mean": np.array([[1], [2]]), "w": rng.normal(size=(4, 2, 3)), "v": rng.normal(size=(4, 1))}
    network = pf.import_onnx(write_model(tmp_path, body, "N, 2, 8", "int64 i = {-1}", **arrays))
    X = rng.normal(size=(40, 2, 8))
    model = pf.Regressor(network, readout=False, max_iter=0).fit(X, network(X)[:, 0])
    pf.export(model, path := tmp_path / "model.c", dtype=dtype, X=X if dtype == "int8" else None)
    predictions = run_export(path, X, ())
    assert_close(predictions, model.predict(X), 0.1 if dtype == "int8" else 1e-5)
    assert_close(run_stream(path, np.hstack(X).T)[7::8], predictions, 1e-4)
    assert "double" not in path.read_text()


def test_int8_stream_equals_int8_prediction(tmp_path, rng):
    X = rng.normal(size=(40, 8, 2))
    model = pf.Regressor(build_causal_convolutions() >> pf.GRU(8) >> pf.Last(), solver="linear", l2=1.0)
    pf.export(model.fit(X, X[:, -1, 0]), path := tmp_path / "model.c", dtype="int8", X=X)
    assert re.search(r"const int8_t table\d+\[192\]", path.read_text())  # the gates have 12 by 16 weights
    assert_close(run_stream(path, X[0])[-1:], run_export(path, X[:1], ()), 1e-4)


@pytest.mark.parametrize(
    "features",
    [
        pf.Conv1D(2, 3) >> pf.GRU(2) >> pf.Last(),
        pf.MaxPool(2) >> pf.GRU(2) >> pf.Last(),
        pf.GRU(1) >> pf.Flatten(),
    ],
    ids=["lookahead", "pooling", "flatten"],
)
def test_noncausal_model_has_no_step_function(features, tmp_path, rng):
    X = rng.normal(size=(20, 8, 2))
    pf.export(pf.Regressor(features, solver="linear").fit(X, X[:, -1, 0]), path := tmp_path / "model.c")
    assert not hasattr(compile_library(path), "model_predict_step")


def test_dynamics_is_streamed_from_its_initial_state(tmp_path):
    model, (frame, measured) = fit_sample("dynamics")
    u = np.ascontiguousarray(frame)
    length = model.n_initial_
    pf.export(model, path := tmp_path / "model.c")
    state = np.zeros(1000)
    compile_library(path).model_initial(*(x.ctypes.data_as(ctypes.c_void_p) for x in (u, measured.copy(), state)))
    assert_close(run_stream(path, u[length:], state), model.predict(u, measured[:length])[length:], 1e-9)
