"""The interface of a likelihood: its loss as a graph, and its link, variance and dispersion."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from phifit.data.statistics import compute_median_and_robust_std
from phifit.engine.dataset import InMemoryDataset
from phifit.graph.elementwise import (
    maximum,
)  # fmt: skip
from phifit.graph.node import Array, Node, constant


@dataclass(frozen=True)
class Likelihood(ABC):
    """A family and its link. The loss is the negative log likelihood of a row of weight one, times the dispersion.

    Attributes
    ----------
    dispersion : float or None
        None if it is estimated from the residuals.
    min_dispersion : float
        A lower bound on that estimate. For counts it is the Poisson value, which is also the spacing of y.
    design_effect : float
        The number of rows that carry the information of one independent observation.
    relative_design_effects : tuple or None
        For each feature of the readout and then the intercept, its fraction of `design_effect`.
    lower_bounds : tuple or None
        For each target, a value that predictions are clipped to.
    """

    link_name: ClassVar[str] = "identity"
    is_gaussian: ClassVar[bool] = False
    is_least_squares: ClassVar[bool] = False  # Gaussian, with the same weight for each target
    is_robust: ClassVar[bool] = False  # the loss itself depends on the noise level
    is_noise_adaptive: ClassVar[bool] = False  # it has a setting that is estimated from the residuals between fits
    is_nonnegative: ClassVar[bool] = False  # the mean is positive, and determines the variance
    is_count: ClassVar[bool] = False  # y counts events or sums their amounts, so it can be zero
    is_categorical: ClassVar[bool] = False
    is_multilabel: ClassVar[bool] = False
    is_custom: ClassVar[bool] = False  # the user wrote the loss
    observed_fraction = 1.0  # of the targets. A likelihood that ignores missing ones (NaN) has it as a field

    dispersion: float | None = None
    min_dispersion: float = field(default=0.0, kw_only=True)
    design_effect: float = field(default=1.0, kw_only=True)
    relative_design_effects: tuple[float, ...] | None = field(default=None, kw_only=True)
    lower_bounds: tuple[float, ...] | None = field(default=None, kw_only=True)

    @abstractmethod
    def compute_loss(self, f: Node, y: Node) -> Node: ...

    @abstractmethod
    def compute_gradient(self, f: Node, y: Node) -> Node:
        """Return the gradient of the loss with respect to f."""

    @abstractmethod
    def apply_hessian_sqrt(self, f: Node, y: Node, v: Node) -> Node:
        """Return `L @ v`, where `L @ L.T` is the Hessian with respect to f, or a positive semidefinite surrogate."""

    def apply_hessian(self, f: Node, y: Node, v: Node) -> Node:
        """Return the Hessian times v. A subclass whose Hessian is not diagonal must override this."""
        return self.apply_hessian_sqrt(f, y, self.apply_hessian_sqrt(f, y, v))

    def compute_hessian_diagonal(self, f: Node, y: Node) -> Node:
        return self.apply_hessian(f, y, constant(np.ones(f.shape)))

    def apply_inverse_link(self, f: Node) -> Node:
        """Return the prediction for the linear predictor f."""
        return f if self.lower_bounds is None else maximum(f, constant(self.lower_bounds))

    def compute_moments(self, f: Array, exposures: Array | float = 1.0) -> tuple[Array, Array, Array]:
        """Return the unclipped mean of a regression, its derivative by f, and the variance function.

        They describe the rate, y per unit of exposure. `exposures` are relative to the training rows' mean.
        """
        return f, np.ones(f.shape), np.ones(f.shape)

    def compute_exposure_weights(self, exposures: Array) -> Array:
        """Return the factor by which each row's exposure multiplies its weight in the loss."""
        return np.ones_like(exposures)

    def ignore_exposure(self) -> Likelihood:
        """Return a likelihood whose graphs read only f and y. Its estimates are consistent, if less efficient."""
        return self

    def compute_link_variance(self, f: Array, pearson_variance: Array | float) -> Array:
        """Return the variance of f at which the mean's is `pearson_variance` times the variance function."""
        _, link_derivative, variance_function = self.compute_moments(f)
        return np.asarray(pearson_variance * variance_function / link_derivative**2)

    def shift_mean(self, mean: Array, changes: Array) -> Array:
        """Return the mean after the changes of f that alter it by `changes` to first order."""
        return np.asarray(mean + changes)

    def get_min_target(self) -> float | Array:
        """Return the lower end of the target's domain."""
        return -math.inf if self.lower_bounds is None else np.array(self.lower_bounds)

    def get_target_weights(self) -> tuple[float, ...] | None:
        """Return each target's relative precision, if the likelihood itself holds them."""
        return None

    def get_noise_stds(self) -> Array:
        """Return the standard deviation of the noise that the loss assumes, for all targets or for each."""
        return np.sqrt([self.dispersion or 1.0])

    def adapt_to_noise(self, stds: Array, row_count: int) -> Likelihood:
        """Return the likelihood for noise with each target's standard deviation. Only a robust one changes."""
        return self

    def compute_gradient_moments(self, stds: Array) -> tuple[Array, Array]:
        """Return the mean Hessian and the variance of the gradient, under normal noise with these `stds`."""
        return np.ones_like(stds), stds**2

    def estimate_normal_stds(self, residuals: Array, frequencies: Array) -> Array:
        """Return, for each target, the standard deviation of normal noise that acts on the fit as `residuals` do."""
        return compute_median_and_robust_std(residuals, frequencies)[1]

    def get_pearson_ratio(self) -> float:
        """Return the expected ratio of Pearson's statistic to the deviance, which is twice the loss."""
        return 1.0

    def estimate_dispersion(self, statistic: float, residual_dof: float) -> float:
        """Return the known dispersion, or the deviance or Pearson `statistic` per degree of freedom.

        Counts keep the Poisson dispersion unless the estimate exceeds it by two standard errors.
        """
        if self.dispersion:
            return self.dispersion
        if residual_dof <= 0:
            return self.min_dispersion or math.inf
        estimate = statistic / residual_dof
        is_overdispersed = estimate > self.min_dispersion * (1 + 2 * math.sqrt(2 / residual_dof))
        return estimate if is_overdispersed else self.min_dispersion

    def compute_log_likelihood(self, f: Array, y: Array, rows: InMemoryDataset, scale: Array) -> tuple[float, int]:
        """Return the log likelihood in the target's raw units, and the number of estimated dispersion parameters.

        f and y are `(rows, targets)` in the task's units. `scale` is each target's unit, times that of any exposure.
        """
        raise ValueError("a robust loss does not specify a distribution of y")

    def compute_quantiles(
        self, probabilities: Array, mean: Array, variance: Array, exposures: Array | float = 1.0
    ) -> Array | None:
        """Return `(probabilities, rows)` quantiles of a new observation, or None if the residuals must give them."""
        return None
