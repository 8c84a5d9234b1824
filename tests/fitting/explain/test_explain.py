import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def X(rng):
    return rng.normal([50, 0], [5, 0.01], (80, 2))


def compute_untraced_wave(x, a):
    return np.sin(a * np.asarray(x)[:, :1]) + x[:, 1:]


@pytest.mark.parametrize(
    "features",
    [
        pf.Concat(pf.Spline(5), pf.Standardize() >> pf.MLP([3]), pf.Fourier(9.0)),
        pf.Function(compute_untraced_wave, a=0.1),
    ],
    ids=["traced", "untraced"],
)
@pytest.mark.parametrize("outputs", ["one", "two", "binary", "classes"])
def test_gradient_matches_finite_differences(features, outputs, X, executor):
    y = {"one": X[:, 0] ** 2, "two": X**2, "binary": X[:, 0] > 50, "classes": np.digitize(X[:, 0], [48, 52])}[outputs]
    model = (pf.Regressor if y.dtype == float else pf.Classifier)(features, max_iter=2).fit(X, y)
    predict = getattr(model, "predict_proba", model.predict)
    expected = np.stack([(predict(X + h) - predict(X - h)) / (2 * h.sum()) for h in np.diag([1e-4, 1e-7])], axis=-1)
    assert_close(model.gradient(X), expected[:, 1] if outputs == "binary" else expected, 1e-5)


def test_components_are_named_and_sum_to_the_prediction(X):
    frame = pl.DataFrame({"t": X[:, 0], "u": X[:, 1]})
    y = np.sin(X[:, 0]) + 0.1 * X[:, 0]
    features = pf.Columns("t") >> pf.Concat(pf.Polynomial(1).named("trend"), pf.Fourier(2 * np.pi))
    model = pf.Regressor(features, l2=0).fit(frame, y)
    components = model.components(frame)
    assert components.columns == ["trend", f"Fourier({2 * np.pi})"]
    assert_close(components.to_numpy(), np.c_[0.1 * X[:, 0], np.sin(X[:, 0])], 1e-8)


def test_sum_of_formulas_has_one_component_per_term(X):
    line = pf.Function(lambda x, a: a * x, a=1)
    square = pf.Function(lambda x, b: b * x**2, b=1)
    model = pf.Regressor(pf.Sum(line.named("a"), square.named("b")), readout=False).fit(
        X[:, 0], 2 * X[:, 0] + X[:, 0] ** 2
    )
    assert_close(model.components([3.0]).to_numpy(), [[6, 9]], 1e-8)


def test_components_of_classes_are_logits(X):
    model = pf.Classifier("additive").fit(X, np.digitize(X[:, 0], [48, 52]))
    components = model.components(X)
    odds = np.exp(components.to_numpy().reshape(-1, 2, 3).sum(axis=1) + model.intercept_)
    assert list(components)[:2] == ["0: 0", "0: 1"]
    assert_close(odds / odds.sum(axis=1, keepdims=True), model.predict_proba(X), 1e-8)


@pytest.mark.parametrize(
    "features",
    [
        pf.Polynomial(3),
        pf.Concat(pf.Fourier(7.0), pf.Hinge([45.0, 52.0])),
        pf.MLP([2]),
        pf.Function(lambda x, a, b: -((x - a) ** 2) / (b + 1 / x) ** -a, a=-0.5, b=2),
    ],
    ids=repr,
)
def test_equation_evaluates_to_prediction(features, X):
    x = X[:, 0]
    model = pf.Regressor(features, max_iter=2).fit(x, np.sin(x / 5))
    (text,) = [line.split("=")[1] for line in model.summary().splitlines() if line.startswith("  y =")]
    assert_close(eval(text.replace("^", "**"), {**vars(np), "max": np.maximum, "x": x}), model.predict(x), 2e-3)


def test_coefficients_have_names_and_standard_errors(X, rng):
    y = 2 * X[:, 0] + rng.normal(size=len(X))
    lines = pf.Regressor(pf.Identity(), l2=0).fit(pd.DataFrame({"age": X[:, 0]}), y).summary().splitlines()
    rows = {line.split()[0]: line.split()[1::2] for line in lines if "±" in line}
    reference = stats.linregress(X[:, 0], y)
    assert rows == {
        "age": [f"{reference.slope:.7g}", f"{reference.stderr:.3g}"],
        "intercept": [f"{reference.intercept:.7g}", f"{reference.intercept_stderr:.3g}"],
    }


def test_summary_marks_active_bounds(rng):
    x = np.linspace(0, 5, 30)
    line = pf.Function(lambda x, p: p[0] + p[1] * x, p=pf.Param([0, 1], -9, [9, 1.5]))
    lines = pf.Regressor(line, readout=False).fit(x, rng.normal(1 + 2 * x, 0.1)).summary().splitlines()
    assert [line.split()[0] for line in lines if "at its upper bound" in line] == ["p[1]"]


def test_summary_reports_stored_rbf_centers(X):
    summary = pf.Regressor(pf.RBF(X[:40]) >> pf.Identity()).fit(X, X[:, 0]).summary()
    assert "stores 40 centres: each may be a training row" in summary
    assert "training row" not in pf.Regressor(pf.Polynomial(1)).fit(X, X[:, 0]).summary()


def test_summary_omits_the_training_residuals_of_trees(rng):
    x = rng.uniform(0, 5, 200)
    y = rng.normal(np.sin(x), 0.2)
    assert "residual standard deviation" in pf.Regressor(pf.Spline(8)).fit(x, y).summary()
    assert "residual standard deviation" not in pf.Regressor(pf.Trees(100)).fit(x, y).summary()
