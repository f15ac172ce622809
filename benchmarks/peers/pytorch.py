"""The same workloads in PyTorch and BoTorch, in float64."""

import time

import data
import numpy as np
import torch


def prepare_kernel(n, depth):
    from botorch.models.kernels import InfiniteWidthBNNKernel

    x, function = torch.tensor(data.load_vectors(n)), InfiniteWidthBNNKernel(depth=depth).double()
    function.weight_var, function.bias_var = 2.0, 0.1

    def call():
        with torch.no_grad():
            return data.subsample_matrix(function(x).to_dense().numpy())

    return call


class LangevinNetwork:
    """One hidden layer, trained by the finite-width paper's Eq. 1 in a plain loop."""

    def __init__(self, arrays, width, variances, activation, noise, dt):
        self.x, self.y, self.x_test = map(torch.tensor, arrays)
        self.activation, self.temperature, self.dt = activation, 2 * noise, dt
        shapes = [(self.x.shape[1], width), (width, 1)]
        self.variances = [v / shape[0] for v, shape in zip(variances, shapes, strict=True)]
        self.weights = [
            (v**0.5 * torch.randn(shape, dtype=torch.float64)).requires_grad_()
            for v, shape in zip(self.variances, shapes, strict=True)
        ]

    def __call__(self, x):
        return self.activation(x @ self.weights[0]) @ self.weights[1]

    def step(self):
        gradients = torch.autograd.grad(((self(self.x) - self.y) ** 2).sum(), self.weights)
        with torch.no_grad():
            for w, gradient, variance in zip(self.weights, gradients, self.variances, strict=True):
                w.mul_(1 - self.temperature / variance * self.dt).add_(gradient, alpha=-self.dt)
                w.add_(torch.randn_like(w), alpha=(2 * self.temperature * self.dt) ** 0.5)


def prepare_langevin(width, steps):
    network = LangevinNetwork(data.make_quadratic_data(), width, (2.0, 2.0), torch.relu, 0.2, 1e-6)

    def call():
        for _ in range(steps):
            network.step()
        return network(network.x_test).detach().numpy()

    return call


def prepare_langevin_autocorrelation(name, seconds):
    """The call returns a lag in seconds, and the test outputs' mean squared change over it."""
    layers, activation, arrays, width, noise = data.make_sampling_problem(name)
    function = torch.square if activation == "square" else torch.relu
    network = LangevinNetwork(arrays, width, [v for _, v in layers], function, noise, 0.0)
    jacobian = torch.autograd.functional.jacobian(
        lambda w, a: (function(network.x @ w) @ a)[:, 0], tuple(network.weights)
    )
    rows = torch.cat([part.flatten(1) for part in jacobian], dim=1)
    # Half the step size at which training diverges.
    network.dt = 1 / (2 * torch.linalg.eigvalsh(rows @ rows.T)[-1].item())

    def call():
        outputs, start = [], time.perf_counter()
        for snapshot in range(1, 13):
            while time.perf_counter() - start < seconds * snapshot / 12:
                network.step()
            outputs.append(network(network.x_test).detach().numpy())
        after_burn_in = np.array(outputs[4:])
        return np.array([seconds / 6, np.mean((after_burn_in[2:] - after_burn_in[:-2]) ** 2)])

    return call
