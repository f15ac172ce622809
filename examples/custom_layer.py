"""A layer is its finite forward pass and its kernel rule. Random networks check the rule."""

import jax
import numpy as np

import widthwise as ww


class Gain(ww.Layer):
    """Multiplies every unit by a constant."""

    factor: float

    def forward(self, params, x):
        return self.factor * x

    def propagate(self, covariance):
        return covariance.map(lambda moment: self.factor**2 * moment)


net = ww.Sequential(ww.Dense(), Gain(3.0), ww.Erf(), ww.Dense())
x = np.array([[1.0, 0.0], [0.6, 0.8]])
theory = ww.kernel(net, x)

outputs = net.apply(net.init(jax.random.key(0), x, width=2000, outputs=2000), x)
measured = outputs @ outputs.T / 2000
print(f"Kernel:\n{theory}\nCovariance of one wide network's outputs:\n{measured}")
