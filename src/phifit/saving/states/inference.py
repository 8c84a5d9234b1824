"""The stored states of posteriors, noise models and calibration."""

import copy

from phifit.fitting.calibration.calibration import Calibration
from phifit.fitting.calibration.drift import DriftVariance
from phifit.fitting.calibration.epistemic_variance import EpistemicVariance, ExtrapolationVariance
from phifit.fitting.calibration.uncertainty import Uncertainty
from phifit.inference.block_posterior import BlockCovariance, BlockPosterior
from phifit.inference.covariance import Covariance
from phifit.inference.noise import ErrorQuantiles, NoiseModel
from phifit.inference.posterior import Posterior
from phifit.inference.target_variances import TargetVariances
from phifit.saving.state import State, map_keys

_POSTERIOR_KEYS = map_keys(
    "prediction theta parameters readout_features dispersion unpenalized_error target_variances "
    "residual_dof reduced_chi_square is_unidentifiable covariance_blocks"
)

STATES = [
    State("inference.TargetVariances", TargetVariances, map_keys("covariances dofs")),
    State(
        "inference.ExtrapolationVariance",
        ExtrapolationVariance,
        map_keys("slopes support widest_gaps effect_variances"),
    ),
    State(
        "inference.Calibration",
        Calibration,
        map_keys(
            "dispersions scales_leverage extra_variances is_discrete drift group_count "
            "epistemic_variance noise_models residual_dof target_limits optimization_variances"
        ),
    ),
    State("inference.Covariance", Covariance, map_keys("diagonal factor")),
    State(
        "inference.DriftVariance",
        DriftVariance,
        map_keys("date_range coefficients column_index random_walk_rates backtest_variances seasonal_variances"),
    ),
    State("inference.ErrorQuantiles", ErrorQuantiles, map_keys("levels values count")),
    State("inference.EpistemicVariance", EpistemicVariance, map_keys("ensemble posteriors extrapolation_variance")),
    State(
        "inference.NoiseModel",
        NoiseModel,
        map_keys("variance quantiles group_variance log_scale weight_log_scale epistemic_scale"),
    ),
    State("inference.BlockCovariance", BlockCovariance, map_keys("diagonal factor rows columns values")),
    State("inference.Posterior", Posterior, _POSTERIOR_KEYS),
    State("inference.BlockPosterior", BlockPosterior, _POSTERIOR_KEYS),
    State(
        "inference.Uncertainty",
        Uncertainty,
        map_keys(ensemble="_ensemble", task="_task", posterior="_posterior", calibration="_calibration"),
        derived=("sample", "_loaded"),
        before_save=copy.copy,  # copying calibrates, and omits the training rows
    ),
]
