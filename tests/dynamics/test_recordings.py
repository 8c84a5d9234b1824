import numpy as np
import pandas as pd
import polars as pl
import pytest

import phifit as pf

COLUMNS = {
    "dates": np.arange("2024-01-01", 40, dtype="datetime64[D]").astype("datetime64[us]"),
    "durations": np.arange(40).astype("timedelta64[ms]"),
    "text": ["open"] * 40,
}


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_non_numeric_column_is_named_in_the_error(rng, make_frame, column):
    with pytest.raises(ValueError, match="Column 'stamp' of u is not numeric"):
        pf.Dynamics().fit(make_frame({"valve": rng.normal(size=40), "stamp": column}), rng.normal(size=40))


def test_score_rejects_recording_without_scored_samples(rng):
    u = rng.normal(size=60)
    model = pf.Dynamics(order=1, width=0).fit(u, np.roll(u, 1))
    with pytest.raises(ValueError, match="more than n_initial_=12 samples in a recording, but y has 12"):
        model.score(u[:12], u[:12])


def test_boolean_columns_are_numbers(rng):
    u = pd.DataFrame({"valve": rng.normal(size=60), "pump": rng.random(60) < 0.5})
    y = np.roll(u["valve"] + 2 * u["pump"], 1)
    assert pf.Dynamics(order=1, width=0).fit(u, y).score(u, y) > 0.99


@pytest.mark.parametrize(("u_shape", "y_shape"), [((12, 5000), (12, 5000)), ((12, 5000), (12,)), ((2, 5000), (5000,))])
def test_transposed_recording_is_rejected(rng, u_shape, y_shape):
    with pytest.raises(ValueError, match=r"u has shape \(\d+, 5000\), with more channels than samples"):
        pf.Dynamics().fit(rng.normal(size=u_shape), rng.normal(size=y_shape))
