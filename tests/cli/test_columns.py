"""Column formats that fit stores and predict applies, and the formats of time columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import phifit as pf

FIT = "fit a.csv --target y --model additive -o m.phifit"
PREDICT = "predict m.phifit b.csv"


def write_xy_table(cells, values, delimiter=","):
    pd.DataFrame({"x": cells, "y": values}).to_csv("a.csv", sep=delimiter, index=False)


def test_training_decimal_separator_applies_in_command_and_python(phifit):
    values = np.arange(500, 3000, 50)
    Path("a.csv").write_text("x;y\n" + "".join(f"{v:,}".replace(",", ".") + f";{v // 10},0\n" for v in values))
    Path("b.csv").write_text("x\n1.500\n800\n")
    phifit(FIT)
    assert_allclose(phifit(PREDICT).table["prediction"], [150, 80], 1e-3)
    assert_allclose(pf.load("m.phifit").predict(pd.DataFrame({"x": ["1.500"]})), 150, 1e-3)
    Path("b.csv").write_text("x,z\n1.500,0.25\n")
    assert "--decimal" in phifit(PREDICT).error_line
    assert_allclose(phifit(f"{PREDICT} --decimal .").table["prediction"], 0.15, atol=0.1)


def test_training_date_order_applies_to_single_row(phifit):
    write_xy_table(pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y"), np.arange(60) + 0.5)
    Path("b.csv").write_text("x\n01/02/2024\n")
    phifit(FIT)
    assert_allclose(phifit(PREDICT).table["prediction"], 31.5, 1e-3)
    assert_allclose(phifit(f"{PREDICT} --monthfirst").table["prediction"], 1.5, 1e-2)


def test_percentages_are_not_mistaken_for_fractions(phifit):
    write_xy_table([f"{i}%" for i in range(50)], np.arange(50) + 0.5)
    phifit(FIT)
    Path("b.csv").write_text("x\n0.5%\n")
    assert_allclose(phifit(PREDICT).table["prediction"], 1, 1e-2)
    Path("b.csv").write_text("x\n0.25\n")
    assert "may be fractions" in phifit(PREDICT).error_line


def test_missing_code_outside_training_range_is_rejected(phifit):
    write_xy_table(np.arange(30) + 0.5, np.arange(30) + 0.5)
    Path("b.csv").write_text("x\n-999\n20\n")
    phifit(FIT)
    assert "--na -999" in phifit(PREDICT).error_line
    assert_allclose(phifit(f"{PREDICT} --na -999").table["prediction"], [15.5, 20], 1e-2)


def test_missing_codes_of_training_apply_in_python(phifit):
    write_xy_table([*range(30), -999, -999], [*np.arange(30) + 0.5, 100, 100])
    phifit(f"{FIT} --na -999")
    model = pf.load("m.phifit")
    assert_allclose(model.predict(np.array([[-999.0]])), model.predict(np.array([[np.nan]])))


@pytest.mark.parametrize(("name", "codes"), [("x", ["01234", "55555", "99999"]), ("zip", ["11234", "55555", "99999"])])
def test_postcodes_are_labels(phifit, name, codes):
    pd.DataFrame({name: codes * 10, "y": np.tile([1.5, 9, 2], 10)}).to_csv("a.csv", index=False)
    phifit(FIT)
    assert pf.load("m.phifit").model_.schema.columns[0].levels == tuple(codes)


def test_excluded_column_warning_names_the_category_option(phifit):
    labels = [f"single{i}" for i in range(40)] + ["pair"] * 2
    pd.DataFrame({"name": labels, "x": np.arange(42) / 2, "y": np.arange(42) + 0.5}).to_csv("a.csv", index=False)
    (warning,) = [line for line in phifit(FIT).err.splitlines() if "Left out 'name'" in line]
    assert "--category" in warning and "OneHot" not in warning
    assert "Left out" not in phifit(f"{FIT} --category name").err
    assert "pair" in pf.load("m.phifit").model_.schema.columns[0].levels
    error = phifit(f"{FIT} --drop x").error_line
    assert "--category" in error and "OneHot" not in error


def test_zero_padded_hours_are_numbers(phifit):
    write_xy_table([f"{hour:02}" for hour in range(24)] * 2, np.arange(48) % 24 + 0.5)
    phifit(FIT)
    assert pf.load("m.phifit").model_.schema.columns[0].kind == "number"


@pytest.mark.parametrize(("position", "aggregate"), [(0, np.sum), (40, np.sum), (40, np.mean)])
def test_unlabelled_total_row_is_skipped(phifit, rng, position, aggregate):
    x, y = rng.uniform(1, 10, (2, 40)).round(2)
    write_xy_table(np.insert(x, position, x.sum()), np.insert(y, position, aggregate(y)))
    result = phifit(FIT)
    assert f"Row {position + 1} of the data holds the totals" in result.err
    assert "all 40 rows" in result.err


@pytest.mark.parametrize("is_above", [False, True])
def test_labelled_subtotals_are_skipped(phifit, rng, is_above):
    blocks = []
    for region in ("North", "South", "West"):
        x = rng.uniform(1, 10, 15).round(2)
        rows = pd.DataFrame({"region": region, "x": x, "y": 2 * x})
        total = pd.DataFrame({"region": [f"{region} Total"], "y": [2 * x.sum()]})
        blocks += [total, rows] if is_above else [rows, total]
    pd.concat(blocks).to_csv("a.csv", index=False)
    assert "all 45 rows" in phifit(FIT).err
    Path("b.csv").write_text("region,x\nSouth,4\n")
    assert_allclose(phifit(PREDICT).table["prediction"], 8, 1e-2)


def test_label_containing_total_is_not_a_subtotal(phifit, rng):
    write_xy_table(["Total Energies", "Shell"] * 20, rng.integers(0, 20, 40))
    assert "all 40 rows" in phifit(FIT).err


def test_class_codes_and_kept_columns_keep_their_spelling(phifit):
    write_xy_table(np.arange(40) + 0.5, ["01"] * 20 + ["02"] * 20)
    phifit(FIT)
    Path("b.csv").write_text("x,note\n1.5,TRUE\n38.5,-99\n")
    assert phifit(f"{PREDICT} --keep note --na -99").out.split() == ["note,prediction", "TRUE,01", "-99,02"]


def test_doubling_series_has_no_total_row(phifit):
    write_xy_table(np.arange(20), 2.0 ** np.arange(20))
    assert "all 20 rows" in phifit(FIT).err


def test_parquet_durations_do_not_depend_on_their_unit(phifit):
    frame = pd.DataFrame({"x": pd.to_timedelta(np.arange(30), "h"), "y": np.arange(30) + 0.5})
    frame.astype({"x": "m8[ns]"}).to_parquet("a.parquet")
    frame.astype({"x": "m8[us]"}).to_parquet("b.parquet")
    phifit(FIT.replace("csv", "parquet"))
    assert_allclose(phifit("predict m.phifit b.parquet").table["prediction"], frame["y"], 1e-2)
    Path("b.csv").write_text("x\n10\n")
    assert "'10' in row 1 of the data, which is not a duration" in phifit(PREDICT).error_line


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"year": [2022] * 12, "week": range(41, 53)}, "2023-01-02"),
        ({"year": [2021, *[""] * 5, 2022, *[""] * 5], "month": [*range(7, 13), *range(1, 7)]}, "2022-07"),
        ({"t": [f"2022.{month:02}" for month in range(1, 13)]}, "2023-01-01"),
        ({"year": [2022] * 12, "month": [f"{month:02}" for month in range(1, 13)]}, "2023-01-01"),
        ({"t": [f"{year}-{year - 1999:02}" for year in range(2000, 2012)]}, "2012"),
        ({"date": range(44562, 44574)}, "2022-01-13"),
        ({"t": pd.date_range("2024-01-01", periods=12, freq="h", tz="Asia/Tokyo")}, "2024-01-01T12:00:00+09:00"),
    ],
)
def test_forecast_continues_the_calendar(phifit, rng, columns, expected):
    pd.DataFrame(columns | {"y": rng.normal(size=12)}).to_csv("a.csv", index=False)
    result = phifit(f"forecast a.csv --horizon 1 --target y --time {','.join(columns)}")
    assert str(result.table["time"][0]).startswith(expected)


@pytest.mark.parametrize(("delimiter", "template"), [("\t", "{} €"), (",", "{}"), (",", "${}")])
def test_thousands_point_beside_three_digit_integers_is_ambiguous(phifit, delimiter, template):
    values = np.arange(500, 3000, 50)
    cells = [template.format(f"{value:,}".replace(",", ".")) for value in values]
    write_xy_table(cells, values // 10, delimiter)
    assert "--decimal" in phifit(FIT).error_line
    with pytest.raises(ValueError, match="may mark decimals or thousands"):
        pf.Regressor("additive").fit(pd.DataFrame({"x": cells}), values)
    phifit(f"{FIT} --decimal ,")
    assert_allclose(phifit("predict m.phifit a.csv").table["prediction"], values / 10, 1e-3)


def test_three_decimals_beside_one_integer_code_are_decimals():
    frame = pd.DataFrame({"x": ["1.125", "2.250", "3.500", "999"]})
    model = pf.Regressor(pf.Identity(), l2=0).fit(frame, [1.125, 2.25, 3.5, 999])
    assert_allclose(model.coef_, 1)


def test_separator_that_only_fits_training_range_as_decimal_is_ambiguous(phifit):
    values = np.linspace(0, 9, 37)
    write_xy_table(values, 2 * values)
    phifit(FIT)
    Path("b.csv").write_text("x;z\n2,125;1\n")
    assert "--decimal" in phifit(PREDICT).error_line
    assert_allclose(phifit(f"{PREDICT} --decimal ,").table["prediction"], 4.25, 1e-3)
    write_xy_table(100.5 * values, 201 * values)
    phifit(FIT)
    assert_allclose(phifit(PREDICT).table["prediction"], 4250, 1e-3)


def test_unseen_wide_code_does_not_match_adjacent_level(phifit):
    write_xy_table([10**18 + 1, 2 * 10**18 + 1] * 10, np.tile([0, 100], 10) + np.linspace(0, 0.1, 20))
    Path("b.csv").write_text(f"x\n{2 * 10**18 + 1}\n{2 * 10**18 + 2}\n")
    phifit(f"{FIT} --category x")
    assert_allclose(phifit(PREDICT).table["prediction"], [100, 50], atol=1)


def test_comment_below_header_is_reported(phifit):
    Path("a.csv").write_text("x,y\n#0,0\n" + "".join(f"{value},{2.5 * value}\n" for value in range(1, 30)))
    assert "Skipped 1 line above the data" in phifit(FIT).err
