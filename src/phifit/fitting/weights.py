"""The weight of each row in the loss, and the number of rows that count as one observation."""

import math
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from phifit.data.duplicates import count_copies
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.features.trees import Trees
from phifit.fitting.job import Job, Task
from phifit.graph.node import Array
from phifit.solvers.likelihoods import LIKELIHOODS

_MAX_EXPANDED_ROW_COUNT = 200_000  # above this, validation holds out all rows with the same X together


def require_exposure_support(is_nonnegative: bool) -> None:
    if not is_nonnegative:
        names = [name for name, family in LIKELIHOODS.items() if family.select_link().is_nonnegative]
        raise ValueError(f"exposure is a factor on a positive mean, so it requires a loss among {names}.")


def convert_to_rates(rows: InMemoryDataset, loss: str) -> InMemoryDataset:
    """Return the rows with y per unit of exposure, weighted by the precision of that rate under `loss`."""
    likelihood = LIKELIHOODS[loss].select_link()()
    require_exposure_support(likelihood.is_nonnegative)
    if len(rows.shapes["y"]) > 1:
        raise ValueError("exposure has one value for each row, but y has a target for each step.")
    rates = InMemoryDataset({**rows.arrays, "y": rows["y"] / rows.exposures[:, None]})
    return rates.scale_weights(likelihood.compute_exposure_weights(rows.exposures))


def apply_weights(rows: Dataset, task: Task) -> Dataset:
    """Return the rows with "weight" as the loss reads it: frequency times relative precision, with a mean of one."""
    if ("exposure" in rows.shapes) != (task.exposure_scale is not None):
        raise ValueError("exposure must be passed with every batch or with none.")
    if task.class_weights is None and not rows.shapes.keys() & {"sigma", "exposure"}:
        if "weight" not in rows.shapes or task.weight_scale == 1:
            return rows
    elif "sigma" in rows.shapes and not task.sigma:
        raise ValueError("sigma must be passed with every batch or with none, but the first batch had none.")
    if not len(rows := rows.map_chunks(partial(_weight_chunk, task))):
        raise ValueError("Every row has a weight of zero, by class_weight or by sample_weight.")
    return rows


def apply_design_effect(job: Job) -> Job:
    """Return `job` with its design effect, the row count per effective observation, for penalty selection."""
    task = job.task
    rows = job.rows
    design_effect = 1.0
    copy_count = 1
    if isinstance(rows, InMemoryDataset):
        copy_counts = count_copies(rows, job.schema)
        design_effect = float(copy_counts @ copy_counts / copy_counts.sum())  # Kish's formula
        if design_effect > 1 and "frequency" not in rows.arrays:
            copy_count = int(np.gcd.reduce(copy_counts.astype(int)))
    if "group" in rows.shapes:  # between independent rows and identical ones
        group_count = len(rows.reduce(_list_groups, np.union1d))
        design_effect = max(design_effect, math.sqrt(rows.observation_count / group_count))
        task = replace(task, group_count=group_count)
    if task.classes is not None and "weight" in rows.shapes:  # Kish's formula: a class's weight is no precision
        design_effect *= rows.reduce(_sum_squared_weights, add) * rows.observation_count / rows.total_weight**2
    if copy_count != task.copy_count:
        task = replace(task, copy_count=copy_count)
    if design_effect != task.likelihood.design_effect:
        task = replace(task, likelihood=replace(task.likelihood, design_effect=design_effect))
    return job if task is job.task else replace(job, task=task)


def expand_frequencies(job: Job) -> Job:
    """Return the job with a row for each observation, if its model holds rows out and that is affordable.

    A validation set cannot take part of a row, and the other rows with the same X would not predict its target.
    """
    rows = job.rows
    features = job.options.features
    if not (isinstance(rows, InMemoryDataset) and "frequency" in rows.arrays) or isinstance(features, str):
        return job
    is_validated = features is None or any(isinstance(function, Trees) for _, function in features.walk_functions())
    frequencies = rows.frequencies
    if (
        not is_validated
        or (frequencies % 1).any()
        or rows.observation_count > min(_MAX_EXPANDED_ROW_COUNT, rows.max_rows_in_memory)
    ):
        return job
    arrays = {**rows.materialize().arrays, "weight": rows.weights / frequencies}
    del arrays["frequency"]
    return replace(
        job, rows=InMemoryDataset({name: array.repeat(frequencies.astype(int), 0) for name, array in arrays.items()})
    )


def compute_mean_group_size(rows: InMemoryDataset) -> float:
    return rows.observation_count / len(np.unique(rows["group"]))


def _list_groups(rows: InMemoryDataset, first_row_index: int) -> Array:
    return np.unique(rows["group"])


def _sum_squared_weights(rows: InMemoryDataset, first_row_index: int) -> float:
    return float(rows.weights**2 @ (1 / rows.frequencies))


def _weight_chunk(task: Task, rows: InMemoryDataset) -> InMemoryDataset:
    y = rows.arrays["y"]
    factors = np.full(len(y), 1 / task.weight_scale if "weight" in rows.arrays or not task.sigma else 1.0)
    if task.class_weights is not None:
        factors *= task.class_weights[y[:, 0].astype(int)]
    if task.sigma and "sigma" in rows.arrays:
        sigmas = rows.arrays["sigma"]
        precisions = (task.sigma * task.target_scaling.scale[: sigmas.shape[1]] / sigmas) ** 2
        mean_precisions = precisions.mean(axis=1)
        factors *= mean_precisions
        if sigmas.shape[1] > 1:
            target_weights = precisions / mean_precisions[:, None]
            rows = InMemoryDataset({**rows.arrays, "target_weight": target_weights}, rows.index)
    if task.exposure_scale:
        rows = InMemoryDataset({**rows.arrays, "exposure": rows.arrays["exposure"] / task.exposure_scale}, rows.index)
    return rows.scale_weights(factors)
