"""The tables of coefficients and of terms, with their hypothesis tests."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phifit.data.lazy_pandas import pd
from phifit.engine.numpy_program import evaluate_row_invariant
from phifit.features.combinators import Identity
from phifit.features.priors import Prior, SplinePrior, TensorPrior
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.estimates.degrees_of_freedom import count_dispersion_dof, list_parameter_dofs, require_posterior
from phifit.fitting.explain.contrasts import build_contrasts
from phifit.fitting.explain.labels import list_branch_indexes
from phifit.fitting.job import Task
from phifit.fitting.member import Member
from phifit.fitting.model import FittedModel
from phifit.graph.layout import concatenate_flat
from phifit.graph.node import Array
from phifit.inference.posterior import Posterior
from phifit.inference.significance import TermInformation, compute_t_p_values
from phifit.solvers.penalty import GroupKind, Penalty, PriorBlock, iterate_prior_blocks

_MAX_COEFFICIENT_COUNT = 3000  # the tests take cubic time: about half a minute at this size


class _Coefficient(NamedTuple):
    term: str
    level: Any
    estimate: float
    stderr: float
    p_value: float


def build_coefficient_table(model: FittedModel) -> Any:
    """Return a frame of the parameters of formulas, and of the readout's coefficients except those of splines."""
    member = _require_parametric_member(model.ensemble, "get_coefficient_table")
    posterior = require_posterior(model)
    dofs = list_parameter_dofs(model)
    rows = [
        row
        for name, value in model.params.items()
        for row in _list_parameters(name, value, model.stderr.get(name, math.nan), dofs[name])
    ]
    if member.network.head:
        rows += _ReadoutPosterior(member, model.task, posterior).list_coefficients()
    table = pd.DataFrame(rows, columns=_Coefficient._fields)
    return table.assign(level=pd.Series([row.level for row in rows], dtype=object))


def build_term_table(model: FittedModel) -> Any:
    """Return a frame with the effective degrees of freedom and the p-value of each branch."""
    member = _require_parametric_member(model.ensemble, "get_term_table")
    if member.network.parameter_table.has_formula or not member.network.head:
        raise ValueError(
            "get_term_table needs terms that are linear in their parameters, but the model has a formula or a "
            "trainable period. Use get_coefficient_table or compare_models."
        )
    readout = _ReadoutPosterior(member, model.task, require_posterior(model))
    rows = [(name, *readout.test_term(indexes)) for name, indexes in readout.iterate_terms()]
    return pd.DataFrame(rows, columns=["term", "edf", "p_value"])


def _require_parametric_member(ensemble: Ensemble, caller_name: str) -> Member:
    member = ensemble.primary_member
    if len(ensemble.members) > 1:
        reason = f"the model is an ensemble of {len(ensemble.members)} members"
    elif member.network.boosting_reports:
        reason = "trees have no coefficients, and their splits were selected on the same rows"
    elif member.network.is_network:
        reason = "the weights, knots or centers of a network are not identifiable"
    else:
        return member
    raise ValueError(f"{caller_name} has no valid p-values: {reason}. Fit 'additive', a fixed basis or a formula.")


def _list_parameters(name: str, value: Any, stderr: Any, dof: float) -> Iterator[_Coefficient]:
    """Yield a row for each number of a formula's parameter. The level is its group or its index."""
    estimates, stderrs = (np.asarray(values, float).ravel() for values in (value, stderr))
    levels = list(value) if isinstance(value, Mapping) else list(range(value.size)) if np.ndim(value) else [None]
    for row in zip(levels, estimates, stderrs, compute_t_p_values(estimates, stderrs, dof), strict=True):
        yield _Coefficient(name, *row)


@dataclass(frozen=True)
class _ReadoutPosterior:
    """The posterior of one output's readout: a weight for each feature, then the intercept, in the solver's units."""

    member: Member
    task: Task
    posterior: Posterior

    def __post_init__(self) -> None:
        if self.task.output_count > 1 or self.task.is_per_step:
            raise ValueError(
                f"The table describes one output for each row, but the model has {self.posterior.prediction.size}. "
                "Fit a model to each target, or to each pair of classes."
            )
        if len(self._mean) > _MAX_COEFFICIENT_COUNT:
            raise ValueError(f"The table is limited to {_MAX_COEFFICIENT_COUNT:,} weights, got {len(self._mean):,}.")

    @property
    def _span(self) -> slice:
        assert self.member.network.readout
        return self.member.network.readout.span

    @property
    def _mean(self) -> Array:
        return self.member.network.theta[self._span]

    @cached_property
    def _factor(self) -> Array:
        """A matrix F such that `F @ F.T` is the covariance per unit of dispersion."""
        (covariance,) = self.posterior.covariance_blocks
        diagonal = covariance.diagonal[-len(self._mean) :]
        factor = np.hstack([covariance.factor[-len(self._mean) :], np.diag(np.sqrt(diagonal))[:, diagonal > 0]])
        if not np.isfinite(factor).all():
            raise ValueError("The coefficients have no finite covariance, since the fit diverged.")
        return factor

    @cached_property
    def _priors(self) -> list[PriorBlock]:
        blocks = self.member.network.parameter_table.free_blocks
        return [run for b in blocks for run in iterate_prior_blocks(b.span.start, b.node.shape, b.priors)]

    @cached_property
    def _penalty(self) -> Penalty:
        """The fit's penalty on the readout. It is rebuilt, since a model file holds only its strengths."""
        report = self.member.report
        penalty = Penalty.from_priors(
            self._span.stop,
            self._priors,
            float(len(report.l2) > 0),
            is_tunable=self.member.is_penalty_tuned,
            use_roughness=report.solver != "adam",
        )
        if len(penalty.strengths) != len(report.l2):
            raise ValueError("The penalty of this model cannot be recovered from its file. Fit it again.")
        return penalty.replace_strengths(report.l2).select_span(self._span)

    @property
    def _has_sandwich(self) -> bool:
        """Whether the covariance is not the inverse of the penalized Hessian, so the penalty cannot be removed."""
        task = self.task
        has_class_weights = task.classes is not None and (task.class_weights is not None or task.weight_scale != 1)
        return bool(task.group_count or task.likelihood.is_robust or task.likelihood.is_custom or has_class_weights)

    def _get_information(self, indexes: Array) -> TermInformation:
        # The weight of a constant feature, such as an empty cell, stays zero. Its variance is that of a prior.
        is_constant = (self.posterior.is_unidentifiable[-len(self._mean) :] & (self._mean == 0))[indexes]
        varying = indexes[~is_constant]
        if not len(varying):
            return TermInformation(np.zeros((len(indexes), 0)), np.zeros(0), 0.0, 0.0)
        penalty = self._penalty.to_sparse()[varying][:, varying].toarray() * (not self._has_sandwich)
        total_weight = self.member.partial_fit_state.total_weight
        information = TermInformation.from_posterior(self._mean[varying], self._factor[varying], penalty, total_weight)
        whitening = np.zeros((len(indexes), len(information.scores)))
        whitening[~is_constant] = information.whitening
        return replace(information, whitening=whitening)

    def iterate_terms(self) -> Iterator[tuple[str, Array]]:
        """Yield the name and the feature indexes of each branch, or of each column if the features are the input."""
        network = self.member.network
        if isinstance(network.features, Identity) and network.schema.columns:
            terms: dict[str, list[int]] = {}
            for index, (term, _) in enumerate(build_contrasts(network).terms[:-1]):
                terms.setdefault(term, []).append(index)
            yield from ((term, np.array(indexes)) for term, indexes in terms.items())
        else:
            yield from list_branch_indexes(network).items()

    def test_term(self, indexes: Array) -> tuple[float, float]:
        """Return the effective degrees of freedom of the weights at `indexes`, and the p-value of their being zero."""
        information = self._get_information(indexes)
        penalty = self._penalty
        roughness = penalty.replace_strengths(1.0 * (penalty.kinds == GroupKind.CURVATURE)).to_sparse()
        roughness = roughness[indexes][:, indexes].toarray()
        dof = count_dispersion_dof(self.task, self.posterior)
        p_value = information.compute_p_value(self.posterior.dispersion, dof, roughness if roughness.any() else None)
        if not self._has_sandwich:
            return information.edf, p_value
        likelihood = self.task.likelihood
        design_effects = likelihood.design_effect * penalty.average_by_group(likelihood.relative_design_effects)
        is_in_term = np.isin(penalty.row, indexes) & np.isin(penalty.column, indexes)
        covariance = self._factor[indexes] @ self._factor[indexes].T
        positions = np.zeros(penalty.size, int)
        positions[indexes] = np.arange(len(indexes))
        traces = penalty.compute_group_traces(
            is_in_term * covariance[positions[penalty.row], positions[penalty.column]]
        )
        # The covariance of a removed term can exceed that of its prior.
        prior_dofs = np.minimum(penalty.strengths / design_effects * traces, penalty.ranks)
        return max(0.0, information.edf - prior_dofs.sum()), p_value

    def list_coefficients(self) -> list[_Coefficient]:
        """Return the intercept and the weights that are not a smooth term's, in raw units."""
        contrasts = build_contrasts(self.member.network, self._penalty.diagonal != 0)
        is_parametric = np.ones(len(self._mean), bool)
        for index, prior in self._priors:
            if isinstance(prior, SplinePrior | TensorPrior) or prior is Prior.SMOOTH:
                is_parametric[index.ravel() - self._span.start] = False
        order = np.roll([index for index in contrasts.order if is_parametric[index]], 1)
        jacobian, values = (contrasts.matrix[order] @ array for array in self._compute_raw_map())
        stderrs, p_values = self._test_contrasts(jacobian, values, np.flatnonzero(is_parametric))
        rows = zip(order, values, stderrs, p_values, strict=True)
        return [_Coefficient(*contrasts.terms[index], *numbers) for index, *numbers in rows]

    def _compute_raw_map(self) -> tuple[Array, Array]:
        """Return the Jacobian of the raw weights and intercept by the solver's, and their values."""
        network = self.member.network
        graph = [concatenate_flat([block.raw for block in network.parameter_table.readout_blocks])]
        steps = np.eye(len(self._mean) + 1, len(network.theta), self._span.start)
        *shifted, values = (evaluate_row_invariant(graph, {"theta": network.theta + step})[0] for step in steps)
        return (np.array(shifted) - values).T, values

    def _test_contrasts(self, jacobian: Array, estimates: Array, indexes: Array) -> tuple[Array, Array]:
        """Return the errors of `estimates`, with the penalty's bias, and the p-values of their unpenalized values.

        Each is a linear function, with the gradient in `jacobian`, of the weights at `indexes`.
        """
        information = self._get_information(indexes)
        gradients = jacobian[:, indexes]
        gradients = gradients / (norms := np.abs(gradients).max(axis=1))[:, None]
        dispersion = self.posterior.dispersion
        stderrs = norms * np.sqrt(dispersion * np.sum((gradients @ information.whitening) ** 2, axis=1))
        biases = norms * (gradients @ (self._mean[indexes] - information.whitening @ information.scores))
        stderrs = np.where(information.find_estimable(gradients), stderrs, np.inf)
        p_values = compute_t_p_values(estimates - biases, stderrs, count_dispersion_dof(self.task, self.posterior))
        return np.hypot(stderrs, biases), p_values
