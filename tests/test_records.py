"""`replace_fields` against `dataclasses.replace`."""

from dataclasses import dataclass, replace
from functools import cached_property

import pytest

from phifit.records import replace_fields


@dataclass(frozen=True)
class Rectangle:
    width: int
    height: int = 2

    @cached_property
    def area(self):
        return self.width * self.height


def test_copy_has_the_changes_and_no_stale_cached_property():
    original = Rectangle(3)
    assert original.area == 6
    copied = replace_fields(original, height=5)
    assert (copied, copied.area, original.height) == (replace(original, height=5), 15, 2)


def test_unknown_field_is_rejected():
    with pytest.raises(TypeError, match="depth"):
        replace_fields(Rectangle(3), depth=1)
