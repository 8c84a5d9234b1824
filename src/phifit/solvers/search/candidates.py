"""Random parameters under which each part of a formula varies on a scale that the data can show.

A goal, such as the magnitude of y, is propagated from the output to the parameters. The argument of a nonlinear
function gets a new goal: to change by about one between two random points. So a rate becomes the inverse of a distance
between points, a location a point's coordinate, and a frequency one of the periodogram's, in any units.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from phifit.data.sinusoids import extract_sinusoids, find_frequencies
from phifit.graph.node import PARAMETER, Array, Node
from phifit.solvers.search.expression import Expression

# Probabilities that trade the usual meaning of a formula against the unusual one. None is sensitive.
_NEGATIVE_FRACTION = 0.2  # of parameters whose sign the goal leaves open
_UNINFORMED_FRACTION = 0.03  # of parameters that ignore their goal
_LOCATION_FRACTIONS = {True: 0.85, False: 0.3}  # of offsets that cancel the data term: as in x - c, and in x + k
_PAIRED_LOCATION_FRACTION = 0.5  # of candidates whose x0 and x1 are drawn from x if the formula has x1 - x0
_RESONANT_FRACTION = 0.5  # of candidates in which two nearly constant terms are made to cancel
_MAX_RESONANT_VARIATION = 0.2  # relative; terms that vary more cancel by chance often enough
_MAGNITUDE_POINT_COUNT = 8  # at which the size of an output's term is measured
_MAX_CYCLE_COUNT = 2**15
_PHASE_POINT_COUNT = 16  # at which the range of a phase is measured
_PHASE_SHAPE_COUNT = 4  # each takes a periodogram; more resolve a dispersive phase in fewer rounds

_PRODUCTS = ("multiply", "multiply_no_nan", "divide")
_SUMS = ("add", "subtract")
_COMPARISONS = ("greater", "greater_equal", "equal", "maximum", "fmax")
_ROOT_EXPONENTS = {"sqrt": 2, "cbrt": 3}
_LOGARITHM_BASES = {"log": np.e, "log2": 2.0, "log10": 10.0, "log1p": np.e}


@dataclass(frozen=True)
class _Goal:
    """What a node should equal. The last axis of each array is the candidate.

    `size` is the largest magnitude at `points` or, if `is_difference`, the change between the first two. It is NaN if
    it is unconstrained. `offset` is the value at the first point that an additive parameter should produce.
    """

    points: Array
    size: Array
    is_difference: bool = False
    offset: Array | float = 0.0

    def with_size(self, size: Array) -> _Goal:
        return _Goal(self.points, size, self.is_difference)

    def measure_size(self, values: Array) -> Array:
        return np.asarray(np.abs(values[1] - values[0]) if self.is_difference else np.abs(values).max(axis=0))


class CandidateSampler:
    """Draws candidates for an expression. Locations and frequencies concentrate where `residuals` are large.

    `y` and `residuals` have a row for each point and a column for each output.
    """

    def __init__(
        self, expression: Expression, y: Array, residuals: Array, bounds: tuple[Array, Array], rng: np.random.Generator
    ) -> None:
        self._expression = expression
        self._y = y
        self._residuals = residuals
        self._bounds = bounds
        self._rng = rng
        squares = np.sum((residuals - np.median(residuals, axis=0)) ** 2, axis=1)
        self._cumulative_weights = np.cumsum(squares + (squares.mean() or 1.0))
        self._sort_column = cache(lambda x: np.unique(expression.columns[x], return_index=True, return_inverse=True))
        self._theta = np.zeros((0, 0))
        self._is_drawn = np.zeros((0, 0), bool)
        self._pending: set[int] = set()

    def complete_candidates(self, theta: Array) -> Array:
        """Return the candidates `theta`, `(candidates, parameters)`, with each NaN replaced by a random value."""
        self._theta = theta.copy()
        self._is_drawn = np.isnan(theta)
        self._pending = set(range(theta.shape[1]))
        self._draw_paired_locations()
        with np.errstate(all="ignore"):
            for output, y in zip(self._expression.outputs, self._y.T, strict=True):
                points = self._draw_anchors((_MAGNITUDE_POINT_COUNT, len(theta)))
                self._assign(output, _Goal(points, np.abs(y[points]).max(axis=0)))
            for node in self._expression.parameters:
                self._solve(node, self._draw_uninformed_values())
            for phase in self._expression.list_periodic_arguments():
                self._rescale_nonlinear_phase(phase)
            for node, column in self._expression.first_columns.items():
                if node.op.name in _SUMS and column and all(map(self._has_data, node.inputs)):
                    self._balance_terms(node)
        return self._theta

    def _draw_paired_locations(self) -> None:
        """In some candidates, give values near the data to locations that also occur in a difference such as `x1 - x0`.

        A goal may reach that difference before `x - x0`, and would then ignore the origin of x.
        """
        expression = self._expression
        differences = expression.list_parameter_differences()
        paired_indexes = {index for node in differences for index in expression.parameter_indexes[node]}
        locations = {index: x for index, x in expression.find_locations().items() if index in paired_indexes}
        if not locations:
            return
        is_selected = self._draw_flags(_PAIRED_LOCATION_FRACTION)
        for index, column in locations.items():
            first, second = self._rng.choice(column, (2, len(is_selected)))
            values = first + 0.2 * self._rng.standard_cauchy(len(first)) * (second - first)
            is_drawn = is_selected & np.isnan(self._theta[:, index])
            self._theta[is_drawn, index] = np.clip(values, *(bound[index] for bound in self._bounds))[is_drawn]

    def _assign(self, node: Node, goal: _Goal) -> None:
        """Set the pending parameters of `node`, so that it roughly meets `goal`."""
        name = node.op.name
        if not self._is_pending(node):
            return
        if not self._has_data(node):
            self._solve(node, goal.size)
        elif name in ("negative", "absolute"):
            self._assign(node.inputs[0], replace(goal, offset=-goal.offset))
        elif name in _PRODUCTS:
            self._assign_product(node, goal)
        elif name in _SUMS:
            self._assign_sum(node, goal)
        elif name in _COMPARISONS:
            self._assign_sum(node, _Goal(self._draw_pairs(node), goal.size, True))
        elif name == "where":
            for source in node.inputs:
                self._assign(source, goal)
        elif name in _ROOT_EXPONENTS:
            self._assign(node.inputs[0], goal.with_size(goal.size ** _ROOT_EXPONENTS[name]))
        elif name in _LOGARITHM_BASES:
            self._assign(node.inputs[0], _Goal(self._draw_pairs(node), self._draw_factors(10)))
        elif name == "power":
            self._assign_power(node, goal)
        elif name in ("sin", "cos"):
            self._assign_phase(node.inputs[0])
        else:
            offset = np.nan_to_num(np.log(goal.size), neginf=0) if name == "exp" else 0.0
            self._assign_arguments(node, _Goal(self._draw_pairs(node), self._draw_factors(4), True, offset))

    def _assign_arguments(self, node: Node, goal: _Goal) -> None:
        """Meet `goal` in the arguments that depend on data. The others, such as widths, get the same scale."""
        size = goal.size
        for source in sorted(node.inputs, key=self._has_data, reverse=True):
            self._assign(source, goal if self._has_data(source) else goal.with_size(size * self._draw_factors(3)))
            if self._has_data(source):
                size = goal.measure_size(self._evaluate(source, goal.points))

    def _assign_product(self, node: Node, goal: _Goal) -> None:
        left, right = node.inputs
        is_quotient = node.op.name == "divide"
        if left is right:
            self._assign(left, goal.with_size(np.sqrt(goal.size)))
            return
        fixed, scaled = sorted((right, left), key=self._rank_as_factor)
        points = self._draw_pairs(right) if is_quotient and self._has_data(right) else goal.points
        pending_indexes = self._pending & self._expression.parameter_indexes[node]
        self._assign(fixed, _Goal(points if fixed is right else goal.points, np.full_like(goal.size, np.nan)))
        if is_quotient and scaled is right and not (self._has_data(right) or self._is_pending(right)):
            self._rescale_factor(node, pending_indexes - self._expression.parameter_indexes[right], goal)
            return
        values = self._evaluate(fixed, goal.points) ** (-1 if is_quotient and fixed is right else 1)
        size = goal.size / (np.abs(values).max(axis=0) if self._has_data(scaled) else goal.measure_size(values))
        self._assign(scaled, _Goal(points, 1 / size) if is_quotient and scaled is right else goal.with_size(size))

    def _rescale_factor(self, node: Node, indexes: set[int], goal: _Goal) -> None:
        """Meet `goal` with a factor among `indexes`: in `Q * (f - f0) / f0`, the divisor is already a location."""
        points = self._draw_pairs(node)
        exponents = self._find_scale_exponents(node, points)
        if (index := min(indexes & exponents.keys(), default=None)) is not None:
            size = np.where(np.isfinite(goal.size), goal.size, self._draw_factors(4))
            first, second = self._evaluate(node, points)
            self._scale_drawn_values(index, (size / np.abs(second - first)) ** exponents[index])

    def _assign_sum(self, node: Node, goal: _Goal) -> None:
        """Give both terms a similar size. A term without data is often a location, which cancels the other."""
        left, right = node.inputs
        is_subtraction = node.op.name != "add"  # a comparison also changes where its operands are equal
        first, second = sorted(
            (left, right), key=lambda x: (self._is_pending(x), not self._has_data(x), self._is_scalable(x))
        )
        is_balanced = np.isnan(goal.size) | (not self._is_pending(first) and self._draw_flags(0.5))
        pending_indexes = self._pending & self._expression.parameter_indexes[node]
        self._assign(first, goal)
        values = self._evaluate(first, goal.points)
        size = np.abs(values).max(axis=0) * self._draw_factors(10)
        if self._has_data(second):
            keeps_size = ~is_balanced | (goal.is_difference and np.isfinite(goal.size))
            self._assign(second, replace(goal, size=np.where(keeps_size, goal.size, size)))
            if is_subtraction and len(pending_indexes) == 1:
                self._locate_resonance(node, pending_indexes.pop(), goal.points[:1])
            return
        location = values[0] + 0.2 * self._rng.standard_cauchy(len(size)) * (values[1] - values[0])
        sign = -1 if is_subtraction else 1
        value = sign * (goal.offset - location) if second is right else goal.offset - sign * location
        is_location = self._draw_flags(_LOCATION_FRACTIONS[is_subtraction or goal.is_difference])
        self._solve(second, np.where(is_location, value, size), is_location)

    def _assign_power(self, node: Node, goal: _Goal) -> None:
        base, exponent = node.inputs
        if self._has_data(exponent):
            goal = _Goal(self._draw_pairs(exponent), self._draw_factors(4), True)
            self._assign(exponent, goal)
            rate = self._draw_signs(0.5) * goal.size / goal.measure_size(self._evaluate(exponent, goal.points))
            self._assign(base, _Goal(goal.points, np.exp(rate)))
            return
        self._solve(exponent, self._draw_factors(4))
        points = goal.points if len(goal.points) == 2 else self._draw_pairs(base)
        self._assign(base, _Goal(points, goal.size ** (1 / self._evaluate(exponent, points)[0])))

    def _assign_phase(self, argument: Node) -> None:
        """Give the argument of a sine a frequency of the residuals, or a random one below the Nyquist frequency."""
        column = self._expression.first_columns[argument]
        assert column
        distinct = self._sort_column(column)[0]
        span = distinct[-1] - distinct[0]
        time = (self._expression.columns[column] - distinct[0]) / span
        max_count = np.clip(0.5 * span / np.diff(distinct).min(), 1, min(len(distinct), _MAX_CYCLE_COUNT))
        cycle_counts = np.exp(self._rng.uniform(np.log(0.1), np.log(max_count), len(self._theta)))
        peaks = find_frequencies(time, self._residuals, max_count)
        if len(peaks):
            draws = self._draw_cycle_counts(peaks)
            cycle_counts = np.where(self._draw_flags(0.5), draws, cycle_counts)
        points = self._draw_pairs(argument)
        size = 2 * np.pi * cycle_counts * np.abs(time[points[1]] - time[points[0]])
        self._assign(argument, _Goal(points, size, True, self._rng.uniform(-np.pi, np.pi, len(size))))

    def _rescale_nonlinear_phase(self, phase: Node) -> None:
        """Give a phase that is nonlinear in its first column, such as `n * d / x`, a cycle count of the data.

        The periodogram over that column has no peak for such a chirp. Rows without a drawn factor are kept.
        """
        distinct, indexes, _ = self._sort_column(self._expression.first_columns[phase])
        ranks = np.linspace(0, len(indexes) - 1, _PHASE_POINT_COUNT, dtype=int)
        points = indexes[ranks, None]
        shapes = _normalize_range(self._evaluate(phase, points))
        deviations = np.abs(np.abs(shapes - shapes[0]) - _normalize_range(distinct[ranks, None])).max(axis=0)
        if not np.mean(deviations > 1e-3) > 0.5 or not (exponents := self._find_scale_exponents(phase, points)):
            return
        peaks = self._find_cycle_counts(phase, np.flatnonzero(np.isfinite(deviations)))
        if not len(peaks):
            return
        spans = 2 * np.pi * self._draw_cycle_counts(peaks)
        for index, exponent in exponents.items():
            values = self._theta[:, index] * (spans / np.ptp(self._evaluate(phase, points), axis=0)) ** exponent
            is_feasible = (self._bounds[0][index] < values) & (values < self._bounds[1][index])
            is_replaced = self._is_drawn[:, list(exponents)].any(axis=1) & is_feasible & self._draw_flags(0.5)
            factors = np.where(is_replaced, values / self._theta[:, index], 1)
            for other, power in self._find_envelope_compensations(index, set(exponents), points).items():
                compensated = self._theta[:, other] * factors**power
                self._theta[:, other] = np.clip(compensated, self._bounds[0][other], self._bounds[1][other])
            self._theta[is_replaced, index] = values[is_replaced]

    def _balance_terms(self, node: Node) -> None:
        """In some candidates, make two nearly constant terms cancel at a point, as `w * L - 1 / (w * C)` does.

        Both are scaled until their change between two points has their former size, or that of y or 1 / y, since a
        complex quotient passes no goal to its terms. Only drawn factors are changed.
        """
        indexes = self._expression.parameter_indexes
        factor_sets = [indexes[term] - indexes[other] for term, other in (node.inputs, node.inputs[::-1])]
        points = self._get_spanning_points(node)
        if not (all(factor_sets) and self._has_nearly_constant_terms(node)):
            return
        factors = []
        for term, factor_set in zip(node.inputs, factor_sets, strict=True):
            factors += [item for item in self._find_scale_exponents(term, points).items() if item[0] in factor_set][:1]
        if len(factors) < 2:
            return
        points = self._draw_pairs(node)
        left, right = (self._evaluate(term, points) for term in node.inputs)
        peak = np.abs(self._y).max()
        size = np.choose(self._rng.integers(3, size=len(self._theta)), [left[0], peak, 1 / peak])
        left_scale = np.abs(size / (left[1] - left[0])) * self._draw_factors(4)
        right_scale = left_scale * left[0] / right[0] * (-1 if node.op.name == "add" else 1)
        factor_indexes, exponents = map(list, zip(*factors, strict=True))
        values = self._theta[:, factor_indexes] * np.c_[left_scale, right_scale] ** exponents
        is_feasible = (self._bounds[0][factor_indexes] < values) & (values < self._bounds[1][factor_indexes])
        is_replaced = (is_feasible & self._is_drawn[:, factor_indexes]).all(axis=1)
        is_replaced &= self._draw_flags(_RESONANT_FRACTION)
        self._theta[np.ix_(is_replaced, factor_indexes)] = values[is_replaced]

    def _locate_resonance(self, node: Node, index: int, points: Array) -> None:
        """In some candidates, scale `theta[index]` so that two nearly constant terms are equal at `points`.

        That parameter is then a location, as `f0` is in `f / f0 - f0 / f` and in `1 - (f / f0) ** 2`.
        """
        if not self._has_nearly_constant_terms(node):
            return
        ratio = node.inputs[0] / node.inputs[1]
        doubled = self._theta * np.where(np.arange(self._theta.shape[1]) == index, 2, 1)
        ratios = self._evaluate(ratio, points)[0]
        exponents = np.log2(self._expression.evaluate_node(ratio, doubled, points)[0] / ratios)
        is_location = self._draw_flags(_LOCATION_FRACTIONS[True])
        self._scale_drawn_values(index, np.where(is_location, ratios ** (-1 / exponents), 1))

    def _scale_drawn_values(self, index: int, factors: Array) -> None:
        """Multiply `theta[index]` by `factors` where it was drawn, and the product is nonzero and within its bounds."""
        values = self._theta[:, index] * factors
        is_feasible = (self._bounds[0][index] < values) & (values < self._bounds[1][index]) & (values != 0)
        self._theta[:, index] = np.where(is_feasible & self._is_drawn[:, index], values, self._theta[:, index])

    def _has_nearly_constant_terms(self, node: Node) -> bool:
        """Return whether both operands of `node` vary little over the data, under almost all candidates."""
        terms = (self._evaluate(term, self._get_spanning_points(node)) for term in node.inputs)
        return all(np.mean(np.ptp(x, axis=0) < _MAX_RESONANT_VARIATION * np.abs(x[0])) > 0.9 for x in terms)

    def _get_spanning_points(self, node: Node) -> Array:
        """Return the points with the lowest, median and highest value of the node's first column."""
        indexes = self._sort_column(self._expression.first_columns[node])[1]
        return np.asarray(indexes[[0, len(indexes) // 2, -1], None])

    def _find_envelope_compensations(self, index: int, phase_factors: set[int], points: Array) -> dict[int, int]:
        """Return, by parameter, the power of a factor of `theta[index]` that keeps an exponential envelope unchanged.

        An absorbing film's thickness multiplies both its phase and its extinction coefficient.
        """
        indexes = self._expression.parameter_indexes
        powers = {}
        for node in (x for x in indexes if x.op.name == "exp" and index in indexes[x]):
            exponents = self._find_scale_exponents(node.inputs[0], points)
            if index in exponents and (others := exponents.keys() - phase_factors):
                powers[min(others)] = -exponents[index] * exponents[min(others)]
        return powers

    def _find_scale_exponents(self, node: Node, points: Array) -> dict[int, int]:
        """Return 1 by the index of each parameter that multiplies `node`, and -1 for each that divides it."""
        differences = np.diff(self._evaluate(node, points), axis=0)
        exponents = {}
        for index in sorted(self._expression.parameter_indexes[node]):
            doubled = self._theta * (1 + np.eye(self._theta.shape[1])[index])
            ratios = np.diff(self._expression.evaluate_node(node, doubled, points), axis=0) / differences
            for exponent in (1, -1):
                if np.isclose(ratios, 2.0**exponent).mean() > 0.5:
                    exponents[index] = exponent
        return exponents

    def _find_cycle_counts(self, phase: Node, rows: Array) -> Array:
        """Return the peaks of the sharpest periodogram over the values of `phase` under some of the `rows` of theta."""
        theta = self._theta[self._rng.choice(rows, _PHASE_SHAPE_COUNT)]
        count = len(self._y)
        times = _normalize_range(self._expression.evaluate_node(phase, theta, np.arange(count)[:, None])).T
        times = times[np.isfinite(times).all(axis=1)]
        _, unique_indexes = np.unique(times.std(axis=1).round(8), return_index=True)  # also omits reversed copies
        targets = np.c_[self._y, self._residuals]  # a fit with the right cycle count leaves no peak in its residuals
        max_count = np.clip(count / 2, 1, _MAX_CYCLE_COUNT)
        spectra = [extract_sinusoids(time, targets, np.ones(count), max_count) for time in times[unique_indexes]]
        return max(spectra, key=lambda spectrum: spectrum[1][:1].sum())[0][:2] if spectra else np.zeros(0)

    def _draw_cycle_counts(self, peaks: Array) -> Array:
        """Return one of `peaks` for each candidate, or half of it, as a squared or rectified sine needs."""
        return self._rng.choice(np.r_[peaks, peaks, peaks, peaks / 2], len(self._theta))

    def _solve(self, node: Node, value: Array, is_signed: Array | bool = False) -> None:
        """Set the pending parameters of `node`, which has no data, so that it equals `value` or has its magnitude."""
        name = node.op.name
        if not self._is_pending(node):
            return
        if node.op is PARAMETER:
            self._set_parameter(node.attrs["start"], value, is_signed)
        elif name in ("negative", "absolute"):
            self._solve(node.inputs[0], -value, name == "negative" and is_signed)
        elif name in _ROOT_EXPONENTS:
            self._solve(node.inputs[0], value ** _ROOT_EXPONENTS[name])
        elif name in _LOGARITHM_BASES:
            self._solve(node.inputs[0], _LOGARITHM_BASES[name] ** value, True)
        elif name == "exp":
            self._solve(node.inputs[0], np.log(np.abs(value)), True)
        elif name in (*_PRODUCTS, *_SUMS, "power"):
            self._solve_binary(node, value, is_signed)
        else:
            for source in node.inputs:
                self._solve(source, self._draw_factors(4))

    def _solve_binary(self, node: Node, value: Array, is_signed: Array | bool) -> None:
        left, right = node.inputs
        name = node.op.name
        if left is right:
            self._solve(left, np.sqrt(np.abs(value)))
            return
        fixed, solved = (right, left) if self._is_pending(left) else (left, right)
        self._solve(fixed, value if name in _SUMS else self._draw_factors(4))
        other = self._evaluate(fixed, np.zeros((1, len(value)), int))[0]
        is_left = solved is left
        if name == "power":
            value = np.abs(value) ** (1 / other) if is_left else np.log(np.abs(value)) / np.log(other)
        elif name == "divide":
            value = value * other if is_left else other / value
        elif name == "subtract":
            value = value + other if is_left else other - value
        else:
            value = value - other if name == "add" else value / other
        self._solve(solved, value, name not in _PRODUCTS or is_signed)

    def _set_parameter(self, index: int, value: Array, is_signed: Array | bool) -> None:
        value = np.where(is_signed, value, np.abs(value) * self._draw_signs(_NEGATIVE_FRACTION))
        value = np.where(np.isfinite(value), value, self._draw_factors(10))
        value = np.where(self._draw_flags(_UNINFORMED_FRACTION), self._draw_uninformed_values(), value)
        lower, upper = (bound[index] for bound in self._bounds)
        if np.isfinite(upper - lower):
            inside = self._rng.uniform(lower, upper, len(value))
        else:
            inside = lower + np.abs(value) if np.isfinite(lower) else upper - np.abs(value)
        for alternative in (-value, inside):
            value = np.where((lower <= value) & (value <= upper), value, alternative)
        self._theta[:, index] = np.where(np.isnan(self._theta[:, index]), value, self._theta[:, index])
        self._pending.remove(index)

    def _draw_uninformed_values(self) -> Array:
        """Return values for a parameter of unknown role: of order one, or like a column, its inverse, or y."""
        count = len(self._theta)
        points = self._draw_anchors((count,))
        samples = [column[points] for column in self._expression.columns.values()]
        ranges = [np.ptp(column) * self._draw_factors(5) / 5 for column in self._expression.columns.values()]
        options = np.array([self._draw_factors(10), *self._y[points].T, *samples, *ranges, *(1 / x for x in ranges)])
        return np.asarray(options[self._rng.integers(len(options), size=count), np.arange(count)])

    def _draw_anchors(self, shape: tuple[int, ...]) -> Array:
        weights = self._cumulative_weights
        return np.asarray(weights[:-1].searchsorted(self._rng.random(shape) * weights[-1]))

    def _draw_pairs(self, node: Node) -> Array:
        """Return two points for each candidate, whose distance in the node's first column is log-uniform in rank."""
        _, indexes, ranks = self._sort_column(self._expression.first_columns[node])
        anchors = self._draw_anchors((len(self._theta),))
        steps = self._draw_signs(0.5) * (len(indexes) ** self._rng.random(len(anchors))).astype(int)
        forward, backward = (np.clip(ranks[anchors] + step, 0, len(indexes) - 1) for step in (steps, -steps))
        return np.stack([anchors, indexes[np.where(forward == ranks[anchors], backward, forward)]])

    def _draw_factors(self, limit: float) -> Array:
        """Return log-uniform values between `1 / limit` and `limit`."""
        return np.asarray(limit ** self._rng.uniform(-1, 1, len(self._theta)))

    def _draw_flags(self, probability: float) -> Array:
        return self._rng.random(len(self._theta)) < probability

    def _draw_signs(self, negative_probability: float) -> Array:
        return np.where(self._draw_flags(negative_probability), -1, 1)

    def _evaluate(self, node: Node, points: Array) -> Array:
        return self._expression.evaluate_node(node, self._theta, points)

    def _has_data(self, node: Node) -> bool:
        return self._expression.first_columns[node] is not None

    def _is_pending(self, node: Node) -> bool:
        return not self._pending.isdisjoint(self._expression.parameter_indexes[node])

    def _is_scalable(self, node: Node) -> bool:
        """Return whether the pending parameters of `node` can give it any magnitude."""
        name = node.op.name
        if not (self._has_data(node) and self._is_pending(node)):
            return self._is_pending(node)
        if name in _SUMS:
            return all(map(self._is_scalable, node.inputs))
        if name in ("power", "negative", "absolute", *_ROOT_EXPONENTS):
            return self._is_scalable(node.inputs[0])
        return name in _PRODUCTS and any(map(self._is_scalable, dict.fromkeys(node.inputs)))

    def _rank_as_factor(self, node: Node) -> tuple[bool, bool, bool]:
        """Return a key that is larger for the factor that should absorb the scale of a product."""
        return self._is_scalable(node), self._is_pending(node), not self._has_data(node)


def _normalize_range(values: Array) -> Array:
    """Return each column of `values` mapped linearly to [0, 1]."""
    return np.asarray((values - values.min(axis=0)) / np.ptp(values, axis=0))
