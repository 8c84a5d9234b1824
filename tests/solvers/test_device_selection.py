"""Which fits with `device="cuda"` run on the GPU."""

import numpy as np
import pytest

import phifit as pf
from phifit.engine.device import runtime
from phifit.solvers.device_selection import CPU_NOTE
from phifit.solvers.selection import SOLVERS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch):
    """Replace the GPU by a stub that passes the availability check but cannot run kernels."""
    monkeypatch.setattr(runtime, "get_gpu", object)


class FitStarted(Exception):
    pass


@pytest.mark.parametrize(
    ("features", "solver", "shape", "expects_gpu"),
    [
        (pf.MLP([64, 64]), "adam", (20_000, 8), False),
        (pf.MLP([512, 512]), "adam", (20_000, 8), True),
        (pf.GRU(64) >> pf.Last(), "adam", (10_000, 50, 1), False),
        (pf.Conv2D(16, 3) >> pf.ReLU() >> pf.Conv2D(32, 3) >> pf.GlobalPool(), "adam", (2000, 16, 16, 1), True),
        (pf.MLP([30], "tanh"), "lm", (2000, 8), False),
        (pf.MLP([40, 39], "tanh"), "lm", (20_000, 8), True),
        (pf.MLP([40, 39], "tanh"), "lbfgs", (2000, 8), False),
        (pf.MLP([40, 39], "tanh"), "lbfgs", (200_000, 8), True),
    ],
)
def test_step_cost_selects_device(features, solver, shape, expects_gpu, monkeypatch, rng):
    def abort_fit(problem, theta, penalty, options, loop):
        raise FitStarted(loop.report)

    monkeypatch.setitem(SOLVERS, solver, abort_fit)
    model = pf.Regressor(features, solver=solver, l2=0.1, device="cuda")
    with pytest.raises(FitStarted) as raised:
        model.fit(rng.normal(size=shape), rng.normal(size=shape[0]))
    (report,) = raised.value.args
    assert (report.executor == "cuda") is expects_gpu
    assert (CPU_NOTE in report.notes) is not expects_gpu


@pytest.mark.parametrize("solver", ["linear", "lm", "adam"])
def test_small_fit_equals_cpu_fit_and_reports_device(solver, rng):
    X = rng.normal(size=(100, 2))
    cpu_model, cuda_model = (
        pf.Regressor(pf.MLP([4]), solver=solver, max_iter=5, device=device).fit(X, np.sin(X[:, 0]))
        for device in ("cpu", "cuda")
    )
    assert np.array_equal(cuda_model.predict(X), cpu_model.predict(X))
    assert CPU_NOTE in cuda_model.report_.notes
    assert CPU_NOTE not in cpu_model.report_.notes
