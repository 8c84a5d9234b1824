"""The prediction's derivative with respect to the input."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

import numpy as np

from phifit.engine.dataset import InMemoryDataset
from phifit.engine.differences import estimate_derivatives
from phifit.engine.numpy_program import NumpyProgram
from phifit.engine.program import run_once
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.explain.tree_slopes import compute_tree_secants
from phifit.graph.derivatives import vjp
from phifit.graph.layout import concatenate_flat, flatten, reshape, sum_over, zeros
from phifit.graph.node import INPUT, Array, Node, as_per_row, constant, input_data
from phifit.graph.traversal import sort_topologically


def build_jacobian_graph(prediction: Node, shape: tuple[int, ...]) -> Node:
    """Return the graph of the Jacobian `(outputs, *shape)` with respect to a row of X, which has that `shape`.

    `prediction` may read X through several input nodes with different scalings.
    """
    input_nodes = [node for node in sort_topologically([prediction]) if node.op is INPUT and node.attrs["name"] == "X"]
    gradients = []
    for cotangent in np.eye(prediction.size):
        adjoints = vjp(prediction, constant(cotangent), input_nodes, summed=False)
        unscaled = (adjoint / node.attrs["scale"] for adjoint, node in zip(adjoints, input_nodes, strict=True))
        gradients.append(reduce(add, unscaled, zeros(shape)))
    return as_per_row(reshape(concatenate_flat(gradients), (prediction.size, *shape)))


def compute_tree_gradient(ensemble: Ensemble, link: Callable[[Node], Node], X: Array) -> Array | float:
    """Return what the secants of all `Trees` add to the exact gradient, which is 0 for a step function."""
    arrays = {"X": X}
    terms: list[Node] = []
    for member in ensemble.members:
        for inputs, values, secants in compute_tree_secants(member.network, X):
            values_name = f"values{len(terms)}"
            secants_name = f"secants{len(terms)}"
            arrays |= {values_name: values, secants_name: member.weight * secants}
            # This term is 0 at X, and its derivative with respect to the trees' inputs is the secants.
            linear_term = input_data(secants_name, secants.shape[1:]) * (inputs - input_data(values_name, inputs.shape))
            terms.append(flatten(sum_over(linear_term, [1])))
    if not terms:
        return 0.0
    (arrays["output"],) = run_once([ensemble.build_output()], {}, InMemoryDataset({"X": X}))
    prediction = link(reduce(add, terms, input_data("output", terms[0].shape)))
    (gradients,) = run_once([build_jacobian_graph(prediction, X.shape[1:])], {}, InMemoryDataset(arrays))
    gradients = gradients.copy()
    gradients[..., [column.position for column in ensemble.schema.columns if not column.is_continuous]] = 0
    return gradients


def compute_numerical_gradient(prediction: Node, X: Array) -> Array:
    """Return finite differences for a graph whose rows are independent. One pass perturbs a whole column."""
    program = NumpyProgram([prediction])
    flat_X = X.reshape(len(X), -1).astype(float)

    def predict_with_column(index: int, column: Array) -> Array:
        perturbed = flat_X.copy()
        perturbed[:, index] = column
        return program({}, InMemoryDataset({"X": perturbed.reshape(X.shape)}))[0]

    (value,) = program({}, InMemoryDataset({"X": X}))
    gradients = [
        estimate_derivatives(partial(predict_with_column, i), column, value) for i, column in enumerate(flat_X.T)
    ]
    return np.stack(gradients, axis=-1).reshape(len(X), -1, *X.shape[1:])
