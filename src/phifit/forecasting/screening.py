"""Selection of the regressors' splines and interactions when there are too many to fit them all."""

from collections.abc import Sequence

import numpy as np

from phifit.features.combinators import Columns
from phifit.forecasting.anomalies import winsorize_series
from phifit.forecasting.period_search import compute_residuals
from phifit.forecasting.terms import DesignTerm, build_design, build_design_with_intercept
from phifit.graph.node import Array

# Fit time is quadratic in the feature count. This admits every term of four numeric regressors on hourly data.
MAX_OPTIONAL_FEATURES = 400
_MAX_ROWS = 6000  # trades the power of the score test for its time
_MIN_SCORE = 2.0  # in standard deviations under the null hypothesis


def select_terms(
    base_terms: Sequence[DesignTerm], regressor_terms: Sequence[DesignTerm], inputs: Array, z: Array
) -> list[DesignTerm]:
    """Return all linear `regressor_terms`, and the others that a forward score test selects within the budget."""
    optional = [term for term in regressor_terms if not isinstance(term.features, Columns)]
    if sum(term.width for term in optional) <= MAX_OPTIONAL_FEATURES:
        return list(regressor_terms)
    linear = [term for term in regressor_terms if isinstance(term.features, Columns)]
    # Random rows, since a fixed stride would alias with a season.
    rows = np.sort(np.random.default_rng(0).permutation(len(z) - 1)[:_MAX_ROWS])
    z = winsorize_series(z)
    null_designs = [build_design_with_intercept([*base_terms, *linear], inputs[index]) for index in (rows, rows + 1)]
    residuals = compute_residuals(np.concatenate([z[rows], z[rows + 1]]), np.vstack(null_designs))
    # Quasi-differences remove the stochastic trend, which would correlate with any slowly varying feature.
    earlier, later = np.split(residuals, 2)
    correlation = earlier @ later / (residuals @ residuals / 2 + 1e-300)
    residuals = compute_residuals(z[rows + 1] - correlation * z[rows], null_designs[1] - correlation * null_designs[0])

    def compute_score(term: DesignTerm, target: Array) -> tuple[float, Array]:
        features = build_design([term], inputs[rows + 1]) - correlation * build_design([term], inputs[rows])
        remainder = compute_residuals(target, features - features.mean(axis=0))
        statistic = len(rows) * (1 - remainder @ remainder / (target @ target + 1e-300))
        return (statistic - term.width) / np.sqrt(2 * term.width), remainder

    scores = np.array([compute_score(term, residuals)[0] for term in optional])
    selected_ids = {id(term) for term in linear}
    budget = MAX_OPTIONAL_FEATURES
    for index in np.argsort(-scores)[: np.sum(scores > _MIN_SCORE)]:
        term = optional[index]
        score, remainder = compute_score(term, residuals)
        if score > _MIN_SCORE and term.width <= budget:
            selected_ids.add(id(term))
            budget -= term.width
            residuals = remainder
    return [term for term in regressor_terms if id(term) in selected_ids]
