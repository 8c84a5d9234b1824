"""The entry point `fit_curves`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from phifit.data.chunked.chunks import is_dask, is_dask_array, is_pandas
from phifit.engine.dataset import sample_indexes
from phifit.engine.ode.primitives import find_solutions
from phifit.engine.program import is_gpu_requested, require_traced
from phifit.engine.threads import open_thread_pool
from phifit.features.base import FeatureFunction
from phifit.fitting.curves.blocks import gather_curves, map_blocks, map_dask_blocks, read_curves
from phifit.fitting.curves.formula import CurveFormula, build_curve_formula
from phifit.fitting.curves.initialization import MAX_SAMPLE_SIZE, LocalFitter
from phifit.fitting.curves.losses import BLOCK_FITTERS
from phifit.fitting.curves.result import CurveFits
from phifit.fitting.curves.review import restore_signs, search_poor_fits
from phifit.fitting.curves.task import (
    ITERATION_COUNT,
    RESIDUAL_STD,
    SCALAR_FIELDS,
    STATUS,
    BlockTask,
    choose_block_size,
    convert_to_weights,
    get_array_name,
)
from phifit.fitting.options import FitOptions
from phifit.graph.callback import get_untraced_reason
from phifit.graph.node import Array, Shape
from phifit.graph.vectorize import can_vectorize
from phifit.solvers.batch.lm import CurveStatus
from phifit.solvers.progress import ProgressBar

_MAX_GPU_THREAD_COUNT = 6  # they overlap the host's work and the transfers with the GPU's work


def fit_curves(
    curve: FeatureFunction,
    x: Any,
    Y: Any,
    *,
    sigma: Any = None,
    initial_params: Mapping[str, Any] | None = None,
    loss: str = "squared",
    n_jobs: int | None = None,
    device: str = "cpu",
    verbose: bool | str = "auto",
) -> CurveFits:
    """Fit one formula to many curves independently, such as those of pixels, wells or spectra.

    Parameters
    ----------
    curve : Function
        The formula, with any initial values and bounds. Missing or poor initial values are searched for.
    x : array-like or data frame of shape (points,) or (points, inputs)
        The points, which all curves share.
    Y : array-like of shape (..., points)
        The curves, where NaN is a missing point. A memory-mapped or Dask array is read in blocks.
    sigma : array-like, optional
        Known standard deviations, which broadcast to `Y`. Without them, each curve's noise level is estimated.
    initial_params : dict, optional
        For any parameter, one initial value for each curve. A fixed parameter keeps that value.
    loss : {"squared", "poisson", "huber"}
        Under "poisson", the formula is the expected count.
    n_jobs : int, optional
        The number of threads. By default all cores are used.
    device : {"cpu", "cuda"}
        Where the fits run.
    verbose : bool or "auto"
        Whether to show a progress bar. "auto" shows it after a second, on a terminal or in a notebook.

    Returns
    -------
    CurveFits
        `params`, `stderr`, `converged`, `residual_std`, `n_iter`, `predict(x)` and `to_frame()`.

    Examples
    --------
    >>> t = np.linspace(0, 4, 20)
    >>> Y = 5 * np.exp(-np.outer([1, 2, 3], t))
    >>> pf.fit_curves(pf.Function(lambda t, a, rate: a * np.exp(-rate * t)), t, Y).params["rate"].round(6)
    array([1., 2., 3.])
    """
    options = FitOptions.from_runtime_parameters(SimpleNamespace(n_jobs=n_jobs, verbose=verbose, max_time=None))
    if not isinstance(loss, str) or loss not in BLOCK_FITTERS:
        raise ValueError(f"loss must be one of {list(BLOCK_FITTERS)}, got {loss!r}.")
    if loss == "poisson" and sigma is not None:
        raise ValueError("loss='poisson' takes the variance from the formula, so sigma must be None.")
    if not isinstance(initial_params := {} if initial_params is None else initial_params, Mapping):
        raise ValueError(f"initial_params must map parameter names to values, got a {type(initial_params).__name__}.")
    formula = build_curve_formula(curve, x, initial_params)
    is_traced = can_vectorize(formula.prediction)
    if is_gpu_requested(device) and find_solutions([formula.prediction]):
        require_traced("an ODE is integrated on the CPU")
    if is_gpu_requested(device) and not is_traced:
        require_traced(get_untraced_reason([formula.prediction]) or "its formula has a loop")

    _require_matching_labels(x, Y, sigma, initial_params)
    index = labels[0] if len(labels := _get_axis_labels(Y)) == 2 else None
    Y = _as_sliceable(Y, "Y")
    if Y.shape[-1:] != (formula.point_count,) or not all(Y.shape):
        raise ValueError(
            f"Y must have the shape (..., {formula.point_count}), with a value for each point of x on its last axis "
            f"and at least one curve, got {Y.shape}. np.moveaxis moves an axis without a copy."
        )
    if getattr(Y.dtype, "kind", None) == "c":
        raise ValueError(
            "Complex data not supported: concatenate Y.real and Y.imag on the last axis, repeat the points of x, and "
            "add a column `is_imaginary` to x. The formula then returns np.where(x['is_imaginary'], z.imag, z.real)."
        )
    shape = tuple(Y.shape[:-1])
    arrays, shared_weights = _collect_arrays(formula, Y if shape else Y[:][None], sigma, initial_params)
    padded_shape = shape or (1,)
    curve_count = math.prod(shape)
    task = BlockTask(LocalFitter.from_formula(formula, loss), shared_weights, device)
    field_count = 2 * len(formula.lower) + len(SCALAR_FIELDS)
    with open_thread_pool(n_jobs) as thread_pool, ProgressBar(options.verbose, "Curves", curve_count) as progress_bar:
        if not all(param.has_value or name in initial_params for name, param in formula.params.items()):
            indexes = sample_indexes(curve_count, min(curve_count, MAX_SAMPLE_SIZE), np.random.default_rng(0))
            task = task.add_templates(gather_curves(arrays, indexes))
        if device == "cuda":
            thread_pool.size = min(thread_pool.size, _MAX_GPU_THREAD_COUNT)
        if not is_traced:
            thread_pool.size = 1  # the user's code may not be thread-safe
        block_size = choose_block_size(formula, curve_count, device, thread_pool.size)
        if any(map(is_dask_array, arrays.values())):
            values = map_dask_blocks(task, arrays, field_count, block_size, thread_pool.size, progress_bar)
        else:
            values = np.empty((field_count, *padded_shape))
            map_blocks(task, arrays, values, block_size, thread_pool, progress_bar)
        values = values.reshape(field_count, curve_count)
        if "sigma" in arrays and (values[STATUS] == CurveStatus.NOT_FINITE).all():
            _require_positive_sigma(gather_curves(arrays, np.zeros(1, int))["sigma"])
        if names := formula.indexes.keys() - initial_params.keys():
            if curve_count > MAX_SAMPLE_SIZE or not task.has_templates:
                search_poor_fits(replace(task, device="cpu"), arrays, values)
            restore_signs(formula, names, values)
    return _assemble_fits(formula, values.reshape(field_count, *shape), index)


def _get_axis_labels(values: Any) -> list[Any]:
    """Return the index of each axis of a pandas object in memory, and none for any other value."""
    return list(values.axes) if is_pandas(values) and not is_dask(values) else []


def _require_matching_labels(x: Any, Y: Any, sigma: Any, initial_params: Mapping[str, Any]) -> None:
    """Raise ValueError if an argument has the pandas labels of Y in another order, since values pair by position."""
    axes = _get_axis_labels(Y)
    pairs = [("sigma", *pair) for pair in zip(_get_axis_labels(sigma)[::-1], axes[::-1], strict=False)]
    pairs += [("x", *pair) for pair in zip(_get_axis_labels(x), axes[-1:], strict=False)]
    for name, values in initial_params.items():
        pairs += [(get_array_name(name), *pair) for pair in zip(_get_axis_labels(values), axes[:-1], strict=False)]
    for name, labels, expected_labels in pairs:
        if not labels.equals(expected_labels) and set(labels) == set(expected_labels):
            raise ValueError(
                f"{name} has the labels of Y in a different order, but values are paired by position. "
                "Call its reindex method with the labels of Y, or pass a NumPy array."
            )
    sigma_axes = _get_axis_labels(sigma)
    if len(sigma_axes) == 1 and [sigma_axes[0].equals(labels) for labels in axes] == [True, False]:
        raise ValueError(
            "sigma has the labels of the curves of Y, but a vector has one value for each point. "
            "Pass sigma.to_numpy()[:, None] for one value per curve, or sigma.to_numpy() for one per point."
        )


def _as_sliceable(values: Any, name: str) -> Any:
    """Return `values` as an array that can be sliced by position, without loading one that is on disk."""
    if hasattr(values, "dims") and hasattr(values, "data"):  # of xarray
        values = values.data
    if is_dask(values):
        values = values if is_dask_array(values) else values.to_dask_array(lengths=True)
        return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
    if isinstance(values, np.ndarray) and not isinstance(values, np.matrix):
        return values
    if hasattr(values, "chunks") and hasattr(values, "shape"):  # of HDF5 or Zarr
        return values
    try:
        if is_pandas(values) and not np.iscomplexobj(values):  # a cast would discard the imaginary parts
            return values.to_numpy(float, na_value=np.nan)
        if _has_masked_arrays(values):  # np.asarray drops the masks
            return np.ma.stack([_as_sliceable(item, name) for item in values])
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers, with NaN for missing ones: {error}") from None


def _has_masked_arrays(values: Any) -> bool:
    """Return whether `values` is a list or tuple with a masked array at any depth."""
    item_types = set(map(type, values)) if isinstance(values, list | tuple) else set()
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
        return True
    return bool(item_types & {list, tuple}) and any(map(_has_masked_arrays, values))


def _broadcast_array(values: Any, shape: Shape, name: str) -> Any:
    if values.shape == shape:
        return values
    try:
        return np.broadcast_to(np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else values, shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to the shape {shape}, got {values.shape}.") from None


def _collect_arrays(
    formula: CurveFormula, Y: Any, sigma: Any, initial_params: Mapping[str, Any]
) -> tuple[dict[str, Any], Array | None]:
    """Return the arrays that differ by curve, each of shape `(..., width)`, and any weights that all curves share."""
    arrays = {"Y": Y}
    shape = tuple(Y.shape[:-1])
    for parameter_name, values in initial_params.items():
        name = get_array_name(parameter_name)
        full_shape = shape + formula.params[parameter_name].value.shape
        arrays[name] = _broadcast_array(_as_sliceable(values, name), full_shape, name).reshape((*shape, -1))
    if sigma is None:
        return arrays, None
    sigma = _as_sliceable(sigma, "sigma")
    if len(sigma.shape) > 1:
        return arrays | {"sigma": _broadcast_array(sigma, tuple(Y.shape), "sigma")}, None
    sigma = read_curves(_broadcast_array(sigma, (formula.point_count,), "sigma"), "sigma")
    _require_positive_sigma(sigma)
    return arrays, convert_to_weights(sigma)[0]


def _require_positive_sigma(sigma: Array) -> None:
    if (sigma <= 0).any():
        raise ValueError(f"sigma must be positive, got {np.nanmin(sigma)}. For counts, use loss='poisson'.")


def _assemble_fits(formula: CurveFormula, values: Array, index: Any) -> CurveFits:
    size = len(formula.lower)
    shape = values.shape[1:]
    params = {}
    stderr = {}
    for name, param in formula.params.items():
        full_shape = shape + param.value.shape
        if name in formula.indexes:
            start = formula.indexes[name].flat[0]
            params[name], stderr[name] = (
                np.moveaxis(values[offset : offset + param.value.size], 0, -1).reshape(full_shape)
                for offset in (start, size + start)
            )
        else:
            params[name] = np.broadcast_to(param.value, full_shape)
            stderr[name] = np.broadcast_to(0.0, full_shape)
    residual_std, iteration_count, status = (values[i, ...] for i in (RESIDUAL_STD, ITERATION_COUNT, STATUS))
    converged = np.asarray(status == CurveStatus.CONVERGED)
    if (status > CurveStatus.CONVERGED).any():
        _warn_of_failures(status)
    return CurveFits(params, stderr, converged, residual_std, iteration_count.astype(np.int32), formula, index)


def _warn_of_failures(status: Array) -> None:
    from sklearn.exceptions import ConvergenceWarning  # slow to import

    causes = {
        CurveStatus.MAX_ITER: "reached the iteration limit",
        CurveStatus.STALLED: "stopped where the formula ceases to be valid, which bounds can prevent",
        CurveStatus.NOT_FINITE: (
            "have an invalid value in Y (infinite, or a negative count), a sigma that is not positive, "
            "or no finite loss at their initial values"
        ),
    }
    counts = {cause: np.count_nonzero(status == code) for code, cause in causes.items()}
    details = "; ".join(f"{count:,} {cause}" for cause, count in counts.items() if count)
    message = f"{sum(counts.values()):,} of {status.size:,} curves did not converge: {details}. See `converged`."
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
