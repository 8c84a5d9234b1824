"""Every likelihood in the registry."""

import numpy as np
import pytest

from phifit.engine.dataset import InMemoryDataset
from phifit.graph.node import input_data, parameter
from phifit.solvers.likelihoods import LIKELIHOODS
from phifit.solvers.solve import build_problem


@pytest.mark.parametrize("likelihood_type", [link for family in LIKELIHOODS.values() for link in family.links])
def test_gradient_matches_finite_differences(likelihood_type, rng):
    size = 3 if likelihood_type.link_name == "softmax" else 1
    targets = rng.integers(0, 2, (20, 1)) if likelihood_type.is_categorical else rng.integers(1, 5, (20, 1))
    rows = InMemoryDataset({"X": rng.uniform(0.5, 2, (20, size)), "y": targets.astype(float)})
    prediction = parameter("theta", (size,)) * input_data("X", (size,))
    problem = build_problem(prediction, input_data("y", (1,)), rows, likelihood_type())
    theta = rng.uniform(0.5, 1.5, size)
    expected = [
        (problem.compute_loss(theta + step) - problem.compute_loss(theta - step)) / 2e-6 for step in 1e-6 * np.eye(size)
    ]
    assert problem.compute_loss_and_gradient(theta)[1] == pytest.approx(expected, rel=1e-5, abs=1e-6)
