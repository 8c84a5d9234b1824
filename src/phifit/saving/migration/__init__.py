"""The converter from format 1 to format 2. It works on entries and tensors, and builds no object of the library."""

from collections.abc import Mapping, Sequence
from typing import Any

from phifit.saving.migration import data, dynamics, features, fitting, forecasting, graph, inference, solvers
from phifit.saving.migration.document import flatten_entries, link_entries
from phifit.saving.migration.entry import Entry

_MODULES = (graph, data, features, solvers, inference, fitting, forecasting, dynamics)


def convert_version_1(entries: Sequence[Any], tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the format-2 entries and tensors. Each entry is migrated after those that it refers to."""
    linked = link_entries(entries, tensors)
    for entry in linked:
        if isinstance(entry, Entry):
            for module in _MODULES:
                module.migrate_entry(entry)
    return flatten_entries(linked[-1])
