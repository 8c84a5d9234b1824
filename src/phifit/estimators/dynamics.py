"""`Dynamics`: the scikit-learn adapter of `dynamics.model.DynamicsModel`."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from phifit.dynamics.model import DynamicsModel, fit_dynamics_model
from phifit.dynamics.recordings import is_recording_list, read_signals
from phifit.features.base import require_count
from phifit.features.seeding import create_generator
from phifit.fitting.options import FitOptions, require_probability
from phifit.graph.node import Array
from phifit.solvers.loop import Deadline


class Dynamics(BaseEstimator):  # type: ignore[misc]
    """Nonlinear system identification from evenly sampled recordings of inputs and outputs.

    The model is a trimmed mean of several state-space systems, each linear plus one hidden layer. They are trained
    on their free-run simulation error rather than on one-step-ahead predictions.

    Parameters
    ----------
    order : int, optional
        The number of states of each system. By default it is selected from the data.
    width : int, optional
        The number of hidden units. 0 gives a linear system. By default it is selected from the data.
    max_time : float, optional
        A time limit in seconds, after which the best systems so far are kept.
    n_jobs : int, optional
        The number of threads, by default the cores that the process may use. It does not affect the result.
    random_state : int, optional
        The seed of the initial hidden weights.
    verbose : "auto" or bool
        "auto" shows progress on a terminal or in a notebook.

    Attributes
    ----------
    n_initial_ : int
        The number of initial output samples from which the state is estimated.
    orders_ : list of int
        The number of states of each system.
    rmse_ : ndarray
        Each output's simulation error on the training recordings.
    n_features_in_, n_outputs_ : int
        The numbers of input and output channels.
    model_ : DynamicsModel
        The whole fitted state.

    Examples
    --------
    >>> from scipy.signal import lfilter
    >>> u = np.random.default_rng(0).normal(size=300)
    >>> model = pf.Dynamics(order=1, width=0).fit(u, lfilter([0, 1], [1, -0.5], u))
    >>> model.predict(np.r_[0, 8, 0, 0, 0])[2:].round(2)
    array([8., 4., 2.])
    """

    def __init__(
        self,
        *,
        order: int | None = None,
        width: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.order = order
        self.width = width
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def n_initial_(self) -> int:
        """The number of initial output samples from which the state is estimated."""
        return self._get_model().warmup_length

    @property
    def orders_(self) -> list[int]:
        """The number of states of each system."""
        return [system.order for system in self._get_model().ensemble.systems]

    @property
    def rmse_(self) -> Array:
        """Each output's simulation error on the training recordings."""
        return self._get_model().rmse

    @property
    def n_features_in_(self) -> int:
        """The number of input channels."""
        return self._get_model().input_count

    @property
    def n_outputs_(self) -> int:
        """The number of output channels."""
        return self._get_model().output_count

    def fit(self, u: Any, y: Any) -> Self:
        """Fit the model to one or more recordings.

        Parameters
        ----------
        u, y : array-like or data frame, or a list of them
            The input and output signals, shaped `(samples,)` or `(samples, channels)`. Lists give several
            recordings, which may differ in length.

        Returns
        -------
        Dynamics
            This estimator.

        Examples
        --------
        >>> u = np.random.default_rng(0).normal(size=100)
        >>> pf.Dynamics(order=1, width=0).fit(u, np.r_[0, u[:-1]]).n_initial_
        20
        """
        options = FitOptions.from_runtime_parameters(self)
        deadline = Deadline(options.max_time)
        self.model_ = fit_dynamics_model(
            u,
            y,
            order=None if self.order is None else require_count(self.order, "order"),
            width=None if self.width is None else require_count(self.width, "width", minimum=0),
            rng=create_generator(self.random_state),
            deadline=deadline,
            n_jobs=self.n_jobs,
            verbose=options.verbose,
        )
        if deadline.interrupt:
            raise deadline.interrupt
        if not deadline.has_time_left():
            message = f"The fit reached max_time={self.max_time} before its last stage. Raise max_time."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, u: Any, initial: Any = None) -> Any:
        """Return the free-run simulation of the output.

        Parameters
        ----------
        u : array-like or data frame, or a list of them
            The input signal, as in `fit`.
        initial : array-like or data frame, or a list of them, optional
            The first samples of the output, which are returned unchanged. The state is estimated from the last
            `n_initial_` of them. With fewer, it is fitted to them by least squares, with a steady state as the prior.
            With none, the system is in steady state under the first input, and an integrated output starts at its
            first value in training.

        Returns
        -------
        ndarray or list of ndarray
            One row for each row of `u`. A list of recordings gives a list.

        Warns
        -----
        RuntimeWarning
            If the simulation diverges, or the training input did not excite the response that `u` needs.

        Examples
        --------
        >>> u = np.random.default_rng(0).normal(size=100)
        >>> model = pf.Dynamics(order=1, width=0).fit(u, np.r_[0, u[:-1]])
        >>> model.predict([1.0, 2.0, 3.0, 4.0], initial=[1.0]).round(1)
        array([1., 1., 2., 3.])
        """
        return self._get_model().predict(u, initial)

    def predict_interval(self, u: Any, initial: Any = None, *, level: float = 0.9) -> tuple[Any, Any]:
        """Return the prediction interval of each measured output sample in a free run.

        Parameters
        ----------
        u, initial
            As for `predict`. At the samples of `initial`, both bounds equal it.
        level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        lower, upper : ndarray or list of ndarray
            The bounds, each with the shape of the prediction.

        Examples
        --------
        >>> u, noise = np.random.default_rng(0).normal(size=(2, 1000))
        >>> model = pf.Dynamics(order=1, width=0).fit(u, 5 * np.r_[0, u[:-1]] + noise)
        >>> lower, upper = model.predict_interval([0.0, 2.0, 0.0], level=0.95)
        >>> print(lower[-1].round(), upper[-1].round())
        8.0 12.0
        """
        return self._get_model().predict_interval(u, initial, require_probability(level, "level"))

    def score(self, u: Any, y: Any) -> float:
        """Return the R² of the free-run simulation.

        Parameters
        ----------
        u, y
            As for `fit`. The first `n_initial_` samples of each recording give the state, and are not scored.

        Returns
        -------
        float
            The mean over the outputs.

        Examples
        --------
        >>> u, u_new = np.random.default_rng(0).normal(size=(2, 100))
        >>> model = pf.Dynamics(order=1, width=0).fit(u, np.r_[0, u[:-1]])
        >>> round(model.score(u_new, np.r_[0, u_new[:-1]]), 3)
        1.0
        """
        model = self._get_model()
        is_list = is_recording_list(u)
        start = model.warmup_length
        outputs, _ = read_signals(y, "y", is_list, model.output_names)
        if (length := max(map(len, outputs))) <= start:
            raise ValueError(f"score needs more than n_initial_={start} samples in a recording, but y has {length}.")
        simulations = model.predict(u if is_list else [u], [output[:start] for output in outputs])
        actual = np.concatenate([output[start:] for output in outputs])
        simulated = np.concatenate([simulation[start:] for simulation in simulations])
        return float(r2_score(actual, simulated))

    def _get_model(self) -> DynamicsModel:
        check_is_fitted(self)
        return self.model_
