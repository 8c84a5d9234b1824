"""Each column type in each export format, compared with `predict`, on the containers and encodings that users pass."""

import ctypes
import datetime
import json
import runpy
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import phifit as pf
from phifit.data.formats import NumberFormat
from phifit.data.inputs import attach_formats
from tests.exporting.runners import SUFFIXES, call_per_row, compile_library, open_onnx_session

pytestmark = pytest.mark.filterwarnings("ignore:.*(training did not|absent or rare|one row has a label)")

ROW_COUNT = 60
ZONE = "Australia/Melbourne"
RNG = np.random.default_rng(0)
NUMBERS = RNG.uniform(5, 90, ROW_COUNT).round(1)
LOCAL_TIMES = pd.Series(pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(0, 9000, ROW_COUNT), "h"))
ZONED_TIMES = LOCAL_TIMES.dt.tz_localize("UTC").dt.tz_convert(ZONE)
DURATIONS = pd.Series(pd.to_timedelta(RNG.integers(1, 1400, ROW_COUNT), "min"))
WIDE_CODES = [10**18 + index % 3 for index in range(ROW_COUNT)]


def cycle_labels(*labels):
    return pd.Series([labels[index % len(labels)] for index in range(ROW_COUNT)])


TRAINING_COLUMNS = {
    "number": pd.Series(NUMBERS).mask(NUMBERS > 80),
    "missing code": pd.Series(NUMBERS).mask(NUMBERS > 80),
    "decimal comma": pd.Series([str(number).replace(".", ",") for number in NUMBERS]),
    "percent": pd.Series([f"{number}%" for number in NUMBERS]),
    "duration": DURATIONS,
    "time of day": (pd.Timestamp(0) + DURATIONS).dt.time,
    "date": LOCAL_TIMES,
    "day first": LOCAL_TIMES.dt.strftime("%d/%m/%Y"),
    "period": LOCAL_TIMES.dt.to_period("M"),
    "zone": ZONED_TIMES,
    "offsets": ZONED_TIMES.map(pd.Timestamp.isoformat),
    "label": cycle_labels("a", "b", None),
    "pooled": pd.concat([cycle_labels("a", "b")[:-6], pd.Series([f"user{i}@example.org" for i in range(6)])]),
    "one rare": pd.concat([cycle_labels("a", "b")[:-1], pd.Series(["user0@example.org"])]),
    "postcode": cycle_labels("01234", "02345", "30000"),
    "boolean text": cycle_labels("True", "False"),
    "wide code": pd.Series(WIDE_CODES).astype("category"),
}
PREDICTION_INPUTS = {
    "number": [[12.5, None], [Decimal("12.5"), pd.NA], [" 12 ", "", "1e1", "NaN"], [True, False], np.float32([7.25])],
    "missing code": [[-999, 20], [-999.0, None], ["-999", "20"]],
    "decimal comma": [[12.5], ["12"]],
    "percent": [[25, 50.0], ["25"]],
    "duration": [
        DURATIONS[:3].astype("m8[s]"),
        DURATIONS[:3].astype("m8[ns]"),
        [datetime.timedelta(hours=3), None],
        [np.timedelta64(5400, "s")],
    ],
    "time of day": [[datetime.time(13, 30), None], DURATIONS[:3]],
    "date": [
        LOCAL_TIMES[:3].astype("M8[ns]"),
        LOCAL_TIMES[:3].dt.date,
        [None, pd.NaT, datetime.datetime(1969, 12, 31, 18)],
        ["2023-03-04", "2023-03-04 05:06", ""],
        ["2023-03-04T05:06:07Z"],
    ],
    "day first": [LOCAL_TIMES[:3]],
    "period": [TRAINING_COLUMNS["period"][:3], LOCAL_TIMES[:3]],
    "zone": [ZONED_TIMES[:9], ZONED_TIMES[:9].dt.tz_convert("Asia/Tokyo"), LOCAL_TIMES[:3], ["2023-07-04T05:06:07Z"]],
    "offsets": [ZONED_TIMES[:9], TRAINING_COLUMNS["offsets"][:9], LOCAL_TIMES[:3]],
    "label": [[" a", "b ", "c", None, ""], pd.Categorical(["b", None]), [b"a"]],
    "pooled": [["a", "user1@example.org", "new", None, "(other)"]],
    "one rare": [["a", "user0@example.org", None]],
    "postcode": [["01234", "1234"], [1234, 30000], [2345.0, np.nan]],
    "boolean text": [[True, False], ["true", "0"], [1, 0]],
    "wide code": [WIDE_CODES[:3], pd.array([*WIDE_CODES[:3], None], "Int64"), list(map(str, WIDE_CODES[:3]))],
}
CONTAINERS = [
    lambda values: pd.DataFrame({"x": values}),
    lambda values: {"x": list(values)},
    lambda values: pl.DataFrame({"x": pl.from_arrow(pa.array(values, from_pandas=True))}),
    lambda values: pa.table({"x": pa.array(values, from_pandas=True)}),
]


@cache
def fit_model(name):
    """Return a model whose prediction differs for every encoded value."""
    X = pd.DataFrame({"x": TRAINING_COLUMNS[name].reset_index(drop=True)})
    if name == "missing code":
        attach_formats(X, {"x": NumberFormat(missing_codes=("-999", "-9.5"))})  # as the command does for --na
    return pf.Regressor(pf.Identity(), l2=1e-3).fit(X, np.random.default_rng(1).normal(size=ROW_COUNT))


def load_python_export(name, directory):
    pf.export(fit_model(name), directory / "model.py")
    return runpy.run_path(str(directory / "model.py"))["predict"]


def is_arrow_compatible(values):
    is_period = isinstance(getattr(values, "dtype", None), pd.PeriodDtype)
    return not is_period and not any(item is pd.NaT for item in values)


@pytest.mark.parametrize("name", TRAINING_COLUMNS)
def test_python_export_equals_predict(name, tmp_path):
    predict = load_python_export(name, tmp_path)
    for values in PREDICTION_INPUTS[name]:
        for container in CONTAINERS if is_arrow_compatible(values) else CONTAINERS[:2]:
            X = container(values)
            np.testing.assert_allclose(predict(X), fit_model(name).predict(X), 0, 1e-9, err_msg=repr(X))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("number", ["1_0"], "'1_0' is not a number"),
        ("number", DURATIONS[:1], "Timedelta.* is not a number"),
        ("decimal comma", ["1.500"], "'1.500' is not a number"),
        ("percent", [0.25, 0.5], "may be fractions"),
        ("duration", [10], "10 is not a duration"),
        ("duration", np.array([10.0]), "10.0 is not a duration"),
        ("date", [19_000], "19000 is not a date"),
        ("date", ["20230304"], "'20230304' is not a date"),
        ("date", ZONED_TIMES[:1], "offset that did not occur in training"),
        ("day first", ["01/02/2023"], "'01/02/2023' is not a date"),
        ("offsets", ["2023-03-04T05:06:07Z"], "offset that did not occur in training"),
        ("label", "ab", "one value for each row"),
    ],
)
def test_python_export_error_names_column_and_value(name, values, message, tmp_path):
    with pytest.raises(ValueError, match=f"Column 'x' of X cannot be read: .*{message}"):
        load_python_export(name, tmp_path)({"x": values})


def test_python_export_reads_masked_values_as_missing(tmp_path):
    X = np.ma.masked_equal([[12.0], [-1.0]], -1)
    np.testing.assert_allclose(load_python_export("number", tmp_path)(X), fit_model("number").predict([[12], [None]]))


def convert_to_epoch_days(local_times):
    return (local_times - pd.Timestamp(0)) / pd.Timedelta(days=1)


# The input of `predict`, and the input of C and ONNX if it differs.
NATIVE_VALUES = {
    "number": ([12.5, np.nan], None),
    "missing code": ([-999, 20, -9.5, np.nan], None),
    "percent": ([25.0], None),
    "duration": (DURATIONS[:3], DURATIONS[:3] / pd.Timedelta(days=1)),
    "period": (TRAINING_COLUMNS["period"][:3], convert_to_epoch_days(TRAINING_COLUMNS["period"][:3].dt.start_time)),
    "zone": (ZONED_TIMES[:9], convert_to_epoch_days(ZONED_TIMES[:9].dt.tz_localize(None))),
    "label": ([" a", "c", ""], None),
    "pooled": (["a", "user1@example.org", "new", ""], None),
    "one rare": (["a", "user0@example.org", ""], None),
    "postcode": (["01234", "1234", "99"], None),
    "boolean text": (["true", "0"], None),
    "wide code": (list(map(str, WIDE_CODES[:3])), None),
}


@pytest.mark.parametrize("name", NATIVE_VALUES)
def test_c_and_onnx_equal_predict(name, tmp_path):
    values, native = NATIVE_VALUES[name]
    native = list(values if native is None else native)
    expected = fit_model(name).predict(pd.DataFrame({"x": values}))
    for suffix in (".c", ".onnx"):
        pf.export(fit_model(name), tmp_path / f"model{suffix}")
    library = compile_library(tmp_path / "model.c")
    if isinstance(native[0], str):
        library.model_code.restype = ctypes.c_double
        rows = np.array([[library.model_code(0, label.encode())] for label in native])
        inputs = {"x": np.array(native, object)}
    else:
        rows = np.array(native, float)[:, None]
        inputs = {"X": rows}
    np.testing.assert_allclose(call_per_row(library.model_predict, [rows], [()])[0], expected, 0, 1e-9)
    np.testing.assert_allclose(open_onnx_session(tmp_path / "model.onnx").run(None, inputs)[0], expected, 0, 1e-9)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["pooled", "one rare"])
def test_singleton_label_is_not_exported(name, suffix, tmp_path):
    pf.export(fit_model(name), path := tmp_path / f"model{suffix}")
    assert b"example.org" not in path.read_bytes()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zone", {"kind": "date", "zone": ZONE}),
        ("duration", {"kind": "duration"}),
        ("percent", {"kind": "number", "unit": "%"}),
    ],
)
def test_onnx_metadata_describes_the_column(name, expected, tmp_path):
    pf.export(fit_model(name), path := tmp_path / "model.onnx")
    assert json.loads(open_onnx_session(path).get_modelmeta().custom_metadata_map["columns"]) == [
        {"name": "x", **expected}
    ]


def convert_to_native(name, values):
    """Return the column as the input of C and ONNX: labels as strings, and other values as floats."""
    if name in ("label", "pooled", "postcode"):
        return values.fillna("").to_numpy(object)
    if name == "zone":
        return convert_to_epoch_days(values.dt.tz_localize(None)).to_numpy()
    return (values / pd.Timedelta(days=1) if name == "duration" else values).to_numpy(float)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("features", ["additive", pf.Trees(8, depth=3), pf.MLP([3])], ids=["additive", "trees", "MLP"])
def test_exports_match_predict_on_missing_unseen_and_extreme_values(features, tmp_path, rng):
    names = ["number", "label", "duration", "pooled", "zone", "postcode"]
    X = pd.DataFrame({name: TRAINING_COLUMNS[name].reset_index(drop=True) for name in names})
    y = NUMBERS / 30 + (X["pooled"] == "a") + X["zone"].dt.hour / 12 + X["duration"].dt.seconds / 4e4
    model = pf.Regressor(features, max_iter=5, l2=0.1).fit(X, y)

    X_new = pd.DataFrame({name: X[name].iloc[rng.integers(ROW_COUNT, size=200)].array for name in names})
    X_new["number"] *= rng.choice([1, 1, -1, 1e3], 200)
    X_new["zone"] += pd.to_timedelta(rng.choice([0, 0, -9000, 400], 200), "D")
    for name in ("label", "pooled", "postcode"):
        X_new[name] = (" " + X_new[name] + "\t").mask(rng.random(200) < 0.2, "unseen")
    X_new = X_new.mask(rng.random(X_new.shape) < 0.15)
    native = {name: convert_to_native(name, X_new[name]) for name in names}

    for suffix in SUFFIXES:
        pf.export(model, tmp_path / f"model{suffix}")
    library = compile_library(tmp_path / "model.c")
    library.model_code.restype = ctypes.c_double
    columns = [
        [library.model_code(index, label.encode()) for label in values] if values.dtype == object else values
        for index, values in enumerate(native.values())
    ]
    predictions = {
        "Python": runpy.run_path(str(tmp_path / "model.py"))["predict"](X_new),
        "C": call_per_row(library.model_predict, [np.column_stack(columns)], [()])[0],
        "ONNX": open_onnx_session(tmp_path / "model.onnx").run(None, {"label_": native.pop("label"), **native})[0],
    }
    for language, actual in predictions.items():
        np.testing.assert_allclose(actual, model.predict(X_new), 1e-6, 1e-6, err_msg=language)
