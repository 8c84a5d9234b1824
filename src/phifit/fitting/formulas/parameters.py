"""The named parameters of a model's formulas, and their standard errors."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import linalg, sparse

from phifit.engine.numpy_program import evaluate_row_invariant
from phifit.features.base import FeatureFunction
from phifit.features.bases import Fourier
from phifit.features.formula import Formula
from phifit.features.param import MEAN_INDEX, UNSEEN_GROUP_INDEX, GroupLabel, Param
from phifit.features.parameter_table import ParameterTable, ParameterValues
from phifit.fitting.fit_statistics import UndefinedStatisticError
from phifit.fitting.member import Member
from phifit.fitting.network import Network
from phifit.graph.node import Array
from phifit.inference.block_posterior import BlockPosterior
from phifit.inference.posterior import Posterior

ParameterLocations = dict[str, tuple[ParameterValues, str]]

_MAX_COVARIANCE_SIZE = 5000  # parameters; their covariance matrix then takes 200 MB


class GroupValues(dict[GroupLabel, Any]):
    """A value for each group, by label. A number also finds the label that is its text, and the reverse."""

    def __missing__(self, label: Any) -> Any:
        spellings: list[GroupLabel] = [str(label)]
        with suppress(TypeError, ValueError):
            spellings.append(float(label))
        for spelling in spellings:
            if spelling in self:
                return self[spelling]
        raise KeyError(label)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(list(self.values()), dtype)


def find_formula_parameters(features: FeatureFunction) -> ParameterLocations:
    """Map the public name of each formula parameter to its container and local name. Reject duplicate names."""
    locations: ParameterLocations = {}
    for prefix, function in features.walk_functions():
        params = function.get_built_parameters() if isinstance(function, Formula) else {}
        for name, param in params.items():
            owner, local_name = locations.setdefault(prefix + name, (params, name))
            if owner[local_name] is not param:
                raise ValueError(
                    f"Two formulas have a parameter {prefix + name!r}. "
                    "Give each formula a prefix with .named('...'), or pass one Param object to both to share it."
                )
    return locations


def find_reported_parameters(features: FeatureFunction) -> ParameterLocations:
    """Return the parameters of formulas and then the trainable periods, which are numbered if their names clash."""
    locations = find_formula_parameters(features)
    for prefix, function in features.walk_functions():
        if not isinstance(function, Fourier) or (owner := function.get_built_parameters())["period"].fixed:
            continue
        if all(owner is not other for other, _ in locations.values()):
            keys = (f"{prefix}period{number if number > 1 else ''}" for number in itertools.count(1))
            locations[next(key for key in keys if key not in locations)] = owner, "period"
    return locations


def get_parameter_values(locations: ParameterLocations) -> dict[str, Any]:
    """Return each value by name. A period is a number, or one for each column, and a random effect is its mean."""
    return {key: _get_value(owner[name], name) for key, (owner, name) in locations.items()}


def _get_value(param: Param, name: str) -> Any:
    if param.labels:
        return param.value[MEAN_INDEX] if param.random else GroupValues(param.get_group_values())
    return (param.value.squeeze() if name == "period" else param.value)[()]


def flatten_parameters(params: Mapping[str, Any]) -> Array:
    """Return all numbers of a dict that is shaped like `params_`, in order."""
    return np.concatenate([np.asarray(value, float).ravel() for value in params.values()])


def unflatten_parameters(numbers: Array, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `numbers` as a dict with the keys and shapes of `params`."""
    result = {}
    start = 0
    for key, value in params.items():
        part = numbers[start : start + np.asarray(value).size]
        is_grouped = isinstance(value, GroupValues)
        result[key] = (
            GroupValues(zip(value, part.tolist(), strict=True)) if is_grouped else part.reshape(value.shape)[()]
        )
        start += len(part)
    return result


def locate_in_theta(network: Network) -> tuple[Array, Array]:
    """Return, for each number of `params_`, its index in `theta` or -1 if it is fixed, and its slope by that entry."""
    table = network.parameter_table
    indexes: list[int] = []
    for owner, name in find_reported_parameters(network.features).values():
        block = table.find_block(owner, name)
        count = 1 if owner[name].random else owner[name].value.size
        is_free = block and not (block.is_fixed or owner[name].has_fixed_mean)
        indexes += range(block.span.start, block.span.start + count) if block and is_free else [-1] * count
    flat_indexes = np.array(indexes)
    return flat_indexes, _compute_slopes(table)[flat_indexes]


def _compute_slopes(table: ParameterTable) -> Array:
    """Return the derivative of each raw value of a formula by its entry of `theta`, and otherwise zero.

    A further zero follows. Such a raw value is proportional to its entry, so the derivative is its value at one.
    """
    blocks = table.formula_blocks
    raw_values = evaluate_row_invariant([block.raw for block in blocks], {"theta": np.ones(table.size)})
    slopes = np.zeros(table.size + 1)
    for block, raw_value in zip(blocks, raw_values, strict=True):
        slopes[block.span] = raw_value.ravel()
    return slopes


def compute_standard_errors(values: Mapping[str, Any], network: Network, posterior: Posterior) -> dict[str, Any]:
    """Return the standard errors of `values` by name: zero if fixed, and NaN if the posterior treats it as known."""
    indexes, slopes = locate_in_theta(network)
    covered_stds = posterior.compute_stds()
    stds = np.zeros(len(network.theta) + 1)  # the last entry is that of a fixed parameter
    stds[:-1] = np.nan
    stds[-1 - len(covered_stds) : -1] = covered_stds
    return unflatten_parameters(stds[indexes] * np.abs(slopes), values)


def compute_parameter_covariance(network: Network, posterior: Posterior, stderr: Mapping[str, Any]) -> Array:
    """Return the covariance of the flattened parameters. Fixed parameters have zero variance."""
    indexes, slopes = locate_in_theta(network)
    if not isinstance(posterior, BlockPosterior):
        is_free = indexes >= 0
        covered_indexes = np.arange(len(network.theta) - len(posterior.is_unidentifiable), len(network.theta))
        gradients = (indexes[:, None] == covered_indexes) * slopes[:, None]
        return np.where(is_free & is_free[:, None], posterior.propagate_gradients(gradients), 0.0)
    if len(indexes) > _MAX_COVARIANCE_SIZE:
        raise UndefinedStatisticError(
            f"covariance_ is limited to {_MAX_COVARIANCE_SIZE:,} parameters, but the model has {len(indexes):,}. "
            "Use stderr_ or propagate_uncertainty."
        )
    rows = np.flatnonzero(indexes >= 0)
    design = sparse.csr_array((slopes[rows], (rows, indexes[rows])), (len(indexes), len(network.theta)))
    covariance = posterior.dispersion * posterior.covariance_blocks[0].propagate_covariance(design)
    np.fill_diagonal(covariance, flatten_parameters(stderr) ** 2)
    return covariance


def describe_random_effects(member: Member) -> tuple[dict[str, Any], dict[str, float], Array]:
    """Return each random effect's deviations by group and its standard deviation, and their correlation matrix."""
    network = member.network
    locations = find_reported_parameters(network.features)
    params = {key: owner[name] for key, (owner, name) in locations.items()}
    deviations = {key: GroupValues(param.get_group_values()) for key, param in params.items() if param.random}
    if not (components := member.variance_components) or not deviations:
        return {}, {}, np.zeros((0, 0))
    blocks = {key: network.parameter_table.find_block(*locations[key]) for key in deviations}
    starts = [block.span.start for block in blocks.values() if block]
    unseen_indexes = np.concatenate([indexes[0] for indexes in components.indexes]).tolist()
    order = [unseen_indexes.index(start + UNSEEN_GROUP_INDEX) for start in starts]
    covariance = linalg.block_diag(*components.covariances)[np.ix_(order, order)]
    stds = np.sqrt(covariance.diagonal())
    return (
        deviations,
        dict(zip(deviations, (stds * _compute_slopes(network.parameter_table)[starts]).tolist(), strict=True)),
        covariance / np.outer(stds, stds),
    )
