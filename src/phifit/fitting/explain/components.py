"""The additive contribution of each top-level branch to the prediction."""

from collections.abc import Sequence

from phifit.data.schema import Schema
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.program import run_once
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import Branch
from phifit.graph.layout import flatten
from phifit.graph.node import Array, Node, constant
from phifit.graph.products import matmul


def build_branches(features: FeatureFunction, schema: Schema, X: Array) -> tuple[list[Branch], BuildContext]:
    """Return the top-level branches, in raw units and with unique names, and the context that built them on `X`."""
    context = BuildContext(InMemoryDataset({"X": X}), schema)
    tensor = features.build_output(context)
    root_branch = Branch(getattr(features, "name", repr(features)), flatten(tensor.raw), 0)
    branches = tensor.branches if tensor.branches and len(tensor.raw.shape) == 1 else [root_branch]
    names = [branch.name for branch in branches]
    unique_names = (
        f"{name} {names[: i + 1].count(name)}" if names.count(name) > 1 else name for i, name in enumerate(names)
    )
    return [
        Branch(name, branch.raw, branch.start) for name, branch in zip(unique_names, branches, strict=True)
    ], context


def evaluate_branches(features: FeatureFunction, schema: Schema, X: Array) -> list[tuple[Branch, Array]]:
    """Return each top-level branch with its features `(rows, width)` for the encoded X."""
    branches, context = build_branches(features, schema, X)
    return list(zip(branches, _evaluate_graphs([branch.raw for branch in branches], context), strict=True))


def _evaluate_graphs(graphs: Sequence[Node], context: BuildContext) -> Sequence[Array]:
    return run_once(graphs, {"theta": context.table.get_initial_theta()}, context.rows)


def build_contribution(branch: Branch, weights: Array) -> Node:
    """Return the contribution of `branch` to each output. `weights` is the whole readout, `(features, outputs)`."""
    return matmul(branch.raw, constant(weights[branch.start :][: branch.raw.size]))


def compute_branch_contributions(
    features: FeatureFunction, weights: Array, schema: Schema, X: Array, output_labels: Sequence[object]
) -> dict[str, Array]:
    """Return each branch's contribution by name. With several `output_labels`, each has a separate entry."""
    branches, context = build_branches(features, schema, X)
    graphs = [build_contribution(branch, weights) for branch in branches]
    contributions = zip(branches, _evaluate_graphs(graphs, context), strict=True)
    if len(output_labels) == 1:
        return {branch.name: values[:, 0] for branch, values in contributions}
    return {
        f"{branch.name}: {label}": values[:, k]
        for branch, values in contributions
        for k, label in enumerate(output_labels)
    }
