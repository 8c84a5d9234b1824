import matplotlib.pyplot as plt
import numpy as np
import pytest

import phifit as pf
from phifit.plot import forecast, forecast_components

DAYS = np.datetime64("2024-01-01") + np.arange(214)
PRICE = np.random.default_rng(0).uniform(1, 2, 214)


@pytest.fixture(scope="module")
def model():
    y = 20 + np.sin(np.arange(200) * 2 * np.pi / 7) - 3 * PRICE[:200] + np.random.default_rng(1).normal(0, 0.1, 200)
    return pf.Forecaster(periods="weekly").fit(DAYS[:200], y, {"price": PRICE[:200]})


def test_forecast_draws_recent_history_and_the_sorted_prediction_on_the_given_axes(model):
    figure, ax = plt.subplots()
    assert forecast(model, DAYS[:199:-1], {"price": PRICE[:199:-1]}, level=0.8, ax=ax) is figure
    history, prediction = ax.lines
    assert 30 <= len(history.get_xdata()) < 200
    np.testing.assert_allclose(prediction.get_ydata(), model.predict(DAYS[200:], {"price": PRICE[200:]}))
    assert ax.get_legend_handles_labels()[1] == ["history", "forecast", "80% interval"]


def test_each_component_has_a_panel_and_a_short_season_is_cropped(model):
    figure = forecast_components(model, DAYS[200:], {"price": PRICE[200:]})
    point_counts = {ax.get_ylabel(): len(ax.lines[0].get_xdata()) for ax in figure.axes}
    assert point_counts == {"trend": 214, "weekly": 21, "price": 214, "recent": 214}


def test_components_default_to_the_history(model):
    assert len(forecast_components(model).axes[0].lines[0].get_xdata()) == 200


def test_residual_plot_of_a_forecaster_suggests_the_forecast_plots(model):
    with pytest.raises(TypeError, match="Try forecast or forecast_components"):
        pf.plot.residuals(model, DAYS, PRICE)


def test_plots_reject_a_model_of_another_type_and_an_invalid_output(model):
    regressor = pf.Regressor(pf.Identity()).fit([0, 1, 2], [0, 1, 3])
    with pytest.raises(TypeError, match="takes a Regressor or Classifier, got Forecaster"):
        pf.plot.history(model)
    with pytest.raises(TypeError, match="takes a Regressor or Classifier, got Forecaster"):
        pf.plot.effects(model, DAYS)
    with pytest.raises(TypeError, match="takes a Forecaster, got Regressor"):
        pf.plot.forecast(regressor, DAYS)
    with pytest.raises(ValueError, match="output must be an index from 0 to 0, got 'label'"):
        pf.plot.effects(regressor, [0, 1, 2], output="label")
