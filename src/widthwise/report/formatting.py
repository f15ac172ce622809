"""Formatting results as text, for the terminal and the HTML report. It imports no Matplotlib."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from widthwise.inference.comparison import Comparison

_LABELS = {
    "r2": "R²",
    "rmse": "RMS error",
    "coverage": "95% coverage",
    "noise": "noise variance",
    "notes": "note",
    "gp_slope": "GP slope",
    "corrected_slope": "first-order slope",
}
_MAX_LIST_LENGTH = 20


def format_label(key: str) -> str:
    """Return the display name of a summary's JSON key."""
    return _LABELS.get(key, key.replace("_", " "))


def format_value(value: object) -> str:
    """Return a scalar or a list as short, printable text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        text = ", ".join(map(format_value, value[:_MAX_LIST_LENGTH])) or "none"
        omitted_count = len(value) - _MAX_LIST_LENGTH
        return f"{text}, and {omitted_count:,} more" if omitted_count > 0 else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    text = f"{value:,}" if isinstance(value, int) else str(value)
    # Escape control characters, so that text from a file cannot send terminal escape sequences.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def rescale_comparison(comparison: "Comparison", scale: float) -> "Comparison":
    """Return `comparison` with the squared distances of outputs multiplied by `scale`."""
    gp, corrected = (
        tuple(d._replace(value=d.value * scale**2, error=d.error * scale**2) for d in distances)
        for distances in (comparison.gp, comparison.corrected)
    )
    return replace(comparison, gp=gp, corrected=corrected)
