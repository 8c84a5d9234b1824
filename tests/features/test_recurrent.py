import numpy as np
import pytest
from scipy.special import expit

import phifit as pf
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.threads import ThreadPool
from phifit.graph.derivatives import vjp
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import constant, input_data, parameter
from phifit.graph.scan import scan
from phifit.solvers.adam import clip_gradient
from phifit.solvers.likelihoods import SquaredLoss
from phifit.solvers.problem import Problem
from tests.support import assert_close, check_jacobian, run_graph


def step_rnn(x, h, c, w, b):
    return np.tanh(np.c_[x, h] @ w + b), c


def step_gru(x, h, c, w, b, w_x, b_x, w_h, b_h):
    reset, update = np.hsplit(expit(np.c_[x, h] @ w + b), 2)
    return update * h + (1 - update) * np.tanh(x @ w_x + b_x + reset * (h @ w_h + b_h)), c


def step_lstm(x, h, c, w, b):
    input_gate, forget_gate, candidate, output_gate = np.hsplit(np.c_[x, h] @ w + b, 4)
    c = expit(forget_gate + 1) * c + expit(input_gate) * np.tanh(candidate)
    return expit(output_gate) * np.tanh(c), c


@pytest.mark.parametrize(
    ("layer", "step", "shapes"),
    [
        (pf.RNN(3), step_rnn, [(5, 3), (3,)]),
        (pf.GRU(3), step_gru, [(5, 6), (6,), (2, 3), (3,), (3, 3), (3,)]),
        (pf.LSTM(3), step_lstm, [(5, 12), (12,)]),
    ],
    ids=["RNN", "GRU", "LSTM"],
)
def test_cells_match_reference_equations(layer, step, shapes, rng):
    X = 3 * rng.normal(size=(4, 6, 2)) + 1
    f = layer.build(X)
    h, c = np.zeros((2, 4, 3))
    blocks = np.split(f.theta, np.cumsum([np.prod(shape) for shape in shapes]))
    for x, actual in zip(X.swapaxes(0, 1), f(X).swapaxes(0, 1), strict=True):
        h, c = step(x, h, c, *map(np.reshape, blocks, shapes, strict=False))
        assert_close(actual, h)
    check_jacobian(f, X)


def test_any_function_can_be_a_cell(rng):
    X = rng.normal(size=(3, 5, 1))
    leak = pf.Function(lambda x, rate: rate * x, rate=0.5)
    cell = pf.Concat(pf.Spline(3), pf.Polynomial(2), leak) >> pf.Dense(2) >> pf.Dropout(0.2) >> pf.Tanh()
    f = pf.Recurrent(cell, 2).build(X)
    state = np.zeros((3, 2))
    for t in range(5):
        state = f.sub_functions[0](np.c_[X[:, t], state])
    assert_close(f(X)[:, -1], state)
    check_jacobian(f, X)


@pytest.mark.parametrize(
    "f",
    [
        pf.LSTM(2) >> pf.Last(),
        pf.Conv1D(2, 4, stride=2) >> pf.MaxPool(2) >> pf.GlobalPool(),
        pf.Conv1D(2, 2, padding="valid") >> pf.GRU(2) >> pf.AveragePool(2) >> pf.Conv1D(1, 3),
    ],
    ids=repr,
)
def test_ragged_batch_matches_individual_sequences(f, rng):
    X = [rng.normal(size=(length, 2)) for length in (5, 13, 8, 6)]
    f = f.build(X)
    for actual, sequence in zip(f(X), X, strict=True):
        assert_close(actual, f(sequence[None])[0])


@pytest.mark.parametrize(("truncate", "expected"), [(None, 7), (3, 1), (4, 3), (7, 7)])
def test_truncation_stops_gradient_between_windows(truncate, expected, executor):
    gain = parameter("theta", (1,))
    sums = scan(lambda state, x, g: state + g * x, constant([0.0]), input_data("X", (7, 1)), [gain], truncate=truncate)
    (actual,) = run_graph(
        vjp(sums, constant(np.eye(7)[:, -1:]), [gain]), executor, {"X": np.ones((1, 7, 1))}, {"theta": np.ones(1)}
    )
    assert_close(actual, [expected])


@pytest.mark.parametrize(("x", "expected"), [([0.3, 0.4], [0.3, 0.4]), ([30, 40], [0.6, 0.8]), ([np.inf, 1], [0, 0])])
def test_mean_gradient_is_clipped(x, expected, executor):
    weights = parameter("theta", (2,))
    rows = InMemoryDataset({"X": np.array([x] * 5, float)})
    infinity = np.full(2, np.inf)
    bounds = -infinity, infinity, infinity > 0
    problem = Problem(
        weights - input_data("X", (2,)),
        constant(0.0),
        SquaredLoss(),
        [weights],
        *bounds,
        rows,
        executor,
        "float64",
        ThreadPool(),
        max_gradient_norm=1.0,
    )
    (actual,) = run_graph(
        [concatenate_flat([clip_gradient(problem.build_gradient_graph(), problem)])],
        executor,
        rows,
        {"theta": np.zeros(2)},
    )
    assert_close(-actual / 5, expected)
