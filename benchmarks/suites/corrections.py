"""Exact and sampled 1/N corrections, against direct implementations of the same formulas."""

import time

import data
import numpy as np
from harness import create_limit_row, create_ratio_row, create_speedup_row, measure

import widthwise as ww

DIMENSION, NOISE = 16, 0.2


def make_problem(activation, n):
    """Return the network, x, y and 100 test inputs of the finite-width paper's Fig. 2."""
    x, y, x_test = data.make_quadratic_data(n, DIMENSION)
    readout_var = data.match_readout_variance(y, activation)
    net = ww.mlp(1, activation, weight_var=1.0, bias_var=0.0, readout_var=readout_var)
    return net, x, y[:, 0], x_test


def prepare_gp(activation, n):
    net, x, y, x_test = make_problem(activation, n)
    return lambda: ww.posterior(net, x, y, noise=NOISE).predict(x_test).mean


def prepare_exact(activation, n, rotate=False):
    """Fit and correct. Rotating and reordering the inputs changes only the rounding errors."""
    net, x, y, x_test = make_problem(activation, n)
    if rotate:
        rotation = np.linalg.qr(np.random.default_rng(1).standard_normal((DIMENSION,) * 2))[0]
        x, y, x_test = x[::-1] @ rotation, y[::-1], x_test @ rotation

    def call():
        correction = ww.posterior(net, x, y, noise=NOISE).correction(x_test, method="exact")
        return np.array([correction.mean, correction.variance])

    return call


def solve_gp(net, x, y, x_test):
    """Return the joint kernel, K̃⁻¹, the weights K̃⁻¹ y and the smoother K* K̃⁻¹."""
    kernel, n = ww.kernel(net, np.vstack([x, x_test])), len(x)
    inverse = np.linalg.inv(kernel[:n, :n] + NOISE * np.eye(n))
    return kernel, inverse, inverse @ y, kernel[n:, :n] @ inverse


def compute_cumulant(ab, ac, ad, bc, bd, cd):
    """Return the paper's Eq. E.1 and E.3 on the sphere, where L(x, x) = 1."""
    squares = ab**2 + ac**2 + ad**2 + bc**2 + bd**2 + cd**2
    pairs = (ab * cd) ** 2 + (ac * bd) ** 2 + (ad * bc) ** 2
    triangles = ab * ac * bc + ab * ad * bd + ac * ad * cd + bc * bd * cd
    loops = ab * cd * (ac * bd + ad * bc) + ac * ad * bc * bd
    return 4 * squares + 8 * pairs + 24 * triangles + 48 * loops


def prepare_explicit_tensor(n, jit):
    """Form the cumulant U and contract it with `einsum`, in NumPy or under `jax.jit`."""
    import jax

    net, x, y, x_test = make_problem("square", n)
    xp, readout_var = jax.numpy if jit else np, data.match_readout_variance(y, "square")

    def contract(gram, inverse, weights, smoother):
        train, test = gram[:n], gram[n:]
        train_triples = train[:, :, None], train[:, None], train[None]

        def compute_slice(row):
            return compute_cumulant(row[:, None, None], row[:, None], row, *train_triples)

        u = jax.vmap(compute_slice)(gram) if jit else np.array(list(map(compute_slice, gram)))
        u1 = u[n:] - xp.einsum("ta,abcd->tbcd", smoother, u[:n], optimize=True)
        test_pairs = test[:, :, None], test[:, None]
        u2 = compute_cumulant(1.0, *test_pairs, *test_pairs, train)
        u2 -= xp.einsum("tabc,tc->tab", u[n:] + u1, smoother, optimize=True)
        outer = xp.outer(weights, weights)
        mean = xp.einsum("tabc,ab,c->t", u1, outer - 3 * inverse, weights, optimize=True) / 6
        return xp.stack([mean, xp.einsum("tab,ab->t", u2, outer - inverse, optimize=True) / 2])

    function = jax.jit(contract) if jit else contract

    def call():
        with jax.enable_x64(True):
            gram = np.vstack([x, x_test]) @ x.T / DIMENSION
            return readout_var**2 * np.asarray(function(gram, *solve_gp(net, x, y, x_test)[1:]))

    return call


def prepare_sampled(n, samples):
    """The call returns the standard errors of the mean's and the variance's coefficients."""
    net, x, y, x_test = make_problem("relu", n)

    def call():
        correction = ww.posterior(net, x, y, noise=NOISE).correction(x_test, samples=samples)
        return np.array([correction.mean_error, correction.variance_error])

    return call


def prepare_plain_monte_carlo(n, samples, batch_size=2048):
    """Do the work of `prepare_sampled` without variance reduction."""
    import jax.numpy as jnp

    # The library's own compiler options and thread pool, so that only the estimators differ.
    from widthwise.core.compilation import task_jit
    from widthwise.core.parallel import map_tasks

    net, x, y, x_test = make_problem("relu", n)
    kernel, inverse, weights, smoother = solve_gp(net, x, y, x_test)
    factor = np.vstack([x, x_test]) * np.sqrt(data.match_readout_variance(y, "relu") / DIMENSION)
    mean_z = (weights @ kernel[:n, :n] @ weights - np.sum(inverse * kernel[:n, :n])) / 2

    @task_jit()
    def average_batch(normals):
        """Return the sampled terms: E[δ s (z − E z − h)], and its analogue for the variance."""
        phi = jnp.maximum(factor @ normals, 0)
        s, delta = weights @ phi[:n], phi[n:] - smoother @ phi[:n]
        h = jnp.sum(phi[:n] * (inverse @ phi[:n]), axis=0)
        score = (s**2 - h) / 2 - mean_z - h
        return jnp.stack([delta @ (s * score), delta**2 @ (score + s**2)]) / batch_size

    def sample_batch(seed):
        normals = np.random.default_rng(seed).standard_normal((DIMENSION, batch_size))
        return np.asarray(average_batch(normals))

    def call():
        batches = np.array(list(map_tasks(sample_batch, range(samples // batch_size))))
        return batches.std(axis=0) / np.sqrt(len(batches))

    return call


def prepare_deep_correction(n, samples=None):
    """Sample at depth 3, with 10 outputs and `n` test points. The call may override `samples`."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2 * n, 64)), rng.standard_normal((n, 10))
    posterior = ww.posterior(ww.mlp(3), x[:n], y, noise=0.1)

    def call(samples=samples):
        correction = posterior.correction(x[n:], samples=samples)
        return {"mean": correction.mean, "samples": correction.samples}

    return call


def prepare_marginal_cost(n):
    """The call returns the seconds per sample of the deep correction, without its fixed cost."""
    correct = prepare_deep_correction(n)

    def time_correction(samples):
        start = time.perf_counter()
        sample_count = correct(samples)["samples"]
        return np.array([time.perf_counter() - start, sample_count])

    def call():
        time_correction(1)
        seconds, sample_count = time_correction(24_576) - time_correction(1)
        return seconds / sample_count

    return call


def generate_quadratic_rows():
    label = "Exact quadratic, n = 110, with the fit"
    timing = measure(prepare_exact, 20, activation="square", n=110)
    for name, jit in (("U and einsum in NumPy", False), ("U and einsum under jit", True)):
        peer = measure(prepare_explicit_tensor, 1, n=110, jit=jit)
        yield create_speedup_row(label, timing, name, peer, 100, 1e-7)
    timing, gp = (measure(f, 2, activation="square", n=5000) for f in (prepare_exact, prepare_gp))
    label, ratio = "Exact quadratic, n = 5,000, with the fit", timing.warm_seconds / gp.warm_seconds
    yield create_ratio_row(f"{label}, over the GP's time", timing, gp, ratio, maximum=10)
    yield create_limit_row(f"{label}: memory", timing.peak_gb, 2, "GB")


def generate_relu_rows():
    label, timing = "Exact ReLU, n = 110", measure(prepare_exact, 1, activation="relu", n=110)
    yield create_limit_row(label, timing.first_seconds, 60, "s", str(timing))
    yield create_limit_row(f"{label}: memory", timing.peak_gb, 1, "GB")
    rotated = measure(prepare_exact, 0, activation="relu", n=110, rotate=True).result
    change = np.max(np.abs(timing.result - rotated).max(1) / np.abs(timing.result).max(1))
    yield create_limit_row(f"{label}: change with rotated inputs", change, 1e-6, "relative")


def generate_sampled_rows():
    timings = [
        measure(f, 2, n=110, samples=4_000_000)
        for f in (prepare_sampled, prepare_plain_monte_carlo)
    ]
    costs = np.transpose([np.mean(t.result**2, axis=1) * t.warm_seconds for t in timings])
    for (cost, plain), moment, target in zip(costs, ("mean", "variance"), (5, 1), strict=True):
        label = f"Sampled ReLU, n = 110, {moment}: squared error × seconds"
        reference = f"plain sampling, compiled, {plain:.3g}"
        yield create_ratio_row(label, f"{cost:.3g}", reference, plain / cost, minimum=target)
    half, full = (measure(prepare_marginal_cost, 0, n=n) for n in (500, 1000))
    label = "Sampled, n = 1,000, depth 3, 10 outputs: peak memory"
    yield create_limit_row(label, full.peak_gb, 2, "GB")
    label = "Its time per sample, over that at n = 500"
    times = f"{full.result * 1e6:.0f} µs", f"{half.result * 1e6:.0f} µs"
    yield create_ratio_row(label, *times, full.result / half.result, maximum=4)


def generate_rows(options):
    yield from generate_quadratic_rows()
    yield from generate_relu_rows()
    yield from generate_sampled_rows()
