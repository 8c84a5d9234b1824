"""Fits on worker processes of a cluster on loopback."""

import os
import signal
import warnings
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import phifit as pf
from phifit.solvers.loop import SolverLoop
from tests.data.chunked.test_dask_shuffles import check_shuffled

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
WORKER_MEMORY_LIMIT = 700_000_000


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, memory_limit=WORKER_MEMORY_LIMIT, **options) as client:
        yield client


def test_fits_on_cluster(cluster, table, monkeypatch, rng, tmp_path):
    """This is one test, so that only one cluster starts however tests are distributed over processes."""
    with dask.config.set(scheduler=cluster):
        check_matches_in_memory_fit(*table)
        check_shuffled("merge", rng)
        check_shuffled("sort", rng)
        check_retries_annotation(tmp_path)
        check_large_target_in_memory()
        check_data_larger_than_worker_memory(cluster)
        check_recovery_from_killed_worker(cluster, monkeypatch)


def check_matches_in_memory_fit(X, y):
    frame = dd.from_pandas(X.assign(y=y), 5)
    for model in (pf.Regressor("additive"), pf.Regressor(pf.MLP([3]), solver="lbfgs", max_iter=3)):
        expected = clone(model).fit(X, y).predict_interval(X)
        for actual, expected_bound in zip(
            model.fit(frame[[*X]], frame.y).predict_interval(frame[[*X]]), expected, strict=True
        ):
            assert_allclose(actual.compute(), expected_bound, 0, 1e-6)


def check_retries_annotation(directory):
    def read_after_one_failure(block):
        if not (marker := directory / str(block[0])).exists():
            marker.touch()
            raise OSError("transient failure")
        return block

    with dask.annotate(retries=1):
        x = da.arange(100.0, chunks=50).map_blocks(read_after_one_failure, meta=np.zeros(0))
    assert pf.Regressor(pf.Identity(), l2=0).fit(x, 2 * np.arange(100.0)).coef_ == pytest.approx(2)


def check_large_target_in_memory():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        model = pf.Regressor(pf.Identity(), l2=0).fit(da.arange(1.5e6, chunks=500_000), 2 * np.arange(1.5e6))
    assert model.coef_ == pytest.approx(2)


def check_data_larger_than_worker_memory(cluster):
    """benchmarks/scale.py uses four times as much data, which takes longer."""
    workers = set(cluster.nthreads())
    row = np.linspace(-1, 1, 100)
    X = da.arange(2.1 * WORKER_MEMORY_LIMIT // row.nbytes, chunks=25_000)[:, None] % 101 + row
    model = pf.Regressor(pf.Columns(0), l2=0).fit(X, 3 * X[:, 0] + 1)
    assert model.predict(7 + row[None]) == pytest.approx(19)
    assert set(cluster.nthreads()) == workers


def check_recovery_from_killed_worker(cluster, monkeypatch):
    X = da.random.default_rng(0).normal(size=(40_000, 3), chunks=(4000, 3))
    fit = partial(pf.Regressor(pf.MLP([4]), solver="lm", max_iter=4).fit, X, da.sin(X).sum(axis=1).compute())
    expected_theta = fit().features_.theta
    worker_pid, *_ = cluster.run(os.getpid).values()
    step = SolverLoop.record_iteration

    def step_and_kill(loop, *args):
        step(loop, *args)
        if loop.report.n_iter == 2:
            os.kill(worker_pid, signal.SIGKILL)

    monkeypatch.setattr(SolverLoop, "record_iteration", step_and_kill)
    assert_array_equal(fit().features_.theta, expected_theta)
    assert worker_pid not in cluster.run(os.getpid).values()
