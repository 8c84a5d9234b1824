"""Confidence intervals by the profile likelihood: the values that a likelihood-ratio test does not reject."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from phifit.data.row_arguments import RowArguments
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.threads import ThreadPool, open_thread_pool
from phifit.fitting.calibration.epistemic_variance import build_member_problem
from phifit.fitting.data_loading import read_job
from phifit.fitting.estimates.degrees_of_freedom import count_error_dof, require_posterior
from phifit.fitting.fit_statistics import compute_checksums
from phifit.fitting.formulas.input_errors import read_sigma_x, solve_input_errors
from phifit.fitting.formulas.parameters import GroupValues, flatten_parameters, locate_in_theta, unflatten_parameters
from phifit.fitting.job import Job
from phifit.fitting.model import FittedModel
from phifit.fitting.options import FitOptions, require_probability
from phifit.graph.node import Array
from phifit.inference.noise import compute_student_bounds
from phifit.solvers.options import SolverOptions
from phifit.solvers.problem import Problem
from phifit.solvers.random_effects import solve_mixed_problem
from phifit.solvers.solve import NonFiniteModelError, solve_problem

_MAX_DEFAULT_COUNT = 200  # numbers; each costs about twenty fits, so more must be requested by name
_MAX_DOUBLING_COUNT = 14  # a profile that is still below the threshold 10,000 standard errors away is unbounded
_BOUND_TOLERANCE = 1e-6  # relative to the distance from the estimate
_MIXED_BOUND_TOLERANCE = 1e-3  # the same for random effects, whose fits are slower and less precise
_SLOPE_STEP_FRACTION = 0.1  # of the interval's half-width; a smaller step amplifies the solver's error
_MIN_IMPROVEMENT = 0.5  # of the deviance; a profile that falls further shows that the fit is a local minimum
_MAX_ESTIMATE_SHIFT = 0.25  # in standard errors; a smaller limit could mistake the solver's tolerance for other data
_MAX_DEVIANCE = 1e6  # replaces that of a value at which the model is not finite

# Maps a problem and initial parameters to the fitted parameters and their deviance, up to a constant.
type _Refit = Callable[[Problem, Array], tuple[Array, float]]


def profile_parameters(
    model: FittedModel,
    X: Any,
    y: Any,
    options: FitOptions,
    arguments: RowArguments,
    level: float,
    names: str | Sequence[str] | None,
) -> dict[str, Any]:
    """Return the interval of each parameter in `names`. X, y and `arguments` must be those of the fit."""
    level = require_probability(level, "level")
    names = _select_names(model, names)
    job = _read_training_job(model, X, y, options, arguments)
    network = model.ensemble.primary_member.network
    indexes, slopes = locate_in_theta(network)
    values = flatten_parameters(model.params)
    stderrs = flatten_parameters(model.stderr)
    is_selected = np.repeat([name in names for name in model.params], [*map(_count_numbers, model.params.values())])
    is_mixed = bool(model.ensemble.primary_member.variance_components)
    bounds = np.stack([values, values])
    with open_thread_pool(options.n_jobs) as thread_pool, np.errstate(all="ignore"):
        problem, theta, refit = _prepare_refit(model, job, arguments.sigma_x, thread_pool)
        theta, min_deviance = refit(problem, theta)
        shifts = np.abs(slopes * (theta[: len(network.theta)] - network.theta)[indexes])[indexes >= 0]
        if np.any(shifts > (_MAX_ESTIMATE_SHIFT * stderrs + _BOUND_TOLERANCE * np.abs(values))[indexes >= 0]):
            raise ValueError(
                "These rows give other estimates than params_: X differs from that of the fit, or the fit has not "
                "converged. Pass the same rows, in the same order."
            )
        for entry in np.flatnonzero(is_selected & (indexes >= 0)):
            index = indexes[entry]
            gradient = np.eye(1, len(network.theta), index)[0]
            dof = count_error_dof(model, gradient)
            threshold = float(compute_student_bounds(level, dof)[1])
            step = threshold * stderrs[entry] / abs(slopes[entry])
            if is_mixed and dof < math.inf:  # the likelihood ratio of a t statistic whose variance is profiled out
                threshold = math.sqrt((dof + 1) * math.log1p(threshold**2 / dof))
            threshold *= require_posterior(model).compute_weighting_factor(gradient)  # a profile fixes the weights
            profile = _Profile(partial(refit, replace(problem, fixed=[index])), index, theta, min_deviance)
            if is_mixed:
                profile.remove_slope(step)
            tolerance = _MIXED_BOUND_TOLERANCE if is_mixed else _BOUND_TOLERANCE
            limits = problem.lower[index], problem.upper[index]
            ends = np.array([profile.find_bound(threshold, step, limit, tolerance) for limit in limits])
            bounds[:, entry] = np.sort(values[entry] + slopes[entry] * (ends - network.theta[index]))
    lower, upper = (unflatten_parameters(side, model.params) for side in bounds)
    return {name: _pair_bounds(lower[name], upper[name]) for name in names}


def _count_numbers(value: Any) -> int:
    return int(np.size(np.asarray(value)))


def _pair_bounds(lower: Any, upper: Any) -> Any:
    if isinstance(lower, GroupValues):
        return GroupValues({label: (lower[label], upper[label]) for label in lower})
    return lower, upper


def _select_names(model: FittedModel, names: str | Sequence[str] | None) -> list[str]:
    if not model.params or len(model.ensemble.members) > 1:
        raise ValueError("profile_parameters needs a single model with the named parameters of a Function.")
    if names is None:
        if (count := len(flatten_parameters(model.params))) > _MAX_DEFAULT_COUNT:
            raise ValueError(f"The model has {count:,} parameters, each of which needs many fits. Pass `names`.")
        return list(model.params)
    names = [names] if isinstance(names, str) else list(names)
    if unknown_names := [name for name in names if name not in model.params]:
        raise ValueError(f"names has {unknown_names}, which are not among the parameters {list(model.params)}.")
    return names


def _read_training_job(model: FittedModel, X: Any, y: Any, options: FitOptions, arguments: RowArguments) -> Job:
    """Return the job of the given data, or raise ValueError if they differ from those of the fit."""
    statistics = model.summarize_rows()
    if model.task.likelihood.is_robust or model.task.likelihood.is_custom:
        raise ValueError(f"loss={options.loss!r} has no likelihood to profile. Use stderr_ or propagate_uncertainty.")
    if arguments.groups is not None or model.task.group_count:
        raise ValueError("A profile assumes independent rows, but the fit has groups. Use propagate_uncertainty.")
    has_input_errors = bool(statistics and statistics.has_input_errors)
    for name, is_expected, value in (
        ("sigma", bool(model.task.sigma), arguments.sigma),
        ("sigma_x", has_input_errors, arguments.sigma_x),
        ("exposure", model.task.exposure_scale is not None, arguments.exposure),
    ):
        if is_expected == (value is None):
            raise ValueError(f"{name} must be passed to profile_parameters if and only if it was passed to fit.")
    job = read_job(X, y, replace(options, max_time=None), arguments, schema=model.schema, task=model.task)
    checksums = statistics.checksums if statistics else None
    if checksums and isinstance(job.rows, InMemoryDataset) and compute_checksums(job.rows, model.task) != checksums:
        raise ValueError("y or its weights differ from those of the fit. Pass the same rows, in the same order.")
    return job


def _prepare_refit(
    model: FittedModel, job: Job, sigma_x: Any, thread_pool: ThreadPool
) -> tuple[Problem, Array, _Refit]:
    """Return the fitted problem, its solution, and the function that solves it again with a parameter fixed."""
    member = model.ensemble.primary_member
    problem = build_member_problem(member, model.task, job.rows, thread_pool)
    options = SolverOptions("lm", job.options.l2)
    theta = member.network.theta
    if member.variance_components:
        count_dispersion = member.variance_components.dispersion

        def refit_mixed(problem: Problem, theta: Array) -> tuple[Array, float]:
            result, components = solve_mixed_problem(
                problem, theta, options, model.task.copy_count, count_dispersion=count_dispersion
            )
            return result.theta, components.deviance

        return problem, theta, refit_mixed
    penalty = member.penalty or solve_problem(problem, theta, options).penalty
    if sigma_x is not None:
        fit = solve_input_errors(member, penalty, job, read_sigma_x(sigma_x, job), thread_pool)
        problem = fit.problem
        theta = fit.result.theta
        penalty = fit.result.penalty
    dispersion = require_posterior(model).dispersion
    if not 0 < dispersion < math.inf:
        raise ValueError("The fit is exact, so the noise that a profile needs is unknown. Pass sigma to fit.")

    def refit(problem: Problem, theta: Array) -> tuple[Array, float]:
        theta = solve_problem(problem, theta, replace(options, l2=penalty)).theta
        return theta, 2 * (problem.compute_loss(theta) + penalty(theta)) / dispersion

    return problem, theta, refit


class _Profile:
    """The minimum deviance as a function of `theta[index]`. Each fit starts from the path of the earlier ones."""

    def __init__(
        self, refit: Callable[[Array], tuple[Array, float]], index: int, theta: Array, min_deviance: float
    ) -> None:
        self._refit = refit
        self._index = index
        self._center = float(theta[index])
        self._min_deviance = min_deviance
        self._path = {self._center: theta}
        self._deviances = {self._center: 0.0}
        self._slope = 0.0

    def remove_slope(self, step: float) -> None:
        """Make the estimate the minimum. That of a nonlinear mixed model only approximately minimizes the deviance."""
        if 0 < (distance := _SLOPE_STEP_FRACTION * step) < math.inf:
            below, above = (self._compute_deviance(self._center + sign * distance) for sign in (-1, 1))
            self._slope = (above - below) / (2 * distance)

    def find_bound(self, threshold: float, step: float, limit: float, tolerance: float) -> float:
        """Return the value towards `limit` at which the root of the deviance reaches `threshold`, or else `limit`."""
        from scipy import optimize  # slow to import

        distance = step / 2 if 0 < step < math.inf else (abs(self._center) or 1.0) / 2
        inner = self._center
        for _ in range(_MAX_DOUBLING_COUNT):
            outer = self._center + float(np.clip(limit - self._center, -distance, distance))
            if self._compute_root(outer) >= threshold:
                return float(
                    optimize.brentq(
                        lambda value: self._compute_root(value) - threshold, inner, outer, xtol=tolerance * distance
                    )
                )
            if distance >= abs(limit - self._center):
                break
            inner = outer
            distance *= 2
        return limit

    def _compute_root(self, value: float) -> float:
        deviance = self._compute_deviance(value) - self._slope * (value - self._center)
        if deviance < -_MIN_IMPROVEMENT:
            raise ValueError(
                "The profile found a better fit, so the model is at a local minimum or has not converged. "
                "Fit it again from other initial values."
            )
        return math.sqrt(max(deviance, 0))

    def _compute_deviance(self, value: float) -> float:
        for start in [] if value in self._deviances else self._list_starts(value):
            start[self._index] = value
            with suppress(NonFiniteModelError):
                self._path[value], deviance = self._refit(start)
                self._deviances[value] = min(deviance - self._min_deviance, _MAX_DEVIANCE)
                break
        return self._deviances.setdefault(value, _MAX_DEVIANCE)

    def _list_starts(self, value: float) -> list[Array]:
        """Return the linear extrapolation of the two nearest solutions on the way to `value`, then the nearer one."""
        low, high = sorted((self._center, value))
        nearest, *others = sorted((point for point in self._path if low <= point <= high), key=lambda p: abs(p - value))
        theta = self._path[nearest]
        slopes = [(theta - self._path[point]) / (nearest - point) for point in others[:1]]
        return [*(theta + slope * (value - nearest) for slope in slopes), theta.copy()]
