"""`gradient` where no exact derivative exists: trees and untraced code."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf
from tests.support import assert_close


@pytest.mark.parametrize(
    "features",
    [pf.Trees(200, 3), pf.Columns("b", "group", "a") >> pf.Trees(200, 3), pf.Concat(pf.Identity(), pf.Trees(200, 3))],
    ids=["trees", "reordered columns", "trees and linear"],
)
def test_tree_gradient_approximates_true_slope(features, rng):
    frame = pd.DataFrame({"a": rng.uniform(0, 1, 800), "b": rng.normal(1e6, 100, 800)})
    frame["group"] = rng.choice(list("uvwx"), 800)
    y = 2 * frame["a"] - 0.01 * frame["b"] + (frame["group"] == "v") + rng.normal(0, 0.05, 800)
    gradients = pf.Regressor(features).fit(frame, y).gradient(frame)
    assert np.median(gradients[:, :2], axis=0) == pytest.approx([2, -0.01], rel=0.1)
    assert not gradients[:, 2].any()


def test_tree_gradient_applies_chain_rule_to_link(rng):
    x = rng.uniform(0, 2, 2000)
    model = pf.Regressor(pf.Trees(200, 2), loss="poisson").fit(x, rng.poisson(100 * np.exp(x)))
    assert model.gradient([0.5, 1.5])[:, 0] == pytest.approx(100 * np.exp([0.5, 1.5]), rel=0.2)
    assert model.gradient([50.0]).item() == 0


def test_untraced_code_has_a_gradient_over_many_orders_of_magnitude():
    x = np.logspace(-9, 3, 25)
    model = pf.Regressor(pf.Function(lambda x, a: a * np.log(np.asarray(x)), a=1), readout=False).fit(x, 2 * np.log(x))
    assert_close(model.gradient(x)[:, 0] * x, np.full(25, 2.0), 1e-5)
