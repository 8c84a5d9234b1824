"""The commands and their options. Each imports its implementation lazily, so that --help starts quickly."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit, Option, Typer

from phifit.cli.messages import print_message, print_result
from phifit.cli.variadic import VariadicCommand
from phifit.data.files.read_options import ReadOptions
from phifit.extras import import_optional_dependency
from phifit.version import __version__

app = Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


class TaskChoice(StrEnum):
    regression = "regression"
    classification = "classification"


class ModelChoice(StrEnum):
    automatic = "automatic"
    additive = "additive"


class ExportDtype(StrEnum):
    float32 = "float32"
    float64 = "float64"
    int8 = "int8"


def _create_read_option(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Reading the file", show_default=False)


def _validate_level(level: float | None) -> float | None:
    if level is not None and not 0 < level < 1:
        raise ValueError(f"--interval must be between 0 and 1, such as 0.9, got {level:g}.")
    return level


def _validate_report_path(path: Path | None) -> Path | None:
    if path:
        import_optional_dependency("matplotlib", "plot", "--report")
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--report writes HTML, so its name must end in .html, got {path}.")
    return path


def _validate_model_path(path: Path) -> Path:
    if path.suffix.lower() in (".onnx", ".c", ".py", ".csv", ".tsv", ".parquet", ".xlsx", ".html"):
        raise ValueError(
            f"fit writes a model file, but the extension of {path} is that of another format. "
            f"Name it {path.stem}.phifit; the commands export and predict then generate code and tables from it."
        )
    return path


def _resolve_table_path(path: Path | None) -> Path | None:
    return None if path == Path("-") else path


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"phifit {__version__}")
        raise Exit


DataArgument = Annotated[
    Path, Argument(metavar="DATA", help="Text, a workbook, or a Parquet file or directory; - for stdin.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
OutputOption = Annotated[
    Path | None,
    Option(
        "--output", "-o", metavar="FILE", callback=_resolve_table_path, help="A .csv, .tsv or .parquet file to write."
    ),
]
ReportOption = Annotated[
    Path | None, Option(metavar="FILE.html", callback=_validate_report_path, help="Also write an HTML report.")
]
ForceOption = Annotated[bool, Option("--force", help="Replace an existing file that phifit did not write.")]
TimeOption = Annotated[
    str | None, Option(metavar="COLUMN", help="The time column, or several to combine, as in year,month.")
]
KeepCodesOption = Annotated[
    bool, _create_read_option("--keep-codes", help="Treat a value such as -999 as a measurement.")
]
NaOption = Annotated[
    list[str] | None, _create_read_option(metavar="CODE", help="A code for a missing value. May be repeated.")
]
DayfirstOption = Annotated[
    bool | None, _create_read_option("--dayfirst/--monthfirst", help="The order in dates such as 01/02/2024.")
]
DecimalOption = Annotated[Literal[".", ","] | None, _create_read_option(help="The decimal separator.")]
DelimiterOption = Annotated[
    str | None, _create_read_option(metavar="CHARACTER", help="The column delimiter; also 'tab' or 'space'.")
]
HeaderOption = Annotated[
    int | None, _create_read_option(metavar="LINE", help="The line with the column names, or 0 for none.")
]
SheetOption = Annotated[str | None, _create_read_option(metavar="NAME", help="The worksheet to read.")]
EncodingOption = Annotated[
    str | None, _create_read_option(metavar="NAME", help="The encoding, if it is not UTF-8, UTF-16 or Windows-1252.")
]


@app.callback(invoke_without_command=True)
def _print_help(
    context: Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fit a model or a formula to a table or forecast a series, and export the model for production.

    A COLUMN is a name, or a position counted from 1.
    """
    if context.invoked_subcommand is None:
        print_result(context.get_help())


@app.command(cls=VariadicCommand)
def fit(
    context: Context,
    data: DataArgument,
    output: Annotated[
        Path, Option("--output", "-o", metavar="MODEL", callback=_validate_model_path, help="The model file.")
    ],
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMN...", help="Columns to exclude.")] = None,
    category: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Treat as categorical. May be repeated.")
    ] = None,
    model: Annotated[
        ModelChoice, Option(help="An ensemble, or one smooth term for each column.")
    ] = ModelChoice.automatic,
    task: Annotated[TaskChoice | None, Option(help="By default it is inferred from the target.")] = None,
    loss: Annotated[
        str | None, Option(metavar="NAME", help="Such as huber, or poisson for counts and gamma for positive amounts.")
    ] = None,
    weight: Annotated[str | None, Option(metavar="COLUMN", help="Each row's weight, as an inverse variance.")] = None,
    exposure: Annotated[
        str | None, Option(metavar="COLUMN", help="A factor on each row's mean, such as the time at risk.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Rows with the same label are held out together.")
    ] = None,
    max_time: Annotated[float | None, Option(metavar="SECONDS", help="The time limit of each fit.")] = None,
    report: ReportOption = None,
    force: ForceOption = False,
    na: NaOption = None, keep_codes: KeepCodesOption = False, dayfirst: DayfirstOption = None,
    decimal: DecimalOption = None, delimiter: DelimiterOption = None, header: HeaderOption = None,
    sheet: SheetOption = None, encoding: EncodingOption = ReadOptions.encoding,
) -> None:  # fmt: skip
    """Fit a regression or a classification, and print its error on held-out rows."""
    table = _open_table(context, data, outputs=[output, report])
    from phifit.cli.fitting import fit_table
    from phifit.cli.row_columns import RowColumns

    parameters = {"features": None if model is ModelChoice.automatic else model.value, "max_time": max_time}
    parameters |= {} if loss is None else {"loss": loss}
    dropped_columns = drop or []
    row_columns = RowColumns(weight, exposure, group)
    fit_table(table, target, dropped_columns, category or (), task, row_columns, parameters, output, report)


@app.command(cls=VariadicCommand)
def curve(
    context: Context,
    data: DataArgument,
    formula: Annotated[
        str, Option(metavar="EXPRESSION", help="Such as 'a * exp(-k * time) + c'. Names are columns or parameters.")
    ],
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to fit.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN...", help="Fit each group of rows separately.")] = None,
    sigma: Annotated[str | None, Option(metavar="COLUMN", help="The target's known standard deviations.")] = None,
    parameter: Annotated[
        list[str] | None,
        Option(metavar="NAME[=VALUE]", help="A parameter, with any initial value or LOWER:UPPER. May be repeated."),
    ] = None,
    output: OutputOption = None,
    report: ReportOption = None,
    force: ForceOption = False,
    na: NaOption = None, keep_codes: KeepCodesOption = False, dayfirst: DayfirstOption = None,
    decimal: DecimalOption = None, delimiter: DelimiterOption = None, header: HeaderOption = None,
    sheet: SheetOption = None, encoding: EncodingOption = ReadOptions.encoding,
) -> None:  # fmt: skip
    """Fit a formula by nonlinear least squares, and print its parameters with their standard errors."""
    from phifit.cli.curve.command import fit_formula
    from phifit.cli.curve.expression import Expression
    from phifit.cli.table_writer import get_delimiter

    get_delimiter(output)
    expression = Expression(formula)
    table = _open_table(context, data, outputs=[output, report])
    fit_formula(table, expression, target, parameter or (), by or [], sigma, output, report)


@app.command()
def predict(
    context: Context,
    model: ModelArgument,
    data: DataArgument,
    interval: Annotated[
        float | None, Option(metavar="LEVEL", callback=_validate_level, help="Add a prediction interval, such as 0.9.")
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add each class's probability.")] = False,
    explain: Annotated[
        int | None, Option(metavar="COUNT", min=1, help="Add the columns with the largest Shapley values in each row.")
    ] = None,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="Copy to the output. May be repeated.")] = None,
    time: TimeOption = None,
    output: OutputOption = None,
    force: ForceOption = False,
    na: NaOption = None, keep_codes: KeepCodesOption = False, dayfirst: DayfirstOption = None,
    decimal: DecimalOption = None, delimiter: DelimiterOption = None, header: HeaderOption = None,
    sheet: SheetOption = None, encoding: EncodingOption = ReadOptions.encoding,
) -> None:  # fmt: skip
    """Predict each row of a table, as CSV on standard output."""
    from phifit.cli.outputs import require_writable
    from phifit.cli.predicting import predict_table
    from phifit.cli.table_writer import get_delimiter
    from phifit.saving import load

    get_delimiter(output)
    require_writable([output], [model], force=force)
    estimator = load(model)
    table = _open_table(context, data, outputs=[output], origin=getattr(estimator, "origin_", {}))
    predict_table(estimator, table, interval, probabilities, explain, keep or (), time, output)


@app.command(cls=VariadicCommand)
def forecast(
    context: Context,
    data: DataArgument,
    horizon: Annotated[
        str | None, Option(metavar="STEPS|DURATION", help="Such as 12, 48h, 30d, 6mo or 2y.")
    ] = None,
    time: TimeOption = None,
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to forecast.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN...", help="The keys of many series.")] = None,
    regressors: Annotated[
        list[str] | None, Option(metavar="COLUMN...", help="Inputs. The last rows, without a target, are the future.")
    ] = None,
    mean: Annotated[bool, Option("--mean", help="Predict means, which add up, and not medians.")] = False,
    interval: Annotated[
        float, Option(metavar="LEVEL", callback=_validate_level, help="The prediction interval's level.")
    ] = 0.9,
    holidays: Annotated[str | None, Option(metavar="CODE", help="A country or region, such as US or AU-VIC.")] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", help="The time zone of seasons and of local times.")] = None,
    output: OutputOption = None,
    report: ReportOption = None,
    force: ForceOption = False,
    na: NaOption = None, keep_codes: KeepCodesOption = False, dayfirst: DayfirstOption = None,
    decimal: DecimalOption = None, delimiter: DelimiterOption = None, header: HeaderOption = None,
    sheet: SheetOption = None, encoding: EncodingOption = ReadOptions.encoding,
) -> None:  # fmt: skip
    """Forecast a series, as CSV on standard output with time, prediction, lower and upper."""
    from phifit.cli.forecasting import forecast_series
    from phifit.cli.series import parse_horizon, select_forecast_columns
    from phifit.cli.table_writer import get_delimiter

    get_delimiter(output)
    parsed_horizon = None if horizon is None else parse_horizon(horizon)
    table = _open_table(context, data, outputs=[output, report])
    parameters = {"holidays": holidays, "timezone": timezone}
    columns = select_forecast_columns(table, time, target, by or [], regressors or [])
    forecast_series(table, columns, parsed_horizon, interval, mean, parameters, output, report)


@app.command()
def export(
    context: Context,
    model: ModelArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .onnx, .c or .py file to write.")],
    dtype: Annotated[ExportDtype | None, Option(help="The type of the weights and the arithmetic.")] = None,
    calibration: Annotated[
        Path | None, Option(metavar="DATA", help="The rows that calibrate --dtype int8, such as the training file.")
    ] = None,
    name: Annotated[str | None, Option(metavar="PREFIX", help="The prefix of the identifiers in a C file.")] = None,
    force: ForceOption = False,
    na: NaOption = None, keep_codes: KeepCodesOption = False, dayfirst: DayfirstOption = None,
    decimal: DecimalOption = None, delimiter: DelimiterOption = None, header: HeaderOption = None,
    sheet: SheetOption = None, encoding: EncodingOption = ReadOptions.encoding,
) -> None:  # fmt: skip
    """Write a model as ONNX, as C99 or as Python that needs only NumPy."""
    from phifit.cli.outputs import require_writable, write_output
    from phifit.exporting.file import render_files
    from phifit.saving import load

    if (dtype is ExportDtype.int8) != bool(calibration):
        raise ValueError("--dtype int8 and --calibration DATA must be given together.")
    estimator = load(model)
    X = None
    if calibration:
        from phifit.cli.columns import read_prediction_inputs

        if not (schema := getattr(estimator.model_, "schema", None)) or not schema.columns:
            raise ValueError("--calibration needs a Regressor or a Classifier of a table. Use pf.export from Python.")
        origin = getattr(estimator, "origin_", {})
        table = _open_table(context, calibration, outputs=[output], origin=origin)
        X = read_prediction_inputs(table, schema, origin.get("width"))
    files = render_files(estimator, output, dtype=str(dtype or "auto"), name=name, X=X)
    require_writable(list(files), [model], force=force)
    for path, content in files.items():
        write_output(path, content)
        print_message(f"Wrote {path}.")


@app.command()
def show(model: ModelArgument) -> None:
    """Describe a model: its columns, its structure and its fit statistics."""
    from phifit.cli.description import describe_model
    from phifit.saving import load

    print_result(describe_model(load(model)))


def _open_table(context: Context, data: Path, outputs: list[Path | None], origin: dict[str, Any] | None = None) -> Any:
    """Check that `outputs` are writable, and read `data` with the command's options.

    A model's `origin` adds the --na and --keep-codes options of its fit.
    """
    from phifit.cli.outputs import require_writable
    from phifit.data.files.table import FileTable

    require_writable(outputs, [data], force=context.params["force"])
    options = {name: context.params[name] for name in ReadOptions.__annotations__}
    origin = origin or {}
    codes = [part.strip() for code in options["na"] or () for part in (code, *code.split(","))]
    options["na"] = tuple(dict.fromkeys([*codes, *origin.get("na", ())]))
    options["keep_codes"] |= origin.get("keep_codes", False)
    command = context.command.name
    return FileTable(data, ReadOptions(**options), sample=command == "fit", keep_empty_rows=command == "predict")
