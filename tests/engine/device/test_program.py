"""Tiling, uploads and compilation in the GPU executor. tests/graph/ checks each primitive."""

import gc
import weakref

import jax
import numpy as np
import pytest

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.device import program, runtime, uploads
from phifit.engine.program import compile_program
from phifit.engine.threads import ThreadPool
from phifit.graph import elementwise as e
from phifit.graph.layout import concatenate_flat, take
from phifit.graph.node import constant, input_data
from phifit.graph.products import gram, outer, sum_over_rows
from phifit.graph.scan import scan
from tests.engine.test_program import LAYOUTS, build_layer, check_layer, draw_theta
from tests.support import assert_close, run_graph


def test_one_compilation_serves_any_row_count(cuda, dtype, compilations, rng):
    layer_program = compile_program(build_layer(5, 9), cuda, dtype, 64)
    theta = draw_theta(5, 9, rng)
    for row_count in [129, 192, 193, 256]:
        X = rng.normal(size=(row_count, 5))
        rows = InMemoryDataset({"x": X})
        for part in (rows, rows.select_rows(np.array([3])), rows.select_rows(rng.integers(row_count, size=300))):
            check_layer(layer_program({"theta": theta}, part, ThreadPool()), part["x"], theta, dtype)
        if row_count == 129:
            compilations.clear()
    assert not compilations


def test_changed_constants_do_not_trigger_recompilation(cuda, compilations, rng):
    X = rng.normal(size=(6, 7, 1))

    def check_scan_and_count_compilations(factor, shift, index):
        x = input_data("x", (7, 1), shift, 2.0)
        graph = scan(lambda state, item: state * factor + item, constant([0.0]), take(x, np.array(index)[:, None]))
        (result,) = run_graph([graph], cuda, {"x": X})
        first, second = ((X[:, index, 0] - shift) / 2).T
        assert_close(result[..., 0], np.c_[first, first * factor + second])
        return len(compilations)

    first_count = check_scan_and_count_compilations(0.5, 3.0, [4, 1])
    assert (
        check_scan_and_count_compilations(0.25, -1.0, [4, 1])
        == first_count
        < check_scan_and_count_compilations(0.25, -1.0, [1, 4])
    )


def test_layer_is_correct_for_any_memory_layout(cuda, monkeypatch, rng):
    monkeypatch.setattr(uploads, "_MAX_PADDED_BYTES", 0)
    theta = draw_theta(3, 4, rng)
    for layout in LAYOUTS.values():
        X = layout(rng.normal(size=(30, 3)))
        check_layer(run_graph(build_layer(3, 4), cuda, {"x": X}, {"theta": theta}), X, theta, "float64")


def test_centering_precedes_cast_to_float32(cuda):
    x = 1.7e9 + np.linspace(0, 2, 15)
    assert_close(
        run_graph([input_data("x", (), 1.7e9, 2.0)], cuda, {"x": x}, dtype="float32")[0], (x - 1.7e9) / 2, 1e-6
    )


def test_float32_products_use_full_precision(cuda, rng):
    """TF32, which JAX would use on a GPU, is a thousand times coarser."""
    with runtime.use_device():
        assert "HIGHEST" in jax.jit(lambda x: x @ x).lower(np.eye(2, dtype=np.float32)).as_text()
    X = rng.normal(size=(256, 256))
    theta = draw_theta(256, 64, rng)
    result, expected = (
        run_graph(build_layer(256, 64), executor, {"x": X}, {"theta": theta}, "float32")
        for executor in (cuda, "native")
    )
    for value, expected_value in zip(result[:3], expected, strict=False):
        assert_close(value, expected_value, 1e-5)


@pytest.mark.parametrize("factor", [1.0, 0.5])
def test_blocked_gram_matrix_matches_numpy(factor, cuda, monkeypatch, rng):
    """Two outer products, and other columns before, between and after them. A factor hides that structure."""
    monkeypatch.setattr("phifit.engine.device.gram._BLOCK_SIZE", 256)
    a, b, c = (input_data(name, (width,)) for name, width in zip("abc", (16, 17, 270), strict=True))
    graph = gram(concatenate_flat([a, outer(a, b), c, b, outer(b, e.sin(b)), a]), factor)
    rows = InMemoryDataset({name: rng.normal(size=(1100, x.size)) for name, x in zip("abc", (a, b, c), strict=True)})
    result, expected = (np.tril(run_graph([graph], executor, rows)[0]) for executor in (cuda, "numpy"))
    assert_close(result, expected)


def test_unselected_rows_are_excluded_from_row_sums(cuda):
    y = e.log(input_data("x", (3,)))
    X = np.r_[np.zeros((1, 3)), np.full((5, 3), np.e)]
    sums, products = run_graph(
        [sum_over_rows(y), gram(y)], cuda, InMemoryDataset({"x": X}).select_rows(np.arange(1, 6))
    )
    assert_close(sums, np.full(3, 5))
    assert_close(np.tril(products), 5 * np.tri(3))


def test_tile_size_respects_memory_limit(cuda, monkeypatch, rng):
    lengths = set()
    X = rng.normal(size=(1000, 5))
    theta = draw_theta(5, 9, rng)
    monkeypatch.setattr(program, "_MAX_TILE_BYTES", 1 << 16)
    monkeypatch.setattr(program, "gather", lambda x, indices: lengths.add(len(indices)) or uploads.gather(x, indices))
    check_layer(run_graph(build_layer(5, 9), cuda, {"x": X}, {"theta": theta}), X, theta, "float64")
    assert max(lengths) * 8 * (5 + 9 + 9) <= 1 << 16


def test_rows_are_uploaded_once_and_freed_with_their_last_user(cuda, monkeypatch):
    references = []
    upload = uploads._upload_array

    def record_upload(array):
        references.append(weakref.ref(result := upload(array)))
        return result

    monkeypatch.setattr(uploads, "_upload_array", record_upload)
    x = input_data("x", (2,))
    X = np.ones((8, 2))
    rows = InMemoryDataset({"x": X, "unread": X})
    sums = compile_program([sum_over_rows(x)], cuda, "float64", 8)
    assert sums({}, rows, ThreadPool())[0].tolist() == [8, 8]
    assert run_graph([x], cuda, rows.select_rows(np.arange(5)))[0].sum() == 10
    assert len(references) == 1

    X *= 2  # as a user may between two fits
    assert sums({}, InMemoryDataset({"x": X}), ThreadPool())[0].tolist() == [16, 16]
    del rows
    gc.collect()
    assert [array() for array in references] == [None, None]


def test_user_jax_settings_are_ignored_and_preserved(cuda):
    x = input_data("x", (2,))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (result,) = run_graph([x * np.array([1e-12, 2]) + 1], cuda, {"x": np.ones((3, 2), np.float32)})
    assert result.tolist() == [[1 + 1e-12, 3]] * 3
    assert jax.numpy.zeros(1).dtype == np.float32
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.parametrize("error_type", [jax.errors.JaxRuntimeError, ValueError])
def test_gpu_out_of_memory_raises_memory_error(error_type, cuda, monkeypatch):
    def raise_out_of_memory(array):
        raise error_type("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB.")

    monkeypatch.setattr(uploads, "_upload_array", raise_out_of_memory)
    with pytest.raises(MemoryError, match="GPU has too little free memory"):
        run_graph([input_data("x", ())], cuda, {"x": np.ones(3)})


def test_other_value_errors_are_not_memory_errors(cuda):
    with pytest.raises(ValueError, match="shape mismatch"), runtime.use_device():
        raise ValueError("shape mismatch")
