"""Operations on validated batches that treat an array and `Inputs` alike."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import DTypeLike

from widthwise.layers.inputs import Batch, Inputs, as_inputs

#: The fields of `Inputs` beside the values.
STRUCTURE_FIELDS = ("mask", "adjacency")


def convert_batch(batch: Batch, dtype: DTypeLike | None = None) -> Any:
    """Return `batch` as NumPy arrays, with its values and its adjacency in `dtype`."""
    return jax.tree.map(lambda a: np.asarray(a, bool if a.dtype == bool else dtype), batch)


def list_structure(batch: Batch) -> list[str]:
    """Return the names in `STRUCTURE_FIELDS` that `batch` has."""
    return [name for name in STRUCTURE_FIELDS if getattr(as_inputs(batch), name) is not None]


def export_batch(batch: Batch) -> dict[str, np.ndarray]:
    """Return the arrays of `batch` by the names of their fields."""
    inputs = as_inputs(convert_batch(batch))
    return {name: getattr(inputs, name) for name in ("x", *list_structure(batch))}


def import_batch(arrays: Mapping[str, Any], prefix: str = "", suffix: str = "") -> Any:
    """Return the batch from `export_batch`'s arrays, whose names have this prefix and suffix."""
    structure = [arrays.get(prefix + name + suffix) for name in STRUCTURE_FIELDS]
    x = arrays[f"{prefix}x{suffix}"]
    return x if all(array is None for array in structure) else Inputs(x, *structure)


def join_channels(batch: Batch) -> Shaped[np.ndarray, "n ..."]:
    """Return one array, in which each position's mask and edges follow its channels."""
    if not isinstance(batch, Inputs):
        return np.asarray(batch)
    mask = None if batch.mask is None else batch.mask[..., None]
    parts = [part for part in (batch.x, mask, batch.adjacency) if part is not None]
    return np.concatenate(parts, axis=-1, dtype=batch.dtype)


def split_channels(joined: Float[np.ndarray, "n ..."], structure: list[str]) -> Any:
    """Return the batch from the results of `join_channels` and `list_structure`."""
    if not structure:
        return joined
    mask = adjacency = None
    if "adjacency" in structure:
        joined, adjacency = np.split(joined, [-joined.shape[1]], axis=-1)
    if "mask" in structure:
        joined, mask = joined[..., :-1], joined[..., -1] > 0
    return Inputs(joined, mask, adjacency)
