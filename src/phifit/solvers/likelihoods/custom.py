"""The likelihood of a loss that the user wrote in NumPy."""

from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.numpy_program import NumpyProgram
from phifit.graph.derivatives import jvp, vjp
from phifit.graph.elementwise import absolute, equal, greater, maximum, sqrt, where
from phifit.graph.layout import broadcast, sum_over
from phifit.graph.node import Array, Node, as_per_row, constant, input_data
from phifit.graph.traversal import substitute_nodes
from phifit.solvers.likelihoods.base import Likelihood

# In standardized units. A lower floor on a residual converges closer to a kink of the loss, in more steps.
_MIN_RESIDUAL = 1e-6
_MIN_EXPECTED_RESIDUAL = 0.1  # a lower one slows boosting near a kink, and a higher one overshoots it
_MIN_CURVATURE = 1e-8
DOMAIN_STEP = 1e-5  # from a target towards the mean, which avoids 0 * log(0); float32 would not resolve a lower one


@dataclass(frozen=True, eq=False)
class TracedLoss:
    """The graph of `loss(y, prediction)`. A loaded estimator has it in place of the function.

    `nodes` are in topological order, and end with one row's losses. `inputs` are the placeholders of the flat y and
    prediction, in raw units.
    """

    name: str
    nodes: tuple[Node, ...]
    inputs: tuple[Node, Node]

    def apply(self, y: Node, prediction: Node) -> Node:
        return substitute_nodes(self.nodes[-1:], dict(zip(self.inputs, (y, prediction), strict=True)))[0]

    def __call__(self, y: Any, prediction: Any) -> Array:
        """Return each row's loss."""
        return np.ravel(self._evaluate(sum_over(self.nodes[-1]), y, prediction))

    def compute_gradient(self, y: Array, prediction: Array) -> Array:
        """Return the gradient of each row's loss with respect to its prediction."""
        (gradient,) = vjp(sum_over(self.nodes[-1]), constant(1.0), [self.inputs[1]])
        return self._evaluate(as_per_row(gradient), y, prediction)

    def _evaluate(self, graph: Node, y: Any, prediction: Any) -> Array:
        arrays = {"y": y, "prediction": prediction}
        rows = InMemoryDataset({name: np.asarray(x, float).reshape(len(x), -1) for name, x in arrays.items()})
        with np.errstate(all="ignore"):
            return NumpyProgram([graph])({}, rows)[0]

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class CustomLoss(Likelihood):
    """A user's loss, normalized like a deviance so that the marginal likelihood can select a penalty.

    Attributes
    ----------
    shift, scale : tuple of float
        The map from the task's units to the raw units of each target.
    factor : float
        The multiplier that gives a good constant prediction the loss that the mean has under squared loss.
    min_loss : float or None
        The mean of the rows' minimum losses, or None if each row has its minimum at `prediction = y`.
    observed_fraction : float
        The fraction of targets that are not NaN.
    fill_values : tuple of float
        The value that the loss receives for each missing target, in the task's units. Its prediction is then zero.
    padding_indexes : tuple of int
        The targets that the loss does not read. They count as missing if all other targets of the row are.
    """

    is_custom = True

    loss: TracedLoss = field(kw_only=True)
    shift: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    factor: float = 1.0
    min_loss: float | None = None
    observed_fraction: float = 1.0
    fill_values: tuple[float, ...] = (0.0,)
    padding_indexes: tuple[int, ...] = ()

    def compute_loss(self, f: Node, y: Node) -> Node:
        f = self._mask_missing(f, y)
        y = self._fill_missing(y)
        return self.factor * (self._build_raw_loss(f, y) - self._build_min_loss(y))

    def compute_gradient(self, f: Node, y: Node) -> Node:
        return self._build_derivatives(f, y)[0]

    def apply_hessian_sqrt(self, f: Node, y: Node, v: Node) -> Node:
        return sqrt(self._build_curvature(f, y, _MIN_RESIDUAL)) * v

    def compute_hessian_diagonal(self, f: Node, y: Node) -> Node:
        return self._build_curvature(f, y, _MIN_EXPECTED_RESIDUAL)

    def compute_log_likelihood(self, f: Array, y: Array, rows: InMemoryDataset, scale: Array) -> tuple[float, int]:
        raise ValueError("a custom loss does not specify a distribution of y")

    def _mask_missing(self, values: Node, y: Node) -> Node:
        """Return `values` with zeros, the best constant prediction, where y is NaN."""
        if self.observed_fraction == 1:
            return values
        is_observed = equal(y, y)
        if self.padding_indexes:
            is_padding = constant(np.isin(np.arange(y.size), self.padding_indexes).astype(float))
            is_observed = where(is_padding, sum_over(is_observed * (1 - is_padding)), is_observed)
        return where(is_observed, values, 0)

    def _fill_missing(self, y: Node) -> Node:
        return y if self.observed_fraction == 1 else where(equal(y, y), y, np.array(self.fill_values))

    def _build_raw_loss(self, f: Node, y: Node) -> Node:
        shift, scale = np.array(self.shift), np.array(self.scale)
        raw_y = where(equal(y, -shift / scale), 0, y * scale + shift)  # rounding must not change the sign of a zero
        return sum_over(self.loss.apply(raw_y, f * scale + shift))

    def _build_min_loss(self, y: Node) -> Node:
        if self.min_loss is not None:
            return constant(self.min_loss)
        exact = self._build_raw_loss(y, y)
        interior = y + where(greater(y, 0), -DOMAIN_STEP, DOMAIN_STEP)
        return where(equal(exact, exact), exact, self._build_raw_loss(interior, y))

    def _build_derivatives(self, f: Node, y: Node) -> list[Node]:
        """Return the gradient and Hutchinson's estimate of the Hessian's diagonal.

        The estimate is exact for a separable loss. Any two outputs have opposite signs in some probe, so it is positive
        for a softmax, whose Hessian has row sums of zero.
        """
        placeholder = input_data("f", f.shape)
        loss = self._build_raw_loss(self._mask_missing(placeholder, y), self._fill_missing(y))
        (gradient,) = vjp(loss, constant(self.factor), [placeholder])
        bits = np.arange((f.size - 1).bit_length() + 1)
        probes = [constant(1.0 - 2 * (np.arange(f.size).reshape(f.shape) >> bit & 1)) for bit in bits]
        diagonal = reduce(add, (probe * jvp(gradient, {placeholder: probe}) for probe in probes)) / len(probes)
        return substitute_nodes([gradient, diagonal], {placeholder: f})

    def _build_curvature(self, f: Node, y: Node, min_residual: float) -> Node:
        """Return a positive diagonal surrogate of the Hessian.

        It is at least the weight of iteratively reweighted least squares, which is positive where the loss is linear
        or concave.
        """
        gradient, hessian = self._build_derivatives(f, y)
        curvature = maximum(absolute(hessian), _MIN_CURVATURE)
        if self.min_loss is None:
            residual = self._mask_missing(f - y, y)
            if self.loss.nodes[-1].size == f.size:
                secant = absolute(gradient) / maximum(absolute(residual), min_residual)
            else:
                secant = sqrt(sum_over(gradient * gradient) / maximum(sum_over(residual * residual), min_residual**2))
            curvature = maximum(curvature, broadcast(secant, f.shape))
        return self._mask_missing(curvature, y)
