"""Distil the handwritten digits of Alpaydin and Kaynak to ten synthetic images.

The images and their targets are optimised so that the GP conditioned on them alone predicts the
whole training set: the kernel inducing points of Nguyen, Chen and Lee (2021).
"""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import widthwise as ww

images, digits = load_digits(return_X_y=True)
x, x_test, labels, test_labels = train_test_split(images / 8 - 1, digits, random_state=0)
y, net, optimizer = np.eye(10)[labels] - 0.1, ww.mlp(), optax.adam(0.03)


def predict_mean(support, inputs):
    return net.fit_posterior(*support, noise=1e-3).predict(inputs).mean


@jax.jit
def take_step(support, state):
    gradient = jax.grad(lambda support: ((predict_mean(support, x) - y) ** 2).mean())(support)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(support, updates), state


def compute_accuracy(support):
    return float(np.mean(predict_mean(support, x_test).argmax(axis=1) == test_labels))


first_of_each_class = np.argmax(y, axis=0)
support = x[first_of_each_class], y[first_of_each_class]
initial_accuracy, state = compute_accuracy(support), optimizer.init(support)
for _ in range(300):
    support, state = take_step(support, state)
accuracy = compute_accuracy(support)
print(f"Test accuracy: {initial_accuracy:.3f} from ten real images, {accuracy:.3f} from distilled")
