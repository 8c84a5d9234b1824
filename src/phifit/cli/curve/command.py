"""The `phifit curve` command: fit a formula to a table, or to each group of its rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from phifit.cli.columns import read_numeric_input, read_numeric_target
from phifit.cli.curve.expression import Expression
from phifit.cli.curve.group_fits import GroupFit, fit_groups
from phifit.cli.curve.table_formula import TableFormula
from phifit.cli.messages import print_message, print_result, show_spinner
from phifit.cli.scores import ScoreTable
from phifit.cli.table_writer import write_table
from phifit.data.files.messages import format_count, format_list
from phifit.data.files.table import FileTable
from phifit.data.formats import DurationFormat
from phifit.graph.node import Array

_MINUTES_PER_DAY = 1440


def fit_formula(
    table: FileTable, expression: Expression, target: str | None, assignments: Sequence[str], by: Sequence[str],
    sigma_name: str | None, output_path: Path | None, report_path: Path | None,
) -> None:  # fmt: skip
    if target is None:
        raise ValueError(f"Name the column of {table.path} to fit with --target. {table.describe_columns()}")
    target = table.resolve_column(target)
    group_names = table.resolve_columns(by)
    sigma_names = [] if sigma_name is None else [table.resolve_column(sigma_name)]
    if target in group_names:
        raise ValueError(f"Column {target!r} cannot be both --target and --by.")
    formula = TableFormula(expression, table, target, assignments, [*group_names, *sigma_names])
    numbers, labels, is_complete = _read_rows(table, target, [*formula.input_names, *sigma_names], group_names)
    if sigma_names and (minimum := numbers[sigma_names[0]][is_complete].min()) <= 0:
        raise ValueError(f"--sigma must be positive, but column {sigma_names[0]!r} holds {minimum:g}.")

    X = numbers[formula.input_names].to_numpy()
    y = numbers[target].to_numpy()
    sigma = numbers[sigma_names[0]].to_numpy() if sigma_names else None
    groups = labels.groupby(list(labels), sort=False, observed=True) if group_names else [((), labels)]
    fits = []
    for key, group in groups:
        rows = group.index.to_numpy()[is_complete[group.index]]
        group_labels = dict(zip(labels, key, strict=True))
        statistics = [numbers[column][group.index].agg(function_name) for function_name, column in formula.statistics]
        inputs = np.column_stack([X[rows], np.tile(statistics, (len(rows), 1))])
        fits.append(GroupFit(group_labels, inputs, y[rows], None if sigma is None else sigma[rows]))
    for index, name in enumerate(formula.input_names):
        if isinstance(table.infer_format(name), DurationFormat) and any(_has_rollover(fit.X[:, index]) for fit in fits):
            print_message(
                f"Warning: Column {name!r} wraps around at 24:00, so later rows are fitted as earlier times. "
                "For elapsed time, save it with the date, or with hours above 24 (the number format [h]:mm:ss)."
            )
    with show_spinner("Fitting"):
        fits = fit_groups(formula, fits)
    if not any(fit.params for fit in fits):
        raise ValueError(f"Every group failed. {fits[0].name}: {fits[0].notes[0]}" if group_names else fits[0].notes[0])

    row_count = format_count(sum(len(fit.y) for fit in fits), "row")
    description = f"{target} = {formula}, fitted to {row_count} of {format_list(formula.input_names)}"
    description += f" in {format_count(len(fits), 'group')}." if group_names else "."
    columns = _tabulate_parameters(formula, fits)
    summary = _format_table(columns, len(formula.initial_values))
    print_result(f"{description}\n{summary}")
    for fit in fits:
        for note in fit.notes:
            print_message(f"Warning: {fit.name}: {note}" if group_names else f"Warning: {note}")
    if output_path:
        write_table(columns, output_path)
        print_message(f"Wrote {output_path}.")
    if report_path:
        from phifit.cli.curve.report import write_curve_report

        title = f"{target} from {table.path.name}"
        write_curve_report(report_path, title, description, summary, fits, formula.input_names, target)


def _read_rows(
    table: FileTable, target: str, numeric_names: Sequence[str], group_names: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame, Array]:
    """Return the numeric columns, the group labels, and whether each row has a value in all of them."""
    numbers = pd.DataFrame({target: read_numeric_target(table, target)})
    for name in numeric_names:
        numbers[name] = read_numeric_input(table, name)
    labels = pd.DataFrame({name: table.read_labels(name) for name in group_names}, numbers.index)
    is_missing = pd.concat([numbers, labels], axis=1).isna()
    is_complete = ~is_missing.any(axis=1)
    incomplete_names = format_list(dict.fromkeys(is_missing.columns[is_missing.any()]))
    if not is_complete.any():
        raise ValueError(f"Every row of {table.path} lacks a value in one of the columns {incomplete_names}.")
    if skipped_count := int((~is_complete).sum()):
        print_message(f"Skipped {format_count(skipped_count, 'row')} with no value of {incomplete_names}.")
    return numbers, labels, is_complete.to_numpy()


def _has_rollover(days: Array) -> bool:
    """Return whether `days` decreases, and only by passing midnight in a step no longer than its other steps."""
    steps = np.diff(days)
    wrapped_steps = steps[steps < 0] + 1
    max_step = steps.max(initial=0) + 1 / _MINUTES_PER_DAY  # readings have jitter
    return bool(len(wrapped_steps) and days.max() < 1 and wrapped_steps.max() <= min(max_step, 0.5))


def _tabulate_parameters(formula: TableFormula, fits: Sequence[GroupFit]) -> dict[str, Any]:
    """Return the columns of a table with a row for each parameter of each group."""
    names = list(formula.initial_values)
    statistic_name = "residual_std" if fits[0].sigma is None else "reduced_chi_square"
    results = {
        "parameter": names * len(fits),
        "estimate": [float(fit.params.get(name, np.nan)) for fit in fits for name in names],
        "stderr": [float(fit.stderr.get(name, np.nan)) for fit in fits for name in names],
        "rows": np.repeat([len(fit.y) for fit in fits], len(names)),
        statistic_name: np.repeat([fit.compute_residual_statistic() for fit in fits], len(names)),
    }
    labels = {
        f"by_{column}" if column in results else column: [fit.labels[column] for fit in fits for _ in names]
        for column in fits[0].labels
    }
    return labels | results


def _format_table(columns: dict[str, Any], parameter_count: int) -> ScoreTable:
    """Return the cells of `columns`. Values that a group's rows share are shown only in the first."""
    rows = [list(columns)]
    for index, (*labels, name, estimate, stderr, row_count, statistic) in enumerate(
        zip(*columns.values(), strict=True)
    ):
        cells = [name, _format_estimate(estimate, stderr), f"{stderr:.3g}"]
        if index % parameter_count:
            rows.append([*[""] * len(labels), *cells, "", ""])
        else:
            rows.append([*labels, *cells, f"{row_count:,}", f"{statistic:.4g}"])
    return ScoreTable(rows)


def _format_estimate(estimate: float, stderr: float) -> str:
    """Return `estimate` with six significant digits, or with more if they are needed to resolve `stderr`."""
    with np.errstate(all="ignore"):
        digit_count = np.log10(np.abs(np.divide(estimate, stderr))) + 3
    return f"{estimate:.{int(np.fmin(np.fmax(digit_count, 6), 12))}g}"
