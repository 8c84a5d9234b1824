"""The deduplicated constant arrays of an export."""

from collections.abc import Iterator

from phifit.graph.node import Array


class ConstantPool:
    """Assigns the next of `unused_names` to each distinct array. `arrays` maps the assigned names to the arrays."""

    def __init__(self, unused_names: Iterator[str]) -> None:
        self.arrays: dict[str, Array] = {}
        self._unused_names = unused_names
        self._names_by_content: dict[tuple[object, ...], str] = {}

    def add_array(self, array: Array) -> str:
        """Return the name of `array`, and add it to the pool unless an identical array is present."""
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._names_by_content:
            self._names_by_content[key] = name = next(self._unused_names)
            self.arrays[name] = array
        return self._names_by_content[key]
