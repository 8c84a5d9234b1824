"""Options that override what is detected from a file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """None means automatic detection. `header` is the one-based line of the column names, or 0 if there is none."""

    na: tuple[str, ...] = ()
    keep_codes: bool = False
    dayfirst: bool | None = None
    decimal: str | None = None
    delimiter: str | None = None
    header: int | None = None
    sheet: str | None = None
    encoding: str | None = None
