"""A transformer learns whether a token sequence of any length repeats its first token."""

import numpy as np

import widthwise as ww

rng = np.random.default_rng(0)
sequences = [rng.integers(4, size=rng.integers(2, 7)) for _ in range(500)]
y = np.array([1.0 if tokens[0] in tokens[1:] else -1.0 for tokens in sequences])
x = ww.Inputs.from_sequences(sequences)

post = ww.posterior(ww.transformer(2, vocabulary_size=4), x[:400], y[:400], noise=1e-3)
accuracy = np.mean(np.sign(post.predict(x[400:]).mean) == y[400:])
print(f"Accuracy {accuracy:.2f}")
