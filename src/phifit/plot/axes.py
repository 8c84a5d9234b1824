"""Creation of matplotlib axes, and formatting of their labels and values."""

import math
from typing import Any

from phifit.data.cells import ColumnKind
from phifit.data.columns import Column
from phifit.data.dates import convert_to_datetimes
from phifit.extras import import_optional_dependency
from phifit.graph.node import Array


def create_panels(count: int, size: tuple[float, float] = (6.4, 4.0), max_columns: int = 3) -> list[Any]:
    """Return `count` axes in a grid on a new figure. `size` is the width and height of each, in inches."""
    pyplot = import_optional_dependency("matplotlib.pyplot", "plot", "A plot")
    column_count = min(count, max_columns)
    row_count = math.ceil(count / column_count)
    figure = pyplot.figure(figsize=(size[0] * column_count, size[1] * row_count), layout="constrained")
    return [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]


def get_or_create_axes(ax: Any) -> Any:
    return create_panels(1)[0] if ax is None else ax


def format_date_axis(ax: Any) -> None:
    from matplotlib import dates

    if isinstance(locator := ax.xaxis.get_major_locator(), dates.AutoDateLocator):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def escape_mathtext(text: object) -> str:
    """Escape the dollar signs in `text`, a pair of which matplotlib would parse as mathtext."""
    return str(text).replace("$", r"\$")


def format_axis_label(column: Column) -> str:
    return escape_mathtext(column.display_name)


def convert_to_axis_values(column: Column, values: Array) -> Array:
    return convert_to_datetimes(values) if column.kind is ColumnKind.DATE else values
