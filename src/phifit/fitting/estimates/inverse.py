"""Inverse prediction: the input at which a model of one input predicts a value, and its interval."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.inputs import convert_to_floats, require_finite
from phifit.data.lazy_pandas import pd
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.ode.primitives import find_solutions
from phifit.engine.program import run_once
from phifit.fitting.fit_statistics import list_input_columns
from phifit.fitting.model import FittedModel
from phifit.fitting.options import require_probability
from phifit.graph.node import Array

_GRID_SIZE = 257  # over the training range; a larger grid finds narrower turns of the curve
_OUTER_DISTANCES = 2.0 ** np.arange(-8, 20.1, 0.25)  # from the training range, in multiples of its width
_BISECTION_COUNT = 40
_CHUNK_LENGTH = 4096  # values of y that are compared with the grid at a time


def predict_inverse(model: FittedModel, y: Any, level: float, by: Any) -> tuple[Array, Array, Array]:
    """Return the x with `predict(x) = y`, and the ends of the range around it whose prediction intervals contain y."""
    level = require_probability(level, "level")
    columns = list_input_columns(model.ensemble)
    if len(columns) != 1 or columns[0].kind is not ColumnKind.NUMBER or columns[0].levels:
        raise ValueError(f"predict_inverse needs one numeric input, but the inputs are {[c.name for c in columns]}.")
    if model.task.output_count > 1:
        raise ValueError(f"predict_inverse needs one target, but the model has {model.task.output_count}.")
    targets = convert_to_floats(np.atleast_1d(y), "y").astype(float)
    if targets.shape[1:] not in ((), (1,)) or not len(targets):
        raise ValueError(f"y must have shape (n,), got {targets.shape}.")
    targets = targets.ravel()
    require_finite(targets, "y")
    input_range = model.get_statistics().input_range
    assert input_range
    group_names = [column.name for column in model.schema.columns if column.position != columns[0].position]
    results = np.empty((3, len(targets)))
    with np.errstate(all="ignore"):
        for labels, rows in _iterate_groups(by, group_names, len(targets)):
            inverter = _Inverter(model, labels, level, *input_range)
            for chunk in np.split(rows, range(_CHUNK_LENGTH, len(rows), _CHUNK_LENGTH)):
                results[:, chunk] = inverter.invert(targets[chunk], chunk)
    x, lower, upper = results
    return x, lower, upper


def _iterate_groups(by: Any, names: list[str | int], row_count: int) -> Iterator[tuple[dict[str | int, Any], Array]]:
    """Yield each group's label in the columns `names`, and the indexes of the values of y that belong to it."""
    if not names:
        if by is not None:
            raise ValueError("by was passed to predict_inverse, but the model has no parameter by group.")
        yield {}, np.arange(row_count)
        return
    if not (isinstance(by, Mapping) or hasattr(by, "columns")):
        by = {} if by is None else {names[0]: by}
    if missing_names := [name for name in names if name not in by]:
        raise ValueError(
            f"Each group has its own curve, so predict_inverse needs the labels of the columns {missing_names}. "
            "Pass them as by: a label, a label for each value of y, or a dict or data frame of such columns."
        )
    columns = {name: np.asarray(by[name], object) for name in names}
    for name, labels in columns.items():
        if labels.shape not in ((), (1,), (row_count,)):
            raise ValueError(f"by must have 1 or {row_count} labels for column {name!r}, got shape {labels.shape}.")
        if pd.isna(labels.ravel()).any():
            raise ValueError(f"by has a missing label for column {name!r}.")
    frame = pd.DataFrame({name: np.broadcast_to(labels, row_count) for name, labels in columns.items()})
    for key, group in frame.groupby(names, sort=False):
        yield dict(zip(names, key, strict=True)), group.index.to_numpy()


class _Inverter:
    """Brackets each solution on a grid, which covers the training range and extends far beyond it, and bisects."""

    def __init__(self, model: FittedModel, labels: dict[str | int, Any], level: float, low: float, high: float) -> None:
        self._model = model
        self._labels = labels
        self._level = level
        self._range = low, high
        distances = (high - low) * _OUTER_DISTANCES
        parts = [np.linspace(low, high, _GRID_SIZE), low - distances, high + distances]
        if low > 0:  # concentrations often span several decades
            parts += [np.geomspace(low, high, _GRID_SIZE), low / _OUTER_DISTANCES[_OUTER_DISTANCES > 1]]
        self._grid = np.unique(np.concatenate(parts))
        if find_solutions([output := model.ensemble.build_output()]):  # it exists from its start until any failure
            (values,) = run_once([output], {}, InMemoryDataset({"X": model.encode(self._build_rows(self._grid))}))
            self._grid = self._grid[np.isfinite(values.ravel())]
        self._curve = self._predict(self._grid)
        self._band = self._predict_band(self._grid)
        self._branch = self._find_branch()

    def invert(self, targets: Array, rows: Array) -> Array:
        """Return x and its bounds, `(3, targets)`. `rows` are the targets' indexes in y, for error messages."""
        grid = self._grid
        cells = self._find_cells(targets, rows)
        is_above = self._curve[cells] > targets
        x = _bisect(lambda points: (self._predict(points) > targets) == is_above, grid[cells], grid[cells + 1])
        is_excluded = ~((self._band[0] <= targets[:, None]) & (targets[:, None] <= self._band[1]))

        def is_covered(points: Array) -> Array:
            lower, upper = self._predict_band(points.ravel()).reshape(2, *points.shape)
            return np.asarray((lower <= targets) & (targets <= upper))

        brackets = []
        for sign in (-1, 1):
            distances = np.where(is_excluded & (sign * (grid - x[:, None]) > 0), np.abs(grid - x[:, None]), np.inf)
            outer = distances.argmin(axis=1)
            inner = (np.maximum if sign > 0 else np.minimum)(grid[np.clip(outer - sign, 0, len(grid) - 1)], x)
            brackets.append((inner, grid[outer], distances.min(axis=1)))
        inners, outers, min_distances = np.stack(brackets, axis=1)
        bounds = np.where(np.isfinite(min_distances), _bisect(is_covered, inners, outers), [[-np.inf], [np.inf]])
        return np.stack([x, *bounds])

    def _find_branch(self) -> slice:
        """Return the training range of the grid, extended on each side for as long as the curve keeps its direction."""
        start, stop = np.searchsorted(self._grid, self._range)
        signs = np.sign(np.diff(self._curve))
        left_turns = np.flatnonzero(signs[:start] != signs[start])
        right_turns = np.flatnonzero(signs[stop:] != signs[stop - 1])
        return slice(left_turns.max(initial=-1) + 1, stop + right_turns.min(initial=len(signs) - stop) + 1)

    def _find_cells(self, targets: Array, rows: Array) -> Array:
        """Return the index of the grid point before each solution. One within the training range takes precedence."""
        grid = self._grid[self._branch]
        curve = self._curve[self._branch]
        is_above = curve > targets[:, None]
        crossings = (is_above[:, 1:] != is_above[:, :-1]) & np.isfinite(np.diff(curve))
        inner_crossings = crossings & (grid[1:] >= self._range[0]) & (grid[:-1] <= self._range[1])
        crossings = np.where(inner_crossings.any(axis=1, keepdims=True), inner_crossings, crossings)
        for index in np.flatnonzero(crossings.sum(axis=1) != 1)[:1]:
            if solutions := [float(f"{x:.3g}") for x in grid[1:][crossings[index]][:5]]:
                raise ValueError(
                    f"y={targets[index]:g} has no unique inverse, since the curve is not monotone: it takes that "
                    f"value near x = {solutions}. Fit a range of x in which it is monotone."
                )
            raise ValueError(
                f"y={targets[index]:g}, at row {rows[index]}, has no inverse: the curve only takes values from "
                f"{np.nanmin(curve):.6g} to {np.nanmax(curve):.6g}."
            )
        return np.asarray(self._branch.start + crossings.argmax(axis=1))

    def _build_rows(self, x: Array) -> Any:
        """Return the model's X for these values of the input, with the group's labels."""
        if not self._labels:
            return x[:, None]
        return pd.DataFrame({column.name: self._labels.get(column.name, x) for column in self._model.schema.columns})

    def _predict(self, x: Array) -> Array:
        return np.asarray(self._model.predict(self._build_rows(x)), float).ravel()

    def _predict_band(self, x: Array) -> Array:
        return np.reshape(self._model.predict_interval(self._build_rows(x), self._level), (2, len(x)))


def _bisect(is_inside: Callable[[Array], Array], inner: Array, outer: Array) -> Array:
    """Return, for each pair of points, the boundary at which `is_inside` changes from true to false."""
    for _ in range(_BISECTION_COUNT):
        middle = (inner + outer) / 2
        mask = is_inside(middle)
        inner = np.where(mask, middle, inner)
        outer = np.where(mask, outer, middle)
    return inner
