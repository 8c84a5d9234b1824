import numpy as np
import pytest
from scipy.special import entr, expit

import phifit as pf
from tests.support import compute_rmse

pytestmark = pytest.mark.filterwarnings("error")


def compute_log_loss(model, X, true_probabilities):
    log_probabilities = np.log(model.predict_proba(X))
    return -np.mean(true_probabilities * log_probabilities[:, 1] + (1 - true_probabilities) * log_probabilities[:, 0])


def test_line_in_a_lognormal_column_matches_least_squares(rng):
    X = np.c_[rng.lognormal(0, 1.5, 2150), rng.normal(size=(2150, 2))]
    truth = X @ [1, 1, -0.5]
    y = truth[:150] + rng.normal(size=150)
    design = np.c_[X, np.ones(len(X))]
    reference_error = compute_rmse(design[150:] @ np.linalg.lstsq(design[:150], y)[0], truth[150:])
    assert compute_rmse(pf.Regressor().fit(X[:150], y).predict(X[150:]), truth[150:]) < 1.2 * reference_error


@pytest.mark.parametrize(("row_count", "column_count", "max_error"), [(200, 1, 0.15), (700, 5, 0.1)])
def test_sine_of_twenty_cycles_is_resolved(row_count, column_count, max_error, rng):
    X = rng.random((row_count + 500, column_count))
    truth = np.sin(40 * np.pi * X[:, 0])
    model = pf.Regressor().fit(X[:row_count], truth[:row_count] + rng.normal(0, 0.1, row_count))
    assert compute_rmse(model.predict(X[row_count:]), truth[row_count:]) < max_error


def test_twelve_labels_beat_a_constant_probability(rng):
    X = rng.normal(size=(1000, 3))
    probabilities = expit(2 * X[:, 0])
    labels = rng.random(1000) < probabilities
    models = [pf.Classifier().fit(X[start : start + 12], labels[start : start + 12]) for start in range(0, 72, 12)]
    assert np.mean([compute_log_loss(model, X[100:], probabilities[100:]) for model in models]) < 0.66


def test_classifier_does_not_memorize_groups(rng):
    groups = np.r_[np.repeat(np.arange(40), 15), 40 + np.arange(2000)]
    X = np.c_[rng.normal(size=(2040, 3))[groups], rng.normal(size=(len(groups), 2))]
    probabilities = expit(0.7 * X[:, 0] + X[:, 3] + 2 * rng.normal(size=2040)[groups])
    model = pf.Classifier().fit(X[:600], rng.random(600) < probabilities[:600], groups=groups[:600])
    assert compute_log_loss(model, X[600:], probabilities[600:]) < 0.67


def test_few_noiseless_rows_get_an_accurate_process_with_intervals(rng):
    X = rng.random((540, 3))
    y = np.sin(6 * X[:, 0]) + np.exp(X[:, 1]) * X[:, 2]
    model = pf.Regressor().fit(X[:40], y[:40])
    lower, upper = model.predict_interval(X[40:])
    assert compute_rmse(model.predict(X[40:]), y[40:]) < 0.01
    assert np.mean((lower <= y[40:]) & (y[40:] <= upper)) > 0.85
    assert np.median(upper - lower) < 0.05


def test_smooth_family_survives_one_poor_fold_of_a_small_table():
    rng = np.random.default_rng(5)
    X = rng.random((2200, 4))
    truth = np.exp(5 * X[:, 0] + X[:, 1] * X[:, 2])
    y = truth * (1 + 0.01 * rng.normal(size=2200))
    model = pf.Regressor().fit(X[:200], y[:200])
    assert [member.name for member in model.model_.ensemble.members].count("smooth") >= 2
    assert compute_rmse(model.predict(X[200:]), truth[200:]) < 0.025 * truth.std()


def test_network_on_few_noisy_labels_is_near_the_bayes_loss(rng):
    X = rng.normal(size=(2250, 6))
    probabilities = expit(X[:, 0] - X[:, 1])
    model = pf.Classifier(solver="adam").fit(X[:250], rng.random(250) < probabilities[:250])
    bayes_loss = np.mean(entr(probabilities[250:]) + entr(1 - probabilities[250:]))
    assert compute_log_loss(model, X[250:], probabilities[250:]) < 1.075 * bayes_loss
