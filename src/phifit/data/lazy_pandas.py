"""pandas, imported at its first use: that takes 0.3 s, and a fit of arrays does not need it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["pd"]


class _LazyPandas:
    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(import_module("pandas"), name)
        return value


if TYPE_CHECKING:
    import pandas as pd
else:
    pd = _LazyPandas()
