"""The layer protocol, `FeatureFunction`, which built-in and user layers implement, and its sequential composition."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from phifit.data.inputs import read_input
from phifit.data.schema import Schema
from phifit.data.sequences import trim_sequences
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.jacobian import compute_jacobian
from phifit.engine.ode.primitives import require_solutions
from phifit.engine.program import run_once
from phifit.engine.threads import open_thread_pool
from phifit.features.column_access import CodeWithColumnNames
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric, require_complete_columns
from phifit.features.grouping import is_group_column, remove_group_columns
from phifit.features.param import Param, as_param
from phifit.features.parameter_table import ParameterValues
from phifit.features.repr_mixin import ReprMixin
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.features.seeding import create_generator
from phifit.features.user_code import Trace, add_formula_block, build_user_code_node, require_padding_ignored
from phifit.graph.node import Array, Node, Shape


class FeatureFunction(ReprMixin):
    """A map from rows to rows, whose parameters form one flat vector.

    A subclass defines `forward` in NumPy and, if it has any, `parameters`. The default `build_graph`
    traces `forward`, which provides automatic differentiation and native code. Built-in layers
    override `build_graph` instead. Other packages use a layer only through its public members.

    Attributes
    ----------
    sub_functions : sequence of FeatureFunction
        The functions that this one is composed of.
    built_parameters : dict of Param, or None
        The parameters by name, in raw units, excluding those of sub-functions. None until it is built.
    input_schema : Schema or None
        The columns that it was built on, if it reads a model's input.
    code_traces : mapping
        The trace of `forward`, or the reason why it has none, for each shape of input row.
    fitted_readout : list of dict, or None
        The parameters of a fitted network's readout layers, for a warm start.
    is_read_only : bool
        Whether it belongs to a fitted model.
    is_initialized_from_data : bool
        Whether its shapes or initial values come from the data, unless they are passed to the constructor.
    has_local_support : bool
        Whether it approximates the target only near the training data.
    only_shifts_input : bool
        Whether it only adds to its input.
    keeps_step_axis : bool or None
        Whether the output for a sequence is a sequence. None if it does not act on the step axis.

    Examples
    --------
    >>> class Decay(pf.FeatureFunction):
    ...     def parameters(self, shape):
    ...         return {"rate": np.ones(shape)}
    ...
    ...     def forward(self, x, rate):
    ...         return np.exp(-rate * x)
    >>> x = np.linspace(0, 5, 50)
    >>> pf.Regressor(Decay()).fit(x, 3 * np.exp(-0.5 * x)).features_.theta.round(3)
    array([0.5])
    """

    sub_functions: Sequence[FeatureFunction] = ()
    built_parameters: ParameterValues | None = None
    input_schema: Schema | None = None
    code_traces: Mapping[Shape, Trace | str] = {}
    fitted_readout: Sequence[ParameterValues] | None = None
    is_read_only = False

    is_initialized_from_data = False
    has_local_support = False
    only_shifts_input = False
    keeps_step_axis: bool | None = None

    def parameters(self, shape: Shape) -> Mapping[str, ArrayLike | Param]:
        """Return the initial parameter values. A subclass with parameters overrides this method.

        Parameters
        ----------
        shape : tuple of int
            The shape of one input row.

        Returns
        -------
        mapping
            An array or a `Param` for each parameter name. The default is empty.

        Examples
        --------
        >>> class Gain(pf.FeatureFunction):
        ...     def parameters(self, shape):
        ...         return {"gain": np.ones(shape)}
        >>> Gain().parameters((2,))
        {'gain': array([1., 1.])}
        """
        return {}

    def forward(self, x: Any, /, *args: Any, **params: Any) -> Any:
        """Compute the output with NumPy operations. A subclass overrides this method.

        Parameters
        ----------
        x : ndarray of shape (n, ...)
            The input rows. During tracing it is a symbolic array.
        *args, **params : ndarray
            The values of `parameters`, which are passed by name.

        Returns
        -------
        ndarray of shape (n,) or (n, ...)
            One output row for each input row.

        Examples
        --------
        >>> class Square(pf.FeatureFunction):
        ...     def forward(self, x):
        ...         return x**2
        >>> Square()([3.0])
        array([[9.]])
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(self, x, **parameters).")

    def build(self, X: Any, random_state: Any = 0) -> Self:
        """Return a copy whose shapes, knots and initial values are determined from `X`.

        Parameters
        ----------
        X : array-like or data frame
            The input rows.
        random_state : int, Generator, RandomState or None
            The seed of the random initial values.

        Returns
        -------
        FeatureFunction
            The built copy. This function is unchanged.

        Examples
        --------
        >>> pf.Dense(2).build(np.eye(3)).n_theta
        8
        """
        built = copy.deepcopy(self)
        context, _ = built._build_for_input(X, create_generator(random_state))
        context.table.write_back(context.table.get_initial_theta())
        built.set_input_schema(context.schema)
        return built

    def __call__(self, X: Any) -> Any:
        """Evaluate the function. One whose shapes depend on the data must be built first.

        Parameters
        ----------
        X : array-like or data frame
            The input rows.

        Returns
        -------
        ndarray or list of ndarray
            The output rows: a list if they are sequences of unequal length.

        Examples
        --------
        >>> pf.Polynomial(2)([3.0])
        array([[3., 9.]])
        """
        context, output = self._build_for_input(X)
        length = context.get_sequence_length(output.raw)
        theta = context.table.get_initial_theta()
        results = run_once([output.raw, *([length] if length else [])], {"theta": theta}, context.rows)
        if np.isnan(results[0]).any():
            require_solutions([output.raw], {"theta": theta, **context.rows.arrays}, len(context.rows))
        return trim_sequences(*results) if length else results[0]

    def jacobian(self, X: Any) -> Array:
        """Compute the derivative of the output with respect to `theta`.

        Parameters
        ----------
        X : array-like or data frame
            The input rows.

        Returns
        -------
        ndarray
            Of shape `(n, n_theta)` for one output column, and `(n, outputs, n_theta)` for several.

        Examples
        --------
        >>> pf.Linear(1, theta=[1.0, 1.0]).jacobian([[2.0, 3.0]])
        array([[2., 3.]])
        """
        context, tensor = self._build_for_input(X)
        output = tensor.raw
        table = context.table
        with open_thread_pool() as thread_pool:
            derivatives = compute_jacobian(output, table.nodes, table.get_initial_theta(), context.rows, thread_pool)
        if output.size == 1:
            return derivatives[:, 0]
        return derivatives.reshape(len(derivatives), *output.shape, table.size)

    @property
    def theta(self) -> Array:
        """The free parameters, in order of composition.

        Returns
        -------
        ndarray of shape (n_theta,)
            A copy. Use `set_theta` to change the values.

        Examples
        --------
        >>> (pf.Linear(1, theta=[2.0]) >> pf.Bias(theta=[3.0])).theta
        array([2., 3.])
        """
        arrays = [param.value.ravel() for param in self._list_free_parameters()]
        return np.concatenate([np.zeros(0), *arrays])

    @property
    def n_theta(self) -> int:
        """The number of free parameters.

        Returns
        -------
        int
            The length of `theta`, which excludes fixed knots, centers and periods.

        Examples
        --------
        >>> pf.Hinge([0.0, 1.0], trainable=True).n_theta
        2
        """
        return sum(param.value.size for param in self._list_free_parameters())

    @property
    def is_built(self) -> bool:
        """Whether every parameter of this function and its sub-functions has a value.

        Returns
        -------
        bool
            True after `build` or a fit, and for a function whose values were all passed to its constructor.

        Examples
        --------
        >>> pf.Dense(2).is_built, pf.Dense(2).build(np.eye(3)).is_built
        (False, True)
        """
        return all(
            not f._requires_data()
            if f.built_parameters is None
            else all(param.has_value for param in f.built_parameters.values())
            for _, f in self.walk_functions()
        )

    def set_theta(self, theta: ArrayLike) -> Self:
        """Set the free parameters of this function and its sub-functions, in place.

        Parameters
        ----------
        theta : array-like of shape (n_theta,)
            The values, in order of composition.

        Returns
        -------
        FeatureFunction
            This function.

        Raises
        ------
        ValueError
            If the function belongs to a fitted model, whose `features_` is read-only.

        Examples
        --------
        >>> pf.Linear(1, theta=[1.0]).set_theta([2.0])([3.0])
        array([[6.]])
        """
        if any(f.is_read_only for _, f in self.walk_functions()):
            raise ValueError(
                f"set_theta cannot change {self!r}, because it belongs to a fitted model. "
                "Call it on copy.deepcopy(model.features_), and pass that copy to a new estimator."
            )
        values = np.ravel(np.asarray(theta, dtype=float))
        offset = 0
        if len(values) != self.n_theta:
            raise ValueError(f"{self!r} has {self.n_theta} parameters, but theta has {len(values)}.")
        replacements = {}
        for param in self._list_free_parameters():
            replacements[param] = param.with_value(
                values[offset : offset + param.value.size].reshape(param.value.shape)
            )
            offset += param.value.size
        for _, function in self.walk_functions():
            owner = function.get_built_parameters()
            owner.update({name: replacements.get(param, param) for name, param in owner.items()})
        return self

    def named(self, name: str) -> FeatureFunction:
        """Wrap this function with a name.

        Parameters
        ----------
        name : str
            Its key in `features_[name]` and in `frozen_layers`, its label in `components`, and the prefix of its
            entries in `params_`.

        Returns
        -------
        FeatureFunction
            A function with the same output, which shares this one's parameters.

        Examples
        --------
        >>> pf.Polynomial(1).named("trend")
        Polynomial(1).named('trend')
        """
        return Named(self, name)

    def __rshift__(self, other: FeatureFunction) -> FeatureFunction:
        return Chain(*(part for f in (self, other) for part in (f.sub_functions if type(f) is Chain else [f])))

    def __getitem__(self, name: str) -> FeatureFunction:
        """Return the part with this name. A nested name may be preceded by those of its parents, as in "a.b"."""
        parts: dict[str, list[FeatureFunction]] = {}
        parents: dict[str, FeatureFunction] = {}
        for prefix, function in self.walk_functions():
            # The first function with a prefix is the named part, and the others are within it.
            if prefix and not _is_within(function, parents.get(prefix)):
                parents[prefix] = function
                parts.setdefault(prefix[:-1], []).append(function)
        matches = parts.get(name) or [f for path in parts if path.endswith(f".{name}") for f in parts[path]]
        if len(set(map(id, matches))) != 1:
            problem = "Several parts have" if matches else "No part has"
            raise KeyError(f"{problem} the name {name!r}. The names, which named() assigns, are {list(parts)}.")
        return matches[0]

    __iter__ = None  # `__getitem__` takes names, so a feature function is no sequence

    def __getstate__(self) -> dict[str, Any]:
        """Omit `is_read_only`, so that a copy is writable."""
        return {name: value for name, value in vars(self).items() if name != "is_read_only"}

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        """Add this layer to a computation graph. The default implementation traces `forward`.

        Parameters
        ----------
        x : ScaledTensor
            The layer's input.
        context : BuildContext
            The data, and the table in which the layer registers its parameters.
        output_scaling : AffineTransform, optional
            The expected shift and scale of the output, if it is the model's prediction.

        Returns
        -------
        ScaledTensor
            The layer's output.

        Examples
        --------
        >>> class FirstColumn(pf.FeatureFunction):
        ...     def build_graph(self, x, context, output_scaling=None):
        ...         return x.select_columns([0])
        >>> FirstColumn()([[1.0, 2.0]])
        array([[1.]])
        """
        self._reject_hidden_parameters()
        if self.built_parameters is None and context.is_building:
            initial_values = copy.deepcopy(dict(self.parameters(x.raw.shape)))
            self.built_parameters = {name: as_param(value) for name, value in initial_values.items()}
            context.group_keys |= self.find_group_keys()
        parameters = self.get_built_parameters()
        nodes = [add_formula_block(parameters, name, context) for name in parameters]
        group_names = [column.name for column in x.columns if is_group_column(column, context.group_keys)]
        x = remove_group_columns(x, context.group_keys) if context.group_keys else x
        if any(column.missing_count or not column.is_continuous for column in x.columns):
            x = self._select_named_columns(x, nodes, context)
        x = require_complete_columns(x, context, self) if x.columns else x
        column_names = [column.name for column in x.columns if isinstance(column.name, str)]
        code = CodeWithColumnNames(partial(self._call_forward, tuple(parameters)), column_names, group_names)
        trace = self.code_traces.get(x.raw.shape)
        if self.is_read_only and isinstance(trace, Trace) and trace.column_names in ((), code.column_names):
            output = trace.apply(x.raw, nodes)
        else:
            output, trace = build_user_code_node(code, self, x.raw, nodes, list(parameters.values()), context)
        require_padding_ignored(code, self, x.raw, nodes, context)
        if context.is_building:
            self.code_traces = {**self.code_traces, x.raw.shape: trace}
        if output_scaling and output_scaling.scale.shape == output.shape:
            return ScaledTensor.from_raw(output, output_scaling)
        standardized = context.standardize(output)
        if any(node.is_per_row for node in nodes):  # groups start at equal values, which a zero weight would preserve
            standardized = replace(standardized, is_constant=np.zeros_like(standardized.is_constant))
        # An output of order one stays unscaled, so a user-defined activation behaves like a built-in one.
        is_order_one = x.is_unscaled and 0.05 < np.median(standardized.scale) < 20
        return ScaledTensor.from_scaled(output) if is_order_one else standardized

    def build_output(self, context: BuildContext, output_scaling: AffineTransform | None = None) -> ScaledTensor:
        """Build the graph of the input of `context`, with this function as the outermost layer.

        Parameters
        ----------
        context, output_scaling
            As for `build_graph`.

        Returns
        -------
        ScaledTensor
            The output, with any categorical columns one-hot encoded.

        Examples
        --------
        >>> class OutputWidth(pf.FeatureFunction):
        ...     def build_graph(self, x, context, output_scaling=None):
        ...         print(pf.Polynomial(3).build_output(context).width)
        ...         return x
        >>> _ = OutputWidth().build(np.eye(2))
        6
        """
        context.group_keys = self.find_group_keys()
        return encode_numeric(self.build_graph(context.get_input(), context, output_scaling), context)

    def walk_functions(self, prefix: str = "") -> Iterator[tuple[str, FeatureFunction]]:
        """Iterate over this function and all nested ones, in order of composition.

        Parameters
        ----------
        prefix : str
            Text to prepend to each name prefix.

        Returns
        -------
        iterator of (str, FeatureFunction)
            Each function's dotted name prefix, and the function.

        Examples
        --------
        >>> list(pf.ReLU().named("hidden").walk_functions())
        [('hidden.', ReLU().named('hidden')), ('hidden.', ReLU())]
        """
        yield prefix, self
        for function in self.sub_functions:
            yield from function.walk_functions(prefix)

    def get_built_parameters(self) -> ParameterValues:
        """Return the parameters of this layer, excluding those of its sub-functions.

        Returns
        -------
        dict of Param
            `built_parameters`, not a copy.

        Raises
        ------
        ValueError
            If the parameters depend on data and the layer is not built.

        Examples
        --------
        >>> pf.Bias(theta=[1.0]).get_built_parameters()["bias"].value
        array([1.])
        """
        if self.built_parameters is None:
            if self._requires_data():
                raise ValueError(f"{self!r} takes its shape or initial values from the data. Call build(X) first.")
            self.built_parameters = {}
        return self.built_parameters

    def find_group_keys(self) -> set[str | int]:
        """Return the columns that define groups, for this function and all nested ones.

        Returns
        -------
        set of str or int
            The `by` of each parameter that has one.

        Examples
        --------
        >>> pf.Function(lambda x, a: a * x, a=pf.Param(1, by="site")).find_group_keys()
        {'site'}
        """
        owners = (f.built_parameters for _, f in self.walk_functions() if f.built_parameters)
        return {param.by for owner in owners for param in owner.values() if param.by is not None}

    def get_input_schema(self) -> Schema | None:
        """Return the schema of the columns that this function was built on.

        Returns
        -------
        Schema or None
            None if the function was not built on a table.

        Examples
        --------
        >>> len(pf.Dense(2).build(np.eye(3)).get_input_schema().columns)
        3
        """
        return next((f.input_schema for f in self._find_input_functions() if f.input_schema), None)

    def set_input_schema(self, schema: Schema) -> None:
        """Store `schema` in the innermost functions that read the input, so that further composition keeps it.

        Parameters
        ----------
        schema : Schema
            The input columns, by which later calls encode `X`.

        Examples
        --------
        >>> identity = pf.Identity()
        >>> identity.set_input_schema(pf.OneHot().build(["a", "b"]).get_input_schema())
        >>> identity(["b"])
        array([[0., 1.]])
        """
        for function in self._find_input_functions():
            function.input_schema = schema if schema.columns else None

    def make_read_only(self) -> None:
        """Keep this function equal to the fitted graph: reject `set_theta`, and reuse the traces of the fit.

        Examples
        --------
        >>> layer = pf.Bias(theta=[1.0])
        >>> layer.make_read_only()
        >>> layer.is_read_only
        True
        """
        for _, function in self.walk_functions():
            function.is_read_only = True

    def _list_free_parameters(self) -> list[Param]:
        params = (param for _, f in self.walk_functions() for param in f.get_built_parameters().values())
        return [param for param in dict.fromkeys(params) if not param.fixed]

    def _select_named_columns(self, x: ScaledTensor, nodes: Sequence[Node], context: BuildContext) -> ScaledTensor:
        """Return `x` without its text and incomplete columns if `forward` selects others by name, else unchanged."""
        indexes = [i for i, column in enumerate(x.columns) if column.is_continuous]
        names = [str(x.columns[i].name) for i in indexes if context.schema.names]
        code = CodeWithColumnNames(partial(self._call_forward, tuple(self.get_built_parameters())), names)
        with suppress(Exception), np.errstate(all="ignore"):  # the call on the actual rows reports the code's errors
            code(np.ones((3, len(names))), *(np.ones((3,) * node.is_per_row + node.shape) for node in nodes))
        for name in (column.name for column in x.columns if not column.is_continuous):
            if name in code.requested_names:
                raise ValueError(
                    f"{self!r} reads x[{name!r}], which holds labels and not numbers. Pass a numeric column such as "
                    f"an indicator, or give a parameter a value for each label with Param(by={name!r})."
                )
        indexes = [i for i in indexes if not x.columns[i].missing_count or x.columns[i].name in code.requested_names]
        return x.select_columns(indexes) if names and indexes and code.requested_names else x

    def _require_width(self, expected_width: int, input_width: int) -> None:
        if expected_width != input_width:
            raise ValueError(f"{self!r} is set up for {expected_width} input columns, but its input has {input_width}.")

    def _requires_data(self) -> bool:
        return self.is_initialized_from_data or type(self).parameters is not FeatureFunction.parameters

    def _build_for_input(self, X: Any, rng: np.random.Generator | None = None) -> tuple[BuildContext, ScaledTensor]:
        if schema := self.get_input_schema():
            array = schema.encode(X, type(self).__name__)
        else:
            schema, array = Schema.from_table(read_input(X))
        context = BuildContext(InMemoryDataset({"X": array}), schema, rng)
        return context, self.build_output(context)

    def _find_input_functions(self) -> list[FeatureFunction]:
        """Return the innermost functions that read this one's input."""
        return [inner for function in self.sub_functions for inner in function._find_input_functions()] or [self]

    def _reject_hidden_parameters(self) -> None:
        for name, attribute in vars(self).items():
            is_layer = name != "fn" and isinstance(attribute, FeatureFunction)
            if is_layer and any(f._requires_data() or f.built_parameters for _, f in attribute.walk_functions()):
                raise TypeError(
                    f"The parameters of {type(self).__name__}.{name} would not be fitted. Compose it with >> instead."
                )

    def _call_forward(self, names: Sequence[str], x: Any, *values: Any) -> Any:
        return self.forward(x, **dict(zip(names, values, strict=True)))


class Composite(FeatureFunction):
    """Base class of the functions that are composed of sub-functions."""

    def __init__(self, *parts: FeatureFunction) -> None:
        if not parts:
            raise ValueError(f"{type(self).__name__} needs at least one feature function.")
        for part in parts:
            require_feature_function(part, ">>" if type(self) is Chain else type(self).__name__)
        self.sub_functions = parts


class Chain(Composite):
    """The sequential composition `f >> g`, which computes `g(f(x))`."""

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        # `output_scaling` propagates backwards through a final bias to the preceding linear map.
        output_scalings: list[AffineTransform | None] = []
        for part in reversed(self.sub_functions):
            output_scalings.append(output_scaling)
            output_scaling = output_scaling if part.only_shifts_input else None
        for part, part_scaling in zip(self.sub_functions, reversed(output_scalings), strict=True):
            x = part.build_graph(x, context, part_scaling)
        return x

    def _find_input_functions(self) -> list[FeatureFunction]:
        return self.sub_functions[0]._find_input_functions()

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.sub_functions)) if type(self) is Chain else super().__repr__()


class Named(Composite):
    """A wrapper that adds `name` to the name prefix of a function."""

    def __init__(self, inner: FeatureFunction, name: str) -> None:
        super().__init__(inner)
        self.name = name

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        return self.sub_functions[0].build_graph(x, context, output_scaling)

    def walk_functions(self, prefix: str = "") -> Iterator[tuple[str, FeatureFunction]]:
        return super().walk_functions(f"{prefix}{self.name}.")

    def __repr__(self) -> str:
        inner = self.sub_functions[0]
        return f"({inner!r}).named({self.name!r})" if type(inner) is Chain else f"{inner!r}.named({self.name!r})"


def _is_within(function: FeatureFunction, parent: FeatureFunction | None) -> bool:
    return parent is not None and any(part is function for _, part in parent.walk_functions())


def require_feature_function(value: object, caller_name: str) -> None:
    if isinstance(value, type) and issubclass(value, FeatureFunction):
        raise TypeError(f"{caller_name} got the class {value.__name__}. Write {value.__name__}(...) to instantiate it.")
    if not isinstance(value, FeatureFunction):
        remedy = "Wrap a NumPy formula in Function(...)" if callable(value) else "Write MLP([16, 16]), for example"
        raise TypeError(f"{caller_name} takes feature functions, got {value!r}. {remedy}.")


def require_count(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}.")
    return int(value)
