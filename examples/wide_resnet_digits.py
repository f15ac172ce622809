"""A WideResNet on the handwritten digits of Alpaydin and Kaynak, without training it."""

import numpy as np
from sklearn.datasets import load_digits

import widthwise as ww

digits = load_digits()
images, labels = digits.images[:400] / 8 - 0.6, digits.target[:400]
targets = np.eye(10)[labels] - 0.1

post = ww.posterior(ww.wide_resnet(10), images[:300], targets[:300], noise=1e-5)
accuracy = np.mean(post.predict(images[300:]).mean.argmax(axis=1) == labels[300:])
print(f"Accuracy {accuracy:.2f} from 300 images")
