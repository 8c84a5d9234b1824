import numpy as np
import pandas as pd


def test_label_na_is_distinct_from_empty_cell(phifit):
    frame = pd.DataFrame({"region": ["NA", "EU", ""] * 20, "x": np.arange(60) / 60})
    frame["y"] = frame["x"] + np.tile([10, 20, 30], 20)
    frame.to_csv("a.csv", index=False)
    phifit("fit a.csv --target y --model additive -o m.phifit")
    np.testing.assert_allclose(phifit("predict m.phifit a.csv").table["prediction"], frame["y"], atol=0.01)
