"""The choice between shrinking towards pretrained weights and shrinking towards zero."""

import copy
import math
from collections.abc import Callable

from phifit.data.sampling import draw_retained_sample
from phifit.features.base import FeatureFunction
from phifit.fitting.job import Job
from phifit.fitting.member import Member
from phifit.fitting.pretrained import SUITABLE_LOSS_RATIO, compute_loss_ratio

# An inaccurate warm start needs this margin. A lower one keeps unrelated weights; a higher one discards useful ones.
_WARM_START_MARGIN_NATS = 2.0
_NEW_CLASSIFIER_MARGIN_NATS = 0.5  # to replace one of the same classes; it trades the same two errors
# A constant fits rows with similar targets, or on a class boundary, however accurate the pretrained model is elsewhere.
# So under `warm_start=True`, a fit whose standardized output varies less than this needs the margin below. Higher
# values keep unrelated weights.
_MAX_CONSTANT_OUTPUT_STD = 0.25
_CONSTANT_MARGIN_NATS = 10.0


def select_warm_or_cold_start(
    member: Member, features: FeatureFunction, job: Job, refit: Callable[..., Member]
) -> Member:
    """Return `member`, or a fit whose prior is centred on zero if the marginal likelihood prefers that.

    For an unrelated target, a prior centred on the pretrained weights of `features` is worse than none.
    """
    network = member.network
    if not (network.parameter_table.is_anchored and math.isfinite(member.score) and job.deadline.has_time_left()):
        return member
    if job.has_unobserved_target:
        return member
    job = job.replace_likelihood(member.likelihood)  # scores are comparable only under one likelihood
    initial_theta = network.parameter_table.get_initial_theta()
    if compute_loss_ratio(network.output, network.mask_target(job.task), initial_theta, job) <= SUITABLE_LOSS_RATIO:
        return member
    unanchored_features = copy.copy(features)
    unanchored_features.fitted_readout = None
    cold_member = refit(unanchored_features, job=job)
    margin = _WARM_START_MARGIN_NATS
    if job.warm_start and _is_constant(cold_member, job):
        margin = -_CONSTANT_MARGIN_NATS
    elif job.warm_start and job.task.classes is not None:  # a new network separates a dozen labels by chance
        margin = -_NEW_CLASSIFIER_MARGIN_NATS if network.parameter_table.has_anchored_readout else 0.0
    if member.score + margin < cold_member.score:
        return member
    cold_member.report.notes.append("The pretrained weights do not suit this target, so they are only initial values.")
    return cold_member


def _is_constant(member: Member, job: Job) -> bool:
    output = member.compute_output(draw_retained_sample(job.rows))
    return bool(output.std(axis=0).max() < _MAX_CONSTANT_OUTPUT_STD)
