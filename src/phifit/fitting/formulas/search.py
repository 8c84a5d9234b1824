"""Fits a formula whose initial values are missing, or lead to a fit that looks like a local minimum."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import lapack

from phifit.data.missing_targets import impute_targets
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.ode.primitives import find_solutions
from phifit.engine.program import run_once
from phifit.engine.threads import ThreadPool
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterGroup, ParameterTable
from phifit.fitting.averaging import fit_ensemble
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.formulas.group_restarts import restart_poor_groups
from phifit.fitting.formulas.parameters import find_formula_parameters
from phifit.fitting.grouped_fit import list_parameters
from phifit.fitting.initialization import initialize_network
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.network import Network
from phifit.graph.layout import flatten
from phifit.graph.linearity import is_linear_in_parameters
from phifit.graph.node import Array, Node, parameter
from phifit.graph.products import MATMUL
from phifit.graph.traversal import sort_topologically
from phifit.solvers.likelihoods import Likelihood, SquaredLoss
from phifit.solvers.loop import TerminationReason
from phifit.solvers.raw_units import can_use_raw_units
from phifit.solvers.solve import NonFiniteModelError

if TYPE_CHECKING:
    from phifit.solvers.search.optima import Rival

_MAX_PARAMETER_COUNT = 60  # including the readout's; the cost of a candidate is quadratic in it
_MAX_ROW_COUNT = 50_000
_MAX_GROUP_ROUND_COUNT = 3  # each round of restarts improves the common parameters, which reveals further poor groups
# A search takes tens of milliseconds. These limits trade that against accepting a local minimum.
_MAX_UNEXPLAINED_FRACTION = 0.5  # of the target's variance
_UNEXPLAINED_FRACTION_PER_DOF = 0.004  # above it, a fit to few rows is loose, and gets a stricter test
_MAX_LOOSE_FIT_AUTOCORRELATION = 0.25
_EXACT_FRACTION = 1e-14
_MAX_AUTOCORRELATION = 0.5
# A system integrates its disturbances, so even its best fit leaves autocorrelated residuals.
_MAX_ODE_AUTOCORRELATION = 0.7
_CLOSE_ODE_FRACTION = 0.1  # that limit applies if less than this is unexplained
_MAX_Z_SCORE = 3.0
_OUTLIER_Z_SCORE = 3.0
_MAX_REDUCED_CHI_SQUARE = 2.0  # a smaller excess is usually an underestimate of sigma
_MIN_CORRELATION_EIGENVALUE = 1e-13  # a lower limit would approach the rounding error of JᵀJ
_MAX_UNTESTABLE_ROW_COUNT = 64
_MIN_FLEXIBLE_PARAMETER_COUNT = 3  # nonlinear ones; with fewer, a wrong optimum rarely fits closely
_MIN_PLACEHOLDER_COUNT = 2
_MAX_TESTED_ROW_COUNT = 2000
_MAX_TESTED_COLUMN_COUNT = 8
_MIN_PHASE_STEP = 1e-9  # in radians; rows with a smaller difference are replicates


@dataclass(frozen=True)
class _Start:
    """Features with the initial values that a search found, and notes for the report.

    If not `is_new`, the search found nothing significantly better, and `features` are unchanged.
    """

    features: FeatureFunction
    notes: list[str]
    is_new: bool


def fit_formulas(features: FeatureFunction, job: Job, rng: np.random.Generator, thread_pool: ThreadPool) -> Ensemble:
    """Fit `features`, with a global search for the parameters of their formulas if that is needed."""
    params = [owner[name] for owner, name in find_formula_parameters(features).values()]
    has_readout = job.options.readout
    if any(param.by is not None and not param.is_pooled for param in params):
        return _restart_groups(_fit_groups(features, job, rng, thread_pool), job, rng, thread_pool)
    if not all(param.has_value for param in params):
        start = _search_from_initial_values(features, job, thread_pool)
    else:
        can_search = job.options.solver == "auto"  # a named solver is a request for a local fit
        try:
            ensemble = fit_ensemble(features, has_readout, job, rng, thread_pool)
        except NonFiniteModelError:
            if not (can_search and (start := _search_from_initial_values(features, job, thread_pool)).is_new):
                raise
        else:
            member = ensemble.primary_member
            if not (can_search and job.deadline.has_time_left()):
                return ensemble
            # A search of an ODE costs many fits, so only its residuals can start one.
            has_ode = bool(find_solutions([member.network.output]))
            is_placeholder = not has_ode and (
                _has_placeholder_start(features, member.network, job) or _has_stepped_to_alias(member.network, job)
            )
            is_degenerate = not has_ode and _has_singular_curvature(member, job)
            if not (is_placeholder or is_degenerate or _may_be_local_minimum(member, job)):
                return ensemble
            start = _search_start(
                features, member.network, member.likelihood, job, thread_pool, is_placeholder=is_placeholder
            )
            if not start.is_new:
                member.report.notes += start.notes
                return ensemble
    ensemble = fit_ensemble(start.features, has_readout, job, rng, thread_pool)
    ensemble.primary_member.report.notes += start.notes
    return ensemble


def complete_initial_values(features: FeatureFunction, job: Job, thread_pool: ThreadPool) -> FeatureFunction:
    """Return `features` with searched values for any that their formulas lack."""
    is_complete = all(owner[name].has_value for owner, name in find_formula_parameters(features).values())
    if is_complete or features.find_group_keys():
        return features
    return _search_from_initial_values(features, job, thread_pool).features


def _fit_groups(features: FeatureFunction, job: Job, rng: np.random.Generator, thread_pool: ThreadPool) -> Ensemble:
    """Fit parameters by group. If initial values are missing or poor, start from a fit of the pooled groups."""
    params = list_parameters(features)
    ensembles = []
    if all(param.has_value for param in params):
        ensembles.append(fit_ensemble(features, job.options.readout, job, rng, thread_pool))
        can_restart = job.options.solver == "auto" and job.deadline.has_time_left()
        is_warm_start = any(param.labels for param in params)
        if is_warm_start or not (can_restart and _may_be_local_minimum(ensembles[0].primary_member, job)):
            return ensembles[0]
    pooled = copy.deepcopy(features)
    for param in list_parameters(pooled):
        param.is_pooled = True
        param.fixed |= param.has_fixed_mean
    network = fit_formulas(pooled, job, rng, thread_pool).primary_member.network
    network.parameter_table.write_back(network.theta)
    values = {key: owner[name].value for key, (owner, name) in find_formula_parameters(network.features).items()}
    ensembles.append(fit_ensemble(_replace_values(features, values), job.options.readout, job, rng, thread_pool))
    return min(ensembles, key=lambda ensemble: _get_objective(ensemble.primary_member))


def _restart_groups(ensemble: Ensemble, job: Job, rng: np.random.Generator, thread_pool: ThreadPool) -> Ensemble:
    """Return the fit after searches for the parameters of single groups that it fits poorly."""
    fit_group = partial(fit_formulas, rng=rng, thread_pool=thread_pool)
    for _ in range(_MAX_GROUP_ROUND_COUNT if job.options.solver == "auto" else 0):
        if not (features := restart_poor_groups(ensemble.primary_member, job, fit_group)):
            break
        ensemble = fit_ensemble(features, job.options.readout, job, rng, thread_pool)
    return ensemble


def _get_objective(member: Member) -> float:
    components = member.variance_components
    return components.deviance if components else min(member.report.history, default=math.inf)


def _has_placeholder_start(features: FeatureFunction, network: Network, job: Job) -> bool:
    """Return whether a flexible formula starts from ones, and has too few rows for its residuals to show a misfit."""
    if len(job.rows) > _MAX_UNTESTABLE_ROW_COUNT or network.theta.size < _MIN_FLEXIBLE_PARAMETER_COUNT:
        return False
    given_values = {key: owner[name].value for key, (owner, name) in find_formula_parameters(features).items()}
    keys = [key for key, value in given_values.items() if set(value.ravel().tolist()) <= {1}]
    if len(keys) < _MIN_PLACEHOLDER_COUNT or not _is_searchable(network, job):
        return False
    table = network.parameter_table
    locations = find_formula_parameters(network.features)
    nonlinear_blocks = [
        block for block in table.free_blocks if not is_linear_in_parameters(network.output, {block.node})
    ]
    placeholder_spans = [block.span for key in keys if (block := table.find_block(*locations[key]))]
    placeholder_count = sum(block.span in placeholder_spans for block in nonlinear_blocks)
    return len(nonlinear_blocks) >= _MIN_FLEXIBLE_PARAMETER_COUNT and placeholder_count >= _MIN_PLACEHOLDER_COUNT


def _has_stepped_to_alias(network: Network, job: Job) -> bool:
    """Return whether a local fit moved a sinusoid above the Nyquist frequency, where its residuals are just as small.

    An initial value above that frequency is a request for an alias.
    """
    phases = [node for node in _list_fitted_phases(network.output) if node.is_per_row]
    if not (phases and _is_searchable(network, job)):
        return False
    rows = job.rows.sample_rows(_MAX_TESTED_ROW_COUNT, np.random.default_rng(0))

    def compute_min_steps(theta: Array) -> Array:
        values = np.hstack([x.reshape(len(rows), -1) for x in run_once(phases, {"theta": theta}, rows)])
        steps = np.diff(np.sort(values, axis=0), axis=0)
        return np.asarray(steps.min(axis=0, where=steps > _MIN_PHASE_STEP, initial=np.inf))

    steps = compute_min_steps(network.theta)
    limits = np.array([[np.pi / 2], [np.pi]])  # a squared sine has half the period
    is_above = (limits < steps) & np.isfinite(steps)
    if not is_above.any():
        return False
    return bool((is_above & (compute_min_steps(network.parameter_table.get_initial_theta()) <= limits)).any())


def _has_singular_curvature(member: Member, job: Job) -> bool:
    """Return whether a nonlinear fit ended where `JᵀJ` is singular, so that its zero gradient implies no minimum.

    Two terms with equal initial values stay equal, and a threshold has no derivative and keeps its initial value.
    """
    network = member.network
    quadratic = member.partial_fit_state.get_quadratic()
    if quadratic is None or member.report.reason is not TerminationReason.CONVERGED:
        return False
    if not _is_searchable(network, job) or is_linear_in_parameters(network.output):
        return False
    gram = quadratic[:-1, :-1].copy()
    if not all(0 < square < math.inf for square in gram.diagonal().tolist()):
        return True
    # The factorization fails if the correlation matrix has an eigenvalue below this shift of its diagonal.
    gram.ravel()[:: len(gram) + 1] *= 1 - _MIN_CORRELATION_EIGENVALUE
    return bool(lapack.dpotrf(gram.T, overwrite_a=True)[1])


def _is_limited_by_rounding(member: Member) -> bool:
    """Return whether terms cancel so strongly that their rounding errors are a notable part of the residuals."""
    quadratic = member.partial_fit_state.get_quadratic()
    if quadratic is None or not member.network.parameter_table.has_formula:
        return False
    square_sums = quadratic.diagonal()
    return bool(np.finfo(float).eps ** 2 * (square_sums[:-1] @ member.network.theta**2) > 1e-3 * square_sums[-1])


def _may_be_local_minimum(member: Member, job: Job) -> bool:
    """Return whether a fit failed, explains little, or leaves residuals that follow an input or exceed `sigma`."""
    network = member.network
    if not (_is_searchable(network, job) or network.features.find_group_keys()):
        return False
    is_linear = is_linear_in_parameters(network.output)
    if is_linear and not _is_limited_by_rounding(member):
        return False
    if member.report.reason is not TerminationReason.CONVERGED:
        return job.options.max_iter is None or member.report.reason is not TerminationReason.MAX_ITER
    if job.task.classes is not None:
        return False
    rows = job.rows
    if not isinstance(rows, InMemoryDataset) or (len(rows) > _MAX_TESTED_ROW_COUNT and not network.untraced_reason):
        rows = rows.sample_rows(_MAX_TESTED_ROW_COUNT, np.random.default_rng(0))
    rows = member.evaluate_fit(job.task, rows)
    y = rows["target"]
    mean, _, variance = member.likelihood.compute_moments(rows["output"])
    if member.likelihood.observed_fraction < 1:
        y = np.where(np.isnan(y), mean, y)
    if member.likelihood.is_robust:
        limits = _OUTLIER_Z_SCORE * member.likelihood.get_noise_stds()
        y = np.clip(y, mean - limits, mean + limits)
    precisions = rows.weights[:, None] / np.maximum(variance, 1e-30)
    residuals = (y - mean) * np.sqrt(precisions)
    square_sum = np.vdot(residuals, residuals)
    total = np.vdot(precisions, (y - (precisions * y).sum(axis=0) / precisions.sum(axis=0)) ** 2)
    if not square_sum > _EXACT_FRACTION * total:
        return False
    if is_linear or square_sum > _MAX_UNEXPLAINED_FRACTION * total:
        return True
    residual_dof = len(job.rows) * y.shape[1] - network.theta.size
    if _exceeds_known_noise(member, job, square_sum, residual_dof):
        return True
    max_correlation = min(_MAX_AUTOCORRELATION, _MAX_Z_SCORE / math.sqrt(y.size))
    if square_sum > _UNEXPLAINED_FRACTION_PER_DOF * residual_dof * total:
        if len(job.rows) <= _MAX_UNTESTABLE_ROW_COUNT and _list_fitted_phases(network.output):
            return True  # on sparse points, a wrong frequency leaves residuals that look like noise
        bias = -network.theta.size / y.size  # of the autocorrelation of a correct model's residuals
        max_correlation = min(max_correlation, _MAX_LOOSE_FIT_AUTOCORRELATION + bias)
    if square_sum < _CLOSE_ODE_FRACTION * total and find_solutions([network.output]):
        max_correlation = _MAX_ODE_AUTOCORRELATION
    residuals = np.copysign(np.sqrt(np.abs(residuals)), residuals)  # so that a few large ones do not dominate
    limit = max_correlation * np.vdot(residuals, residuals)
    columns = rows["X"].reshape(len(y), -1).T[:_MAX_TESTED_COLUMN_COUNT]
    return any(np.vdot(series[1:], series[:-1]) > limit for series in residuals[columns.argsort(kind="stable")])


def _list_fitted_phases(output: Node) -> list[Node]:
    """Return the arguments of the sines and cosines in `output` that depend on parameters."""
    sinusoids = [node for node in sort_topologically([output]) if node.op.name in ("sin", "cos")]
    return [node.inputs[0] for node in sinusoids if not is_linear_in_parameters(node)]


def _exceeds_known_noise(member: Member, job: Job, square_sum: float, residual_dof: int) -> bool:
    """Return whether χ² rejects a fit with known `sigma`, on too few rows for the residuals to show a pattern."""
    noise_variance = member.likelihood.dispersion if member.likelihood.is_gaussian else None
    if not noise_variance or residual_dof < 1 or len(job.rows) > _MAX_UNTESTABLE_ROW_COUNT:
        return False
    limit = max(_MAX_REDUCED_CHI_SQUARE, 1 + _MAX_Z_SCORE * math.sqrt(2 / residual_dof))
    return square_sum > limit * residual_dof * noise_variance and not find_solutions([member.network.output])


def _is_searchable(network: Network, job: Job) -> bool:
    """Return whether the model is a small formula, with at most linear layers such as a bias beside it."""
    table = network.parameter_table
    task = job.task
    if network.boosting_reports or task.is_per_step or task.output_count != task.target.size:
        return False
    if not table.has_formula or network.theta.size > _MAX_PARAMETER_COUNT or job.options.solver == "linear":
        return False
    weights = {block.node for block in table.free_blocks if block.group is ParameterGroup.NETWORK}
    return not weights or is_linear_in_parameters(network.output, weights)


def _search_from_initial_values(features: FeatureFunction, job: Job, thread_pool: ThreadPool) -> _Start:
    with np.errstate(all="ignore"):  # a placeholder may overflow
        network = initialize_network(features, job.options.readout, job, np.random.default_rng(0))
    if not _is_searchable(network, job):
        return _Start(features, [], is_new=False)
    return _search_start(features, network, job.task.likelihood, job, thread_pool)


def _search_start(
    features: FeatureFunction,
    network: Network,
    likelihood: Likelihood,
    job: Job,
    thread_pool: ThreadPool,
    *,
    is_placeholder: bool = False,
) -> _Start:
    """Return `features` with values that fit significantly better than those of `network`, if any do.

    If `is_placeholder`, the given values express no preference, so the search's result need only fit as well.
    """
    from phifit.solvers.search import search_initial_values  # a fit from good initial values does not need it

    rows = job.rows
    if not (isinstance(rows, InMemoryDataset) and network.untraced_reason):
        rows = rows.sample_rows(_MAX_ROW_COUNT, np.random.default_rng(0))
    network.parameter_table.write_back(network.theta)
    context = BuildContext(rows, network.schema)  # without a generator, the parameters and outputs have raw units
    prediction = flatten(network.features.build_output(context).raw)
    table = context.table
    indexes = _locate_parameters(network.features, table)
    theta = table.get_initial_theta()
    lower = table.gather_values(lambda block: block.lower)
    upper = table.gather_values(lambda block: block.upper)
    for block in table.free_blocks:
        if block.group is ParameterGroup.FORMULA and block.span not in indexes.values():  # not of a Function
            lower[block.span] = upper[block.span] = theta[block.span]
    given_theta = theta.copy()
    for key, (owner, name) in find_formula_parameters(features).items():
        if key in indexes:
            given_theta[indexes[key]] = owner[name].value.ravel() if owner[name].has_value else np.nan
    if network.head:
        prediction, readout_size = _append_readout(prediction, len(theta), job.task.output_count)
        lower, upper, theta, given_theta = (
            np.r_[array, np.full(readout_size, value)]
            for array, value in ((lower, -np.inf), (upper, np.inf), (theta, np.nan), (given_theta, np.nan))
        )

    y = rows["y"]
    weights = rows.weights[:, None] * (rows["target_weight"] if "target_weight" in rows.arrays else np.ones(y.shape))
    if likelihood.observed_fraction < 1:
        weights = weights * ~np.isnan(y)
        y = impute_targets(y)
        rows = InMemoryDataset({**rows.materialize().arrays, "y": y})
    if likelihood.is_gaussian or likelihood.is_custom:  # least squares finds a custom loss's initial values
        weights = weights * np.array(likelihood.get_target_weights() or 1.0)
        likelihood = SquaredLoss(likelihood.dispersion)
    if likelihood.is_gaussian and can_use_raw_units(job.task.target_scaling.scale):
        weights = weights / job.task.target_scaling.scale**2
    else:
        prediction = (prediction - job.task.output_scaling.shift) / job.task.output_scaling.scale
        (y,) = run_once([job.task.target], {}, rows)
    result = search_initial_values(
        prediction,
        {"X": rows["X"]},
        y,
        given_theta,
        weights=weights,
        bounds=(lower, upper),
        likelihood=likelihood.ignore_exposure(),
        thread_pool=thread_pool,
        deadline=job.deadline,
        baseline_theta=theta,
    )
    is_recovery = all(owner[name].has_value for owner, name in find_formula_parameters(features).values())
    is_accepted = not result.is_regression if is_placeholder else result.is_improvement or not is_recovery
    if not (result.is_finite and is_accepted):
        return _Start(features, _describe_rivals(result.baseline_rivals, indexes), is_new=False)
    reason = "The given initial values led to a worse fit, so a" if is_recovery and result.is_improvement else "A"
    notes = [f"{reason} global search chose the initial values from {result.candidate_count:,} candidates."]
    values = {key: result.theta[span] for key, span in indexes.items()}
    return _Start(_replace_values(features, values), notes + _describe_rivals(result.rivals, indexes), is_new=True)


def _describe_rivals(rivals: list[Rival], indexes: dict[str, slice]) -> list[str]:
    """Return a note for each of `rivals`. `indexes` has the slice of theta for each parameter's name."""
    notes = []
    for rival in rivals:
        values = ", ".join(
            f"{key}={_format_values(rival.theta[span], rival.stderrs[span])}" for key, span in indexes.items()
        )
        change = f"{'lower' if rival.excess_deviance < 0 else 'higher'} by {abs(rival.excess_deviance):.1f}"
        notes.append(
            f"Another optimum fits about as well, with a deviance that is {change}: "
            f"{values}. The standard errors do not cover it. Bounds can exclude it."
        )
    return notes


def _locate_parameters(features: FeatureFunction, table: ParameterTable) -> dict[str, slice]:
    """Return the slice of theta for each free parameter of a formula, by its public name."""
    blocks = {key: table.find_block(*location) for key, location in find_formula_parameters(features).items()}
    return {key: block.span for key, block in blocks.items() if block and not block.is_fixed}


def _append_readout(features: Node, start: int, output_count: int) -> tuple[Node, int]:
    """Return a linear map of `features` whose parameters follow the index `start` of theta, and their count."""
    weights = parameter("theta", (features.size, output_count), start)
    intercepts = parameter("theta", (output_count,), start + weights.size)
    return MATMUL([features, weights], (output_count,), transposed=False) + intercepts, weights.size + output_count


def _replace_values(features: FeatureFunction, values: dict[str, Array]) -> FeatureFunction:
    features = copy.deepcopy(features)
    replacements: dict[Param, Param] = {}  # a Param that has several names stays one object
    for key, (owner, name) in find_formula_parameters(features).items():
        if key in values:
            param = owner[name]
            owner[name] = replacements.setdefault(param, param.with_value(values[key].reshape(param.value.shape)))
    return features


def _format_values(values: Array, stderrs: Array) -> str:
    """Return `values` with at least four digits, and enough to resolve `stderrs`."""
    ratios = np.abs(values) / np.where(stderrs > 0, stderrs, np.inf)
    digit_counts = 2 + np.log10(ratios.clip(1e2, 1e10)).astype(int)
    text = ", ".join(f"{value:.{count}g}" for value, count in zip(values, digit_counts, strict=True))
    return text if len(values) == 1 else f"[{text}]"
