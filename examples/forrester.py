"""Small ReLU networks on the Forrester function, fitted by SciPy's BFGS and by phifit.

SciPy sees only a loss as a function of `theta`. phifit knows that the loss is a sum of squares
and that the last layer is linear, and it has exact derivatives.
"""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import phifit as pf

x = np.linspace(0, 1, 101)
y = (6 * x - 2) ** 2 * np.sin(12 * x - 4)

hinges = pf.Bias(theta=-np.arange(10) / 10) >> pf.ReLU()
networks = {"one hidden layer": hinges, "two hidden layers": hinges >> pf.Dense(10) >> pf.ReLU()}


def compute_loss(prediction):
    return 0.5 * np.mean((prediction - y) ** 2)


def evaluate_network(theta, x):
    """Evaluate either network and its readout in NumPy, so that SciPy's timing includes no phifit code."""
    hidden = np.maximum(x[:, None] + theta[:10], 0)
    if len(theta) > 21:
        hidden = np.maximum(hidden @ theta[10:110].reshape(10, 10) + theta[110:120], 0)
    return hidden @ theta[-11:-1] + theta[-1]


def fit_with_scipy(phi):
    initial_theta = (phi >> pf.Dense(1)).build(x, random_state=0).theta
    result = minimize(lambda theta: compute_loss(evaluate_network(theta, x)), initial_theta, method="BFGS")
    return lambda x: evaluate_network(result.x, x)


def fit_with_phifit(phi):
    return pf.Regressor(phi, l2=0).fit(x, y).predict


figure, axes = plt.subplots(2, 2, figsize=(11, 6), sharex=True, sharey="row", layout="constrained")
for (name, phi), (curve_ax, residual_ax) in zip(networks.items(), axes.T, strict=True):
    print(f"{name}: {phi}")
    fit_with_phifit(phi)  # untimed, since the very first fit on a machine compiles kernels
    curve_ax.plot(x, y, ".", color="grey", label="Forrester")
    for label, fit in (("SciPy BFGS", fit_with_scipy), ("phifit", fit_with_phifit)):
        start_time = time.perf_counter()
        predict = fit(phi)
        seconds = time.perf_counter() - start_time
        prediction = predict(x)
        print(f"  {label:10}  loss {compute_loss(prediction):.4f} in {seconds:.3f} s")
        curve_ax.plot(x, prediction, label=label)
        residual_ax.plot(x, prediction - y)
    curve_ax.set(title=name, ylabel="y")
    curve_ax.legend()
    residual_ax.set(xlabel="x", ylabel="error")

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/forrester.png")
print("Saved plots/forrester.png")
