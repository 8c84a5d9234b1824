"""Copies of dataclass instances, for the code that every fit runs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def replace_fields[Record: DataclassInstance](record: Record, /, **changes: Any) -> Record:
    """Return `dataclasses.replace(record, **changes)` several times faster, by not calling `__init__`.

    The class must have no `__post_init__` and no field with `init=False`. Cached properties are not copied.
    """
    names = record.__dataclass_fields__
    state = vars(record)
    copied = object.__new__(type(record))
    vars(copied).update(
        state if len(state) == len(names) else {name: getattr(record, name) for name in names}, **changes
    )
    if len(vars(copied)) != len(names):
        raise TypeError(f"{type(record).__name__} has no fields {sorted(changes.keys() - names)}.")
    return copied
