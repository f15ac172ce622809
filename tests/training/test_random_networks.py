"""Networks at initialisation, with masks and with dropout."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import assert_within_errors, draw_normal

pytestmark = pytest.mark.optimised(False)


def test_masks_and_dropout_give_the_networks_kernel():
    # With one hidden layer, the mean is the kernel at any width.
    layers = ww.Dense(bias_var=0.5), ww.ReLU(), ww.Dropout(0.5), ww.GlobalAvgPool()
    net, sequence = ww.Sequential(*layers, ww.Dense()), draw_normal(3, 2)
    # The first two rows are equal, but are distinct examples with their own dropout masks.
    x = ww.Inputs.from_sequences([sequence[:2], sequence[:2], sequence])
    x.x[~x.mask] = np.nan
    expected = ww.kernel(net, x)
    assert expected[0, 0] > 1.3 * expected[0, 1]
    outputs = ww.initial_outputs(net, x, width=8, draws=4000, outputs=4)
    for samples in (ww.empirical_kernel(net, x, width=8, draws=4000), outputs @ outputs.mT / 4):
        assert_within_errors(samples.mean(0), samples.std(0) / len(samples) ** 0.5, expected)
