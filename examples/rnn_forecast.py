"""An RNN continues noisy oscillations, from histories of unequal length."""

import numpy as np

import widthwise as ww

rng = np.random.default_rng(0)
steps = [np.arange(rng.integers(10, 30)) for _ in range(400)]
series = [np.sin(rng.uniform(0.3, 1.2) * t + rng.uniform(0, 2 * np.pi)) for t in steps]
x = ww.Inputs.from_sequences(s[:-1] + 0.05 * rng.standard_normal(len(s) - 1) for s in series)
y = np.array([s[-1] for s in series])

prediction = ww.posterior(ww.rnn(2), x[:300], y[:300], noise=0.005).predict(x[300:])
error = np.sqrt(np.mean((prediction.mean - y[300:]) ** 2))
print(f"Root mean square error {error:.3f}, for targets with deviation {y.std():.3f}")
