"""The design effect of each readout feature, for rows whose noise is correlated within groups."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from phifit.data.duplicates import enumerate_keys
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.jacobian import build_sparse_matrix
from phifit.engine.program import run_once
from phifit.fitting.job import Job
from phifit.fitting.network import Network
from phifit.fitting.weights import compute_mean_group_size
from phifit.graph.node import Array, Node, as_per_row
from phifit.graph.sparse import count_nonzeros, get_nonzeros

_CHUNK_ELEMENT_COUNT = 1 << 22  # nonzero feature values in memory at a time


def apply_feature_design_effects(job: Job, network: Network) -> Job:
    """Return `job` with the `relative_design_effects` of `network`, if it is only a readout on rows with groups.

    A group's shared noise inflates the variance of a feature that is constant within groups by the whole design
    effect, and cancels out of one that varies within them. This is Moulton's factor. For the indicators of the groups
    themselves, the shared noise is the effect to estimate, so their rows are independent.
    """
    rows = job.rows
    likelihood = job.task.likelihood
    readout = network.readout
    if "group" not in rows.shapes or not isinstance(rows, InMemoryDataset):
        return job
    relative_effects = None
    group_size = compute_mean_group_size(rows)
    is_linear = readout and not (readout.span.start or network.untraced_reason) and len(readout.features.shape) == 1
    if readout and is_linear and min(likelihood.design_effect, group_size) > 1:
        correlation = min(1.0, (likelihood.design_effect - 1) / (group_size - 1))
        ratios = np.append(_compute_variance_ratios(readout.features, network.theta, rows), group_size)
        effects = 1 + correlation * (np.clip(ratios, 1, group_size) - 1)
        relative_effects = tuple((effects / effects[-1]).tolist())
    return job.replace_likelihood(replace(likelihood, relative_design_effects=relative_effects))


def _compute_variance_ratios(features: Node, theta: Array, rows: InMemoryDataset) -> Array:
    """Return each centered feature's sum of squared group totals, divided by its sum of squares.

    It is 1 for an indicator within one group, if most groups have one.
    """
    group_ids = enumerate_keys(rows["group"])[1]
    group_sizes = np.bincount(group_ids, rows.frequencies)
    graphs = [as_per_row(node) for node in get_nonzeros(features)]
    totals = sparse.csr_array((len(group_sizes), features.size))
    squares = np.zeros(features.size)
    chunk_length = max(1, _CHUNK_ELEMENT_COUNT // (count_nonzeros(features) + 1))
    for chunk_index, chunk in enumerate(rows.iter_chunks(chunk_length)):
        values, columns = run_once(graphs, {"theta": theta}, chunk)
        design = build_sparse_matrix(values, columns, features.size)
        indexes = group_ids[chunk_index * chunk_length :][: len(chunk)], np.arange(len(chunk))
        totals += sparse.csr_array((chunk.frequencies, indexes), shape=(len(group_sizes), len(chunk))) @ design
        squares += chunk.frequencies @ design**2
    means = totals.sum(axis=0) / group_sizes.sum()
    between = (totals**2).sum(axis=0) - 2 * means * (group_sizes @ totals) + means**2 * (group_sizes @ group_sizes)
    ratios = between / np.maximum(squares - group_sizes.sum() * means**2, 1e-100)
    is_indicator = (totals.count_nonzero(axis=0) == 1) & np.isclose(totals.sum(axis=0), squares)
    identifies_groups = np.count_nonzero(totals @ is_indicator) > len(group_sizes) / 2
    return np.where(is_indicator & identifies_groups, 1.0, ratios)
