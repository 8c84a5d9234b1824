"""End-to-end fits with `device="cuda"`, compared with the same fits on the CPU."""

import pickle
import sys

import jax
import numpy as np
import pytest

import phifit as pf
from phifit.engine import predictor
from phifit.engine.device import minibatch, program, runtime
from phifit.solvers import problem
from phifit.solvers.penalty import Penalty
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def table(rng):
    X = rng.uniform(-1, 1, (250, 2)) + np.array([1e6, 0])
    return X, np.sin(3 * X[:, 1]) + X[:, 0] - 1e6 + rng.normal(0, 0.1, 250)


def predict_on_both_devices(model, X, y, **arguments):
    """Return the predictions of a fit on the GPU and of a fit on the CPU."""
    predictions = []
    for device in ("cpu", "cuda"):
        model.set_params(device=device, n_jobs=1).fit(X, y, **arguments)
        predictions.append(getattr(model, "predict_proba", model.predict)(X))
    assert model.report_.executor == "cuda"
    return predictions[::-1]


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (pf.Spline(40), {"solver": "linear"}),
        (pf.MLP([4], "tanh"), {"solver": "lm", "max_iter": 5}),
        (pf.MLP([4], "tanh"), {"solver": "lbfgs", "max_iter": 8, "l2": 0.1}),
        (pf.MLP([4], "tanh"), {"solver": "adam", "max_iter": 12, "dtype": "float64"}),
        (pf.MLP([4], "tanh"), {"solver": "adam", "max_iter": 5}),
    ],
    ids=["linear", "lm", "lbfgs", "adam", "adam in float32"],
)
def test_each_solver_matches_cpu(features, options, table, cuda, rng):
    model = pf.Regressor(features, **options)
    result, expected = predict_on_both_devices(model, *table, sample_weight=rng.integers(3, size=250))
    assert_close(result, expected, 1e-8 if model.report_.dtype == "float64" else 1e-4)


def test_large_matrix_is_factored_on_device(table, cuda, monkeypatch):
    """The marginal likelihood reads the factor's traces, and a smooth penalty has entries off the diagonal."""
    factored = []
    factor = problem.DeviceGramMatrix.factorize
    monkeypatch.setattr(problem, "_MIN_GPU_MATRIX_SIZE", 1)
    monkeypatch.setattr(
        problem.DeviceGramMatrix, "factorize", lambda *arguments: factored.append(factor(*arguments)) or factored[-1]
    )
    X, y = table
    assert_close(
        *predict_on_both_devices(pf.Classifier(pf.Spline(5), solver="lm", max_iter=6), X, np.digitize(y, [-0.5, 0.5])),
        1e-8,
    )
    assert factored


def test_indefinite_matrix_raises_on_device(cuda):
    penalty = Penalty.from_priors(2, [], 0.0, is_tunable=False)
    matrix = problem.DeviceGramMatrix(np.array([[1.0, np.nan], [2, 1]]))
    with pytest.raises(np.linalg.LinAlgError):
        matrix.factorize(penalty, np.zeros(2))
    factor = matrix.factorize(penalty, np.full(2, 2.0))
    expected = np.array([[3.0, 2], [2, 3]])
    assert_close(factor.solve(expected[0]), [1, 0])
    assert factor.compute_log_determinant() == pytest.approx(np.log(5))


def test_convolution_recurrence_and_clipping_match_cpu(cuda, rng):
    X = [rng.normal(size=(length, 2)) for length in rng.integers(4, 8, 40)]
    features = pf.Conv1D(3, 3) >> pf.RNN(3, clip=0.01) >> pf.Last()
    model = pf.Classifier(features, max_iter=3, batch_size=16, dtype="float64")
    assert_close(*predict_on_both_devices(model, X, [sequence[-1, 0] > 0 for sequence in X]), 1e-8)


def test_embeddings_and_bounds_match_cpu(cuda, rng):
    X = np.c_[rng.integers(5, size=100), rng.uniform(size=100)]
    features = pf.Concat(pf.Columns(0) >> pf.Embedding(2), pf.Columns(1) >> pf.Spline(5, monotone=True))
    model = pf.Regressor(features, solver="adam", max_iter=8, dtype="float64")
    assert_close(*predict_on_both_devices(model, X, X[:, 0] % 2 + np.sin(6 * X[:, 1])), 1e-8)
    assert model.coef_[2:].min() == 0


def test_dropout_shrinks_coefficient_by_keep_probability(cuda, rng):
    """Independent unit-mean masks act as a ridge penalty that scales the coefficient by the keep probability."""
    x = rng.normal(size=32)
    model = pf.Regressor(pf.Dropout(0.3), l2=0, max_iter=1000, tol=0, early_stopping=False, device=cuda)
    assert model.fit(x, x).coef_[0] == pytest.approx(0.7, abs=0.02)


def test_partial_fit_preserves_adam_moments(table, cuda):
    models = [pf.Regressor(pf.MLP([4], "tanh"), dtype="float64", device=device) for device in ("cpu", cuda)]
    for model in models:
        for part in np.array_split(np.arange(250), 3):
            model.partial_fit(*(array[part] for array in table))
    assert_close(*(model.predict(table[0]) for model in models), 1e-8)


def test_threaded_ensemble_matches_cpu_and_refit_compiles_nothing(table, cuda, compilations):
    X, y = table
    model = pf.Regressor(pf.MLP([4], "tanh"), solver="adam", max_iter=3, ensemble=2, dtype="float64")
    expected = model.fit(X, y).predict(X)
    assert_close(model.set_params(device=cuda, n_jobs=2).fit(X, y).predict(X), expected, 1e-8)
    compilations.clear()
    model.set_params(random_state=1).fit(3 * X[:240], y[:240] - 7)
    assert not compilations


def test_automatic_model_reports_cpu_tree_fitting(cuda, rng):
    X = rng.uniform(-1, 1, (24, 7))
    model = pf.Regressor()
    result, expected = (model.set_params(device=device).fit(X, X[:, 0] > 0).predict(X) for device in ("cpu", cuda))
    assert_close(result, expected, 1e-6)
    assert "The trees were grown on the CPU." in model.report_.notes


@pytest.mark.parametrize("reason", ["max_time", "interrupted"])
def test_fit_terminates_within_epoch(reason, table, cuda, monkeypatch):
    calls = []
    gather = minibatch.gather

    def record_call(*arguments):
        calls.append(None)
        if len(calls) == 3 and reason == "interrupted":
            raise KeyboardInterrupt  # a job in the background ignores the signal itself
        if len(calls) == 3:
            monkeypatch.setattr("phifit.solvers.loop.Deadline.has_time_left", lambda _: False)
        return gather(*arguments)

    monkeypatch.setattr(minibatch, "gather", record_call)
    monkeypatch.setattr(minibatch, "_PROGRESS_INTERVAL", 0)
    model = pf.Regressor(pf.MLP([4], "tanh"), solver="adam", batch_size=1, device=cuda)
    with pytest.raises(KeyboardInterrupt) if reason == "interrupted" else pytest.warns(match="ran out of time"):
        model.fit(*table)
    assert (model.report_.reason, model.n_iter_, len(calls)) == (reason, 0, 3)
    assert np.isfinite(model.predict(table[0])).all()


def test_only_large_predictions_run_on_gpu(table, cuda, monkeypatch):
    lengths = []
    run = program.DeviceProgram.__call__
    X, y = table
    monkeypatch.setattr(
        program.DeviceProgram, "__call__", lambda *arguments: lengths.append(len(arguments[2])) or run(*arguments)
    )
    monkeypatch.setattr(predictor, "_MIN_GPU_COST", 2e5)
    model = pf.Regressor(pf.MLP([40, 40], "tanh"), solver="linear").fit(X, y)
    expected = model.predict(X)
    model.set_params(device=cuda)
    assert_close(model.predict(X[:40]), expected[:40])
    assert_close(model.predict(X), expected)
    assert_close(pickle.loads(pickle.dumps(model)).predict(X[:200]), expected[:200])
    assert_close(model.set_params(device="cpu").predict(X), expected)
    assert lengths == [250, 200]


def test_loaded_model_needs_no_gpu(table, cuda, tmp_path, monkeypatch):
    model = pf.Regressor(device=cuda, features=pf.Identity()).fit(*table)
    expected = model.predict(table[0])
    pf.save(model, tmp_path / "model.phifit")
    monkeypatch.setattr(runtime, "get_gpu", pytest.fail)
    loaded = pf.load(tmp_path / "model.phifit")
    assert (model.device, loaded.device, loaded.report_.executor) == ("cuda", "cpu", "cuda")
    assert_close(loaded.predict(table[0]), expected)


def test_untraced_code_error_names_function(cuda):
    def running_total(x, a):
        return a * np.cumsum(x)

    x = np.arange(9.0)
    model = pf.Regressor(pf.Function(running_total, a=1.0), readout=False, device=cuda)
    with pytest.raises(ValueError, match=r"device='cuda' cannot run this model: .*running_total"):
        model.fit(x, x)
    model.set_params(device="cpu").fit(x, x).set_params(device=cuda)
    with pytest.raises(ValueError, match=r"device='cuda' cannot run this model: .*running_total"):
        model.predict(x)


@pytest.mark.parametrize("estimator", [pf.Regressor, pf.Classifier])
@pytest.mark.parametrize("missing", ["JAX", "GPU"])
def test_missing_requirement_is_reported_before_reading_data(missing, estimator, monkeypatch):
    def raise_unknown_backend(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    monkeypatch.setattr(runtime, "get_gpu", runtime.get_gpu.__wrapped__)
    monkeypatch.setattr(jax, "local_devices", raise_unknown_backend)
    if missing == "JAX":
        monkeypatch.setitem(sys.modules, "jax", None)
    fitted = estimator(pf.Identity()).fit([0, 1, 2, 3], [0, 1, 0, 1]).set_params(device="cuda")
    for call in (lambda: estimator(device="cuda").fit(None, None), lambda: fitted.predict([1])):
        with pytest.raises(ImportError if missing == "JAX" else RuntimeError, match=r"'cuda' needs.*'cuda' extra"):
            call()


@pytest.mark.parametrize("device", ["gpu", "cuda:0", None, 0])
def test_unknown_device_is_rejected(device):
    with pytest.raises(ValueError, match=r"device must be one of \['cpu', 'cuda'\]"):
        pf.Regressor(device=device).fit([0, 1], [0, 1])
