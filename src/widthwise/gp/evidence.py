"""The kernel scale and the noise that maximise the evidence."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize_scalar

from widthwise.core.devices import Resident
from widthwise.core.errors import WidthwiseError
from widthwise.core.precision import use_precision
from widthwise.gp.regression import Targets
from widthwise.numerics import linalg

# The noise stays within these multiples of the kernel's mean diagonal.
_MIN_NOISE_RATIO, _MAX_NOISE_RATIO = 1e-6, 1e4
_GRID_SIZE = 241
# Targets share a ratio if each loses at most this much log evidence by it.
_MAX_EVIDENCE_LOSS = 0.5


class TargetSettings(NamedTuple):
    """The kernel scale and the noise of each target."""

    scales: Float[np.ndarray, " outputs"]
    #: Each target's noise divided by its scale.
    ratios: Float[np.ndarray, " outputs"]
    #: Up to a constant that depends only on the number of targets and points.
    log_evidence: float


class ScaleNoiseEvidence:
    """The evidence for the covariance `scale` × `kernel` + `noise` × I, by eigendecomposition.

    Args:
        kernel: The kernel matrix at scale 1, which may be overwritten.
        targets: The targets, one in each column.
        scale: The scale to keep, or None to fit it.
        noise: The noise variance to keep, or None to fit it. At least one must be None.
        noise_factors: Each point's multiple of `noise`. Default: 1.
    """

    def __init__(
        self,
        kernel: Float[Resident, "n n"],
        targets: Targets,
        scale: float | None,
        noise: float | None,
        noise_factors: Float[np.ndarray, " n"] | None = None,
    ) -> None:
        with use_precision():
            if noise_factors is not None:
                row_scales = noise_factors[:, None] ** -0.5
                kernel, targets = kernel * row_scales * row_scales.T, targets * row_scales
            self._mean_variance, self._scale = float(kernel.diagonal().mean()), scale
        if self._mean_variance == 0 or not targets.any():
            raise WidthwiseError(
                "The evidence has no maximum, because the kernel or the targets are all zero. "
                "Pass the noise and the readout variance explicitly."
            )
        with use_precision():
            eigenvalues, eigenvectors = linalg.decompose_symmetric(kernel)
            # The power spectrum of each target.
            self._powers = np.asarray(eigenvectors.T @ targets) ** 2
        self._eigenvalues, self._noise = np.maximum(np.asarray(eigenvalues), 0), noise

    def fit_shared_settings(self) -> tuple[float, float]:
        """Return one scale and one noise for all targets."""
        power = self._powers.mean(axis=1, keepdims=True)
        grid = np.log(self._build_ratio_grid(power))

        def compute_loss(log_ratio: float) -> float:
            return self._compute_profile(np.exp(log_ratio), power)[1].item()

        best = int(np.argmin([compute_loss(point) for point in grid]))
        bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        ratio = float(np.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x))
        scale = self._compute_profile(ratio, power)[0].item()
        return scale, scale * ratio if self._noise is None else self._noise

    def fit_target_settings(self) -> TargetSettings:
        """Return each target's own scale and noise.

        Targets with equal ratios can share a factorisation, so a greedy set cover selects
        few distinct ratios.
        """
        ratios = self._build_ratio_grid(self._powers)
        profiles = [self._compute_profile(ratio, self._powers) for ratio in ratios]
        scales, losses = map(np.array, zip(*profiles, strict=True))
        min_losses = losses.min(axis=0)
        losses -= min_losses
        assignments = np.full(self._powers.shape[1], -1)
        while (is_unassigned := assignments < 0).any():
            is_acceptable = (losses <= _MAX_EVIDENCE_LOSS) & is_unassigned
            total_losses = np.sum(losses * is_acceptable, axis=1)
            best = np.lexsort([total_losses, -is_acceptable.sum(axis=1)])[0]
            assignments[is_acceptable[best]] = best
        target_scales = scales[assignments, np.arange(len(assignments))]
        target_ratios = ratios[assignments] * (self._noise != 0)
        return TargetSettings(target_scales, target_ratios, -min_losses.sum())

    def _build_ratio_grid(self, powers: np.ndarray) -> np.ndarray:
        if (noise := self._noise) == 0:
            return np.array([1e-12 * self._mean_variance])
        # A given noise may be tiny beside the targets, and must not force a tiny scale.
        noise_ratio = noise / powers.mean(axis=0).max() / 100 if noise else np.inf
        min_ratio = min(_MIN_NOISE_RATIO, noise_ratio)
        return self._mean_variance * np.geomspace(min_ratio, _MAX_NOISE_RATIO, _GRID_SIZE)

    def _compute_profile(self, ratio: float, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each target's best scale at noise / scale = `ratio`, and its −log evidence."""
        variances = self._eigenvalues + ratio
        data_fits = (1 / variances) @ powers
        if self._scale is not None:
            scales = np.full_like(data_fits, self._scale)
        elif self._noise:
            scales = np.full_like(data_fits, self._noise / ratio)
        else:
            scales = data_fits / len(powers)
        # A target that is all zero has no best scale, and any ratio predicts it.
        is_zero, scales = scales == 0, np.where(scales > 0, scales, _MIN_NOISE_RATIO)
        losses = data_fits / scales + len(powers) * np.log(scales) + np.log(variances).sum()
        return scales, np.where(is_zero, 0, losses / 2)
