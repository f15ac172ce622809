"""Layers as a user would write them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import widthwise as ww


class CustomDense(ww.Layer):
    """A user's layer with weights and, if `has_skip`, an undeclared skip connection."""

    has_skip = False

    @property
    def traits(self):
        return ww.Traits(widths=1)

    def parameters(self, shape, widths):
        return ww.Parameter((shape[-1], widths[0]), 1 / shape[-1]), (*shape[:-1], widths[0])

    def forward(self, params, x):
        output = x @ params / np.sqrt(x.shape[-1], dtype=x.dtype)
        return output + x if self.has_skip else output

    def propagate(self, covariance):
        output = covariance.weighted(1.0, 0.0)
        skip = replace(covariance, gaussian=True)
        return jax.tree.map(jnp.add, output, skip) if self.has_skip else output


class CustomBlock(CustomDense):
    has_skip = True
