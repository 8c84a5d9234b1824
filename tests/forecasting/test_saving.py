from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import phifit as pf


@pytest.fixture
def reload_model(tmp_path):
    def save_and_load(model):
        pf.save(model, tmp_path / "model.phifit")
        return pf.load(tmp_path / "model.phifit")

    return save_and_load


def test_file_holds_no_rows_and_gives_the_same_forecasts(daily, rng, tmp_path, reload_model):
    X = pd.DataFrame({"heat": rng.normal(size=800), "shop": rng.choice(["a", "b"], 800)})
    X.loc[17, "shop"] = "ann@example.org"
    X.loc[741, "heat"] = np.nan
    y = daily.y + X["heat"].ewm(span=4).mean()[:740] + 40 * (np.arange(740) > 737)
    with pytest.warns(UserWarning, match="rare or new categories|outliers or a new level"):
        model = pf.Forecaster().fit(daily.past, y, X[:740])
    loaded = reload_model(reload_model(model))

    path = tmp_path / "model.phifit"
    assert b"ann@example.org" not in path.read_bytes()
    assert not any(len(tensor) % 740 == 0 and len(tensor) for tensor in load_file(path).values())
    assert not any(np.isin(tensor, [*y, *X["heat"][1:739]]).sum() > 1 for tensor in load_file(path).values())
    with pytest.warns(UserWarning, match="lacks 1 values"):
        results = [
            np.vstack([each.predict_interval(daily.future, X[740:]), each.components(daily.future, X[740:]).T])
            for each in (model, loaded)
        ]
    np.testing.assert_allclose(*results, atol=1e-9)
    np.testing.assert_array_equal(loaded.future(9), model.future(9))
    assert loaded.summary() == model.summary()
    assert len(model.history_.y) == 740


def test_past_times_need_save_history(daily, reload_model):
    model = pf.Forecaster().fit(daily.past, daily.y)
    with pytest.raises(ValueError, match=r"2020-01-01 is before the end.*save_history=True"):
        reload_model(model).predict(daily.past)
    loaded = reload_model(model.set_params(save_history=True))
    np.testing.assert_array_equal(loaded.predict(daily.past), model.predict(daily.past))


def test_loaded_model_plots_and_backtests_without_its_history(daily, reload_model):
    model = pf.Forecaster().fit(daily.past, daily.y)
    loaded = reload_model(model)
    (line,) = pf.plot.forecast(loaded, daily.future).axes[0].lines
    np.testing.assert_allclose(line.get_ydata(), model.predict(daily.future))
    assert len(pf.plot.forecast_components(loaded, daily.future).axes) == 4
    with pytest.raises(ValueError, match="saved without its history"):
        pf.plot.forecast_components(loaded)
    assert len({each.backtest(daily.past, daily.y, horizon=7, origins=1).mae for each in (model, loaded)}) == 1


def test_loaded_model_forecasts_the_repeated_hour_of_daylight_saving(rng, reload_model):
    times = pd.date_range(end="2024-10-27 00:30Z", periods=200, freq="30min").tz_convert("Europe/Berlin")
    loaded = reload_model(pf.Forecaster(periods=None).fit(times, rng.normal(10, 0.1, 200)))
    np.testing.assert_allclose(loaded.predict(loaded.future(4)), 10, atol=0.1)


def test_format_1_file_keeps_its_history():
    model = pf.load(Path(__file__).parents[1] / "saving" / "files" / "version-1" / "spikes.phifit")
    np.testing.assert_allclose(model.predict(np.arange(400)), model.history_.y, atol=0.5)
    np.testing.assert_array_equal(model.future(2), [400, 401])
