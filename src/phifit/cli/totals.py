"""Detection of rows that hold totals of other rows, and are therefore not observations."""

import re

import numpy as np

from phifit.data.cells import TextCells
from phifit.data.files.table import FileTable
from phifit.graph.node import Array

_SUM_TOLERANCE = 1e-3  # a sum of rounded cells differs from the rounded sum
_MIN_TOTAL_RATIO = 3  # of a sum to the largest term; a doubling series also ends in the sum of its earlier terms
_SUBTOTAL_LABEL = re.compile(r"(?i)\b(sub-?)?totals?\b")


def find_total_rows(table: FileTable, target: str, values: Array) -> list[int]:
    """Return the indexes of the rows whose `values` of `target` are totals: labelled ones, the first or the last."""
    rows = _find_subtotal_rows(table, values)
    values = values.copy()
    values[rows] = np.nan
    for row in (len(values) - 1, 0):
        if _is_total_row(table, target, values, row):
            rows.append(row)
            values[row] = np.nan
    return sorted(rows)


def _find_subtotal_rows(table: FileTable, values: Array) -> list[int]:
    """Return the rows labelled as totals whose value is the sum of the block above or below, or of all rows."""
    is_labelled = np.zeros(len(values), bool)
    for name in table.names:
        if table.contains_text(name, "total") and isinstance(cells := table.read_cells(name), TextCells):
            is_labelled |= np.array([bool(_SUBTOTAL_LABEL.search(label)) for label in cells.labels])[cells.codes]
    rows = np.flatnonzero(is_labelled)
    # The sum of the unlabelled rows before each labelled one, between those before the first row and after the last.
    cumulative = np.cumsum(np.where(is_labelled, 0, np.nan_to_num(values)))
    sums = np.r_[0, cumulative[rows], cumulative[-1]]
    candidates = [sums[1:-1] - sums[:-2], sums[2:] - sums[1:-1], sums[1:-1], np.full(len(rows), sums[-1])]
    is_sum = np.isclose(values[rows], candidates, _SUM_TOLERANCE, 0).any(axis=0)
    # An ordinary label such as "Total Loss" has a few sums by chance, and many if its blocks have one nonzero term.
    has_many_sums = 2 * np.count_nonzero(is_sum & (values[rows] != 0)) > len(rows)
    has_new_values = not np.isin(values[rows[is_sum]], values[~is_labelled]).all()
    return rows[is_sum].tolist() if has_many_sums and has_new_values else []


def _is_total_row(table: FileTable, target: str, values: Array, row: int) -> bool:
    """Return whether the `target` in `row` is the sum or the mean of the other rows, and not by chance."""

    def is_aggregate(numbers: Array, *, use_mean: bool = False) -> bool:
        others = np.delete(numbers, row)
        count = np.count_nonzero(np.nan_to_num(others))
        expected = np.nansum(others) / (max(1, np.isfinite(others).sum()) if use_mean else 1)
        return bool(count > 2 and expected != 0 and np.isclose(numbers[row], expected, _SUM_TOLERANCE, 0))

    def is_large_sum(numbers: Array) -> bool:
        limit = _MIN_TOTAL_RATIO * np.fmax.reduce(abs(np.delete(numbers, row)), initial=0)
        return bool(abs(numbers[row]) > limit) and is_aggregate(numbers)

    if is_large_sum(values):
        return True
    is_sum = is_aggregate(values)
    if not (is_sum or is_aggregate(values, use_mean=True)):
        return False
    for name in table.names:
        try:
            numbers = table.read_numbers(name)
        except ValueError:  # a column of labels or dates
            continue
        if name != target and (is_large_sum(numbers) or (is_sum and len(values) > 10 and is_aggregate(numbers))):
            return True
    return False
