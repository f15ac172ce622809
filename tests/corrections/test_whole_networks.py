"""The route that samples whole networks: its control variate, and networks of sequences."""

import numpy as np
import pytest

import widthwise as ww
from tests.corrections.helpers import assert_moments_agree
from tests.helpers import assert_matches_extrapolation, draw_normal
from tests.inference.coupled_coefficients import CASES, X_TEST, X, Y
from widthwise.corrections import whole_networks


def test_the_control_variate_lowers_the_error_without_a_bias(monkeypatch):
    def compute_correction():
        post = ww.posterior(CASES["layernorm"].net, X, 0.3 * Y, noise=0.3)
        return post.correction(X_TEST, samples=200_000)

    controlled = compute_correction()
    monkeypatch.setattr(whole_networks, "_fit_control_weights", lambda *_: np.zeros(4))
    plain = compute_correction()
    assert_moments_agree(controlled, plain)
    assert controlled.mean_error < 0.8 * plain.mean_error


SEQUENCES = [draw_normal(length, 2, seed=index) for index, length in enumerate([3, 2])]
SEQUENCE_NETWORKS = {
    "rnn": ww.rnn(1, "relu", weight_var=1.5),
    "attention": ww.Sequential(
        ww.Dense(weight_var=2.0),
        ww.SelfAttention(1.0, bias_var=0.1),
        ww.GlobalAvgPool(),
        ww.Dense(),
    ),
}


@pytest.mark.parametrize(
    ("name", "row", "widths"), [("rnn", 0, (16, 24, 36, 54)), ("attention", 1, (24, 36, 54, 80))]
)
def test_sequence_networks_match_the_extrapolated_finite_posterior(name, row, widths):
    x, y = ww.Inputs.from_sequences(SEQUENCES), np.array([2.0, -2.0])
    assert_matches_extrapolation(
        SEQUENCE_NETWORKS[name], x, y, SEQUENCES[row][None], widths, 40_000
    )
