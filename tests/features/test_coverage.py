import numpy as np
import pandas as pd
import pytest

import phifit as pf

LOCAL_BASES = [pf.Spline(10), pf.Hinge(6), pf.Ramps(10), pf.RBF(6), pf.Standardize() >> pf.Spline(10)]


@pytest.mark.parametrize("features", LOCAL_BASES, ids=repr)
def test_batch_outside_first_range_warns(features):
    x = np.linspace(0, 2, 200)
    model = pf.Regressor(features).partial_fit(x[:100], np.sin(x[:100]))
    with pytest.warns(UserWarning, match=r"placed on earlier data.*Shuffle the rows"):
        model.partial_fit(x[100:], np.sin(x[100:]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch_size", [1, 5, 100])
def test_shuffled_skewed_batches_do_not_warn(batch_size, rng):
    x = rng.lognormal(size=50 + 15 * batch_size)
    model = pf.Regressor(pf.Spline(8))
    for batch in [x[:50], *np.split(x[50:], 15)]:
        model.partial_fit(batch, np.log(batch))


@pytest.mark.filterwarnings("error")
def test_explicit_knots_and_global_bases_accept_sorted_batches(rng):
    X = pd.DataFrame({"time": np.linspace(0, 10, 200), "load": rng.random(200)})
    y = np.sin(X["time"]) + X["load"]
    time_terms = pf.Columns("time") >> pf.Concat(pf.Spline(np.linspace(0, 10, 15)), pf.Fourier(2.0))
    model = pf.Regressor(pf.Concat(time_terms, pf.Columns("load") >> pf.Spline(5)))
    for start in range(0, 200, 50):
        model.partial_fit(X[start : start + 50], y[start : start + 50])
    assert model.score(X, y) > 0.999
