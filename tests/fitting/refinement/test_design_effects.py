"""Regularization and intervals for rows whose noise is correlated within groups."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import phifit as pf


def compute_mean(X):
    return np.sin(5 * X[:, 0]) + X[:, 1]


def simulate_groups(seed):
    """Return 15 groups of 20 rows. Column 0 varies within a group, and the others do not."""
    rng = np.random.default_rng(seed)
    groups = np.arange(300) // 20
    X = np.column_stack([rng.random(300), rng.random((15, 2))[groups]])
    return X, rng.normal(compute_mean(X) + rng.normal(0, 0.7, 15)[groups], 0.3), groups


@pytest.mark.parametrize("seed", range(3))
def test_term_that_varies_within_groups_is_not_oversmoothed(seed, tmp_path):
    X, y, groups = simulate_groups(seed)
    model = pf.Regressor("additive").fit(X, y, groups=groups)
    grid = np.column_stack([np.linspace(0, 1, 50), np.full((50, 2), 0.5)])
    assert np.std(model.predict(grid) - compute_mean(grid)) < 0.2  # the best line has 0.39
    table = model.get_term_table()
    assert 3 < table["edf"][0] < 8
    pf.save(model, tmp_path / "model.phifit")
    pd.testing.assert_frame_equal(pf.load(tmp_path / "model.phifit").get_term_table(), table)


@pytest.mark.parametrize("seed", [2, 3])
def test_category_that_identifies_the_groups_keeps_its_effects(seed):
    rng = np.random.default_rng(seed)
    groups = np.arange(300) // 25
    effects = rng.normal(0, 2, 12)
    X = pd.DataFrame({"x": rng.random(300), "site": [f"s{group}" for group in groups]})
    mean = 3 * X["x"] + effects[groups]
    model = pf.Regressor("additive").fit(X, rng.normal(mean, 0.5), groups=groups)
    assert np.std(model.predict(X) - mean) < 0.15  # without the sites, it is over 2


def test_oversampled_class_is_regularized_like_a_class_weight(rng):
    X = rng.normal(size=(400, 3))
    y = rng.logistic(1.5 * X[:, 0] - 3) > 0
    indexes = np.arange(400).repeat(np.where(y, 20, 1))
    oversampled = pf.Classifier("additive").fit(X[indexes], y[indexes])
    weighted = pf.Classifier("additive", class_weight={False: 1, True: 20}).fit(X, y)
    assert np.abs(oversampled.predict_proba(X) - weighted.predict_proba(X)).mean() < 0.02


def test_chunked_rows_get_a_design_effect():
    X, y, groups = simulate_groups(0)
    model = pf.Regressor(pf.Spline(6)).fit(da.from_array(X, (70, 3)), y, groups=groups)
    assert model.model_.task.likelihood.design_effect == pytest.approx(20**0.5)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_removed_group_level_term_keeps_its_standard_error(is_categorical):
    rng = np.random.default_rng(0)
    groups = np.arange(160) // 10
    dose = np.arange(16) % 2 if is_categorical else np.linspace(0, 1, 16)
    design = np.column_stack([np.ones(16), dose])
    effects = rng.normal(0, 0.7, 16)
    effects -= design @ np.linalg.lstsq(design, effects)[0]
    X = pd.DataFrame({"x": rng.random(160), "dose": dose[groups]})
    X = X.astype({"dose": "category"}) if is_categorical else X
    y = rng.normal(np.sin(5 * X["x"]) + effects[groups], 0.1)
    model = pf.Regressor("additive").fit(X, y, groups=groups)

    prediction, std = model.predict(X.iloc[[-1, 0]].assign(x=0.5), return_std=True, noise=False)
    assert abs(prediction[0] - prediction[1]) < 0.01
    # This is the HC3 standard error of a regression of the groups' effects on the dose.
    hat_matrix = design @ np.linalg.pinv(design)
    expected = np.linalg.norm(hat_matrix[[-1, 0]] * effects / (1 - hat_matrix.diagonal()), axis=1)
    assert std == pytest.approx(expected, rel=0.2)
    table = model.get_term_table()
    assert table["edf"][1] < 0.1
    assert table["p_value"][1] > 0.9
    if is_categorical:
        assert model.get_coefficient_table()["stderr"][1] == pytest.approx(np.hypot(*expected) / 2, rel=0.2)


def test_standard_error_includes_the_bias_of_a_removed_term():
    rng = np.random.default_rng(0)
    groups = np.arange(160) // 10
    dose = np.linspace(-1, 1, 16)
    design = np.column_stack([np.ones(16), dose])
    hat_matrix = design @ np.linalg.pinv(design)
    residuals = (np.eye(16) - hat_matrix) @ rng.normal(0, 0.7, 16)
    effects = residuals + 0.17 * dose
    model = pf.Regressor("additive").fit(dose[groups, None], rng.normal(effects[groups], 0.05), groups=groups)
    prediction, std = model.predict([[1.0]], return_std=True, noise=False)
    assert abs(prediction[0]) < 0.02
    sampling_std = np.linalg.norm(hat_matrix[-1] * effects / (1 - hat_matrix.diagonal()))
    # The weak prior shrinks both components by about a sixth.
    assert std[0] == pytest.approx(np.hypot(sampling_std, 0.17), rel=0.2)
