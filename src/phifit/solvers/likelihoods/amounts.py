"""Likelihoods of continuous amounts: the gamma family, and the Tweedie family, whose amounts can be zero."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaincinv, gammaln, log_wright_bessel

from phifit.engine.dataset import InMemoryDataset
from phifit.graph.elementwise import exp, log, multiply_no_nan, power
from phifit.graph.node import Array, Node, constant
from phifit.solvers.likelihoods.nonnegative import IdentityLink, NonnegativeLikelihood

_MIN_SHAPE = 1e-3  # of a gamma distribution that matches two moments; with less, its quantiles underflow
_MAX_SHAPE = 1e15
# With more events in a row the saddlepoint approximation of the Tweedie density is within 1e-3, and is far quicker.
_MAX_SERIES_EVENT_COUNT = 100.0
_LOG_DISPERSION_RANGE = 5.0  # the maximum likelihood estimate is searched within this distance of the mean deviance


class Gamma(NonnegativeLikelihood):
    """The standard deviation is proportional to the mean, whatever the exposure."""

    def compute_half_deviance(self, log_mean: Node, y: Node) -> Node:
        log_ratio = log(y) - log_mean
        return exp(log_ratio) - 1 - log_ratio

    def compute_log_information(self, log_mean: Node) -> Node:
        return 0 * log_mean

    def compute_curvature_ratio(self, log_mean: Node, y: Node) -> Node:
        return y * exp(-log_mean)

    def compute_variance_function(self, mean: Array, exposures: Array | float) -> Array:
        return mean**2

    def compute_exposure_weights(self, exposures: Array) -> Array:
        return np.ones_like(exposures)

    def compute_log_likelihood(self, f: Array, y: Array, rows: InMemoryDataset, scale: Array) -> tuple[float, int]:
        """The dispersion is the mean deviance, as in R."""
        ratios = y / self.compute_moments(f)[0]
        half_deviances = ratios - 1 - np.log(ratios)
        dispersions = 2 * rows.weights @ half_deviances / rows.observation_count
        shapes = rows.precisions[:, None] / np.maximum(dispersions, 1 / _MAX_SHAPE)
        log_densities = shapes * (np.log(shapes) - 1 - half_deviances) - gammaln(shapes)
        return float(np.sum(rows.frequencies @ (log_densities - np.log(y * rows.exposures[:, None] * scale)))), len(
            scale
        )

    def compute_quantiles(
        self, probabilities: Array, mean: Array, variance: Array, exposures: Array | float = 1.0
    ) -> Array | None:
        return _compute_gamma_quantiles(probabilities[:, None], mean, variance)


class GammaRate(IdentityLink, Gamma):
    """The gamma family under the identity link."""


@dataclass(frozen=True)
class Tweedie(NonnegativeLikelihood):
    """A sum of gamma amounts over a Poisson count of events. The variance is proportional to `mean ** power`.

    Attributes
    ----------
    power : float
        Between 1 and 2.
    pearson_ratio : float
        Pearson's statistic over the deviance, which underestimates the dispersion severalfold if most y are zero.
        It is divided by the fraction of the rows that are not structural zeros.
    """

    is_count = True
    is_noise_adaptive = True

    power: float = 1.5
    pearson_ratio: float = 1.0

    def compute_half_deviance(self, log_mean: Node, y: Node) -> Node:
        p = self.power
        target_term = power(y, constant(2 - p)) / ((1 - p) * (2 - p))
        cross_term = multiply_no_nan(y, exp((1 - p) * log_mean)) / (p - 1)
        return target_term + cross_term + exp((2 - p) * log_mean) / (2 - p)

    def compute_log_information(self, log_mean: Node) -> Node:
        return (2 - self.power) * log_mean

    def compute_curvature_ratio(self, log_mean: Node, y: Node) -> Node:
        return 2 - self.power + (self.power - 1) * multiply_no_nan(y, exp(-log_mean))

    def compute_variance_function(self, mean: Array, exposures: Array | float) -> Array:
        return np.asarray(mean**self.power / exposures)

    def get_pearson_ratio(self) -> float:
        return self.pearson_ratio

    def _compute_deviances(self, y: Array, mean: Array) -> Array:
        p = self.power
        return np.asarray(2 * (y ** (2 - p) / ((1 - p) * (2 - p)) + mean ** (1 - p) * (y / (p - 1) + mean / (2 - p))))

    def adapt_to_residuals(self, y: Array, f: Array, rows: InMemoryDataset) -> Tweedie:
        mean, _, variance_function = self.compute_moments(f)
        pearson = np.sum(rows.weights @ ((y - mean) ** 2 / variance_function))
        deviance = np.sum(rows.weights @ self._compute_deviances(y, np.maximum(mean, 1e-300)))
        ratio = float(pearson / deviance) if pearson > deviance > 0 else 1.0
        return replace(self, pearson_ratio=ratio / self._compute_informative_fraction(y, mean, rows.weights))

    def _compute_informative_fraction(self, y: Array, mean: Array, weights: Array) -> float:
        """Return the fraction of the targets that are not structural zeros, whose residuals vanish at any dispersion.

        Those are the zeros with the lowest means, which together have less than one expected event.
        """
        rates = np.ravel(weights[:, None] * mean ** (2 - self.power))  # proportional to the expected event counts
        positive_count = np.count_nonzero(y)
        structural_count = np.sum(np.cumsum(np.sort(rates[y.ravel() == 0])) * positive_count < rates.sum())
        return float(1 - structural_count / y.size) if positive_count else 1.0

    def compute_log_likelihood(self, f: Array, y: Array, rows: InMemoryDataset, scale: Array) -> tuple[float, int]:
        """The dispersion is the maximum likelihood estimate."""
        deviances = self._compute_deviances(y, np.maximum(self.compute_moments(f)[0], 1e-300))
        log_likelihoods = [self._maximize_density(*columns, rows) for columns in zip(y.T, deviances.T, strict=True)]
        log_units = np.log(rows.exposures[:, None] * scale) * (y > 0)
        return float(sum(log_likelihoods) - np.sum(rows.frequencies @ log_units)), len(scale)

    def _maximize_density(self, y: Array, deviances: Array, rows: InMemoryDataset) -> float:
        """Return one target's log likelihood, maximized over the dispersion."""
        from scipy.optimize import minimize_scalar  # slow to import

        deviance = max(float(rows.weights @ deviances), 1e-300)
        is_positive = y > 0
        precisions = rows.precisions[is_positive]
        frequencies = rows.frequencies[is_positive]
        amounts = y[is_positive]

        def compute_cost(log_dispersion: float) -> float:
            dispersion = math.exp(log_dispersion)
            log_densities = self._compute_saturated_log_density(amounts, dispersion / precisions)
            return deviance / (2 * dispersion) - float(frequencies @ log_densities)

        center = math.log(deviance / frequencies.sum())
        bounds = center - _LOG_DISPERSION_RANGE, center + _LOG_DISPERSION_RANGE
        return -float(minimize_scalar(compute_cost, bounds=bounds, options={"xatol": 1e-4}).fun)

    def _compute_saturated_log_density(self, y: Array, dispersions: Array) -> Array:
        """Return the log density of positive y under a mean that equals y."""
        p = self.power
        event_counts = y ** (2 - p) / ((2 - p) * dispersions)
        shape = (2 - p) / (p - 1)  # of one event's amount
        log_densities = -0.5 * np.log(2 * math.pi * dispersions * y**p)
        log_arguments = (1 + shape) * np.log(event_counts) + shape * math.log(shape)
        is_series = (event_counts < _MAX_SERIES_EVENT_COUNT) & (log_arguments < 700)
        log_series = log_wright_bessel(shape, 0, np.exp(log_arguments[is_series]))
        log_densities[is_series] = log_series - (1 + shape) * event_counts[is_series] - np.log(y[is_series])
        return np.asarray(log_densities)

    def compute_quantiles(
        self, probabilities: Array, mean: Array, variance: Array, exposures: Array | float = 1.0
    ) -> Array | None:
        """The mass at zero is exact, and the rest is the gamma distribution with the same two moments."""
        with np.errstate(all="ignore"):
            event_count = mean**2 / ((2 - self.power) * variance)
            positive_mass = np.maximum(-np.expm1(-np.nan_to_num(event_count)), 1e-300)
            positive_mean = mean / positive_mass
            positive_variance = (variance + mean**2) / positive_mass - positive_mean**2
            levels = np.maximum(1 - (1 - probabilities[:, None]) / positive_mass, 0)
        quantiles = _compute_gamma_quantiles(levels, positive_mean, positive_variance)
        return np.where(np.isinf(variance), np.where(probabilities[:, None] > 0.5, np.inf, 0.0), quantiles)


class TweedieRate(IdentityLink, Tweedie):
    """The Tweedie family under the identity link."""


def _compute_gamma_quantiles(levels: Array, mean: Array, variance: Array) -> Array:
    """Return the quantiles at `levels` of the gamma distribution with this mean and variance."""
    with np.errstate(all="ignore"):
        shape = np.clip(np.nan_to_num(mean**2 / variance), _MIN_SHAPE, _MAX_SHAPE)
        quantiles = gammaincinv(shape, levels) * mean / shape
    return np.where(np.isinf(variance) & (levels > 0.5), np.inf, quantiles)
