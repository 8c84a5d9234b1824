"""The scale of a target that a physics-informed fit observes only near zero, as in `np.sin(np.pi)`."""

from dataclasses import replace

import numpy as np

from phifit.data.sampling import draw_retained_sample
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.features.base import FeatureFunction
from phifit.features.derivative import has_derivative
from phifit.features.scaled_tensor import AffineTransform
from phifit.fitting.initialization import initialize_network
from phifit.fitting.job import Job
from phifit.fitting.network import Network
from phifit.graph.derivatives import jvp
from phifit.graph.node import Array, as_per_row, constant, input_data

# Of the sensitivities of two standardized outputs. A lower ratio mistakes a high frequency for a wrong scale, and at a
# higher one the penalty prevents the weights from growing to the solution.
_MAX_SENSITIVITY_RATIO = 1e3
_MAX_ROUNDING_ERROR = 1e-6  # of a float32 value of order one; a higher limit includes measurements in a large unit


def rescale_boundary_values(job: Job) -> Job:
    """Return `job` with the scale that the other targets imply for each sparse target whose values are negligible.

    A network's output has its target's scale, so it could not otherwise reach the values that its derivatives need.
    """
    task = job.task
    features = job.options.features
    if job.options.readout or job.warm_start or task.sigma or task.image_shape or task.is_per_step:
        return job
    if not (task.likelihood.is_gaussian and task.likelihood.observed_fraction < 1):
        return job
    if not (isinstance(features, FeatureFunction) and has_derivative(features)):
        return job
    sample = draw_retained_sample(job.rows)
    is_sparse = np.isnan(sample["y"]).any(axis=0)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):  # a formula's placeholder may overflow
        network = initialize_network(features, False, job, rng)
        if network.untraced_reason:
            return job
        sensitivities = _measure_sensitivities(network, sample, rng)
    is_zero = ~np.nan_to_num(sample["y"]).any(axis=0)
    scaling = task.target_scaling
    may_be_rounding_error = is_sparse & (scaling.scale < _MAX_ROUNDING_ERROR)
    # A formula's initial values may be far off, and a residual's zeros have an arbitrary scale. These are evidence only
    # against a target that could be rounding error. Boundary values of zero are no evidence.
    is_weak_reference = (sensitivities > 0) & ~(is_zero & is_sparse)
    is_reference = is_weak_reference & ~(is_zero | may_be_rounding_error | network.parameter_table.has_formula)
    ratios = sensitivities / np.where(
        may_be_rounding_error,
        sensitivities.min(where=is_weak_reference, initial=np.inf),
        sensitivities.min(where=is_reference, initial=np.inf),
    )
    is_too_small = ratios > _MAX_SENSITIVITY_RATIO
    is_too_large = is_zero & (ratios > 0) & (ratios < 1 / _MAX_SENSITIVITY_RATIO)
    is_rescaled = is_sparse & (is_too_small | is_too_large)
    if not is_rescaled.any():
        return job
    scaling = AffineTransform(scaling.shift, scaling.scale * np.where(is_rescaled, ratios, 1.0))
    target = input_data("y", task.target.shape, scaling.shift, scaling.scale)
    return replace(job, task=replace(task, target=target, output_scaling=scaling, target_scaling=scaling))


def _measure_sensitivities(network: Network, rows: InMemoryDataset, rng: np.random.Generator) -> Array:
    """Return the RMS derivative of each standardized output in a random direction of the parameters."""
    tangents = {
        block.node: constant(rng.normal(size=block.node.shape)) for block in network.parameter_table.free_blocks
    }
    (derivatives,) = run_once([as_per_row(jvp(network.output, tangents))], {"theta": network.theta}, rows)
    return np.asarray(np.sqrt(np.mean(derivatives**2, axis=0)))
