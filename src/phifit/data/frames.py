"""Named results as a data frame."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw

from phifit.graph.node import Array


def build_frame_like(columns: Mapping[str, Array], like: Any = None) -> Any:
    """Return `columns` as a data frame with the library and index of `like`, or of pandas if `like` is no frame."""
    template = nw.from_native(like, eager_only=True, allow_series=True, pass_through=True)
    has_template = isinstance(template, nw.DataFrame | nw.Series)
    frame = nw.from_dict(columns, backend=template.implementation if has_template else "pandas").to_native()
    if has_template and (index := nw.maybe_get_index(template)) is not None:
        frame.index = index
    return frame
