import numpy as np
import pytest
from scipy.signal import correlate

import phifit as pf
from phifit.graph.derivatives import vjp
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import input_data
from tests.support import assert_close, check_jacobian, run_graph

LAYERS = [
    (pf.Conv1D(3, 4), (11, 2)),
    (pf.Conv1D(9, 3, stride=2, padding="valid", dilation=2), (12, 1)),
    (pf.Conv1D(2, 3, padding="causal", dilation=3), (7, 2)),
    (pf.Conv2D(5, 3, stride=2), (6, 7, 2)),
    (pf.Conv2D(2, (1, 3), stride=(2, 1), padding="valid", dilation=(1, 2)), (5, 7, 3)),
]


@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_convolution_matches_scipy(layer, shape, rng):
    X = rng.normal(size=(3, *shape)) + 2
    f = layer.build(X)
    channels = f(X).shape[-1]
    weight = f.theta[:-channels].reshape(*layer.kernel, shape[-1], channels)
    bias = f.theta[-channels:]
    spans = (np.array(layer.kernel) - 1) * layer.dilation
    dilated = np.zeros((*spans + 1, *weight.shape[-2:]))
    dilated[tuple(np.s_[::d] for d in layer.dilation)] = weight
    pads = {
        "same": np.c_[spans // 2, spans - spans // 2],
        "valid": np.c_[spans, spans] * 0,
        "causal": np.c_[spans, 0 * spans],
    }
    padded = np.pad(X, [(0, 0), *pads[layer.padding], (0, 0)])
    full = np.concatenate([correlate(padded, dilated[None, ..., c], "valid") for c in range(channels)], axis=-1)
    assert_close(f(X), full[(np.s_[:], *(np.s_[::s] for s in layer.stride))] + bias)
    check_jacobian(f, X)


def test_pooling_matches_numpy(rng):
    X = rng.normal(size=(3, 5, 7, 2))
    blocks = X[:, :4, :6].reshape(3, 2, 2, 2, 3, 2)
    assert_close(pf.MaxPool((2, 3))(X), blocks.max(axis=(2, 4)))
    assert_close(pf.AveragePool((2, 3))(X), blocks.mean(axis=(2, 4)))
    assert_close(pf.MaxPool(3)(X[:, 0]), X[:, 0, :6].reshape(3, 2, 3, 2).max(axis=2))
    assert_close(pf.GlobalPool()(X), X.mean(axis=(1, 2)))
    assert_close(pf.Flatten()(X), X.reshape(3, -1))


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (
            pf.Conv2D(9, 3) >> pf.Tanh() >> pf.MaxPool(2) >> pf.Conv2D(5, 2) >> pf.AveragePool(2) >> pf.Flatten(),
            (8, 9, 1),
        ),
        (pf.Linear(3) >> pf.Conv1D(20, 3, dilation=2) >> pf.Residual(pf.Conv1D(20, 2)) >> pf.GlobalPool(), (7, 2)),
        (pf.Conv1D(4, 2) >> pf.GRU(3) >> pf.LSTM(5) >> pf.Last(), (6, 2)),
    ],
    ids=["images", "sequences", "cells"],
)
def test_vjp_matches_jacobian(f, shape, executor, dtype, rng):
    X = rng.normal(size=(77, *shape))
    f = f.build(X)
    context, output = f._build_for_input(X)
    cotangent = rng.normal(size=(len(X), output.width))
    gradient = concatenate_flat(vjp(output.raw, input_data("cotangent", output.raw.shape), context.table.nodes))
    (actual,) = run_graph([gradient], executor, {"X": X, "cotangent": cotangent}, {"theta": f.theta}, dtype)
    assert_close(actual, np.einsum("nk,nkp->p", cotangent, f.jacobian(X)), 1e-10 if dtype == "float64" else 1e-4)


def test_pooling_jacobian_matches_finite_differences(rng):
    X = rng.normal(size=(2, 8, 8, 1))
    check_jacobian((pf.Conv2D(2, 2) >> pf.MaxPool(2) >> pf.AveragePool(2) >> pf.GlobalPool()).build(X), X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_predictions_are_invariant_to_shift_and_scale(rng):
    X = rng.normal(size=(30, 8, 2))
    y = X[:, 0, 0] * X[:, 1, 1]
    rescaled = X * [1e3, 1e-2] + [1e6, -5]
    model = pf.Regressor(pf.Conv1D(3, 3) >> pf.Tanh() >> pf.GRU(3) >> pf.Last(), solver="lm", l2=1.0, max_iter=4)
    assert_close(model.fit(X, y).predict(X), model.fit(rescaled, y).predict(rescaled), 1e-6)
    assert_close(model.features_(rescaled) @ model.coef_ + model.intercept_, model.predict(rescaled), 1e-6)


@pytest.mark.parametrize(
    ("create_layer", "shape", "message"),
    [
        (lambda: pf.Conv1D(2, 3), (9,), r"Conv1D\(2, 3\) needs .*\(steps, channels\).*shape \(9,\).*None"),
        (lambda: pf.Conv2D(2, 3), (9, 1), r"Conv2D\(2, 3\) needs .*\(height, width, channels\).*\(9, 1\)"),
        (lambda: pf.Conv1D(2, 5, padding="valid"), (4, 1), r"Conv1D.*\(5,\).*\(4, 1\)"),
        (lambda: pf.MaxPool(4), (3, 8, 1), r"MaxPool\(4\).*\(4, 4\).*\(3, 8, 1\)"),
        (lambda: pf.Conv1D(2, 3).build(np.ones((2, 9, 1))), (9, 2), r"Conv1D.*\(9, 1\).*\(9, 2\)"),
        (lambda: pf.Conv2D(2, 3, padding="causal"), (), "one of"),
        (lambda: pf.Conv2D(2, (3, 3, 3)), (), "each of the 2 axes"),
        (lambda: pf.GRU(2), (9,), r"GRU\(2\) needs .*\(9,\)"),
        (lambda: pf.Recurrent(pf.Dense(3), 2), (9, 1), r"Recurrent.*\(3,\).*\(2,\)"),
        (lambda: pf.Recurrent(pf.Function(lambda x: np.cumsum(x[:, 0])), 1), (9, 1), "must be traceable"),
    ],
)
def test_shape_error_names_layer_and_both_shapes(create_layer, shape, message):
    with pytest.raises(ValueError, match=message):
        create_layer().build(np.arange(2 * np.prod(shape)).reshape(2, *shape))
