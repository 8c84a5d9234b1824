"""A directed acyclic graph of feature functions."""

import ast
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from phifit.features.base import Composite, FeatureFunction
from phifit.features.combinators import Identity, concatenate_branches
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.graph.node import Node, constant

_INPUT = "input"
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ALLOWED_AST_TYPES = (
    ast.Name,
    ast.Load,
    ast.BinOp,
    ast.UnaryOp,
    ast.USub,
    ast.Subscript,
    ast.Slice,
    ast.Constant,
    *_OPERATORS,
)


class Graph(Composite):
    """A directed acyclic graph of named feature functions.

    Parameters
    ----------
    **nodes : FeatureFunction, str or tuple
        `name=(function, source, ...)`, in any order. Several sources are concatenated. A function
        without a source reads `"input"`, and a source without a function is passed on unchanged.
        A source is a name, a slice of its columns (`"a[:4]"`), or sums, differences and elementwise
        products of those (`"a + gate * b"`). The output concatenates the nodes that no other node
        reads. A function in two nodes shares its parameters. `theta` is in topological order.

    Examples
    --------
    >>> skip = pf.Graph(hidden=pf.ReLU(), out=(pf.Identity(), "input + 2 * hidden", "hidden"))
    >>> skip([-1.0, 2.0])
    array([[-1.,  0.],
           [ 6.,  2.]])
    """

    def __init__(self, /, **nodes: FeatureFunction | str | tuple[Any, ...]) -> None:
        if _INPUT in nodes:
            raise ValueError(f"In a Graph, {_INPUT!r} is the name of its input. Give the node another name.")
        specs = {name: _parse_node_spec(spec) for name, spec in nodes.items()}
        dependencies = {
            name: [n for text in texts for n in _extract_names(text, name)] for name, (_, texts) in specs.items()
        }
        for name, input_names in dependencies.items():
            if unknown := [other for other in input_names if other != _INPUT and other not in nodes]:
                raise ValueError(f"Node {name!r} reads {unknown[0]!r}, which is not one of {[_INPUT, *nodes]}.")
        try:
            TopologicalSorter(dependencies).prepare()
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise ValueError(f"The Graph has a cycle: {cycle}. Use Recurrent for feedback over steps.") from None
        self.node_sources: dict[str, tuple[str, ...]] = {}
        while pending_names := [name for name in nodes if name not in self.node_sources]:
            next_name = next(name for name in pending_names if set(dependencies[name]).isdisjoint(pending_names))
            self.node_sources[next_name] = specs[next_name][1]
        super().__init__(*(specs[name][0] for name in self.node_sources))
        self.output_names = [
            name for name in nodes if not any(name in input_names for input_names in dependencies.values())
        ]

    @property
    def _functions(self) -> dict[str, FeatureFunction]:
        return dict(zip(self.node_sources, self.sub_functions, strict=True))

    def _find_input_functions(self) -> list[FeatureFunction]:
        return [self]

    def walk_functions(self, prefix: str = "") -> Iterator[tuple[str, FeatureFunction]]:
        yield prefix, self
        for name, function in self._functions.items():
            yield from function.walk_functions(f"{prefix}{name}.")

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        tensors = {_INPUT: x}
        functions = self._functions
        for name in functions:
            try:
                sources = [
                    (text, _build_source(_parse_source(text), tensors, context)) for text in self.node_sources[name]
                ]
                node_input = concatenate_branches(sources, context, "The node") if len(sources) > 1 else sources[0][1]
                is_output = self.output_names == [name]
                tensors[name] = functions[name].build_graph(node_input, context, output_scaling if is_output else None)
            except ValueError as error:
                raise ValueError(f"In node {name!r} of a Graph: {error}") from None
        if len(self.output_names) == 1:
            return tensors[self.output_names[0]]
        return concatenate_branches(
            [(name, tensors[name]) for name in self.output_names], context, "The output of a Graph"
        )


def _parse_node_spec(spec: Any) -> tuple[Any, tuple[str, ...]]:
    if isinstance(spec, str):
        return Identity(), (spec,)
    function, *sources = spec if isinstance(spec, tuple | list) and spec else (spec,)
    return function, tuple(sources) or (_INPUT,)


def _parse_source(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def _extract_names(text: Any, node_name: str) -> list[str]:
    """Validate the source expression `text` of the node `node_name`, and return the names that it reads."""
    try:
        ast_nodes = list(ast.walk(_parse_source(text))) if isinstance(text, str) else []
    except SyntaxError:
        ast_nodes = []
    names = [ast_node.id for ast_node in ast_nodes if isinstance(ast_node, ast.Name)]
    if not names or not all(isinstance(ast_node, _ALLOWED_AST_TYPES) for ast_node in ast_nodes):
        raise ValueError(
            f"Node {node_name!r} cannot read {text!r}. A source is text such as 'a', 'a[:4]' or 'a + b * c'."
        )
    return names


def _build_source(source: ast.expr, tensors: Mapping[str, ScaledTensor], context: BuildContext) -> ScaledTensor:
    if isinstance(source, ast.Name):
        return tensors[source.id]
    if isinstance(source, ast.Subscript):
        x = _build_source(source.value, tensors, context)
        key = source.slice
        if isinstance(key, ast.Slice):
            lower, upper, step = (ast.literal_eval(end) if end else None for end in (key.lower, key.upper, key.step))
            indexes = range(x.width)[lower:upper:step]
        else:
            indexes = range(x.width)[ast.literal_eval(key) :][:1]
        if not indexes:
            raise ValueError(f"{ast.unparse(source)!r} selects none of the {x.width} columns.")
        return _drop_identity_scaling(context.remove_basis_changes(x).select_columns(indexes))
    terms: list[ScaledTensor] = []
    value = _build_arithmetic(source, tensors, context, terms)
    return ScaledTensor.from_scaled(value) if all(term.is_unscaled for term in terms) else context.standardize(value)


def _drop_identity_scaling(x: ScaledTensor) -> ScaledTensor:
    """Mark `x` as unscaled if its transform is the identity, as in a slice of a partly scaled tensor."""
    return replace(x, raw=x.z) if x.shift.equals_constant(0) and (x.scale == 1).all() else x


def _build_arithmetic(
    source: ast.expr, tensors: Mapping[str, ScaledTensor], context: BuildContext, terms: list[ScaledTensor]
) -> Node:
    """Return the raw value of the expression `source`, and append the tensors that it reads to `terms`."""
    if isinstance(source, ast.Constant):
        return constant(ast.literal_eval(source))
    if isinstance(source, ast.UnaryOp):
        return -_build_arithmetic(source.operand, tensors, context, terms)
    if isinstance(source, ast.BinOp):
        a, b = (_build_arithmetic(side, tensors, context, terms) for side in (source.left, source.right))
        lengths = zip(a.shape[::-1], b.shape[::-1], strict=False)
        if any(m != n and 1 not in (m, n) for m, n in lengths):
            raise ValueError(f"{ast.unparse(source)!r} cannot combine rows of shapes {a.shape} and {b.shape}.")
        result: Node = _OPERATORS[type(source.op)](a, b)
        return result
    terms.append(encode_numeric(_build_source(source, tensors, context), context))
    return terms[-1].raw
