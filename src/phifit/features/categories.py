"""Layers for categorical columns."""

from collections.abc import Iterator

from phifit.data.cells import ColumnKind
from phifit.features.base import FeatureFunction, require_count
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_one_hot, get_missing_indicators
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterScaling
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor, concatenate_columns
from phifit.features.time_distributed import apply_per_position
from phifit.graph.elementwise import equal, greater_equal, where
from phifit.graph.layout import flatten
from phifit.graph.node import Node, constant
from phifit.graph.sparse import bucketize, gather

_INITIAL_STD = 0.1  # small, because a rare category keeps most of its initial vector


class _Categorical(FeatureFunction):
    is_initialized_from_data = True

    def _iter_codes(self, x: ScaledTensor, context: BuildContext) -> Iterator[tuple[int, Node, int]]:
        """Yield the index, codes and category count of each column. Each distinct number is a category."""
        if self.built_parameters is None and context.is_building:
            self.built_parameters = {}
        params = self.get_built_parameters()
        x = context.ensure_affine(x)[0]
        for i in range(x.width):
            selected = x.select_columns([i])
            name = f"levels{i}"
            if selected.columns and not selected.columns[0].is_continuous:
                if selected.columns[0].kind is ColumnKind.CATEGORY:
                    yield i, selected.z, len(selected.columns[0].levels)
                continue
            if context.is_building:
                params.setdefault(name, Param(context.find_unique_values(selected.raw), fixed=True))
                context.update_columns(selected.columns, levels=tuple(params[name].value.tolist()))
            levels = params[name].value
            code = bucketize(constant(levels[None]), selected.raw) - 1
            yield i, where(equal(gather(constant(levels), code), selected.raw), code, -1), len(levels)


class OneHot(_Categorical):
    """One-hot encoding: an output column for each category of each input column, in sorted order.

    In a numeric column, each distinct value is a category. An unseen category gives zeros. It has no parameters.

    Examples
    --------
    >>> pf.OneHot().build(["red", "blue", "green"])(["red", "blue"])
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if len(x.z.shape) > 1:
            return apply_per_position(self.build_graph, x, context)
        encodings = [encode_one_hot(code, category_count) for _, code, category_count in self._iter_codes(x, context)]
        return concatenate_columns([*encodings, *get_missing_indicators(x, context)])


class Embedding(_Categorical):
    """A trainable vector for each category of each column.

    In a numeric column, each distinct value is a category. An unseen category gives zeros.

    Parameters
    ----------
    width : int
        The length of each vector.

    Examples
    --------
    >>> pf.Embedding(4).build(["red", "blue", "green"]).n_theta
    12
    """

    def __init__(self, width: int) -> None:
        self.width = require_count(width, "The width of Embedding")

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if len(x.z.shape) > 1:
            return apply_per_position(self.build_graph, x, context)
        vectors = []
        for i, code, category_count in self._iter_codes(x, context):
            params = self.get_built_parameters()
            name = f"table{i}"
            initial_value = None
            if name not in params and context.rng:
                initial_value = _INITIAL_STD * context.rng.standard_normal((category_count, self.width))
            elif name not in params or len(params[name].value) != category_count:
                raise ValueError(f"{self!r} was built for other categories than those of its input column {i}.")
            priors = [(category_count, Prior.RIDGE)]
            table = context.table.add_block(params, name, ParameterScaling(), initial_value, priors)
            vectors.append(ScaledTensor.from_scaled(flatten(gather(table, code)) * greater_equal(code, 0)))
        return concatenate_columns([*vectors, *get_missing_indicators(x, context)])
