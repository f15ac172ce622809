"""The empirical NTK in Neural Tangents, in float64."""

import finite_models
import jax
import neural_tangents as nt
import numpy as np
from jax.extend import source_info_util
from jax.interpreters import ad

jax.config.update("jax_enable_x64", True)
# Its structured derivatives read these attributes, which JAX 0.4.30 has moved.
ad.source_info_util, ad.config = source_info_util, jax.config


def prepare_ntk(name, n, implementation, batch_size=0):
    params, x = jax.device_put(finite_models.make_problem(name, n))
    function = nt.empirical_ntk_fn(
        finite_models.create_apply(jax),
        vmap_axes=0,
        implementation=nt.NtkImplementation[implementation],
    )
    function = nt.batch(function, batch_size, device_count=0) if batch_size else jax.jit(function)
    return lambda: finite_models.select_corner(np.asarray(function(x, None, params)))
