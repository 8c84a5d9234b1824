import importlib.util
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import phifit as pf

pytestmark = pytest.mark.filterwarnings("ignore:The history is too short")


def compute_coverage(model, times, y):
    lower, upper = model.predict_interval(times)
    return np.mean((lower <= y) & (y <= upper))


@pytest.fixture(scope="module")
def study():
    spec = importlib.util.spec_from_file_location(
        "calibration_series", Path(__file__).parents[2] / "benchmarks" / "calibration_series.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("design", ["uniform", "skewed", "tied", "duplicated", "dated"])
@pytest.mark.parametrize(("row_count", "seed_count"), [(12, 40), (300, 16)])
def test_simulation_study_covers_about_90_percent(study, design, row_count, seed_count):
    cells = [
        study.run_forecaster_cell(row_count, design, study.NOISES[seed % 4], seed, with_reference=False)
        for seed in range(seed_count)
    ]
    assert 0.85 < np.mean([cell["coverage"] for cell in cells]) < 0.96


@pytest.mark.parametrize("day_count", [120, 200, 300, 365, 520])
def test_short_history_of_a_yearly_season_is_covered(rng, day_count):
    days = pd.date_range("2022", periods=day_count + 180)
    coverages = []
    for phase in (0, 0.8, 1.6, 2.4, 4.5):
        truth = 100 + 30 * np.sin(2 * np.pi * np.arange(len(days)) / 365.25 + phase)
        y = rng.normal(truth, 2)
        model = pf.Forecaster().fit(days[:day_count], y[:day_count])
        coverages.append(compute_coverage(model, days[day_count:], y[day_count:]))
        if day_count >= 365:
            assert np.abs(model.predict(days[day_count:]) - truth[day_count:]).mean() < 2
    assert min(coverages) > 0.8


@pytest.mark.parametrize("phase", [0.8, 1.6, 4.3, 5.9])
def test_interval_covers_a_yearly_season_after_60_days(rng, phase):
    days = pd.date_range("2022", periods=240)
    samples = rng.normal(100 + 30 * np.sin(2 * np.pi * np.arange(240) / 365.25 + phase), 2, (20, 240))
    coverages = [compute_coverage(pf.Forecaster().fit(days[:60], y[:60]), days[60:], y[60:]) for y in samples]
    assert np.mean(coverages) > 0.8


def test_short_history_of_noise_keeps_a_narrow_interval(rng):
    days = pd.date_range("2022", periods=120)
    models = [pf.Forecaster().fit(days, y) for y in rng.normal(100, 1, (9, 120))]
    assert np.median([np.ptp(model.predict_interval(["2022-05-30"])) for model in models]) < 1.3 * 2 * 1.645


def test_interval_covers_a_short_integrated_random_walk(rng):
    series = 1000 + (rng.normal(0, 0.25, (150, 40)).cumsum(axis=1) + rng.normal(size=(150, 40))).cumsum(axis=1)
    steps = np.arange(40)
    models = [pf.Forecaster(periods=None).fit(steps[:32], y[:32]) for y in series]
    coverages = [compute_coverage(model, steps[32:], y[32:]) for model, y in zip(models, series, strict=True)]
    assert 0.85 < np.mean(coverages) < 0.95


def test_next_step_of_a_long_random_walk_has_a_gaussian_interval(rng):
    model = pf.Forecaster(periods=None, power=1).fit(np.arange(3000), rng.normal(size=3000).cumsum())
    assert np.ptp(model.predict_interval([3000], level=0.99)) == pytest.approx(2 * 2.576, rel=0.06)


def test_interval_covers_a_random_walk_of_400_days(rng):
    days = pd.date_range("2022", periods=490)
    walks = rng.normal(size=(20, 490)).cumsum(axis=1)
    assert (
        np.mean([compute_coverage(pf.Forecaster().fit(days[:400], y[:400]), days[400:], y[400:]) for y in walks]) > 0.8
    )


@pytest.mark.parametrize("new_level", [150, 50])
@pytest.mark.parametrize(
    ("frequency", "row_count", "shifted_count"),
    [("MS", 60, 1), ("MS", 60, 3), ("MS", 24, 3), ("D", 730, 5), ("h", 900, 6)],
)
def test_interval_includes_a_recent_level(rng, frequency, row_count, shifted_count, new_level):
    times = pd.date_range("2015", periods=row_count, freq=frequency)
    y = rng.normal(np.where(np.arange(row_count) < row_count - shifted_count, 100, new_level), 2)
    with pytest.warns(UserWarning, match="either outliers or a new level"):
        model = pf.Forecaster().fit(times, y)
    assert compute_coverage(model, model.future(12), new_level) == 1


@pytest.mark.parametrize("power", ["auto", 1, 0.5])
def test_forecast_at_the_floor_warns_and_has_an_interval(rng, power):
    balance = rng.normal(np.linspace(1000, 300, 100), 5)
    model = pf.Forecaster(power=power).fit(np.arange(100), balance)
    with warnings.catch_warnings(action="error"):
        model.predict_interval([110])
    with pytest.warns(UserWarning, match="floor of 0.*nonnegative=False"):
        lower, upper = model.predict_interval([400, 1000])
    assert (lower == 0).all()
    assert (upper > 1).all()


def test_noisy_downward_trend_crosses_zero_without_the_floor(rng):
    balance = rng.normal(np.linspace(1000, 300, 100), 5)
    assert pf.Forecaster(nonnegative=False).fit(np.arange(100), balance).predict([200]) == pytest.approx(-414, rel=0.3)


@pytest.mark.parametrize("zero_pattern", ["closed_days", "before_launch"])
def test_predictable_zeros_do_not_narrow_intervals(rng, zero_pattern):
    days = pd.date_range("2021", periods=800)
    is_active = days.day_of_week < 4 if zero_pattern == "closed_days" else np.arange(800) >= 400
    coverages = []
    for _ in range(10):
        y = is_active * rng.normal(100, 15, 800)
        model = pf.Forecaster().fit(days[:772], y[:772])
        rows = 772 + np.flatnonzero(is_active[772:])
        coverages.append(compute_coverage(model, days[rows], y[rows]))
    assert 0.85 < np.mean(coverages) < 0.96
