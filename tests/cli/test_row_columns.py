"""The options --loss, --weight, --exposure, --group and --explain, and the opening of the report."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import phifit as pf

FIT = "fit rows.csv --model additive -o m.phifit"


@pytest.fixture
def policies(tmp_path, rng):
    frame = pd.DataFrame({"age": rng.uniform(20, 70, 400).round(1), "car": rng.choice(["small", "large"], 400)})
    frame["years"] = rng.uniform(0.2, 4, 400).round(2)
    frame["owner"] = rng.integers(0, 40, 400)
    frame["claims"] = rng.poisson(frame["years"] * np.exp(1 - frame["age"] / 30 + (frame["car"] == "large")))
    frame.to_csv(tmp_path / "rows.csv", index=False)
    return frame


def read_report():
    """Return the text of r.html, with a bar between cells."""
    return unescape(re.sub(r"(<[^>]*>)+", "|", Path("r.html").read_text("utf-8")))


def test_exposure_is_fitted_and_predicted(phifit, policies):
    result = phifit(f"{FIT} --target claims --loss poisson --exposure YEARS --drop owner --report r.html")
    assert "deviance" in result.out
    X = policies[["age", "car"]]
    expected = pf.Regressor("additive", loss="poisson").fit(X, policies["claims"], exposure=policies["years"])
    predictions = phifit("predict m.phifit rows.csv").table["prediction"]
    np.testing.assert_allclose(predictions, expected.predict(X, exposure=policies["years"]), rtol=1e-6)
    assert re.search(r"From 'small' to 'large', the prediction rises by a factor of 2\.[4-9]", read_report())
    assert re.search(r"\|age\|\d+%\|From [23][\d.]+ or less to [56][\d.]+ or more, the prediction falls", read_report())

    X.to_csv("new.csv", index=False)
    result = phifit("predict m.phifit new.csv")
    assert "for an exposure of one" in result.err
    np.testing.assert_allclose(result.table["prediction"], expected.predict(X), rtol=1e-6)


def test_weights_apply_to_the_fit_and_the_scores(phifit, rng):
    frame = pd.DataFrame({"x": rng.uniform(size=200), "w": np.tile([1, 1, 0, 1e-8], 50)})
    frame["y"] = 3 * frame["x"] + rng.normal(0, 0.1, 200) + 50 * (frame["w"] < 1)
    frame.to_csv("rows.csv", index=False)
    result = phifit(f"{FIT} --target y --weight w")
    assert float(re.search(r"model +(\S+)", result.out)[1]) < 0.15
    np.testing.assert_allclose(phifit("predict m.phifit rows.csv").table["prediction"], 3 * frame["x"], atol=0.1)


def test_groups_are_held_out_whole(phifit, rng):
    owners = np.arange(300) // 10
    x = rng.normal(size=30)[owners] + rng.normal(0, 1e-3, 300)
    pd.DataFrame({"x": x, "owner": owners, "y": rng.normal(size=30)[owners]}).to_csv("rows.csv", index=False)
    result = phifit(f"{FIT} --target y --group owner")
    assert "On 60 held-out rows" in result.out and "6 of 30 groups" in result.out
    assert pf.load("m.phifit").feature_names_in_.tolist() == ["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loss lasso", "--loss must be one of"),
        ("--exposure years", "--exposure needs a --loss"),
        ("--loss poisson --task classification", "--loss poisson is for regression"),
        ("--weight claims", "--weight names the target"),
        ("--weight invalid", "'invalid' of --weight is negative in row 3 "),
        ("--loss poisson --exposure zero", "'zero' of --exposure is zero in row 1 "),
        ("--weight empty", "'empty' of --weight has no finite number in row 2 "),
        ("--group empty", "'empty' of --group has no label in row 2 "),
        ("--group zero", "at least two groups"),
    ],
)
def test_invalid_options_are_refused(phifit, policies, options, message):
    index = policies.index
    frame = policies.assign(invalid=np.where(index == 2, -1, 1), zero=0, empty=np.where(index == 1, np.nan, 1))
    frame.to_csv("rows.csv", index=False)
    assert message in phifit(f"{FIT} --target claims {options}").error_line


def test_explanation_lists_the_largest_shapley_values(phifit, policies):
    phifit(f"{FIT} --target claims --task regression --drop owner")
    table = phifit("predict m.phifit rows.csv --explain 5").table
    expected = pf.load("m.phifit").compute_shap_values(policies).drop(columns="baseline")
    assert table["reason_1"].tolist() == expected.abs().idxmax(axis=1).tolist() and "reason_4" not in table
    totals = table.filter(regex="baseline|contribution").sum(axis=1)
    np.testing.assert_allclose(totals.clip(lower=0), table["prediction"], atol=1e-9)


def test_explanation_of_several_classes_is_that_of_the_predicted_one(phifit, policies):
    policies.assign(band=pd.cut(policies["age"], 3, labels=list("abc"))).to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target band --drop owner claims years")
    table = phifit("predict m.phifit rows.csv --explain 1").table
    values = pf.load("m.phifit").compute_shap_values(policies)
    expected = [values[f"{row.reason_1}: {row.prediction}"][row.Index] for row in table.itertuples()]
    np.testing.assert_allclose(table["contribution_1"], expected)


def test_report_shows_that_a_model_of_a_rare_class_is_useful(phifit, rng):
    x = rng.uniform(size=2000)
    label = np.where((x > 0.9) & (rng.random(2000) < 0.4), "fraud", "valid")
    pd.DataFrame({"x": x, "label": label}).to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target label --report r.html")
    report = read_report()
    assert report.index("Precision and recall of 'fraud'") < report.index("Confusion matrix")
    assert "the odds of 'fraud' rise" in report
    flagged, precision, recall, lift = map(float, re.findall(r"([\d.]+)%\|([\d.]+)%\|([\d.]+)%\|([\d.]+)x", report)[-1])
    assert 5 < flagged < 13 and 25 < precision < 60 and recall > 80
    assert lift == pytest.approx(recall / flagged, abs=0.15)


def test_row_of_weight_zero_needs_no_exposure_or_group(phifit, policies):
    policies["weight"] = 1
    policies.loc[3, ["weight", "years", "owner"]] = 0, 0, np.nan
    policies.to_csv("rows.csv", index=False)
    result = phifit(f"{FIT} --target claims --loss poisson --exposure years --weight weight --group owner")
    assert "all 399 rows" in result.err
    assert "log of the prediction for an exposure of one" in phifit("predict m.phifit rows.csv --explain 1").err


def test_target_outside_the_domain_is_reported_with_its_row_in_the_file(phifit, policies):
    policies["cost"] = policies["years"].mask(policies.index == 299, 0).mask(policies.index < 5)
    policies.to_csv("rows.csv", index=False)
    assert "zero at row 300." in phifit(f"{FIT} --target cost --loss gamma").error_line


def test_report_states_that_shares_are_weighted(phifit, rng):
    x = rng.normal(size=200)
    is_churned = np.arange(200) < 50
    frame = pd.DataFrame(
        {"x": x + is_churned, "label": np.where(is_churned, "left", "stayed"), "w": 1 + 8 * is_churned}
    )
    frame.to_csv("rows.csv", index=False)
    assert "weighted by 'w'" in phifit(f"{FIT} --target label --weight w --report r.html").out
    assert "25.0% of the held-out rows are 'stayed', by weight." in read_report()


def test_report_describes_rarer_class_and_missing_values(phifit, rng):
    is_missing = rng.random(600) < 0.5
    label = np.where(rng.random(600) < np.where(is_missing, 0.05, 0.4), "default", "repaid")
    frame = pd.DataFrame({"months": np.where(is_missing, np.nan, rng.uniform(0, 80, 600)), "label": label})
    frame.to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target label --report r.html")
    assert "Where it is missing, the odds of 'default' fall" in read_report()
    assert "binned by the probability of 'default'" in read_report()
    assert "repaid" not in read_report().partition("|Effects|")[2].partition("|Structure|")[0]


def test_report_describes_rare_missing_values(phifit, rng):
    is_missing = np.arange(900) % 300 == 0
    y = 100 * is_missing + rng.normal(0, 0.01, 900)
    pd.DataFrame({"x": np.where(is_missing, np.nan, rng.normal(size=900)), "y": y}).to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target y --report r.html")
    assert "Where it is missing, the prediction rises by 100." in read_report()


def test_report_gives_no_direction_to_a_cycle(phifit, rng):
    dates = pd.date_range("2020-01-01", periods=350)
    sales = 10 + 4 * (dates.day_of_week > 4) + rng.normal(0, 0.3, 350)
    pd.DataFrame({"date": dates, "sales": sales}).to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target sales --report r.html")
    assert "|date|100%|No single direction. It acts through cycles" in read_report()


def test_report_states_the_ranges_that_an_effect_compares(phifit, rng):
    frame = pd.DataFrame({"income": rng.lognormal(3, 1.3, 400).round(1)})
    frame["children"] = np.repeat([0, 1, 2, 3, 4, 5, 8], [280, 80, 14, 10, 8, 6, 2])
    frame["y"] = frame["income"] + 50 * frame["children"] + rng.normal(0, 0.1, 400)
    frame.to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target y --report r.html")
    pattern = r"income\|\d+%\|From (\S+) or less to (\S+) or more, the prediction rises by (\S+)\."
    upper, lower, change = map(float, re.search(pattern, read_report()).groups())
    income = frame["income"]
    assert change == pytest.approx(income[income >= lower].mean() - income[income <= upper].mean(), rel=0.01)
    assert "From 0 to 3 or more, the prediction rises by 208." in read_report()


def test_report_caps_the_odds_factor_of_separable_classes(phifit, rng):
    x = rng.normal(size=200)
    pd.DataFrame({"x": x, "label": np.where(x > 0, "high", "low")}).to_csv("rows.csv", index=False)
    phifit(f"{FIT} --target label --report r.html")
    assert "by a factor of more than 1,000." in read_report()


def test_deviance_does_not_depend_on_the_unit_of_exposure(phifit, policies):
    policies.assign(days=365 * policies["years"]).to_csv("rows.csv", index=False)
    command = f"{FIT} --target claims --loss poisson --drop owner"
    years, days = (phifit(f"{command} {options}").out for options in ("days --exposure years", "years --exposure days"))
    assert years == days
    assert 0.7 < float(re.search(r"model +\S+ +\S+ +(\S+)", years)[1]) < 1.5
