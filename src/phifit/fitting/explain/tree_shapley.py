"""Exact Shapley values of oblivious trees, from a table that has them for each leaf.

A tree is a multilinear polynomial in its split results. In a row that mixes an explained row with a background row, a
monomial expands into terms for the levels A that come from the former and the other levels B. Such a term is a game
that pays if all columns of A and none of B are in the coalition, and its Shapley values have a closed form. A tree of
depth d has 3^d terms, whatever the size of the background.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import factorial

from phifit.engine.predictor import Predictor
from phifit.fitting.explain.background import Background
from phifit.fitting.initialization import find_output_trees
from phifit.fitting.network import Network
from phifit.graph.dependence import NO_SINGLE_SOURCE, find_sources
from phifit.graph.node import Array, Node, as_per_row
from phifit.graph.products import MATMUL
from phifit.graph.sparse import GATHER
from phifit.graph.traversal import sort_topologically

_TREES_PER_BLOCK = 16  # a block's temporary arrays fit in the processor's cache
_MAX_CACHED_VALUE_COUNT = 1 << 23  # larger tables are computed again in each call, to bound the memory


class TreeGame:
    """The Shapley values of a member whose output is a sum of trees.

    Parameters
    ----------
    leaf_index : Node
        Each tree's index into all leaves.
    leaves : array
        `(trees, leaves, outputs)`, in the units of the ensemble's output.
    players : array
        The player that each split reads, `(trees, depth)`.
    background : Background
        The source of absent players' values.
    dtype : str
        The precision in which predictions compare values with thresholds.
    """

    def __init__(self, leaf_index: Node, leaves: Array, players: Array, background: Background, dtype: str) -> None:
        self._predictor = Predictor(as_per_row(leaf_index), dtype, "native")
        self._leaves = leaves
        self._players = players
        self._background_leaves = self._find_leaves(background.rows, 1)
        self._background_weights = background.weights / background.weights.sum()
        self._tables = None
        if leaves.size * players.shape[1] <= _MAX_CACHED_VALUE_COUNT:
            self._tables = list(self._iter_tables())

    @staticmethod
    def from_network(
        network: Network, weight: float, labels: Array, background: Background, dtype: str
    ) -> TreeGame | None:
        """Return the game, or None unless the last layer is `Trees` and each split reads one of the `labels`."""
        if (trees := find_output_trees(network.features)) is None:
            return None
        parameters = {name: param.value for name, param in trees.get_built_parameters().items()}
        lookups = [node for node in sort_topologically([network.build_fitted_output()]) if node.op is GATHER]
        if not lookups:
            return None
        leaf_index = lookups[-1].inputs[1]
        # The last matrix product converts each tree's split results to a leaf index.
        products = [node for node in sort_topologically([leaf_index]) if node.op is MATMUL]
        players = find_sources(products[-1].inputs[0], labels)
        if (players == NO_SINGLE_SOURCE).any():
            return None
        leaves = parameters["leaves"] * (weight * parameters["scale"] / network.output_scaling.scale)
        return TreeGame(leaf_index, leaves, players, background, dtype)

    def add_values(self, X: Array, values: Array, n_jobs: int | None) -> None:
        """Add the Shapley values of the encoded rows `X` to `values`, `(rows, players, outputs)`."""
        leaves = self._find_leaves(X, n_jobs)
        leaf_count, output_count = self._leaves.shape[1:]
        for block, table in self._tables or self._iter_tables():
            indexes = leaves[:, block] + leaf_count * np.arange(len(self._players[block]))
            players, codes = np.unique(self._players[block].ravel(), return_inverse=True)
            level_values = table.take(indexes, axis=0).reshape(len(X), len(codes), output_count)
            values[:, players] += np.tensordot(level_values, np.eye(len(players))[codes], (1, 0)).swapaxes(1, 2)

    def _find_leaves(self, X: Array, n_jobs: int | None) -> Array:
        """Return each row's leaf within each tree."""
        return np.asarray(self._predictor(X, n_jobs).astype(np.int32) & (self._leaves.shape[1] - 1))

    def _iter_tables(self) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(self._leaves), _TREES_PER_BLOCK):
            block = slice(start, start + _TREES_PER_BLOCK)
            probabilities = [
                np.bincount(tree, self._background_weights, self._leaves.shape[1])
                for tree in self._background_leaves[:, block].T
            ]
            yield block, _compute_table(self._leaves[block], self._players[block], np.array(probabilities))


def _compute_table(leaves: Array, players: Array, leaf_probabilities: Array) -> Array:
    """Return `(trees * leaves, depth, outputs)`. A player's value is at the first level that reads it."""
    tree_count, leaf_count, output_count = leaves.shape
    depth = players.shape[1]
    contains, mobius, own_sets, other_sets, factors = _get_subset_tables(depth)
    moments = leaf_probabilities @ contains
    # For each set of levels, the first levels of their players: as a 0/1 vector, and as a bit mask.
    first_levels = (players[:, :, None] == players[:, None, :]).argmax(axis=2)
    membership = np.minimum(contains[:, 1 << np.arange(depth)] @ np.eye(depth)[first_levels], 1)
    masks = (membership @ (1 << np.arange(depth))).astype(np.uint16)
    mask_pairs = (masks << depth).take(own_sets, axis=1) | masks.take(other_sets, axis=1)
    own_weights, other_weights = factors.take(mask_pairs, axis=1) * moments.take(other_sets, axis=1)
    starts = np.searchsorted(own_sets, np.arange(leaf_count))
    other_terms = np.zeros((leaf_count, leaf_count))
    flat_indexes = own_sets * leaf_count + other_sets
    table = np.empty((tree_count, leaf_count, depth, output_count))
    for output in range(output_count):
        coefficients = (leaves[..., output] @ mobius.T).take(own_sets | other_sets, axis=1)
        monomial_values = np.add.reduceat(coefficients * own_weights, starts, axis=1)[..., None] * membership
        for tree, terms in enumerate(coefficients * other_weights):
            other_terms.ravel()[flat_indexes] = terms
            monomial_values[tree] -= other_terms @ membership[tree]
        table[..., output] = contains @ monomial_values
    return table.reshape(-1, depth, output_count)


@cache
def _get_subset_tables(depth: int) -> tuple[Array, Array, Array, Array, Array]:
    """Return the constants of the subsets of `depth` levels, which are bit masks.

    They are the matrix of inclusions and its inverse, the sets A and B of all disjoint pairs, and for every pair of
    sets of players the magnitude of the Shapley value of a player in A and in B.
    """
    sets = np.arange(1 << depth)
    intersections = sets[:, None] & sets
    sizes = np.bitwise_count(sets).astype(int)
    own_sizes = sizes[:, None]
    contains = (intersections == sets).astype(float)
    mobius = contains * (-1.0) ** (own_sizes - sizes)
    common = (intersections == 0) / factorial(own_sizes + sizes)
    own_factors = common * factorial(own_sizes - 1) * factorial(sizes)  # SciPy's factorial of -1 is 0
    other_factors = common * factorial(own_sizes) * factorial(sizes - 1)
    own_sets, other_sets = np.nonzero(intersections == 0)
    return contains, mobius, own_sets, other_sets, np.stack([own_factors.ravel(), other_factors.ravel()])
