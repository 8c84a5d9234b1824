"""Skip, sparse, convolutional and recurrent networks on scikit-learn's 8×8 digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import phifit as pf

digits = load_digits()
images, images_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)

# Each of 64 units is connected only to the 3×3 neighborhood of one pixel.
coordinates = np.argwhere(np.ones((8, 8)))
is_neighbor = np.abs(coordinates[:, None] - coordinates).max(axis=2) <= 1

skip_network = pf.Graph(
    first=pf.Dense(48) >> pf.ReLU(),
    second=(pf.Dense(48) >> pf.ReLU(), "first"),
    third=(pf.Dense(48) >> pf.ReLU(), "first + second", "input"),
)
networks = {
    "skip": (skip_network, (64,)),
    "sparse": (pf.Linear(64, mask=is_neighbor) >> pf.Bias() >> pf.ReLU(), (64,)),
    "convolutional": (pf.Conv2D(16, 3) >> pf.ReLU() >> pf.MaxPool(2) >> pf.Flatten(), (8, 8, 1)),
    "recurrent, row by row": (pf.GRU(32) >> pf.Last(), (8, 8)),
}
for name, (phi, shape) in networks.items():
    model = pf.Classifier(phi, solver="adam", max_iter=60).fit(images.reshape(-1, *shape), y)
    accuracy = model.score(images_test.reshape(-1, *shape), y_test)
    print(f"{name:22} {model.features_.n_theta:6,} parameters, test accuracy {accuracy:.1%}")
