"""Layers for sequences and images. Channels come last."""

from phifit.features.convolution.filters import Conv1D, Conv2D
from phifit.features.convolution.pooling import AveragePool, Flatten, GlobalPool, MaxPool

__all__ = ["AveragePool", "Conv1D", "Conv2D", "Flatten", "GlobalPool", "MaxPool"]
