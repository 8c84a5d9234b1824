"""The public function `import_onnx`, which reads and validates a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from phifit.extras import import_optional_dependency
from phifit.features.base import FeatureFunction, require_count
from phifit.features.imported import ImportedNetwork
from phifit.graph.node import Shape

_MAX_FILE_SIZE = 1 << 30  # bytes
_MIN_OPSET = 7  # older ones broadcast by other rules


def import_onnx(
    path: str | os.PathLike[str], *, output: str | None = None, input_shape: Sequence[int] | None = None
) -> FeatureFunction:
    """Read an ONNX model as a built feature function, whose weights can be fitted further.

    Parameters
    ----------
    path : str or path-like
        A model with one input, whose first axis is the batch. External data must lie in the file's directory.
    output : str, optional
        The name of the tensor to compute, which may be a hidden one. By default it is the first floating-point output.
    input_shape : sequence of int, optional
        The shape of one row, if the file leaves a length open.

    Returns
    -------
    FeatureFunction

    Raises
    ------
    ValueError
        If the file is malformed, or needs an unsupported operator, which the message names.

    Examples
    --------
    >>> import tempfile, onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 21]>
    ...     line (float[N, 1] x) => (float[N, 1] y) <float[1, 1] slope = {2.0}> { y = MatMul(x, slope) }'''
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     onnx.save(onnx.parser.parse_model(text), f"{directory}/line.onnx")
    ...     pf.import_onnx(f"{directory}/line.onnx")([3.0])
    array([[6.]])
    """
    import_optional_dependency("onnx", "onnx", "import_onnx")
    from phifit.importing.interpreter import Interpreter

    model = _load_model(Path(path))
    try:
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), _MIN_OPSET)
        if opset < _MIN_OPSET:
            raise ValueError(f"it has opset {opset}. Export it with opset {_MIN_OPSET} or later")
        interpreter = Interpreter(model.graph, opset)
        trace, logit_traces, weights = interpreter.trace_output(*_describe_input(model.graph, input_shape), output)
    except ValueError as error:
        raise ValueError(f"{path} cannot be imported: {str(error).rstrip('.')}.") from None
    return ImportedNetwork(trace, logit_traces, weights, f"import_onnx({Path(path).name!r})")


def _load_model(path: Path) -> Any:
    import onnx.inliner
    from google.protobuf.message import DecodeError

    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if (size := path.stat().st_size) > _MAX_FILE_SIZE:
        raise ValueError(f"{path} has {size:,} bytes, and the limit of an imported model is {_MAX_FILE_SIZE:,}.")
    try:
        model = onnx.load(path, "protobuf")  # which refuses external data outside the file's directory
        onnx.checker.check_model(model)
        return onnx.inliner.inline_local_functions(model)
    except (DecodeError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is not a valid ONNX model with its data in its own directory: {error}") from None


def _describe_input(graph: Any, input_shape: Sequence[int] | None) -> tuple[str, Shape, int]:
    """Return the input's name, the shape of a row, and the batch size, which is 0 if it is variable."""
    import onnx

    initializers = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in initializers]
    if len(inputs) != 1:
        raise ValueError(f"it must have one input, but has {[value.name for value in inputs]}")
    name, tensor_type = inputs[0].name, inputs[0].type.tensor_type
    type_name = onnx.TensorProto.DataType.Name(tensor_type.elem_type)
    if not (type_name.startswith("FLOAT") or type_name == "DOUBLE") or not tensor_type.shape.dim:
        raise ValueError(f"its input {name!r} must be a floating-point tensor with a batch axis, but is {type_name}")
    batch_size, *lengths = (max(axis.dim_value, 0) for axis in tensor_type.shape.dim)
    shape = tuple(lengths if input_shape is None else (require_count(n, "input_shape") for n in input_shape))
    if (
        not all(shape)
        or len(shape) != len(lengths)
        or any(a not in (0, b) for a, b in zip(lengths, shape, strict=True))
    ):
        expected = tuple(length or "any" for length in lengths)
        raise ValueError(f"its input {name!r} has rows of shape {expected}. Pass such a shape as input_shape")
    return name, shape, batch_size
