"""The opening of a fit's report, for a non-specialist: the error, the important columns and decision thresholds."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve

from phifit.cli.evaluation import INTERVAL_LEVEL, Evaluation
from phifit.cli.reports.html_page import HtmlPage
from phifit.cli.scores import build_score_table, compute_accuracy, compute_mean_error, format_number
from phifit.data.cells import ColumnKind
from phifit.data.columns import Column
from phifit.data.dates import convert_to_datetimes
from phifit.estimators.classifier import Classifier
from phifit.fitting.model import FittedModel
from phifit.graph.node import Array
from phifit.plot.axes import create_panels, escape_mathtext

_BIN_COUNT = 5  # the text calls the bins fifths
_MAX_FACTOR = 1000  # a larger one comes from separable classes or zero counts, where the penalty determines it
_MAX_EXPLAINED_ROWS = 1000
_MAX_COLUMNS = 8
_MIN_IMPORTANCE = 0.02
_MIN_LEVEL_ROWS = 5  # the mean contribution of a rarer level is mostly noise
_MIN_NET_FRACTION = 0.7  # of an effect's total variation; with a smaller net change, it has no single direction
_MIN_RANGE_RATIO = 0.5  # of the bin means to the contributions' standard deviation; below it, the bins miss the effect
_MAX_THRESHOLD_CLASSES = 3
_RECALLS = (0.1, 0.25, 0.5, 0.75, 0.9)


def add_overview(page: HtmlPage, target: str, model: Any, X: pd.DataFrame, evaluation: Evaluation) -> None:
    is_classifier = isinstance(model, Classifier)
    page.add_heading("Held-out error")
    page.add_statement(_describe_accuracy(evaluation) if is_classifier else _describe_error(target, evaluation))
    page.add_table(build_score_table(evaluation).rows)
    page.add_paragraph("From a fit that excluded these rows, compared with linear and constant baselines.")
    labels = sort_by_rarity(evaluation) if is_classifier else []
    if hasattr(model, "feature_importances_"):
        _add_important_columns(page, model.model_, X, labels)
    for label in labels[: _MAX_THRESHOLD_CLASSES if len(labels) > 2 else 1]:
        _add_thresholds(page, evaluation, label)


def sort_by_rarity(evaluation: Evaluation) -> list[Any]:
    """Return the held-out labels, rarest by weight first, but last those with too few rows to measure a recall.

    Each also has a training row, so it identifies no single row.
    """
    labels, codes, counts = np.unique(evaluation.y, return_inverse=True, return_counts=True)
    weights = np.bincount(codes, evaluation.weights)
    is_unmeasurable = (counts < _MIN_LEVEL_ROWS) & (len(labels) > 2)
    return list(labels[np.lexsort((-np.arange(len(labels)), weights, is_unmeasurable))].tolist())


def _describe_error(target: str, evaluation: Evaluation) -> str:
    error, constant_error = (compute_mean_error(evaluation, name) for name in ("model", "constant"))
    text = (
        f"A prediction of {target} is off by {format_number(error)} on average. A constant prediction is off by "
        f"{format_number(constant_error)}. {evaluation.coverages['model']:.0%} of the values lie in their "
        f"{INTERVAL_LEVEL:.0%} interval."
    )
    if not evaluation.model.model_.task.likelihood.is_nonnegative or len(evaluation.y) < _BIN_COUNT:
        return text
    # Single counts and amounts are mostly noise, so the error hides whether the model ranks the rows well.
    lowest, *_, highest = compute_binned_rates(evaluation, _BIN_COUNT)[1]
    unit = " for an exposure of one" if evaluation.model.model_.task.exposure_scale else ""
    return (
        f"{text} In the fifth of the rows with the highest predictions, the actual mean{unit} is "
        f"{format_number(highest)}. In the lowest fifth it is {format_number(lowest)}."
    )


def compute_binned_rates(evaluation: Evaluation, bin_count: int) -> tuple[Array, Array]:
    """Return the predicted and the observed mean for an exposure of one, in bins of ascending predictions."""
    predictions = evaluation.predictions["model"]
    bins = np.array_split(np.argsort(predictions / evaluation.exposures), bin_count)
    columns = evaluation.weights * np.stack([predictions, evaluation.y, evaluation.exposures])
    predicted, observed, exposures = np.column_stack([columns[:, indexes].sum(axis=1) for indexes in bins])
    return predicted / exposures, observed / exposures


def _describe_weighting(evaluation: Evaluation) -> str:
    return ", by weight" if evaluation.is_weighted else ""


def _describe_accuracy(evaluation: Evaluation) -> str:
    accuracy, constant_accuracy = (compute_accuracy(evaluation, name) for name in ("model", "constant"))
    text = (
        f"The most probable class is correct for {accuracy:.1%} of the rows{_describe_weighting(evaluation)}. "
        f"Always predicting the most frequent class is correct for {constant_accuracy:.1%}."
    )
    advice = " With a rare class, judge the model by its precision and recall below." if constant_accuracy > 0.8 else ""
    return text + advice


def _add_important_columns(page: HtmlPage, model: FittedModel, X: pd.DataFrame, labels: list[Any]) -> None:
    """Add each column's effect. For a classifier it is on the one of `labels` that the column affects most."""
    importances = model.compute_importances()
    encoded = model.encode(X.sample(min(len(X), _MAX_EXPLAINED_ROWS), random_state=0))
    values, _ = model.explain_encoded(encoded)
    classes = model.task.classes
    outputs = np.zeros(1, int) if classes is None else np.searchsorted(classes, labels)
    odds_description = ""
    if classes is not None and len(classes) == 2:
        values = np.concatenate([-values, values], axis=-1)
    elif classes is not None:
        values = values - (values.sum(axis=-1, keepdims=True) - values) / (len(classes) - 1)
        odds_description = " A class's odds are against the geometric mean of the other classes' probabilities."
    rows = [["column", "importance", "effect"]]
    for position in np.argsort(-importances, kind="stable")[:_MAX_COLUMNS]:
        if importances[position] >= _MIN_IMPORTANCE:
            column = model.schema.columns[position]
            output = outputs[np.abs(values[:, position, outputs]).mean(axis=0).argmax()]
            effect = _describe_effect(model, column, encoded, values[:, position, output], output)
            effect += _describe_missing_effect(model, column, encoded, values[:, position, output], output)
            rows.append([column.display_name, f"{importances[position]:.0%}", effect])
    page.add_heading("Important columns")
    if len(rows) == 1:
        page.add_paragraph(f"No column has {_MIN_IMPORTANCE:.0%} of the importance.")
        return
    page.add_table(rows, has_text=True)
    page.add_paragraph(
        "Importance is the share of the mean absolute Shapley values. An effect is the difference between their means "
        f"in the rows of two ranges or labels. Both describe the model, and prove no cause.{odds_description}"
    )


def _describe_effect(model: FittedModel, column: Column, encoded: Array, contributions: Array, output: int) -> str:
    """Return the direction and size of the change in `contributions` along `column`."""
    is_present = np.ones(len(encoded), bool)
    if column.indicator_position is not None:
        is_present = encoded[:, column.indicator_position] == 0
    frame = pd.DataFrame({"value": encoded[:, column.position], "contribution": contributions})[is_present]
    keys = _assign_bins(frame["value"]) if column.is_continuous else frame["value"]
    bins = frame.groupby(keys.to_numpy()).agg(
        lower=("value", "min"), upper=("value", "max"), mean=("contribution", "mean"), size=("value", "size")
    )
    if not column.is_continuous:
        bins = bins[bins["lower"] >= 0]
        frequent_bins = bins[bins["size"] >= _MIN_LEVEL_ROWS]
        bins = (frequent_bins if len(frequent_bins) > 1 else bins).sort_values("mean")
    if len(bins) < 2:
        return "It acts through rare or missing values."
    means = bins["mean"].to_numpy()
    if np.ptp(means) < _MIN_RANGE_RATIO * frame["contribution"].std():
        return "No single direction. It acts through cycles, rare values or interactions with other columns."
    labels = [_format_bin(column, bins, index) for index in range(len(bins))]
    if abs(means[-1] - means[0]) < _MIN_NET_FRACTION * np.abs(np.diff(means)).sum():
        change = _describe_change(model, np.ptp(means), output)
        return f"No single direction. From {labels[means.argmin()]} to {labels[means.argmax()]}, {change}."
    return f"From {labels[0]} to {labels[-1]}, {_describe_change(model, means[-1] - means[0], output)}."


def _assign_bins(values: pd.Series) -> pd.Series:
    """Return ascending keys of quantile bins. A value of most rows gets its own bin, and the others divide the rest."""
    sides = np.sign(values - values.median())
    is_tied = (sides == 0).mean() > 0.5
    ranks = values.mask(is_tied & (sides == 0)).rank(pct=True).fillna(0)
    return (ranks * _BIN_COUNT // 1).clip(upper=_BIN_COUNT - 1) + is_tied * sides * _BIN_COUNT


def _format_bin(column: Column, bins: pd.DataFrame, index: int) -> str:
    """Return the range of a bin. Its mean contribution is not that of any one value, such as its median."""
    lower, upper = (_format_value(column, bins[bound].iloc[index]) for bound in ("lower", "upper"))
    if lower == upper:
        return lower
    is_date = column.kind is ColumnKind.DATE
    if index == 0:
        return f"{upper} or {'earlier' if is_date else 'less'}"
    if index == len(bins) - 1:
        return f"{lower} or {'later' if is_date else 'more'}"
    return f"between {lower} and {upper}"


def _describe_missing_effect(
    model: FittedModel, column: Column, encoded: Array, contributions: Array, output: int
) -> str:
    """Return a sentence on the mean change in `contributions` where a number is missing, or "" if it is small."""
    if column.indicator_position is None:
        return ""
    is_missing = encoded[:, column.indicator_position] != 0
    if not (minority_count := min(is_missing.sum(), (~is_missing).sum())):
        return ""
    change = contributions[is_missing].mean() - contributions[~is_missing].mean()
    # The mean of few rows must also exceed two standard errors.
    if abs(change) <= max(_MIN_RANGE_RATIO, 2 / np.sqrt(minority_count)) * contributions.std():
        return ""
    return f" Where it is missing, {_describe_change(model, change, output)}."


def _describe_change(model: FittedModel, change: float, output: int) -> str:
    verb = "rise" if change > 0 else "fall"
    is_capped = abs(change) > np.log(_MAX_FACTOR)
    factor = f"more than {_MAX_FACTOR:,}" if is_capped else format_number(np.exp(abs(change)), 3)
    if (classes := model.task.classes) is not None:
        return f"the odds of {classes.tolist()[output]!r} {verb} by a factor of {factor}"
    is_multiplicative = model.task.likelihood.link_name == "log"
    return (
        f"the prediction {verb}s by {f'a factor of {factor}' if is_multiplicative else format_number(abs(change), 3)}"
    )


def _format_value(column: Column, value: float) -> str:
    if not column.is_continuous:
        return repr(column.levels[int(value)] or "missing")
    if column.kind is ColumnKind.DATE:
        return str(np.datetime_as_string(convert_to_datetimes(np.array([value])), "D")[0])
    return f"{value:.0f}" if 1000 <= value < 10_000 else format_number(value)  # a year has no separator


def _add_thresholds(page: HtmlPage, evaluation: Evaluation, label: Any) -> None:
    probabilities = evaluation.predictions["model"][:, np.searchsorted(evaluation.model.classes_, label)]
    is_positive = evaluation.y == label
    base_rate = evaluation.compute_mean(is_positive)
    precisions, recalls, thresholds = precision_recall_curve(
        is_positive, probabilities, sample_weight=evaluation.weights
    )
    # Each threshold is rounded first, so that the table holds for the printed value.
    listed_thresholds = {float(f"{thresholds[recalls[:-1] >= recall][-1]:.3g}") for recall in _RECALLS} | {0.5}
    rows = [["threshold", "rows flagged", "precision", "recall", "precision over chance"]]
    for threshold in sorted(listed_thresholds, reverse=True):
        if flagged_fraction := evaluation.compute_mean(probabilities >= threshold):
            hit_fraction = evaluation.compute_mean(is_positive & (probabilities >= threshold))
            precision = hit_fraction / flagged_fraction
            percentages = (f"{value:.1%}" for value in (flagged_fraction, precision, hit_fraction / base_rate))
            cells = [*percentages, f"{precision / base_rate:.1f}x"]
            rows += [[f"{threshold:g}", *cells]] if cells != rows[-1][1:] else []
    page.add_heading(f"Precision and recall of {label!r}")
    page.add_statement(
        f"{base_rate:.1%} of the held-out rows are {label!r}{_describe_weighting(evaluation)}. "
        "Flag a row if its probability reaches the threshold: "
        f"precision is the share of flagged rows that are {label!r}, and recall is the share of those that get flagged."
    )
    page.add_table(rows)
    (ax,) = create_panels(1, (9.0, 2.6))
    step = 1 + len(thresholds) // 500
    ax.plot(thresholds[::step], 100 * precisions[:-1:step], label="precision", drawstyle="steps-pre")
    ax.plot(thresholds[::step], 100 * recalls[:-1:step], label="recall", drawstyle="steps-pre")
    ax.axhline(100 * base_rate, color="0.6", linewidth=1, label="precision by chance")
    ax.set(xlabel=escape_mathtext(f"threshold on the probability of {label}"), ylabel="%", ylim=(0, 102))
    ax.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    page.add_figure(ax.figure, "Precision and recall by threshold")
