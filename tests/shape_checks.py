"""An import hook that enforces a package's jaxtyping annotations at run time.

Only annotations that contain a jaxtyping array type are checked: on parameters, return values and
dataclass fields, and inside unions, tuples, lists and dictionaries. Invalid arguments of other
types therefore still reach the library's own validation. The fields of a `NamedTuple` are not
checked, because JAX constructs them from placeholders and batched leaves.

`jaxtyping.install_import_hook` is not used: release 0.3.11 fails on Python 3.15, and it wraps every
function, whether or not it has a shape.
"""

import ast
import dataclasses
import functools
import inspect
import numbers
import sys
import typing
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import UnionType

import cloudpickle
import jaxtyping

DECORATOR_NAME = "__check_shapes__"
UNIONS = (typing.Union, UnionType)
SEQUENCES = (list, Sequence)
MAPPINGS = (dict, Mapping)


class ShapeError(AssertionError):
    """A value does not match its annotation. The library's exception handlers do not catch it."""


def split_annotation(annotation):
    """Return the origin and the arguments of a generic annotation, or `(annotation, ())`."""
    if isinstance(annotation, typing.TypeAliasType):
        return split_annotation(annotation.__value__)
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def is_array_type(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def has_shape(annotation):
    origin, arguments = split_annotation(annotation)
    if origin in (*UNIONS, *SEQUENCES, *MAPPINGS, tuple):
        return any(map(has_shape, arguments))
    return is_array_type(origin)


def is_match(value, annotation):
    """Return whether `value` has the shapes in `annotation`, and bind their axis names."""
    if not has_shape(annotation):
        return True
    origin, arguments = split_annotation(annotation)
    if origin in UNIONS:
        return any(is_union_member(value, member) for member in arguments)
    if not isinstance(value, origin):
        return False
    if origin in MAPPINGS:
        return all(is_match(item, arguments[1]) for item in value.values())
    if origin in SEQUENCES or ... in arguments:
        return all(is_match(item, arguments[0]) for item in value)
    if origin is tuple:
        return len(value) == len(arguments) and all(map(is_match, value, arguments))
    return True


def is_union_member(value, member):
    """Like `is_match`, but a member without a shape is checked too, or it would accept anything."""
    origin, _ = split_annotation(member)
    if has_shape(member):
        return is_match(value, member)
    if origin in (int, float):
        return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    try:
        return isinstance(value, origin)
    except TypeError:  # Any, Literal and protocols do not support isinstance.
        return True


def describe_value(value):
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe_value, value))})"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{type(value).__name__} {value.dtype}{list(value.shape)}"
    return type(value).__name__


def check_values(owner, values, annotations):
    for name, value in values.items():
        if name in annotations and not is_match(value, annotations[name]):
            others = {k: describe_value(v) for k, v in values.items() if k in annotations}
            raise ShapeError(
                f"{owner.__module__}.{owner.__qualname__}: {name} is {describe_value(value)}, "
                f"expected {annotations[name]}. All annotated values: {others}"
            )


def select_shapes(annotations):
    return {name: annotation for name, annotation in annotations.items() if has_shape(annotation)}


def wrap_function(function):
    annotations = select_shapes(function.__annotations__)
    if not annotations:
        return function
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        if name in annotations and parameter.kind is parameter.VAR_POSITIONAL:
            annotations[name] = tuple[annotations[name], ...]
        elif name in annotations and parameter.kind is parameter.VAR_KEYWORD:
            annotations[name] = dict[str, annotations[name]]

    @functools.wraps(function)
    def call_checked(*args, **kwargs):
        __tracebackhide__ = True
        values = signature.bind(*args, **kwargs).arguments
        with jaxtyping.jaxtyped("context"):
            check_values(function, values, annotations)
            result = function(*args, **kwargs)
            check_values(function, {**values, "return": result}, annotations)
        return result

    return call_checked


def wrap_dataclass(cls):
    # Equinox applies a field's converter only after __init__.
    fields = [field for field in dataclasses.fields(cls) if "converter" not in field.metadata]
    annotations = select_shapes({field.name: field.type for field in fields})
    if not annotations:
        return cls
    initialize = cls.__init__

    @functools.wraps(initialize)
    def initialize_checked(self, *args, **kwargs):
        __tracebackhide__ = True
        initialize(self, *args, **kwargs)
        values = {name: getattr(self, name) for name in annotations if hasattr(self, name)}
        with jaxtyping.jaxtyped("context"):
            check_values(cls, values, annotations)

    cls.__init__ = initialize_checked
    return cls


def check_shapes(definition):
    """Return a function or class that checks its shapes, or `definition` if it declares none."""
    if dataclasses.is_dataclass(definition):
        return wrap_dataclass(definition)
    return definition if isinstance(definition, type) else wrap_function(definition)


class ShapeCheckingLoader(SourceFileLoader):
    """Applies `check_shapes` to every function and class. It bypasses the bytecode cache."""

    def get_code(self, fullname):
        tree = ast.parse(self.get_data(self.path), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.copy_location(ast.Name(DECORATOR_NAME, ast.Load()), node)
                # Outside @dataclass, which creates the fields, but inside @jit and @property.
                index = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(index, decorator)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module):
        setattr(module, DECORATOR_NAME, check_shapes)
        super().exec_module(module)


@dataclasses.dataclass
class ShapeCheckingFinder:
    package: str

    def find_spec(self, fullname, path=None, target=None):
        if fullname.partition(".")[0] != self.package:
            return None
        spec = PathFinder.find_spec(fullname, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = ShapeCheckingLoader(fullname, spec.origin)
        return spec


def install_import_hook(package):
    """Enforce the shapes of `package`, which must not have been imported yet."""
    assert package not in sys.modules
    sys.meta_path.insert(0, ShapeCheckingFinder(package))
    # Closures that go to Dask workers refer to this module, which a worker cannot import.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
