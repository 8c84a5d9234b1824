"""The workloads in scikit-learn."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer
from workloads import PERIOD

ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "logistic"}


def build_network(workload):
    return (MLPClassifier if workload.class_count else MLPRegressor)(
        hidden_layer_sizes=workload.hidden_widths,
        activation=ACTIVATIONS[workload.activation],
        solver=workload.solver,
        alpha=0,
        batch_size=workload.batch_size or "auto",
        learning_rate_init=workload.learning_rate,
        max_iter=workload.iterations,
        max_fun=10 * workload.iterations,
        n_iter_no_change=workload.iterations,
        tol=0,
        random_state=workload.seed,
    )


def build_pipelines(workload):
    """Return the pipelines that can fit the fixed basis of `workload`, by name."""
    if workload.class_count:
        solvers = ("lbfgs", "newton-cholesky")
        return {
            f"scikit-learn {name}": make_pipeline(*_build_basis(workload), LogisticRegression(solver=name))
            for name in solvers
        }
    pipelines_by_name = {"scikit-learn": make_pipeline(*_build_basis(workload), Ridge())}
    if workload.basis == "spline":
        pipelines_by_name["scikit-learn sparse"] = make_pipeline(*_build_basis(workload, sparse=True), Ridge())
    return pipelines_by_name


def _build_basis(workload, sparse=False):
    def make_transformers(expand):
        return [FunctionTransformer(lambda X: expand(np.asarray(X)[:, :, None]).reshape(len(X), -1))]

    harmonics = 2 * np.pi / PERIOD * np.arange(1, workload.basis_size + 1)
    knots = np.linspace(-(3**0.5), 3**0.5, workload.basis_size + 2)[1:-1]
    return {
        "identity": [],
        "polynomial": make_transformers(lambda x: x.repeat(workload.basis_size, axis=2).cumprod(axis=2)),
        "fourier": make_transformers(lambda x: np.concatenate([np.sin(x * harmonics), np.cos(x * harmonics)], axis=2)),
        "hinge": make_transformers(lambda x: np.maximum(x - knots, 0)),
        "spline": [SplineTransformer(n_knots=workload.basis_size, sparse_output=sparse)],
        "rbf": [
            KMeans(workload.basis_size, n_init=1, max_iter=20, random_state=workload.seed),
            FunctionTransformer(lambda distance: np.exp(-(distance**2) / (2 * workload.input_count))),
        ],
    }[workload.basis]
