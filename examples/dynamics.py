"""Learn a draining tank from one noisy recording, then simulate it under a new input."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import phifit as pf

rng = np.random.default_rng(0)


def simulate_tank(sample_count):
    """Return the pump's flow and the measured level. The outflow is proportional to the square root of the level."""
    pump = np.repeat(rng.uniform(0.2, 2, sample_count // 15), 15)
    level = np.ones(sample_count)
    for t in range(sample_count - 1):
        level[t + 1] = level[t] + 0.2 * (pump[t] - np.sqrt(level[t]))
    return pump, level + 0.02 * rng.normal(size=sample_count)


u, y = simulate_tank(300)
u_new, y_new = simulate_tank(300)
figure, ax = plt.subplots(figsize=(9, 3.5), layout="constrained")
ax.plot(y_new, ".", color="grey", markersize=3, label="measured")
for name, model in {"linear": pf.Dynamics(order=1, width=0), "nonlinear": pf.Dynamics(order=1, width=3)}.items():
    simulated = model.fit(u, y).predict(u_new, initial=y_new[:20])
    print(f"{name:9} free-run RMSE {np.sqrt(np.mean((simulated - y_new)[20:] ** 2)):.3f} (the noise is 0.020)")
    ax.plot(simulated, label=name)
ax.set(xlabel="sample", ylabel="level")
ax.legend()

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/dynamics.png")
print("Saved plots/dynamics.png")
