from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture
def daily(rng):
    """Two years of a trend, a week and a year under unit noise, and the noiseless sixty days that follow."""
    steps = np.arange(800)
    truth = 50 + 0.02 * steps + 5 * np.sin(2 * np.pi * steps / 7) + 8 * np.sin(2 * np.pi * steps / 365.25)
    days = np.datetime64("2020-01-01") + steps
    return SimpleNamespace(
        past=days[:740],
        y=truth[:740] + rng.normal(0, 1, 740),
        signal=truth[:740],
        future=days[740:],
        truth=truth[740:],
        compute_error=lambda model, shift=0: np.abs(model.predict(days[740:]) - truth[740:] - shift).mean(),
    )
