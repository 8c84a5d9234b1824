"""Detects a later batch outside the range of the data that determined a basis's knots or centers."""

import numpy as np
from scipy.special import bdtrc

from phifit.data.sampling import draw_summary_sample
from phifit.data.schema import Schema
from phifit.engine.dataset import Dataset
from phifit.features.base import FeatureFunction
from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import ScaledTensor
from phifit.graph.node import Array

# A shuffled batch has a few rows beyond the first one's range, so a warning needs significantly more than this
# fraction of its rows beyond a margin. Smaller values would report slower drift, and also small first batches.
_MARGIN = 0.1  # of the range
_EXPECTED_FRACTION = 0.15
_SIGNIFICANCE = 1e-3
_FAR_MARGIN = 10.0  # a batch that lies wholly beyond it is reported however few its rows are


class CoverageContext(BuildContext):
    """A pass in which each basis checks its input range. `messages` collects a warning for each violation."""

    def __init__(self, rows: Dataset, schema: Schema) -> None:
        super().__init__(draw_summary_sample(rows, "X"), schema)
        self.messages: list[str] = []

    def check_range(self, basis: FeatureFunction, x: ScaledTensor, data_range: Array) -> None:
        values, weights = self.sample_values(x.raw)
        lower, upper = data_range
        excess = np.maximum(lower - values, values - upper) - 1e-6 * np.abs(upper) * (lower == upper)
        outside_fractions = np.average(excess > _MARGIN * (upper - lower), axis=0, weights=weights)
        p_values = bdtrc(np.rint(outside_fractions * len(values)).astype(int) - 1, len(values), _EXPECTED_FRACTION)
        is_far = (excess > _FAR_MARGIN * (upper - lower)).all(axis=0)
        for index in np.flatnonzero((p_values < _SIGNIFICANCE) | is_far)[:1]:
            name = f"column {x.columns[index].name!r}" if x.columns else f"input {index}"
            self.messages.append(
                f"{basis!r} was placed on earlier data, in which {name} spans [{lower[index]:.6g}, "
                f"{upper[index]:.6g}]. In this batch it spans [{values[:, index].min():.6g}, "
                f"{values[:, index].max():.6g}], and the basis cannot follow the target outside the earlier range. "
                "Shuffle the rows, or give positions that cover all batches."
            )


def diagnose_coverage(features: FeatureFunction, rows: Dataset, schema: Schema) -> list[str]:
    """Return a warning for each basis of the built `features` whose range misses many of the `rows`."""
    if all(getattr(part, "data_range", None) is None for _, part in features.walk_functions()):
        return []
    context = CoverageContext(rows, schema)
    features.build_output(context)
    return context.messages
