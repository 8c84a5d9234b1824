"""The validated and encoded inputs of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phifit.data.missing_targets import find_unobserved_targets
from phifit.data.schema import Schema
from phifit.data.splitting import Splitter, hold_out_rows
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.features.base import FeatureFunction
from phifit.features.scaled_tensor import AffineTransform
from phifit.fitting.options import FitOptions
from phifit.graph.node import Array, Node
from phifit.solvers.likelihoods import Likelihood
from phifit.solvers.loop import Deadline, IterationObserver


@dataclass(frozen=True)
class Task:
    """The learning task: the target, its likelihood and its scaling.

    `output_scaling` maps the model's output to raw units. `target_scaling` does so for `target`, and for the output
    after the inverse link.
    """

    likelihood: Likelihood
    target: Node
    output_scaling: AffineTransform
    target_scaling: AffineTransform
    is_1d: bool  # whether predictions and weights are one-dimensional
    classes: Array | None = None
    class_weights: Array | None = None
    sigma: float | None = None  # the known noise std of a row of weight 1, scaled like `target`
    has_varying_sigma: bool = False  # whether `sigma` differed between the rows
    weight_scale: float = 1.0  # the divisor that gives the training rows a mean weight of one
    copy_count: int = 1  # the greatest common divisor of the rows' duplicate counts
    group_count: int | None = None  # if the rows had `groups`
    target_names: tuple[str, ...] = ()  # if y was a data frame of several columns
    image_shape: tuple[int, ...] = ()  # the shape of a row of y, if it has several axes and is fitted flattened
    exposure_scale: float | None = (
        None  # the divisor that gives the training rows, if they had any, a mean exposure of one
    )

    @property
    def output_count(self) -> int:
        return len(self.output_scaling.scale)

    @property
    def output_labels(self) -> list[object]:
        """The index of each target, or the classes if each has an output."""
        return list(
            range(self.output_count) if self.classes is None or self.output_count == 1 else self.classes.tolist()
        )

    @property
    def is_per_step(self) -> bool:
        """Whether each step of a sequence has its own target."""
        return len(self.target.shape) == 2

    @property
    def is_count(self) -> bool:
        return self.likelihood.is_count


@dataclass(frozen=True)
class WarmStart:
    """The fitted state that a fit continues from. Each member's features hold its readout.

    `loss` is the last mean loss of that fit, or 0 if it had no iteration.
    """

    member_features: list[FeatureFunction]
    input_scaling: AffineTransform | None
    task: Task
    loss: float


@dataclass(frozen=True)
class Job:
    """The task, data, options and deadline of one fit.

    `validation_rows` are never fitted. They are used for early stopping and to estimate the generalization error.
    """

    task: Task
    schema: Schema
    rows: Dataset
    validation_rows: InMemoryDataset | None
    options: FitOptions
    deadline: Deadline
    warm_start: WarmStart | None = None
    create_observer: Callable[[Any, Job], IterationObserver | None] | None = None  # for a `Network` and its job

    @property
    def has_unobserved_target(self) -> bool:
        """Whether a target is NaN in every row, so that only the model of `warm_start` can predict it."""
        return self.task.likelihood.observed_fraction < 1 and bool(find_unobserved_targets(self.rows).any())

    def create_splitter(self, rows: InMemoryDataset) -> Splitter:
        return Splitter.from_rows(rows, self.schema, has_classes=self.task.classes is not None)

    def hold_out_rows[Data: Dataset](
        self, rows: Data, fraction: float, rng: np.random.Generator
    ) -> tuple[Data, InMemoryDataset | None]:
        return hold_out_rows(rows, self.schema, fraction, rng, has_classes=self.task.classes is not None)

    def replace_likelihood(self, likelihood: Likelihood) -> Job:
        if likelihood is self.task.likelihood:
            return self
        return replace(self, task=replace(self.task, likelihood=likelihood))
