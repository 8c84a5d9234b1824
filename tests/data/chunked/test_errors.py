import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import phifit as pf

X = np.random.default_rng(0).uniform(1, 2, (1000, 2))
y = X.sum(axis=1)


def fit_chunked(X=X, y=y, features=None, **arguments):
    return pf.Regressor(features or pf.Identity()).fit(da.from_array(X, 300), y, **arguments)


def replace_row(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": y[:-1]}, "X and y have inconsistent numbers of samples: 1000 rows and 999"),
        ({"y": da.from_array(y[:-1], 300)}, "1000 rows and 999"),
        ({"y": None}, "requires y to be passed"),
        ({"y": replace_row(y, 650, np.nan)}, "chunk that begins at row 600: y contains NaN .* at row 50"),
        ({"X": replace_row(X, 650, np.inf)}, "infinity at row"),
        ({"X": X[:0], "y": y[:0]}, "X is empty"),
        ({"sample_weight": 0 * y}, "zero in every row"),
        ({"sample_weight": replace_row(y, 301, -1)}, "begins at row 300: sample_weight is negative at row 1"),
        ({"X": replace_row(X, 777, -1), "features": pf.Function(lambda x, a: np.log(a * x), a=1)}, "see row 777"),
        ({"features": pf.Function(lambda x, a: a * np.cumsum(x, axis=0), a=1)}, "cannot be traced.*into memory"),
    ],
)
def test_error_names_invalid_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_chunked(**arguments)


def test_single_class_raises():
    with pytest.raises(ValueError, match=r"^Classifier needs at least two classes"):
        pf.Classifier(pf.Identity()).fit(da.from_array(X, 300), 0 * y)


@pytest.mark.parametrize("inputs", [X, da.from_array(X, 300)], ids=["in memory", "in chunks"])
def test_class_weights_that_zero_every_row_raise(inputs):
    with pytest.raises(ValueError, match="Every row has a weight of zero"):
        pf.Classifier(pf.Identity(), class_weight={True: 0}).fit(inputs, y > 3, sample_weight=1.0 * (y > 3))


def test_too_many_categories_raise(monkeypatch):
    monkeypatch.setattr("phifit.data.chunked.column_counts._MAX_LABELS", 50)
    frame = pd.DataFrame({"code": [f"c{i // 10}" for i in range(1000)]})
    with pytest.raises(ValueError, match="'code' of X has more than 50 categories"):
        pf.Regressor(pf.OneHot()).fit(dd.from_pandas(frame, 4), y)


def test_invalid_prediction_raises_before_computation():
    with pytest.raises(ValueError, match="X has 1 features"):
        fit_chunked().predict(da.from_array(X[:, :1], 300))
    coupled = pf.Regressor(pf.Function(lambda x, a: a * np.cumsum(x, axis=0), a=pf.Param(1, fixed=True))).fit(X, y)
    with pytest.raises(ValueError, match="needs all rows at once"):
        coupled.predict(da.from_array(X, 300))
    with pytest.raises(ValueError, match="needs all rows at once"):
        coupled.score(da.from_array(X, 300), y)


def test_plot_of_dask_input_raises_with_remedy():
    with pytest.raises(TypeError, match="Compute X, or a sample"):
        pf.plot.fit(fit_chunked(), dd.from_pandas(pd.DataFrame(X), 2), y)


def test_memory_mapped_arrays_need_no_dask(tmp_path):
    script = f"""
import sys; sys.modules["dask"] = None
import numpy as np, phifit as pf
from phifit.engine import dataset
dataset._MAX_VALUES_IN_MEMORY = 1 << 11
np.save({str(tmp_path / "X.npy")!r}, np.arange(4000.0).reshape(-1, 2))
X = np.load({str(tmp_path / "X.npy")!r}, mmap_mode="r")
assert pf.Regressor(pf.Identity()).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.999
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
