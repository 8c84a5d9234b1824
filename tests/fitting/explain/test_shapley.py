import pickle
from itertools import combinations
from math import factorial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import logit, softmax

import phifit as pf
from phifit.fitting.explain import shapley, tree_shapley


def build_table(rng, row_count=400):
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    X["b"] += X["a"]
    X["kind"] = rng.choice(["u", "v", "w"], row_count)
    y = X["a"] * X["b"] + np.sin(2 * X["c"]) * (X["kind"] == "v") + X["a"] * X["c"] * (X["b"] > 0)
    X.loc[::7, "c"] = np.nan
    return X, y.to_numpy()


def enumerate_shapley_values(model, X):
    """Return `(rows, columns, outputs)` by the definition, for a model with the identity link."""
    fitted = model.model_
    background = fitted.explainer.background
    columns = fitted.schema.columns
    count = len(columns)

    def compute_worth(row, coalition):
        mixed = background.rows.copy()
        for column in coalition:
            positions = [position for position in (column.position, column.indicator_position) if position is not None]
            mixed[:, positions] = row[positions]
        return np.average(fitted.predict_encoded(mixed), axis=0, weights=background.weights)

    def compute_value(row, column):
        others = [other for other in columns if other is not column]
        return sum(
            factorial(size) * factorial(count - size - 1) / factorial(count)
            * (compute_worth(row, (*coalition, column)) - compute_worth(row, coalition))
            for size in range(count)
            for coalition in combinations(others, size)
        )  # fmt: skip

    return np.array([[compute_value(row, column) for column in columns] for row in fitted.encode(X)])


@pytest.mark.parametrize(
    "features",
    [
        pf.Trees(20, depth=8),
        pf.Trees(1, depth=1),
        pf.Concat(pf.Columns("kind", "c"), pf.Columns("a", "b") >> pf.Fourier(3.0, 2)) >> pf.Trees(20, depth=3),
        "additive",
        pf.Identity(),
    ],
    ids=str,
)
def test_trees_and_additive_models_are_exact_without_a_budget(features, rng, monkeypatch):
    monkeypatch.setattr(shapley, "_ROW_BUDGET", 0)
    X, y = build_table(rng)
    model = pf.Regressor(features, early_stopping=False).fit(X, 1e3 * y + 5)
    values = model.compute_shap_values(X[:4])
    assert list(values) == ["a", "b", "c", "kind", "baseline"]
    np.testing.assert_allclose(values[list(X)], enumerate_shapley_values(model, X[:4])[..., 0], atol=1e-7)
    np.testing.assert_allclose(values.sum(axis=1), model.predict(X[:4]), atol=1e-7)


def test_uncached_tables_of_several_targets_are_exact(rng, monkeypatch):
    monkeypatch.setattr(tree_shapley, "_MAX_CACHED_VALUE_COUNT", 0)
    X, y = build_table(rng)
    model = pf.Regressor(pf.Trees(20, depth=4), ensemble=2).fit(X, np.column_stack([y, 100 * X["a"] - y]))
    values = model.compute_shap_values(X[:2])
    for target, expected in enumerate(np.moveaxis(enumerate_shapley_values(model, X[:2]), -1, 0)):
        np.testing.assert_allclose(values[[f"{name}: {target}" for name in X]], expected, atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("features", [pf.MLP([6]), pf.Dense(3) >> pf.Trees(10, depth=3)], ids=str)
def test_cheap_models_are_enumerated(features, rng):
    X, y = build_table(rng, 150)
    model = pf.Regressor(features, max_iter=20).fit(X, y)
    expected = enumerate_shapley_values(model, X[:3])[..., 0]
    np.testing.assert_allclose(model.compute_shap_values(X[:3])[list(X)], expected, atol=1e-9)


def test_sampled_values_are_close_and_independent_of_other_rows(rng, monkeypatch):
    monkeypatch.setattr(shapley, "_ROW_BUDGET", 1.6e6)
    X, y = build_table(rng)
    model = pf.Regressor(pf.MLP([6]), max_iter=20).fit(X, y)
    values = model.compute_shap_values(X[:20])
    expected = enumerate_shapley_values(model, X[:20])[..., 0]
    assert 1e-6 < np.linalg.norm(values[list(X)] - expected) / np.linalg.norm(expected) < 0.15
    np.testing.assert_allclose(values.sum(axis=1), model.predict(X[:20]), atol=1e-9)
    np.testing.assert_allclose(model.compute_shap_values(X[7:8]), values[7:8], atol=1e-9)


def test_linear_values_are_weights_times_deviations(rng):
    X = rng.lognormal(size=(300, 12))
    counts = rng.integers(1, 4, 300)
    model = pf.Regressor(pf.Identity()).fit(X, X @ np.arange(12) + rng.normal(size=300), frequency_weight=counts)
    expected = model.coef_ * (X - np.average(X, axis=0, weights=counts))
    np.testing.assert_allclose(model.compute_shap_values(X).to_numpy()[:, :-1], expected, atol=1e-6)


def test_values_sum_to_the_prediction_before_the_link(rng):
    X, y = build_table(rng, 200)
    counts = pf.Regressor("additive", loss="poisson").fit(X, rng.poisson(np.exp(X["a"])))
    np.testing.assert_allclose(counts.compute_shap_values(X).sum(axis=1), np.log(counts.predict(X)), atol=1e-9)
    binary = pf.Classifier(pf.Trees(10, 3)).fit(X, y > 0)
    np.testing.assert_allclose(binary.compute_shap_values(X).sum(axis=1), logit(binary.predict_proba(X)[:, 1]))
    classes = pf.Classifier(pf.Trees(10, 3)).fit(X, np.array(["p", "q", "r"])[np.digitize(y, [0, 1])])
    values = classes.compute_shap_values(X)
    logits = np.column_stack([values.filter(like=f": {label}").sum(axis=1) for label in "pqr"])
    np.testing.assert_allclose(softmax(logits, axis=1), classes.predict_proba(X))


@pytest.mark.parametrize("features", [pf.Identity(), pf.Trees(10, 3)], ids=str)
def test_rare_labels_flags_and_missing_values_keep_their_frequencies(features, rng):
    index = np.arange(1000)
    X = pd.DataFrame({"kind": np.where(index < 3, "rare", "usual"), "flag": index % 300 == 150})
    X["size"] = np.where(index % 400 == 7, np.nan, rng.uniform(size=1000))
    effects = np.column_stack([100 * (X["kind"] == "rare"), 200 * X["flag"], 300 * X["size"].isna()])
    model = pf.Regressor(features, early_stopping=False).fit(X, effects.sum(axis=1) + rng.normal(0, 0.01, 1000))
    values = model.compute_shap_values(X)
    magnitudes = values[list(X)].abs().mean()
    assert magnitudes.min() > 0.01
    np.testing.assert_allclose(model.feature_importances_, magnitudes / magnitudes.sum(), atol=0.01)
    assert values["baseline"][0] == pytest.approx(model.predict(X).mean(), rel=0.01)


def test_labels_add_a_bounded_number_of_background_rows(rng):
    X = pd.DataFrame({"shop": rng.integers(0, 200, 2000), "kind": rng.integers(0, 5, 2000)}).astype("category")
    background = pf.Regressor(pf.Identity()).fit(X, rng.normal(size=2000)).model_.explainer.background
    assert len(background.rows) <= 128 + 4
    frequencies = np.bincount(background.rows[:, 1].astype(int), background.weights) / 128
    np.testing.assert_allclose(frequencies, np.bincount(X["kind"]) / 2000, atol=1e-9)


def test_background_has_the_correlations_but_none_of_the_rows(rng):
    X = rng.multivariate_normal([0, 5, 0], [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]], 900)
    background = pf.Regressor(pf.Identity()).fit(X, X[:, 0] + rng.normal(size=900)).model_.explainer.background.rows
    np.testing.assert_allclose(np.cov(background.T), np.cov(X.T), atol=0.06)
    assert not np.isin(background, X).any()


@pytest.mark.parametrize(("frequency", "row_count"), [("D", 896), ("B", 640)])
def test_background_dates_do_not_alias_a_season(frequency, row_count, rng):
    dates = pd.date_range("2020-01-01", periods=row_count, freq=frequency)
    X = pd.DataFrame({"date": dates, "x": rng.choice([-1.0, 1.0], row_count)})
    effects = 4.0 * (dates.day_of_week == 4)
    model = pf.Regressor("additive").fit(X, effects + X["x"] + rng.normal(0, 0.1, row_count))
    magnitude = np.abs(effects - effects.mean()).mean()
    assert model.feature_importances_[0] == pytest.approx(magnitude / (magnitude + 1), abs=0.04)
    assert model.compute_shap_values(X[:1])["baseline"][0] == pytest.approx(model.predict(X).mean(), abs=0.15)


def test_background_of_an_index_has_every_phase_of_a_cycle():
    index = np.arange(896.0)
    background = pf.Regressor(pf.Identity()).fit(index, np.sin(index)).model_.explainer.background.rows
    np.testing.assert_allclose(np.bincount(background[:, 0].astype(int) % 7, minlength=7), 128 / 7, atol=2)


def test_background_omits_isolated_dates(rng):
    days = np.append(np.arange(60), 100 + np.arange(30) ** 2 * 3)
    X = pd.DataFrame({"date": pd.to_datetime(days, unit="D")})
    background = pf.Regressor(pf.Identity()).fit(X, rng.normal(size=90)).model_.explainer.background.rows
    assert not np.isin(background, days[60:]).any()


def test_saved_and_pickled_models_give_the_same_values(rng, tmp_path):
    X, y = build_table(rng, 120)
    model = pf.Regressor(pf.Trees(10, 3)).fit(X, y)
    pf.save(model, tmp_path / "model.phifit")
    for restored in (pf.load(tmp_path / "model.phifit"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(restored.compute_shap_values(X), model.compute_shap_values(X))
        np.testing.assert_array_equal(restored.feature_importances_, model.feature_importances_)


def test_a_small_batch_keeps_the_background_of_a_loaded_model(rng):
    X = rng.normal(size=(300, 2))
    model = pickle.loads(pickle.dumps(pf.Regressor(pf.Identity()).partial_fit(X, X[:, 0])))
    model.partial_fit(X[:3] + 10, X[:3, 0] + 10)
    assert model.compute_shap_values(X[:1])["baseline"][0] == pytest.approx(X[:, 0].mean(), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*identifier")
def test_frames_keep_their_library_and_excluded_columns_get_zero(rng):
    X = pl.DataFrame({"baseline": rng.normal(size=60), "name": [f"person {index}" for index in range(60)]})
    model = pf.Regressor("additive").fit(X, 2 * X["baseline"])
    values = model.compute_shap_values(X)
    assert isinstance(values, pl.DataFrame)
    assert values.columns == ["baseline (input)", "name", "baseline"]
    assert model.feature_importances_.tolist() == [1, 0]


def test_each_element_of_a_sequence_is_an_input(rng):
    X = rng.normal(size=(100, 3, 2))
    model = pf.Regressor(pf.Identity(), l2=0).fit(X, X[:, 2, 0])
    np.testing.assert_allclose(model.compute_shap_values(X)["x[2, 0]"], X[:, 2, 0] - X[:, 2, 0].mean(), atol=1e-8)
    np.testing.assert_allclose(model.feature_importances_, [[0, 0], [0, 0], [1, 0]], atol=1e-8)


def test_ragged_sequences_are_refused(rng):
    X = [rng.normal(size=(length, 1)) for length in rng.integers(2, 5, 20)]
    model = pf.Regressor(pf.Last()).fit(X, [sequence[-1, 0] for sequence in X])
    assert not hasattr(model, "feature_importances_")
    with pytest.raises(ValueError, match="unequal length"):
        model.compute_shap_values(X)
