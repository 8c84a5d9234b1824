"""The result of a fit, and everything that is computed from it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from phifit.data.frames import build_frame_like
from phifit.data.inputs import read_input
from phifit.data.row_arguments import read_exposure, read_sigma
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.predictor import Predictor
from phifit.engine.program import Executor
from phifit.features.base import FeatureFunction
from phifit.features.ode.feature import ODE
from phifit.features.scaled_tensor import Branch
from phifit.fitting.calibration.uncertainty import Uncertainty
from phifit.fitting.coupling import RowCoupling
from phifit.fitting.data_loading import require_columns
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.explain.components import compute_branch_contributions, evaluate_branches
from phifit.fitting.explain.gradient import build_jacobian_graph, compute_numerical_gradient, compute_tree_gradient
from phifit.fitting.explain.shapley import Explainer, list_player_names
from phifit.fitting.explain.summary import format_summary
from phifit.fitting.fit_statistics import FitStatistics, UndefinedStatisticError, compute_statistics, evaluate_rows
from phifit.fitting.formulas.parameters import compute_parameter_covariance
from phifit.fitting.grouped_fit import encode_grouped_rows
from phifit.fitting.job import Task
from phifit.fitting.options import require_probability
from phifit.fitting.sequences import has_other_size, predict_at_other_size, remove_padding
from phifit.fitting.weights import require_exposure_support
from phifit.graph.layout import reshape
from phifit.graph.node import Array, Node
from phifit.solvers.loop import Report


@dataclass(eq=False, repr=False)
class FittedModel:
    """A fitted regression or classification model. Methods take raw inputs and return the target's raw units.

    Parameters
    ----------
    estimator_name : str
        The name of the model in error messages and in the summary.
    is_automatic : bool
        Whether the features were selected automatically.
    ensemble : Ensemble
        The members and their weights.
    task : Task
        The likelihood, and the target's units or classes.
    uncertainty : Uncertainty
        The posterior and the calibration of intervals.
    explainer : Explainer
        The background of Shapley values.
    features : FeatureFunction
        The fitted feature functions of all members.
    report : Report
        The solver, the termination reason and the loss history.
    params, stderr : dict
        The parameters of formulas by name, and their standard errors.
    covariance : array or None
        The covariance of `params`, in the same order, or None if `get_covariance` computes it on demand.
    coupling : RowCoupling or None
        Set if the output for one row depends on the other rows.
    rng : Generator
        The random state from which `update_model` continues.
    statistics : FitStatistics or None
        The result of `get_statistics`, once it has been computed.
    evaluated_rows : InMemoryDataset or None
        Until then, the outputs and targets of a table that is too large for the calibration sample.

    Attributes
    ----------
    schema : Schema
        The encoding of X.
    dtype : {"float32", "float64"}
        The precision of predictions.
    gradient_predictor : Predictor or None
        Maps encoded rows to gradients. It is built at its first use.
    has_groups : bool
        Whether a parameter has a value for each group.
    ode_constants : list of ConstantColumns
        The columns that each differential equation requires to be constant in time.
    untraced_reason : str or None
        Why the graph contains untraced Python code, if it does.
    """

    estimator_name: str
    is_automatic: bool
    ensemble: Ensemble
    task: Task
    uncertainty: Uncertainty
    explainer: Explainer
    features: FeatureFunction
    report: Report
    params: dict[str, Any]
    stderr: dict[str, Any]
    covariance: Array | None
    coupling: RowCoupling | None
    rng: np.random.Generator
    statistics: FitStatistics | None = None
    evaluated_rows: InMemoryDataset | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        network = self.ensemble.primary_member.network
        self.schema = network.schema
        self.untraced_reason = network.untraced_reason
        self.has_groups = bool(self.params and self.features.find_group_keys())
        self.ode_constants = [
            f.fitted_constants for _, f in self.features.walk_functions() if isinstance(f, ODE) and f.fitted_constants
        ]
        self.dtype = self.ensemble.dtype
        self.gradient_predictor: Predictor | None = None
        self.features.make_read_only()

    def __getstate__(self) -> dict[str, Any]:
        self.summarize_rows()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.features.make_read_only()  # a pickled or copied feature function is writable

    @cached_property
    def predictor(self) -> Predictor:
        """The map from encoded rows to predictions in the task's units."""
        reports = self.member_reports
        executor = _choose_executor(reports[0]) if len(reports) == 1 else "native"
        return Predictor(self._build_response_graph(), self.dtype, executor)

    @property
    def member_reports(self) -> list[Report]:
        """The report of each member, in descending order of weight."""
        members = sorted(self.ensemble.members, key=lambda member: -member.weight)
        return [member.report for member in members]

    @property
    def is_traced(self) -> bool:
        """Whether the graph contains no untraced Python code."""
        return not self.untraced_reason

    def summarize_rows(self) -> FitStatistics | None:
        """Compute `statistics` on first use. They are None for a model that release 0.1.0 saved."""
        if self.statistics is None and (sample := self.uncertainty.sample):
            is_complete = abs(sample.expansion_factor - 1) < 1e-9
            rows = evaluate_rows(self.ensemble, sample.rows) if is_complete else self.evaluated_rows
            self.statistics = compute_statistics(self.ensemble, self.task, sample.scaled_rows, rows)
            self.evaluated_rows = None
        return self.statistics

    def get_statistics(self) -> FitStatistics:
        if not (statistics := self.summarize_rows()):
            raise UndefinedStatisticError("This model was saved by release 0.1.0, which stored no fit statistics.")
        return statistics

    def get_covariance(self) -> Array:
        """Return the covariance of `params`."""
        if self.covariance is not None:
            return self.covariance
        posterior = self.uncertainty.get_posterior()
        assert posterior
        return compute_parameter_covariance(self.ensemble.primary_member.network, posterior, self.stderr)

    def require_traced(self, message: str) -> None:
        """Raise ValueError with `message`, formatted with `reason`, unless `is_traced`."""
        if not self.is_traced:
            raise ValueError(message.format(reason=self.untraced_reason))

    def encode(self, X: Any, unknown_masks: dict[int, Array] | None = None) -> Array:
        """Return the encoded X, for a model with one target for each row. See `Schema.encode`."""
        if self.task.is_per_step:
            raise ValueError("Intervals, gradients and explanations do not support per-step targets. Use predict.")
        return self._encode_rows(X, unknown_masks)

    def predict(self, X: Any, n_jobs: int | None = None, device: str = "cpu", *, exposure: Any = None) -> Any:
        """Return the predicted values, or the most probable classes."""
        responses = self._compute_responses(X, n_jobs, device)
        if exposure is not None:
            responses = (responses.T * self._read_exposure(exposure, len(responses))).T
        classes = self.task.classes
        if self.task.likelihood.is_multilabel:
            predictions = (responses > 0.5).astype(int)
        else:
            predictions = self._convert_to_target(responses) if classes is None else classes[responses.argmax(axis=-1)]
        return remove_padding(X, predictions) if self.task.is_per_step else predictions

    def predict_proba(self, X: Any, n_jobs: int | None = None, device: str = "cpu") -> Any:
        """Return the probability of each class, normalized in float64."""
        responses = self._compute_responses(X, n_jobs, device).astype(float, copy=False)
        totals = 1.0 if self.task.likelihood.is_multilabel else responses.sum(axis=-1, keepdims=True)
        probabilities = responses / totals
        return remove_padding(X, probabilities) if self.task.is_per_step else probabilities

    def predict_encoded(self, encoded: Array, n_jobs: int | None = None) -> Array:
        """Return the values or class probabilities, `(rows, outputs)`, for the result of `encode`."""
        return self._convert_to_raw(self.predictor(encoded, n_jobs))

    def predict_with_std(
        self, X: Any, n_jobs: int | None = None, device: str = "cpu", *, noise: bool = True, exposure: Any = None
    ) -> tuple[Array, Array]:
        """Return the prediction, and the standard deviation of a new observation or, without `noise`, of the mean."""
        unknown_masks: dict[int, Array] = {}
        encoded = self.encode(X, unknown_masks)
        factors, exposures = self._read_interval_exposure(exposure, len(encoded), noise=noise)
        std = self.uncertainty.compute_std(encoded, unknown_masks, noise=noise, exposures=exposures)
        prediction = self._convert_to_target(factors * self.predictor(encoded, n_jobs, device))
        return prediction, self._squeeze_targets(factors * std * self.task.target_scaling.scale)

    def predict_interval(
        self, X: Any, level: float, *, noise: bool = True, sigma: Any = None, exposure: Any = None
    ) -> tuple[Array, Array]:
        """Return the bounds of the prediction interval or, without `noise`, of the confidence interval."""
        unknown_masks: dict[int, Array] = {}
        encoded = self.encode(X, unknown_masks)
        level = require_probability(level, "level")
        if sigma is not None:
            if not noise:
                raise ValueError("sigma is the noise of new observations and requires noise=True, got noise=False.")
            sigma = read_sigma(sigma, len(encoded), self.task.output_count) / self.task.target_scaling.scale
        factors, exposures = self._read_interval_exposure(exposure, len(encoded), noise=noise)
        lower, upper = factors * self.uncertainty.compute_interval(
            encoded, unknown_masks, level, noise=noise, sigma=sigma, exposures=exposures
        )
        return self._convert_to_target(lower), self._convert_to_target(upper)

    def compute_gradient(self, X: Any, n_jobs: int | None = None, device: str = "cpu") -> Array:
        """Return the derivative of the prediction with respect to X, `(rows, inputs)` or `(rows, outputs, inputs)`."""
        encoded = self.encode(X)
        task = self.task
        if self.coupling:
            raise ValueError(
                f"gradient is undefined: the result of {self.features!r} for a row depends on the other rows."
            )
        if self.is_traced:
            if self.gradient_predictor is None:
                graph = build_jacobian_graph(self._build_response_graph(), encoded.shape[1:])
                self.gradient_predictor = Predictor(graph, "float64", _choose_executor(self.report))
            gradient = self.gradient_predictor(encoded, n_jobs, device)
            gradient = gradient + compute_tree_gradient(self.ensemble, task.likelihood.apply_inverse_link, encoded)
        else:
            gradient = compute_numerical_gradient(self._build_response_graph(), encoded)
        gradient = gradient[..., : self.schema.shape[-1]]
        if task.classes is None:
            gradient = (gradient.T * task.target_scaling.scale[:, None]).T
        return gradient[:, -1] if task.output_count == 1 else gradient

    def compute_components(self, X: Any) -> Any:
        """Return a data frame with the contribution of each top-level branch to the prediction before the link."""
        encoded = self.encode(X)
        task = self.task
        labels = task.output_labels
        weights, _ = self.compute_readout()
        return build_frame_like(
            compute_branch_contributions(self.features, weights, self.schema, encoded, labels), like=X
        )

    def compute_shap_values(self, X: Any, n_jobs: int | None = None) -> Any:
        """Return a data frame with the Shapley values and the baseline of the prediction before the link."""
        values, baseline = self.explain_encoded(self.encode(X), n_jobs)
        names = [f"{name} (input)" if name == "baseline" else name for name in list_player_names(self.schema)]
        columns: dict[str, Array] = {}
        for output, label in enumerate(self.task.output_labels):
            suffix = f": {label}" if self.task.output_count > 1 else ""
            columns |= {name + suffix: values[:, index, output] for index, name in enumerate(names)}
            columns[f"baseline{suffix}"] = np.full(len(values), baseline[output])
        return build_frame_like(columns, like=X)

    def explain_encoded(self, encoded: Array, n_jobs: int | None = None) -> tuple[Array, Array]:
        """Return the Shapley values `(rows, inputs, outputs)` and the baseline, for the result of `encode`."""
        self._require_explainable(ValueError)
        scaling = self.task.output_scaling
        values = self.explainer.compute_values(encoded, n_jobs)
        return values * scaling.scale, scaling.shift + scaling.scale * self.explainer.baseline

    def compute_importances(self) -> Array:
        """Return each input's share of the mean absolute Shapley values. Raise AttributeError if there are none."""
        self._require_explainable(AttributeError)
        magnitudes = self.explainer.mean_magnitudes.sum(axis=1)
        return np.reshape(magnitudes / (magnitudes.sum() or 1.0), self.schema.shape)

    def evaluate_branches(self, encoded: Array) -> list[tuple[Branch, Array]]:
        """Return each top-level branch of `features` with its values, for the result of `encode`."""
        return evaluate_branches(self.features, self.schema, encoded)

    def compute_readout(self) -> tuple[Array, Array]:
        """Return the weights `(features, outputs)` and the intercepts, read-only because predictions use the graph."""
        weights, intercepts = self.ensemble.compute_readout_weights(self.task)
        weights.flags.writeable = False
        intercepts.flags.writeable = False
        return weights, intercepts

    def summarize(self) -> str:
        """Return the structure, the columns, the parameters with their standard errors and the report as text."""
        posterior = self.uncertainty.get_posterior()
        return format_summary(self.estimator_name, self.ensemble, self.task, self.report, posterior, self.stderr)

    def build_prediction_graph(self) -> Node:
        """Return the graph from an encoded row to its prediction in raw units, or to its class probabilities."""
        response = self._build_response_graph()
        task = self.task
        if task.classes is not None:
            return response
        shape = response.shape[:-1] if task.is_1d else task.image_shape or response.shape
        return reshape(response * task.target_scaling.scale + task.target_scaling.shift, shape)

    def _build_response_graph(self) -> Node:
        """Return the ensemble's output after the inverse link, in the task's units."""
        return self.task.likelihood.apply_inverse_link(self.ensemble.build_output())

    def _read_exposure(self, exposure: Any, row_count: int) -> Array:
        require_exposure_support(self.task.likelihood.is_nonnegative)
        return np.asarray(read_exposure(exposure, row_count))

    def _read_interval_exposure(self, exposure: Any, row_count: int, *, noise: bool) -> tuple[Any, Array | float]:
        """Return the factors that convert rates to totals, and the exposures relative to the training rows' mean."""
        task = self.task
        if exposure is None:
            return 1.0, 1 / (task.exposure_scale or 1.0)
        factors = self._read_exposure(exposure, row_count)[:, None]
        if noise and task.exposure_scale is None and task.weight_scale != 1:
            raise ValueError(
                "The noise at a given exposure is unknown, since the model was fitted with sample_weight, "
                "whose scale is arbitrary. Pass exposure to fit."
            )
        return factors, np.where(factors > 0, factors / (task.exposure_scale or 1.0), 1.0)

    def _require_explainable(self, error_type: type[Exception]) -> None:
        reason = self.explainer.find_obstacle()
        if self.coupling:
            reason = f"the result of {self.features!r} for a row depends on the other rows"
        elif self.task.is_per_step:
            reason = "it has a target for each step"
        if reason:
            raise error_type(f"The model has no Shapley values or importances, because {reason}.")

    def _encode_rows(self, X: Any, unknown_masks: dict[int, Array] | None = None) -> Array:
        require_columns(self.is_automatic, getattr(X, "ndim", 2) == 1)
        if self.has_groups:
            encoded = encode_grouped_rows(X, self.features, self.schema, self.estimator_name, unknown_masks)
        else:
            encoded = self.schema.encode(X, self.estimator_name, unknown_masks)
            if self.coupling:
                self.coupling.require_consistent(encoded)
        for constants in self.ode_constants:
            constants.validate_rows(X, encoded, self.schema)
        return encoded

    def _compute_responses(self, X: Any, n_jobs: int | None, device: str) -> Array:
        if len(self.schema.shape) > 1 and has_other_size(table := read_input(X), self.schema, self.features):
            return predict_at_other_size(self.ensemble, self.task, table)
        return self.predictor(self._encode_rows(X), n_jobs, device)

    def _convert_to_raw(self, responses: Array) -> Array:
        task = self.task
        values: Array = responses * task.target_scaling.scale + task.target_scaling.shift
        if (
            bounds := task.likelihood.lower_bounds
        ) is not None:  # a clipped value is exactly zero, whatever the rounding
            values[responses <= np.multiply(bounds, 1 - 1e-6)] = 0
        return values

    def _convert_to_target(self, responses: Array) -> Array:
        """Return `responses` in the units and the shape of y."""
        if self.task.image_shape and responses.ndim > 2:  # images of another size, whose elements share one scale
            scaling = self.task.target_scaling
            return np.asarray(responses * scaling.scale[0] + scaling.shift[0])
        return self._squeeze_targets(self._convert_to_raw(responses))

    def _squeeze_targets(self, values: Array) -> Array:
        if self.task.image_shape:
            return values.reshape(-1, *self.task.image_shape)
        return values[..., 0] if self.task.is_1d else values


def _choose_executor(report: Report) -> Executor:
    """Return the executor for predictions. A small fit's kernel cannot predict, and planning another would dominate."""
    return "numpy" if report.is_small_fit else report.executor
