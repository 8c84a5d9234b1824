import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import phifit as pf
from tests.support import assert_close

X = np.array([[0.0, 1], [1, 0], [2, 5], [3, 1], [4, 4]])
y = X @ [2, -1] + 3
FRAME = pd.DataFrame(X, columns=["a", "b"])


def build_regressor():
    return pf.Regressor(pf.Identity(), l2=0)


def replace_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


CONTAINERS = {
    "list": X.tolist(),
    "uint8": X.astype(np.uint8),
    "float16": X.astype(np.float16),
    "big-endian": X.astype(">f8"),
    "objects": X.astype(object),
    "masked": np.ma.array(X),
    "pandas": FRAME,
    "pandas unnamed": pd.DataFrame(X),
    "pandas nullable": FRAME.astype({"a": "Int64", "b": "Float32"}),
    "polars": pl.DataFrame({"a": X[:, 0].astype(int), "b": X[:, 1]}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_fit_accepts_each_container_and_dtype(container, executor):
    fitted = build_regressor().fit(CONTAINERS[container], y)
    assert_close(fitted.coef_, [2, -1])
    assert_close(fitted.predict(CONTAINERS[container]), y)


@pytest.mark.parametrize("series", [pd.Series, pl.Series])
def test_series_is_one_column(series):
    assert_close(build_regressor().fit(series(X[:, 0]), series(2 * X[:, 0]), series(X[:, 1] + 1)).coef_, [2])


@pytest.mark.parametrize("frame", [FRAME, CONTAINERS["polars"]], ids=["pandas", "polars"])
def test_columns_are_matched_by_name(frame):
    fitted = build_regressor().fit(frame, y)
    assert fitted.feature_names_in_.tolist() == ["a", "b"]
    assert_close(fitted.predict(frame[["b", "a"]]), y)
    assert_close(fitted.predict(FRAME.assign(note="text")[["note", "b", "a"]]), y)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        fitted.predict(frame[["a"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((replace_value(X, (3, 1), np.nan).reshape(5, 1, 2), y), "X contains NaN.*row 3, column 1"),
        ((pd.DataFrame(replace_value(X, (2, 1), -np.inf), columns=["a", "b"]), y), "infinity at row 2, column 'b'"),
        ((X, np.ma.array(y, mask=np.arange(5) == 2)), "y contains NaN.*row 2"),
        ((X, replace_value(y, 4, np.nan)), "y contains NaN.*row 4"),
        ((X, replace_value(y, [1, 2], np.inf)), "y contains infinity at row 1 and 1 more"),
        ((X[:0], y[:0]), "X is empty"),
        ((X, y[:4]), "5 rows and 4"),
        ((X, None), "y is None"),
        ((X, np.full((5, 2, 2), np.inf)), "y contains infinity at row 0"),
        ((X, y, [1, 1, -1, 1, 1]), "negative at row 2"),
        ((X, y, np.zeros(5)), "zero in every row"),
        ((X, y, [1, 1]), "sample_weight.*5 rows and 2"),
        ((X, y, replace_value(y, 0, np.nan)), "sample_weight contains NaN.*row 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_value_error_names_cause_and_index(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_regressor().fit(*arguments)


@pytest.mark.parametrize(
    ("invalid_input", "message"),
    [(FRAME.assign(b=[[1]] * 5), "Column 'b'"), (sparse.csr_array(X), "[Ss]parse")],
    ids=["lists", "sparse"],
)
def test_unsupported_container_raises_type_error(invalid_input, message):
    with pytest.raises(TypeError, match=message):
        build_regressor().fit(invalid_input, y)


def test_predict_validates_input():
    fitted = build_regressor().fit(X, y)
    with pytest.raises(ValueError, match=r"infinity.*row 0, column 1"):
        fitted.predict(np.array([[1, np.inf]]))
    with pytest.raises(ValueError, match=r"expecting 2 features.*single row"):
        fitted.predict(X[0])


@pytest.mark.parametrize("label_dtype", ["U1", "S1", object])
def test_structured_array_is_read_by_field_names(label_dtype):
    records = np.array([(i, "ab"[i % 2]) for i in range(8)], [("x", ">f8"), ("group", label_dtype)])
    expected = 2 * np.arange(8) + np.tile([0, 5], 4)
    fitted = build_regressor().fit(records, expected)
    assert fitted.feature_names_in_.tolist() == ["x", "group"]
    assert_close(fitted.predict(records[["group", "x"]]), expected)
    assert_close(fitted.predict(records[3]), [11])
    assert_close(fitted.predict({"x": 1, "group": "a"}), [2])


def test_structured_array_with_vector_field_is_rejected():
    with pytest.raises(ValueError, match=r"Field 'position'.*\(5, 2\)"):
        build_regressor().fit(np.zeros(5, [("position", float, 2)]), y)


def test_series_rows_are_matched_by_name():
    model = build_regressor().fit(FRAME, y)
    reordered = FRAME.assign(note="text")[["b", "note", "a"]]
    assert_close(model.predict([reordered.iloc[2], reordered.iloc[3]]), y[2:4])
    assert_close(model.predict(reordered.iloc[2]), y[2:3])
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.predict([reordered.iloc[2][["note", "a"]]])


def test_series_with_column_name_is_column_whatever_its_index():
    model = build_regressor().fit(FRAME[["a"]], 2 * FRAME["a"])
    assert_close(model.predict(pd.Series([1.0, 3.0], index=["a", "b"], name="a")), [2, 6])
