"""Restandardizes the input columns whose values in a warm start's rows far exceed their pretraining scale.

The pretrained weight of a nearly constant column, such as a border pixel, is large in raw units. A small change of that
column thus saturates the network, and a penalty towards the pretrained weights prevents any recovery.
"""

import copy
from dataclasses import replace

import numpy as np

from phifit.data.statistics import compute_mean_and_std
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.parameter_table import ParameterTable
from phifit.features.scaled_tensor import AffineTransform
from phifit.fitting.initialization import initialize_network
from phifit.fitting.job import Job
from phifit.fitting.pretrained import SUITABLE_LOSS_RATIO, compute_loss_ratio

_MAX_INPUT_RMS = 3.0  # in pretraining standard deviations; a lower one rescales columns whose spread rose by chance
_MAX_LOSS_FRACTION = 0.5  # of the unchanged model's loss; a higher one rescales models that extrapolate correctly


def adapt_input_scaling(job: Job) -> Job:
    """Return `job` with such columns standardized anew under the same weights, if that lowers the initial loss."""
    warm_start = job.warm_start
    if not (warm_start and (scaling := warm_start.input_scaling)) or job.options.max_iter == 0:
        return job
    context = _create_context(job, scaling)
    values, weights = context.sample_values(context.encoded_input.z)
    mean, std = compute_mean_and_std(values, weights)
    is_shifted = np.hypot(mean, std) > _MAX_INPUT_RMS
    for column in job.schema.columns:  # codes are not standardized
        is_shifted[column.position] &= column.is_continuous and not column.levels
    if not is_shifted.any() or mean.shape != scaling.scale.shape:
        return job
    if (loss := _compute_initial_loss(warm_start.member_features[0], job)) <= SUITABLE_LOSS_RATIO:
        return job
    new_scaling = AffineTransform(
        scaling.shift + is_shifted * mean * scaling.scale, np.maximum(is_shifted * std, 1) * scaling.scale
    )
    member_features = [copy.deepcopy(features) for features in warm_start.member_features]
    for features in member_features:
        table = _build_table(features, job, scaling)
        if not table.is_network:
            return job
        _build_table(features, job, new_scaling).write_back(table.get_initial_theta())
    new_job = replace(
        job,
        options=replace(job.options, features=member_features[0]),
        warm_start=replace(warm_start, member_features=member_features, input_scaling=new_scaling),
    )
    return new_job if _compute_initial_loss(member_features[0], new_job) <= _MAX_LOSS_FRACTION * loss else job


def _create_context(job: Job, scaling: AffineTransform) -> BuildContext:
    context = BuildContext(job.rows, job.schema, np.random.default_rng(0), is_fitting=True)
    context.input_scaling = scaling
    return context


def _build_table(features: FeatureFunction, job: Job, scaling: AffineTransform) -> ParameterTable:
    context = _create_context(job, scaling)
    features.build_output(context)
    return context.table


def _compute_initial_loss(features: FeatureFunction, job: Job) -> float:
    """Return the relative loss from which a fit of `features` starts, or infinity if it discards their readout."""
    network = initialize_network(features, job.options.readout, job, np.random.default_rng(0))
    if network.head and not network.parameter_table.has_anchored_readout:
        return np.inf
    return compute_loss_ratio(network.output, network.mask_target(job.task), network.theta, job)
