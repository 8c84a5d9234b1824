import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def headless_backend():
    plt.switch_backend("Agg")
    yield
    plt.close("all")
