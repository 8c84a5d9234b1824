import os
import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import phifit as pf
from phifit.cli.curve.expression import FUNCTIONS, Expression
from phifit.cli.curve.group_fits import GroupFit
from phifit.cli.curve.report import _is_geometric, _is_straight, _plot_fit
from phifit.graph.node import input_data
from phifit.graph.numpy_rules import trace

COMMAND = "curve decay.csv --target signal --formula a*exp(-k*time)+c"
RATES = {"A1": 0.5, "=B2": 1.5}


def compute_decay(time, a, k, c):
    return a * np.exp(-k * time) + c


@pytest.fixture
def decay(tmp_path, rng):
    frame = pd.DataFrame({"well": np.repeat(list(RATES), 25), "time": np.tile(np.linspace(0, 6, 25), 2)})
    frame["error"] = 0.02 + 0.01 * frame["time"]
    frame["signal"] = compute_decay(frame["time"], 3, frame["well"].map(RATES), 1) + rng.normal(0, frame["error"])
    frame.to_csv(tmp_path / "decay.csv", index=False)
    return frame


def assert_matches_curve_fit(table, rows, sigma=None):
    options = {"sigma": sigma, "absolute_sigma": sigma is not None}
    estimates, covariance = curve_fit(compute_decay, rows["time"], rows["signal"], [3, 1, 1], **options)
    assert table["parameter"].tolist() == ["a", "k", "c"]
    np.testing.assert_allclose(table["estimate"], estimates, 1e-4)
    np.testing.assert_allclose(table["stderr"], np.sqrt(np.diag(covariance)), 1e-3)
    return rows["signal"] - compute_decay(rows["time"], *estimates)


def test_fit_matches_curve_fit(phifit, decay):
    result = phifit(f"{COMMAND} -o fit.csv")
    table = pd.read_csv("fit.csv")
    residuals = assert_matches_curve_fit(table, decay)
    np.testing.assert_allclose(table["residual_std"], np.sqrt(np.sum(residuals**2) / 47), 1e-6)
    assert f"{table['estimate'][1]:.6g}" in result.out


def test_groups_with_sigma_match_curve_fit(phifit, decay, tmp_path):
    assert phifit(f"{COMMAND} --by well --sigma error -o fit.csv --report fit.html").status == 0
    table = pd.read_csv("fit.csv")
    assert table["well"].unique().tolist() == ["A1", "'=B2"]
    for rows, parameters in ((decay[:25], table[:3]), (decay[25:], table[3:])):
        residuals = assert_matches_curve_fit(parameters, rows, rows["error"])
        np.testing.assert_allclose(
            parameters["reduced_chi_square"], np.sum((residuals / rows["error"]) ** 2) / 22, 1e-5
        )
    assert (tmp_path / "fit.html").read_text().count("<img") == 2


def test_failed_group_and_incomplete_rows_do_not_affect_others(phifit, decay):
    decay.loc[[3, 4], "time"] = np.nan
    decay.loc[[48, 49], "well"] = "C3"
    decay.to_csv("decay.csv", index=False)
    result = phifit(f"{COMMAND} --by well -o fit.csv")
    table = pd.read_csv("fit.csv")
    assert_matches_curve_fit(table[:3], decay[:25].dropna())
    assert table["estimate"][6:].isna().all()
    assert "Skipped 2 rows with no value of 'time'" in result.err
    assert "well = C3: 3 parameters need at least as many rows, got 2" in result.err


def test_interchangeable_parameters_have_one_role_in_all_groups(phifit, rng):
    frame = pd.DataFrame({"subject": np.repeat(np.arange(8), 12), "time": np.tile(np.geomspace(0.1, 20, 12), 8)})
    slow_rates, fast_rates = np.repeat(rng.uniform([0.07, 1], [0.13, 2], (8, 2)), 12, axis=0).T
    frame["level"] = np.exp(-slow_rates * frame["time"]) + np.exp(-fast_rates * frame["time"]) + rng.normal(0, 0.01, 96)
    frame.to_csv("data.csv", index=False)
    command = "curve data.csv --target level --formula a*exp(-p*time)+b*exp(-q*time) --by subject -o fit.csv"
    assert phifit(command).status == 0
    estimates = pd.read_csv("fit.csv").pivot(index="subject", columns="parameter", values="estimate")
    assert (estimates["p"] > estimates["q"]).nunique() == 1


def test_groups_with_distant_phases_have_positive_amplitudes(phifit, rng):
    orientations = [-75, -15, 15, 75]
    frame = pd.DataFrame({"roi": np.repeat(orientations, 18), "theta": np.tile(np.arange(0, 180, 10), 4)})
    frame["level"] = rng.normal(100 * np.cos(np.radians(frame["theta"] - frame["roi"])) ** 2 + 20, 1)
    frame.to_csv("data.csv", index=False)
    assert phifit("curve data.csv --target level --formula a*cos(radians(theta-p))^2+b --by roi -o fit.csv").status == 0
    expected = [[100, orientation, 20] for orientation in orientations]
    np.testing.assert_allclose(pd.read_csv("fit.csv")["estimate"], np.ravel(expected), atol=3)


def test_refit_from_another_group_selects_no_alias(phifit, rng):
    frequencies = [5, 10.4, 12.4, 13, 14.1]
    frame = pd.DataFrame({"qubit": np.repeat(frequencies, 80), "t": np.tile(np.linspace(0, 2, 80), 5)})
    frame["y"] = rng.normal(np.exp(-frame["t"]) * np.cos(2 * np.pi * frame["qubit"] * frame["t"]) + 1, 0.1)
    frame.to_csv("data.csv", index=False)
    assert phifit("curve data.csv --target y --formula a*exp(-t/tau)*cos(2*pi*f*t)+c --by qubit -o fit.csv").status == 0
    np.testing.assert_allclose(pd.read_csv("fit.csv").query("parameter == 'f'")["estimate"], frequencies, atol=0.1)


def test_batch_of_groups_matches_curve_fit(phifit, decay, monkeypatch):
    monkeypatch.setattr("phifit.cli.curve.group_fits.MAX_MODEL_COUNT", 1)
    replicates = decay[25:30].assign(signal=decay["signal"] + 0.05)
    frame = pd.concat([decay.drop([3, 40]), replicates, decay[:2].assign(well="C3")])
    frame.to_csv("decay.csv", index=False)
    assert "well = C3: 3 parameters" in phifit(f"{COMMAND} --by well --sigma error -o fit.csv").err
    table = pd.read_csv("fit.csv")
    for index, well in enumerate(RATES):
        rows = frame[frame["well"] == well]
        assert_matches_curve_fit(table[3 * index : 3 * index + 3], rows, rows["error"])


def test_rival_optimum_is_reported(phifit, rng):
    time = np.linspace(0, 10, 61)
    peaks = np.exp(-4 * (time - 2.5) ** 2) + np.exp(-4 * (time - 7.5) ** 2)
    pd.DataFrame({"time": time, "level": peaks + rng.normal(0, 0.01, 61)}).to_csv("data.csv", index=False)
    assert "Another optimum" in phifit("curve data.csv --target level --formula a*exp(-4*(time-center)^2)").err


@pytest.mark.parametrize("max_model_count", [7, 48])
def test_rival_optimum_differs_from_each_groups_estimates(phifit, rng, monkeypatch, max_model_count):
    monkeypatch.setattr("phifit.cli.curve.group_fits.MAX_MODEL_COUNT", max_model_count)
    time = np.tile(np.linspace(0.2, 12, 15), 8)
    fast = np.repeat(rng.uniform(1, 3, 8), 15)
    level = 10 * (np.exp(-0.2 * time) - np.exp(-fast * time)) / (fast - 0.2) + rng.normal(0, 0.05, 120)
    pd.DataFrame({"id": np.repeat(range(8), 15), "time": time, "level": level}).to_csv("data.csv", index=False)
    result = phifit("curve data.csv --target level --by id -o fit.csv --formula a*(exp(-k*time)-exp(-r*time))/(r-k)")
    rival_rates = np.array(re.findall(r"Another optimum.* k=([\d.]+)", result.err), float)
    expected = pd.read_csv("fit.csv").query("parameter == 'r'")["estimate"][:max_model_count]
    np.testing.assert_allclose(rival_rates, expected, 2e-3)


def test_minimum_of_a_column_is_the_start_of_each_group(phifit, decay):
    decay.loc[25, "signal"] = np.nan
    decay.assign(time=decay["time"] + np.repeat([1e4, 9e4], 25)).to_csv("decay.csv", index=False)
    formula = "a*exp(-k*(time-min(time)))+c"
    assert (
        phifit(f"curve decay.csv --target signal --by well --formula {formula} -o fit.csv --report fit.html").status
        == 0
    )
    table = pd.read_csv("fit.csv")
    assert_matches_curve_fit(table[:3], decay[:25])
    assert_matches_curve_fit(table[3:], decay[26:])


def test_calibration_line_is_plotted_straight_with_standardized_residuals():
    x = np.array([1.0, 2, 5, 10, 50, 100])
    sigma = 0.1 * x
    y = 3 * x + sigma * np.array([1, -1, 1, -1, 1, -1])
    model = pf.Regressor(pf.Function(lambda x, slope: slope * x), readout=False).fit(x[:, None], y, sigma=sigma)
    curve_ax, residual_ax = _plot_fit(GroupFit({}, x[:, None], y, sigma, model=model), ["x"], "y").axes
    assert (curve_ax.get_xscale(), residual_ax.get_xscale()) == ("linear", "log")
    np.testing.assert_allclose(residual_ax.containers[0][0].get_ydata().astype(float), [1, -1, 1, -1, 1, -1], 1e-6)
    assert not _is_straight(x, x / (20 + x))


def test_diode_current_gets_a_logarithmic_axis():
    voltage = np.linspace(0.2, 0.7, 11)[:, None]
    current = 1e-14 * np.exp(35 * voltage[:, 0])
    model = pf.Regressor(pf.Function(lambda x, scale: scale * np.exp(35 * x)), readout=False).fit(voltage, current)
    axes = _plot_fit(GroupFit({}, voltage, current, None, model=model), ["V"], "I").axes
    assert [ax.get_yscale() for ax in axes] == ["log", "linear"]


def test_relative_noise_without_sigma_gets_a_warning(phifit, rng):
    frame = pd.DataFrame({"V": np.linspace(0.2, 0.7, 40)})
    frame["error"] = 2e-16 * np.exp(35 * frame["V"])
    frame["I"] = frame["error"] * (50 + rng.normal(size=40))
    frame.to_csv("diode.csv", index=False)
    command = "curve diode.csv --target I --formula a*exp(b*V)"
    assert "Pass the noise of each row as --sigma." in phifit(command).err
    assert "Warning" not in phifit(f"{command} --sigma error").err


def test_bounded_parameter_matches_curve_fit(phifit, decay):
    assert phifit(f"{COMMAND} --by well --parameter c=:0.9 --parameter k=0: -o fit.csv").status == 0
    rows = decay[25:]
    expected, _ = curve_fit(compute_decay, rows["time"], rows["signal"], [3, 1, 0], bounds=(-1, [9, 9, 0.9]))
    np.testing.assert_allclose(pd.read_csv("fit.csv")["estimate"][3:], expected, 1e-4)


def test_doses_with_a_zero_control_get_a_logarithmic_axis():
    assert _is_geometric(np.array([0, *np.geomspace(1e-9, 1e-5, 9)]))
    assert not _is_geometric(np.linspace(0, 10, 500))
    assert not _is_geometric(np.zeros(3))


def test_quoted_columns_keywords_and_declared_parameters(phifit):
    time = np.linspace(1, 3, 12)
    frame = pd.DataFrame({"t(s)": time, "c": np.cos(time), "yield": 2 * np.exp(-0.7 * time) * np.sin(np.pi * time)})
    frame.to_csv("data.csv", index=False)
    formula = "c*e^(-lambda*'t(s)')*np.sin(pi*'1')"
    assert phifit(f"curve data.csv --target yield --formula {formula} --parameter c,lambda=1 -o fit.csv").status == 0
    table = pd.read_csv("fit.csv")
    assert dict(zip(table["parameter"], table["estimate"], strict=True)) == pytest.approx({"c": 2, "lambda": 0.7})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a*exp(-k*tme)", "tme is not a column. Did you mean 'time'?"),
        ("a*time+b*eror", "Did you mean 'error'?"),
        ("a*exp(-k*x)", "uses no column"),
        ("a*epx(-k*time)", "Did you mean 'exp'"),
        ("a*signal*time", "signal is the target column"),
        ("time*min(a)", "min(a) needs a column"),
        ("real(a/(1+j*time))", "write the imaginary unit as 1j"),
        ("2*time", "no parameter to fit"),
        ("a*well", "Column 'well' holds 'A1'"),
        ("a*time --sigma time", "--sigma must be positive"),
        ("a*time+b*time²", "Write a power with ^"),
        ("a*time --parameter b=1", "--parameter names 'b'"),
        ("a*time --parameter a=nan", "takes NAME or NAME=NUMBER"),
        ("a*time --parameter a=2:1", "needs LOWER < UPPER"),
        ("a*time --parameter a=3,a=:1", "outside its bounds"),
        ("a * time", "Quote a name or a formula"),
    ],
)
def test_invalid_command_names_the_cause(phifit, decay, arguments, message):
    assert message in phifit(f"curve decay.csv --target signal --formula {arguments}").error_line


@pytest.mark.parametrize(
    ("text", "expected"),
    [("-x^2*2", -18), ("2^x^2", 512), ("1e-1*x + .5 - 007", -6.2), ("(x>1) - (1<x<2)", 1), ("abs(4 + 1j*x)", 5)],
)
def test_expression_value(text, expected):
    assert Expression(text).evaluate({"x": 3.0}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('file')", "not a function"),
        ("x[0]", "not arithmetic"),
        ("x if a else b", "lacks an operator"),
        ("2x", "lacks an operator"),
        ("y = a*x", "only the right-hand side"),
        ("exp(a*x", "unbalanced parentheses"),
        ("", "missing operand"),
        ("0,5*x", "decimal separator"),
        ("exp(*x)", "misplaced"),
        ("exp(a, x)", "takes 1 argument"),
        ("1j*x", "complex values"),
        ("x+" * 300 + "x", "more than 500"),
    ],
)
def test_expression_rejects_anything_but_arithmetic(text, message):
    with pytest.raises(ValueError, match=message):
        Expression(text)


def test_longest_formula_is_fitted(phifit, decay):
    assert phifit(f"curve decay.csv --target signal --formula {'-' * 496}a*time").status == 0


def test_every_function_is_traceable():
    for name, (_, argument_count) in FUNCTIONS.items():
        expression = Expression(f"real({name}({', '.join('x' * argument_count)}))")
        assert trace(lambda x, expression=expression: expression.evaluate({"x": x}), input_data("x", ())).is_per_row


@pytest.mark.parametrize("max_model_count", [1, 48])
def test_group_without_values_is_listed(phifit, decay, monkeypatch, max_model_count):
    monkeypatch.setattr("phifit.cli.curve.group_fits.MAX_MODEL_COUNT", max_model_count)
    decay.loc[25:, "signal"] = np.nan
    decay.to_csv("decay.csv", index=False)
    result = phifit(f"{COMMAND} --by well -o fit.csv")
    table = pd.read_csv("fit.csv")
    assert_matches_curve_fit(table[:3], decay[:25])
    assert table["rows"].tolist() == [25] * 3 + [0] * 3
    assert "well = =B2: 3 parameters need at least as many rows, got 0" in result.err


@pytest.mark.parametrize(
    ("time_format", "message"),
    [("%H:%M:%S", "durations, so it is read as days"), ("%Y-%m-%d %H:%M", "days since its earliest value")],
)
def test_times_are_read_as_days_with_a_message(phifit, decay, time_format, message):
    rows = decay[:25]
    times = pd.Timestamp("2024-03-01") + pd.to_timedelta(rows["time"], "h")
    rows.assign(time=times.dt.strftime(time_format)).to_csv("decay.csv", index=False)
    assert message in phifit("curve decay.csv --target signal --formula a*exp(-k*24*time)+c -o fit.csv").err
    assert_matches_curve_fit(pd.read_csv("fit.csv"), rows)


def test_typographic_operators_are_accepted():
    text = "\N{MINUS SIGN}2\N{MULTIPLICATION SIGN}x \N{EN DASH} x\N{MIDDLE DOT}x"
    assert Expression(text).evaluate({"x": 3.0}) == -15


def test_negative_exponent_of_the_first_group_does_not_spread(phifit, rng):
    suctions = np.array([1, 10, 30, 60, 100, 330, 1000, 15000.0])
    exponents = np.array([-0.8, *[2.2] * 6])[:, None]
    saturations = (1 + (0.02 * suctions) ** exponents) ** (1 / exponents - 1)
    contents = np.where(exponents < 0, rng.normal(1 - saturations, 1e-5), rng.normal(saturations, 0.02))
    frame = pd.DataFrame({"core": np.repeat(list("ABCDEFG"), 8), "h": np.tile(suctions, 7), "y": contents.ravel()})
    frame.to_csv("cores.csv", index=False)
    phifit("curve cores.csv --target y --by core --formula dry+(wet-dry)/(1+(alpha*h)^n)^(1-1/n) -o fit.csv")
    estimates = pd.read_csv("fit.csv").query("parameter == 'n'")["estimate"]
    np.testing.assert_array_equal(np.sign(estimates), np.sign(exponents.ravel()))


@pytest.mark.parametrize(("time_format", "has_note"), [("%H:%M", True), ("%H:%M:%S", False)])
def test_message_states_the_units_of_two_field_durations(phifit, decay, time_format, has_note):
    times = pd.date_range("2024-03-01", periods=25, freq="15min")
    decay[:25].assign(time=times.strftime(time_format)).to_csv("decay.csv", index=False)
    assert ("read as hours:minutes" in phifit(COMMAND).err) == has_note


@pytest.mark.parametrize(
    ("start", "step", "has_warning"),
    [("22:00", "15min", True), ("00:00", "2h", True), ("00:00", "59min", False), ("22:00", "-15min", False)],
)
def test_times_that_pass_midnight_within_a_group_get_a_warning(phifit, decay, start, step, has_warning):
    times = pd.date_range(f"2024-03-01 {start}", periods=25, freq=step).strftime("%H:%M:%S")
    decay.assign(time=np.tile(times, 2)).to_csv("decay.csv", index=False)
    result = phifit("curve decay.csv --target signal --formula a*time+c --by well")
    assert ("wraps around at 24:00" in result.err) == has_warning


@pytest.mark.parametrize("stream_name", ["stdout", "stderr"])
def test_output_file_is_written_if_a_pipe_is_closed(phifit, decay, monkeypatch, stream_name):
    decay.loc[49, "signal"] = np.nan  # causes a message before the fit
    decay.to_csv("decay.csv", index=False)
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(f"sys.{stream_name}", pipe)
        phifit(f"{COMMAND} --by well -o fit.csv")
    assert_matches_curve_fit(pd.read_csv("fit.csv")[:3], decay[:25])
