"""The `phifit forecast` command."""

import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from phifit.cli.columns import read_numeric_target, read_training_inputs
from phifit.cli.forecast_table import ForecastRows, compute_forecast_columns, format_output_times, read_keys
from phifit.cli.messages import print_message, show_spinner
from phifit.cli.series import ForecastColumns, read_times
from phifit.cli.table_writer import write_table
from phifit.data.files.messages import format_count, format_list
from phifit.data.files.table import FileTable
from phifit.estimators.forecaster import Forecaster
from phifit.forecasting.backtest import Backtest
from phifit.forecasting.distributions import is_count_series
from phifit.forecasting.panel.model import PanelModel
from phifit.forecasting.panel.rows import MIN_ROWS
from phifit.forecasting.times.schedule import count_steps
from phifit.graph.node import Array

MAX_STEPS = 1_000_000
MAX_ROWS = 100_000_000
_MAX_ORIGINS = 3
_MAX_EMPTY_FRACTION = 1 / 3  # of the steps: more than weekends and holidays leave
_MAX_SHORT_INTERVAL_FRACTION = 0.1  # of intervals under half a step: 0 for a regular series, 0.3 for random arrivals


def forecast_series(
    table: FileTable, columns: ForecastColumns, horizon: int | timedelta | None, level: float, is_mean: bool,
    parameters: dict[str, Any], output_path: Path | None, report_path: Path | None,
) -> None:  # fmt: skip
    X = read_training_inputs(table, columns.regressors, ()) if columns.regressors else None
    rows = ForecastRows(read_times(table, columns.times), X, read_keys(table, columns.keys))
    y = read_numeric_target(table, columns.target)
    if isinstance(horizon, timedelta) and rows.times.dtype.kind == "f":
        raise ValueError("The times are numbers and not dates, so give --horizon as a number of steps.")
    if isinstance(horizon, int):
        _require_within_limit(horizon)
    is_future = np.zeros(len(y), bool) if horizon is not None and X is None else _find_future_rows(rows, y)
    if not is_future.any() and (horizon is None or X is not None):
        remedy = "Give --horizon, or append" if X is None else "--regressors needs their future values. Append"
        raise ValueError(f"{remedy} a row for each time to forecast, with an empty {columns.target!r}.")
    if horizon is not None and X is not None:
        raise ValueError(
            f"With --regressors, the last rows without a {columns.target!r} are the future. Omit --horizon."
        )

    with show_spinner("Fitting"):
        model = Forecaster(**parameters).fit(rows.times, y, rows.X, by=rows.by)
    future = rows.select(is_future) if horizon is None else _generate_future(model, horizon)
    step_counts = np.array([len(future.times)]) if future.by is None else future.by.value_counts().to_numpy()
    step_count = int(step_counts.max())
    _print_description(model, table, columns, step_counts, int(is_future.sum()))
    results = compute_forecast_columns(model, future, level, "mean" if is_mean else "median")
    results = {"time": format_output_times(np.asarray(future.times)), **results}
    keys = {} if future.by is None else future.by
    write_table(
        {f"{name} (input)" if name in results else name: keys[name].to_numpy() for name in keys} | results, output_path
    )
    if output_path:
        print_message(f"Wrote {output_path}.")
    if report_path:
        from phifit.cli.reports.panel import write_panel_report
        from phifit.cli.reports.sections import write_forecast_report

        with show_spinner("Backtesting, for the report"):
            backtest = _run_backtest(model, rows, y, step_count, level)
        write_report = write_panel_report if columns.keys else write_forecast_report
        write_report(report_path, f"{columns.target} from {table.path.name}", model, future, level, backtest)


def _find_future_rows(rows: ForecastRows, y: Array) -> Array:
    """Return a mask of the rows after their series' last value or, if it has none, after the file's last value."""
    ranks = pd.Series(rows.times).rank()
    observed = ranks.where(~np.isnan(y))
    keys = np.zeros(len(y)) if rows.by is None else [rows.by[name] for name in rows.by]
    return np.asarray(ranks > observed.groupby(keys).transform("max").fillna(observed.max()))


def _generate_future(model: Forecaster, horizon: int | timedelta) -> ForecastRows:
    step_count = count_steps(model.model_.time_axis, horizon)
    _require_within_limit(step_count)
    if isinstance(model.model_, PanelModel):
        if step_count * len(model.model_.keys) > MAX_ROWS:
            raise ValueError(
                f"--horizon gives {step_count * len(model.model_.keys):,} rows. The limit is {MAX_ROWS:,}."
            )
        *keys, (_, times) = model.model_.generate_times(horizon, None).items()
        future = ForecastRows(times, None, pd.DataFrame(dict(keys)))
    else:
        future = ForecastRows(model.future(horizon))
    if not future.times.size:
        raise ValueError("--horizon covers only weekdays or hours at which the series has no rows. Give a longer one.")
    return future


def _print_description(
    model: Forecaster, table: FileTable, columns: ForecastColumns, step_counts: Array, future_row_count: int
) -> None:
    fitted = model.model_
    time_type = "dates" if fitted.time_axis.is_dated else "numbers"
    axis = f"the {time_type} in {format_list(columns.times)}" if columns.times else "row number"
    series = f" of {len(fitted.keys):,} series" if isinstance(fitted, PanelModel) else ""
    steps = format_count(int(step_counts.max()), "step")
    print_message(f"Forecasting {columns.target!r}{series} by {axis}, {steps} ahead.")
    if isinstance(fitted, PanelModel) and (omitted_count := len(fitted.keys) - len(step_counts)):
        print_message(f"The output omits {omitted_count:,} series with no future rows.")
    if unused := [name for name in table.names if name not in columns.names]:
        print_message(f"The forecast does not use {format_list(unused)}. See --by and --regressors.")
    if skipped_count := fitted.history_summary.skipped_count - future_row_count:
        print_message(f"Skipped {format_count(skipped_count, 'row')} with no time or no value.")
    if not columns.keys:
        _print_aggregation_hint(model, columns.target)
    _print_missing_zeros_hint(model, columns.target)


def _require_within_limit(step_count: int) -> None:
    if not 1 <= step_count <= MAX_STEPS:
        raise ValueError(f"--horizon must be from 1 to {MAX_STEPS:,} steps, but is {step_count:,}.")


def _print_aggregation_hint(model: Forecaster, target: str) -> None:
    """State that the forecast is not a total if the times are repeated or irregular, as in a transaction log."""
    steps = model.history_.steps
    intervals = np.diff(steps)
    if (time_count := len(np.unique(steps))) < len(steps):
        reason = f"The {len(steps):,} rows have {format_count(time_count, 'distinct time')}"
    elif (intervals < 0.5).sum() > _MAX_SHORT_INTERVAL_FRACTION * len(intervals):
        reason = "The times are irregular"
    else:
        return
    print_message(
        f"{reason}. The forecast is the {target!r} of a single row, not a total. "
        "To forecast totals, first sum the rows by day or another period."
    )


def _print_missing_zeros_hint(model: Forecaster, target: str) -> None:
    """State that a step without a value is unknown if the counts look like a sales export that omits its zeros."""
    rows = model.model_.rows if isinstance(model.model_, PanelModel) else None
    history = rows.history if rows else model.history_
    intervals = np.diff(history.steps)[rows.positions[1:] > 0 if rows else slice(None)]
    empty_count = np.maximum(intervals.round() - 1, 0).sum()
    fraction = empty_count / (empty_count + len(history.y))
    if (
        fraction > _MAX_EMPTY_FRACTION
        and history.time_axis.step >= 1
        and history.y.min() > 0
        and is_count_series(history.y)
    ):
        print_message(
            f"{fraction:.0%} of the steps have no {target!r}, and it is never 0. They count as unknown. "
            "If they are zeros, write them as 0, or the forecast is too high."
        )


def _run_backtest(model: Forecaster, rows: ForecastRows, y: Array, step_count: int, level: float) -> Backtest | None:
    """Backtest at most the last third of the history, or of the median series. Return None if that is too short."""
    if isinstance(model.model_, PanelModel) and model.model_.rows:
        length = int(np.median(model.model_.rows.counts))
        span = length // 3 * (length > MIN_ROWS)
    else:
        span = min(int(model.history_.steps[-1]), len(np.unique(model.history_.local_times))) // 3
    if span < 1:
        return None
    origins = int(np.clip(span // step_count, 1, _MAX_ORIGINS))
    with warnings.catch_warnings(action="ignore"):
        return model.backtest(
            rows.times, y, rows.X, by=rows.by, horizon=min(step_count, span), origins=origins, level=level
        )
