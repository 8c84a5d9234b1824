"""The language-independent description of an export: graphs from raw inputs to outputs in the target's units."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from phifit.data.cells import ColumnKind
from phifit.data.columns import Column
from phifit.data.errors import PACKAGE_DIRECTORY
from phifit.data.inputs import ColumnNames
from phifit.data.schema import Schema
from phifit.dynamics.initial_state import StatePrior
from phifit.dynamics.model import DynamicsModel
from phifit.engine.ode.primitives import find_solutions
from phifit.estimators.dynamics import Dynamics
from phifit.estimators.estimator import Estimator
from phifit.estimators.forecaster import Forecaster
from phifit.exporting.canonicalization import canonicalize_graph
from phifit.exporting.columns import build_encoder
from phifit.exporting.lowering import FLOAT32, FLOAT64, INT8, bind_inputs, lower_graph
from phifit.exporting.quantization import quantize_graph
from phifit.exporting.streaming import (
    NotCausalError,
    build_step_graph,
    is_causal_on_last_axis,
    transpose_input,
    transpose_rows,
)
from phifit.features.imported import ImportedNetwork
from phifit.fitting.model import FittedModel
from phifit.graph.elementwise import equal, floor
from phifit.graph.layout import concatenate, concatenate_flat, flatten, get_flat_indexes, sum_over, take
from phifit.graph.node import INPUT, Array, Node, constant, input_data
from phifit.graph.sparse import gather
from phifit.graph.traversal import find_nodes, substitute_nodes

# A value's offset over its spread. Beyond this, rounding to float32 would change it by over 0.06% of that spread.
_MAX_FLOAT32_OFFSET = 1e4
_ASSUMED_RAW_SPREAD = 1e3  # of a formula's column, whose spread no model stores: timestamps then exceed the limit


@dataclass(frozen=True)
class ExportedFunction:
    """The lowered `outputs` as a function of `inputs`. Both are keyed by argument name, and have the same dtype."""

    description: str
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]


@dataclass(frozen=True)
class ChannelSpec:
    """The channels of a dynamic system, and what starts its simulation without a complete warm-up.

    `functions` serve to fit the state to a few samples, under `state_prior`.
    """

    input_names: ColumnNames | None
    output_names: ColumnNames | None
    is_1d: bool
    integrators: tuple[tuple[int, float], ...]  # each one's output and initial level
    settling_length: int
    state_prior: StatePrior | None
    functions: Mapping[str, ExportedFunction]


@dataclass(frozen=True)
class ExportSpec:
    """The input of every code generator. `schema` describes "X": categories are codes, dates and durations days."""

    name: str
    functions: Mapping[str, ExportedFunction]
    schema: Schema | None = None
    classes: Array | None = None
    is_per_step: bool = False  # whether each step of a sequence has a prediction
    channels: ChannelSpec | None = None
    interface_dtype: str = FLOAT64  # of the functions' inputs and outputs
    is_quantized: bool = False

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.schema.columns if self.schema else ()

    def list_system_functions(self) -> dict[str, ExportedFunction]:
        """Return the functions that the integrators of any ODEs call, by name."""
        solutions = find_solutions(x for function in self.functions.values() for x in function.outputs.values())
        return {
            f"{node.attrs['name']}_{name}": ExportedFunction(f"The {name} of an ODE.", *graph)
            for node in solutions
            for name, graph in node.attrs["functions"].items()
        }


def build_export_spec(model: Any, name: str, dtype: str | None, X: Any = None, *, is_c: bool = False) -> ExportSpec:
    """Return the specification of a fitted estimator.

    `dtype=None` selects the precision of its `predict`, and "int8" needs the calibration rows `X`. Only C has float32
    inputs and outputs, and a step function for sequences.
    """
    if isinstance(model, Forecaster):
        raise TypeError(
            "A Forecaster cannot be exported: it needs its calendar and its Kalman filter, which are not graphs. "
            "Use pf.save, or write its forecasts to a table."
        )
    if not isinstance(model, Estimator | Dynamics):
        raise TypeError(f"model must be a fitted Regressor, Classifier or Dynamics, got a {type(model).__name__}.")
    check_is_fitted(model)
    prefers_float32 = is_c and dtype in (FLOAT32, INT8)
    if not isinstance(model, Dynamics):
        return _build_prediction_spec(model.model_, name, dtype, X, prefers_float32=prefers_float32, is_c=is_c)
    if dtype == INT8:
        raise ValueError(
            "A Dynamics cannot be exported with dtype='int8': feedback accumulates the errors. Use 'float32'."
        )
    return _build_dynamics_spec(model.model_, name, dtype or FLOAT64, prefers_float32=prefers_float32)


def _build_prediction_spec(
    model: FittedModel, name: str, dtype: str | None, rows: Any, *, prefers_float32: bool, is_c: bool
) -> ExportSpec:
    model.require_traced("The model cannot be exported, since {reason}.")
    prediction = model.build_prediction_graph()
    schema = model.schema
    task = model.task
    interface_dtype = _select_interface_dtype(_list_scalings(model, prediction)) if prefers_float32 else FLOAT64
    is_imported = any(isinstance(function, ImportedNetwork) for _, function in model.features.walk_functions())
    if is_imported and interface_dtype == FLOAT32:
        prediction = _mark_inputs_as_scaled(prediction)
    is_channels_first = (
        is_c and is_imported and not task.is_per_step and is_causal_on_last_axis(prediction, schema.shape)
    )
    if is_channels_first:
        prediction = transpose_input(prediction)
    if is_c:
        prediction = canonicalize_graph(prediction)
    if dtype == INT8:
        encoded_rows = schema.encode(rows, model.estimator_name)
        encoded_rows = encoded_rows.swapaxes(1, 2) if is_channels_first else encoded_rows
        prediction = quantize_graph(
            prediction,
            encoded_rows,
            is_probability=task.classes is not None,
            is_multilabel=task.likelihood.is_multilabel,
        )
    precision = FLOAT32 if dtype == INT8 else dtype or model.dtype

    def build_function(description: str, inputs: dict[str, Node], encoded: Node, **outputs: Node) -> ExportedFunction:
        return _lower_function(description, inputs, inputs | {"X": encoded}, outputs, precision, interface_dtype)

    X = input_data("X", schema.shape)
    if schema.is_ragged:
        description = "Predicts one sequence. A shorter sequence is padded with NaN."
        encoded = _encode_padded_sequence(X)
    elif schema.columns:
        description = "Predicts one row. A missing number is NaN."
        encoded = build_encoder(X, schema.columns)
    else:
        description = "Predicts one row."
        encoded = transpose_rows(X) if is_channels_first else X
    output_name = "prediction" if task.classes is None else "probabilities"
    functions = {"predict": build_function(description, {"X": X}, encoded, **{output_name: prediction})}
    if is_c and len(schema.shape) == 2:
        step_count, channel_count = schema.shape[::-1] if is_channels_first else schema.shape
        with suppress(NotCausalError):
            state, output = build_step_graph(
                prediction, step_count, is_ragged=schema.is_ragged, is_per_step=bool(task.is_per_step)
            )
            sample = input_data("X", (channel_count,))
            functions["step"] = build_function(
                "Computes the output for the samples so far, and the next state.",
                {"state": input_data("state", state.shape), "sample": sample},
                concatenate_flat([sample, constant([1])]) if schema.is_ragged else sample,
                next_state=state,
                output=output,
            )
    classes = None if task.likelihood.is_multilabel else task.classes  # several labels have no argmax
    return ExportSpec(
        name,
        functions,
        schema,
        classes,
        bool(task.is_per_step),
        interface_dtype=interface_dtype,
        is_quantized=dtype == INT8,
    )


def _mark_inputs_as_scaled(output: Node) -> Node:
    """Return `output` with its raw inputs read in the export's precision, rather than in float64 like a formula's."""
    raw_inputs = [x for x in find_nodes([output], INPUT) if np.isscalar(x.attrs["scale"])]
    return substitute_nodes([output], {x: input_data("X", x.shape, scale=np.ones(1)) for x in raw_inputs})[0]


def _lower_function(
    description: str,
    inputs: Mapping[str, Node],
    sources: Mapping[str, Node],
    outputs: Mapping[str, Node],
    dtype: str,
    interface_dtype: str,
) -> ExportedFunction:
    """Return the function of the arguments `inputs`. `sources` has the graph of each name that `outputs` read."""
    bound_outputs = {key: bind_inputs(x, sources, dtype, interface_dtype) for key, x in outputs.items()}
    return ExportedFunction(description, *lower_graph(inputs, bound_outputs, dtype, interface_dtype))


def _list_scalings(model: FittedModel, prediction: Node) -> list[tuple[str, Any, Any]]:
    """Return the name, the offsets and the spreads of the inputs and of the target."""
    columns = model.schema.columns
    medians = [column.fill_value for column in columns if column.is_continuous]
    scalings: list[tuple[str, Any, Any]] = [
        ("X", medians, _ASSUMED_RAW_SPREAD)
        if np.isscalar(x.attrs["scale"])
        else ("X", x.attrs["shift"], x.attrs["scale"])
        for x in find_nodes([prediction], INPUT)
    ]
    if any(column.kind is ColumnKind.DATE for column in columns):
        scalings.append(("a date", np.inf, 1))  # float32 resolves days since 1970 to three minutes
    return [*scalings, ("y", model.task.target_scaling.shift, model.task.target_scaling.scale)]


def _select_interface_dtype(scalings: list[tuple[str, Any, Any]]) -> str:
    """Return float32, or with a warning float64 if one of the named offsets and spreads in `scalings` needs it."""
    for name, offsets, spreads in scalings:
        is_representable = (np.abs(offsets) <= _MAX_FLOAT32_OFFSET * spreads) & (np.abs(np.log10(spreads)) < 30)
        if not is_representable.all():
            warnings.warn(
                f"The C functions take and return double, since float32 cannot resolve the values of {name}. "
                "For float, fit on values without a large offset.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
            return FLOAT64
    return FLOAT32


def _build_dynamics_spec(model: DynamicsModel, name: str, dtype: str, *, prefers_float32: bool) -> ExportSpec:
    scalings = [(key, x.shift, x.scale) for key, x in {"u": model.input_scaling, "y": model.output_scaling}.items()]
    interface_dtype = _select_interface_dtype(scalings) if prefers_float32 else FLOAT64

    def build_function(description: str, inputs: dict[str, Node], **outputs: Node) -> ExportedFunction:
        sources = {x.attrs["name"]: x for x in inputs.values()}
        return _lower_function(description, inputs, sources, outputs, dtype, interface_dtype)

    state, y = model.build_step_graph()
    warmup_length = model.warmup_length
    step_inputs = {"state": input_data("state", state.shape), "u": input_data("u", (model.input_count,))}
    step = build_function(
        "Computes one sample's output and the next state. The two states may be the same array.",
        step_inputs,
        next_state=state,
        y=y,
    )
    initial = build_function(
        f"Computes the state after {warmup_length} measured samples.",
        {
            "first_u": input_data("u", (warmup_length, model.input_count)),
            "first_y": input_data("y", (warmup_length, model.output_count)),
        },
        initial_state=model.build_initial_state_graph(),
    )
    functions = {}
    if model.state_prior:
        mean, next_state, errors = model.build_state_fitting_graphs(model.state_prior)
        sample = {"u": step_inputs["u"], "y": input_data("y", (model.output_count,))}
        for key, inputs, outputs in (
            ("prior_mean", sample, {"mean": mean}),
            ("observer", step_inputs | sample, {"next_state": next_state, "errors": errors}),
        ):
            functions[key] = _lower_function("", inputs, inputs, outputs, FLOAT64, FLOAT64)  # for finite differences
    channels = ChannelSpec(
        model.input_names,
        model.output_names,
        model.is_1d,
        tuple(zip(model.integrated_outputs, model.initial_levels.tolist(), strict=True)),
        model.settling_length,
        model.state_prior,
        functions,
    )
    return ExportSpec(name, {"step": step, "initial": initial}, channels=channels, interface_dtype=interface_dtype)


def _encode_padded_sequence(X: Node) -> Node:
    """Return the schema's encoding of the NaN-padded `X`: its valid steps repeated cyclically, and a mask channel."""
    first_channel = take(X, get_flat_indexes(X)[:, :1])
    steps = np.arange(X.shape[0])
    step_mask = equal(first_channel, first_channel)
    length = flatten(sum_over(step_mask))
    return concatenate([gather(X, steps - length * floor(steps / length)), step_mask])
