"""The degrees of freedom of a fitted model, and the critical values that follow from them."""

import math

import numpy as np

from phifit.engine.threads import open_thread_pool
from phifit.fitting.fit_statistics import UndefinedStatisticError, explain_missing_edf
from phifit.fitting.formulas.parameters import locate_in_theta, unflatten_parameters
from phifit.fitting.job import Task
from phifit.fitting.model import FittedModel
from phifit.graph.node import Array
from phifit.inference.noise import compute_student_bounds
from phifit.inference.posterior import Posterior
from phifit.inference.satterthwaite import compute_mixed_critical_value, estimate_dof

_PENALIZED_DOF_TOLERANCE = 1e-4
_UNPENALIZED_DOF_TOLERANCE = 0.1  # the count is then a rank, and a category's redundant level adds rounding error


def require_posterior(model: FittedModel) -> Posterior:
    uncertainty = model.uncertainty
    if uncertainty.get_posterior() is None and uncertainty.sample:  # a large classifier computes none by itself
        with open_thread_pool() as thread_pool:
            uncertainty.fit_posterior(uncertainty.sample.scaled_rows, thread_pool, is_required=True)
    if (posterior := uncertainty.get_posterior()) is None:
        raise UndefinedStatisticError("This classifier was saved without its covariance. Request it before saving.")
    return posterior


def count_model_dof(model: FittedModel) -> float:
    """Return the effective number of parameters. Random effects are integrated out, and do not count."""
    if reason := explain_missing_edf(model.ensemble):
        raise UndefinedStatisticError(f"edf_ is undefined, since {reason}.")
    member = model.ensemble.primary_member
    posterior = require_posterior(model)
    if components := member.variance_components:
        is_common = ~posterior.is_unidentifiable
        for indexes in components.indexes:
            is_common[indexes] = False
        return float(is_common.sum())
    statistics = model.get_statistics()
    count = (
        statistics.observation_count
        * model.task.likelihood.observed_fraction
        * model.task.output_count
        / model.task.copy_count
    )
    dof = count - posterior.residual_dof
    tolerance = _PENALIZED_DOF_TOLERANCE if np.any(member.report.l2) else _UNPENALIZED_DOF_TOLERANCE
    return float(round(dof) if abs(dof - round(dof)) < tolerance else dof)


def count_dispersion_dof(task: Task, posterior: Posterior) -> float:
    """Return the degrees of freedom of the variance estimate, which are infinite if the dispersion is known."""
    if task.group_count:
        return task.group_count - 1
    likelihood = task.likelihood
    is_known = likelihood.dispersion or math.isclose(posterior.dispersion, likelihood.min_dispersion * task.copy_count)
    return math.inf if is_known else posterior.residual_dof


def count_error_dof(model: FittedModel, gradient: Array) -> float:
    """Return the degrees of freedom of the variance of `gradient @ theta`."""
    posterior = require_posterior(model)
    dof = count_dispersion_dof(model.task, posterior)
    if posterior.target_variances:
        return min(dof, posterior.target_variances.estimate_dof(gradient))
    components = model.ensemble.primary_member.variance_components
    return min(dof, estimate_dof(posterior, components, gradient)) if components else dof


def list_parameter_dofs(model: FittedModel) -> dict[str, float]:
    """Return the degrees of freedom of each named parameter. One with several numbers has those of its first."""
    if not model.params:
        return {}
    network = model.ensemble.primary_member.network
    indexes = unflatten_parameters(locate_in_theta(network)[0], model.params)
    positions = np.arange(len(network.theta))
    return {
        name: count_error_dof(model, 1.0 * (positions == np.asarray(index).flat[0])) for name, index in indexes.items()
    }


def compute_critical_value(model: FittedModel, gradient: Array, level: float) -> float:
    """Return the half-width, in standard errors, of the confidence interval of `gradient @ theta`."""
    dof = count_error_dof(model, gradient)
    if model.ensemble.primary_member.variance_components:
        return compute_mixed_critical_value(level, dof)
    return float(compute_student_bounds(level, dof)[1])
