"""The order in which minibatch steps visit the rows."""

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.native.tape import get_address
from phifit.engine.native.workspace import get_kernel_function
from phifit.graph.node import Array


class EpochOrder:
    """`order` has shape `(epoch_count, rows)` and holds the row indices of each epoch."""

    def __init__(self, rows: InMemoryDataset, epoch_count: int) -> None:
        self.order = np.tile(
            np.arange(len(rows), dtype=np.int64) if rows.index is None else rows.index, (epoch_count, 1)
        )

    def shuffle(self, epoch_count: int, seed: int) -> Array:
        """Shuffle the first `epoch_count` epochs in place, and return them."""
        get_kernel_function(4, "minibatch.shuffle_epochs")(
            get_address(self.order), epoch_count, self.order.shape[1], seed
        )
        return self.order[:epoch_count]
