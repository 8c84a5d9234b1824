"""Converts user NumPy code to a graph: a trace if that agrees with NumPy, and otherwise a Python callback."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.numpy_program import NumpyProgram, evaluate_row_invariant
from phifit.features.column_access import CodeWithColumnNames
from phifit.features.context import BuildContext
from phifit.features.grouping import assign_groups, select_group_values
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterGroup, ParameterScaling, ParameterValues
from phifit.features.priors import Prior
from phifit.graph.callback import python_callback
from phifit.graph.evaluate import evaluate_nodes
from phifit.graph.layout import concatenate_flat, reshape
from phifit.graph.node import Array, Node, as_per_row, input_data, parameter
from phifit.graph.numpy_rules import trace
from phifit.graph.tracer import TracingError
from phifit.graph.traversal import sort_topologically, substitute_nodes

_MAX_VALIDATION_SIZE = 1 << 14  # more values detect rarer tracing errors, and slow each build
_ROUNDING_PERTURBATION = 16 * np.finfo(float).eps
_PERTURBATIONS = np.random.default_rng(0).uniform(1.01, 1.1, 1021)


@dataclass(frozen=True)
class Trace:
    """Traced code: `nodes` in topological order, and the placeholders `inputs` for x and the parameters.

    `column_names` are those of x if the code indexes it by name, and otherwise empty.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    column_names: tuple[str, ...] = ()

    def apply(self, x: Node, params: Sequence[Node]) -> Node:
        """Return the traced graph with these nodes as its inputs."""
        (result,) = substitute_nodes(self.nodes[-1:], dict(zip(self.inputs, (x, *params), strict=True)))
        return reshape(result, result.shape or (1,))


def add_formula_block(owner: ParameterValues, name: str, context: BuildContext) -> Node:
    """Register a parameter of user code, scaled by the magnitude of its initial value, and return its raw node."""
    param = owner[name]
    value = param.value
    is_grouped = param.by is not None and not param.is_pooled and (context.is_building or bool(param.labels))
    if is_grouped:
        if context.is_building and param not in context.group_nodes:
            assign_groups(param, context)
        value = np.abs(value).max()  # a scale for each group would make the Jacobian dense
    scale = _round_to_power_of_two(value) if context.is_building else 1.0  # a power of two keeps bounds exact
    priors = [] if param.random else [(len(param.value) if param.value.ndim else 1, Prior.UNPENALIZED)]
    scaling = ParameterScaling(scale=scale)
    node = context.table.add_block(owner, name, scaling, priors=priors, group=ParameterGroup.FORMULA)
    if not is_grouped:
        block = context.table.blocks[-1]
        raw = block.raw if block.node is node and not block.is_fixed else node * scale
        return raw if param.by is None else as_per_row(reshape(raw, (1,)))
    if param not in context.group_nodes:
        context.group_nodes[param] = select_group_values(param, node, scale, context) * scale
    return context.group_nodes[param]


def _round_to_power_of_two(value: Array) -> Array | float:
    """Return the power of two nearest to each magnitude in `value`, or 1 where it is zero."""
    if value.ndim:
        return np.asarray(2.0 ** np.round(np.log2(np.where(value == 0, 1, np.abs(value)))))
    return 2.0 ** min(round(math.log2(abs(value.item()) or 1.0)), sys.float_info.max_exp - 1)


def build_user_code_node(
    function: CodeWithColumnNames,
    layer: object,
    x: Node,
    nodes: Sequence[Node],
    params: Sequence[Param],
    context: BuildContext,
) -> tuple[Node, Trace | str]:
    """Return the node for `function(x, *nodes)`, and its trace or the reason why tracing failed.

    `nodes` are those of `params`. One by group takes its initial values from a sample of the rows.
    """
    initial_values = [
        context.sample_values(node)[0] if node.is_per_row else param.value
        for node, param in zip(nodes, params, strict=True)
    ]
    placeholders = [input_data("x", x.shape)]
    placeholders += [(input_data if p.is_per_row else parameter)(str(i), p.shape) for i, p in enumerate(nodes)]
    try:
        traced = trace(function, *placeholders)
        sample = context.sample_values(x)[0].astype(float, copy=False)
        _validate_trace(function, traced, sample, initial_values, [p.is_per_row for p in nodes])
    except Exception as error:  # an error in the code itself is raised again below, by plain NumPy
        cause = error if isinstance(error, TracingError) else f"tracing it raised {error!r}"
        label = repr(layer)
        reason = f"{label} cannot be traced: {cause}"
    else:
        _require_scalar_semantics(function, layer, sample, initial_values, [p.is_per_row for p in nodes])
        column_names = function.column_names if function.requested_names else ()
        checked_trace = Trace(tuple(sort_topologically([traced])), tuple(placeholders), column_names)
        return checked_trace.apply(x, nodes), checked_trace
    if not isinstance(context._rows, InMemoryDataset):
        raise ValueError(f"{reason}. Such code needs all rows at once, so load X into memory.")
    all_rows = InMemoryDataset(context.rows.arrays)  # with zero-weight rows
    rows, *initial_values = NumpyProgram([x, *nodes])({"theta": context.table.get_initial_theta()}, all_rows)
    layout_note = f'x is a NumPy array of shape {rows.shape}, and a column is x[:, index] or, with a frame, x["name"].'
    try:
        output = _call_with_numpy(function, rows, initial_values)
    except (AttributeError, IndexError, TypeError, ValueError) as error:  # as from `a, b = x`, which curve_fit allows
        if isinstance(error, AttributeError) and isinstance(error.obj, np.ndarray):
            advice = (
                f"Write x[{error.name!r}]" if error.name in function.column_names else "Use NumPy instead of pandas"
            )
            raise ValueError(f"{label} uses .{error.name}, which an array lacks. {advice}: {layout_note}") from error
        error.add_note(f"In {label}, {layout_note}")
        if not all(param.has_value for param in params):
            error.add_note("A parameter without an initial value is a scalar. For an array, pass values: p=[1.0, 1.0].")
        raise
    if output.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"{label} must return one row for each of its {len(rows)} input rows, but returned shape {output.shape}. "
            f"{layout_note}"
        )
    if output.shape[1:] == rows.shape[:1] and "rows against rows" in reason:
        raise ValueError(f"{label} gives shape {output.shape}: it combines (n,) with (n, 1). Use x[:, 0] throughout.")
    if not _is_close(_call_with_numpy(function, rows, initial_values), output):
        raise ValueError(
            f"{label} is not deterministic: two calls with the same x and parameters returned different values. "
            "Draw random numbers once, outside the function, or seed the generator inside it."
        )
    return python_callback(function, [x, *nodes], output.shape[1:] or (1,), reason), reason


def require_padding_ignored(
    function: Callable[..., Any], layer: object, x: Node, params: Sequence[Node], context: BuildContext
) -> None:
    """Raise ValueError if x holds sequences of unequal length and the output depends on their padding."""
    if (length := context.get_sequence_length(x)) is None:
        return
    sample = _sample_rows(context.sample_values(concatenate_flat([length, x]))[0]).astype(float)
    is_unpadded = np.arange(x.shape[0]) < sample[:, :1]
    sequences = sample[:, 1:].reshape(-1, *x.shape)
    repadded = np.where(is_unpadded[..., None], sequences, sequences[:, :1])
    values = _perturb_values(evaluate_row_invariant(params, {"theta": context.table.get_initial_theta()}))
    outputs = [_call_with_numpy(function, rows, values) for rows in (sequences, repadded)]
    if outputs[0].shape[:-1] == is_unpadded.shape:
        outputs = [output[is_unpadded] for output in outputs]
    if not _is_close(*outputs):
        raise ValueError(
            f"{layer!r} reads the padding of sequences that are shorter than {x.shape[0]} steps. "
            "Apply it to each step and reduce the steps with Last() or GlobalPool(), or pass sequences of equal length."
        )


def _call_with_numpy(function: Callable[..., Any], x: Array, params: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        result = np.asarray(function(x.copy(), *(p.copy() for p in params)))
    if np.iscomplexobj(result):
        raise TypeError("A feature function must return real numbers. Take the real part or the magnitude.")
    return result.astype(float, copy=False)


def _validate_trace(
    function: Callable[..., Any],
    traced: Node,
    sample: Array,
    initial_values: Sequence[Array],
    is_per_row: Sequence[bool],
) -> None:
    """Validate `traced` against NumPy at two row counts, and at perturbed values, since a zero can hide a term."""
    order = sort_topologically([traced])
    small_sample = sample.take([0, (len(sample) - 1) // 2, -1], axis=0)
    for x, is_perturbed in ((_sample_rows(sample), False), (small_sample, True)):
        pairs = zip(initial_values, is_per_row, strict=True)
        params = [np.resize(value, (len(x), 1)) if has_rows else value for value, has_rows in pairs]
        if is_perturbed:
            x, *params = _perturb_values([x, *params])
        inputs = {str(i): p if is_per_row[i] else p.ravel() for i, p in enumerate(params)}
        values: dict[Node, Array] = {}
        evaluate_nodes(order, values, inputs | {"x": x}, len(x), float)
        actual = values[traced]
        expected = _call_with_numpy(function, x, params)
        if not expected.ndim:  # the formula is a constant, such as a weighted mean
            expected = np.broadcast_to(expected, actual.shape)
        if not (_is_close(actual, expected) or _is_within_rounding_error(actual, expected, function, x, params)):
            raise TracingError("its trace gives other values than NumPy does")


def _require_scalar_semantics(
    function: Callable[..., Any], layer: object, x: Array, values: Sequence[Array], is_per_row: Sequence[bool]
) -> None:
    """Raise ValueError if a parameter by group gives another result as an `(n, 1)` array than as a scalar."""
    if not any(is_per_row):
        return
    x = _sample_rows(x)
    pairs = zip(values, is_per_row, strict=True)
    scalars = _perturb_values([np.array(v.flat[0]) if has_rows else v for v, has_rows in pairs])
    columns = [np.full((len(x), 1), v) if has_rows else v for v, has_rows in zip(scalars, is_per_row, strict=True)]
    try:
        expected, actual = (_call_with_numpy(function, x, params) for params in (scalars, columns))
    except Exception:  # the code needs arrays, as in `a[:, 0]`
        return
    if actual.shape == expected.shape and not _is_close(actual, expected):
        raise ValueError(
            f"{layer!r} gives another result if a parameter with `by` is an array of shape (n, 1) than if it is a "
            "scalar. An in-place operator also changes an array's aliases: write `b = b + c` instead of `b += c`."
        )


def _is_within_rounding_error(
    actual: Array, expected: Array, function: Callable[..., Any], x: Array, params: Sequence[Array]
) -> bool:
    """Return whether rounding the parameters explains the difference, as where a polynomial's terms cancel."""
    if actual.shape != expected.shape or not np.isfinite(expected).all():
        return False
    if not np.array_equal(_call_with_numpy(function, x, params), expected):  # random code would set its own tolerance
        return False
    tolerance = np.zeros(expected.shape)
    for index, param in enumerate(params):
        perturbed = [*params[:index], np.asarray(param * (1 + _ROUNDING_PERTURBATION)), *params[index + 1 :]]
        tolerance += np.abs(_call_with_numpy(function, x, perturbed) - expected)
    return bool((np.abs(actual - expected) <= tolerance).all())


def _sample_rows(rows: Array) -> Array:
    return rows[:: 1 + rows.size // _MAX_VALIDATION_SIZE]


def _perturb_values(arrays: Sequence[Array]) -> list[Array]:
    """Return nearby nonzero values."""
    perturbed = []
    start = 0
    for array in arrays:
        if array.ndim:
            factors = _PERTURBATIONS.take(np.arange(start, start + array.size), mode="wrap").reshape(array.shape)
            perturbed.append(np.where(array, array * factors, 0.1))
        else:
            perturbed.append(np.array(array.item() * _PERTURBATIONS.item(start % len(_PERTURBATIONS)) or 0.1))
        start += array.size
    return perturbed


def _is_close(actual: Array, expected: Array) -> bool:
    if actual.shape == expected.shape and actual.tobytes() == expected.tobytes():
        return True
    magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 1e-9, 1e-12 * magnitude, equal_nan=True)
