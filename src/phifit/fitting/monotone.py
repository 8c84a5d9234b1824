"""Validation of the estimators' `monotone` parameter."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from phifit.data.cells import ColumnKind
from phifit.fitting.job import Job

_DIRECTIONS = {"increasing": 1, "decreasing": -1, 1: 1, -1: -1}


def resolve_directions(job: Job) -> dict[int, int]:
    """Return 1 or -1 by the position of each constrained column. Raise ValueError if `monotone` is invalid."""
    constraints: Any = job.options.monotone
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping):
        raise ValueError(f"monotone must be a dict such as {{'income': 'increasing'}}, got {constraints!r}.")
    if constraints and job.options.has_explicit_features:
        raise ValueError(
            f"monotone applies to the automatic and additive models, got features={job.options.features!r}. "
            "In your own features, use Spline(..., monotone=...)."
        )
    if constraints and job.task.classes is not None and len(job.task.classes) > 2:
        raise ValueError(f"monotone needs two classes, since more have no order, got {len(job.task.classes)}.")
    columns = {key: column for column in job.schema.columns for key in (column.position, column.name)}
    directions: dict[int, int] = {}
    for key, direction in constraints.items():
        if (column := columns.get(key)) is None:
            names = [column.name for column in job.schema.columns]
            raise ValueError(f"monotone names the column {key!r}, but X has the columns {names}.")
        if (named_column := columns.get(str(key), column)) is not column:
            raise ValueError(
                f"monotone[{key!r}] is ambiguous: it is the position of column {column.name!r} and the name of "
                f"another. Pass the name as a string: {column.name!r} or {named_column.name!r}."
            )
        if not isinstance(direction, str | Integral) or direction not in _DIRECTIONS:
            raise ValueError(f"monotone[{key!r}] must be 'increasing' or 'decreasing', got {direction!r}.")
        if not column.is_continuous:
            kind = "excluded from the model" if column.kind is ColumnKind.EXCLUDED else "a category, which has no order"
            raise ValueError(f"monotone needs numbers or dates, but column {column.name!r} is {kind}.")
        if directions.setdefault(column.position, _DIRECTIONS[direction]) != _DIRECTIONS[direction]:
            raise ValueError(f"monotone has opposite directions for column {column.name!r}, by name and by position.")
    return directions
