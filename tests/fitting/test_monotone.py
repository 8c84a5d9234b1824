import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.engine.predictor import Predictor
from phifit.features.monotone import _rectify
from phifit.fitting.automatic import search
from phifit.graph.node import input_data

DIRECTIONS = {"up": "increasing", "down": "decreasing"}


def build_table(rng, row_count):
    """Return rows whose target violates both constraints in places."""
    X = pd.DataFrame(rng.uniform(-1, 1, (row_count, 3)), columns=["up", "down", "free"])
    X["kind"] = rng.choice(["u", "v"], row_count)
    y = X["up"] * (0.5 + X["free"]) - X["down"] + 0.5 * np.sin(6 * X["down"]) + np.cos(3 * X["free"])
    X.loc[::9, "up"] = np.nan
    return X, y.to_numpy() + rng.normal(0, 0.1, row_count)


def assert_monotone(predict, X):
    grid = np.concatenate([[-1e3], np.linspace(-1.5, 1.5, 40), [1e3]])
    for name, sign in (("up", 1), ("down", -1)):
        predictions = np.array([predict(X[:30].assign(**{name: value})) for value in grid])
        assert (sign * np.diff(predictions, axis=0)).min() > -1e-5
        assert (sign * (predictions[-2] - predictions[1])).mean() > 0.1


@pytest.mark.parametrize("name", ["linear", "smooth", "distilled", "trees", "detailed", "calm"])
def test_each_family_is_monotone(name, rng, monkeypatch, tmp_path):
    constrain_families = search.constrain_families
    monkeypatch.setattr(
        search,
        "constrain_families",
        lambda *arguments, **options: [
            family for family in constrain_families(*arguments, **options) if family.name == name
        ],
    )
    X, y = build_table(rng, 320)
    model = pf.Regressor(monotone=DIRECTIONS, ensemble=1, max_iter=15).fit(X[20:], y[20:], X_val=X[:20], y_val=y[:20])
    assert_monotone(model.predict, X)
    np.testing.assert_allclose(model.components(X).sum(axis=1) + model.intercept_, model.predict(X), atol=1e-4)


def test_automatic_classifier_is_monotone_after_loading(rng, tmp_path):
    X, y = build_table(rng, 90)
    pf.save(pf.Classifier(monotone=DIRECTIONS, ensemble=2).fit(X, y > 0), tmp_path / "model.phifit")
    model = pf.load(tmp_path / "model.phifit")
    assert model.monotone == DIRECTIONS
    assert_monotone(lambda rows: model.predict_proba(rows)[:, 1], X)


@pytest.mark.parametrize("parameters", [{"features": "additive"}, {"ensemble": 2, "max_iter": 10}])
def test_several_targets_are_monotone(parameters, rng):
    X, y = build_table(rng, 40)
    model = pf.Regressor(monotone=DIRECTIONS, **parameters).fit(X, np.column_stack([y, y + X["free"]]))
    assert_monotone(model.predict, X)


def test_additive_constraint_costs_nothing_if_it_is_true(rng):
    X = np.column_stack([rng.uniform(0, 1, 2400), rng.integers(0, 2, 2400), rng.uniform(0, 1, 2400)])
    signal = np.tanh(8 * X[:, 0] - 4) - X[:, 1] + np.sin(6 * X[:, 2])
    y = signal + rng.normal(0, 0.3, 2400)
    errors = [
        np.std(pf.Regressor("additive", monotone=monotone).fit(X[:400], y[:400]).predict(X[400:]) - signal[400:])
        for monotone in (None, {0: "increasing", 1: "decreasing"})
    ]
    assert errors[1] < 1.05 * errors[0]


def test_true_constraint_costs_little_on_few_smooth_rows(rng):
    X = rng.random((1030, 2))
    y = np.exp(X[:, 0] * np.sin(3 * X[:, 1])) + rng.normal(0, 0.03, 1030)
    free, constrained = (pf.Regressor(monotone=monotone).fit(X[:30], y[:30]) for monotone in (None, {0: "increasing"}))
    assert np.std(constrained.predict(X[30:]) - y[30:]) < 1.05 * np.std(free.predict(X[30:]) - y[30:])


def test_product_of_constrained_columns_is_recovered(rng):
    X = rng.random((1060, 3))
    y = np.sin(np.pi / 2 * X[:, 0] * X[:, 1]) + 2 * (X[:, 2] - 0.5) ** 2
    model = pf.Regressor(monotone={0: "increasing", 1: "increasing"}, ensemble=1).fit(X[:60], y[:60])
    assert np.std(model.predict(X[60:]) - y[60:]) < 0.08 * y.std()


def test_wide_table_keeps_column_selection(rng):
    X = rng.normal(size=(19, 40))
    model = pf.Regressor(monotone={1: "increasing"}).fit(X, 2 * X[:, 0] + rng.normal(0, 0.01, 19))
    np.testing.assert_allclose(model.predict(np.eye(40)[:2]), [2, 0], atol=0.05)


def test_binary_column_against_its_constraint_has_no_effect(rng):
    X = rng.integers(0, 2, (100, 2))
    model = pf.Regressor("additive", monotone={0: "decreasing"}).fit(X, X.sum(axis=1) + rng.normal(0, 0.1, 100))
    assert np.ptp(model.predict([[0, 1], [1, 1]])) < 1e-12


def test_constrained_date_has_no_season(rng):
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200)})
    y = np.arange(200) / 50 + np.sin(np.arange(200) * 2 * np.pi / 7)
    assert np.diff(pf.Regressor("additive", monotone={"day": "increasing"}).fit(X, y).predict(X)).min() > -1e-9


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"monotone": [1, 0, 0, 0]}, "must be a dict"),
        ({"monotone": {"upp": "increasing"}}, "names the column 'upp'"),
        ({"monotone": {"up": "up"}}, "'increasing' or 'decreasing', got 'up'"),
        ({"monotone": {"kind": "increasing"}}, "'kind' is a category"),
        ({"monotone": {"up": "increasing", 0: "decreasing"}}, "opposite directions"),
        ({"monotone": DIRECTIONS, "features": pf.MLP([2])}, "automatic and additive models"),
    ],
)
def test_invalid_constraints_are_refused(parameters, message, rng):
    with pytest.raises(ValueError, match=message):
        pf.Regressor(**parameters).fit(*build_table(rng, 30))


def test_three_classes_are_refused(rng):
    with pytest.raises(ValueError, match="needs two classes"):
        pf.Classifier(monotone=DIRECTIONS).fit(build_table(rng, 30)[0], np.arange(30) % 3)


def test_integer_that_is_a_position_and_another_name_is_refused(rng):
    X = pd.DataFrame(rng.normal(size=(30, 3)), columns=[1, 2, 3])
    with pytest.raises(ValueError, match=r"ambiguous.*'2' or '1'"):
        pf.Regressor("additive", monotone={1: "increasing"}).fit(X, X[1])


def test_saturated_rectifier_is_monotone_in_float32():
    x = np.concatenate([-np.geomspace(1e9, 1, 200), [0, 2]])
    actual = Predictor(_rectify(input_data("X", (2,))), "float32", "numpy")(np.column_stack([x, -x]))
    expected = (np.exp(np.arcsinh(x)) - 1) / 2
    np.testing.assert_allclose(actual, np.column_stack([expected, -expected]), atol=3e-3)
    assert (np.diff(actual, axis=0) * [1, -1]).min() >= 0
