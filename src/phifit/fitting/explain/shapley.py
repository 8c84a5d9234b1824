"""Interventional Shapley values of an ensemble, which are the weighted sum of those of its members."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from phifit.data.cells import ColumnKind
from phifit.data.schema import Schema
from phifit.engine.cost import COST_PER_SECOND
from phifit.engine.dataset import InMemoryDataset
from phifit.engine.predictor import Predictor
from phifit.engine.program import choose_executor
from phifit.fitting.ensemble import Ensemble
from phifit.fitting.explain.background import Background, build_background
from phifit.fitting.explain.coalitions import CoalitionGame
from phifit.fitting.explain.tree_shapley import TreeGame
from phifit.fitting.job import Task
from phifit.graph.node import Array, as_per_row

MAX_PLAYER_COUNT = 10_000  # the time for a row is quadratic in this count
_ROW_BUDGET = 4e-4 * COST_PER_SECOND  # trades the time for a row against the sampling error
_FLOAT64_COST_FACTOR = 4  # measured: vectors hold half as many values, and transcendental functions take more steps
_MAX_BATCH_ROW_COUNT = 2048  # bounds the memory of leaf indexes and coalitions


class Explainer:
    """The Shapley values of an ensemble's output.

    `source` is the background, or training rows from which it is built at its first use, so that `fit` does not pay
    for it. It is None if the background is unknown. Pickling omits training rows.
    """

    def __init__(self, ensemble: Ensemble, source: InMemoryDataset | Background | None) -> None:
        self.ensemble = ensemble
        self._source = source

    def __getstate__(self) -> dict[str, Any]:
        return {"ensemble": self.ensemble, "_source": self.background}

    @cached_property
    def background(self) -> Background | None:
        """Weighted synthetic rows, or None if they are unknown or the inputs are unsupported."""
        schema = self.ensemble.schema
        if not isinstance(rows := self._source, InMemoryDataset):
            return rows
        if schema.is_ragged or math.prod(schema.shape) > MAX_PLAYER_COUNT:
            return None
        return build_background(rows["X"], rows.frequencies, schema)

    def find_obstacle(self) -> str | None:
        """Return the reason why the model has no Shapley values, or None if it has them."""
        schema = self.ensemble.schema
        if schema.is_ragged:
            return "sequences of unequal length have no common inputs"
        if (player_count := math.prod(schema.shape)) > MAX_PLAYER_COUNT:
            return f"a row has {player_count:,} inputs, and the limit is {MAX_PLAYER_COUNT:,}"
        if self.background is None:
            return "its file is of release 0.1.0, which stored no summary of the training rows. Fit it again"
        return None

    @cached_property
    def baseline(self) -> Array:
        """The mean output over the background."""
        output = as_per_row(self.ensemble.build_output())
        assert self.background is not None
        predictor = Predictor(output, self.ensemble.dtype, choose_executor([output], 1))
        return self.background.compute_mean(predictor(self.background.rows))

    @cached_property
    def mean_magnitudes(self) -> Array:
        """The mean absolute Shapley values over the background, `(players, outputs)`."""
        assert self.background is not None
        return self.background.compute_mean(np.abs(self.compute_values(self.background.rows)))

    def compute_values(self, X: Array, n_jobs: int | None = None) -> Array:
        """Return the Shapley values `(rows, players, outputs)` of the encoded rows `X`."""
        values = np.zeros((len(X), math.prod(self.ensemble.schema.shape), len(self.baseline)))
        for game in self._games:
            for start in range(0, len(X), _MAX_BATCH_ROW_COUNT):
                batch = slice(start, start + _MAX_BATCH_ROW_COUNT)
                game.add_values(X[batch], values[batch], n_jobs)
        return values

    @cached_property
    def _games(self) -> list[TreeGame | CoalitionGame]:
        background = self.background
        assert background is not None
        labels = _label_players(self.ensemble.schema, background.rows.shape[1:])
        dtype = self.ensemble.dtype
        games: list[TreeGame | CoalitionGame] = []
        other_members = []
        for member in self.ensemble.members:
            if tree_game := TreeGame.from_network(member.network, member.weight, labels.clip(0), background, dtype):
                games.append(tree_game)
            else:
                other_members.append(member)
        total_weight = sum(member.weight for member in other_members)
        pair_count = 0
        for member in other_members:
            output = member.network.build_fitted_output() * member.weight
            budget = _ROW_BUDGET * member.weight / total_weight / (_FLOAT64_COST_FACTOR if dtype == "float64" else 1)
            game = CoalitionGame(output, labels, background, dtype, budget, pair_count)
            games.append(game)
            pair_count += game.pair_count
        return games


def list_player_names(schema: Schema) -> list[str]:
    """Return the name of each input column, or of each element of a sequence or image."""
    if schema.columns:
        return [column.display_name for column in schema.columns]
    return [f"x{list(index)}" for index in np.ndindex(schema.shape)]


def name_output(task: Task, output: int) -> str:
    """Return the quantity that the Shapley values of `output` sum to."""
    if task.likelihood.is_multilabel:
        return f"log odds of label {output}"
    if (classes := task.classes) is not None:
        return f"log odds of {classes[1]}" if len(classes) == 2 else f"logit of {classes[output]}"
    return "log of the prediction" if task.likelihood.link_name == "log" else "prediction"


def _label_players(schema: Schema, encoded_shape: tuple[int, ...]) -> Array:
    """Return the player of each encoded element. An indicator belongs to its column, and -1 marks an excluded one."""
    labels = np.arange(math.prod(encoded_shape)).reshape(encoded_shape)
    for column in schema.columns:
        if column.indicator_position is not None:
            labels[column.indicator_position] = column.position
        if column.kind is ColumnKind.EXCLUDED:
            labels[column.position] = -1
    return labels
