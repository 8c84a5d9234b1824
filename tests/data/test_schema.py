"""The encoding of data frames with mixed column types."""

import datetime
import warnings

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import phifit as pf
from phifit.data.cells import read_text_cells
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error", "ignore:Left out ('note'|4|'CustomerId'),")
ROW_COUNT = 60
EFFECTS = {"red": 1.0, "green": -2.0, "blue": 4.0}


@pytest.fixture
def table(rng):
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=ROW_COUNT),
            "colour": rng.choice(list(EFFECTS), ROW_COUNT),
            "open": rng.random(ROW_COUNT) < 0.5,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 50, ROW_COUNT), "D"),
            "note": [f"customer wrote {i}" for i in range(ROW_COUNT)],
        }
    )
    days = (frame["day"] - pd.Timestamp("2020-01-01")).dt.days
    y = 2 * frame["size"] + frame["colour"].map(EFFECTS) + 3 * frame["open"] + 0.1 * days
    y[::7] = y[::7] - 2 * frame["size"][::7] + 5
    frame.loc[::7, "size"] = np.nan
    return frame, y.to_numpy()


def build_linear_model():
    return pf.Regressor(pf.Identity(), l2=0)


CONVERTERS = {
    "pandas": lambda f: f,
    "polars": pl.from_pandas,
    "arrow": lambda f: pa.Table.from_pandas(f),
    "lazy": lambda f: pl.from_pandas(f).lazy(),
    "batch": pa.RecordBatch.from_pandas,
    "dict": lambda f: f.to_dict("list"),
    "records": lambda f: f.to_dict("records"),
    "record array": lambda f: f.to_records(index=False),
    "categorical": lambda f: f.astype({"colour": "category"}),
    "polars enum": lambda f: pl.from_pandas(f).with_columns(pl.col("colour").cast(pl.Enum(list(EFFECTS)))),
    "nullable": lambda f: f.convert_dtypes(),
    "arrow-backed": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda f: f.astype(object),
    "object array": lambda f: f.to_numpy(object),
    "lists": lambda f: f.to_numpy(object).tolist(),
    "all text": lambda f: f.astype(object).where(f.notna(), "").map(str),
}


@pytest.mark.parametrize("container", CONVERTERS)
def test_model_is_invariant_to_container(container, table):
    frame, y = table
    model = build_linear_model().fit(CONVERTERS[container](frame), y)
    assert_close(model.predict(CONVERTERS[container](frame)), y, 1e-8)
    assert_close(build_linear_model().fit(frame, y).predict(CONVERTERS[container](frame)), y, 1e-8)


def test_summary_describes_column_encodings(table):
    text = build_linear_model().fit(*table).summary()
    for line in ("size: 9 missing values, imputed", "colour: 3 categories", "day: dates", "note: left out"):
        assert line in text


def test_columns_match_by_name_and_excluded_column_is_optional(table):
    frame, y = table
    model = build_linear_model().fit(frame, y)
    assert_close(model.predict(frame[["day", "open", "colour", "size"]]), y, 1e-8)
    assert_close(model.features_(frame[frame.columns[::-1]]) @ model.coef_ + model.intercept_, y, 1e-8)
    with pytest.raises(ValueError, match=r"lacks the columns \['colour'\]"):
        model.predict(frame.drop(columns="colour"))


DATE_CONVERTERS = {
    **{unit: lambda d, unit=unit: d.astype(f"datetime64[{unit}]") for unit in ("s", "ms", "us", "ns")},
    "strings": lambda d: d.astype(str).tolist(),
    "objects": lambda d: d.astype(datetime.date).tolist(),
    "index": pd.DatetimeIndex,
}


@pytest.mark.parametrize("prediction_type", DATE_CONVERTERS)
@pytest.mark.parametrize("training_type", DATE_CONVERTERS)
def test_predictions_are_invariant_to_date_type(training_type, prediction_type):
    dates = np.datetime64("2021-03-01") + np.arange(30)
    model = pf.Regressor(pf.Fourier(7), l2=0).fit(
        DATE_CONVERTERS[training_type](dates), np.sin(2 * np.pi * dates.astype(int) / 7)
    )
    assert_close(model.coef_, [1, 0], 1e-9)
    assert np.array_equal(model.predict(DATE_CONVERTERS[prediction_type](dates)), model.predict(dates))


@pytest.mark.parametrize("features", [pf.Identity(), pf.OneHot(), pf.Embedding(2)], ids=repr)
@pytest.mark.parametrize("levels", [["a", "b", "c", "new"], [1, 5, 7, 3]], ids=["text", "codes"])
def test_unseen_category_predicts_mean_with_one_warning(features, levels):
    kind = "category" if isinstance(features, pf.Identity) else None
    frame = pd.DataFrame({"kind": pd.Series(levels[:3] * 20, dtype=kind)})
    model = pf.Regressor(features).fit(frame, np.tile([0.0, 10, 20], 20) + np.sin(np.arange(60)))
    with pytest.warns(UserWarning, match=f"kind.*{levels[3]}") as caught:
        predictions = model.predict(pd.DataFrame({"kind": [levels[3], levels[0], levels[3]]}))
    assert len(caught) == 1
    assert_close(predictions, [10, 0, 10], 0.05)


def test_unexpected_missing_value_is_imputed_with_warning():
    X = np.c_[np.arange(11.0), np.arange(11.0) ** 2]
    model = build_linear_model().fit(X, X @ [1, 2])
    row = np.array([[1, np.nan]])
    with pytest.warns(UserWarning, match="1: .'missing"):
        assert_close(model.predict(row), [51])
    assert np.isnan(row[0, 1])


def test_zero_weight_rows_are_excluded_from_schema(table):
    frame, y = table
    is_included = (frame["colour"] != "red") & frame["size"].notna()
    weighted = pf.Regressor(pf.Identity()).fit(frame, y, is_included * 1.0)
    filtered = pf.Regressor(pf.Identity()).fit(frame[is_included], y[is_included])
    assert_close(weighted.coef_, filtered.coef_, 1e-6)


def test_identifiers_are_excluded_from_automatic_models_only(rng):
    frame = pd.DataFrame(
        {"CustomerId": np.arange(ROW_COUNT), "valid": np.arange(ROW_COUNT), "x": rng.random(ROW_COUNT)}
    )
    assert list(pf.Regressor("additive").fit(frame, frame["x"]).components(frame)) == ["valid", "x"]
    assert_close(build_linear_model().fit(frame[["CustomerId"]], 2.0 * np.arange(ROW_COUNT)).coef_, [2])


def test_invalid_number_error_names_the_value():
    frame = pd.DataFrame({"price": [f"{i}.5" for i in range(20)] + ["oops"]})
    with pytest.raises(ValueError, match=r"'price'.*'oops' at row 20"):
        build_linear_model().fit(frame, np.arange(21))
    model = build_linear_model().fit(frame[:20], np.arange(20))
    with pytest.raises(ValueError, match=r"'price'.*'oops' at row 20 is not a number"):
        model.predict(frame)


@pytest.mark.parametrize("features", [pf.Spline(4), pf.Function(lambda x, a: a * x, a=1)], ids=["basis", "formula"])
def test_categorical_input_to_numeric_layer_raises(features, table):
    with pytest.raises(ValueError, match="'colour' is a category"):
        pf.Regressor(pf.Columns("open", "colour") >> features).fit(*table)


def test_formula_inputs_are_not_imputed(table):
    frame, y = table
    model = pf.Regressor(pf.Columns("size") >> pf.Function(lambda x, a: a * x, a=1), readout=False)
    with pytest.raises(ValueError, match=r"9 missing values.*'size'"):
        model.fit(frame, y)
    model.fit(frame.dropna(), y[frame["size"].notna()])
    for call in (model.predict, model.features_):
        with pytest.raises(ValueError, match=r"NaN.*row 0, column 'size'"):
            call(frame)


def test_warm_start_keeps_the_codes(table):
    frame, y = table
    model = pf.Regressor(pf.Columns("colour") >> pf.Embedding(1)).fit(frame, y)
    subset = frame[frame["colour"] != "blue"]
    with warnings.catch_warnings(action="ignore"):
        rebuilt = (model.features_ >> pf.Identity()).build(subset)
    assert_close(rebuilt(frame), model.features_(frame))


def test_high_cardinality_category_effects_are_recovered(rng):
    codes = rng.integers(0, 3000, 30_000)
    effects = rng.normal(size=3000)
    frame = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    model = pf.Regressor(pf.OneHot()).fit(frame, effects[codes] + rng.normal(0, 0.1, len(codes)))
    assert np.std(model.predict(frame) - effects[codes]) < 0.04


@pytest.mark.parametrize("names", [["a", 2020], [0, 1], [1, 0]], ids=str)
def test_non_string_column_names_are_matched(names, rng):
    frame = pd.DataFrame(rng.random((10, 2)), columns=names)
    assert_close(build_linear_model().fit(frame, frame[names[0]]).predict(frame[names[::-1]]), frame[names[0]], 1e-9)


def test_numbers_are_rejected_for_date_column(table):
    frame, y = table
    with pytest.raises(ValueError, match=r"'day'.*held dates"):
        build_linear_model().fit(frame[["day"]], y).predict(pd.DataFrame({"day": [20200105]}))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("values", [["b", None, " a", "b", np.nan], [2, None, 1.0, 1], [True, None, False]], ids=str)
def test_factorization_does_not_depend_on_column_length(values, dtype):
    short_texts, long_texts = (
        read_text_cells(nw.from_native(pd.Series(values * n, dtype=dtype), series_only=True)) for n in (1, 500)
    )
    assert long_texts.is_declared == short_texts.is_declared
    np.testing.assert_array_equal(
        np.take(long_texts.labels, long_texts.codes), np.tile(np.take(short_texts.labels, short_texts.codes), 500)
    )


def test_part_numbers_are_labels():
    X = pd.DataFrame({"sku": [f"{1001 + index % 15}-{1 + index % 3:02}" for index in range(60)]})
    assert "15 categories" in pf.Regressor(pf.Identity()).fit(X, np.arange(60.0) % 15 + np.sin(np.arange(60))).summary()
