"""A network that was defined elsewhere, as a traced graph with trainable weights."""

import numpy as np

from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.encoding import require_complete_columns
from phifit.features.parameter_table import ParameterScaling, ParameterValues
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, ScaledTensor
from phifit.features.user_code import Trace
from phifit.graph.layout import reshape


class ImportedNetwork(FeatureFunction):
    """The graph `trace` of a row and of `weights`, in their order. `label` is its representation.

    If the output holds probabilities, `logit_traces` has two graphs of the same inputs: the class logits, whose softmax
    is the normalized output, and the label logits, whose sigmoid is the output. Otherwise it is empty.
    """

    def __init__(self, trace: Trace, logit_traces: tuple[Trace, ...], weights: ParameterValues, label: str) -> None:
        self.trace = trace
        self.logit_traces = logit_traces
        self.built_parameters = weights
        self.label = label

    def build_graph(
        self, x: ScaledTensor, context: BuildContext, output_scaling: AffineTransform | None = None
    ) -> ScaledTensor:
        shape = self.trace.inputs[0].shape
        x = require_complete_columns(x, context, self) if x.columns else x
        if x.raw.shape != (shape or (1,)):
            raise ValueError(f"{self!r} takes rows of shape {shape}, but its input has shape {x.raw.shape}.")
        if context.get_sequence_length(x.raw):
            raise ValueError(f"{self!r} takes sequences of equal length, since it would read the padding.")
        weights = self.get_built_parameters()
        nodes = []
        for name, param in weights.items():
            # A power of two keeps the weights exact. A solver's unit step is then about the size of a weight.
            scale = 2.0 ** np.ceil(np.log2(np.abs(param.value).max() or 1))
            priors = [(len(param.value), Prior.RIDGE)]
            nodes.append(context.table.add_block(weights, name, ParameterScaling(scale=scale), priors=priors) * scale)
        output = self.trace.apply(reshape(x.raw, shape), nodes)
        if self.logit_traces:
            context.logits[output] = [trace.apply(reshape(x.raw, shape), nodes) for trace in self.logit_traces]
        if output_scaling and output_scaling.scale.shape == output.shape:
            return ScaledTensor.from_raw(output, output_scaling)
        return context.standardize(output)

    def __repr__(self) -> str:
        return self.label
