"""Fixed versus adaptive bases as the input dimension grows.

The target varies along two directions only. Fixed RBFs must cover the whole input space, which takes
exponentially many. Trainable RBFs learn their centers and per-axis widths, and a network's first
layer learns a projection onto the two directions.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import phifit as pf

ROW_COUNT = 1000
NOISE_STD = 0.02
dimensions = [2, 3, 4, 6, 8, 10]
bases = {
    "20 fixed RBFs": pf.RBF(20),
    "200 fixed RBFs": pf.RBF(200),
    "20 trainable RBFs": pf.RBF(20, trainable=True),
    "20 tanh units": pf.MLP([20]),
}

rng = np.random.default_rng(0)
errors = {name: [] for name in bases}
print("Test RMSE against the noise-free target")
print("inputs", *(f"{name:>18}" for name in bases))
for dimension in dimensions:
    X = rng.uniform(-1, 1, (2 * ROW_COUNT, dimension))
    directions, _ = np.linalg.qr(rng.normal(size=(dimension, 2)))
    u, v = (X @ directions).T
    y = np.sin(3 * u) + np.cos(2 * v)
    y_train = y[:ROW_COUNT] + NOISE_STD * rng.normal(size=ROW_COUNT)
    for name, phi in bases.items():
        model = pf.Regressor(phi, max_iter=100).fit(X[:ROW_COUNT], y_train)
        errors[name].append(np.sqrt(np.mean((model.predict(X[ROW_COUNT:]) - y[ROW_COUNT:]) ** 2)))
    print(f"{dimension:6}", *(f"{errors[name][-1]:18.4f}" for name in bases))

figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
for name, values in errors.items():
    ax.semilogy(dimensions, values, "o-", label=name)
ax.set(title=f"Fixed and adaptive bases on {ROW_COUNT:,} rows", xlabel="inputs", ylabel="test RMSE")
ax.legend()

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/adaptive_bases.png")
print("Saved plots/adaptive_bases.png")
