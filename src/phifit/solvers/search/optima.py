"""The comparison of local optima: which of several equivalent ones to return, and which others the data allow."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from phifit.engine.ode.primitives import detect_slow_states
from phifit.graph.node import Array, Node
from phifit.solvers.search.curve import Curve, Fits
from phifit.solvers.search.expression import Expression
from phifit.solvers.search.mirrors import MirrorTest, compute_max_excess

# Differences of the deviance, which is twice the negative log likelihood.
_EQUAL_DEVIANCE = 1e-3
_RIVAL_DEVIANCE = 4.0  # a likelihood ratio test of one parameter rejects a larger one at the 5% level
_SIGNIFICANT_DEVIANCE = 10.0  # higher, since the best of many optima gains a little by chance
_MIN_SOLUTION_DISTANCE = 3.0  # in standard errors
_EQUAL_RELATIVE_DISTANCE = 1e-2  # above the error of a converged fit
_MAX_ALIAS_MISMATCH = 0.5  # in radians, accumulated over all points
_MAX_RIVAL_COUNT = 3
_MAX_TIE_COUNT = 64
_MAX_RELATIVE_DISTANCE = 0.2  # an initial value that is further off does not indicate which equivalent is meant
_SIMPLIFICATION_ROUND_COUNT = 3
_BASELINE_MAX_ITER = 20
_MIRROR_MAX_ITER = 200
_EXCHANGE_POWERS = np.array([(-1, 1), (-1, -1), (1, 1), (1, -1)])


class Rival(NamedTuple):
    """Another local optimum and its deviance above that of the returned one, to which `stderrs` belong."""

    theta: Array
    excess_deviance: float
    stderrs: Array


class OptimumComparison:
    """Compares fits of `curve`. `initial_theta` has the user's initial values, and NaN where there is none."""

    def __init__(self, curve: Curve, expression: Expression, is_linear: Array, initial_theta: Array) -> None:
        self._curve = curve
        self._expression = expression
        self._is_linear = is_linear
        self._initial_theta = initial_theta
        self._phases = expression.list_periodic_arguments()
        self._differences = expression.list_parameter_differences()
        self._residual_dof = max(1, int(np.count_nonzero(curve.weights)) - len(is_linear))
        self._mirror_test = MirrorTest(expression, is_linear, initial_theta)

    def order_fits(self, fits: Fits, earlier_fits: Fits) -> Fits:
        """Return `fits` and the simplest equivalent of their best, which comes first.

        Symmetries give a formula equivalent optima: a negative width, a phase plus 2π, an alias, or permuted terms.
        `earlier_fits`, whose losses may be those of a sample, supply some of them.
        """
        ties = _move_duplicates_to_end(self._select_ties(earlier_fits).theta)[:_MAX_TIE_COUNT]
        best = fits[:1]
        for _ in range(_SIMPLIFICATION_ROUND_COUNT):
            variants = np.clip(np.vstack([ties, self._propose_variants(best.theta[0])]), *self._curve.bounds)
            variants = self._curve.minimize_loss(variants, 3 * int(self._is_linear.any()), self._is_linear).theta
            equivalents = (best + self._curve.minimize_loss(variants, 10, tol=1e-5)).sort_by_loss()
            equivalents = self._select_ties(self.drop_aliases(equivalents))
            simplest = equivalents[self._find_simplest(equivalents.theta)]
            fits += equivalents
            if np.allclose(simplest.theta, best.theta, rtol=1e-4, atol=0):
                break
            best = simplest
            ties = ties[:0]
        return best + fits.sort_by_loss()

    def prefer_positive_image(self, fits: Fits) -> Fits:
        """Return `fits`, preceded by the positive mirror image of the first unless the data reject it."""
        curve = self._curve
        theta = fits.theta[:1]
        if not self._mirror_test.find_negative_parameters(theta).any():
            return fits
        starts = np.clip(np.vstack(self._mirror_test.propose_starts(theta)), *curve.bounds)
        starts = curve.minimize_loss(starts, 3 * int(self._is_linear.any()), self._is_linear).theta
        images = curve.minimize_loss(starts, _MIRROR_MAX_ITER, tol=1e-5).sort_by_loss()
        excesses = self._compute_excess_deviance(images.loss, fits.loss[0])
        max_excess = compute_max_excess(self._residual_dof, bool(curve.likelihood.dispersion))
        is_plausible = images.is_converged & (np.abs(excesses) > _EQUAL_DEVIANCE) & (excesses < max_excess)
        for index in np.flatnonzero(is_plausible):
            image = images[index : index + 1]
            stderrs = np.sqrt(self._estimate_dispersion(image.loss[0]) * curve.compute_variances(image.theta)[0])
            if self._is_positive_image(theta[0], image.theta[0], stderrs):
                return image + fits
        return fits

    def _is_positive_image(self, theta: Array, image: Array, stderrs: Array) -> bool:
        values, image_values = (self._curve.predict(row).reshape(1, -1) for row in (theta, image))
        return bool(self._mirror_test.is_positive_image(theta[None], values, image[None], image_values, stderrs)[0])

    def drop_aliases(self, fits: Fits) -> Fits:
        """Return the sorted `fits` without aliases of any lower frequency that the data do not reject.

        Where a parameter sets both a phase and an envelope, an alias frees the phase and so fits slightly better.
        """
        is_alias = np.zeros(len(fits.loss), bool)
        is_plausible = self._compute_excess_deviance(fits.loss, fits.loss[0]) < _SIGNIFICANT_DEVIANCE
        for phase in self._phases:
            differences = np.abs(np.diff(self._evaluate_phases(fits.theta, phase), axis=0))
            steps = np.where(differences > 0, differences, np.inf).min(axis=0, initial=np.inf)
            reduced_steps = np.abs(steps - np.pi * np.round(steps / np.pi))  # a squared sine has the period π
            is_lower = steps[is_plausible] < steps[:, None] - _MAX_ALIAS_MISMATCH
            mismatches = np.abs(reduced_steps[:, None] - reduced_steps[is_plausible]) * len(differences)
            is_alias |= (is_lower & (mismatches < _MAX_ALIAS_MISMATCH)).any(axis=1) & (steps > np.pi / 2)
        return fits[~is_alias] if is_alias[0] and (is_plausible & ~is_alias).any() else fits

    def compare_with_baseline(self, theta: Array, min_loss: float) -> tuple[bool, bool]:
        """Return whether the optimum is significantly better than `theta`, and whether it is worse.

        Any NaN in `theta` is fitted first.
        """
        excess = self._compute_excess_deviance(self._complete_baseline(theta).loss, min_loss)[0]
        outlier_gain = 2 * np.log(self._curve.y.size)  # of fitting the largest residual
        return not excess <= _SIGNIFICANT_DEVIANCE + outlier_gain, bool(excess < -_EQUAL_DEVIANCE)

    def find_rivals(self, fits: Fits) -> list[Rival]:
        """Return the optima that the data do not reject, and that differ from the first by more than a symmetry."""
        excesses = self._compute_excess_deviance(fits.loss, fits.loss[0])
        dispersion = self._estimate_dispersion(fits.loss[0])
        selected = [(fits.theta[0], self._curve.predict(fits.theta[0]), 0.0)]
        stderrs = np.sqrt(dispersion * self._curve.compute_variances(fits.theta[:1])[0])
        # The same curve with more negative values and no fewer negative differences is a convention of signs.
        sign_counts = np.sum(fits.theta < 0, axis=1)
        difference_counts = self._count_negative_differences(fits.theta)
        is_mirror = (sign_counts > sign_counts[0]) & (difference_counts >= difference_counts[0])
        aligned_theta, has_equal_phases = self._align_phases(fits, np.abs(excesses) < _EQUAL_DEVIANCE)
        for index in np.flatnonzero(fits.is_converged & (excesses < _RIVAL_DEVIANCE))[: 2 * _MAX_TIE_COUNT]:
            theta = aligned_theta[index]
            if any(_is_relabeling(theta, other, stderrs) for other, _, _ in selected):
                continue
            outputs = self._curve.predict(theta)
            # Within one basin the squared distance between predictions equals the difference of the deviances.
            distances = [np.sum(self._curve.weights * (outputs - other) ** 2) / dispersion for _, other, _ in selected]
            is_distinct = min(distances) > 2 * abs(excesses[index]) + 1
            is_tie = abs(excesses[index]) < _EQUAL_DEVIANCE and not is_mirror[index]
            is_second_solution = is_tie and all(
                _is_separate_solution(theta, other, stderrs) for other, _, _ in selected
            )
            # Distant parameters can give almost the same curve. A symmetry would give exactly the same deviance.
            is_distant = all(
                abs(excesses[index] - excess) > _EQUAL_DEVIANCE and _is_outside_errors(theta, other, stderrs)
                for other, _, excess in selected
            )
            is_better_image = (
                len(selected) == 1
                and excesses[index] < -_EQUAL_DEVIANCE
                and self._is_positive_image(theta, fits.theta[0], stderrs)
            )
            if is_distinct or is_distant or is_better_image or (is_second_solution and has_equal_phases[index]):
                selected.append((theta, outputs, float(excesses[index])))
        return [
            Rival(theta, 0.0, stderrs)
            if abs(excess) < _EQUAL_DEVIANCE
            else Rival(self._simplify_rival(theta), excess, stderrs)
            for theta, _, excess in selected[1 : 1 + _MAX_RIVAL_COUNT]
        ]

    def _align_phases(self, fits: Fits, is_tie: Array) -> tuple[Array, Array]:
        """Return theta with the first fit's phase parameters in each tie that keeps its loss, and a mask of those.

        This removes differences of whole periods, which are no second solution. A tie whose phases already have the
        same values, as with the same product of index and thickness, keeps its parameters and is in the mask.
        """
        indexes = [index for phase in self._phases for index in self._expression.parameter_indexes[phase]]
        theta = fits.theta.copy()
        has_equal_phases = is_tie.copy()
        if indexes and is_tie.any():
            theta[:, indexes] = theta[0, indexes]
            losses = self._curve.minimize_loss(theta[is_tie], 0, False).loss
            has_equal_phases[is_tie] = np.abs(self._compute_excess_deviance(losses, fits.loss[0])) < _EQUAL_DEVIANCE
        has_equal_values = is_tie.copy()
        for phase in self._phases:
            values = self._evaluate_phases(fits.theta, phase)
            has_equal_values &= np.abs(values - values[:, :1]).max(axis=0) < _MAX_ALIAS_MISMATCH
        is_aligned = has_equal_phases & ~has_equal_values
        return np.where(is_aligned[:, None], theta, fits.theta), has_equal_phases | has_equal_values

    def find_baseline_rivals(self, theta: Array, fits: Fits) -> list[Rival]:
        """Return the rivals among `fits` of the local optimum at `theta`, except those that fit exactly as well."""
        baseline = self._curve.minimize_loss(self._complete_baseline(theta).theta, _BASELINE_MAX_ITER, tol=1e-5)
        return [rival for rival in self.find_rivals(baseline + fits) if rival.excess_deviance]

    def _complete_baseline(self, theta: Array) -> Fits:
        """Return the fit of only the parameters that are NaN in `theta`."""
        is_unknown = np.isnan(theta)
        return self._curve.minimize_loss(
            np.nan_to_num(theta)[None], _BASELINE_MAX_ITER * int(is_unknown.any()), is_unknown
        )

    def _simplify_rival(self, theta: Array) -> Array:
        """Return the simplest variant of `theta` with the same loss. A refit could end at another optimum."""
        with_one_negative = np.abs(theta) * (1 - 2 * np.eye(len(theta))[theta < 0])
        variants = np.clip(np.vstack([theta, with_one_negative, self._propose_variants(theta)]), *self._curve.bounds)
        losses = self._curve.minimize_loss(variants, 0, False).loss
        variants = variants[np.abs(self._compute_excess_deviance(losses, losses[0])) < _EQUAL_DEVIANCE]
        return np.asarray(variants[self._find_simplest(variants)][0])

    def _estimate_dispersion(self, min_loss: float) -> float:
        curve = self._curve
        rounding_error = float(1e-18 * np.mean(curve.weights * curve.y**2) + np.finfo(float).tiny)
        return max(curve.likelihood.dispersion or 0.0, float(2 * min_loss / self._residual_dof), rounding_error)

    def _compute_excess_deviance(self, loss: Array, min_loss: float) -> Array:
        return np.asarray(2 * (loss - min_loss) / self._estimate_dispersion(min_loss))

    def _select_ties(self, fits: Fits) -> Fits:
        return fits[self._compute_excess_deviance(fits.loss, fits.loss.min()) < _EQUAL_DEVIANCE]

    def _propose_variants(self, theta: Array) -> Array:
        """Return `theta` with other signs, phases and aliases, and with the operands of a difference exchanged."""
        units = np.eye(len(theta))
        variants = [np.abs(theta), -theta, *(theta * (1 - 2 * units[theta < 0]))]
        for phase in self._phases:
            indexes = list(self._expression.parameter_indexes[phase])
            for start in (theta, theta * (1 - 2 * units[indexes].sum(axis=0))):
                variants += [start - shift * units[i] for i in indexes for shift in self._list_shifts(start, i, phase)]
        return np.array([*variants, *itertools.islice(self._exchange_operands(theta), _MAX_TIE_COUNT)])

    def _exchange_operands(self, theta: Array) -> Iterator[Array]:
        """Yield `theta` with one parameter of each operand of a difference changed, to exchange the operands' values.

        One of the results does so if the operands are proportional to those parameters, or to their reciprocals.
        """
        for node in self._differences:
            left, right = (self._expression.parameter_indexes[x] for x in node.inputs)
            ratio = np.divide(*(self._expression.evaluate_without_data(x, theta[None])[0] for x in node.inputs))
            for i, j in itertools.product(sorted(left - right), sorted(right - left)):
                for values in (theta[[j, i]], *(theta[[i, j]] * ratio**powers for powers in _EXCHANGE_POWERS)):
                    variant = theta.copy()
                    variant[[i, j]] = values
                    yield variant

    def _count_negative_differences(self, theta: Array) -> Array:
        return np.asarray(np.sum(self._expression.evaluate_differences(theta) < 0, axis=1))

    def _count_exterior_locations(self, theta: Array) -> Array:
        counts = np.zeros(len(theta), int)
        for index, column in self._expression.find_locations().items():
            counts += (theta[:, index] < column.min()) | (theta[:, index] > column.max())
        return counts

    def _list_shifts(self, theta: Array, index: int, phase: Node) -> Array:
        """Return the multiples of half a period that bring `theta[index]`, or the first value of `phase`, near zero."""
        before, after = self._evaluate_phases(np.stack([theta, theta + np.eye(len(theta))[index]]), phase).T
        slopes = np.unique(after - before)
        # A constant slope is that of an offset. Otherwise the spacing of the slopes gives a frequency's aliases.
        steps = np.diff(slopes)[np.diff(slopes) > 1e-6 * np.abs(slopes).max()]
        period = 2 * np.pi / (steps.min() if len(steps) else abs(slopes[0]))
        distances = np.array([theta[index]] if len(steps) else [theta[index], before[0] / slopes[0]])
        shifts = period * np.add.outer(np.round(distances / period), [0, -0.5, 0.5]).ravel()
        return np.asarray(shifts[np.isfinite(shifts)])

    def _evaluate_phases(self, theta: Array, phase: Node) -> Array:
        """Return `(points, rows of theta)` values, in ascending order of the phase's first column."""
        column = self._expression.first_columns[phase]
        assert column
        return self._expression.evaluate_node(phase, theta, self._expression.columns[column].argsort()[:, None])

    def _find_simplest(self, theta: Array) -> Array:
        """Return the index of the best row by frequency, sign, distance from the initial values, and then size.

        Before size come locations within the data's range, and then the sign of differences: a formula with `ka - ke`
        is written for the case that it is positive, and an ODE for the case that its unobserved states decay first.
        Then a negative amplitude is preferred to a negative nonlinear parameter, such as a stoichiometry.
        """
        phase_spans, phase_offsets = np.zeros((2, len(theta)))
        has_preferred_sign = ~(self._initial_theta < 0)
        for phase in self._phases:
            values = self._evaluate_phases(theta, phase)
            phase_spans += np.ptp(values, axis=0)
            terms = phase.inputs if phase.op.name in ("add", "subtract") else ()
            offsets = [x for x in terms if not self._expression.first_columns[x]]
            has_preferred_sign[[index for x in offsets for index in self._expression.parameter_indexes[x]]] = False
            if not offsets:  # the t0 of sin(w * (x - t0)) belongs near the first point
                phase_offsets += np.abs(values[0]).round(1)
        distances = np.abs(theta - self._initial_theta) / (np.abs(theta) + np.abs(self._initial_theta))
        is_negative = (theta < 0) & has_preferred_sign
        keys = (
            phase_spans > 1.01 * phase_spans.min(),
            is_negative.sum(axis=1),
            np.nansum(np.minimum(distances, _MAX_RELATIVE_DISTANCE), axis=1).round(2),
            phase_offsets,
            self._count_exterior_locations(theta),
            self._count_negative_differences(theta),
            detect_slow_states(self._curve.prediction, theta, self._curve.points),
            np.sum(is_negative & ~self._is_linear, axis=1),
            np.log(np.abs(theta) + np.finfo(float).tiny).sum(axis=1),
        )
        return np.lexsort(keys[::-1])[:1]


def _move_duplicates_to_end(theta: Array) -> Array:
    """Return the rows of `theta` with near duplicates last, so that a prefix covers as many optima as it can."""
    _, indexes = np.unique(np.hstack(np.frexp(theta)).round(2), axis=0, return_index=True)
    return theta[np.argsort(~np.isin(np.arange(len(theta)), indexes), kind="stable")]


def _compute_tolerances(theta: Array, stderrs: Array) -> Array:
    """Return the distances within which values equal `theta`. A relative one alone would depend on the origin of x."""
    return np.asarray(np.fmin(_EQUAL_RELATIVE_DISTANCE * np.abs(theta), _MIN_SOLUTION_DISTANCE * stderrs))


def _is_relabeling(first: Array, second: Array, stderrs: Array) -> bool:
    """Return whether only signs or the order of terms differ. A single exchanged pair usually changes the meaning."""
    tolerances = _compute_tolerances(second, stderrs)
    is_different = np.abs(np.abs(first) - np.abs(second)) > tolerances
    if is_different.sum() == 2 and _has_exchanged_pair(first, second, stderrs):
        return False
    return _has_equal_magnitudes(first, second, tolerances)


def _is_outside_errors(first: Array, second: Array, stderrs: Array) -> bool:
    """Return whether two optima differ by several standard errors, whatever their signs and the order of terms."""
    tolerances = _MIN_SOLUTION_DISTANCE * stderrs
    is_different = np.abs(np.abs(first) - np.abs(second)) > tolerances
    return bool(np.isfinite(stderrs).all() and is_different.any()) and not _has_equal_magnitudes(
        first, second, tolerances
    )


def _has_equal_magnitudes(first: Array, second: Array, tolerances: Array) -> bool:
    """Return whether the sorted absolute values agree within `tolerances`, which are in the order of `second`."""
    order = np.argsort(np.abs(second))
    return bool((np.abs(np.sort(np.abs(first)) - np.abs(second)[order]) <= tolerances[order]).all())


def _is_separate_solution(first: Array, second: Array, stderrs: Array) -> bool:
    """Return whether two optima differ by more than a convention of signs, one parameter's period, or a flat ridge."""
    if _has_exchanged_pair(first, second, stderrs):
        return True
    is_different = np.abs(first - second) > _MIN_SOLUTION_DISTANCE * stderrs
    has_equal_signs = (np.sign(first) == np.sign(second))[is_different].all()
    return bool(np.isfinite(stderrs).all() and has_equal_signs and is_different.sum() > 1)


def _has_exchanged_pair(first: Array, second: Array, stderrs: Array) -> bool:
    """Return whether two parameters have exchanged their values, as absorption and elimination rates can."""
    is_equal = np.abs(first[:, None] - second) <= _compute_tolerances(second, stderrs)
    is_equal &= np.isfinite(stderrs)  # the factors of a product are exchanged along a flat ridge
    return bool((is_equal & is_equal.T & ~is_equal.diagonal()).any())
