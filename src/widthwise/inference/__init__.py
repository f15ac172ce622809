"""Posteriors, the choice of method, tuning and comparison."""
