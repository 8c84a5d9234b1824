"""`phifit forecast` with --by and --regressors."""

import numpy as np
import pandas as pd
import pytest

import phifit as pf


@pytest.fixture
def stores(tmp_path, rng):
    """Write 40 days of four series, of which the last three have no units. Return the table with their true means."""
    keys = pd.DataFrame({"store": ["007", "007", "NA", "=1+1"], "item": ["tea", "rice", "tea", "<b>"]})
    table = keys.merge(pd.DataFrame({"date": pd.date_range("2024-03-01", periods=40)}), how="cross")
    table["price"] = rng.uniform(1, 2, 160).round(2)
    table["mean"] = np.repeat([100, 200, 400, 800], 40) / table["price"]
    table["units"] = (table["mean"] * rng.normal(1, 0.02, 160)).round(1).where(table["date"] < "2024-04-07")
    table.drop(columns="mean").to_csv(tmp_path / "stores.csv", index=False)
    return table


def test_trailing_rows_are_forecast_with_their_regressors(phifit, stores, tmp_path):
    result = phifit("forecast stores.csv --by store item --regressors price --report stores.html")
    np.testing.assert_allclose(result.table["prediction"], stores["mean"][stores["units"].isna()], rtol=0.04)
    assert result.out.splitlines()[1].startswith("007,tea,2024-04-07,")
    assert result.table["store"].iloc[-1] == "'=1+1"
    page = (tmp_path / "stores.html").read_text()
    assert "<td>&lt;b&gt;</td>" in page
    assert page.index("<td>=1+1</td>") < page.index("<td>007</td>")  # the largest series has the largest error


def test_one_series_takes_regressors(phifit, stores, tmp_path):
    stores[:40].to_csv(tmp_path / "tea.csv", columns=["date", "price", "units"], index=False)
    result = phifit("forecast tea.csv --regressors price")
    np.testing.assert_allclose(result.table["prediction"], stores["mean"][37:40], rtol=0.04)


def test_horizon_continues_each_series(phifit, stores):
    table = phifit("forecast --by store,item stores.csv --target units --horizon 2 --mean").table
    assert table["time"].tolist() == ["2024-04-07", "2024-04-08"] * 4


def test_a_saved_panel_predicts_from_a_file(phifit, stores, tmp_path):
    model = pf.Forecaster().fit(stores["date"], stores["units"], stores[["price"]], by=stores[["store", "item"]])
    pf.save(model, tmp_path / "stores.phifit")
    future = stores[stores["units"].isna()]
    future.to_csv(tmp_path / "future.csv", index=False)
    np.testing.assert_allclose(
        phifit("predict stores.phifit future.csv").table["prediction"], future["mean"], rtol=0.04
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--by store --target units --horizon 2", "store='007' has several rows at the time 2024-03-01"),
        ("--by store item --regressors price --horizon 2", "Omit --horizon"),
        ("--by store item --target price", "Give --horizon"),
        ("--by store item --regressors price --target price", "both the target and a regressor"),
    ],
)
def test_errors_name_the_cause(phifit, stores, options, message):
    assert message in phifit(f"forecast stores.csv {options}").error_line


def test_series_without_future_rows_are_counted(phifit, stores, tmp_path):
    stores[:-3].drop(columns="mean").to_csv(tmp_path / "partial.csv", index=False)
    result = phifit("forecast partial.csv --by store item --regressors price")
    assert len(result.table) == 9
    assert "The output omits 1 series with no future rows." in result.err
    assert "count as unknown" not in result.err


@pytest.mark.parametrize(("options", "items"), [("--by item", ["tea", "rice"]), ("", ["tea"])])
def test_export_without_zero_rows_gets_a_message(phifit, tmp_path, rng, options, items):
    table = pd.DataFrame({"item": items}).merge(pd.DataFrame({"date": pd.date_range("2024", periods=90)}), how="cross")
    table["units"] = rng.poisson(0.6, len(table))
    table[table["units"] > 0].to_csv(tmp_path / "orders.csv", index=False)
    assert "of the steps have no 'units', and it is never 0" in phifit(f"forecast orders.csv --horizon 2 {options}").err
