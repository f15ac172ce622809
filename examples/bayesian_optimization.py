"""Bayesian optimisation with a network of 32 units as the surrogate, by batch Thompson sampling."""

import numpy as np

import widthwise as ww


def evaluate_objective(x):
    return np.sin(3 * x) - (x - 0.3) ** 2 / 2


net, candidates = ww.mlp(1, "erf", weight_var=4.0, bias_var=2.0), np.linspace(-2, 2, 81)
x = np.array([-2.0, -0.7, 1.3, 2.0])
for iteration in range(2):
    post = ww.posterior(net, x, evaluate_objective(x), noise=0.01)
    # Each joint draw is one plausible network, and proposes its own maximum.
    draws = post.draw(candidates, 4, width=32, rtol=0.2, seed=iteration)
    x = np.append(x, candidates[draws.argmax(axis=1)])
    print(f"After {len(x)} evaluations, the best value is {evaluate_objective(x).max():.3f}")

regret = evaluate_objective(candidates).max() - evaluate_objective(x).max()
print(f"The regret is {regret:.3f}")
