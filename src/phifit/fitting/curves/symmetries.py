"""Changes of the parameters that leave a formula's values unchanged: signs, exchanged terms and whole periods.

Curves that start from different values end at different equivalent optima. Mapping all to the same one makes their
parameters comparable.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phifit.engine.ode.primitives import detect_slow_states
from phifit.fitting.curves.formula import CurveFormula
from phifit.fitting.curves.losses import CurveBlock
from phifit.graph.node import Array
from phifit.graph.vectorize import can_vectorize
from phifit.solvers.likelihoods import SquaredLoss

_PERIODS = (1.0, math.pi, 2 * math.pi, 360.0)  # in turns, radians and degrees; the graph may show others
_MAX_CHANGE_COUNT = 4  # sign changes or exchanged pairs in one symmetry
_MAX_CANDIDATE_COUNT = 20_000  # of each kind; enough for four terms of three parameters
_MAX_UNTRACED_CANDIDATE_COUNT = 200
_MAX_SCREENED_POINT_COUNT = 64
_RELATIVE_TOLERANCE = 1e-9
_MAX_COMPENSATION_ITER = 40  # each pair that is no symmetry may use them all
_COMPENSATION_TOLERANCE = 1e-6  # relative to a curve's range; looser than the other, since it ends an iteration
_NEGATION_TOLERANCE = 1e-3  # relative; allows for the error of a compensation


@dataclass(frozen=True)
class Symmetry:
    """The map `signs * theta[order] + shift`. It is applied where `theta @ key` has the wrong sign."""

    order: Array
    signs: Array
    shift: Array
    key: Array

    def apply(self, theta: Array) -> Array:
        return np.asarray(self.signs * theta[:, self.order] + self.shift)


@dataclass(frozen=True)
class CompensatedSymmetry:
    """The map `change`, after which the parameters in `is_solved` restore the formula's values.

    Exchanged rates may turn a fraction into `1 - f`, and the negated width of a sigmoid moves its baseline.
    """

    formula: CurveFormula
    change: Symmetry
    is_solved: Array

    @property
    def key(self) -> Array:
        return self.change.key

    def holds_for(self, theta: Array) -> bool:
        """Return whether some evenly spaced rows of `theta` all have a solution."""
        return all((self.apply(row) != row).any() for row in theta[np.linspace(0, len(theta) - 1, 4, dtype=int), None])

    def apply(self, theta: Array) -> Array:
        """Return the rows after the change and its compensation. A row without a solution is unchanged."""
        formula = self.formula
        values = formula.predict(theta)
        changed = self.change.apply(theta)
        lower, upper = (np.where(self.is_solved, bound, changed) for bound in (formula.lower, formula.upper))
        block = CurveBlock(values, changed, None, lower, upper, "cpu")
        solved = block.solve(formula, SquaredLoss(), _MAX_COMPENSATION_ITER).theta
        errors = np.abs(formula.predict(solved) - values).max(axis=1)
        return np.where((errors <= _COMPENSATION_TOLERANCE * np.ptp(values, axis=1))[:, None], solved, theta)


@dataclass(frozen=True)
class Symmetries:
    """`periods` has the period of each parameter, or zero."""

    maps: Sequence[Symmetry | CompensatedSymmetry]
    periods: Array

    def normalize(self, theta: Array, given: Array) -> Array:
        """Return the equivalent rows with the signs, order and phases of `given`, whose NaN selects the default.

        By default parameters are positive, terms are in ascending order, and phases are nearest to zero.
        """
        theta = theta.copy()
        for symmetry in self.maps:
            is_key = symmetry.key != 0
            expected_signs = np.where(given[..., is_key] @ symmetry.key[is_key] < 0, -1, 1)
            if (is_reversed := expected_signs * (theta @ symmetry.key) < 0).any():
                theta[is_reversed] = symmetry.apply(theta[is_reversed])
        turns = np.where(self.periods > 0, np.round((theta - np.nan_to_num(given)) / self.periods), 0)
        return np.asarray(theta - turns * self.periods)


def find_symmetries(
    formula: CurveFormula, theta: Array, stderr: Array, is_linear: Array, is_given: Array
) -> Symmetries:
    """Test candidate maps on the rows of `theta`, which are fitted parameters with the standard errors `stderr`."""
    size = theta.shape[1]
    identity = _create_identity(size)
    units = np.eye(size)
    periods = _find_periods(formula, theta)
    maps = _find_sign_maps(formula, theta, _list_sign_changes(identity, periods), is_linear, periods)

    # Terms are ordered by the pair of parameters that the user has given, or else that the data separate best.
    exchanges: list[Symmetry | CompensatedSymmetry] = []
    for symmetry in _select_symmetries(formula, theta, _list_exchanges(identity, is_linear)):
        order = symmetry.order
        is_pair = order > identity.order
        index = np.lexsort(
            [_compute_separations(theta, stderr, order), ~is_linear, is_given & is_given[order], is_pair]
        )[-1]
        exchanges.append(replace(symmetry, key=units[order[index]] - units[index]))
    if not exchanges and all(symmetry.order is identity.order for symmetry in maps):
        exchanges += _find_compensated_exchanges(formula, theta, stderr, is_linear, is_given)
    compensated_maps = _find_compensated_sign_maps(formula, theta, is_linear, periods, maps)
    return Symmetries([*maps, *compensated_maps, *exchanges * min(size, len(exchanges))], periods)


def align_fits(formula: CurveFormula, theta: Array, stderr: Array) -> Array:
    """Return the equivalents of the rows of `theta` with the signs and order of the first, and the smallest phases.

    A phase with an initial value is nearest to that. A row whose equivalent is out of bounds is unchanged.
    """
    is_linear = formula.expression.find_linear_parameters(formula.lower < formula.upper)
    with np.errstate(all="ignore"):
        symmetries = find_symmetries(formula, theta, stderr, is_linear, np.isfinite(formula.initial_theta))
        aligned = symmetries.normalize(theta, np.where(symmetries.periods > 0, formula.initial_theta, theta[0]))
    return np.where(formula.is_feasible(aligned)[:, None], aligned, theta)


def _find_periods(formula: CurveFormula, theta: Array) -> Array:
    """Return each parameter's shortest period, or zero. That of an offset in a sinusoid follows from its factor."""
    size = theta.shape[1]
    units = np.eye(size)
    candidates = set(itertools.product(_PERIODS, range(size)))
    expression = formula.expression
    point_indexes = np.arange(formula.point_count)[:, None]
    for argument in expression.list_periodic_arguments():
        for index in expression.parameter_indexes[argument]:
            values = expression.evaluate_node(argument, np.stack([theta[0], theta[0] + units[index]]), point_indexes)
            slopes = np.abs(np.diff(values))
            if np.ptp(slopes) < _RELATIVE_TOLERANCE * slopes.max():
                candidates |= {(angle / slopes.mean(), index) for angle in (math.pi, 2 * math.pi)}
    identity = _create_identity(size)
    shifts = (replace(identity, shift=period * units[index]) for period, index in sorted(candidates, reverse=True))
    periods = np.zeros(size)
    for symmetry in _select_symmetries(formula, theta, shifts):
        periods = np.where(symmetry.shift > 0, symmetry.shift, periods)
    return periods


def _find_compensated_sign_maps(
    formula: CurveFormula, theta: Array, is_linear: Array, periods: Array, maps: Sequence[Symmetry]
) -> list[CompensatedSymmetry]:
    """Return the sign changes and half periods that `maps` lacks, and that two or more linear parameters compensate."""
    if is_linear.sum() < 2:
        return []
    identity = _create_identity(len(periods))
    units = np.eye(len(periods))
    found = []
    for index in np.flatnonzero(~is_linear & (formula.lower < formula.upper)):
        unit = units[index]
        if any(x.shift[index] if periods[index] else x.signs[index] < 0 for x in maps):
            continue
        change = (
            replace(identity, shift=periods / 2 * unit) if periods[index] else replace(identity, signs=1 - 2 * unit)
        )
        symmetry = CompensatedSymmetry(formula, change, is_linear)
        if not symmetry.holds_for(theta):
            continue
        # The key is the parameter itself or, after half a period, the amplitude that this negates.
        is_negated = np.isclose(symmetry.apply(theta[:1])[0] / theta[0], -1, _NEGATION_TOLERANCE)
        keys = units[is_negated & is_linear] if periods[index] else [unit]
        found += [replace(symmetry, change=replace(change, key=key)) for key in keys[:1]]
    return found


def _compute_separations(theta: Array, stderr: Array, order: Array) -> Array:
    """Return the median distance, in standard errors, from each parameter to the one that `order` replaces it by."""
    distances = np.abs(theta - theta[:, order]) / (stderr + stderr[:, order])
    return np.asarray(np.nan_to_num(np.median(distances, axis=0)))


def _find_compensated_exchanges(
    formula: CurveFormula, theta: Array, stderr: Array, is_linear: Array, is_given: Array
) -> list[CompensatedSymmetry]:
    """Return the exchanges of two nonlinear parameters that the others compensate. The last takes precedence."""
    size = theta.shape[1]
    units = np.eye(size)
    is_free = formula.lower < formula.upper
    pairs = itertools.combinations(np.flatnonzero(is_free & ~is_linear).tolist(), 2) if is_free.sum() > 2 else ()
    ranked = []
    for i, j in pairs:
        change = replace(_create_identity(size), order=_exchange_pairs(size, [(i, j)]), key=units[j] - units[i])
        exchange = CompensatedSymmetry(formula, change, is_free & (change.key == 0))
        if exchange.holds_for(theta):
            optima = np.vstack([theta[:1], exchange.apply(theta[:1])])
            if (optima[detect_slow_states(formula.prediction, optima, formula.points)] @ change.key > 0).any():
                exchange = replace(exchange, change=replace(change, key=-change.key))
            ranked.append(((is_given[i] & is_given[j], _compute_separations(theta, stderr, change.order)[i]), exchange))
    return [exchange for _, exchange in sorted(ranked, key=lambda item: item[0])]


def find_sign_symmetries(formula: CurveFormula, theta: Array, is_eligible: Array) -> Symmetries:
    """Like `find_symmetries`, for changes of only the signs of eligible parameters. They change no standard error."""
    periods = np.zeros(len(is_eligible))
    identity = _create_identity(len(periods))
    changes = _list_sign_changes(identity, periods)
    candidates = (x for x in changes if x.order is identity.order and is_eligible[x.signs < 0].all())
    return Symmetries(_find_sign_maps(formula, theta, candidates, ~is_eligible, periods), periods)


def _create_identity(size: int) -> Symmetry:
    return Symmetry(np.arange(size), np.ones(size), np.zeros(size), np.zeros(size))


def _find_sign_maps(
    formula: CurveFormula, theta: Array, candidates: Iterator[Symmetry], is_secondary: Array, periods: Array
) -> list[Symmetry]:
    """Return at most one map for each sign. None changes a sign that an earlier one has set."""
    priorities = np.lexsort([is_secondary, periods > 0])
    maps: dict[int, Symmetry] = {}
    for symmetry in _select_symmetries(formula, theta, candidates):
        index = next(i for i in priorities if symmetry.signs[i] < 0)
        maps.setdefault(index, replace(symmetry, key=np.eye(len(periods))[index]))
    return [maps[index] for index in priorities if index in maps and not periods[index]]


def _list_sign_changes(identity: Symmetry, periods: Array) -> Iterator[Symmetry]:
    """Yield sign changes, alone and with half a period or an exchanged pair. The simplest come first."""
    size = len(periods)
    units = np.eye(size)
    for count in range(1, _MAX_CHANGE_COUNT + 1):
        for indexes in itertools.combinations(range(size), count):
            flipped = replace(identity, signs=1 - 2 * units[list(indexes)].sum(axis=0))
            yield flipped
            yield from (replace(flipped, shift=periods / 2 * unit) for unit in units[periods > 0])
            for pair in itertools.combinations(range(size), 2) if count == 1 else ():
                yield replace(flipped, order=_exchange_pairs(size, [pair]))


def _list_exchanges(identity: Symmetry, is_linear: Array) -> Iterator[Symmetry]:
    size = len(is_linear)
    pairs = [(i, j) for i, j in itertools.combinations(range(size), 2) if is_linear[i] == is_linear[j]]

    def list_matchings(count: int, candidates: list[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
        for index, pair in enumerate(candidates):
            disjoint = [other for other in candidates[index + 1 :] if {*pair}.isdisjoint(other)] if count > 1 else []
            yield from ([pair, *rest] for rest in (list_matchings(count - 1, disjoint) if count > 1 else [[]]))

    for count in range(1, _MAX_CHANGE_COUNT + 1):
        yield from (replace(identity, order=_exchange_pairs(size, x)) for x in list_matchings(count, pairs))


def _exchange_pairs(size: int, pairs: Sequence[tuple[int, ...]]) -> Array:
    order = np.arange(size)
    for i, j in pairs:
        order[i], order[j] = j, i
    return order


def _select_symmetries(formula: CurveFormula, theta: Array, candidates: Iterator[Symmetry]) -> list[Symmetry]:
    """Return the candidates that change no value: first at a few points if the formula allows, and then at all."""
    is_traced = can_vectorize(formula.prediction)
    selected = list(itertools.islice(candidates, _MAX_CANDIDATE_COUNT if is_traced else _MAX_UNTRACED_CANDIDATE_COUNT))
    stride = -(-formula.point_count // _MAX_SCREENED_POINT_COUNT) if is_traced else 1
    screen = replace(formula, points={name: array[::stride] for name, array in formula.points.items()})
    for index, row in enumerate(theta[[0, *np.linspace(0, len(theta) - 1, 4, dtype=int)], None]):
        values = (formula if index else screen).predict(np.vstack([row, *(x.apply(row) for x in selected)]))
        is_equal = np.abs(values[1:] - values[0]).max(axis=1) <= _RELATIVE_TOLERANCE * np.ptp(values[0])
        selected = list(itertools.compress(selected, is_equal))
    return selected
