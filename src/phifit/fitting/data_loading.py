"""Reads the arguments of a fit into a `Job`, in memory or chunk by chunk."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import ChunkedInput, is_chunked, prefix_chunk_errors
from phifit.data.chunked.column_counts import ColumnCounts
from phifit.data.chunked.opening import open_chunked
from phifit.data.column_fitting import warn_of_exclusions
from phifit.data.columns import ColumnRole
from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.inputs import read_input
from phifit.data.missing_targets import fill_unobserved_rows
from phifit.data.observations import count_distinct_observations
from phifit.data.row_arguments import RowArguments
from phifit.data.schema import Schema
from phifit.data.targets import (
    ClassLabelReader,
    TargetReader,
    get_target_names,
    is_label_matrix,
    order_targets,
    read_labels,
)
from phifit.engine.chunked.dataset import ChunkedDataset
from phifit.engine.dataset import Dataset, InMemoryDataset
from phifit.features.base import FeatureFunction
from phifit.features.column_usage import get_column_policy
from phifit.features.ode.feature import ODE
from phifit.fitting.job import Job, Task, WarmStart
from phifit.fitting.options import FitOptions
from phifit.fitting.sequences import flatten_step_targets, has_per_step_target
from phifit.fitting.tasks import create_task
from phifit.fitting.weights import apply_weights, convert_to_rates
from phifit.graph.node import Array, Shape
from phifit.records import replace_fields
from phifit.solvers.likelihoods import LIKELIHOODS, TargetDomain
from phifit.solvers.loop import Deadline

_ZERO_WEIGHT_MESSAGE = "sample_weight or frequency_weight is zero in every row, so there is nothing to fit."


def read_job(
    X: Any,
    y: Any,
    options: FitOptions,
    arguments: RowArguments,
    validation: tuple[Any, Any] = (None, None),
    *,
    schema: Schema | None = None,
    task: Task | None = None,
    classes: Any = None,
    is_streaming: bool = False,
    warm_start: WarmStart | None = None,
) -> Job:
    """Validate, encode and weight the data, and start the fit's deadline.

    `schema` and `task` are those of earlier batches, and `classes` the labels that the user declared.
    """
    deadline = Deadline(options.max_time)
    if arguments.exposure is not None and validation[0] is not None:
        raise ValueError("exposure cannot be combined with X_val, whose exposure is unknown. Omit X_val and y_val.")
    if schema is None and isinstance(options.features, FeatureFunction):
        schema = options.features.get_input_schema()
    previous_task = warm_start.task if warm_start else task
    y = order_targets(y, previous_task.target_names) if previous_task else y
    has_ode = not is_streaming and _has_ode(options.features)
    reader = _create_target_reader(options, task, classes)
    encoder, rows = _RowEncoder(options, reader, schema, drops_unobserved_rows=has_ode).read(X, y, arguments)
    assert encoder.schema
    if task is None:
        task = create_task(
            rows, options, encoder.classes, previous_task, target_shape=encoder.target_shape, is_streaming=is_streaming
        )
        if target_names := get_target_names(y):
            task = replace(task, target_names=target_names)
    validation_rows = _read_validation_rows(*validation, options, encoder.schema, task)
    rows = apply_weights(rows, task)
    if validation_rows:  # the loss reads the same arrays from both sets
        row_count = len(validation_rows.arrays["y"])
        names = rows.shapes.keys() & {"weight", "target_weight"}
        unit_weights = {name: np.ones((row_count, *rows.shapes[name])) for name in names}
        validation_rows = InMemoryDataset({**unit_weights, **validation_rows.arrays}, validation_rows.index)
    return Job(task, encoder.schema, rows, validation_rows, options, deadline, warm_start)


def _has_ode(features: FeatureFunction | str | None) -> bool:
    return isinstance(features, FeatureFunction) and any(isinstance(f, ODE) for _, f in features.walk_functions())


def _create_target_reader(
    options: FitOptions, task: Task | None, classes: Any = None
) -> TargetReader | ClassLabelReader:
    domain = LIKELIHOODS[options.loss].domain
    if domain is not TargetDomain.CLASSES:
        if task:
            return TargetReader(task.output_count, domain, options.loss, task.likelihood.observed_fraction < 1)
        return TargetReader(None, domain, options.loss)
    known_classes = task.classes if task else None
    column_count = task.target.shape[-1] if task else None
    if classes is None or (column_count or 1) > 1:  # the classes of a label matrix are its columns
        return ClassLabelReader(known_classes, column_count)
    declared_classes = np.unique(classes)
    if known_classes is not None and not np.array_equal(declared_classes, known_classes):
        raise ValueError(
            f"classes={declared_classes.tolist()} is not the same as on the first call, {known_classes.tolist()}."
        )
    return ClassLabelReader(declared_classes, column_count)


def _read_validation_rows(X: Any, y: Any, options: FitOptions, schema: Schema, task: Task) -> InMemoryDataset | None:
    if X is None and y is None:
        return None
    if X is None or y is None:
        raise ValueError("X_val and y_val must be passed together, but one of them is None.")
    y = order_targets(y, task.target_names)
    _, rows = _RowEncoder(options, _create_target_reader(options, task), schema).read(X, y, RowArguments())
    rows = apply_weights(rows, task)
    return rows.load_rows(rows.max_rows_in_memory, np.random.default_rng(0))


@dataclass(frozen=True)
class _RowEncoder:
    """Encodes X and y. Reading returns a copy with the `schema`, `classes` and `target_shape` of the data."""

    options: FitOptions
    target_reader: TargetReader | ClassLabelReader
    schema: Schema | None
    classes: Array | None = None
    target_shape: Shape = ()  # of one row, or one step
    is_training_data: bool = False  # whether `schema` was learned from the rows that are read
    drops_unobserved_rows: bool = False

    def read(self, X: Any, y: Any, arguments: RowArguments) -> tuple[_RowEncoder, Dataset]:
        rows: Dataset
        if is_chunked(X):
            fitted_encoder, rows = self._read_chunks(open_chunked(X, {"y": y, **vars(arguments)}, self.options.n_jobs))
        else:
            fitted_encoder, rows = self._read_in_memory(X, y, arguments)
            if not self.schema and (observation_counts := fitted_encoder._count_observations(rows)) is not None:
                fitted_encoder, rows = self._read_in_memory(X, y, arguments, observation_counts)
        if not self.schema:
            assert fitted_encoder.schema
            warn_of_exclusions(fitted_encoder.schema.columns, self._get_roles(fitted_encoder.schema))
        if not len(rows):
            raise ValueError(_ZERO_WEIGHT_MESSAGE)
        return fitted_encoder, rows

    def _get_roles(self, schema: Schema) -> Sequence[ColumnRole]:
        return (
            get_column_policy(self.options.features)([column.name for column in schema.columns])
            if schema.columns
            else []
        )

    def _count_observations(self, rows: InMemoryDataset) -> Array | None:
        """Return each row's frequency with copies counted once, or None if that would not change the schema."""
        assert self.schema
        return count_distinct_observations(rows, self.schema, self._get_roles(self.schema))

    def _read_in_memory(
        self, X: Any, y: Any, arguments: RowArguments, observation_counts: Array | None = None
    ) -> tuple[_RowEncoder, InMemoryDataset]:
        y, has_target = fill_unobserved_rows(y) if self.drops_unobserved_rows else (y, None)
        schema, encoded, weights = self._encode_inputs(X, arguments, observation_counts, has_target)
        sample_shape = encoded.shape[:2] if has_per_step_target(self.options.features, schema, y) else encoded.shape[:1]
        target, classes = self.target_reader(
            flatten_step_targets(y, encoded, schema) if len(sample_shape) == 2 else y, math.prod(sample_shape)
        )
        if encoded.shape == target.shape == (1, target.size) and target.size > 1 and not self.schema:
            warnings.warn(
                f"X and y are one row of {target.size} columns. If those are samples, transpose them.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
        y = target.reshape(*sample_shape, -1)
        is_missing: Array | bool = False
        if arguments.sigma is not None and y.ndim == 2:
            is_missing = np.isnan(y) if has_target is None else np.isnan(y) | (has_target[:, None] == 0)
        arrays = arguments.read_arrays(len(encoded), y.shape[1] if y.ndim == 2 else 1, is_missing)
        rows = InMemoryDataset({"X": encoded, "y": y, **arrays}).scale_weights(has_target)
        if "exposure" in rows.arrays:
            rows = convert_to_rates(rows, self.options.loss)
        return replace_fields(self, schema=schema, classes=classes, target_shape=target.shape[1:]), rows.scale_weights(
            weights
        )

    def _encode_inputs(
        self, X: Any, arguments: RowArguments, observation_counts: Array | None, has_target: Array | None
    ) -> tuple[Schema, Array, Array | None]:
        """Return the schema, the encoded X and the weights. A new schema uses any given counts as frequencies."""
        unknown_masks: dict[int, Array] = {}
        if self.schema:
            encoded = self.schema.encode(X, self.options.estimator_name, unknown_masks, warn=not self.is_training_data)
            weights = arguments.read_weights(len(encoded))
            if self.is_training_data:
                weights = self.schema.exclude_rows(encoded, unknown_masks, weights)
            return self.schema, encoded, weights
        table = read_input(X)
        require_columns(self.options.features is None, table.is_one_dimensional)
        weights = arguments.read_weights(len(table))
        if weights is not None and not weights.any():
            raise ValueError(_ZERO_WEIGHT_MESSAGE)
        used_indexes = None if weights is None else np.flatnonzero(weights)
        if has_target is not None and len(has_target) == len(table):  # the target's reader rejects another length
            used_indexes = np.flatnonzero(has_target if weights is None else has_target * weights)
        frequencies = arguments.read_frequencies(len(table)) if observation_counts is None else observation_counts
        policy = get_column_policy(self.options.features)
        schema, encoded = Schema.from_table(
            table, used_indexes, policy=policy, frequencies=frequencies, unknown_masks=unknown_masks
        )
        return schema, encoded, schema.exclude_rows(encoded, unknown_masks, weights)

    def _read_chunks(self, chunked_input: ChunkedInput) -> tuple[_RowEncoder, ChunkedDataset]:
        source = chunked_input.source
        row_count = len(chunked_input)
        column_counts, observed_labels = source.map(
            partial(self._summarize_chunk, row_count), chunked_input.starts
        ).reduce(_merge_summaries)
        if not column_counts.row_count:
            raise ValueError(_ZERO_WEIGHT_MESSAGE)
        schema = self.schema or column_counts.infer_schema(get_column_policy(self.options.features))
        target_reader = (
            replace(self.target_reader, classes=self.target_reader.resolve_classes(observed_labels))
            if isinstance(self.target_reader, ClassLabelReader)
            else self.target_reader
        )
        encoder = replace(self, schema=schema, target_reader=target_reader, is_training_data=self.schema is None)
        encoder = replace(encoder, drops_unobserved_rows=False)  # all chunks must have the same arrays
        fitted_encoder, first_row = source.select([0]).map(encoder._read_first_row).collect()[0]
        chunks = source.map(encoder._read_chunk, chunked_input.starts).persist(8 * row_count * first_row.width)
        return fitted_encoder, ChunkedDataset(chunks, None if "weight" in first_row.shapes else chunked_input.lengths)

    def _summarize_chunk(
        self, total_row_count: int, chunk: tuple[Any, ...], start: int
    ) -> tuple[ColumnCounts, Array | None]:
        """Return the column counts of X, and the distinct labels of y for a classifier."""
        X, y, arguments = _split_chunk(chunk)
        require_columns(self.options.features is None, X.ndim == 1)
        with prefix_chunk_errors(start):
            weights = arguments.read_weights(len(X))
            used_indexes = None if weights is None else np.flatnonzero(weights)
            column_counts = ColumnCounts.from_chunk(
                X, used_indexes, start, total_row_count, arguments.read_frequencies(len(X))
            )
            if not isinstance(self.target_reader, ClassLabelReader):
                return column_counts, None
            if is_label_matrix(y) and not (X.ndim > 2 and y.shape[1] == X.shape[1]):
                return column_counts, np.arange(y.shape[1])
            y = np.ravel(y) if X.ndim > 2 and y is not None else y  # there may be a label for each step
            return column_counts, np.unique(read_labels(y, len(X) if y is None else len(y)))

    def _read_chunk(self, chunk: tuple[Any, ...], start: int) -> Dataset:
        with prefix_chunk_errors(start):
            return self._read_in_memory(*_split_chunk(chunk))[1]

    def _read_first_row(self, chunk: tuple[Any, ...]) -> tuple[_RowEncoder, InMemoryDataset]:
        """Return one row of the chunk, which has the shapes of all rows."""
        fitted_encoder, rows = self._read_in_memory(*_split_chunk(chunk))
        return fitted_encoder, InMemoryDataset({name: array[:1] for name, array in rows.arrays.items()})


def _split_chunk(chunk: tuple[Any, ...]) -> tuple[Any, Any, RowArguments]:
    return chunk[0], chunk[1], RowArguments(*chunk[2:])


def _merge_summaries(
    first: tuple[ColumnCounts, Any], second: tuple[ColumnCounts, Any]
) -> tuple[ColumnCounts, Array | None]:
    return first[0] + second[0], None if first[1] is None else np.union1d(first[1], second[1])


def require_columns(is_automatic: bool, is_1d: bool) -> None:
    if is_automatic and is_1d:
        raise ValueError("X has one dimension. Reshape your data with X.reshape(-1, 1) if it is a single column.")
