"""Spellings and numeric codes of missing values."""

import re
from collections.abc import Iterable

import numpy as np

from phifit.graph.node import Array

MISSING = ""
MISSING_LABELS = frozenset({MISSING, "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "\\n"})
MISSING_NUMBERS = MISSING_LABELS | {
    "none", "nat", "n.a.", "missing", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...",
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
}  # fmt: skip

_REGIONS = frozenset({"EU", "EMEA", "APAC", "LATAM"})
_SENTINEL = re.compile(r"-9+(\.9+)?|-0\.99+|99+\.9+|999+|-1|-32768|-?(1|9\.9+\d*)e\+(2\d|3\d)")
_MIN_DISTINCT_VALUES = 4
_SPIKE_RATIO = 5  # of a code's count to the counts of the adjacent values


def select_missing_labels(labels: Iterable[str]) -> frozenset[str]:
    """Return the spellings of a missing value among `labels`. Beside regions such as "EU", "NA" is North America."""
    return MISSING_LABELS if _REGIONS.isdisjoint(labels) else MISSING_LABELS - {"na"}


def is_missing_label(label: str, spellings: frozenset[str] = MISSING_LABELS) -> bool:
    """Return whether `label` is one of the lower-case `spellings` in any letter case, except "Na", which is sodium."""
    return label.lower() in spellings and label != "Na"


def find_missing_code(values: Array) -> float | None:
    """Return an extreme such as -99.99 that is far from the other values, or far more frequent than adjacent ones.

    Examples
    --------
    >>> find_missing_code(np.array([315.7, -99.99, 317.4, 317.5])), find_missing_code(np.arange(-99.0, 5.0))
    (-99.99, None)
    """
    if not any(_is_sentinel(extreme.reduce(values)) for extreme in (np.fmin, np.fmax)):
        return None  # without the cost of sorting
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) < _MIN_DISTINCT_VALUES:
        return None
    for direction in (1, -1):
        code = float(distinct[::direction][0])
        lower, upper = np.quantile(distinct[::direction][1:], [0.01, 0.99])
        count, *adjacent_counts = counts[::direction][:4]
        if _is_sentinel(code) and (_is_distant(code, lower, upper) or count > _SPIKE_RATIO * max(adjacent_counts)):
            return code
    return None


def find_code_outside(values: Array, lower: float, upper: float) -> float | None:
    """Return an extreme such as -999 that is far outside the training range from `lower` to `upper`."""
    extremes = (float(extreme.reduce(values)) for extreme in (np.fmin, np.fmax))
    return next((code for code in extremes if _is_sentinel(code) and _is_distant(code, lower, upper)), None)


def _is_distant(code: float, lower: float, upper: float) -> bool:
    distance = max(lower - code, code - upper)
    return distance > (0.5 if code < -1 else 1) * (upper - lower) or (code <= -9 and lower >= 0)


def _is_sentinel(value: float) -> bool:
    return bool(_SENTINEL.fullmatch(f"{value:.7g}"))
