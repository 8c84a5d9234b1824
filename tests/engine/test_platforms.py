"""Behavior of the libraries under the engine on other platforms and under other settings, simulated here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from threadpoolctl import ThreadpoolController

import phifit
from phifit.engine import threads
from phifit.engine.cache_directory import open_cache_directory
from phifit.engine.native import cache
from tests.support import run_python

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and modes")

POWER_WITH_REBOUND_LIBM = """
import ctypes, numba, numpy as np
from llvmlite import binding as llvm
from phifit.graph.elementwise import power
from phifit.graph.node import input_data
from tests.support import run_graph

numba.core.registry.cpu_target.target_context  # Numba binds the C library's names now
other_pow = ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)(lambda base, exponent: -1.0)
llvm.add_symbol("pow", ctypes.cast(other_pow, ctypes.c_void_p).value)
x = input_data("x", ())
(result,) = run_graph([power(x, x)], "native", {"x": np.array([2.0, 3.0])})
print(result.tolist(), numba.config.DISABLE_JIT, numba.config.OPT)
"""


def test_cold_cache_ignores_numba_debug_settings_and_rebound_libm(tmp_path):
    settings = {"NUMBA_DISABLE_JIT": "1", "NUMBA_OPT": "0", "NUMBA_BOUNDSCHECK": "1"}
    output = run_python(POWER_WITH_REBOUND_LIBM, NUMBA_CACHE_DIR=str(tmp_path), **settings).stdout
    assert output.strip() == "[4.0, 27.0] 1 _OptLevel(0)"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache, with a compiler whose output is the number of its calls."""
    outputs = (str(count).encode() for count in range(1, 10))
    monkeypatch.setattr(cache, "_compile_kernel", lambda name, variant: next(outputs))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return open_cache_directory("kernels", cache._compute_cache_key())


@requires_posix
def test_cache_directory_is_private(cache_directory):
    assert [cache._get_object_code("kernel", ()) for _ in range(2)] == [b"1", b"1"]
    assert cache_directory.stat().st_mode & 0o777 == 0o700


@requires_posix
@pytest.mark.parametrize("defect", ["mode", "owner"])
def test_cache_that_another_user_can_write_is_not_used(cache_directory, monkeypatch, caplog, defect):
    cache._get_object_code("kernel", ())
    if defect == "mode":
        cache_directory.chmod(0o777)
    else:
        monkeypatch.setattr(Path, "lstat", lambda path: Mock(st_mode=0o40700, st_uid=os.geteuid() + 1))
    assert cache._get_object_code("kernel", ()) == b"2"
    assert (cache_directory / "kernel").read_bytes().endswith(b"1")
    assert f"cannot cache compiled code in {cache_directory}" in caplog.text


def test_cache_key_covers_the_version(monkeypatch):
    current = cache._compute_cache_key.__wrapped__()
    monkeypatch.setattr(cache, "__version__", "99.0")
    assert cache._compute_cache_key.__wrapped__() != current


def test_cache_key_from_a_zip_covers_the_source(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", Path(phifit.__file__).parents[1], "phifit")
    code = "from phifit.engine.native import cache; print(cache.__file__); print(cache._compute_cache_key())"
    module, key = run_python(code, PYTHONPATH=archive).stdout.splitlines()
    assert module.startswith(archive)
    assert key == str(cache._compute_cache_key.__wrapped__())


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("OMP_NUM_THREADS", "1", 1),
        ("OMP_NUM_THREADS", "3,2", 3),
        ("OMP_NUM_THREADS", "0", 8),
        ("OMP_NUM_THREADS", "", 8),
        ("VECLIB_MAXIMUM_THREADS", "2", 2),
    ],
)
def test_environment_limits_threads_when_blas_is_invisible(monkeypatch, name, value, expected):
    no_libraries = ThreadpoolController().select(user_api="none")
    monkeypatch.setattr(threads, "_find_blas_libraries", lambda is_process_wide: no_libraries)
    monkeypatch.setattr(threads, "_get_cpu_quota", lambda: 8)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv(name, value)
    with threads.open_thread_pool() as thread_pool:
        assert thread_pool.size == expected


# The part of each library that threadpoolctl calls, by file name and the function that reads the limit.
BLAS_MOCKS = {
    ("libmkl_rt.so", "MKL_Get_Max_Threads"): """
        static int global = 4; static __thread int local;
        int MKL_Get_Max_Threads(void) { return local ? local : global; }
        void MKL_Set_Num_Threads(int count) { global = count; }
        void MKL_Set_Num_Threads_Local(int count) { local = count; }
        int MKL_Set_Threading_Layer(int layer) { return 0; }
    """,
    ("libflexiblas.so", "flexiblas_get_num_threads"): """
        static int global = 4;
        int flexiblas_get_num_threads(void) { return global; }
        void flexiblas_set_num_threads(int count) { global = count; }
    """,
}
OVERLAPPING_THREAD_POOLS = """
import ctypes, os
from concurrent.futures import ThreadPoolExecutor
from phifit.engine.threads import open_thread_pool

get_limit = ctypes.CDLL(os.environ["LIBRARY"])[os.environ["FUNCTION"]]
with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
    pools = [(first, open_thread_pool()), (second, open_thread_pool())]
    for thread, pool in pools:
        thread.submit(pool.__enter__).result()
    limits = [thread.submit(get_limit).result() for thread, _ in pools]
    for thread, pool in pools:
        thread.submit(pool.__exit__, None, None, None).result()
    print(limits, [thread.submit(get_limit).result() for thread, _ in pools], get_limit())
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a shared library")
@pytest.mark.parametrize(("library", "function"), BLAS_MOCKS)
def test_overlapping_fits_restore_the_blas_limit(tmp_path, library, function):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / library]
    subprocess.run(command, input=BLAS_MOCKS[library, function], text=True, check=True)
    output = run_python(OVERLAPPING_THREAD_POOLS, LIBRARY=str(tmp_path / library), FUNCTION=function).stdout
    assert output.strip() == "[1, 1] [4, 4] 4"
