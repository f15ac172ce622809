"""The command line's compilation cache."""

import os
import subprocess
import sys

import numpy as np
import pytest

from widthwise.core import cache

VARIABLE = "JAX_COMPILATION_CACHE_DIR"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Return the directory for compiled code, in an environment without JAX's own setting."""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    monkeypatch.setattr(os, "environ", environment | {"WIDTHWISE_CACHE": str(tmp_path)})
    return tmp_path / "compiled"


def test_a_command_keeps_its_compiled_code_in_a_private_directory(directory, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(10), y=np.linspace(0, 1, 10))
    command = [sys.executable, "-m", "widthwise", "predict", tmp_path / "data.npz"]
    subprocess.run(command, check=True, env=os.environ, capture_output=True)
    assert directory.stat().st_mode & 0o777 == 0o700
    assert list(directory.glob("*evaluate_strips*-cache"))


@pytest.mark.parametrize("problem", ["shared", "link", "file"])
def test_a_directory_that_is_not_private_is_not_used(problem, directory, tmp_path):
    if problem == "shared":
        directory.mkdir()
        directory.chmod(0o770)
    elif problem == "link":
        directory.symlink_to(tmp_path)
    else:
        directory.touch()
    cache.enable_compilation_cache()
    assert VARIABLE not in os.environ


def test_the_users_own_setting_is_kept(directory):
    os.environ[VARIABLE] = "elsewhere"
    cache.enable_compilation_cache()
    assert os.environ[VARIABLE] == "elsewhere" and not directory.exists()


@pytest.mark.parametrize("size", [10, 11])
def test_a_cache_above_its_limit_is_emptied(size, directory, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_COMPILED_BYTES", 10)
    directory.mkdir(mode=0o700)
    (directory / "entry-cache").write_bytes(bytes(size))
    cache.enable_compilation_cache()
    assert os.environ[VARIABLE] == str(directory)
    assert (directory / "entry-cache").exists() == (size == 10)
