"""Every NumPy function that can be traced, against NumPy itself."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from phifit.graph.node import input_data, parameter
from phifit.graph.numpy_rules import trace
from phifit.graph.tracer import FUNCTIONS, TRACED_ROW_COUNT, UFUNCS
from tests.support import RowInvariantOperand, assert_close, check_graph, run_graph

BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
POSITIVE = (np.sqrt, np.log, np.log2, np.log10, np.power, np.float_power, np.arccosh, special.logit)
# The rest of `scipy.special` is in test_special_functions.py.
ELEMENTWISE_UFUNCS = [
    *sorted((f for f in UFUNCS if f is not np.matmul and vars(np).get(f.__name__) is f), key=lambda f: f.__name__),
    *(special.erf, special.erfc, special.expit, special.logit, special.ndtr),
]


def check_trace(function, operands, executor):
    check_graph(lambda *nodes: trace(function, *nodes), function, operands, executor)


def get_name(function):
    return function.__name__


@pytest.mark.parametrize("ufunc", ELEMENTWISE_UFUNCS, ids=get_name)
def test_ufunc(ufunc, executor, rng):
    x = rng.uniform(0.1, 0.9, (9, 3))
    x += ufunc is np.arccosh
    p = rng.uniform(0.1, 0.9, 3) * [1, -1, 1]
    if ufunc not in POSITIVE:
        x *= rng.choice([-1, 1], x.shape)

    def function(x, p):
        return x * ufunc(*((x > 0, p > 0) if ufunc in BITWISE else (x, p))[: ufunc.nin]) + p

    check_trace(function, [x, RowInvariantOperand(p)], executor)


MAGNITUDES = np.r_[
    np.arange(14.0), np.arange(1, 26, 2) / 10, 10.0 ** np.arange(-15, 16, 3), 2.0 ** np.arange(-40, 60, 11),
    np.arange(3, 16.0) ** 3, np.pi * np.arange(1, 5) / 4, np.e, 1e-14, 800, 1e200, 1e-200, np.inf,
]  # fmt: skip
EDGE_VALUES = np.r_[MAGNITUDES, -MAGNITUDES, np.nan]
EXACT_AT_INTEGERS = (np.log2, np.log10, np.exp2, np.cbrt, np.sqrt, np.remainder, np.fmod, np.floor_divide, np.cos)
EXACT_AT_ZERO = (np.remainder, np.fmod, np.floor_divide, np.floor, np.ceil, np.cbrt, np.sqrt, np.sign)


def evaluate_trace(function, x, executor):
    return run_graph([trace(function, input_data("x", x.shape[1:]))], executor, {"x": x})[0]


@pytest.mark.parametrize("ufunc", [ufunc for ufunc in ELEMENTWISE_UFUNCS if ufunc not in BITWISE], ids=get_name)
def test_ufunc_at_edge_values(ufunc, executor):
    """A user's trace is validated on the training rows only, so the rules must hold for other values too."""
    x = np.stack([grid.ravel() for grid in np.meshgrid(*[EDGE_VALUES] * ufunc.nin)], axis=1)
    with np.errstate(all="ignore"):
        expected = ufunc(*x.T).astype(float)
    actual = evaluate_trace(lambda x: ufunc(*x.T), x, executor)
    is_pole = (ufunc is np.tan) & (np.abs(expected) > 1e15)
    absolute_tolerance = 1e-21 if ufunc in (np.sin, np.cos, np.tan) else 1e-300
    np.testing.assert_allclose(actual[~is_pole], expected[~is_pole], rtol=1e-12, atol=absolute_tolerance)
    if ufunc in EXACT_AT_INTEGERS:
        is_integer = (expected == np.floor(expected)) & (np.abs(expected) < 1e15)
        np.testing.assert_array_equal(actual[is_integer], expected[is_integer])
    if ufunc in EXACT_AT_ZERO:
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.floor(np.log10(x)), 1000, 3),
        (lambda x: x // 0.1, 1, 9),
        (lambda x: np.ceil(np.hypot(x, 21)), 20, 29),
        (lambda x: special.ndtr(x) >= 0.5, 0, 1),
        (lambda x: np.arccos(np.cos(x)), 1e-14, 0),
    ],
)
def test_rounding_errors_do_not_cross_a_discontinuity(function, x, expected, executor):
    assert evaluate_trace(function, np.full((1, 1), float(x)), executor).item() == expected


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.minimum, np.equal, *BITWISE[:3]], ids=get_name)
def test_arithmetic_on_booleans_is_logical(ufunc, rng):
    check_trace(lambda x: x[:, 0] * ufunc(x[:, 0] > 0, x[:, 1] > 0), [rng.normal(size=(30, 2))], "numpy")


# x is (n, 4), and w is (4, 3).
CASES = {
    np.reshape: [lambda x, w: np.reshape(x, (-1, 2, 2)), lambda x, w: x.reshape(len(x), 2, -1) * w.reshape(6, 2)[1]],
    np.ravel: [lambda x, w: np.ravel(x[:, :1]), lambda x, w: x * w.flatten()[:4]],
    np.squeeze: [lambda x, w: np.squeeze(x[:, None, :1]), lambda x, w: x[:, None].squeeze(1)],
    np.expand_dims: [lambda x, w: np.expand_dims(x, -1) * w, lambda x, w: np.expand_dims(x, 0)[0]],
    np.transpose: [lambda x, w: np.transpose(x.T * w[:, :1]), lambda x, w: (x[..., None] * w).transpose(0, 2, 1)],
    np.moveaxis: [lambda x, w: np.moveaxis(x.T[:, None] * w[..., None], -1, 0)],
    np.swapaxes: [lambda x, w: np.swapaxes(x[..., None] * w, 1, 2)],
    np.flip: [lambda x, w: np.flip(x, axis=1)],
    np.roll: [lambda x, w: np.roll(x, 1, axis=1)],
    np.repeat: [lambda x, w: np.repeat(x, 2, axis=1), lambda x, w: x.repeat([1, 0, 2, 1], 1)],
    np.tile: [lambda x, w: np.tile(x, 2), lambda x, w: np.tile(w[0], (len(x), 1))],
    np.take: [lambda x, w: np.take(x, [3, 3, 0], axis=1)],
    np.broadcast_to: [lambda x, w: np.broadcast_to(x[:, :1], x.shape), lambda x, w: np.broadcast_to(w[0, 0], x.shape)],
    np.atleast_1d: [lambda x, w: x * np.atleast_1d(w[0, 0])],
    np.atleast_2d: [lambda x, w: np.atleast_2d(x[:, 0]).T],
    np.copy: [lambda x, w: np.copy(x) * x.copy()],
    np.diag: [lambda x, w: x[:, :3] @ np.diag(w[0]) + np.diag(np.diag(w[0], 1), 1)],
    sliding_window_view: [lambda x, w: sliding_window_view(x, 3, axis=1) @ w[0]],
    np.concatenate: [lambda x, w: np.concatenate([x, np.ones((len(x), 1)), x @ w], axis=1)],
    np.stack: [lambda x, w: np.stack([x, x * x], axis=-1), lambda x, w: np.stack([x[:, 0], x[:, 2]]).T],
    np.hstack: [lambda x, w: np.hstack([x, x @ w])],
    np.vstack: [lambda x, w: np.vstack([x[:, 0], x[:, 1] * w[0, 0]]).T],
    np.column_stack: [lambda x, w: np.column_stack([np.ones(len(x)), x[:, 0], x])],
    np.shape: [lambda x, w: x * np.shape(x)[1]],
    np.ndim: [lambda x, w: x * np.ndim(x)],
    np.where: [lambda x, w: np.where(x > 0, x, w[:, 0]), lambda x, w: np.where([True, False, True, True], x, 2)],
    np.select: [lambda x, w: np.select([x > 0.5, x > 0], [x * w[:, 0], 2.0], -x), lambda x, w: np.select([x > 0], [x])],
    np.piecewise: [
        lambda x, w: np.piecewise(x, [x > 0, x > 0.5], [np.sqrt, lambda x: x * w[0, 0], w[1, 0]]),
        lambda x, w: np.piecewise(x, [x > 0], [2.0]),
    ],
    np.clip: [
        lambda x, w: np.clip(x, -0.5, np.abs(w[:, 0])),
        lambda x, w: x.clip(min=0.1) + np.clip(x, None, 0.2) + x.clip(max=0.3),
    ],
    np.round: [lambda x, w: w[0, 0] * (np.round(x, 1) + (20 * x).round(-1) + np.round(np.floor(4 * x) / 2))],
    np.around: [lambda x, w: w[0, 0] * np.around(x)],
    np.interp: [
        lambda x, w: np.interp(x - w[0, 0], [0.3, -0.1, 1.5], w[0], period=0.7),
        lambda x, w: np.interp(x - w[0, 0], np.linspace(-2, 2, 9), np.cos(np.arange(9))),
        lambda x, w: np.interp(x[:, 0], [-1, 0, 1], w[0], left=w[1, 0], right=2),
        lambda x, w: np.interp(x, np.array([-1, 0.25, 0.75, 2]) + w[0, 0] / 9, [w[1, 1], 0, 1, w[2, 2]]),
        lambda x, w: x * np.interp(w[:, 0], [-1, 0, 0, 1], [3, 2, 1, 5]) + np.interp(x, [-1, 3], [0, 1]),
    ],
    np.real: [lambda x, w: np.real(x) + x.real],
    np.imag: [lambda x, w: np.imag(x) + x * w.imag[0, 0]],
    np.angle: [lambda x, w: np.angle(x + 1)],
    np.i0: [lambda x, w: np.i0(x)],
    np.sinc: [lambda x, w: np.sinc(x * w[:, 0]), lambda x, w: np.sinc(np.maximum(x, 0))],
    np.polyval: [lambda x, w: np.polyval(w[0], x), lambda x, w: np.polyval([2, 0, 1], x)],
    np.full_like: [lambda x, w: x * np.full_like(x, 2.5), lambda x, w: np.full_like(x, w[0, 0])],
    np.zeros_like: [lambda x, w: np.zeros_like(x) + w[:, 0], lambda x, w: x @ (np.zeros_like(w) + w)],
    np.ones_like: [lambda x, w: np.ones_like(x.T).T * w[:, 0], lambda x, w: x * (np.ones_like(x > 0) + (x > 1))],
    np.prod: [lambda x, w: np.prod(x, axis=1), lambda x, w: x * w.prod(), lambda x, w: x.prod(-1, keepdims=True)],
    np.linalg.norm: [lambda x, w: np.linalg.norm(x, axis=1, keepdims=True), lambda x, w: x * np.linalg.norm(w)],
    **{
        reduction: [lambda x, w, f=reduction: f(x, axis=1), lambda x, w, f=reduction: f(x * w.sum(), 1, keepdims=True)]
        for reduction in (np.nansum, np.nanmean, np.logaddexp.reduce)
    },
    np.cumsum: [lambda x, w: np.cumsum(x, axis=1), lambda x, w: x @ w.cumsum(0), lambda x, w: x * np.cumsum(w)[:4]],
    np.diff: [lambda x, w: np.diff(x), lambda x, w: x[:, 1:] @ np.diff(w, axis=0)],
    np.pad: [
        lambda x, w, mode=mode: np.pad(x, ((0, 0), (2, 1)), mode=mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ],
    np.dot: [lambda x, w: np.dot(x, w), lambda x, w: x.dot(w[:, 0]), lambda x, w: np.dot(w[0, 0], x)],
    np.outer: [lambda x, w: np.outer(x[:, 0], w[0]), lambda x, w: x @ np.outer(w[:, 0], w[1])],
    np.matmul: [
        lambda x, w: x @ w,
        lambda x, w: (w.T @ x.T).T,
        lambda x, w: w[:, 0] @ x.T,
        lambda x, w: x @ (w @ w.T),
        lambda x, w: x * (w[0] @ w[1]),
        lambda x, w: x.reshape(-1, 2, 2) @ x.reshape(-1, 2, 2),
        lambda x, w: w[:3, :2] @ x.reshape(-1, 2, 2),
        lambda x, w: w[0, :2] @ x.reshape(-1, 2, 2),
        lambda x, w: (x @ w.reshape(3, 4, 1)).swapaxes(0, 1),
        lambda x, w: x @ np.arange(8.0).reshape(4, 2),
    ],
    **{
        reduction: [
            lambda x, w, f=reduction: f(x, axis=1),
            lambda x, w, f=reduction: f(x.T, 0),
            lambda x, w, f=reduction: f(x[..., None] * w, axis=(1, -1), keepdims=True),
            lambda x, w, f=reduction: x * f(w),
            lambda x, w, f=reduction: x * getattr(w, f.__name__)(-1),
        ]
        for reduction in (np.sum, np.mean, np.var, np.std, np.max, np.min)
    },
}


@pytest.mark.parametrize("function", [*FUNCTIONS, np.matmul], ids=get_name)
def test_function(function, executor, rng):
    assert function in CASES, f"The rule for {function.__name__} needs a case here."
    for case in CASES[function]:
        check_trace(case, [rng.normal(size=(9, 4)), RowInvariantOperand(rng.normal(size=(4, 3)))], executor)


@pytest.mark.parametrize("function", [*FUNCTIONS, np.matmul], ids=get_name)
def test_function_at_ties_and_non_finite_values(function, executor, rng):
    x = rng.choice([0.0, -0.0, 1.0, 1.0, -1.0, 0.5, -2.0, 3.0, np.nan, np.inf, -np.inf], (200, 4))
    w = rng.normal(size=(4, 3))
    for case in CASES[function]:
        with np.errstate(all="ignore"):
            expected = case(x, w)
        graph = trace(case, input_data("x", (4,)), parameter("w", w.shape))
        assert_close(run_graph([graph], executor, {"x": x}, {"w": w.ravel()})[0], expected, 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w,
        lambda x, w: (w @ x.T).T,
        lambda x, w: x * w[0],
        lambda x, w: x[:, ::-1] * w.T[1],
        lambda x, w: x[:, None] * x[:, :, None] * w,
        lambda x, w: np.stack(list(x.T), axis=1),
        lambda x, w: x * np.arange(TRACED_ROW_COUNT),
    ],
)
def test_axis_as_long_as_traced_row_count_is_not_row_axis(function, rng):
    check_trace(
        function,
        [
            rng.normal(size=(9, TRACED_ROW_COUNT)),
            RowInvariantOperand(rng.normal(size=(TRACED_ROW_COUNT, TRACED_ROW_COUNT))),
        ],
        "numpy",
    )


@pytest.mark.parametrize(
    "key",
    [np.s_[:, 1], np.s_[..., -1], np.s_[:, ::2], np.s_[:, [2, 0]], np.s_[:, None], np.s_[:, [True, False, True]]],
    ids=str,
)
def test_indexing(key, executor, rng):
    check_trace(lambda x: x[key], [rng.normal(size=(9, 3, 2))], executor)


def test_parameter_broadcasts_over_rows(executor, rng):
    operands = [rng.normal(size=(9, 1)), RowInvariantOperand(rng.normal(size=2))]
    check_trace(lambda x, p: np.exp(p[0] * np.ones(len(x))) + p[1] * x[:, 0], operands, executor)


def test_padding_is_zero_with_negative_constants(rng):
    x = rng.normal(size=(9, 2))
    graph = trace(lambda x: np.pad(np.hstack([x, -np.ones((len(x), 1))]), ((0, 0), (1, 0))), input_data("x", (2,)))
    assert_close(run_graph([graph], "numpy", {"x": x})[0], np.c_[np.zeros(9), x, -np.ones(9)])
