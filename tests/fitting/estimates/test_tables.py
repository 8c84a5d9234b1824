"""`get_coefficient_table` and `get_term_table`."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import phifit as pf


def simulate_table(rng, row_count=60):
    X = pd.DataFrame({"x": rng.normal(1e4, 30, row_count), "label": np.resize(list("abc"), row_count)})
    return X, rng.normal(0.01 * X["x"] + (X["label"] == "c"))


def fit_least_squares(design, y):
    """Return the estimates, their standard errors and the residual sum of squares."""
    inverse = np.linalg.pinv(design)
    squares = np.sum((y - design @ inverse @ y) ** 2)
    return inverse @ y, np.sqrt(squares / (len(y) - design.shape[1]) * np.sum(inverse**2, axis=1)), squares


def test_unpenalized_tables_match_least_squares(rng):
    X, y = simulate_table(rng)
    design = np.column_stack([np.ones(60), X["x"], X["label"] == "b", X["label"] == "c"])
    estimates, stderrs, squares = fit_least_squares(design, y)
    model = pf.Regressor(pf.Identity(), l2=0).fit(X, y)
    table = model.get_coefficient_table()
    assert table["term"].tolist() == ["intercept", "x", "label", "label"]
    assert table["level"].tolist() == [None, None, "b", "c"]
    p_values = 2 * stats.t.sf(np.abs(estimates / stderrs), 56)
    assert (
        pytest.approx(np.array([estimates, stderrs, p_values]), rel=1e-3)
        == table[["estimate", "stderr", "p_value"]].to_numpy().T
    )
    f_statistic = (fit_least_squares(design[:, :2], y)[2] - squares) / 2 / (squares / 56)
    terms = model.get_term_table().set_index("term")
    assert terms.loc["label"].tolist() == pytest.approx([2, stats.f.sf(f_statistic, 2, 56)], rel=1e-3)


def test_penalty_does_not_change_a_p_value_with_known_noise(rng):
    X, y = simulate_table(rng)
    tables = [
        pf.Regressor(pf.Identity(), l2=l2).fit(X, y, sigma=1.0).get_coefficient_table().set_index("term")
        for l2 in (0, 300)
    ]
    assert abs(tables[1]["estimate"]["x"]) < 0.8 * abs(tables[0]["estimate"]["x"])
    assert tables[1]["p_value"]["x"] == pytest.approx(tables[0]["p_value"]["x"], rel=1e-4)
    assert tables[1]["level"]["label"].tolist() == list("abc")
    assert tables[1]["estimate"]["label"].sum() == pytest.approx(0, abs=1e-8)


def test_smooth_p_values_are_uniform_under_the_null_hypothesis(rng):
    x = rng.random(100)
    models = (pf.Regressor(pf.Spline(8)).fit(x, rng.normal(size=100)) for _ in range(100))
    assert stats.kstest([model.get_term_table()["p_value"][0] for model in models], "uniform").pvalue > 0.01


def test_term_table_finds_an_effect_and_survives_saving(rng, tmp_path):
    X = pd.DataFrame(rng.random((300, 2)), columns=["x", "noise"])
    model = pf.Regressor("additive", loss="poisson").fit(X, rng.poisson(np.exp(1 + np.sin(9 * X["x"]))))
    table = model.get_term_table()
    assert 5 < table["edf"][0] < 14
    assert table["p_value"][0] < 1e-20
    assert table["p_value"][1] > 0.01
    pf.save(model, tmp_path / "model.phifit")
    pd.testing.assert_frame_equal(pf.load(tmp_path / "model.phifit").get_term_table(), table)


def test_large_classifier_has_a_term_table(rng):
    X = rng.random((500, 6))
    p_values = pf.Classifier("additive").fit(X, rng.logistic(4 * X[:, 0] - 2) > 0).get_term_table()["p_value"]
    assert p_values[0] < 1e-8
    assert p_values[1:].min() > 1e-3


def test_groups_set_the_degrees_of_freedom(rng):
    groups = np.repeat(np.arange(6), 20)
    x = rng.normal(size=6)[groups]
    model = pf.Regressor(pf.Identity(), l2=0).fit(x, rng.normal(x + rng.normal(size=6)[groups]), groups=groups)
    slope = model.get_coefficient_table().iloc[1]
    assert slope["p_value"] == pytest.approx(2 * stats.t.sf(abs(slope["estimate"] / slope["stderr"]), 5))
    assert model.get_term_table()["p_value"][0] == pytest.approx(slope["p_value"])


def test_collinear_coefficients_have_no_p_value(rng):
    x, z = rng.normal(size=(2, 50))
    table = pf.Regressor(pf.Identity(), l2=0).fit(np.c_[x, 2 * x, z], rng.normal(x + z)).get_coefficient_table()
    assert np.isinf(table["stderr"]).tolist() == [False, True, True, False]
    assert table["p_value"].isna().tolist() == [False, True, True, False]


def test_formula_has_coefficients_but_no_terms(rng):
    x = np.linspace(0, 3, 30)
    formula = pf.Function(lambda x, a, rate: a * np.exp(-rate * x), a=1, rate=1)
    model = pf.Regressor(formula, readout=False).fit(x, rng.normal(2 * np.exp(-x), 0.5))
    row = model.get_coefficient_table().iloc[1]
    expected = 2 * stats.t.sf(model.params_["rate"] / model.stderr_["rate"], 28)
    assert (row["term"], row["p_value"]) == ("rate", pytest.approx(expected, rel=1e-4))
    with pytest.raises(ValueError, match="linear in their parameters"):
        model.get_term_table()


@pytest.mark.parametrize(
    ("features", "target_count", "message"),
    [(pf.MLP([2]), 1, "network"), (pf.Trees(5), 1, "trees"), (pf.Identity(), 2, "one output")],
)
def test_invalid_requests_are_refused(features, target_count, message, rng):
    X = rng.normal(size=(40, 2))
    model = pf.Regressor(features).fit(X, rng.normal(X[:, :target_count], 0.3))
    for get_table in (model.get_coefficient_table, model.get_term_table):
        with pytest.raises(ValueError, match=message):
            get_table()


def test_category_that_the_penalty_removed_keeps_its_standard_errors(rng):
    counts = np.array([4000, 4000, 4])
    X = pd.DataFrame({"label": np.repeat(list("abc"), counts)})
    y = rng.normal(size=len(X))
    table = pf.Regressor(pf.Identity(), l2=1e12).fit(X, y).get_coefficient_table()  # near the limit of "auto"
    means = pd.Series(y).groupby(X["label"]).mean().to_numpy()
    variances = y.var() * (np.eye(3) - 1 / 3) ** 2 @ (1 / counts)
    assert table["stderr"][1:].to_numpy() == pytest.approx(np.sqrt(variances + (means - means.mean()) ** 2), rel=0.01)


def assert_matches_least_squares(model, design, y):
    """Compare the coefficient table and the summary with least squares on `design`, whose first column is ones."""
    estimates, stderrs, _ = fit_least_squares(np.column_stack(design).astype(float), y)
    table = model.get_coefficient_table()
    assert table["estimate"].to_numpy() == pytest.approx(estimates, rel=1e-3, abs=1e-4)
    assert table["stderr"].to_numpy() == pytest.approx(stderrs, rel=1e-3)
    printed = np.array(re.findall(r"(\S+)  ± (\S+)", model.summary()), float)
    assert np.roll(printed, 1, axis=0) == pytest.approx(np.c_[estimates, stderrs], rel=1e-2, abs=1e-4)
    return list(zip(table["term"], table["level"], strict=True))[1:]


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("features", [pf.Identity(), pf.OneHot()], ids=repr)
def test_reference_is_the_first_declared_level(features, library, rng, tmp_path):
    declared = ["unused", "low", "medium", "high"]
    labels = np.resize(["high", "medium", "low"], 30)
    X = pd.DataFrame({"dose": pd.Categorical(labels, declared)})
    if library == "polars":
        X = pl.DataFrame({"dose": pl.Series(labels, dtype=pl.Enum(declared))})
    y = rng.normal(1.0 * (labels == "high"))
    pf.save(pf.Regressor(features, l2=0).fit(X, y), tmp_path / "model.phifit")
    design = [np.ones(30), labels == "medium", labels == "high"]
    terms = assert_matches_least_squares(pf.load(tmp_path / "model.phifit"), design, y)
    assert terms == [("dose", "medium"), ("dose", "high")]


@pytest.mark.parametrize(
    ("labels", "expected"), [(pd.Categorical([10, 2, 30] * 5), ["10", "30"]), (["a", None, "b"] * 5, ["b", ""])]
)
def test_reference_is_the_smallest_integer_and_not_a_missing_label(labels, expected, rng):
    model = pf.Regressor(pf.Identity(), l2=0).fit(pd.DataFrame({"label": labels}), rng.normal(size=15))
    assert model.get_coefficient_table()["level"][1:].tolist() == expected


def test_interactions_have_treatment_contrasts(rng):
    X, y = simulate_table(rng)
    X = X.assign(site=np.repeat(["east", "west"], 30))
    x, label, site = map(pf.Columns, X)
    ones, b, c, west = np.ones(60), X["label"] == "b", X["label"] == "c", X["site"] == "west"
    model = pf.Regressor(pf.Concat(x, label, site, pf.Product(x, site), pf.Product(label, site)), l2=0).fit(X, y)
    terms = assert_matches_least_squares(model, [ones, X["x"], b, c, west, X["x"] * west, b & west, c & west], y)
    assert terms[-3:] == [("x:site", "west"), ("label:site", "b:west"), ("label:site", "c:west")]

    nested = pf.Regressor(pf.Concat(site, pf.Product(site, label)), l2=0).fit(X, y)
    assert_matches_least_squares(nested, [ones, west, b & ~west, b & west, c & ~west, c & west], y)
    cell_means = pf.Regressor(pf.Product(site, label), l2=0).fit(X, y)
    assert_matches_least_squares(cell_means, [ones, west & ~b & ~c, b & ~west, b & west, c & ~west, c & west], y)


def test_clipped_categories_are_named_and_identifiable(rng):
    X, y = simulate_table(rng)
    clipping = pf.Standardize(robust=True) >> pf.Clip(5.0)
    design = [np.ones(60), clipping.build(X[["x"]])(X[["x"]]).ravel(), X["label"] == "b", X["label"] == "c"]
    model = pf.Regressor(pf.Standardize(robust=True) >> pf.Clip(5.0), l2=0).fit(X, y)
    terms = assert_matches_least_squares(model, design, y)
    assert terms == [("Standardize(robust=True) >> Clip(5.0)[x]", None), ("label", "b"), ("label", "c")]


def test_empty_cell_adds_no_degree_of_freedom_to_an_interaction():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.choice(list("abc"), 120), "b": rng.choice(list("uvw"), 120)})
    X = X[(X["a"] != "c") | (X["b"] != "w")]
    y = rng.normal(1.0 * ((X["a"] == "b") & (X["b"] == "v")))
    columns = pf.Columns("a"), pf.Columns("b")
    crossed = pf.Regressor(pf.Concat(*columns, pf.Product(*columns)), l2=0).fit(X, y)
    expected = pf.compare_models(pf.Regressor(pf.Concat(*columns), l2=0).fit(X, y), crossed)["p_value"][1]
    assert crossed.get_term_table().iloc[2, 1:].tolist() == pytest.approx([3, expected], rel=1e-3)


@pytest.mark.parametrize("loss", ["squared", "gamma"])
@pytest.mark.parametrize("groups", [None, np.arange(60) // 3], ids=["rows", "groups"])
def test_constant_column_has_an_infinite_error(loss, groups):
    X, y = simulate_table(np.random.default_rng(0))
    estimator = pf.Regressor(pf.Identity(), l2=0, loss=loss)
    expected = estimator.fit(X[["x"]], y, groups=groups).get_coefficient_table()["stderr"][1]
    model = estimator.fit(X[["x"]].assign(constant=5.0), y, groups=groups)
    assert model.get_coefficient_table()["stderr"].tolist() == pytest.approx([np.inf, expected, np.inf], rel=1e-4)
    assert model.get_term_table().iloc[1, 1:].tolist() == pytest.approx([0, np.nan], nan_ok=True)
