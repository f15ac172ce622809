"""Tiny sizes and synthetic data for the experiments."""

from dataclasses import replace

import numpy as np

import widthwise as ww
from widthwise import Measured
from widthwise.experiments import EXPERIMENTS

# Shapes are equal wherever possible, since compilation takes most of the time.
TINY_CNN = {"points": 10, "tests": 2}
TINY_SIZES = {
    "learning-curves": {"dimensions": (4,), "noises": (1.0,), "draws": {2: 2, 256: 2}},
    "training-trace": {"steps": 20_000, "chains": 5, "width": 16, "step_size": 2e-4},
    "error-against-width": {"steps": {64: 60}, "points": 6, "rtol": 0.5},
    "nngp-not-ntk": {"widths": (16,), "steps": 1000, "chains": 2},
    "ergodicity": {"steps": 20_000, "chains": 5, "width": 16},
    "learning-rate": {"widths": (16,), "largest_step": 9e-4, "steps": 500, "chains": 2},
    "cnn-learning-rate": TINY_CNN | {"channels": 2, "steps": 200, "chains": 2},
    "cnn-few-images": TINY_CNN | {"steps": {2: 40}, "samples": 10},
    "cnn-more-images": TINY_CNN | {"steps": {2: 40}, "samples": 10},
    "cnn-against-lcn": {"channels": (2,), "draws": 20_000},
    "ode-gaussian": {"width": 8, "depth": 8, "draws": 400},
    "ode-convergence": {
        "draws": {8: 2000},
        "depths": (8,),
        "euler_depths": (8, 16),
        "times": (1, 2),
    },
    "ode-eigenvalues": {"widths": (32,), "depths": (8,), "times": (1,), "draws": 20},
    "ode-mnist": {"points": 25, "tests": 20, "widths": (16,), "steps": 60, "solver_steps": 1},
}


def build_tiny_cnn(bias_var=1.0):
    """Return a CNN for 32 × 32 images with one convolution, which has 2 × 2 positions."""
    variances = {"weight_var": 2.0, "bias_var": bias_var}
    convolution = ww.Conv((3, 3), stride=16, **variances), ww.ReLU(), ww.Flatten()
    return ww.Sequential(*convolution, ww.Dense(**variances), ww.ReLU(), ww.Dense(**variances))


def shrink_quick_scale(monkeypatch, name):
    """Replace an experiment's quick scale by its tiny sizes, and the paper's CNN by a tiny one."""
    monkeypatch.setattr(ww, "paper_cnn", build_tiny_cnn)
    experiment = EXPERIMENTS[name]
    tiny = replace(experiment.get_scales()[0], **TINY_SIZES[name])
    monkeypatch.setattr(experiment, "scales", (tuple(vars(tiny).values()), *experiment.scales[1:]))


def write_images(path, shape, class_count=10, image_count=40):
    """Write noisy copies of one random image per class, sorted by label, and return the path."""
    rng = np.random.default_rng(0)
    templates = rng.integers(200, size=(class_count, *shape))
    labels = np.arange(image_count) * class_count // image_count
    x, x_test = (templates[labels] + rng.integers(50, size=(image_count, *shape)) for _ in range(2))
    np.savez(
        path, x_train=x.astype("u1"), y_train=labels, x_test=x_test.astype("u1"), y_test=labels
    )
    return str(path)


def make_precise(value):
    """Return `value` with a relative standard error of 0.1%."""
    return Measured(float(value), abs(value) * 1e-3)
