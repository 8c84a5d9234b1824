"""The fit of one block, from the user's arrays to one array of results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from phifit.fitting.curves.formula import CurveFormula
from phifit.fitting.curves.initialization import LocalFitter, Templates, find_templates
from phifit.fitting.curves.losses import CurveBlock
from phifit.graph.node import Array
from phifit.graph.vectorize import can_vectorize

# The Jacobian entries of a block. More amortize Python and the GPU's kernel launches, and take more memory.
_BLOCK_ENTRY_COUNTS = {"cpu": 1 << 20, "cuda": 1 << 25}
_MIN_THREAD_ENTRY_COUNT = 1 << 14  # amortizes the start of a thread
_MAX_UNTRACED_BLOCK_SIZE = 64  # curves, between which the progress bar advances
# The last rows of a block's result.
SCALAR_FIELDS = RESIDUAL_STD, ITERATION_COUNT, STATUS, MISFIT, LACK_OF_FIT = range(-5, 0)


@dataclass(frozen=True)
class BlockTask:
    """Fits the curves of one block. Its result has the rows of theta and stderr, and then `SCALAR_FIELDS`."""

    fitter: LocalFitter
    shared_weights: Array | None
    device: str

    @property
    def formula(self) -> CurveFormula:
        return self.fitter.formula

    @property
    def has_templates(self) -> bool:
        return isinstance(self.fitter, Templates)

    def build_block(self, arrays: Mapping[str, Array], *, is_searched: bool) -> CurveBlock:
        """Return the block for `arrays`. If `is_searched`, theta is NaN except for `initial_params`."""
        formula = self.formula
        y = arrays["Y"]
        theta = np.full(len(formula.lower), np.nan) if is_searched else formula.initial_theta
        lower = formula.lower
        upper = formula.upper
        if names := [name for name in formula.indexes if get_array_name(name) in arrays]:
            theta = np.tile(theta, (len(y), 1))
            for name in names:
                indexes = formula.indexes[name].ravel()
                values = arrays[get_array_name(name)]
                if formula.params[name].fixed:
                    # Without its fixed value, as outside the mask of a map, a curve is missing. Bounds stay finite.
                    is_finite = np.isfinite(values)
                    y = y if is_finite.all() else np.where(is_finite.all(axis=1, keepdims=True), y, np.nan)
                    theta[:, indexes] = np.where(is_finite, values, lower[indexes])
                else:
                    theta[:, indexes] = np.where(np.isnan(values), theta[:, indexes], values)
            if (is_fixed := lower == upper).any():
                lower = np.where(is_fixed, theta, lower)
                upper = np.where(is_fixed, theta, upper)
        weights = self.shared_weights
        if (sigma := arrays.get("sigma")) is not None:
            # A dead pixel has the sigma 0. An infinite value makes its curve fail without affecting the others.
            is_invalid = (sigma <= 0) & (y == y)
            y = np.where(is_invalid, np.inf, y)
            weights = convert_to_weights(np.where(is_invalid, 1, sigma))
        return CurveBlock(y, theta, weights, lower, upper, self.device)

    def add_templates(self, sample: Mapping[str, Array]) -> BlockTask:
        """Return this task with templates from a search of `sample`. It keeps any earlier conventions and limits."""
        with np.errstate(all="ignore"):
            templates = find_templates(self.fitter, self.build_block(sample, is_searched=True))
        if isinstance(self.fitter, Templates):
            templates = replace(self.fitter, theta=templates.theta, values=templates.values)
        return replace(self, fitter=templates)

    def __call__(self, arrays: Mapping[str, Array]) -> Array:
        block = self.build_block(arrays, is_searched=self.has_templates)
        with np.errstate(all="ignore"):
            fits = self.fitter.fit_block(block)
            lack_of_fit = self.fitter.measure_lack_of_fit(block, fits)
        status = fits.status * fits.has_enough_points
        scalars = [fits.residual_std, fits.iteration_count, status, fits.misfit, lack_of_fit]
        return np.vstack([fits.theta.T, fits.stderr.T, *scalars])


def get_array_name(parameter_name: str) -> str:
    return f"initial_params[{parameter_name!r}]"


def convert_to_weights(sigma: Array) -> Array:
    """Return inverse variances. A point whose `sigma` is NaN or infinite is missing."""
    return np.divide(1.0, np.square(sigma, dtype=float), out=np.zeros(sigma.shape), where=sigma > 0)


def choose_block_size(formula: CurveFormula, curve_count: int, device: str, thread_count: int) -> int:
    if not can_vectorize(formula.prediction):
        return _MAX_UNTRACED_BLOCK_SIZE
    curve_entry_count = formula.point_count * (len(formula.lower) + 1)
    entry_count = _BLOCK_ENTRY_COUNTS[device]
    if device == "cpu":
        entry_count = min(entry_count, max(_MIN_THREAD_ENTRY_COUNT, curve_count * curve_entry_count // thread_count))
    return -(-entry_count // curve_entry_count)
