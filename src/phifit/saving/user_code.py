"""Replacement of user-defined feature functions by objects that a model file can store."""

from itertools import takewhile
from typing import Any

from phifit.features.base import FeatureFunction
from phifit.features.formula import Function
from phifit.saving.recorded import RecordedLayer, Recording, recorded
from phifit.saving.states import STATES_BY_CLASS


class UserCodeReplacer:
    """Pairs each function with its fitted copy, which must be visited first.

    The function that the user passed to an estimator was never traced, so it takes the traces of that copy.
    """

    def __init__(self) -> None:
        self._first_by_repr: dict[str, FeatureFunction] = {}
        self._fitted_by_id: dict[int, FeatureFunction] = {}

    def replace_code(self, function: FeatureFunction) -> FeatureFunction:
        """Return `function` if it is built in, and otherwise its built-in base or its traced graphs."""
        if id(function) not in self._fitted_by_id:
            first = self._first_by_repr.setdefault(repr(function), function)
            pairs = zip(function.walk_functions(), first.walk_functions(), strict=False)
            self._fitted_by_id |= {id(part): fitted_part for (_, part), (_, fitted_part) in pairs}
        if type(function) in (Function, RecordedLayer) and isinstance(vars(function)["fn"], Recording):
            return function
        if not isinstance(function, Function):
            if type(function) in STATES_BY_CLASS:
                return function
            if base := _find_equivalent_base(type(function)):
                replacement = object.__new__(base)
                vars(replacement).update(vars(function), constructor_call=repr(function))
                return replacement
        return recorded(function, function if function.code_traces else self._fitted_by_id.get(id(function), function))


def _find_equivalent_base(cls: type[FeatureFunction]) -> type[FeatureFunction] | None:
    """Return the built-in base of a user's subclass that overrides nothing but special methods such as `__init__`."""
    user_classes = list(takewhile(lambda ancestor: ancestor not in STATES_BY_CLASS, cls.__mro__))
    base: Any = next(iter(cls.__mro__[len(user_classes) :]), None)
    names = (name for user_class in user_classes for name in vars(user_class) if not name.startswith("__"))
    return None if any(hasattr(base, name) for name in names) else base
