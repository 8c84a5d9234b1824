"""Time each command on a thousand rows and on a million, and the stages of a prediction.

`python benchmarks/command.py --slow` adds the automatic model and a forecast on the million rows.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import format_duration, print_header, print_table, time_call

import phifit as pf
from phifit.cli.columns import read_prediction_inputs
from phifit.cli.table_writer import write_table
from phifit.data.files.read_options import ReadOptions
from phifit.data.files.table import FileTable

SMALL_ROW_COUNT = 1000
LARGE_ROW_COUNT = 1_000_000
COMMANDS = {  # maps each command to whether it is slow on a million rows
    "--help": False,
    "fit table{rows}.csv --target y -o automatic{rows}.phifit": True,
    "fit table{rows}.csv --target y --model additive -o additive{rows}.phifit": False,
    "predict automatic1000.phifit table{rows}.csv -o out.csv": False,
    "predict additive{rows}.phifit table{rows}.csv -o out.csv": False,
    "forecast series{rows}.csv --horizon 48 -o out.csv": True,
    "show additive{rows}.phifit": False,
    "export additive{rows}.phifit -o model.c": False,
}


def write_input_files(directory, row_count):
    """Write a table of eight numeric columns, a category and a target, and an hourly series."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(row_count, 8))
    noise = rng.normal(size=row_count)
    hours = np.arange(row_count)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + noise
    table = {f"x{j}": X[:, j].round(5) for j in range(8)} | {"kind": rng.choice(["oak", "ash", "elm"], row_count)}
    write_table(table | {"y": y.round(4)}, directory / f"table{row_count}.csv")
    load = 50 + 5 * np.sin(2 * np.pi * hours / 24) + noise
    times = (np.datetime64("1900-01-01T00") + hours).astype("datetime64[s]")
    write_table({"time": times, "load": load.round(3)}, directory / f"series{row_count}.csv")


def time_command(directory, command):
    arguments = [sys.executable, "-m", "phifit", *command.split()]
    return format_duration(
        time_call(lambda: subprocess.run(arguments, cwd=directory, check=True, capture_output=True))[0]
    )


def generate_command_rows(directory, include_slow):
    for command, is_slow in COMMANDS.items():
        small_time = time_command(directory, command.format(rows=SMALL_ROW_COUNT))
        large_time = (
            time_command(directory, command.format(rows=LARGE_ROW_COUNT))
            if "{" in command and (include_slow or not is_slow)
            else "-"
        )
        yield f"`{command.format(rows='')}`", small_time, large_time


def generate_prediction_rows(directory):
    model = pf.load(directory / f"additive{LARGE_ROW_COUNT}.phifit")
    path = directory / f"table{LARGE_ROW_COUNT}.csv"
    read_seconds, X = time_call(
        lambda: read_prediction_inputs(FileTable(path, ReadOptions()), model.model_.schema, None)
    )
    predict_seconds, y = time_call(lambda: model.predict(X))
    write_seconds, _ = time_call(lambda: write_table({"prediction": y}, directory / "out.csv"))
    yield "the command", format_duration(read_seconds), format_duration(predict_seconds), format_duration(write_seconds)
    read_seconds, X = time_call(lambda: pd.read_csv(path))
    predict_seconds, y = time_call(lambda: model.predict(X))
    write_seconds, _ = time_call(lambda: pd.DataFrame({"prediction": y}).to_csv(directory / "out.csv", index=False))
    yield (
        "pandas around `predict`",
        format_duration(read_seconds),
        format_duration(predict_seconds),
        format_duration(write_seconds),
    )


if __name__ == "__main__":
    print_header("pandas", "pyarrow")
    with tempfile.TemporaryDirectory() as directory_name:
        for row_count in (SMALL_ROW_COUNT, LARGE_ROW_COUNT):
            write_input_files(Path(directory_name), row_count)
        rows = generate_command_rows(Path(directory_name), "--slow" in sys.argv)
        print_table("Whole commands, one run each", ["Command", "1,000 rows", "1,000,000 rows"], rows)
        rows = generate_prediction_rows(Path(directory_name))
        print_table("A million predictions by the additive model", ["", "Read", "Predict", "Write"], rows)
