"""Each example runs, and its variables have the values that it claims."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
# For each example, a predicate on its global variables.
CHECKS = {
    "error_bars": lambda v: 0.9 <= v["coverage"] <= 0.99,
    "wide_enough": lambda v: v["distance"] == pytest.approx(0.02, rel=0.2),
    "neural_ode_digits": lambda v: v["accuracy"] > 0.97,
    "wide_resnet_digits": lambda v: v["accuracy"] > 0.85,
    "transformer_tokens": lambda v: v["accuracy"] > 0.9,
    "rnn_forecast": lambda v: v["error"] < 0.2 * v["y"].std(),
    "graph_classification": lambda v: v["accuracy"] > 0.85,
    "training_curves": lambda v: v["scores"].max() < 4 and v["path"].stat().st_size > 0,
    "dataset_distillation": lambda v: v["accuracy"] > 0.9 > 0.75 > v["initial_accuracy"],
    "bayesian_optimization": lambda v: v["regret"] < 0.1,
    "equinox_ntk": lambda v: v["relative_error"] < 0.01,
    "custom_activation": lambda v: abs(v["prediction"].mean[0] - 0.3 - np.sin(1.2)) < 0.1,
    "custom_layer": lambda v: np.allclose(v["measured"], v["theory"], atol=0.08),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES_DIRECTORY.glob("*.py")))
def test_example_gives_its_claimed_result(name):
    assert CHECKS[name](runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py")))
