"""Tables of held-out error metrics for a model and its baselines."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import mean_tweedie_deviance, roc_auc_score

from phifit.cli.evaluation import INTERVAL_LEVEL, Evaluation
from phifit.data.files.messages import format_count
from phifit.estimators.classifier import Classifier
from phifit.forecasting.backtest import Backtest
from phifit.graph.node import Array

# The negative binomial is scored by the Poisson deviance, since each model has its own dispersion.
_DEVIANCE_POWERS = {"poisson": 1.0, "negative_binomial": 1.0, "tweedie": 1.5, "gamma": 2.0}


@dataclass(frozen=True)
class ScoreTable:
    """Formatted cells, of which the first row and the first column are headers."""

    rows: list[list[str]]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = (
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in self.rows
        )
        return "\n".join(line.rstrip() for line in lines)


def build_score_table(evaluation: Evaluation) -> ScoreTable:
    """Return the weighted scores of the model and its baselines."""
    format_scores = _format_class_scores if isinstance(evaluation.model, Classifier) else _format_regression_scores
    scores = {name: format_scores(evaluation, name) for name in evaluation.predictions}
    header = [_format_heading(evaluation.y), *scores["model"]]
    return ScoreTable([header, *([name, *cells.values()] for name, cells in scores.items())])


def compute_mean_error(evaluation: Evaluation, name: str) -> float:
    return evaluation.compute_mean(np.abs(evaluation.predictions[name] - evaluation.y))


def compute_accuracy(evaluation: Evaluation, name: str) -> float:
    predicted = evaluation.model.classes_[evaluation.predictions[name].argmax(axis=1)]
    return evaluation.compute_mean(predicted == evaluation.y)


def _format_regression_scores(evaluation: Evaluation, name: str) -> dict[str, str]:
    predicted = evaluation.predictions[name]
    cells = dict(zip(("RMSE", "MAE"), _format_errors(predicted, evaluation.y, evaluation.weights), strict=True))
    if power := _DEVIANCE_POWERS.get(evaluation.model.loss):
        exposures = evaluation.exposures
        rates = np.maximum(predicted / exposures, 1e-100)
        weights = evaluation.weights * (exposures if power < 2 else 1)
        deviance = mean_tweedie_deviance(evaluation.y / exposures, rates, sample_weight=weights, power=power)
        # The mean over rows, unlike that over exposures, does not depend on the unit of a Poisson exposure.
        cells["deviance"] = format_number(deviance * weights.sum() / evaluation.weights.sum())
    coverage = evaluation.coverages.get(name)
    return cells | {f"in {INTERVAL_LEVEL:.0%} interval": "" if coverage is None else f"{coverage:.1%}"}


def _format_class_scores(evaluation: Evaluation, name: str) -> dict[str, str]:
    probabilities = evaluation.predictions[name]
    true_indexes = np.searchsorted(evaluation.model.classes_, evaluation.y)
    log_losses = -np.log(np.maximum(probabilities[np.arange(len(true_indexes)), true_indexes], 1e-15))
    cells = {
        "accuracy": f"{compute_accuracy(evaluation, name):.1%}",
        "log loss": format_number(evaluation.compute_mean(log_losses)),
    }
    if probabilities.shape[1] == len(set(true_indexes)) == 2:
        cells["AUC"] = f"{roc_auc_score(true_indexes, probabilities[:, 1], sample_weight=evaluation.weights):.3f}"
    return cells


def compute_forecast_scores(backtest: Backtest) -> ScoreTable:
    return ScoreTable(
        [
            [_format_heading(backtest.actual), "RMSE", "MAE", f"in {100 * backtest.level:g}% interval"],
            ["model", *_format_errors(backtest.prediction, backtest.actual), f"{backtest.coverage:.1%}"],
            ["naive", *_format_errors(backtest.naive, backtest.actual), ""],
        ]
    )


def _format_heading(y: Array) -> str:
    return f"On {format_count(len(y), 'held-out row')}"


def _format_errors(predicted: Array, y: Array, weights: Array | None = None) -> list[str]:
    errors = np.abs(predicted - y)
    return [format_number(np.average(errors**power, weights=weights) ** (1 / power)) for power in (2, 1)]


def format_number(value: float, digit_count: int = 4) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.{digit_count}g}"
