"""Any function written with jax.numpy is an activation. Its kernel is integrated numerically."""

import jax.numpy as jnp
import numpy as np

import widthwise as ww


def snake(z):
    return z + jnp.sin(z) ** 2


x = np.linspace(-3, 3, 25)[:, None]
y = 0.5 * x[:, 0] + np.sin(2 * x[:, 0])

post = ww.posterior(ww.mlp(activation=snake), x, y, noise=0.01)
prediction = post.predict([[0.6], [4.0]])
print(prediction)
print("95% intervals:", *prediction.interval(0.95))
