"""Finite networks follow the training curves of their infinite limit. It writes a PNG file."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import widthwise as ww
from widthwise.report.training_plots import plot_training_curves

x, x_test = np.random.default_rng(0).standard_normal((2, 20, 3))
y, y_test = np.sin(x[:, 0]) + x[:, 1], np.sin(x_test[:, 0]) + x_test[:, 1]
problem = ww.mlp(), x, y, x_test

learning_rate = ww.gradient_flow(*problem).max_learning_rate / 4
options = {"y_test": y_test, "learning_rate": learning_rate, "steps": 2 ** np.arange(9)}
predicted = ww.gradient_flow(*problem, **options)
measured = ww.descend(*problem, width=2048, ensemble_size=32, **options).curves

scores = np.abs(measured.test_loss - predicted.test_loss) / measured.test_loss_error
print(f"Final test loss {measured.test_loss[-1]:.4f}, predicted {predicted.test_loss[-1]:.4f}")
print(f"The test curves differ by at most {scores.max():.1f} standard errors")

figure, path = Figure(layout="constrained"), Path(tempfile.mkdtemp(), "training-curves.png")
plot_training_curves(figure.subplots(), predicted, measured)
figure.savefig(path)
print(f"The plot is in {path}")
