"""Levenberg-Marquardt minimisation of a state-space model's simulation error over windows of the recordings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul
from typing import NamedTuple

import numpy as np

from phifit.dynamics.state_space import StateSpaceModel
from phifit.engine.dataset import InMemoryDataset
from phifit.features.priors import Prior
from phifit.graph.derivatives import vjp
from phifit.graph.layout import concatenate_flat, get_flat_indexes, reshape, split, take, zeros
from phifit.graph.node import Array, Node, as_per_row, constant, input_data
from phifit.graph.products import GRAM
from phifit.graph.scan import scan
from phifit.graph.scan_reduce import scan_reduce
from phifit.solvers.curvature import Curvature, GramMatrix
from phifit.solvers.likelihoods import SquaredLoss
from phifit.solvers.loop import Deadline
from phifit.solvers.options import SolverOptions
from phifit.solvers.penalty import Penalty
from phifit.solvers.problem import Problem
from phifit.solvers.solve import solve_problem

PRIOR_PRECISION = 2.0  # of a hidden weight
_TOL = 1e-4
_MIN_WINDOWS = 24
_LINEAR_PENALTY_RATIO = 0.03  # to the hidden layer's: only enough to determine the unidentified directions


class Windows(NamedTuple):
    """`overlap` is the mean number of windows that score a sample.

    `sample_indexes` has the index of each window's steps in the concatenated recordings.
    """

    rows: InMemoryDataset
    overlap: float
    sample_indexes: Array

    def count_multiplicities(self) -> Array:
        """Return the number of windows that score the sample at each step, or 1 if none does."""
        counts = np.bincount(self.sample_indexes.ravel(), self.rows["X"][..., -1].ravel())
        return np.asarray(counts[self.sample_indexes].clip(1))


def estimate_sample_cost(system: StateSpaceModel) -> float:
    """Return the cost of an iteration for each sample: the sensitivities, their Gram matrix and the forward passes."""
    size = len(system.theta)
    return size * (35 * system.order * (system.order + system.output_count) + 1.3 * size * system.output_count + 600)


def build_windows(
    recordings: Sequence[Array], warmup_length: int, horizon: int, max_samples: int, min_count: int = _MIN_WINDOWS
) -> Windows:
    """Return windows of `warmup_length + horizon` samples.

    About `max_samples` samples are scored in all. Two channels are appended: the feedback mask, which is 1 during the
    warm-up, and the loss mask.
    """
    spans = np.array([len(recording) - warmup_length for recording in recordings])
    horizon = min(horizon, int(spans.max()))
    window_count = max(min_count, math.ceil(min(max_samples, int(spans.sum())) / horizon))
    starts = []
    first_indexes = np.cumsum([0, *map(len, recordings[:-1])])
    for recording, span, first_index in zip(recordings, spans, first_indexes, strict=True):
        count = max(round(window_count * span / spans.sum()), 1)
        offsets = np.unique(np.linspace(0, max(0, span - horizon), count).round().astype(int))
        starts += [(recording, offset, first_index) for offset in offsets]
    selected = np.unique(np.linspace(0, len(starts) - 1, min(len(starts), window_count * 9 // 8)).astype(int))
    steps = np.arange(warmup_length + horizon)
    is_warmup = steps < warmup_length
    windows = []
    sample_indexes = []
    for recording, offset, first_index in (starts[index] for index in selected):
        is_scored = ~is_warmup & (offset + steps < len(recording))
        windows.append(np.c_[recording.take(offset + steps, axis=0, mode="clip"), is_warmup, is_scored])
        sample_indexes.append(first_index + offset + steps)
    rows = np.stack(windows)
    return Windows(InMemoryDataset({"X": rows}), max(1.0, rows[..., -1].sum() / spans.sum()), np.array(sample_indexes))


class SimulationProblem(Problem):
    """Each window is a row, and its errors are the outputs. Their Jacobian comes from forward sensitivities."""

    def __init__(self, system: StateSpaceModel, windows: InMemoryDataset) -> None:
        self.system = system
        self._samples = input_data("X", windows["X"].shape[1:])
        weights = system.build_parameter_nodes()
        # The solver's damping assumes errors of order one, and an integrated output varies little within a window.
        outputs = windows["X"][..., system.input_count : -2]
        changes = np.sqrt(np.mean((outputs - outputs[:, :1]) ** 2, axis=(0, 1)))
        self.error_scale = np.where(system.is_output_integrated & (changes > 0), changes, 1.0)
        trajectory = scan(self._build_step, system.build_initial_state(self._samples), self._samples, weights)
        errors = take(trajectory, get_flat_indexes(trajectory)[:, system.order :])
        upper = np.full(len(system.theta), np.inf)
        super().__init__(errors, constant(0.0), SquaredLoss(), weights, -upper, upper, upper > 0, windows, "native")
        self.fixed = system.fixed_indexes

    def _build_step(self, state: Node, sample: Node, *weights: Node) -> Node:
        state, error = self.system.build_observer_step(state, sample, *weights)
        return concatenate_flat([state, error * (1 / self.error_scale) if self.system.integrated_outputs else error])

    def compute_errors(self, theta: Array) -> Array:
        """Return the errors, shaped `(windows, steps, outputs)`, with zeros where the loss is masked."""
        return self.run_graph("errors", lambda: [self.prediction], theta=theta)[0]

    def compute_gradient(self, theta: Array, windows: Array) -> Array:
        """Return the gradient of the loss on other `windows` of the same shape."""
        rows = InMemoryDataset({"X": windows})
        return self.run_graph("only gradient", lambda: [self.build_gradient_graph()], rows, theta=theta)[0]

    def compute_curvature(
        self, theta: Array, is_penalty_diagonal: bool, *, use_float32: bool = False, rows: InMemoryDataset | None = None
    ) -> Curvature:
        return GramMatrix(self.compute_gram(theta))

    def compute_gram(self, theta: Array) -> Array:
        """Return `JᵀJ`, of which only the lower triangle is valid."""
        return self.run_graph("JᵀJ", lambda: [self._build_gram()], theta=theta)[0]

    def _build_gram(self) -> Node:
        order = self.system.order
        size = self.size

        def propagate_sensitivities(carry: Node, sample: Node, *weights: Node) -> tuple[Node, list[Node], list[Node]]:
            """`carry` holds the state, followed by the gradient of each of its entries with respect to the weights."""
            state, *sensitivities = split(carry, [(order,), *[(size,)] * order])
            outputs = self._build_step(state, sample, *weights)
            gradients = []
            for cotangent in np.eye(outputs.size):
                state_gradient, *direct = vjp(outputs, constant(cotangent), [state, *weights], summed=False)
                indirect = map(mul, split(state_gradient, [(1,)] * order), sensitivities, strict=True)
                gradients.append(as_per_row(reduce(add, indirect, concatenate_flat(direct))))
            gram = GRAM([reshape(concatenate_flat(gradients[order:]), (self.system.output_count, size))], (size, size))
            return concatenate_flat([take(outputs, np.arange(order)), *gradients[:order]]), [], [gram]

        initial_carry = concatenate_flat([self.system.build_initial_state(self._samples), zeros((order * size,))])
        return scan_reduce(propagate_sensitivities, initial_carry, [self._samples], self.parameters)[2][0]

    def compute_relative_precisions(self) -> Array:
        """Return each weight's prior precision, relative to the hidden layer's.

        With integrators, only the readout has the latter, so that the units can be as steep as dry friction.
        """
        indexes = self.system.replace_theta(np.arange(self.size))
        hidden = indexes.output_weights[len(indexes.hidden_weights) :].ravel()
        if not self.system.integrated_outputs:
            hidden = np.r_[hidden, indexes.hidden_weights.ravel(), indexes.hidden_biases]
        return np.where(np.isin(np.arange(self.size), hidden), 1.0, _LINEAR_PENALTY_RATIO)

    def minimize_error(self, theta: Array, strength: float, max_iter: int, deadline: Deadline) -> Array:
        """Return the improved `theta`. `strength` is the hidden layer's L2 penalty, relative to the summed loss."""
        precisions = self.compute_relative_precisions()
        values = np.array([_LINEAR_PENALTY_RATIO, 1.0])
        groups = [(np.flatnonzero(precisions == value), Prior.RIDGE) for value in values]
        penalty = replace(Penalty.from_priors(self.size, groups, 1.0, is_tunable=False), strengths=strength * values)
        options = SolverOptions(solver="lm", l2=penalty, max_iter=max_iter, tol=_TOL)
        return solve_problem(self, theta, options, deadline=deadline).theta
