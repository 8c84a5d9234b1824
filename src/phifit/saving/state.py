"""Declarations of what a model file stores for a class, independent of the names in the source."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

USER_ATTRIBUTES = "user_attributes"


def map_keys(same_names: str = "", /, **attributes: str) -> dict[str, str]:
    """Return attribute names by stored key. The space-separated `same_names` are both key and attribute."""
    return {name: name for name in same_names.split()} | attributes


@dataclass(frozen=True)
class State:
    """The stored form of one class.

    Attributes
    ----------
    tag : str
        The name of the class in a file.
    cls : type
    keys : mapping
        The attribute for each stored key, in the order of writing.
    derived : tuple of str
        Attributes that are not stored: caches, training data, and what `after_load` computes.
    optional : tuple of str
        Keys that are omitted if the instance lacks the attribute.
    before_save : callable, optional
        Returns the object whose attributes are stored, usually a modified copy.
    after_load : callable, optional
        Validates a loaded object and sets its derived attributes.
    to_values, from_values : callable, optional
        Convert an object to its values by key, and back, if the state is not a plain mapping of attributes.
    """

    tag: str
    cls: type[Any]
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    derived: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    before_save: Callable[[Any], Any] | None = None
    after_load: Callable[[Any], None] | None = None
    to_values: Callable[[Any], dict[str, Any]] | None = None
    from_values: Callable[[dict[str, Any]], Any] | None = None

    def get_values(self, instance: Any) -> dict[str, Any]:
        """Return the values to store, by key. Undeclared attributes of a non-dataclass are user attributes."""
        if self.before_save:
            instance = self.before_save(instance)
        if self.to_values:
            return self.to_values(instance)
        values = {
            key: getattr(instance, attribute)
            for key, attribute in self.keys.items()
            if key not in self.optional or attribute in vars(instance)
        }
        if not dataclasses.is_dataclass(self.cls):
            declared = {*self.keys.values(), *self.derived}
            if undeclared := tuple(pair for pair in vars(instance).items() if pair[0] not in declared):
                values[USER_ATTRIBUTES] = undeclared
        return values

    def build_instance(self, values: dict[str, Any]) -> Any:
        """Return the object for the stored `values`, which must have exactly the declared keys."""
        missing = self.keys.keys() - values.keys() - set(self.optional)
        unknown = values.keys() - self.keys.keys() - {USER_ATTRIBUTES}
        if missing or unknown:
            raise ValueError(f"{self.tag!r} has missing keys {sorted(missing)} and unknown keys {sorted(unknown)}")
        instance = self.from_values(values) if self.from_values else self._build_from_attributes(values)
        if self.after_load:
            self.after_load(instance)
        return instance

    def _build_from_attributes(self, values: dict[str, Any]) -> Any:
        attributes = dict(values.get(USER_ATTRIBUTES, ()))
        if methods := [name for name in attributes if hasattr(type(getattr(self.cls, name, None)), "__get__")]:
            raise ValueError(f"the user attributes {methods} would override methods of {self.cls.__name__}")
        attributes |= {attribute: values[key] for key, attribute in self.keys.items() if key in values}
        if dataclasses.is_dataclass(self.cls):
            return self.cls(**attributes)
        instance = object.__new__(self.cls)
        vars(instance).update(attributes)
        return instance


def declare_enum(tag: str, cls: type[Enum], **members: Enum) -> State:
    """Return the declaration of an enumeration. `members` has each member under its stored name."""
    names = {member: name for name, member in members.items()}
    return State(
        tag,
        cls,
        {"member": "name"},
        to_values=lambda member: {"member": names[member]},
        from_values=lambda values: members[values["member"]],
    )
