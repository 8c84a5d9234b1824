"""Model inspection plots: basis functions and partial dependence."""

from typing import Any

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.columns import Column
from phifit.data.dates import YEAR
from phifit.estimators.classifier import Classifier
from phifit.estimators.estimator import Estimator
from phifit.estimators.regressor import Regressor
from phifit.fitting.model import FittedModel
from phifit.graph.node import Array
from phifit.plot.arguments import require_model_type, select_output
from phifit.plot.axes import (
    convert_to_axis_values,
    create_panels,
    escape_mathtext,
    format_axis_label,
    format_date_axis,
    get_or_create_axes,
)

_GRID_SIZE = 60
_DATE_GRID_SIZE = 400  # a finer grid resolves the seasons of a longer range, and takes longer
_SEASON_DAYS = (1, 7, YEAR)
_MIN_POINTS_PER_CYCLE = 4
_BACKGROUND_ROW_COUNT = 100  # more rows reduce the sampling error of partial dependence, and take longer
_MAX_PANELS = 12
_MAX_LEVELS = 15
_MAX_CURVES = 100


def basis(model: Estimator, X: Any, *, column: str | int | None = None, weighted: bool = False, ax: Any = None) -> Any:
    """Plot the fitted basis functions along one column, with the others at their medians and a colour per branch.

    Parameters
    ----------
    model : Regressor or Classifier
        A fitted model.
    X : array-like
        The inputs, which give the column's range and the medians.
    column : str or int, optional
        The name or position of the column. By default it is the first that holds numbers or dates.
    weighted : bool
        If true, multiply each function by its readout weight. Otherwise scale it to a maximum absolute value of 1.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> x = np.linspace(0, 6, 100)
    >>> model = pf.Regressor(pf.Polynomial(3)).fit(x, np.sin(x))
    >>> len(pf.plot.basis(model, x).axes[0].lines)
    3
    """
    require_model_type(model, Regressor, Classifier)
    fitted = model.model_
    encoded = fitted.encode(X)
    ax = get_or_create_axes(ax)
    candidates = _select_columns(fitted, None if column is None else [column])
    axis_column = next((candidate for candidate in candidates if candidate.is_continuous), None)
    if axis_column is None:
        raise ValueError(
            f"basis needs a column of numbers or dates, but there is none in {[c.name for c in candidates]}."
        )
    rows = np.tile(np.sort(encoded, axis=0)[len(encoded) // 2], (5 * _GRID_SIZE, 1)).astype(float)
    observed = encoded[:, axis_column.position]
    grid = rows[:, axis_column.position] = np.linspace(observed.min(), observed.max(), len(rows))
    _require_independent_rows(fitted)
    branches = fitted.evaluate_branches(rows)
    weights = fitted.compute_readout()[0][:, 0]
    for i, (branch, values) in enumerate(branches):
        varying_indexes = np.flatnonzero(np.ptp(values, axis=0) > 0)[: max(1, _MAX_CURVES // len(branches))]
        curves = values[:, varying_indexes]
        factors = weights[branch.start + varying_indexes] if weighted else 1 / np.abs(curves).max(axis=0)
        for line in ax.plot(convert_to_axis_values(axis_column, grid), curves * factors, color=f"C{i}", linewidth=1)[
            :1
        ]:
            line.set_label(escape_mathtext(branch.name[:40]))
    if 1 < len(branches) <= 10:
        ax.legend(frameon=False, fontsize="small")
    ax.set(xlabel=format_axis_label(axis_column), ylabel="weighted feature" if weighted else "feature")
    format_date_axis(ax)
    return ax.figure


def effects(model: Estimator, X: Any, *, columns: list[str | int] | str | None = None, output: int = -1) -> Any:
    """Plot each column's partial dependence: the mean prediction as that column is set to each value of a grid.

    Along a date, a season that is too short for the grid to resolve is averaged out, and the axis label says so.

    Parameters
    ----------
    model : Regressor or Classifier
        A fitted model.
    X : array-like
        The inputs, which give the grids and the rows to average over.
    columns : str or list of str or int, optional
        The names or positions of the columns. By default they are the twelve with the largest range of effect.
    output : int
        The index of the target, or of the class whose probability is plotted.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> X = np.random.default_rng(0).random((50, 2))
    >>> model = pf.Regressor(pf.Identity()).fit(X, X @ [1, 3])
    >>> len(pf.plot.effects(model, X).axes)
    2
    """
    require_model_type(model, Regressor, Classifier)
    fitted = model.model_
    encoded = fitted.encode(X)
    _require_independent_rows(fitted)
    background = encoded[np.random.default_rng(0).permutation(len(encoded))[:_BACKGROUND_ROW_COUNT]]
    curves = []
    for column in _select_columns(fitted, [columns] if isinstance(columns, str) else columns):
        grid = _build_grid(column, encoded[:, column.position])
        grid_values = grid.repeat(len(background))
        label = format_axis_label(column)
        if period := _find_aliased_period(column, grid):
            grid, grid_values = _sample_windows(encoded[:, column.position], grid, period, len(background))
            label += f" ({period:.0f}-day means)"
        rows = np.tile(background.astype(float), (len(grid), 1))
        rows[:, column.position] = grid_values
        if column.indicator_position is not None:
            rows[:, column.indicator_position] = 0
        means = fitted.predict_encoded(rows, model.n_jobs).reshape(len(grid), len(background), -1).mean(axis=1)
        curves.append((column, grid, select_output(means, output, "output"), label))
    if columns is None:
        curves = sorted(curves, key=lambda curve: -np.ptp(curve[2]))[:_MAX_PANELS]
    axes = create_panels(len(curves), (3.6, 2.7))
    classes = fitted.task.classes
    for ax, (column, grid, effect, label) in zip(axes, curves, strict=True):
        ax.sharey(axes[0])
        if column.is_continuous:
            ax.plot(convert_to_axis_values(column, grid), effect, marker="." if len(grid) < _MAX_LEVELS else None)
        else:
            ax.plot([escape_mathtext(column.levels[int(code)] or "missing") for code in grid], effect, "o")
        if not column.is_continuous or column.kind is ColumnKind.DATE:
            for tick in ax.get_xticklabels():
                tick.set(rotation=30, horizontalalignment="right")
        ax.set(xlabel=label)
    y_label = "mean prediction" if classes is None else f"mean probability of {classes[output]}"
    axes[0].figure.supylabel(escape_mathtext(y_label))
    return axes[0].figure


def _require_independent_rows(model: FittedModel) -> None:
    if model.coupling:
        raise ValueError(f"This plot needs a grid of new rows, but {model.features!r} depends on the other rows.")


def _select_columns(model: FittedModel, names: list[str | int] | None) -> list[Column]:
    fitted_columns = [column for column in model.schema.columns if column.kind is not ColumnKind.EXCLUDED]
    if not fitted_columns:
        raise ValueError(f"This plot needs rows that are vectors, but they have shape {model.schema.shape}.")
    columns_by_key = {key: column for column in fitted_columns for key in (column.position, column.name)}
    if unknown_names := [name for name in names or () if name not in columns_by_key]:
        raise ValueError(
            f"The model has no columns {unknown_names}. It has {[column.name for column in fitted_columns]}."
        )
    return fitted_columns if names is None else [columns_by_key[name] for name in names]


def _build_grid(column: Column, values: Array) -> Array:
    unique_values, counts = np.unique(values if column.is_continuous else values[values >= 0], return_counts=True)
    if not column.is_continuous:
        return np.sort(unique_values[np.argsort(-counts)[:_MAX_LEVELS]])
    low, high = np.quantile(values, [0.005, 0.995])
    size = _DATE_GRID_SIZE if column.kind is ColumnKind.DATE else _GRID_SIZE
    return np.asarray(unique_values if len(unique_values) <= size else np.linspace(low, high, size))


def _find_aliased_period(column: Column, grid: Array) -> float:
    """Return the longest calendar period, in days, that a subsampled `grid` of dates would alias, or 0 if none."""
    if column.kind is not ColumnKind.DATE or len(grid) < _DATE_GRID_SIZE:
        return 0
    spacing = np.ptp(grid) / len(grid)
    return max((period for period in _SEASON_DAYS if period < _MIN_POINTS_PER_CYCLE * spacing), default=0)


def _sample_windows(dates: Array, grid: Array, period: float, sample_count: int) -> tuple[Array, Array]:
    """Return the points of `grid` with `dates` in a window of one `period`, and `sample_count` of those for each."""
    dates = np.unique(dates)
    window_starts = np.clip(grid - period / 2, dates[0], dates[-1] - period)
    starts, stops = np.searchsorted(dates, [window_starts, window_starts + period])
    indexes = starts[:, None] + np.outer(stops - starts, np.arange(sample_count)) // sample_count
    return grid[stops > starts], dates[indexes[stops > starts]].ravel()
