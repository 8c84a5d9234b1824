"""Likelihoods, penalties, the solvers, and the iteration loop that they share."""
