"""The steps that parameters by group add to a fit: validation, the block structure, random effects and new labels."""

from typing import Any

import numpy as np

from phifit.data.schema import Schema
from phifit.features.base import Chain, FeatureFunction
from phifit.features.grouping import find_group_column
from phifit.features.param import UNSEEN_GROUP_INDEX, Param
from phifit.features.parameter_table import ParameterGroup, ParameterTable
from phifit.fitting.job import Job
from phifit.graph.node import Array
from phifit.inference.block_posterior import compute_block_posterior
from phifit.inference.posterior import MAX_NETWORK_PARAMETER_COUNT
from phifit.solvers.options import SolverOptions
from phifit.solvers.problem import Problem
from phifit.solvers.random_effects import VarianceComponents, solve_mixed_problem
from phifit.solvers.solve import SolverResult

_MIN_BLOCK_PARAMETER_COUNT = 24  # fewer are solved by QR, which is more accurate and has less overhead
# Each update of the dispersion of counts costs one fit. A relative error in it is half as large in a standard error.
_MAX_DISPERSION_UPDATE_COUNT = 10
_DISPERSION_TOLERANCE = 5e-3


def list_parameters(features: FeatureFunction) -> list[Param]:
    """Return the distinct parameters of all layers that have been built."""
    owners = (function.built_parameters or {} for _, function in features.walk_functions())
    return list(dict.fromkeys(param for owner in owners for param in owner.values()))


def find_block_structure(table: ParameterTable, schema: Schema) -> tuple[Array | None, tuple[Array, ...]]:
    """Return a problem's `block_indexes` and `random_effect_indexes`. The blocks are those of the largest grouping."""
    group_indexes: dict[int, list[Array]] = {}
    random_indexes: dict[int, list[Array]] = {}
    for block in table.free_blocks:
        param = block.owner.get(block.name)
        if param and param.by is not None and param.labels:
            position = find_group_column(param.by, schema).position
            indexes = np.arange(block.span.start, block.span.stop)
            group_indexes.setdefault(position, []).append(indexes[-len(param.labels) :])
            if param.random:
                random_indexes.setdefault(position, []).append(indexes[UNSEEN_GROUP_INDEX:])
    if not group_indexes:
        return None, ()
    largest = max(map(np.column_stack, group_indexes.values()), key=np.size)
    is_block_arrow = random_indexes or largest.size >= _MIN_BLOCK_PARAMETER_COUNT
    return largest if is_block_arrow else None, tuple(map(np.column_stack, random_indexes.values()))


def validate_grouped_fit(features: FeatureFunction, table: ParameterTable, job: Job, *, is_streaming: bool) -> None:
    """Raise ValueError if the job's options have no valid result for the built parameters by group."""
    params = [param for param in list_parameters(features) if param.labels]
    if params and is_streaming:
        raise ValueError("partial_fit cannot update parameters by group, since a batch may add groups. Call fit.")
    if params and job.validation_rows:
        raise ValueError("X_val cannot be combined with parameters by group. Omit X_val and y_val.")
    if params and "group" in job.rows.shapes and table.size > MAX_NETWORK_PARAMETER_COUNT:
        raise ValueError(
            f"groups gives cluster-robust errors for at most {MAX_NETWORK_PARAMETER_COUNT:,} parameters, "
            f"but the model has {table.size:,}. Omit groups."
        )
    if any(param.random for param in _list_weighted_parameters(features, table)):
        raise ValueError(
            "random=True cannot precede a readout or a layer of weights, which would absorb the variance between "
            "groups. Pass readout=False, and make other features terms of the formula, as in "
            "Function(lambda x, a, f: a + f(x), a=Param(...), f=Spline(10) >> Dense(1))."
        )
    for param in params:
        if not param.random:
            continue
        assert param.labels
        likelihood = job.task.likelihood
        if likelihood.is_robust:
            raise ValueError(f"random=True needs a likelihood, which loss={job.options.loss!r} does not define.")
        if "group" in job.rows.shapes:
            raise ValueError("random=True already models the correlation within groups. Omit the argument groups.")
        if (job.options.ensemble or 1) > 1:
            raise ValueError(f"random=True needs a single model, got ensemble={job.options.ensemble}.")
        if len(param.labels) < 2:
            raise ValueError(f"random=True needs at least 2 groups, but column {param.by!r} has 1.")
        is_noise_known = likelihood.dispersion or likelihood.min_dispersion
        if not is_noise_known and len(param.labels) >= job.rows.observation_count * job.task.output_count:
            raise ValueError(
                f"Each group of column {param.by!r} has one row, so its random effect cannot be told from the noise. "
                "Pass the noise as sigma."
            )


def _list_weighted_parameters(features: FeatureFunction, table: ParameterTable) -> list[Param]:
    """Return the parameters of the layers that precede the readout or, in a chain, a layer with free weights."""
    if table.readout_blocks:
        return list_parameters(features)
    weight_owners = {id(block.owner) for block in table.free_blocks if block.group is ParameterGroup.NETWORK}
    params: list[Param] = []
    for chain in (function for _, function in features.walk_functions() if isinstance(function, Chain)):
        earlier_params: list[Param] = []
        for layer in chain.sub_functions:
            if any(id(function.built_parameters) in weight_owners for _, function in layer.walk_functions()):
                params += earlier_params
            earlier_params += list_parameters(layer)
    return params


def fit_random_effects(
    problem: Problem, theta: Array, options: SolverOptions, job: Job
) -> tuple[SolverResult, VarianceComponents]:
    """Solve a mixed problem. Overdispersed counts are solved again, until the dispersion is that of the posterior."""
    dispersion = 0.0
    for _ in range(_MAX_DISPERSION_UPDATE_COUNT):
        result, components = solve_mixed_problem(problem, theta, options, job.task.copy_count, job.deadline, dispersion)
        if not (problem.likelihood.min_dispersion and job.deadline.has_time_left()):
            break
        dispersion = compute_block_posterior(problem, result, job.task.copy_count).dispersion
        if not dispersion > components.dispersion * (1 + _DISPERSION_TOLERANCE):
            break
        theta = result.theta
    return result, components


def encode_grouped_rows(
    X: Any, features: FeatureFunction, schema: Schema, model_name: str, unknown_masks: dict[int, Array] | None
) -> Array:
    """Return `schema.encode(X)`. A new group is valid for a random effect, and is otherwise an error."""
    masks: dict[int, Array] = {}
    encoded = schema.encode(X, model_name, masks, warn=False)
    for param in sorted(list_parameters(features), key=lambda param: param.random):
        if param.by is None:
            continue
        mask = masks.pop(find_group_column(param.by, schema).position, np.zeros(0))
        if mask.any() and not param.random:
            raise ValueError(
                f"Row {mask.argmax()} has a label in column {param.by!r} that training did not contain, so its "
                "parameters are unknown. With random=True, a new group gets the mean."
            )
    if any(mask.any() for mask in masks.values()):
        schema.encode(X, model_name)  # warns of the other columns
    if unknown_masks is not None:
        unknown_masks.update(masks)
    return encoded
