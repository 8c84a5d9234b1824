"""The base class of basis expansions."""

import numpy as np

from phifit.features.base import FeatureFunction
from phifit.features.bases.coverage import CoverageContext
from phifit.features.context import BuildContext
from phifit.features.encoding import require_numeric_columns
from phifit.features.parameter_table import ParameterGroup, ParameterScaling
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor, concatenate_columns
from phifit.features.time_distributed import apply_per_position
from phifit.graph.layout import broadcast
from phifit.graph.node import Array, Node


class Basis(FeatureFunction):
    """A basis expansion, which computes on standardized columns with its knots or centers in the same units."""

    data_range: Array | None = None  # each column's minimum and maximum, if knots or centers come from the data

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        if len(x.z.shape) > 1:
            return apply_per_position(self.build_graph, x, context)
        x, indicators = require_numeric_columns(x, context, self)
        if isinstance(context, CoverageContext) and self.data_range is not None:
            context.check_range(self, x, self.data_range)
        return concatenate_columns([self._build_basis(*context.ensure_affine(x), context), *indicators])

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        raise NotImplementedError

    def _sample_input(self, x: ScaledTensor, context: BuildContext) -> tuple[Array, Array]:
        """Return a sample of the raw input and its weights, to initialize knots or centers. Set `data_range`."""
        values, weights = context.sample_values(x.raw)
        self.data_range = np.stack([values.min(axis=0), values.max(axis=0)])
        return values, weights

    def _add_column_parameter(
        self, name: str, scaling: ParameterScaling, column_count: int, context: BuildContext, group: ParameterGroup
    ) -> Node:
        """Register a parameter `(column_count, count)`. When building, a single row is copied for each column."""
        params = self.get_built_parameters()
        value = params[name].value
        if len(value) > 1:
            self._require_width(len(value), column_count)
        if context.is_building:
            params[name] = params[name].with_value(np.broadcast_to(value, (column_count, value.shape[1])))
        node = context.table.add_block(
            params, name, scaling if context.is_building else ParameterScaling(), group=group
        )
        return broadcast(node, (column_count, node.shape[1]))
