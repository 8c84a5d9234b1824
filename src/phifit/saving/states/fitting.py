"""The stored states of `Regressor` and `Classifier`."""

import copy
from collections.abc import Mapping
from operator import attrgetter

import numpy as np

from phifit.estimators.classifier import Classifier
from phifit.estimators.estimator import Estimator
from phifit.estimators.regressor import Regressor
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.explain.background import Background
from phifit.fitting.explain.shapley import Explainer
from phifit.fitting.fit_statistics import FitStatistics
from phifit.fitting.formulas.parameters import GroupValues
from phifit.fitting.job import Task
from phifit.fitting.model import FittedModel
from phifit.saving.state import State, map_keys
from phifit.solvers.likelihoods import CustomLoss

_PARAMETER_KEYS = map_keys(
    "features readout loss solver l2 ensemble max_iter max_time tol early_stopping batch_size learning_rate dtype "
    "n_jobs random_state verbose monotone warm_start frozen_layers"
)
_CALLBACK_ATTRIBUTES = ("_skl_callbacks", "_skl_callbacks_to_teardown", "_callback_fit_ctx", "_parent_callback_ctx")


def _reset_local_settings(estimator: Estimator) -> None:
    estimator.device = "cpu"  # the machine that loads the file may have no GPU
    estimator.checkpoint_path = None  # a model file must not choose where a fit writes


def _remove_code(estimator: Estimator) -> Estimator:
    """Return a copy without callbacks, which has the trace of its loss in place of a function."""
    copied: Estimator = copy.copy(estimator)
    for name in _CALLBACK_ATTRIBUTES:
        copied.__dict__.pop(name, None)
    likelihood = estimator.model_.task.likelihood
    if callable(estimator.loss) and isinstance(likelihood, CustomLoss):
        copied.set_params(loss=likelihood.loss)
    return copied


def _summarize_rows(model: FittedModel) -> FittedModel:
    model.summarize_rows()
    return model


def _declare_estimator(tag: str, cls: type[Estimator], extra_keys: Mapping[str, str]) -> State:
    """Return an estimator's state. The model is first, since user code in a parameter reuses the model's traces."""
    return State(
        tag,
        cls,
        {"model": "model_", **_PARAMETER_KEYS, **extra_keys},
        derived=("device", "checkpoint_path"),
        before_save=_remove_code,
        after_load=_reset_local_settings,
    )


STATES = [
    _declare_estimator("Regressor", Regressor, map_keys("quantile tweedie_power")),
    _declare_estimator("Classifier", Classifier, map_keys("class_weight")),
    State(
        "fit.FittedModel",
        FittedModel,
        map_keys(
            "estimator_name is_automatic ensemble task uncertainty explainer features report params stderr "
            "covariance rng",
            row_coupling="coupling",
            statistics="statistics",
        ),
        derived=(
            "schema",
            "dtype",
            "predictor",
            "gradient_predictor",
            "untraced_reason",
            "has_groups",
            "ode_constants",
            "evaluated_rows",
        ),
        before_save=_summarize_rows,
        after_load=attrgetter("predictor"),  # so that an inconsistent graph fails to load, and not to predict
    ),
    State(
        "fit.Statistics",
        FitStatistics,
        map_keys("observation_count checksums log_likelihood nuisance_count input_range has_input_errors"),
    ),
    State(
        "fit.GroupValues",
        GroupValues,
        map_keys("values", labels="keys"),
        to_values=lambda groups: {"labels": tuple(groups), "values": np.asarray(groups)},
        from_values=lambda stored: GroupValues(zip(stored["labels"], stored["values"].tolist(), strict=True)),
    ),
    State(
        "fit.Explainer",
        Explainer,
        map_keys("ensemble background"),
        to_values=lambda explainer: {"ensemble": explainer.ensemble, "background": explainer.background},
        from_values=lambda values: Explainer(values["ensemble"], values["background"]),
        derived=("_source", "baseline", "mean_magnitudes", "_games"),
    ),
    State("fit.Background", Background, map_keys("rows weights")),
    State("fit.Ensemble", Ensemble, map_keys("members offset"), derived=("out_of_fold", "refit")),
    State(
        "fit.Task",
        Task,
        map_keys(
            "target classes class_weights sigma weight_scale copy_count likelihood output_scaling target_scaling is_1d "
            "target_names image_shape exposure_scale group_count has_varying_sigma"
        ),
    ),
]
