"""A weighted sum of one or more members."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from phifit.data.schema import Schema
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.threads import ThreadPool
from phifit.features.base import FeatureFunction
from phifit.features.combinators import Concat
from phifit.fitting.job import Job, Task
from phifit.fitting.member import Member
from phifit.graph.node import Array, Node
from phifit.records import replace_fields
from phifit.solvers.loop import Report


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Validation rows, with the mean and variance of the members' out-of-fold outputs.

    `mse_reduction` is the decrease in mean squared error from averaging several members of each family. `optimism` is
    the factor by which that error is underestimated because the stacking weights were fitted on these rows.
    `leverage` is that under the folds' own posteriors, if the final model's would underestimate it.
    """

    rows: InMemoryDataset
    mean: Array
    variance: Array
    mse_reduction: Array | float = 0.0
    optimism: float = 1.0
    leverage: Array | None = None


type RefitFunction = Callable[[Job, np.random.Generator, ThreadPool], Ensemble]


@dataclass
class Ensemble:
    """Members whose weighted sum, plus `offset`, is the model's output.

    `out_of_fold` holds any validation predictions, and `refit` fits the same model to other rows. Both are used for
    calibration and then cleared by `release_rows`.
    """

    members: list[Member]
    offset: Array | None = None
    out_of_fold: OutOfFoldPredictions | None = field(default=None, init=False)
    refit: RefitFunction | None = field(default=None, init=False)

    @property
    def primary_member(self) -> Member:
        """The first member of the family with the largest total weight."""
        if len(self.members) == 1:
            return self.members[0]
        return max(
            self.members,
            key=lambda candidate: sum(member.weight for member in self.members if member.name == candidate.name),
        )

    @property
    def schema(self) -> Schema:
        return self.primary_member.network.schema

    @property
    def dtype(self) -> str:
        """The precision of predictions. If one member was trained in float32, that suffices for the others."""
        return "float32" if any(member.report.dtype == "float32" for member in self.members) else "float64"

    def release_rows(self) -> None:
        """Drop all references to the training data, so that a fitted model retains none of the user's arrays."""
        self.out_of_fold = self.refit = None
        for member in self.members:
            member.validation_rows = None

    def build_output(self) -> Node:
        """Return the graph of the output before the inverse link, with the parameters as constants."""
        output: Node = reduce(add, (member.network.build_fitted_output() * member.weight for member in self.members))
        return output if self.offset is None else output + self.offset

    def compute_moments(self, rows: InMemoryDataset) -> tuple[Array, Array]:
        """Return the output for `rows`, and the variance of the members' outputs."""
        outputs = np.array([member.compute_output(rows) for member in self.members])
        weights = [member.weight for member in self.members]
        mean = np.tensordot(weights, outputs, 1)
        return mean if self.offset is None else mean + self.offset, np.tensordot(weights, (outputs - mean) ** 2, 1)

    def build_features(self) -> FeatureFunction:
        """Return the concatenation of the members' feature functions."""
        if len(self.members) == 1:
            return self.members[0].network.features
        return Concat(
            *(
                member.network.features.named(name)
                for member, name in zip(self.members, self.get_member_names(), strict=True)
            )
        )

    def get_member_names(self) -> list[str]:
        """Return each member's family name with its 1-based number in that family."""
        family_names = [member.name for member in self.members]
        return [f"{name}{family_names[: index + 1].count(name)}" for index, name in enumerate(family_names)]

    def compute_readout_weights(self, task: Task) -> tuple[Array, Array]:
        """Return the weights of the concatenated features and the intercepts, in raw units."""
        readouts = [(member.weight, *member.network.get_readout_weights()) for member in self.members]
        remaining_weight = 1 - sum(member.weight for member in self.members)
        intercepts = (
            sum(member_weight * intercept for member_weight, _, intercept in readouts)
            + remaining_weight * task.output_scaling.shift
        )
        if self.offset is not None:
            intercepts = intercepts + self.offset * task.output_scaling.scale
        return np.concatenate([member_weight * weights for member_weight, weights, _ in readouts]), intercepts

    def build_report(self, job: Job) -> Report:
        """Return the primary member's report, with the total elapsed time and notes on the ensemble."""
        primary_member = self.primary_member
        notes = [*primary_member.report.notes]
        if len(self.members) > 1:
            name = next(
                name
                for name, member in zip(self.get_member_names(), self.members, strict=True)
                if member is primary_member
            )
            notes.append(f"This is the report of {name}, one of {len(self.members)} members.")
        if job.options.gpu and any(member.network.boosting_reports for member in self.members):
            notes.append("The trees were grown on the CPU.")
        return replace_fields(primary_member.report, seconds=job.deadline.elapsed_seconds, notes=notes)
