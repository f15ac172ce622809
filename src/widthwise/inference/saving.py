"""The file format of a posterior."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from widthwise.core import archive, validation
from widthwise.core.errors import WidthwiseError
from widthwise.core.progress import logger
from widthwise.gp import regression
from widthwise.gp.noise import group_outputs, validate_noise
from widthwise.inference.limit import Prior, validate_prior
from widthwise.inference.posterior import Posterior
from widthwise.kernels.precomputed import PrecomputedKernel
from widthwise.layers.base import Layer
from widthwise.layers.batches import convert_batch, export_batch, import_batch, list_structure
from widthwise.layers.inputs import as_inputs
from widthwise.layers.serialization import declare_layout, describe, from_description

#: Format 3 adds a mask, an adjacency, an array of noise variances and a precomputed kernel. A
#: posterior without those is written in format 2.
FORMAT_VERSION = 3
# The number of training rows whose kernel a file stores, to identify the network.
_PROBE_ROW_COUNT = 4


def save_posterior(post: Posterior, path: Path) -> None:
    """Write the file that `load` reads."""
    version = FORMAT_VERSION if needs_newest_format(post) else 2
    archive.write_archive(path, "posterior", version, *pack_posterior(post))


def needs_newest_format(post: Posterior) -> bool:
    """Return whether `pack_posterior` gives entries that format 2 lacks."""
    has_arrays = isinstance(post.noise, np.ndarray) or isinstance(post.net, PrecomputedKernel)
    return has_arrays or bool(list_structure(post._x))


def load(path: str | os.PathLike[str], *, net: Prior | None = None) -> Posterior:
    """Read a posterior that `Posterior.save` wrote, without factorising its kernel again.

    A file whose kernel a later release has corrected is factorised again, with a logged warning.

    Args:
        path: The file.
        net: The same network or kernel function again. A file holds no code, so this is required
            for your own layer, activation or kernel function. Default: the network in the file.

    Returns:
        The posterior.

    Raises:
        WidthwiseError: If the file is unreadable, corrupt or of a newer format; or if `net` is
            required and missing, or has another kernel.

    Examples:
        >>> x, y = np.array([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), [1.0, 0.0, -1.0]
        >>> ww.posterior(ww.mlp(), x, y, noise=0.1).save("posterior.npz")
        >>> ww.load("posterior.npz").mean(x[:2]).round(3)
        array([ 0.904, -0.067])
    """
    with archive.open_archive(Path(path), "posterior", FORMAT_VERSION) as arrays:
        return unpack_posterior(arrays.notes, arrays, net)


def pack_posterior(post: Posterior, prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a posterior's JSON notes, and its arrays with names that start with `prefix`."""
    layers = None
    if isinstance(post.net, Layer):
        # A network with the user's own code has no description.
        with suppress(WidthwiseError):
            layers = describe(post.net)
    notes = {"layers": layers, "noise": post.noise, "columns": post._column_names}
    arrays: dict[str, ArrayLike] = {**export_batch(post._x), "y": post.y}
    arrays["probe"] = _compute_probe(post)
    if isinstance(post.noise, np.ndarray):
        notes["noise"], arrays["noise"] = None, post.noise
    if isinstance(post.net, PrecomputedKernel):
        arrays |= {f"kernel/{name}": block for name, block in post.net._export_blocks().items()}
    for index, process in enumerate(post._processes):
        tiles = process.solver.export_arrays()
        arrays |= {_get_group_prefix(index) + name: tile for name, tile in tiles.items()}
    return notes, {prefix + name: array for name, array in arrays.items()}


def unpack_posterior(
    notes: Mapping[str, Any], arrays: archive.Archive, net: Prior | None = None, prefix: str = ""
) -> Posterior:
    """Return the posterior from the results of `pack_posterior`. `net` is as in `load`."""
    if net is None and f"{prefix}kernel/train" in arrays:
        names = "train", "cross", "test"
        net = PrecomputedKernel(*(arrays.get(f"{prefix}kernel/{name}") for name in names))  # type: ignore[arg-type]
    if net is None and notes["layers"] is None:
        raise WidthwiseError(
            "This posterior was created with custom code, which a file cannot hold. Pass the same "
            "network or kernel function, as in ww.load(path, net=net)."
        )
    prior = from_description(notes["layers"]) if net is None else validate_prior(net)
    x, saved_probe = import_batch(arrays, prefix), arrays[f"{prefix}probe"]
    validation.validate_array("x", as_inputs(x).x, x.dtype)
    y = validation.validate_targets(arrays[f"{prefix}y"], len(x), x.dtype)
    noise = validate_noise(arrays.get(f"{prefix}noise", notes["noise"]), y.shape)
    # Format 1 has no column names.
    column_names = notes.get("columns")
    rtol = max(1e-7, 1e3 * np.finfo(x.dtype).eps)
    if isinstance(prior, Layer):
        prior = declare_layout(prior, x.shape[1:])
        # An ODE kernel's resolution depends on the inputs that it has been refined for.
        rtol = max(rtol, 2e-6 * prior.traits.solves)
    solvers = [
        regression.restore_solver(arrays, len(x), prefix + _get_group_prefix(index))
        for index in range(len(group_outputs(noise, y[0].size)))
    ]
    post = Posterior(prior, x, y, noise, solvers=solvers, column_names=column_names)
    if np.abs(_compute_probe(post) - saved_probe).max() <= rtol * np.abs(saved_probe).max():
        if x.dtype == np.float32:
            # A file holds the factor, but not the weights that were refined with it.
            post._control_rounding(convert_batch(x, np.float64), y.astype(np.float64))
        return post
    if net is not None:
        raise WidthwiseError(
            "The network's kernel is not the one that this posterior was saved with. Pass the "
            "same network, or fit again."
        )
    del post, solvers  # Two factorisations may not fit in memory.
    logger.warning(
        "This posterior was saved with a kernel that has since been corrected. It is factorised "
        "again from its network and data, so its predictions change. Save it again."
    )
    return Posterior(prior, x, y, noise, column_names=column_names)


def _get_group_prefix(group_index: int) -> str:
    return f"group_{group_index}/" if group_index else ""


def _compute_probe(post: Posterior) -> Float[np.ndarray, "rows rows"]:
    """Return the kernel of a few training points, which distinguishes networks."""
    rows = post.x[:: -(-len(post.x) // _PROBE_ROW_COUNT)]
    return post._kernel(rows, rows)
