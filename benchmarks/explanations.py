"""The speed and the error of the automatic model's Shapley values, and the cost of monotone constraints.

python benchmarks/explanations.py [ROWS]
"""

import sys

import numpy as np
from harness import print_header, print_table, time_call
from scipy.special import comb

import phifit as pf

_COLUMN_COUNT = 8
_TEST_ROW_COUNT = 3000
_ENUMERATED_ROW_COUNT = 10
_DIRECTIONS = {0: "increasing", 1: "increasing", 3: "increasing", 4: "decreasing"}


def generate_rows(row_count, seed):
    """Return a variant of Friedman's first function that obeys `_DIRECTIONS`, with unit noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((row_count, _COLUMN_COUNT))
    y = 10 * np.sin(np.pi / 2 * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] - 5 * X[:, 4]
    return X, y + rng.normal(size=row_count)


def enumerate_shapley_values(model, row):
    """Return the exact values against the model's background, from all coalitions."""
    coalitions = (np.arange(2**_COLUMN_COUNT)[:, None] >> np.arange(_COLUMN_COUNT) & 1).astype(bool)
    background = model.model_.explainer.background
    mixed = np.where(coalitions[:, None], row, background.rows)
    worths = background.compute_mean(model.predict(mixed.reshape(-1, _COLUMN_COUNT)).reshape(len(coalitions), -1).T)
    other_counts = coalitions.sum(axis=1, keepdims=True) - coalitions
    return worths @ (np.where(coalitions, 1, -1) / (_COLUMN_COUNT * comb(_COLUMN_COUNT - 1, other_counts)))


def measure_model(monotone, X, y):
    X_test, y_test = generate_rows(_TEST_ROW_COUNT, 1)
    fit_seconds, model = time_call(lambda: pf.Regressor(monotone=monotone).fit(X, y))
    seconds, values = time_call(lambda: model.compute_shap_values(X_test))
    exact = np.array([enumerate_shapley_values(model, row) for row in X_test[:_ENUMERATED_ROW_COUNT]])
    error = np.linalg.norm(values.to_numpy()[:_ENUMERATED_ROW_COUNT, :-1] - exact) / np.linalg.norm(exact)
    rmse = np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2))
    name = "monotone" if monotone else "unconstrained"
    return name, f"{rmse:.3f}", f"{fit_seconds:.1f} s", f"{_TEST_ROW_COUNT / seconds:,.0f}", f"{error:.1%}"


if __name__ == "__main__":
    X, y = generate_rows(int(sys.argv[1]) if sys.argv[1:] else 2000, 0)
    print_header()
    print_table(
        f"The automatic model on {len(X):,} rows of {_COLUMN_COUNT} columns. The first call's setup is included.",
        ["Model", "Test RMSE", "Fit", "Explained rows a second", "Relative error of Shapley values"],
        (measure_model(monotone, X, y) for monotone in (None, _DIRECTIONS)),
    )
