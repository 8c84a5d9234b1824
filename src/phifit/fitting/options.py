"""The validated parameters of an estimator. None represents "auto"."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from phifit.engine.program import is_gpu_requested
from phifit.features.base import FeatureFunction, require_count, require_feature_function
from phifit.solvers.options import SolverOptions
from phifit.solvers.selection import SOLVERS


@dataclass(frozen=True)
class FitOptions(SolverOptions):
    """The parameters of `Regressor` and `Classifier`. `loss="log"` selects classification."""

    features: FeatureFunction | str | None = None
    readout: bool = True
    loss: str = "squared"
    loss_function: Callable[..., Any] | None = None  # replaces the squared loss
    quantile: float = 0.5
    tweedie_power: float = 1.5
    class_weight: Any = None
    frozen_layers: tuple[str, ...] = ()
    checkpoint_path: str | os.PathLike[str] | None = None
    monotone: Any = None  # validated against the columns by `resolve_directions`
    l2: float | None = None
    max_time: float | None = None
    early_stopping: bool | None = None
    ensemble: int | None = None
    n_jobs: int | None = None
    random_state: Any = 0
    estimator_name: str = "Regressor"

    @property
    def has_explicit_features(self) -> bool:
        return isinstance(self.features, FeatureFunction)

    @staticmethod
    def from_runtime_parameters(estimator: Any) -> FitOptions:
        """Validate `n_jobs`, `max_time` and `verbose`, and return options with only the latter two set."""
        return FitOptions(**_read_runtime_parameters(estimator))

    @staticmethod
    def from_estimator(estimator: Any, losses: tuple[str, ...]) -> FitOptions:
        """Validate the parameters of `estimator`, whose loss must be one of `losses`."""
        if isinstance(estimator.features, str):
            _require_choice(estimator.features, "features, if a string,", ("additive",))
        elif estimator.features is not None:
            require_feature_function(estimator.features, type(estimator).__name__)
        if not _require_choice(estimator.readout, "readout", (True, False)) and (
            estimator.features is None or isinstance(estimator.features, str)
        ):
            raise ValueError("readout=False needs `features` whose output is the prediction.")
        if _require_choice(estimator.warm_start, "warm_start", (True, False)):
            _require_explicit_features(estimator.features, "warm_start=True")
        if estimator.checkpoint_path is not None and not isinstance(estimator.checkpoint_path, str | os.PathLike):
            raise ValueError(f"checkpoint_path must be None or the path of a file, got {estimator.checkpoint_path!r}.")
        if estimator.max_iter == 0:
            _require_built_features(estimator.features)
        has_loss_function = callable(estimator.loss) and "squared" in losses
        dtype = np.dtype(estimator.dtype).name if isinstance(estimator.dtype, (type, np.dtype)) else estimator.dtype
        return FitOptions(
            **_read_runtime_parameters(estimator),
            features=estimator.features,
            readout=estimator.readout,
            loss="squared" if has_loss_function else _require_choice(estimator.loss, "loss", losses),
            loss_function=estimator.loss if has_loss_function else None,
            quantile=getattr(estimator, "quantile", 0.5),
            tweedie_power=getattr(estimator, "tweedie_power", 1.5),
            class_weight=getattr(estimator, "class_weight", None),
            monotone=estimator.monotone,
            checkpoint_path=estimator.checkpoint_path,
            frozen_layers=_read_frozen_layers(estimator),
            solver=_require_choice(estimator.solver, "solver", ("auto", *SOLVERS)),
            l2=_read_optional_number(estimator.l2, "l2", "auto", allow_zero=True),
            max_iter=None if estimator.max_iter is None else require_count(estimator.max_iter, "max_iter", 0),
            tol=_read_optional_number(estimator.tol, "tol", None, allow_zero=True),
            early_stopping=_convert_auto_to_none(
                _require_choice(estimator.early_stopping, "early_stopping", ("auto", True, False))
            ),
            batch_size=None
            if estimator.batch_size == "auto"
            else require_count(estimator.batch_size, "batch_size, unless 'auto',"),
            learning_rate=_read_optional_number(estimator.learning_rate, "learning_rate", "auto"),
            dtype=_convert_auto_to_none(_require_choice(dtype, "dtype", ("auto", "float32", "float64"))),
            ensemble=None
            if estimator.ensemble == "auto"
            else require_count(estimator.ensemble, "ensemble, unless 'auto',"),
            gpu=is_gpu_requested(estimator.device),
            n_jobs=estimator.n_jobs,
            random_state=estimator.random_state,
            estimator_name=type(estimator).__name__,
        )


def _read_runtime_parameters(estimator: Any) -> dict[str, Any]:
    if estimator.n_jobs is not None and not (isinstance(estimator.n_jobs, Integral) and estimator.n_jobs):
        raise ValueError(f"n_jobs must be None or a nonzero integer, got {estimator.n_jobs!r}.")
    verbose = estimator.verbose
    is_integer = not isinstance(verbose, str) and isinstance(verbose, Integral)
    return {
        "verbose": bool(verbose) if is_integer else _require_choice(verbose, "verbose", ("auto", True, False)),
        "max_time": _read_optional_number(estimator.max_time, "max_time", None),
    }


def _read_frozen_layers(estimator: Any) -> tuple[str, ...]:
    names = estimator.frozen_layers
    if not (isinstance(names, (list, tuple, set)) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"frozen_layers must be a list of names, such as ['encoder'], got {names!r}.")
    if names:
        _require_explicit_features(estimator.features, "frozen_layers")
    return tuple(sorted(names))


def _require_explicit_features(features: Any, setting: str) -> None:
    if not isinstance(features, FeatureFunction):
        raise ValueError(f"{setting} needs a feature function, such as MLP([32]), got features={features!r}.")


def _require_built_features(features: Any) -> None:
    if not (isinstance(features, FeatureFunction) and features.is_built):
        raise ValueError(f"max_iter=0 keeps the parameters of a built feature function, got features={features!r}.")


def require_probability(value: Any, name: str) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must lie between 0 and 1, got {value!r}.")
    return float(value)


def _convert_auto_to_none(value: Any) -> Any:
    return None if value == "auto" else value


def _require_choice(value: Any, name: str, choices: tuple[Any, ...]) -> Any:
    if not (isinstance(value, (str, bool)) or np.isscalar(value)) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
    return value


def _read_optional_number(value: Any, name: str, auto_value: str | None, *, allow_zero: bool = False) -> float | None:
    if value is auto_value or (isinstance(value, str) and value == auto_value):
        return None
    if isinstance(value, Real) and (0 < float(value) < math.inf or (allow_zero and value == 0)):
        return float(value)
    raise ValueError(f"{name} must be {auto_value!r} or a number {'>=' if allow_zero else '>'} 0, got {value!r}.")
