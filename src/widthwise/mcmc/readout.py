"""The readout integrated out: given its hidden weights, a network is exactly a Gaussian process.

Ψ is the design matrix of the readout, with a column for each unit and one for the bias. The
network's kernel plus noise is K̃ = ΨΨᵀ + σ²I.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree, Scalar, ScalarLike

from widthwise.kernels.matrix import Kernel
from widthwise.kernels.tiling import NotFiniteError
from widthwise.layers.dense import unstack_parameters
from widthwise.layers.inputs import concatenate_batches
from widthwise.layers.network import compute_features
from widthwise.mcmc.problem import FiniteProblem, Position
from widthwise.mcmc.transition import Measurement
from widthwise.numerics.random import PRNGKey, fold_in, sample_normal_like


def invert_cholesky(
    gram: Float[Array, "size size"], noise: ScalarLike
) -> Float[Array, "size size"]:
    """Return L⁻¹, for the Cholesky factor with L Lᵀ = gram + noise × I."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    lower = jax.lax.linalg.cholesky(gram + noise * identity, symmetrize_input=False)
    return solve_triangular(lower, identity, lower=True)


class ReadoutPosterior(eqx.Module):
    """Bayesian linear regression on Ψ, factorised over points or features, whichever are fewer.

    Args:
        psi: The design matrix Ψ.
        y: The targets.
        noise: The variance σ².
    """

    psi: Float[Array, "n features"]
    #: A triangular W, with WᵀW the inverse of ΨΨᵀ + σ²I or of ΨᵀΨ + σ²I.
    whitener: Float[Array, "size size"]
    #: K̃⁻¹y.
    dual_weights: Float[Array, "n outputs"]
    #: The readout's posterior mean, ΨᵀK̃⁻¹y.
    mean: Float[Array, "features outputs"]
    #: Up to a term that depends only on the noise.
    log_evidence: Scalar
    noise: ScalarLike
    #: Whether `whitener` is over points.
    is_dual: bool = eqx.field(static=True)

    def __init__(
        self, psi: Float[Array, "n features"], y: Float[Array, "n outputs"], noise: ScalarLike
    ) -> None:
        self.is_dual = psi.shape[1] >= len(psi)
        whitener = invert_cholesky(psi @ psi.T if self.is_dual else psi.T @ psi, noise)
        self.psi, self.noise, self.whitener = psi, noise, whitener
        if self.is_dual:
            self.dual_weights = self._solve(y)
            self.mean = psi.T @ self.dual_weights
        else:
            self.mean = self._solve(psi.T @ y)
            self.dual_weights = (y - psi @ self.mean) / noise
        quadratic_form = noise * jnp.sum(self.dual_weights**2) + jnp.sum(self.mean**2)
        self.log_evidence = y.shape[1] * jnp.log(whitener.diagonal()).sum() - quadratic_form / 2

    def compute_log_likelihood(self, reference_noise: ScalarLike) -> Scalar:
        """Return the log evidence, up to a term that depends only on `reference_noise`."""
        null_dimension = self.mean.shape[1] * (len(self.psi) - len(self.whitener))
        return self.log_evidence - null_dimension * jnp.log(self.noise / reference_noise) / 2

    def compute_evidence_gradient(self) -> tuple[Float[Array, "n features"], Scalar]:
        """Return the gradients of the log evidence with respect to Ψ and to the noise."""
        inverse, output_count = self.whitener.T @ self.whitener, self.mean.shape[1]
        solved = inverse @ self.psi if self.is_dual else self.psi @ inverse
        trace = jnp.trace(inverse) + (len(self.psi) - len(inverse)) / self.noise
        noise_gradient = (jnp.sum(self.dual_weights**2) - output_count * trace) / 2
        return self.dual_weights @ self.mean.T - output_count * solved, noise_gradient

    def predict_variance(
        self, psi_test: Float[Array, "n_test features"]
    ) -> Float[Array, " n_test"]:
        """Return the posterior variance at the test points, which all outputs share."""
        if not self.is_dual:
            return jnp.sum((psi_test @ self.whitener.T) ** 2, axis=1) * self.noise
        explained = jnp.sum(((psi_test @ self.psi.T) @ self.whitener.T) ** 2, axis=1)
        return jnp.maximum(jnp.sum(psi_test**2, axis=1) - explained, 0)

    def draw_weights(self, key: PRNGKey) -> Float[Array, "features outputs"]:
        """Return a draw of the readout from its posterior, by Matheron's rule."""
        prior, noise = sample_normal_like(key, (self.mean, self.dual_weights))
        data = self.psi @ prior + jnp.sqrt(self.noise) * noise
        fitted = self.psi.T @ self._solve(data) if self.is_dual else self._solve(self.psi.T @ data)
        return self.mean + prior - fitted

    def _solve(self, columns: Float[Array, "size outputs"]) -> Float[Array, "size outputs"]:
        return self.whitener.T @ (self.whitener @ columns)


def fit_readout(problem: FiniteProblem, position: Position) -> tuple[PyTree, ReadoutPosterior]:
    """Return the hidden parameters at `position`, and the readout's posterior given them."""
    net, noise = problem.apply_hyperparameters(position)
    hidden, psi = problem.resolve_position(position, net)
    return hidden, ReadoutPosterior(psi, problem.y, noise)


class UnitSwap(NamedTuple):
    """The rank-two update of K̃⁻¹ that replaces a unit's activations φ by φ′.

    The fields are the entries of the Woodbury identity's symmetric 2 × 2 capacitance matrix.
    """

    #: φᵀK̃⁻¹φ − 1
    removed: Array
    #: φᵀK̃⁻¹φ′
    cross: Array
    #: φ′ᵀK̃⁻¹φ′ + 1
    added: Array

    @property
    def determinant(self) -> Array:
        return self.removed * self.added - self.cross**2

    def solve(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Return −φᵀK̃⁻¹v and φ′ᵀK̃⁻¹v after the swap, given φᵀK̃⁻¹v and φ′ᵀK̃⁻¹v before it."""
        return (
            (self.added * old - self.cross * new) / self.determinant,
            (self.removed * new - self.cross * old) / self.determinant,
        )

    def compute_log_ratio(
        self, old: Float[Array, "outputs ..."], new: Float[Array, "outputs ..."]
    ) -> Float[Array, "..."]:
        """Return the change of the log evidence, given φᵀK̃⁻¹y and φ′ᵀK̃⁻¹y."""
        first, second = self.solve(old, new)
        fit_change = jnp.sum(first * old + second * new, axis=0)
        return (fit_change - len(old) * jnp.log(-self.determinant)) / 2


class SwapControlVariate(NamedTuple):
    """A control variate for the conditional mean of a wide network with one hidden layer.

    That mean is a nearly constant part plus Σ δᵢsᵢ over the units, where sᵢ is the unit's mean
    readout weight, and δᵢ is its test activation minus the GP's prediction of it. Two terms with
    expectation 0 cancel that sum. The first is its expected change if each unit is swapped for an
    independent draw from the prior at Barker's acceptance rate, which vanishes at equilibrium. The
    second is the same sum over those draws, minus its known expectation.
    """

    #: k*ᵀK̃⁻¹ at infinite width.
    smoother: Float[Array, "n_test n"]
    #: The prior expectation of Σ δφᵀ.
    residual_covariance: Float[Array, "n_test n"]

    def evaluate(
        self, key: PRNGKey, problem: FiniteProblem, hidden: PyTree, whitener: Float[Array, "n n"]
    ) -> Float[Array, "n_test outputs"]:
        """Return the term to add to the conditional mean. `whitener` is L⁻¹, for K̃ = L Lᵀ."""
        inputs, n = concatenate_batches([problem.x, problem.x_test]), len(problem.x)
        old, new = (
            compute_features(problem.net, weights, inputs)[:, :-1]
            for weights in (hidden, sample_normal_like(key, hidden))
        )
        white_old, white_new, white_y = (whitener @ part[:n] for part in (old, new, problem.y))
        ones = jnp.ones(n, old.dtype)
        swap = UnitSwap(
            ones @ white_old**2 - 1, ones @ (white_old * white_new), ones @ white_new**2 + 1
        )
        s_old, s_new = white_y.T @ white_old, white_y.T @ white_new
        rate = jnp.nan_to_num(2 * jax.nn.sigmoid(swap.compute_log_ratio(s_old, s_new)))
        # A unit's own leverage shrinks its readout weight by about this factor.
        shrinkage = -swap.removed.mean()
        new_weights = rate * swap.solve(s_old, s_new)[1] - shrinkage * s_new
        change = new @ new_weights.T - old @ (rate * s_old).T
        expectation = shrinkage * self.residual_covariance @ (whitener.T @ white_y)
        return change[n:] - self.smoother @ change[:n] + expectation


def build_control_variate(problem: FiniteProblem) -> SwapControlVariate | None:
    """Return the control variate, or None if the infinite-width kernel cannot be computed."""
    x, x_test = (np.asarray(rows, np.float64) for rows in (problem.x, problem.x_test))
    kernel, bias_var = Kernel(problem.net, x), problem.net.readout.bias_var
    try:
        train, cross = kernel(x, x), kernel(x_test, x)
    except NotFiniteError:
        return None
    smoother = np.linalg.solve(train + problem.noise * np.eye(len(x)), cross.T).T
    covariance = cross - bias_var - smoother @ (train - bias_var)
    return SwapControlVariate(*(jnp.asarray(v, problem.x.dtype) for v in (smoother, covariance)))


def measure_readout(
    key: PRNGKey,
    problem: FiniteProblem,
    position: Position,
    control_variate: SwapControlVariate | None = None,
) -> Measurement:
    """Return the conditional moments at `position`, and all parameters with a drawn readout."""
    hidden, readout = fit_readout(problem, position)
    (net, _), weights = problem.apply_hyperparameters(position), readout.draw_weights(key)
    psi_test = compute_features(net, hidden, problem.x_test)
    mean = psi_test @ readout.mean
    if control_variate is None:
        control = jnp.zeros_like(mean)
    else:
        control = control_variate.evaluate(fold_in(key, 2), problem, hidden, readout.whitener)
    return Measurement(
        mean=mean,
        variance=readout.predict_variance(psi_test)[:, None],
        control_variate=control,
        outputs=psi_test @ weights,
        params=(*hidden, unstack_parameters(weights)),
        loss=jnp.sum((readout.psi @ weights - problem.y) ** 2),
        energy=-readout.compute_log_likelihood(problem.noise),
        position=Position(hidden, position.log_scales),
    )
