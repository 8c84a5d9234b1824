"""Code generation from a fitted model's graph to ONNX, C or NumPy source."""

from phifit.exporting.file import export

__all__ = ["export"]
