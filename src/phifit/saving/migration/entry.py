"""A file's entries as a linked structure that migration steps edit in place."""

from collections.abc import Iterator
from typing import Any, Self

from phifit.saving.state import USER_ATTRIBUTES, map_keys


class Entry:
    """One entry of a file, with its references resolved.

    A value is None, a bool, a number, a string, a tuple, a numeric array or another `Entry`. To add an entry, make it
    a value of an existing one. An entry that nothing refers to is dropped.

    Attributes
    ----------
    tag, content
        The current tag and content: values by key for a class, and a tuple for a "list", "set" or "dict".
    source_tag, source
        The tag and the content in format 1, which no step changes.
    """

    def __init__(self, tag: str, content: Any) -> None:
        self.tag = self.source_tag = tag
        self.source = content
        self.content = dict(content) if isinstance(content, dict) else content

    def __getitem__(self, key: str | int) -> Any:
        return self.content[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.content)

    def rename(self, tag: str | None = None, /, **old_keys: str) -> Self:
        """Change the tag, if given, and rename keys: `new_key="old_key"`."""
        self.tag = tag or self.tag
        return self.add(**{key: self.content.pop(old_key) for key, old_key in old_keys.items()})

    def add(self, /, **values: Any) -> Self:
        """Add or replace keys."""
        for key, value in values.items():
            self.content[key] = value
        return self

    def add_defaults(self, /, **values: Any) -> Self:
        """Add the keys that are absent."""
        self.content = values | self.content
        return self

    def drop(self, *keys: str) -> Self:
        """Remove those of `keys` that are present."""
        self.content = {key: value for key, value in self.content.items() if key not in keys}
        return self

    def select(self, same_names: str = "", /, **old_keys: str) -> Self:
        """Keep the `same_names` and rename the `old_keys`, where present. All other keys become user attributes."""
        remaining = self.content
        names = map_keys(same_names, **old_keys)
        self.content = {key: remaining.pop(old_key) for key, old_key in names.items() if old_key in remaining}
        if remaining:
            self.content[USER_ATTRIBUTES] = tuple(remaining.items())
        return self

    def convert_enum(self, tag: str, /, **old_names: str) -> Self:
        """Convert a member of an enumeration. Its name becomes lowercase, unless it is one of `old_names`."""
        names = {old_name: name for name, old_name in old_names.items()}
        old_name = self.content.pop("name")
        return self.rename(tag).add(member=names.get(old_name, old_name.lower()))
