"""Custom losses, missing targets, image-shaped targets and multi-label classification."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
rng = np.random.default_rng(0)
X = rng.uniform(1, 4, (200, 2))
DESIGN = np.c_[X, np.ones(200)]
y = DESIGN @ [2, 1, 3] + rng.normal(0, 0.5, 200)
Y = np.c_[y, 1e3 * (X[:, 0] - X[:, 1] + rng.normal(0, 0.1, 200))]
Y_MISSING = np.where(rng.random(Y.shape) < 0.4, np.nan, Y)
LOSSES = {
    "relative": lambda y, prediction: (prediction / y - 1) ** 2,
    "mean": lambda y, prediction: np.nanmean(np.log1p((prediction - y) ** 2)),
    "pinball": lambda y, prediction: np.where(y > prediction, 0.8, -0.2) * (y - prediction),
    "poisson": lambda y, prediction: prediction - y * np.log(prediction),
    "log_link": lambda y, prediction: np.exp(prediction / 5) - y * prediction / 5,
}


@pytest.mark.parametrize("solver", ["lm", "lbfgs", "adam"])
@pytest.mark.parametrize("name", LOSSES)
def test_custom_loss_reaches_the_minimum_of_scipy(name, solver):
    def compute_objective(predictions):
        return np.mean(LOSSES[name](y, predictions))

    model = pf.Regressor(pf.Identity(), loss=LOSSES[name], l2=0, solver=solver, early_stopping=False).fit(X, y)
    reference = minimize(lambda weights: compute_objective(DESIGN @ weights), [2, 1, 3], method="Nelder-Mead", tol=1e-9)
    gain = compute_objective(y.mean()) - reference.fun
    assert compute_objective(model.predict(X)) - reference.fun < (1e-3 if solver == "adam" else 1e-5) * gain


def test_custom_loss_has_heteroscedasticity_consistent_errors():
    line = pf.Function(lambda x, a, b, c: a * x[:, 0] + b * x[:, 1] + c)
    model = pf.Regressor(line, readout=False, loss=lambda y, prediction: 7 * (y - prediction) ** 2).fit(X, y)
    scores = np.linalg.pinv(DESIGN) * (y - model.predict(X))
    np.testing.assert_allclose(list(model.stderr_.values()), np.sqrt(np.sum(scores**2, axis=1) * 200 / 197), 1e-5)


def test_loaded_model_continues_with_its_custom_loss(tmp_path):
    model = pf.Regressor(pf.Identity(), loss=LOSSES["relative"], l2=0, tol=1e-14).fit(X[:100], y[:100])
    pf.save(model, tmp_path / "model.phifit")
    expected = np.linalg.lstsq(DESIGN / y[:, None], np.ones(200))[0]
    np.testing.assert_allclose(pf.load(tmp_path / "model.phifit").fit(X, y).coef_, expected[:2], 1e-6)


def test_loss_of_a_whole_row():
    def compute_distance(y, prediction):
        return np.sqrt(np.sum((y - prediction) ** 2, axis=1))

    corners = np.array([[0, 0], [4, 0], [5, 5], [0, 2.0]])  # their geometric median is where the diagonals cross
    point = pf.Function(lambda x, a: a + 0 * x, a=[2.0, 3.0])
    model = pf.Regressor(point, readout=False, loss=compute_distance).fit(np.arange(4.0), corners)
    np.testing.assert_allclose(model.params_["a"], [4 / 3, 4 / 3], 1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, prediction: np.sqrt(np.mean((y - prediction) ** 2)), "not a mean over rows"),
        (lambda y, prediction: (y - prediction[:, None]) ** 2, "returned shape"),
        (lambda y, prediction: np.array([max(a - b, 0) for a, b in zip(y, prediction, strict=True)]), "traced"),
        (lambda y, prediction: y**2, "does not depend on the prediction"),
        (lambda y, prediction: np.log(y - 9) * prediction, "not finite"),
    ],
)
def test_invalid_loss_is_rejected(loss, message):
    with pytest.raises(ValueError, match=message):
        pf.Regressor(pf.Identity(), loss=loss).fit(X, y)


@pytest.mark.parametrize("loss", ["squared", LOSSES["relative"]])
@pytest.mark.parametrize("solver", ["auto", "lbfgs", "adam"])
def test_missing_targets_equal_separate_fits(solver, loss):
    targets = Y_MISSING + np.array([0, 1e4])
    options = {"l2": 0, "loss": loss, "early_stopping": False}
    model = pf.Regressor(pf.Identity(), solver=solver, **options).fit(X, targets)
    for index, is_observed in enumerate(~np.isnan(targets.T)):
        separate = pf.Regressor(pf.Identity(), **options).fit(X[is_observed], targets[is_observed, index])
        np.testing.assert_allclose(model.coef_[index], separate.coef_, 1e-2 if solver == "adam" else 1e-4)
    assert model.score(X, targets) > 0.9


def test_intervals_with_missing_targets_have_each_noise_level():
    lower, upper = pf.Regressor(pf.Identity()).fit(X, Y_MISSING).predict_interval(X, 0.9)
    np.testing.assert_allclose(np.mean(upper - lower, axis=0), 2 * 1.645 * np.array([0.5, 100]), 0.15)


def test_formula_with_missing_targets_counts_only_observed_values():
    targets = np.where(np.isnan(Y_MISSING), np.nan, 5 + np.random.default_rng(1).normal(size=(200, 2)))
    mean = pf.Function(lambda x, a: a * np.ones(2) + 0 * x)
    model = pf.Regressor(mean, readout=False).fit(X, targets)
    assert model.stderr_["a"] == pytest.approx(np.nanstd(targets) / np.sqrt(np.isfinite(targets).sum()), 0.03)


def test_unsupported_missing_targets_are_rejected():
    with pytest.raises(ValueError, match="Missing targets need"):
        pf.Regressor(pf.Identity(), loss="huber").fit(X, Y_MISSING)
    with pytest.raises(ValueError, match="Column 1 of y has only NaN"):
        pf.Regressor(pf.Identity()).fit(X, Y * [1, np.nan])


def test_image_targets_keep_their_shape():
    images = 100 + 50 * np.random.default_rng(1).normal(size=(40, 5, 4, 2))
    model = pf.Regressor(pf.Conv2D(2, 1), readout=False, solver="lm").fit(images, images[..., ::-1])
    np.testing.assert_allclose(model.predict(images), images[..., ::-1], atol=1e-3)
    gray = images[..., 0]
    autoencoder = pf.Regressor(pf.Flatten(), l2=0).fit(gray, gray)
    np.testing.assert_allclose(autoencoder.predict(gray), gray, atol=1e-6)
    assert autoencoder.score(gray, gray) == pytest.approx(1)
    assert autoencoder.predict_interval(gray[:3])[0].shape == (3, 5, 4)


def test_multilabel_equals_one_logistic_regression_for_each_label():
    labels = np.c_[X + np.random.default_rng(1).logistic(size=X.shape) > 2.5, y > 10.5].astype(float)
    labels[::3, 1] = np.nan
    model = pf.Classifier(pf.Identity(), l2=0).fit(X, labels)
    for index, is_known in enumerate(~np.isnan(labels.T)):
        reference = LogisticRegression(alpha=0, tol=1e-10).fit(X[is_known], labels[is_known, index])
        np.testing.assert_allclose(model.predict_proba(X)[:, index], reference.predict_proba(X)[:, 1], atol=1e-4)
    np.testing.assert_array_equal(model.predict(X), model.predict_proba(X) > 0.5)
    with pytest.raises(ValueError, match="must hold 0 or 1"):
        model.fit(X, labels + 1)


def compute_cross_entropy(y, logits):
    return np.log(np.exp(logits).sum(axis=1)) - (y * logits).sum(axis=1)


def test_softmax_loss_recovers_the_logits_of_soft_labels():
    logits = X @ [[1, -1, 0], [-1, 0.5, 1]]
    probabilities = softmax(logits, axis=1)
    model = pf.Regressor(pf.Identity(), loss=compute_cross_entropy, solver="lm").fit(X, probabilities)
    np.testing.assert_allclose(softmax(model.predict(X), axis=1), probabilities, atol=0.01)
    assert abs(model.report_.history[-1]) < 0.01


def test_density_with_a_predicted_variance_is_regularized(rng):
    def compute_negative_log_density(y, prediction):
        return prediction[:, 1] + 0.5 * ((y[:, 0] - prediction[:, 0]) * np.exp(-prediction[:, 1])) ** 2

    expected = np.c_[np.sin(2 * X[:, 0]), 0.5 * X[:, 1] - 3]
    target = expected[:, 0] + np.exp(expected[:, 1]) * rng.normal(size=200)
    model = pf.Regressor(pf.MLP([8]), loss=compute_negative_log_density, max_iter=100).fit(X, np.c_[target, target])
    assert np.sqrt(np.mean((model.predict(X) - expected) ** 2, axis=0)).max() < 0.25


@pytest.mark.parametrize(
    ("activation", "loss"),
    [(pf.Sigmoid, lambda y, p: -y * np.log(p) - (1 - y) * np.log(1 - p)), (pf.Softplus, LOSSES["poisson"])],
)
def test_adam_minimizes_a_loss_that_is_undefined_at_the_target(activation, loss, rng):
    labels = (X[:, 0] + rng.logistic(0, 0.5, 200) > 2.5).astype(float)
    model = pf.Regressor(pf.Dense(1) >> activation(), readout=False, loss=loss, l2=0, early_stopping=False)
    expected = loss(labels, model.set_params(solver="lbfgs").fit(X, labels).predict(X)).mean()
    model.set_params(solver="adam", max_iter=300).fit(X, labels)
    assert loss(labels, model.predict(X)).mean() < expected + 1e-3
    assert min(model.report_.history) > 0


def test_score_matches_targets_by_name_and_ignores_nullable_values():
    frame = pd.DataFrame(Y_MISSING, columns=["a", "b"]).astype("Float64")
    model = pf.Regressor(pf.Identity()).fit(X, frame)
    assert model.score(X, frame[["b", "a"]]) == pytest.approx(model.score(X, Y_MISSING))


@pytest.mark.parametrize("channel_index", [0, slice(None)])
def test_convolution_predicts_images_of_another_size(channel_index, rng):
    patches, images = rng.uniform(0, 255, (20, 3, 3, 1)), rng.uniform(0, 255, (2, 5, 4, 1))
    model = pf.Regressor(pf.Conv2D(1, 1), readout=False, solver="lm", l2=0)
    model.fit(patches, 0.5 * patches[..., channel_index] + 20)
    np.testing.assert_allclose(model.predict(images), 0.5 * images[..., channel_index] + 20, 1e-5, strict=True)


def test_network_stays_in_the_domain_of_a_custom_loss():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 200)
    mean = np.exp(x / 2 - 1)
    model = pf.Regressor(pf.MLP([4]), loss=LOSSES["poisson"]).fit(x, mean * rng.lognormal(0, 0.2, 200))
    assert np.abs(np.log(model.predict(x) / mean)).mean() < 0.1


def test_network_fits_the_signal_under_a_steep_asymmetric_loss():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, 200)
    model = pf.Regressor(
        pf.MLP([4]), loss=lambda y, prediction: np.expm1(prediction - y) - (prediction - y), random_state=1
    ).fit(x, np.abs(2 + 3 * x + rng.standard_t(3, 200)))
    assert model.score(x, 2 + 3 * x) > 0.95


@pytest.mark.parametrize(("solver", "mean_count"), [("lm", 2000), ("adam", 50)])
def test_network_fits_a_log_rate_far_from_the_counts(solver, mean_count, rng):
    log_rates = np.log(mean_count) + 0.5 * (X[:, 0] - X[:, 1])
    model = pf.Regressor(pf.MLP([3]), loss=lambda y, output: np.exp(output) - y * output, solver=solver, max_iter=200)
    errors = model.fit(X, rng.poisson(np.exp(log_rates))).predict(X) - log_rates
    assert np.sqrt(np.mean(errors**2)) < 0.1


@pytest.mark.parametrize(("unit", "padding_factor", "missing_count"), [(20, 1, 0), (5e4, 0, 0), (20, 0, 80)])
def test_predicted_log_std_is_independent_of_the_target_unit(unit, padding_factor, missing_count, rng):
    def compute_negative_log_density(y, output):
        return 0.5 * (y[:, 0] - output[:, 0]) ** 2 * np.exp(-2 * output[:, 1]) + output[:, 1]

    means = unit * (5 + np.sin(2 * X[:, 0]))
    stds = unit * 0.05 * X[:, 1]
    targets = rng.normal(means, stds)
    targets[:missing_count] = np.nan
    model = pf.Regressor(pf.MLP([4]), loss=compute_negative_log_density, max_iter=60)
    output = model.fit(X, np.c_[targets, padding_factor * np.nan_to_num(targets)]).predict(X)
    assert np.mean(np.abs(output[:, 0] - means)) < 0.05 * unit
    assert np.mean(np.abs(output[:, 1] - np.log(stds))) < 0.2


def test_custom_poisson_loss_does_not_overfit_rare_events(rng):
    inputs = rng.normal(size=(600, 3))
    log_rates = np.log(0.05) + 0.5 * inputs[:, 0]
    model = pf.Regressor(pf.MLP([6]), loss=lambda y, output: np.exp(output) - y * output)
    errors = model.fit(inputs, rng.poisson(np.exp(log_rates))).predict(inputs) - log_rates
    assert np.sqrt(np.mean(errors**2)) < 0.7
