"""A mixin whose `repr` is the constructor call that created the object."""

from typing import Any, Self

import numpy as np

_MAX_REPR_ARRAY_SIZE = 32


class ReprMixin:
    constructor_call: tuple[tuple[Any, ...], dict[str, Any]] | str  # a model file stores only the text

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.constructor_call = args, kwargs
        return instance

    def __repr__(self) -> str:
        if isinstance(self.constructor_call, str):
            return self.constructor_call
        args, kwargs = self.constructor_call
        arguments = [
            *map(_format_argument, args),
            *(f"{name}={_format_argument(value)}" for name, value in kwargs.items()),
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


def _format_argument(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.tolist()) if value.size <= _MAX_REPR_ARRAY_SIZE else f"<array {value.shape}>"
    return str(getattr(value, "__name__", None) or repr(value))
