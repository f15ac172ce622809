"""Regression with error bars, on the diabetes data of Efron, Hastie, Johnstone and Tibshirani."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from widthwise.sklearn import NetworkRegressor

x, x_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
model = NetworkRegressor().fit(x, y)
mean, std = model.predict(x_test, return_std=True)  # std includes the noise

coverage = np.mean(np.abs(y_test - mean) < 1.96 * std)
print(f"First patient: {mean[0]:.0f} ± {std[0]:.0f}, observed {y_test[0]:.0f}")
print(f"R² {model.score(x_test, y_test):.2f}; the 95% intervals cover {coverage:.0%}")
