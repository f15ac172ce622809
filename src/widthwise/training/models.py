"""A user's `apply(params, x)` as a function of lists of arrays, with a key for compiled code."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from widthwise.core import validation
from widthwise.core.compilation import compute_digest, trace_function
from widthwise.core.errors import WidthwiseError
from widthwise.layers.base import Layer
from widthwise.layers.inputs import Inputs
from widthwise.layers.network import Sequential, validate_input_pair, validate_network
from widthwise.layers.static_analysis import FlatNetwork, analyze_network, flatten_network

#: A model `apply(params, x)`. The first axis of its result has one entry for each row of `x`.
Apply = Callable[[Any, Any], Any]
#: The shape and the type of each array of a list.
Signature = tuple[tuple[tuple[int, ...], Any], ...]

# A smaller NumPy array is copied at each call, which is faster than `jax.device_put`.
_MIN_TRANSFER_BYTES = 2**18


@dataclass(frozen=True)
class ModelFunction:
    """`call(weights, constants, rows)`, of three flat lists. Equal ones share compiled code."""

    call: Callable[[list, list, list], Array] = field(compare=False)
    #: What determines the computation, given the signatures.
    identity: Hashable
    dtype: np.dtype
    weights: Signature
    constants: Signature
    #: Without the first axis.
    row: Signature

    def create_arguments(self, row_count: int) -> list[list[jax.ShapeDtypeStruct]]:
        """Return abstract arguments of `call` for a batch of `row_count` rows."""
        rows = tuple(((row_count, *shape), dtype) for shape, dtype in self.row)
        signatures = self.weights, self.constants, rows
        return [[jax.ShapeDtypeStruct(*entry) for entry in entries] for entries in signatures]


class BoundModel(NamedTuple):
    """A model with its arrays. The NTK differentiates by the `weights`, not by the `constants`."""

    function: ModelFunction
    weights: list
    constants: list


class RowArrays:
    """The NumPy arrays of a pytree of inputs. Indexing selects rows."""

    def __init__(self, leaves: list[np.ndarray], structure: Any) -> None:
        self.leaves, self.structure = leaves, structure

    def __len__(self) -> int:
        return len(self.leaves[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "RowArrays":
        return RowArrays([leaf[rows] for leaf in self.leaves], self.structure)

    @property
    def signature(self) -> Signature:
        """The shapes and the types of one row."""
        return tuple((leaf.shape[1:], leaf.dtype) for leaf in self.leaves)

    def select_block(self, rows: slice, size: int) -> list[np.ndarray]:
        """Return these `rows`, with the last repeated up to `size`: zeros could give NaN."""
        return self[np.minimum(np.arange(rows.start, rows.start + size), rows.stop - 1)].leaves


class SplitParameters(NamedTuple):
    """The leaves of `params`: trainable arrays, other arrays, and the rest with the structure."""

    weights: list
    constants: list
    #: The tree's structure, and for each leaf its role and, unless it is an array, its value.
    layout: tuple[Any, tuple[tuple[str, Any], ...]]


def split_parameters(params: PyTree) -> SplitParameters:
    """Split `params`. A Python float is trainable, except in an Equinox module, as in Equinox."""
    leaves, structure = jax.tree.flatten(params)
    has_floats = any(isinstance(leaf, float) for leaf in leaves)
    is_in_module = _find_module_leaves(params) if has_floats else [False] * len(leaves)
    arrays: dict[str, list] = {"weight": [], "constant": []}
    roles = []
    for leaf, is_setting in zip(leaves, is_in_module, strict=True):
        role = "weight" if isinstance(leaf, float) and not is_setting else "static"
        if isinstance(leaf, (np.ndarray, np.generic, jax.Array)):
            role = _get_array_role(leaf.dtype)
        roles.append((role, leaf if role == "static" else None))
        arrays.get(role, []).append(leaf)
    if not arrays["weight"]:
        raise WidthwiseError(
            "params has no floating-point array to differentiate by. Pass the model's parameters "
            "as a pytree of arrays."
        )
    return SplitParameters(arrays["weight"], arrays["constant"], (structure, tuple(roles)))


def _find_module_leaves(params: PyTree) -> list[bool]:
    """Return for each leaf whether it is inside an Equinox module."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, eqx.Module))
    return [isinstance(node, eqx.Module) for node in nodes for _ in jax.tree.leaves(node)]


@cache
def _get_array_role(dtype: np.dtype) -> str:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise WidthwiseError(
            f"params has an array of type {dtype}, but it must be real. Store the real and the "
            "imaginary part as two arrays."
        )
    return "weight" if jnp.issubdtype(dtype, jnp.floating) else "constant"


def merge_parameters(split: SplitParameters) -> PyTree:
    """Return the tree that `split_parameters` splits into `split`."""
    arrays = {"weight": iter(split.weights), "constant": iter(split.constants)}
    structure, roles = split.layout
    return structure.unflatten([next(arrays[r]) if r in arrays else leaf for r, leaf in roles])


def require_callable(name: str, function: object, arguments: str) -> None:
    """Raise unless `function` can be called. `arguments` is for the message."""
    if not callable(function):
        raise WidthwiseError(
            f"{name} must be a function {name}({arguments}), such as a network's method "
            f"net.{name}; got {type(function).__name__}."
        )


def validate_row_pair(
    apply: Apply, x: Any, other: Any, name: str, dtype: np.dtype
) -> tuple[RowArrays, RowArrays]:
    """Return `x` and `other` with equal signatures: one object if `other` is None or `x`."""
    require_callable("apply", apply, "params, x")
    if (net := _get_network(apply)) is not None:
        x, other = validate_input_pair(net, x, other, name, dtype)
    first = _validate_rows("x", x, dtype)
    if other is None or other is x:
        return first, first
    validation.require_same_columns(name, other, validation.get_column_names(x))
    second = _validate_rows(name, other, dtype)
    shapes = [[shape for shape, _ in rows.signature] for rows in (first, second)]
    if second.structure != first.structure or shapes[0] != shapes[1]:
        raise WidthwiseError(
            f"Each row of {name} has arrays of the shapes {shapes[1]}, but each row of x has "
            f"{shapes[0]}. Pass the same pytree structure and features, padded to the same length."
        )
    for index, pair in enumerate(zip(first.leaves, second.leaves, strict=True)):
        if pair[0].dtype != pair[1].dtype:
            common = dtype if dtype in (pair[0].dtype, pair[1].dtype) else np.result_type(*pair)
            first.leaves[index], second.leaves[index] = (leaf.astype(common) for leaf in pair)
    return first, second


def _validate_rows(name: str, x: Any, dtype: np.dtype) -> RowArrays:
    """Return the arrays of `x`. Integers and booleans keep their type, as they may be indices."""

    def is_nested_list(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def convert(leaf: Any) -> np.ndarray:
        array = validation.convert_array(name, leaf, dtype)
        if not (isinstance(x, Inputs) and x.mask is not None):
            validation.require_finite_rows(name, array)
        return given.view() if (given := np.asarray(leaf)).dtype.kind in "biu" else array

    leaves, structure = jax.tree.flatten(x, is_leaf=is_nested_list)
    arrays = list(map(convert, leaves))
    if len(lengths := {len(array) for array in arrays}) != 1:
        raise WidthwiseError(
            f"{name} must be an array, or a pytree of arrays with one row per point; its arrays "
            f"have {sorted(lengths) or 'no'} rows. Bind other arguments with functools.partial."
        )
    return RowArrays(arrays, structure)


def _get_network(apply: Apply) -> Sequential | None:
    """Return the network whose method `apply` is, if any."""
    owner = getattr(apply, "__self__", None)
    is_method = isinstance(owner, Layer) and getattr(apply, "__func__", None) is Sequential.apply
    return validate_network(owner) if is_method else None


def _flatten_builtin_network(apply: Apply) -> FlatNetwork | None:
    """Return the network of `apply`, if its structure and its floats determine the computation."""
    if (net := _get_network(apply)) is None or analyze_network(net).has_custom_layers:
        return None
    return flat if (flat := flatten_network(net)).has_only_floats else None


def bind_model(apply: Apply, params: PyTree, rows: RowArrays, dtype: np.dtype) -> BoundModel:
    """Return the model with its weights in `dtype`. Call it inside `use_precision(dtype)`."""
    split, row_structure = split_parameters(params), rows.structure
    weights = [_convert_weight(weight, dtype) for weight in split.weights]
    layout, constant_count = split.layout, len(split.constants)
    # A network's hyperparameters are arguments, so that new values do not recompile.
    flat, net_structure, constants = _flatten_builtin_network(apply), None, split.constants
    if flat is not None:
        net_structure, constants = flat.structure, [*constants, np.array(flat.leaves, dtype)]

    def call(weights: list, constants: list, leaves: list) -> Array:
        function = apply if flat is None else flat.structure.unflatten(list(constants[-1])).apply
        merged = merge_parameters(SplitParameters(weights, constants[:constant_count], layout))
        return _validate_outputs(function(merged, row_structure.unflatten(leaves)), dtype)

    signatures = [tuple((a.shape, a.dtype) for a in arrays) for arrays in (weights, constants)]

    def create_function(identity: Hashable) -> ModelFunction:
        return ModelFunction(call, identity, dtype, signatures[0], signatures[1], rows.signature)

    # `jax.jit` identifies a function by the object. Any other may read a global that has changed.
    if flat is not None or isinstance(apply, jax.stages.Wrapped):
        with suppress(TypeError):
            hash(identity := (apply if flat is None else net_structure, layout, row_structure))
            return BoundModel(create_function(identity), weights, constants)
    digest = _compute_model_digest(create_function(None), len(rows))
    return BoundModel(create_function(digest), weights, constants)


def _convert_weight(weight: Any, dtype: np.dtype) -> np.ndarray | Array:
    validation.require_concrete("params", weight)
    if isinstance(weight, jax.Array) and weight.dtype == dtype and not weight.weak_type:
        return weight
    # A view, since JAX caches its conversion of an array object, with that precision.
    array = np.asarray(weight, dtype).view()
    return array if array.nbytes < _MIN_TRANSFER_BYTES else jax.device_put(array)


def _validate_outputs(outputs: Any, dtype: np.dtype) -> Array:
    is_array = isinstance(outputs, np.ndarray | jax.Array)
    if not (is_array and jnp.issubdtype(outputs.dtype, jnp.floating) and outputs.size):
        given = f"{outputs.dtype} of shape {outputs.shape}" if is_array else type(outputs).__name__
        raise WidthwiseError(
            f"apply must return one array of real floating-point outputs; got {given}. Wrap it in "
            "a function that selects the outputs."
        )
    return jnp.asarray(outputs, dtype)


def _compute_model_digest(function: ModelFunction, row_count: int) -> bytes:
    """Return a hash of the model's operations, its constants and its custom derivative rules."""

    def differentiate(weights: list, constants: list, rows: list) -> list:
        outputs, pull_back = jax.vjp(lambda w: function.call(w, constants, rows), weights)
        return [outputs, pull_back(outputs)]

    # A model may accept only its own batch size, and an NNGP kernel needs no derivative.
    for traced, size in ((differentiate, 2), (differentiate, row_count)):
        with suppress(Exception):
            return compute_digest(trace_function(traced, *function.create_arguments(size)))
    with explain_model_error(function.dtype):
        return compute_digest(trace_function(function.call, *function.create_arguments(row_count)))


def infer_output_shape(function: ModelFunction, row_count: int) -> tuple[int, ...]:
    """Return the shape of one row's outputs in a batch of `row_count` rows, or raise."""
    with explain_model_error(function.dtype):
        shape = (
            trace_function(function.call, *function.create_arguments(row_count)).out_avals[0].shape
        )
    if shape[:1] != (row_count,):
        raise WidthwiseError(
            f"apply returned shape {shape} for {row_count} rows of x, but its first axis must have "
            "one entry for each row. Wrap a model of one example in jax.vmap."
        )
    return shape[1:]


@contextmanager
def explain_model_error(dtype: np.dtype) -> Iterator[None]:
    """Convert an exception from tracing or differentiating the user's model."""
    try:
        yield
    except (WidthwiseError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        precision = ", or pass dtype=np.float32 if it fixes that type" * (dtype == np.float64)
        raise WidthwiseError(
            f"apply(params, x) failed with params and x in {dtype}: {type(error).__name__}: "
            f"{error}\nIt must take a batch of rows, and work under jax.jit and jax.grad. Wrap a "
            f"model of one example in jax.vmap{precision}."
        ) from error


def require_finite_kernel(values: np.ndarray) -> np.ndarray:
    """Return `values`, or raise if any is NaN or infinite."""
    if not np.isfinite(values).all():
        raise WidthwiseError(
            f"The model's kernel has NaN or infinity in {values.dtype}. Check that params is "
            "finite, and that the model and its gradient neither overflow nor are undefined at x, "
            "as a norm's gradient is at 0."
        )
    return values
