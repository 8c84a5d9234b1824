"""The state of one graph-building pass: the input data and the parameters registered so far."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from phifit.data.columns import Column
from phifit.data.missing_targets import impute_targets
from phifit.data.sampling import draw_retained_sample, draw_summary_sample
from phifit.data.schema import Schema
from phifit.data.statistics import compute_mean_and_std
from phifit.engine.cost import estimate_row_cost
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.engine.numpy_program import NumpyProgram
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterTable
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.elementwise import equal, greater, where
from phifit.graph.layout import flatten, get_flat_indexes, reshape, sum_over, take
from phifit.graph.node import Array, Node, Shape, input_data
from phifit.records import replace_fields

_MAX_SAMPLING_COST = 2e7  # for one node's sample; more gives better statistics and a slower build


class BuildContext:
    """The state of one pass of `build_graph` through a composition.

    With an `rng`, the pass initializes unbuilt layers and standardizes values. Without one, it
    uses the existing parameters in raw units.
    """

    def __init__(
        self, rows: Dataset, schema: Schema, rng: np.random.Generator | None = None, *, is_fitting: bool = False
    ) -> None:
        self._rows = rows
        self.schema = schema
        self.rng = rng
        self.is_fitting = is_fitting  # whether the graph is for an estimator's fit, so that the rows have a target
        self.table = ParameterTable()
        self.is_formula_alone = False  # whether the model is one formula, with no layer before, within or after it
        self.input_scaling: AffineTransform | None = None  # of an earlier fit, in place of that of the rows
        self.group_keys: set[str | int] = set()  # the `by` of all parameters; user code does not receive these columns
        self.group_nodes: dict[Param, Node] = {}  # the rows' values of each parameter by group
        self.logits: dict[Node, list[Node]] = {}  # the class and label logits of an imported network's probabilities
        self.unconstrained_monotone_count = (
            0  # monotone spline columns whose weights no final linear map has constrained yet
        )
        self._raw_input = input_data("X", rows.shapes["X"])
        self.gradient_clip = math.inf  # the maximum norm of the mean gradient, set by recurrent layers
        # For ragged sequences: each row's unpadded length, by the padded length of the tensor.
        self.sequence_lengths: dict[int, Node] = {}
        if schema.is_ragged:
            mask_channel = take(
                input_data("X", self._raw_input.shape, scale=np.ones(1)), get_flat_indexes(self._raw_input)[:, -1]
            )
            self.sequence_lengths[mask_channel.size] = reshape(sum_over(mask_channel), ())

    @property
    def is_building(self) -> bool:
        return self.rng is not None

    @property
    def rows(self) -> InMemoryDataset:
        """The rows, which must be in memory."""
        assert isinstance(self._rows, InMemoryDataset)
        return self._rows

    @cached_property
    def encoded_input(self) -> ScaledTensor:
        """The input columns, followed by their missing-value indicators. Codes and indicators are not standardized."""
        if self.is_formula_alone:  # it reads only the raw values
            width = self._raw_input.shape[-1]
            return ScaledTensor.from_raw(self._raw_input, AffineTransform(np.zeros(width), np.ones(width)))
        if self.input_scaling and self.input_scaling.scale.shape == self._raw_input.shape[-1:]:
            return ScaledTensor.from_raw(self._raw_input, self.input_scaling)
        columns = self.schema.columns
        code_indexes = [column.position for column in columns if not column.is_continuous]
        return self.standardize(
            self._raw_input,
            [*code_indexes, *(c.indicator_position for c in columns if c.indicator_position is not None)],
        )

    def get_input(self) -> ScaledTensor:
        """Return the input of the outermost function, without indicators or the padding mask."""
        columns = self.schema.columns
        if self.schema.is_ragged:
            return self.encoded_input.select_columns(range(self.schema.shape[-1]))
        if not columns:
            return self.encoded_input
        return replace_fields(self.encoded_input.select_columns(range(len(columns))), columns=columns)

    def get_sequence_length(self, x: Node) -> Node | None:
        """Return each row's unpadded length, or None unless `x` holds ragged sequences."""
        return self.sequence_lengths.get(x.shape[0]) if len(x.shape) == 2 else None

    def build_step_mask(self, x: Node) -> Node | None:
        """Return a mask `(steps, 1)` that is zero on the padding of `x`, or None if `x` has no padding."""
        length = self.get_sequence_length(x)
        return length and greater(length, np.arange(x.shape[0])[:, None])

    def select_last_step(self, x: Node) -> Node:
        if length := self.get_sequence_length(x):
            return flatten(sum_over(where(equal(length, 1 + np.arange(x.shape[0])[:, None]), x, 0), [0]))
        return take(x, get_flat_indexes(x)[-1])

    def flatten_rows(self, x: ScaledTensor, caller_name: str) -> ScaledTensor:
        """Return `x` with each row flattened to a vector. `caller_name` is for the error message."""
        if self.get_sequence_length(x.z):
            raise ValueError(
                f"{caller_name} needs rows of one size, but they are sequences of unequal length, "
                f"up to shape {x.z.shape}. Put Last() or GlobalPool() before it."
            )
        return (self.ensure_affine(x)[0] if x.basis_changes and len(x.z.shape) > 1 else x).flatten_rows()

    def remove_basis_changes(self, x: ScaledTensor) -> ScaledTensor:
        """Return `x` with a per-column scaling instead of any basis changes."""
        return self.ensure_affine(x)[0] if x.basis_changes else x

    def restandardize(self, x: ScaledTensor, transform: AffineTransform) -> Node:
        """Return `x.apply_scaling(transform)`. Input columns are read again, so an outlier causes no cancellation."""
        if not x.columns:
            return x.apply_scaling(transform)
        indexes = [column.position for column in x.columns]
        shift, scale = np.ones((2, self.encoded_input.width))
        shift[indexes] = transform.shift
        scale[indexes] = transform.scale
        return take(input_data("X", self._raw_input.shape, shift, scale), np.array(indexes))

    def update_columns(self, selected_columns: Sequence[Column], **changes: Any) -> None:
        """Replace fields of `selected_columns` in the schema, to record the model's requirements on them."""
        indexes = {column.position for column in selected_columns}
        columns = tuple(replace_fields(c, **changes) if c.position in indexes else c for c in self.schema.columns)
        self.schema = replace(self.schema, columns=columns)

    def sample_values(self, node: Node) -> tuple[Array, Array]:
        """Return the values of `node` at the initial parameters on a sample of the rows, and the sample weights."""
        rows = draw_summary_sample(self._rows, "X")
        if node is self._raw_input:
            return rows["X"], rows.weights
        program = NumpyProgram([node])
        max_row_count = max(256, int(_MAX_SAMPLING_COST / estimate_row_cost(program.order)))
        if program.has_untraced_nodes:
            rows = self.rows
        elif len(rows) > max_row_count and len(program.order) > 2:  # reading input columns is cheap
            rows = rows.select_rows(np.linspace(0, len(rows) - 1, max_row_count))
        return program({"theta": self.table.get_initial_theta()}, rows)[0], rows.weights

    def draw_sample(self) -> InMemoryDataset:
        """Return a sample of the rows, with all their arrays."""
        return draw_retained_sample(self._rows)

    def sample_with_targets(self, node: Node) -> tuple[Array, Array, Array]:
        """Return the node's initial values, the raw targets and the weights, on a sample of a fit's rows."""
        rows = self.draw_sample()
        return (
            NumpyProgram([node])({"theta": self.table.get_initial_theta()}, rows)[0],
            impute_targets(rows["y"]),
            rows.weights,
        )

    def evaluate_all_rows(self, node: Node, shape: Shape) -> Dataset:
        """Return the values of `node` at the initial parameters on all rows, as a dataset "X" of row shape `shape`."""
        return self._rows.map_chunks(
            partial(_evaluate_chunk, NumpyProgram([node]), self.table.get_initial_theta(), shape)
        )

    def find_unique_values(self, node: Node) -> Array:
        """Return the sorted unique values of `node` at the initial parameters, over all rows."""
        return self._rows.reduce(
            partial(_find_chunk_unique_values, NumpyProgram([node]), self.table.get_initial_theta()), np.union1d
        )

    def standardize(self, raw: Node, exempt_indexes: list[int] | None = None) -> ScaledTensor:
        """Return a tensor for `raw`, standardized on a sample when building, except at `exempt_indexes`."""
        if not self.is_building:
            return ScaledTensor.from_scaled(raw)
        center, std = compute_mean_and_std(*self.sample_values(raw))
        scale = AffineTransform.from_center_and_std(center, std).scale
        if exempt_indexes:
            center[exempt_indexes] = 0.0
            scale[exempt_indexes] = 1.0
        return ScaledTensor.from_raw(raw, AffineTransform(center, scale), std == 0)

    def ensure_affine(self, x: ScaledTensor) -> tuple[ScaledTensor, AffineTransform]:
        """Return `x` in a form with a constant per-column affine transform, and that transform."""
        while (transform := x.transform) is None:
            x = self.standardize(x.raw)
        return x, transform


def _evaluate_chunk(program: NumpyProgram, theta: Array, shape: Shape, rows: InMemoryDataset) -> InMemoryDataset:
    return InMemoryDataset({"X": program({"theta": theta}, rows)[0].reshape(-1, *shape)})


def _find_chunk_unique_values(program: NumpyProgram, theta: Array, rows: InMemoryDataset, _start: int) -> Array:
    return np.unique(program({"theta": theta}, rows)[0])
