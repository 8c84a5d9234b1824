"""Mauna Loa CO2 as a seasonal term, a line and ten hinges: a close fit, with unstable extrapolation.

Beyond the data, hinges keep the slope of their last segment. Without a penalty that slope comes
from the rows after the last knot alone, however few they are. `l2="auto"` shrinks each change
of slope towards zero, with a regularization strength estimated from the training rows.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import phifit as pf

DAYS_PER_YEAR = 365.24

table = np.genfromtxt(Path(__file__).parent / "data" / "co2.csv", "datetime64[D],f8", delimiter=",", names=True)
table = table[~np.isnan(table["co2"])]
dates = table["date"]
ppm = table["co2"]
days = (dates - dates[0]).astype(float)

knots = 1600.0 * np.arange(10)
phi = pf.Concat(pf.Fourier(period=DAYS_PER_YEAR), pf.Polynomial(1), pf.Hinge(knots))


def fit_prefix(fraction, l2):
    """Fit the first `fraction` of the rows. Return the model, its training MSE and its MSE on the remaining rows."""
    train_count = int(np.ceil(fraction * len(days)))
    model = pf.Regressor(phi, l2=l2).fit(days[:train_count], ppm[:train_count])
    squared_errors = (model.predict(days) - ppm) ** 2
    return model, squared_errors[:train_count].mean(), squared_errors[train_count:].mean()


def compute_final_slope(model):
    return np.diff(model.predict([days[-1], days[-1] + DAYS_PER_YEAR]))[0]


figure, (series_ax, error_ax, slope_ax) = plt.subplots(3, figsize=(9, 10), layout="constrained")
series_ax.plot(dates, ppm, ".", color="grey", markersize=2, label="weekly means")
fractions = np.linspace(0.55, 0.9, 141)

for l2 in (0, "auto"):
    label = f"l2={l2!r}"
    model, train_mse, test_mse = fit_prefix(0.7, l2)
    print(f"{label:9}  first 70% of rows: training MSE {train_mse:.3f}, test MSE {test_mse:.2f}")
    series_ax.plot(dates, model.predict(days), linewidth=0.8, label=label)

    models, _, test_mses = zip(*(fit_prefix(fraction, l2) for fraction in fractions), strict=True)
    slopes = [compute_final_slope(model) for model in models]
    mse_range = f"from {min(test_mses):.1f} to {max(test_mses):.1f}, mean {np.mean(test_mses):.1f}"
    print(f"{'':9}  splits from 55% to 90%: test MSE {mse_range}")
    print(f"{'':9}  extrapolated slope: from {min(slopes):.2f} to {max(slopes):.2f} ppm a year")
    error_ax.semilogy(100 * fractions, test_mses, label=label)
    slope_ax.plot(100 * fractions, slopes, label=label)

series_ax.axvline(dates[int(0.7 * len(days))], color="black", linestyle="--", linewidth=1, label="end of training")
series_ax.set(title="Fitted on the first 70% of rows", ylabel="CO2, ppm")
error_ax.set(title="The forecast's error depends on where training ends", ylabel="test MSE")
slope_ax.set(title="Just after a knot, a few rows determine the extrapolated slope", ylabel="last slope, ppm a year")
for ax in (error_ax, slope_ax):
    knot_percentages = 100 * np.searchsorted(days, knots) / len(days)
    ax.vlines(knot_percentages, 0, 1, transform=ax.get_xaxis_transform(), color="grey", linestyle=":", label="knots")
    ax.set(xlabel="fraction of rows used for training, %", xlim=100 * fractions[[0, -1]])
for ax in figure.axes:
    ax.legend()

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/co2.png")
print("Saved plots/co2.png")
