"""Initializes the readout of a pretrained feature function."""

from collections.abc import Sequence

import numpy as np

from phifit.data.sampling import draw_retained_sample
from phifit.engine.program import run_once
from phifit.features.context import BuildContext
from phifit.features.layers import Dense
from phifit.features.parameter_table import ParameterValues
from phifit.features.scaled_tensor import ScaledTensor
from phifit.fitting.job import Job
from phifit.graph.node import Array, Node, constant
from phifit.graph.products import matmul

# Relative to a constant predictor. A few noisy rows can exceed 1 by chance; a target in other units far exceeds this.
_MAX_LOSS_RATIO = 3.0
# A pretrained model that halves the loss of a constant is kept as the prior. A lower ratio refits more often.
SUITABLE_LOSS_RATIO = 0.5
# Limits of the residual variance under which a new target is the pretrained one plus an offset. Higher ones keep
# unrelated weights, and lower ones discard weights because of noise. The first is relative to the variance of the
# pretraining targets. The second is relative to that of the new ones, and detects a smaller unit.
_MAX_PRETRAINING_VARIANCE_RATIO = 0.25
_MAX_TARGET_VARIANCE_RATIO = 25.0
# A new target is the pretrained one in another unit if its correlation with the prediction is this high, on this many
# rows. Lower limits keep the readout for more targets, including those that correlate by chance.
_MIN_UNIT_CORRELATION = 0.9
_MIN_UNIT_ROW_COUNT = 6


def build_readout(
    pretrained: Sequence[ParameterValues], tensor: ScaledTensor, context: BuildContext, job: Job
) -> Dense:
    """Return a readout with the `pretrained` weights and biases if they fit the job's target, or else a new one."""
    task = job.task
    readout = Dense(job.task.output_count)
    features = (tensor if task.is_per_step else tensor.flatten_rows()).raw
    weight = pretrained[0]["weight"].value
    bias = pretrained[1]["bias"].value
    if weight.shape != (features.shape[-1], task.output_count):
        return readout
    output = (matmul(features, constant(weight)) + bias - task.output_scaling.shift) / task.output_scaling.scale
    theta = context.table.get_initial_theta()
    # The classes of a warm start are the fitted ones, and a few misclassified rows can have any loss.
    is_retained = job.options.max_iter == 0 or (job.warm_start is not None and task.classes is not None)
    loss_ratio = 0.0 if is_retained else compute_loss_ratio(output, task.target, theta, job)
    offset = None if loss_ratio <= SUITABLE_LOSS_RATIO else _estimate_target_offset(output, theta, job)
    if offset is not None:
        pretrained = [pretrained[0], {"bias": pretrained[1]["bias"].with_value(bias + offset)}]
    elif not loss_ratio <= SUITABLE_LOSS_RATIO and (unit_change := _estimate_unit_change(output, theta, job)):
        gain, offset = unit_change
        pretrained = [
            {"weight": pretrained[0]["weight"].with_value(gain * weight)},
            {"bias": pretrained[1]["bias"].with_value(gain * bias + offset)},
        ]
    if offset is not None or loss_ratio <= _MAX_LOSS_RATIO or job.has_unobserved_target:
        for layer, parameters in zip(readout.sub_functions, pretrained, strict=True):
            layer.built_parameters = parameters
    return readout


def _estimate_target_offset(output: Node, theta: Array, job: Job) -> Array | None:
    """Return the change of the readout's bias with which a warm start fits the new target, or None if there is none."""
    task = job.task
    if job.warm_start is None or task.is_per_step:
        return None
    sample = draw_retained_sample(job.rows)
    predictions, targets = run_once([output, task.target], {"theta": theta}, sample)
    if task.likelihood.link_name == "log":
        with np.errstate(all="ignore"):  # a readout in other units overflows, and is then rejected
            offset = np.log(sample.weights @ targets / (sample.weights @ np.exp(predictions)))
        return offset if compute_loss_ratio(output + offset, task.target, theta, job) <= _MAX_LOSS_RATIO else None
    previous_scale = job.warm_start.task.output_scaling.scale
    observed = np.ma.masked_invalid(targets)
    residuals = observed - predictions
    scale = task.output_scaling.scale
    max_variances = np.minimum(
        _MAX_PRETRAINING_VARIANCE_RATIO * (previous_scale / scale) ** 2,
        _MAX_TARGET_VARIANCE_RATIO * np.ma.filled(observed.var(axis=0), 0),
    )
    if not np.ma.filled(residuals.var(axis=0), 0).sum() <= max_variances.sum():
        return None
    return np.asarray(scale * np.ma.filled(np.ma.average(residuals, axis=0, weights=sample.weights), 0))


def _estimate_unit_change(output: Node, theta: Array, job: Job) -> tuple[Array, Array] | None:
    """Return the gain and offset that map a warm start's raw predictions to the new targets, or None if none do."""
    task = job.task
    if job.warm_start is None or task.is_per_step or task.likelihood.link_name != "identity":
        return None
    sample = draw_retained_sample(job.rows)
    predictions, targets = run_once([output, task.target], {"theta": theta}, sample)
    weights = sample.weights[:, None] * ~np.isnan(targets)
    if np.count_nonzero(weights, axis=0).min() < _MIN_UNIT_ROW_COUNT:
        return None
    pairs = np.array([predictions, np.nan_to_num(targets)])
    means = np.sum(weights * pairs, axis=1) / weights.sum(axis=0)
    deviations = np.sqrt(weights) * (pairs - means[:, None])
    norms = np.linalg.norm(deviations, axis=1)
    products = np.sum(deviations.prod(axis=0), axis=0)
    if not (np.abs(products) > _MIN_UNIT_CORRELATION * norms.prod(axis=0)).all():
        return None
    gain = products / norms[0] ** 2
    offset = means[1] - gain * means[0]
    # A custom loss may read the output through a link, and is then not minimal at the target.
    if not compute_loss_ratio(output * gain + offset, task.target, theta, job) <= SUITABLE_LOSS_RATIO:
        return None
    return gain, offset * task.output_scaling.scale + (1 - gain) * task.output_scaling.shift


def compute_loss_ratio(output: Node, target: Node, theta: Array, job: Job) -> float:
    """Return the loss of `output` at `theta` over that of a constant zero output, on a sample of the job's rows."""
    graphs = [
        job.task.likelihood.compute_loss(candidate, target) for candidate in (output, constant(np.zeros(output.shape)))
    ]
    losses, constant_losses = run_once(graphs, {"theta": theta}, draw_retained_sample(job.rows))
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant target gives inf or NaN, and neither is suitable
        return float(losses.sum() / constant_losses.sum())
