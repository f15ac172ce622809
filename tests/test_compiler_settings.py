"""Tests marked `default_compiler` run the code that users run."""

import os

import jax
import numpy as np
import pytest
from jax._src import compiler

from tests.compiler_settings import USER_FLAGS, set_optimization_level


@pytest.mark.default_compiler
def test_the_default_compiler_never_reuses_code_from_a_lower_level(monkeypatch):
    levels, compile_module = [], compiler.compile_or_get_cached

    def record_level(backend, module, options, *args, **kwargs):
        levels.append(options.executable_build_options.debug_options.xla_backend_optimization_level)
        return compile_module(backend, module, options, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record_level)
    assert os.environ["XLA_FLAGS"] == USER_FLAGS
    jax.jit(lambda x: x - 1)(np.ones(2))
    increment = jax.jit(lambda x: x + 1)
    for level in (0, None, 0, None):
        set_optimization_level(level)
        increment(np.ones(2))
    assert levels == [3, 0, 3]
