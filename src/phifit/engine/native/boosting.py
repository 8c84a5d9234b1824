"""The driver of the gradient boosting kernels."""

from collections.abc import Iterator, Sequence

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.native.abi import MAX_BINS
from phifit.engine.native.cache import get_kernel_address
from phifit.engine.native.plan import ExecutionPlan
from phifit.engine.native.tape import encode_instructions, get_address
from phifit.engine.native.workspace import Workspace, get_kernel_function
from phifit.graph.node import Array, Node

# These trade Python overhead against the delay of early stopping and of Ctrl-C.
_ENTRIES_PER_CALL = 5e7
_MAX_TREES_PER_CALL = 25


class TreeBooster:
    """Grows symmetric trees. A split tests `bin <= threshold`, or `bin == threshold` if `bin_counts` is negative.

    `graphs` compute each row's gradient and Hessian diagonal with respect to its outputs `rows["f"]`, and two loss
    sums. The trees are fitted to the first `train_count` rows, with the weights `rows["training_weight"]`.
    Each tree increases in the columns whose entry of `directions` is 1, and decreases in those with -1.
    """

    def __init__(
        self,
        graphs: Sequence[Node],
        rows: InMemoryDataset,
        bins: Array,
        bin_counts: Array,
        directions: Array,
        train_count: int,
        tree_count: int,
        depth: int,
    ) -> None:
        self._rows = rows
        self._bins = bins
        self._bin_counts = bin_counts
        self._directions = directions
        self._train_count = train_count
        self._workspace = Workspace(ExecutionPlan(graphs, "float64", len(rows)))
        self.splits = np.zeros((tree_count, depth, 2), np.int64)
        self.losses = np.zeros((tree_count, 2))
        self.leaves = np.zeros((tree_count, 1 << depth, graphs[0].size))

    def run(self, settings: Sequence[float], seed: int) -> Iterator[int]:
        """Grow the trees, and yield their current count often enough for the caller to stop promptly."""
        tree_count, depth, _ = self.splits.shape
        _, leaf_count, output_count = self.leaves.shape
        column_count, row_count = self._bins.shape
        train_count = self._train_count
        workspace = self._workspace
        buffers = list[Array]()

        def retain_buffer(array: Array) -> int:
            buffers.append(array)
            return get_address(array)

        gradient, hessian = (retain_buffer(np.empty((row_count, output_count))) for _ in range(2))
        workspace.bind_inputs(self._rows)
        workspace.bind_output(0, buffers[0])
        workspace.bind_output(1, buffers[1])
        workspace.run(0, row_count)
        sample = retain_buffer(np.empty(train_count + 2, np.int64))
        gradient_pairs = retain_buffer(np.empty(2 * train_count + 2, np.float32))
        leaf_indices = retain_buffer(np.empty(row_count, np.uint8))
        scratch = retain_buffer(np.empty((MAX_BINS + output_count) * leaf_count))
        hyperparameters = retain_buffer(np.array(settings, np.float32))
        rng_state = retain_buffer(np.array([seed]))
        tree_index = retain_buffer(np.array([0]))
        predictions, weights, bins, bin_counts = map(
            get_address, (self._rows["f"], self._rows["training_weight"], self._bins, self._bin_counts)
        )
        directions = get_address(self._directions)
        # Splits are selected on a random projection of several outputs, which has no direction.
        split_directions = retain_buffer(self._directions * (output_count == 1))
        splits = get_address(self.splits)
        leaves = get_address(self.leaves)
        sample_rows, grow_tree, fit_leaves = (
            get_kernel_address(f"trees.{name}", "float32") for name in ("sample_rows", "grow_tree", "fit_leaves")
        )
        instructions = [
            (sample_rows, sample, gradient_pairs, gradient, weights, train_count, output_count, hyperparameters,
             rng_state),
            (grow_tree, splits, leaf_indices, bins, row_count, column_count, bin_counts, sample, gradient_pairs, depth,
             scratch, hyperparameters, rng_state, tree_index, split_directions),
            (fit_leaves, leaves, predictions, leaf_indices, gradient, hessian, row_count, train_count, output_count,
             leaf_count * output_count, scratch, hyperparameters, tree_index, splits, directions, depth),
        ]  # fmt: skip
        arguments = (
            tree_index,
            retain_buffer(encode_instructions(instructions)),
            workspace.entry,
            get_address(workspace.results[2]),
            get_address(self.losses),
        )
        trees_per_call = int(np.clip(_ENTRIES_PER_CALL // (self._bins.size * depth), 1, _MAX_TREES_PER_CALL))
        for first in range(0, tree_count, trees_per_call):
            last = min(tree_count, first + trees_per_call)
            get_kernel_function(7, "trees.run_boosting")(first, last, *arguments)
            yield last
