"""A whole network: its finite form and its kernel as pure JAX functions, and their arguments."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import devices, validation
from widthwise.core.compilation import bounded_jit
from widthwise.core.errors import WidthwiseError
from widthwise.core.precision import use_precision
from widthwise.core.results import Width, validate_widths
from widthwise.layers.base import Layer, Traits
from widthwise.layers.containers import Chain, propagate_in_order
from widthwise.layers.covariance import Covariance
from widthwise.layers.dense import Dense, compute_design_matrix
from widthwise.layers.inputs import (
    Batch,
    InputLayout,
    Inputs,
    Shape,
    align_batches,
    as_inputs,
    validate_mask,
    validate_structure,
)
from widthwise.layers.pure_posterior import PurePosterior, fit_pure_posterior
from widthwise.layers.static_analysis import (
    analyze_network,
    flatten_network,
    invalidate_stale_code,
    list_positions,
)
from widthwise.numerics.coincidence import is_coincident, replace_value

#: An integer for each row of two sets of inputs. Rows with equal labels are the same example.
Labels = tuple[Int[Array | np.ndarray, " n1"], Int[Array | np.ndarray, " n2"]]

_MAX_PAIRS_IN_CACHE = 2**16
_STRIP_HEIGHT = 32


class Sequential(Chain):
    """Layers applied in order. As a network, it must end with a `Dense` readout.

    A network holds hyperparameters, but no sizes or weights. Its methods are pure, follow JAX's
    precision setting, and work under `jax.jit`, `jax.grad` and `jax.vmap`.

    Args:
        *layers: The layers, at most 10,000. A nested `Sequential` is flattened.

    Raises:
        WidthwiseError: An argument is not a layer.

    Examples:
        >>> net = ww.Sequential(ww.Dense(weight_var=2.0), ww.ReLU(), ww.Dense())
        >>> net.depth
        1
    """

    def __init__(self, *layers: Layer) -> None:
        nested = (layer.layers if isinstance(layer, Sequential) else (layer,) for layer in layers)
        super().__init__(*(layer for group in nested for layer in group))

    def kernel(
        self, x1: ArrayLike | Inputs, x2: ArrayLike | Inputs | None = None, kind: str = "nngp"
    ) -> Float[Array, "n1 n2"]:
        """Compute the infinite-width kernel without tiles. `ww.kernel` needs less time and memory.

        Args:
            x1: Inputs of shape (n1, *features).
            x2: Inputs of shape (n2, *features). Default: `x1`.
            kind: "nngp" or "ntk". Default: "nngp".

        Returns:
            The kernel of one output, of shape (n1, n2).

        Raises:
            WidthwiseError: The shapes do not fit the network, or it has no such kernel.

        Examples:
            >>> ww.mlp().kernel(np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])).shape
            (3, 3)
        """
        ntk, first = is_ntk(kind), _convert_inputs(self, x1, "x")
        if x2 is None or (x2 is x1 and not self.traits.reads_same_example):
            return compute_kernel(self, first, first, ntk, (np.arange(len(first)),) * 2)
        validation.require_same_columns("x2", x2, validation.get_column_names(x1))
        second = _convert_inputs(self, x2, "x2")
        batches = (
            side if isinstance(x, Inputs) else side.x for side, x in ((second, x2), (first, x1))
        )
        require_compatible(self, "x2", *batches)
        return compute_kernel(self, *align_batches(first, second), ntk, None)

    def fit_posterior(
        self, x: ArrayLike | Inputs, y: ArrayLike, *, noise: ArrayLike = 0.1, kind: str = "nngp"
    ) -> PurePosterior:
        """Condition the infinite-width network on data, differentiably by every argument.

        It holds whole matrices. `ww.posterior` needs less memory, and also has finite widths.

        Args:
            x: The training inputs, of shape (n, *features).
            y: The training targets, of shape (n, *outputs).
            noise: The noise variance: one number, or an array of shape (n,) for each point,
                (1, *outputs) for each output, or (n, *outputs) for both. Default: 0.1.
            kind: "nngp", or "ntk" for the GP with the tangent kernel. Default: "nngp".

        Returns:
            A pytree with `log_evidence` and `predict(x_test)`.

        Raises:
            WidthwiseError: The shapes do not fit, a value is invalid, or the matrix is singular.
                Traced values cannot be checked, and give NaN instead.

        Examples:
            >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), np.array([1.0, 0.0, -1.0])
            >>> jax.grad(lambda x: ww.mlp().fit_posterior(x, y, noise=0.1).log_evidence)(x).shape
            (3, 2)
        """
        return fit_pure_posterior(self, kind, x, y, noise)

    def init(
        self, key: PRNGKeyArray, x: ArrayLike | Inputs, *, width: Width, outputs: int = 1
    ) -> PyTree:
        """Draw a finite network's parameters from the prior.

        Args:
            key: A JAX random key.
            x: Example inputs of shape (n, *features), which give the shapes and the precision.
            width: The units or channels of all hidden layers, or a sequence with one for each.
            outputs: The number of outputs. Default: 1.

        Returns:
            A tuple with one entry for each layer, of standard normal arrays. `apply` scales them.

        Raises:
            WidthwiseError: The shapes or widths do not fit the network.

        Examples:
            >>> params = ww.mlp().init(jax.random.key(0), np.ones((3, 2)), width=8)
            >>> params[0]["weight"].shape
            (2, 8)
        """
        if isinstance(key, int):
            raise WidthwiseError(f"key must be a JAX random key, such as jax.random.key({key}).")
        values = _convert_inputs(self, x, "x").x
        leaves, tree = jax.tree.flatten(declare_parameters(self, values.shape[1:], width, outputs))
        keys = jax.random.split(key, len(leaves))
        draws = map(lambda k, leaf: jax.random.normal(k, leaf.shape, values.dtype), keys, leaves)
        return jax.tree.unflatten(tree, draws)

    def apply(self, params: PyTree, x: ArrayLike | Inputs) -> Float[Array, "n outputs"]:
        """Evaluate the finite network.

        Args:
            params: Parameters in the form that `init` returns.
            x: Inputs of shape (n, *features).

        Returns:
            The outputs, of shape (n, outputs).

        Examples:
            >>> net, x = ww.mlp(), np.ones((3, 2))
            >>> net.apply(net.init(jax.random.key(0), x, width=8), x).shape
            (3, 1)
        """
        return self.forward_inputs(params, _convert_inputs(self, x, "x")).x

    @property
    def traits(self) -> Traits:
        return analyze_network(self).traits if self.layers else super().traits

    @property
    def depth(self) -> int:
        """The number of hidden layers with weights."""
        return self.body.traits.widths

    @property
    def readout(self) -> Dense:
        """The last layer. It raises `WidthwiseError` unless that is a plain `Dense`."""
        last = self.layers[-1] if self.layers else None
        if not isinstance(last, Dense):
            raise WidthwiseError(
                f"The network ends with {type(last).__name__ if last else 'no layer'}, but it "
                "needs a readout. End it with Dense, after Flatten or GlobalAvgPool for images."
            )
        if last.width_factor != 1:
            raise WidthwiseError("The readout takes its size from y, so it has no width_factor.")
        return last

    @property
    def body(self) -> Chain:
        """All layers before the readout."""
        return Chain(*self.layers[:-1])

    def with_readout_scale(self, scale: float) -> "Sequential":
        """Return the network whose kernel is `scale` times this one's.

        Args:
            scale: The factor for both variances of the readout.

        Examples:
            >>> ww.mlp().with_readout_scale(3.0).readout.weight_var
            6.0
        """
        return Sequential(*self.layers[:-1], jax.tree.map(lambda v: scale * v, self.readout))


def declare_parameters(net: Sequential, shape: Shape, width: Width, outputs: int) -> PyTree:
    """Return the network's tree of `Parameter` for arranged inputs of this shape."""
    widths = (*validate_widths(width, net.depth), validation.validate_integer("outputs", outputs))
    if net.traits.ties_widths and len(set(widths[:-1])) > 1:
        raise WidthwiseError(
            f"width must be one integer for a network with Concat; got {width!r}. Its kernel "
            "weights the branches by their width_factor, so set that to give them other sizes."
        )
    tree, output = net.parameters(shape, widths)
    _require_flat_output(net, len(output) - 1)
    return tree


def compute_features(net: Sequential, hidden: PyTree, x: Batch) -> Float[Array, "n features"]:
    """Return Ψ. Given the `hidden` parameters, all but the readout's, an output is N(0, Ψ Ψᵀ)."""
    inputs = jax.tree.map(jnp.asarray, as_inputs(x))
    return compute_design_matrix(net.readout, net.body.forward_inputs(hidden, inputs).x)


@bounded_jit(3)
def compute_kernel(
    net: Sequential, x1: Batch, x2: Batch, ntk: bool, labels: Labels | None
) -> Float[Array, "n1 n2"]:
    """Return the kernel of arranged inputs, from the layers' own rules.

    Rows with equal `labels` must be equal, and stay so along any derivative. Their entries are
    differentiated through the variance, since a chaotic network amplifies the rounding error in
    the covariance's derivative.
    """
    info = analyze_network(net)

    def compute_all(net: Sequential, x1: Inputs, x2: Inputs, labels: Labels | None) -> Array:
        is_same = None if labels is None else labels[0][:, None] == labels[1]
        output = propagate_inputs(net, x1, x2, ntk, is_same)
        if is_same is None or ntk:
            return get_kernel(output)
        a, c, b = output.left, output.cross, output.right
        return replace_value(jnp.where(is_same & is_coincident(a, c, b), a / 2 + b / 2, c), c)

    def compute_in_strips(net: Sequential, x1: Inputs, x2: Inputs, labels: Labels | None) -> Array:
        def compute_strip(rows: Array) -> Array:
            return compute_all(net, x1[rows], x2, labels and (labels[0][rows], labels[1]))

        rows = np.arange(len(x1) + -len(x1) % _STRIP_HEIGHT).clip(max=len(x1) - 1)
        strips = jax.lax.map(jax.checkpoint(compute_strip), rows.reshape(-1, _STRIP_HEIGHT))
        return strips.reshape(-1, len(x2))[: len(x1)]

    def compute_pair(left: tuple[Inputs, Any], right: tuple[Inputs, Any]) -> Array:
        (x1, first), (x2, second) = jax.tree.map(lambda array: array[None], (left, right))
        return compute_all(net, x1, x2, labels and (first, second))[0, 0]

    arguments = net, as_inputs(x1), as_inputs(x2), labels
    if devices.get_accelerators():
        # Under vmap, a rule that branches, as the costly ones do, would take both branches.
        if arguments[1].x.ndim == 2 or info.traits.cost > info.leaf_count:
            return compute_all(*arguments)
        # With the pairs on the leading axes, a window's taps are neighbours in a GPU's cache.
        sides = zip(arguments[1:3], labels or (None, None), strict=True)
        return jax.vmap(jax.vmap(compute_pair, (None, 0)), (0, None))(*sides)
    if len(x1) * len(x2) <= _MAX_PAIRS_IN_CACHE or info.is_costly:
        return compute_all(*arguments)
    # For a gradient, recomputing strips that stay in the cache is faster than storing the matrix.
    checkpointed = jax.custom_jvp(compute_all)
    checkpointed.defjvp(partial(jax.jvp, compute_in_strips))
    return checkpointed(*arguments)


def propagate_inputs(
    net: Sequential, x1: Inputs, x2: Inputs, ntk: bool, is_same: Any, *, unroll: bool = False
) -> Covariance:
    """Return the covariance of the output. `is_same` is its `same_example`.

    With `unroll`, repeated layers are traced one by one, and not as a loop.
    """
    traits = net.traits
    # By default, a GPU rounds the factors of a float32 product to TF32's 10 bits.
    with jax.default_matmul_precision("highest"):
        inputs = net.compute_input_covariance(x1, x2, paired=traits.mixes_positions, ntk=ntk)
        if traits.reads_same_example:
            inputs = replace(inputs, same_example=is_same)
        output = propagate_in_order(net.layers, 0, inputs) if unroll else net.propagate(inputs)
    _require_flat_output(net, output.rank)
    return output


def get_kernel(covariance: Covariance) -> Array:
    """Return the tangent kernel if `covariance` carries one, and otherwise the NNGP kernel."""
    return covariance.cross if covariance.ntk is None else covariance.ntk


def is_ntk(kind: str) -> bool:
    """Return whether `kind` is "ntk". Raise unless it is that or "nngp"."""
    return validation.validate_choice("kind", kind, ("nngp", "ntk")) == "ntk"


def validate_network(net: object) -> Sequential:
    """Return a user's network or single layer as a `Sequential` without tracers."""
    if not isinstance(net, Layer):
        raise WidthwiseError(
            f"net must be a network, such as ww.mlp() or ww.Sequential(...); got {net!r}."
        )
    if not (flat := flatten_network(net)).has_only_floats:
        for leaf in flat.leaves:
            validation.require_concrete("A hyperparameter of net", leaf)
    return net if isinstance(net, Sequential) else Sequential(net)


def validate_inputs(
    net: Sequential, x: ArrayLike | Inputs, name: str = "x", dtype: DTypeLike = np.float64
) -> Any:
    """Return a user's inputs as a finite NumPy `Batch` of shape (n, *positions, channels).

    It is a plain array unless it has a mask or an adjacency.
    """
    layout = _get_input_layout(net)
    if isinstance(x, Inputs) and x.mask is None and x.adjacency is None:
        x = x.x
    if isinstance(x, Inputs):
        batch: Any = validate_structure(layout, x, name, dtype)
        _require_windows_fit(net, batch, name)
    else:
        batch = layout.arrange(validation.validate_array(name, x, dtype), name)
    layout.require_tokens(batch.x if isinstance(batch, Inputs) else batch, name)
    return batch


def validate_resident_inputs(
    net: Sequential, x: ArrayLike | Inputs, name: str = "x", dtype: DTypeLike = np.float64
) -> Any:
    """Return `validate_inputs`'s result, but leave a JAX array on the accelerators."""
    if not (devices.get_accelerators() and isinstance(x, jax.Array)):
        return validate_inputs(net, x, name, dtype)
    layout, values = _get_input_layout(net), devices.validate_resident(name, x, dtype)
    layout.require_tokens(values, name)
    with use_precision(dtype):
        return layout.arrange(values, name)  # type: ignore[type-var]


def validate_input_pair(
    net: Sequential,
    x: ArrayLike | Inputs,
    other: ArrayLike | Inputs | None,
    name: str,
    dtype: DTypeLike = np.float64,
    *,
    is_resident: bool = False,
) -> tuple[Any, Any]:
    """Return `x` and `other` as validated batches with the same features. `name` is `other`'s.

    They hold NumPy arrays, unless `is_resident` lets JAX arrays stay on the accelerators. They are
    one object if `other` is None, or is `x` and no layer distinguishes examples with equal rows.
    """
    validate = validate_resident_inputs if is_resident else validate_inputs
    first = validate(net, x, "x", dtype)
    if other is None or (other is x and not net.traits.reads_same_example):
        return first, first
    validation.require_same_columns(name, other, validation.get_column_names(x))
    second = validate(net, other, name, dtype)
    require_compatible(net, name, second, first)
    with use_precision(dtype):
        return align_batches(first, second)


def require_compatible(net: Sequential, name: str, other: Batch, x: Batch) -> None:
    """Raise unless `align_batches` can give the arranged batches `other` and `x` one shape."""
    if other.ndim == x.ndim and other.shape[-1] == x.shape[-1]:
        is_structured = isinstance(other, Inputs) or isinstance(x, Inputs)
        if is_structured or (x.ndim == 3 and analyze_network(net).accepts_any_length):
            if other.shape[1:] != x.shape[1:]:
                _require_windows_fit(net, x, "x")
                _require_windows_fit(net, other, name)
            return
    validation.require_same_features(name, other, x)


def _require_windows_fit(net: Sequential, batch: Batch, name: str) -> None:
    """Raise unless the network's unpadded windows fit each arranged input without its padding."""
    inputs = as_inputs(batch)
    if not analyze_network(net).has_unpadded_windows or isinstance(inputs.mask, jax.core.Tracer):
        return
    shapes = {inputs.shape[1:-1]}
    if inputs.mask is not None:
        mask, axes = np.asarray(inputs.mask), range(1, inputs.ndim - 1)
        profiles = (mask.any(tuple(set(axes) - {axis})) for axis in axes)
        ends = ((p.shape[1] - p[:, ::-1].argmax(axis=1)).tolist() for p in profiles)
        shapes = set(zip(*ends, strict=True))
    for shape in sorted(shapes):
        try:
            list_positions(net, shape)
        except WidthwiseError as error:
            raise WidthwiseError(
                f"An input in {name} has valid positions of shape {shape}, which do not fit a "
                f"layer: {error}"
            ) from None


def _convert_inputs(net: Sequential, x: Any, name: str) -> Inputs:
    """Return arranged JAX inputs. Only concrete masks and tokens are validated."""

    def convert(values: Any) -> Array:
        # A view, since JAX caches the converted dtype of each NumPy array object.
        try:
            array = jnp.asarray(values.view() if isinstance(values, np.ndarray) else values)
        except (TypeError, ValueError):
            validation.convert_array(name, values)
            raise
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)

    layout, given = _get_input_layout(net), as_inputs(x)
    if given.mask is not None and not isinstance(given.mask, jax.core.Tracer):
        validate_mask(f"{name}.mask", given.mask)
    inputs = Inputs(
        convert(given.x),
        None if given.mask is None else jnp.asarray(given.mask, bool),
        None if given.adjacency is None else convert(given.adjacency),
    )
    arranged = layout.arrange_structured(inputs, name)
    layout.require_tokens(arranged.x, name)
    if arranged.mask is not None:
        _require_windows_fit(net, arranged, name)
    return arranged


def _get_input_layout(net: Sequential) -> InputLayout:
    """Return the network's layout. Every use of a network on inputs calls this."""
    _ = net.readout
    info = analyze_network(net)
    if info.has_custom_layers:
        invalidate_stale_code(net)
    if info.error_message:
        raise WidthwiseError(info.error_message)
    return info.layout


def _require_flat_output(net: Sequential, rank: int) -> None:
    if rank:
        raise WidthwiseError(
            f"Layer {len(net.layers)} (Dense): as the readout, its input must have no positions. "
            "Put Flatten or GlobalAvgPool before it, or start the network with Flatten."
        )
