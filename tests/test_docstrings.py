"""Every public function, class and method has a Google-style docstring with an example."""

import dataclasses
import inspect
import re
from functools import cached_property
from importlib import import_module

import pytest

import widthwise as ww
from tests.helpers import PUBLIC_MODULES

SECTION = re.compile(r"^(\w+):\n((?:(?: {4}.*)?(?:\n|\Z))*)", re.MULTILINE)
ENTRY = re.compile(r"^ {4}\**(\w+)(?: \(.*\))?:\s+\S", re.MULTILINE)
#: Users get these from functions, so their constructors are internal.
RETURNED_CLASSES = {"EquivalentKernel", "Posterior", "StoredKernel"}


def collect_public_objects():
    """Return the exported functions and classes, and the classes' members, by qualified name."""
    objects = {name: getattr(ww, name) for name in ww.__all__}
    for module in map(import_module, PUBLIC_MODULES):
        for name, value in vars(module).items():
            if name[0] != "_" and getattr(value, "__module__", None) == module.__name__:
                objects[name] = value
    for cls in [value for value in objects.values() if inspect.isclass(value)]:
        for base in [base for base in cls.__mro__ if base.__module__.startswith("widthwise")]:
            for name in vars(base):
                member = getattr(base, name, None)
                is_member = inspect.isroutine(member) or is_property(member)
                # scikit-learn generates the set_*_request methods.
                if is_member and not re.fullmatch(r"_.*|set_\w+_request", name):
                    objects[f"{base.__name__}.{name}"] = member
    return objects


def is_property(value):
    return isinstance(value, property | cached_property)


def get_docstring(value):
    """Return a class's own docstring. A method inherits that of the method that it overrides."""
    if not inspect.isclass(value):
        return inspect.getdoc(value) or ""
    docstring = inspect.cleandoc(vars(value).get("__doc__") or "")
    is_generated = docstring.startswith(f"{value.__name__}(")
    return "" if is_generated else docstring


def get_documented_names(value, *titles):
    sections = dict(SECTION.findall(get_docstring(value)))
    return {name for title in titles for name in ENTRY.findall(sections.get(title, ""))}


def get_parameter_names(value):
    if inspect.isclass(value):
        if issubclass(value, Exception) or value.__name__ in RETURNED_CLASSES:
            return set()
        value = value.__new__ if issubclass(value, tuple) else value.__init__
        if value is object.__init__:
            return set()
    names = inspect.signature(value).parameters
    return {name for name in names if name != "self" and name[0] != "_"}


def get_field_names(value):
    """Return a result's public fields. A layer's fields are documented as its parameters."""
    if not dataclasses.is_dataclass(value) or issubclass(value, ww.Layer):
        return set()
    return {field.name for field in dataclasses.fields(value) if field.name[0] != "_"}


def find_problems(value):
    docstring = get_docstring(value)
    if not re.match(r".+\.(\n\n|\Z)", docstring):
        yield "no one-line summary"
    if is_property(value):
        return
    if not re.search(r"^Examples:\n(.*\n)*? +>>> ", docstring, re.MULTILINE):
        yield "no example"
    parameters = get_parameter_names(value)
    documented = get_documented_names(value, "Args", "Attributes")
    if missing := (parameters | get_field_names(value)) - documented:
        yield f"undocumented {sorted(missing)}"
    has_options = not inspect.isclass(value) and "**" in str(inspect.signature(value))
    if not has_options and (unknown := get_documented_names(value, "Args") - parameters):
        yield f"documents unknown parameters {sorted(unknown)}"


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_a_public_object_documents_its_parameters_and_has_an_example(name):
    assert list(find_problems(PUBLIC_OBJECTS[name])) == []


def test_an_incomplete_docstring_is_reported():
    def scale(values, factor):
        """Scale the values.

        Args:
            values: The values.
            gain: The factor.
        """

    assert list(find_problems(scale)) == [
        "no example",
        "undocumented ['factor']",
        "documents unknown parameters ['gain']",
    ]
