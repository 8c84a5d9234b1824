"""Frequencies above the Nyquist frequency, which give the same values on a grid of points as one below it.

A local fit can step to any of these aliases, above all on a curve without signal, and passes it on as a template.
"""

from dataclasses import dataclass

import numpy as np

from phifit.fitting.curves.formula import CurveFormula
from phifit.graph.node import Array, Node
from phifit.solvers.search.expression import Expression

_MAX_GRID_DEVIATION = 0.2  # of a gap from whole steps; a higher one allows more jitter, and refits more irregular data
_STEP_QUANTILES = (0.25, 0.0)  # of the gaps; the first resists jitter, and the second allows many missing points
_RELATIVE_TOLERANCE = 1e-6  # above the rounding error of a phase in epoch seconds


@dataclass(frozen=True)
class GridFrequency:
    """A parameter that scales a term of `phase` whose values at the points are on a grid.

    Attributes
    ----------
    index : int
        The parameter's index in theta.
    power : int
        The term is proportional to this power of the parameter: 1 for a frequency, and -1 for a period.
    offset_index : int or None
        The index in theta of a parameter that shifts `phase` equally at all points.
    end_indexes : array of shape (2, 1)
        The points at the ends of the grid, which are `step_count` steps apart.
    period : float
        That of the formula in `phase`.
    reflection : float
        The formula has the same value at `reflection - phase`.
    """

    expression: Expression
    phase: Node
    index: int
    power: int
    offset_index: int | None
    end_indexes: Array
    step_count: int
    period: float
    reflection: float

    def compute_steps(self, theta: Array) -> Array:
        """Return the phase difference over one step of the grid for each row of `theta`."""
        changes = _compute_changes(self.expression, self.phase, theta, self.index, 2.0**self.power, self.end_indexes)
        return np.asarray(np.abs(changes[1] - changes[0]) / self.step_count)

    def is_aliased(self, theta: Array) -> Array:
        return np.asarray(self.compute_steps(theta) > self.period / 2)

    def fold(self, theta: Array, lower: Array, upper: Array) -> Array:
        """Return `theta` with each row's alias below the Nyquist frequency, and an offset that keeps the values."""
        steps = self.compute_steps(theta)
        reduced_steps = steps - self.period * np.round(steps / self.period)
        folded = theta.copy()
        folded[:, self.index] *= (np.abs(reduced_steps) / steps) ** self.power
        if (index := self.offset_index) is not None:
            rows = np.vstack([theta, folded, folded + np.eye(theta.shape[1])[index]])
            before, after, shifted = np.split(self.expression.evaluate_node(self.phase, rows, self.end_indexes)[0], 3)
            turns = (np.where(reduced_steps < 0, self.reflection - before, before) - after) / self.period
            offset_periods = self.period / (shifted - after)
            offsets = folded[:, index] + (turns - np.round(turns)) * offset_periods
            directions = (offsets < lower[..., index]).astype(int) - (offsets > upper[..., index])
            folded[:, index] = offsets + directions * np.abs(offset_periods)
        return folded


@np.errstate(all="ignore")
def find_grid_frequencies(formula: CurveFormula) -> list[GridFrequency]:
    """Return the parameters that have aliases. Each is tested at arbitrary values that are valid in most formulas."""
    expression = formula.expression
    theta = np.linspace(0.2, 0.4, len(expression.parameters))[None]
    point_indexes = np.arange(formula.point_count)[:, None]
    frequencies = []
    for phase in expression.list_periodic_arguments():
        doubled, halved = (
            {
                index: _compute_changes(expression, phase, theta, index, factor, point_indexes)[:, 0]
                for index in sorted(expression.parameter_indexes[phase])
            }
            for factor in (2.0, 0.5)
        )
        offset_indexes = [i for i, x in doubled.items() if np.ptp(x) < _RELATIVE_TOLERANCE * abs(x[0])]
        for index, changes in doubled.items():
            power = np.log2(np.ptp(changes) / np.ptp(halved[index]))
            if index in offset_indexes or not abs(abs(power) - 1) < _RELATIVE_TOLERANCE:
                continue
            if step_count := _count_grid_steps(changes):
                end_indexes = np.array([[changes.argmin()], [changes.argmax()]])
                offset_index = next(iter(offset_indexes), None)
                grid = (end_indexes, step_count, *_find_phase_symmetry(expression, phase))
                frequencies.append(GridFrequency(expression, phase, index, round(power), offset_index, *grid))
    return frequencies


def _compute_changes(
    expression: Expression, phase: Node, theta: Array, index: int, factor: float, point_indexes: Array
) -> Array:
    """Return the change of `phase` at each point and row of `theta` if the parameter `index` is scaled by `factor`."""
    scaled = theta.copy()
    scaled[:, index] *= factor
    before, after = (expression.evaluate_node(phase, rows, point_indexes) for rows in (theta, scaled))
    return np.asarray(after - before)


def _count_grid_steps(values: Array) -> int:
    """Return the number of steps that `values` span on a grid with replicates and gaps, or zero if they are on none."""
    gaps = np.diff(np.sort(values))
    gaps = gaps[gaps > _RELATIVE_TOLERANCE * gaps.max()]
    for approximate_step in np.quantile(gaps, _STEP_QUANTILES):
        step_counts = gaps / gaps[gaps < 1.5 * approximate_step].mean()
        if (np.abs(step_counts - np.round(step_counts)) < _MAX_GRID_DEVIATION).all():
            return int(np.round(step_counts).sum())
    return 0


def _find_phase_symmetry(expression: Expression, phase: Node) -> tuple[float, float]:
    """Return the `period` and the `reflection` of a GridFrequency. Squares and absolute values halve the period."""
    nodes = expression.first_columns
    sinusoids = {node for node in nodes if node.op.name in ("sin", "cos") and node.inputs[0] is phase}
    consumers = [node for node in nodes if sinusoids.intersection(node.inputs)]
    is_even = bool(consumers) and all(
        node.op.name in ("multiply", "absolute") and len(set(node.inputs)) == 1 for node in consumers
    )
    return np.pi if is_even else 2 * np.pi, np.pi if all(node.op.name == "sin" for node in sinusoids) else 0.0
