"""The numeric encoding of input columns: numbers, then one-hot categories, then missing-value indicators."""

from phifit.data.cells import ColumnKind
from phifit.features.context import BuildContext
from phifit.features.scaled_tensor import ScaledTensor, concatenate_columns
from phifit.graph.elementwise import greater_equal
from phifit.graph.node import Node
from phifit.graph.sparse import scatter_add
from phifit.records import replace_fields


def encode_one_hot(code: Node, level_count: int) -> ScaledTensor:
    """Return the one-hot encoding of `code`. The negative code of an unseen category gives all zeros."""
    return ScaledTensor.from_scaled(scatter_add(greater_equal(code, 0), code, level_count))


def get_missing_indicators(x: ScaledTensor, context: BuildContext) -> list[ScaledTensor]:
    """Return the missing-value indicators of the input columns in `x`, as a list of at most one tensor."""
    indexes = [column.indicator_position for column in x.columns if column.indicator_position is not None]
    return [ScaledTensor.from_scaled(context.encoded_input.select_columns(indexes).z)] if indexes else []


def split_numeric_columns(x: ScaledTensor, context: BuildContext) -> tuple[ScaledTensor | None, list[ScaledTensor]]:
    """Return the numeric and date columns of `x`, if any, and the encodings of its categories and indicators."""
    if not x.columns:
        return x, []
    numeric_indexes = [i for i, column in enumerate(x.columns) if column.is_continuous]
    categories = [
        encode_one_hot(x.select_columns([i]).z, len(c.levels))
        for i, c in enumerate(x.columns)
        if c.kind is ColumnKind.CATEGORY
    ]
    numeric_part = x.select_columns(numeric_indexes) if numeric_indexes else None
    return numeric_part, categories + get_missing_indicators(x, context)


def encode_numeric(x: ScaledTensor, context: BuildContext) -> ScaledTensor:
    """Return `x` with categories one-hot encoded and missing-value indicators appended."""
    if not x.columns:
        return x
    numeric_part, encoded_parts = split_numeric_columns(x, context)
    return replace_fields(
        concatenate_columns([numeric_part, *encoded_parts] if numeric_part else encoded_parts), columns=()
    )


def require_numeric_columns(
    x: ScaledTensor, context: BuildContext, layer: object
) -> tuple[ScaledTensor, list[ScaledTensor]]:
    """Return the numeric and date columns and their indicators. Raise ValueError for a categorical column."""
    for column in x.columns:
        if column.kind is ColumnKind.CATEGORY:
            raise ValueError(
                f"{layer!r} needs numbers, but column {column.name!r} is a category. "
                "Select its input with Columns, and pass categories to OneHot, Embedding or Dense."
            )
    numeric_part, indicators = split_numeric_columns(x, context)
    assert numeric_part
    return numeric_part, indicators


def require_complete_columns(x: ScaledTensor, context: BuildContext, layer: object) -> ScaledTensor:
    """Return the input of user code, which is never imputed. Raise ValueError for text or missing values."""
    for column in x.columns:
        if column.kind is ColumnKind.EXCLUDED:
            raise ValueError(
                f"{layer!r} needs numbers, but column {column.name!r} is text. Select others with Columns."
            )
        if column.missing_count:
            raise ValueError(
                f"{layer!r} cannot take the {column.missing_count} missing values (NaN) of column {column.name!r}. "
                "Remove those rows or impute the values."
            )
    if context.is_building:
        context.update_columns(x.columns, is_required=True)
    return require_numeric_columns(x, context, layer)[0]
