"""Whether a fit with `device="cuda"` is large enough to be faster on the GPU.

The rule depends only on shapes, so the same fit always runs on the same device.
"""

from phifit.graph.node import Node
from phifit.graph.scan import SCAN
from phifit.graph.traversal import sort_topologically
from phifit.solvers import adam
from phifit.solvers.problem import Problem

# The GPU's fixed costs, as the multiply-adds that the CPU does in that time. They are set by timings of an H100 and
# 16 cores. Lower values move smaller fits to the GPU, which would suit a host with fewer cores.
_OPERATION_OVERHEAD = 1e6  # the kernel launches for one operation of the graph and for its derivative
_ROUND_TRIP_OVERHEAD = 5e8  # sending the parameters and fetching the sums, in each pass over the rows
_PASSES_PER_MATRIX = 4  # in one step of LM

CPU_NOTE = "The fit ran on the CPU, which is faster than a GPU for steps this small."


def is_faster_on_gpu(problem: Problem, solver: str, batch_size: int | None) -> bool:
    """Return whether the cost of one step of `solver` exceeds the GPU's overhead."""
    overhead = _OPERATION_OVERHEAD * _count_operations(problem.prediction)
    if solver == "adam":
        row_count = len(problem.rows)
        return problem.pass_cost * adam.choose_batch_size(row_count, batch_size) / row_count > overhead
    if solver == "lbfgs":
        return problem.pass_cost > overhead + _ROUND_TRIP_OVERHEAD
    return problem.matrix_cost > _PASSES_PER_MATRIX * (overhead + _ROUND_TRIP_OVERHEAD)


def _count_operations(output: Node) -> int:
    """Return the number of sequential per-row operations. A recurrence repeats its body at each time step."""
    return sum(
        node.shape[0] * _count_operations(node.attrs["body"].output) if node.op is SCAN else 1
        for node in sort_topologically([output])
        if node.is_per_row
    )
