"""The rows of X and of each per-row argument are paired correctly, or the fit raises."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import phifit as pf
from phifit.data.chunked.opening import open_chunked

TABLE = pd.DataFrame({"a": np.random.default_rng(0).normal(size=400), "key": np.arange(400) % 7}).eval("y = 3 * a")
FRAME = dd.from_pandas(TABLE, 4)
MERGED = FRAME.merge(dd.from_pandas(pd.DataFrame({"key": range(7)}), 3), on="key", broadcast=False)
SAMPLED = FRAME.map_partitions(lambda part: part.sample(frac=1))
RENUMBERED = FRAME.map_partitions(lambda part: part.sample(frac=1, ignore_index=True))
PERMUTED = TABLE.sample(frac=1, random_state=0)


def fit_slope(X, y, **arguments):
    return pf.Regressor(pf.Identity(), l2=0).fit(X, y, **arguments).coef_[0]


def split_frame(frame):
    return frame[["a"]], frame.y


def split_array(array):
    return array[:, :1], array[:, 2]


MISALIGNED = {
    "sampled, as arrays": lambda: (SAMPLED[["a"]].values, SAMPLED.y.values),
    "sampled, with known lengths": lambda: [part.to_dask_array(lengths=True) for part in split_frame(SAMPLED)],
    "sampled, y in memory": lambda: (SAMPLED[["a"]], TABLE.y.to_numpy()),
    "sampled, y from before": lambda: (SAMPLED[["a"]], FRAME.y),
    "sampled, each persisted": lambda: [part.persist() for part in split_frame(SAMPLED)],
    "renumbered, each persisted": lambda: [part.persist() for part in split_frame(RENUMBERED)],
    "merged, y from before": lambda: (MERGED[["a"]], FRAME.y),
    "merged, each persisted": lambda: [part.persist() for part in split_frame(MERGED)],
    "merged and persisted, y from before": lambda: (MERGED.persist()[["a"]], FRAME.y),
    "merged and persisted, y computed": lambda: (MERGED[["a"]].persist(), MERGED.y.compute()),
    "sorted by from_pandas": lambda: (dd.from_pandas(PERMUTED[["a"]], 4), PERMUTED.y),
    "partitions reversed": lambda: (FRAME[["a"]].partitions[::-1], FRAME.y),
    "permuted blocks": lambda: (FRAME[["a"]].values.map_blocks(np.random.default_rng(0).permutation), TABLE.y),
}
ALIGNED = {
    "sampled": lambda: split_frame(SAMPLED),
    "renumbered": lambda: split_frame(RENUMBERED),
    "renumbered, y repartitioned": lambda: (RENUMBERED[["a"]], RENUMBERED.y.repartition(npartitions=2)),
    "sampled, as one array": lambda: split_array(SAMPLED.values),
    "merged and persisted": lambda: split_frame(MERGED.persist()),
    "each persisted, with a unique index": lambda: dask.persist(*split_frame(FRAME)),
    "one persisted, with a unique index": lambda: (FRAME[["a"]].persist(), dd.from_pandas(TABLE.y, 3)),
    "index restarts in X": lambda: (FRAME[["a"]].reset_index(drop=True).persist(), TABLE.y),
    "unrelated index": lambda: (FRAME[["a"]], TABLE.y.set_axis(pd.date_range("2020", periods=400))),
    "same unsorted index": lambda: (dd.from_pandas(PERMUTED[["a"]], 4, sort=False), PERMUTED.y),
}


@pytest.mark.parametrize("case", MISALIGNED)
def test_misaligned_rows_raise(case):
    with pytest.raises(ValueError, match="X and y may not match"):
        fit_slope(*MISALIGNED[case]())


@pytest.mark.parametrize("case", ALIGNED)
def test_aligned_rows_are_fitted(case):
    assert fit_slope(*ALIGNED[case]()) == pytest.approx(3)


def test_error_names_misaligned_sample_weight():
    with pytest.raises(ValueError, match="X and sample_weight may not match"):
        fit_slope(*split_frame(SAMPLED), sample_weight=np.arange(400.0))


def test_score_raises_for_misaligned_rows():
    model = pf.Regressor(pf.Identity()).fit(TABLE[["a"]], TABLE.y)
    with pytest.raises(ValueError, match="X and y may not match"):
        model.score(SAMPLED[["a"]], FRAME.y)


def test_chunks_that_change_length_raise():
    lengths = iter(range(99, 0, -1))
    shrinking = FRAME.map_partitions(lambda part: part.head(next(lengths)), meta=TABLE)
    with pytest.raises(ValueError, match=r"A chunk of [Xy] has \d+ rows where \d+ were expected"):
        fit_slope(*split_frame(shrinking))


@pytest.mark.parametrize(
    "convert", [list, pd.Series, pd.Categorical, lambda labels: dd.from_pandas(pd.Series(labels), 3)]
)
def test_labels_are_split_at_chunk_boundaries_of_x(convert, monkeypatch):
    monkeypatch.setattr("phifit.data.chunked.dask_collections._MAX_UPLOAD_CELLS", 70)
    labels = [f"group {number}" for number in range(400)]
    chunks = open_chunked(da.arange(400, chunks=150), {"groups": convert(labels), "sigma": 2.0}, None).source.collect()
    assert [(list(groups), sigma) for _, groups, sigma in chunks] == [([labels[i] for i in x], 2) for x, *_ in chunks]


@pytest.mark.parametrize("name", ["frequency_weight", "groups"])
def test_per_row_argument_is_aligned_or_named(name):
    assert fit_slope(*split_frame(SAMPLED), **{name: SAMPLED.key + 1}) == pytest.approx(3)
    with pytest.raises(ValueError, match=f"X and {name} may not match"):
        fit_slope(*split_frame(SAMPLED), **{name: FRAME.key + 1})
