"""The exact route for one hidden layer with φ(z) = z², by Wick contractions.

A unit's pre-activations are z = F g, for standard normal g. So s and δ of
`widthwise.corrections.exact_route` are quadratic forms gᵀXg, and h is a sum of squares of such
forms. By Wick's (Isserlis's) theorem every moment is a sum of traces. For example, for forms x and
y with matrices X and Y,

    E[xy] = tr X tr Y + 2 tr XY

This evaluates Eq. 11 of the finite-width paper by matrix products, with no sum over four points.
"""

from functools import cached_property

import numpy as np
from jaxtyping import Float

from widthwise.core.parallel import split_range
from widthwise.core.progress import ProgressCallback, track_subtask
from widthwise.core.resources import require_memory
from widthwise.corrections import exact_route, route
from widthwise.corrections.exact_route import LastLayerMoments, TwoPointMoments
from widthwise.layers.network import Sequential

_ENTRIES_PER_CHUNK, _MAX_QUARTIC_ENTRIES = 2**17, 2**23
# The test points whose kernel is computed at a time.
_TESTS_PER_BLOCK = 4096

#: The matrices of several quadratic forms in g.
type _Forms = Float[np.ndarray, "_ rank rank"]
#: Rows of F, in a basis of dimension `rank`.
type _Design = Float[np.ndarray, "_ rank"]


class QuadraticRoute(exact_route.ExactRoute):
    """Reduces every moment to traces of matrices whose size is the rank of F."""

    def __init__(self, problem: route.CorrectionProblem) -> None:
        super().__init__(problem)
        # The dimension of g, after projection onto the training points and one test point.
        self._rank = rank = min(problem.x.shape[1], self._n) + 1
        # The number of squares in h, which is at most the dimension of the quadratic forms.
        self._square_count = min(self._n, rank * (rank + 1) // 2)

    @classmethod
    def supports_network(cls, net: Sequential) -> bool:
        power = exact_route.find_power_activation(net)
        return power is not None and not power.is_thresholded

    def estimate_cost(self, request: route.CorrectionRequest) -> float:
        return self._count_multiplications(len(request.x_test))

    @np.errstate(over="ignore", invalid="ignore")
    def compute_score_variance(self) -> float | None:
        """Return the variance of ½(|s|² − C h), from the covariances of the squares in it."""
        if self._count_multiplications(self._square_count) > self._problem.min_sampling_cost:
            return None
        wick, output_count = self._contractions, self._output_count
        total = wick.compute_moments(wick.s_forms)[-1].sum()
        for rows in self._split_forms(self._square_count):
            *_, with_h, with_s2 = wick.compute_moments(_build_forms(wick.points, wick.root[rows]))
            total += output_count**2 * with_h.sum() - 2 * output_count * with_s2.sum()
        return route.require_no_overflow(self._scale * max(float(total) / 4, 0.0))

    def _compute_moments(self, x_test: route.Points, report: ProgressCallback) -> LastLayerMoments:
        problem, wick, chunks = self._problem, self._contractions, []
        train = self._project_inputs(problem.x)
        for block in split_range(len(x_test), _TESTS_PER_BLOCK):
            tests = self._project_inputs(x_test[block])
            with track_subtask(report, block.start / len(x_test), block.start / len(x_test)):
                smoother = problem.process.solver.solve(
                    problem.kernel(x_test[block], problem.x).T
                ).T
            for rows in self._split_forms(len(tests)):
                squares = tests[rows, :, None] * tests[rows, None]
                chunks.append(wick.compute_moments(squares - _build_forms(train, smoother[rows])))
                report((block.start + rows.stop) / len(x_test))
        delta_s, delta2, *rest = map(np.concatenate, zip(*chunks, strict=True))
        means = TwoPointMoments(delta_s, delta2, wick.h, wick.s2, rest[0], rest[1])
        return LastLayerMoments(means, *rest[2:])

    def _count_multiplications(self, form_count: int) -> float:
        n, rank, squares = self._n, self._rank, self._square_count
        per_form = rank**4 if _is_quartic_cheaper(squares, rank) else squares**2 * (2 * rank + 50)
        per_form += (n + 2 * squares + 4 * self._output_count * rank) * rank**2
        return n * n * (squares + form_count) + (form_count + self._output_count) * per_form

    def _split_forms(self, form_count: int) -> list[slice]:
        """Return chunks of forms whose intermediate arrays fit in the cache."""
        rank, squares = self._rank, self._square_count
        gram_size = 0 if _is_quartic_cheaper(squares, rank) else squares**2
        return split_range(form_count, max(_ENTRIES_PER_CHUNK // (gram_size + self._n * rank), 1))

    @cached_property
    def _basis(self) -> Float[np.ndarray, "p n"]:
        return np.linalg.qr(self._compute_design(self._problem.x).T)[0]

    def _project_inputs(self, x: route.Points) -> _Design:
        """Return F at `x`. With more than n + 1 columns, it is reduced to that many.

        Those are the coordinates in the span of the training rows, and the norm of the remainder.
        """
        if (design := self._compute_design(x)).shape[1] == self._rank:
            return design
        inside = design @ self._basis
        return np.column_stack([inside, np.linalg.norm(design - inside @ self._basis.T, axis=1)])

    @cached_property
    def _contractions(self) -> "_WickContractions":
        process, n, rank, squares = self._problem.process, self._n, self._rank, self._square_count
        size = 8 * (4 * n * squares + 3 * squares**2 + self._output_count * rank * (n + 6 * rank))
        require_memory(size, f"The exact correction for {n:,} training points", "Use fewer points.")
        design, whiten = self._project_inputs(self._problem.x), process.solver.solve_triangular
        s_forms = _build_forms(design, process.weights.T)
        if squares == n:
            return _WickContractions(s_forms, design, whiten(np.eye(n)).astype(np.float64))
        points, combinations = _polarize_design(design)
        root = np.linalg.qr(whiten(combinations).astype(np.float64), mode="r")
        return _WickContractions(s_forms, points, np.asarray(root))


class _WickContractions:
    """The moments of s and h with any further quadratic form.

    Args:
        s_forms: The matrix of s for each output.
        points: Rows of F, at which φ is evaluated.
        root: A matrix such that h = |`root` φ(`points`)|².
    """

    def __init__(self, s_forms: _Forms, points: _Design, root: Float[np.ndarray, "m m"]) -> None:
        self.s_forms, self.points, self.root = s_forms, points, root
        self._inverse, gram = root.T @ root, points @ points.T
        self._variances = gram.diagonal().copy()
        # The core of a squared form z² is Z tr Z + 2Z². Its trace is E z².
        self._h_core = _build_forms(points, self._inverse @ self._variances)
        self._h_core += 2 * points.T @ (self._inverse * gram) @ points
        self._s2_cores = _compute_traces(s_forms)[:, None, None] * s_forms + 2 * s_forms @ s_forms
        self.h, self.s2 = np.trace(self._h_core), _compute_traces(self._s2_cores)
        self._solved_phi_s = self._compute_phi_moments(s_forms) @ self._inverse

    def compute_moments(self, deltas: _Forms) -> tuple[Float[np.ndarray, "count _"], ...]:
        """Return the fields with δ of `TwoPointMoments` and `LastLayerMoments`, in order."""

        def contract_with_delta(forms: _Forms) -> Float[np.ndarray, "count 1"]:
            return np.sum(deltas * forms, axis=(1, 2))[:, None]

        s_forms, traces = self.s_forms, _compute_traces(deltas)[:, None]
        delta_phi, gamma_h = self._compute_phi_moments(deltas), self._compute_gamma_h(deltas)
        cov_delta_s_s2, cov_delta2_s2 = np.zeros((len(deltas), len(s_forms))), []
        for s, core in zip(s_forms, self._s2_cores, strict=True):
            # As `gamma_h`, for Cov(xδ, s²).
            direct = _compute_inner_products(deltas, s[None])[:, :, None] * s
            gamma_s2 = _contract_with_core(deltas, core) + 8 * direct + 16 * s @ deltas @ s
            cov_delta_s_s2 += _compute_inner_products(gamma_s2, s_forms)
            cov_delta2_s2.append(contract_with_delta(gamma_s2))
        return (
            traces * _compute_traces(s_forms) + 2 * _compute_inner_products(deltas, s_forms),
            traces**2 + 2 * contract_with_delta(deltas),
            delta_phi @ self._solved_phi_s.T,
            np.sum((delta_phi @ self._inverse) * delta_phi, axis=1, keepdims=True),
            _compute_inner_products(gamma_h, s_forms),
            cov_delta_s_s2,
            contract_with_delta(gamma_h),
            np.hstack(cov_delta2_s2),
        )

    def _compute_phi_moments(self, forms: _Forms) -> Float[np.ndarray, "count squares"]:
        """Return E[form × φ] at each of the points."""
        values = np.sum((self.points @ forms) * self.points, axis=2)
        return _compute_traces(forms)[:, None] * self._variances + 2 * values

    @cached_property
    def _quartic(self) -> Float[np.ndarray, "rank rank rank rank"]:
        """The contractions in which h's squares are split, as a linear map from Y to Γ."""
        products = self.points[:, :, None] * self.points[:, None]
        quartic = np.tensordot(products, np.tensordot(self._inverse, products, 1), (0, 0))
        return 8 * quartic + 16 * quartic.transpose(0, 2, 1, 3)

    def _compute_gamma_h(self, y: _Forms) -> _Forms:
        """Return, for each form y, the matrix Γ such that Cov(xy, h) = tr XΓ for every form x."""
        gamma = _contract_with_core(y, self._h_core)
        if _is_quartic_cheaper(*self.points.shape):
            return gamma + np.tensordot(y, self._quartic, 2)
        gram = self.points @ y @ self.points.T
        direct = _build_forms(self.points, np.diagonal(gram, axis1=1, axis2=2) @ self._inverse)
        gram *= self._inverse
        return gamma + 8 * direct + 16 * self.points.T @ gram @ self.points


def _is_quartic_cheaper(square_count: int, rank: int) -> bool:
    """Return whether h's rank⁴ coefficients fit in memory, and are less work than its squares."""
    return rank**4 <= min(_MAX_QUARTIC_ENTRIES, 2 * rank * square_count**2)


def _polarize_design(design: _Design) -> tuple[_Design, Float[np.ndarray, "n squares"]]:
    """Return the points eᵢ and eᵢ + eⱼ, and each row's z² as a linear combination of theirs."""
    identity, (i, j) = np.eye(design.shape[1]), np.triu_indices(design.shape[1], 1)
    diagonal = design * (2 * design - design.sum(axis=1, keepdims=True))
    points = np.vstack([identity, identity[i] + identity[j]])
    return points, np.hstack([diagonal, design[:, i] * design[:, j]])


def _build_forms(points: _Design, weights: Float[np.ndarray, "... points"]) -> np.ndarray:
    """Return the matrix of the form Σ weight × z², for each row of `weights`."""
    return (points.T * weights[..., None, :]) @ points


def _compute_traces(forms: _Forms) -> Float[np.ndarray, " count"]:
    return np.trace(forms, axis1=-2, axis2=-1)


def _compute_inner_products(first: _Forms, second: _Forms) -> Float[np.ndarray, "first second"]:
    """Return tr XY for every X in `first` and every symmetric Y in `second`."""
    return np.tensordot(first, second, ((1, 2), (1, 2)))


def _contract_with_core(y: _Forms, core: Float[np.ndarray, "rank rank"]) -> _Forms:
    """Return the part of Γ in which a squared form enters only through its `core`."""
    product = y @ core
    loops = _compute_traces(product)[:, None, None] * np.eye(len(core))
    return 16 * product + 4 * (loops + _compute_traces(y)[:, None, None] * core)
