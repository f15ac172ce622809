"""A WideResNet, a transformer and a graph network in Neural Tangents, in float64."""

import data
import jax
import numpy as np
from neural_tangents import stax

jax.config.update("jax_enable_x64", True)


def add_branches(*branches):
    return stax.serial(stax.FanOut(len(branches)), stax.parallel(*branches), stax.FanInSum())


def build_wide_resnet():
    def convolve(size, stride=1):
        return stax.Conv(1, (size, size), (stride, stride), "SAME")

    def build_branch(stride):
        return stax.serial(stax.Relu(), convolve(3, stride), stax.Relu(), convolve(3))

    layers = [convolve(3)]
    for stride in (1, 2, 2):
        layers += [add_branches(build_branch(stride), convolve(1, stride))]
        layers += [add_branches(build_branch(1), stax.Identity())]
    return [*layers, stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1)]


def build_transformer():
    dense, norm = stax.Dense(1, 1.0, 0.1**0.5), stax.LayerNorm()
    attention = stax.GlobalSelfAttention(1, 1, 1, 1, W_key_std=2.0, W_query_std=2.0, b_std=0.1**0.5)
    branches = stax.serial(norm, attention), stax.serial(norm, dense, stax.Gelu(), dense)
    block = [add_branches(branch, stax.Identity()) for branch in branches]
    return [dense, *block * 2, norm, stax.GlobalAvgPool(), dense]


def build_graph_network():
    dense, aggregate = stax.Dense(1, 2**0.5, 0.1**0.5), stax.Aggregate(1, 0, 2)
    return [*[dense, aggregate, stax.Relu()] * 2, stax.GlobalAvgPool(), dense]


def prepare_kernel(name, n, kind, symmetric=False):
    builders = {"wide-resnet": build_wide_resnet, "transformer": build_transformer}
    layers = builders.get(name, build_graph_network)()
    kernel_fn = jax.jit(stax.serial(*layers)[2], static_argnames="get")
    x1, edges1 = data.make_architecture_inputs(name, n, 0)
    x2, edges2 = (None, edges1) if symmetric else data.make_architecture_inputs(name, n, 1)
    options = {} if edges1 is None else {"pattern": (edges1, edges2)}
    return lambda: np.asarray(kernel_fn(x1, x2, get=kind, **options))
