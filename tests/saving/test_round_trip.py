"""A loaded model has the methods, attributes and outputs of the saved one."""

import copy
import json
import pickle
from datetime import date, datetime

import holidays
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import phifit as pf
from phifit.saving.container import read_container
from tests.saving.samples import (
    SAMPLES,
    Decay,
    build_table,
    compute_outputs,
    compute_target,
    fit_sample,
    generate_noise,
)
from tests.support import assert_close, run_python

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
x = np.linspace(0.1, 2, 40)
y = np.exp(-x * x) + 0.01 * generate_noise(40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.phifit"


@pytest.fixture
def reload_model(path):
    def save_and_load(model):
        pf.save(model, path)
        return pf.load(path)

    return save_and_load


@pytest.mark.parametrize("name", SAMPLES)
def test_outputs_are_unchanged_after_two_round_trips(name, reload_model):
    model, arguments = fit_sample(name)
    loaded = pickle.loads(pickle.dumps(reload_model(reload_model(model))))
    actual = compute_outputs(loaded, arguments)
    for method, expected in compute_outputs(model, arguments).items():
        assert_close(actual[method], expected, 1e-12, method)
    assert (type(loaded), repr(loaded)) == (type(model), repr(model))
    assert not hasattr(model, "summary") or loaded.summary() == model.summary()
    assert vars(loaded).keys() == vars(model).keys()


def test_attributes_and_plots_are_unchanged(reload_model):
    formula = fit_sample("formula")[0]
    bases = fit_sample("bases")[0]
    X = build_table()
    loaded = reload_model(formula)
    assert (loaded.params_, loaded.stderr_, loaded.n_iter_) == (formula.params_, formula.stderr_, formula.n_iter_)
    np.testing.assert_array_equal(loaded.features_.jacobian(x), formula.features_.jacobian(x))
    loaded = reload_model(bases)
    assert loaded.feature_names_in_.tolist() == list(X.columns)
    assert_close(loaded.features_(X) @ loaded.coef_ + loaded.intercept_, bases.predict(X), 1e-6)
    plt.switch_backend("Agg")
    curves = [pf.plot.effects(model, X).axes[0].lines[0].get_ydata() for model in (bases, loaded)]
    plt.close("all")
    assert_close(*curves)


def test_automatic_model_stores_no_training_rows(reload_model, path):
    X = generate_noise(400).reshape(200, 2)
    model = pf.Regressor(ensemble=3, max_iter=5).fit(X, np.sin(X).sum(axis=1))
    assert_close(reload_model(model).predict_interval(X), model.predict_interval(X), 1e-12)
    stored = np.concatenate([array.ravel() for array in read_container(path)[2].values()])
    assert np.isin(X, stored).mean() < 0.5  # knots and cuts lie on some of the values


def test_user_code_loads_without_its_source(path):
    model, _ = fit_sample("network")
    pf.save(model, path)
    row = [[5.0, 1.0, "red", "2024-01-09"]]
    code = f"import phifit; m = phifit.load({str(path)!r})\n"
    code += f"print([m.predict_proba({row}).tolist(), m.features_({row}).tolist()])"
    probabilities, features = json.loads(run_python(code).stdout)
    assert_close(probabilities, model.predict_proba(row))
    assert_close(features, model.features_(row))


@pytest.mark.parametrize("function", [Decay(), pf.Function(lambda x, rate: np.exp(-rate * x * x), rate=0.5)], ids=repr)
def test_user_code_can_be_refitted(function, reload_model):
    model = pf.Regressor(function).fit(x, y)
    loaded = reload_model(model)
    assert_close(clone(loaded).fit(x, 2 * y).predict(x), clone(model).fit(x, 2 * y).predict(x))
    assert_close(pf.Regressor(loaded.features_).fit(x, y).predict(x), model.predict(x), 1e-4)
    with pytest.raises(ValueError, match=r"without its source.*\(1,\), not \(2,\)"):
        clone(loaded).fit(np.c_[x, x], y)


def test_shared_formula_and_formulas_with_equal_repr(reload_model):
    scaled = pf.Function(lambda x, a: np.tanh(a * x), a=1.0)
    equal_reprs = pf.Function(lambda x: np.sin(x)), pf.Function(lambda x: np.cos(x))
    model = pf.Regressor(pf.Concat(scaled, pf.Concat(*equal_reprs) >> scaled), max_iter=3).fit(x, y)
    loaded = reload_model(model)
    assert loaded.features_.n_theta == 1
    assert_close(copy.deepcopy(loaded.features_).set_theta([2.0])(x), np.tanh(2 * np.c_[x, np.sin(x), np.cos(x)]))
    assert_close(loaded.features.build(x)(x), model.features.build(x)(x))


def test_subclass_without_overrides_loads_as_its_base(reload_model):
    class Block(pf.Residual):
        def __init__(self, width):
            super().__init__(pf.Dense(width) >> Decay() >> pf.Dense(1))

    model = pf.Regressor(Block(2), max_iter=2).fit(x, y)
    loaded = reload_model(model)
    assert (type(loaded.features_), repr(loaded.features_)) == (pf.Residual, "Block(2)")
    assert_close(loaded.features_(x), model.features_(x))


def test_user_attributes_are_kept_even_if_named_like_stored_keys(reload_model):
    model = pf.Regressor(pf.Polynomial(1)).fit(x, y)
    model.model = {"serial": [7, date(2024, 1, 2)]}
    model.features_.children = "none"
    loaded = reload_model(model)
    assert (loaded.model, loaded.features_.children) == (model.model, "none")
    assert_close(loaded.predict(x), model.predict(x))


def test_large_classifier_stores_no_covariance(path):
    model = pf.Classifier(pf.MLP([100]), solver="adam", max_iter=1).fit(x, y > 0.5)
    assert "301 parameters" in model.summary()
    pf.save(model, path)
    assert path.stat().st_size < 40_000


def test_closure_is_saved_with_its_values_at_fit_time(reload_model):
    power = 2
    model = pf.Regressor(pf.Function(lambda x: x**power)).fit(x, y)
    power = 3
    assert_close(reload_model(model).features_([3.0]), [[9.0]])


@pytest.mark.parametrize(
    "features",
    [pf.Spline(4), pf.MLP([3]) >> pf.Dropout(0.2)],
    ids=["linear", "adam"],
)
def test_partial_fit_resumes_after_loading(features, reload_model):
    model = pf.Regressor(features, batch_size=8).partial_fit(x[::2], y[::2])
    assert_close(*(estimator.partial_fit(x[1::2], y[1::2]).predict(x) for estimator in (reload_model(model), model)))


def test_empty_arrays_of_linear_system_round_trip(reload_model):
    u = generate_noise(60)
    model = pf.Dynamics(order=1, width=0).fit(u, np.c_[np.roll(u, 1), u])
    assert_close(reload_model(model).predict(u), model.predict(u))


def test_deep_graph_does_not_exceed_recursion_limit(reload_model):
    def iterate_sine(x):
        for _ in range(1200):
            x = np.sin(x)
        return x

    model = pf.Regressor(pf.Function(iterate_sine)).fit(x, y)
    assert_close(reload_model(model).predict(x), model.predict(x))


@pytest.mark.parametrize(
    "labels",
    [np.array([3, 7], np.int8), np.array([False, True]), np.array(["é\0x", '"\n'], object), np.array([1.0, 2])],
    ids=str,
)
def test_labels_and_parameters_round_trip(labels, reload_model):
    settings = {
        "class_weight": {labels[0]: 2},
        "dtype": np.float32,
        "l2": np.float64(1),
        "random_state": np.random.RandomState(1),
    }
    model = pf.Classifier(pf.RBF(2, width=pd.Series([1.0])) >> pf.MLP(range(2, 3)), max_iter=2, **settings).fit(
        x, labels.repeat(20)
    )
    loaded = reload_model(model)
    assert loaded.predict(x).dtype == model.predict(x).dtype
    assert loaded.predict(x).tolist() == model.predict(x).tolist()
    assert_close(*(clone(estimator).fit(x, labels.repeat(20)).predict_proba(x) for estimator in (loaded, model)))


@pytest.mark.parametrize(
    "settings",
    [
        {"holidays": holidays.country_holidays("AU", "VIC"), "periods": pd.Timedelta(days=7)},
        {"holidays": {date(2024, 1, 26)}, "periods": [np.timedelta64(7, "D")], "events": {"a": datetime(2024, 2, 2)}},
        {"events": {"b": pd.date_range("2024-02-01", periods=3, tz="Australia/Melbourne")}, "periods": "weekly"},
    ],
    ids=["calendar", "dates", "index"],
)
def test_forecaster_keeps_its_calendar_for_refitting(settings, reload_model):
    days = pd.date_range("2024-01-01", periods=70, tz="Australia/Melbourne")
    values = 10 + generate_noise(70) + 5 * np.isin(np.arange(70), [0, 25, 31, 32])
    model = pf.Forecaster(**settings).fit(days, values)
    loaded = reload_model(model)
    assert loaded.future(3).tolist() == model.future(3).tolist()
    assert_close(clone(loaded).fit(days, values).predict(days), model.predict(days))


def test_save_errors_name_the_cause_and_preserve_an_existing_file(path):
    def accumulate_rows(x):
        return np.cumsum(x, axis=0)

    class Doubled(pf.Linear):
        def forward(self, x, weight):
            return 2 * x @ weight

    X = build_table()[["size"]]
    annotated = pf.Regressor(pf.Polynomial(1)).fit(X, compute_target(build_table()))
    annotated.source = X.info
    undated = clone(annotated).fit(X, compute_target(build_table()))
    undated.when = pd.NaT
    path.write_text("earlier")
    for model, error_type, cause in [
        (
            pf.Regressor(pf.Function(accumulate_rows)).fit(x, y),
            ValueError,
            r"Function\(accumulate_rows\) cannot be traced",
        ),
        (
            pf.Forecaster(periods=None, features=pf.Function(accumulate_rows)).fit(x, y),
            ValueError,
            "accumulate_rows.*traced",
        ),
        (pf.Regressor(Doubled(1), max_iter=1).fit(x, y), ValueError, r"Doubled\(1\) is your own code"),
        (annotated, TypeError, "Regressor.source has the unsupported type method"),
        (undated, ValueError, "would not load again.*NaT"),
        (pf.Regressor(), NotFittedError, "not fitted"),
        (pf.Forecaster(), NotFittedError, "not fitted"),
        (pf.Dense(1), TypeError, "got a Dense"),
    ]:
        with pytest.raises(error_type, match=cause):
            pf.save(model, path)
    assert path.read_text() == "earlier"
