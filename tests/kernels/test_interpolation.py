"""Interpolated kernels against direct evaluation."""

from dataclasses import replace

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.kernels.matrix import Kernel
from widthwise.layers.shared_weights import refine_solvers

pytestmark = pytest.mark.optimised(False)


@pytest.mark.parametrize(
    ("net", "tolerance"),
    [(ww.mlp(80, bias_var=0), 1e-9), (ww.mlp(80), 1e-9), (ww.mlp(2, "tanh"), 1e-8)],
    ids=["relu", "relu-bias", "tanh"],
)
@pytest.mark.optimised(True)
def test_tables_agree_with_direct_evaluation_inside_and_outside_their_range(net, tolerance):
    x = (draw_normal(1000, 40) + 0.5) * np.linspace(0.5, 1, 1000)[:, None]
    x[1], x[2], x[3] = x[0], -x[0], 0
    outliers = np.concatenate([30 * x[:3], x[:3] / 30, x[:200] + 1e-3])
    interpolated = Kernel(net, x).create_plan(x, x)
    assert interpolated.table is not None
    direct = replace(interpolated, table=None)
    for rows in (x[:200], outliers):
        expected = direct.compute_block(rows, x[:300])
        scale = np.sqrt(np.outer(direct.compute_diagonal(rows), direct.compute_diagonal(x[:300])))
        assert np.all(
            np.abs(interpolated.compute_block(rows, x[:300]) - expected) <= tolerance * scale
        )


@pytest.mark.parametrize(
    "net", [ww.neural_ode(bias_var=0.1), ww.neural_ode(1.0, "erf")], ids=["relu", "erf"]
)
def test_an_odes_table_is_accurate_for_unnormalized_inputs_and_outliers(net):
    x = (draw_normal(700, 30) + 0.5) * np.linspace(0.4, 1, 700)[:, None]
    outliers = np.concatenate([x[:4], 8 * x[:4], x[:4] / 50, -x[:3], 0 * x[:1]])
    kernel = Kernel(net, x)
    kernel.create_plan(x, x)
    scale = np.sqrt(np.outer(kernel.compute_diagonal(outliers), kernel.compute_diagonal(x[:40])))
    interpolated = kernel.create_plan(x, x)
    assert interpolated.table is not None
    expected = ww.kernel(refine_solvers(refine_solvers(net)), outliers, x[:40])
    assert np.all(
        np.abs(interpolated.compute_block(outliers, x)[:, :40] - expected) <= 1e-6 * scale
    )
