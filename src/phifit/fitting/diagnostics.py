"""Convergence warnings and residual diagnostics for a completed fit."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from phifit.data.sampling import draw_retained_sample
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.numpy_program import NumpyProgram
from phifit.features.base import FeatureFunction
from phifit.features.bases.coverage import diagnose_coverage
from phifit.features.formula import Function
from phifit.fitting.formulas.parameters import find_formula_parameters
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.model import FittedModel
from phifit.graph.linearity import is_linear_in_parameters
from phifit.graph.node import Array, input_data
from phifit.inference.residuals import find_autocorrelation, is_heteroscedastic
from phifit.solvers.loop import get_convergence_warning

_MAX_SEPARATED_LOSS = 0.05
# The sample of a large table: more rows detect weaker effects and take longer.
_BLOCK_COUNT = 40
_BLOCK_LENGTH = 100
# Fitting pure noise lowers the loss by a fraction of about parameters / rows. A formula must gain this multiple of
# that (roughly the 1% level of an F-test) or, on very few rows, the fixed fraction.
_GAIN_MULTIPLE = 3.0
_SUFFICIENT_GAIN = 0.3
_MAX_EXACT_FIT_ERROR = (
    1e-4  # as a fraction of the target's standard deviation; smaller residuals come from solver tolerances
)
_MAX_APPROXIMATION_ERROR = 0.3  # in the same unit; larger smooth residuals suggest a local minimum
_MIN_OFFSET_RATIO = 500  # of an input's magnitude to its range; from here a cubic loses half of float64's digits
_MAX_MEAN_COPY_COUNT = 1.2  # understates standard errors by about 10%


class Diagnostic(NamedTuple):
    message: str
    is_warning: bool = True


def diagnose_fit(model: FittedModel, job: Job, *, is_streaming: bool) -> list[str]:
    """Return the warning messages for a fitted model.

    Diagnostics of the parameters are also appended to `model.report.notes`, which `summary()` prints.
    """
    report = model.report
    messages = []
    # Once the classes are separated, their loss falls for as long as Adam's schedule runs.
    is_separated = (
        job.task.classes is not None
        and report.solver == "adam"
        and min(report.history, default=1) < _MAX_SEPARATED_LOSS
    )
    is_expected_stop = report.reason == "max_iter" and (is_streaming or model.is_automatic or is_separated)
    if (message := get_convergence_warning(report)) and not is_expected_stop:
        messages.append(message)
    if is_streaming:
        messages += diagnose_coverage(model.features, job.rows, job.schema)
    if is_streaming or job.deadline.interrupt:
        return messages
    for diagnostic in _inspect_parameters(model, job):
        report.notes.append(diagnostic.message)
        if diagnostic.is_warning:
            messages.append(diagnostic.message)
    return messages


def _inspect_parameters(model: FittedModel, job: Job) -> Iterator[Diagnostic]:
    """Yield the diagnostics that invalidate the parameters or standard errors of a formula or linear model."""
    member = model.ensemble.primary_member
    network = member.network
    if not network.parameter_table.blocks and (defaults := _list_numeric_defaults(network.features)):
        yield Diagnostic(
            "Nothing was fitted, since an argument with a default is a constant. To fit these, pass their initial "
            f"values: Function(fn, {', '.join(defaults)})."
        )
    has_formula = any(np.count_nonzero(error) for error in model.stderr.values())  # a fixed parameter has an error of 0
    if not has_formula and (len(model.ensemble.members) > 1 or network.is_network or network.readout is None):
        return
    rows = member.evaluate_fit(job.task, _sample_blocks(job.rows))
    is_nonlinear = has_formula and not is_linear_in_parameters(network.output)
    if is_nonlinear and _is_no_better_than_constant(member, job, rows):
        yield Diagnostic(
            "The fitted formula is no better than a constant. If the data have a signal, the search ended in a local "
            f"minimum: change the initial values ({_format_initial_values(job)})."
        )
    elif has_formula and "group" in rows.arrays and len(np.unique(rows["group"])) == 1:
        yield Diagnostic("groups has only one label, so the standard errors are infinite. Omit groups, or add more.")
    elif unidentifiable_names := [key for key, error in model.stderr.items() if np.isinf(error).any()]:
        offset_advice = (
            " An input is far from zero relative to its range, so rounding errors can also spoil the fit: subtract "
            "its first value."
        )
        readout_advice = " The readout adds a scale and an offset: for your formula alone, set readout=False."
        yield Diagnostic(
            f"The data cannot determine {unidentifiable_names}: the fit is the same for other values. "
            "Fix or remove a parameter, or start it where it has an effect."
            + (readout_advice if job.options.readout else "")
            + (offset_advice if _has_large_offset(rows["X"]) else "")
        )
    elif (
        job.task.classes is None and not job.task.is_per_step and "group" not in rows.shapes
    ):  # else errors are clustered
        yield from _inspect_residuals(member, job, rows, has_formula=has_formula, is_nonlinear=is_nonlinear)


def _list_numeric_defaults(features: FeatureFunction) -> list[str]:
    """Return `name=default` for each argument of a `Function` that lmfit would take as a parameter."""
    if not (isinstance(features, Function) and inspect.isfunction(features.fn)):
        return []
    arguments = inspect.signature(features.fn).parameters.values()
    return [f"{item.name}={item.default}" for item in arguments if type(item.default) in (int, float)]


def _has_large_offset(X: Array) -> bool:
    ranges = np.ptp(X, axis=0)
    return bool(((ranges > 0) & (np.abs(X[0]) > _MIN_OFFSET_RATIO * ranges)).any())


def _inspect_residuals(
    member: Member, job: Job, rows: InMemoryDataset, *, has_formula: bool, is_nonlinear: bool
) -> Iterator[Diagnostic]:
    """Yield the violated assumptions of the standard errors: independent rows and a constant variance."""
    network = member.network
    likelihood = member.likelihood
    outputs = rows["output"]
    scores = rows["score"]
    if not _MAX_EXACT_FIT_ERROR < np.abs(scores).max() < np.inf:
        return
    is_weighted = "weight" in rows.arrays or "frequency" in rows.arrays
    residuals = scores * np.sqrt(rows.precisions)[:, None] if is_weighted else scores
    correlation = find_autocorrelation(residuals, rows["X"], rows["y"], job.schema)
    if correlation and (has_formula or not correlation.is_smooth):
        message = (
            f"The residuals have a lag-1 autocorrelation of {correlation.coefficient:.2f} {correlation.order}: the "
            "noise is correlated, or the model lacks a term. Standard errors that assume independence are too small."
        )
        if is_nonlinear:
            message += f" This may be a local minimum: check the initial values ({_format_initial_values(job)})."
        # Standard errors are rarely read for a close approximation or for a local basis, such as a spline.
        is_approximation = correlation.is_smooth and scores.std() < _MAX_APPROXIMATION_ERROR
        is_local = not has_formula and any(
            function.has_local_support for _, function in network.features.walk_functions()
        )
        yield Diagnostic(message, is_warning=not (is_approximation or is_local))
    # Relative noise can also correlate the residuals, since the largest rows then bias the fit of the others.
    has_noise = not (correlation and correlation.is_smooth)
    if has_formula and has_noise and likelihood.is_least_squares and is_heteroscedastic(residuals[:, 0], outputs[:, 0]):
        yield Diagnostic(
            "The size of the residuals varies with the prediction, which the standard errors do not allow for. "
            "Pass the noise of each row as sigma or sample_weight.",
            is_warning=False,
        )
    if has_formula and likelihood.design_effect > _MAX_MEAN_COPY_COUNT and "frequency" not in rows.shapes:
        yield Diagnostic(
            f"The average row occurs {likelihood.design_effect:.3g} times. If these are copies of one "
            "observation, remove them or label them with groups: standard errors may count them as independent.",
            is_warning=False,
        )


def _sample_blocks(rows: Dataset) -> InMemoryDataset:
    """Return all rows or evenly spaced blocks of consecutive rows. For chunks, reuse a sample to save a pass."""
    if not isinstance(rows, InMemoryDataset):
        return draw_retained_sample(rows)
    if len(rows) <= _BLOCK_COUNT * _BLOCK_LENGTH:
        return rows
    starts = np.linspace(0, len(rows) - _BLOCK_LENGTH, _BLOCK_COUNT, dtype=int)
    return rows.select_rows(np.add.outer(starts, np.arange(_BLOCK_LENGTH)).ravel())


def _is_no_better_than_constant(member: Member, job: Job, rows: InMemoryDataset) -> bool:
    network = member.network
    outputs = rows["output"]
    if member.likelihood.is_least_squares:  # a good fit needs no graph
        weights = rows.weights
        targets, scores = (rows[name].reshape(len(rows), -1) for name in ("target", "score"))
        deviations = targets - weights @ targets / rows.total_weight
        if (weights @ (scores**2 - (1 - _SUFFICIENT_GAIN) * deviations**2)).sum() < 0:
            return False
    # The typical target is 0 in the output's units, or 1 for a rate. Other losses have it near the mean output.
    candidates = np.array([outputs, 0 * outputs, 0 * outputs + 1, 0 * outputs + outputs.mean(axis=0)])
    arrays = {name: np.concatenate([rows[name]] * len(candidates)) for name in rows.arrays if name != "score"}
    loss = member.likelihood.compute_loss(input_data("output", network.output.shape), network.mask_target(job.task))
    (losses,) = NumpyProgram([loss])({}, InMemoryDataset(arrays | {"output": np.concatenate(candidates)}))
    fitted_loss, *constant_losses = losses.reshape(len(candidates), len(rows), -1).sum(axis=2) @ rows.weights
    constant_loss = np.fmin.reduce(constant_losses)
    components = member.variance_components
    deviation_count = sum(indexes.size for indexes in components.indexes) if components else 0
    min_gain = min(_GAIN_MULTIPLE * (network.parameter_table.size - deviation_count) / len(rows), _SUFFICIENT_GAIN)
    noise_loss = constant_loss
    if member.likelihood.is_robust and member.likelihood.dispersion:  # outliers add much to both losses
        noise_loss = min(constant_loss, member.likelihood.dispersion * rows.total_weight / 2)
    gain = constant_loss - fitted_loss
    return bool(gain < min_gain * noise_loss and np.ptp(rows["y"], axis=0).any())


def _format_initial_values(job: Job) -> str:
    features = job.options.features
    assert isinstance(features, FeatureFunction)
    params = {
        key: parameter_values[name] for key, (parameter_values, name) in find_formula_parameters(features).items()
    }
    with np.printoptions(threshold=8, formatter={"float": "{:g}".format}):
        values = [f"{key}={np.array2string(x.value)}" for key, x in params.items() if x.has_value and not x.fixed]
    if not values and not all(param.has_value for param in params.values()):
        return "none were given"
    return ", ".join(values) or repr(features)  # the call shows those of a built-in function
