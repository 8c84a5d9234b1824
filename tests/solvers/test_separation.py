import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import phifit as pf

parametrize_solver = pytest.mark.parametrize("solver", ["lm", "lbfgs"])


@parametrize_solver
@pytest.mark.parametrize("kind", ["complete", "rare category", "one of three classes"])
def test_separated_classes_warn(kind, solver, rng):
    X = rng.normal(size=(300, 2))
    overlapping_labels = X[:, 1] > rng.logistic(size=300)
    is_rare = np.arange(300) < 3
    X, y = {
        "complete": (X, X[:, 0] > 0),
        "rare category": (np.c_[X, is_rare], overlapping_labels | is_rare),
        "one of three classes": (X, np.where(X[:, 0] > 1, 2, overlapping_labels)),
    }[kind]
    with pytest.warns(ConvergenceWarning, match="separate the classes"):
        pf.Classifier(pf.Identity(), l2=0, solver=solver).fit(X, y)


@parametrize_solver
@pytest.mark.parametrize("slope", [1, 20])
def test_overlapping_classes_converge_despite_collinear_columns(slope, solver, rng):
    X = rng.normal(size=(500, 2))
    model = pf.Classifier(pf.Identity(), l2=0, solver=solver).fit(np.c_[X, X], slope * X[:, 0] > rng.logistic(size=500))
    assert model.report_.reason == "converged"
