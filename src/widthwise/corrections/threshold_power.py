"""The exact route for one hidden layer of a threshold power, such as ReLU.

h and each s² of `widthwise.corrections.exact_route` are quadratic forms φᵀAφ. So all the
covariances follow from E[φ(p) φ(b) φᵀAφ] for each form A, joint point p and training point b, and
from E[φ(p)² φᵀAφ] for each test point. These sums over the four-point moments E φ(p)φ(a)φ(b)φ(c)
are the contractions of U in Eq. 11 and 12 of the finite-width paper.

Each task evaluates the moments of one point p with the sorted triples a ≤ b ≤ c, so each distinct
moment is computed once. The time is of order n⁴, and the memory of order n³.
"""

from itertools import combinations, permutations

import jax
import numpy as np
from jaxtyping import Float, Int

from widthwise.core.parallel import map_tasks, split_range
from widthwise.core.precision import use_precision
from widthwise.core.progress import ProgressCallback
from widthwise.core.resources import get_core_count, require_memory
from widthwise.corrections import dense_units, exact_route
from widthwise.corrections.exact_route import LastLayerMoments, TwoPointMoments
from widthwise.corrections.route import CorrectionRequest, ExpansionPoint, Points
from widthwise.layers.network import Sequential
from widthwise.numerics.four_point import PowerActivation, compute_correlations

_MOMENTS_PER_CHUNK = 2**15
# The relative rounding error of one four-point moment.
_MOMENT_RELATIVE_ERROR = 2e-16


class EnumerationRoute(exact_route.ExactRoute):
    """Sums over all four-point moments."""

    @classmethod
    def supports_network(cls, net: Sequential) -> bool:
        return exact_route.find_power_activation(net) is not None

    def estimate_cost(self, request: CorrectionRequest) -> float:
        moment_cost = self._power.cost + 6 * self._output_count
        return _count_moments(self._n, len(request.x_test)) * moment_cost

    def _compute_moments(self, x_test: Points, report: ProgressCallback) -> LastLayerMoments:
        problem, n, joint = self._problem, self._n, np.concatenate([self._problem.x, x_test])
        entries = n**3 * (2 + 2 * get_core_count()) + 4 * (self._output_count + 1) * n * len(joint)
        size = 8 * entries + dense_units.estimate_stack_bytes(n, len(x_test), depth=1)
        description = f"The exact correction for {n:,} training points"
        require_memory(size, description, 'Use method="monte-carlo".')
        with use_precision():
            point = problem.create_point(problem.kernel(x_test, problem.x))
            inputs = dense_units.compute_input_products(joint, n)
            products = dense_units.propagate_block(self._block, inputs)[1]
            means = jax.device_get(exact_route.compute_two_point_moments(point, products))
            sums = _FourPointSums(self._power, self._compute_design(joint), point)
            return sums.compute_moments(means, report)


class _FourPointSums:
    """The contractions of the four-point moments, for pre-activations `design` × g.

    The moments are evaluated at unit variances, and scaled afterwards since φ is homogeneous.
    """

    def __init__(self, power: PowerActivation, design: Points, point: ExpansionPoint) -> None:
        self._power, self._n = power, (n := point.n)
        self._weights, self._smoother = np.asarray(point.weights), np.asarray(point.smoother)
        variance = np.sum(design**2, axis=1)
        self._rho = compute_correlations(design @ design[:n].T, variance, variance[:n])
        self._scale = power.compute_scale(variance)
        self._triples = _list_sorted_triples(n)
        self._triple_indices = _index_triples(self._triples, n)
        self._rho_in_triples = np.array([self._rho[ij] for ij in combinations(self._triples, 2)])
        self._moment_count = _count_moments(n, len(design) - n)
        # The matrices A of h and of each s².
        s2_forms = self._weights.T[:, :, None] * self._weights.T[:, None]
        self._forms = np.concatenate([np.asarray(point.inverse)[None], s2_forms])
        self._forms *= np.outer(self._scale[:n], self._scale[:n])

    def compute_moments(self, means: TwoPointMoments, report: ProgressCallback) -> LastLayerMoments:
        """Return `means` together with the covariances."""
        n, scale, smoother = self._n, self._scale, self._smoother
        # E[φ(p) φ(b) × form], and E[φ(p)² × form] at the test points.
        sums = np.zeros((len(self._forms), len(scale), n))
        test_diagonal = np.zeros((len(self._forms), len(scale) - n))
        done_count = 0
        for p, (row, rest) in enumerate(map_tasks(self._sum_for_point, range(len(scale)))):
            if p < n:
                sums[:, p, : p + 1] += row
                sums[:, : p + 1, p] += row
                sums[:, : p + 1, : p + 1] += 2 * rest
            else:
                sums[:, p], test_diagonal[:, p - n] = row, rest
            done_count += _count_triples(min(p + 1, n))
            report(done_count / self._moment_count)
        sums *= np.outer(scale, scale[:n])
        residual = sums[:, n:] - smoother @ sums[:, :n]
        form_means = np.append(means.h, means.s2)[:, None, None]
        # The covariances of δs and of δ² with each form.
        delta_s = residual @ self._weights - form_means * means.delta_s
        delta2 = test_diagonal * scale[n:] ** 2 - form_means[:, 0] * means.delta2.T
        delta2 -= np.sum((sums[:, n:] + residual) * smoother, axis=2)
        covariances = delta_s[0], delta_s[1:].sum(axis=0), delta2[:1].T, delta2[1:].T
        return LastLayerMoments(means, *covariances, self._estimate_rounding_errors())

    def _estimate_rounding_errors(self) -> Float[np.ndarray, "2 n_test outputs"]:
        """Return the errors of both coefficients, which are large only if K̃ is nearly singular."""
        n, scale = self._n, self._scale
        delta = np.hypot(scale[n:], np.linalg.norm(self._smoother * scale[:n], axis=1))[:, None]
        s = np.linalg.norm(self._weights * scale[:n, None], axis=0)
        form_norms = np.linalg.norm(self._forms, axis=(1, 2))
        moment_error = _MOMENT_RELATIVE_ERROR * self._power.compute_moments(np.ones((6, 1)))
        error = moment_error * (form_norms.sum() + len(form_norms) / 2 * form_norms[0])
        return error * np.array([delta * s, delta**2 * np.ones_like(s)])

    def _sum_for_point(self, p: int) -> tuple[Float[np.ndarray, "forms size"], np.ndarray]:
        """Return E[φ(p) φ(b) × form] for each b, and the other sums that contain these moments.

        A training point takes the triples up to itself, and also returns their contribution to
        the sums in which it is inside the form. A test point also returns E[φ(p)² × form].
        """
        size = min(p + 1, self._n)
        moments = self._evaluate_with_triples(p, _count_triples(size))
        if p < self._n:
            # `compute_moments` puts p in each of the four positions in turn, which would count a
            # moment once for each time that p occurs in it.
            moments /= 1 + np.sum(self._triples[:, : len(moments)] == p, axis=0)
        cube = moments[self._triple_indices[:size, :size, :size]]
        forms = self._forms[:, :size, :size]
        row = np.tensordot(forms, cube, 2)
        if p < self._n:
            return row, np.tensordot(forms[:, p], cube, 1)
        (a, b), rho_p = np.tril_indices(size), self._rho[p]
        rho = np.array([np.ones(len(a)), rho_p[a], rho_p[b], rho_p[a], rho_p[b], self._rho[a, b]])
        moments = self._power.compute_moments(rho, self._moment_count)
        return row, forms[:, a, b] @ (moments * (1 + (a != b)))

    def _evaluate_with_triples(self, p: int, count: int) -> Float[np.ndarray, " triples"]:
        """Return the moments of point `p` with each of the first `count` triples."""
        moments, rho_p = np.empty(count), self._rho[p]
        for chunk in split_range(count, _MOMENTS_PER_CHUNK):
            rho = np.concatenate([rho_p[self._triples[:, chunk]], self._rho_in_triples[:, chunk]])
            moments[chunk] = self._power.compute_moments(rho, self._moment_count)
        return moments


def _count_triples(size: int) -> int:
    return size * (size + 1) * (size + 2) // 6


def _count_moments(n: int, test_count: int) -> int:
    """Return the number of distinct four-point moments in the sums."""
    triple_count = _count_triples(n)
    return triple_count * (n + 3) // 4 + test_count * (triple_count + n * (n + 1) // 2)


def _list_sorted_triples(size: int) -> Int[np.ndarray, "3 triples"]:
    """Return all a ≤ b ≤ c < `size`, ordered by c, so that those of a smaller size are a prefix."""
    pairs = np.array(np.tril_indices(size)[::-1])
    counts = [(c + 1) * (c + 2) // 2 for c in range(size)]
    leading_pairs = np.concatenate([pairs[:, :count] for count in counts], axis=1)
    return np.vstack([leading_pairs, np.repeat(np.arange(size), counts)])


def _index_triples(triples: Int[np.ndarray, "3 triples"], size: int) -> Int[np.ndarray, "n n n"]:
    """Return, for each (a, b, c) in any order, its index in `triples`."""
    indices = np.empty((size,) * 3, np.intp)
    for order in permutations(triples):
        indices[order] = np.arange(triples.shape[1])
    return indices
