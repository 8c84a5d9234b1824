"""`warm_start`, `frozen_layers` and named parts."""

import copy

import numpy as np
import pytest
from sklearn.datasets import load_digits

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).uniform(-2, 2, (300, 2))
y = np.sin(X[:, 0]) * X[:, 1]


@pytest.fixture(scope="module")
def pretrained():
    return pf.Regressor(pf.MLP([8]).named("encoder") >> pf.MLP([4]).named("top"), max_iter=60).fit(X, y)


def continue_model(model, **params):
    return copy.deepcopy(model).set_params(warm_start=True, **params)


def test_warm_start_adapts_to_a_dozen_rows_after_loading(pretrained, tmp_path):
    pf.save(pretrained, tmp_path / "model.phifit")
    loaded = pf.load(tmp_path / "model.phifit").set_params(warm_start=True).fit(X[:12], y[:12] + 0.5)
    assert loaded.score(X, y + 0.5) > 0.99
    np.testing.assert_allclose(loaded.predict(X), continue_model(pretrained).fit(X[:12], y[:12] + 0.5).predict(X))


@pytest.mark.parametrize("solver", ["lm", "lbfgs", "adam", "linear"])
def test_strong_penalty_keeps_the_fitted_weights(pretrained, solver):
    model = continue_model(pretrained, l2=1e9, solver=solver, learning_rate=1e-4).fit(X[:30], 1.1 * y[:30])
    assert np.std(model.predict(X) - pretrained.predict(X)) < 1e-3


def test_rows_from_a_narrow_range_keep_the_model_elsewhere(pretrained):
    X_new = 0.5 + X[:12] / 100
    model = continue_model(pretrained).fit(X_new, np.sin(X_new[:, 0]) * X_new[:, 1] + 0.1)
    assert model.score(X, y + 0.1) > 0.98


def test_warm_start_follows_a_target_in_other_units(pretrained):
    assert continue_model(pretrained).fit(X, 1e6 + 1e4 * y).score(X, 1e6 + 1e4 * y) > 0.99


@pytest.mark.parametrize(("gain", "offset"), [(1000, 5e4), (-1, 0), (0.3, 1)])
def test_dozen_rows_convert_the_readout_to_other_units(pretrained, gain, offset):
    model = continue_model(pretrained, solver="adam").fit(X[:12], gain * y[:12] + offset)
    assert model.score(X, gain * y + offset) > 0.99


def test_linear_warm_start_is_ridge_regression_towards_the_fitted_weights():
    model = pf.Regressor(pf.Identity(), l2=0, warm_start=True).fit(X, X @ [1, 2])
    model.set_params(l2=5).fit(X[:10], X[:10] @ [2, 0])
    scaled = (X[:10] - X[:10].mean(axis=0)) / X.std(axis=0)
    offsets = np.linalg.solve(scaled.T @ scaled + 5 * np.eye(2), scaled.T @ (X[:10] @ [1, -2])) / X.std(axis=0)
    np.testing.assert_allclose(model.coef_, offsets + np.array([1, 2]))


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "adam"])
@pytest.mark.parametrize("names", [["encoder"], ["top"], ["encoder", "top"]])
def test_frozen_parts_keep_their_parameters(pretrained, names, solver):
    model = continue_model(pretrained, frozen_layers=names, solver=solver).fit(X, y + 0.3)
    for name in names:
        np.testing.assert_array_equal(model.features_[name].theta, pretrained.features_[name].theta)
    assert model.score(X, y + 0.3) > 0.9
    np.testing.assert_allclose(model.features_(X) @ model.coef_ + model.intercept_, model.predict(X), atol=1e-4)


def test_a_later_fit_trains_a_part_that_was_frozen(pretrained):
    model = continue_model(pretrained, frozen_layers=["encoder"]).fit(X, y + 0.3)
    model.set_params(frozen_layers=()).fit(X, y + 0.3 * X[:, 0] ** 2)
    assert not np.allclose(model.features_["encoder"].theta, pretrained.features_["encoder"].theta)


def test_named_parts_compose_to_the_features(pretrained):
    features = pretrained.features_
    np.testing.assert_allclose(features["top"](features["encoder"](X)), features(X))
    model = pf.Classifier(features["encoder"] >> pf.MLP([3]), frozen_layers=["encoder"], max_iter=30).fit(X, y > 0)
    np.testing.assert_array_equal(model.features_["encoder"].theta, features["encoder"].theta)


def test_nested_and_ambiguous_names():
    inner = pf.ReLU().named("unit")
    features = pf.Concat((pf.Tanh() >> inner).named("left"), (pf.Tanh() >> pf.Sine().named("unit")).named("right"))
    assert features["left.unit"] is inner
    with pytest.raises(KeyError, match="Several parts"):
        features["unit"]


def test_frozen_formula_keeps_its_value():
    x = np.linspace(0, 3, 40)
    decay = pf.Function(lambda x, rate: np.exp(-rate * x), rate=1).named("decay")
    model = pf.Regressor(decay, warm_start=True).fit(x, 2 * np.exp(-0.7 * x))
    model.set_params(frozen_layers=["decay"]).fit(x, 3 * np.exp(-0.8 * x))
    assert model.params_["decay.rate"] == pytest.approx(0.7)
    assert model.stderr_["decay.rate"] == 0
    assert "decay.rate" in model.summary()


def test_classifier_keeps_classes_that_the_new_rows_lack():
    labels = np.digitize(X[:, 0], [-0.7, 0.7])
    model = pf.Classifier(pf.MLP([4]), warm_start=True, max_iter=30).fit(X, labels)
    model.fit(X[labels == 0][:8], labels[labels == 0][:8])
    assert model.score(X, labels) > 0.9
    other_labels = np.array(list("cba"))[labels]
    assert model.fit(X, other_labels).score(X, other_labels) > 0.95


def test_each_member_continues_from_its_own_parameters():
    model = pf.Regressor(pf.MLP([4]), ensemble=2, max_iter=10, warm_start=True).fit(X, y)
    expected = model.predict(X)
    assert np.std(model.set_params(l2=1e9).fit(X, y).predict(X) - expected) < 1e-3


def test_invalid_settings_are_rejected(pretrained):
    with pytest.raises(ValueError, match="No part has the name 'encodr'"):
        continue_model(pretrained, frozen_layers=["encodr"]).fit(X, y)
    with pytest.raises(ValueError, match="list of names"):
        continue_model(pretrained, frozen_layers="encoder").fit(X, y)
    with pytest.raises(ValueError, match="continues the fitted"):
        continue_model(pretrained, features=pf.MLP([3])).fit(X, y)
    with pytest.raises(ValueError, match="cannot freeze"):
        continue_model(pretrained, frozen_layers=["top"]).partial_fit(X, y)
    with pytest.raises(ValueError, match="no values yet"):
        pf.Regressor(pf.MLP([3]).named("a"), frozen_layers=["a"]).fit(X, y)
    with pytest.raises(ValueError, match="needs a feature function"):
        pf.Regressor(warm_start=True).fit(X, y)


@pytest.mark.parametrize("offset", [0.3, 50])
@pytest.mark.parametrize("row_count", [1, 4, 12])
def test_rows_with_similar_targets_keep_the_model_elsewhere(pretrained, row_count, offset, rng):
    indexes = np.flatnonzero(np.abs(y) < 0.05)[:row_count]
    model = continue_model(pretrained).fit(X[indexes], rng.normal(y[indexes] + offset, 0.05))
    assert model.score(X, y + offset) > 0.95


def test_new_targets_near_the_pretraining_mean_keep_the_readout(pretrained, rng):
    X_new = rng.normal(1, 0.1, (12, 2))
    y_new = np.sin(X_new[:, 0]) * X_new[:, 1]
    offset = y.mean() - y_new.mean()
    model = continue_model(pretrained).fit(X_new, rng.normal(y_new + offset, 0.05))
    assert model.score(X, y + offset) > 0.95


def test_rows_on_the_class_boundary_keep_the_classifier():
    model = pf.Classifier(pf.MLP([6]), warm_start=True, max_iter=60).fit(X, y > 0)
    for indexes in np.flatnonzero((y > 0) & (y < 0.2))[:36].reshape(3, 12):
        assert continue_model(model).fit(X[indexes], y[indexes] > 0.15).score(X, y > 0.15) > 0.8


def test_counts_from_a_narrow_range_rescale_the_rate_elsewhere(rng):
    rate = 20 * np.exp(y / 2)
    model = pf.Regressor(pf.MLP([6]), loss="poisson", warm_start=True, max_iter=60).fit(X, rng.poisson(rate))
    indexes = np.flatnonzero(np.abs(y) < 0.1)[:12]
    assert model.fit(X[indexes], rng.poisson(3 * rate[indexes])).score(X, 3 * rate) > 0.9


def test_rows_of_two_classes_keep_a_convolutional_classifier():
    images, labels = load_digits(n_class=5, return_X_y=True)
    images = images.reshape(-1, 8, 8, 1)
    model = pf.Classifier(pf.Conv2D(4, 3) >> pf.ReLU() >> pf.MaxPool(2), max_iter=10).fit(images[::2], labels[::2])
    rows = 1 + 2 * np.flatnonzero(labels[1::2] < 2)[:12]
    tuned = continue_model(model, max_iter=None).fit(images[rows], labels[rows])
    assert tuned.score(images, labels) > model.score(images, labels) - 0.02 > 0.9


def test_a_dozen_noisy_rows_keep_a_recurrent_regressor(rng):
    sequences = rng.normal(size=(400, 6, 1))
    expected = np.tanh(sequences[:, -3:, 0].sum(axis=1))
    model = pf.Regressor(pf.GRU(6) >> pf.Last(), max_iter=60).fit(sequences, expected)
    noisy = expected + rng.normal(0, 0.3, 400)
    tuned = [continue_model(model, max_iter=300).fit(sequences[i], noisy[i]) for i in np.arange(60).reshape(5, 12)]
    assert np.median([each.score(sequences, expected) for each in tuned]) > 0.9


@pytest.mark.parametrize("row_count", [2, 3])
def test_very_few_rows_correct_a_drift_but_do_not_add_noise(row_count):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 100)
    expected = x + 0.3 * x**2
    model = pf.Regressor(pf.MLP([4])).fit(x, rng.normal(expected, 0.002))
    indexes = np.linspace(10, 90, row_count).astype(int)
    drifted = 1.03 * expected + 0.01
    assert np.abs(continue_model(model).fit(x[indexes], drifted[indexes]).predict(x) - drifted).max() < 0.01
    unchanged = continue_model(model).fit(x[indexes], rng.normal(expected[indexes], 0.002))
    np.testing.assert_allclose(unchanged.predict(x), model.predict(x), atol=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_warm_start_recovers_from_a_shift_of_nearly_constant_pixels(sign):
    pixels, labels = load_digits(return_X_y=True)
    pixels = 100 + sign * pixels
    model = pf.Classifier(pf.Dense(16) >> pf.ReLU(), solver="adam", max_iter=30).fit(pixels[:1000], labels[:1000])
    pretrained_accuracy = model.score(pixels[1100:], labels[1100:])
    model.set_params(warm_start=True).fit(pixels[1000:1030] + 1, labels[1000:1030])
    assert model.score(pixels[1100:] + 1, labels[1100:]) > pretrained_accuracy - 0.04


def test_warm_start_keeps_weights_that_extrapolate_to_distant_rows():
    target = X @ [2, -1]
    model = pf.Regressor(pf.Dense(2), max_iter=30).fit(X, target)
    model.set_params(warm_start=True).fit(X[:12] + np.array([20, 0]), target[:12] + 40)
    assert model.score(X, target) > 0.999


@pytest.mark.parametrize("solver", ["lm", "adam"])
def test_warm_start_keeps_a_target_that_is_missing_in_all_rows(solver):
    targets = np.c_[y, 100 + 10 * X[:, 0] ** 2]
    model = pf.Regressor(pf.MLP([8]), max_iter=40).fit(X, targets)
    model.set_params(warm_start=True, solver=solver).fit(X[:12], targets[:12] + np.array([5, np.nan]))
    assert model.score(X, targets + np.array([5, 0])) > 0.98
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X[:12], np.nan * targets[:12])
