"""Settings and fixtures for the tests, and for the doctests in the source."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.shape_checks import install_import_hook

# Loaded after this module, so that JAX sees the environment below.
pytest_plugins = ["tests.compiler_settings", "tests.accelerators"]

# Tracing creates many small objects, and would record pytest's deep stack for each operation.
gc.set_threshold(50_000)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

# Workers, subprocesses and later runs share compiled code. The compiler options are in the key.
CACHE_DIRECTORY = Path(__file__).parent / ".pytest_cache" / "d" / "jax"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE_DIRECTORY))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

install_import_hook("widthwise")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The workers inherit this. They fill the cores, so BLAS's idle threads would only spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Some modules cannot be imported without the cluster extra.
    config.option.doctest_ignore_import_errors = find_spec("distributed") is None


@pytest.fixture(autouse=True)
def prepare_doctest(request):
    """Run each doctest in an empty directory, with `np`, `jax`, `jnp` and `ww` defined."""
    if isinstance(request.node, pytest.DoctestItem):
        import jax
        import numpy as np

        import widthwise as ww

        request.getfixturevalue("doctest_namespace").update(np=np, jax=jax, jnp=jax.numpy, ww=ww)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
