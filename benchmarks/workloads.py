"""A library-independent specification of a fit, with its simulated data and its loss."""

from dataclasses import dataclass

import numpy as np

import phifit as pf

PERIOD = 4.0


class Snake(pf.FeatureFunction):
    """An example of a custom layer: an activation with one parameter per unit."""

    def parameters(self, shape):
        return {"amplitude": np.ones(shape)}

    def forward(self, x, amplitude):
        return x + amplitude * np.sin(x) ** 2


@dataclass(frozen=True)
class Workload:
    solver: str
    row_count: int
    input_count: int
    hidden_widths: tuple[int, ...] = ()
    activation: str = "tanh"
    basis: str | None = None  # used instead of a network
    basis_size: int = 10  # the basis's knots, centres, order or degree
    output_count: int = 1
    class_count: int = 0  # 0 for regression
    dtype: str = "float64"
    iterations: int | None = None  # epochs for Adam
    batch_size: int | None = None
    learning_rate: float = 3e-3  # the peak of Adam's schedule
    l2: float | str = 0.0
    as_frame: bool = False
    core_count: int | None = None
    seed: int = 0

    @property
    def widths(self):
        return (self.input_count, *self.hidden_widths, self.class_count if self.class_count > 2 else self.output_count)

    def make_data(self):
        """Return X and a smooth, slightly noisy y. Both are standardized, as the peer libraries require."""
        rng = np.random.default_rng(self.seed)
        X = rng.uniform(-(3**0.5), 3**0.5, (self.row_count, self.input_count))
        column_count = self.class_count or self.output_count
        y = np.sin(X @ rng.normal(size=(self.input_count, column_count)) / self.input_count**0.5)
        y += 0.5 * np.cos(3 * X[:, np.arange(column_count) % self.input_count])
        y += (0.3 if self.class_count else 0.02) * rng.normal(size=y.shape)
        y = ((y - y.mean(axis=0)) / y.std(axis=0)).astype(self.dtype)
        X = X.astype(self.dtype, copy=False)
        if self.as_frame:
            import pandas as pd

            X = pd.DataFrame(X).add_prefix("x")
        return X, y.argmax(axis=1) if self.class_count else y.squeeze()

    def compute_loss(self, prediction, y):
        """Return the mean squared error, or the log loss of class probabilities."""
        prediction = np.asarray(prediction, dtype=float)
        if self.class_count:
            return -np.log(prediction[np.arange(len(y)), y].clip(1e-15)).mean()
        return np.mean((prediction.reshape(y.shape) - y) ** 2)

    def build_features(self):
        if self.basis is None:
            return pf.MLP(self.hidden_widths, Snake() if self.activation == "snake" else self.activation)
        trainable = self.solver == "lm"
        return {
            "identity": pf.Identity,
            "polynomial": lambda: pf.Polynomial(self.basis_size),
            "fourier": lambda: pf.Fourier(PERIOD, self.basis_size, trainable=trainable),
            "hinge": lambda: pf.Hinge(self.basis_size, trainable=trainable),
            "spline": lambda: pf.Spline(self.basis_size, trainable=trainable),
            "rbf": lambda: pf.RBF(self.basis_size, trainable=trainable),
        }[self.basis]()

    def build_estimator(self):
        return (pf.Classifier if self.class_count else pf.Regressor)(
            self.build_features(),
            solver=self.solver,
            l2=self.l2,
            max_iter=self.iterations,
            tol=0 if self.iterations else None,
            early_stopping=False,
            batch_size=self.batch_size or "auto",
            learning_rate=self.learning_rate,
            dtype=self.dtype,
            random_state=self.seed,
            verbose=False,
        )


def prepare_fit(estimator, X, y):
    """Return a function that fits `estimator` from scratch and returns its prediction function."""
    return lambda: getattr(estimator.fit(X, y), "predict_proba", estimator.predict)
