"""The feature function `ODE`."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from phifit.data.cells import ColumnKind
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.encoding import require_complete_columns
from phifit.features.formula import Formula
from phifit.features.grouping import find_group_column, remove_group_columns
from phifit.features.ode.equations import Definition, Equations, UserFunction, require_dose, trace_equations
from phifit.features.ode.experiments import ColumnKey, ConstantColumns, require_constant_columns
from phifit.features.ode.solution import SolutionBuilder
from phifit.features.param import Param
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.features.user_code import add_formula_block
from phifit.graph.layout import concatenate_flat, reshape, take
from phifit.graph.node import Node
from phifit.graph.traversal import sort_topologically

type Entry = float | Param | str
type Dose = tuple[Entry, int, Entry]


class ODE(Formula):
    """The solution of an ordinary differential equation, as a function of time.

    Steps are adaptive, stiff systems need no option, and derivatives are exact. Each row's output is the solution from
    `start_time`, whichever other rows are requested. X is the time, and any columns that a string or a `by` names.

    Parameters
    ----------
    rhs : callable
        `rhs(t, y, **params)` returns the derivative of one state vector, as for SciPy's `solve_ivp`, in NumPy.
    initial_state : sequence or callable
        A number, a `Param` or a column's name for each state, or a function of the parameters that returns them.
    observed : sequence of int or callable, optional
        The indexes of the states to return, or `observed(y, **params)`, whose argument `t`, if it has one, is the time.
        The default is all states.
    start_time : float
        The time of the initial state. No row may precede it.
    doses : sequence or callable
        Tuples `(time, state index, amount)`, each of which adds to a state, or a function of the parameters that
        returns them. A time or an amount is a number, a `Param` or a column's name. A row at that time includes it.
    constant_columns : sequence of str or int
        Columns of X whose values are separate experiments. A column that may be an input which varies in time raises
        ValueError, unless it is listed here.
    **params : float, array, Param, str or FeatureFunction
        Initial values by name, as for `Function`. Each function receives those that its signature names. A string is
        a column of X, whose value holds from `start_time` to the row's time. A feature function is an unknown term,
        which arrives as a callable.

    Examples
    --------
    >>> decay = pf.ODE(lambda t, y, rate: [-rate * y[0]], initial_state=[pf.Param(1)], rate=1)
    >>> t = np.linspace(0, 4, 20)
    >>> pf.Regressor(decay, readout=False).fit(t, 5 * np.exp(-2 * t)).features_.theta.round(6)
    array([2., 5.])
    """

    definition: Definition | None = None  # a model file has only the equations
    equations: Equations | None = None
    fitted_constants: ConstantColumns | None = None  # the undeclared columns that were constant in each fitted group

    def __init__(
        self,
        rhs: Callable[..., Any],
        /,
        *,
        initial_state: Sequence[Entry] | ArrayLike | Callable[..., Any],
        observed: Sequence[int] | Callable[..., Any] | None = None,
        start_time: float = 0,
        doses: Sequence[Dose] | Callable[..., Any] = (),
        constant_columns: Sequence[ColumnKey] = (),
        **params: ArrayLike | Param | FeatureFunction | None,
    ) -> None:
        if not callable(rhs):
            raise TypeError(f"ODE needs a right-hand side rhs(t, y, **params) first, got {rhs!r}.")
        self.start_time = _require_number(start_time, "start_time")
        entries: dict[str, Param | str] = {}

        def register_entry(entry: Any, name: str) -> float | str:
            if isinstance(entry, Param | str):
                if isinstance(entry, Param) and entry.value.ndim and not entry.labels:
                    raise ValueError(f"{name} must be one number, got {entry!r}. Pass a Param for each state.")
                entries[name] = entry
                return name
            return _require_number(entry, name)

        def register_dose(index: int, dose: Any) -> tuple[float | str, int, float | str]:
            require_dose(dose)
            time, amount = (f"doses[{index}].{field}" for field in ("time", "amount"))
            return register_entry(dose[0], time), dose[1], register_entry(dose[2], amount)

        self.definition = definition = Definition(
            UserFunction(rhs, 2),
            UserFunction(initial_state, 0)
            if callable(initial_state)
            else tuple(register_entry(x, f"initial_state[{i}]") for i, x in enumerate(_list_entries(initial_state))),
            UserFunction(doses, 0) if callable(doses) else tuple(register_dose(*pair) for pair in enumerate(doses)),
            UserFunction(observed, 1) if callable(observed) else _read_indexes(observed),
            tuple(params),
        )
        functions = [x for x in vars(definition).values() if isinstance(x, UserFunction)]
        if unused_names := [name for name in params if not any(x.accepts_name(name) for x in functions)]:
            raise ValueError(f"ODE got the parameters {unused_names}, which none of its functions has as arguments.")
        time_names = definition.find_time_names()
        required_names = dict.fromkeys(name for x in functions for name in x.required_names if name not in time_names)
        values = (params if params.keys() >= required_names.keys() else required_names | params) | entries
        self.column_names = {name: value for name, value in values.items() if isinstance(value, str)}
        self._set_parameters({name: value for name, value in values.items() if name not in self.column_names})
        self.constant_columns = tuple(_list_entries(constant_columns))
        if unknown_keys := [key for key in self.constant_columns if key not in self._get_column_keys().values()]:
            raise ValueError(f"constant_columns has {unknown_keys}, which neither a string nor a `by` of ODE names.")

    def get_equations(self, *, is_retraced: bool = False) -> Equations:
        """Return the traced functions.

        Parameters
        ----------
        is_retraced : bool
            Whether to trace them again, which reads the current values of any global variables.

        Returns
        -------
        Equations

        Examples
        --------
        >>> pf.ODE(lambda t, y: -y, initial_state=[1, 2]).get_equations().state.size
        2
        """
        if self.definition and (is_retraced or not self.equations):
            params = self.get_built_parameters()
            shapes = {name: param.value.shape if param.by is None else () for name, param in params.items()}
            shapes |= dict.fromkeys(self.column_names, ())
            self.equations = trace_equations(self.definition, shapes, self._create_term_calls(has_rows=False))
        assert self.equations
        return self.equations

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        self._require_values(context)
        parameters = self.get_built_parameters()
        values = {name: add_formula_block(parameters, name, context) for name in parameters}
        values = {name: reshape(node, ()) if node.is_per_row else node for name, node in values.items()}
        time_key, time, column_values = self._read_columns(x, context)
        equations = self.get_equations(is_retraced=not self.is_read_only)
        builder = SolutionBuilder(equations, time, values | column_values, self.start_time)
        if context.is_fitting or not self.is_read_only:
            self._validate_experiments(time_key, time, column_values, context)
        output = builder.build_output(self._get_terms(), context)
        tensor = ScaledTensor.from_scaled(output) if output_scaling else context.standardize(output)
        return tensor.with_prior(Prior.UNPENALIZED)

    def _get_column_keys(self) -> dict[str, ColumnKey]:
        """Return the column that each string and each parameter by group reads, by the argument's name."""
        group_keys = {name: param.by for name, param in self.get_built_parameters().items() if param.by is not None}
        return {**group_keys, **self.column_names}

    def _validate_experiments(
        self, time_key: ColumnKey, time: Node, column_values: dict[str, Node], context: BuildContext
    ) -> None:
        keys = {name: key for name, key in self._get_column_keys().items() if key not in self.constant_columns}
        if not keys:
            return
        equations = self.get_equations()
        rate_keys, setup_keys = (
            [key for name, key in keys.items() if equations.values[name] in nodes]
            for nodes in (sort_topologically([graph]) for graph in (equations.rates, equations.setup))
        )
        columns: dict[ColumnKey, Node] = {self.column_names[name]: node for name, node in column_values.items()}
        for key in context.group_keys:
            columns[key] = context.encoded_input.select_columns([find_group_column(key, context.schema).position]).raw
        times, *values = context.sample_values(concatenate_flat([time, *columns.values()]))[0].T
        samples = dict(zip(columns, values, strict=True))
        constant_keys = require_constant_columns(times, samples, context.group_keys, rate_keys, setup_keys)
        if context.is_fitting:
            group_keys = tuple(sorted(context.group_keys, key=str))
            self.fitted_constants = ConstantColumns(constant_keys, time_key, group_keys) if constant_keys else None

    def _read_columns(self, x: ScaledTensor, context: BuildContext) -> tuple[ColumnKey, Node, dict[str, Node]]:
        """Return the key and value of the time, the one column that nothing names, and the named columns' values."""
        x = remove_group_columns(x, context.group_keys) if context.group_keys else x
        names = [column.name for column in x.columns]
        if missing_names := [name for name in self.column_names.values() if name not in names]:
            raise ValueError(
                f"ODE reads the columns {missing_names}, but X has only {names}, apart from any that `by` names. "
                "To use a column in both ways, add a copy of it to X."
            )
        time_indexes = [i for i in range(x.width) if not names or names[i] not in self.column_names.values()]
        if len(time_indexes) != 1 or len(x.raw.shape) != 1 or (context.group_keys and not x.raw.inputs and not names):
            found = [names[i] for i in time_indexes] if names else f"rows of shape {x.raw.shape}"
            raise ValueError(
                f"ODE needs one column of times, apart from those that a string or `by` names, got {found}. "
                "Remove the others from X, or name them."
            )
        for column in x.columns:
            if not column.is_continuous or column.kind is ColumnKind.DATE:
                raise ValueError(f"ODE needs numbers in the column {column.name!r}. Convert dates to elapsed times.")
        raw = (require_complete_columns(x, context, self) if x.columns else x).raw
        values = {key: take(raw, np.array(names.index(name))) for key, name in self.column_names.items()}
        (time_index,) = time_indexes
        return names[time_index] if names else time_index, take(raw, np.array(time_index)), values


def _require_number(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)


def _list_entries(entries: Any) -> list[Any]:
    return [entries] if isinstance(entries, Real | Param | str) else list(entries)


def _read_indexes(observed: Any) -> tuple[int, ...] | None:
    if observed is not None and not (indexes := _list_entries(observed)):
        raise ValueError(f"observed must have at least one state index, got {observed!r}.")
    return None if observed is None else tuple(indexes)
