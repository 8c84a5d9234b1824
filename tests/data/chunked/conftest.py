import numpy as np
import pandas as pd
import pytest

from phifit.engine import dataset


@pytest.fixture
def low_memory_limit(monkeypatch):
    """Data of 64 kB and more counts as too large for memory."""
    monkeypatch.setattr(dataset, "_MAX_VALUES_IN_MEMORY", 1 << 13)


@pytest.fixture
def make_memmap(tmp_path, low_memory_limit):
    def save_and_map(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    return save_and_map


@pytest.fixture
def table(rng):
    """Return a sorted frame and its target: each chunk lacks some categories, and most have no missing value."""
    n = 3000
    frame = pd.DataFrame(
        {
            "size": np.sort(rng.uniform(0, 10, n)),
            "town": np.sort(rng.choice(["Aa", "Bb", "Cc", "Dd"], n)),
            "grade": pd.Categorical(np.sort(rng.integers(1, 4, n))[::-1]),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "age": rng.normal(50, 9, n),
        }
    )
    y = np.sin(frame["size"]) + (frame["town"] == "Cc") + 0.02 * frame["age"] + rng.normal(0, 0.1, n)
    frame.loc[2000:2100, "age"] = np.nan
    frame.loc[2900:, "town"] = None
    return frame, y.rename("y")
