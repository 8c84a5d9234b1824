"""The interface of compiled graphs, and the selection of an executor."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from phifit.engine.cost import estimate_graph_cost, estimate_row_cost
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.device import runtime
from phifit.engine.forking import defer_fork
from phifit.engine.numpy_program import NumpyProgram
from phifit.engine.threads import ThreadPool, open_thread_pool
from phifit.graph.callback import get_untraced_reason
from phifit.graph.node import Array, Node
from phifit.graph.traversal import sort_topologically

Executor = Literal["native", "numpy", "cuda"]
_DEVICES = ("cpu", "cuda")

# Below this cost per pass, NumPy finishes before a kernel could be loaded or compiled.
_MAX_NUMPY_COST = 40_000
_MAX_SINGLE_THREAD_ROW_COUNT = 100  # so few rows take less time than limiting the threads of BLAS


class Program(Protocol):
    def __call__(self, parameters: Mapping[str, Array], rows: InMemoryDataset, thread_pool: ThreadPool) -> list[Array]:
        """Return the outputs: per-row outputs concatenated, and the others summed over chunks of rows.

        An output without a row axis must therefore be linear in the sums over rows, as a loss, a gradient and JᵀJ are.
        It may be read-only.
        """


def is_gpu_requested(device: object) -> bool:
    """Return whether `device` is "cuda". Raise if `device` is invalid, or is "cuda" and no GPU is available."""
    if not isinstance(device, str) or device not in _DEVICES:
        raise ValueError(f"device must be one of {list(_DEVICES)}, got {device!r}.")
    return device == "cuda" and runtime.get_gpu() is not None


def require_traced(reason: str | None) -> None:
    """Raise ValueError if there is a `reason` why the graph could not be traced."""
    if reason:
        raise ValueError(f"device='cuda' cannot run this model: {reason}. Set device='cpu'.")


def choose_executor(outputs: Sequence[Node], row_count: int, passes: float = 1.0) -> Executor:
    """Select the executor by total cost. `passes` is the number of passes relative to a typical iterative fit."""
    row_cost = estimate_graph_cost(outputs[0]) if len(outputs) == 1 else estimate_row_cost(sort_topologically(outputs))
    if row_cost * row_count * passes < _MAX_NUMPY_COST or get_untraced_reason(outputs):
        return "numpy"
    # Each tile of a native program would repeat the work that a host call shares among its rows.
    return "numpy" if any(node.op.is_host_call for node in sort_topologically(outputs)) else "native"


def compile_program(outputs: Sequence[Node], executor: Executor, dtype: str, row_count: int) -> Program:
    """Compile `outputs` for `executor`, optimized for about `row_count` rows per call."""
    if executor == "numpy":
        return NumpyProgram(outputs, dtype)
    if executor == "cuda":
        from phifit.engine.device.program import DeviceProgram  # JAX is an optional dependency

        return DeviceProgram(outputs, dtype, row_count)
    with defer_fork():
        from phifit.engine.native.program import NativeProgram  # a small job never loads LLVM

    return NativeProgram(outputs, dtype, row_count)


def run_once(outputs: Sequence[Node], parameters: Mapping[str, Array], rows: InMemoryDataset) -> list[Array]:
    """Compile `outputs`, evaluate them once in float64, and return their values."""
    program = compile_program(outputs, choose_executor(outputs, len(rows), 1e-3), "float64", len(rows))
    if isinstance(program, NumpyProgram) and len(rows) <= _MAX_SINGLE_THREAD_ROW_COUNT:
        return program(parameters, rows)
    with open_thread_pool() as thread_pool:
        return program(parameters, rows, thread_pool)
