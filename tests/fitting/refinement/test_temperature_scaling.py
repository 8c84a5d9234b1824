"""Classifiers of few rows give calibrated probabilities."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_convolution_on_few_noisy_labels_is_calibrated(rng):
    X = rng.normal(size=(1060, 12, 2))
    y = rng.random(1060) < expit(4 * X[:, :, 0].mean(axis=1))
    features = pf.Conv1D(16, 5) >> pf.ReLU() >> pf.GlobalPool()
    model = pf.Classifier(features, max_iter=400).fit(X[:60], y[:60])
    assert log_loss(y[60:], model.predict_proba(X[60:])) < 0.72


@pytest.mark.parametrize("features", [pf.Trees(), pf.MLP([16, 16]), pf.MLP([64], "relu") >> pf.Dropout(0.1)], ids=repr)
def test_classifier_of_few_noisy_rows_is_not_overconfident(features, rng):
    X = rng.normal(size=(1045, 10))
    y = rng.random(1045) < expit(X[:, 0])
    assert log_loss(y[45:], pf.Classifier(features).fit(X[:45], y[:45]).predict_proba(X[45:])) < 0.78


def test_classes_of_one_group_do_not_flatten_probabilities(rng):
    y = np.arange(390) % 3
    X = rng.normal(size=(390, 3)) + 4 * np.eye(3)[y]
    groups = np.where(y == 0, rng.integers(3, size=390), y)
    model = pf.Classifier().fit(X[:90], y[:90], groups=groups[:90])
    assert log_loss(y[90:], model.predict_proba(X[90:])) < 0.1


def test_early_stopping_on_groups_monitors_scaled_loss(rng):
    groups = np.arange(1500) // 50
    y = np.arange(1500) % 3
    X = rng.normal(size=(30, 3, 20))[groups, y] + 0.3 * rng.normal(size=(1500, 20))  # no signal for a new group
    model = pf.Classifier(pf.MLP([32]), solver="adam", max_iter=60).fit(X, y, groups=groups)
    assert max(model.report_.validation_history.values()) < 1.3  # a constant has 1.1
    assert "chosen by the held-out groups" in model.report_.notes[-1]


def test_few_groups_are_all_fitted_and_scaled_by_cross_validation(rng):
    groups = np.arange(720) // 120
    y = np.arange(720) % 3
    centers = rng.normal(size=(12, 3, 20))  # no signal for a new group
    X, X_new = (centers[groups + offset, y] + 0.3 * rng.normal(size=(720, 20)) for offset in (0, 6))
    model = pf.Classifier(pf.MLP([32]), solver="adam", max_iter=60).fit(X, y, groups=groups)
    assert model.score(X, y) > 0.98
    assert log_loss(y, model.predict_proba(X_new)) < 1.3  # a constant has 1.1
