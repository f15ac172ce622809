"""Testing a paper's claims against measurements with standard errors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from widthwise import Measured
from widthwise.experiments.statistics import Results, compute_ratio, fit_slope

HOLDS, FAILS, UNRESOLVED = "holds", "does not hold", "not resolved at this scale"
#: The half-width of the interval that is compared with a claim's range, in standard errors.
MARGIN = 2.0
# A distance has levelled off if it keeps this fraction of its value from one width to the next.
_MIN_PLATEAU_RATIO = 0.8


class ClaimResult(NamedTuple):
    """The outcome of testing one claim. The field names are keys of the results file.

    Attributes:
        claim: The statement that was tested.
        quantity: What was measured.
        value: The measurement, or None if there is none.
        error: Its standard error, or None.
        low: The lower limit that the claim implies, or None if it has none.
        high: The upper limit, or None.
        verdict: `HOLDS`, `FAILS` or `UNRESOLVED`.
        note: Why the verdict is `UNRESOLVED`, if the error bar is not the reason.
        added: True if the claim is not the paper's, so that the overall verdict ignores it.
        extrapolated_core_seconds: The CPU time of the runs that would resolve an unresolved claim,
            extrapolated from the measured ones. None if there is no such estimate.
    """

    claim: str
    quantity: str
    value: float | None
    error: float | None
    low: float | None
    high: float | None
    verdict: str
    note: str = ""
    added: bool = False
    extrapolated_core_seconds: float | None = None

    @property
    def measured_text(self) -> str:
        """The value and its error, both rounded to the error's second significant digit."""
        if self.value is None or self.error is None:
            return "not measurable"
        if self.error <= 1e-6 * abs(self.value):
            return f"{self.value:.3g}"
        decimals = 1 - math.floor(math.log10(self.error))
        # Adding 0 turns −0 into 0.
        value, error = (round(number, decimals) + 0 for number in (self.value, self.error))
        return f"{value:g} ± {error:g}"

    @property
    def expected_text(self) -> str:
        """The claimed range."""
        if self.low is None:
            return f"below {self.high:.3g}"
        return f"above {self.low:.3g}" if self.high is None else f"{self.low:g} to {self.high:g}"

    def mark_unresolved(self, note: str) -> Self:
        """Return the result with the verdict `UNRESOLVED`, for the reason in `note`."""
        return self._replace(verdict=UNRESOLVED, note=note)


type ClaimResults = Iterator[ClaimResult]


def evaluate_claim(
    claim: str,
    quantity: str,
    measured: Measured | float | None,
    *,
    between: tuple[float, float] | None = None,
    above: float | None = None,
    below: float | None = None,
    runs: Iterable[Results] = (),
    added: bool = False,
) -> ClaimResult:
    """Compare the interval of `MARGIN` standard errors around a measurement with a claimed range.

    The claim holds if the interval lies inside the range, and fails if it lies outside. Otherwise
    it is unresolved, so a noisy measurement confirms nothing.

    Args:
        claim: The statement to test.
        quantity: What was measured.
        measured: An estimate, an exact number, or None if no estimate could be made.
        between: The claimed range, if it has two limits.
        above: The claimed lower limit, if it is the only one.
        below: The claimed upper limit, if it is the only one.
        runs: The rows of the runs that the estimate comes from. If the chains of any have not
            mixed, its error is unreliable and the claim is unresolved.
        added: True if the claim is not the paper's.
    """
    low, high = between or (above, below)
    if isinstance(measured, int | float):
        measured = Measured(measured, 0.0)
    if measured is None or not all(map(math.isfinite, measured)):
        note = "too few measurements exceed twice their standard errors"
        return ClaimResult(claim, quantity, None, None, low, high, UNRESOLVED, note, added)
    value, error = map(float, measured)
    lower, upper = value - MARGIN * error, value + MARGIN * error
    minimum, maximum = -math.inf if low is None else low, math.inf if high is None else high
    verdict, note = UNRESOLVED, ""
    if not all(run["mixed"] for run in runs):
        note = "the chains have not mixed"
    elif minimum < lower and upper < maximum:
        verdict = HOLDS
    elif upper <= minimum or lower >= maximum:
        verdict = FAILS
    return ClaimResult(claim, quantity, value, error, low, high, verdict, note, added)


def require_plateau(result: ClaimResult, distances: Sequence[Measured]) -> ClaimResult:
    """Return the result of a claim that a distance tends to 0, which fails only on a plateau.

    Args:
        result: The outcome at the largest width.
        distances: The distance at each width, in increasing order of the widths.
    """
    ratio = compute_ratio(distances[-1], distances[-2]) if len(distances) > 1 else None
    has_plateau = ratio is not None and ratio.value - MARGIN * ratio.error > _MIN_PLATEAU_RATIO
    if result.verdict == FAILS and not has_plateau:
        return result.mark_unresolved("the distance has not levelled off at this width")
    return result


def compute_asymptotic_width(min_width: float, tolerance: float) -> int:
    """Return the width from which the slope of the GP's error is within `tolerance` of −2.

    The next order of the expansion makes that error about 1 / (N + `min_width`)², whose log-log
    slope differs from −2 by at most 2 `min_width` / N.
    """
    return math.ceil(2 * min_width / tolerance)


def evaluate_limiting_slope(
    claim: str, rows: Sequence[Results], width_key: str, tolerance: float
) -> ClaimResult:
    """Test that the squared distance from the GP tends to 1/N², at the two largest widths.

    The claim can hold from `min_width`, and can fail only from `compute_asymptotic_width`.

    Args:
        claim: The statement to test.
        rows: The runs in increasing order of width, with the entries "gp" and "min_width".
        width_key: The key of a row's width.
        tolerance: The claimed range is −2 ± `tolerance`.
    """
    runs, min_width = rows[-2:], rows[-1]["min_width"]
    result = evaluate_claim(
        claim,
        f"slope from width {runs[0][width_key]:,} to {runs[-1][width_key]:,}",
        fit_slope(list(runs), width_key, "gp"),
        between=(-2 - tolerance, -2 + tolerance),
        runs=runs,
    )
    asymptotic_width = compute_asymptotic_width(min_width, tolerance)
    is_premature_failure = result.verdict == FAILS and runs[0][width_key] < asymptotic_width
    if runs[-1][width_key] < min_width or is_premature_failure:
        return result.mark_unresolved(f"the limit needs widths from {asymptotic_width:,}")
    return result


def combine_verdicts(claims: Iterable[ClaimResult]) -> str:
    """Return the worst verdict among the claims that are the paper's own."""
    verdicts = {claim.verdict for claim in claims if not claim.added}
    return next((verdict for verdict in (FAILS, UNRESOLVED) if verdict in verdicts), HOLDS)
