"""The NumPy executor, for small workloads and for code that cannot be traced."""

from collections.abc import Mapping, Sequence

import numpy as np

from phifit.engine.cost import estimate_row_footprint
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.ode.primitives import SENSITIVITIES, fuse_solutions
from phifit.engine.threads import ThreadPool
from phifit.graph.callback import PYTHON_CALLBACK
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.node import Array, Node
from phifit.graph.traversal import deduplicate_nodes, sort_topologically

_VALUES_PER_CHUNK = 1 << 20  # trades the memory of intermediate values against Python overhead per chunk
_MAX_CHUNK_LENGTH = 1 << 13  # a longer column is allocated from the OS, whose page faults exceed the arithmetic
_MAX_TRIVIAL_NODE_COUNT = 40  # deduplicating a smaller graph takes longer than evaluating its duplicates


class NumpyProgram:
    """A `Program` that evaluates the graph in chunks of rows, or in one call if it has untraced nodes."""

    def __init__(self, outputs: Sequence[Node], dtype: str = "float64") -> None:
        self.outputs = outputs
        self.dtype = np.dtype(dtype)
        self.order = sort_topologically(outputs)
        ops = [node.op for node in self.order]
        self.has_untraced_nodes = PYTHON_CALLBACK in ops
        host_call_count = sum([op.is_host_call for op in ops])
        if len(ops) > _MAX_TRIVIAL_NODE_COUNT or self.has_untraced_nodes or host_call_count > 1:
            self.outputs = deduplicate_nodes(outputs)
            if SENSITIVITIES in ops:
                self.outputs = fuse_solutions(self.outputs)
            self.order = sort_topologically(self.outputs)
        self.chunk_size = max(16, _VALUES_PER_CHUNK // estimate_row_footprint(self.order))
        if not host_call_count and all(output.is_per_row for output in outputs):
            self.chunk_size = min(self.chunk_size, _MAX_CHUNK_LENGTH)

    def __call__(
        self, parameters: Mapping[str, Array], rows: InMemoryDataset, thread_pool: ThreadPool | None = None
    ) -> list[Array]:
        if self.has_untraced_nodes or len(rows) <= self.chunk_size:
            return [np.array(value) for value in self._evaluate_chunk(parameters, rows)]
        results = [
            np.zeros((len(rows), *x.shape), self.dtype) if x.is_per_row else np.zeros(x.shape) for x in self.outputs
        ]
        for chunk_index, chunk in enumerate(rows.iter_chunks(self.chunk_size)):
            for node, result, value in zip(self.outputs, results, self._evaluate_chunk(parameters, chunk), strict=True):
                if node.is_per_row:
                    result[chunk_index * self.chunk_size :][: len(chunk)] = value
                else:
                    result += value
        return results

    def _evaluate_chunk(self, parameters: Mapping[str, Array], rows: InMemoryDataset) -> list[Array]:
        values: dict[Node, Array] = {}
        order = self.order
        if self.has_untraced_nodes and rows.index is not None:
            # Untraced code may couple rows, so it also receives those that the index excludes.
            opaque = [node for node in order if node.op is PYTHON_CALLBACK]
            evaluate_nodes(
                sort_topologically(opaque),
                values,
                {**parameters, **rows.arrays},
                len(InMemoryDataset(rows.arrays)),
                self.dtype,
            )
            values = {node: values[node][rows.index] for node in opaque}
            order = sort_topologically(self.outputs, values)
        arrays = rows.arrays if rows.index is None else rows.materialize().arrays
        evaluate_nodes(order, values, {**parameters, **arrays}, len(rows), self.dtype)
        return [values[node] for node in self.outputs]


def evaluate_row_invariant(outputs: Sequence[Node], parameters: Mapping[str, Array]) -> list[Array]:
    """Return the float64 values of `outputs`, which must be row-invariant."""
    values: dict[Node, Array] = {}
    evaluate_nodes(sort_topologically(outputs), values, parameters, 0, float)
    return [values[node] for node in outputs]
