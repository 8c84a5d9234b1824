"""The logger on which the file readers report skipped and inferred input, and formatting for its messages."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("phifit.data.files")

_MAX_LISTED_ITEMS = 30


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object]) -> str:
    """Return the reprs of the first `items`, followed by the count of any others."""
    texts = [repr(item) for item in items]
    omitted_count = len(texts[_MAX_LISTED_ITEMS:])
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count else "")
