"""The allocation of batches to terms, with samplers whose variance is known."""

import numpy as np
import pytest

from widthwise.core.monte_carlo import Deadline, StoppingCriterion
from widthwise.corrections.monte_carlo_route import TermEstimator, refine_estimates
from widthwise.corrections.route import ErrorTarget


def refine_two_terms(criterion, tolerance):
    """Return the estimators of two terms of cost 1 per sample, with deviations 1 and 4."""
    estimators = [
        TermEstimator(
            lambda key, scale=scale: np.random.default_rng(key).normal(0, scale, (2, 1, 50)),
            seed=[scale],
            size=10,
            cost=1,
        )
        for scale in (1, 4)
    ]
    target = ErrorTarget([1], lambda total: (tolerance, tolerance))
    refine_estimates(estimators, criterion, target, lambda fraction: None)
    return estimators


def test_batches_are_allocated_in_proportion_to_the_standard_deviation():
    # The cheapest solution of 1/a + 16/b = 0.2² is a = 125 and b = 500.
    counts = [estimator.batch_count for estimator in refine_two_terms(StoppingCriterion(), 0.2)]
    assert counts == pytest.approx([125, 500], rel=0.08)


@pytest.mark.parametrize(
    ("create_criterion", "expected_batch_count"),
    [
        (lambda: StoppingCriterion(max_samples=160), 32),
        (lambda: StoppingCriterion(max_cost=1600), 160),
        (lambda: StoppingCriterion(deadline=Deadline(1e-9)), 8),
    ],
    ids=["samples", "cost", "deadline"],
)
def test_each_limit_stops_an_estimate_that_misses_its_target(
    create_criterion, expected_batch_count
):
    estimators = refine_two_terms(create_criterion(), tolerance=1e-6)
    assert sum(estimator.batch_count for estimator in estimators) == expected_batch_count
