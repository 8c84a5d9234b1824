"""An array proxy that records NumPy operations as a graph.

It raises `TracingError` for what a graph cannot express, such as reading a concrete value or mixing rows.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from phifit.graph.elementwise import Elementwise, where
from phifit.graph.layout import TAKE, concatenate_flat, reshape, take
from phifit.graph.node import CONSTANT, Array, Node, Shape, constant

TRACED_ROW_COUNT = 5  # the length of a tracer's row axis
_MAX_UNPACKED_SIZE = 1000  # `np.asarray` makes a node for each element, so a larger array is faster untraced
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
COMPLEX_RULES: dict[Callable[..., Any], Callable[..., Any]] = {}  # of ufuncs and functions with a complex operand
# Decides a Python branch on a traced condition. Only `scalar_code.trace_branches` sets it.
BRANCH_SELECTOR: ContextVar[Callable[[Node], bool] | None] = ContextVar("branch_selector", default=None)


class TracingError(TypeError):
    """The traced code uses an operation that a graph cannot express."""


def _make_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _refuse_concretization(*args: Any, **kwargs: Any) -> NoReturn:
    raise TracingError("it needs concrete values (a branch, float() or np.asarray)")


def _require_concrete_index(key: Any) -> None:
    if any(isinstance(part, ArrayProxy) for part in (key if isinstance(key, tuple) else [key])):
        _refuse_concretization()


class ArrayProxy(NDArrayOperatorsMixin, ABC):
    """The array interface that real and complex tracers share."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def reshape(self: Any, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self: Any, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    conj = _make_method(np.conjugate)
    conjugate = _make_method(np.conjugate)
    sum = _make_method(np.sum)
    mean = _make_method(np.mean)
    std = _make_method(np.std)
    var = _make_method(np.var)
    max = _make_method(np.max)
    min = _make_method(np.min)
    prod = _make_method(np.prod)
    cumsum = _make_method(np.cumsum)
    ravel = _make_method(np.ravel)
    flatten = _make_method(lambda x, *args, **kwargs: np.ravel(x, *args, **kwargs).copy())
    squeeze = _make_method(np.squeeze)
    round = _make_method(np.round)
    clip = _make_method(np.clip)
    dot = _make_method(np.dot)
    repeat = _make_method(np.repeat)
    swapaxes = _make_method(np.swapaxes)

    def _overwrite(self, value: Any) -> None:
        vars(self).update(vars(value))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        rules = COMPLEX_RULES if any(map(is_complex, inputs)) else UFUNCS
        if method == "reduce" and out is None and rules is UFUNCS and ufunc.reduce in FUNCTIONS:
            return FUNCTIONS[ufunc.reduce](*inputs, **options)
        if method != "__call__" or options or ufunc not in rules:
            raise TracingError(f"this use of {ufunc.__name__} has no traced form")
        result = rules[ufunc](*inputs)
        if out is not None and isinstance(out, ArrayProxy) and out.ndim and isinstance(out, type(result)):
            out._overwrite(result)
            return out
        return result  # `+=` rebinds a scalar, as in NumPy, or a concrete array, whose aliases validation detects

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        rules = COMPLEX_RULES if is_complex(args) else FUNCTIONS
        if function not in rules:
            raise TracingError(f"{function.__name__} has no traced form")
        return rules[function](*args, **kwargs)

    __bool__ = __float__ = __complex__ = __int__ = __index__ = _refuse_concretization


class Tracer(ArrayProxy):
    """An array proxy for `node`. If the node is per-row, `axis` is the row axis.

    A slice or a reshape of a row-invariant tracer is a view, as in NumPy: an assignment to either changes both.
    """

    _base: tuple[Tracer, Array] | None = None  # of a view, with the flat index there of each element
    _views: Sequence[weakref.ref[Tracer]] = ()

    def __init__(self, node: Node, axis: int = 0, *, is_boolean: bool = False) -> None:
        self.node = node
        self.axis = axis
        self.is_boolean = is_boolean

    @property
    def shape(self) -> Shape:
        shape = self.node.shape
        return (*shape[: self.axis], TRACED_ROW_COUNT, *shape[self.axis :]) if self.node.is_per_row else shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(bool if self.is_boolean else float)

    @property
    def real(self) -> Tracer:
        return self

    @property
    def imag(self) -> Tracer:
        return as_tracer(np.zeros_like(self))

    def __getitem__(self, key: Any) -> Tracer:
        _require_concrete_index(key)
        return rearrange(lambda x: x[key], [self])

    def __setitem__(self, key: Any, value: Any) -> None:
        def assign_labels(labels: Array, value_labels: Array) -> Array:
            result = np.array(labels)
            result[key] = value_labels
            return result

        is_mask = isinstance(key, Tracer) and key.is_boolean and key.shape == self.shape
        # A slice may be a view, and validation would miss its base's update wherever the mask is false.
        if is_mask and self.node.op is not TAKE and not as_tracer(value).ndim:
            updated = apply_broadcast(where, [key, value, self]).astype(self.dtype)
        else:
            _require_concrete_index(key)
            updated = rearrange(assign_labels, [self, value])
        self._overwrite(updated)

    def _overwrite(self, value: Tracer) -> None:
        if self._base:
            base, indexes = self._base
            base[np.unravel_index(indexes, base.shape)] = value
            return
        self.node = value.node
        self.axis = value.axis
        for view in (reference() for reference in self._views):
            if view is not None and view._base:
                elements = rearrange(partial(np.take, indices=view._base[1]), [self])
                view.node = elements.node
                view.axis = elements.axis

    def _register_view(self, view: Tracer, function: Callable[..., Array]) -> None:
        """Link `view`, the result of `function` for this tracer, to their base if NumPy would share their memory."""
        base, indexes = self._base or (self, np.arange(self.size).reshape(self.shape))
        if np.may_share_memory(view_indexes := function(indexes), indexes):
            view._base = base, view_indexes
            base._views = [*(reference for reference in base._views if reference() is not None), weakref.ref(view)]

    def __bool__(self) -> bool:  # type: ignore[override]
        if (select_branch := BRANCH_SELECTOR.get()) is None or self.size != 1:
            _refuse_concretization()
        return select_branch(reshape(self.node, ()))

    def copy(self) -> Tracer:
        return Tracer(self.node, self.axis, is_boolean=self.is_boolean)

    def astype(self, dtype: Any) -> Any:
        if np.dtype(dtype).kind == "b":
            return as_tracer(self != 0)
        if np.dtype(dtype).kind == "c":
            return as_complex_tracer(self)
        if np.dtype(dtype).kind != "f":
            raise TracingError(f"it converts to {np.dtype(dtype)}")
        return Tracer(self.node, self.axis)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return an object array of the elements, for `np.array([a, b])`. `as_tracer` is the inverse."""
        if dtype not in (None, object) or self.size > _MAX_UNPACKED_SIZE:
            _refuse_concretization()
        elements = np.empty(self.shape, object)
        source = self.copy()
        for index in np.ndindex(self.shape):
            elements[index] = _RowElement(source, index) if self.node.is_per_row else source[index]
        return elements

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return the ufunc `name` as a method, which is how NumPy applies it to an element of an object array."""
        if (ufunc := vars(np).get(name)) is None or not isinstance(ufunc, np.ufunc):
            raise AttributeError(f"A traced array has no attribute {name!r}.")
        return partial(ufunc, self)


class ComplexTracer(ArrayProxy):
    """An array proxy for a complex array, as its real and imaginary parts."""

    dtype = np.dtype(complex)
    __array__ = _refuse_concretization

    def __init__(self, real: Any, imag: Any) -> None:
        self.real: Tracer = as_tracer(real).astype(float)
        self.imag: Tracer = as_tracer(imag).astype(float)
        if self.real.shape != self.imag.shape or self.real.node.is_per_row != self.imag.node.is_per_row:
            zero = np.zeros_like(self.real + self.imag)
            self.real += zero
            self.imag += zero

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def __getitem__(self, key: Any) -> ComplexTracer:
        return ComplexTracer(self.real[key], self.imag[key])

    def copy(self) -> ComplexTracer:
        return ComplexTracer(self.real, self.imag)


class _RowElement(NDArrayOperatorsMixin):
    """An element of a per-row tracer in an object array. It can only be rearranged, since it belongs to one row."""

    def __init__(self, source: Tracer, index: tuple[int, ...]) -> None:
        self.source = source
        self.index = index

    __array_ufunc__ = __bool__ = __float__ = _refuse_concretization


def is_complex(value: Any) -> bool:
    """Return whether `value` is a complex number, array or tracer, or a sequence that holds one."""
    if type(value) is Tracer:
        return False
    if isinstance(value, (list, tuple)):
        return any(map(is_complex, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind == "c"
    return type(value) in (complex, ComplexTracer)


def as_complex_tracer(value: Any) -> ComplexTracer:
    if isinstance(value, ComplexTracer):
        return value
    return ComplexTracer(np.real(value), np.imag(value)) if is_complex(value) else ComplexTracer(value, 0.0)


def as_tracer(value: Any) -> Tracer:
    """Return a real tracer for a number or an array, or for a list or an object array that holds tracers."""
    if isinstance(value, Tracer):
        return value
    if type(value) is float:
        return Tracer(constant(value))
    if is_complex(value):
        raise TracingError("it uses complex values where real ones are required")
    if isinstance(value, list | tuple) and any(isinstance(item, Tracer | list | tuple) for item in value):
        return rearrange(lambda *labels: np.stack(labels), value)
    array = np.asarray(value)
    if array.dtype == object and any(isinstance(item, Tracer | _RowElement) for item in array.flat):
        return _pack_elements(array)
    if array.dtype.kind not in "biuf":
        raise TracingError(f"it uses values of type {array.dtype}")
    return Tracer(constant(array.copy()), is_boolean=array.dtype == bool)


def _pack_elements(elements: Array) -> Tracer:
    """Return the tracer of an object array of numbers, scalar tracers and row elements."""
    numbers: dict[float, float] = {}  # equal numbers become one source, so np.ones(len(x)) is row-invariant
    items = [numbers.setdefault(x, x) if isinstance(x, int | float) else x for x in elements.flat]
    references = [(x.source, x.index) if isinstance(x, _RowElement) else (x, ()) for x in items]
    sources = {id(source): source for source, _ in references}

    def collect_labels(*labels: Array) -> Array:
        labels_by_id = dict(zip(sources, labels, strict=True))
        return np.reshape([labels_by_id[id(source)][index] for source, index in references], elements.shape)

    return rearrange(collect_labels, list(sources.values()))


def apply_broadcast(function: Callable[..., Node], operands: Sequence[Any], *, is_boolean: bool = False) -> Tracer:
    """Return `function`, which takes nodes, applied to `operands` under NumPy's broadcasting rules."""
    tracers = [x if isinstance(x, Tracer) else as_tracer(x) for x in operands]
    row_axes = {x.axis - 1 - len(x.node.shape) for x in tracers if x.node.is_per_row}
    if not row_axes:
        return Tracer(function(*[x.node for x in tracers]), is_boolean=is_boolean)
    if len(row_axes) > 1:
        raise TracingError("it broadcasts rows against rows")
    (row_axis,) = row_axes
    result = function(*[x.node if x.node.is_per_row else _drop_row_axis(x.node, row_axis) for x in tracers])
    return Tracer(result, len(result.shape) + 1 + row_axis, is_boolean=is_boolean)


def _drop_row_axis(node: Node, row_axis: int) -> Node:
    """Return the row-invariant `node` without `row_axis`, the negative axis that broadcasts against the rows."""
    axis = len(node.shape) + row_axis
    if axis < 0:
        return node
    if node.shape[axis] == 1:
        return reshape(node, node.shape[:axis] + node.shape[axis + 1 :])
    if isinstance(node.op, Elementwise):  # such as `np.ones(len(x)) * parameter`
        return node.op([_drop_row_axis(operand, row_axis) for operand in node.inputs])
    if node.op in (CONSTANT, TAKE) and node.shape[axis] == TRACED_ROW_COUNT:
        elements = np.moveaxis(node.attrs["value" if node.op is CONSTANT else "index"], axis, 0)
        if (elements == elements[0]).all():
            return constant(elements[0]) if node.op is CONSTANT else take(node.inputs[0], np.asarray(elements[0]))
    raise TracingError("it uses an array that differs from row to row")


def rearrange(function: Callable[..., Array], operands: Sequence[Any]) -> Tracer:
    """Trace a `function` that only rearranges elements, by calling it on integer labels of the elements.

    A label is `flat_index + count * (row + 1)`, where `row` is -1 for a row-invariant element.
    """
    tracers = [as_tracer(operand) for operand in operands]
    parts = []
    flat_indexes = []
    count = 0
    for x in tracers:
        node = x.node
        flat_index = np.arange(x.node.size)
        if node.op is CONSTANT:  # equal values share a label, so np.ones(len(x)) is row-invariant
            distinct, flat_index = np.unique(node.attrs["value"], return_inverse=True)
            node = constant(distinct)
        parts.append(node)
        flat_indexes.append(count + flat_index.reshape(x.node.shape))
        count += node.size
    offsets = count * np.arange(1, TRACED_ROW_COUNT + 1)
    labels = [
        np.moveaxis(np.add.outer(offsets, flat_index), 0, x.axis) if x.node.is_per_row else flat_index
        for x, flat_index in zip(tracers, flat_indexes, strict=True)
    ]
    result_labels = np.asarray(function(*labels))
    source = concatenate_flat(parts)
    is_boolean = all(x.is_boolean for x in tracers)
    if not source.is_per_row:
        result = Tracer(take(source, result_labels), is_boolean=is_boolean)
        if len(tracers) == 1 and tracers[0].ndim and np.may_share_memory(result_labels, labels[0]):
            tracers[0]._register_view(result, function)
        return result
    for axis in range(result_labels.ndim):
        if result_labels.shape[axis] == TRACED_ROW_COUNT:
            by_row = np.moveaxis(result_labels, axis, 0)
            index = np.asarray(by_row[0] % count)
            if (by_row == index + np.multiply.outer(offsets, by_row[0] >= count)).all():
                return Tracer(take(source, index), axis, is_boolean=is_boolean)
    raise TracingError("it moves values between rows")
