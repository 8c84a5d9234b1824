"""The stored states of likelihoods, solver results and fitted members."""

import copy

from phifit.fitting.member import Member
from phifit.saving.state import State, declare_enum, map_keys
from phifit.solvers import likelihoods
from phifit.solvers.loop import Report, TerminationReason
from phifit.solvers.partial_fit_state import PartialFitState
from phifit.solvers.problem import Readout
from phifit.solvers.random_effects import VarianceComponents

_LIKELIHOOD_KEYS = map_keys("dispersion min_dispersion design_effect relative_design_effects lower_bounds")
_ROBUST_KEYS = _LIKELIHOOD_KEYS | map_keys("target_factors scale")
_NEGATIVE_BINOMIAL_KEYS = _LIKELIHOOD_KEYS | map_keys("shapes has_exposure")
_TWEEDIE_KEYS = _LIKELIHOOD_KEYS | map_keys("power pearson_ratio")

STATES = [
    State("likelihood.Gamma", likelihoods.Gamma, _LIKELIHOOD_KEYS),
    State("likelihood.GammaRate", likelihoods.GammaRate, _LIKELIHOOD_KEYS),
    State("likelihood.NegativeBinomial", likelihoods.NegativeBinomial, _NEGATIVE_BINOMIAL_KEYS),
    State("likelihood.NegativeBinomialRate", likelihoods.NegativeBinomialRate, _NEGATIVE_BINOMIAL_KEYS),
    State("likelihood.Tweedie", likelihoods.Tweedie, _TWEEDIE_KEYS),
    State("likelihood.TweedieRate", likelihoods.TweedieRate, _TWEEDIE_KEYS),
    State("likelihood.Huber", likelihoods.Huber, _ROBUST_KEYS),
    State("likelihood.Quantile", likelihoods.Quantile, _ROBUST_KEYS | map_keys("level smoothing_width")),
    State("likelihood.WeightedSquared", likelihoods.WeightedSquaredLoss, _LIKELIHOOD_KEYS | map_keys("target_weights")),
    State(
        "likelihood.MaskedSquared",
        likelihoods.MaskedSquaredLoss,
        _LIKELIHOOD_KEYS | map_keys("target_weights observed_fraction"),
    ),
    State("likelihood.MultiLabel", likelihoods.MultiLabel, _LIKELIHOOD_KEYS | map_keys("observed_fraction")),
    State(
        "likelihood.Custom",
        likelihoods.CustomLoss,
        _LIKELIHOOD_KEYS | map_keys("loss shift scale factor min_loss observed_fraction fill_values padding_indexes"),
    ),
    State("graph.TracedLoss", likelihoods.TracedLoss, map_keys("name nodes inputs")),
    State("likelihood.Logistic", likelihoods.Logistic, _LIKELIHOOD_KEYS),
    State("likelihood.Poisson", likelihoods.Poisson, _LIKELIHOOD_KEYS),
    State("likelihood.PoissonRate", likelihoods.PoissonRate, _LIKELIHOOD_KEYS),
    State("likelihood.Softmax", likelihoods.Softmax, _LIKELIHOOD_KEYS),
    State("likelihood.Squared", likelihoods.SquaredLoss, _LIKELIHOOD_KEYS),
    declare_enum(
        "solver.TerminationReason",
        TerminationReason,
        solved=TerminationReason.SOLVED,
        converged=TerminationReason.CONVERGED,
        early_stopping=TerminationReason.EARLY_STOPPING,
        max_iter=TerminationReason.MAX_ITER,
        max_time=TerminationReason.MAX_TIME,
        stalled=TerminationReason.STALLED,
        diverged=TerminationReason.DIVERGED,
        interrupted=TerminationReason.INTERRUPTED,
    ),
    State(
        "fit.Member",
        Member,
        map_keys(
            "name weight network report likelihood is_penalty_tuned "
            "partial_fit_state validation_rows variance_components"
        ),
        derived=("penalty", "score"),
    ),
    State(
        "solver.PartialFitState",
        PartialFitState,
        map_keys(
            "total_weight step_count adam_moments normal_equations converged_weight penalty_strengths",
            quadratic_loss="quadratic",
        ),
        derived=("unsaved_quadratic",),
        before_save=copy.copy,  # a copy omits the normal equations, which could reveal a target
    ),
    State(
        "solver.VarianceComponents",
        VarianceComponents,
        map_keys("indexes covariances dispersion deviance log_likelihood_offset log_determinant"),
    ),
    State("solver.Readout", Readout, map_keys("features", parameter_slice="span")),
    State(
        "solver.Report",
        Report,
        map_keys(
            "solver executor dtype reason detail history validation_history l2 seconds notes "
            "unrecorded_iteration_count is_small_fit",
            solver_rationale="choice",
        ),
    ),
]
