"""Format 1 to format 2, for posteriors, noise models and calibration."""

from typing import Any

import numpy as np

from phifit.saving.migration.entry import Entry


def migrate_entry(entry: Entry) -> None:
    match entry.source_tag:
        case "doubt.Beyond":
            entry.rename(
                "inference.ExtrapolationVariance", support="ends", widest_gaps="gaps", effect_variances="effects"
            )
        case "doubt.Calibration":
            entry.rename(
                "inference.Calibration",
                epistemic_variance="curve",
                noise_models="noises",
                residual_dof="freedom",
                target_limits="limits",
            )
            entry.add(is_discrete=False, drift=None, group_count=None, optimization_variances=0.0)
            likelihood = _find_leading_member(entry.source["curve"].source["ensemble"]).source["loss"]
            entry.add(scales_leverage=likelihood.source["dispersion"] is None)
            entry.add(extra_variances=np.zeros(len(entry.source["dispersions"])))
        case "doubt.Curve":
            entry.rename("inference.EpistemicVariance", extrapolation_variance="beyond")
        case "doubt.Noise":
            entry.rename("inference.NoiseModel", log_scale="shape")
            entry.add(weight_log_scale=None, group_variance=0.0, epistemic_scale=None)
            entry.drop("errors", "shares")
            entry.add(quantiles=_build_quantiles(entry.source["errors"], entry.source["shares"]))
        case "doubt.Posterior":
            entry.rename(
                "inference.Posterior",
                residual_dof="freedom",
                reduced_chi_square="misfit",
                is_unidentifiable="undetermined",
            )
            network = entry.source["network"].source
            entry.add(prediction=network["output"], theta=network["theta"])
            entry.add(parameters=tuple(slot.source["node"] for slot in entry.source["slots"]))
            entry.add(readout_features=None, unpenalized_error=None, target_variances=None)
            entry.drop("root", "network", "slots")
            entry.add(covariance_blocks=(_build_covariance(entry.source["root"]),))
        case "doubt.Uncertainty":
            entry.rename(
                "inference.Uncertainty",
                ensemble="_ensemble",
                task="_task",
                posterior="_posterior",
                calibration="_state",
            )


def _find_leading_member(ensemble: Entry) -> Entry:
    """Return the first member of the family with the largest total weight."""
    members: list[Entry] = list(ensemble.source["members"])
    family_weights: dict[str, float] = {}
    for member in members:
        name = member.source["name"]
        family_weights[name] = family_weights.get(name, 0.0) + member.source["weight"]
    return max(members, key=lambda member: family_weights[member.source["name"]])


def _build_quantiles(errors: Any, weights: Any) -> Entry:
    count = max(1, len(errors))
    levels = (np.cumsum(weights) - weights / 2)[: len(errors)] * (1 - 1 / count) + 0.5 / count
    return Entry("inference.ErrorQuantiles", {"levels": levels, "values": errors, "count": len(errors)})


def _build_covariance(factor: Any) -> Entry:
    """In format 1, a one-dimensional `factor` holds the standard deviations of a diagonal covariance."""
    if factor.ndim == 1:
        return Entry("inference.Covariance", {"diagonal": factor**2, "factor": np.zeros((len(factor), 0))})
    return Entry("inference.Covariance", {"diagonal": np.zeros(len(factor)), "factor": factor})
