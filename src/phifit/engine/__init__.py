"""Executors that evaluate a graph over a dataset: native (Numba kernels on threads), NumPy, and GPU (JAX)."""
