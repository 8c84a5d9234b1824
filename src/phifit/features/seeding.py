"""The random generator for a `random_state`."""

from typing import Any

import numpy as np


def create_generator(random_state: Any) -> np.random.Generator:
    """Return a Generator for a seed, None, a Generator or, as scikit-learn allows, a RandomState."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    return np.random.default_rng(random_state)
