"""A fork while another thread holds a lock that the child needs."""

import os

import pytest

from tests.support import run_python

FORK_DURING_PAUSE = """
import os, signal, sys, threading, time, numpy as np
from phifit.graph.elementwise import sqrt
from phifit.graph.node import input_data
from tests.support import run_graph

paused = threading.Event()
parent = os.getpid()

def pause_once():
    if os.getpid() == parent and not paused.is_set():
        paused.set()
        time.sleep(0.2)

def run_kernel():
    return run_graph([sqrt(input_data("x", ()))], "native", {"x": np.array([4.0])})[0][0]

if os.environ["LOCK"] == "llvmlite":
    from llvmlite.binding import ffi
    ffi.register_lock_callback(pause_once, lambda: None)
else:
    sys.addaudithook(lambda event, args: event == "import" and args[0] == "llvmlite" and pause_once())

threading.Thread(target=run_kernel).start()
assert paused.wait(60)
if not os.fork():
    signal.alarm(60)
    os._exit(int(run_kernel()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("lock", ["llvmlite", "import"])
def test_child_runs_kernels_after_a_fork_during_loading(lock):
    assert run_python(FORK_DURING_PAUSE, LOCK=lock).stdout.strip() == "2"
