"""Gradient flow, training with an optimizer, and finite networks at initialization."""
