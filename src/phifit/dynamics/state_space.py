"""A discrete-time state-space model with one hidden layer, in standardised units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phifit.graph.elementwise import sqrt, tanh
from phifit.graph.layout import concatenate_flat, split, take, zeros
from phifit.graph.node import Array, Node, constant, parameter
from phifit.graph.products import matmul

_SQUAREPLUS_SMOOTHING = 0.25


@dataclass(frozen=True)
class StateSpaceModel:
    """With `v = [state, input]` and `h = activation(v @ hidden_weights + hidden_biases)`, a step is

        [increment, output] = [v, h] @ output_weights + output_biases
        next state = state + step_scale * increment + (measured output - output) @ observer_gain

    The last term acts only while the state is being estimated. `step_scale` is fixed at the standard deviation of each
    state's increments, so that the weights are of order one at any sampling rate. The activation is tanh if
    `is_saturating`, and otherwise squareplus, a smooth ReLU.

    The last states are integrators, one for each of `integrated_outputs`. They are not part of `v`, and each is added
    to its output, so its pole is exactly 1 and the dynamics are the same at any offset of that output. The weights of
    such an output are in units of its integrator's `step_scale`.
    """

    step_scale: Array
    observer_gain: Array
    output_weights: Array
    output_biases: Array
    hidden_weights: Array
    hidden_biases: Array
    is_saturating: bool = True
    integrated_outputs: tuple[int, ...] = ()

    @property
    def order(self) -> int:
        return len(self.step_scale)

    @property
    def input_count(self) -> int:
        return len(self.hidden_weights) - self.feedback_order

    @property
    def feedback_order(self) -> int:
        """The number of states that are not integrators."""
        return self.order - len(self.integrated_outputs)

    @property
    def integrator_matrix(self) -> Array:
        """The matrix `(states, outputs)` that adds each integrator to its output."""
        matrix = np.zeros((self.order, self.output_count))
        matrix[np.arange(self.feedback_order, self.order), list(self.integrated_outputs)] = 1
        return matrix

    @property
    def is_output_integrated(self) -> Array:
        return np.asarray(self.integrator_matrix.any(axis=0))

    @property
    def output_scale(self) -> Array:
        scale = np.ones(self.output_count)
        scale[list(self.integrated_outputs)] = self.step_scale[self.feedback_order :]
        return scale

    @property
    def output_count(self) -> int:
        return len(self.observer_gain)

    @property
    def width(self) -> int:
        return len(self.hidden_biases)

    @property
    def _weights(self) -> dict[str, Array]:
        hidden_names = ["hidden_weights", "hidden_biases"] if self.width else []
        return {
            name: getattr(self, name) for name in ("observer_gain", "output_weights", "output_biases", *hidden_names)
        }

    @property
    def is_input_affine(self) -> bool:
        return not self.hidden_weights[self.feedback_order :].any()

    def compute_poles(self) -> Array:
        """Return the eigenvalues of the linear part's transition matrix, without the integrators."""
        order = self.feedback_order
        return np.asarray(1 + np.linalg.eigvals(self.output_weights[:order, :order] * self.step_scale[:order]))

    @property
    def theta(self) -> Array:
        return np.concatenate([array.ravel() for array in self._weights.values()])

    @property
    def fixed_indexes(self) -> Array:
        """The entries of `theta` that are not trained: the hidden weights that are exactly zero."""
        return np.asarray(self.replace_theta(np.arange(len(self.theta))).hidden_weights[self.hidden_weights == 0], int)

    @property
    def parameter_count(self) -> int:
        return len(self.theta) - len(self.fixed_indexes)

    def build_parameter_nodes(self) -> list[Node]:
        arrays = self._weights.values()
        offsets = np.cumsum([0, *(array.size for array in arrays)]).tolist()
        return [parameter("theta", array.shape, offset) for array, offset in zip(arrays, offsets, strict=False)]

    def build_constant_nodes(self) -> list[Node]:
        return [constant(array) for array in self._weights.values()]

    def replace_theta(self, theta: Array) -> StateSpaceModel:
        arrays = (
            theta[node.attrs["start"] :][: node.size].reshape(node.shape) for node in self.build_parameter_nodes()
        )
        changes: dict[str, Any] = dict(zip(self._weights, arrays, strict=True))
        return replace(self, **changes)

    def add_hidden_units(
        self, count: int, std: float, rng: np.random.Generator, *, is_saturating: bool, is_input_affine: bool = False
    ) -> StateSpaceModel:
        """Return an equivalent model with `count` more hidden units, whose output weights are zero.

        If `is_input_affine`, they depend on the state alone.
        """
        fan_in = len(self.hidden_weights)
        new_weights = std * rng.standard_normal((fan_in, count)) / np.sqrt(fan_in)
        if is_input_affine:
            new_weights[self.feedback_order :] = 0
            new_weights *= 2
        return replace(
            self,
            is_saturating=is_saturating,
            output_weights=np.vstack([self.output_weights, np.zeros((count, len(self.output_biases)))]),
            hidden_weights=np.hstack([self.hidden_weights, new_weights]),
            hidden_biases=np.r_[self.hidden_biases, std * rng.standard_normal(count)],
        )

    def build_step(self, state: Node, u: Node, weights: Sequence[Node]) -> tuple[Node, Node]:
        """Return the next state and the current output."""
        _, output_weights, output_biases, *hidden = weights
        features = concatenate_flat([state, u])
        if self.integrated_outputs:
            features = take(features, np.delete(np.arange(features.size), np.s_[self.feedback_order : self.order]))
        if hidden:
            x = matmul(features, hidden[0]) + hidden[1]
            activations = tanh(x) if self.is_saturating else 0.5 * (x + sqrt(x * x + _SQUAREPLUS_SMOOTHING))
            features = concatenate_flat([features, activations])
        outputs = matmul(features, output_weights) + output_biases
        increment, output = split(outputs, [(self.order,), (self.output_count,)])
        if self.integrated_outputs:
            output = self.output_scale * output + matmul(state, constant(self.integrator_matrix))
        return state + self.step_scale * increment, output

    def build_initial_state(self, samples: Node) -> Node:
        """Return the observer's initial state: zero, except that an integrator equals its output's first sample."""
        if not self.integrated_outputs:
            return zeros((self.order,))
        first_output = take(samples, self.input_count + np.arange(self.output_count))
        return matmul(first_output, constant(self.integrator_matrix.T))

    def build_flat_observer_step(self, state: Node, sample: Node, theta: Node) -> tuple[Node, Node]:
        """Return `build_observer_step` for the concatenated weights `theta`."""
        return self.build_observer_step(state, sample, *split(theta, [array.shape for array in self._weights.values()]))

    def build_observer_step(self, state: Node, sample: Node, *weights: Node) -> tuple[Node, Node]:
        """Return the next state and the masked error, for a `sample` of `[u, y, feedback mask, loss mask]`."""
        u, y, feedback_mask, loss_mask = split(sample, [(self.input_count,), (self.output_count,), (1,), (1,)])
        state, output = self.build_step(state, u, weights)
        error = y - output
        gain = weights[0]
        if self.integrated_outputs:
            state_scale = np.r_[np.ones(self.feedback_order), self.step_scale[self.feedback_order :]]
            gain = gain * np.outer(1 / self.output_scale, state_scale)
        return state + matmul(feedback_mask * error, gain), loss_mask * error
