"""The encoding of a table does not depend on its container, dtypes, column order or batching."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from phifit.data.inputs import read_input
from phifit.data.schema import Schema
from phifit.features.column_usage import get_column_policy

pytestmark = pytest.mark.filterwarnings("ignore:X has values", "ignore:In each of")
deterministic_settings = settings(max_examples=8, derandomize=True, deadline=None, database=None)
CONVERTERS = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "narrow": lambda frame: frame.astype({"size": "float32", "count": "int16", "day": "M8[s]", "label": "category"}),
    "objects": lambda frame: frame.astype(object),
    "array": lambda frame: frame.to_numpy(object),
    "lists": lambda frame: frame.to_numpy(object).tolist(),
    "records": lambda frame: frame.to_dict("records"),
}


@st.composite
def draw_table(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    row_count = draw(st.integers(20, 60))
    days = pd.Timestamp("2024-01-13") + pd.to_timedelta(np.sort(rng.integers(0, 400, row_count)), "D")
    zone = draw(st.sampled_from(["UTC", "America/New_York", "Australia/Adelaide"]))
    frame = pd.DataFrame(
        {
            "size": rng.integers(-999, 999, row_count) / 8,
            "count": rng.integers(0, 9, row_count),
            "flag": rng.random(row_count) < 0.5,
            "label": [f"level {code}" for code in rng.geometric(0.4, row_count)],
            "price": [f"{value // 1000}.{value % 1000:03},5 €" for value in rng.integers(1000, 9999, row_count)],
            "day": days,
            "spelled": days.strftime(draw(st.sampled_from(["%Y-%m-%d", "%d %b %Y", "%Y/%m/%d %H:%M"]))),
            "zoned": days.tz_localize("UTC").tz_convert(zone),
            "wait": pd.to_timedelta(rng.integers(0, 10**5, row_count), "s"),
        }
    )
    incomplete = draw(st.sets(st.sampled_from(["size", "label", "price", "day", "spelled", "zoned", "wait"])))
    return frame.assign(**{name: frame[name].mask(rng.random(row_count) < 0.15) for name in sorted(incomplete)})


def learn_schema(X):
    return Schema.from_table(read_input(X), policy=get_column_policy(None))


@pytest.mark.parametrize("container", CONVERTERS)
@deterministic_settings
@given(draw_table())
def test_encoding_is_invariant_to_container_and_dtype(container, frame):
    schema, expected = learn_schema(frame)
    converted = CONVERTERS[container](frame)
    assert_allclose(learn_schema(converted)[1], expected, 0, 1e-9)
    assert_allclose(schema.encode(converted, "test"), expected, 0, 1e-9)


@deterministic_settings
@given(draw_table(), st.data())
def test_encoding_is_invariant_to_row_and_column_order(frame, data):
    schema, expected = learn_schema(frame)
    columns = data.draw(st.permutations(range(frame.shape[1])))
    rows = data.draw(st.permutations(range(len(frame))))
    shuffled = frame.iloc[rows, columns]
    assert_array_equal(schema.encode(shuffled, "test"), expected[rows])
    assert_array_equal(learn_schema(shuffled)[1][:, : len(columns)], expected[np.ix_(rows, columns)])


@deterministic_settings
@given(draw_table())
def test_encoding_is_invariant_to_batch_size(frame):
    schema, expected = learn_schema(frame)
    for row in range(0, len(frame), 4):
        assert_array_equal(schema.encode(frame[row : row + 1], "test")[0], expected[row])
        assert_allclose(schema.encode(frame.iloc[row].to_dict(), "test")[0], expected[row], 0, 1e-9)
