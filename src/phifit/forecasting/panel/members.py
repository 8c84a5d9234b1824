"""The members of the filter bank: a quasi-random sample from the prior of the variances.

The ranges are log10 of ratios to the noise variance, for monthly data. They were chosen on the M1 competition and on
the training periods of other public sets, where moving one by a decade changed the mean error by under 1%.
"""

from dataclasses import replace

import numpy as np
from scipy.stats import qmc

from phifit.data.dates import YEAR
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.process_noise import RECENT, ProcessNoise
from phifit.forecasting.states import StateSpec
from phifit.forecasting.terms import TREND
from phifit.graph.node import Array

_MEMBER_COUNT = 64  # 128 were no more accurate, and time is proportional to this
_TRENDLESS_COUNT = 16  # members without a slope and with a slow level, as retail demand needs
_LEVEL_RANGE = (-1.0, 2.0)
_TRENDLESS_LEVEL_RANGE = (-3.5, -0.5)
_RECENT_RANGE = (-2.0, 0.7)
_DRIFT_RANGE = (-2.5, -1.8, -1.1, -0.4, 0.3, 1.0, 5.0)  # of a constant slope, by sextiles: some series are almost exact
_DAMPED_SLOPE_RANGE = (-4.5, -2.0, 0.3)
_SEASON_RANGE = (-2.0, 2.0)
_SEASON_CHANGE_RANGE = (-3.5, -0.7)
# The level is a random walk plus a process that reverts. These are ranges of the ratio of the second to the first, and
# time constants. With several rows a day, weather moves the level for a day or two.
_REVERSION_RANGE = (-2.5, -1.0, 2.0)
_REVERSION_CYCLES = 1.5
_WEATHER_RANGE = (-1.0, 1.0, 3.0)
_WEATHER_DAYS = 1.0
_NONSEASONAL_FRACTION = 0.2
_TRENDLESS_NONSEASONAL_FRACTION = 0.5
_DIFFUSE_VARIANCE = 1e4


def build_members(spec: PanelSpec, typical_length: float) -> tuple[StateSpec, Array]:
    """Return the states, with unit process variances, and the `members` of `run_filter_bank`."""
    cycle = _choose_cycle(spec, typical_length)
    points = qmc.Sobol(8, scramble=True, rng=0).random(_MEMBER_COUNT)
    members = [_build_member(spec, cycle, point, index >= _TRENDLESS_COUNT) for index, point in enumerate(points)]
    states = members[0][0]
    return replace(states, variances=np.ones(len(states.columns))), np.column_stack([column for _, column in members])


def _choose_cycle(spec: PanelSpec, typical_length: float) -> float:
    """Return the steps that correspond to a year of monthly data, which scale the rates of change."""
    axis = spec.encoder.time_axis
    year = np.clip(YEAR / axis.step if axis.is_dated else 1, 1, max(1, typical_length / 4))
    return float(max(year, spec.shortest_period or typical_length / 50))


def _build_member(spec: PanelSpec, cycle: float, point: Array, has_slope: bool) -> tuple[StateSpec, Array]:
    """Return the member at `point` of the unit cube, scaled to a one-step variance of about one."""
    level_u, recent_u, drift_u, slope_u, season_u, change_u, shape_u, reversion_u = point
    slowness = min(1, 12 / cycle)
    level = _interpolate(level_u, _LEVEL_RANGE if has_slope else _TRENDLESS_LEVEL_RANGE) * slowness ** (1 - level_u)
    recent = _interpolate(recent_u, _RECENT_RANGE)
    slope_unit = has_slope * (1 + level) * slowness / cycle
    slope_time = 3 * np.sqrt(cycle)
    recent_time = 1 + min(cycle, 12) / 3
    if spec.daily_season:
        reversion = ProcessNoise(RECENT, 1 / (_WEATHER_DAYS * spec.daily_season.period), 0.0)
    else:
        reversion = ProcessNoise(TREND, 1 / (_REVERSION_CYCLES * max(cycle, 2)), 0.0)
    walk = level / (1 + _interpolate(reversion_u, _WEATHER_RANGE if spec.daily_season else _REVERSION_RANGE))
    processes = [
        reversion,
        ProcessNoise(TREND, 0.0, 0.0),
        ProcessNoise(TREND, 0.0, 0.0, smoothing_rate=1 / slope_time),
        ProcessNoise(RECENT, 1 / recent_time, 0.0),
    ]
    variances = [
        level - walk,
        walk,
        2 * slope_time * slope_unit * _interpolate(slope_u, _DAMPED_SLOPE_RANGE),
        2 * recent / recent_time,
    ]
    weight_variances = [slope_unit * _interpolate(drift_u, _DRIFT_RANGE) * spec.span**2]
    if season := spec.adaptive_season:
        fraction = _NONSEASONAL_FRACTION if has_slope else _TRENDLESS_NONSEASONAL_FRACTION
        shape = (season.orders ** (-2 * shape_u)).repeat(2)
        shape *= 2 * (1 + level) * (season_u > fraction) / shape.sum()
        columns = tuple(range(1, 1 + len(shape)))
        processes.append(ProcessNoise(season.name, 0.0, 0.0, columns=columns, relative_variances=tuple(shape)))
        variances.append(_interpolate(change_u, _SEASON_CHANGE_RANGE) * min(1, 12 / season.period) * slowness)
        weight_variances += list(shape * _interpolate((season_u - fraction) / (1 - fraction), _SEASON_RANGE))

    states = StateSpec.from_terms(spec.adaptive_terms, processes, np.array(variances))
    rates = states.decay_rates
    prior = np.divide(states.variances / 2, rates, np.zeros(len(rates)), where=rates > 0)
    prior[: len(weight_variances) + 1] = *weight_variances, _DIFFUSE_VARIANCE * (1 + level + weight_variances[0] / 100)
    one_step_variance = 1 + (level + np.sqrt(level**2 + 4 * level)) / 2 + recent
    return states, np.concatenate([prior, states.variances, [1]]) / one_step_variance


def _interpolate(fraction: float, log_range: tuple[float, ...]) -> float:
    return float(10 ** np.interp(fraction, np.linspace(0, 1, len(log_range)), log_range))
