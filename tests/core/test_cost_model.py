"""Converting operation counts to seconds."""

import time

import numpy as np
import pytest

from widthwise.core import cost_model
from widthwise.core.resources import limit_blas_threads


def test_the_estimate_predicts_the_cpu_time_of_a_larger_matrix_product():
    matrix = np.ones((1000, 1000))
    with limit_blas_threads(1):
        start = time.thread_time()
        np.matmul(matrix, matrix)
        seconds = time.thread_time() - start
    assert 1 / 5 < cost_model.estimate_seconds(2e9, core_count=1) / seconds < 5


def test_work_is_divided_among_the_available_cores(monkeypatch):
    monkeypatch.setattr(cost_model, "measure_flops_per_second", lambda: 1e10)
    monkeypatch.setattr(cost_model, "get_core_count", lambda: 4)
    assert cost_model.estimate_seconds(2e11) == 5
    assert cost_model.estimate_seconds(2e11, core_count=1) == 20
    assert cost_model.exceeds_seconds(2e11, 4)
    assert not cost_model.exceeds_seconds(2e11, 6)


def test_short_work_takes_no_measurement(monkeypatch):
    monkeypatch.setattr(cost_model, "measure_flops_per_second", lambda: pytest.fail("measured"))
    assert not cost_model.exceeds_seconds(1e12, 3600)
    assert not cost_model.exceeds_seconds(1e30, float("inf"))
