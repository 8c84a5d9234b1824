"""A two-layer classifier and its decision boundary, compared with logistic regression on the raw inputs."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss

import phifit as pf

X, y = make_moons(300, noise=0.25, random_state=0)
X_test, y_test = make_moons(5000, noise=0.25, random_state=1)
grid = np.stack(np.meshgrid(np.linspace(-2, 3, 200), np.linspace(-1.5, 2, 200)), axis=-1)

features = {"logistic regression": pf.Identity(), "two tanh layers": pf.MLP([8, 8], "tanh")}

figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), sharey=True, layout="constrained")
for (name, phi), ax in zip(features.items(), axes, strict=True):
    model = pf.Classifier(phi).fit(X, y)
    accuracy = model.score(X_test, y_test)
    loss = log_loss(y_test, model.predict_proba(X_test))
    print(f"{name:19}  test accuracy {accuracy:.1%}, log loss {loss:.3f}, solver {model.report_.solver}")

    probability = model.predict_proba(grid.reshape(-1, 2))[:, 1].reshape(grid.shape[:2])
    contours = ax.contourf(*grid.T, probability.T, np.linspace(0, 1, 11), cmap="coolwarm", alpha=0.6)
    ax.contour(*grid.T, probability.T, [0.5], colors="black")
    ax.scatter(*X.T, c=y, cmap="coolwarm", s=18, edgecolors="white", linewidths=0.5)
    ax.set_title(f"{name}: test accuracy {accuracy:.1%}")
figure.colorbar(contours, label="probability of the red class")

Path("plots").mkdir(exist_ok=True)
figure.savefig("plots/classifier.png")
print("Saved plots/classifier.png")
