"""Gaussian expectations, quadrature, interpolation and the Goursat solver."""
