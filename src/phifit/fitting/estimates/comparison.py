"""The log likelihood and AIC of a model, and the test of one model against another that is nested in it."""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.frames import build_frame_like
from phifit.fitting.estimates.degrees_of_freedom import (
    count_dispersion_dof,
    count_model_dof,
    list_parameter_dofs,
    require_posterior,
)
from phifit.fitting.fit_statistics import UndefinedStatisticError
from phifit.fitting.job import Task
from phifit.fitting.model import FittedModel

_MAX_UNSHRUNK_DOF_LOSS = 0.1  # a penalty that removes more degrees of freedom invalidates the tests
_MIN_DOF_DIFFERENCE = 0.5  # models with closer parameter counts are not nested
_MAX_DEVIANCE_INCREASE = 0.05  # a larger model that fits worse by more than this does not contain the smaller one


def get_log_likelihood(model: FittedModel) -> float:
    log_likelihood = model.get_statistics().log_likelihood
    if isinstance(log_likelihood, str):
        raise UndefinedStatisticError(f"The log likelihood of this model is undefined: {log_likelihood}.")
    return log_likelihood


def compute_aic(model: FittedModel) -> float:
    return -2 * get_log_likelihood(model) + 2 * _count_parameters(model)


def compare_models(models: Sequence[FittedModel]) -> Any:
    """Return a frame with a row for each model, and the test of each against the previous one."""
    log_likelihoods = [get_log_likelihood(model) for model in models]
    for number, model in enumerate(models[1:], 2):
        _require_comparable(models[0], model, number)
    tests = [_test_pair(pair, number) for number, pair in enumerate(pairwise(models), 2)]
    return build_frame_like(
        {
            "model": np.array([repr(model.features) for model in models]),
            "edf": np.array([count_model_dof(model) for model in models]),
            "log_likelihood": np.array(log_likelihoods),
            "aic": np.array([compute_aic(model) for model in models]),
            "p_value": np.array([math.nan, *tests]),
        }
    )


def _count_parameters(model: FittedModel) -> float:
    return count_model_dof(model) + model.get_statistics().nuisance_count


def _require_comparable(first: FittedModel, other: FittedModel, number: int) -> None:
    checksums = [model.get_statistics().checksums for model in (first, other)]
    assert checksums[0] and checksums[1]
    if checksums[0][0] != checksums[1][0]:
        raise ValueError(
            f"Models 1 and {number} were fitted to different values of y, so their likelihoods are not comparable. "
            "Fit both to the same rows, in the same order and unit."
        )
    if len({(model.task.is_count, model.task.classes is None) for model in (first, other)}) > 1:
        raise ValueError(f"Models 1 and {number} are not comparable: one has a density and the other probabilities.")


def _test_pair(pair: Sequence[FittedModel], number: int) -> float:
    """Return the p-value of the hypothesis that the smaller model suffices, or NaN if there is no valid test."""
    smaller, larger = sorted(pair, key=_count_parameters)
    dof = _count_parameters(larger) - _count_parameters(smaller)
    deviance = _compute_deviance(smaller, larger)
    if dof < _MIN_DOF_DIFFERENCE and not (_is_shrunk(smaller) or _is_shrunk(larger)):
        return math.nan
    if reason := _explain_invalid_test(smaller, larger, deviance):
        warnings.warn(
            f"Model {number} has no p_value against model {number - 1}, since {reason}.",
            skip_file_prefixes=(PACKAGE_DIRECTORY,),
        )
        return math.nan
    deviance = max(deviance, 0.0)
    member = larger.ensemble.primary_member
    if member.variance_components:
        return _test_mixed_pair(smaller, larger, deviance, dof)
    posterior = require_posterior(larger)
    error_dof = count_dispersion_dof(larger.task, posterior)
    if error_dof == math.inf:
        return float(special.chdtrc(dof, deviance))
    if member.likelihood.min_dispersion:  # overdispersed counts
        return float(special.fdtrc(dof, error_dof, deviance / dof))
    return _test_variance_ratio(deviance, dof, error_dof, error_dof + count_model_dof(larger))


def _compute_deviance(smaller: FittedModel, larger: FittedModel) -> float:
    """Return twice the log likelihood ratio. For counts, it is that of quasi-likelihoods at the larger's dispersion."""
    deviance = 2 * (get_log_likelihood(larger) - get_log_likelihood(smaller)) / larger.task.copy_count
    if not (poisson_dispersion := larger.ensemble.primary_member.likelihood.min_dispersion * larger.task.copy_count):
        return deviance
    smaller_term, larger_term = (
        components.log_determinant if (components := model.ensemble.primary_member.variance_components) else 0.0
        for model in (smaller, larger)
    )
    determinant_term = smaller_term - larger_term
    return determinant_term + (deviance - determinant_term) * poisson_dispersion / require_posterior(larger).dispersion


def _test_variance_ratio(deviance: float, dof: float, error_dof: float, count: float) -> float:
    """Return the p-value of the F test whose likelihood ratio, on `count` observations, is `deviance`."""
    with np.errstate(all="ignore"):
        return float(special.fdtrc(dof, error_dof, np.expm1(deviance / count) * error_dof / np.float64(dof)))


def _test_mixed_pair(smaller: FittedModel, larger: FittedModel, deviance: float, dof: float) -> float:
    """Return the p-value of a likelihood-ratio test between models with random effects."""
    if larger.get_statistics().nuisance_count > smaller.get_statistics().nuisance_count:
        # A variance of zero is on the boundary, so the statistic is an equal mixture of two chi-squares.
        return float(special.chdtrc(dof, deviance) + (special.chdtrc(dof - 1, deviance) if dof > 1 else 0)) / 2
    dofs = list_parameter_dofs(larger)
    group_dof = min([dofs[name] for name in dofs if _is_added(name, smaller, larger)] or dofs.values())
    return _test_variance_ratio(deviance, dof, max(group_dof - dof, 1), group_dof + 1)


def _is_added(name: str, smaller: FittedModel, larger: FittedModel) -> bool:
    """Return whether the parameter has more free entries in `larger` than in `smaller`."""
    counts = [np.count_nonzero(np.asarray(model.stderr.get(name, 0))) for model in (smaller, larger)]
    return bool(counts[1] > counts[0])


def _explain_invalid_test(smaller: FittedModel, larger: FittedModel, deviance: float) -> str | None:
    models = smaller, larger
    if any(model.task.group_count for model in models):
        return "the test assumes independent rows, and the fit has groups; model them with random=True"
    if any(map(_is_shrunk, models)):
        return "the penalty was chosen from the data; fit both with l2=0"
    if not _has_same_noise(smaller.task, larger.task) or len({m.get_statistics().checksums for m in models}) > 1:
        return "their losses or weights differ; compare aic"
    if deviance < -_MAX_DEVIANCE_INCREASE:
        return "the larger one fits worse: they are not nested, or it is at a local minimum"
    return None


def _has_same_noise(first: Task, second: Task) -> bool:
    """Return whether two tasks have the same family, Tweedie power and scale of `sigma`."""
    tasks = first, second
    families = {
        (task.likelihood.is_gaussian or type(task.likelihood), getattr(task.likelihood, "power", None))
        for task in tasks
    }
    first_sigmas, second_sigmas = ((task.sigma or 0.0) * task.target_scaling.scale for task in tasks)
    return len(families) == 1 and np.allclose(first_sigmas, second_sigmas, atol=0)


def _is_shrunk(model: FittedModel) -> bool:
    """Return whether a penalty removes degrees of freedom, other than the redundant level of each category."""
    member = model.ensemble.primary_member
    if member.variance_components or not np.any(member.report.l2):
        return False
    redundant_count = sum(bool(column.levels) for column in model.schema.columns) * model.task.output_count
    size: float = member.network.parameter_table.size - redundant_count
    if model.task.likelihood.link_name == "softmax":  # one class is redundant too
        size *= 1 - 1 / model.task.output_count
    return count_model_dof(model) < size - _MAX_UNSHRUNK_DOF_LOSS
