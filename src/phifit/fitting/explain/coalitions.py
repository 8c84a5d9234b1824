"""Shapley values of any graph, from its outputs on rows that mix an explained row with a background row."""

import numpy as np
from scipy.special import comb

from phifit.engine.cost import estimate_row_cost
from phifit.engine.predictor import Predictor
from phifit.engine.program import choose_executor
from phifit.fitting.explain.background import Background
from phifit.graph.node import Array, Node, as_per_row
from phifit.graph.traversal import sort_topologically

_MAX_BATCH_VALUE_COUNT = 1 << 20  # larger batches leave the processor's cache, and smaller ones cost more calls
_MAX_ENUMERATED_PLAYER_COUNT = 8
_MAX_PAIRS_PER_BACKGROUND_ROW = 2  # limits the time of a cheap model, where more would gain little accuracy
_MIXING_COST = 100  # of building one value of a mixed row, in the units of `estimate_row_cost`


class CoalitionGame:
    """The Shapley values of `output`: by enumeration if `budget` allows it, and otherwise by sampled permutations.

    Each permutation is paired with its reverse and with one background row, and all explained rows use the same ones.
    Exact values have a mean of zero over the background, so subtracting the estimates' mean is a control variate. It
    makes any sample exact for an additive model, and makes the values sum to the output minus its background mean.

    Parameters
    ----------
    output : Node
        A graph without parameters.
    labels : array
        The player of each element of an encoded row, or -1 for an element that the model does not read.
    background : Background
        An enumeration uses all its rows, and permutations use one row of each stratum.
    dtype : str
        The precision of evaluations.
    budget : float
        The cost of explaining one row, in the units of `estimate_row_cost`. It is exceeded to afford one pair.
    first_pair : int
        The number of pairs that the other members of the ensemble have drawn, so that this one draws new ones.

    Attributes
    ----------
    pair_count : int
        The number of sampled pairs, which is 0 for an enumeration.
    """

    def __init__(
        self, output: Node, labels: Array, background: Background, dtype: str, budget: float, first_pair: int
    ) -> None:
        output = as_per_row(output)
        self._output_count = output.size
        self._players = np.unique(labels[labels >= 0])
        self._codes = np.searchsorted(self._players, labels)
        self._background = background
        self._sampled_rows = background.select_median_rows()
        self._first_pair = first_pair
        player_count = len(self._players)
        row_count = len(background.rows)
        self._predictor = Predictor(output, dtype, choose_executor([output], row_count * player_count))
        evaluation_count = budget / (estimate_row_cost(sort_topologically([output])) + _MIXING_COST * labels.size)
        self.pair_count = 0
        if player_count > _MAX_ENUMERATED_PLAYER_COUNT or row_count << player_count > evaluation_count:
            pair_count = max(1, round(evaluation_count / (2 * player_count)))
            pass_length = len(self._sampled_rows)
            if pair_count > pass_length:  # whole passes over the background are exact for pairwise interactions
                pair_count = min(pair_count // pass_length, _MAX_PAIRS_PER_BACKGROUND_ROW) * pass_length
            self.pair_count = pair_count
        self._mean = background.compute_mean(self._estimate_values(background.rows, 1)) if self.pair_count else 0.0

    def add_values(self, X: Array, values: Array, n_jobs: int | None) -> None:
        """Add the Shapley values of the encoded rows `X` to `values`, `(rows, players, outputs)`."""
        compute_values = self._estimate_values if self.pair_count else self._enumerate_values
        values[:, self._players] += compute_values(X, n_jobs) - self._mean

    def _enumerate_values(self, X: Array, n_jobs: int | None) -> Array:
        player_count = len(self._players)
        coalitions = (np.arange(1 << player_count)[:, None] >> np.arange(player_count) & 1).astype(bool)
        other_counts = coalitions.sum(axis=1, keepdims=True) - coalitions
        weights = np.where(coalitions, 1, -1) / (player_count * comb(player_count - 1, other_counts))
        background = self._background
        totals = sum(
            row_weight * self._evaluate_coalitions(X, row, coalitions, n_jobs)
            for row, row_weight in zip(background.rows, background.weights, strict=True)
        )
        return np.asarray(weights.T @ totals / background.weights.sum())

    def _estimate_values(self, X: Array, n_jobs: int | None) -> Array:
        player_count = len(self._players)
        totals = np.zeros((len(X), player_count, self._output_count))
        for pair in range(self._first_pair, self._first_pair + self.pair_count):
            ranks = np.random.default_rng(pair).permutation(player_count)
            # A cycle from the empty coalition: the players join one by one, and then leave in the same order.
            prefixes = ranks < np.arange(player_count)[:, None]
            row = self._sampled_rows[pair % len(self._sampled_rows)]
            outputs = self._evaluate_coalitions(X, row, np.concatenate([prefixes, ~prefixes]), n_jobs)
            steps = np.diff(outputs, axis=1, append=outputs[:, :1])
            totals += (steps[:, :player_count] - steps[:, player_count:])[:, ranks]
        return totals / (2 * self.pair_count)

    def _evaluate_coalitions(self, X: Array, background_row: Array, coalitions: Array, n_jobs: int | None) -> Array:
        """Return the outputs `(rows, coalitions, outputs)`, with the absent players' values from `background_row`."""
        outputs = np.empty((len(X), len(coalitions), self._output_count))
        coalition_step = max(1, _MAX_BATCH_VALUE_COUNT // background_row.size)
        row_step = max(1, coalition_step // len(coalitions))
        for first in range(0, len(coalitions), coalition_step):
            masks = coalitions[first : first + coalition_step, self._codes.clip(max=len(self._players) - 1)]
            for start in range(0, len(X), row_step):
                mixed = np.where(masks, X[start : start + row_step, None], background_row)
                batch = outputs[start : start + row_step, first : first + coalition_step]
                batch[...] = self._predictor(mixed.reshape(-1, *X.shape[1:]), n_jobs).reshape(batch.shape)
        return outputs
