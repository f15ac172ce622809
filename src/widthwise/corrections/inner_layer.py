"""The two parts of the term of a dense hidden layer before the last.

Such a layer's Δ reaches the final kernel as the D of `widthwise.corrections.sensitivity`. The
covariance with the score has most of the noise, and needs no product of D with a vector. The rest
needs several for each output, and far fewer units.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from widthwise.core.compilation import task_jit
from widthwise.corrections import dense_units
from widthwise.corrections.dense_units import UnitLaw, Units, UnitSampler
from widthwise.corrections.polynomial_control import PolynomialControl, QuadraticForm
from widthwise.corrections.route import Coefficient, ExpansionPoint, SharedCoefficient
from widthwise.corrections.sensitivity import Sensitivity, get_moments


class _ScoreControl(NamedTuple):
    """The polynomial control variate q for the score."""

    polynomial: PolynomialControl
    #: E[m′q] and E[v′q]
    shifts: tuple[Coefficient, SharedCoefficient]


class _ScoreCovariance(UnitSampler):
    """E[m′ℓ′] and E[v′ℓ′], for a hidden layer before the last."""

    sensitivity: Sensitivity
    #: ℓ′, before its mean is subtracted.
    score: QuadraticForm
    control: _ScoreControl | None

    @property
    def unit_cost(self) -> float:
        return self._count_cost(2, self.control is not None)

    def estimate_batch(self, normals: Units) -> tuple[Coefficient, Coefficient, Array]:
        (phi, squares), products = self.law.average_activations(normals), self.law.products
        n = self.point.n
        score = self.score.evaluate(phi) - self.score.compute_mean(products)
        fit = 0 if self.control is None else self.control.polynomial.evaluate(normals)
        weights = (score - fit) / len(score)
        diagonal = (squares - products.left) @ weights[:, None]
        cross = (phi * weights) @ phi[:n].T - products.cross * weights.sum()
        mean, variance = _compute_shifts(
            self.point, self.sensitivity, (diagonal, cross, diagonal[:n].T)
        )
        if self.control is not None:
            mean, variance = mean + self.control.shifts[0], variance + self.control.shifts[1]
        return mean, jnp.broadcast_to(variance, mean.shape), jnp.mean(score**2)


def _compute_shifts(
    point: ExpansionPoint, sensitivity: Sensitivity, change: Sequence[Array]
) -> tuple[Array, Array]:
    """Return m′ and v′ along a `change` of a layer's products."""
    kernel_change, diagonal = sensitivity.compute_linear_change(change)
    return point.differentiate_moments(kernel_change, diagonal[point.n :, 0])


@task_jit(3)
def _create_score(
    point: ExpansionPoint, law: UnitLaw, sensitivity: Sensitivity, has_control: bool
) -> tuple[QuadraticForm, _ScoreControl | None]:
    """Return ℓ′ before its mean is subtracted and, if `has_control`, its control variate."""
    gradient = (point.weights @ point.weights.T - point.output_count * point.inverse) / 2
    chi_row, chi_pair, _ = sensitivity.first[:, : point.n]
    score = QuadraticForm(gradient * chi_pair, 2 * jnp.sum(gradient * chi_row, 1, keepdims=True))
    if not has_control:
        return score, None
    polynomial, response = law.fit_control(score)
    return score, _ScoreControl(
        polynomial, _compute_shifts(point, sensitivity, get_moments(response))
    )


class _SecondDerivatives(UnitSampler):
    """E[½m″] and E[½v″ + m′²], for a hidden layer before the last.

    ½m″ is close to m′ times a slowly varying function of the unit, so m′ and m′q, whose means are
    known, are its control variates.
    """

    sensitivity: Sensitivity
    control: _ScoreControl | None

    @property
    def _probe_count(self) -> int:
        return 1 + self.point.output_count // 8

    @property
    def normal_count(self) -> int:
        return self.law.factor.shape[1] + self._probe_count * self.point.n

    @property
    def columns_per_unit(self) -> int:
        return self.point.output_count

    @property
    def unit_cost(self) -> float:
        product_count = 4 + 5 * self.point.output_count + 3 * self._probe_count
        return self._count_cost(product_count, self.control is not None)

    def estimate_batch(self, normals: Units) -> tuple[Coefficient, Coefficient, float]:
        point, products, n = self.point, self.law.products, self.point.n
        normals, probe_normals = jnp.split(normals, [self.law.factor.shape[1]])
        phi, output_count = self.law.activate(self.law.factor @ normals), point.output_count
        diagonal = phi**2 - products.left
        chi_row, chi_pair, chi_column = self.sensitivity.first

        def multiply_by_d(
            vectors: Float[Array, "n k #units"], select_rows: Callable[[Array], Array]
        ) -> Float[Array, "rows k units"]:
            result = phi[:, None] * jnp.tensordot(chi_pair, phi[:n, None] * vectors, 1)
            result = select_rows(result + diagonal[:, None] * jnp.tensordot(chi_row, vectors, 1))
            result += jnp.tensordot(select_rows(chi_column), diagonal[:n, None] * vectors, 1)
            return result - jnp.tensordot(select_rows(chi_pair * products.cross), vectors, 1)

        d_weights = multiply_by_d(point.weights[..., None], lambda joint: joint)
        mean_slope = point.compute_residual(d_weights)
        # ½v″ contains D K̃⁻¹ D for each test point. As in Hutchinson's estimator, random probe
        # vectors with covariance K̃⁻¹ replace that matrix.
        signs = jnp.sign(probe_normals).reshape(n, self._probe_count, -1)
        vectors = (
            jnp.tensordot(point.inverse, d_weights[:n], 1),
            jnp.tensordot(point.whitener, signs, (0, 0)),
        )
        residuals = multiply_by_d(jnp.concatenate(vectors, axis=1), point.compute_residual)
        controls = [mean_slope]
        if self.control is not None:
            polynomial, (shift, _) = self.control
            controls.append(mean_slope * polynomial.evaluate(normals) - shift[..., None])

        mean, variance = point.differentiate_moments(*self._average_curvature(phi, diagonal))
        mean -= _average_with_controls(residuals[:, :output_count], jnp.stack(controls))
        probed = jnp.mean(residuals[:, output_count:] ** 2, axis=(1, 2))[:, None]
        return mean, variance + jnp.mean(mean_slope**2, axis=2) - probed, 0.0

    def _average_curvature(self, phi: Units, diagonal: Units) -> tuple[Array, Array]:
        """Return the kernel's mean second-order change, and its test diagonal."""
        cross, squares, n = self.law.products.cross, self.law.products.left, self.point.n

        def average_outer(rows: Array, columns: Array) -> Float[Array, "joint n"]:
            return jnp.matmul(rows, columns[:n].T, precision="highest") / phi.shape[1]

        # All second moments come from the same units, so that they cancel exactly for close
        # inputs, where ReLU's curvature is large. That needs float64.
        row = jnp.mean(diagonal, axis=1, keepdims=True)
        row_row = jnp.mean(diagonal**2, axis=1, keepdims=True)
        row_column = average_outer(diagonal, diagonal)
        square_products = row_column + (squares + row) * squares[:n].T + squares * row[:n].T
        second_moments = [
            row_row,
            square_products - 2 * cross * average_outer(phi, phi) + cross**2,
            row_row[:n].T,
            average_outer(phi * diagonal, phi) - cross * row,
            row_column,
            average_outer(phi, phi * diagonal) - cross * row[:n].T,
        ]
        change, on_diagonal = self.sensitivity.compute_curvature(second_moments)
        return change, on_diagonal[n:, 0]


def _average_with_controls(
    values: Float[Array, "n_test outputs units"], controls: Float[Array, "k n_test outputs units"]
) -> Coefficient:
    """Return the mean of `values` over the units, less a regression on `controls` of mean 0.

    Each half of the units uses the coefficients of the other, so that the mean has no bias.
    """
    # Scaling keeps the normal equations within range.
    sizes = jnp.abs(controls).max(axis=(1, 2, 3), keepdims=True)
    halves = (controls / jnp.where(sizes > 0, sizes, 1)).reshape(*controls.shape[:-1], 2, -1)
    gram = jnp.einsum("jachu,kachu->hjk", halves, halves) + 1e-9 * jnp.eye(len(controls))
    overlap = jnp.einsum("kachu,achu->hk", halves, values.reshape(halves.shape[1:]))
    coefficients = jnp.linalg.solve(gram, overlap[..., None])[::-1, :, 0]
    return values.mean(axis=-1) - jnp.einsum("hk,kach->ac", coefficients, halves.mean(axis=-1)) / 2


def create_parts(
    point: ExpansionPoint, law: UnitLaw, sensitivity: Sensitivity, needs_only_score: bool
) -> list[UnitSampler]:
    """Return the parts of the layer's term, the cheaper first, or only the one that gives E ℓ′²."""
    has_control = point.n >= dense_units.MIN_POINTS_FOR_CONTROL and not needs_only_score
    score, control = _create_score(point, law, sensitivity, has_control)
    first = _ScoreCovariance(point, law, sensitivity, score, control)
    return (
        [first]
        if needs_only_score
        else [first, _SecondDerivatives(point, law, sensitivity, control)]
    )
