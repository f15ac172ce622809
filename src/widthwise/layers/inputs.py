"""A batch of inputs with its mask and adjacency, and the arrangement of its axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike, DTypeLike

from widthwise.core import validation
from widthwise.core.devices import get_namespace
from widthwise.core.errors import WidthwiseError
from widthwise.core.parallel import pad_to_shape

Shape = tuple[int, ...]

# An axis of at most this length is taken for channels when the layout is checked.
_MAX_CHANNEL_COUNT = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch of inputs with structure. It is a pytree, and indexing it selects rows.

    Functions accept it in place of an array of inputs. A masked sequence gives the result of its
    valid positions alone, wherever the padding is and whatever it holds, even NaN.

    Attributes:
        x: The values, of shape (n, *positions, channels).
        mask: True at the valid positions, of shape (n, *positions). Default: all are valid.
        adjacency: The edge weights, of shape (n, nodes, nodes), for layers that act on graphs.
            Entry (i, j) is the weight with which node i reads node j. Default: None.

    Examples:
        >>> mask = np.array([[True, True, False], [True, True, True]])
        >>> sequences = ww.Inputs(np.ones((2, 3, 5)), mask)
        >>> sequences[:1].mask
        array([[ True,  True, False]])
    """

    x: Any
    mask: Any = None
    adjacency: Any = None

    @classmethod
    def from_sequences(
        cls, sequences: Iterable[ArrayLike], adjacency: Iterable[ArrayLike] | None = None
    ) -> "Inputs":
        """Pad sequences or graphs of unequal size, and mask the padding.

        Args:
            sequences: One array for each input, of shape (length, channels), or (length,) for
                tokens or one channel.
            adjacency: For graphs, one array for each input, of shape (length, length).
                Default: None.

        Raises:
            WidthwiseError: A sequence is empty or not finite, or the shapes do not match.

        Examples:
            >>> ww.Inputs.from_sequences([[3, 1], [4, 1, 5]]).mask.sum(axis=1).tolist()
            [2, 3]
        """
        rows = [validation.validate_array(f"sequences[{i}]", x) for i, x in enumerate(sequences)]
        if len(shapes := {row.shape[1:] for row in rows}) != 1:
            raise WidthwiseError(
                "sequences must hold at least one sequence, and all must have the same channels; "
                f"their steps have the shapes {sorted(shapes)}."
            )
        lengths = [len(row) for row in rows]
        length = max(lengths)
        x = np.stack([pad_to_shape(row, length) for row in rows])
        mask = np.arange(length) < np.array(lengths)[:, None]
        if adjacency is None:
            return cls(x, mask)
        edges = [validation.validate_array(f"adjacency[{i}]", a) for i, a in enumerate(adjacency)]
        if [matrix.shape for matrix in edges] != [(size, size) for size in lengths]:
            raise WidthwiseError(
                "adjacency must hold one square matrix for each of the sequences, with a row and a "
                "column for each of its nodes."
            )
        return cls(x, mask, np.stack([pad_to_shape(matrix, length, length) for matrix in edges]))

    @property
    def shape(self) -> Shape:
        """The shape of `x`."""
        return np.shape(self.x)

    @property
    def ndim(self) -> int:
        """The number of axes of `x`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of `x`."""
        return self.x.dtype

    @property
    def nbytes(self) -> int:
        """The memory of all arrays, in bytes."""
        return sum(array.nbytes for array in jax.tree.leaves(self))

    def clear_padding(self) -> Any:
        """Return `x` with zeros at the masked positions.

        Examples:
            >>> ww.Inputs(np.ones((1, 2, 1)), np.array([[True, False]])).clear_padding().ravel()
            array([1., 0.])
        """
        if self.mask is None:
            return self.x
        return get_namespace(self.x).where(self.mask[..., None], self.x, 0)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Inputs":
        return jax.tree.map(lambda array: array[rows], self)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("ww.Inputs is not accepted here, since its structure would be lost.")


#: Rows of inputs. A plain array has neither mask nor adjacency.
Batch = np.ndarray | Array | Inputs


def as_inputs(batch: Any) -> Inputs:
    """Return `batch` as `Inputs`."""
    return batch if isinstance(batch, Inputs) else Inputs(batch)


def align_batches(*batches: Any) -> tuple[Any, ...]:
    """Return arranged batches with the same positions and pytree structure, by masked padding.

    Batches that need no change are returned themselves.
    """
    parts = list(map(as_inputs, batches))
    if len({part.adjacency is None for part in parts}) > 1:
        raise WidthwiseError(
            "Only one of the two sets of inputs has an adjacency. Pass both as "
            "ww.Inputs(x, adjacency=...)."
        )
    if len({(part.shape[1:], part.mask is None) for part in parts}) == 1:
        return batches
    positions = tuple(map(max, *(part.shape[1:-1] for part in parts), strict=True))

    def pad(part: Inputs) -> Inputs:
        n, mask, edges = len(part), part.mask, part.adjacency
        mask = get_namespace(part.x).ones(part.shape[:-1], bool) if mask is None else mask
        edges = None if edges is None else pad_to_shape(edges, n, *positions * 2)
        return Inputs(pad_to_shape(part.x, n, *positions), pad_to_shape(mask, n, *positions), edges)

    return tuple(map(pad, parts))


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Return the rows of arranged batches as one batch."""
    return jax.tree.map(
        lambda *arrays: get_namespace(arrays[0]).concatenate(arrays), *align_batches(*batches)
    )


def pad_rows(batch: Any, size: int) -> Any:
    """Return `batch` with rows of zeros up to `size`. The layers give finite values for them."""
    return jax.tree.map(lambda array: pad_to_shape(array, size), batch)


def pack_sequences(inputs: Inputs, *, at_end: bool = False) -> Inputs:
    """Return masked sequences with their valid positions first, or last, in the same order."""
    xp = get_namespace(inputs.mask)
    order = xp.argsort(inputs.mask if at_end else ~inputs.mask, axis=1, stable=True)
    rows, edges = xp.arange(len(order))[:, None], inputs.adjacency
    edges = None if edges is None else edges[rows[..., None], order[..., None], order[:, None]]
    return Inputs(inputs.x[rows, order], inputs.mask[rows, order], edges)


def _shift_to_origin(images: Inputs) -> Inputs:
    """Return masked images without padding before their valid positions, where strides start."""
    x, mask, xp, axes = images.x, images.mask, get_namespace(images.mask), range(1, images.ndim - 1)
    for axis in axes:
        profile = mask.any(tuple(set(axes) - {axis}), keepdims=True)
        steps = xp.ones(profile.shape, int).cumsum(axis) - 1
        order = (steps + profile.argmax(axis, keepdims=True)) % mask.shape[axis]
        x, mask = (
            xp.take_along_axis(x, order[..., None], axis),
            xp.take_along_axis(mask, order, axis),
        )
    return Inputs(x, mask)


class InputLayout(NamedTuple):
    """How a network interprets the axes of its inputs."""

    #: Whether it treats each row as one vector.
    is_flat: bool
    #: The number of spatial axes, if a layer fixes it.
    rank: int | None
    #: Whether its first layer declares that images are channels-last.
    is_channels_last: bool
    #: The number of distinct tokens, or 0 if the inputs are real numbers.
    vocabulary_size: int = 0

    def arrange[Values: (np.ndarray, Array)](self, x: Values, name: str) -> Values:
        """Return `x` with shape (n, *positions, channels). `name` is for error messages."""
        if self.vocabulary_size:
            if x.shape[2:] not in ((), (1,)):
                raise WidthwiseError(
                    f"{name} has shape {x.shape}, but the network's embedding expects token "
                    "indices of shape (n, length). For vectors, start the network with Dense."
                )
            return x.reshape(len(x), -1, 1)
        if self.is_flat or x.ndim == 1:
            return x.reshape(len(x), -1)
        if x.ndim - 1 == self.rank:
            return x[..., None]
        if looks_channels_first(x.shape[1:]) and not self.is_channels_last:
            raise WidthwiseError(
                f"{name} has shape {x.shape}, which looks channels-first, but images are "
                f"channels-last. Pass np.moveaxis({name}, 1, -1). If they do have {x.shape[-1]} "
                "channels, say so with ww.Sequential(ww.ChannelsLast(), net)."
            )
        return x

    def arrange_structured(self, inputs: Inputs, name: str) -> Inputs:
        """Return arranged `inputs` whose padding is 0, has no edges, and ends each axis."""
        x, mask, edges = inputs.x, inputs.mask, inputs.adjacency
        has_one_channel = mask is not None and mask.shape == x.shape and not self.is_flat
        x = self.arrange(x[..., None] if has_one_channel else x, name)
        count, *positions, _ = x.shape
        for field, array, shape in (("mask", mask, positions), ("adjacency", edges, positions * 2)):
            if array is not None and (not positions or array.shape != (count, *shape)):
                raise WidthwiseError(
                    f"{name}.{field} has shape {array.shape}, but the network reads {name}.x as "
                    f"{x.shape}, so it expects {(count, *shape) if positions else 'none'}. It "
                    "needs inputs with positions, and a network that does not flatten them first."
                )
        if edges is not None and len(positions) > 1:
            raise WidthwiseError(f"With an adjacency, {name}.x needs shape (n, nodes, channels).")
        if mask is None:
            return replace(inputs, x=x)
        where = get_namespace(x).where
        edges = None if edges is None else where(mask[:, None] & mask[..., None], edges, 0)
        cleared = Inputs(Inputs(x, mask).clear_padding(), mask, edges)
        return pack_sequences(cleared) if len(positions) == 1 else _shift_to_origin(cleared)

    def require_tokens(self, x: Any, name: str) -> None:
        """Raise if the network reads tokens, and concrete `x` holds a value that is not one."""
        if not self.vocabulary_size or isinstance(x, jax.core.Tracer):
            return
        values = np.asarray(x)
        is_token = (values >= 0) & (values < self.vocabulary_size) & (values == values.round())
        if not is_token.all():
            index = tuple(np.argwhere(~is_token)[0])
            raise WidthwiseError(
                f"{name} has the value {values[index]:g} in row {index[0]}, counting from 0, but "
                f"the embedding's tokens are the integers from 0 to {self.vocabulary_size - 1}. "
                "Raise vocabulary_size, or mask padding with ww.Inputs(x, mask)."
            )


def looks_channels_first(shape: Shape) -> bool:
    """Return whether an image has a short first axis, and then a square or a long last axis."""
    if len(shape) != 3 or min(shape[1:]) <= _MAX_CHANNEL_COUNT:
        return False
    return shape[0] < _MAX_CHANNEL_COUNT or shape[0] < shape[1] == shape[2]


def validate_structure(layout: InputLayout, inputs: Inputs, name: str, dtype: DTypeLike) -> Inputs:
    """Return a user's `inputs` as arranged NumPy arrays, which are finite and of `dtype`."""

    def convert(field: str) -> np.ndarray | None:
        if (value := getattr(inputs, field)) is None and field != "x":
            return None
        return validation.convert_array(f"{name}.{field}", value, dtype)

    mask = None if inputs.mask is None else validate_mask(f"{name}.mask", inputs.mask)
    arranged = layout.arrange_structured(Inputs(convert("x"), mask, convert("adjacency")), name)
    for field in ("x", "adjacency"):
        if (array := getattr(arranged, field)) is not None:
            validation.require_finite_rows(f"{name}.{field}", array)
    return arranged


def validate_mask(name: str, mask: ArrayLike) -> np.ndarray:
    """Return `mask` as a boolean array with a valid position in every row."""
    values = validation.validate_array(name, mask)
    if not np.isin(values, (0, 1)).all():
        raise WidthwiseError(f"{name} must hold only True (valid) and False (padding).")
    if (is_empty := ~values.reshape(len(values), -1).any(axis=1)).any():
        raise WidthwiseError(
            f"{name} has no valid position in row {np.argmax(is_empty)}, counting from 0. Remove "
            "the row. The mask is True where a position is valid."
        )
    return values.astype(bool)
