"""A custom layer, defined by its forward pass in NumPy and fitted by phifit and by SciPy through `theta`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import least_squares

import phifit as pf


class DampedOscillation(pf.FeatureFunction):
    """A decaying sine and cosine. The readout fits their amplitudes, and so the phase."""

    def parameters(self, shape):
        return {"decay": np.ones(shape), "frequency": np.full(shape, 4.0)}

    def forward(self, t, decay, frequency):
        envelope = np.exp(-decay * t)
        angle = frequency * t
        return np.concatenate([envelope * np.sin(angle), envelope * np.cos(angle)], axis=1)


DECAY = 0.6
FREQUENCY = 5.0
t = np.linspace(0, 6, 200)
y = 1 + 2 * np.exp(-DECAY * t) * np.cos(FREQUENCY * t - 0.5) + np.random.default_rng(0).normal(0, 0.08, len(t))

# The estimator adds the readout and chooses the solver.
model = pf.Regressor(DampedOscillation(), l2=0).fit(t, y)

# Or add the readout yourself, and pass the flat parameters and their exact Jacobian to any optimiser.
network = (DampedOscillation() >> pf.Dense(1)).build(t, random_state=0)
result = least_squares(
    lambda theta: network.set_theta(theta)(t)[:, 0] - y,
    network.theta,
    lambda theta: network.set_theta(theta).jacobian(t).reshape(len(t), network.n_theta),
)
network.set_theta(result.x)

figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
ax.plot(t, y, ".", color="grey", label="data")
print(f"truth   decay {DECAY:.4f}, frequency {FREQUENCY:.4f}")
for name, theta, curve, style in (
    ("phifit", model.features_.theta, model.predict(t), "-"),
    ("SciPy", network.theta, network(t)[:, 0], "--"),
):
    print(f"{name:6}  decay {theta[0]:.4f}, frequency {theta[1]:.4f}, MSE {np.mean((curve - y) ** 2):.6f}")
    ax.plot(t, curve, style, label=name)
ax.set(title="One layer, two optimisers", xlabel="t", ylabel="y")
ax.legend()

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/own_layer.png")
print("Saved plots/own_layer.png")
