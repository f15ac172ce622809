"""A graph network detects whether edges tend to join nodes with similar features."""

import numpy as np

import widthwise as ww

rng = np.random.default_rng(0)
y, features, edges = rng.choice([-1.0, 1.0], 200), [], []
for label in y:
    colors = rng.choice([-1.0, 1.0], rng.integers(10, 21))
    probability = 0.25 + 0.15 * label * np.outer(colors, colors)
    upper = np.triu(rng.random(probability.shape) < probability, 1)
    features.append(colors)
    edges.append(upper | upper.T)
graphs = ww.Inputs.from_sequences(features, edges)

post = ww.posterior(ww.gcn(2), graphs[:150], y[:150], noise=1e-4)
accuracy = np.mean(np.sign(post.predict(graphs[150:]).mean) == y[150:])
print(f"Accuracy {accuracy:.2f}")
