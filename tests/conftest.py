import math

import numpy as np
import pytest

from phifit.engine import program
from phifit.engine.device import runtime
from phifit.solvers import device_selection


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["numpy", "native"])
def executor(request, monkeypatch):
    """Return each executor's name, and force the public API to select it for any problem size."""
    monkeypatch.setattr(program, "_MAX_NUMPY_COST", math.inf if request.param == "numpy" else -1)
    return request.param


@pytest.fixture
def cuda(monkeypatch):
    """Return the GPU executor's name, and make small fits use it. Without a GPU, JAX's CPU backend replaces it."""
    monkeypatch.setattr(device_selection, "_OPERATION_OVERHEAD", 0)
    monkeypatch.setattr(device_selection, "_ROUND_TRIP_OVERHEAD", 0)
    try:
        runtime.get_gpu()
    except RuntimeError:
        import jax

        jax.config.update("jax_disable_most_optimizations", True)  # compilation dominates these tests' time
        jax.config.update("jax_enable_compilation_cache", False)  # keeps CPU code out of the user's cache
        monkeypatch.setattr(runtime, "get_gpu", lambda: jax.devices("cpu")[0])
    return "cuda"


@pytest.fixture
def compilations():
    """Yield a list that gains an entry for each function that JAX compiles."""
    from jax import monitoring

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    events = []
    monitoring.register_event_duration_secs_listener(record_event)
    yield events
    monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    return request.param
