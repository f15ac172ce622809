"""How wide is wide enough for a network to behave like its infinite limit?"""

import numpy as np

import widthwise as ww

random = np.random.default_rng(0)
x, x_test = random.standard_normal((2, 40, 4))
y = x[:, 0] * x[:, 1]

post = ww.posterior(ww.mlp(), x, y, noise=0.1)
# The tolerance is the distance between the network's mean and the GP's, in posterior deviations.
required = post.estimate_required_width(x_test, tolerance=0.02)
print(required)

# Check the answer on the network of that width.
prediction, limit = post.predict(x_test, width=required.width), post.predict(x_test)
distance = np.sqrt(np.mean((prediction.mean - limit.mean) ** 2 / limit.variance))
print(f"At width {required.width}, the distance is {distance:.3f}")
