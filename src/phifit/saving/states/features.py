"""The stored states of feature functions, their parameters and networks."""

import copy
from dataclasses import replace

from phifit.features import (
    activations,
    base,
    bases,
    categories,
    combinators,
    convolution,
    derivative,
    formula,
    gaussian_process,
    graph,
    imported,
    layers,
    monotone,
    normalization,
    recurrent,
    trees,
)
from phifit.features.ode.equations import Equations
from phifit.features.ode.experiments import ConstantColumns
from phifit.features.ode.feature import ODE
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterBlock, ParameterGroup, ParameterTable
from phifit.features.priors import Prior, SplinePrior, TensorPrior
from phifit.features.repr_mixin import ReprMixin
from phifit.features.scaled_tensor import AffineTransform
from phifit.features.user_code import Trace
from phifit.fitting.network import Network
from phifit.graph.node import PARAMETER
from phifit.graph.traversal import sort_topologically
from phifit.saving import recorded
from phifit.saving.state import State, declare_enum, map_keys

_FEATURE_KEYS = map_keys(
    "fitted_readout",
    repr="constructor_call",
    children="sub_functions",
    parameters="built_parameters",
    schema="input_schema",
)


def _copy_with_repr(instance: ReprMixin) -> ReprMixin:
    """Return a copy that has the text of its constructor call in place of the arguments."""
    copied = copy.copy(instance)
    copied.constructor_call = repr(instance)
    return copied


def _declare_feature(
    name: str,
    cls: type[base.FeatureFunction],
    same_names: str = "",
    /,
    optional: tuple[str, ...] = (),
    **attributes: str,
) -> State:
    return State(
        f"feature.{name}",
        cls,
        _FEATURE_KEYS | map_keys(same_names, **attributes),
        derived=("code_traces", "is_read_only"),
        optional=("fitted_readout", *optional),
        before_save=_copy_with_repr,
    )


def _copy_with_equations(ode: ODE) -> ReprMixin:
    """Return a copy that has the traces of the user's functions, which are stored instead of them."""
    copied = copy.copy(ode)
    copied.get_equations()
    return _copy_with_repr(copied)


def _validate_parameters(network: Network) -> None:
    """Require that the parameter nodes partition `theta`, which further training updates in place."""
    nodes = network.parameter_table.nodes
    offset = 0
    for node in nodes:
        if (node.op, node.attrs) != (PARAMETER, {"name": "theta", "start": offset}):
            raise ValueError(f"{node} does not start at offset {offset}, where the previous parameter ends")
        offset += node.size
    used_nodes = {
        node
        for node in sort_topologically([network.output, network.training_output or network.output])
        if node.op is PARAMETER
    }
    if network.theta.shape != (offset,) or not used_nodes.issubset(nodes):
        raise ValueError(f"a network reads parameters outside its theta of size {network.theta.size}")


STATES = [
    _declare_feature("AveragePool", convolution.AveragePool, "size"),
    _declare_feature("MaxPool", convolution.MaxPool, "size"),
    _declare_feature("Conv1D", convolution.Conv1D, "stride dilation padding", kernel_size="kernel"),
    _declare_feature("Conv2D", convolution.Conv2D, "stride dilation padding", kernel_size="kernel"),
    _declare_feature("Flatten", convolution.Flatten),
    _declare_feature("GlobalPool", convolution.GlobalPool),
    _declare_feature("GRU", recurrent.GRU, "truncate clip", state_size="state"),
    _declare_feature("LSTM", recurrent.LSTM, "truncate clip", state_size="state"),
    _declare_feature("RNN", recurrent.RNN, "truncate clip", state_size="state"),
    _declare_feature("Recurrent", recurrent.Recurrent, "truncate clip", state_size="state"),
    _declare_feature("Last", recurrent.Last),
    _declare_feature("Graph", graph.Graph, sources="node_sources", outputs="output_names"),
    _declare_feature("Bias", layers.Bias),
    _declare_feature("Dense", layers.Dense),
    _declare_feature("MLP", layers.MLP),
    _declare_feature("Linear", layers.Linear, "width mask outlier_compression"),
    _declare_feature("MonotoneMLP", monotone.MonotoneMLP, "positions signs"),
    _declare_feature("ImportedNetwork", imported.ImportedNetwork, "trace logit_traces label"),
    _declare_feature("Chain", base.Chain),
    _declare_feature("Named", base.Named, "name"),
    _declare_feature("Clip", normalization.Clip, "limit"),
    _declare_feature("Dropout", normalization.Dropout, "rate"),
    _declare_feature("LayerNorm", normalization.LayerNorm),
    _declare_feature("Scale", normalization.Scale, initial_value="start"),
    _declare_feature("Standardize", normalization.Standardize, "robust"),
    _declare_feature("Columns", combinators.Columns, "columns"),
    _declare_feature("Concat", combinators.Concat),
    _declare_feature("Derivative", derivative.Derivative, "column order"),
    _declare_feature("Identity", combinators.Identity),
    _declare_feature("Product", combinators.Product, "allows_margins"),
    _declare_feature("Sum", combinators.Sum),
    _declare_feature("Residual", combinators.Residual, "branch_scale"),
    _declare_feature("Embedding", categories.Embedding, "width"),
    _declare_feature("OneHot", categories.OneHot),
    replace(
        _declare_feature("ODE", ODE, "equations column_names constant_columns fitted_constants start_time"),
        derived=("definition", "code_traces", "is_read_only"),
        before_save=_copy_with_equations,
    ),
    State("feature.ConstantColumns", ConstantColumns, map_keys("keys time_key group_keys")),
    State("graph.Equations", Equations, map_keys("time state values rates setup observed dose_states")),
    _declare_feature("Function", formula.Function, function="fn"),
    _declare_feature("GELU", activations.GELU),
    _declare_feature("ReLU", activations.ReLU),
    _declare_feature("SiLU", activations.SiLU),
    _declare_feature("Sigmoid", activations.Sigmoid),
    _declare_feature("Sine", activations.Sine),
    _declare_feature("Softplus", activations.Softplus),
    _declare_feature("Tanh", activations.Tanh),
    _declare_feature("Fourier", bases.Fourier, "order data_range"),
    _declare_feature("Polynomial", bases.Polynomial, "degree data_range"),
    _declare_feature("Hinge", bases.Hinge, "trainable data_range", knot_count="knot_count"),
    _declare_feature("Spline", bases.Spline, "trainable monotone data_range", knot_count="knot_count"),
    _declare_feature("RBF", bases.RBF, "width trainable explicit_centers data_range", center_count="center_count"),
    _declare_feature(
        "Ramps", bases.Ramps, "explicit_knots data_range", optional=("knot_count",), knot_count="knot_count"
    ),
    _declare_feature("GaussianProcess", gaussian_process.GaussianProcess, "frequency_count"),
    _declare_feature("Trees", trees.Trees, "depth", tree_count="count", learning_rate="rate"),
    _declare_feature("Recorded", recorded.RecordedLayer, function="fn"),
    declare_enum(
        "parameter.Prior",
        Prior,
        ridge=Prior.RIDGE,
        parametric=Prior.PARAMETRIC,
        smooth=Prior.SMOOTH,
        monotone=Prior.MONOTONE,
        nonnegative=Prior.NONNEGATIVE,
        unpenalized=Prior.UNPENALIZED,
    ),
    State("graph.TracedFunction", recorded.Recording, map_keys("label traces", parameter_names="names")),
    State("graph.Trace", Trace, map_keys("nodes inputs column_names"), optional=("column_names",)),
    State("parameter.TensorPrior", TensorPrior, map_keys("factors has_margins")),
    State("parameter.SplinePrior", SplinePrior, map_keys("knots monotone")),
    State("fit.AffineTransform", AffineTransform, map_keys("shift scale")),
    State("parameter.Table", ParameterTable, map_keys("blocks is_anchored")),
    State(
        "parameter.Param",
        Param,
        map_keys("value lower upper fixed has_value by random has_fixed_mean labels", repr="constructor_call"),
        optional=("has_value", "by", "random", "has_fixed_mean", "labels"),
        derived=("is_pooled", "is_frozen"),
        before_save=_copy_with_repr,
    ),
    State(
        "parameter.Block",
        ParameterBlock,
        map_keys("name group node lower upper priors", parameter_values="owner", raw_node="raw"),
        derived=("initial_value", "anchor"),
    ),
    declare_enum(
        "parameter.Group",
        ParameterGroup,
        network=ParameterGroup.NETWORK,
        formula=ParameterGroup.FORMULA,
        readout=ParameterGroup.READOUT,
    ),
    State(
        "fit.Network",
        Network,
        map_keys(
            "features head readout output schema theta boosting_reports output_scaling parameter_table "
            "step_mask training_output gradient_clip input_scaling",
            untraced_reasons="untraced_reason",
        ),
        after_load=_validate_parameters,
    ),
]
