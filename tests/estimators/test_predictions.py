"""The calibration of class probabilities."""

import numpy as np
from scipy.special import expit

from tests.helpers import draw_normal
from widthwise.sklearn import NetworkClassifier


def test_probabilities_match_the_true_ones():
    """Ten training sets are pooled: sampling error moves even the true model's fit by 0.07."""
    x = draw_normal(2800, 3)
    truth = expit(2 * x[:, 0] - 1)
    labels = np.random.default_rng(1).random((10, 800)) < truth[:800]
    fits = (NetworkClassifier().fit(x[:800], y) for y in labels)
    predicted = np.array([fit.predict_proba(x[800:])[:, 1] for fit in fits])
    errors = predicted - truth[800:]
    assert np.abs(errors).mean() < 0.04
    for low in (0, 0.25, 0.5, 0.75):
        assert abs(errors[(low <= predicted) & (predicted < low + 0.25)].mean()) < 0.05


def test_random_labels_give_low_confidence():
    x, y = draw_normal(300, 3), np.random.default_rng(1).integers(3, size=300)
    assert (
        NetworkClassifier(noise=1e-6).fit(x, y).predict_proba(draw_normal(9, 3, seed=1)).max() < 0.5
    )
