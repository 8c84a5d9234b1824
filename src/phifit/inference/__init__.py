"""Covariances, noise models and tests of a solved problem."""
