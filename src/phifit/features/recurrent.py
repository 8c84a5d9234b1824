"""Recurrent layers, whose weights are shared over time steps."""

import math
from dataclasses import replace

import numpy as np

from phifit.features.activations import Sigmoid, Tanh
from phifit.features.base import Composite, FeatureFunction, require_count
from phifit.features.context import BuildContext
from phifit.features.convolution.grids import require_grid
from phifit.features.graph import Graph
from phifit.features.layers import Dense
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.features.time_distributed import create_step_context, scan_steps
from phifit.graph.callback import get_untraced_reason
from phifit.graph.layout import concatenate_flat, zeros
from phifit.graph.node import Node, input_data

_MAX_SAMPLED_STEPS = 2048  # for initializing the cell; more give better statistics and a slower build


class Recurrent(Composite):
    """Apply a cell along rows of shape `(steps, channels)`, and output its state after each step.

    Parameters
    ----------
    cell : FeatureFunction
        Maps one step's channels, followed by the state, to the next state.
    state : int
        The width of the state, which is initially zero.
    truncate : int, optional
        Under Adam, the window length of truncated backpropagation through time. The state itself
        is carried across windows.
    clip : float or None
        Under Adam, the maximum norm of a batch's mean gradient.

    Examples
    --------
    >>> running_sum = pf.Recurrent(pf.Linear(1, theta=[1.0, 1.0]), state=1)
    >>> running_sum([[[1.0], [2.0], [3.0]]]).ravel()
    array([1., 3., 6.])
    """

    keeps_step_axis = True

    def __init__(
        self, cell: FeatureFunction, state: int, *, truncate: int | None = None, clip: float | None = 1.0
    ) -> None:
        super().__init__(cell)
        name = type(self).__name__
        self.state = require_count(state, f"The state of {name}")
        self.truncate = None if truncate is None else require_count(truncate, f"truncate in {name}")
        if clip is not None and not 0 < clip < math.inf:
            raise ValueError(f"clip in {name} must be a positive number or None, got {clip!r}.")
        self.clip = clip

    def _find_input_functions(self) -> list[FeatureFunction]:
        return [self]

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = require_grid(x, context, self, [1])
        next_state = self._build_next_state(x, context)
        context.gradient_clip = min(context.gradient_clip, self.clip or math.inf)
        truncate = self.truncate if context.is_fitting else None
        return ScaledTensor.from_scaled(scan_steps(next_state, x.z, self.state, is_recurrent=True, truncate=truncate))

    def _build_next_state(self, x: ScaledTensor, context: BuildContext) -> Node:
        """Return the next state, as a graph whose input is one step of `x.z` followed by the state."""
        steps = context.sample_values(x.z)[0].reshape(-1, x.width)
        steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_SAMPLED_STEPS), dtype=int)]
        # Initialize the cell's knots and scaling as if the state were uniform on [-1, 1].
        states = np.random.default_rng(0).uniform(-1, 1, (len(steps), self.state))
        step_context = create_step_context(np.hstack([steps, states]), context)
        shift = concatenate_flat([x.shift, zeros((self.state,))])
        scale = np.r_[x.scale, np.ones(self.state)]
        cell_input = ScaledTensor.from_scaled(input_data("X", step_context.schema.shape), shift, scale)
        cell_input = replace(cell_input, is_constant=np.r_[x.is_constant, np.zeros(self.state, bool)])
        try:
            next_state = self.sub_functions[0].build_graph(cell_input, step_context).raw
        except ValueError as error:
            raise ValueError(f"{self!r} cannot run on rows of shape {x.z.shape}. {error}") from None
        if next_state.shape != (self.state,):
            raise ValueError(
                f"The cell of {self!r} gives rows of shape {next_state.shape}, but the state has shape {(self.state,)}."
            )
        if reason := get_untraced_reason([next_state]):
            raise ValueError(f"The cell of Recurrent must be traceable, but {reason}.")
        return next_state


class RNN(Recurrent):
    """An Elman recurrent network: `h = tanh([x, h] @ weight + bias)` at each step.

    Parameters
    ----------
    width : int
        The width of the hidden state.
    truncate, clip : optional
        The backpropagation window and the maximum gradient norm, as for `Recurrent`.

    Examples
    --------
    >>> pf.RNN(4).build(np.ones((2, 10, 3))).n_theta
    32
    """

    def __init__(self, width: int, *, truncate: int | None = None, clip: float | None = 1.0) -> None:
        width = require_count(width, "The width of RNN")
        super().__init__(Dense(width) >> Tanh(), width, truncate=truncate, clip=clip)


class GRU(Recurrent):
    """A gated recurrent unit, with the equations of PyTorch.

    Parameters
    ----------
    width : int
        The width of the hidden state.
    truncate, clip : optional
        The backpropagation window and the maximum gradient norm, as for `Recurrent`.

    Examples
    --------
    >>> x = np.ones((2, 10, 3))
    >>> pf.GRU(4).build(x)(x).shape
    (2, 10, 4)
    """

    def __init__(self, width: int, *, truncate: int | None = None, clip: float | None = 1.0) -> None:
        width = require_count(width, "The width of GRU")
        cell = Graph(
            gates=Dense(2 * width) >> Sigmoid(),
            from_input=(Dense(width), f"input[:-{width}]"),
            from_state=(Dense(width), f"input[-{width}:]"),
            candidate=(Tanh(), f"from_input + gates[:{width}] * from_state"),
            state=f"candidate + gates[{width}:] * (input[-{width}:] - candidate)",
        )
        super().__init__(cell, width, truncate=truncate, clip=clip)


class LSTM(Recurrent):
    """A long short-term memory layer, which outputs its hidden state.

    One dense layer computes the input, forget, cell and output gates, in PyTorch's order. The
    forget gate has an additional bias of one, so that it initially retains the cell state.

    Parameters
    ----------
    width : int
        The width of the hidden state.
    truncate, clip : optional
        The backpropagation window and the maximum gradient norm, as for `Recurrent`.

    Examples
    --------
    >>> x = np.ones((2, 10, 3))
    >>> pf.LSTM(4).build(x)(x).shape
    (2, 10, 4)
    """

    def __init__(self, width: int, *, truncate: int | None = None, clip: float | None = 1.0) -> None:
        width = require_count(width, "The width of LSTM")
        cell = Graph(
            gates=(Dense(4 * width), f"input[:-{width}]"),
            input_gate=(Sigmoid(), f"gates[:{width}]"),
            forget_gate=(Sigmoid(), f"gates[{width}:{2 * width}] + 1"),
            candidate=(Tanh(), f"gates[{2 * width}:{3 * width}]"),
            output_gate=(Sigmoid(), f"gates[{3 * width}:]"),
            cell_state=f"forget_gate * input[-{width}:] + input_gate * candidate",
            cell_output=(Tanh(), "cell_state"),
            hidden="output_gate * cell_output",
            next_cell_state="cell_state",
        )
        super().__init__(cell, 2 * width, truncate=truncate, clip=clip)

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        return super().build_graph(x, context).select_columns(range(self.state // 2))


class Last(FeatureFunction):
    """Select the last step of each sequence, ignoring padding. It has no parameters.

    Examples
    --------
    >>> pf.Last()([[1.0, 2.0, 6.0], [5.0]])
    array([[6.],
           [5.]])
    """

    keeps_step_axis = False

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = require_grid(x, context, self, [1])
        return x.with_values(context.select_last_step(x.z))
