"""Errors in reading a column. They carry their details, so that the command can name its own options as the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A warning skips these files, so that it points at the user's call.
PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)
# The command replaces this sentence with one that names its own option.
LABEL_REMEDY = "To fit and store every label of a column, give it a categorical type and pass it to OneHot."


class InvalidCellError(ValueError):
    """The cell `text` at index `row` is not of its column's type, which `expected` describes."""

    def __init__(self, text: str, row: int, expected: str) -> None:
        super().__init__(text, row, expected)
        self.text = text
        self.row = row
        self.expected = expected

    def __str__(self) -> str:
        return (
            f"{self.text!r} at row {self.row} is not {self.expected}. "
            "Correct it or replace it with a missing value, or fit the column with a categorical type."
        )


class AmbiguousFormatError(ValueError):
    """The cells have two valid interpretations, and the parse option named `setting` selects one."""

    def __init__(self, problem: str, setting: str) -> None:
        super().__init__(problem, setting)
        self.problem = problem
        self.setting = setting

    def __str__(self) -> str:
        target_type = "numbers" if self.setting == "decimal" else "dates"
        return f"{self.problem}. Convert the column to {target_type}, or give it a categorical type."


@contextmanager
def name_column_in_errors(name: str | int) -> Iterator[None]:
    """Prefix the message of a TypeError or ValueError in the block with the column `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"Column {name!r} of X cannot be read: {str(error).rstrip('.')}.") from None
