"""Two named peaks on a smooth background of unknown shape, with standard errors and a confidence band."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import phifit as pf


def evaluate_peak(x, height, centre, width):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2)


x = np.linspace(400, 700, 400)
background = 20 + 8 * np.sin((x - 400) / 90)
noise = np.random.default_rng(0).normal(0, 0.5, len(x))
y = background + evaluate_peak(x, 12, 505, 6) + evaluate_peak(x, 7, 540, 9) + noise

spectrum = pf.Sum(
    pf.Function(evaluate_peak, height=pf.Param(10, lower=0), centre=500, width=5).named("peak1"),
    pf.Function(evaluate_peak, height=pf.Param(5, lower=0), centre=545, width=5).named("peak2"),
    (pf.Spline(6) >> pf.Dense(1)).named("background"),
)
model = pf.Regressor(spectrum, readout=False).fit(x, y, sigma=0.5)
print(model.summary())

figure, (fit_ax, components_ax) = plt.subplots(2, figsize=(7, 6), sharex=True, layout="constrained")
pf.plot.fit(model, x, y, noise=False, ax=fit_ax)
model.components(x).set_index(x).plot(ax=components_ax, xlabel="wavelength, nm")
Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/peaks.png")
print("Saved plots/peaks.png")
