"""The NumPy and native executors on edge-case shapes and memory layouts."""

import numpy as np
import pytest

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import choose_executor, compile_program
from phifit.engine.threads import ThreadPool
from phifit.graph import elementwise as e
from phifit.graph.callback import python_callback
from phifit.graph.derivatives import vjp
from phifit.graph.node import constant, input_data, parameter
from phifit.graph.products import gram, matmul, sum_over_rows
from tests.support import assert_close, run_graph

TOLERANCE = {"float64": 1e-12, "float32": 5e-5}


def build_layer(input_count, width):
    """Return a dense tanh layer's output, the gradient of half its squared norm, and its Gram matrix."""
    w = parameter("theta", (input_count, width))
    b = parameter("theta", (width,), input_count * width)
    y = e.tanh(matmul(input_data("x", (input_count,)), w) + b)
    return [y, *vjp(y, y, [w, b]), gram(y)]


def check_layer(result, X, theta, dtype):
    X = np.asarray(X, float)
    weights = theta.reshape(X.shape[1] + 1, -1)
    y = np.tanh(X @ weights[:-1] + weights[-1])
    gradient = y * (1 - y * y)
    expected = [y, X.T @ gradient, gradient.sum(axis=0), np.tril(y.T @ y)]
    for value, expected_value in zip([*result[:3], np.tril(result[3])], expected, strict=True):
        assert_close(value, expected_value, TOLERANCE[dtype])


def draw_theta(input_count, width, rng):
    return rng.normal(size=(input_count + 1) * width) / np.sqrt(input_count)


@pytest.mark.parametrize("input_count", [1, 7, 33])
@pytest.mark.parametrize("width", [1, 2, 3, 7, 16, 33, 100])
def test_layer_is_correct_for_odd_widths(input_count, width, executor, dtype, rng):
    X = rng.normal(size=(150, input_count))
    theta = draw_theta(input_count, width, rng)
    check_layer(
        run_graph(build_layer(input_count, width), executor, {"x": X}, {"theta": theta}, dtype), X, theta, dtype
    )


@pytest.mark.parametrize(("input_count", "width"), [(257, 49), (530, 5), (3, 275), (300, 531)])
def test_layer_is_correct_across_cache_blocks(input_count, width, dtype, rng):
    X = rng.normal(size=(150, input_count))
    theta = draw_theta(input_count, width, rng)
    check_layer(
        run_graph(build_layer(input_count, width), "native", {"x": X}, {"theta": theta}, dtype), X, theta, dtype
    )


@pytest.mark.parametrize("planned_rows", [1, 100, 10_000])
def test_program_handles_row_counts_near_tile_boundaries(planned_rows, executor, dtype, rng):
    program = compile_program(build_layer(5, 9), executor, dtype, planned_rows)
    theta = draw_theta(5, 9, rng)
    for row_count in [2**power + step for power in range(10, 0, -1) for step in (1, 0, -1)]:
        X = rng.normal(size=(row_count, 5))
        check_layer(program({"theta": theta}, InMemoryDataset({"x": X}), ThreadPool()), X, theta, dtype)


def copy_unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


def copy_to_record_field(X):
    records = np.zeros(len(X), [("x", float, X.shape[1]), ("flag", np.int32)])
    records["x"] = X
    return records["x"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1],
    "broadcast": lambda X: np.broadcast_to(X[0], X.shape),
    "single": lambda X: X.astype(np.float32),
    "single fortran": lambda X: np.asfortranarray(X, np.float32),
    "unaligned": copy_unaligned,
    "records": copy_to_record_field,
}


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("input_count", [1, 19])
def test_layer_is_correct_for_any_memory_layout(input_count, layout, is_indexed, executor, dtype, rng):
    X = LAYOUTS[layout](rng.normal(size=(301, input_count)))
    theta = draw_theta(input_count, 4, rng)
    rows = (
        InMemoryDataset({"x": X}).select_rows(rng.integers(301, size=450)) if is_indexed else InMemoryDataset({"x": X})
    )
    check_layer(
        run_graph(build_layer(input_count, 4), executor, rows, {"theta": theta}, dtype), rows["x"], theta, dtype
    )


def test_multidimensional_rows_are_read_in_fortran_order(executor, rng):
    X = np.asfortranarray(rng.normal(size=(20, 3, 4)))
    assert_close(
        run_graph([input_data("x", (3, 4), np.arange(4.0), 2.0)], executor, {"x": X})[0], (X - np.arange(4)) / 2
    )


@pytest.mark.parametrize("thread_count", [1, 2])
def test_results_are_bitwise_reproducible(thread_count, executor, dtype, rng):
    X = rng.normal(size=(40_001, 12))
    theta = draw_theta(12, 33, rng)
    first, second = (
        run_graph(build_layer(12, 33), executor, {"x": X}, {"theta": theta}, dtype, thread_count) for _ in range(2)
    )
    check_layer(first, X, theta, dtype)
    assert all(np.array_equal(a, b) for a, b in zip(first[:3], second[:3], strict=True))


def test_centering_precedes_cast_to_float32(executor):
    x = 1.7e9 + np.linspace(0, 2, 15)
    assert_close(
        run_graph([input_data("x", (), 1.7e9, 2.0)], executor, {"x": x}, dtype="float32")[0], (x - 1.7e9) / 2, 1e-6
    )


def test_tile_padding_is_excluded_from_row_sums(executor, dtype):
    """Zeros in the padding, or stale rows of an earlier call, would make the sums infinite."""
    y = e.log(input_data("x", (3,)))
    program = compile_program([sum_over_rows(y), gram(y)], executor, dtype, 64)
    program({}, InMemoryDataset({"x": np.zeros((64, 3))}), ThreadPool())
    sums, products = program({}, InMemoryDataset({"x": np.full((5, 3), np.e)}), ThreadPool())
    assert_close(sums, np.full(3, 5), 1e-6)
    assert_close(np.tril(products), 5 * np.tri(3), 1e-6)


def test_next_call_does_not_overwrite_results(executor):
    x = input_data("x", (1,))
    program = compile_program([x, sum_over_rows(x)], executor, "float64", 2)
    first, _ = (program({}, InMemoryDataset({"x": np.full((2, 1), value)}), ThreadPool()) for value in (1.0, 9.0))
    assert [part.tolist() for part in first] == [[[1], [1]], [2]]


def test_executor_is_selected_by_cost_unless_code_is_untraced():
    graph = build_layer(4, 4)[:1]
    assert [choose_executor(graph, rows) for rows in (5, 100_000)] == ["numpy", "native"]
    assert choose_executor([python_callback(np.sort, graph, (4,), "it sorts") * constant(2.0)], 100_000) == "numpy"
