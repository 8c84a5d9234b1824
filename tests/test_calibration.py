"""A small seeded version of the simulation study in `benchmarks/calibration.py`."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

STUDY = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "calibration_tables.py"))


def measure_coverage(model, row_count, designs, replicate_count, key="coverage"):
    """Return the mean over replicates that cycle through `designs` and the noise types."""
    cells = zip(range(replicate_count), itertools.cycle(designs), itertools.cycle(STUDY["NOISES"]), strict=False)
    return np.mean(
        [STUDY["run_table_cell"](model, row_count, design, noise, seed)[key] for seed, design, noise in cells]
    )


@pytest.mark.parametrize("design", STUDY["DESIGNS"])
@pytest.mark.parametrize("model", ["formula", "basis", "additive", "trees"])
def test_prediction_intervals_cover_each_design(model, design):
    assert 0.85 <= measure_coverage(model, 300, [design], 10 if design == "dated" else 5) <= 0.95


@pytest.mark.parametrize(
    ("model", "row_count", "replicate_count"), [("formula", 12, 40), ("network", 300, 5), ("automatic", 200, 4)]
)
def test_prediction_intervals_cover_on_average(model, row_count, replicate_count):
    assert (
        0.85 <= measure_coverage(model, row_count, ["uniform", "skewed", "tied", "duplicated"], replicate_count) <= 0.95
    )


def test_parameter_intervals_cover():
    designs = ["uniform", "tied", "duplicated", "grouped"]
    assert 0.85 <= measure_coverage("formula", 100, designs, 60, "parameter_coverage") <= 0.95
