"""The entry points of fitting: read the data, fit an ensemble, calibrate it, and return a `FittedModel`."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import is_chunked
from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.missing_targets import fill_unobserved_rows
from phifit.data.row_arguments import RowArguments
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.threads import ThreadPool, open_thread_pool
from phifit.features.base import FeatureFunction
from phifit.features.seeding import create_generator
from phifit.fitting.averaging import fit_ensemble
from phifit.fitting.boundary_values import rescale_boundary_values
from phifit.fitting.calibration.sample import CalibrationSample
from phifit.fitting.calibration.uncertainty import Uncertainty
from phifit.fitting.checkpointing import open_checkpoint
from phifit.fitting.coupling import find_row_coupling
from phifit.fitting.data_loading import read_job
from phifit.fitting.diagnostics import diagnose_fit
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.explain.shapley import Explainer
from phifit.fitting.fine_tuning import freeze_layers, read_fine_tuning_job, require_frozen, unfreeze_layers
from phifit.fitting.fit_statistics import evaluate_rows
from phifit.fitting.formulas.input_errors import correct_for_input_errors, read_sigma_x, summarize_measured_rows
from phifit.fitting.formulas.parameters import (
    compute_standard_errors,
    find_formula_parameters,
    find_reported_parameters,
    get_parameter_values,
)
from phifit.fitting.formulas.search import complete_initial_values, fit_formulas
from phifit.fitting.incremental import fit_batch, require_batch_support
from phifit.fitting.job import Job
from phifit.fitting.model import FittedModel
from phifit.fitting.monitoring import FitMonitor, attach_monitor
from phifit.fitting.monotone import resolve_directions
from phifit.fitting.options import FitOptions
from phifit.fitting.tasks import find_lower_bounds
from phifit.fitting.weights import apply_design_effect, expand_frequencies

type FittedCallback = Callable[[FittedModel], None]

_NO_ARGUMENTS = RowArguments()


def fit_model(
    X: Any,
    y: Any,
    options: FitOptions,
    arguments: RowArguments = _NO_ARGUMENTS,
    validation: tuple[Any, Any] = (None, None),
    *,
    previous: FittedModel | None = None,
    monitor: FitMonitor | None = None,
    on_fitted: FittedCallback | None = None,
) -> FittedModel:
    """Fit a model to X and y.

    Parameters
    ----------
    X, y : array-like
        The inputs and the target, in memory or in chunks.
    options : FitOptions
        The features, the loss and the solver's settings.
    arguments : RowArguments
        Weights, standard deviations and groups.
    validation : tuple
        `(X_val, y_val)`.
    previous : FittedModel, optional
        The model that a warm start continues. It is not modified.
    monitor : FitMonitor, optional
        Is notified of each iteration, and may stop the fit.
    on_fitted : callable, optional
        Receives the model before a `ConvergenceWarning` is issued or a `KeyboardInterrupt` is raised again,
        so that the caller can keep the result of an interrupted fit.

    Returns
    -------
    FittedModel
    """
    rng = create_generator(options.random_state)
    with open_thread_pool(options.n_jobs) as thread_pool, ExitStack() as stack:
        job = read_fine_tuning_job(previous, X, y, options, arguments, validation)
        job = expand_frequencies(apply_design_effect(rescale_boundary_values(job)))
        if options.checkpoint_path is not None:
            job, rng = stack.enter_context(open_checkpoint(job, rng))
        if monitor:
            job = attach_monitor(job, monitor, partial(_build_model, previous=None, rng=rng, thread_pool=thread_pool))
        options = job.options
        resolve_directions(job)  # validates `monotone`
        input_sigmas = None if arguments.sigma_x is None else read_sigma_x(arguments.sigma_x, job)
        if options.features is None:
            from phifit.fitting.automatic.search import fit_automatic  # explicit features do not load these

            ensemble = fit_automatic(job, rng, thread_pool)
        elif isinstance(options.features, str):
            from phifit.fitting.automatic.additive import fit_additive

            ensemble = fit_additive(job, rng, thread_pool)
        elif options.max_iter != 0 and find_formula_parameters(options.features):
            ensemble = fit_formulas(options.features, job, rng, thread_pool)
        else:
            ensemble = fit_ensemble(options.features, options.readout, job, rng, thread_pool)
        statistics = None
        if input_sigmas is not None and input_sigmas.any():
            statistics = summarize_measured_rows(ensemble, job)
            job = correct_for_input_errors(ensemble.primary_member, job, input_sigmas, thread_pool)
        model = _build_model(ensemble, job, None, rng, thread_pool)
        _validate_unobserved_rows(model, X, y)
        model.statistics = statistics
        messages = diagnose_fit(model, job, is_streaming=False)
    _report_result(model, job, messages, on_fitted)
    return model


def update_model(
    previous: FittedModel | None,
    X: Any,
    y: Any,
    options: FitOptions,
    arguments: RowArguments = _NO_ARGUMENTS,
    classes: Any = None,
    *,
    on_fitted: FittedCallback | None = None,
) -> FittedModel:
    """Continue `previous`, which must not be used afterwards, on one batch, or start a model if it is None.

    `classes` lists all labels of a classifier. See `fit_model` for the other parameters.
    """
    features = options.features
    assert isinstance(features, FeatureFunction)
    rng = previous.rng if previous else create_generator(options.random_state)
    schema, task = (previous.schema, previous.task) if previous else (None, None)
    if options.checkpoint_path is not None:
        raise ValueError("partial_fit does not use checkpoint_path. Call pf.save between batches instead.")
    if previous:
        require_batch_support(previous)
        require_frozen(previous.ensemble.primary_member.network, options.frozen_layers)
    else:
        features = freeze_layers(features, options.frozen_layers)
    with open_thread_pool(options.n_jobs) as thread_pool:
        job = read_job(X, y, options, arguments, schema=schema, task=task, classes=classes, is_streaming=True)
        resolve_directions(job)
        members = previous.ensemble.members if previous else None
        sample = previous.uncertainty.sample if previous else None
        features = features if previous else complete_initial_values(features, job, thread_pool)
        ensemble = Ensemble([fit_batch(features, members, sample, job, rng, thread_pool)])
        model = _build_model(ensemble, job, previous, rng, thread_pool)
        messages = diagnose_fit(model, job, is_streaming=True)
    _report_result(model, job, messages, on_fitted)
    return model


def _validate_unobserved_rows(model: FittedModel, X: Any, y: Any) -> None:
    """Check an ODE's constant columns on all rows, since those that were dropped for a missing target may log doses."""
    if model.ode_constants and not is_chunked(X) and fill_unobserved_rows(y)[1] is not None:
        encoded = model.schema.encode(X, model.estimator_name, warn=False)
        for constants in model.ode_constants:
            constants.validate_rows(X, encoded, model.schema)


def _build_model(
    ensemble: Ensemble, job: Job, previous: FittedModel | None, rng: np.random.Generator, thread_pool: ThreadPool
) -> FittedModel:
    """Return the model of a solved ensemble. `previous` is the model before the latest batch."""
    for network in (member.network for member in ensemble.members):
        network.parameter_table.write_back(network.theta)
    primary_member = ensemble.primary_member
    job = job.replace_likelihood(primary_member.likelihood)
    if not job.options.has_explicit_features:
        lower_bounds = find_lower_bounds(job.task, job.rows, ensemble.build_output())
        job = job.replace_likelihood(replace(job.task.likelihood, lower_bounds=lower_bounds))
    report = ensemble.build_report(job)
    parameters = find_reported_parameters(primary_member.network.features)
    uncertainty = _create_uncertainty(
        ensemble, job, previous.uncertainty if previous else None, thread_pool, has_parameters=bool(parameters)
    )
    posterior = uncertainty.get_posterior() if parameters else None
    values = get_parameter_values(parameters)
    stderr = compute_standard_errors(values, primary_member.network, posterior) if posterior else {}
    ensemble.release_rows()
    for member in ensemble.members if job.options.frozen_layers else ():
        unfreeze_layers(member.network.features)
    sample = uncertainty.sample
    assert sample
    model = FittedModel(
        estimator_name=job.options.estimator_name,
        is_automatic=job.options.features is None,
        ensemble=ensemble,
        task=job.task,
        uncertainty=uncertainty,
        explainer=Explainer(
            ensemble, previous.explainer.background if previous and not sample.is_representative else sample.rows
        ),
        features=ensemble.build_features(),
        report=report,
        params=values,
        stderr=stderr,
        covariance=None if posterior else np.zeros((0, 0)),
        coupling=None,
        rng=rng,
    )
    if not previous and uncertainty.sample and len(uncertainty.sample.rows) < len(job.rows):
        model.evaluated_rows = evaluate_rows(ensemble, job.rows)
    if not model.is_traced and isinstance(job.rows, InMemoryDataset):
        model.coupling = find_row_coupling(ensemble, job.rows)
    return model


def _create_uncertainty(
    ensemble: Ensemble, job: Job, previous: Uncertainty | None, thread_pool: ThreadPool, *, has_parameters: bool
) -> Uncertainty:
    calibration_sample = CalibrationSample.from_fit(ensemble, job, previous.sample if previous else None)
    uncertainty = Uncertainty(ensemble, job.task, calibration_sample)
    if previous and not calibration_sample.is_representative:
        uncertainty.inherit_calibration(previous)
    elif has_parameters or "group" in job.rows.shapes:
        # A sample of the rows would neither give a formula's exact standard errors nor preserve the groups.
        uncertainty.fit_posterior(
            calibration_sample.scaled_rows if previous else job.rows, thread_pool, is_required=has_parameters
        )
    return uncertainty


def _report_result(model: FittedModel, job: Job, messages: list[str], on_fitted: FittedCallback | None) -> None:
    if on_fitted:
        on_fitted(model)
    if job.deadline.interrupt:
        raise job.deadline.interrupt
    for message in messages:
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
