"""Small models that together contain every class that a model file can store.

`python -m tests.saving.samples` writes a fixture and its expected outputs for each model that has none in the current
format version. The fixtures of a released version are never regenerated.
"""

import json
import warnings
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import phifit as pf
from phifit.saving.container import FORMAT_VERSION

FILES = Path(__file__).with_name("files")


class Decay(pf.FeatureFunction):
    def parameters(self, shape):
        return {"rate": np.full(shape, 0.5)}

    def forward(self, x, rate):
        return np.exp(-rate * x * x)


class RelativeError:
    def __call__(self, y, prediction):
        return (prediction / y - 1) ** 2

    def __repr__(self):
        return "RelativeError()"


def generate_noise(count):
    """Return pseudo-random numbers of unit variance that do not depend on NumPy's generators."""
    return np.sqrt(2) * np.sin(np.arange(count) ** 2.0)


def build_table(count=90):
    step = np.arange(count)
    return pd.DataFrame(
        {
            "size": 5 + 2 * np.sin(step),
            "load": np.where(step % 11 == 3, np.nan, step % 7 / 3),
            "colour": np.array(["red", "green", "blue"])[step % 3],
            "day": np.datetime64("2024-01-01") + step * 37 % count,
        }
    )


def compute_target(X):
    return (X["size"] + (X["colour"] == "red") + 0.3 * generate_noise(len(X)) * (X["size"] - 2.9) ** 2).to_numpy()


def fit_bases():
    X = build_table()
    size = pf.Columns("size")
    features = pf.Concat(
        (size >> pf.Concat(pf.Spline(3), pf.Hinge(1), pf.Fourier(3.0), pf.RBF(2), pf.Ramps(2))).named("size"),
        pf.Product(pf.Columns("day", "load") >> pf.Polynomial(1), size >> pf.Standardize() >> pf.Clip()),
        pf.Columns("colour") >> pf.OneHot(),
        size >> pf.GaussianProcess(2),
    )
    return pf.Regressor(features).fit(X, compute_target(X)), (X[:5],)


def fit_network():
    X = build_table()
    shared = pf.Dense(2)
    activations = pf.Sum(pf.ReLU(), pf.Sigmoid(), pf.GELU(), pf.SiLU(), pf.Softplus(), pf.Sine(), pf.Identity())
    inputs = pf.Concat(pf.Columns("colour") >> pf.Embedding(1), pf.Columns("size") >> pf.Scale())
    features = inputs >> pf.MLP([2]) >> shared >> activations >> pf.Residual(shared >> Decay()) >> pf.Dropout(0.1)
    model = pf.Classifier(features >> pf.Concat(pf.Identity(), pf.Dense(3) >> pf.LayerNorm()), max_iter=3, l2=1.0)
    return model.fit(X, np.array(["low", "middle", "high"])[np.digitize(compute_target(X), [4.5, 6.5])]), (X[:5],)


def fit_formula():
    x = np.linspace(0, 4, 30)
    curve = pf.Function(lambda x, a, rate: a * np.exp(-rate * x), a=9, rate=pf.Param(1, lower=0))
    counts = np.round(20 * np.exp(-0.6 * x) + 1.5 + generate_noise(30))
    return pf.Regressor(curve, readout=False, loss="poisson").fit(x, counts), (x[:5],)


def fit_groups():
    X = build_table()[["size", "colour"]].assign(site=np.arange(90) % 7)
    line = pf.Function(lambda x, a, b: a + b * x, a=pf.Param(0, by="site", random=True), b=pf.Param(1, by="colour"))
    return pf.Regressor(line, readout=False).fit(X, compute_target(X) + X["site"]), (X[:5],)


def build_count_fitter(loss, *, readout):
    """Return a function that fits positive counts with exposures."""

    def fit():
        x = np.linspace(0, 2, 30)
        exposure = 1.0 + np.arange(30) % 3
        counts = np.round(exposure * np.exp(2 + x + 0.5 * generate_noise(30)))
        features = pf.Identity() if readout else pf.Function(lambda x, a, rate: a * np.exp(rate * x), a=5, rate=1)
        return pf.Regressor(features, readout=readout, loss=loss).fit(x, counts, exposure=exposure), (x[:5],)

    return fit


def fit_surface():
    X = generate_noise(120).reshape(60, 2)
    surface = pf.Product(pf.Columns(0) >> pf.Spline(3), pf.Columns(1) >> pf.Spline(3))
    return pf.Regressor(surface).fit(X, np.sin(X[:, 0] * X[:, 1])), (X[:5],)


def fit_targets():
    """Two targets that share a parameter, on dated rows."""
    X = pd.DataFrame({"x": generate_noise(40), "date": pd.date_range("2024-01-01", periods=40)})
    Y = X[["x"]].to_numpy() * [2, 4] + generate_noise(120)[40:].reshape(40, 2) * [0.1, 1]
    curve = pf.Function(lambda x, a: x[:, :1] * a * np.array([1, 2]), a=1)
    return pf.Regressor(curve, readout=False).fit(X, Y), (X.assign(date=X["date"] + pd.Timedelta(days=3))[-5:],)


def fit_trees():
    X = build_table()
    return pf.Regressor(pf.Trees(4, depth=2), loss="huber", ensemble=2).fit(X, compute_target(X)), (X[:5],)


def fit_monotone():
    X = np.column_stack([np.arange(30) % 2, generate_noise(30)])
    return pf.Regressor("additive", monotone={0: "increasing"}).fit(X, X[:, 0] + X[:, 1] ** 2), (X[:5],)


def build_line_fitter(estimator, y, **options):
    x = np.linspace(0, 1, 20)
    return lambda: (estimator(pf.Polynomial(1), **options).fit(x, y(x + 0.1 * generate_noise(20))), (x[:5],))


def fit_forecaster():
    step = np.arange(120)
    days = np.datetime64("2024-01-01") + step
    X = pd.DataFrame(
        {"heat": 20 + generate_noise(120), "sale": step % 9 == 0, "shop": np.array(["a", "b", "c"])[step % 3]}
    )
    y = 50 + 3 * (step % 7 > 4) + X["heat"] + 4 * X["sale"] + 40 * (step > 80) + 0.3 * generate_noise(121)[1:]
    model = pf.Forecaster(
        periods=[timedelta(days=7)],
        features=pf.Function(lambda t: np.sin(t / 5)),
        holidays={date(2024, 2, 14): "feast"},
        events={"strike": ["2024-03-01"]},
    )
    return model.fit(days[:115], y[:115], X[:115]), (days[115:], X[115:])


def fit_panel():
    step = np.tile(np.arange(40), 3)
    keys = pd.DataFrame({"store": np.repeat([7, 7, 12], 40), "item": np.repeat(["tea", "rice", "tea"], 40)})
    price = 3 + generate_noise(120) / 4
    y = (np.repeat([3, 50, 90], 40) * (1.5 + np.sin(step * np.pi / 2)) / price).round()
    is_past = step < 37
    model = pf.Forecaster(periods=4, save_history=True)
    model.fit(step[is_past], y[is_past], price[is_past], by=keys[is_past])
    return model, (step[~is_past], price[~is_past], {"by": keys[~is_past]})


def fit_panel_peak():
    weeks = np.datetime64("2021-12-01") + 7 * np.arange(110)
    y = 20 + generate_noise(110) + 40 * (np.arange(110) % 52 == 3)
    model = pf.Forecaster().fit(weeks[:105], y[:105], by=np.zeros(105, int))
    return model, (weeks[105:], {"by": np.zeros(5, int)})


def fit_imported():
    network = pf.import_onnx(Path(__file__).parents[1] / "importing" / "files" / "sklearn_regressor.onnx")
    X = 5 + generate_noise(60).reshape(20, 3)
    return pf.Regressor(network, readout=False, max_iter=2).fit(X, X[:, 0]), (X[:5],)


def fit_business_months():
    dates = pd.date_range("2023", periods=20, freq="BME").to_numpy()
    return pf.Forecaster(periods=None).fit(dates[:18], 10 + generate_noise(18)), (dates[18:],)


def fit_spikes():
    step = np.arange(400)
    y = 10 + np.sin(step * np.pi / 40) + 8 * (step % 80 == 13) + 0.1 * generate_noise(400)
    return pf.Forecaster(periods=[80, 1000], save_history=True).fit(step, y), (np.arange(410, 415),)


def fit_weekly_series(is_closed):
    """A daily series that is zero where `is_closed(step)`."""
    step = np.arange(280)
    days = np.datetime64("2024-01-01") + step
    y = np.where(is_closed(step), 0, 200 + 20 * (step % 7 > 4) + 3 * generate_noise(280))
    return pf.Forecaster(periods=[timedelta(days=7)]).fit(days[:275], y[:275]), (days[275:],)


def fit_new_shape():
    """A peak on the last business day of each month, and a weekly shape that changes near the end."""
    step = np.arange(280)
    days = pd.bdate_range("2024", periods=280)
    y = 50 + 40 * days.is_month_end + 2 * np.where(step < 250, step % 5, 4 - step % 5) + 0.5 * generate_noise(280)
    return pf.Forecaster().fit(days[:275], y[:275]), (days[275:],)


def fit_sequences():
    """Sequences of unequal length."""
    X = [generate_noise(40 + i)[-2 * (4 + i % 3) :].reshape(-1, 2) for i in range(24)]
    cell = pf.Recurrent(pf.Dense(1) >> Decay(), 1, truncate=2)
    recurrent_layers = pf.Graph(a=pf.RNN(1), b=pf.GRU(1), c=pf.LSTM(1), d=(cell, "a * b + c")) >> pf.Last()
    features = pf.Conv1D(2, 3) >> pf.Concat(recurrent_layers, pf.GlobalPool())
    return pf.Regressor(features, max_iter=2, l2=1.0).fit(X, [x[-1, 0] for x in X]), (X[:3],)


def fit_images():
    X = generate_noise(20 * 16).reshape(20, 4, 4, 1)
    pools = pf.Concat(pf.MaxPool(2), pf.AveragePool(2)) >> pf.Flatten()
    features = pf.Conv2D(1, 2) >> pools >> pf.Linear(2, mask=np.tri(8, 2))
    return pf.Classifier(features, max_iter=2, l2=1.0).fit(X, X[:, 0, 0, 0] > 0), (X[:3],)


def fit_dynamics():
    u = pd.DataFrame({"valve": generate_noise(80), "pressure": 1e5 + generate_noise(160)[80:]})
    y = np.zeros(80)
    for t in range(1, 80):
        y[t] = 0.6 * y[t - 1] + np.tanh(2 * u["valve"][t - 1])
    return pf.Dynamics(order=1, width=2).fit(u, 1e5 + y), (u[:30], 1e5 + y[:20])


def fit_durations():
    X = build_table()[["day"]].assign(wait=pd.to_timedelta(np.arange(90) % 13, "h"))
    return pf.Regressor(pf.Identity()).fit(X, X["wait"].dt.seconds / 3600 + 0.1 * generate_noise(90)), (X[:5],)


def fit_annotated():
    """Explicit knots, a known `sigma` and user attributes."""
    x = np.linspace(0, 4, 30)
    features = pf.Concat(pf.Ramps([0, 1, 4]), pf.Hinge([2.0]), pf.Spline([0, 3, 4]), pf.RBF([1.0, 3.0]))
    model = pf.Regressor(features, l2=0.01).fit(x, 50 * np.sin(x) + 5 * generate_noise(30), sigma=5.0)
    model.notes = {"author": "Ada", "limits": [0, np.inf]}
    model.features_.version = 3
    return model, (x[:5],)


def fit_streaming():
    """Adam's moment estimates after one batch."""
    x = np.linspace(0, 4, 30)
    return pf.Regressor(pf.MLP([2]), batch_size=8).partial_fit(x, np.sin(x)), (x[:5],)


def fit_monthly():
    """Month starts in a named time zone."""
    months = pd.date_range("2020-01-01", periods=40, freq="MS", tz="Europe/Berlin")
    y = 20 + 0.1 * np.arange(40) + 0.3 * generate_noise(40)
    return pf.Forecaster(periods=None).fit(months[:36], y[:36]), (months[36:],)


def fit_ode():
    t = np.linspace(0, 6, 30)
    ode = pf.ODE(
        lambda t, y, rate, source: [source(y[0]) - rate * y[0]],
        initial_state=[pf.Param(1)],
        doses=[(3, 0, "dose")],
        rate=pf.Param(0.5, fixed=True),
        source=pf.Dense(1),
    )
    y = 2 * np.exp(-t) + (t >= 3) * np.exp(3 - t) + 0.01 * np.sin(40 * t)
    X = pd.DataFrame({"t": t, "dose": 1.0})
    return pf.Regressor(ode, readout=False).fit(X, y), (X[::7],)


def fit_weighted_targets():
    t = np.linspace(0, 4, 8)
    ode = pf.ODE(lambda t, y, rate: [-rate * y[0], rate * y[0]], initial_state=[1, 0], rate=1)
    y = ode(t) + np.random.default_rng(0).normal(0, [0.01, 0.05], (8, 2))
    return pf.Regressor(ode, readout=False).fit(t, y), (t[::3, None],)


def fit_derivative():
    x = np.linspace(0, 3, 30)
    network = pf.MLP([2]) >> pf.Dense(1)
    Y = np.column_stack([np.where(x < 1, np.sin(x), np.nan), np.cos(x)]) + 0.01 * generate_noise(30)[:, None]
    return pf.Regressor(pf.Concat(network, pf.Derivative(network)), readout=False, max_iter=5).fit(x, Y), (x[:5],)


SAMPLES = {
    "derivative": fit_derivative,
    "custom_loss": build_line_fitter(pf.Regressor, lambda x: 2 + x**2, loss=RelativeError()),
    "multilabel": build_line_fitter(pf.Classifier, lambda x: np.column_stack([x > 0.3, x < 0.6])),
    "ode": fit_ode,
    "weighted_targets": fit_weighted_targets,
    "annotated": fit_annotated,
    "streaming": fit_streaming,
    "monthly": fit_monthly,
    "durations": fit_durations,
    "bases": fit_bases,
    "network": fit_network,
    "formula": fit_formula,
    "groups": fit_groups,
    "surface": fit_surface,
    "targets": fit_targets,
    "trees": fit_trees,
    "monotone": fit_monotone,
    "logistic": build_line_fitter(pf.Classifier, lambda x: x > 0.5),
    "poisson": build_line_fitter(pf.Regressor, lambda x: np.round(np.exp(2 * x)), loss="poisson"),
    **{loss: build_count_fitter(loss, readout=True) for loss in ("gamma", "tweedie", "negative_binomial")},
    **{f"{loss}_rate": build_count_fitter(loss, readout=False) for loss in ("gamma", "tweedie", "negative_binomial")},
    "quantile": build_line_fitter(pf.Regressor, lambda x: np.column_stack([x, -x]), loss="quantile", quantile=0.8),
    "forecaster": fit_forecaster,
    "imported": fit_imported,
    "panel": fit_panel,
    "panel_peak": fit_panel_peak,
    "spikes": fit_spikes,
    "closed_sundays": lambda: fit_weekly_series(lambda step: (step > 200) & (step % 7 == 6)),
    "discontinued": lambda: fit_weekly_series(lambda step: step > 240),
    "stockouts": lambda: fit_weekly_series(lambda step: np.random.default_rng(0).random(len(step)) < 0.3),
    "business_months": fit_business_months,
    "new_shape": fit_new_shape,
    "sequences": fit_sequences,
    "images": fit_images,
    "dynamics": fit_dynamics,
}


@cache
def fit_sample(name):
    """Return a fitted model and the arguments of a prediction, which may end with a dict of keywords."""
    with warnings.catch_warnings(action="ignore"):
        return SAMPLES[name]()


def compute_outputs(model, arguments, methods=None):
    """Return the output of `methods`, by default of each prediction method that `model` has, by name."""
    methods = methods or [
        "predict_proba" if hasattr(model, "classes_") else "predict",
        "predict_interval",
        "components",
        "gradient",
    ]
    *arguments, keywords = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
    outputs = {name: getattr(model, name)(*arguments, **keywords) for name in methods if hasattr(model, name)}
    return {name: np.asarray(output).tolist() for name, output in outputs.items()}


if __name__ == "__main__":
    directory = FILES / f"version-{FORMAT_VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    for name in SAMPLES:
        if not (path := directory / f"{name}.phifit").exists():
            pf.save(fit_sample(name)[0], path)
            path.with_suffix(".json").write_text(json.dumps(compute_outputs(*fit_sample(name))) + "\n")
