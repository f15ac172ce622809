"""A pytest plugin that chooses XLA's optimisation level for each test.

Most tests take longer to compile than to run. The marker nearest to a test decides:

| marker | LLVM level | use |
|---|---|---|
| `default_compiler` | XLA's default | Reference and contract tests, which run what users run. |
| none, or `optimised(True)` | 1 | Tests with long loops. It compiles about 15% faster. |
| `optimised(False)`, and doctests | 0 | Compiles about 45% faster; loops take 2-3 times as long. |

`default_compiler` overrides `optimised`, and `pytest --default-compiler` applies it to every test.
"""

import os

import jax
import pytest

# XLA reads XLA_FLAGS only once, and JAX has no public setting for level 1.
from jax._src import compiler

USER_FLAGS = os.environ.get("XLA_FLAGS", "")
get_default_options = compiler.get_compile_options
# Part of the key of JAX's in-memory caches, which would otherwise ignore the level.
is_default_compiler = jax.make_user_context(True)


def set_optimization_level(level):
    """Set the level for all threads and for new subprocesses. None restores XLA's default."""

    def get_options(*args, **kwargs):
        options = get_default_options(*args, **kwargs)
        options.executable_build_options.debug_options.xla_backend_optimization_level = level
        return options

    is_default = level is None
    is_default_compiler.set_global(is_default)
    compiler.get_compile_options = get_default_options if is_default else get_options
    flag = "" if is_default else f"--xla_backend_optimization_level={level}"
    os.environ["XLA_FLAGS"] = f"{USER_FLAGS} {flag}".strip()


def choose_optimization_level(item):
    if item.config.getoption("default_compiler") or item.get_closest_marker("default_compiler"):
        return None
    if marker := item.get_closest_marker("optimised"):
        return int(marker.args[0])
    return 0 if isinstance(item, pytest.DoctestItem) else 1


def pytest_addoption(parser):
    parser.addoption(
        "--default-compiler", action="store_true", help="Run every test with XLA's defaults."
    )


def pytest_collection():
    # This process must parse XLA_FLAGS before they change for its subprocesses.
    get_default_options(num_replicas=1, num_partitions=1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unlike an autouse fixture, this also precedes the fixtures of a wider scope."""
    set_optimization_level(choose_optimization_level(item))
