"""The workloads in JAX. Each prepared fit caches its compiled code, so at most its first call compiles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy.optimize import least_squares, minimize
from sklearn.cluster import KMeans
from workloads import PERIOD

jax.config.update("jax_platforms", "cpu")

_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "sine": jnp.sin,
}


class Network:
    def __init__(self, workload):
        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        self.workload = workload
        rng = np.random.default_rng(workload.seed)
        self.initial_layers = []
        for input_width, width in zip(workload.widths, workload.widths[1:], strict=False):
            layer = [rng.normal(size=(input_width, width)) / input_width**0.5, np.zeros(width)]
            layer += [np.ones(width)] if workload.activation == "snake" else []
            self.initial_layers.append([jnp.asarray(array, workload.dtype) for array in layer])

    def compute_outputs(self, layers, x):
        for weight, bias, *amplitude in layers[:-1]:
            x = x @ weight + bias
            x = x + amplitude[0] * jnp.sin(x) ** 2 if amplitude else _ACTIVATIONS[self.workload.activation](x)
        return x @ layers[-1][0] + layers[-1][1]

    def compute_loss(self, layers, x, y):
        outputs = self.compute_outputs(layers, x)
        if self.workload.class_count == 2:
            return optax.sigmoid_binary_cross_entropy(outputs[:, 0], y).mean()
        if self.workload.class_count:
            return optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()
        return ((outputs - y.reshape(outputs.shape)) ** 2).mean()

    def predict(self, layers, X):
        outputs = self.compute_outputs(layers, np.asarray(X))
        if self.workload.class_count == 2:
            return jax.nn.sigmoid(outputs * np.array([-1, 1]))
        return jax.nn.softmax(outputs) if self.workload.class_count else outputs


def prepare_adam(workload, X, y):
    """Return a fit that runs all steps in one precompiled `scan`, with phifit's linear learning-rate decay."""
    network = Network(workload)
    optimizer = optax.scale_by_adam()
    used_row_count = workload.row_count // workload.batch_size * workload.batch_size

    @jax.jit
    def run_steps(layers, X, y, batches, rates):
        def run_step(state, item):
            layers, optimizer_state = state
            indexes, rate = item
            direction, optimizer_state = optimizer.update(
                jax.grad(network.compute_loss)(layers, X[indexes], y[indexes]), optimizer_state
            )
            return (jax.tree.map(lambda value, update: value - rate * update, layers, direction), optimizer_state), None

        return jax.lax.scan(run_step, (layers, optimizer.init(layers)), (batches, rates))[0][0]

    def make_arguments():
        order = np.tile(np.arange(workload.row_count), (workload.iterations, 1))
        np.random.default_rng(workload.seed).permuted(order, axis=1, out=order)
        batches = order[:, :used_row_count].astype(np.int32).reshape(-1, workload.batch_size)
        rates = np.linspace(workload.learning_rate, 0, len(batches), endpoint=False, dtype=workload.dtype)
        return network.initial_layers, np.asarray(X), y, batches, rates

    compiled = run_steps.lower(*make_arguments()).compile()
    return lambda: partial(network.predict, jax.block_until_ready(compiled(*make_arguments())))


def prepare_lbfgs(workload, X, y):
    """Return a fit by SciPy's L-BFGS on a compiled gradient."""
    network = Network(workload)
    initial_theta, unflatten = ravel_pytree(network.initial_layers)
    compute_loss_and_gradient = jax.jit(
        jax.value_and_grad(lambda theta, X, y: network.compute_loss(unflatten(theta), X, y))
    )

    def fit():
        data = jax.device_put((np.asarray(X), y))

        def evaluate_objective(theta):
            loss, gradient = compute_loss_and_gradient(theta.astype(workload.dtype), *data)
            return float(loss), np.asarray(gradient, dtype=float)

        options = {"maxiter": workload.iterations, "ftol": 0, "gtol": 0}
        theta = minimize(
            evaluate_objective, np.array(initial_theta, dtype=float), jac=True, method="L-BFGS-B", options=options
        ).x
        return lambda X: network.predict(unflatten(theta.astype(workload.dtype)), X)

    return fit


def prepare_trainable_basis(workload, X, y):
    """Return a joint fit of a basis and its readout, by SciPy's `least_squares` on a compiled Jacobian."""
    jax.config.update("jax_enable_x64", True)
    expand_basis, initialize_basis = _get_basis_functions(workload)
    basis_parameters = initialize_basis(X)
    initial_theta, unflatten = ravel_pytree(
        (basis_parameters, np.zeros(expand_basis(basis_parameters, X[0]).size), 0.0)
    )

    def predict_row(theta, x):
        basis_parameters, weights, intercept = unflatten(theta)
        return expand_basis(basis_parameters, x).ravel() @ weights + intercept

    predict, jacobian = (jax.jit(jax.vmap(f, (None, 0))) for f in (predict_row, jax.grad(predict_row)))

    def fit():
        theta = np.array(initial_theta)
        initial_basis_theta = ravel_pytree(initialize_basis(X))[0]
        theta[: len(initial_basis_theta)] = initial_basis_theta
        result = least_squares(
            lambda theta: np.asarray(predict(theta, X)) - y,
            theta,
            lambda theta: np.asarray(jacobian(theta, X)),
            max_nfev=workload.iterations,
        )
        return partial(predict, result.x)

    return fit


def _get_basis_functions(workload):
    """Return the function that expands one row, and the function that initializes the basis's parameters."""

    def expand_rbf(basis_parameters, x):
        return jnp.exp(-0.5 * (((x - basis_parameters[0]) / basis_parameters[1]) ** 2).sum(axis=1))

    def initialize_rbf(X):
        centres = KMeans(workload.basis_size, n_init=1, max_iter=20, random_state=workload.seed).fit(X).cluster_centers_
        return centres, np.full(centres.shape, 4 * workload.basis_size ** (-1 / workload.input_count))

    def expand_hinges(knots, x):
        return jax.nn.relu(x - knots)

    def expand_cubics(knots, x):  # truncated powers span the same curves as B-splines
        return jnp.vstack([x, x**2, x**3, expand_hinges(knots, x) ** 3])

    def expand_fourier(period, x):
        angle = 2 * np.pi * np.arange(1, workload.basis_size + 1)[:, None] * x / period
        return jnp.vstack([jnp.sin(angle), jnp.cos(angle)])

    def make_knot_initializer(knot_count):
        return lambda X: np.quantile(X, np.linspace(0, 1, knot_count + 2)[1:-1], axis=0)

    return {
        "rbf": (expand_rbf, initialize_rbf),
        "hinge": (expand_hinges, make_knot_initializer(workload.basis_size)),
        "spline": (expand_cubics, make_knot_initializer(workload.basis_size - 2)),
        "fourier": (expand_fourier, lambda X: np.full(workload.input_count, PERIOD)),
    }[workload.basis]
