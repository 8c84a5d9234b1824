"""One replicate of the simulation study for `Regressor`: a table with a known truth, a model and its reference.

The truth is `4 exp(-3 x) + z + 1`, and the noise has a standard deviation of about 0.3.
Counts have five times that mean.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, stats
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler

import phifit as pf

MODELS = ("formula", "basis", "additive", "network", "trees", "automatic")
DESIGNS = ("uniform", "skewed", "tied", "duplicated", "grouped", "dated")
NOISES = ("constant", "proportional", "weighted", "skewed", "counts")
TRUE_PARAMETERS = {"a": 4.0, "k": 3.0, "b": 1.0, "c": 1.0}
LEVEL = 0.9
NOISE_STD = 0.3
COUNT_SCALE = 5.0
TEST_ROW_COUNT = 2000


@dataclass
class Table:
    X: pd.DataFrame
    y: np.ndarray
    mean: np.ndarray
    fit_arguments: dict


def evaluate_formula(X, a, k, b, c):
    return a * np.exp(-k * X[:, :1]) + b * X[:, 1:2] + c


def compute_truth(X, noise):
    truth = evaluate_formula(X[["x", "z"]].to_numpy(), **TRUE_PARAMETERS)[:, 0]
    return COUNT_SCALE * truth if noise == "counts" else truth


def draw_inputs(rng, row_count, design):
    x, z = rng.random((2, row_count))
    if design == "skewed":
        x = rng.lognormal(-1.5, 1, row_count)
    elif design == "tied":
        x = rng.permutation(np.arange(row_count) % 6) / 5
        z = rng.integers(0, 3, row_count) / 2
    return pd.DataFrame({"x": x, "z": z})


def draw_targets(rng, X, noise, shifts):
    """`shifts` are the effects of groups or dates, in standard deviations of the noise."""
    mean = compute_truth(X, noise)
    row_count = len(X)
    if noise == "counts":
        mean = mean * np.exp(0.2 * shifts)
        return Table(X, rng.poisson(mean).astype(float), mean, {})
    mean = mean + NOISE_STD * shifts
    stds = NOISE_STD
    arguments = {}
    if noise == "proportional":
        stds = NOISE_STD * compute_truth(X, noise) / 3
    elif noise == "weighted":
        stds = NOISE_STD * (0.5 + np.minimum(X["x"].to_numpy(), 1)) * rng.lognormal(0, 0.3, row_count)
        arguments = {"sample_weight": stds**-2}
    errors = rng.exponential(size=row_count) - 1 if noise == "skewed" else rng.normal(size=row_count)
    return Table(X, mean + stds * errors, mean, arguments)


def draw_tables(rng, row_count, design, noise):
    """Return training and test rows. Test rows are of new groups or on later dates, where the design has those."""
    if design == "duplicated":  # every row occurs three times, and at least 12 are distinct
        row_count = max(12, row_count // 3)
    X = draw_inputs(rng, row_count, design)
    X_test = draw_inputs(rng, TEST_ROW_COUNT, design)
    shifts = np.zeros(row_count)
    test_shifts = np.zeros(TEST_ROW_COUNT)
    if design == "grouped":  # z and a random effect belong to the group
        groups = np.arange(row_count) % round(2 * row_count**0.5)
        X["z"] = X["z"].to_numpy()[groups]
        shifts = rng.normal(size=row_count)[groups]
        test_shifts = rng.normal(size=TEST_ROW_COUNT)
    elif design == "dated":  # the level is a random walk, and each test row has its own future path
        fractions = np.arange(row_count) / (row_count - 1)
        horizons = rng.uniform(0.01, 0.25, TEST_ROW_COUNT)
        X["date"] = pd.Timestamp("2020") + pd.to_timedelta(600 * fractions, "D")
        X_test["date"] = pd.Timestamp("2020") + pd.to_timedelta(600 * (1 + horizons), "D")
        shifts = np.cumsum(rng.normal(0, 3 / row_count**0.5, row_count))
        test_shifts = shifts[-1] + rng.normal(0, 3 * np.sqrt(horizons))
    training = draw_targets(rng, X, noise, shifts)
    test = draw_targets(rng, X_test, noise, test_shifts)
    if design == "grouped":
        training.fit_arguments["groups"] = groups
    elif design == "duplicated":
        indexes = np.tile(np.arange(row_count), 3)
        arguments = {name: values[indexes] for name, values in training.fit_arguments.items()}
        training = Table(X.iloc[indexes], training.y[indexes], training.mean[indexes], arguments)
    return training, test


def build_model(name, columns, noise):
    scale = COUNT_SCALE if noise == "counts" else 1
    features = {
        "formula": pf.Function(evaluate_formula, a=3 * scale, k=2, b=scale / 2, c=2 * scale),
        "basis": pf.Concat(pf.Columns("x") >> pf.Spline(8), pf.Columns(*columns[1:])),
        "additive": "additive",
        "network": pf.MLP([8]),
        "trees": pf.Trees(),
        "automatic": None,
    }[name]
    return pf.Regressor(features, readout=name != "formula", loss="poisson" if noise == "counts" else "squared")


def fit_reference(name, training, noise):
    """Return the prediction function of the standard method for this kind of model."""
    X = training.X[["x", "z"]].to_numpy()
    weights = training.fit_arguments.get("sample_weight", np.ones(len(training.y)))
    if name == "formula":
        scale = COUNT_SCALE if noise == "counts" else 1
        initial_values = [3 * scale, 2, scale / 2, 2 * scale]
        values = optimize.curve_fit(
            lambda X, *p: evaluate_formula(X, *p)[:, 0], X, training.y, initial_values, weights**-0.5, maxfev=100_000
        )[0]
        return lambda X: evaluate_formula(X, *values)[:, 0]
    splines = make_pipeline(SplineTransformer(8, extrapolation="linear"), RidgeCV(np.logspace(-4, 3, 15)))
    pipeline = {
        "basis": splines,
        "additive": splines,
        "network": make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=8, solver="lbfgs", random_state=0)),
        "trees": make_pipeline(HistGradientBoostingRegressor(random_state=0)),
        "automatic": make_pipeline(RandomForestRegressor(50, min_samples_leaf=3, random_state=0)),
    }[name]
    return pipeline.fit(X, training.y, **{f"{pipeline.steps[-1][0]}__sample_weight": weights / weights.mean()}).predict


def measure_parameter_coverage(model, training, noise):
    """Return the fraction of true parameters within Student's t times their standard errors."""
    groups = training.fit_arguments.get("groups")
    dof = len(training.X.drop_duplicates()) if len(training.X) > len(np.unique(training.y)) * 2.9 else len(training.X)
    dof = dof - len(TRUE_PARAMETERS) if groups is None else groups.max()
    half_width = stats.t.ppf((1 + LEVEL) / 2, np.inf if noise == "counts" and groups is None else dof)
    scale = 1 if noise != "counts" else COUNT_SCALE if groups is None else COUNT_SCALE * np.exp(0.02)
    truth = {name: value if name == "k" else scale * value for name, value in TRUE_PARAMETERS.items()}
    return np.mean([abs(model.params_[name] - truth[name]) <= half_width * model.stderr_[name] for name in truth])


def run_table_cell(name, row_count, design, noise, seed, *, with_errors=False):
    """Return one replicate's "coverage", any "parameter_coverage" and, if asked, errors against the truth."""
    rng = np.random.default_rng([seed, row_count, DESIGNS.index(design), NOISES.index(noise)])
    training, test = draw_tables(rng, row_count, design, noise)
    with warnings.catch_warnings(action="ignore"):
        model = build_model(name, list(training.X), noise).fit(training.X, training.y, **training.fit_arguments)
        lower, upper = model.predict_interval(test.X, LEVEL)
        result = {"coverage": np.mean((lower <= test.y) & (test.y <= upper))}
        if name == "formula" and design != "dated":
            result["parameter_coverage"] = measure_parameter_coverage(model, training, noise)
        if with_errors and design != "dated":
            predict_reference = fit_reference(name, training, noise)
            x_min = training.X["x"].min()
            x_max = training.X["x"].max()
            margin = 0.05 * min(1, x_max - x_min)
            X = test.X[:200]
            regions = {"inside": X["x"].clip(x_min, x_max), "edge": np.resize([x_min, x_max], len(X))}
            regions["beyond"] = np.resize([x_min - margin, x_max + margin], len(X))
            noise_std = NOISE_STD if noise != "counts" else np.sqrt(training.y.mean())
            for region, x in regions.items():
                X_region = X.assign(x=x)
                truth = compute_truth(X_region, noise)
                result[region] = np.sqrt(np.mean((model.predict(X_region) - truth) ** 2)) / noise_std
                reference_errors = predict_reference(X_region.to_numpy()) - truth
                result[f"reference_{region}"] = np.sqrt(np.mean(reference_errors**2)) / noise_std
    return result
