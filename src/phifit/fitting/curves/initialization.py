"""Initial values for curves that have none: each starts from the most similar of some fitted curves, the templates.

A global search for every curve would take thousands of times as long as its fit. So it runs on a few curves of a
sample, and the others of the sample are fitted from those.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from phifit.fitting.curves.aliases import GridFrequency, find_grid_frequencies
from phifit.fitting.curves.formula import CurveFormula
from phifit.fitting.curves.losses import BLOCK_FITTERS, BlockFits, CurveBlock, clip_spikes
from phifit.fitting.curves.symmetries import Symmetries, find_symmetries
from phifit.graph.node import Array
from phifit.solvers.batch.lm import CurveStatus
from phifit.solvers.likelihoods import Huber, Likelihood, PoissonRate, SquaredLoss
from phifit.solvers.search import search_initial_values
from phifit.solvers.search.mirrors import MirrorTest, compute_max_excess

MAX_SAMPLE_SIZE = 256  # more templates resolve a wider range of curves, and slow the matching of each
_MAX_UNSUCCESSFUL_SEARCH_COUNT = 4  # in a row, after which the worst fits of the sample are taken to be optimal
# A search succeeds if it lowers the misfit by this fraction, or else by this chi-square. It gains less on pure noise.
_MIN_RELATIVE_GAIN = 0.3
_MIN_CHI_SQUARE_GAIN = 12.0
_MAX_REFIT_COUNT = 8  # of the sample after a search; each extends the templates to further curves
_RETRY_COUNT = 4  # of each similarity measure
_MAX_FOLD_COUNT = 3  # the refit of a poor fit may step to another alias; each repeats the refits that the data reject
_TRIAL_ITER_PER_PARAMETER = 8  # curves without signal use them all, in each retry
_MIRROR_ITER_PER_PARAMETER = 25  # a formula without mirror images may use them all, on the sample
_MAX_MISFIT_RATIO = 3.0  # to the sample's median; a lower one retries more curves that are merely noisy
_MIN_LACK_OF_FIT = 1.5  # a lower one adds a search of curves that are fitted well
_MAX_UNEXPLAINED_FRACTION = 0.1  # of the variance; a lower one searches more formulas that are merely inexact
_MIN_CORRELATION_Z_SCORE = 4.5  # of adjacent residuals; a lower one searches more curves that are fitted well
_PERIODIC_LAG_COUNT = 4  # more detect a fainter sinusoid, and dilute one that decays quickly
_MIN_PERIODIC_CHI_SQUARE = 30.0  # of those lags; noise exceeds it as rarely as _MIN_CORRELATION_Z_SCORE
_MAX_SPIKE_RATIO = 2.0  # of a residual to its larger neighbor; a lower one distorts the z-score of pure noise
_MAX_EQUIVALENT_MISFIT_RATIO = 1.03  # a robust noise level is only this reproducible
_MAX_MATCHED_CURVE_COUNT = 1024  # at a time, so that their similarities stay in cache


@dataclass(frozen=True)
class LocalFitter:
    """Fits curves from given initial values.

    Attributes
    ----------
    is_linear : array
        Whether the formula is linear in each parameter. Those are solved for first, so only a curve's shape must match.
    frequencies : sequence of GridFrequency
        The parameters that have aliases at the formula's points.
    """

    formula: CurveFormula
    loss: str
    is_linear: Array
    frequencies: Sequence[GridFrequency]

    @staticmethod
    def from_formula(formula: CurveFormula, loss: str) -> LocalFitter:
        is_linear = formula.expression.find_linear_parameters(formula.lower < formula.upper)
        return LocalFitter(formula, loss, is_linear, find_grid_frequencies(formula))

    def fit_block(self, block: CurveBlock) -> BlockFits:
        fits = BLOCK_FITTERS[self.loss](self.formula, block)
        self.replace_aliases(block, fits)
        return fits

    def measure_lack_of_fit(self, block: CurveBlock, fits: BlockFits) -> Array:
        """Return the misfit relative to the noise, or zero if no signal remains."""
        loss = self.loss
        lack_of_fit = np.zeros(len(block.y))
        variances = _compute_variances(block) / (
            np.nansum(block.y, axis=1) / block.y.shape[1] if loss == "poisson" else 1
        )
        if loss == "huber":  # outliers inflate the variance, but hardly the misfit
            variances = np.minimum(variances, _estimate_noise_variances(block, loss) / _MAX_UNEXPLAINED_FRACTION)
        indexes = np.flatnonzero((fits.misfit > _MAX_UNEXPLAINED_FRACTION * variances) & fits.has_enough_points)
        if len(indexes):
            poor_fits = block.select_curves(indexes)
            ratios = fits.misfit[indexes] / _estimate_noise_variances(poor_fits, loss)
            predictions = self.formula.predict(fits.theta[indexes])
            is_correlated = _has_correlated_residuals(poor_fits, predictions, loss, bool(self.frequencies))
            lack_of_fit[indexes] = np.where((ratios > _MAX_MISFIT_RATIO) | is_correlated, ratios, 0)
        return lack_of_fit

    def _get_given_values(self, block: CurveBlock) -> Array:
        return np.where(np.isnan(block.theta), self.formula.initial_theta, block.theta)

    def replace_aliases(self, block: CurveBlock, fits: BlockFits) -> None:
        """Refit `fits` below the Nyquist frequency, unless the data, the bounds or a given value require an alias."""
        for frequency in [*self.frequencies] * _MAX_FOLD_COUNT:
            if not (is_aliased := frequency.is_aliased(fits.theta)).any():
                continue
            given = self._get_given_values(block)
            is_requested = frequency.is_aliased(np.where(np.isnan(given), fits.theta, given))
            is_requested &= np.isfinite(given[..., frequency.index])
            starts = frequency.fold(fits.theta, block.lower, block.upper)
            is_feasible = ((starts >= block.lower) & (starts <= block.upper)).all(axis=1)
            if len(indexes := np.flatnonzero(is_aliased & is_feasible & ~is_requested)):
                new_fits = self._fit_from_equivalents(block.select_curves(indexes), starts[indexes])
                new_fits.iteration_count[:] += fits.iteration_count[indexes]
                is_rejected = _is_significant_gain(new_fits.misfit, fits.misfit[indexes], self.formula.point_count)
                fits.replace_curves(indexes, new_fits, ~is_rejected)

    def _fit_from_equivalents(self, block: CurveBlock, starts: Array) -> BlockFits:
        """Fit `block` from `starts`, which also replace the given values of free parameters."""
        block = replace(block, theta=np.where(block.lower < block.upper, np.nan, block.theta))
        return self._fit_from(block, _remove_spikes(block, self.loss), starts, by_shape=True)

    def _fit_from(self, block: CurveBlock, y: Array, starts: Array, by_shape: bool) -> BlockFits:
        """Fit `block` from the rows of `starts`. If `by_shape`, their linear parameters are first fitted to `y`."""
        is_missing = np.isnan(block.theta)
        theta = np.where(is_missing, starts, block.theta)
        if by_shape and (is_projected := self.is_linear & is_missing).any():
            projection = replace(
                block,
                y=y,
                theta=np.where(is_projected, 0, theta),
                lower=np.where(is_projected, block.lower, theta),
                upper=np.where(is_projected, block.upper, theta),
            )
            theta = projection.solve(self.formula, SquaredLoss(), max_iter=1).theta
        return BLOCK_FITTERS[self.loss](self.formula, replace(block, theta=theta))


@dataclass(frozen=True)
class Templates(LocalFitter):
    """The parameters and values of fitted curves.

    Attributes
    ----------
    max_misfit, max_relative_misfit : float
        A fit above either is repeated from other templates. The second is relative to the curve's variance.
    mirror_test : MirrorTest or None
        None unless a curve of the sample has a positive mirror image, since the test costs a fit.
    """

    theta: Array
    values: Array
    max_misfit: float = 0.0
    max_relative_misfit: float = 0.0
    symmetries: Symmetries | None = None
    mirror_test: MirrorTest | None = None

    def fit_block(self, block: CurveBlock) -> BlockFits:
        """Fit each curve from the best of some templates, whose parameters replace NaN in `block.theta`."""
        fits = self.try_templates(block)
        self._refit_curves(fits, replace(block, theta=fits.theta), fits.status == CurveStatus.MAX_ITER)
        self.replace_aliases(block, fits)
        if self.symmetries:
            theta = self.symmetries.normalize(fits.theta, self._get_given_values(block))
            self._refit_curves(fits, replace(block, theta=theta), (np.abs(theta - fits.theta) > 0).any(axis=1))
        if self.mirror_test:
            self.prefer_positive_images(self.mirror_test, block, fits)
        return fits

    def prefer_positive_images(self, test: MirrorTest, block: CurveBlock, fits: BlockFits) -> bool:
        """Replace `fits` by their positive mirror images unless the data reject those. Return whether any changed."""
        is_pending = (test.find_negative_parameters(fits.theta) & ~(block.theta < 0)).any(axis=1)
        pending_count = is_pending.sum()
        predict = self.formula.predict
        has_known_noise = block.weights is not None or self.loss == "poisson"
        for starts in test.propose_starts(fits.theta):
            if not len(indexes := np.flatnonzero(is_pending)):
                break
            curves = replace(block.select_curves(indexes), max_iter_per_parameter=_MIRROR_ITER_PER_PARAMETER)
            images = self._fit_from_equivalents(curves, starts[indexes])
            point_counts = np.isfinite(curves.y).sum(axis=1)
            residual_dofs = np.maximum(point_counts - block.free_count, 1)
            dispersions = np.maximum(fits.misfit[indexes] * point_counts / residual_dofs, float(has_known_noise))
            excesses = (images.misfit - fits.misfit[indexes]) * point_counts / dispersions
            is_plausible = excesses < compute_max_excess(residual_dofs, has_known_noise)
            theta = fits.theta[indexes]
            is_image = test.is_positive_image(theta, predict(theta), images.theta, predict(images.theta), images.stderr)
            is_pending[fits.replace_curves(indexes, images, is_image & images.is_regular & is_plausible)] = False
        return bool(is_pending.sum() < pending_count)

    def _refit_curves(self, fits: BlockFits, block: CurveBlock, is_selected: Array) -> None:
        """Replace the selected `fits` by those from `block.theta`, unless they are worse."""
        if len(indexes := np.flatnonzero(is_selected)):
            new_fits = BLOCK_FITTERS[self.loss](self.formula, block.select_curves(indexes))
            new_fits.iteration_count[:] += fits.iteration_count[indexes]
            fits.keep_better(indexes, new_fits, _MAX_EQUIVALENT_MISFIT_RATIO)

    def try_templates(self, block: CurveBlock) -> BlockFits:
        """Return short fits from each curve's best template, or the best of several if that one is poor."""
        block = replace(block, max_iter_per_parameter=_TRIAL_ITER_PER_PARAMETER)
        y = _remove_spikes(block, self.loss)
        fits = self._fit_from(block, y, self.theta[self._find_matches(y, 1, by_shape=True)[:, 0]], by_shape=True)
        if len(indexes := self._find_poor_fits(block, fits)):
            poor_fits = block.select_curves(indexes)
            for by_shape in (True, False):
                for template_indexes in self._find_matches(y[indexes], _RETRY_COUNT + by_shape, by_shape).T[by_shape:]:
                    starts = self.theta[template_indexes]
                    fits.keep_better(indexes, self._fit_from(poor_fits, y[indexes], starts, by_shape))
        return fits

    def measure_lack_of_fit(self, block: CurveBlock, fits: BlockFits) -> Array:
        """Return a poor fit's misfit relative to its own noise or to the sample's misfits. It is zero if small."""
        lack_of_fit = np.zeros(len(block.y))
        indexes = self._find_poor_fits(block, fits)
        poor_fits = block.select_curves(indexes)
        limits = np.maximum(self.max_misfit, self.max_relative_misfit * _compute_variances(poor_fits))
        expected_misfits = np.minimum(_estimate_noise_variances(poor_fits, self.loss), limits / _MAX_MISFIT_RATIO)
        ratios = fits.misfit[indexes] / expected_misfits
        is_large = (ratios > _MIN_LACK_OF_FIT) | self.has_missed_oscillation(poor_fits, fits.theta[indexes])
        lack_of_fit[indexes] = np.where(is_large, ratios, 0)
        return lack_of_fit

    def has_missed_oscillation(self, block: CurveBlock, theta: Array) -> Array:
        """Return whether each curve's residuals oscillate. The differences of adjacent points take that for noise."""
        if not (self.frequencies and len(theta)):
            return np.zeros(len(theta), bool)
        return _has_correlated_residuals(block, self.formula.predict(theta), self.loss, is_periodic=True)

    def _find_poor_fits(self, block: CurveBlock, fits: BlockFits) -> Array:
        is_large = (fits.misfit > self.max_misfit) | (
            fits.misfit > self.max_relative_misfit * _compute_variances(block)
        )
        return np.flatnonzero((is_large | ~fits.is_regular) & fits.has_enough_points)

    def _find_matches(self, y: Array, count: int, by_shape: bool) -> Array:
        """Return the indexes of each curve's best templates: by correlation if `by_shape`, and else by distance."""
        values = self.values
        if by_shape and self.is_linear.any():
            values = _center_rows(values)
            values = np.nan_to_num(values / np.linalg.norm(values, axis=1, keepdims=True))
            offsets = np.zeros(len(values))
        else:
            offsets = 0.5 * (values**2).sum(axis=1)
        matches = []
        for curves in np.split(y, range(_MAX_MATCHED_CURVE_COUNT, len(y), _MAX_MATCHED_CURVE_COUNT)):
            scores = _fill_missing_points(curves) @ values.T - offsets
            matches.append(scores.argmax(axis=1)[:, None] if count == 1 else np.argsort(-scores, axis=1)[:, :count])
        return np.concatenate(matches)


def _has_correlated_residuals(block: CurveBlock, predictions: Array, loss: str, is_periodic: bool) -> Array:
    """Return whether the autocorrelation of each curve's residuals is significant, as around a missed peak.

    That of a missed sinusoid can have either sign at any lag, so several lags are also tested if `is_periodic`.
    """
    weights = 1 / np.maximum(predictions, 1) if loss == "poisson" else block.weights
    residuals = np.nan_to_num((block.y - predictions) * (1 if weights is None else np.sqrt(weights)))
    magnitudes = np.pad(np.abs(residuals), ((0, 0), (1, 1)))
    limits = _MAX_SPIKE_RATIO * np.maximum(magnitudes[:, :-2], magnitudes[:, 2:])
    residuals = np.clip(residuals, -limits, limits)
    lags = range(1, 1 + (_PERIODIC_LAG_COUNT if is_periodic else 1))
    covariances = np.array([np.vecdot(residuals[:, lag:], residuals[:, :-lag]) for lag in lags])
    z_scores = np.arctanh(covariances / np.vecdot(residuals, residuals)) * np.sqrt(np.count_nonzero(residuals, axis=1))
    has_oscillation = is_periodic & (np.sum(z_scores**2, axis=0) > _MIN_PERIODIC_CHI_SQUARE)
    return np.asarray((z_scores[0] > _MIN_CORRELATION_Z_SCORE) | has_oscillation)


def find_templates(fitter: LocalFitter, sample: CurveBlock) -> Templates:
    """Search the worst-fitted curve of `sample` and refit all from the fits so far, until that stops improving them."""
    formula, loss, is_linear = fitter.formula, fitter.loss, fitter.is_linear
    placeholder = np.clip(np.nan_to_num(formula.initial_theta, nan=1), formula.lower, formula.upper)[None]
    values = np.zeros((1, formula.point_count))
    templates = Templates(formula, loss, is_linear, fitter.frequencies, placeholder, values, np.inf, np.inf)
    is_usable = (np.isfinite(sample.y).sum(axis=1) >= max(1, sample.free_count)) & ~np.isinf(sample.y).any(axis=1)
    if loss == "poisson":
        is_usable &= ~(sample.y < 0).any(axis=1)
    if not is_usable.any():
        return templates
    sample = sample.select_curves(np.flatnonzero(is_usable))
    fits = templates.try_templates(sample)
    variances = _compute_variances(sample)
    noise_variances = _estimate_noise_variances(sample, loss)
    priorities = np.nan_to_num(variances / noise_variances)  # the clearest signal is searched first
    is_searched = np.zeros(len(variances), bool)
    unsuccessful_count = 0
    for search_index in range(len(variances)):
        indexes = np.argmax(np.where(is_searched, -1, priorities), keepdims=True)
        is_searched[indexes] = True
        previous_misfits = fits.misfit[indexes]
        fits.keep_better(indexes, _search_curve(formula, loss, sample.select_curves(indexes)))
        is_improved = _is_significant_gain(previous_misfits, fits.misfit[indexes], formula.point_count).item()
        unsuccessful_count = 0 if is_improved else unsuccessful_count + 1
        if is_improved or not search_index:
            _refit_sample(templates, sample, fits, indexes)
        if unsuccessful_count == _MAX_UNSUCCESSFUL_SEARCH_COUNT:
            break
        # The two measures alternate, since curves without signal lead the first and noisy ones the second.
        priorities = np.nan_to_num(fits.misfit / (variances if search_index % 2 else noise_variances))
        priorities += priorities.max() * templates.has_missed_oscillation(sample, fits.theta)
    all_indexes = np.arange(len(variances))
    _refit_sample(templates, sample, fits, all_indexes)
    templates.replace_aliases(sample, fits)
    mirror_test = MirrorTest(formula.expression, is_linear, formula.initial_theta)
    if templates.prefer_positive_images(mirror_test, sample, fits):
        templates = replace(templates, mirror_test=mirror_test)
    templates = replace(
        _select_templates(templates, fits, all_indexes),
        max_misfit=_MAX_MISFIT_RATIO * float(np.median(fits.misfit)),
        max_relative_misfit=_MAX_MISFIT_RATIO * float(np.median(np.nan_to_num(fits.misfit / variances))),
    )
    if not (is_regular := fits.is_regular).any():
        return templates
    templates = _add_irregular_templates(templates, sample, fits)
    is_given = np.isfinite(formula.initial_theta) | np.isfinite(np.atleast_2d(sample.theta)).any(axis=0)
    symmetries = find_symmetries(formula, fits.theta[is_regular], fits.stderr[is_regular], is_linear, is_given)
    theta = symmetries.normalize(templates.theta, formula.initial_theta)
    is_feasible = formula.is_feasible(theta)[:, None]
    return replace(templates, theta=np.where(is_feasible, theta, templates.theta), symmetries=symmetries)


def _refit_sample(templates: Templates, sample: CurveBlock, fits: BlockFits, indexes: Array) -> None:
    """Improve `fits` in place from those at `indexes`, and then from each fit that this improves significantly."""
    for _ in range(_MAX_REFIT_COUNT):
        new_templates = replace(_select_templates(templates, fits, indexes), max_misfit=0)
        previous_misfits = fits.misfit.copy()
        fits.keep_better(np.arange(len(sample.y)), new_templates.try_templates(sample))
        indexes = np.flatnonzero(_is_significant_gain(previous_misfits, fits.misfit, templates.formula.point_count))
        if not len(indexes):
            break


def _add_irregular_templates(templates: Templates, sample: CurveBlock, fits: BlockFits) -> Templates:
    """Add the irregular `fits` that `templates` cannot match, such as that of a peak about one point wide."""
    if not len(indexes := np.flatnonzero(~fits.is_regular)):
        return templates
    trials = templates.try_templates(sample.select_curves(indexes))
    indexes = indexes[_is_significant_gain(trials.misfit, fits.misfit[indexes], templates.formula.point_count)]
    if not len(indexes):
        return templates
    theta = np.vstack([templates.theta, fits.theta[indexes]])
    return replace(templates, theta=theta, values=templates.formula.predict(theta))


def _is_significant_gain(previous_misfits: Array, misfits: Array, point_count: int) -> Array:
    return np.asarray(misfits < (1 - min(_MIN_RELATIVE_GAIN, _MIN_CHI_SQUARE_GAIN / point_count)) * previous_misfits)


def _select_templates(templates: Templates, fits: BlockFits, indexes: Array) -> Templates:
    """Return the regular fits at `indexes` as templates, or else the finite ones, or else `templates`."""
    theta = fits.theta[indexes]
    values = templates.formula.predict(theta)
    is_finite = np.isfinite(values).all(axis=1)
    is_regular = is_finite & fits.is_regular[indexes]
    is_template = is_regular if is_regular.any() else is_finite
    return replace(templates, theta=theta[is_template], values=values[is_template]) if is_template.any() else templates


def _search_curve(formula: CurveFormula, loss: str, curve: CurveBlock) -> BlockFits:
    likelihood: Likelihood = PoissonRate() if loss == "poisson" else SquaredLoss()
    if loss == "huber" and (noise_variance := _estimate_noise_variances(replace(curve, weights=None), loss)[0]) > 0:
        likelihood = Huber(scale=float(np.sqrt(noise_variance)))
    theta = np.where(np.isnan(curve.theta), formula.initial_theta, curve.theta).ravel()
    result = search_initial_values(
        formula.prediction,
        formula.points,
        _remove_spikes(curve, loss)[0].astype(float),
        theta,
        weights=None if curve.weights is None else curve.weights.ravel(),
        bounds=(curve.lower.ravel(), curve.upper.ravel()),
        likelihood=likelihood,
    )
    return BLOCK_FITTERS[loss](formula, replace(curve, theta=result.theta))


def _remove_spikes(block: CurveBlock, loss: str) -> Array:
    """Return the values that select initial values: `block.y`, with its spikes clipped if the loss is robust."""
    if loss != "huber":
        return block.y
    medians = np.median(_fill_missing_points(block.y), axis=1, keepdims=True)
    noise_stds = np.sqrt(_estimate_noise_variances(replace(block, weights=None), loss))[:, None]
    standardized = (block.y - medians) / noise_stds
    clipped = medians + np.copysign(clip_spikes(np.abs(standardized)), standardized) * noise_stds
    return np.where(noise_stds > 0, clipped, block.y)


def _fill_missing_points(y: Array) -> Array:
    """Return `y` with each NaN replaced by the previous value, or by the first if there is none."""
    is_observed = y == y
    if is_observed.all():
        return y
    indexes = np.where(is_observed, np.arange(y.shape[1]), is_observed.argmax(axis=1)[:, None])
    return np.take_along_axis(y, np.maximum.accumulate(indexes, axis=1), axis=1)


def _center_rows(y: Array) -> Array:
    return np.asarray(y - y.mean(axis=1, keepdims=True))


def _compute_variances(block: CurveBlock) -> Array:
    """Return the variance of each curve's values, in the units of its misfit."""
    deviations = _center_rows(_fill_missing_points(block.y))
    weighted = deviations if block.weights is None else deviations * block.weights
    return np.asarray(np.einsum("ij,ij->i", weighted, deviations) / deviations.shape[1])


def _estimate_noise_variances(block: CurveBlock, loss: str) -> Array:
    """Return a robust estimate from the differences of adjacent points, in the units of the misfit."""
    if block.weights is not None or loss == "poisson":
        return np.ones(len(block.y))
    differences = np.diff(_fill_missing_points(block.y), prepend=0)
    return np.asarray(np.median(differences**2, axis=1) / 0.91)  # twice the median of a squared standard normal
