"""Which labels a model stores, and which columns it excludes."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import phifit as pf

pytestmark = pytest.mark.filterwarnings("error", "ignore:X has values")
WIDE_CODES = 1_234_567_890_123_456_789 + np.arange(3)


def get_levels(model):
    return [column.levels for column in model.model_.schema.columns]


@pytest.mark.parametrize("features", ["additive", pf.Identity(), pf.Columns("age")], ids=str)
@pytest.mark.parametrize("dtype", [object, "category"])
def test_saved_files_contain_no_singleton_label(features, dtype, rng, tmp_path):
    X = pd.DataFrame({"email": ["a@x", "b@x"] * 20 + ["secret1@x", "secret2@x"], "age": rng.random(42)})
    X = X.astype({"email": dtype})
    if dtype == "category":
        X["email"] = X["email"].cat.add_categories("secret-unused@x")
    model = pf.Regressor(features).fit(X, rng.normal(size=42))
    pf.save(model, tmp_path / "m.phifit")
    pf.export(model, tmp_path / "m.py")
    assert get_levels(model)[0] == ("a@x", "b@x", "(other)")
    assert all(b"secret" not in path.read_bytes() for path in tmp_path.iterdir())


def test_only_one_hot_columns_store_every_label():
    X = pd.DataFrame({"a": list("xxyypq"), "b": list("prxxxx")})
    features = pf.Concat((pf.Columns("a") >> pf.OneHot()).named("a"), pf.Columns(1))
    assert get_levels(pf.Regressor(features).fit(X, np.arange(6))) == [("p", "q", "x", "y"), ("x", "(other)")]


def test_single_rare_label_row_is_excluded_from_fit():
    X = pd.DataFrame({"role": ["clerk", "manager"] * 5 + ["ceo"]})
    with pytest.warns(UserWarning, match="'role', one row has a label that no other row has"):
        model = pf.Regressor(pf.Identity()).fit(X, [30.0, 50, 31, 51, 29, 49, 30, 50, 30, 50, 1e6])
    assert_allclose(model.predict(pd.DataFrame({"role": ["clerk", "manager", "ceo"]})), [30, 50, 40], atol=0.5)


def test_unread_column_excludes_no_row():
    X = pd.DataFrame({"role": list("aabbc"), "x": [0.0, 0, 0, 0, 1], "name": list("vwxyz")})
    assert_allclose(pf.Regressor(pf.Columns("x"), l2=0).fit(X, 3 * X["x"]).coef_, [3])


def test_frequency_weight_counts_as_rows():
    X = pd.DataFrame({"region": ["north", "south", "west"]})
    model = pf.Regressor(pf.Identity()).fit(X, [1.0, 2, 3], frequency_weight=[10, 20, 5])
    assert get_levels(model) == [("north", "south", "west")]
    with pytest.raises(ValueError, match=r"'region'.*OneHot"):
        pf.Regressor(pf.Identity()).fit(X, [1.0, 2, 3])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_frequent_labels_are_stored_among_unique_labels(is_chunked, rng):
    plans = [f"custom {i}" for i in range(160)] + ["gold", "basic"] * 70
    X = pd.DataFrame({"plan": plans, "town": ["Ayr", *["Bath", "Cork"] * 149, "Ayr"]})
    y = 100.0 * (X["plan"] == "gold") + rng.normal(size=300)
    model = pf.Regressor("additive").fit(dd.from_pandas(X, 4) if is_chunked else X, y.to_numpy())
    assert get_levels(model) == [("basic", "gold", "(other)"), ("Ayr", "Bath", "Cork")]
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize("name", ["Order", "PID", "No.", "row_number", "Invoice No", "customer_id"])
def test_identifiers_are_excluded_with_warning(name):
    X = pd.DataFrame({name: np.arange(30), "Reynolds number": 100 * np.arange(30), "year": 1990 + np.arange(30)})
    with pytest.warns(UserWarning, match=f"Left out '{name}', as"):
        model = pf.Regressor("additive").fit(X, np.sin(np.arange(30)))
    assert list(model.components(X)) == ["Reynolds number", "year"]


@pytest.mark.parametrize(
    "convert",
    [np.array, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, lambda x: x.astype(str), lambda x: x.astype(object)],
)
def test_int64_codes_remain_distinct(convert):
    X = convert(np.tile(WIDE_CODES, 4)[:, None])
    model = pf.Regressor(pf.OneHot(), l2=0).fit(X, np.tile([1.0, 2, 3], 4))
    assert_allclose(model.predict(WIDE_CODES[:, None]), [1, 2, 3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nine_digit_codes_remain_distinct(dtype):
    codes = 123_456_789 + np.arange(3)
    model = pf.Regressor(pf.OneHot(), l2=0, dtype=dtype).fit(np.tile(codes, 4), np.tile([1.0, 2, 3], 4))
    assert_allclose(model.predict(codes), [1, 2, 3], 1e-4)


def test_empty_column_is_excluded_and_ignored_at_predict():
    X = pd.DataFrame({"town": [None] * 20, "x": np.arange(20.0)})
    with pytest.warns(UserWarning, match="Left out 'town'"):
        model = pf.Regressor("additive").fit(X, np.sin(X["x"]))
    assert_allclose(model.predict(X.assign(town="Ayr")), model.predict(X))


def test_nanosecond_times_are_numbers():
    times = WIDE_CODES[0] + 10**9 * np.arange(30)
    assert_allclose(pf.Regressor(pf.Identity(), l2=0).fit(times, np.arange(30)).predict(times[5:7]), [5, 6], 1e-5)


@pytest.mark.parametrize(
    ("training_values", "prediction_values"),
    [
        (pd.Categorical([True, False]), [True, False]),
        (pd.Categorical([True, False]), [1, 0]),
        (pd.Categorical([1, 0]), [True, False]),
        (["TRUE", "FALSE"], [True, False]),
        (["01234", "98765"], [1234, 98765]),
        ([1, "b"], np.array(["1", "b"], np.dtypes.StringDType())),
        (["a", "b"], np.array([b"a", b"b"])),
    ],
)
def test_label_keeps_its_level_in_another_type(training_values, prediction_values):
    model = pf.Regressor(pf.Identity(), l2=0).fit(pd.Series(training_values).repeat(5), np.repeat([5.0, 1], 5))
    assert_allclose(model.predict(prediction_values), [5, 1])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_single_row_with_missing_number_does_not_affect_model(is_chunked, rng):
    X = pd.DataFrame({"age": [np.nan, *rng.uniform(20, 60, 39)], "bonus": [1.0, np.nan, np.nan, *rng.random(37)]})
    y = np.r_[1e6, 2 * X["age"][1:]]
    with pytest.warns(UserWarning, match="In each of 'age', only one row has a missing value"):
        model = pf.Regressor(pf.Identity(), l2=0).fit(dd.from_pandas(X, 4) if is_chunked else X, y)
    assert_allclose(model.coef_, [2, 0, 0], atol=1e-6)
    assert_allclose(model.predict(X[:1]), 2 * X["age"].median())
    assert "1 row with a missing value is not fitted" in model.summary()


def test_tiny_table_keeps_rows_with_a_single_missing_number():
    X = np.where(np.eye(6, 3), np.nan, np.arange(18.0).reshape(6, 3) ** 2)
    model = pf.Regressor(pf.Identity(), l2=1e6).fit(X, np.arange(6.0))
    assert model.coef_.shape == (3,)
    assert_allclose(model.predict(X).mean(), 2.5)


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize("frequencies", [[2] + [1] * 39, [5] * 40], ids=["one row", "all rows"])
def test_duplicate_rows_count_once(frequencies, is_repeated, rng):
    X = pd.DataFrame({"role": ["ceo", *["clerk", "manager", "clerk"] * 13], "age": rng.uniform(20, 60, 40)})
    X["bonus"] = [1.0, np.nan, *rng.random(38)]
    y = np.r_[1e6, 2 * X["age"][1:]]
    index = np.repeat(np.arange(40), frequencies if is_repeated else 1)
    with pytest.warns(UserWarning, match="That row is not fitted"):
        model = pf.Regressor(pf.Identity(), l2=0).fit(
            X.iloc[index], y[index], frequency_weight=None if is_repeated else frequencies
        )
    assert get_levels(model)[0] == ("clerk", "manager")
    assert_allclose(model.predict(X), 2 * X["age"])


def test_frequent_equal_rows_keep_their_label(rng):
    X = pd.DataFrame({"plan": ["none"] * 30 + ["basic", "gold"] * 30, "usage": np.r_[np.zeros(30), rng.random(60)]})
    y = np.where(X["plan"] == "none", 0, 10 + X["usage"])
    assert_allclose(pf.Regressor(pf.Identity(), l2=0).fit(X, y).predict(X), y, atol=1e-8)


@pytest.mark.parametrize(
    ("training_labels", "labels"),
    [
        (["b'no'", "b'yes'"], [b"no", b"yes"]),  # as version 0.1.0 stored bytes
        (pd.to_datetime(["2024-01-01", "2024-02-01"]), ["2024-01-01", "2024-02-01"]),
    ],
)
def test_labels_match_without_bytes_prefix_or_midnight_time(training_labels, labels):
    X = pd.DataFrame({"group": pd.Categorical(list(training_labels) * 5)})
    model = pf.Regressor(pf.Identity(), l2=0).fit(X, [1.0, 3] * 5)
    assert_allclose(model.predict(pd.DataFrame({"group": labels})), [1, 3])


def test_duplicate_row_does_not_hide_an_identifier(rng):
    X = pd.DataFrame({"id": np.arange(30), "x": rng.random(30)}).iloc[[*range(30), 4]]
    with pytest.warns(UserWarning, match="Left out 'id'"):
        model = pf.Regressor("additive").fit(X, np.sin(X["x"]))
    assert list(model.components(X)) == ["x"]
