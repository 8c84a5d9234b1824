"""The kernel cache, and kernels for other CPUs. Each case needs a separate process."""

import platform

import pytest
from llvmlite import binding as llvm

from tests.support import run_python

NOTICE = "compiling kernels"
SQUARE_ROOT = """
import numpy as np
from phifit.graph.elementwise import sqrt
from phifit.graph.node import input_data
from tests.support import run_graph

assert run_graph([sqrt(input_data("x", ()))], "native", {"x": np.array([4.0, 9.0])})[0].tolist() == [2, 3]
"""


def test_kernels_are_recompiled_only_when_cache_is_corrupt(tmp_path):
    def count_notices():
        return run_python(SQUARE_ROOT, NUMBA_CACHE_DIR=str(tmp_path)).stderr.count(NOTICE)

    assert count_notices() == 1
    emptied, truncated, corrupted, *_ = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    emptied.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-100])
    corrupted.write_bytes(corrupted.read_bytes()[:-100] + b"\xff" * 100)
    assert [count_notices(), count_notices()] == [1, 0]


def test_unwritable_cache_logs_warning(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert (
        "cannot cache compiled code" in run_python(SQUARE_ROOT, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache")).stderr
    )


def test_small_fit_imports_no_compiler(tmp_path):
    code = """
import sys, phifit as pf
pf.Regressor(pf.Polynomial(2)).fit(range(20), range(20)).predict([1])
print(sorted({"numba", "llvmlite"} & sys.modules.keys()))
"""
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == "[]"


OTHER_CPU = """
import numpy as np, phifit as pf
from phifit.engine.native.machine import get_target_cpu
from phifit.graph import elementwise as e
from phifit.graph.derivatives import vjp
from phifit.graph.node import input_data, parameter
from phifit.graph.products import matmul
from tests.support import run_graph

rng = np.random.default_rng(0)
w = parameter("w", (7, 33))
hidden = matmul(input_data("x", (7,)), w)
y = e.tanh(hidden) + e.sin(hidden) + e.log(1 + e.exp(hidden))
parameters = {"w": rng.normal(size=7 * 33)}
arrays = {"x": rng.normal(size=(203, 7))}
for dtype, tolerance in [("float64", 1e-12), ("float32", 1e-5)]:
    outputs = [y, *vjp(y, y, [w])]
    result, expected = (run_graph(outputs, name, arrays, parameters, dtype) for name in ("native", "numpy"))
    for a, b in zip(result, expected):
        assert np.abs(a - b).max() < tolerance * np.abs(b).max()
print(get_target_cpu().vector_bytes)
"""


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="names x86 processors")
@pytest.mark.parametrize(("name", "features", "width"), [("haswell", "+avx,+avx2,+fma", 32), ("generic", "", 16)])
def test_kernels_for_older_cpus_match_numpy(name, features, width):
    if features and not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor cannot run AVX2")
    assert int(run_python(OTHER_CPU, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features).stdout) == width


def test_kernel_that_needs_numba_runtime_is_rejected(monkeypatch):
    from phifit.engine.native.kernels import compiler, control

    def kernel(out: compiler.Int64Pointer, step: int):
        for i in range(0, 8, step):  # a step of zero raises
            out[i] = 0

    monkeypatch.setattr(control, "stepping", lambda: kernel, raising=False)
    with pytest.raises(RuntimeError, match="needs Numba's runtime"):
        compiler.compile_kernel("control.stepping", ())
