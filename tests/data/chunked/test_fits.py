"""A fit on chunked input matches the fit on the same rows in memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import phifit as pf
from phifit.data.sampling import draw_summary_sample
from phifit.engine.chunked import dask_source
from phifit.engine.dataset import InMemoryDataset

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def dataset(rng):
    X = rng.uniform(-2, 2, (20_000, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(0, 0.1, len(X))


@pytest.fixture(params=["memmap", "dask"])
def make_chunked(request):
    if request.param == "memmap":
        return request.getfixturevalue("make_memmap")
    return lambda array: da.from_array(array, ((7, 0, 193, len(array) - 400, 200), *array.shape[1:]))


def assert_same_fit(model, make_chunked, X, y, tolerance=1e-7, **fit_arguments):
    in_memory = clone(model).fit(X, y, **fit_arguments)
    out_of_core = clone(model).fit(make_chunked(X), y, **fit_arguments)
    predict = "predict_proba" if isinstance(model, pf.Classifier) else "predict"
    assert out_of_core.report_.solver == in_memory.report_.solver
    assert_allclose(getattr(out_of_core, predict)(X[:500]), getattr(in_memory, predict)(X[:500]), 0, tolerance)
    return in_memory, out_of_core


MODELS = {
    "splines": pf.Regressor(pf.Spline(12)),
    "additive": pf.Regressor("additive"),
    "centres": pf.Regressor(pf.RBF(10)),
    "lm": pf.Regressor(pf.MLP([4]), solver="lm", max_iter=3),
    "lbfgs": pf.Regressor(pf.MLP([4]), solver="lbfgs", max_iter=4),
    "held out": pf.Regressor(pf.MLP([4]), solver="lm", max_iter=2, early_stopping=True),
    "huber": pf.Regressor(pf.Polynomial(2), loss="huber", max_iter=2),
    "ensemble": pf.Regressor(pf.MLP([3]), ensemble=2, max_iter=1),
}


@pytest.mark.parametrize("name", MODELS)
def test_same_fit_and_intervals(name, make_chunked, dataset):
    in_memory, out_of_core = assert_same_fit(MODELS[name], make_chunked, *dataset)
    assert_allclose(out_of_core.predict_interval(dataset[0][:50]), in_memory.predict_interval(dataset[0][:50]), 0, 1e-5)


@pytest.mark.parametrize(
    ("features", "method"),
    [(pf.Concat(pf.Identity(), pf.Identity()), "by QR factorisation"), (pf.Spline(600), "by Cholesky factorisation")],
    ids=["dependent columns", "sparse"],
)
def test_qr_and_sparse_cholesky_match_in_memory(features, method, make_chunked, dataset):
    model = pf.Regressor(features, l2=0 if "QR" in method else 1.0)
    assert assert_same_fit(model, make_chunked, *dataset)[1].report_.detail == method


def test_more_features_than_rows(rng):
    X = rng.normal(size=(30, 80))
    assert_same_fit(pf.Regressor(pf.Identity()), lambda array: da.from_array(array, (7, 25)), X, X[:, :2])


def test_formula_with_sigma_matches_in_memory(make_chunked, rng):
    x = rng.uniform(0, 4, (9000, 1))
    sigma = rng.uniform(0.05, 0.2, 9000)
    model = pf.Regressor(pf.Function(lambda x, a, b: a * np.exp(-b * x), a=1, b=1), readout=False)
    in_memory, out_of_core = assert_same_fit(
        model, make_chunked, x, 5 * np.exp(-2 * x[:, 0]) + rng.normal(0, sigma), sigma=sigma
    )
    assert_allclose(out_of_core.covariance_, in_memory.covariance_, 1e-6)


def test_chunks_with_only_zero_weights(make_chunked, dataset, rng):
    weights = np.r_[np.zeros(8000), rng.uniform(0, 2, 12_000)]
    assert_same_fit(pf.Regressor(pf.Spline(8)), make_chunked, *dataset, sample_weight=weights)


def test_classes_absent_from_most_chunks(make_chunked, dataset):
    X, y = (array[np.argsort(dataset[1])] for array in dataset)
    labels = np.array(["low", "middle", "top"])[np.digitize(y, [0, 3])]
    model = pf.Classifier(pf.Polynomial(2), class_weight="balanced", max_iter=3)
    assert assert_same_fit(model, make_chunked, X, labels, 1e-5)[1].classes_.tolist() == ["low", "middle", "top"]


def test_integer_code_in_single_row_is_encoded(make_chunked, rng):
    X = rng.integers(0, 5, (20_000, 1))
    X[12_345] = 3 + 2 * X[X > 0].max()
    X[12_346] = 7
    _, out_of_core = assert_same_fit(pf.Regressor(pf.OneHot()), make_chunked, X, np.sin(X[:, 0]))
    assert len(out_of_core.coef_) == 7


def test_sequences_with_per_step_targets(make_chunked, rng):
    X = rng.normal(size=(600, 10, 2))
    model = pf.Regressor(pf.Spline(4) >> pf.Conv1D(2, 2), solver="lbfgs", max_iter=2)
    assert_same_fit(model, make_chunked, X, X.sum(axis=2))


@pytest.mark.parametrize("model", [pf.Regressor(pf.MLP([8]), solver="adam", max_iter=2), pf.Regressor(pf.Trees(20))])
def test_small_dask_input_is_loaded_for_adam_and_trees(model, dataset):
    assert_same_fit(model, lambda array: da.from_array(array, (3000, 2)), *dataset)


def test_partial_fit_accumulates_chunks(dataset):
    X, y = dataset
    model = pf.Regressor(pf.Polynomial(3), l2=0)
    model.partial_fit(da.from_array(X[:5000], 2000), y[:5000]).partial_fit(da.from_array(X[5000:], 2000), y[5000:])
    assert_allclose(model.predict(X), clone(model).fit(X, y).predict(X), 0, 1e-9)


@pytest.mark.parametrize(("max_persisted_bytes", "read_count"), [(0, 3), (1 << 30, 2)])
def test_linear_fit_read_count_per_chunk(max_persisted_bytes, read_count, dataset, monkeypatch):
    monkeypatch.setattr(dask_source, "_MAX_LOCAL_PERSISTED_BYTES", max_persisted_bytes)
    X, y = dataset
    read_markers = []
    counted = da.from_array(X, (4000, 3)).map_blocks(
        lambda block: read_markers.append(block[0, 0]) or block, meta=X[:0]
    )
    pf.Regressor(pf.Spline(8)).fit(counted, y)
    assert read_markers.count(X[4000, 0]) == read_count


def test_validation_rows_in_chunks(dataset):
    X, y = dataset
    model = pf.Regressor(pf.MLP([3]), max_iter=2)
    in_memory = clone(model).fit(X[:500], y[:500], X_val=X, y_val=y).report_.validation_history
    out_of_core = model.fit(X[:500], y[:500], X_val=da.from_array(X, 6000), y_val=da.from_array(y, 900))
    assert out_of_core.report_.validation_history == pytest.approx(in_memory)


@pytest.mark.parametrize("target_type", ["same frame", "other partitions", "array", "pandas"])
def test_frame_with_categories_dates_and_missing_values(target_type, table):
    X, y = table
    frame = dd.from_pandas(X.assign(y=y), 7)
    target = {"same frame": frame.y, "other partitions": dd.from_pandas(y, 3), "array": frame.y.values, "pandas": y}
    in_memory = pf.Regressor("additive").fit(X, y)
    out_of_core = pf.Regressor("additive").fit(frame[[*X]], target[target_type])
    assert out_of_core.model_.schema == in_memory.model_.schema
    assert_allclose(out_of_core.predict(X), in_memory.predict(X), 0, 1e-7)


def test_labels_and_missing_values_outside_sample_are_counted(table, monkeypatch):
    monkeypatch.setattr("phifit.data.chunked.column_counts._SAMPLE_ROWS", (100, 100))
    X, y = table
    X = X.assign(remark=pd.Series(["rare"], [1234]), depth=pd.Series([1e6], [77]))
    X.loc[1501, ["town", "size"]] = "Only", np.nan
    columns = pf.Regressor(pf.Identity()).fit(dd.from_pandas(X, 5), y).model_.schema.columns
    for actual, expected in zip(columns, pf.Regressor(pf.Identity()).fit(X, y).model_.schema.columns, strict=True):
        assert (actual.kind, actual.levels) == (expected.kind, expected.levels)
        assert (actual.missing_count, actual.indicator_position) == (
            expected.missing_count,
            expected.indicator_position,
        )
    assert columns[-1].fill_value == 1e6


def test_parquet_files_filtered_and_read_twice(table, tmp_path):
    X, y = table
    dd.from_pandas(X.assign(y=y), 12).to_parquet(tmp_path)
    first, second = (frame[frame["size"] > 3] for frame in (dd.read_parquet(tmp_path), dd.read_parquet(tmp_path)))
    is_selected = X["size"] > 3
    model = pf.Regressor(pf.Identity())
    expected = clone(model).fit(X[is_selected], y[is_selected]).predict(X[is_selected])
    for target in (first.y, second.y, dd.read_parquet(tmp_path, columns=["size", "y"]).query("size > 3").y):
        assert_allclose(model.fit(first[[*X]], target).predict(X[is_selected]), expected, 0, 1e-7)


def test_automatic_model_on_small_dask_input_matches_in_memory(table):
    X, y = (part[::20] for part in table)
    assert_allclose(pf.Regressor().fit(dd.from_pandas(X, 3), y).predict(X), pf.Regressor().fit(X, y).predict(X))


def test_automatic_model_streams_all_rows_to_networks(make_memmap, dataset):
    X, y = (array[np.argsort(dataset[1])] for array in dataset)
    model = pf.Regressor(solver="adam", ensemble=2, max_iter=6).fit(make_memmap(X), y)
    assert min(member.partial_fit_state.total_weight for member in model.model_.ensemble.members) > 0.95 * len(X)
    assert model.score(X, y) > 0.98


def test_masked_entries_are_missing(dataset):
    X, y = (array[:900] for array in dataset)
    masked = np.ma.masked_greater(X, 1.9)
    masked.data[masked.mask] = -9999
    assert_same_fit(pf.Regressor(pf.Identity()), lambda _: da.from_array(masked, (200, 2)), masked, y)
    with pytest.raises(ValueError, match="y contains NaN"):
        pf.Regressor(pf.Identity()).fit(da.from_array(X, 200), masked[:, 0])


def test_big_endian_numbers(make_memmap, dataset):
    X, y = dataset
    model = pf.Regressor(pf.Identity()).fit(make_memmap(X.astype(">f8")), y)
    assert_allclose(model.predict(X.astype(">f4")), clone(model).fit(X, y).predict(X), 0, 1e-6)


def test_sigma_may_be_dask_scalar(dataset):
    X, y = (da.from_array(array, 5000) for array in dataset)
    task = pf.Regressor(pf.Identity()).fit(X, y, sigma=y.std()).model_.task
    assert task.sigma * task.target_scaling.scale[0] == pytest.approx(dataset[1].std())


def test_schema_sample_does_not_alias_with_periodic_rows(monkeypatch):
    monkeypatch.setattr("phifit.data.chunked.column_counts._SAMPLE_ROWS", (1000, 1000))
    visit, step = np.divmod(np.arange(8000), 4)
    X = pd.DataFrame({"visit_id": visit, "patient": [f"p{i}" for i in visit], "dose": np.maximum(step, 1) ** 2 * step})
    columns = pf.Regressor("additive", l2=1).fit(dd.from_pandas(X, 4), step).model_.schema.columns
    assert [column.kind for column in columns] == ["number", "category", "number"]
    assert columns[2].fill_value in (1, 8)


def test_image_summary_sample_is_small_and_keeps_extremes(rng):
    images = rng.normal(size=(5000, 12, 12, 2))
    sample = draw_summary_sample(InMemoryDataset({"X": images}), "X")["X"]
    assert len(sample) <= 2048 + 4
    assert (np.ptp(sample, axis=(0, 1, 2)) == np.ptp(images, axis=(0, 1, 2))).all()
