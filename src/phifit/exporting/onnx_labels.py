"""Encoding of string labels as category codes in ONNX."""

import numpy as np

from phifit.data.columns import UNSEEN_CODE, Column
from phifit.exporting.columns import LABEL_WHITESPACE
from phifit.exporting.lowering import FLOAT64
from phifit.exporting.onnx_graph import OnnxGraphBuilder

ML_DOMAIN = "ai.onnx.ml"
LABEL_OPSETS = {"": 20, ML_DOMAIN: 2}  # the string operators need ONNX Runtime 1.17


def encode_labels(builder: OnnxGraphBuilder, column: Column, labels: str) -> str:
    """Return the value that holds the code of each of `labels`, ignoring leading and trailing whitespace."""
    for character in LABEL_WHITESPACE.replace(" ", ""):
        labels = _strip_character(builder, labels, character)
    labels = _strip_spaces(builder, labels)
    keys, values = zip(*column.label_codes.items(), strict=True)
    codes = builder.add_op(
        "LabelEncoder", labels, domain=ML_DOMAIN, keys_strings=keys, values_int64s=values, default_int64=UNSEEN_CODE
    )
    return builder.cast(codes, FLOAT64)


def _strip_character(builder: OnnxGraphBuilder, labels: str, character: str) -> str:
    """Split at `character` and keep the non-blank token, since ONNX has no strip. With several, keep the label."""
    terminated = builder.add_op("StringConcat", labels, builder.add_constant(character))  # guarantees one token
    tokens = builder.add_op("StringSplit", terminated, output_count=2, delimiter=character)
    has_text = builder.cast(builder.add_op("RegexFullMatch", tokens, pattern=f"(?s).*[^{LABEL_WHITESPACE}].*"), "int32")
    text = builder.add_op("GatherElements", tokens, builder.add_op("ArgMax", has_text, axis=1), axis=1)
    text_count = builder.add_op("ReduceSum", has_text, builder.add_constant([1], np.int64), keepdims=0)
    is_interior = builder.add_op("Greater", text_count, builder.add_constant(1, np.int32))
    return builder.add_op("Where", is_interior, labels, builder.reshape(text, ()))


def _strip_spaces(builder: OnnxGraphBuilder, labels: str) -> str:
    """StringSplit strips spaces with no delimiter and maxsplit=0. It returns no column if all labels are blank."""
    tokens = builder.add_op("StringSplit", labels, output_count=2, maxsplit=0)
    padded = builder.add_op("Concat", tokens, builder.expand(builder.add_constant(""), (1,)), axis=1)
    return builder.add_op("Gather", padded, builder.add_constant(0, np.int64), axis=1)
