"""Values and gradients match those of PyTorch with the same weights."""

import numpy as np
import pytest

import phifit as pf
from tests.support import assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional


def build_convolution_case(rank):
    conv, max_pool, average_pool = (getattr(F, f"{name}{rank}d") for name in ("conv", "max_pool", "avg_pool"))

    def apply_network(x, w1, b1, w2, b2):
        w1, w2 = (w.permute(-1, -2, *range(rank)) for w in (w1, w2))
        x = max_pool(conv(x.movedim(-1, 1), w1, b1, padding="same", dilation=2), 2)
        return average_pool(conv(x, w2, b2, stride=2), 2).movedim(1, -1)

    layer = [pf.Conv1D, pf.Conv2D][rank - 1]
    f = layer(3, 3, dilation=2) >> pf.MaxPool(2) >> layer(4, 2, stride=2, padding="valid") >> pf.AveragePool(2)
    return f, (*[17] * rank, 2), apply_network, [(*[3] * rank, 2, 3), (3,), (*[2] * rank, 3, 4), (4,)]


def apply_cell(module_type, x, w_x, w_h, b_x, b_h):
    weights = {"weight_ih_l0": w_x.T, "weight_hh_l0": w_h.T, "bias_ih_l0": b_x, "bias_hh_l0": b_h}
    return torch.func.functional_call(module_type(2, 3, batch_first=True).double(), weights, (x,))[0]


def apply_rnn(x, w, b):
    return apply_cell(torch.nn.RNN, x, w[:2], w[2:], b, 0 * b)


def apply_gru(x, w, b, w_x, b_x, w_h, b_h):
    matrices = torch.hstack([w[:2], w_x]), torch.hstack([w[2:], w_h])
    return apply_cell(torch.nn.GRU, x, *matrices, torch.cat([b, b_x]), torch.cat([0 * b, b_h]))


def apply_lstm(x, w, b):
    return apply_cell(torch.nn.LSTM, x, w[:2], w[2:], b, torch.tensor(np.repeat([0.0, 1, 0, 0], 3)))


@pytest.mark.parametrize(
    ("f", "shape", "reference", "shapes"),
    [
        build_convolution_case(1),
        build_convolution_case(2),
        (pf.RNN(3), (7, 2), apply_rnn, [(5, 3), (3,)]),
        (pf.GRU(3), (7, 2), apply_gru, [(5, 6), (6,), (2, 3), (3,), (3, 3), (3,)]),
        (pf.LSTM(3), (7, 2), apply_lstm, [(5, 12), (12,)]),
    ],
    ids=["Conv1D", "Conv2D", "RNN", "GRU", "LSTM"],
)
def test_values_and_gradients_match_torch(f, shape, reference, shapes, rng):
    X = rng.normal(size=(3, *shape))
    f = f.build(X)
    theta = torch.tensor(f.theta, requires_grad=True)
    blocks = theta.split([int(np.prod(shape)) for shape in shapes])
    expected = reference(torch.tensor(X), *map(torch.reshape, blocks, shapes, strict=False))
    cotangent = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(cotangent))
    assert_close(f(X), expected.detach().numpy())
    assert_close(np.tensordot(cotangent, f.jacobian(X), cotangent.ndim), theta.grad.numpy())
