"""The accumulator of batch means and traces."""

import numpy as np

from tests.helpers import draw_normal
from widthwise.mcmc.history import ChainHistory
from widthwise.mcmc.transition import Block, DrawAverage


def test_the_history_stays_bounded_and_keeps_the_exact_moments():
    values, history = draw_normal(4096, 2, 3), ChainHistory()
    for value in values:
        average = DrawAverage(value, 0 * value, 0 * value, value, ())
        history = history.add_block(Block(average, {"loss": value}, value), 100)
    assert len(history.batches) <= 64
    assert history.traces["loss"].shape[1] <= 2048
    assert np.array_equal(history.traces["loss"], np.hstack(values)[:, :: history.trace_stride])
    assert 50 < len(history.positions) <= 100
    assert np.array_equal(
        np.stack(history.positions, 1), np.hstack(values)[:, :: history.position_stride]
    )
    means = np.array([batch.mean for batch in history.batches])
    within_batches = np.mean([batch.variance_of_means for batch in history.batches], axis=0)
    np.testing.assert_allclose(means.mean(axis=0), values.mean(axis=0))
    np.testing.assert_allclose(within_batches + means.var(axis=0), values.var(axis=0))
