"""The model file: a fitted estimator as tensors and a JSON list of the objects that hold them."""

from phifit.saving.file import load, save

__all__ = ["load", "save"]
