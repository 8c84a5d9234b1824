import numpy as np
import pandas as pd
import pytest

from phifit.data.duplicates import count_copies, find_copies
from phifit.data.inputs import read_input
from phifit.data.schema import Schema
from phifit.data.splitting import Splitter, hold_out_rows
from phifit.engine.dataset import InMemoryDataset


def encode_rows(X, y, **arrays):
    schema, array = Schema.from_table(read_input(X))
    return InMemoryDataset({"X": array, "y": np.asarray(y, float)[:, None], **arrays}), schema


def test_duplicate_rows_are_assigned_to_same_fold(rng):
    X = rng.normal(size=(100, 3))
    y = rng.normal(size=100)
    indexes = rng.permutation(300) % 100
    folds = Splitter.from_rows(*encode_rows(X[indexes], y[indexes])).assign_folds(5, rng)
    assert (pd.Series(folds).groupby(indexes).nunique() == 1).all()
    assert np.bincount(folds).tolist() == [60] * 5


def test_held_out_groups_are_disjoint_from_training_groups(rng):
    groups = rng.integers(30, size=400).astype(float)
    training, held_out = hold_out_rows(*encode_rows(rng.normal(size=(400, 2)), groups, group=groups), 0.1, rng)
    assert len(set(held_out["group"])) == 3
    assert set(held_out["group"]).isdisjoint(training["group"])


def test_only_class_of_one_group_is_split_by_rows(rng):
    groups = np.arange(200.0) // 20
    y = np.where(groups == 0, 2, np.arange(200) % 2)
    rows, schema = encode_rows(rng.normal(size=(200, 2)), y, group=groups)
    folds = Splitter.from_rows(rows, schema, has_classes=True).assign_folds(4, rng)
    assert pd.Series(folds).groupby(groups).nunique().tolist() == [4] + [1] * 9
    assert Splitter.from_rows(rows, schema).cluster_count == 10


def test_one_group_cannot_be_split(rng):
    rows, schema = encode_rows(rng.normal(size=(50, 2)), rng.normal(size=50), group=np.zeros(50))
    assert hold_out_rows(rows, schema, 0.1, rng) == (rows, None)


def test_folds_are_stratified(rng):
    y = np.arange(200) < 10
    folds = Splitter.from_rows(*encode_rows(rng.normal(size=(200, 2)), y)).assign_folds(10, rng)
    assert np.bincount(folds[y]).tolist() == [1] * 10


def test_dated_rows_are_tested_on_the_latest_dates(rng):
    days = rng.permutation(500) // 5
    X = pd.DataFrame({"birth": pd.to_datetime(rng.integers(9000, size=500), unit="D")})
    X["visit"] = pd.Timestamp("2024") + pd.to_timedelta(days, "D")
    indexes = Splitter.from_rows(*encode_rows(X, rng.normal(size=500))).select_test_rows(0.2, rng)
    assert indexes.tolist() == np.flatnonzero(days >= 80).tolist()


@pytest.mark.parametrize("case", ["counts", "dose", "levels"])
def test_rows_that_repeat_by_chance_are_not_copies(case, rng):
    x = rng.integers(30, size=2000)
    X, y = {
        "counts": (x[:, None], rng.poisson(3, 2000)),
        "dose": (x[:, None], rng.random(2000) < x / 30),
        "levels": (pd.DataFrame({"level": [f"level {value}" for value in x]}), np.sin(x)),
    }[case]
    assert find_copies(*encode_rows(X, y)) is None


def test_repeated_trials_at_continuous_inputs_are_not_copies(rng):
    X = rng.normal(size=(40, 3))
    success_counts = rng.binomial(200, 0.3, 40)
    frequencies = np.r_[success_counts, 200.0 - success_counts]
    assert find_copies(*encode_rows(np.r_[X, X], np.arange(80) < 40, frequency=frequencies)) is None
    assert find_copies(*encode_rows(X.repeat(20, axis=0), rng.poisson(2, 800))) is None


def test_copies_are_found_despite_conflicting_labels_or_replicates(rng):
    X = rng.normal(size=(200, 3)).repeat(3, axis=0)
    labels = (X[:, 0] > 0) ^ (np.arange(600) % 100 == 0)
    assert find_copies(*encode_rows(X, labels)) is not None
    assert set(count_copies(*encode_rows(np.r_[X, X], np.tile(rng.normal(size=600), 2)))) == {2}


def test_copies_are_counted_in_a_large_table(rng):
    X = rng.normal(size=(20_000, 2))
    indexes = rng.permutation(60_000) % 20_000
    assert set(count_copies(*encode_rows(X[indexes], X[indexes, 0] > 0))) == {3}
    assert count_copies(*encode_rows(X, X[:, 0] > 0)).tolist() == [1]


def test_rows_with_a_sentinel_input_are_in_every_fold(rng):
    x = np.where(np.arange(1000) < 100, -1000, rng.random(1000))
    folds = Splitter.from_rows(*encode_rows(x[:, None], rng.normal(size=1000))).assign_folds(5, rng)
    assert set(folds[:100]) == set(range(5))
