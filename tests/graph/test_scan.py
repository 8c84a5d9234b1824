import numpy as np
import pytest

from phifit.graph import elementwise as e
from phifit.graph.derivatives import jvp, vjp
from phifit.graph.layout import concatenate_flat, reshape, split, take
from phifit.graph.node import constant, input_data, parameter
from phifit.graph.products import matmul
from phifit.graph.scan import scan
from phifit.graph.traversal import sort_topologically
from tests.support import RowInvariantOperand, assert_close, check_graph, run_graph


def scan_reference(step, start, items, *operands, reverse=False):
    """Return the result of `scan`, computed by a Python loop."""
    state = np.broadcast_to(start, (len(items), start.shape[-1]))
    results = {}
    for t in sorted(range(items.shape[1]), reverse=reverse):
        results[t] = step(state, items[:, t], *operands)
        state = results[t][:, : start.shape[-1]]
    return np.stack([results[t] for t in sorted(results)], axis=1)


def tanh_cell(state, item, w, u, b):
    return e.tanh(matmul(state, w) + matmul(item, u) + b)


def numpy_tanh_cell(state, item, w, u, b):
    return np.tanh(state @ w + item @ u + b)


def make_weights(rng, width=3, channels=2):
    return [
        RowInvariantOperand(0.5 * rng.normal(size=shape)) for shape in [(width, width), (channels, width), (width,)]
    ]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("rows", "steps", "width"), [(7, 5, 3), (1, 1, 1), (300, 2, 5)])
def test_tanh_cell(rows, steps, width, reverse, executor, dtype, rng):
    check_graph(
        lambda start, items, *p: scan(tanh_cell, start, items, p, reverse=reverse),
        lambda *arrays: scan_reference(numpy_tanh_cell, *arrays, reverse=reverse),
        [RowInvariantOperand(rng.normal(size=width)), rng.normal(size=(rows, steps, 2)), *make_weights(rng, width)],
        executor,
        dtype,
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_length_mask_equals_truncating_each_sequence(reverse, executor, rng):
    lengths = np.array([6, 1, 3, 4, 2])
    last = 0 if reverse else 5

    def masked_step(state, item, *p):
        x, step_mask = split(item, [(2,), (1,)])
        return e.where(e.greater(step_mask, 0.5), tanh_cell(state, x, *p), state)

    def build(start, items, *p):
        return take(scan(masked_step, start, items, p, reverse=reverse), 3 * last + np.arange(3))

    def truncated_reference(start, items, *p):
        runs = [
            scan_reference(numpy_tanh_cell, start[[i]], items[[i], :n, :2], *p, reverse=reverse)
            for i, n in enumerate(lengths)
        ]
        return np.stack([states[0, 0 if reverse else -1] for states in runs])

    items = np.dstack([rng.normal(size=(5, 6, 2)), np.arange(6) < lengths[:, None]])
    check_graph(build, truncated_reference, [rng.normal(size=(5, 3)), items, *make_weights(rng)], executor)


def test_long_sequence(executor, rng):
    items = rng.normal(size=(3, 1000, 2))

    def build(x, *p):
        return scan(tanh_cell, constant(np.zeros(3)), constant(items[0]) * x, p)

    def reference(x, *p):
        return scan_reference(numpy_tanh_cell, np.zeros(3), items[0] * x[:, None], *p)

    check_graph(build, reference, [items[:, 0], *make_weights(rng)], executor)


def test_derivatives_are_never_unrolled():
    def count_nodes(steps):
        p = [parameter("p", shape) for shape in [(3, 3), (2, 3), (3,)]]
        states = scan(tanh_cell, constant(np.zeros(3)), input_data("x", (steps, 2)), p)
        return len(sort_topologically([*vjp(states, states, p), jvp(states, dict(zip(p, p, strict=True)))]))

    assert count_nodes(5000) == count_nodes(5)


STEPS = {
    "output wider than state": (
        lambda s, x, r, p: concatenate_flat([e.sin(s + x), s * r, p]),
        lambda s, x, r, p: np.hstack([np.sin(s + x), s * r, np.tile(p, (len(s), 1))]),
    ),
    "ignores its state": (lambda s, x, r, p: x * p, lambda s, x, r, p: x * p),
    "ignores its item": (lambda s, x, r, p: s * r + 0.5, lambda s, x, r, p: s * r + 0.5),
    "returns its state": (lambda s, x, r, p: s, lambda s, x, r, p: s),
    "returns its item": (lambda s, x, r, p: x, lambda s, x, r, p: x),
    "returns a parameter": (lambda s, x, r, p: p, lambda s, x, r, p: np.tile(p, (len(s), 1))),
    "swaps its state": (lambda s, x, r, p: take(s, np.array([1, 0])), lambda s, x, r, p: s[:, ::-1]),
    "computes on parameters": (
        lambda s, x, r, p: e.expit(p) * s + e.exp(-p * p) * x + e.cos(r),
        lambda s, x, r, p: s / (1 + np.exp(-p)) + np.exp(-p * p) * x + np.cos(r),
    ),
    "nested scan": (
        lambda s, x, r, p: scan(
            lambda a, b, c: e.sin(a * c + b), take(s, np.array([1])), reshape(x * r, (2, 1)), [take(p, np.array([0]))]
        ),
        lambda s, x, r, p: scan_reference(lambda a, b, c: np.sin(a * c + b), s[:, 1:], (x * r)[..., None], p[:1])[
            ..., 0
        ],
    ),
}


@pytest.mark.parametrize("case", STEPS)
def test_step_function_edge_cases(case, executor, rng):
    step, numpy_step = STEPS[case]
    check_graph(
        lambda start, items, *operands: scan(step, start, items, operands),
        lambda *arrays: scan_reference(numpy_step, *arrays),
        [*(rng.normal(size=shape) for shape in [(6, 2), (6, 4, 2), (6, 2)]), RowInvariantOperand(rng.normal(size=2))],
        executor,
    )


@pytest.mark.parametrize("case", ["tanh cell", "output wider than state", "nested scan"])
def test_scan_and_scan_reduce_on_gpu_match_native(case, cuda, rng):
    step, shapes = (tanh_cell, [(2, 2), (2, 2), (2,)]) if case == "tanh cell" else (STEPS[case][0], [(2,), (2,)])
    p = [parameter(str(i), shape) for i, shape in enumerate([(2,), *shapes])]
    states = scan(step, p[0], input_data("x", (4, 2)) * p[-1], p[1:], reverse=case == "tanh cell", truncate=3)
    outputs = [states, jvp(states, {x: x for x in p}), *vjp(states, states, p), *vjp(states, states, p, summed=False)]
    inputs = {"x": rng.normal(size=(7, 4, 2))}, {str(i): rng.normal(size=x.size) for i, x in enumerate(p)}
    for actual, expected in zip(run_graph(outputs, cuda, *inputs), run_graph(outputs, "native", *inputs), strict=True):
        assert_close(actual, expected)


def test_two_layers_that_share_weights(executor, rng):
    check_graph(
        lambda start, items, *p: scan(tanh_cell, start, scan(tanh_cell, start, items, p), p, reverse=True),
        lambda start, items, *p: scan_reference(
            numpy_tanh_cell, start, scan_reference(numpy_tanh_cell, start, items, *p), *p, reverse=True
        ),
        [RowInvariantOperand(rng.normal(size=3)), rng.normal(size=(5, 4, 3)), *make_weights(rng, 3, 3)],
        executor,
    )


def test_multithreaded_scan_matches_numpy(rng):
    arrays = [w.value for w in make_weights(rng, 8)]
    items = rng.normal(size=(3000, 20, 2))
    p = [parameter(str(i), w.shape) for i, w in enumerate(arrays)]
    states = scan(tanh_cell, constant(np.zeros(8)), input_data("x", (20, 2)), p)
    inputs = {"x": items}, {str(i): w.ravel() for i, w in enumerate(arrays)}
    outputs = [states, *vjp(states, states, p)]
    for actual, expected in zip(
        run_graph(outputs, "native", *inputs, threads=2), run_graph(outputs, "numpy", *inputs), strict=True
    ):
        assert_close(actual, expected)


def test_step_that_captures_parameter_raises():
    captured = parameter("p", (2,))
    with pytest.raises(ValueError, match="not among its operands"):
        scan(lambda state, item: state * captured, constant(np.zeros(2)), input_data("x", (3, 2)))
