import numpy as np
import pytest

from phifit.data import sampling
from phifit.engine.dataset import InMemoryDataset


@pytest.mark.parametrize("shape", [(5001, 1), (5001, 7), (300, 600), (701, 5, 3)])
@pytest.mark.parametrize("layout", ["C", "Fortran", "strided", "sorted", "tied"])
def test_extreme_rows_are_the_first_with_each_minimum_and_maximum(shape, layout, monkeypatch, rng):
    monkeypatch.setattr(sampling, "_CHUNK_VALUE_COUNT", 2500)
    X = rng.normal(size=shape)
    layouts = {"C": X, "Fortran": np.asfortranarray(X), "strided": X[::-2], "sorted": np.sort(X, 0), "tied": X.round()}
    X = layouts[layout]
    by_row = X.reshape(len(X), -1, shape[-1])
    expected = np.union1d(by_row.max(axis=1).argmax(axis=0), by_row.min(axis=1).argmin(axis=0))
    assert sampling._find_extreme_rows(InMemoryDataset({"X": X}), "X").tolist() == expected.tolist()
