"""Basis expansions, fixed or trainable. None adds a constant column."""

from phifit.features.bases.fourier import Fourier
from phifit.features.bases.knots import Hinge
from phifit.features.bases.polynomial import Polynomial
from phifit.features.bases.radial import RBF
from phifit.features.bases.ramps import Ramps
from phifit.features.bases.spline import Spline

__all__ = ["RBF", "Fourier", "Hinge", "Polynomial", "Ramps", "Spline"]
