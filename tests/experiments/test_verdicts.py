"""Verdicts on claims."""

import numpy as np
import pytest

from widthwise import Measured
from widthwise.experiments.verdicts import (
    FAILS,
    HOLDS,
    UNRESOLVED,
    combine_verdicts,
    evaluate_claim,
)


@pytest.mark.parametrize(
    ("measured", "expected"),
    [
        (Measured(-2.05, 0.05), HOLDS),
        (Measured(-2.0, 0.5), UNRESOLVED),
        (Measured(-1.75, 0.05), UNRESOLVED),
        (Measured(-1.5, 0.1), FAILS),
        (Measured(-2.5, 0.1), FAILS),
        (Measured(np.nan, 0.1), UNRESOLVED),
        (-2.0, HOLDS),
        (None, UNRESOLVED),
    ],
)
def test_the_error_bar_decides_unless_chains_have_not_mixed(measured, expected):
    assert evaluate_claim("", "", measured, between=(-2.2, -1.8)).verdict == expected
    runs = [{"mixed": True}, {"mixed": False}]
    assert evaluate_claim("", "", measured, between=(-2.2, -1.8), runs=runs).verdict == UNRESOLVED


def test_the_overall_verdict_is_the_worst_of_the_papers_own_claims():
    holds, unresolved, fails = (evaluate_claim("", "", Measured(v, 1), above=0) for v in (5, 0, -5))
    assert combine_verdicts([holds, fails._replace(added=True)]) == HOLDS
    assert combine_verdicts([holds, unresolved]) == UNRESOLVED
    assert combine_verdicts([fails, unresolved]) == FAILS
