"""The Fourier basis."""

from dataclasses import replace
from typing import Any

import numpy as np

from phifit.features.base import require_count
from phifit.features.bases.basis import Basis
from phifit.features.bases.periodogram import find_initial_period
from phifit.features.context import BuildContext
from phifit.features.param import Param
from phifit.features.parameter_table import ParameterGroup, ParameterScaling
from phifit.features.priors import Prior
from phifit.features.scaled_tensor import AffineTransform, BasisChange, ScaledTensor
from phifit.graph.elementwise import cos, floor, sin
from phifit.graph.layout import reshape
from phifit.graph.numpy_rules import trace


class Fourier(Basis):
    """A periodic basis: `sin(2πkx / period), cos(2πkx / period)` for each column and k up to `order`.

    Parameters
    ----------
    period : float
        In the units of x.
    order : int
        The number of harmonics.
    trainable : bool
        Whether to fit the period, which `params_` and `stderr_` then report. It starts at a
        significant peak of the target's periodogram: one near `period`, or else a strong one.

    Examples
    --------
    >>> pf.Fourier(period=4)([1.0]).round(3)
    array([[1., 0.]])
    """

    def __init__(self, period: float, order: int = 1, *, trainable: bool = False) -> None:
        if np.ndim(period) or np.asarray(period).dtype.kind not in "iuf" or not 0 < period < np.inf:
            raise ValueError(
                f"The period of Fourier must be one positive number, in days for dates, got {period!r}. "
                "Concat joins several."
            )
        self.order = require_count(order, "The order of Fourier")
        self.built_parameters = {"period": Param([[period]], fixed=not trainable)}

    def forward(self, x: Any, period: Any) -> Any:
        angle = x[:, :, None] * (2 * np.pi * np.arange(1, self.order + 1) / period)
        return np.stack([np.sin(angle), np.cos(angle)], axis=-1).reshape(len(x), -1)

    def _search_periods(self, x: ScaledTensor, context: BuildContext) -> None:
        """Move each column's period to a periodogram peak, since the loss has a local minimum at every cycle."""
        params = self.get_built_parameters()
        if len(params["period"].value) not in (1, x.width) or context.table.find_block(params, "period"):
            return
        values, targets, weights = context.sample_with_targets(x.raw)
        targets = targets.reshape(len(values), -1)
        earlier_blocks = [block for block in context.table.free_blocks if block.name == "period"]
        used_periods = [period for block in earlier_blocks for period in block.owner["period"].value.flat if period > 0]
        initial_periods = np.broadcast_to(np.abs(params["period"].value[:, 0]), x.width)
        periods = [
            [find_initial_period(column, targets, weights, period, self.order, used_periods)]
            for column, period in zip(values.T, initial_periods, strict=True)
        ]
        params["period"] = params["period"].with_value(np.array(periods))

    def _build_basis(self, x: ScaledTensor, transform: AffineTransform, context: BuildContext) -> ScaledTensor:
        if context.is_fitting and x.columns and not self.get_built_parameters()["period"].fixed:
            self._search_periods(x, context)
        period = self._add_column_parameter(
            "period", ParameterScaling(0.0, transform.scale[:, None]), x.width, context, ParameterGroup.FORMULA
        )
        sinusoids = ScaledTensor.from_scaled(trace(self.forward, x.z, period)).with_prior(Prior.PARAMETRIC)
        if not transform.shift.any():
            return sinusoids
        # The raw sinusoids are the centered ones, rotated by the phase at the center.
        cycles = (transform.shift / transform.scale)[:, None] / period
        phase = cycles - floor(cycles)
        angle = reshape(phase * (2 * np.pi * np.arange(1, self.order + 1)), (x.width * self.order, 1, 1))
        diagonal = cos(angle) * np.eye(2)
        off_diagonal = sin(angle) * np.array([[0.0, 1.0], [-1.0, 0.0]])
        raw = trace(self.forward, x.z + reshape(phase * period, (x.width,)), period)
        basis_change = BasisChange(0, diagonal + off_diagonal, diagonal - off_diagonal)
        return replace(
            sinusoids, raw=raw, basis_changes=(basis_change,), is_constant=x.is_constant.repeat(2 * self.order)
        )
