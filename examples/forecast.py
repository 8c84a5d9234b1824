"""Mauna Loa CO2, thirteen years ahead, with default settings.

The hinges of `co2.py` extrapolate the slope after their last knot. `Forecaster` estimates the process
noise of the level, the slope and the seasonality, and gives prediction intervals.
"""

from pathlib import Path

import numpy as np

import phifit as pf
from phifit.plot import forecast, forecast_components

table = np.genfromtxt(Path(__file__).parent / "data" / "co2.csv", "datetime64[D],f8", delimiter=",", names=True)
table = table[~np.isnan(table["co2"])]
dates = table["date"]
ppm = table["co2"]
train_count = int(np.ceil(0.7 * len(dates)))

model = pf.Forecaster().fit(dates[:train_count], ppm[:train_count])
print(model.summary())
print(f"\nMSE over the last 30% of rows: {np.mean((model.predict(dates[train_count:]) - ppm[train_count:]) ** 2):.2f}")
print("\nOne year ahead, from each of the last five:")
print(model.backtest(dates, ppm, horizon=52))

Path("plots").mkdir(exist_ok=True)
figure = forecast(model, dates[train_count:])
figure.axes[0].plot(dates[train_count:], ppm[train_count:], ".", color="C3", markersize=1.5, label="observed")
figure.axes[0].set_ylabel("CO2, ppm")
figure.axes[0].legend()
figure.savefig("plots/forecast.png")
forecast_components(model, dates[train_count:]).savefig("plots/forecast_components.png")
print("\nSaved plots/forecast.png and plots/forecast_components.png")
