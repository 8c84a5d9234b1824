"""A Dask shuffle may order the rows differently in each computation."""

import dask.dataframe as dd
import pandas as pd
import pytest

import phifit as pf

SHUFFLES = {
    "merge": lambda frame: frame.merge(dd.from_pandas(pd.DataFrame({"key": range(7)}), 3), on="key"),
    "shuffle": lambda frame: frame.shuffle("key"),
    "sort": lambda frame: frame.sort_values("key"),
}


def check_shuffled(name, rng):
    table = pd.DataFrame({"a": rng.normal(size=400), "b": rng.normal(size=400), "key": rng.integers(0, 7, 400)})
    frame = SHUFFLES[name](dd.from_pandas(table.eval("y = 2 * a - b"), 4))
    model = pf.Regressor(pf.Identity(), l2=0)
    X = frame[["a", "b"]]
    assert model.fit(X, frame.y).coef_ == pytest.approx([2, -1])
    assert model.fit(X, frame[["y", "a"]]).score(X, frame[["y", "a"]]) == pytest.approx(1)
    for separate_arguments in [(X.values, frame.y.values), (X, frame.y.values), (X, frame.y.compute())]:
        with pytest.raises(ValueError, match="X and y may not match"):
            model.fit(*separate_arguments)
    persisted = frame.persist()
    assert model.fit(persisted[["a", "b"]].values, persisted.y.compute()).coef_ == pytest.approx([2, -1])


@pytest.mark.parametrize("name", SHUFFLES)
def test_shuffled_arguments_must_come_from_one_frame(name, rng):
    check_shuffled(name, rng)
