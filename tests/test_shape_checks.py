"""The import hook that enforces the source's jaxtyping annotations."""

import pickle
import subprocess
import sys
from importlib.util import module_from_spec

import cloudpickle
import jax
import numpy as np
import pytest

import widthwise as ww
from tests.shape_checks import ShapeCheckingFinder, ShapeCheckingLoader, ShapeError

SOURCE = """
import dataclasses
import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

Vector = Float[np.ndarray, " n"]

def multiply(matrix: Float[np.ndarray, "m n"], vector: Vector | None, count: int = 1) -> Vector:
    return matrix[0] if vector is None else matrix @ vector

def add_all(pair: tuple[Vector, int], *vectors: Vector, scale: float | Vector = 1.0) -> None:
    pass

def get_first(values: Array, index: int) -> Array:
    return values

def create_closure():
    def apply_identity(vector: Vector):
        def get_vector() -> Vector:
            return vector
        return get_vector()
    return apply_identity

@dataclasses.dataclass(frozen=True)
class Record:
    mean: Vector
    variance: Vector | None

class Module(eqx.Module):
    mean: Vector
    variance: Vector | None
"""
SQUARE, TWO, THREE = np.eye(2), np.ones(2), np.ones(3)


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text(SOURCE)
    spec = ShapeCheckingFinder("annotated").find_spec("annotated", [str(tmp_path)])
    module = module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "annotated", module)
    spec.loader.exec_module(module)
    return module


def test_the_library_is_imported_through_the_hook():
    assert isinstance(sys.modules[ww.kernel.__module__].__loader__, ShapeCheckingLoader)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda module: module.multiply(TWO, TWO), "matrix"),
        (lambda module: module.multiply(SQUARE.astype(int), TWO), "matrix"),
        (lambda module: module.multiply(SQUARE, THREE), "vector"),
        (lambda module: module.multiply(np.ones((3, 2)), TWO), "return"),
        (lambda module: module.add_all((SQUARE, 1)), "pair"),
        (lambda module: module.add_all((TWO, 1), TWO, THREE), "vectors"),
        (lambda module: module.add_all((TWO, 1), scale=THREE), "scale"),
        (lambda module: module.create_closure()(SQUARE), "vector"),
        (lambda module: module.Record(TWO, THREE), "variance"),
        (lambda module: module.Module(TWO, THREE), "variance"),
    ],
)
def test_a_wrong_shape_or_dtype_fails(module, call, name):
    with pytest.raises(ShapeError, match=f": {name} is"):
        call(module)


def test_annotations_without_shapes_are_not_checked(module):
    module.multiply(SQUARE, None, count="one")
    module.add_all((TWO, "one"), TWO, scale=TWO)
    jax.eval_shape(lambda scale: module.add_all((TWO, 1), scale=scale), 1.0)
    module.Record(TWO, None)
    module.Module(TWO, TWO)
    assert not hasattr(module.get_first, "__wrapped__")


def test_checked_functions_unpickle_in_a_process_without_the_hook(module, tmp_path):
    assert pickle.loads(pickle.dumps(module.multiply)) is module.multiply
    task = cloudpickle.dumps((module.create_closure(), TWO))
    code = "import pickle, sys; f, x = pickle.load(sys.stdin.buffer); print(f(x))"
    output = subprocess.check_output([sys.executable, "-c", code], input=task, cwd=tmp_path)
    assert output.strip() == b"[1. 1.]"
