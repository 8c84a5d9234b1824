"""Unique column names."""

from collections import Counter


def make_unique(names: list[str]) -> list[str]:
    """Number the columns from 1 if all `names` are empty. Otherwise name an empty one as pandas does.

    Examples
    --------
    >>> make_unique(["", ""]), make_unique(["", "x", "x"])
    (['1', '2'], ['Unnamed: 0', 'x (2)', 'x (3)'])
    """
    if not any(names):
        return [str(j + 1) for j in range(len(names))]
    names = [name or f"Unnamed: {j}" for j, name in enumerate(names)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({j + 1})" for j, name in enumerate(names)]
