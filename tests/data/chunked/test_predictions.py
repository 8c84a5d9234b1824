import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import phifit as pf
from phifit.estimators.chunked_prediction import support_chunked_input

PREDICTION_METHODS = {
    "predict": lambda model, X: model.predict(X),
    "deviation": lambda model, X: model.predict(X, return_std=True),
    "interval": lambda model, X: model.predict_interval(X, level=0.5),
    "gradient": lambda model, X: model.gradient(X),
    "components": lambda model, X: model.components(X),
}


@pytest.fixture(params=["memmap", "array", "filtered array", "frame"])
def make_chunked(request):
    if request.param == "memmap":
        return request.getfixturevalue("make_memmap")

    def make_chunked(X):
        array = da.from_array(X, ((0, 1000, len(X) - 1000), 2))
        if request.param == "frame":
            return dd.from_pandas(pd.DataFrame(X), 3)
        return array if request.param == "array" else array[array[:, 0] < 100]

    return make_chunked


@pytest.mark.parametrize("target_count", [1, 2])
@pytest.mark.parametrize("name", PREDICTION_METHODS)
def test_chunked_predictions_match_in_memory(name, target_count, make_chunked, rng):
    X = rng.normal(size=(3000, 3))
    model = pf.Regressor("additive").fit(X[:80], np.sin(X[:80, :target_count]).squeeze() + rng.normal(0, 0.1))
    actual = PREDICTION_METHODS[name](model, make_chunked(X))
    expected = PREDICTION_METHODS[name](model, X)
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    for actual_part, expected_part in (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    ):
        assert actual_part.ndim == expected_part.ndim
        assert_allclose(
            np.asarray(actual_part.compute() if hasattr(actual_part, "compute") else actual_part),
            expected_part,
            1e-7,
            1e-9,
        )


def test_labels_probabilities_and_score(make_chunked, rng):
    X = rng.normal(size=(3000, 3))
    y = np.where(X[:, 0] + rng.normal(0, 1, len(X)) > 0, "yes", "no")
    model = pf.Classifier(pf.Identity()).fit(X, y)
    assert (np.asarray(model.predict(make_chunked(X))) == model.predict(X)).all()
    assert_allclose(np.asarray(model.predict_proba(make_chunked(X))), model.predict_proba(X))
    assert model.score(make_chunked(X), y) == model.score(X, y)


def test_lazy_prediction_uses_model_state_at_call_time(rng):
    X = rng.normal(size=(100, 2))
    model = pf.Regressor(pf.Identity(), l2=0).fit(X, X[:, 0])
    lazy = model.predict(da.from_array(X, 30))
    lower, _ = model.predict_interval(da.from_array(X, 30))
    model.partial_fit(X, X[:, 1])
    assert_allclose([lazy.compute(), lower.compute()], [X[:, 0]] * 2, atol=1e-6)


def test_predictions_align_with_dask_frame(table, tmp_path):
    X, y = table
    model = pf.Regressor("additive").fit(X, y)
    dd.from_pandas(X.assign(y=y), 12).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    assert_allclose(frame.assign(prediction=model.predict(frame[[*X]])).compute().prediction, model.predict(X))


class SigmaRegressor(pf.Regressor):
    @support_chunked_input
    def add_sigma(self, X, *, sigma):
        return X[:, 0] + sigma


def test_per_row_sigma_is_split_with_chunks_or_raises(make_memmap, rng):
    X = rng.normal(size=(9000, 1))
    sigma = rng.uniform(1, 2, 9000)
    model = SigmaRegressor(pf.Identity()).fit(X[:20], sigma[:20])
    assert_allclose(model.add_sigma(make_memmap(X), sigma=sigma), X[:, 0] + sigma)
    assert_allclose(model.add_sigma(da.from_array(X, 4000), sigma=2.0).compute(), X[:, 0] + 2)
    with pytest.raises(ValueError, match=r"sigma must be one number .* \(9000,\)"):
        model.add_sigma(da.from_array(X, 4000), sigma=sigma)
