"""Ordinary data that resembles totals, codes, dates or missing values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import phifit as pf

FIT = "fit a.csv --target y --model additive -o m.phifit"


def test_a_binary_target_has_no_subtotals(phifit):
    frame = pd.DataFrame({"severity": ["Minor", "Minor", "Minor", "Total Loss"] * 10, "y": [0, 1, 0, 1] * 10})
    frame.to_csv("a.csv", index=False)
    assert "all 40 rows" in phifit(FIT).err


@pytest.mark.parametrize(
    ("labels", "expected_kind"),
    [
        (["3.9.12", "3.10.11", "3.11.10", "3.8.10"], "category"),
        ([f"3.9.{patch}" for patch in range(8, 22)], "category"),
        ([f"1.{month}.24" for month in range(1, 13)], "date"),
        (["03.09.12", "03.10.11", "03.11.10", "03.08.10"], "date"),
        ([f"{bearing:03}" for bearing in range(10, 361, 10)], "number"),
        ([f"{hour:02}30" for hour in range(24)], "number"),
        ([f"{code:03}" for code in range(10, 900, 40)], "category"),
        (["001", "002", "003"], "category"),
    ],
)
def test_versions_and_zero_padded_numbers_have_the_expected_kind(phifit, labels, expected_kind):
    pd.DataFrame({"x": labels * 4, "y": np.arange(4 * len(labels)) + 0.5}).to_csv("a.csv", index=False)
    phifit(f"{FIT} --dayfirst")
    assert pf.load("m.phifit").model_.schema.columns[0].kind == expected_kind


@pytest.mark.parametrize(
    ("labels", "expected_classes"), [(["NA", "EU", "AS"], ["AS", "EU", "NA"]), (["NA", "AA", "AB"], ["AA", "AB"])]
)
def test_na_is_a_class_only_among_regions(phifit, labels, expected_classes):
    pd.DataFrame({"x": np.arange(60.0), "y": np.repeat(labels, 20)}).to_csv("a.csv", index=False)
    phifit(FIT)
    assert pf.load("m.phifit").classes_.tolist() == expected_classes


def test_logger_metadata_as_wide_as_the_table_is_no_header(phifit):
    preamble = "TOA5,Station,CR1000,123\nTIMESTAMP,RECORD,x,y\nTS,RN,degC,mm\n,,Avg,Tot\n"
    Path("a.csv").write_text(preamble + "".join(f"2024-01-{day:02},{day},{day % 7},{day}.5\n" for day in range(1, 31)))
    assert "all 30 rows" in phifit(FIT).err
    assert pf.load("m.phifit").feature_names_in_.tolist() == ["TIMESTAMP", "RECORD", "x"]


@pytest.mark.parametrize("labels", [["1.1", "1.2", "1.9", "1.10"], ["Na", "K", "", "Ca"]], ids=["versions", "sodium"])
def test_labels_that_resemble_numbers_or_missing_values_keep_their_effects(phifit, labels, rng):
    expected = np.tile([0.5, 9.5, 2.5, 5.5], 20)
    frame = pd.DataFrame({"x": labels * 20, "z": rng.random(80), "y": expected + rng.normal(0, 0.01, 80)})
    frame.to_csv("a.csv", index=False)
    phifit(FIT)
    np.testing.assert_allclose(phifit("predict m.phifit a.csv").table.iloc[:, 0], expected, atol=0.05)


def test_na_marker_beside_sodium_is_a_missing_class(phifit):
    pd.DataFrame({"x": np.arange(60.0), "y": np.repeat(["Na", "K", "NA"], 20)}).to_csv("a.csv", index=False)
    phifit(FIT)
    assert pf.load("m.phifit").classes_.tolist() == ["K", "Na"]


@pytest.mark.parametrize(
    ("unit", "expected_reason"), [("D", "The 400 rows have 40 distinct times"), ("s", "The times are irregular")]
)
def test_forecast_of_a_transaction_log_states_that_it_is_not_a_total(phifit, rng, unit, expected_reason):
    times = np.datetime64("2024-01-01") + np.sort(rng.integers(0, 40 * 86_400, 400)).astype("timedelta64[s]")
    frame = pd.DataFrame({"date": times.astype(f"datetime64[{unit}]"), "amount": rng.normal(40, 5, 400)})
    frame.to_csv("a.csv", index=False)
    result = phifit("forecast a.csv --horizon 1")
    assert f"{expected_reason}. The forecast is the 'amount' of a single row, not a total." in result.err
    assert result.table["prediction"][0] == pytest.approx(40, abs=3)


@pytest.mark.parametrize("frequency", ["h", "B", "ME", "SMS"])
def test_forecast_of_a_regular_series_has_no_aggregation_hint(phifit, rng, frequency):
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=60, freq=frequency), "y": rng.normal(size=60)})
    frame.to_csv("a.csv", index=False)
    result = phifit("forecast a.csv --horizon 1")
    assert result.status == 0 and "not a total" not in result.err
