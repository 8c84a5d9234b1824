import tracemalloc

import numpy as np
import pytest

import phifit as pf


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("features", "row_count", "solver"),
    [
        (pf.Spline(5), 100, "linear"),
        (pf.MLP([5]), 100, "lm"),
        (pf.MLP([128, 128]), 20_000, "adam"),
        (pf.MLP([600, 600]), 200, "adam"),
    ],
    ids=str,
)
def test_auto_selects_solver_by_size_and_reports_rationale(features, row_count, solver, rng):
    X = rng.normal(size=(row_count, 4))
    report = pf.Regressor(features, max_iter=1).fit(X, X[:, 0]).report_
    assert report.solver == solver
    assert f"{row_count:,} rows" in report.choice
    assert report.choice in repr(report)


def test_incompatible_solver_raises_value_error():
    x = np.arange(20_000.0)
    with pytest.raises(ValueError, match="squared loss; use 'lm'"):
        pf.Classifier(pf.Identity(), solver="linear").fit(x, x > 9)
    with pytest.raises(ValueError, match="needs all rows at once"):
        pf.Regressor(pf.MLP([2]), solver="lm").partial_fit(x, x)
    with pytest.raises(ValueError, match="GB; use 'lbfgs' or 'adam'"):
        pf.Regressor(pf.MLP([200, 200]), solver="lm").fit(x, x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_five_million_parameters_train_in_linear_memory_and_lm_rejects_them(rng):
    X = rng.normal(size=(96, 100))
    network = pf.MLP([2190, 2190], "relu")
    tracemalloc.start()
    try:
        model = pf.Regressor(network, max_iter=1).fit(X, X[:, 0])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (model.report_.solver, model.features_.n_theta // 10**6) == ("adam", 5)
    assert peak_bytes < 160 * model.features_.n_theta
    with pytest.raises(ValueError, match=r"would need about 15\.4 GB"):
        pf.Regressor(network, solver="lm").fit(X, X[:, 0])
