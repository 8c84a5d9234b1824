"""The user's functions of one state vector, and their traces."""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from phifit.engine.numpy_program import evaluate_row_invariant
from phifit.engine.ode.system import MAX_STATE_COUNT
from phifit.features.terms import TERM, TermCall
from phifit.graph import elementwise as e
from phifit.graph.layout import TAKE, concatenate_flat, flatten
from phifit.graph.node import Array, Node, Shape, parameter
from phifit.graph.scalar_code import replace_scalar_modules, trace_branches
from phifit.graph.tracer import Tracer, as_tracer
from phifit.graph.traversal import find_nodes, sort_topologically, substitute_nodes

_POWER_NAMES = "sqrt", "power"
_TIME_NAMES = "t", "time", "_t"
_TRACING_ERRORS = TypeError, ValueError, AttributeError, LookupError
_TRACING_REMEDY = (
    "Use NumPy's functions, np.where for many conditions, np.where(t % period < width, high, low) for a square wave, "
    "and np.interp for a table."
)


@dataclass(frozen=True, eq=False)
class Equations:
    """Row-invariant graphs of the leaves `time`, `state` and `values`, which has one for each parameter and column.

    `rates`, `setup` and `dose_states` are those of an `OdeSystem`.
    """

    time: Node
    state: Node
    values: dict[str, Node]
    rates: Node
    setup: Node
    observed: Node
    dose_states: tuple[int, ...]

    def __deepcopy__(self, memo: object) -> Self:
        return self


class UserFunction:
    """A function that receives, by name, the parameters that follow its `input_count` inputs in its signature."""

    def __init__(self, function: Callable[..., Any], input_count: int) -> None:
        self.function = function
        arguments = list(inspect.signature(function).parameters.values())
        keywords = [x for x in arguments[input_count:] if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        self.input_names = tuple(x.name for x in arguments[:input_count])
        self.names = tuple(x.name for x in keywords)
        self.required_names = tuple(x.name for x in keywords if x.default is x.empty)
        self.takes_any_name = any(x.kind is x.VAR_KEYWORD for x in arguments)

    def __call__(self, inputs: Sequence[Any], values: Mapping[str, Any]) -> Any:
        return self.function(*inputs, **{name: value for name, value in values.items() if self.accepts_name(name)})

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def make_traceable(self) -> UserFunction:
        copied = copy.copy(self)
        copied.function = replace_scalar_modules(self.function)
        return copied

    def accepts_name(self, name: str) -> bool:
        return name in self.names or (self.takes_any_name and name.isidentifier())


@dataclass(frozen=True)
class Definition:
    """The arguments of `ODE`. In a list, a string is the name of a parameter or column's value."""

    rhs: UserFunction
    initial_state: UserFunction | tuple[float | str, ...]
    doses: UserFunction | tuple[tuple[float | str, int, float | str], ...]
    observed: UserFunction | tuple[int, ...] | None
    keyword_names: tuple[str, ...]

    def __post_init__(self) -> None:
        """Reject another order of the inputs, with which a system of one state would be traced without an error."""
        names = self.rhs.input_names
        if (names[1:] and names[1] in _TIME_NAMES) or names in (("y", "x"), ("y", "_")):
            raise ValueError(
                f"rhs must take the time and then the state, as rhs(t, y, ...), but its arguments start with {names}, "
                "as for odeint. Swap them, or rename them if the first is the time."
            )
        if callable(self.observed) and (name := next(iter(self.observed.input_names), "")) in _TIME_NAMES:
            raise ValueError(
                f"observed must take the state first, as observed(y, t, ...), but it starts with {name!r}."
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def find_time_names(self) -> set[str]:
        """Return the arguments of `observed` that receive the time. A name that is also a parameter's is excluded."""
        if not callable(self.observed):
            return set()
        others = [x.names for x in (self.rhs, self.initial_state, self.doses) if callable(x)]
        names = {*_TIME_NAMES, *self.rhs.input_names[:1]}.intersection(self.observed.names)
        return names.difference(self.keyword_names, *others)

    def compute_setup(self, values: Mapping[str, Any]) -> tuple[list[Any], list[Sequence[Any]]]:
        """Return the elements of the initial state, and the doses."""

        def resolve_names(entries: Sequence[Any]) -> list[Any]:
            return [values[entry] if isinstance(entry, str) else entry for entry in entries]

        state = self.initial_state((), values) if callable(self.initial_state) else resolve_names(self.initial_state)
        doses = self.doses((), values) if callable(self.doses) else map(resolve_names, self.doses)
        return list(state) if isinstance(state, list | tuple) else list(np.ravel(state)), list(doses)

    def list_computations(self, time: Any, state: Any, values: Mapping[str, Any]) -> list[Callable[[], Any]]:
        """Return functions that compute the rates, the setup and the observed values, for numbers or for tracers."""

        def compute_setup_vector() -> list[Any]:
            initial_state, doses = self.compute_setup(values)
            return [*initial_state, *(dose[0] for dose in doses), *(dose[2] for dose in doses)]

        def compute_observed() -> Any:
            if callable(self.observed):
                return self.observed([state.copy()], {**values, **dict.fromkeys(self.find_time_names(), time.copy())})
            return state if self.observed is None else state[list(self.observed)]

        return [lambda: self.rhs([time.copy(), state.copy()], values), compute_setup_vector, compute_observed]

    def make_traceable(self) -> Definition:
        changes: dict[str, Any] = {k: x.make_traceable() for k, x in vars(self).items() if isinstance(x, UserFunction)}
        return replace(self, **changes)


class _StateTracer(Tracer):
    """Indexes by an integer directly, since that is most of a right-hand side's operations."""

    def __getitem__(self, key: Any) -> Tracer:
        if type(key) is int and len(self.node.shape) == 1 and 0 <= key < self.node.size:
            return Tracer(TAKE([self.node], (), index=np.array(key)))
        return super().__getitem__(key)

    def copy(self) -> Tracer:
        return _StateTracer(self.node)


def trace_equations(definition: Definition, shapes: Mapping[str, Shape], terms: Mapping[str, TermCall]) -> Equations:
    """Trace the user's functions for values of `shapes`, and validate the graphs against NumPy at one point."""
    numbers = {name: _get_test_values(shape, index) for index, (name, shape) in enumerate(shapes.items())}
    values = {name: number.copy()[()] for name, number in numbers.items()} | dict(terms)
    with np.errstate(all="ignore"):  # an error in the code itself is raised here, by plain NumPy
        initial_state, doses = definition.compute_setup(values)
        state_count = len(initial_state)
        _validate_indexes(state_count, doses, definition.observed)
        inputs = {"<time>": _get_test_values((), -1), "<state>": _get_test_values((state_count,), -2)}
        computations = definition.list_computations(inputs["<time>"][()], inputs["<state>"], values)
        expected = [_compute_or_skip(compute) for compute in computations]

    time, state, *nodes = (parameter(name, array.shape) for name, array in (inputs | numbers).items())
    leaves = dict(zip(shapes, nodes, strict=True))
    tracers = {name: Tracer(node) for name, node in leaves.items()} | dict(terms)
    rates, setup, observed = graphs = _trace_outputs(definition, Tracer(time), _StateTracer(state), tracers)
    if rates.size != state_count:
        remedy = " End a feature function with Dense(1) for one number." if terms else ""
        raise ValueError(f"rhs returns {rates.size} rates, but initial_state has {state_count} states.{remedy}")
    if terms and find_nodes([setup], TERM):
        raise ValueError(f"initial_state and doses cannot call the feature functions {list(terms)}.")
    actual = evaluate_row_invariant(graphs, {name: array.ravel() for name, array in (inputs | numbers).items()})
    expected = [a if x is None else np.ravel(np.array(x, float)) for a, x in zip(actual, expected, strict=True)]
    pairs = np.concatenate(actual), np.concatenate(expected)
    if pairs[0].tobytes() != pairs[1].tobytes() and not np.allclose(*pairs, 1e-7, 1e-12, equal_nan=True):
        raise ValueError("The trace of ODE's functions gives other values than NumPy. They must have no side effects.")
    rates, observed = _guard_fractional_powers([rates, observed], state)
    return Equations(time, state, leaves, rates, setup, observed, tuple(int(dose[1]) for dose in doses))


def _guard_fractional_powers(outputs: list[Node], state: Node) -> list[Node]:
    """Return `outputs` in which a fractional power of a negative base reads the negative states as zero.

    A state that is depleted, as by a reaction of order 1/2, undershoots zero within the integrator's tolerance.
    """
    order = sort_topologically(outputs)
    if not any(node.op.name in _POWER_NAMES for node in order):
        return outputs
    zero = np.array(0.0)
    guarded = {state: state}
    clipped = {state: e.maximum(state, zero)}
    for node in order:
        if guarded.keys().isdisjoint(node.inputs):
            continue
        replacements = {x: guarded.get(x, x) for x in node.inputs}
        if node.op.name in _POWER_NAMES and (base := node.inputs[0]) in guarded:
            is_undefined = e.greater(zero, guarded[base])
            if node.op.name == "power":
                exponent = replacements[node.inputs[1]]
                is_undefined = is_undefined * (1 - e.equal(exponent, e.floor(exponent)))
            replacements[base] = e.where(is_undefined, clipped[base], guarded[base])
        (guarded[node],) = substitute_nodes([node], replacements)
        (clipped[node],) = substitute_nodes([node], {x: clipped.get(x, x) for x in node.inputs})
    return [guarded.get(output, output) for output in outputs]


@lru_cache(256)
def _get_test_values(shape: Shape, seed: int) -> Array:
    """Return distinct numbers between 0.5 and 1.5, which increase so that they can be the abscissas of a table."""
    return np.asarray(0.5 + (seed * 0.618) % 0.5 + np.indices(shape).sum(axis=0) / (1 + 2 * sum(shape)))


def _compute_or_skip(compute: Callable[[], Any]) -> Any:
    """Return None if the test point is outside the domain of a `math` function, which raises where NumPy gives NaN."""
    try:
        result = compute()
    except (ValueError, OverflowError) as error:
        if not re.search("math (domain|range) error|expected a (positive|nonnegative|number in)", str(error)):
            raise
        return None
    if result is None:
        raise ValueError("A function of ODE returned None. It must return a list or an array.")
    return result


def _trace_outputs(definition: Definition, time: Tracer, state: Tracer, values: Mapping[str, Any]) -> list[Node]:
    def trace_definition(functions: Definition) -> list[Node]:
        computations = functions.list_computations(time, state, values)
        return [trace_branches(partial(_trace_path, compute)) for compute in computations]

    try:  # this version comes first, since `+=` on a view of a concrete array cannot change that array
        return trace_definition(definition.make_traceable())
    except _TRACING_ERRORS as error:
        with suppress(*_TRACING_ERRORS):
            return trace_definition(definition)
        cause = _describe_tracing_error(error)
        raise ValueError(f"The functions of ODE cannot be traced: {cause}. {_TRACING_REMEDY}") from error


def _describe_tracing_error(error: Exception) -> str:
    """Name the first function of another package that the user's code called, if `error` was raised inside it."""
    calls = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_qualname)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    calls = [(package, name) for package, name in calls if package not in ("phifit", "numpy")]
    library_calls = [f"{package}'s {name}" for package, name in calls if package != calls[0][0]]
    return f"{library_calls[0]} does not accept traced values ({error})" if library_calls else str(error)


def _trace_path(compute: Callable[[], Any]) -> Node:
    result = compute()
    if isinstance(result, list | tuple) and result:
        return concatenate_flat([as_tracer(part).node for part in result])
    return flatten(as_tracer(result).node)


def _validate_indexes(state_count: int, doses: Sequence[Sequence[Any]], observed: object) -> None:
    if not 0 < state_count <= MAX_STATE_COUNT:
        raise ValueError(f"initial_state must have 1 to {MAX_STATE_COUNT} states, got {state_count}.")
    for dose in doses:
        require_dose(dose)
    indexes = {"a dose": [dose[1] for dose in doses], "observed": observed if isinstance(observed, tuple) else []}
    for name, index in ((key, value) for key, values in indexes.items() for value in values):
        if isinstance(index, bool) or not isinstance(index, int | np.integer) or not 0 <= index < state_count:
            raise ValueError(
                f"The state index of {name} must be an integer from 0 to {state_count - 1}, got {index!r}."
            )


def require_dose(dose: Any) -> None:
    if not isinstance(dose, list | tuple) or len(dose) != 3:
        raise ValueError(f"Each of doses must be a tuple (time, state index, amount), got {dose!r}.")
