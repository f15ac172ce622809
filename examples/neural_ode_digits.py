"""A Neural ODE on the handwritten digits of Alpaydin and Kaynak, without training it."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import widthwise as ww
from widthwise.sklearn import NetworkClassifier

x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

model = NetworkClassifier(ww.neural_ode(time=1.0), preprocess="global").fit(x, y)
accuracy = model.score(x_test, y_test)
print(f"Accuracy {accuracy:.3f}")
print("The first test image's probabilities:", model.predict_proba(x_test[:1]).round(3))
