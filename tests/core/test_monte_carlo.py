"""The Monte Carlo accumulator, the stopping criterion and the deadline."""

import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import widthwise as ww
from widthwise.core.compilation import CompilationTimer, compilation_timer
from widthwise.core.monte_carlo import (
    Accumulator,
    Deadline,
    DeadlineExceededError,
    StoppingCriterion,
    enforce_deadline,
    estimate_mean_square,
    merge_moments,
)
from widthwise.core.progress import track_progress


@pytest.fixture
def current_time(monkeypatch):
    """Return a list whose only entry is the value of the deadline's clock."""
    value = [100.0]
    monkeypatch.setattr(
        "widthwise.core.monte_carlo.time", SimpleNamespace(monotonic=lambda: value[0])
    )
    return value


@pytest.mark.parametrize("offset", [0.0, 1e9])
def test_accumulator_matches_the_two_pass_mean_and_standard_error(offset):
    samples = np.random.default_rng(0).standard_normal((50, 2, 3))
    accumulator = Accumulator()
    for sample in samples + offset:
        accumulator.add_sample(sample)
    np.testing.assert_allclose(accumulator.mean - offset, samples.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(accumulator.standard_error, stats.sem(samples), rtol=1e-6)


def test_merged_moments_are_those_of_the_union():
    values = np.random.default_rng(0).exponential(size=10)
    first, second = ((part.mean(), part.var()) for part in (values[:7], values[7:]))
    assert merge_moments(first, second, 0.3) == pytest.approx((values.mean(), values.var()))


def test_the_mean_square_of_a_noisy_sum_has_no_bias_and_a_calibrated_error():
    rng, scale = np.random.default_rng(0), np.linspace(1, 3, 40)
    estimates = [
        estimate_mean_square([rng.normal(0.5, scale, (8, 40)), rng.normal(1.5, 6, (20, 40))])
        for _ in range(2000)
    ]
    values, errors = np.array(estimates).T
    # The plain mean square would be 4 + 2.3.
    assert values.mean() == pytest.approx(4, abs=0.1)
    assert 1 <= np.sqrt(np.mean(errors**2)) / values.std() < 1.25


def test_the_error_of_a_mean_square_is_that_of_leaving_out_each_replicate():
    term = np.random.default_rng(0).normal(1, 2, (6, 5))
    values = [estimate_mean_square([np.delete(term, index, 0)]).value for index in range(6)]
    assert estimate_mean_square([term]).error == pytest.approx(np.sqrt(5 * np.var(values)))


def test_nested_and_concurrent_compilation_counts_once():
    timer = CompilationTimer()
    for start, end in [(0, 1), (3, 4), (5, 6), (2, 7), (6, 9)]:
        timer.record_event("/jax/core/compile/jaxpr_trace_duration", start, end)
    timer.record_event("/jax/other", 10, 20)
    assert timer.seconds == 8


def test_a_deadline_can_exclude_compilation(current_time):
    deadline, initial_seconds = Deadline(100), compilation_timer.seconds
    jax.jit(lambda x: x + 1)(1.0)
    current_time[0] += 50
    compilation_seconds = compilation_timer.seconds - initial_seconds
    assert compilation_seconds > 0 and deadline.elapsed_seconds == 50
    assert deadline.exclude_compilation().elapsed_seconds == pytest.approx(50 - compilation_seconds)


@pytest.mark.parametrize(("step_count", "expected_seconds"), [(90, 90), (150, 101), (1000, 7)])
def test_work_that_cannot_finish_in_time_stops_early(current_time, step_count, expected_seconds):
    deadline, is_finished = Deadline(100), False
    try:
        with enforce_deadline(deadline, "The sum", "add less"), track_progress("Inner") as report:
            for step in range(step_count):
                current_time[0] += 1
                report((step + 1) / step_count)
        is_finished = True
    except DeadlineExceededError as error:
        assert "max_seconds=100; no partial result exists" in str(error)
    assert is_finished == (step_count < 100) and deadline.elapsed_seconds <= expected_seconds


def test_a_scaled_deadline_keeps_the_start_time(current_time):
    deadline, unlimited = Deadline(10), Deadline()
    current_time[0] += 6
    assert (deadline.remaining_seconds, deadline.has_expired) == (4, False)
    assert deadline.scale_limit(0.5).has_expired
    assert not unlimited.scale_limit(0.5).has_expired


@pytest.mark.parametrize(
    ("max_seconds", "max_samples", "expected"),
    [(None, None, 7), (1, None, math.inf), (None, 5, math.inf)],
)
def test_the_default_cost_limit_applies_only_without_other_limits(
    max_seconds, max_samples, expected
):
    criterion = StoppingCriterion.from_arguments(
        0.1, max_seconds, default_max_cost=7, max_samples=max_samples
    )
    assert criterion.max_cost == expected


def test_the_spent_fraction_is_that_of_the_nearest_limit(current_time):
    criterion = StoppingCriterion(None, Deadline(10), max_samples=100, max_cost=1000)
    current_time[0] += 2
    assert criterion.compute_spent_fraction(10, 100) == 0.2
    assert criterion.compute_spent_fraction(30, 100) == 0.3
    assert criterion.compute_spent_fraction(30, 400) == 0.4
    assert criterion.scale_limits(0.5).compute_spent_fraction(30, 400) == 0.8


@pytest.mark.parametrize(
    ("rtol", "max_seconds", "steps", "name"),
    [(0, None, None, "rtol"), (None, -1, None, "max_seconds"), (None, None, 2.5, "steps")],
)
def test_invalid_limits_raise_errors_that_name_the_argument(rtol, max_seconds, steps, name):
    with pytest.raises(ww.WidthwiseError, match=name):
        StoppingCriterion.from_arguments(
            rtol, max_seconds, default_max_cost=1, max_samples=steps, samples_name="steps"
        )
