"""Gaussian-process regression on a `Solver`. It takes matrices, not networks."""
