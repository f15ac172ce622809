"""The sampler's workload with BlackJAX's NUTS, in float64."""

import time
from concurrent.futures import ThreadPoolExecutor

import blackjax
import data
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size

jax.config.update("jax_enable_x64", True)
CHAIN_COUNT = 2


def prepare_sampler(name, seconds, warmup_steps):
    """Run window-adapted NUTS on the weights. The result's keys are those of `suites.sampler`."""
    layers, activation, (x, y, x_test), width, noise = data.make_sampling_problem(name)
    function = jnp.square if activation == "square" else jax.nn.relu

    def extract_patches(kind, h):
        if kind == "conv":
            return jnp.concatenate([h[:, :-2], h[:, 1:-1], h[:, 2:]], axis=-1)
        return h.reshape(len(h), -1)

    def forward(weights, h):
        for index, ((kind, variance), w) in enumerate(zip(layers, weights, strict=True)):
            h = extract_patches(kind, function(h) if index else h) @ w * (variance / len(w)) ** 0.5
        return h

    def sample_prior(seed):
        rng, h, weights = np.random.default_rng(seed), x, []
        for (kind, _), size in zip(layers, [width] * (len(layers) - 1) + [1], strict=True):
            h = extract_patches(kind, h)
            weights.append(rng.standard_normal((h.shape[-1], size)))
            h = h @ weights[-1]
        return weights

    def compute_log_density(weights):
        squared_error = jnp.sum((forward(weights, x) - y) ** 2) / noise
        return -(squared_error + sum(jnp.sum(w**2) for w in weights)) / 2

    def run_chain(seed):
        start, key = time.perf_counter(), jax.random.key(seed)
        adaptation = blackjax.window_adaptation(blackjax.nuts, compute_log_density)
        (state, settings), _ = adaptation.run(key, sample_prior(seed), warmup_steps)
        nuts = blackjax.nuts(compute_log_density, **settings)

        @jax.jit
        def step(index, state):
            state = nuts.step(jax.random.fold_in(key, index), state)[0]
            return state, forward(state.position, x_test)[:, 0]

        jax.block_until_ready(step(0, state))
        sampling_start, outputs = time.perf_counter(), []
        while time.perf_counter() - sampling_start < seconds:
            state, output = step(len(outputs), state)
            outputs.append(np.asarray(output))
        return sampling_start - start, outputs

    def call():
        setup_times, chains = zip(
            *ThreadPoolExecutor().map(run_chain, range(CHAIN_COUNT)), strict=True
        )
        length = min(map(len, chains))
        outputs = np.array([outputs[:length] for outputs in chains])
        variance = outputs.var(axis=(0, 1), ddof=1)
        squared_error = variance / np.clip(
            np.abs(effective_sample_size(outputs)), 1, 2 * outputs[..., 0].size
        )
        cost = squared_error.mean() * seconds * length / np.mean(list(map(len, chains)))
        return {
            "setup_seconds": max(setup_times),
            "cost": cost,
            "mean": outputs.mean(axis=(0, 1)),
            "error": np.sqrt(squared_error),
            "variance": variance,
        }

    return call
