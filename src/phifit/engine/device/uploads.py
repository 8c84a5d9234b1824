"""The cache of arrays on the device. Each is uploaded once, and freed with the last dataset that used it.

The cache key is the identity of the mapping of arrays, which subsets share and each fit or prediction recreates. The
user's array cannot be the key, because it may be modified in place between uses.
"""

import threading
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.device.compilation import jit
from phifit.engine.device.runtime import DeviceArray
from phifit.graph.node import Array

_MAX_PADDED_BYTES = 1 << 25  # up to this size, padding is faster than compiling `gather` for a new length


class _Upload:
    def __init__(self, source: Mapping[str, Array]) -> None:
        self.source = source  # the reference prevents reuse of its id
        self.arrays: dict[str, DeviceArray] = {}


_uploads_by_source: WeakValueDictionary[int, _Upload] = WeakValueDictionary()
_uploads_by_dataset: WeakKeyDictionary[InMemoryDataset, _Upload] = WeakKeyDictionary()
_lock = threading.Lock()


def upload_arrays(rows: InMemoryDataset, names: Iterable[str]) -> dict[str, DeviceArray]:
    """Return the arrays `names` of `rows` on the device. They are complete: `rows.index` is not applied."""
    with _lock:
        upload = _uploads_by_dataset[rows] = _uploads_by_source.setdefault(id(rows.arrays), _Upload(rows.arrays))
        for name in names:
            if name not in upload.arrays:
                upload.arrays[name] = _upload_array(rows.arrays[name])
        return {name: upload.arrays[name] for name in names}


def invalidate_upload(rows: InMemoryDataset) -> None:
    """Discard the device copies of the arrays of `rows`, after an in-place modification."""
    with _lock:
        if upload := _uploads_by_source.get(id(rows.arrays)):
            upload.arrays.clear()


def _upload_array(array: Array) -> DeviceArray:
    if array.nbytes <= _MAX_PADDED_BYTES:
        padded = np.zeros((round_up_to_power_of_two(len(array)), *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        array = padded
    return jax.device_put(array)


def round_up_to_power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


def split_with_padding(indices: Array, group_size: int) -> Array:
    """Split the last axis of `indices` into rows of `group_size`, padded with copies of the last index."""
    padding = [(0, 0)] * (indices.ndim - 1) + [(0, -indices.shape[-1] % group_size)]
    return np.pad(indices.astype(np.int32), padding, "edge").reshape(-1, group_size)


@jit
def gather(arrays: Mapping[str, DeviceArray], indices: DeviceArray) -> dict[str, DeviceArray]:
    """Return the rows of `arrays` at `indices`. No other compiled function depends on the length of `arrays`."""
    return {name: array.at[indices].get(mode="promise_in_bounds") for name, array in arrays.items()}
