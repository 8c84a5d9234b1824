"""The stored states of a `Forecaster` of many series."""

from phifit.forecasting.panel.bank import SeriesStates
from phifit.forecasting.panel.closures import Closures
from phifit.forecasting.panel.effects import SeriesEffects
from phifit.forecasting.panel.keys import SeriesKeys
from phifit.forecasting.panel.model import PanelModel
from phifit.forecasting.panel.predictor import PanelPredictor, SeriesFits
from phifit.forecasting.panel.recurring_dates import RecurringDates
from phifit.forecasting.panel.rows import PanelRows
from phifit.forecasting.panel.specification import PanelSpec
from phifit.forecasting.panel.transforms import SeriesTransforms
from phifit.saving.state import State, map_keys

STATES = [
    State("panel.Model", PanelModel, map_keys("keys predictor schedules schedule_indexes history_summary rows")),
    State("panel.Closures", Closures, map_keys("period cells is_closed start_times")),
    State("panel.Effects", SeriesEffects, map_keys("feature_means shared own variances")),
    State(
        "panel.Fits", SeriesFits, map_keys("transforms effects states last_times recent_means zero_runs corrections")
    ),
    State("panel.Keys", SeriesKeys, map_keys("names labels values codes")),
    State("panel.Predictor", PanelPredictor, map_keys("spec states fits closures variance_factors")),
    State("panel.RecurringDates", RecurringDates, map_keys("positions day_count")),
    State("panel.Rows", PanelRows, map_keys("history series offsets")),
    State("panel.Spec", PanelSpec, map_keys("encoder seasons adaptive_terms fixed_terms dropped_seasons")),
    State("panel.States", SeriesStates, map_keys("means variances noise anomaly_variances dof")),
    State("panel.Transforms", SeriesTransforms, map_keys("power shift unit floor is_power_free is_count is_sparse")),
]
