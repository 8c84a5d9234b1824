import numpy as np
import pandas as pd
import pytest
from scipy import special

import phifit as pf
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def blobs(rng):
    codes = np.arange(150) % 3
    return np.array([[0, 0], [6, 0], [0, 6]])[codes] + rng.normal(size=(150, 2)), codes


@pytest.mark.parametrize("class_count", [2, 3])
def test_probabilities_equal_softmax_of_readout(class_count, executor, blobs):
    X, codes = blobs
    model = pf.Classifier(pf.MLP([4]), max_iter=10).fit(X, codes % class_count)
    logits = model.features_(X) @ model.coef_.T + model.intercept_
    expected = special.softmax(np.c_[np.zeros(150), logits] if class_count == 2 else logits, axis=1)
    assert_close(model.predict_proba(X), expected)
    assert np.array_equal(model.predict(X), expected.argmax(axis=1))


@pytest.mark.parametrize("labels", [["a", "b", "c"], [-5, 0, 10**12], [1.0, 2.0, 4.0]], ids=str)
@pytest.mark.parametrize("container", [np.array, list, pd.Series, pd.Categorical])
def test_early_stopping_is_invariant_to_label_type(labels, container, blobs):
    X, codes = blobs
    y = np.array(labels)[codes]
    model = pf.Classifier(pf.MLP([4]), solver="adam", early_stopping=True, max_iter=20)
    expected = model.fit(X, codes).predict_proba(X)
    assert np.array_equal(model.fit(X, container(y.tolist())).predict_proba(X), expected)
    assert model.classes_.tolist() == labels


@pytest.mark.parametrize("solver", ["lm", "lbfgs", "adam"])
def test_singleton_class_is_fitted(solver, blobs):
    X, codes = blobs
    y = np.r_[3, codes[1:]]
    model = pf.Classifier(pf.MLP([4]), solver=solver, early_stopping=True).fit(X, y)
    assert model.predict_proba(X).shape == (150, 4)
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("l2", [0, "auto"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_separable_classes_saturate_under_extrapolation(l2, class_count, executor):
    x = np.arange(10.0 * class_count)
    model = pf.Classifier(pf.Identity(), l2=l2).fit(x, x // 10)
    assert model.score(x, x // 10) == 1
    assert_close(model.predict_proba([-1e9, 1e9]), np.eye(class_count)[[0, -1]])


def test_default_model_learns_circular_boundary(rng):
    X = rng.normal(size=(500, 2))
    y = np.hypot(*X.T) > 1.1
    assert pf.Classifier().fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.94


def test_partial_fit_learns_class_absent_from_first_batch(blobs):
    X, codes = blobs
    model = pf.Classifier(pf.MLP([8])).partial_fit(X[codes < 2], codes[codes < 2], classes=[0, 1, 2])
    for _ in range(60):
        model.partial_fit(X, codes)
    assert model.score(X, codes) > 0.97


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda model: model.fit([1, 2], ["a", "a"]), "only one class, 'a'"),
        (lambda model: model.fit([1, 2], [0.5, 1.5]), "continuous"),
        (lambda model: model.fit([1, 2, 3], ["a", None, "b"]), "missing label.*row 1"),
        (lambda model: model.fit([1, 2, 3], [0, 1, np.nan]), "NaN.*row 2"),
        (lambda model: model.partial_fit([1, 2], [0, 1]), "classes must be passed"),
        (lambda model: model.partial_fit([1, 2], [0, 5], classes=[0, 1]), r"\[5\].*not among"),
    ],
)
def test_invalid_labels_raise_value_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(pf.Classifier(pf.Identity()))
