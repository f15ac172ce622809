"""The empirical NTK of an Equinox model predicts how a gradient step changes its outputs."""

import equinox as eqx
import jax
import numpy as np

import widthwise as ww

model = eqx.nn.MLP(4, 3, width_size=256, depth=2, activation=jax.nn.gelu, key=jax.random.key(0))
x, x_test = np.random.default_rng(0).standard_normal((2, 20, 4))
y, learning_rate = np.sin(x[:, :3]), 1e-4


def apply(model, x):
    return jax.vmap(model)(x)  # An Equinox model takes one example.


print("Largest eigenvalue:", np.linalg.eigvalsh(ww.compute_empirical_ntk(apply, model, x))[-1])

ntk = ww.compute_empirical_ntk(apply, model, x_test, x, full=True)  # (20, 20, 3, 3)
predicted = learning_rate * np.einsum("ijab,jb->ia", ntk, y - apply(model, x))


@eqx.filter_jit
def take_step(model):
    gradient = eqx.filter_grad(lambda model: ((apply(model, x) - y) ** 2).sum() / 2)(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -learning_rate * g, gradient))


measured = apply(take_step(model), x_test) - apply(model, x_test)
relative_error = np.linalg.norm(measured - predicted) / np.linalg.norm(measured)
print(f"The NTK predicts the step to within {relative_error:.2%}")
