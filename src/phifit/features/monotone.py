"""The network of the automatic and additive models that is monotone in chosen input columns."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from phifit.features.activations import SiLU
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.encoding import encode_numeric
from phifit.features.layers import Dense
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor, concatenate_columns
from phifit.graph.dependence import find_sources
from phifit.graph.elementwise import maximum, sqrt
from phifit.graph.node import Array, Node, Shape
from phifit.graph.numpy_rules import trace

# A rectifier's flat side is constant beyond this. A larger value extends its gradient, but the float32 cancellation
# error, which is not monotone, grows in proportion.
_SATURATION = 100.0


def find_directions(inputs: Node, directions: Mapping[int, int], encoded_shape: Shape) -> Array:
    """Return, for each element of `inputs`, the direction of the encoded column that it reads, or 0."""
    sources = find_sources(inputs, 1 + np.arange(math.prod(encoded_shape))) - 1
    return np.array([directions.get(source, 0) for source in sources.tolist()], np.int64)


class MonotoneMLP(FeatureFunction):
    """A multilayer perceptron with two kinds of units. With no layers, it only bounds the readout's weights.

    Free units read only the unconstrained inputs and earlier free units. Monotone units read everything, but their
    weights on constrained inputs and on earlier monotone units are nonnegative, as are those of the readout. Free
    units are SiLUs. Those are not monotone, so monotone units are smooth rectifiers, alternately convex and concave.

    Parameters
    ----------
    directions : mapping
        1 or -1 by the position of an input column. Each input that reads such a column must increase with it, and
        must read no other column.
    widths : sequence of int
        The number of units of each kind in each layer.
    """

    is_initialized_from_data = True

    def __init__(self, directions: Mapping[int, int], widths: Sequence[int] = ()) -> None:
        self.positions = np.array(list(directions))
        self.signs = np.array(list(directions.values()))
        self.sub_functions = [Dense(width) for width in widths for _ in range(2)]

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        x = encode_numeric(context.remove_basis_changes(x), context)
        directions = dict(zip(self.positions.tolist(), self.signs.tolist(), strict=True))
        signs = find_directions(x.z, directions, context.encoded_input.z.shape)
        if not signs.any():  # column selection has dropped them
            return x
        constrained = x.select_columns(np.flatnonzero(signs).tolist())
        factors = signs[signs != 0]
        monotone = ScaledTensor.from_scaled(constrained.z * factors, constrained.shift * factors, constrained.scale)
        free = [] if signs.all() else [x.select_columns(np.flatnonzero(signs == 0).tolist())]
        activate = SiLU().forward
        for monotone_layer, free_layer in zip(self.sub_functions[::2], self.sub_functions[1::2], strict=True):
            inputs = concatenate_columns([monotone.with_prior(Prior.NONNEGATIVE), *free])
            sums = monotone_layer.build_graph(inputs, context).raw
            monotone = ScaledTensor.from_scaled(_rectify(sums))
            free = [ScaledTensor.from_scaled(trace(activate, free_layer.build_graph(u, context).raw)) for u in free]
        context.unconstrained_monotone_count += monotone.width
        return concatenate_columns([monotone.with_prior(Prior.NONNEGATIVE), *free])


def _rectify(x: Node) -> Node:
    """Return the squareplus function of the even elements, and its point reflection of the odd ones."""
    signs = (-1.0) ** np.arange(x.size)
    x = maximum(x * signs, -_SATURATION)
    return (x + sqrt(x * x + 1) - 1) * (signs / 2)
